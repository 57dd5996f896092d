"""Puts a described state's arrays into the files that the plan gives this host."""

from collections.abc import Sequence

from jaxckpt.arrays.boxes import whole
from jaxckpt.arrays.lazy import LazyArray, Request
from jaxckpt.devices import collectives, shardings
from jaxckpt.devices.transfers import DeviceArray
from jaxckpt.format.array_file import ArrayFile, FilledFile
from jaxckpt.saving.describe import Description
from jaxckpt.saving.plan import Batch


def filled(batch: Batch, description: Description) -> tuple[list[FilledFile], list[FilledFile]]:
    """Its fitting files and its overflow. Gathering is a collective, so all hosts call this."""
    arrays: dict[int, LazyArray] = {}
    for number in batch.gathered:
        leaf = description.arrays[number]
        copies = shardings.local_shards(collectives.gathered(leaf.value)).values()
        arrays[number] = DeviceArray.of(
            leaf.array.members(), {whole(leaf.array.shape): each for each in copies}
        )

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
