"""Buckets on a bad day: through a proxy that fails, and with the wrong name, keys or address."""

import socket
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer
from jaxckpt.buffers import MIB
from jaxckpt.errors import ConflictError, NotFoundError, StorageError, UnsupportedError
from jaxckpt.storage import Entry, NewFile, bucket_client, buckets, locate, probe
from jaxckpt.threads import run_all
from tests.guarantees.runs import newest, save_steps, state_of
from tests.storage.servers import SECRET
from tests.storage.test_contract import noise, put, reused_chunks

LARGE = buckets.PART_SIZE + 5

OPERATIONS = {
    "entries": lambda place: place.entries(),
    "size": lambda place: place.size(),
    "open": lambda place: place.open(),
    "read_bytes": lambda place: place.read_bytes(),
    "write": lambda place: place.write([b"x"], 1),
    "write in parts": lambda place: place.write([bytes(LARGE)], LARGE),
    "create": lambda place: place.publish_bytes(b"x", replace=False),
    "delete": lambda place: place.delete(),
}


def assert_all_fail(place, cause):
    for name, operation in OPERATIONS.items():
        with pytest.raises(StorageError, match=cause) as caught:
            operation(place)
        message = str(caught.value)
        assert str(place) in message, name
        assert "\n" not in message and len(message) < 700 and SECRET not in message, name


@pytest.mark.slow
def test_a_listing_goes_on_past_1000_names(proxy, bucket, server, monkeypatch):
    through_proxy = locate(f"{bucket}/run")
    server.use(monkeypatch, server.scheme)
    direct = locate(f"{bucket}/run")
    # Azure's pages hold 5,000.
    count = 1010 if server.scheme == "s3" else 5010
    folders = [f"step_{step:08}" for step in range(count - 5)]
    files = [f"text{index}" for index in range(5)]
    run_all(lambda name: put(direct / name), [f"{each}/manifest.json" for each in folders] + files)
    proxy.fail_first_tries(503, when=lambda request: len(proxy.requests) == 2)
    assert sorted(through_proxy.entries()) == [
        *(Entry(name, True) for name in folders),
        *(Entry(name, False) for name in files),
    ]
    assert proxy.faults == 1


@pytest.mark.parametrize("fault", [503, 500, 429, "reset", "lose", "halve"])
def test_every_request_survives_a_failure(proxy, bucket, fault, monkeypatch):
    # moto fails for good when an upload is ended twice, and obstore tries that for this long.
    monkeypatch.setattr(bucket_client, "PATIENCE_SECS", 10)
    proxy.fail_first_tries(fault)
    folder = locate(f"{bucket}/run")
    data = noise(LARGE)
    folder.make_folder()
    folder.write_files([NewFile("large", LARGE, [data]), NewFile("small", 3, [b"abc"])])
    (folder / "manifest.json").publish_bytes(b"first", replace=False)
    (folder / "manifest.json").publish_bytes(b"second", replace=True)
    assert (folder / "manifest.json").read_bytes() == b"second"
    with (folder / "large").open() as source:
        assert source.read(3, LARGE - 3) == data[3:]
    (folder / "small").delete()
    assert (folder / "small").size() is None
    assert sorted(entry.name for entry in folder.entries()) == ["large", "manifest.json"]
    assert proxy.faults >= 4


@pytest.mark.parametrize("fault", ["lose", "halve"])
def test_an_upload_whose_last_reply_is_lost_has_worked(proxy, bucket, fault, monkeypatch):
    monkeypatch.setattr(bucket_client, "PATIENCE_SECS", 10)  # SeaweedFS fails a second end too.
    proxy.fail_first_tries(fault, when=lambda request: request.ends_upload)
    data = noise(LARGE)
    locate(f"{bucket}/file").write([data], LARGE)
    assert proxy.faults >= 1
    assert locate(f"{bucket}/file").read_bytes() == data


def test_an_upload_that_never_ended_is_not_mistaken_for_the_old_file(proxy, bucket):
    file = put(locate(f"{bucket}/file"), bytes(LARGE))
    proxy.fault = lambda request: 404 if request.ends_upload else None
    with pytest.raises(StorageError, match="404"):
        file.publish([noise(LARGE)], LARGE, replace=True)


def test_a_create_whose_reply_is_lost_is_no_conflict(proxy, bucket):
    proxy.fail_first_tries("lose", when=lambda request: request.method == "PUT")
    file = locate(f"{bucket}/manifest.json")
    file.publish_bytes(b"mine", replace=False)
    assert [request.method for request in proxy.requests].count("PUT") == 2
    assert file.read_bytes() == b"mine"
    # The same bytes from another writer are a conflict, lost reply or not.
    with pytest.raises(ConflictError):
        file.publish_bytes(b"mine", replace=False)


