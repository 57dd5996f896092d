"""Words and numbers for messages, and text as editors save it."""

import functools
import re

import humanize


def printable(text: str) -> str:
    """Stored names and paths must not steer the terminal, nor start a line of their own."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


@functools.lru_cache(maxsize=256)  # A table of leaves has many of one size.
def size_text(size: float) -> str:
    # humanize would spell out "Bytes", which widens a column.
    return f"{size:.0f} B" if size < 1000 else humanize.naturalsize(size)


def parse_size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    power = " kmgt".index(found[2] or " ") if found else 0
    if found and (size := int(float(found[1]) * (1024 if found[3] else 1000) ** power)):
        return size
    raise ValueError(f"{text!r} is not a size such as 500MB or 2GiB")


def counted(count: int, one: str, several: str = "") -> str:
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def kind_text(value: object, with_module: bool = False) -> str:
    """Returns what a value is, such as "an object" or, for a class, "the class float32"."""
    kind = value if isinstance(value, type) else type(value)
    name = kind.__name__
    if with_module:
        name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    if kind is value:
        return f"the class {name}"
    return f"an {name}" if name[:1].lower() in "aeio" else f"a {name}"


def listing(names: list[str], most: int = 20) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(shown, names[:most])) + more


def shown(name: str) -> str:
    """A leaf's name for a message."""
    if not name:
        return "the state"
    return name if name.isprintable() else ascii(name)


def decoded(data: bytes, errors: str = "strict") -> str:
    """UTF-8 or, after its byte order mark, UTF-16, as Windows PowerShell writes it."""
    import webencodings

    text: str = webencodings.decode(data, "utf-8", errors)[0]
    return text
