"""Tells whether a folder is one checkpoint, and of which tool, from little more than its names."""

import re
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from jaxckpt.format.names import MANIFEST, is_payload
from jaxckpt.interop import big_vision, orbax
from jaxckpt.interop.axlearn import AXLEARN
from jaxckpt.interop.jax_pytrees import JAX_PYTREE
from jaxckpt.interop.levanter import LEVANTER
from jaxckpt.interop.names import Verdict, gives_way, is_temporary, judge_file, step_in
from jaxckpt.interop.shard_sets import is_a_part_of
from jaxckpt.interop.torch_distributed import is_distributed
from jaxckpt.interop.zarr_chunks import OCDBT_MANIFEST
from jaxckpt.interop.zarr_trees import ZarrTool, file_names
from jaxckpt.storage import Entry, Location
from jaxckpt.text import decoded

_MODEL_STATES = re.compile(r".*model_states\.pt")
_MODEL_FILES = re.compile(
    r"(model|diffusion_pytorch_model|adapter_model)\.safetensors|"
    r"(diffusion_)?(pytorch_model\.bin|flax_model\.msgpack)"
)
_ZARR_TOOLS = (JAX_PYTREE, AXLEARN, LEVANTER, big_vision.BIG_VISION)
INDEX = re.compile(r"(?P<whole>.*\.(safetensors|bin|msgpack))\.index(\.\w+)?\.json")
SHARD = re.compile(r".*(model|weights|params).*-\d+-of-\d+\.(safetensors|bin|msgpack)")


class Layout(NamedTuple):
    kind: Literal[
        "orbax", "zarr", "deepspeed", "torch-distributed", "file", "shards without an index"
    ]
    location: Location
    """The folder or file to open."""
    entries: Sequence[Entry] = ()
    tool: ZarrTool | None = None
    """Which tool wrote a tree of Zarr arrays."""

    def why_unfinished(self) -> str | None:
        """Returns the error's text for a tree of Zarr arrays whose tool did not finish it."""
        reason = self.tool and self.tool.why_unfinished(self.location, self.entries)
        if self.tool is None or reason is None:
            return None
        return f"{self.location} is an unfinished checkpoint of {self.tool.title}. {reason}"


def model_states(entries: Sequence[Entry]) -> list[str]:
    return sorted(each.name for each in entries if _MODEL_STATES.fullmatch(each.name))


def layout_of(folder: Location, entries: Sequence[Entry]) -> Layout | None:
    if _is_ours(entries):
        return None
    if any(entry.name in (*orbax.STEP_MARKS, "_METADATA") for entry in entries):
        return Layout("orbax", folder, entries)
    for tool in _ZARR_TOOLS:
        if tool.matches(folder, entries):
            return Layout("zarr", folder, entries, tool)
    if model_states(entries):
        return Layout("deepspeed", folder, entries)
    if orbax.is_item(folder, entries):
        return Layout("orbax", folder, entries)
    # A finished run often has its final weights beside its steps. It still means its highest step.
    own_step = step_in(folder.name)
    steps = [each for each in entries if _is_step_like(each) and step_in(each.name) != own_step]
    files = [entry.name for entry in entries if not entry.is_folder]
    if not steps and (weights := _weights_file(folder, files, own_step is not None)):
        return Layout("file", folder / weights)
    # Trainers put a numbered file for each rank beside it.
    if not any(each.is_folder for each in steps) and is_distributed(folder, entries):
        return Layout("torch-distributed", folder, entries)
    if steps:
        return None
    inner = [entry.name for entry in entries if entry.is_folder]
    if inner:
        tag = _tag(folder) if "latest" in files and (folder / "latest").size() else "checkpoint"
        if tag in inner and model_states(listing := (folder / tag).entries()):
            return Layout("deepspeed", folder / tag, listing)
    if orbax.is_step(folder, entries):
        return Layout("orbax", folder, entries)
    if any(SHARD.fullmatch(name) for name in files):
        return Layout("shards without an index", folder)
    return None


def layout_at(path: Location) -> Layout | None:
    """As `layout_of`, for a path that a user gave, which may be big_vision's name for a series."""
    entries = path.entries()
    newest = None if entries else big_vision.newest_of(path)
    if newest is not None:
        return Layout("zarr", newest, newest.entries(), big_vision.BIG_VISION)
    return layout_of(path, entries)


def is_scratch(entry: Entry) -> bool:
    """Whether its name marks it as not yet in place. big_vision's `-tmp` does not mean that."""
    if entry.is_folder and big_vision.STEP_FOLDER.fullmatch(entry.name):
        return is_temporary(entry.name.removesuffix("-tmp"))
    return is_temporary(entry.name)


def indexes_in_force(folder: Location, files: Collection[str]) -> list[str]:
    """Leaves out an index that is stale: the model was later saved beside it as one file."""
    names = []
    for name in sorted(files):
        found = INDEX.fullmatch(name)
        if found is None:
            continue
        if found["whole"] not in files or is_a_part_of(folder / name, found["whole"], files):
            names.append(name)
    return names


def _is_ours(entries: Sequence[Entry]) -> bool:
    files = file_names(entries)
    # Levanter has a file of the same name beside its database.
    has_manifest = MANIFEST in files and OCDBT_MANIFEST not in files
    return has_manifest or any(is_payload(entry.name) for entry in entries)


def _is_step_like(entry: Entry) -> bool:
    if step_in(entry.name) is None or is_scratch(entry):
        return False
    if entry.is_folder:
        return bool(re.search(r"^\d+$|step|epoch|ckpt|checkpoint", entry.name))
    is_sure = judge_file(entry.name) is Verdict.YES and not gives_way(entry.name)
    return is_sure and not re.search("rng|random", entry.name)


def _weights_file(folder: Location, files: list[str], in_a_step: bool) -> str | None:
    """Picks the weights of a Hugging Face model that is, or once was, in shards, or is a step."""
    whole_of = {name: match["whole"] for name in files if (match := INDEX.fullmatch(name))}
    if not (whole_of or in_a_step or any(map(SHARD.fullmatch, files))):
        return None
    in_force = indexes_in_force(folder, files)
    indexed = {name if name in in_force else whole for name, whole in whole_of.items()}
    models = {name for name in files if _MODEL_FILES.fullmatch(name)}
    if whole_of or not in_a_step:  # An adapter does not replace the sharded model beside it.
        models.discard("adapter_model.safetensors")
    # The same weights often come in several formats.
    for ending in (".safetensors", ""):
        for group in (indexed, models):
            found = [name for name in group if ending in name]
            if len(found) == 1:
                return found[0]
            if found:
                return None
    return None


def _tag(folder: Location) -> str:
    """DeepSpeed's `latest` holds the name of the folder that it saved last."""
    with (folder / "latest").open() as source:
        return decoded(source.read(0, min(source.size, 512)), "replace").strip()
