"""An exception in the main thread, such as Ctrl-C's, at every line of a call."""

import contextlib
import gc
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import jaxckpt
from jaxckpt import Checkpointer, StorageError
from jaxckpt.storage.local import LocalLocation
from tests.guarantees.runs import (
    KEEP_ALL,
    partly_frozen,
    save_steps,
    shared_files,
    state_of,
    version_of,
    versions,
)

PACKAGE = str(Path(jaxckpt.__file__).parent)


@contextlib.contextmanager
def interrupted_at(place):
    """Raises KeyboardInterrupt at that place. Yields the places passed, and what was raised.

    A place is a line of the library, together with the lines that called it.
    """
    places, raised = {}, []

    def on_line(frame, event, _):
        if event == "line":
            here = []
            while frame and frame.f_code.co_filename.startswith(PACKAGE) and len(here) < 4:
                here.append((frame.f_code.co_filename, frame.f_lineno))
                frame = frame.f_back
            places[tuple(here)] = None
            if tuple(here) == place:
                raise KeyboardInterrupt
        return on_line

    sys.settrace(
        lambda frame, *_: on_line if frame.f_code.co_filename.startswith(PACKAGE) else None
    )
    try:
        yield places, raised
    except (KeyboardInterrupt, StorageError) as error:
        raised += [error, error.__context__]
    finally:
        sys.settrace(None)
        gc.enable()


def at_every_place(trial, folder):
    places = trial(folder / "undisturbed", None)
    for place in places:
        try:
            trial(folder / "run", place)
        except Exception as error:
            error.add_note(f"After an interrupt at {place}.")
            raise
        shutil.rmtree(folder / "run", ignore_errors=True)
    assert len(places) > 5


def spoil(state):
    state["w"][:] = state["opt"][0][:] = -1


CALLS = {
    "save": lambda ckpt, state: ckpt.save(2, state),
    "wait": lambda ckpt, state: ckpt.wait(),
    "close": lambda ckpt, state: ckpt.close(),
    "leave": lambda ckpt, state: ckpt.__exit__(None, None, None),
    "resume": lambda ckpt, state: ckpt.resume(state),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("first_write", ["works", "fails"])
@pytest.mark.parametrize(
    "call", [pytest.param(each, marks=[pytest.mark.ci] * (each == "resume")) for each in CALLS]
)
def test_an_interrupt_at_any_line_harms_no_step_and_hides_no_failure(
    tmp_path, monkeypatch, call, first_write
):
    write = LocalLocation.write_files

    def write_late(folder, *arguments):
        if folder.name == "step_00000001":
            time.sleep(0.003)  # So that it is in flight during the call.
            if first_write == "fails":
                raise StorageError("full")
        write(folder, *arguments)

    monkeypatch.setattr(LocalLocation, "write_files", write_late)

    def trial(run, place):
        ckpt, state = Checkpointer(run, keep=KEEP_ALL), state_of(2)
        ckpt.save(1, state_of(1))
        with interrupted_at(place) as (places, raised):
            CALLS[call](ckpt, state)
        spoil(state)
        for _ in range(2):
            try:
                with ckpt:
                    ckpt.save(3, state_of(3))
                break
            except StorageError as error:
                raised.append(error)
        found = versions(run)
        assert all(step == version for step, version in found.items()) and 3 in found
        assert (1 in found) != any(isinstance(error, StorageError) for error in raised)
        assert 2 in found or raised or call != "save"
        return places

    at_every_place(trial, tmp_path)


@pytest.mark.ci
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["model", "model.safetensors"])
def test_an_interrupt_at_any_line_of_a_single_save_leaves_the_old_state_or_the_new(tmp_path, name):
    def trial(folder, place):
        jaxckpt.save(folder / name, state_of(1))
        with interrupted_at(place) as (places, raised):
            jaxckpt.save(folder / name, state := state_of(2), overwrite=True)
        spoil(state)
        assert version_of(jaxckpt.load(folder / name)) in ((1, 2) if raised else (2,))
        return places

    at_every_place(trial, tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_line_of_reuse_harms_no_step(tmp_path):
    def trial(run, place):
        with Checkpointer(run, keep=KEEP_ALL) as ckpt:
            for step in range(4):
                ckpt.save(step, state_of(step))
            ckpt.wait()
            with interrupted_at(place) as (places, raised):
                ckpt.save(4, state := state_of(4))
            spoil(state)
            state["frozen"][:] = -1
            ckpt.save(5, state_of(5))
        found = versions(run)
        assert all(step == version for step, version in found.items()) and 5 in found
        assert raised or shared_files(run, 4)
        return [each for each in places if each[0][0].endswith(("reusing.py", "local.py"))]

    with partly_frozen():
        at_every_place(trial, tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_rewind_can_be_made_again(tmp_path):
    def trial(run, place):
        with Checkpointer(save_steps(run, [1, 2, 3]), keep=KEEP_ALL) as ckpt:
            with interrupted_at(place) as (places, _):
                ckpt.rewind(1)
            ckpt.rewind(1)
            ckpt.save(2, state_of(9))
        assert versions(run) == {1: 1, 2: 9}
        return places

    at_every_place(trial, tmp_path)


def test_ctrl_c_in_a_wait_does_not_let_the_next_save_under_the_writer(tmp_path, monkeypatch):
    write, caught, saved_again = LocalLocation.write_files, threading.Event(), threading.Event()

    def interrupt_and_write(folder, files, *options):
        if folder.name == "step_00000001" and files[0].name.startswith("arrays-"):
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGINT)
            caught.wait(60)
            saved_again.wait(0.3)
        write(folder, files, *options)

    monkeypatch.setattr(LocalLocation, "write_files", interrupt_and_write)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with Checkpointer(tmp_path) as ckpt:
        with pytest.raises(KeyboardInterrupt):
            ckpt.save(1, state_of(1))
            ckpt.wait()
        caught.set()
        ckpt.save(2, state_of(2))
        saved_again.set()
    signal.signal(signal.SIGINT, before)
    assert versions(tmp_path) == {1: 1, 2: 2}
