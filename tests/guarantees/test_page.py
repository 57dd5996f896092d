import re
from pathlib import Path

from jaxckpt import limits

HERE = Path(__file__).parent
PAGE = (HERE.parents[1] / "docs" / "guarantees.md").read_text()


def test_every_test_that_the_page_names_exists():
    source = "".join(file.read_text() for file in HERE.parent.rglob("test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", PAGE))
    assert named and named - set(re.findall(r"def (test_\w+)", source)) == set()


def test_the_page_states_the_limits_that_hold():
    for value in (
        f"{limits.MAX_MANIFEST_BYTES >> 20} MiB",
        limits.MAX_DEPTH,
        f"{limits.MAX_LEAVES:,}",
        f"{limits.MAX_NAME_BYTES >> 30} GiB",
    ):
        assert f"| {value} |" in PAGE
