"""A crash, a power cut or an I/O error at every system call of everything that writes."""

import contextlib
import errno
import itertools
import os
import shutil
import time
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import pytest

import jaxckpt
from jaxckpt import Checkpointer, Keep, NotFoundError, StorageError
from jaxckpt.format import names
from jaxckpt.format.removal import ABANDONED_AFTER_SECS
from jaxckpt.saving import agreeing, plan
from tests.guarantees import disk
from tests.guarantees.runs import (
    KEEP_ALL,
    arrays_file,
    files_of,
    flip_bit,
    leftovers,
    newest,
    partly_frozen,
    save_steps,
    state_of,
    version_of,
)


class Scenario(NamedTuple):
    steps: list[int]
    act: Callable[[Checkpointer], object]
    outcomes: list[tuple[int, int] | None]
    """The step and version that a restore may give. Once `act` has returned, only the last."""
    keep: Keep = KEEP_ALL
    damaged: int | None = None
    reuses: bool = False
    """Its states are partly frozen."""


def saving(step, version, **options):
    def act(ckpt):
        ckpt.restore()
        ckpt.save(step, state_of(version), **options)

    return act


def saving_up_to(last):
    def act(ckpt):
        for step in range(ckpt.restore().step + 1, last + 1):
            ckpt.save(step, state_of(step))

    return act


SCENARIOS = {
    "first save": Scenario([], saving(1, 1), [None, (1, 1)]),
    "later save": Scenario([1], saving(2, 2), [(1, 1), (2, 2)]),
    "overwrite": Scenario([1, 2], saving(2, 9, overwrite=True), [(2, 2), (2, 9)]),
    "added metrics": Scenario([1, 2], saving(2, 2, metrics={"loss": 1}), [(2, 2)]),
    "retention": Scenario([1, 2], saving(3, 3), [(2, 2), (3, 3)], Keep(last=1)),
    "rewind": Scenario([1, 2, 3], lambda ckpt: ckpt.rewind(1), [(3, 3), (2, 2), (1, 1)]),
    "fallback": Scenario([1, 2], saving(2, 9), [(1, 1), (2, 9)], Keep(last=1), damaged=2),
}
# A step 0 in front gives each save a source.
SCENARIOS |= {
    f"{name}, reusing": each._replace(
        steps=[0, *each.steps], keep=each.keep if each.keep.last is None else Keep(), reuses=True
    )
    for name, each in SCENARIOS.items()
    if each.steps
}
SCENARIOS["links in the call"] = Scenario(
    [0, 1], saving_up_to(4), [(step, step) for step in (1, 2, 3, 4)], Keep(), reuses=True
)


@pytest.fixture(params=SCENARIOS.values(), ids=list(SCENARIOS))
def scenario(request):
    with partly_frozen() if request.param.reuses else contextlib.nullcontext():
        yield request.param


@pytest.fixture(autouse=True)
def two_files_to_a_step(monkeypatch):
    monkeypatch.setattr(plan, "_SMALLEST_FILE", 1000)


def prepare(scenario, root):
    run = root / "runs" / "a"
    root.mkdir()
    if scenario.steps:
        save_steps(run, scenario.steps)
    if scenario.damaged:
        flip_bit(arrays_file(run, scenario.damaged))
    return run


def act(scenario, run):
    saves = []
    with Checkpointer(run, keep=scenario.keep, on_saved=saves.append) as ckpt:
        scenario.act(ckpt)
    return all(bool(each.reused_bytes) == scenario.reuses for each in saves)


def check_survivor(scenario, run, outcomes):
    """The run restores, holds no damage that the crash made, goes on, and cleans up.

    Returns the step and version that it restored.
    """
    found = newest(run)
    assert found in outcomes
    for step in set(jaxckpt.steps(run)) - {scenario.damaged}:
        version_of(jaxckpt.load(run, step=step))
    with Checkpointer(run, keep=scenario.keep) as ckpt:
        _, step = ckpt.resume(state_of(0))
        assert step == (found[0] if found else 0)
        for later in (step + 1, 10):
            ckpt.save(later, state_of(50 + later))
            ckpt.wait()
            assert newest(run) == (later, 50 + later)
    assert leftovers(run) == []
    return found


def check_images(images, scratch, check):
    for image, moment in images.items():
        try:
            check(disk.lay_out(image, scratch))
        except Exception as error:
            left = sorted(str(path.relative_to(scratch)) for path in scratch.rglob("*"))
            error.add_note(f"After a crash at {moment}. The folder now holds {left}.")
            raise
        shutil.rmtree(scratch)


