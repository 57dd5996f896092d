"""A manifest that someone else wrote, with a checksum that matches."""

import contextlib
import json
import os
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import jaxckpt
from jaxckpt import CorruptError, UnsupportedError, limits
from jaxckpt.format import names
from jaxckpt.format.checksums import checksum
from jaxckpt.format.manifest import VERSION, seal
from tests.guarantees import disk
from tests.guarantees.runs import (
    arrays_file,
    forged,
    newest,
    save_steps,
    state_of,
    step_folder,
    version_of,
)

MIB = 1 << 20
VERSION_1 = Path(__file__).parents[1] / "format" / "version_1"


@pytest.fixture
def run(tmp_path):
    return save_steps(tmp_path / "run", [1, 2])


@pytest.fixture
def step(run):
    return step_folder(run, 2)


@pytest.fixture
def old_step(tmp_path):
    return step_folder(shutil.copytree(VERSION_1 / "plain", tmp_path / "old"), 10)


def peak_memory_of_refusal(path, error, match=None):
    tracemalloc.start()
    try:
        with pytest.raises(error, match=match):
            jaxckpt.load(path)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_forged_manifest_that_changes_nothing_loads(step):
    with forged(step):
        pass
    assert version_of(jaxckpt.load(step)) == 2


@pytest.mark.parametrize(
    "form", ["../{}", "{outside}/{}", "x/../../{}", "..\\{}", "file://{outside}/{}"]
)
@pytest.mark.parametrize("field", ["token", "files", "objects", "sharded"])
def test_no_name_in_a_manifest_leads_out_of_its_folder(old_step, form, field):
    step, run = old_step, old_step.parent
    inside = arrays_file(run, 10)
    shutil.copy(inside, run)
    name = form.format(inside.name, outside=run)
    with forged(step) as document:
        if field == "token":  # From format 2 on, all names are made from it.
            document.update(version=2, token=name)
        elif field == "files":
            document["files"][0]["name"] = name
        else:
            document[field] = name
            document["files"].append({**document["files"][0], "name": name})
    opened = []

    def watch(call_name, arguments, call):
        opened.append(arguments[0])
        return call()

    with disk.intercepted(watch, ["open"]), pytest.raises(CorruptError, match="manifest"):
        jaxckpt.load(step, allow_pickle=True)
    assert set(opened) <= {str(step), str(step / names.MANIFEST)}
    save_steps(run, [13, 14], jaxckpt.Keep(last=1))
    assert (run / inside.name).exists()


class Trap:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def test_reading_runs_no_code_unless_pickles_are_allowed(run, step, tmp_path):
    trap = pickle.dumps(Trap(tmp_path / "sprung"))
    with forged(step) as document:
        document["objects"] = [len(trap), checksum(trap)]
        (step / names.objects_file(document["token"])).write_bytes(trap)
    assert version_of(jaxckpt.load(step)) == version_of(jaxckpt.load(step, state_of(0))) == 2
    assert newest(run) == (2, 2) and jaxckpt.info(run).step == 2
    assert not (tmp_path / "sprung").exists()
    with contextlib.suppress(jaxckpt.CheckpointError):
        jaxckpt.load(step, allow_pickle=True)
    assert (tmp_path / "sprung").exists()


@pytest.mark.parametrize("dtype", ["object", "O", {"numpy": "|O8"}, {"numpy": "<f4,O"}])
def test_bytes_never_become_pointers(step, dtype):
    with forged(step) as document:
        document["tree"]["w"][1].update(dtype=dtype, shape=[150])
    with pytest.raises((CorruptError, UnsupportedError)):
        jaxckpt.load(step)


