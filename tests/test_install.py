"""Installs the committed project as a user would, with no pins, outside the checkout."""

import subprocess
import sys

import pytest

from tests.test_docs import ROOT, code_of

pytestmark = [pytest.mark.ci, pytest.mark.timeout(1200)]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_runs_the_readme(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", ROOT, "clone", cwd=tmp_path)
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone", cwd=tmp_path)
        (requirement,) = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run("env/bin/pip", "install", "--no-compile", requirement, cwd=tmp_path)
    run("env/bin/python", "-c", code_of(ROOT / "README.md"), cwd=tmp_path)
    run(
        "env/bin/python", "-c", "import jaxckpt.runner, jaxckpt.trackers, jaxckpt.gan", cwd=tmp_path
    )
    assert "1000" in run("env/bin/jaxckpt", "ls", "runs/a", cwd=tmp_path).replace(",", "")
    assert list(tmp_path.glob("env/lib/*/site-packages/jaxckpt/py.typed"))
