"""What an array is, without its values."""

import dataclasses
import math
from typing import Any, Literal, TypeAlias

import numpy as np

ArrayKind: TypeAlias = Literal["numpy", "scalar", "jax", "torch"]
"""What an array was when it was saved. A "scalar" is a NumPy scalar such as `np.float32(1)`."""
SpecMembers: TypeAlias = tuple[tuple[int, ...], np.dtype[Any], ArrayKind, bool, str | None]


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class ArraySpec:
    """For typed PRNG keys, shape and dtype are their data's."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    kind: ArrayKind = "numpy"
    weak: bool = False
    key_impl: str | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def members(self) -> SpecMembers:
        """The first arguments of any subclass, for an array like this one."""
        return self.shape, self.dtype, self.kind, self.weak, self.key_impl
