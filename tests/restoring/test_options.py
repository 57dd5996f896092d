import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import MismatchError
from tests.support import assert_same, counting_reads


def model(value=1.0, classes=2):
    return {
        "params": {
            "body": [{"w": np.full(4, value, "f4"), "lora_a": np.full(1, value, "f4")}],
            "head": {"w": np.full(classes, value, "f4")},
        },
        "moments": np.full(1 << 18, value, "f4"),
    }


@pytest.fixture
def saved(tmp_path):
    with jaxckpt.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, model())
    return tmp_path


def test_one_error_lists_every_difference(saved):
    like = model(classes=3)
    like["params"]["body"][0] = {"w": np.zeros(4, "f2"), "new": np.zeros(1)}
    like["moments"] = None
    with pytest.raises(MismatchError) as raised:
        jaxckpt.load(saved, like)
    lines = {line.split()[0]: line for line in str(raised.value).splitlines()[1:-1]}
    assert "saved float32[2], template float32[3]" in lines.pop("params/head/w")
    assert "template float16[4]" in lines.pop("params/body/0/w")
    assert "missing from the checkpoint" in lines.pop("params/body/0/new")
    assert set(lines) == {"moments", "params/body/0/lora_a"}


def test_dtypes_cast_or_stay_as_saved(saved):
    like = {"w": jnp.zeros(2, "bfloat16")}
    assert_same(
        jaxckpt.load(saved, like, only="params/head", dtypes="template"),
        {"w": jnp.ones(2, "bfloat16")},
    )
    assert_same(jaxckpt.load(saved, like, only="params/head", dtypes="saved"), {"w": jnp.ones(2)})


def test_64_bit_values_are_never_cut_short_in_silence(tmp_path):
    jaxckpt.save(tmp_path, np.array([2**40]))
    with pytest.raises(MismatchError, match="x64"):
        jaxckpt.load(tmp_path, jnp.zeros(1, "int32"), dtypes="saved")
    assert jaxckpt.load(tmp_path, replicated=True).tolist() == [[2**40]] * jax.local_device_count()


@pytest.mark.parametrize(
    ("saved_value", "like"),
    [
        (2**40, jnp.int32(0)),
        (0.1, jnp.int32(0)),
        ("a", jnp.int32(0)),
        (np.ones(2), 0),
        (float("nan"), jnp.int32(0)),
    ],
)
def test_a_scalar_that_does_not_fit_is_a_mismatch(tmp_path, saved_value, like):
    jaxckpt.save(tmp_path, {"x": saved_value})
    with pytest.raises(MismatchError):
        jaxckpt.load(tmp_path, {"x": like})


def test_a_python_float_fits_float32_and_a_cast_never_wraps_an_integer(tmp_path):
    jaxckpt.save(tmp_path, {"rate": 0.1, "number": 2**40, "array": np.array([1, 2**40])})
    assert_same(jaxckpt.load(tmp_path, jnp.float32(0), only="rate"), jnp.float32(0.1))
    for name, shape in ("number", ()), ("array", 2):
        with pytest.raises(MismatchError, match="cannot be cast to int32"):
            jaxckpt.load(tmp_path, jnp.zeros(shape, "int32"), only=name, dtypes="template")


def test_arrays_can_come_back_as_the_kind_that_they_were(tmp_path):
    jaxckpt.save(tmp_path, [jnp.ones(1), np.ones(1)])
    on_device, on_host = jaxckpt.load(tmp_path, arrays="saved")
    assert isinstance(on_device, jax.Array) and isinstance(on_host, np.ndarray)


def test_the_usual_slips_get_their_own_advice(saved):
    with pytest.raises(MismatchError, match="pass only='params'"):
        jaxckpt.load(saved, model()["params"])
    with pytest.raises(MismatchError, match="as step="):
        jaxckpt.load(saved, 1)


