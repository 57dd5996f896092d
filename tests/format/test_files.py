import errno
import json
import os
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxckpt
from jaxckpt.arrays.lazy import Request
from jaxckpt.arrays.lazy import read as read_lazily
from jaxckpt.buffers import MIB, allocate
from jaxckpt.run.finding import use_checkpoint
from jaxckpt.saving import plan
from jaxckpt.storage import direct_io, locate
from jaxckpt.storage.write_race import WriteRace
from tests.support import assert_same, counting_reads, flip_bit

STATE = {"params": {"w": np.arange(6.0).reshape(2, 3).T, "odd": np.arange(3, dtype="i1")}, "n": 1}


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_the_safetensors_library_opens_the_arrays_by_leaf_name(tmp_path, name):
    jaxckpt.save(
        tmp_path / name, {**STATE, "wide": np.ones(2, "c16"), "narrow": jnp.ones(2, "int4")}
    )
    (file,) = tmp_path.rglob("*.safetensors")
    opened = safetensors.numpy.load_file(file)
    assert set(opened) == {"params/w", "params/odd", "wide", "narrow"}
    assert_same(opened["params/w"], STATE["params"]["w"])
    assert opened["wide"].tobytes() == np.ones(2, "c16").tobytes()


def test_the_manifest_is_strict_json_with_the_documented_checksums(tmp_path):
    jaxckpt.save(tmp_path, {**STATE, "nan": float("nan")})
    data = (tmp_path / "manifest.json").read_bytes()
    manifest = json.loads(data, parse_constant=pytest.fail)
    assert manifest["checksum"] == xxhash.xxh3_128_hexdigest(data[47:])
    number = manifest["tree"]["params"]["odd"][1]["number"]
    chunks = manifest["writers"][0]["index"]["chunks"]
    ((_, _, file, offset, size, checksums),) = [each for each in chunks if each[0] == number]
    name = f"arrays-{manifest['token']}-0000-{file:03d}.safetensors"
    stored = (tmp_path / name).read_bytes()[offset : offset + size]
    assert (stored, checksums) == (b"\0\1\2", [xxhash.xxh3_128_hexdigest(stored)])


def test_a_file_of_arrays_holds_nothing_that_names_its_step(tmp_path):
    with jaxckpt.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, STATE)
        checkpointer.save(2, STATE)
    one, other = sorted(tmp_path.rglob("*.safetensors"))
    assert one.read_bytes() == other.read_bytes()
    first, second = (
        json.loads((each.parent / "manifest.json").read_bytes()) for each in (one, other)
    )
    assert (first["follows"], second["follows"]) == (None, first["token"])


def test_a_step_can_be_copied_anywhere_and_pass_through_an_editor(tmp_path):
    jaxckpt.save(tmp_path / "step_00000001", STATE)
    manifest = shutil.copytree(tmp_path / "step_00000001", tmp_path / "copy") / "manifest.json"
    manifest.write_bytes(b"\xef\xbb\xbf" + manifest.read_bytes() + b"\r\n")
    assert_same(jaxckpt.load(tmp_path / "copy"), STATE)


def test_no_flipped_bit_in_one_file_gives_wrong_values(tmp_path):
    path = tmp_path / "a.safetensors"
    jaxckpt.save(path, STATE)
    data = path.read_bytes()
    for position in [index for index, byte in enumerate(data) if byte != ord(" ")]:
        flip_bit(path, position)
        try:
            assert_same(jaxckpt.load(path), STATE)
        except (jaxckpt.CorruptError, jaxckpt.UnsupportedError) as error:
            assert path.name in str(error)
        path.write_bytes(data)


def test_a_changed_key_in_one_file_fails_verification(tmp_path):
    path = tmp_path / "a.safetensors"
    jaxckpt.save(path, STATE)
    use_checkpoint(locate(path), None, lambda checkpoint: checkpoint.verify_rest())
    flip_bit(path, path.read_bytes().rindex(b"params/odd"))
    with pytest.raises(jaxckpt.CorruptError):
        use_checkpoint(locate(path), None, lambda checkpoint: checkpoint.verify_rest())


@pytest.fixture(scope="module")
def cut(tmp_path_factory):
    """An array in several pieces, whose rows fit neither its blocks nor pages."""
    folder = tmp_path_factory.mktemp("cut")
    values = np.random.default_rng(0).integers(1 << 15, size=(37, 701, 503), dtype="i2")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "LARGEST_CHUNK", 9 * MIB)
        with jaxckpt.Checkpointer(folder) as checkpointer:
            checkpointer.save(1, {"w": values})
            checkpointer.save(1, {"w": np.asfortranarray(values)})
    return folder, values


