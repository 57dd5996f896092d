"""Opens one checkpoint of another tool, a file or a folder."""

from jaxckpt.errors import CorruptError, UnsupportedError
from jaxckpt.foreign.files import open_file, read_source
from jaxckpt.foreign.layouts import Layout, layout_of, model_states
from jaxckpt.foreign.names import step_in
from jaxckpt.foreign.orbax import open_orbax
from jaxckpt.foreign.problems import explained
from jaxckpt.foreign.reader import FileReader
from jaxckpt.foreign.spans import ClosedSource
from jaxckpt.format.reader import Reader
from jaxckpt.storage import Location


def open_checkpoint(location: Location, *, allow_pickle: bool = False) -> Reader | None:
    """None if nothing is there, or a folder that is not itself one checkpoint.

    A file that cannot be read raises `CorruptError` or `UnsupportedError`. With `allow_pickle`, the
    reader of a pickle has a method `real_objects`; nothing else runs code from a file.
    """
    if location.size() is not None:
        return open_file(location, allow_pickle=allow_pickle)
    layout = layout_of(location, location.entries())
    if layout is None:
        return None
    match layout.kind:
        case "orbax":
            return open_orbax(layout.location, layout.entries)
        case "deepspeed":
            reader = _open_deepspeed(layout)
        case "file":
            reader = open_file(layout.location)
        case "shards without an index":
            raise CorruptError(
                f"{location} holds shards, but not exactly one .index.json file that lists them. "
                "Give the path of an index, or of one shard."
            )
    reader.step = step_in(location.name)
    return reader


def is_checkpoint(location: Location) -> bool:
    """Whether `open_checkpoint` finds one. It raises what that raises."""
    reader = open_checkpoint(location)
    if reader is not None:
        reader.close()
    return reader is not None


def _open_deepspeed(layout: Layout) -> FileReader:
    folder, names = layout.location, model_states(layout.entries)
    if any(name.startswith("zero_pp_rank") for name in names):
        raise UnsupportedError(
            f"{folder} was saved by DeepSpeed's ZeRO stage 3, whose model states hold no weights. "
            "Gather them with the zero_to_fp32.py that DeepSpeed saved beside it, and open that."
        )
    if len(names) == 1:
        reader = open_file(folder / names[0])
        reader.format_name = "deepspeed"
        return reader
    # How to join the ranks of a model-parallel run depends on the model, so they stay apart.
    sources = {name.removesuffix("_model_states.pt"): ClosedSource(folder / name) for name in names}
    parts = {name: read_source(source) for name, source in sources.items()}
    with explained(folder, "DeepSpeed checkpoint"):
        tree = {name: part.tree for name, part in parts.items()}
        reader = FileReader(folder, "deepspeed", tree, None, None)
    reader.optional_names = {f"{k}/{n}" for k, part in parts.items() for n in part.optional_names}
    return reader