def test_a_create_is_one_conditional_request(proxy, bucket):
    locate(f"{bucket}/manifest.json").publish_bytes(bytes(LARGE), replace=False)
    assert [request.headers.get("if-none-match") for request in proxy.requests] == ["*"]


def test_a_file_too_large_for_one_request_does_not_replace_another(bucket, monkeypatch):
    monkeypatch.setattr(buckets, "_LARGEST_CREATE", MIB)
    file = locate(f"{bucket}/model.safetensors")
    file.publish([bytes(LARGE)], LARGE, replace=False)
    with pytest.raises(ConflictError):
        file.publish([bytes(LARGE + 1)], LARGE + 1, replace=False)
    assert file.size() == LARGE


def test_retries_back_off(proxy, bucket, monkeypatch):
    pauses = []
    monkeypatch.setattr(bucket_client.time, "sleep", pauses.append)
    proxy.fault = lambda request: 503 if len(pauses) < 14 else None
    monkeypatch.setattr(bucket_client, "FIRST_PATIENCE_SECS", 1000)
    put(locate(f"{bucket}/file"))
    assert all(later > earlier for earlier, later in zip(pauses[:8], pauses[2:], strict=False))
    assert 5 <= max(pauses) <= 10


@pytest.mark.slow
def test_parts_go_up_side_by_side_and_few_are_held(proxy, bucket, monkeypatch):
    monkeypatch.setattr(buckets, "PARTS_IN_FLIGHT", 3)
    monkeypatch.setattr(buckets, "PART_SIZE", 5 * MIB)
    held, most_held = [], [0]
    together = threading.Barrier(3, timeout=60)
    cut_into_parts = buckets._parts

    def watched(chunks, part_size):
        for part in cut_into_parts(chunks, part_size):
            held.append(weakref.ref(part))
            most_held[0] = max(most_held[0], sum(each() is not None for each in held))
            yield part

    def wait_for_others(request):
        if request.is_part:
            together.wait()

    monkeypatch.setattr(buckets, "_parts", watched)
    proxy.fault = wait_for_others
    data = noise(60 * MIB)
    locate(f"{bucket}/file").write(reused_chunks(data, 4 * MIB), len(data))
    assert not together.broken
    assert len(held) == 12 and most_held[0] <= 3 + 2
    assert locate(f"{bucket}/file").read_bytes() == data


def test_a_range_read_fetches_only_that_range(proxy, bucket):
    with put(locate(f"{bucket}/file"), noise(MIB)).open() as source:
        source.read(1000, 24)
    fetched = [each.headers.get("range") for each in proxy.requests if each.method == "GET"]
    assert fetched[-1] == "bytes=1000-1023"
    assert not any(
        each.method == "GET" and each.path.endswith("file") for each in proxy.requests[:-1]
    )


def test_a_file_that_is_deleted_while_open_is_missing(bucket):
    with put(locate(f"{bucket}/file")).open() as source:
        source.location.delete()
        with pytest.raises(NotFoundError):
            source.read(0, 1)


@pytest.mark.parametrize(
    ("fault", "cause"), [(503, "503"), (403, "403"), (404, "404"), ("reset", "HTTP error")]
)
def test_a_failing_server_never_looks_empty(impatient, proxy, bucket, fault, cause):
    file = put(locate(f"{bucket}/run/file"))
    with file.open() as source:
        proxy.fault = lambda request: fault
        with pytest.raises(StorageError, match=cause):
            source.read(0, 1)
    assert_all_fail(file, cause)


@pytest.mark.parametrize("fault", [503, 403])
@pytest.mark.parametrize("failing", ["list", "00000002/manifest.json", "00000002/arrays"])
def test_an_outage_is_neither_a_fresh_start_nor_a_reason_to_go_back(
    impatient, proxy, bucket, fault, failing
):
    run = save_steps(f"{bucket}/run", [1, 2])
    proxy.fault = lambda request: fault if failing in request.path else None
    with Checkpointer(run) as ckpt, pytest.raises(StorageError, match=str(fault)):
        ckpt.resume(state_of(0))
    proxy.fault = lambda request: None
    assert newest(run) == (2, 2)


def test_a_web_page_never_looks_empty(impatient, proxy, bucket):
    proxy.fault = lambda request: "page"
    with pytest.raises(StorageError):
        locate(f"{bucket}/run").entries()


def test_a_missing_bucket_never_looks_empty(impatient, bucket, request):
    if "seaweedfs" in request.node.name:
        with pytest.raises(StorageError, match="NoSuchBucket"):
            locate(f"{bucket}x/run").entries()
        with pytest.raises(StorageError, match="NoSuchBucket"):
            locate(f"{bucket}x/run").make_folder()
        return  # SeaweedFS makes the bucket when an administrator writes to it.
    assert_all_fail(locate(f"{bucket}x/run"), "NoSuchBucket|ContainerNotFound")


