"""A Zarr array is read whole, and still reaches an accelerator in bounded slices."""

import jax
import numpy as np

import jaxckpt
from jaxckpt.devices.transfer_queue import InFlight
from jaxckpt.interop.zarr import ZarrArray
from tests.devices.test_placing import mesh_of, on
from tests.interop.zarr_runs import save_pytree
from tests.support import as_accelerators, assert_same


def test_a_zarr_array_is_read_once_and_keeps_to_the_bound_on_transfers(tmp_path, monkeypatch):
    values = np.random.default_rng(0).random((256, 256), "f4")
    folder = save_pytree({"w": values}, tmp_path / "tree")
    like = {"w": on(mesh_of(), np.zeros_like(values))}
    add, read_boxes, sizes, reads, limit = InFlight.add, ZarrArray._read_boxes, [], [], 128 << 10

    def watched_add(queue, sent):
        add(queue, sent)
        sizes.append(queue._size)

    def watched_read(array, boxes):
        reads.append(boxes)
        return read_boxes(array, boxes)

    monkeypatch.setattr(InFlight, "add", watched_add)
    monkeypatch.setattr(ZarrArray, "_read_boxes", watched_read)
    with as_accelerators("tpu", most_in_flight=limit):
        loaded = jaxckpt.load(folder, like)
    assert limit // 2 < max(sizes) <= limit and len(reads) == 1
    assert_same(jax.device_get(loaded), {"w": values})
