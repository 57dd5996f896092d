"""Lazy arrays against NumPy."""

import copy
import operator
import pickle
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt.arrays import derived, operations
from jaxckpt.arrays.facade import Lazy
from tests.support import bits

SHAPES = [(), (7,), (4, 6), (1, 12), (3, 4, 5), (2, 1, 3, 4), (0, 3), (2, 2, 2, 2, 2)]
DTYPES = ["float32", "bfloat16", "int16", "uint8", "float64"]


@pytest.fixture(scope="module", params=["ours", "safetensors", "npz"])
def pairs(request, tmp_path_factory):
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("lazy")
    dtypes = [each for each in DTYPES if (each, request.param) != ("bfloat16", "npz")]
    arrays = {
        f"{dtype} {shape}": np.asarray(random.uniform(1, 99, shape)).astype(dtype)
        for dtype in dtypes
        for shape in SHAPES
    }
    path = folder / ("a.npz" if request.param == "npz" else "a")
    write = {"ours": jaxckpt.save, "safetensors": jaxckpt.export}.get(request.param)
    write(path, arrays) if write else np.savez(path, **arrays)
    lazy = jaxckpt.load(path, arrays="lazy")
    return [(lazy[name], values) for name, values in arrays.items()]


def random_key(random, shape):
    def bound(size):
        return random.choice([None, int(random.integers(-size - 1, size + 2))])

    key = [
        int(random.integers(-size, size))
        if size and random.random() < 0.25
        else slice(bound(size), bound(size), random.choice([None, 1, 2, 3, -1, -2]))
        for size in shape
    ]
    if random.random() < 0.4:
        start, stop = sorted(random.integers(len(key) + 1, size=2))
        key[start:stop] = [...]
    if random.random() < 0.3:
        key.insert(random.integers(len(key) + 1), None)
    return tuple(key)


def random_shape(random, size):
    shape = []
    for _ in range(random.integers(4) if size else 0):
        shape.append(int(random.choice([n for n in range(1, size + 1) if not size % n])))
        size //= shape[-1]
    return [*shape, -1 if size and random.random() < 0.5 else size]


def random_step(random, values):
    """A function that takes a lazy or a real array like `values`."""
    shape, count = values.shape, values.ndim
    axis, new_axis = int(random.integers(-count, max(count, 1))), random.integers(count + 1)
    key, order, sizes = random_key(random, shape), random.permutation(count), values.size
    sizes, dtype = random_shape(random, sizes), random.choice(DTYPES[:2] + DTYPES[-1:])
    combine = random.choice([operator.add, operator.sub, operator.mul, operator.truediv])
    other = random.choice([2, 0.5, np.float32(3), None]) or np.ones(shape[-1:], "int8")
    widths, cuts = random.integers(5, size=(count, 2)), sorted(random.integers(-2, 6, size=2))
    mode = random.choice(["constant", "edge", "reflect", "symmetric", "wrap"])
    steps = [
        lambda x: x[key],
        lambda x: x[key],
        lambda x: x.T,
        lambda x: x.transpose(*order.tolist()),
        lambda x: x.reshape(sizes),
        lambda x: np.reshape(x, sizes),
        lambda x: x.astype(dtype),
        lambda x: combine(x, other),
        lambda x: combine(other, x),
        lambda x: combine(x, -x),
        lambda x: np.stack([x, values, x + 1], new_axis),
    ]
    if count:
        steps += [
            lambda x: np.concatenate([x[..., ::-1], values, x], axis=axis),
            lambda x: np.split(x, cuts, axis)[1],
            lambda x: np.array_split(x, 3, axis=axis)[-2],
            lambda x: np.pad(x, widths, constant_values=(1, 2)),
            lambda x: np.pad(x, widths, mode if values.size else "constant"),
        ]
    return steps[random.integers(len(steps))]


@pytest.mark.parametrize("is_cut_up", [False, True])
def test_random_chains_agree_with_numpy(pairs, is_cut_up, monkeypatch):
    if is_cut_up:  # As large arrays are.
        monkeypatch.setattr(derived, "_MOST_HELD", 4000)
        monkeypatch.setattr(operations, "_MOST_WASTED", 64)
    for seed in range(40 if is_cut_up else 400):
        random = np.random.default_rng([seed, is_cut_up])
        lazy, values = pairs[random.integers(len(pairs))]
        with np.errstate(all="ignore"):
            for _ in range(random.integers(1, 7)):
                # NumPy 1 takes the dtype of a result from the value of an array that has no axis.
                if values.size < 500 and (values.ndim or np.__version__ >= "2"):
                    step = random_step(random, values)
                    lazy, values = step(lazy), np.asarray(step(values))
                assert (type(lazy), lazy.shape, lazy.dtype) == (Lazy, values.shape, values.dtype)
            np.testing.assert_array_equal(
                np.asarray(lazy).astype("f8"), values.astype("f8"), f"seed {seed}", strict=True
            )


