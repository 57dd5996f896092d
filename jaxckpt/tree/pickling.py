"""What `allow_pickle` adds: a tree's classes, functions and unknown leaves, through dill.

The tree is pickled with `SLOT` in place of each array. Loaded, that is the template for a restore.
"""

import dataclasses
import enum
import io
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxckpt.errors import UnsupportedError
from jaxckpt.tree.arrays import array_kind, describe
from jaxckpt.tree.flatten import Branch, Flat, Leaf, fold, shown
from jaxckpt.tree.holders import NNX
from jaxckpt.tree.per_host import PerHost


class Slot(enum.Enum):
    """In a template: whatever the checkpoint has here, as a load without a template gives it."""

    SLOT = 0


SLOT = Slot.SLOT


class Pickled(NamedTuple):
    template: Any
    objects: list[Any]
    """The unknown leaves, by `Opaque.index`."""


def dumps(flat: Flat, unknown: Sequence[Leaf]) -> tuple[bytes, list[Any]]:
    """The pickle, and the arrays inside objects, which it refers to by number."""
    arrays: dict[int, tuple[int, Any]] = {}
    try:
        template = fold(flat.root, _hollow_leaf, _hollow_branch)
        data = _dump((template, [leaf.value for leaf in unknown]), arrays, by_name=True)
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
    return SLOT if isinstance(leaf.value, PerHost) or array_kind(type(leaf.value)) else leaf.value


def _hollow_branch(branch: Branch, children: list[Any]) -> Any:
    if branch.level.holder is NNX:
        nnx = sys.modules["flax.nnx"]
        return _Call(nnx.merge, (nnx.graphdef(branch.value), children[0]))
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
        return bool(_dump(value, {}, by_name=True))
    except Exception:
        return False


def _dump(value: Any, arrays: dict[int, tuple[int, Any]], *, by_name: bool) -> bytes:
    import dill

    definitions: dict[int, Any] = {}

    def persistent_id(item: Any) -> Any:
        if item is SLOT:
            return ("slot",)
        if _is_array(item):
            return ("array", arrays.setdefault(id(item), (len(arrays), item))[0])
        if by_name and _is_defined_in_main(item):
            if id(item) not in definitions:
                definitions[id(item)] = ("main", item.__name__, _definition(item, arrays))
            return definitions[id(item)]
        return None

    buffer = io.BytesIO()
    pickler = dill.Pickler(buffer, protocol=5, recurse=True)
    pickler.persistent_id = persistent_id
    pickler.dump(value)
    return buffer.getvalue()


def _is_array(item: Any) -> bool:
    kind = array_kind(type(item))
    if kind in (None, "scalar") or isinstance(item, jax.ShapeDtypeStruct):
        return False
    # A torch Parameter pickles itself around a plain tensor, which then comes by here.
    return (kind != "torch" or type(item).__name__ == "Tensor") and describe(item) is not None


def _is_defined_in_main(item: Any) -> bool:
    return (
        isinstance(item, type | types.FunctionType)
        and item.__module__ == "__main__"
        and getattr(sys.modules["__main__"], item.__name__, None) is item
    )


def _definition(item: Any, arrays: dict[int, tuple[int, Any]]) -> bytes | None:
    """A copy of a class or function, for a program that has none of that name."""
    try:
        return _dump(item, arrays, by_name=False)
    except Exception:
        return None


def _load(data: bytes, arrays: Sequence[Any]) -> Any:
    import dill

    definitions: dict[str, Any] = {}

    def persistent_load(reference: tuple[Any, ...]) -> Any:
        if reference[0] != "main":
            return SLOT if reference[0] == "slot" else arrays[reference[1]]
        # The program's own class where it has one: a copy would be another pytree type to `jit`.
        _, name, definition = reference
        if hasattr(sys.modules["__main__"], name) or definition is None:
            return getattr(sys.modules["__main__"], name)
        if name not in definitions:
            definitions[name] = _registered(_load(definition, arrays))
        return definitions[name]

    unpickler = dill.Unpickler(io.BytesIO(data), ignore=True)
    unpickler.persistent_load = persistent_load
    return unpickler.load()


def _registered(item: Any) -> Any:
    """A copy of a Flax dataclass is a pytree only once it is registered in its turn."""
    if "_flax_dataclass" in vars(item) and jax.tree_util.all_leaves([object.__new__(item)]):
        fields = dataclasses.fields(item)
        data = [field.name for field in fields if field.metadata.get("pytree_node", True)]
        static = [field.name for field in fields if field.name not in data]
        jax.tree_util.register_dataclass(item, data, static)
    return item
