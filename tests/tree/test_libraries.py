"""The states of Equinox, Flax, Haiku and TensorFlow, as they are."""

import argparse
import dataclasses
import datetime
import fractions
import functools

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx, serialization

import jaxckpt
from tests.support import array_of, assert_same, needs_refs, set_mesh

X = np.ones(2, "f4")


@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float = 0.5


class Model(eqx.Module):
    layers: list
    dropout: eqx.nn.Dropout
    shared: eqx.nn.Shared
    dtype: np.dtype = np.dtype("f4")
    settings: Settings = Settings()

    def __init__(self, seed, rate=0.5):
        key = jax.random.key(seed)
        pair = [eqx.nn.Linear(2, 2, key=key)] * 2
        self.layers = [eqx.nn.MLP(2, 2, 2, 1, key=key), functools.partial(jax.nn.elu, alpha=2)]
        self.dropout = eqx.nn.Dropout(rate)
        self.shared = eqx.nn.Shared(pair, lambda p: p[1].weight, lambda p: p[0].weight)

    def __call__(self, x):
        return self.shared()[1](self.layers[1](self.layers[0](x)))


def arrays_of(tree):
    return eqx.filter(tree, eqx.is_array)


@pytest.mark.parametrize("is_whole", [True, False])
def test_equinox_functions_come_from_the_template(tmp_path, is_whole, caplog):
    def state(model):
        moments = optax.adam(0.1).init(arrays_of(model))
        return {"model": model, "moments": moments, "own": jaxckpt.PerHost(model)}

    saved = Model(0, rate=0.25)
    with jaxckpt.Checkpointer(tmp_path) as checkpointer:
        assert checkpointer.resume(state(saved))[1] == 0
        checkpointer.save(1, state(saved if is_whole else arrays_of(saved)))
        loaded, _ = checkpointer.resume(state(Model(1)))
        checkpointer.save(1, loaded)
    for model in (loaded["model"], loaded["own"].value):
        assert_same(model(X), saved(X))
        assert (model.dropout.p, model.settings) == (0.25 if is_whole else 0.5, Settings())
    abstract = eqx.filter_eval_shape(Model, 1)
    assert_same(jaxckpt.load(tmp_path, abstract, only="model")(X), saved(X))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    filtered = jaxckpt.load(tmp_path, arrays_of(Model(1)), only="model")
    assert_same(jax.tree.leaves(filtered), jax.tree.leaves(arrays_of(saved)))
    assert ("model/dropout/p" in caplog.text) == is_whole and "activation" not in caplog.text


def test_equinox_arrays_must_still_fit(tmp_path):
    key = jax.random.key(0)
    for name, has_bias in (("with", True), ("without", False)):
        jaxckpt.save(tmp_path / name, eqx.nn.Linear(2, 2, has_bias, key=key))
        with pytest.raises(jaxckpt.MismatchError, match="bias"):
            jaxckpt.load(tmp_path / name, eqx.nn.Linear(2, 2, not has_bias, key=key))


class Shift:
    def __init__(self, by):
        self.by = by

    def __call__(self, x):
        return x + self.by


STATEFUL = [
    *(Shift(X), Shift(X).__call__, jax.jit(Shift(X)), functools.partial(jnp.add, X), X.dot),
    *(fractions.Fraction(3, 4), datetime.timedelta(5), frozenset("a")),
]


@pytest.mark.parametrize("leaf", [Shift(X), functools.partial(jnp.add, X)])
def test_a_template_does_not_replace_a_pickled_object_with_state(tmp_path, leaf):
    jaxckpt.save(tmp_path, eqx.nn.Lambda(leaf), allow_pickle=True)
    for other in (Shift(X * 0), functools.partial(jnp.add, 0), jax.nn.relu):
        with pytest.raises(jaxckpt.UnsupportedError, match="fn is a pickled"):
            jaxckpt.load(tmp_path, eqx.nn.Lambda(other))
        assert_same(
            np.asarray(jaxckpt.load(tmp_path, eqx.nn.Lambda(other), allow_pickle=True)(X)), 2 * X
        )


def test_functions_of_every_kind_are_constants(tmp_path):
    functions = [jax.nn.relu, jax.nn.gelu, jnp.tanh, jnp.add, np.tanh, np.sum, abs, jnp.float32]
    model = eqx.nn.Lambda([*functions, jax.jit(halve), functools.partial(jnp.sum, axis=(0, 1))])
    jaxckpt.save(tmp_path, model)
    assert jaxckpt.load(tmp_path, model).fn == model.fn


def test_none_in_a_module_that_was_not_filtered_is_a_value(tmp_path):
    jaxckpt.save(tmp_path, eqx.nn.Lambda({"best": None, "step": 7}))
    loaded = jaxckpt.load(tmp_path, eqx.nn.Lambda({"best": 0.3, "step": 0}))
    assert loaded.fn == {"best": None, "step": 7}


