import hashlib
import json

import jax.numpy as jnp
import numpy as np
import pytest

from tests.interop.reading import CORPUS, leaves, opened, read

ANSWERS = sorted(CORPUS.rglob("*.expected.json"))


@pytest.mark.parametrize("path", ANSWERS, ids=lambda path: str(path.relative_to(CORPUS)))
def test_every_value_of_the_corpus_comes_back(path):
    answers = json.loads(path.read_text())
    found = {tuple(map(str, key)): leaf for key, leaf in leaves(read(CORPUS / answers["file"]))}
    arrays = {
        key: [leaf.dtype.name, list(leaf.shape), hashlib.sha256(leaf.tobytes()).hexdigest()]
        for key, leaf in found.items()
        if isinstance(leaf, np.ndarray)
    }
    assert arrays == {
        tuple(map(str, each["path"])): [each["dtype"], each["shape"], each["sha256"]]
        for each in answers["arrays"]
    }
    for each in answers["values"]:
        value = found[tuple(map(str, each["path"]))]
        assert (type(value), value) == (type(each["value"]), each["value"])


@pytest.mark.parametrize("name", ["jax-array-pickle/params-jax0.4.30.pkl", "orbax-new/2"])
def test_typed_keys_stay_typed(name):
    with opened(CORPUS / name) as checkpoint:
        assert checkpoint.tree["rng"].key_impl == "threefry2x32"


def test_old_pickles_leave_the_bfloat16_dtype_alone():
    flags = np.dtype(jnp.bfloat16).flags
    read(CORPUS / "stylegan2-jax0.3.15/ckpt_2.pickle")
    with opened(CORPUS / "jax-array-pickle/params-jax0.4.13.pkl", allow_pickle=True) as checkpoint:
        assert checkpoint.real_objects()["layers"][1]["w"].dtype == jnp.bfloat16
    assert np.dtype(jnp.bfloat16).flags == flags
    assert (jnp.ones(2, jnp.bfloat16) * 2).tolist() == [2, 2]
