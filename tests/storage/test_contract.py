"""What every kind of storage must do, checked on each of them."""

import io
import threading
import time

import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer, Keep
from jaxckpt.buffers import MIB
from jaxckpt.errors import ConflictError, CorruptError, NotFoundError, UnsupportedError
from jaxckpt.storage import Entry, NewFile, locate
from jaxckpt.storage.gfile import GfileLocation, MountedGfileLocation
from jaxckpt.threads import run_all
from tests.guarantees import test_reuse as reuse
from tests.guarantees.runs import newest, state_of, version_of
from tests.storage.proxy import Proxy

slow, ci = pytest.mark.slow, pytest.mark.ci


@pytest.fixture(
    params=[
        "local",
        pytest.param("gfile", marks=slow),
        pytest.param("gfile-alone", marks=slow),
        "s3-moto",
        "gs-moto",
        pytest.param("s3-seaweedfs", marks=ci),
        pytest.param("az-azurite", marks=ci),
    ]
)
def folder(request, tmp_path, monkeypatch):
    if request.param == "local":
        place = locate(tmp_path)
    elif request.param == "gfile":
        place = locate(f"file://{tmp_path}", "gfile")
        assert isinstance(place, MountedGfileLocation)
    elif (
        request.param == "gfile-alone"
    ):  # Most of the code that serves gs://, with no help from `os`.
        place = GfileLocation(f"file://{tmp_path}")
    else:
        scheme, name = request.param.split("-")
        server = request.getfixturevalue(name)
        options, port = {}, None
        if scheme == "gs":
            proxy = Proxy(server.port).__enter__()
            request.addfinalizer(proxy.__exit__)
            options, port = {"ACL": "public-read-write"}, proxy.port
        server.use(monkeypatch, scheme, port)
        place = locate(f"{scheme}://{server.new_bucket(**options)}", "obstore")
    place = place / "runs" / "a"
    place.make_folder()
    return place


def storage_of(folder):
    return "gfile" if isinstance(folder, GfileLocation) else "auto"


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def reused_chunks(data, step):
    """Chunks as the format's writer makes them: each is overwritten by the next."""
    buffer = np.empty(step, np.uint8)
    for start in range(0, len(data), step):
        piece = np.frombuffer(data[start : start + step], np.uint8)
        buffer[: piece.size] = piece
        yield buffer[: piece.size]
        buffer[:] = 0


def put(place, data=b"content"):
    place.parent.make_folder()
    place.write([data], len(data))
    return place


@pytest.mark.parametrize("size", [0, 1, 4097, 17 * MIB + 3])
def test_a_file_reads_back_as_written(folder, size):
    data = noise(size)
    (folder / "file").write(reused_chunks(data, 3 * MIB + 1), size)
    assert (folder / "file").size() == size
    assert (folder / "file").read_bytes() == data
    with (folder / "file").open() as source:
        assert source.read(0, source.size) == data


def test_several_files_are_written_from_chunks_of_any_kind(folder):
    contents = {f"file{index}": noise(index * 70_001, index) for index in range(9)}
    folder.write_files(
        [
            NewFile(name, len(data) + 2, iter([b"<", b"", np.frombuffer(data, np.uint8), b">"]))
            for name, data in contents.items()
        ]
    )
    found = {entry.name: (folder / entry.name).read_bytes() for entry in folder.entries()}
    assert found == {name: b"<" + data + b">" for name, data in contents.items()}


def test_threads_read_ranges_of_one_file_in_any_order(folder):
    data = noise(2 * MIB)
    ranges = [(MIB, MIB), (0, 1), (2 * MIB, 0), (5, 700_000), (2 * MIB - 1, 1), (9, 0)] * 3
    with put(folder / "file", data).open() as source:
        found = run_all(lambda where: source.read(*where), ranges, threads=8)
    assert found == [data[start : start + size] for start, size in ranges]


def test_a_stream_seeks_and_reads(folder):
    with put(folder / "file", b"0123456789").open() as source:
        stream = source.stream()
        stream.seek(-3, io.SEEK_END)
        assert stream.read() == b"789"
        stream.seek(2)
        assert stream.read(2) == b"23"


@pytest.mark.parametrize("offset", [5, 10, 50])
def test_reading_past_the_end_is_damage_that_names_the_file(folder, offset):
    with put(folder / "short", bytes(10)).open() as source:
        with pytest.raises(CorruptError, match="short is cut short"):
            source.read_into(offset, np.empty(8, np.uint8))
        assert source.read(0, 10) == bytes(10)


def test_a_file_past_the_limit_is_refused(folder):
    assert put(folder / "file", bytes(10)).read_bytes(10) == bytes(10)
    with pytest.raises(UnsupportedError, match="limit of 9 bytes"):
        (folder / "file").read_bytes(9)


def test_the_start_of_a_file_is_read_whatever_its_size(folder):
    for content in (b"", b"ab", b"abcd", b"abcdef"):
        assert put(folder / f"file{len(content)}", content).read_start(4) == content[:4]
    with pytest.raises(NotFoundError):
        (folder / "missing").read_start(4)


def test_a_file_knows_when_it_was_written(folder):
    before = time.time()
    assert before - 2 <= put(folder / "file").written_at() <= time.time() + 2
    assert (folder / "missing").written_at() is None


def test_what_is_missing_is_absent_in_every_way(folder):
    for missing in (folder / "missing", folder / "missing" / "below"):
        assert missing.entries() == []
        assert missing.size() is None
        with pytest.raises(NotFoundError, match="missing"):
            missing.open()
        with pytest.raises(NotFoundError, match="missing"):
            missing.read_bytes()
        missing.delete()
        missing.remove_folder()


