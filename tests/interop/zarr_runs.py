"""Writes steps as Levanter, AXLearn, big_vision and JAX do, with JAX's own serialization."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.array_serialization import serialization
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tests.interop.reading import leaves


def state_at(step):
    table = np.arange(32, dtype="f4").reshape(8, 4) + step
    table[:2] = 0  # Version 3 of Zarr leaves out a chunk of zeros.
    layers = {"0": {"bias": np.full(3, step, jnp.bfloat16)}}
    return {"model": {"table": table, "layers": layers}, "count": np.array(step, "i4")}


def rows(count=4):
    return NamedSharding(Mesh(np.array(jax.devices()[:count]), "x"), PartitionSpec("x"))


def on_devices(tree):
    return jax.tree.map(lambda x: jax.device_put(x, rows() if x.ndim == 2 else None), tree)


def flat(tree, separator="/"):
    return {separator.join(path): array for path, array in leaves(on_devices(tree))}


def serialize(arrays, specs):
    manager = serialization.GlobalAsyncCheckpointManager()
    manager.serialize(list(arrays), specs, on_commit_callback=lambda: None)
    manager.wait_until_finished()


def write_folders(folder, arrays):
    specs = [serialization.get_tensorstore_spec(str(folder / name)) for name in arrays]
    serialize(arrays.values(), specs)


def levanter(run, step):
    folder = run / f"step-{step}"
    write_folders(folder, flat(state_at(step)))
    (folder / "metadata.json").write_text(json.dumps({"step": step, "is_temporary": False}))
    return folder


def levanter_ocdbt(run, step):
    folder, arrays = run / f"step-{step}", flat(state_at(step))
    specs = []
    for name, array in arrays.items():
        chunks = {"chunk_shape": list(array.sharding.shard_shape(array.shape))}
        grid = {"name": "regular", "configuration": chunks}
        metadata = {"shape": list(array.shape), "data_type": array.dtype.name, "chunk_grid": grid}
        store = {"driver": "ocdbt", "base": f"file://{folder}/", "path": name}
        specs.append({"driver": "zarr3", "kvstore": store, "metadata": metadata})
    serialize(arrays.values(), specs)
    listed = {"format_version": 1, "arrays": [{"path": name} for name in arrays]}
    (folder / "manifest.json").write_text(json.dumps(listed))
    (folder / "metadata.json").write_text(json.dumps({"step": step}))
    return folder


def axlearn(run, step, others=()):
    folder, arrays = run / f"step_{step:08d}", flat(state_at(step))
    write_folders(folder / "gda", arrays)
    listed = [[name, {"dtype": str(x.dtype), "shape": str(x.shape)}] for name, x in arrays.items()]
    (folder / "index").write_text(json.dumps([["step", step], *listed, *others]))
    return folder


def big_vision(run, step, ending="", state=None):
    folder = run / f"checkpoint.bv-{step:09d}{ending}"
    write_folders(folder, flat(state or state_at(step), "~"))
    (run / "checkpoint.bv-LAST").write_text(f"{step:09d}{ending}")
    return folder


def big_vision_not_kept(run, step):
    return big_vision(run, step, "-tmp")


def save_pytree(tree, folder):
    pytest.importorskip("flatbuffers")
    module = pytest.importorskip("jax.experimental.array_serialization.pytree_serialization")
    module.save(on_devices(tree), folder)
    return folder


def jax_pytree(run, step):
    run.mkdir(exist_ok=True)
    return save_pytree(state_at(step), run / f"step_{step:08d}")
