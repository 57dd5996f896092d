import gzip
import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt.errors import CorruptError, MismatchError
from tests.cli.commands import cli
from tests.interop.reading import assert_same


def mlp(seed, outputs=3, depth=1):
    return eqx.nn.MLP(2, outputs, 4, depth, key=jax.random.key(seed))


def state(seed):
    """With keys out of JAX's order, whose values have one shape."""
    return {
        "model": mlp(seed),
        "critic": jnp.full(2, seed + 1, jnp.bfloat16),
        "actor": jnp.full(2, seed + 2, jnp.bfloat16),
        "dropout": eqx.nn.Dropout(seed / 4, inference=bool(seed)),
        "rest": (seed, "text", None, np.arange(2) + seed, np.float32(seed), seed * 1j),
    }


def assert_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert type(one) is type(other)
        assert_same(jax.device_get(one), jax.device_get(other))


@pytest.fixture
def file(tmp_path):
    eqx.tree_serialise_leaves(tmp_path / "model_7.eqx", state(1))
    return tmp_path / "model_7.eqx"


def test_a_template_is_filled_as_equinox_fills_it(file):
    assert_equal(jaxckpt.load(file, state(0)), eqx.tree_deserialise_leaves(file, state(0)))
    assert_equal(jaxckpt.load(file, state(0)), state(1))


def test_an_abstract_template_is_filled(tmp_path):
    eqx.tree_serialise_leaves(tmp_path / "a.eqx", mlp(1))
    assert_equal(jaxckpt.load(tmp_path / "a.eqx", eqx.filter_eval_shape(mlp, 0)), mlp(1))


def test_a_model_with_state_is_filled(tmp_path):
    def norms():
        return [eqx.nn.BatchNorm(2, "batch", mode="ema") for _ in range(2)]

    fresh = eqx.nn.make_with_state(norms)()
    leaves, structure = jax.tree.flatten(eqx.nn.make_with_state(norms)())
    changed = [x + n if eqx.is_inexact_array(x) else x for n, x in enumerate(leaves)]
    eqx.tree_serialise_leaves(tmp_path / "a.eqx", jax.tree.unflatten(structure, changed))
    loaded = jaxckpt.load(tmp_path / "a.eqx", fresh)
    assert_equal(loaded, eqx.tree_deserialise_leaves(tmp_path / "a.eqx", fresh))


def test_a_model_of_one_array_is_filled(tmp_path):
    saved, like = (eqx.nn.Embedding(weight=jnp.full((2, 2), n)) for n in (1.0, 0.0))
    eqx.tree_serialise_leaves(tmp_path / "a.eqx", saved)
    assert_same(np.asarray(jaxckpt.load(tmp_path / "a.eqx", like).weight), np.ones((2, 2), "f4"))


def test_a_saved_python_number_fills_an_array(tmp_path):
    eqx.tree_serialise_leaves(tmp_path / "a.eqx", {"step": 3, "lr": 0.5})
    loaded = jaxckpt.load(tmp_path / "a.eqx", {"step": jnp.int32(0), "lr": jnp.float32(0)})
    assert_equal(loaded, {"step": jnp.int32(3), "lr": jnp.float32(0.5)})


@pytest.mark.parametrize("settings", [{"width": 4}, {"words": ["é"] * 5000}])
def test_a_line_of_json_before_the_arrays_is_the_metadata(file, settings):
    file.write_bytes(json.dumps(settings).encode() + b"\n" + file.read_bytes())
    assert jaxckpt.info(file).metadata == settings
    assert_equal(jaxckpt.load(file, state(0)), state(1))
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(CorruptError, match="cut off: this Equinox file"):
        jaxckpt.load(file, state(0))


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_a_newline_may_follow_the_arrays_but_nothing_else(file, newline):
    arrays = file.read_bytes()
    for start in (b"", b"{}" + newline):
        file.write_bytes(start + arrays + newline)
        assert_equal(jaxckpt.load(file, state(0)), state(1))
    file.write_bytes(arrays + newline + b"a second model, cut off")
    with pytest.raises(CorruptError, match="other bytes follow"):
        jaxckpt.load(file, state(0))


def test_it_is_a_step_of_a_run_and_fits_after_compression_and_conversion(tmp_path, file):
    file.with_name("model_8.eqx.gz").write_bytes(gzip.compress(file.read_bytes()))
    eqx.tree_serialise_leaves(file, state(2))
    loaded, step = jaxckpt.Checkpointer(tmp_path, read_only=True).resume(state(0))
    assert step == 8
    assert_equal(loaded, state(1))
    cli("convert", file, tmp_path / "run/step_00000007", "--to", "jaxckpt")
    assert_equal(jaxckpt.Checkpointer(tmp_path / "run").resume(state(0))[0], state(2))


def test_another_shape_is_a_mismatch_that_skip_gets_past(tmp_path):
    eqx.tree_serialise_leaves(tmp_path / "a.eqx", mlp(1))
    like = mlp(0, outputs=5)
    with pytest.raises(MismatchError, match=r"layers/1/weight +saved float32\[3,4\], template"):
        jaxckpt.load(tmp_path / "a.eqx", like)
    loaded = jaxckpt.load(tmp_path / "a.eqx", like, skip="layers/1")
    assert_equal(loaded.layers, (mlp(1).layers[0], like.layers[1]))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("like", "message"),
    [
        (lambda: mlp(0, depth=2), r"has 6 arrays .* differs is layers/1/weight"),
        (lambda: (mlp(0), 0), "has 5 arrays .* ends before 1"),
        (lambda: mlp(0).layers[0], r"has 2 arrays .* left over is float32\[3,4\]"),
    ],
)
def test_another_number_of_arrays_is_a_mismatch(tmp_path, like, message, strict):
    eqx.tree_serialise_leaves(tmp_path / "a.eqx", mlp(1))
    with pytest.raises(MismatchError, match=f"holds 4 arrays .*{message}"):
        jaxckpt.load(tmp_path / "a.eqx", like(), strict=strict)


def test_the_arrays_still_go_by_their_numbers(tmp_path):
    file, arrays = tmp_path / "a.eqx", [np.full(2, number) for number in range(12)]
    eqx.tree_serialise_leaves(file, arrays)
    blank = np.full(2, -1)
    assert_same(jaxckpt.load(file), arrays)
    assert_same(jaxckpt.load(file, blank, only="10"), arrays[10])
    assert_same(jaxckpt.load(file, [blank] * 13, strict=False), [*arrays, blank])
    assert_same(jaxckpt.load(file, {"w": blank}, rename={"3": "w"}, strict=False)["w"], arrays[3])


def test_a_list_in_any_other_format_is_never_matched_by_position(tmp_path):
    jaxckpt.save(tmp_path / "a", [np.ones(2), np.zeros(2)])
    with pytest.raises(MismatchError):
        jaxckpt.load(tmp_path / "a", {"a": np.ones(2), "b": np.ones(2)})


def test_keys_that_are_numbers_follow_equinoxs_order_except_in_a_npy_file(tmp_path):
    saved = {str(number): np.full(2, number) for number in range(12)}
    like = dict.fromkeys(saved, np.full(2, -1))
    eqx.tree_serialise_leaves(tmp_path / "a.eqx", saved)
    eqx.tree_serialise_leaves(tmp_path / "a.npy", list(saved.values()))
    for name in ("a.eqx", "a.npy"):
        cli("convert", tmp_path / name, tmp_path / "copy" / name[2:], "--to", "jaxckpt")
        assert_same(jaxckpt.load(tmp_path / name, like), saved)
        assert_same(jaxckpt.load(tmp_path / "copy" / name[2:], like), saved)
