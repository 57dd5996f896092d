"""Opens one checkpoint of another tool, a file or a folder."""

from jaxckpt.errors import CorruptError, UnsupportedError
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.interop.checkpoint import ForeignCheckpoint
from jaxckpt.interop.files import open_file, read_source
from jaxckpt.interop.layouts import Layout, layout_at, model_states
from jaxckpt.interop.names import step_in
from jaxckpt.interop.orbax import open_orbax
from jaxckpt.interop.problems import explained
from jaxckpt.interop.spans import ClosedSource
from jaxckpt.interop.torch_distributed import open_distributed
from jaxckpt.storage import Location


def open_checkpoint(location: Location, *, allow_pickle: bool = False) -> Checkpoint | None:
    """None if nothing is there, or a folder that is not itself one checkpoint.

    A file that cannot be read raises `CorruptError` or `UnsupportedError`. With `allow_pickle`, the
    reader of a pickle has a method `real_objects`; nothing else runs code from a file.
    """
    if location.size() is not None:
        return open_file(location, allow_pickle=allow_pickle)
    layout = layout_at(location)
    if layout is None:
        return None
    match layout.kind:
        case "orbax":
            return open_orbax(layout.location, layout.entries)
        case "zarr":
            return _open_zarr_tree(layout)
        case "torch-distributed":
            return open_distributed(layout.location, layout.entries)
        case "deepspeed":
            checkpoint = _open_deepspeed(layout)
        case "file":
            checkpoint = open_file(layout.location)
        case "shards without an index":
            raise CorruptError(
                f"{location} holds shards, but not exactly one .index.json file that lists them. "
                "Give the path of an index, or of one shard."
            )
    checkpoint.step = step_in(location.name)
    return checkpoint


def is_checkpoint(location: Location) -> bool:
    """Whether `open_checkpoint` finds one. It raises what that raises."""
    checkpoint = open_checkpoint(location)
    if checkpoint is not None:
        checkpoint.close()
    return checkpoint is not None


def is_laid_out_as_one(folder: Location) -> bool:
    """Whether a folder is one checkpoint, sound or not. Opening a large one takes long."""
    return layout_at(folder) is not None


def _open_zarr_tree(layout: Layout) -> Checkpoint:
    assert layout.tool is not None
    reason = layout.why_unfinished()
    if reason and not layout.tool.may_be_a_copy(layout.location):
        raise CorruptError(reason)
    with explained(layout.location, f"{layout.tool.title} checkpoint"):
        return layout.tool.open(layout.location, layout.entries)


def _open_deepspeed(layout: Layout) -> Checkpoint:
    folder, names = layout.location, model_states(layout.entries)
    if any(name.startswith("zero_pp_rank") for name in names):
        raise UnsupportedError(
            f"{folder} was saved by DeepSpeed's ZeRO stage 3, whose model states hold no weights. "
            "Gather them with the zero_to_fp32.py that DeepSpeed saved beside it, and open that."
        )
    if len(names) == 1:
        single = open_file(folder / names[0])
        single.format_name = "deepspeed"
        return single
    # How to join the ranks of a model-parallel run depends on the model, so they stay apart.
    sources = {name.removesuffix("_model_states.pt"): ClosedSource(folder / name) for name in names}
    parts = {name: read_source(source) for name, source in sources.items()}
    with explained(folder, "DeepSpeed checkpoint"):
        tree = {name: part.tree for name, part in parts.items()}
        checkpoint = ForeignCheckpoint(folder, "deepspeed", tree, None, None)
    checkpoint.optional_names = {
        f"{k}/{n}" for k, part in parts.items() for n in part.optional_names
    }
    return checkpoint
