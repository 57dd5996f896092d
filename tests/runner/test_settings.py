"""What a job takes over from the run's earlier jobs."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest
from absl import app, flags
from ml_collections import ConfigDict

import jaxckpt
from jaxckpt import runner
from jaxckpt.trackers.jsonl import read_points

SECRET = "s3cr3t-value"


class Norm(enum.Enum):
    BATCH = 1
    LAYER = 2


class Summing(runner.Experiment):
    """Adds `rate` to its weight at each step."""

    default_max_steps = 3
    defaults = {  # noqa: RUF012
        "rate": 1.0,
        "model": {"depth": 1, "widths": [1, 2], "shape": (1, 1), "norm": Norm.BATCH},
        "dtype": jnp.float32,
        "data": "digits",
        "extra": None,
        "hf_token": "",
        "credentials": {"user": ""},
    }
    built = None

    @classmethod
    def default_config(cls):
        config = ConfigDict(cls.defaults)
        if cls.defaults:
            config.final_rate = config.get_ref("rate") / 2
        return config

    def init(self):
        Summing.built = self
        return {"w": np.zeros(1)}

    def step(self, state, step):
        return {"w": state["w"] + self.config.rate}, {"loss": 1.0}

    def evaluate(self, state):
        return {"accuracy": float(state["w"][0]), "rate": self.config.rate}


def with_defaults(**changes):
    return type("Changed", (Summing,), {"defaults": Summing.defaults | changes})


class Result(NamedTuple):
    output: str
    config: ConfigDict | None
    flags: dict


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def job(folder, run_here):
    """Runs one job in `folder`, and checks its exit status."""

    def define_flags():
        flags.DEFINE_float("noise", 0.0, "One of the program's own flags.")
        flags.DEFINE_string("api_key", "", "A secret among them.")

    def run(*args, kind=Summing, status=0):
        Summing.built = None
        output = run_here(kind, [f"--checkpoint_dir={folder}", *args], status, define_flags)
        return Result(output, Summing.built and Summing.built.config, run_here.flags)

    return run


def config_file(folder, name, text):
    (folder.parent / name).write_text(text)
    return f"--config={folder.parent / name}"


def python_file(folder, fields):
    header = "import jax.numpy as jnp, numpy as np, pathlib\n"
    return config_file(folder, "c.py", f"{header}def get_config(): return dict({fields})")


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def weight(folder):
    return jaxckpt.load(folder)["w"][0]


def test_a_job_inherits_what_any_earlier_job_gave_and_its_own_flags_win(job, folder):
    file = config_file(folder, "c.yaml", "model: {depth: 5}")
    job("--max_steps=1", "--seed=7", "--config.rate=0.25", "--config.model.widths[0]=8", file)
    job("--max_steps=2", "--on_resize=reset")
    job("--max_steps=3", "--config.model.widths[1]=9", "--noise=0.5", "--eval_interval=0")
    assert job("--max_steps=3").flags["on_resize"] == "reset"
    last = job("--max_steps=4", "--config.model.depth=6")
    assert weight(folder) == 1.0
    assert (last.config.model.depth, last.config.model.widths) == (6, [8, 9])
    assert (last.config.final_rate, Summing.built.seed) == (0.125, 7)
    assert (last.flags["noise"], last.flags["eval_interval"]) == (0.5, 0)
    assert "inherited from an earlier job: --config.rate=0.25" in last.output
    assert "is finished, at step 4" in job().output


def test_the_intervals_and_the_rules_for_keeping_are_inherited(job, folder):
    job("--max_steps=4", "--save_every_steps=2", "--keep=3", "--keep_every_steps=4")
    job("--max_steps=14")
    assert jaxckpt.steps(folder) == [4, 8, 10, 12, 14]
    job("--max_steps=18", "--keep=1")
    assert jaxckpt.steps(folder) == [4, 8, 12, 16, 18]
    job("--max_steps=22", "--keep=2", "--keep_every_steps=0", "--save_every_steps=0")
    job("--max_steps=25")
    job("--max_steps=29")
    assert jaxckpt.steps(folder) == [4, 8, 12, 16, 25, 29]


@pytest.mark.parametrize(
    "fields",
    [
        "dtype=jnp.bfloat16, model=dict(shape=(3, 4))",
        "extra=(1, [2.0, float('inf')], None, {3: 'a'})",
        "extra=[np.float16, np.dtype('bfloat16'), pathlib.Path('a/b')]",
        "extra=dict(a=1, b=dict(c=(2,)))",
    ],
)
def test_inherited_values_keep_their_types(job, folder, fields):
    first = job("--max_steps=1", python_file(folder, fields), "--config.model.norm=layer")
    assert repr(job("--max_steps=2").config.to_dict()) == repr(first.config.to_dict())
    assert first.config.model.norm is Norm.LAYER


def test_an_experiment_without_defaults_inherits_its_whole_file(job, folder):
    kind = type("Open", (Summing,), {"defaults": {}})
    job("--max_steps=1", config_file(folder, "a.yaml", "rate: 2\nmodel: {a: 1, b: 2}"), kind=kind)
    last = job("--max_steps=2", config_file(folder, "b.yaml", "model: {b: 3}"), kind=kind)
    assert last.config.to_dict() == {"rate": 2, "model": {"a": 1, "b": 3}}


def test_a_function_from_a_file_must_be_given_again(job, folder):
    file = python_file(folder, "extra=lambda x: x")
    job("--max_steps=1", file)
    assert "gave config.extra" in job("--max_steps=2", status=2).output
    job("--max_steps=2", file)
    assert weight(folder) == 2


def test_a_changed_default_applies_and_is_printed_unless_the_field_was_given(job):
    job("--max_steps=1", "--config.rate=1.0")
    last = job("--max_steps=2", kind=with_defaults(rate=5.0, data="letters"))
    assert (last.config.rate, last.config.data) == (1.0, "letters")
    assert 'differs from the saved step: config.data: "digits" -> "letters"' in last.output


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--seed=1", "--max_steps=9"], "holds a run with --seed=0, not 1"),
        (["--seed=1", "--mode=eval"], "holds a run with --seed=0, not 1"),
        (["--config.rate=8"], "another config.final_rate, config.rate"),
        (["--config.model.depth=2", "--max_steps=1"], "another config.model.depth"),
    ],
)
def test_another_runs_settings_are_refused_and_change_no_checkpoint(job, folder, args, message):
    job("--config.rate=0.25")
    before = files_in(folder)
    assert message in job(*args, status=2).output
    assert files_in(folder).items() >= before.items()
    assert jaxckpt.steps(folder) == [3]


def test_a_checkpoint_that_is_damaged_or_not_the_runners_hides_no_setting(job, folder):
    job("--max_steps=2", "--save_every_steps=1", "--config.rate=0.25")
    (folder / "step_00000002/manifest.json").write_text("damaged")
    job("--max_steps=3")
    jaxckpt.save(folder / "step_00000004", {"w": np.ones(1)})
    job("--max_steps=5")
    assert weight(folder) == 1.25


def test_a_run_that_recorded_only_its_values_goes_on_with_them(job, folder):
    model = {"depth": 1, "widths": [1, 2], "shape": [3, 4], "norm": "Norm.LAYER"}
    config = {"rate": 0.25, "final_rate": 0.125, "model": model, "dtype": "float32", "gone": 1}
    with jaxckpt.Checkpointer(folder) as ckpt:
        settings = {"config": config, "seed": 7, "max_steps": 5}
        ckpt.save(1, {"w": np.zeros(1)}, metadata={"settings": settings})
    resumed = job().config
    assert (weight(folder), Summing.built.seed) == (1.0, 7)
    assert (resumed.model.shape, resumed.model.norm) == ((3, 4), Norm.LAYER)
    assert job("--max_steps=6", "--config.rate=2").config.final_rate == 1.0


def test_secrets_are_neither_stored_nor_printed_nor_inherited(job, folder):
    first = job(
        *("--max_steps=1", "--tracker=jsonl,console,tensorboard", f"--api_key={SECRET}"),
        *(f"--config.hf_token={SECRET}", f"--config.credentials.user={SECRET}"),
        f"--config.data=https://me:{SECRET}@example.org/set?sig={SECRET}&v=2",
    )
    assert first.config.hf_token == SECRET
    rotated = job(f"--config.hf_token=new-{SECRET}")
    assert "is finished" in rotated.output
    last = job("--max_steps=2")
    assert (last.config.hf_token, last.config.credentials.user, last.flags["api_key"]) == ("",) * 3
    assert last.config.data == "https://example.org/set?v=2"
    evaluator = job("--mode=eval", f"--config.hf_token={SECRET}")
    assert SECRET not in first.output + rotated.output + last.output + evaluator.output
    assert not [file for file, content in files_in(folder).items() if SECRET.encode() in content]


@pytest.mark.parametrize("error", [app.UsageError, RuntimeError])
def test_an_error_of_the_experiment_does_not_repeat_a_secret(job, error):
    class Failing(Summing):
        def init(self):
            raise error(f"the server refused {self.config.hf_token}")

    status = 2 if error is app.UsageError else 1
    output = job(f"--config.hf_token={SECRET}", kind=Failing, status=status).output
    assert "the server refused <redacted>" in output and SECRET not in output


def test_a_mistyped_flag_does_not_repeat_a_secret(job):
    assert SECRET not in job("--config.hf_token=", SECRET, status=2).output


def test_the_evaluator_judges_each_step_with_the_settings_that_trained_it(job, folder):
    job("--max_steps=1", "--config.rate=0.25", "--seed=7", "--keep=all")
    job("--max_steps=2", "--config.rate=4")
    job("--mode=eval", "--max_steps=2")
    assert [point["eval/rate"] for point in read_points(folder, "metrics-eval")] == [0.25, 4]
    assert (Summing.built.seed, Summing.built.config.final_rate) == (7, 2)


def test_a_restarted_evaluator_inherits_its_own_settings_and_the_trainer_does_not(job):
    job("--max_steps=1", "--config.data=train")
    job("--mode=eval", "--config.data=test", "--config.model.depth=1", "--eval_timeout=0.1")
    assert "no new step came" in job("--mode=eval", "--max_steps=2", status=1).output
    assert job("--max_steps=2", "--config.rate=4").config.data == "train"
    restarted = job("--mode=eval", "--max_steps=2").config
    assert (restarted.data, restarted.rate) == ("test", 4)


def test_a_well_known_best_metric_needs_no_mode(job, folder):
    kind = type("Ranked", (Summing,), {"best_metric": "accuracy"})
    job("--max_steps=2", "--eval_interval=1", "--keep=1", kind=kind)
    job("--max_steps=4", "--config.rate=-1", kind=kind)
    assert jaxckpt.steps(folder) == [2, 4]
    job("--mode=eval", "--max_steps=4", kind=kind)
    assert jaxckpt.steps(folder / "best") == [2]


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_any_other_best_metric_needs_one(job, folder, mode):
    kind = type("Ranked", (Summing,), {"best_metric": "rate"})
    assert "give Ranked a best_mode" in job(f"--mode={mode}", kind=kind, status=2).output
    assert not folder.exists()


def test_a_best_metric_in_another_spelling_is_an_error_that_costs_no_training(job, folder):
    kind = type("Ranked", (Summing,), {"best_metric": "Accuracy"})
    assert "no 'Accuracy'" in job(kind=kind, status=2).output
    assert jaxckpt.steps(folder) == [3]
