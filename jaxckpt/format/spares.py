"""Reads a damaged block from another checkpoint of the same run.

Checkpoints share the files of unchanged arrays through hard links, so one bad byte can be in many
of them. But neighbouring checkpoints never share a file, so a good copy is usually near. A copy is
accepted only if it matches the checksum that the damaged checkpoint recorded for the block.
"""

import contextlib
import functools
import logging
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxckpt.arrays import boxes
from jaxckpt.arrays.lazy import LazyArray, Request, read_all
from jaxckpt.buffers import Bytes, as_bytes
from jaxckpt.errors import CheckpointError
from jaxckpt.format import names
from jaxckpt.format.checksums import checksum
from jaxckpt.format.chunks import ChunkedArray
from jaxckpt.format.index import FileRecord
from jaxckpt.format.leaves import stored_leaves
from jaxckpt.format.manifest import read_manifest_file
from jaxckpt.format.opening import NativeCheckpoint
from jaxckpt.format.payload import WantedBlock
from jaxckpt.format.siblings import sibling_folders
from jaxckpt.storage import Location

logger = logging.getLogger("jaxckpt")


class RunSpares:
    """The other checkpoints of a run, as `Spares` for one of them. Nothing is read until needed.

    `on_damage` is called once for each damaged file from which a block is replaced.
    """

    def __init__(self, checkpoint: NativeCheckpoint, on_damage: Callable[[], None]) -> None:
        self._folder = checkpoint.location
        self._tree = checkpoint.tree
        self._on_damage = on_damage
        self._lock = threading.Lock()
        self._useful: list[_Donor] = []
        """Those that have supplied a block. They stay open, as they likely have the next too."""
        self._reported: set[str] = set()
        self._unavailable: set[str] = set()
        """The checksums of blocks that no checkpoint could supply."""

    def could_supply(self, size: int) -> bool:
        with contextlib.suppress(CheckpointError):
            for folder in self._nearest_first():
                size -= folder.stored_size()
                if size <= 0:
                    return True
        return False

    def read_block(self, wanted: WantedBlock, into: Bytes) -> bool:
        name = self._leaf_names.get(wanted.array)
        known = list(self._useful)
        donor = _first_to_supply(known, wanted, name, into)
        # One thread searches at a time, so that the others can use what it finds.
        with self._lock:
            if donor is None:
                donor = _first_to_supply(self._useful[len(known) :], wanted, name, into)
            if donor is None and wanted.checksum not in self._unavailable:
                donor = self._search(wanted, name, into)
            if donor is None:
                self._unavailable.add(wanted.checksum)
                return False
            self._report(wanted.file, donor)
        return True

    def close(self) -> None:
        while self._useful:
            self._useful.pop().checkpoint.close()

    @functools.cached_property
    def _leaf_names(self) -> dict[LazyArray, str]:
        return {array: name for name, array in _arrays_by_name(self._tree).items()}

    def _nearest_first(self) -> list[Location]:
        own_step = names.step_of(self._folder.name) or 0
        folders = sibling_folders(self._folder)
        return [folders[step] for step in sorted(folders, key=lambda step: abs(step - own_step))]

    def _search(self, wanted: WantedBlock, name: str | None, into: Bytes) -> "_Donor | None":
        with contextlib.suppress(CheckpointError):
            for folder in self._nearest_first():
                for checkpoint in _checkpoints_in(folder):
                    donor = _Donor(checkpoint)
                    if donor.read_block(wanted, name, into):
                        self._useful.append(donor)
                        return donor
                    checkpoint.close()
        return None

    def _report(self, file: FileRecord, donor: "_Donor") -> None:
        if file.name in self._reported:
            return
        self._reported.add(file.name)
        logger.warning(
            "%s is damaged, so a good copy of its bytes is read from %s. `jaxckpt verify` names "
            "all the steps that share the file.",
            self._folder / file.name,
            donor.checkpoint.location,
        )
        self._on_damage()


