"""Two jobs in one folder, and a reader beside a writer, interleaved at every system call."""

import functools
import itertools
import shutil

import pytest

import jaxckpt
from jaxckpt import Checkpointer, ConflictError, Keep, NotFoundError, StorageError
from jaxckpt.cli.program import main
from jaxckpt.run import folders
from tests.guarantees import disk
from tests.guarantees.runs import (
    KEEP_ALL,
    child,
    newest,
    processes,
    save_steps,
    state_of,
    step_folder,
    version_of,
    versions,
    warnings_heard,
)


@pytest.fixture(params=["short", pytest.param("long", marks=pytest.mark.ci)])
def any_length(request, monkeypatch):
    """The writer of a long run does not list it at each save, and relies on its claim."""
    if request.param == "long":
        monkeypatch.setattr(folders, "MOST_FOLDERS_TO_LIST", -1)


def tries(ckpt, step, version, errors=ConflictError):
    """Whether the save worked."""
    try:
        ckpt.save(step, state_of(version))
        ckpt.wait()
    except errors:
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("keep", [KEEP_ALL, Keep(last=1)], ids=["all", "last"])
@pytest.mark.parametrize(("ours", "theirs"), [(5, 5), (5, 7), (7, 5)])
@pytest.mark.usefixtures("any_length")
def test_of_two_jobs_one_gets_a_conflict_and_no_step_is_a_mixture(tmp_path, keep, ours, theirs):
    for number in itertools.count():
        run = save_steps(tmp_path / "run", [1])
        with Checkpointer(run, keep=keep) as job, Checkpointer(run, keep=keep) as rival:
            assert job.restore().step == rival.restore().step == 1
            with disk.cutting_in(number, lambda: tries(rival, theirs, 200)) as rival_worked:
                worked = tries(job, ours, 100)
            if not rival_worked:
                break
            saved = {ours: 100} if worked else {}
            if rival_worked[0]:
                assert not (worked and ours == theirs), number
                saved[theirs] = 200
            found = versions(run)
            assert saved and found[max(found)] in (100, 200), number
            assert max(found) > max(saved) or found[max(found)] == saved[max(saved)], number
            if len(saved) == 2:  # Then the one behind hears of it from its next save.
                going_on = [tries(job, ours + 10, 100), tries(rival, theirs + 10, 200)]
                assert sorted(going_on) == [False, True], number
        shutil.rmtree(run)
    assert number > 10


def overtaken_then_pruned(run, number):
    """A rival saves step 7 as step 5 is committed, and prunes before the `number`th call after."""
    calls, pruned = None, False

    def around(name, arguments, call):
        nonlocal calls, pruned
        if calls and next(calls) == number:
            pruned = save_steps(run, [8], Keep(last=1))
        result = call()
        if name == "link" and str(step_folder(run, 5)) in arguments[1]:
            save_steps(run, [7])
            calls = itertools.count()
        return result

    with (
        Checkpointer(run, keep=Keep()) as job,
        disk.intercepted(around, disk.CHANGES + disk.LOOKS, False),
    ):
        # If step 7 goes just as the job looks at it, the job hears of step 8 from its next save.
        assert not (tries(job, 5, 100) and tries(job, 20, 100)), number
    return pruned


@pytest.mark.usefixtures("any_length")
def test_a_job_whose_step_is_overtaken_and_then_pruned_gets_a_conflict(tmp_path):
    for number in itertools.count():
        run = save_steps(tmp_path / str(number), [1])
        if not overtaken_then_pruned(run, number):
            break
        assert versions(run) == {8: 8}, number
    assert number > 10


@pytest.mark.usefixtures("any_length")
def test_a_step_that_two_prune_at_once_is_no_failure(tmp_path):
    for number in itertools.count():
        run = save_steps(tmp_path / str(number), [1, 2])
        prune = functools.partial(main, ["prune", str(run), "--keep_last=1", "--yes"])
        with warnings_heard() as heard, disk.cutting_in(number, prune) as pruned:
            save_steps(run, [3], Keep(last=1))
        if not pruned:
            break
        assert (heard, pruned, versions(run)) == ([], [0], {3: 3}), number
    assert number > 10


