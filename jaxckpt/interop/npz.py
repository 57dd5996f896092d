"""NumPy's .npz and .npy files."""

import ast
import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxckpt.arrays.lazy import WholeArray
from jaxckpt.buffers import Bytes
from jaxckpt.interop.arrays import DType, checked_shape, fortran_array, packed_array, parse_dtype
from jaxckpt.interop.pickles.machine import Machine
from jaxckpt.interop.pickles.rules import to_tree
from jaxckpt.interop.problems import Refusal
from jaxckpt.interop.span_arrays import array_in
from jaxckpt.interop.spans import Cursor, MemorySource, Span
from jaxckpt.interop.trees import read_json
from jaxckpt.interop.zips import Member
from jaxckpt.storage import Location

NPY_MAGIC = b"\x93NUMPY"
_USUAL_HEADER = 1 << 10
_MAX_HEADER = 1 << 16
_MAX_JSON_LINE = 1 << 20


@dataclasses.dataclass
class _Header:
    size: int
    shape: tuple[int, ...]
    dtype: DType
    fortran: bool

    @property
    def data_size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def array(self, read: Callable[[], Bytes], size: int) -> WholeArray:
        return (fortran_array if self.fortran else packed_array)(read, size, self.dtype, self.shape)


def parse_npz(location: Location, members: Mapping[str, Member]) -> dict[str, Any]:
    flat = {}
    for name, member in members.items():
        key = name.removesuffix(".npy")
        flat[name if key in members else key] = _member_value(location, member)
    return flat


def parse_npy(span: Span) -> Any:
    """One array, or a list where several follow each other, as Equinox writes them."""
    cursor, values = Cursor(span), []
    # A program that writes a line of JSON before the arrays may also end them with a newline.
    while cursor.peek(3) not in (b"", b"\n", b"\r\n"):
        header = _header(cursor.peek)
        cursor.skip(header.size)
        if header.dtype.hasobject:
            values.append(to_tree(Machine(cursor).run()))
        else:
            data = cursor.skip(header.data_size)
            values.append(
                header.array(data.read, data.size)
                if header.fortran
                else array_in(data, header.dtype, header.shape)
            )
    return values[0] if len(values) == 1 else values


def after_json_line(span: Span) -> tuple[Any, Span] | None:
    """Equinox's manual writes a model's settings as a line of JSON before its arrays."""
    length = span.head(_MAX_JSON_LINE).find(b"\n" + NPY_MAGIC)
    return None if length < 0 else (read_json(span.part(0, length)), span.part(length + 1))


def _member_value(location: Location, member: Member) -> Any:
    if member.head(len(NPY_MAGIC)) != NPY_MAGIC:
        return member.read().tobytes()
    header = _header(member.head)
    if header.dtype.hasobject:
        pickled = Span.of(MemorySource(location, member.read(header.size)))
        return to_tree(Machine(Cursor(pickled)).run())
    return header.array(lambda: member.read(header.size), member.size - header.size)


def _header(head: Callable[[int], bytes]) -> _Header:
    start = head(_USUAL_HEADER)
    if len(start) < 12:
        raise EOFError
    if not start.startswith(NPY_MAGIC):
        raise ValueError("other bytes follow its array")
    text_start = 10 if start[6] == 1 else 12
    size = text_start + int.from_bytes(start[8:text_start], "little")
    if size > _MAX_HEADER:
        raise Refusal(f"has an array header of over {_MAX_HEADER:,} bytes, which is the limit")
    text = (start if size <= len(start) else head(size))[:size]
    if len(text) < size:
        raise EOFError
    match _literal(text[text_start:].decode("utf-8" if start[6] >= 3 else "latin1")):
        case {"descr": descr, "fortran_order": bool(fortran), "shape": shape}:
            dtype = _dtype(descr)
            return _Header(size, checked_shape(shape, dtype.itemsize), dtype, fortran)
    raise ValueError("an array's header is unreadable")


def _literal(text: str) -> Any:
    # Python 2 wrote shapes as (3L, 4L).
    for attempt in (text, text.replace("L,", ",").replace("L)", ")")):
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(attempt)
        except (SyntaxError, ValueError, TypeError, MemoryError, OverflowError):
            continue
    return None


def _dtype(descr: Any) -> DType:
    if descr in ("|O", "|O8", "|O4"):
        return np.dtype(object)
    # NumPy records no name for the dtypes of ml_dtypes. Only bfloat16 has two bytes, and "<f1" is
    # float8_e5m2's alone. The other 8-bit ones cannot be told apart, and stay raw.
    if descr in ("|V2", "<V2"):
        return parse_dtype("bfloat16")
    if descr == "<f1":
        return parse_dtype("float8_e5m2")
    if isinstance(descr, str):
        return parse_dtype(descr)
    try:
        with warnings.catch_warnings(action="ignore"):
            dtype: DType = np.lib.format.descr_to_dtype(descr)
    except (TypeError, LookupError, SyntaxError, OverflowError) as error:
        raise ValueError("an array's dtype is unreadable") from error
    if dtype.subdtype:
        raise ValueError("an array's dtype is unreadable")
    return dtype
