"""T5X and early Orbax: a msgpack tree that has a description in place of each large array."""

import dataclasses
import json
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxckpt.interop.arrays import parse_dtype
from jaxckpt.interop.zarr import DESCRIPTIONS, ZarrArray, zarr_array
from jaxckpt.interop.zarr_chunks import Store
from jaxckpt.text import listing
from jaxckpt.threads import run_all

logger = logging.getLogger("jaxckpt")

_LONGEST_PATH = 4096


class _Place(NamedTuple):
    parent: Any
    key: Any
    name: str
    """The keys that lead here, with dots between. Both tools name an array's folder so."""


def resolve_specs(tree: Any, store: Store, *, is_orbax: bool) -> bool:
    """Puts the arrays in the places of TensorStore's specs. Returns whether there were any."""
    is_t5x = isinstance(tree, dict) and tree.keys() >= {"version", "optimizer"}
    places = _places_of_arrays(tree, store, is_t5x, is_orbax)

    def resolve(place: _Place) -> None:
        spec = place.parent[place.key]
        array = zarr_array(store, _folder_of(spec, place.name), "numpy")
        match spec:
            case {"metadata": {"shape": list(shape)}} if tuple(shape) != array.shape:
                raise ValueError(f"its array {array.name!r:.200} has another shape than it lists")
        place.parent[place.key] = _with_bfloat16(array) if is_t5x else array

    run_all(resolve, places)
    return bool(places)


def resolve_names(tree: Any, store: Store) -> None:
    """The same for Orbax before 0.1, which wrote just the folder's name, with no mark."""
    places = [
        each
        for each in _leaves(tree, "")
        if isinstance(text := each.parent[each.key], str) and text == each.name
    ]
    if any(_has_array(store, each.name) for each in places):
        for parent, key, name in places:
            parent[key] = zarr_array(store, name, "numpy")


def _leaves(node: Any, prefix: str) -> Iterator[_Place]:
    for key in node if isinstance(node, dict) else range(len(node)) if type(node) is list else ():
        if isinstance(node[key], dict | list) and not _looks_like_spec(node[key]):
            yield from _leaves(node[key], f"{prefix}{key}."[-_LONGEST_PATH:])
        elif isinstance(node[key], dict | str):
            yield _Place(node, key, f"{prefix}{key}")


def _looks_like_spec(value: Any) -> bool:
    match value:
        case {"driver": "zarr" | "zarr3", "kvstore": dict() | str()}:
            return True
    return False


def _places_of_arrays(tree: Any, store: Store, is_t5x: bool, is_orbax: bool) -> list[_Place]:
    """A job's settings may hold the spec of a dataset, which lies elsewhere."""
    specs = [
        (place, spec, _folder_of(spec, place.name))
        for place in _leaves(tree, "")
        if _looks_like_spec(spec := place.parent[place.key])
    ]
    present = {folder for _, _, folder in specs if _has_array(store, folder)}
    places, doubtful = [], []
    for place, spec, folder in specs:
        is_named_as_one = folder == place.name
        if (
            folder in present
            or (is_t5x and place.name.startswith("optimizer."))
            or ((is_orbax or present) and ("metadata" in spec or is_named_as_one))
        ):
            places.append(place)
        elif is_named_as_one:
            doubtful.append(place.name)
    if doubtful:
        logger.warning(
            "These describe Zarr arrays that are not beside the file, so they stay descriptions: "
            "%s.",
            listing(doubtful),
        )
    return places


def _has_array(store: Store, name: str) -> bool:
    try:
        return any(store.get(f"{name}/{key}") for key in DESCRIPTIONS)
    except ValueError:  # It is no name of a folder.
        return False


def _folder_of(spec: dict[str, Any], name: str) -> str:
    """Only the end of the path counts: it may name a stand-in bucket or a temporary folder."""
    store = spec["kvstore"]
    parts = [store if isinstance(store, str) else store.get("path"), spec.get("path")]
    path = "/".join(part.strip("/") for part in parts if part and isinstance(part, str))
    # A key may hold a slash, as Haiku's do.
    return name if name and path.endswith(f"/{name}") else path.rpartition("/")[2]


def _with_bfloat16(array: ZarrArray) -> ZarrArray:
    """T5X stored bfloat16 as uint16 while Zarr lacked it, and has never had a true uint16."""
    metadata = json.loads(array.metadata)
    if metadata.get("dtype") != "<u2":
        return array
    renamed = json.dumps(metadata | {"dtype": "bfloat16"}).encode()
    return dataclasses.replace(array, dtype=parse_dtype("bfloat16"), metadata=renamed)
