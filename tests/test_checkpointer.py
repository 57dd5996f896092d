import contextlib
import gc
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import Checkpointer, ConflictError, Keep, cli
from jaxckpt.cluster import schedule
from jaxckpt.storage.local import LocalLocation
from tests.support import array_file, assert_same, flip_bit

CORPUS = Path(__file__).parent / "interop/corpus"


def state_at(step):
    return {"w": np.full(4, step, "f4")}


def run(folder, steps, metrics=None, **options):
    with Checkpointer(folder, **{"keep": Keep(last=None), **options}) as checkpointer:
        for step in steps:
            checkpointer.save(step, state_at(step), metrics=metrics and {"loss": metrics[step]})
    return jaxckpt.steps(folder)


@pytest.fixture
def gate(monkeypatch):
    """Holds back each write until it is set."""
    event, write = threading.Event(), LocalLocation.write_files
    monkeypatch.setattr(LocalLocation, "write_files", lambda *a: (event.wait(60), write(*a)))
    yield event
    event.set()


def test_a_new_folder_gives_the_template_or_init(tmp_path):
    like = state_at(0)
    checkpointer = Checkpointer(tmp_path / "new" / "run")
    assert checkpointer.restore() is None
    assert checkpointer.resume(like)[0] is like
    assert checkpointer.resume(like, init=lambda: "made") == ("made", 0)
    assert not list((tmp_path / "new" / "run").iterdir())


def test_a_resume_gives_the_newest_step_with_its_labels(tmp_path):
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(9, state_at(9))
        metrics = {
            "loss": jnp.arange(4.0),
            "by": {"n": np.int32(3)},
            "nan": float("nan"),
            "no": None,
        }
        checkpointer.save(
            jnp.full(4, 10),
            state_at(10),
            metrics=metrics,
            metadata={"at": tmp_path, "shape": (1, np.int8(2))},
        )
    assert_same(Checkpointer(tmp_path).resume(state_at(0), init=pytest.fail), (state_at(10), 10))
    info = jaxckpt.info(tmp_path)
    assert_same(info.metrics, {"loss": 1.5, "by/n": 3, "nan": float("nan")})
    assert info.metadata == {"at": str(tmp_path), "shape": (1, 2)}
    assert abs(info.saved_at - time.time()) < 600


@pytest.mark.parametrize("labels", [{"metrics": {"note": "good"}}, {"metadata": {"note": print}}])
def test_bad_labels_are_refused_by_the_call(tmp_path, labels):
    with pytest.raises(jaxckpt.UnsupportedError, match="note"):
        Checkpointer(tmp_path).save(1, state_at(1), **labels)


def test_the_state_may_change_the_moment_that_save_returns(tmp_path, gate):
    def make():
        return {
            "numpy": np.ones(1 << 20),
            "strided": np.ones((8, 8)).T,
            "jax": jnp.ones(1 << 20),
            "list": [1],
        }

    state, metadata = make(), {"seen": [1]}
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state, metadata=metadata)
        address = state["jax"].unsafe_buffer_pointer()
        stepped = jax.jit(lambda x: x + 1, donate_argnums=0)(state["jax"])
        assert stepped.unsafe_buffer_pointer() == address  # The snapshot holds nothing of it.
        state["numpy"][:] = state["strided"][:] = 7
        state["list"].append(2)
        metadata["seen"].clear()
        assert jaxckpt.steps(tmp_path) == []
        gate.set()
    assert_same(jaxckpt.load(tmp_path), make())
    assert jaxckpt.info(tmp_path).metadata == {"seen": [1]}


def test_saves_are_due_on_reaching_or_passing_a_multiple(tmp_path):
    with Checkpointer(tmp_path, every_steps=10) as checkpointer:
        assert [s for s in range(0, 33, 3) if checkpointer.maybe_save(s, state_at(s))] == [
            12,
            21,
            30,
        ]
    with Checkpointer(tmp_path, every_steps=10) as checkpointer:
        checkpointer.resume(state_at(0))
        assert [s for s in range(31, 42) if checkpointer.maybe_save(s, state_at(s))] == [40]


def test_the_interval_counts_from_the_last_save_and_an_idle_call_writes_nothing(
    tmp_path, monkeypatch
):
    now = [100.0]
    monkeypatch.setattr(schedule, "monotonic", lambda: now[0])
    with Checkpointer(tmp_path / "run", every_secs=10) as checkpointer:
        now[0] = 109.9
        assert not checkpointer.maybe_save(0, object(), metrics=object())
        assert not (tmp_path / "run").exists()
        saved = []
        for step, now[0] in enumerate([113, 122, 123, 124]):
            saved.append(checkpointer.maybe_save(step, state_at(step)))
            checkpointer.wait()
        assert saved == [True, False, True, False]
        assert (checkpointer.cost.saves, checkpointer.cost.bytes) == (2, 32)


