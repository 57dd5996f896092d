import jax
import pytest

import jaxckpt
from jaxckpt.storage import locate
from tests.interop.reading import CORPUS, assert_same
from tests.storage import servers


@pytest.mark.slow
def test_files_and_folders_open_from_a_bucket(tmp_path, monkeypatch):
    with servers.moto(tmp_path) as server:
        server.use(monkeypatch, server.scheme)
        bucket = locate(f"{server.scheme}://{server.new_bucket()}")
        for name in ("orbax-0.2.3", "orbax-0.5.20", "deepspeed", "flax-msgpack", "byol"):
            for file in (path for path in (CORPUS / name).rglob("*") if path.is_file()):
                place = bucket
                for part in file.relative_to(CORPUS).parts:
                    place /= part
                place.publish_bytes(file.read_bytes(), replace=True)
            remote, local = jaxckpt.load(str(bucket / name)), jaxckpt.load(CORPUS / name)
            assert_same(jax.device_get(remote), jax.device_get(local))
