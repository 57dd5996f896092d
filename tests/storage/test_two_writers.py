"""Of two writers, at most one is told that its save is durable, whatever the storage lacks."""

import contextlib
import errno
import os
import threading

import numpy as np
import pytest

import jaxckpt
from jaxckpt import ConflictError, StorageError
from jaxckpt.buffers import MIB
from jaxckpt.storage import buckets, claims, locate
from jaxckpt.storage.base import temporary_name
from jaxckpt.threads import run_all

NAMES = ["model", "model.safetensors"]


@pytest.fixture
def no_hard_links(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", refuse)


def check_that_one_save_returns(path, save=jaxckpt.save, sizes=(1, 1), **options):
    start = threading.Barrier(len(sizes))

    def try_to_save(writer):
        start.wait()
        # The winner clears the other's files away, which can fail a write that is under way.
        with contextlib.suppress(ConflictError, StorageError):
            save(path, {"w": np.full(sizes[writer], writer, np.uint8)}, **options)
            return writer

    returned = run_all(try_to_save, range(len(sizes)), len(sizes))
    stored = jaxckpt.load(path, storage=options.get("storage", "auto"))["w"][0]
    assert [writer for writer in returned if writer is not None] == [stored]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("storage", ["auto", pytest.param("gfile", marks=pytest.mark.slow)])
@pytest.mark.parametrize("has_links", [True, False])
def test_of_two_saves_on_a_mount_one_returns(tmp_path, request, name, storage, has_links):
    if not has_links:
        request.getfixturevalue("no_hard_links")
    for attempt in range(15):
        check_that_one_save_returns(f"file://{tmp_path}/{attempt}/{name}", storage=storage)
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.mark.slow
def test_an_orbax_export_does_not_replace_one_that_came_meanwhile(tmp_path, monkeypatch):
    from jaxckpt.interop import orbax_export

    def after_a_rival(folder):
        monkeypatch.undo()
        jaxckpt.export(tmp_path / "a", {"w": np.ones(2)}, to="orbax")

    monkeypatch.setattr(orbax_export, "sync_tree", after_a_rival)
    with pytest.raises(ConflictError):
        jaxckpt.export(tmp_path / "a", {"w": np.zeros(2)}, to="orbax")
    assert jaxckpt.load(tmp_path / "a")["w"].all()


def test_the_claim_of_a_dead_writer_does_not_block_the_name(tmp_path, no_hard_links, monkeypatch):
    monkeypatch.setattr(claims, "PATIENCE_SECS", 0.05)
    target = locate(tmp_path / "model.safetensors")
    claims.Claim(target, target.parent / temporary_name())._add_file()
    jaxckpt.save(tmp_path / "model.safetensors", {"w": 1})
    assert os.listdir(tmp_path) == ["model.safetensors"]


@pytest.mark.parametrize("name", NAMES)
def test_a_writer_that_was_taken_for_dead_replaces_nothing(
    tmp_path, no_hard_links, monkeypatch, name
):
    monkeypatch.setattr(claims, "PATIENCE_SECS", 0.05)
    monkeypatch.setattr(claims.Claim, "_renew", lambda self: None)
    replace = os.replace

    def stall(*paths):
        monkeypatch.setattr(os, "replace", replace)
        jaxckpt.save(tmp_path / name, {"by": "the rival"})
        replace(*paths)

    monkeypatch.setattr(os, "replace", stall)
    with pytest.raises(ConflictError):
        jaxckpt.save(tmp_path / name, {"by": "the stalled"})
    assert jaxckpt.load(tmp_path / name) == {"by": "the rival"}


def test_a_living_writer_keeps_its_claim(tmp_path, monkeypatch):
    target = locate(tmp_path / "file")
    waiting = threading.Thread(target=claims.wait_for_claims, args=[target])
    monkeypatch.setattr(claims, "PATIENCE_SECS", 1.0)
    with claims.Claim(target, target.parent / temporary_name()) as claim:
        claim.take()
        waiting.start()
        waiting.join(2.5)
        claim.confirm()
    waiting.join()
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("sizes", [(9 * MIB, 9 * MIB), (9 * MIB, 1)], ids=["large", "one_small"])
def test_of_two_uploads_one_returns_though_one_is_in_parts(proxy, bucket, monkeypatch, sizes):
    """The second save runs just as the first, which has found the name free, ends its upload."""
    monkeypatch.setattr(buckets, "_LARGEST_CREATE", MIB)
    path = f"{bucket}/model.safetensors"
    is_ending, rival_waits = threading.Event(), threading.Event()

    def hold_the_end(request):
        if request.ends_upload and not is_ending.is_set():
            is_ending.set()
            rival_waits.wait(60)

    def sleep(pause):
        rival_waits.set()
        return claims_sleep(pause)

    def save(path, state):
        if state["w"][0]:
            is_ending.wait(60)
        try:
            jaxckpt.save(path, state)
        finally:
            rival_waits.set()

    claims_sleep = claims._sleep
    monkeypatch.setattr(claims, "_sleep", sleep)
    proxy.fault = hold_the_end
    check_that_one_save_returns(path, save, sizes)
    assert [entry.name for entry in locate(bucket).entries()] == ["model.safetensors"]
