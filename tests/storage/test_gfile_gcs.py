"""TensorFlow's real `gs://` client against a mock. Importing TensorFlow is slow, so each test runs
many checks. Call a function that takes `mock` only through `run_with_gcs`."""

import gc
import itertools
import sys
import threading

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jaxckpt
from jaxckpt import Checkpointer, Keep, StorageError
from jaxckpt.storage import locate
from tests.cluster.pod import run_pod
from tests.guarantees import test_reuse as reuse
from tests.guarantees.runs import newest, save_steps, state_of, version_of
from tests.storage import test_contract as contract
from tests.storage import test_two_writers as rivals
from tests.storage.gcs_namespace import run_with_gcs

pytestmark = pytest.mark.slow

MIB = 1 << 20

NOT_FOR_GFILE = {
    # These have counterparts below.
    "test_one_of_several_rivals_gets_the_name",
    "test_names_are_taken_literally",
    "test_a_run_saves_prunes_rewinds_and_resumes",
}


def on_gfile(path):
    return locate(f"gs://{path}", "gfile")


def files_in(mock, bucket):
    """Without the empty objects that mark folders."""
    return {name: data for name, data in mock.contents(bucket).items() if not name.endswith("/")}


def failing(status, *kinds, name=""):
    return lambda request: status if request.kind in kinds and name in request.name else None


def cases_of(test):
    """The keyword arguments of each case of a test that is parametrized by single names."""
    marks = [mark for mark in getattr(test, "pytestmark", []) if mark.name == "parametrize"]
    choices = [[(mark.args[0], value) for value in mark.args[1]] for mark in marks]
    return [dict(case) for case in itertools.product(*choices)]


def the_contract(mock):
    tests = [name for name in vars(contract) if name.startswith("test_")]
    assert set(tests) > NOT_FOR_GFILE
    mock.page_size = 2
    for mock.objects_only in (False, True):
        for name in sorted(set(tests) - NOT_FOR_GFILE):
            for case in cases_of(getattr(contract, name)):
                print(name, case, f"{mock.objects_only=}", flush=True)
                folder = on_gfile(f"{mock.new_bucket()}/runs/a")
                folder.make_folder()
                getattr(contract, name)(folder, **case)
        names_are_taken_literally(mock)
        the_root_is_a_folder(mock)
    mock.page_size = 1000
    for _ in range(2):
        contract.check_that_one_rival_gets_the_name(on_gfile(f"{mock.new_bucket()}/a"))
        for name in ("model", "model.safetensors"):
            rivals.check_that_one_save_returns(f"gs://{mock.new_bucket()}/{name}", storage="gfile")


def names_are_taken_literally(mock):
    for case in cases_of(contract.test_names_are_taken_literally):
        bucket, name = mock.new_bucket(), case["name"]
        file = contract.put(on_gfile(f"{bucket}/{name}/{name}"))
        assert files_in(mock, bucket) == {f"{name}/{name}": b"content"}
        assert [entry[:2] for entry in file.parent.parent.entries()] == [(name, True)]
        assert [entry[:2] for entry in file.parent.entries()] == [(name, False)]
        assert file.read_bytes() == b"content"
        file.delete()
        assert file.size() is None


def the_root_is_a_folder(mock):
    bucket = mock.new_bucket()
    root = on_gfile(bucket)
    root.make_folder()
    root.remove_folder()
    assert (root.entries(), root.size()) == ([], None)
    for name in (".file", "empty/", "unmarked/deep/file"):
        mock.put(bucket, name, b"")
    found = sorted(entry[:2] for entry in root.entries())
    assert found == [(".file", False), ("empty", True), ("unmarked", True)]


def test_the_storage_contract_holds():
    run_with_gcs(the_contract)


def runs(mock):
    for mock.objects_only in (False, True):
        for prefix in ("runs/a/", ""):
            print(f"{mock.objects_only=} {prefix=}", flush=True)
            a_whole_run(mock, prefix)
            a_missing_bucket_is_no_new_run(prefix)
            an_outage_is_no_new_run(mock, prefix)
    a_failed_upload_commits_no_step(mock)
    what_stays_the_same_is_copied_by_the_service(mock)
    a_brief_failure_is_tried_again(mock)
    a_write_that_is_given_up_sends_nothing(mock)


