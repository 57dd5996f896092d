import lzma

import jax
import pytest

import jaxckpt
from jaxckpt.storage import locate
from tests.interop.examples import GRID
from tests.interop.reading import CORPUS, SAMPLES, assert_same
from tests.interop.writing import write_t5x
from tests.interop.zarr_runs import axlearn, big_vision, levanter, levanter_ocdbt
from tests.storage import servers


@pytest.mark.slow
def test_files_and_folders_open_from_a_bucket(tmp_path, monkeypatch):
    names = ("orbax-0.2.3", "orbax-0.5.20", "deepspeed", "flax-msgpack", "byol")
    folders = [*(CORPUS / name for name in names), SAMPLES / "torch-distributed"]
    folders += [tmp_path / "t5x", tmp_path / "compressed"]
    write_t5x(tmp_path / "t5x/checkpoint_1", {"target": {"w": GRID}})
    for write in (levanter, levanter_ocdbt, axlearn, big_vision):
        folders.append(write(tmp_path / write.__name__, 3).parent)
    (tmp_path / "compressed").mkdir()
    leaves = (SAMPLES / "jax0.4.35/leaves.eqx").read_bytes()
    (tmp_path / "compressed/ckpt_1.eqx.xz").write_bytes(lzma.compress(leaves))
    with servers.moto(tmp_path) as server:
        server.use(monkeypatch, server.scheme)
        bucket = locate(f"{server.scheme}://{server.new_bucket()}")
        for folder in folders:
            for file in (path for path in folder.rglob("*") if path.is_file()):
                place = bucket / str(file.relative_to(folder.parent))
                place.publish_bytes(file.read_bytes(), replace=True)
            remote, local = jaxckpt.load(str(bucket / folder.name)), jaxckpt.load(folder)
            assert_same(jax.device_get(remote), jax.device_get(local))
