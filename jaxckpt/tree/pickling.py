"""What `allow_pickle` adds: a tree's classes, functions and unknown leaves, through dill.

The tree is pickled with `SLOT` in place of each array. Loaded, that is the template for a restore.
"""

import dataclasses
import io
import pkgutil
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxckpt.arrays.facade import Lazy
from jaxckpt.arrays.kinds import array_kind, describe
from jaxckpt.errors import UnsupportedError
from jaxckpt.jax_versions import REF_CLASS
from jaxckpt.text import shown
from jaxckpt.tree.flatten import Branch, Flat, Leaf, fold
from jaxckpt.tree.holders import NNX, REF
from jaxckpt.tree.libraries import is_transformed
from jaxckpt.tree.nnx_states import as_nnx_has_it
from jaxckpt.tree.per_host import PerHost


class Slot:
    """In a template: whatever the checkpoint has here, as a load without a template gives it."""

    __slots__ = ("unused",)  # An object with no attributes would pass for a program's constant.


SLOT = Slot()


class Pickled(NamedTuple):
    template: Any
    objects: list[Any]
    """The unknown leaves, by `Opaque.index`."""


def dumps(flat: Flat, unknown: Sequence[Leaf]) -> tuple[bytes, list[Any]]:
    """The pickle, and the arrays inside objects, which it refers to by number."""
    arrays: dict[int, tuple[int, Any]] = {}
    try:
        template = fold(flat.root, _hollow_leaf, _hollow_branch)
        data = _dump((template, [leaf.value for leaf in unknown]), arrays)
    except Exception as error:
        suspects: list[Leaf | Branch] = [*unknown, *(b for b in flat.branches if b.level.holder)]
        name = next((each.name for each in suspects if not _can_dump(each.value)), "")
        raise UnsupportedError(f"Cannot pickle {shown(name)}: {error}") from error
    return data, [array for _, array in arrays.values()]


def loads(data: bytes, arrays: Sequence[Any], where: object) -> Pickled:
    try:
        return Pickled(*_load(data, arrays))
    except Exception as error:
        raise UnsupportedError(
            f"Cannot unpickle the objects of {where}: {type(error).__name__}: {error}. "
            "Load it with a template, or without allow_pickle."
        ) from error


def _hollow_leaf(leaf: Leaf) -> Any:
    return SLOT if isinstance(leaf.value, PerHost | Lazy) or array_kind(leaf.value) else leaf.value


def _hollow_branch(branch: Branch, children: list[Any]) -> Any:
    if branch.level.holder is NNX:
        nnx = sys.modules["flax.nnx"]
        state = nnx.State(as_nnx_has_it(children[0], with_refs=True))
        return _Call(nnx.merge, (nnx.graphdef(branch.value), state))
    return branch.level.build(children)


@dataclasses.dataclass
class _Call:
    """Unpickles as the result of the call."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def _can_dump(value: Any) -> bool:
    try:
        return bool(_dump(value, {}))
    except Exception:
        return False


def _dump(value: Any, arrays: dict[int, tuple[int, Any]]) -> bytes:
    import dill

    definitions: dict[int, Any] = {}

    def persistent_id(item: Any) -> Any:
        if not _is_defined_by_program(item):
            return _array_id(item, arrays)
        if id(item) not in definitions:
            name = "" if is_transformed(item) and not _is_in_main(item) else item.__qualname__
            definitions[id(item)] = ("defined", name, _definition(item, arrays))
        return definitions[id(item)]

    buffer = io.BytesIO()
    pickler = dill.Pickler(buffer, protocol=5, recurse=True)
    pickler.persistent_id = persistent_id
    pickler.reducer_override = _reduced
    pickler.dump(value)
    return buffer.getvalue()


def _reduced(item: Any) -> Any:
    if type(item) is REF_CLASS:
        return jax.new_ref, (REF.get(item),)
    name = is_transformed(item) and _import_name(item)
    return (pkgutil.resolve_name, (name,)) if name else NotImplemented


def _import_name(item: Any) -> str | None:
    """JAX's public modules go first, as its private ones change."""
    name, own = getattr(item, "__name__", ""), getattr(item, "__module__", "")
    for module in ("jax.nn", "jax.numpy", "jax.lax", own):
        if module != "__main__" and getattr(sys.modules.get(module), name, None) is item:
            return f"{module}:{name}"
    return None


def _array_id(item: Any, arrays: dict[int, tuple[int, Any]]) -> Any:
    if item is SLOT:
        return ("slot",)
    kind = array_kind(item)
    if kind in (None, "scalar") or isinstance(item, jax.ShapeDtypeStruct) or not describe(item):
        return None
    if kind == "torch" and type(item).__name__ != "Tensor":
        return None  # A Parameter pickles itself around a plain tensor, which then comes by here.
    return ("array", arrays.setdefault(id(item), (len(arrays), item))[0])


def _is_defined_by_program(item: Any) -> bool:
    """Whether it is a class or function that another program cannot import."""
    if isinstance(item, type):
        return item.__module__ == "__main__" or "<locals>" in item.__qualname__
    if is_transformed(item):
        return not _import_name(item)
    return isinstance(item, types.FunctionType) and _is_in_main(item)


def _is_in_main(item: Any) -> bool:
    name = getattr(item, "__qualname__", "")
    return item.__module__ == "__main__" and getattr(sys.modules["__main__"], name, None) is item


def _definition(item: Any, arrays: dict[int, tuple[int, Any]]) -> bytes | None:
    from jaxckpt.tree.class_copies import CopyingPickler

    class Pickler(CopyingPickler):
        def persistent_id(self, inner: Any) -> Any:
            return _array_id(inner, arrays)

    buffer = io.BytesIO()
    try:
        Pickler(buffer, protocol=5).dump(item)
    except Exception:
        if not _is_in_main(item):
            raise
        return None  # The program that saved it still finds it by name.
    return buffer.getvalue()


def _load(data: bytes, arrays: Sequence[Any]) -> Any:
    import dill

    copies: dict[bytes, Any] = {}

    def persistent_load(reference: tuple[Any, ...]) -> Any:
        if reference[0] != "defined":
            return SLOT if reference[0] == "slot" else arrays[reference[1]]
        # The program's own class where it has one: a copy would be another pytree type to `jit`.
        _, name, definition = reference
        if hasattr(sys.modules["__main__"], name) or definition is None:
            return getattr(sys.modules["__main__"], name)
        if definition not in copies:
            copies[definition] = _load(definition, arrays)
        return copies[definition]

    unpickler = dill.Unpickler(io.BytesIO(data), ignore=True)
    unpickler.persistent_load = persistent_load
    return unpickler.load()