def test_a_crash_at_any_call_leaves_the_old_step_or_the_new(tmp_path, scenario):
    run = prepare(scenario, tmp_path / "live")
    with disk.Recording(tmp_path / "live") as recording:
        assert act(scenario, run)
    restored = {}

    def check(root):
        image = disk.image_of(root)
        restored[image] = check_survivor(scenario, root / "runs" / "a", scenario.outcomes)

    # The kinds of crash leave many of the same images, and each is checked once.
    images = recording.kills | recording.power_cuts | recording.power_cuts_afterwards
    check_images(images, tmp_path / "crashed", check)
    assert {restored[image] for image in recording.kills} == set(scenario.outcomes)
    assert {restored[image] for image in recording.power_cuts} == set(scenario.outcomes)
    assert {restored[image] for image in recording.power_cuts_afterwards} == {scenario.outcomes[-1]}


@contextlib.contextmanager
def same_bytes_each_time():
    """Fixes the tokens and the time, so that trials with the same outcome are checked only once."""
    tokens = (f"{number:016x}" for number in itertools.count())
    with (
        mock.patch.object(names, "new_token", tokens.__next__),
        mock.patch.object(agreeing, "time", mock.Mock(time=lambda: 2e9)),
    ):
        yield


@pytest.mark.slow
def test_an_error_at_any_call_is_reported_or_harmless(tmp_path, scenario):
    prepare(scenario, tmp_path / "before")
    before = disk.image_of(tmp_path / "before")
    checked = set()
    for number in itertools.count():
        run = disk.lay_out(before, tmp_path / "live") / "runs" / "a"
        outcomes = scenario.outcomes[-1:]
        code = (errno.EIO, errno.ENOSPC)[number % 2]
        with same_bytes_each_time(), disk.failing_at(number, code) as failed:
            try:
                act(scenario, run)
            except StorageError as error:
                assert failed and str(tmp_path) in str(error)
                outcomes = scenario.outcomes
        if not failed:
            break
        if not scenario.damaged:
            assert not list(run.glob("*/*.damaged.json")), "An I/O error is not damage."
        if (case := (disk.image_of(tmp_path / "live"), len(outcomes))) not in checked:
            checked.add(case)
            check_survivor(scenario, run, outcomes)
        shutil.rmtree(tmp_path / "live")
    assert number > 10


@pytest.mark.parametrize("name", ["model", "model.safetensors"])
@pytest.mark.parametrize("old", [None, 1])
def test_a_crash_in_a_single_save_leaves_the_old_state_or_the_new(tmp_path, name, old):
    (tmp_path / "live").mkdir()
    if old:
        jaxckpt.save(tmp_path / "live" / "new" / name, state_of(old))
    with disk.Recording(tmp_path / "live") as recording:
        jaxckpt.save(tmp_path / "live" / "new" / name, state_of(2), overwrite=bool(old))
    seen = set()

    def check(root):
        path = root / "new" / name
        try:
            found = version_of(jaxckpt.load(path))
        except NotFoundError:
            found = None
        seen.add(found)
        for file in root.rglob("*"):
            os.utime(file, (0, time.time() - ABANDONED_AFTER_SECS - 1))
        jaxckpt.save(path, state_of(3), overwrite=found is not None)
        assert version_of(jaxckpt.load(path)) == 3
        left = {file.name for file in root.rglob("*") if file.is_file()}
        assert left == ({*files_of(path), names.MANIFEST} if path.is_dir() else {name})

    check_images(recording.power_cuts_afterwards, tmp_path / "crashed", check)
    assert seen == {2}
    check_images(recording.kills | recording.power_cuts, tmp_path / "crashed", check)
    assert seen == {old, 2}


@pytest.mark.slow
@pytest.mark.parametrize("server", ["moto"], indirect=True)
def test_a_crash_at_any_request_to_a_bucket_leaves_the_old_step_or_the_new(
    tmp_path, scenario, server, bucket, proxy
):
    client, name = server.client, bucket.removeprefix("s3://")
    before = prepare(scenario, tmp_path / "before")
    for file in before.glob("*/*"):
        client.put_object(Bucket=name, Key=str(file.relative_to(before)), Body=file.read_bytes())
    moments = []

    def note(request=None):
        if request is None or request.method not in ("GET", "HEAD"):
            moments.append(server.contents(name))

    with proxy.one_at_a_time(note):
        assert act(scenario, bucket)
    note()
    for number, contents in enumerate(moments):
        run = tmp_path / str(number)
        for key, data in contents.items():
            (run / key).parent.mkdir(parents=True, exist_ok=True)
            (run / key).write_bytes(data)
        is_last = number == len(moments) - 1
        check_survivor(scenario, run, scenario.outcomes[-1:] if is_last else scenario.outcomes)
    assert len(moments) > 1 and any(key.endswith(names.MANIFEST) for key in moments[-1])