def a_whole_run(mock, prefix):
    bucket = mock.new_bucket()
    run = on_gfile(f"{bucket}/{prefix}")
    mock.reset_counts()
    with Checkpointer(run, keep=Keep(last=3)) as ckpt:
        assert ckpt.resume(state_of(0))[1] == 0
        for step in (1, 2, 3, 4, 5):
            ckpt.save(step, state_of(step))
        ckpt.wait()
        assert ckpt.steps() == [3, 4, 5]
        assert not [name for name in mock.contents(bucket) if "step_00000002" in name]
        ckpt.rewind(4)
        ckpt.save(4, state_of(9), overwrite=True)
    assert jaxckpt.steps(run) == [3, 4]
    assert newest(run) == (4, 9)

    files = files_in(mock, bucket)
    (name,) = [name for name in files if name.startswith(f"{prefix}step_00000004/arrays")]
    mock.put(bucket, name, files[name][:-1] + bytes([files[name][-1] ^ 1]))
    with Checkpointer(run) as ckpt:
        state, step = ckpt.resume(state_of(0))
        assert (step, version_of(state)) == (3, 3)
        ckpt.save(4, state_of(4))
    assert newest(run) == (4, 4)

    jaxckpt.save(run / "model.safetensors", state_of(5))
    assert version_of(jaxckpt.load(run / "model.safetensors")) == 5
    assert not [name for name in files_in(mock, bucket) if name.endswith(".tmp")]
    if prefix:
        assert "bucket" not in {request.kind for request in mock.requests}


def what_stays_the_same_is_copied_by_the_service(mock):
    for mock.hook, uploads in (None, 1), (failing(403, "copy"), 2):
        run = on_gfile(f"{mock.new_bucket()}/run")
        reuse.train(run, range(1, 5))
        mock.reset_counts()
        reuse.train(run, range(5, 6))
        sent = {r.name for r in mock.requests if r.kind == "create" and "/arrays-" in r.name}
        assert len(sent) == uploads
        reuse.assert_sound(run, 4, 5)
    mock.hook = None


def assert_cannot_resume(run):
    for read_only in (False, True):  # Read-only, so that a failed write cannot be what tells.
        with (
            pytest.raises(StorageError, match=str(run).split("/")[2]),
            Checkpointer(run, read_only=read_only) as ckpt,
        ):
            ckpt.resume(state_of(0))


def a_missing_bucket_is_no_new_run(prefix):
    assert_cannot_resume(on_gfile(f"no-such-bucket/{prefix}"))


def an_outage_is_no_new_run(mock, prefix):
    saved = mock.new_bucket()
    save_steps(on_gfile(f"{saved}/{prefix}"), [1])
    everything = ("bucket", "list", "stat", "download")
    for status, kinds in itertools.product((503, 403), (everything, ["list"], ["download"])):
        bucket = mock.new_bucket()  # One of which the client remembers nothing.
        mock.buckets[bucket].update(mock.buckets[saved])
        mock.hook = failing(status, *kinds)
        assert_cannot_resume(on_gfile(f"{bucket}/{prefix}"))
        mock.hook = None
        assert mock.contents(bucket) == mock.contents(saved)
        assert newest(on_gfile(f"{bucket}/{prefix}")) == (1, 1)


def a_failed_upload_commits_no_step(mock):
    for hook in (
        failing(503, "create", name="arrays"),
        failing(503, "upload", name="arrays"),
        failing(403, "upload", name=".tmp"),
        failing(503, "rewrite", name="manifest"),
    ):
        bucket = mock.new_bucket()
        run = save_steps(on_gfile(f"{bucket}/run"), [1])
        before = mock.contents(bucket)
        mock.hook = hook
        with pytest.raises(StorageError, match="step_00000002") as failure:
            save_steps(run, [2], Keep(last=1))
        mock.hook = None
        mock.reset_counts()
        del failure  # A handle that the traceback kept would upload now, with the GIL held.
        gc.collect()
        assert mock.requests == []
        assert mock.contents(bucket) == before
        assert newest(run) == (1, 1)


