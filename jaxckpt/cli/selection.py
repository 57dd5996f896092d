"""The part of a checkpoint that a command works on, under its new names and dtypes."""

import contextlib
import dataclasses
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.buffers import Array
from jaxckpt.cli.terminal import UsageError
from jaxckpt.format.reader import Reader, Request
from jaxckpt.text import shown
from jaxckpt.tree.containers import assemble
from jaxckpt.tree.dtypes import in_native_order, is_float
from jaxckpt.tree.flatten import Flat, Leaf, Node, map_leaves, named_leaves
from jaxckpt.tree.rename import renamed
from jaxckpt.tree.select import Subtrees, root_of, subtree
from jaxckpt.tree.stored import StoredArray


def select(
    tree: Any, only: str | None, skip: Sequence[str], rename: Mapping[str, str] | None = None
) -> Any:
    """In the order in which `load` applies these options."""
    root = root_of(only)
    tree = subtree(renamed(tree, rename), root)
    if not skip:
        return tree
    skipped = Subtrees("skip", skip, root)
    flat = Flat(tree, root)
    if all([leaf.name in skipped for leaf in flat.leaves]):  # noqa: C419 (each marks its pattern as used)
        raise UsageError("--skip leaves nothing.")
    if skipped.unused:
        raise UsageError(f"--skip {min(skipped.unused)!r} matches nothing.")
    return _without(flat.root, skipped)


def _without(node: Node, skipped: Subtrees) -> Any:
    if isinstance(node, Leaf):
        return node.value
    kind = node.level.kind
    assert kind is not None
    # In a list, the other items keep their places.
    kept = {
        key: None if child.name in skipped else _without(child, skipped)
        for key, child in zip(node.level.keys, node.children, strict=True)
        if not (issubclass(kind, dict) and child.name in skipped)
    }
    return assemble(kind, list(kept), list(kept.values()))


class _Cast(NamedTuple):
    name: str
    stored: StoredArray


class Converted(Reader):
    """A tree of another reader's leaves, with its real floats in `dtype` and native byte order."""

    def __init__(self, source: Reader, tree: Any, dtype: np.dtype[Any] | None) -> None:
        def converted(name: str, leaf: Any) -> Any:
            if not isinstance(leaf, StoredArray):
                return leaf
            is_real = is_float(leaf.dtype) and leaf.dtype.kind != "c"
            new = in_native_order(dtype if dtype is not None and is_real else leaf.dtype)
            # A writer gives each array a new source, so it must get arrays of its own.
            own = dataclasses.replace(leaf, dtype=new, weak=leaf.weak and new == leaf.dtype)
            self._stored[own] = _Cast(name, leaf)
            return own

        self._source = source
        self._stored: dict[StoredArray, _Cast] = {}
        super().__init__(
            source.location, source.format_name, map_leaves(tree, converted), source.step
        )
        self.object_arrays = [dataclasses.replace(array) for array in source.object_arrays]
        for own, stored in zip(self.object_arrays, source.object_arrays, strict=True):
            self._stored[own] = _Cast("", stored)
        self.metrics, self.metadata, self.hosts = source.metrics, source.metadata, source.hosts

    def read(self, requests: Sequence[Request]) -> Generator[tuple[int, Array], None, None]:
        inner = [Request(self._stored[array].stored, region) for array, region in requests]
        with contextlib.closing(self._source.read(inner)) as arriving:
            for number, values in arriving:
                array = requests[number].array
                yield number, _cast(values, array.dtype, self._stored[array].name)

    def reads_rows_cheaply(self, request: Request) -> bool:
        return self._source.reads_rows_cheaply(Request(self._stored[request.array].stored))


def _cast(values: Array, dtype: np.dtype[Any], name: str) -> Array:
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        new = values.astype(dtype)
        if is_float(dtype) and dtype.itemsize <= values.itemsize:
            lost = ~np.isfinite(new)
            if lost.any() and np.isfinite(values[lost]).any():
                raise UsageError(
                    f"{shown(name)} has values that are too large for {dtype}. "
                    "Choose a dtype with a wider range, or leave it out with --skip."
                )
    return new


def leaves_in(tree: Any, only: str | None = None) -> dict[str, Any]:
    """By name. None stands for nothing, as it does in a template."""
    leaves = named_leaves(tree, root_of(only))
    return {name: leaf for name, leaf in leaves if leaf is not None}
