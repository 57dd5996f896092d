"""A pod resumes with the shardings of its first start, from an abstract template or `init`."""

import contextlib
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from jaxckpt import Checkpointer, CheckpointError, MismatchError, PerHost, UnsupportedError
from jaxckpt.devices import meshes
from jaxckpt.restoring import coordinated, own_values
from jaxckpt.tree.provenance import Provenance
from tests.cluster.pod import run_pod
from tests.cluster.test_pod_state import assert_holds, shard

pytestmark = pytest.mark.slow


def on_resuming_hosts(host, folder):
    values = np.arange(32, dtype="f4").reshape(4, 8)

    def arrays(offset=0):
        return {
            "sharded": shard(values + offset, "host", "device"),
            "replicated": shard(values + offset),
            "local": jax.device_put(values + offset + host, jax.local_devices()[1]),
        }

    def init(offset=0):
        return arrays(offset) | {"own": PerHost(jax.pmap(lambda x: x)(values[:2] + offset + host))}

    def check(state):
        for name, fresh in arrays().items():
            assert state[name].sharding == fresh.sharding, name
            assert_holds(state[name], values + 1 + (host if name == "local" else 0))
        assert_holds(state["own"].value, values[:2] + 1 + host)

    like = dict.fromkeys(arrays(), jax.ShapeDtypeStruct((4, 8), "f4"))
    like["own"] = PerHost(jax.ShapeDtypeStruct((2, 8), "f4"))
    as_in_format_2 = mock.patch.object(meshes, "shardings_of", lambda arrays: Provenance())
    for name, saving in ("new", contextlib.nullcontext()), ("old", as_in_format_2):
        with Checkpointer(Path(folder, name)) as checkpointer:
            with saving:
                checkpointer.save(1, init(1))
            check(checkpointer.resume(init=init)[0])
            if name == "new":
                state = checkpointer.resume(like)[0]
                check(state)
                assert len(state["own"].value.devices()) == 2
            else:
                check(checkpointer.resume(like | {"own": init()["own"]}, init=init)[0])
                with pytest.raises(UnsupportedError, match=r"one device: .*sharded"):
                    checkpointer.restore(like)
                # `init` may be a collective, so no host enters it once another has failed.
                unused = mock.Mock()
                failing = mock.patch.object(own_values, "_wanted", side_effect=MismatchError("Own"))
                refusal = pytest.raises(CheckpointError, match="Own")
                with failing if host else contextlib.nullcontext(), refusal:
                    checkpointer.resume(like, init=unused)
                unused.assert_not_called()

    # Without values that differ between hosts, it is matching that finds `init` to be needed.
    with Checkpointer(Path(folder, "alike")) as checkpointer:
        with as_in_format_2:
            checkpointer.save(1, {"sharded": arrays(1)["sharded"]})
        like, made = {"sharded": like["sharded"]}, mock.Mock(side_effect=arrays)
        failing = mock.patch.object(coordinated, "fitted", side_effect=MismatchError("Own"))
        with failing if host else contextlib.nullcontext(), pytest.raises(CheckpointError):
            checkpointer.resume(like, init=made)
        made.assert_not_called()
        state = checkpointer.resume(like, init=made)[0]
        assert state["sharded"].sharding == arrays()["sharded"].sharding
        made.assert_called_once()


def test_a_pod_resumes_with_the_shardings_of_its_first_start(tmp_path):
    run_pod(2, on_resuming_hosts, tmp_path)