def test_skip_keeps_the_templates_value_and_stays_strict_elsewhere(saved):
    like = model(0.0, classes=3)
    loaded = jaxckpt.load(saved, like, skip=["params/head", "**/lora_*"])
    assert loaded["params"]["head"]["w"] is like["params"]["head"]["w"]
    assert [each.tolist() for each in loaded["params"]["body"][0].values()] == [[1] * 4, [0]]
    assert_same(
        jaxckpt.load(saved, only="params", skip=["head", "**/lora_*"]),
        {"body": [{"w": np.ones(4, "f4")}]},
    )
    with pytest.raises(MismatchError, match="head"):
        jaxckpt.load(saved, like, skip=["params/hea", "head"])


def test_not_strict_reports_what_is_missing_and_extra(saved, caplog):
    like = {"params": model(0.0)["params"], "new": np.zeros(1)}
    restored = jaxckpt.Checkpointer(saved).restore(like, strict=False)
    assert restored.missing == ["new"]
    assert_same(restored.state, {"params": model()["params"], "new": np.zeros(1)})
    assert "moments" in caplog.text and "new" in caplog.text
    with pytest.raises(MismatchError, match="head/w"):
        jaxckpt.load(saved, model(classes=3), strict=False)
    with pytest.raises(MismatchError, match="No leaf"):
        jaxckpt.load(saved, {"other": np.zeros(1)}, strict=False)


def test_only_reads_only_its_bytes(saved):
    with counting_reads() as sizes:
        assert_same(jaxckpt.load(saved, model(0.0)["params"], only="params"), model()["params"])
        assert jaxckpt.info(saved).leaves["moments"].shape == (1 << 18,)
    assert 0 < sum(sizes) < 100
    assert_same(jaxckpt.load(saved, only="params/body/0/w"), np.ones(4, "f4"))
    with pytest.raises(MismatchError, match="Did you mean 'params/head'"):
        jaxckpt.load(saved, only="head")


def test_flat_keys_match_nested_ones(tmp_path):
    jaxckpt.save(tmp_path, {"net/~/conv": {"w": 1}, "net/~/linear": {"w": 2}})
    assert jaxckpt.load(tmp_path, only="net/~/conv") == {"w": 1}
    assert jaxckpt.load(tmp_path, only="net/~") == {"conv": {"w": 1}, "linear": {"w": 2}}
    assert jaxckpt.load(tmp_path, rename={"net/~/conv/w": "net/~/conv/k"})["net/~/conv"] == {"k": 1}


def test_rename_applies_first(saved):
    rules = {"params": "net", "params/head": "net/top"}
    expected = {"body": model()["params"]["body"], "top": model()["params"]["head"]}
    assert_same(jaxckpt.load(saved, rename=rules, only="net"), expected)
    like = {"w": jnp.zeros(2)}
    assert_same(
        jaxckpt.load(
            saved, like, rename=lambda name: name.replace("head", "top"), only="params/top"
        ),
        {"w": jnp.ones(2)},
    )
    assert set(jaxckpt.load(saved, rename={"params": ""})) == {"moments", "body", "head"}
    assert set(jaxckpt.load(saved, rename={"": "old"})) == {"old"}


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"param": "x"}, "matches nothing"),
        ({"params/head/w": "moments"}, "both"),
        ({"moments": "params"}, "meet"),
    ],
)
def test_a_rename_that_would_lose_values_is_refused(saved, rename, message):
    with pytest.raises(MismatchError, match=message):
        jaxckpt.load(saved, rename=rename)


def test_rename_can_swap_items_of_a_list(tmp_path):
    jaxckpt.save(tmp_path, {"layers": [{"w": 0}, {"w": 1}]})
    swapped = jaxckpt.load(tmp_path, rename={"layers/0": "layers/1", "layers/1": "layers/0"})
    assert swapped == {"layers": [{"w": 1}, {"w": 0}]}


@pytest.mark.parametrize(
    "options",
    [
        {"dtypes": "cast"},
        {"only": ["a"]},
        {"skip": [1]},
        {"step": "last"},
        {"step": 1.5},
        {"storage": "disk"},
    ],
)
def test_bad_options_are_refused(saved, options):
    with pytest.raises((TypeError, ValueError)):
        jaxckpt.load(saved, **options)
