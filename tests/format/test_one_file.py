"""A one-file save reads its values twice. If it returns, the file can be loaded."""

import numpy as np
import pytest

import jaxckpt
from jaxckpt import ConflictError
from jaxckpt.format import one_file

PADDED = np.dtype([("id", "u1"), ("score", "f4")], align=True)


def between_the_passes(monkeypatch, action):
    first_pass = one_file._first_pass

    def first_pass_and_then(*arguments):
        written = first_pass(*arguments)
        action()
        return written

    monkeypatch.setattr(one_file, "_first_pass", first_pass_and_then)


def litter_the_heap():
    litter = [np.random.default_rng().bytes(size) for size in (24_000, 48_000, 96_000) * 4]
    litter.clear()


@pytest.mark.parametrize(
    "compute",
    [
        lambda tree: tree["w"].astype(np.longdouble) / 3,
        lambda tree: tree["w"].astype(np.clongdouble).T,
        lambda tree: tree["records"][::2],
        lambda tree: tree["records"].T,
    ],
)
@pytest.mark.parametrize("arrays", ["lazy", "numpy"])
def test_values_with_padding_bytes_load(tmp_path, monkeypatch, compute, arrays):
    state = {"w": np.arange(6000.0).reshape(60, 100), "records": np.ones((60, 100), PADDED)}
    jaxckpt.save(tmp_path / "base", state)
    values = compute(jaxckpt.load(tmp_path / "base", arrays=arrays))
    between_the_passes(monkeypatch, litter_the_heap)
    for _ in range(5):
        jaxckpt.save(tmp_path / "model.safetensors", {"x": values}, overwrite=True)
        assert np.array_equal(jaxckpt.load(tmp_path / "model.safetensors")["x"], compute(state))


@pytest.mark.parametrize("name", ["first", "large", "last"])
def test_values_that_change_meanwhile_leave_the_old_file(tmp_path, monkeypatch, name):
    file = tmp_path / "model.safetensors"
    state = {"first": np.ones(8), "large": np.ones(700_001), "last": np.ones(3, "u1"), "none": []}
    jaxckpt.save(file, state)
    before = file.read_bytes()
    between_the_passes(monkeypatch, lambda: state[name].put(-1, 7))
    with pytest.raises(ConflictError, match=f"{name}.* changed while they were saved"):
        jaxckpt.save(file, state, overwrite=True)
    assert file.read_bytes() == before and list(tmp_path.iterdir()) == [file]
