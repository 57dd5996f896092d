from pathlib import Path

import pytest

from jaxckpt.errors import CheckpointError
from tests.fuzz import targets

FINDINGS = sorted((Path(__file__).parent / "findings").glob("[!.]*"))
BY_LETTER = {target.letter: target for target in targets.TARGETS.values()}


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: path.name)
def test_what_the_fuzzer_found_is_refused_or_read(path, tmp_path):
    data = path.read_bytes()
    if path.name.startswith("loads-"):
        assert BY_LETTER[data[:1]].run(data[1:], tmp_path) is None
    else:
        with pytest.raises(CheckpointError):
            BY_LETTER[data[:1]].run(data[1:], tmp_path)


@pytest.mark.parametrize("name", targets.TARGETS)
def test_every_seed_is_read_to_its_end(name, tmp_path):
    """A seed that is refused would leave the fuzzer at the door."""
    target = targets.TARGETS[name]
    seeds = list(target.seeds())
    assert seeds
    for seed in seeds:
        target.run(seed, tmp_path)
