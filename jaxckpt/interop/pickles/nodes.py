"""What a pickle asks for, as plain data. Lists, tuples and scalars stand for themselves."""

import dataclasses
from typing import Any

import numpy as np

from jaxckpt.buffers import Bytes
from jaxckpt.interop.spans import Span

_RENAMED = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "dill.dill": "dill._dill",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core._multiarray_umath": "numpy._core.multiarray",
    "numpy._core._multiarray_umath": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "cloudpickle.cloudpickle_fast": "cloudpickle.cloudpickle",
    "pathlib._local": "pathlib",
}


@dataclasses.dataclass(slots=True, eq=False)
class Global:
    """A name that the pickle would import. With an empty `name`, the module itself."""

    module: str
    name: str
    path: str = ""

    def __post_init__(self) -> None:
        self.path = f"{_RENAMED.get(self.module, self.module)}.{self.name}".rstrip(".")


@dataclasses.dataclass(slots=True, eq=False)
class Call:
    """The object that calling `function` would give, with all that the pickle then does to it."""

    function: Any
    args: tuple[Any, ...]
    is_new: bool = False
    """`function` is a class, and only its `__new__` would run."""
    state: Any = None
    items: list[Any] | None = None
    pairs: list[Any] | None = None
    """Keys and values in turn."""


@dataclasses.dataclass(slots=True, eq=False)
class Dict:
    """Keys and values in turn. Hashing a stranger's keys could overflow the stack."""

    pairs: list[Any]


@dataclasses.dataclass(slots=True, eq=False)
class Set:
    items: list[Any]


@dataclasses.dataclass(slots=True, eq=False)
class Persistent:
    """A reference to something outside the pickle."""

    reference: Any


@dataclasses.dataclass(slots=True, eq=False)
class LongText:
    """UTF-8 that is still in the file. Protocol 2 stores an array's bytes as text."""

    span: Span

    def text(self) -> str:
        return self.span.read_bytes().decode("utf-8", "surrogatepass")


def named_entries(node: Any) -> dict[str, Any]:
    """The entries of a `Dict` that have names."""
    pairs = node.pairs if isinstance(node, Dict) else []
    return {k: v for k, v in zip(pairs[::2], pairs[1::2], strict=True) if isinstance(k, str)}


@dataclasses.dataclass(slots=True)
class Payload:
    """A run of bytes, in any of the forms that the protocols have for one."""

    node: bytes | str | Span | LongText

    @classmethod
    def of(cls, node: Any) -> "Payload":
        # Python 2 had no bytes, so protocols up to 2 spell them as calls, which nest at most twice.
        for _ in range(2):
            match node:
                case Call(Global(path="_codecs.encode"), (inner, "latin1" | "latin-1")):
                    node = inner
                case Call(Global(path="builtins.bytes" | "builtins.bytearray"), args):
                    node = args[0] if args else b""
        if not isinstance(node, bytes | str | Span | LongText):
            raise ValueError("an array has no data")
        return cls(node)

    @property
    def size(self) -> int | range:
        if isinstance(self.node, LongText):
            return range(self.node.span.size // 2, self.node.span.size + 1)
        return self.node.size if isinstance(self.node, Span) else len(self.node)

    def read_bytes(self) -> bytes:
        node = self.node.text() if isinstance(self.node, LongText) else self.node
        if isinstance(node, Span):
            return node.read_bytes()
        return node.encode("latin1") if isinstance(node, str) else node

    def read(self) -> Bytes:
        if isinstance(self.node, Span):
            return self.node.read()
        return np.frombuffer(self.read_bytes(), np.uint8).copy()
