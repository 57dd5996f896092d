"""`jaxckpt show`: the leaves of one checkpoint."""

import argparse
import contextlib
import dataclasses
import json
import math
from typing import Any

import numpy as np

from jaxckpt.arrays.dtypes import holds_numbers, only_describing
from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.arrays.naming import shape_and_dtype
from jaxckpt.arrays.streaming import parts_of, streamed
from jaxckpt.cli import sources
from jaxckpt.cli.statistics import Stats
from jaxckpt.cli.tables import table
from jaxckpt.cli.terminal import Report, number_text, plain, progress
from jaxckpt.redaction import redact
from jaxckpt.text import counted, size_text
from jaxckpt.transforms.select import leaves_in, selected
from jaxckpt.tree.stored_types import Opaque

_LONGEST_VALUE = 60
_LONGEST_METADATA = 300


def run(args: argparse.Namespace) -> Report:
    with (
        contextlib.nullcontext() if args.stats else only_describing(),
        sources.opened(sources.place(args, args.path), args.step) as checkpoint,
    ):
        leaves = leaves_in(selected(checkpoint.tree, args.only, args.skip), args.only)
        stats = _stats(leaves) if args.stats else {}
    rows = [_describe(name, leaf) | stats.get(name, {}) for name, leaf in leaves.items()]
    arrays = [leaf for leaf in leaves.values() if isinstance(leaf, LazyArray)]
    size, values = (
        sum(each.nbytes for each in arrays),
        sum(math.prod(shape_and_dtype(each)[0]) for each in arrays),
    )
    lines = [sources.title(checkpoint)]
    if checkpoint.metrics:
        lines.append(
            "metrics: "
            + ", ".join(
                f"{name}={number_text(value)}" for name, value in checkpoint.metrics.items()
            )
        )
    metadata = redact(checkpoint.metadata)  # Earlier formats and other tools stored secrets.
    if metadata:
        text = json.dumps(plain(metadata), ensure_ascii=False)
        lines.append(f"metadata: {_shortened(text, _LONGEST_METADATA)}")
    lines += ["", *_table(rows, args.stats), ""]
    lines.append(
        f"{counted(len(rows), 'leaf', 'leaves')}, {counted(values, 'value')} in arrays, "
        f"{size_text(size)}"
    )
    if args.stats:
        nan, inf = (sum(each[kind] for each in stats.values()) for kind in ("nan", "inf"))
        lines.append(f"{nan:,} NaN, {inf:,} infinite")
    about = {
        "saved_at": checkpoint.saved_at,
        "metrics": checkpoint.metrics,
        "metadata": metadata,
    }
    return Report(sources.identity(checkpoint) | about | {"bytes": size, "leaves": rows}, lines)


def _describe(name: str, leaf: Any) -> dict[str, Any]:
    if isinstance(leaf, LazyArray):
        shape, dtype = shape_and_dtype(leaf)
        return {"name": name, "shape": shape, "dtype": dtype, "bytes": leaf.nbytes}
    if isinstance(leaf, Opaque):
        return {"name": name, "shape": (), "dtype": "object", "value": leaf.description}
    return {"name": name, "shape": (), "dtype": type(leaf).__name__, "value": leaf}


def _stats(leaves: dict[str, Any]) -> dict[str, dict[str, Any]]:
    names = {
        leaf: name
        for name, leaf in leaves.items()
        if isinstance(leaf, LazyArray) and holds_numbers(leaf.dtype) and not leaf.key_impl
    }
    stats = {name: Stats() for name in names.values()}
    requests, size = parts_of(names), sum(each.nbytes for each in names)
    with progress("reading", size) as bar, streamed(requests, bar.update) as parts:
        for request, part in zip(requests, parts, strict=True):
            stats[names[request.array]].add(part)
    for name, leaf in leaves.items():
        if isinstance(leaf, float):
            stats.setdefault(name, Stats()).add(np.array(leaf))
    return {name: dataclasses.asdict(each) for name, each in stats.items()}


def _table(leaves: list[dict[str, Any]], with_stats: bool) -> list[str]:
    columns = [field.name for field in dataclasses.fields(Stats)] if with_stats else []

    def row(leaf: dict[str, Any]) -> list[str]:
        is_array = "bytes" in leaf
        return [
            leaf["name"] or "(the state)",
            f"[{','.join(map(str, leaf['shape']))}]" if is_array else "",
            leaf["dtype"],
            size_text(leaf["bytes"]) if is_array else "",
            *(number_text(leaf.get(column)) for column in columns),
            "" if is_array else value_text(leaf["value"]),
        ]

    has_values = any("value" in leaf for leaf in leaves)
    header = ["name", "shape", "dtype", "size", *columns, "value" * has_values]
    return table(header, map(row, leaves), numbers=range(3, 4 + len(columns)))


def value_text(value: Any) -> str:
    if isinstance(value, str | bytes):
        value = value[: _LONGEST_VALUE + 1]
    return _shortened(repr(plain(value) if isinstance(value, int) else value), _LONGEST_VALUE)


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."