@pytest.mark.parametrize(("first", "second"), [(5, 5), (5, 7), (7, 5)])
@pytest.mark.parametrize("earlier", [[], [1]])
def test_a_job_hears_of_a_commit_since_it_resumed(bucket, earlier, first, second):
    run = save_steps(f"{bucket}/run", earlier)
    with Checkpointer(run, keep=Keep()) as job, Checkpointer(run, keep=Keep()) as rival:
        job.restore(), rival.restore()
        assert tries(job, first, 100)
        assert not tries(rival, second, 200)
        assert tries(job, 20, 100)
    assert versions(run) == {first: 100, 20: 100}


@pytest.mark.parametrize("name", ["model", "model.safetensors"])
@pytest.mark.parametrize("is_new", [True, False])
def test_of_two_racing_overwrites_one_stays_whole(tmp_path, name, is_new):
    for number in itertools.count():
        path = tmp_path / str(number) / name
        if not is_new:
            jaxckpt.save(path, state_of(1))
        rival = functools.partial(jaxckpt.save, path, state_of(200), overwrite=True)
        with disk.cutting_in(number, rival) as cut_in:
            jaxckpt.save(path, state_of(100), overwrite=True)
        assert version_of(jaxckpt.load(path)) in (100, 200), number
        if not cut_in:
            break
    assert number > 10


def race(pipe, folder, start, name, stride):
    for round_number in range(15):
        with Checkpointer(folder / str(round_number), keep=Keep(last=2)) as ckpt:
            ckpt.restore()
            start.wait()
            steps = range(stride, 7 * stride, stride)
            # Until the other has committed, its clearing away looks like a bad disk.
            errors = (ConflictError, StorageError)
            saved = itertools.takewhile(lambda s, e=errors: tries(ckpt, s, name + s, e), steps)
            pipe.send(list(saved))


@pytest.mark.slow
@pytest.mark.parametrize("stride", [2, 3])
def test_real_jobs_that_race_never_both_finish(tmp_path, stride):
    start = processes.Barrier(2)
    with (
        child(race, tmp_path, start, 1000, 2) as (_, one),
        child(race, tmp_path, start, 2000, stride) as (_, other),
    ):
        for round_number in range(15):
            saved = one.recv(), other.recv()
            assert min(map(len, saved)) < 6
            assert not set(saved[0]) & set(saved[1])
            found = versions(tmp_path / str(round_number))
            assert max(found, default=0) >= max(saved[0] + saved[1], default=0)
            assert all(version % 1000 == step for step, version in found.items())