def test_saving_the_newest_step_again_only_adds_labels(tmp_path):
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"a": np.ones(2), "b": 1}, metrics={"loss": 1})
    before = array_file(tmp_path / "step_00000001")
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.restore()
        checkpointer.save(1, {"b": 1, "a": np.ones(2)}, metrics={"score": 2})
        assert checkpointer.restore().metrics == {"loss": 1, "score": 2}
        assert before.exists()
        for changed, name in ({"a": np.zeros(2), "b": 1}, "a"), ({"a": np.ones(2), "b": 1.0}, "b"):
            with pytest.raises(ConflictError, match=f"other values for {name}. .*overwrite"):
                checkpointer.save(1, changed)
        checkpointer.save(1, state_at(5), overwrite=True)
    assert_same(jaxckpt.load(tmp_path), state_at(5))
    assert not before.exists()


def test_saving_the_newest_step_again_mends_it_if_a_file_is_gone(tmp_path):
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state_at(1), metrics={"loss": 1})
        checkpointer.wait()
        array_file(tmp_path / "step_00000001").unlink()
        checkpointer.save(1, state_at(1))
        restored = checkpointer.restore()
    assert_same((restored.state, restored.metrics), (state_at(1), {"loss": 1}))


def test_a_number_that_was_restored_into_an_array_is_the_same_value(tmp_path):
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"count": 300, "rate": 0.1})
        state, _ = checkpointer.resume({"count": jnp.int32(0), "rate": jnp.float32(0)})
        checkpointer.save(1, state, metrics={"loss": 1})
        assert checkpointer.restore().metrics == {"loss": 1}
        for other in jnp.int32(301), np.uint8(300 % 256), jnp.full(1, 300):
            with pytest.raises(ConflictError, match="other values for count"):
                checkpointer.save(1, state | {"count": other})


def test_an_earlier_step_needs_a_rewind(tmp_path):
    run(tmp_path, [1, 2, 3])
    with Checkpointer(tmp_path) as checkpointer:
        for step in (2, 3):
            with pytest.raises(ConflictError, match="rewind"):
                checkpointer.save(step, state_at(0))
        with pytest.raises(jaxckpt.NotFoundError):
            checkpointer.rewind(0)
        checkpointer.rewind(1)
        assert checkpointer.steps() == [1]
        checkpointer.save(2, state_at(20))
    assert_same(jaxckpt.load(tmp_path), state_at(20))
    assert array_file(tmp_path / "step_00000003").exists()


def test_damaged_newest_step_falls_back_to_the_previous(tmp_path, caplog):
    run(tmp_path, [1, 2])
    flip_bit(array_file(tmp_path / "step_00000002"))
    with pytest.raises(jaxckpt.CorruptError, match="arrays-"):
        jaxckpt.load(tmp_path, step=2)
    assert Checkpointer(tmp_path, read_only=True).restore().step == 1
    assert jaxckpt.steps(tmp_path) == [1, 2]
    with Checkpointer(tmp_path) as checkpointer:
        assert_same(checkpointer.resume(state_at(0)), (state_at(1), 1))
        checkpointer.save(2, state_at(2))
    assert "Step 2 is damaged" in caplog.text
    assert_same(jaxckpt.load(tmp_path), state_at(2))


def test_retention_survives_a_restart_and_best_opens(tmp_path):
    losses = {1: 5, 2: float("nan"), 3: 1, 4: 2, 5: 3, 6: 4, 7: 5}
    keep = Keep(last=1, every_steps=5, best=1, metric="loss")
    assert run(tmp_path, [1, 2, 3, 4], losses, keep=keep) == [3, 4]
    assert run(tmp_path, [5, 6, 7], losses, keep=keep) == [3, 5, 7]
    assert_same(jaxckpt.load(tmp_path, step="best"), state_at(3))
    assert len(list(tmp_path.iterdir())) == 3


def test_read_only_opens_any_checkpoint_and_refuses_to_write(tmp_path):
    jaxckpt.save(tmp_path / "a.safetensors", state_at(3))
    checkpointer = Checkpointer(tmp_path / "a.safetensors", read_only=True)
    assert_same(checkpointer.resume(state_at(0))[0], state_at(3))
    with pytest.raises(jaxckpt.UnsupportedError, match="read_only"):
        checkpointer.save(1, state_at(1))
    with pytest.raises(jaxckpt.NotFoundError, match="none"):
        Checkpointer(tmp_path / "none", read_only=True).resume(1, init=pytest.fail)
    assert not (tmp_path / "none").exists()