@pytest.fixture
def pair(tmp_path):
    values = np.arange(12, dtype="f4").reshape(3, 4)
    jaxckpt.save(tmp_path / "a", values)
    return jaxckpt.load(tmp_path / "a", arrays="lazy"), values


@pytest.mark.parametrize(
    "function",
    [
        np.sqrt,
        np.array,
        np.linalg.norm,
        np.add.reduce,
        lambda x: np.mean(x, axis=0),
        lambda x: x.sum(1),
        lambda x: x @ x.T,
        lambda x: x == 3,
        lambda x: x[[2, 0]],
        lambda x: x[x > 4],
        lambda x: np.where(x > 4, x, 0),
        lambda x: np.vstack([x, x]),
        lambda x: np.concatenate([x, x], axis=None),
        lambda x: np.pad(x, 1, "mean"),
        lambda x: x.reshape(4, 3, order="F"),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: float(x[1, 2]),
        lambda x: f"{x[1, 2]:.2f}" * x[0, 2].astype(int).__index__(),
    ],
)
def test_all_else_reads_first(pair, function):
    lazy, values = pair
    assert bits(function(lazy)) == bits(function(values))


def test_jax_reads_them(pair):
    lazy, values = pair
    assert isinstance(jnp.asarray(lazy), jax.Array) and bits(jnp.asarray(lazy)) == bits(values)
    assert bits(jnp.asarray(lazy.T, "bfloat16")) == bits(values.T.astype("bfloat16"))
    assert bits(np.asarray(jnp.ones(4) + lazy)) == bits(values + 1)


@pytest.mark.parametrize(
    ("wrong", "error"),
    [
        (lambda x: x[3], IndexError),
        (lambda x: x[0, 0, 0], IndexError),
        (lambda x: x.reshape(5, -1), ValueError),
        (lambda x: x.transpose(0, 0), ValueError),
        (lambda x: x + x.T, ValueError),
        (lambda x: np.stack([x, x.T]), ValueError),
        (lambda x: np.concatenate([x, x.T]), ValueError),
        (lambda x: np.concatenate([x, x], 2), ValueError),
        (lambda x: np.split(x, 2), ValueError),
        (lambda x: operator.setitem(x, 0, 1), TypeError),
        (lambda x: np.copyto(x, 1), TypeError),
        (lambda x: np.add.at(x, 0, 1), TypeError),
        (lambda x: np.add(x, 1, out=x.T), TypeError),
        (lambda x: np.add(x, 1, out=x), TypeError),
        (lambda x: x.sort(), AttributeError),
    ],
)
def test_a_mistake_is_raised_at_once(pair, wrong, error):
    with pytest.raises(error), mock.patch.object(Lazy, "__array__", side_effect=AssertionError):
        wrong(pair[0])


def test_a_lazy_array_never_changes(pair):
    (lazy, values), ones = pair, np.ones(4, "f4")
    summed = alias = copy.deepcopy(lazy)
    summed += ones
    ones[:] = 7
    np.asarray(alias)[:] = 0
    assert bits(np.asarray(summed)) == bits(values + 1) and bits(np.asarray(alias)) == bits(values)


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    ],
)
def test_an_in_place_operator_gives_numpys_result_or_its_error(tmp_path, name):
    in_place = getattr(operator, f"i{name}")
    saved = {each: np.full((2, 3), 100).astype(each) for each in ["int8", "bool", *DTYPES]}
    jaxckpt.save(tmp_path / "a", saved)
    others = [3, 0.3, np.full(3, 100), np.full((2, 1), 3, "uint8"), np.full(3, 0.3)]
    others.append(np.ones((4, 2, 3), "uint8"))
    for dtype, lazy in jaxckpt.load(tmp_path / "a", arrays="lazy").items():
        for other in others:
            with warnings.catch_warnings(action="ignore"):
                try:
                    expected = in_place(saved[dtype].copy(), other)
                except (TypeError, ValueError):
                    with pytest.raises((TypeError, ValueError)):
                        in_place(lazy, other)
                else:
                    assert bits(np.asarray(in_place(lazy, other))) == bits(expected), (dtype, other)


def test_long_chains_and_shared_parts_cost_what_they_hold(pair):
    lazy, values = pair
    assert bits(np.asarray(sum([lazy] * 3000))) == bits(values * 3000)
    for _ in range(60):
        lazy = lazy + lazy
    assert bits(np.asarray(lazy)) == bits(values * np.float32(2**60))