def test_a_closed_port_never_looks_empty(impatient, moto, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        moto.use(monkeypatch, "s3", deaf.getsockname()[1])
        assert_all_fail(locate("s3://bucket/run"), "Connection refused")


@pytest.mark.ci
@pytest.mark.parametrize(
    ("name", "variable"),
    [
        ("seaweedfs", "AWS_ACCESS_KEY_ID"),
        ("seaweedfs", "AWS_SECRET_ACCESS_KEY"),
        ("azurite", "AZURE_STORAGE_ACCOUNT_KEY"),
    ],
)
def test_wrong_credentials_never_look_empty(request, monkeypatch, name, variable):
    server = request.getfixturevalue(name)
    server.use(monkeypatch, server.scheme)
    monkeypatch.setenv(variable, "d3Jvbmc=")
    assert_all_fail(locate(f"{server.scheme}://{server.new_bucket()}/run"), "403")


def test_a_folder_marker_is_no_entry(moto, monkeypatch):
    moto.use(monkeypatch, "s3")
    name = moto.new_bucket()
    for key in ("run/", "run/inner/"):
        moto.client.put_object(Bucket=name, Key=key, Body=b"")
    assert locate(f"s3://{name}/run").entries() == [Entry("inner", True)]
    assert locate(f"s3://{name}/run/inner").entries() == []


def test_the_top_of_a_bucket_is_a_folder(bucket):
    top = locate(f"{bucket}/")
    assert (str(top), str(top.parent), top.size(), top.entries()) == (bucket, bucket, None, [])
    put(top / "file")
    assert top.entries() == [Entry("file", False)]
    assert locate(f"{bucket}//./file").read_bytes() == b"content"


@pytest.mark.parametrize("path", ["s3://", "s3:///run", "s3://a b/run", "s3://me@b/run"])
def test_a_path_needs_a_bucket(moto, monkeypatch, path):
    moto.use(monkeypatch, "s3")
    with pytest.raises(ValueError, match="name of a bucket"):
        locate(path)


@pytest.mark.parametrize("path", ["s3://b/a/../c", "s3://b/a\nc", "s3://b/\udcff", "ftp://b/a"])
def test_a_path_that_no_bucket_takes_is_refused(moto, monkeypatch, path):
    moto.use(monkeypatch, "s3")
    with pytest.raises(UnsupportedError):
        locate(path, "obstore")


@pytest.mark.slow
def test_an_upload_works_after_the_main_thread_has_ended(bucket):
    program = f"""
import threading
from jaxckpt.storage import NewFile, locate, probe
folder = locate({bucket!r})
def write():
    threading.main_thread().join()
    folder.write_files([NewFile(name, {LARGE}, [bytes({LARGE})]) for name in "ab"])
    (folder / "manifest.json").publish_bytes(b"done", replace=False)
threading.Thread(target=write).start()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    sizes = {
        entry.name: locate(f"{bucket}/{entry.name}").size() for entry in locate(bucket).entries()
    }
    assert sizes == {"a": LARGE, "b": LARGE, "manifest.json": 4}


@pytest.mark.slow
@pytest.mark.parametrize(("host_memory", "expected"), [(None, 32), (64 * MIB, 4)])
def test_a_restore_keeps_32_reads_in_flight_within_host_memory(
    proxy, bucket, host_memory, expected
):
    jaxckpt.save(f"{bucket}/a", state := [np.full(MIB // 8, n) for n in range(64)])
    together, lock, in_flight, most = (
        threading.Barrier(expected, timeout=60),
        threading.Lock(),
        [],
        [0],
    )

    def wait_for_others(request):
        if request.headers.get("range"):
            with lock:
                in_flight.append(request)
                most[0] = max(most[0], len(in_flight))
            together.wait()
            in_flight.pop()

    proxy.fault = wait_for_others
    checkpointer = jaxckpt.Checkpointer(f"{bucket}/a", read_only=True, host_memory=host_memory)
    assert np.array_equal(checkpointer.restore().state, state)
    assert (most[0], together.broken) == (expected, False)


@pytest.mark.parametrize(
    ("fault", "is_refusal"), [(413, True), (403, True), (503, False), ("expired", False)]
)
def test_a_copy_is_refused_only_by_an_answer_that_will_not_change(proxy, bucket, fault, is_refusal):
    source = put(locate(f"{bucket}/source"))
    proxy.fault = lambda request: fault if request.is_copy else None
    with pytest.raises((StorageError, UnsupportedError)) as raised:
        locate(f"{bucket}/copy").copy_from(source, source.size())
    assert isinstance(raised.value, UnsupportedError) == is_refusal


def test_no_probe_writes_to_a_name_twice(proxy, bucket):
    for _ in range(2):
        probe.try_commit(locate(f"{bucket}/run"))
    written = [request.path for request in proxy.requests if request.method == "PUT"]
    assert len(set(written)) == len(written) == 4
    assert not locate(f"{bucket}/run").entries()