def test_a_failed_write_is_raised_once_by_the_next_call(tmp_path, monkeypatch):
    def fail(*_):
        raise jaxckpt.StorageError("full")

    checkpointer = Checkpointer(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(LocalLocation, "write_files", fail)
        checkpointer.save(1, state_at(1))
        with pytest.raises(jaxckpt.StorageError, match="full"):
            for _ in range(6000):
                checkpointer.maybe_save(2, state_at(2))
                time.sleep(0.01)
    assert not checkpointer.maybe_save(2, state_at(2))
    checkpointer.save(1, state_at(1))
    assert checkpointer.steps() == [1]
    checkpointer.close()
    assert jaxckpt.steps(tmp_path) == [1, 2]


def test_a_signal_saves_that_step_and_raises_preempted(tmp_path):
    gc.collect()  # Another test may have left a Checkpointer that catches it.
    before = signal.getsignal(signal.SIGTERM)
    checkpointer = Checkpointer(tmp_path)
    assert signal.getsignal(signal.SIGTERM) is before
    with pytest.raises(jaxckpt.Preempted) as raised, checkpointer:
        for step in range(1, 10):
            if step == 4:
                with contextlib.suppress(jaxckpt.Preempted), Checkpointer(tmp_path / "inner"):
                    os.kill(os.getpid(), signal.SIGTERM)
                assert checkpointer.preempted()
            checkpointer.maybe_save(step, state_at(step))
    assert raised.value.code == 143
    assert jaxckpt.steps(tmp_path) == [4]
    assert signal.getsignal(signal.SIGTERM) is before


def test_a_bad_metric_does_not_cost_the_last_save(tmp_path, caplog):
    with pytest.raises(jaxckpt.Preempted), Checkpointer(tmp_path) as checkpointer:
        os.kill(os.getpid(), signal.SIGTERM)
        checkpointer.maybe_save(1, state_at(1), metrics={"phase": "train"})
    assert jaxckpt.steps(tmp_path) == [1]
    assert "phase" in caplog.text


def test_a_best_metric_that_no_step_has_gets_a_warning(tmp_path, caplog):
    run(tmp_path, [1], {1: 0.5}, keep=Keep(best=1, metric="los", mode="min"))
    assert "Did you mean 'loss'" in caplog.text


def test_another_tools_step_under_our_name_is_converted_beside_the_run(tmp_path):
    (tmp_path / "run/step_00000005").mkdir(parents=True)
    shutil.copytree(CORPUS / "orbax-new/2", tmp_path / "run/step_00000005", dirs_exist_ok=True)
    with pytest.raises(ConflictError) as raised:
        Checkpointer(tmp_path / "run").resume(0)
    assert cli.main(shlex.split(str(raised.value).partition("run: jaxckpt")[2])) == 0
    assert jaxckpt.steps(tmp_path / "run-jaxckpt") == [5]


def test_a_signal_that_no_call_reported_is_not_lost(tmp_path):
    with pytest.raises(jaxckpt.Preempted), Checkpointer(tmp_path) as checkpointer:
        os.kill(os.getpid(), signal.SIGTERM)
        checkpointer.save(1, state_at(1))
    assert jaxckpt.steps(tmp_path) == [1]


def test_a_forked_worker_still_ends_on_sigterm(tmp_path):
    program = (
        "import os, signal, sys, jaxckpt\n"
        "with jaxckpt.Checkpointer(sys.argv[1]):\n"
        "    if os.fork() == 0:\n"
        "        signal.raise_signal(signal.SIGTERM)\n"
        "        os._exit(0)\n"
        "    assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGTERM\n"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


def test_a_checkpointer_made_before_the_hosts_joined_refuses_to_act_alone(tmp_path, monkeypatch):
    checkpointer = Checkpointer(tmp_path)
    monkeypatch.setattr("jaxckpt.run.saves.job_size", lambda: (0, 2))
    with pytest.raises(jaxckpt.HostError, match="initialize"):
        checkpointer.resume(0)


def test_a_checkpointer_works_outside_the_main_thread(tmp_path):
    thread = threading.Thread(target=run, args=(tmp_path, [1]))
    thread.start()
    thread.join()
    assert jaxckpt.steps(tmp_path) == [1]


@pytest.mark.parametrize(
    "options",
    [
        {"every_secs": -1},
        {"every_secs": float("nan")},
        {"every_steps": 0},
        {"keep": 3},
        {"timeout_secs": 0},
        {"signals": [signal.SIGKILL]},
    ],
)
def test_bad_arguments_are_refused(tmp_path, options):
    with pytest.raises((TypeError, ValueError)):
        Checkpointer(tmp_path, **options)


def test_import_is_light_and_a_program_without_close_finishes_its_write(tmp_path):
    program = (
        "import sys, jaxckpt, numpy\n"
        "from jax._src import xla_bridge\n"
        "assert not {'tensorflow', 'orbax', 'tensorstore', 'flax', 'dill'} & set(sys.modules)\n"
        "jaxckpt.Checkpointer(sys.argv[1]).save(1, [numpy.ones(1 << 21) for _ in range(4)])\n"
        "assert not xla_bridge.backends_are_initialized()\n"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert_same(jaxckpt.load(tmp_path), [np.ones(1 << 21)] * 4)