@pytest.mark.parametrize("lie", ["shape", "chunk", "file", "objects", "twins", "overlap", "cuts"])
def test_declared_sizes_are_checked_before_memory_is_taken(step, lie, monkeypatch):
    size = 1 << 36
    with forged(step) as document:
        array, index = document["tree"]["w"][1], document["writers"][0]["index"]
        if lie == "twins":
            document["tree"] = ["list", [["array", array]] * 1000]
        elif lie == "overlap":
            document["tree"] = ["list", [["array", {**array, "number": n}] for n in range(1000)]]
            index["chunks"] = [[n, *index["chunks"][0][1:]] for n in range(1000)]
        elif lie == "objects":
            document["objects"] = [size, ""]
            (step / names.objects_file(document["token"])).write_bytes(b"x")
        else:
            array.update(shape=[size // 4], block=4 * MIB, cuts=[size // 4 if lie == "cuts" else 1])
        if lie in ("chunk", "file"):
            index["chunks"] = [[array["number"], 0, 0, 0, size, ["0" * 32] * (size // (4 * MIB))]]
        if lie == "file":
            index["files"][0][0] = 2 * size
    monkeypatch.setattr("jaxckpt.format.chunks.allocate", lambda *given, **named: pytest.fail(lie))
    with pytest.raises(CorruptError):
        jaxckpt.load(step, allow_pickle=True)


@pytest.mark.parametrize("lie", ["shape", "piece", "file", "overlap"])
def test_declared_sizes_are_checked_in_format_1_too(old_step, lie, monkeypatch):
    size = 1 << 36
    with forged(old_step) as document:
        array = document["tree"]["params"]["w"][1]
        document["tree"] = ["list", [["array", array]] * (1000 if lie == "overlap" else 1)]
        if lie != "overlap":
            array["shape"] = [size // 4]
        if lie in ("piece", "file"):
            array["pieces"] = [[0, 0, size, ["0" * 32] * (size // document["block_size"])]]
        if lie == "file":
            document["files"][0]["size"] = 2 * size
    monkeypatch.setattr("jaxckpt.format.chunks.allocate", lambda *given, **named: pytest.fail(lie))
    with pytest.raises(CorruptError):
        jaxckpt.load(old_step)


def test_a_newer_format_says_to_upgrade_and_is_no_reason_to_go_back(run, step):
    with forged(step) as document:
        document.clear()
        document.update(version=VERSION + 1, everything="else is different")
    before = disk.image_of(run)
    for read in (jaxckpt.load, jaxckpt.info, lambda run: jaxckpt.Checkpointer(run).restore()):
        with pytest.raises(UnsupportedError, match=rf"version {VERSION + 1}.*[Uu]pgrade"):
            read(run)
    assert disk.image_of(run) == before


def test_retention_leaves_a_step_of_a_newer_format_alone(run):
    with forged(step_folder(run, 1)) as document:
        document["version"] = VERSION + 1
    before = disk.image_of(step_folder(run, 1))
    save_steps(run, [3], jaxckpt.Keep(last=1))
    assert disk.image_of(step_folder(run, 1)) == before and newest(run) == (3, 3)


def test_a_manifest_past_the_size_limit_is_refused_unread(step):
    os.truncate(step / names.MANIFEST, limits.MAX_MANIFEST_BYTES + 1)
    assert peak_memory_of_refusal(step, UnsupportedError, "limit") < MIB


@pytest.mark.parametrize("depth", [2 * limits.MAX_DEPTH + 5, 1_000_000])
def test_a_manifest_nested_too_deep_is_refused(step, depth):
    with forged(step) as document:
        document["tree"] = "here"
    text = json.dumps(document).replace('"here"', '{"a":' * depth + "1" + "}" * depth)
    (step / names.MANIFEST).write_bytes(seal(text.encode()))
    with pytest.raises(UnsupportedError, match=f"over {limits.MAX_DEPTH} deep"):
        jaxckpt.load(step)


def test_the_deepest_tree_that_saves_also_loads(tmp_path):
    tree = 1
    for _ in range(limits.MAX_DEPTH):
        tree = {(1, "key"): tree}
    jaxckpt.save(tmp_path / "deep", tree)
    assert jaxckpt.load(tmp_path / "deep") == tree
    with pytest.raises(UnsupportedError, match="deep"):
        jaxckpt.save(tmp_path / "deeper", [[tree]])


@pytest.mark.slow
def test_a_manifest_with_too_many_leaves_is_refused(step):
    with forged(step) as document:
        document["tree"] = ["list", [0] * (limits.MAX_LEAVES + 1)]
    with pytest.raises(UnsupportedError, match=f"{limits.MAX_LEAVES:,}"):
        jaxckpt.load(step)


def test_names_past_the_limit_are_refused(step, tmp_path):
    # A small file, but each leaf's name repeats the long key.
    key, leaves = "k" * MIB, [0] * (limits.MAX_NAME_BYTES // MIB + 1)
    with pytest.raises(UnsupportedError, match="names"):
        jaxckpt.save(tmp_path / "long", {key: leaves})
    with forged(step) as document:
        document["tree"] = {key: ["list", leaves]}
    assert peak_memory_of_refusal(step, UnsupportedError, "names") < 32 * MIB


@pytest.mark.slow
def test_a_million_leaves_pass(tmp_path):
    values = np.arange(1000, dtype=np.int32)
    # One leaf in twenty is an array, as arrays take most of the time.
    row = [values[index : index + 1] if index % 20 == 0 else index for index in range(1000)]
    jaxckpt.save(tmp_path / "wide", {f"layer{layer}": row for layer in range(1000)})
    assert jaxckpt.load(tmp_path / "wide") == {f"layer{layer}": row for layer in range(1000)}


def test_a_pipe_in_place_of_a_file_does_not_block(run, step):
    file = arrays_file(run, 2)
    file.unlink()
    os.mkfifo(file)
    with pytest.raises(CorruptError, match=file.name):
        jaxckpt.load(step)