def test_a_file_is_no_folder_and_a_folder_no_file(folder):
    file = put(folder / "inner" / "file")
    assert file.entries() == []
    assert (folder / "inner").size() is None
    with pytest.raises(NotFoundError):
        (folder / "inner").open()
    with pytest.raises(NotFoundError):
        (folder / "inner").read_bytes()
    file.remove_folder()
    assert file.read_bytes() == b"content"


def test_nothing_is_below_a_file(folder):
    if type(folder) is GfileLocation:
        pytest.skip("Only a mounted file system refuses such a path, and gfile cannot tell why.")
    below = put(folder / "file") / "manifest.json"
    assert (below.size(), below.entries()) == (None, [])
    with pytest.raises(NotFoundError):
        below.read_bytes()


def test_a_listing_has_only_the_folders_own_names(folder):
    for place in (folder / "file", folder / "inner" / "deep" / "file", folder.parent / "ab" / "x"):
        put(place)
    assert sorted(folder.entries()) == [Entry("file", False), Entry("inner", True)]


@pytest.mark.parametrize("name", ["a b", "[0]*?", "100%25 #1+&=", "学習-é", "$HOME;'\"~"])
def test_names_are_taken_literally(folder, name):
    file = put(folder / name / name)
    assert (file.name, file.parent.name, str(file.parent.parent)) == (name, name, str(folder))
    assert folder.entries() == [Entry(name, True)]
    assert file.parent.entries() == [Entry(name, False)]
    assert locate(str(file), storage_of(folder)).read_bytes() == b"content"
    file.delete()
    assert file.size() is None


def test_publishing_takes_a_name_only_if_it_is_free(folder):
    file = folder / "manifest.json"
    file.publish_bytes(b"first", replace=False)
    for same_or_other in (b"first", b"second"):
        with pytest.raises(ConflictError, match=r"manifest\.json"):
            file.publish([same_or_other], len(same_or_other), replace=False)
    assert file.read_bytes() == b"first"
    file.publish_bytes(b"3rd", replace=True)
    assert file.read_bytes() == b"3rd"
    assert folder.entries() == [Entry("manifest.json", False)]


def test_one_of_several_rivals_gets_the_name(folder, request):
    if "moto" in request.node.name:
        pytest.skip("moto checks the condition and writes in two steps.")
    check_that_one_rival_gets_the_name(folder)


def check_that_one_rival_gets_the_name(folder):
    start = threading.Barrier(4)

    def claim(rival):
        start.wait()
        try:
            (folder / "manifest.json").publish_bytes(rival, replace=False)
        except ConflictError:
            return None
        return rival

    winners = [each for each in run_all(claim, [b"a", b"b", b"c", b"d"], threads=4) if each]
    assert winners == [(folder / "manifest.json").read_bytes()]
    assert folder.entries() == [Entry("manifest.json", False)]


@pytest.mark.parametrize("size", [100, 9 * MIB])
@pytest.mark.parametrize("replace", [False, True])
def test_a_publish_that_is_given_up_changes_nothing(folder, size, replace):
    def failing():
        yield bytes(size)
        raise ZeroDivisionError

    if replace:
        put(folder / "file", b"old")
    with pytest.raises(ZeroDivisionError):
        (folder / "file").publish(failing(), size + 1, replace=replace)
    found = {entry.name: (folder / entry.name).read_bytes() for entry in folder.entries()}
    assert found == ({"file": b"old"} if replace else {})


def test_a_folder_is_removed_only_when_empty(folder):
    file = put(folder / "inner" / "file")
    file.parent.remove_folder()
    assert file.read_bytes() == b"content"
    file.delete()
    file.parent.remove_folder()
    assert [entry for entry in folder.entries() if (folder / entry.name).entries()] == []
    if not str(folder).startswith("s3://"):  # SeaweedFS has real folders, and removes them later.
        assert folder.entries() == []


def test_a_run_saves_prunes_rewinds_and_resumes(folder):
    storage = storage_of(folder)
    run = folder if type(folder) is GfileLocation else str(folder)
    with Checkpointer(run, keep=Keep(last=2), storage=storage) as ckpt:
        assert ckpt.resume(state_of(0))[1] == 0
        for step in (1, 2, 3):
            ckpt.save(step, state_of(step))
        ckpt.rewind(2)
        ckpt.save(2, state_of(9), overwrite=True)
        assert ckpt.steps() == [2]
    assert newest(run, storage=storage) == (2, 9)
    assert (folder / "step_00000001").entries() == []
    assert len((folder / "step_00000002").entries()) == 2
    jaxckpt.save(folder / "model.safetensors", state_of(5))
    assert version_of(jaxckpt.load(folder / "model.safetensors")) == 5


def test_a_copy_outlives_its_source_and_a_missing_source_is_an_error(folder):
    source, copy = put(folder / "a b" / "file"), folder / "copy"
    if type(folder) is GfileLocation:
        with pytest.raises(UnsupportedError):
            copy.copy_from(source, 7)
        return
    copy.copy_from(source, 7)
    source.delete()
    assert copy.read_bytes() == b"content"
    with pytest.raises((jaxckpt.StorageError, UnsupportedError)):
        (folder / "other").copy_from(source, 7)


def test_a_run_reuses_what_stays_the_same(folder):
    written = reuse.train(folder, range(1, 7))[4:]
    assert written == [reuse.WHOLE if type(folder) is GfileLocation else reuse.CHANGING] * 2
    reuse.assert_sound(folder, 5, 6)