@pytest.mark.parametrize(
    "leaf", [bytearray(1), argparse.ArgumentParser(), np.array([None]), *STATEFUL]
)
def test_what_can_change_in_an_equinox_module_is_not_left_out(tmp_path, leaf):
    with pytest.raises(jaxckpt.UnsupportedError, match=r"fn: .*jaxckpt\.register"):
        jaxckpt.save(tmp_path, eqx.nn.Lambda(leaf))


def test_an_equinox_model_goes_out_and_comes_back(tmp_path):
    jaxckpt.export(tmp_path / "a.safetensors", Model(0))
    assert_same(jaxckpt.load(tmp_path / "a.safetensors", Model(1))(X), Model(0)(X))


@jax.custom_jvp
def halve(x):
    return x / 2


def test_pickle_takes_jaxs_own_functions_and_transformed_ones(tmp_path):
    named = [jax.nn.relu, jax.nn.silu, jnp.tanh, jnp.add, halve]
    others = [jax.jit(lambda x: jax.nn.relu(x) + 1), lambda x: jnp.tanh(x)]
    model = eqx.nn.MLP(2, 2, 2, 1, jax.nn.silu, key=jax.random.key(0))
    jaxckpt.save(tmp_path, {"named": named, "others": others, "model": model}, allow_pickle=True)
    loaded = jaxckpt.load(tmp_path, allow_pickle=True)
    assert all(one is other for one, other in zip(loaded["named"], named, strict=True))
    assert_same([each(X) for each in loaded["others"]], [each(X) for each in others])
    assert_same(loaded["model"](X), model(X))
    assert_same(jaxckpt.load(tmp_path, model, only="model")(X), model(X))


@needs_refs
def test_a_ref_is_restored_in_place(tmp_path):
    mesh = jax.sharding.Mesh(jax.devices(), ("d",))
    rows = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("d"))

    def arrays(start):
        sharded = jax.device_put(np.arange(start, start + mesh.size, dtype="f4"), rows)
        lone = jax.device_put(X * start, jax.devices()[-1])
        return {"rows": sharded, "lone": lone, "key": jax.random.key(start)}

    saved, like = (jax.tree.map(jax.new_ref, arrays(start)) for start in (1, 2))
    with jaxckpt.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {**saved, "own": jaxckpt.PerHost(saved["lone"])})
        saved["lone"][...] = X * 9
        own = jax.new_ref(X * 0)
        with set_mesh(mesh):
            loaded, _ = checkpointer.resume({**like, "own": jaxckpt.PerHost(own)})
    assert all(loaded[name] is like[name] for name in like) and like["rows"].sharding == rows
    assert_same({name: ref[...] for name, ref in like.items()}, dict(sorted(arrays(1).items())))
    assert_same(own[...], X)
    with pytest.raises(jaxckpt.MismatchError, match="is a Ref of float16"):
        jaxckpt.load(tmp_path, jax.new_ref(X.astype("f2")), only="lone", dtypes="saved")


@pytest.mark.parametrize("hijax", [False, True])
@pytest.mark.skipif(not hasattr(nnx, "var_defaults"), reason="needs variables that hold refs")
def test_nnx_variables_keep_their_refs(tmp_path, hijax):
    def make(seed):
        with nnx.var_defaults(ref=True, hijax=hijax):
            model = nnx.Linear(2, 2, rngs=nnx.Rngs(seed))
        model.count = jax.new_ref(jnp.int32(seed))
        return model

    saved = make(1)
    jaxckpt.save(tmp_path, saved, allow_pickle=not hijax)
    for part in (lambda model: model, nnx.state):
        like = make(2)
        kernel = like.kernel.get_raw_value()
        jaxckpt.load(tmp_path, part(like))
        assert_same([kernel[...], like(X)], [saved.kernel[...], saved(X)])
        assert like.count[...] == 1
    plain = nnx.Linear(2, 2, rngs=nnx.Rngs(2))
    assert_same(jaxckpt.load(tmp_path, plain, skip="count")(X), saved(X))
    if not hijax:
        unpickled = jaxckpt.load(tmp_path, allow_pickle=True)
        assert isinstance(unpickled.kernel.get_raw_value(), jax.Ref)
        assert_same(unpickled(X), saved(X))


def attention(seed, *, has_cache):
    model = nnx.MultiHeadAttention(1, 2, decode=True, rngs=nnx.Rngs(seed))
    if has_cache:
        model.init_cache((1, 3, 2))
        model.scratch = nnx.Cache({"keys": X})
    return model


