"""A model in several files, with a JSON index whose `weight_map` gives the file of each array."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from jaxckpt.interop.checkpoint import ForeignCheckpoint
from jaxckpt.interop.refusals import not_a_checkpoint
from jaxckpt.interop.spans import ClosedSource, Span, inside
from jaxckpt.interop.trees import json_if_readable, nested, read_json
from jaxckpt.storage import Location, Source

_SHARD_NUMBER = re.compile(r"-\d+(?=-of-\d+\.)")


def read_index(span: Span, read_part: Callable[[Source], ForeignCheckpoint]) -> ForeignCheckpoint:
    """Joins all that the shards hold. Where two hold one name, the index says which counts."""
    location = span.source.location
    # The metadata before the map may be long, but a log of gigabytes is not worth parsing.
    if not location.name.endswith(".index.json") and b'"weight_map"' not in span.head(1 << 20):
        raise not_a_checkpoint(span)
    match read_json(span):
        case {"weight_map": dict(file_of), **rest}:
            pass
        case _:
            raise not_a_checkpoint(span)
    places = {name: inside(location.parent, name) for name in map(_as_name, file_of.values())}
    places |= {name: location.parent / name for name in _unlisted_shards(location.parent, places)}
    sources = {name: ClosedSource(place) for name, place in places.items()}
    parts = {name: read_part(source) for name, source in sources.items()}
    values = _joined(file_of, {name: dict(_entries(part)) for name, part in parts.items()})
    format_name = next((part.format_name for part in parts.values()), "safetensors")
    tree = nested(values) if format_name == "msgpack" else values
    size = sum(source.size for source in sources.values())
    checkpoint = ForeignCheckpoint(location, format_name, tree, size, None)
    checkpoint.other_files = list(places.values())
    if isinstance(metadata := rest.get("metadata"), dict):
        checkpoint.metadata = metadata
    return checkpoint


def is_a_part_of(index: Location, name: str, files: Collection[str]) -> bool:
    """Whether an index lists that file, and only others that are among `files` too."""
    match json_if_readable(index):
        case {"weight_map": dict(file_of)}:
            listed = set(map(str, file_of.values()))
            return {name} < listed <= set(files)
    return False


def _as_name(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"it names {value!r:.200}, which is no file")
    return value


def _unlisted_shards(folder: Location, listed: Collection[str]) -> list[str]:
    """Returns the files that are numbered as shards of the same set as the listed ones."""
    sets = {_SHARD_NUMBER.sub("-#", name) for name in listed if _SHARD_NUMBER.search(name)}
    if not sets:
        return []
    others = sorted(each.name for each in folder.entries() if each.name not in listed)
    return [name for name in others if _SHARD_NUMBER.sub("-#", name) in sets]


def _entries(part: ForeignCheckpoint) -> Iterator[tuple[str, Any]]:
    if not isinstance(part.tree, dict):
        raise ValueError(f"{part.location.name} holds no named arrays")

    def below(node: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in node.items():
            # Each file of a sharded Flax model holds a part of the nested tree.
            if part.format_name == "msgpack" and isinstance(value, dict):
                yield from below(value, f"{prefix}{key}/")
            else:
                yield f"{prefix}{key}", value

    return below(part.tree, "")


def _joined(file_of: dict[str, str], contents: dict[str, dict[str, Any]]) -> dict[str, Any]:
    values = {}
    for name, file_name in file_of.items():
        if name not in contents[file_name]:
            raise ValueError(f"{file_name} does not hold {name!r:.200}")
        values[name] = contents[file_name][name]
    for file_name, content in contents.items():
        for name, value in content.items():
            if name in file_of:
                continue
            if name in values:
                raise ValueError(f"it omits {name!r:.200}, which {file_name} and another both hold")
            values[name] = value
    return values