def test_a_large_array_is_cut_into_rows_in_several_files(cut):
    folder, values = cut
    files = sorted(folder.rglob("*.safetensors"))
    pieces = [item for file in files for item in safetensors.numpy.load_file(file).items()]
    assert [key for key, _ in pieces] == ["w[0:12]", "w[12:24]", "w[24:37]"] and len(files) == 3
    assert np.array_equal(np.concatenate([piece for _, piece in pieces]), values)
    assert np.array_equal(jaxckpt.load(folder)["w"], values)


def read_boxes(folder, boxes):
    def read(checkpoint):
        return dict(read_lazily([Request(checkpoint.tree["w"], box) for box in boxes]))

    return use_checkpoint(locate(folder), None, read)


def spans(size):
    return st.lists(st.integers(0, size), min_size=2, max_size=2).map(
        lambda ends: tuple(sorted(ends))
    )


@settings(max_examples=25)
@given(st.lists(st.tuples(spans(37), spans(701), spans(503)), min_size=1, max_size=3))
def test_any_region_can_be_read(cut, boxes):
    folder, values = cut
    read = read_boxes(folder, boxes)
    for number, box in enumerate(boxes):
        assert np.array_equal(read[number], values[tuple(slice(*span) for span in box)])


def test_a_slice_of_rows_reads_only_its_blocks(cut):
    with counting_reads() as sizes:
        read_boxes(cut[0], [((13, 15), (0, 701), (0, 503))])
    assert 2 * 701 * 503 * 2 <= sum(sizes) <= 2 * MIB


@pytest.mark.parametrize("direct", [False, True])
@settings(max_examples=20)
@given(
    chunks=st.lists(
        st.tuples(st.sampled_from([0, 1, 4096, 300_001, MIB, 5 * MIB + 7]), st.booleans()),
        max_size=6,
    )
)
def test_chunks_of_any_size_and_alignment_are_written_exactly(tmp_path_factory, direct, chunks):
    written, position = [], 0
    for size, is_aligned in chunks:
        written.append(allocate(size, phase=position if is_aligned else position + 3))
        written[-1][:] = np.random.default_rng(position).integers(256, size=size, dtype="u1")
        position += size
    path = tmp_path_factory.mktemp("direct") / "file"
    with path.open("wb") as file:
        direct_io.write_chunks(file.fileno(), written, position, direct=direct)
    assert path.read_bytes() == b"".join(chunk.tobytes() for chunk in written)


@pytest.mark.skipif(not direct_io.O_DIRECT, reason="this system has no direct I/O")
@pytest.mark.parametrize("refused_by", ["flag", "transfer"])
def test_a_file_system_that_refuses_direct_io_gets_the_page_cache(
    tmp_path, monkeypatch, refused_by
):
    import fcntl

    refusals = []

    def refusing(call, is_direct):
        def refuse(*arguments):
            if is_direct(*arguments):
                refusals.append(call)
                raise OSError(errno.EINVAL, "Invalid argument")
            return call(*arguments)

        return refuse

    def is_open_direct(descriptor, *_):
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT

    monkeypatch.setattr(direct_io, "is_possible", lambda _: True)
    monkeypatch.setattr(WriteRace, "go_direct", lambda _: True)
    if refused_by == "flag":
        monkeypatch.setattr(
            fcntl, "fcntl", refusing(fcntl.fcntl, lambda _, what, flags=0: flags & os.O_DIRECT)
        )
        monkeypatch.setattr(
            os, "open", refusing(os.open, lambda _, flags, *mode: flags & os.O_DIRECT)
        )
    else:
        monkeypatch.setattr(os, "write", refusing(os.write, is_open_direct))
        monkeypatch.setattr(os, "preadv", refusing(os.preadv, is_open_direct))
    jaxckpt.save(tmp_path, np.arange(MIB))
    assert np.array_equal(jaxckpt.load(tmp_path), np.arange(MIB))
    assert refusals or refused_by == "transfer"


@pytest.mark.parametrize(("direct_secs", "mostly_direct"), [(0.5, True), (1.1, True), (2.0, False)])
def test_the_faster_way_to_write_wins(direct_secs, mostly_direct):
    race, choices = WriteRace(), []
    for _ in range(100):
        choices.append(race.go_direct())
        race.record(choices[-1], 100 * MIB, direct_secs if choices[-1] else 1.0)
    assert 90 < choices.count(mostly_direct) < 100


def test_a_slow_first_write_does_not_decide_the_way_to_write():
    race, choices = WriteRace(), []
    for number in range(20):
        choices.append(race.go_direct())
        race.record(choices[-1], 100 * MIB, 5.0 if number == 0 else 0.8 if choices[-1] else 1.0)
    assert choices == [True, False] + [True] * 18
