import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / name for name in ("README.md", "BUILD_NOTES.md", "CHANGELOG.md")]
PAGES += sorted(ROOT.glob("docs/*.md"))


def code_of(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    )


def check_the_readmes_session(folder, programs):
    """`programs` is an environment's `bin`. Ages, sizes and a loss's last digits may differ."""

    def steady(text):
        return re.sub(r"[\d.]+ (?:s|kB)\b|(?<=\.\d{3})\d+", "", text).split()

    (folder / "train.py").write_text(code_of(PAGES[0]))
    (session,) = re.findall(r"^```console\n(.*?)^```", PAGES[0].read_text(), re.M | re.DOTALL)
    for command, _, output in (part.partition("\n") for part in session.split("$ ")[1:]):
        program, *arguments = command.split()
        done = subprocess.run(
            [programs / program, *arguments], cwd=folder, capture_output=True, text=True
        )
        assert (done.returncode, steady(done.stdout)) == (0, steady(output)), done.stderr


@pytest.mark.slow
def test_the_readmes_example_prints_what_the_readme_says(tmp_path):
    check_the_readmes_session(tmp_path, Path(sys.executable).parent)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(code_of, PAGES[1:])), ids=lambda page: page.name)
def test_the_code_on_each_page_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", prose)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]
