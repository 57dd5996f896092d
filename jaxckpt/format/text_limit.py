"""Refuses Python values that no manifest can hold, before they are copied into one."""

from collections.abc import Sequence
from typing import TypeAlias, TypeGuard

from jaxckpt import limits
from jaxckpt.buffers import MIB
from jaxckpt.errors import UnsupportedError
from jaxckpt.format import values
from jaxckpt.text import shown, size_text

Text: TypeAlias = str | bytes | int
"""A leaf that takes as much room in a manifest as it is long."""

_MOST_BYTES_PER_CHARACTER = 12  # JSON writes an emoji as two escapes.


def is_text(value: object) -> TypeGuard[Text]:
    """Whether `check_text_fits` must count this leaf. A long integer is stored as its digits."""
    return isinstance(value, str | bytes) or (isinstance(value, int) and value.bit_length() > 64)


def check_text_fits(leaves: Sequence[tuple[str, Text]], prefix: str = "") -> None:
    """`leaves` has names and values. `prefix` stands before a name in the error."""
    length, limit = sum(_length(value) for _, value in leaves), limits.MAX_MANIFEST_BYTES
    if length * _MOST_BYTES_PER_CHARACTER <= limit or (length <= limit and _fit(leaves, limit)):
        return
    name, value = max(leaves, key=lambda leaf: _length(leaf[1]))
    size = size_text(len(value)) if isinstance(value, bytes) else f"{_length(value):,} characters"
    raise UnsupportedError(
        f"Cannot save {prefix}{shown(name)} ({size}): as JSON, the str, bytes and int leaves would "
        f"pass the manifest's limit of {limit // MIB} MiB. Store long ones as arrays of uint8."
    )


def _length(value: Text) -> int:
    if isinstance(value, int):
        return value.bit_length() // 4  # In hexadecimal digits.
    return len(value)


def _fit(leaves: Sequence[tuple[str, Text]], room: int) -> bool:
    for _, value in leaves:
        room -= _stored_size(value)
        if room < 0:
            return False
    return True


def _stored_size(value: Text) -> int:
    if isinstance(value, int):
        return _length(value)
    if isinstance(value, bytes):
        return len(value) * 4 // 3  # base64
    pieces = (value[start : start + MIB] for start in range(0, len(value), MIB))
    return sum(len(values.text_of(values.encode(piece))) - len('""') for piece in pieces)
