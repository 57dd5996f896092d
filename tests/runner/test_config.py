import pytest
from absl.app import UsageError
from ml_collections import ConfigDict

from jaxckpt.runner.config import apply_config_file, check_field, differences, plain_settings

PYTHON = """
from ml_collections import ConfigDict

def get_config(steps="1000"):
    return ConfigDict({"rate": 1e-3, "model": {"shape": (3, 4), "steps": int(steps)}})
"""
JSON = '{"rate": 1e-3, "model": {"shape": [3, 4], "steps": 1e3}}'
YAML = "# tuned\nrate: 1e-3\nmodel:\n  shape: [3, 4]\n  steps: 1_000\n"


def defaults():
    return ConfigDict({"rate": 0.5, "name": "a", "model": {"shape": (1, 2), "steps": 1}})


def apply(tmp_path, name, text, argument="", config=None):
    (tmp_path / name).write_text(text)
    config = defaults() if config is None else config
    apply_config_file(config, f"{tmp_path / name}{argument}")
    return config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("c.py", PYTHON), ("c.json", JSON), ("c.YML", YAML)])
def test_a_file_changes_only_the_fields_that_it_names(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    config = defaults()
    apply_config_file(config, str(tmp_path / name))
    expected = {"rate": 0.001, "name": "a", "model": {"shape": (3, 4), "steps": 1000}}
    assert config.to_dict() == expected
    assert type(config.model.steps) is int


def test_get_config_takes_an_argument(tmp_path):
    assert apply(tmp_path, "c.py", PYTHON, ":7").model.steps == 7


def test_a_computed_field_follows_an_override(tmp_path):
    text = PYTHON.split("    return")[0] + (
        "    config = ConfigDict({'rate': 1.0})\n"
        "    config.last_rate = config.get_ref('rate') / 4\n"
        "    return config\n"
    )
    config = apply(tmp_path, "c.py", text, config=ConfigDict({"rate": 0.0, "last_rate": 0.0}))
    config.rate = 8.0
    assert config.last_rate == 2.0


def test_without_defaults_the_file_is_the_configuration(tmp_path):
    assert apply(tmp_path, "c.py", PYTHON, config=ConfigDict()).model.shape == (3, 4)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.json", '{"model": {"step": 1}}', "no field model.step; did you mean model.steps"),
        ("c.json", '{"rate": "fast"}', "rate must be float, not 'fast'"),
        ("c.json", '{"model": {"steps": 1.5}}', "model.steps must be int"),
        ("c.json", '{"model": 3}', "model must be a group of fields"),
        ("c.json", '{"rate": 1,}', "line 1"),
        ("c.yaml", "- rate", "names with their values, not list"),
        ("c.yaml", "rate:", "rate must be float, not None"),
        ("c.py", "rate = 1", "must define get_config"),
        ("c.py", "def get_config(): pass", "not NoneType"),
        ("c.py", "1 / 0", "ZeroDivisionError"),
        ("c.ini", "", "takes a .py, .json or .yaml file"),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(tmp_path, name, text, message):
    with pytest.raises(UsageError, match=message):
        apply(tmp_path, name, text)


def test_only_real_changes_count_as_differences():
    def settings(**changes):
        fields = {"shape": (1, 2), "loss": lambda x: x, "cap": float("nan"), "deep": {"a": 1}}
        config = ConfigDict(fields | changes)
        return config, plain_settings(config, seed=0)

    (_, old), (_, same), (_, new) = settings(), settings(), settings(deep={"a": 2, "b": "x"})
    assert differences(old, same) == []
    assert differences(old, new) == ["config.deep.a: 1 -> 2", 'config.deep.b: (not set) -> "x"']


@pytest.mark.parametrize(
    ("default", "text", "expected"),
    [
        ([0.5], "[1e-3, 1e-4, 2]", [0.001, 0.0001, 2.0]),
        ((1, 2), "[1e3, 4.0, '5']", (1000, 4, 5)),
        ((1, 2), "[1e-3, 0.5, null]", (0.001, 0.5, None)),
        ((0, 0.5), "[1, 1e-3, 2]", (1.0, 0.001, 2.0)),
        (("a", 0.5), "[1e3, 1e3]", ("1e3", 1000.0)),
        ([(1, 0.5)], "[[1e3, 1e-3], [2e3, 1]]", [(1000, 0.001), (2000, 1.0)]),
        ([{"rate": 0.5}], "[{rate: 1e-3, name: a}]", [{"rate": 0.001, "name": "a"}]),
        ([], "['1e5', \"12e3\"]", ["1e5", "12e3"]),
        ([1], "['9007199254740993']", [9007199254740993]),
        (None, "1e-3", 0.001),
        ("name", "3e4", "3e4"),
        ([], "[1e-3, a, '7', [1e2]]", [0.001, "a", "7", [100.0]]),
    ],
)
def test_the_items_of_a_list_are_typed_like_the_defaults(tmp_path, default, text, expected):
    config = apply(tmp_path, "c.yaml", f"sizes: {text}", config=ConfigDict({"sizes": default}))
    assert repr(config.sizes) == repr(expected)


def test_text_among_numbers_stays_and_is_named(tmp_path, caplog):
    assert apply(tmp_path, "c.yaml", "model: {shape: [3, pool]}").model.shape == (3, "pool")
    assert "c.yaml: model.shape[1] is the text 'pool'" in caplog.text


def test_a_computed_list_follows_an_override(tmp_path):
    text = PYTHON.split("    return")[0] + (
        "    config = ConfigDict({'first': (1, 2)})\n"
        "    config.second = config.get_ref('first') * 2\n"
        "    return config\n"
    )
    config = apply(tmp_path, "c.py", text, config=ConfigDict({"first": (0,), "second": (0,)}))
    config.first = (3,)
    assert config.second == (3, 3)


def test_a_flag_for_a_whole_list_says_what_works():
    config = ConfigDict({"widths": [1, 2]})
    check_field(config, "widths[0]", "--config.widths[0]")
    with pytest.raises(UsageError, match=r"cannot set a whole list.*widths\[0\]"):
        check_field(config, "widths", "--config.widths")


@pytest.mark.parametrize(
    ("default", "typed", "meant"),
    [
        (1, "010", 10),
        (1, "-08", -8),
        (0.5, "010", 10.0),
        ((1,), "[010, 0x10, 0o10]", (10, 16, 8)),
        (0.5, "-.inf", float("-inf")),
        (True, "off", False),
        ("a", "010", "010"),
        ("a", "1:30", "1:30"),
        ("a", "1.10", "1.10"),
        ("a", "no", "no"),
        ("a", "2026-01-02", "2026-01-02"),
        ("a", "\u201cmy run\u201d", "my run"),
        ("a", "$SCRATCH/data", "/disk/data"),
        ("a", "'$SCRATCH/data'", "$SCRATCH/data"),
        ("a", "Solve $x$ for \u201cme\u201d", "Solve $x$ for \u201cme\u201d"),
        (["a"], "[no, 1.10, 007, 64]", ["no", "1.10", "007", 64]),
        (None, "1:30", "1:30"),
        (None, "None", None),
        (None, "!!str 010", "010"),
        ([], "[{on: 1e3, 2: yes}]", [{"on": 1000.0, 2: True}]),
    ],
)
def test_a_yaml_value_is_taken_as_it_was_meant(tmp_path, monkeypatch, default, typed, meant):
    monkeypatch.setenv("SCRATCH", "/disk")
    config = apply(tmp_path, "c.yaml", f"field: {typed}", config=ConfigDict({"field": default}))
    assert repr(config.field) == repr(meant)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.yaml", "model:\n  steps: 2\nmodel:\n  shape: [1]", "3: model is already .* line 1"),
        ("c.yaml", "model:\n  steps: 2\n  'steps': 3", "3: steps is already .* line 2"),
        ("c.json", '{"model": {"steps": 2,\n "steps"\n: 3}}', "2: steps is already .* line 1"),
        ("c.json", '{"name": "{\\"", "model": {},\n"name": "b"}', "2: name is already"),
        ("c.json", '{\n"rate": 010}', "2: Expecting"),
        ("c.yaml", "\nmodel: {steps: 1:30}", "2: model.steps must be a plain number"),
        ("c.yaml", "\nrate: 0,5", "2: rate must be a plain number"),
        ("c.yaml", "\nmodel: {shape: [3 4]}", r"2: model.shape\[0\] must be a plain number"),
        ("c.yaml", "\nextra: 010", "2: extra could be a number or text"),
        ("c.yaml", "\nname: $UNSET/a", r"2: name uses \$UNSET, which is not set"),
        ("c.yaml", "rate: 1\n---\nrate: 2", "2: expected a single document"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_line(tmp_path, monkeypatch, name, text, message):
    monkeypatch.delenv("UNSET", raising=False)
    config = ConfigDict(defaults().to_dict() | {"extra": None})
    with pytest.raises(UsageError, match=f"{name}, line {message}"):
        apply(tmp_path, name, text, config=config)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yaml", "a: &base {x: 1, y: 2}\nb: {<<: *base, y: 3}"),
        ("c.json", '{"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}}'),
    ],
)
def test_a_key_may_come_again_in_another_group_or_after_a_merge(tmp_path, name, text):
    config = apply(tmp_path, name, text, config=ConfigDict())
    assert config.to_dict() == {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}}


@pytest.mark.parametrize("text", ["api_key: s3cr3t: x", "api_key: [s3cr3t]", "api_key: 's3cr3t"])
def test_an_error_about_a_secret_does_not_repeat_it(tmp_path, text):
    with pytest.raises(UsageError) as refusal:
        apply(tmp_path, "c.yaml", text, config=ConfigDict({"api_key": ""}))
    assert "s3cr3t" not in str(refusal.value)