def a_brief_failure_is_tried_again(mock):
    seen = set()

    def fail_once(request):
        if request.kind not in seen:
            seen.add(request.kind)
            return 503

    mock.hook = fail_once
    assert newest(save_steps(on_gfile(f"{mock.new_bucket()}/run"), [1, 2], Keep(last=1))) == (2, 2)
    assert seen >= {"create", "upload", "rewrite", "delete", "list", "stat", "download"}
    mock.hook = None


def a_write_that_is_given_up_sends_nothing(mock):
    def chunks():
        yield b"half"
        raise KeyboardInterrupt

    file = on_gfile(f"{mock.new_bucket()}/file")
    mock.reset_counts()
    with pytest.raises(KeyboardInterrupt):
        file.write(chunks(), 8)
    assert mock.requests == []


@pytest.mark.ci
def test_runs_work_and_fail_safely_with_any_rights():
    run_with_gcs(runs)


def a_large_restore(mock):
    """Its files are larger than the client's buffer."""
    bucket = mock.new_bucket()
    state = {f"w{index}": np.arange(index, index + 40 * MIB // 4, dtype="u4") for index in range(8)}
    jaxckpt.save(on_gfile(f"{bucket}/model"), state)
    large = {name for name, data in mock.contents(bucket).items() if len(data) > MIB}
    assert len(large) > 1
    together = threading.Event()

    def wait_for_another(request):
        if request.kind == "download" and request.name in large:
            if mock.most_downloads > 1:
                together.set()
            together.wait(2)

    mock.reset_counts()
    mock.hook = wait_for_another
    restored = jaxckpt.load(on_gfile(f"{bucket}/model"))
    assert all(np.array_equal(restored[name], array) for name, array in state.items())
    found = f"{mock.served_bytes / MIB:.0f} MiB, from {mock.most_downloads} objects at once"
    assert mock.served_bytes < 1.2 * 320 * MIB and mock.most_downloads > 1, found
    mock.hook = lambda request: None
    mock.reset_counts()
    assert np.array_equal(jaxckpt.load(on_gfile(f"{bucket}/model"), only="w3"), state["w3"])
    assert mock.served_bytes < 1.2 * 40 * MIB


@pytest.mark.ci
def test_a_restore_fetches_each_byte_once_from_several_objects_at_a_time():
    run_with_gcs(a_large_restore)


def save_and_restore_shards(host, run, gather):
    # These have gs:// clients of their own, and the bytes are to go through gfile.
    sys.modules.update(tensorstore=None, gcsfs=None)
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    sharding = jax.NamedSharding(mesh, PartitionSpec("x"))
    values = np.arange(4 * 1000, dtype=np.float32).reshape(4, 1000)

    def spread(array):
        return {"w": jax.make_array_from_callback(array.shape, sharding, array.__getitem__)}

    with Checkpointer(run, gather=gather, timeout_secs=60, storage="gfile") as ckpt:
        ckpt.save(1, spread(values))
    with Checkpointer(run, timeout_secs=60, storage="gfile") as ckpt:
        state, step = ckpt.resume(spread(np.zeros_like(values)))
    assert step == 1 and state["w"].sharding == sharding
    for shard in state["w"].addressable_shards:
        np.testing.assert_array_equal(shard.data, values[shard.index])


def two_hosts(mock, gather):
    bucket = mock.new_bucket()
    mock.objects_only = True
    run_pod(2, save_and_restore_shards, f"gs://{bucket}/run", gather)
    assert "run/step_00000001/manifest.json" in mock.contents(bucket)


@pytest.mark.ci
def test_two_hosts_gather_an_array_and_restore_it():
    run_with_gcs(two_hosts, True)


@pytest.mark.ci
def test_two_hosts_save_their_shards_and_restore_them():
    run_with_gcs(two_hosts, False)
