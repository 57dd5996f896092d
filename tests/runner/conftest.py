import logging
import sys

import pytest
from absl import app, flags

from jaxckpt import runner
from tests.runner import jobs


@pytest.fixture(scope="session")
def env(tmp_path_factory):
    return jobs.quick_compiles(tmp_path_factory.mktemp("compiled"))


@pytest.fixture
def run_here(monkeypatch, caplog, capsys):
    """Runs a job in this process, checks its exit status and returns its output.

    That saves the seconds that a new process takes to start. `run_here.flags` has the last job's.
    """

    def run_without_taking_over_the_process(main, argv, flags_parser):
        sys.exit(main(flags_parser(argv)) or 0)

    monkeypatch.setattr(app, "run", run_without_taking_over_the_process)
    caplog.set_level(logging.INFO, "jaxckpt")

    def run(kind, args, status=0, define_flags=lambda: None):
        before = set(flags.FLAGS)
        define_flags()
        caplog.clear()
        try:
            with pytest.raises(SystemExit) as stop:
                runner.main(kind, ["job", *args])
            run.flags = flags.FLAGS.flag_values_dict()
        finally:
            for name in set(flags.FLAGS) - before:
                delattr(flags.FLAGS, name)
        output = caplog.text + "".join(capsys.readouterr())
        assert stop.value.code == status, output
        return output

    return run