@pytest.mark.parametrize("part", [lambda model: model, nnx.state], ids=["module", "state"])
def test_an_nnx_decode_cache_may_be_in_only_one_of_the_two(tmp_path, part, caplog):
    expected = attention(0, has_cache=False).query.kernel[...]
    with jaxckpt.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, part(attention(0, has_cache=True)))
        loaded, _ = checkpointer.resume(part(attention(1, has_cache=False)))
        assert_same(array_of(loaded.query.kernel), expected)
        assert getattr(loaded, "cached_key", None) is None and "scratch/keys" in caplog.text
        checkpointer.save(1, loaded)
        checkpointer.save(2, loaded)
    decoder = jaxckpt.load(tmp_path, part(attention(1, has_cache=True)))
    assert_same(array_of(decoder.query.kernel), expected)
    assert array_of(decoder.cached_key).shape == (1, 3, 1, 2)


def test_a_cache_that_both_have_is_restored(tmp_path):
    saved = attention(0, has_cache=True)
    saved.cache_index = nnx.Cache(jnp.int32(2))
    jaxckpt.save(tmp_path, saved)
    assert jaxckpt.load(tmp_path, attention(1, has_cache=True)).cache_index[...] == 2


def test_a_linen_decode_cache_is_passed_over_and_no_other_cache(tmp_path):
    layer = linen.MultiHeadDotProductAttention(1, decode=True)
    abstract = jax.eval_shape(layer.init, jax.random.key(0), np.ones((1, 3, 2)))
    variables = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), abstract)
    like = {"params": abstract["params"]}
    with jaxckpt.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, variables)
        loaded, _ = checkpointer.resume(like)
        assert_same(loaded, {"params": variables["params"]})
        checkpointer.save(1, loaded)
        checkpointer.save(2, {**loaded, "cache": {"embeddings": X}})
        with pytest.raises(jaxckpt.MismatchError, match="cache/embeddings"):
            checkpointer.resume(like)


@pytest.mark.parametrize("box", [linen.Partitioned, linen.LogicallyPartitioned])
def test_boxed_and_unboxed_parameters_load_into_each_other(tmp_path, box):
    def forms(value):
        boxed = {"kernel": box(value, ("rows",)), "bias": value + 1}
        return boxed, linen.unbox(boxed)

    for number, (saved, like) in enumerate(zip(forms(X), forms(X * 0)[::-1], strict=True)):
        with jaxckpt.Checkpointer(tmp_path / str(number)) as checkpointer:
            checkpointer.save(1, saved)
            loaded, _ = checkpointer.resume(like)
            checkpointer.save(1, loaded)
            kept = checkpointer.restore(like, skip="kernel/value").state
        assert_same(loaded, forms(X)[1 - number])
        assert_same(jax.tree.leaves(kept), [X + 1, X * 0])
        (file := tmp_path / f"{number}.msgpack").write_bytes(serialization.to_bytes(saved))
        assert_same(jaxckpt.load(file, like), loaded)


@pytest.mark.parametrize("seed", [lambda n: n, jax.random.key], ids=["raw", "typed"])
def test_haikus_keys_go_on_where_they_were(tmp_path, seed):
    keys, other = hk.PRNGSequence(seed(0)), hk.PRNGSequence(seed(1))
    keys.reserve(2)
    jaxckpt.save(tmp_path, [keys])
    assert jaxckpt.load(tmp_path, [other])[0] is other
    assert_same([next(other) for _ in range(3)], [next(keys) for _ in range(3)])


@pytest.mark.slow
def test_tf_data_iterators_go_on_where_they_were(tmp_path):
    tf = pytest.importorskip("tensorflow")

    def iterators():
        data = tf.data.Dataset.range(900).shuffle(300, seed=1).repeat().batch(2)
        return {"plain": iter(data), "own": jaxckpt.PerHost(data.as_numpy_iterator())}

    def draw(state):
        return [np.asarray(next(each)).tolist() for each in (state["plain"], state["own"].value)]

    saved = iterators()
    draw(saved)
    with jaxckpt.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, saved)
        expected = [draw(saved) for _ in range(3)]
        loaded, _ = checkpointer.resume(iterators())
        checkpointer.save(1, loaded)
    assert [draw(loaded) for _ in range(3)] == expected
    with pytest.raises(jaxckpt.MismatchError, match="refuses its state"):
        jaxckpt.load(tmp_path, iter(tf.data.Dataset.range(3)), only="plain")


@pytest.mark.parametrize("attention", [{}, {"layer": {"cached_key": X, "scale": X}}])
def test_only_attentions_part_of_a_cache_collection_is_passed_over(tmp_path, attention):
    own = {"cached_teacher": X, "proj": X}
    whole, bare = {"w": X, "cache": own | attention}, {"w": X}
    for name, saved, like in (("extra", whole, bare), ("missing", bare, whole)):
        jaxckpt.save(tmp_path / name, saved)
        with pytest.raises(jaxckpt.MismatchError, match=r"(?s)\(2 of .*cached_teacher.*proj"):
            jaxckpt.load(tmp_path / name, like)
