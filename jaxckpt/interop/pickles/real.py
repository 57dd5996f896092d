"""Really unpickles a file, which runs its code. Only for callers who passed `allow_pickle`."""

import dis
import importlib
import pickle
import sys
import types
from typing import Any, BinaryIO, ClassVar

import jax
import ml_dtypes
import numpy as np

_OLD_ARRAYS = ("_reconstruct_array", "reconstruct_device_array")
_STANDARD_STEPS: dict[int, Any] = pickle._Unpickler.dispatch


def unpickle(stream: BinaryIO) -> Any:
    return _Unpickler(stream, encoding="latin1").load()


def _jax_array(function: Any, args: Any, state: Any, details: dict[str, Any]) -> Any:
    """JAX's own function rejects the details that older versions recorded."""
    values = function(*args)
    values.__setstate__(state)
    if jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype:
        return values  # JAX would cut it to 32 bits.
    if details.get("weak_type") and not values.shape:
        weak = jax.numpy.asarray(values.item())
        if weak.dtype == values.dtype:
            return weak
    return jax.device_put(values)


def _is_this_pythons(bytecode: bytes) -> bool:
    """Whether each instruction exists and has the blank slots that this version puts after it.

    A pickle does not record its Python, and calling another version's bytecode crashes.
    """
    slots: Any = dis._inline_cache_entries  # type: ignore[attr-defined]
    opcodes, index = bytecode[::2], 0
    while index < len(opcodes):
        name = dis.opname[opcodes[index]]
        count = slots.get(name, 0) if isinstance(slots, dict) else slots[opcodes[index]]
        blanks = opcodes[index + 1 : index + 1 + count]
        if name == "CACHE" or name.startswith("<") or blanks != bytes(count):
            return False
        index += 1 + count
    return dis.opmap["RESUME"] in opcodes


class _Unpickler(pickle._Unpickler):
    """The Python unpickler, as only its steps can be replaced."""

    dispatch: ClassVar[dict[int, Any]] = dict(_STANDARD_STEPS)
    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("jax.") and name in _OLD_ARRAYS:
            return _jax_array
        if module in ("builtins", "__builtin__"):
            if name == "bfloat16":
                return ml_dtypes.bfloat16
            # dill's own names for two things that have none.
            if name == "__main__":
                return vars(sys.modules["__main__"])
            if name == "NoneType":
                return type(None)
        if module == "dill.dill":
            return getattr(importlib.import_module("dill._dill"), name)
        return super().find_class(module, name)

    def _build(self) -> None:
        # One bfloat16 dtype serves the whole process, and an old state would spoil it for JAX.
        target = self.stack[-2]
        if isinstance(target, np.dtype) and target.isbuiltin:
            self.stack.pop()
        else:
            _STANDARD_STEPS[pickle.BUILD[0]](self)

    def _reduce(self) -> None:
        function, args = self.stack[-2:]
        if function is types.CodeType or getattr(function, "__name__", None) == "_create_code":
            # dill may put a table of line numbers first.
            bytecode = next((arg for arg in args[1:] if isinstance(arg, bytes)), b"")
            if not _is_this_pythons(bytecode):
                raise pickle.UnpicklingError(
                    "its functions were compiled by another Python version"
                )
        _STANDARD_STEPS[pickle.REDUCE[0]](self)

    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.REDUCE[0]] = _reduce