class _Donor:
    """An open checkpoint that may have a good copy of a block. It may be damaged itself."""

    def __init__(self, checkpoint: NativeCheckpoint) -> None:
        self.checkpoint = checkpoint

    def read_block(self, wanted: WantedBlock, name: str | None, into: Bytes) -> bool:
        """`name` is that of the leaf which the block belongs to, if it is known."""
        for file, offset in self._places.get(wanted.checksum, ()):
            with contextlib.suppress(CheckpointError):
                with self.checkpoint.payload.open(file) as source:
                    source.read_into(offset, into)
                if checksum(into) == wanted.checksum:
                    return True
        # Under another sharding, the same values are cut into other blocks with other checksums.
        twin = self._arrays.get(name) if name is not None else None
        if twin is not None and _is_cut_differently(twin, wanted.array):
            with contextlib.suppress(CheckpointError):
                _read_same_values(twin, wanted, into)
                return checksum(into) == wanted.checksum
        return False

    @functools.cached_property
    def _places(self) -> dict[str, list[tuple[FileRecord, int]]]:
        """The file and the offset of every block, by its checksum."""
        payload = self.checkpoint.payload
        places: dict[str, list[tuple[FileRecord, int]]] = {}
        with contextlib.suppress(CheckpointError):
            payload.indexes(payload.hosts)  # In parallel. The lines below find them cached.
        arrays = list(self._arrays.values())
        with contextlib.suppress(CheckpointError):
            arrays += self.checkpoint.arrays_outside_the_tree()
        for array in arrays:
            if isinstance(array, ChunkedArray):
                with contextlib.suppress(CheckpointError):
                    for file, offset, block_checksum in array.blocks():
                        places.setdefault(block_checksum, []).append((file, offset))
        return places

    @functools.cached_property
    def _arrays(self) -> dict[str, LazyArray]:
        return _arrays_by_name(self.checkpoint.tree)


def _first_to_supply(
    donors: list[_Donor], wanted: WantedBlock, name: str | None, into: Bytes
) -> _Donor | None:
    for donor in donors:
        if donor.read_block(wanted, name, into):
            return donor
    return None


def _checkpoints_in(folder: Location) -> Iterator[NativeCheckpoint]:
    """Opens a folder's checkpoint, and those that a rewind or a fallback has set aside there."""
    try:
        present = sorted(entry.name for entry in folder.entries())
    except CheckpointError:
        return
    for name in present:
        if name == names.MANIFEST or names.SET_ASIDE.fullmatch(name):
            try:
                checkpoint = NativeCheckpoint(folder, read_manifest_file(folder / name))
            except CheckpointError:
                continue
            yield checkpoint


def _arrays_by_name(tree: Any) -> dict[str, LazyArray]:
    arrays = {}
    with contextlib.suppress(CheckpointError):  # A damaged index hides its host's own values.
        for leaf in stored_leaves(tree):
            if isinstance(leaf.value, LazyArray):
                arrays[leaf.name] = leaf.value
    return arrays


def _is_cut_differently(twin: LazyArray, array: LazyArray) -> bool:
    if (twin.shape, twin.dtype) != (array.shape, array.dtype):
        return False
    if isinstance(twin, ChunkedArray) and isinstance(array, ChunkedArray):
        return not twin.grid.has_same_blocks(array.grid)
    return True


def _read_same_values(twin: LazyArray, wanted: WantedBlock, into: Bytes) -> None:
    """Fills `into` from the part of `twin` that the wanted block covers in its own array."""
    itemsize = twin.dtype.itemsize
    first_item, skipped = divmod(wanted.start, itemsize)
    last_item = math.ceil((wanted.start + into.size) / itemsize)
    requests = []
    for part in boxes.covering(boxes.box_shape(wanted.chunk), first_item, last_item):
        origins = [start for start, _ in wanted.chunk]
        box = tuple((a + origin, b + origin) for (a, b), origin in zip(part, origins, strict=True))
        requests.append(Request(twin, box))
    data = np.concatenate([as_bytes(values) for values in read_all(requests)])
    into[:] = data[skipped : skipped + into.size]
