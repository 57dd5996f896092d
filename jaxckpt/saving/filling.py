"""Puts a described state's arrays into the files that the plan gives this host."""

import dataclasses
import math
from collections.abc import Sequence, Set

from jaxckpt.arrays.boxes import volume, whole
from jaxckpt.arrays.lazy import LazyArray, Request
from jaxckpt.devices import collectives, shardings
from jaxckpt.devices.transfers import DeviceArray
from jaxckpt.format.array_file import ArrayFile, FilledFile
from jaxckpt.saving.describe import ArrayLeaf, Description
from jaxckpt.saving.plan import Batch


def filled(
    batch: Batch, description: Description, differing: Set[LazyArray] | None = None
) -> tuple[list[FilledFile], list[FilledFile]]:
    """Its fitting files and its overflow. Gathering is a collective, so all hosts call this.

    `differing` has the arrays whose replicas differ. If it is given, the others can leave through
    any of their devices.
    """
    arrays: dict[int, LazyArray] = {}
    for number, leaf in enumerate(description.arrays):
        array = leaf.array
        if type(array) is DeviceArray and not array.is_in_place and leaf.value is not None:
            is_equal = _has_equal_replicas(leaf, description, differing)
            arrays[number] = array.on_all_devices_of(leaf.value, has_equal_replicas=is_equal)
    for number in batch.gathered:
        array = gathered(description.arrays[number], turn=number)
        # If the snapshot has room for all of it, the copy that JAX makes is the snapshot.
        leaves_whole = _items_in(batch.fitting, number, array.shape) == math.prod(array.shape)
        arrays[number] = dataclasses.replace(array, leaves_whole=leaves_whole)

    def fill(files: Sequence[ArrayFile]) -> list[FilledFile]:
        leaves = description.arrays
        return [
            FilledFile(
                file,
                [
                    Request(arrays.get(t.array) or leaves[t.array].array, t.box)
                    for t in file.tensors
                ],
            )
            for file in files
        ]

    return fill(batch.fitting), fill(batch.overflow)


def gathered(leaf: ArrayLeaf, turn: int) -> DeviceArray:
    """Returns the whole array on a local device. The devices take turns, and share a program."""
    copies = shardings.shard_on_each_device(collectives.gathered(leaf.value))
    shards = {whole(leaf.array.shape): copies[turn % len(copies)]} if copies else {}
    return dataclasses.replace(DeviceArray.of(leaf.array.members(), shards), local_shards=copies)


def _items_in(files: Sequence[ArrayFile], number: int, shape: tuple[int, ...]) -> int:
    """Counts the values of one array that the files hold."""
    tensors = (tensor for file in files for tensor in file.tensors if tensor.array == number)
    return sum(volume(tensor.box or whole(shape)) for tensor in tensors)


def _has_equal_replicas(
    leaf: ArrayLeaf, description: Description, differing: Set[LazyArray] | None
) -> bool:
    """Arrays in a `PerHost` or a pickled object have not been compared one by one."""
    return (
        differing is not None
        and leaf.array not in differing
        and leaf.reach != "own"
        and leaf.array not in description.object_arrays
    )