READERS = {
    "restore": lambda run: newest(run)[1],
    "load": lambda run: version_of(jaxckpt.load(run)),
    "info": lambda run: jaxckpt.info(run).step,
    "follow": lambda run: version_of(next(jaxckpt.follow(run, timeout_secs=30)).state),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("writer", ["prunes", "overwrites"])
def test_a_reader_beside_a_writer_sees_no_damage(tmp_path, read, writer):
    seen = set()
    for number in itertools.count():
        run = save_steps(tmp_path / "run", [1])
        with Checkpointer(run, keep=Keep(last=1)) as ckpt:
            ckpt.restore()

            def write(ckpt=ckpt):
                ckpt.save(2 if writer == "prunes" else 1, state_of(2), overwrite=True)
                ckpt.wait()

            with warnings_heard() as heard, disk.cutting_in(number, write) as wrote:
                seen.add(read(run))
        assert heard == [], number
        shutil.rmtree(run)
        if not wrote:
            break
    assert seen == ({1} if (read, writer) == (READERS["info"], "overwrites") else {1, 2})


def test_a_named_step_that_is_pruned_under_its_reader_is_missing_and_not_damaged(tmp_path):
    seen = set()
    for number in itertools.count():
        run = save_steps(tmp_path / str(number), [1])
        with disk.cutting_in(number, lambda run=run: save_steps(run, [2], Keep(last=1))) as wrote:
            try:
                seen.add(version_of(jaxckpt.load(run, step=1)))
            except NotFoundError:
                seen.add(None)
        if not wrote:
            break
    assert seen == {1, None}


def save_quickly(pipe, folder):
    save_steps(folder, itertools.count(2), Keep(last=1))


@pytest.mark.slow
def test_a_reader_that_races_a_real_writer_sees_no_damage(tmp_path):
    save_steps(tmp_path, [1])
    with child(save_quickly, tmp_path) as (process, _), warnings_heard() as heard:
        last = 1
        while last < 150:
            step, version = newest(tmp_path)
            assert last <= step == version and process.is_alive()
            last = step
    assert heard == []


def rewound(run):
    with Checkpointer(run, keep=KEEP_ALL) as ckpt:
        ckpt.rewind(1)


def rewound_and_saved(*steps):
    def take_over(run):
        rewound(run)
        with Checkpointer(run, keep=KEEP_ALL) as ckpt:
            ckpt.restore()
            for step in steps:
                ckpt.save(step, state_of(200))

    return take_over


def replaced(*steps):
    def take_over(run):
        run.rename(run.with_name("old"))
        with Checkpointer(run, keep=KEEP_ALL) as ckpt:
            for step in steps:
                ckpt.save(step, state_of(200))

    return take_over


TAKEOVERS = {
    "rewound": rewound,
    "rewound, and on its way": rewound_and_saved(2, 3),
    "rewound, and at the same number": rewound_and_saved(2, 5),
    "replaced": replaced(1, 2, 3),
    "replaced, and at the same number": replaced(1, 5),
}


@pytest.mark.parametrize("take_over", TAKEOVERS.values(), ids=TAKEOVERS)
@pytest.mark.parametrize("step", [5, 9])
def test_a_stale_job_gets_a_conflict_and_commits_and_deletes_nothing(tmp_path, take_over, step):
    run = save_steps(tmp_path / "run", [1, 5])
    with Checkpointer(run, keep=Keep(last=1)) as stale:
        stale.restore()
        take_over(run)
        before = disk.image_of(run)
        assert not tries(stale, step, 5) and not tries(stale, 10, 100)
        assert disk.image_of(run) == before
        stale.restore()
        assert tries(stale, 10, 100)


@pytest.mark.slow
@pytest.mark.parametrize("take_over", TAKEOVERS.values(), ids=TAKEOVERS)
@pytest.mark.usefixtures("any_length")
def test_a_job_that_goes_stale_during_its_save_leaves_the_new_run_whole(tmp_path, take_over):
    take_over(undisturbed := save_steps(tmp_path / "undisturbed" / "run", [1, 5]))
    for number in itertools.count():
        run = save_steps(tmp_path / str(number) / "run", [1, 5])
        with Checkpointer(run, keep=Keep(last=2)) as stale:
            stale.restore()

            def cut_in(run=run):
                is_committed = 9 in jaxckpt.steps(run)
                return is_committed or take_over(run)

            with disk.cutting_in(number, cut_in) as results:
                worked = tries(stale, 9, 100)
        if results[0]:
            break
        assert (worked, versions(run)) == (False, versions(undisturbed)), number
    assert number > 10


def test_a_job_that_is_rewound_after_its_commit_deletes_nothing(tmp_path):
    def rewind_before_retention(name, arguments, call):
        is_committed = (step_folder(tmp_path, 9) / "manifest.json").exists()
        if arguments[0] == str(step_folder(tmp_path, 1)) and is_committed and not done:
            done.append(True)
            rewound(tmp_path)
        return call()

    done = []
    with Checkpointer(save_steps(tmp_path, [1, 5]), keep=Keep(last=1)) as stale:
        stale.restore()
        with disk.intercepted(rewind_before_retention, ["scandir"], False), warnings_heard():
            stale.save(9, state_of(100))
            stale.wait()
        assert not tries(stale, 10, 100)
    assert versions(tmp_path) == {1: 1}
