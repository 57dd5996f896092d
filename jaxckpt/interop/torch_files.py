"""`torch.save` files in the zip form, read without PyTorch."""

from collections.abc import Mapping
from typing import Any

from jaxckpt import limits
from jaxckpt.interop.pickles.machine import Machine
from jaxckpt.interop.pickles.rules import to_tree
from jaxckpt.interop.pickles.torch_storages import Storage, describe_storage
from jaxckpt.interop.problems import too_long
from jaxckpt.interop.spans import Cursor, MemorySource, Span
from jaxckpt.interop.zips import Member
from jaxckpt.storage import Location


def archive_name(members: Mapping[str, Member]) -> str | None:
    """The one folder in the zip, if this is a PyTorch file."""
    for name in members:
        folder, _, rest = name.partition("/")
        if rest == "data.pkl":
            return folder
    return None


def parse_torch_zip(location: Location, members: Mapping[str, Member], folder: str) -> Any:
    byte_order = members.get(f"{folder}/byteorder")
    big_endian = byte_order is not None and byte_order.size == 3 and byte_order.head(3) == b"big"

    def find(reference: Any) -> Storage:
        key, dtype, size = describe_storage(reference)
        member = members.get(f"{folder}/data/{key}")
        if member is None or member.size < size:
            raise ValueError(f"its storage {key!r:.60} is missing or too short")
        return Storage(dtype, size, member.read, big_endian)

    pickled = members[f"{folder}/data.pkl"]
    if pickled.size > limits.MAX_MANIFEST_BYTES:
        raise too_long()
    return to_tree(Machine(Cursor(Span.of(MemorySource(location, pickled.read())))).run(), find)
