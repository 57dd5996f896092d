import math
import re
import subprocess
import sys

import pytest
from absl import flags
from absl.app import UsageError

import jaxckpt
from jaxckpt import runner
from jaxckpt.runner.command_line import define_flags, parse_command_line
from tests.runner import jobs
from tests.runner.toy import Toy


@pytest.fixture
def parse():
    before = set(flags.FLAGS)
    define_flags(Toy)
    yield lambda *args: parse_command_line(Toy, ["toy", "--checkpoint_dir=run", *args])
    for name in set(flags.FLAGS) - before:
        delattr(flags.FLAGS, name)


def test_flags_take_every_spelling(parse):
    parse("--size", "6", "-config.optimizer.rate", "1e-3", "--tracker=jsonl, console", "--keep=all")
    assert (flags.FLAGS.config.size, flags.FLAGS.config.optimizer.rate) == (6, 0.001)
    assert flags.FLAGS.tracker == ["jsonl", "console"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--max_step=3"], "max_steps"),
        (["--max_steps=many"], "--max_steps=many"),
        (["--checkpoint_dir="], "must name the run's folder"),
        (["--checkpoint_dir=$SCRATCH/a"], "no shell has replaced"),
        (["--checkpoint_dir=\u201cruns/a\u201d"], "no shell has replaced"),
        (["--keep_every_steps=0"], "needs --keep"),
        (["--on_resize=last"], "first|reset"),
        (["--save_checkpoint_interval=nan"], "0 or more seconds"),
        (["--keep=-1"], "or 'all'"),
        (["--log_interval=0"], "--log_interval=0"),
        (["--config.optimizer.rat=1"], "did you mean optimizer.rate"),
        (["--config.size=big"], "--config.size=big"),
        (["--config=nothing.py"], "cannot read nothing.py"),
        (["--flagfile=nothing"], "cannot read nothing"),
        (["--tracker=mlflow"], "choose from jsonl"),
        (["--init_step=best"], "need --init_from"),
        (["--num_processes=2"], "go together"),
        (["--coordinator_address=127.0.0.1:1", "--num_processes=2", "--process_id=2"], "less than"),
        (["--coordinator_address=127.0.0.1", "--num_processes=2", "--process_id=0"], "HOST:PORT"),
        (["max_steps=3"], "unexpected argument 'max_steps=3'"),
    ],
)
def test_a_bad_flag_is_refused_with_the_reason(parse, args, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        parse(*args)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "status", "message"),
    [
        ("--sed=1", 2, "seed"),
        ("--checkpoint_dir={}/file/run", 1, "/file"),
        ("--init_from={}/nothing", 1, "/nothing"),
    ],
)
def test_a_bad_start_is_one_line_and_no_training(tmp_path, env, flag, status, message):
    (tmp_path / "file").touch()
    args = [f"--checkpoint_dir={tmp_path}/run", flag.format(tmp_path)]
    output = jobs.run("tests.runner.toy", args, env | {"TOY_ACTION": "step 1:SIGKILL"}, status)
    (line,) = output.splitlines()
    assert line.startswith("error: ") and message in line


@pytest.mark.slow
def test_no_flag_is_defined_at_import_and_help_lists_them_all():
    program = (
        "from absl import flags; from tests.runner.toy import Toy, runner\n"
        "assert not {'checkpoint_dir', 'config', 'seed'} & set(flags.FLAGS)\n"
        "runner.main(Toy, ['toy', '--help'])"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, cwd=jobs.ROOT)
    for name in (b"--checkpoint_dir:", b"--max_steps:", b"--config:", b"--size:"):
        assert name in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("args", "kept"),
    [
        (["--save_checkpoint_interval=0", "--keep=3"], [7, 8, 9]),
        (["--save_checkpoint_interval=inf", "--save_every_steps=3", "--keep=all"], [3, 6, 9]),
        (["--save_every_steps=1", "--keep=1", "--keep_every_steps=4"], [4, 8, 9]),
    ],
)
def test_an_own_loop_gets_a_checkpointer_from_the_checkpoint_flags_alone(tmp_path, args, kept):
    values = flags.FlagValues()
    runner.define_checkpoint_flags(values)
    assert "max_steps" not in values
    values(["program", f"--checkpoint_dir={tmp_path}", *args])
    with runner.checkpointer_from_flags(values) as ckpt:
        for step in range(1, 10):
            ckpt.maybe_save(step, {"step": step})
    assert jaxckpt.steps(tmp_path) == kept


def test_an_infinite_interval_reaches_the_checkpointer_as_never(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxckpt.runner.checkpoint_flags.Checkpointer", dict)
    runner.define_checkpoint_flags(values := flags.FlagValues())
    values(["program", f"--checkpoint_dir={tmp_path}", "--save_checkpoint_interval=inf"])
    assert runner.checkpointer_from_flags(values)["every_secs"] == math.inf


def test_the_memory_flags_reach_the_checkpointer(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxckpt.runner.checkpoint_flags.Checkpointer", dict)
    runner.define_checkpoint_flags(values := flags.FlagValues())
    values(["program", f"--checkpoint_dir={tmp_path}", "--staging=device", "--host_memory=1.5GiB"])
    options = runner.checkpointer_from_flags(values)
    assert (options["staging"], options["host_memory"]) == ("device", 3 << 29)
    with pytest.raises(flags.IllegalFlagValueError, match="such as 500MB"):
        values(["program", "--host_memory=lots"])


@pytest.mark.parametrize("defined", ["before", "after"])
def test_a_programs_own_flag_wins_over_a_newer_one_of_ours(tmp_path, defined):
    values = flags.FlagValues()
    definitions = [
        lambda: flags.DEFINE_string("staging", "bucket", "The program's own.", values),
        lambda: runner.define_checkpoint_flags(values),
    ]
    for define in definitions if defined == "before" else reversed(definitions):
        define()
    values(["program", f"--checkpoint_dir={tmp_path}", "--staging=elsewhere"])
    assert runner.checkpointer_from_flags(values).steps() == []
    assert values.staging == "elsewhere"
