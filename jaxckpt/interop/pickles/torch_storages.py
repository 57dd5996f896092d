"""The memory behind PyTorch's tensors, and where it lies in the older form of file."""

import dataclasses
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxckpt.arrays.lazy import WholeArray
from jaxckpt.buffers import Array, Bytes, as_array, as_bytes
from jaxckpt.interop.arrays import DType, checked_shape, native, parse_dtype
from jaxckpt.interop.pickles.machine import Machine
from jaxckpt.interop.pickles.nodes import Global
from jaxckpt.interop.spans import Cursor, Span

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_COUNT = struct.Struct("<q")
_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
    "QInt32": "int32",
    "Untyped": "uint8",
    "_Untyped": "uint8",
}


@dataclasses.dataclass(frozen=True)
class Storage:
    """The flat memory that tensors are views of."""

    dtype: DType
    size: int
    read: Callable[[int, int], Bytes]
    """Takes an offset and a size."""
    big_endian: bool = False

    def as_array(self) -> WholeArray:
        count = self.size // self.dtype.itemsize
        array = self.view(self.dtype, 0, (count,), (1,))
        return dataclasses.replace(array, load=WholeStorage(self, array.load))

    def view(self, dtype: DType, offset: Any, shape: Any, strides: Any) -> WholeArray:
        dims = checked_shape(shape, dtype.itemsize)
        if (
            not isinstance(strides, tuple | list)
            or len(strides) != len(dims)
            or not all(type(n) is int and 0 <= n < 1 << 58 for n in (offset, *strides))
        ):
            raise ValueError("a tensor has impossible strides")
        if not math.prod(dims):
            return WholeArray(dims, dtype, "torch", load=lambda: np.empty(dims, dtype))
        steps = [stride * dtype.itemsize for stride in strides]
        start = offset * dtype.itemsize
        size = dtype.itemsize + sum((n - 1) * step for n, step in zip(dims, steps, strict=True))
        if start + size > self.size:
            raise ValueError("a tensor reaches past the end of its storage")

        def load() -> Array:
            values = native(np.ndarray(dims, dtype, self.read(start, size), strides=steps))
            return _swapped(values) if self.big_endian else values

        return WholeArray(dims, dtype, "torch", load=load)


@dataclasses.dataclass(frozen=True)
class WholeStorage:
    """Lets a storage pass through the converter as an array, and still be viewed."""

    storage: Storage
    load: Callable[[], Array]

    def __call__(self) -> Array:
        return self.load()


def _swapped(values: Array) -> Array:
    width = values.itemsize // (2 if values.dtype.kind == "c" else 1)
    data = as_bytes(values).reshape(-1, width)[:, ::-1].copy().ravel()
    return as_array(data, values.dtype, values.shape)


def describe_storage(reference: Any) -> tuple[str, DType, int]:
    """The key, the dtype and the size in bytes."""
    match reference:
        case ("storage", Global(name=name), str(key), _, int(count), *_) if 0 <= count < 1 << 58:
            kind = name.removesuffix("Storage")
            dtype = parse_dtype(_STORAGE_DTYPES.get(kind, name))
            if dtype.itemsize:
                return key, dtype, count * dtype.itemsize
    raise ValueError("a tensor has no storage")


def parse_legacy(
    span: Span, header_limit: int | None = None
) -> tuple[Any, Callable[[Any], Storage]]:
    """The graph of a file from before PyTorch 1.6, and a function that finds its storages.

    It is five pickles, then each storage's length and values. Only the pickle says how wide those
    values are, so every reference must be known before any storage can be found.
    """
    cursor = Cursor(span.part(0, min(span.size, header_limit or span.size)))
    if Machine(cursor).run() != LEGACY_MAGIC:
        raise ValueError("it does not start as a PyTorch file")
    for _ in ("version", "system"):
        Machine(cursor).run()
    machine = Machine(cursor)
    graph = machine.run()
    declared = {}
    for node in machine.references:
        match node.reference:
            case ("storage", *_):
                key, dtype, size = describe_storage(node.reference)
                declared[key] = (dtype, size)
    keys = Machine(cursor).run()
    if not isinstance(keys, list) or not all(isinstance(k, str) and k in declared for k in keys):
        raise ValueError("its list of storages does not fit its tensors")
    cursor, spans = Cursor(span.part(cursor.position)), {}
    for key in keys:
        dtype, size = declared[key]
        if cursor.number(_COUNT) * dtype.itemsize != size:
            raise ValueError("a storage has the wrong length")
        spans[key] = cursor.skip(size)

    def find(reference: Any) -> Storage:
        key, dtype, size = describe_storage(reference)
        if key not in spans:
            raise ValueError("a tensor's storage is missing")
        data = spans[key].part(0, size)
        match reference:
            case (_, _, _, _, _, (_, int(offset), int(count))):
                data = data.part(offset * dtype.itemsize, count * dtype.itemsize)
        return Storage(dtype, data.size, lambda start, size: data.part(start, size).read())

    return graph, find
