"""Values that differ between hosts are each stored, and each host gets its own back.

The hosts here are threads. tests/cluster/test_pod_own_values.py has what takes real processes.
"""

import json
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxckpt
from jaxckpt import ConflictError, HostError, MismatchError, PerHost
from jaxckpt.cli.program import main
from jaxckpt.saving import scoping
from tests.cluster.simulation import simulated_job
from tests.support import assert_same, flip_bit

WEIGHTS = np.random.default_rng(0).random(100_000, np.float32)


class Reader:
    """An iterator whose state has other keys and sizes as it goes."""

    def __init__(self, **state):
        self.state = state

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def state_of(host, seed):
    generator = np.random.default_rng([host, seed])
    return {
        "weights": WEIGHTS + seed,
        "position": seed * (host + 1),
        "same on the first two": seed * (host // 2),
        "loss": seed / (host + 1),
        "file": f"part {host * seed}",
        "token": bytes([host * seed]) * 20_000,
        "buffer": generator.random(2048 + host),
        "statistics": jnp.full(3, host * seed, "bfloat16"),
        "key": jax.random.key(host * seed),
        "order": generator.permutation(40).tolist(),
        "pending": [generator.random() for _ in range(host)],
        "by number": {1: {"n": host * seed}, "1": {"m": 7}},
        "numpy": generator,
        "python": random.Random(host * seed),
        "reader": Reader(epoch=1, **{f"file {n}": np.arange(n) for n in range(host * seed)}),
    }


def plain(state):
    drawn = {"numpy": state["numpy"].random(), "python": state["python"].random()}
    return state | drawn | {"reader": state["reader"].state}


def on_hosts(count, folder, work, **options):
    def and_close(host, checkpointer):
        result = work(host, checkpointer)
        checkpointer.close()
        return result

    return simulated_job(count, folder, **options)[1](and_close)


def save(count, folder, make, step=1, **options):
    on_hosts(count, folder, lambda host, ckpt: ckpt.save(step, make(host)), **options)
    return folder


def resume(count, folder, make, **options):
    return on_hosts(count, folder, lambda host, ckpt: ckpt.resume(make(host), **options)[0])


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("gather", [False, True])
def test_each_host_gets_its_own_values_back_and_equal_ones_are_stored_once(tmp_path, gather):
    save(3, tmp_path, lambda host: state_of(host, 3), gather=gather)
    for host, state in enumerate(resume(3, tmp_path, lambda host: state_of(host, 0))):
        assert_same(plain(state), plain(state_of(host, 3)))
    assert size_of(tmp_path) < 1.5 * WEIGHTS.nbytes


def test_a_difference_that_begins_at_a_later_save_is_found(tmp_path):
    def train(host, checkpointer):
        for step in (1, 2, 3):
            checkpointer.save(step, {"position": step + host * (step == 3)})

    on_hosts(2, tmp_path, train)
    assert resume(2, tmp_path, lambda _: {"position": 0}) == [{"position": 3}, {"position": 4}]


def test_an_nnx_model_gets_its_hosts_own_random_stream_and_statistics_back(tmp_path):
    def new_model(seed):
        rngs = nnx.Rngs(params=0, dropout=seed)
        layers = [nnx.Linear(3, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)]
        return nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))

    def trained(host):
        model = new_model(host)
        model(jnp.full((2, 3), host + 1.0))
        return model

    save(2, tmp_path, trained)
    for host, model in enumerate(resume(2, tmp_path, lambda _: new_model(9))):
        assert_same(jax.tree.leaves(nnx.state(model)), jax.tree.leaves(nnx.state(trained(host))))
    with pytest.raises(MismatchError, match=r"replica:\n  layers/2/rngs/\S*key .*\nResume"):
        resume(1, tmp_path, lambda _: new_model(9))
    [model] = resume(1, tmp_path, lambda _: new_model(0), on_resize="reset")
    assert_same(jax.tree.leaves(nnx.state(model)), jax.tree.leaves(nnx.state(trained(0))))


def test_own_values_that_stay_the_same_for_some_saves_come_back_from_each(tmp_path):
    def make(host, step):
        buffer = np.full(3 << 20, host + 10 * (step == 5), "u1")
        return {"early": np.full(2, host * (step % 2)), "buffer": buffer}

    def train(host, checkpointer):
        for step in range(1, 6):
            checkpointer.save(step, make(host, step))
            assert_same(checkpointer.restore(make(0, 0), step=step).state, make(host, step))

    on_hosts(2, tmp_path, train)


def test_all_but_a_resume_and_a_trainers_restore_give_the_first_ones(tmp_path):
    save(2, tmp_path, lambda host: {"position": host + 5})
    like, first, own = {"position": 0}, {"position": 5}, [{"position": 5}, {"position": 6}]

    def restore(_, checkpointer):
        return checkpointer.restore(like).state

    assert jaxckpt.load(tmp_path) == jaxckpt.load(tmp_path, like) == first
    assert on_hosts(2, tmp_path, restore, read_only=True) == [first] * 2
    assert on_hosts(2, tmp_path, restore) == own
    assert on_hosts(3, tmp_path, restore) == [first] * 3
    assert jaxckpt.Checkpointer(tmp_path, read_only=True).resume(like) == (first, 1)


def resizable(host):
    return {
        "statistics": jnp.full(2, host + 1.0),
        "loss": host + 0.5,
        "file": f"part {host}",
        "position": host + 1,
        "buffer": np.full(2, host + 1.0),
        "key": jax.random.key(host),
        "reader": Reader(file=f"part {host}"),
    }


@pytest.fixture(scope="module")
def of_two_hosts(tmp_path_factory):
    return save(2, tmp_path_factory.mktemp("two hosts"), resizable)


@pytest.mark.parametrize("hosts", [1, 3])
def test_after_a_resize_resume_names_all_that_the_first_ones_value_would_spoil(of_two_hosts, hosts):
    with pytest.raises(MismatchError, match="on_resize") as caught:
        resume(hosts, of_two_hosts, resizable)
    named = [line.split()[0] for line in str(caught.value).splitlines()[1:-1]]
    assert sorted(named) == ["buffer", "key", "position", "reader"]


@pytest.mark.parametrize(
    "on_resize, source", [("first", 0), ("reset", 7), (lambda saved: saved[-1], 1)]
)
def test_on_resize_decides_for_all_but_device_floats_python_floats_and_text(
    of_two_hosts, on_resize, source
):
    shared = {name: resizable(0)[name] for name in ("statistics", "loss", "file")}
    for state in resume(3, of_two_hosts, lambda _: resizable(7), on_resize=on_resize):
        expected = resizable(source) | shared
        assert state.pop("reader").state == expected.pop("reader").state
        assert_same(state, expected)


def test_reset_takes_from_init_when_the_template_is_abstract(tmp_path):
    def init():
        return {"key": jax.random.key(9), "w": jnp.zeros(2)}

    save(2, tmp_path, lambda host: {"w": jnp.ones(2), "key": jax.random.key(host)})
    [state] = resume(1, tmp_path, lambda _: jax.eval_shape(init), init=init, on_resize="reset")
    assert_same(state, init() | {"w": jnp.ones(2)})


def test_a_value_that_is_not_loaded_stops_no_resume_after_a_resize(tmp_path):
    save(2, tmp_path, lambda host: {"model": {"w": 3}, "position": host})
    like = {"model": {"w": 0}, "position": 9}
    assert resume(1, tmp_path, lambda _: like, skip="position") == [like | {"model": {"w": 3}}]
    assert resume(1, tmp_path, lambda _: like["model"], only="model") == [{"w": 3}]
    assert resume(1, tmp_path, lambda _: {"model": {"w": 0}}, strict=False) == [{"model": {"w": 3}}]
    with pytest.raises(ValueError, match="on_resize must be"):
        resume(1, tmp_path, lambda _: like, on_resize="last")


def test_own_values_follow_a_rename_a_migration_and_a_move_into_per_host(tmp_path):
    save(2, tmp_path, lambda host: {"old": host + 1})
    own = [{"new": 1}, {"new": 2}]
    assert resume(2, tmp_path, lambda _: {"new": 0}, rename={"old": "new"}) == own
    assert resume(2, tmp_path, lambda _: {"new": 0}, migrate=lambda t: {"new": t["old"]}) == own
    with pytest.raises(MismatchError, match="new  differed between hosts"):
        resume(1, tmp_path, lambda _: {"new": 0}, rename={"old": "new"})
    assert resume(1, tmp_path, lambda _: {"old": PerHost(0, sum)})[0]["old"].value == 3
    assert resume(1, tmp_path, lambda _: {"old": PerHost(0, "first")})[0]["old"].value == 1


def test_saving_the_step_again_compares_every_hosts_values(tmp_path):
    def again(hosts, positions, **options):
        def work(host, checkpointer):
            checkpointer.resume({"position": 0}, on_resize="first")
            checkpointer.save(1, {"position": positions[host]}, **options)

        on_hosts(hosts, tmp_path, work)

    save(2, tmp_path, lambda host: {"position": host})
    again(2, [0, 1], metrics={"loss": 2.0})
    again(3, [0, 0, 0])
    for positions in ([0, 2], [0, 0]):
        with pytest.raises(ConflictError, match="other values for position"):
            again(2, positions)
    assert resume(2, tmp_path, lambda _: {"position": 9})[1] == {"position": 1}
    again(2, [0, 2], overwrite=True)
    assert resume(2, tmp_path, lambda _: {"position": 9})[1] == {"position": 2}


def test_a_converted_copy_resumes_exactly(tmp_path):
    run = save(2, tmp_path / "run", lambda host: state_of(host, 3))
    main(["convert", str(run), str(tmp_path / "copy/step_00000001"), "--to", "jaxckpt"])
    for host, state in enumerate(resume(2, tmp_path / "copy", lambda host: state_of(host, 0))):
        assert_same(plain(state), plain(state_of(host, 3)))
    target = tmp_path / "part/step_00000001"
    main(["convert", str(run), str(target), "--to", "jaxckpt", "--only", "position"])
    assert resume(2, target.parent, lambda _: 0) == [3, 6]


class Sampler:
    def __init__(self, position):
        self.position, self.seen = position, np.arange(position * 5000)


def test_pickled_objects_that_differ_each_come_back_but_only_with_allow_pickle(tmp_path):
    def make(host):
        return {"sampler": Sampler(host + 1), "same": Sampler(2), "act": lambda x: x + host}

    def positions(hosts, **options):
        states = resume(hosts, tmp_path, lambda _: make(8), allow_pickle=True, **options)
        assert all(len(s["sampler"].seen) == 5000 * s["sampler"].position for s in states)
        return [state["sampler"].position for state in states]

    save(2, tmp_path, make, allow_pickle=True)
    assert positions(2) == [1, 2]
    with pytest.raises(MismatchError, match=r"replica:\n  sampler .*\nResume"):
        positions(1)
    assert positions(1, on_resize=lambda saved: Sampler(sum(s.position for s in saved))) == [3]
    with pytest.raises(jaxckpt.UnsupportedError, match="allow_pickle=True"):
        resume(1, tmp_path, make, skip=["same", "act"], on_resize=pytest.fail)


def test_damage_to_another_hosts_value_is_found(tmp_path, capsys):
    for step in (1, 2):
        make = lambda host, step=step: {"buffer": np.full(999, host + step)}  # noqa: E731
        on_hosts(2, tmp_path, lambda host, ckpt: ckpt.resume(make(host)))  # noqa: B023
        save(2, tmp_path, make, step)
    flip_bit(*tmp_path.glob("step_00000002/arrays-*-0001-*"))
    assert main(["verify", str(tmp_path)]) == 1
    states = resume(2, tmp_path, lambda _: {"buffer": np.zeros(999, int)})
    assert [state["buffer"][0] for state in states] == [1, 2]


@pytest.mark.parametrize("limit", ["MAX_DIFFERING_BYTES", "MAX_FORWARDED_BYTES"])
def test_past_a_limit_the_first_ones_is_stored_and_resume_acts_as_after_a_resize(
    tmp_path, monkeypatch, caplog, limit
):
    def make(host):
        return {"drifted": jnp.asarray(WEIGHTS + host), "buffer": WEIGHTS + host, "position": host}

    monkeypatch.setattr(scoping, limit, WEIGHTS.nbytes // 2)
    save(3, tmp_path, make, gather=limit == "MAX_FORWARDED_BYTES")
    assert size_of(tmp_path) < 2.1 * WEIGHTS.nbytes
    assert "only the first one's are saved: drifted, buffer" in caplog.text
    with pytest.raises(
        MismatchError, match=r"replica:\n  buffer .* only the first one's.*\nResume"
    ):
        resume(3, tmp_path, make)
    for host, state in enumerate(resume(3, tmp_path, make, on_resize="first")):
        assert_same(state, make(0) | {"position": host})


def test_old_steps_are_deleted_although_on_saved_fails(tmp_path):
    def upload(saved):
        raise OSError("the upload failed")

    def train(_, checkpointer):
        for step in range(1, 6):
            checkpointer.maybe_save(step, {"step": step})
            checkpointer.wait()
        with pytest.raises((OSError, HostError), match="the upload failed"):
            checkpointer.close()

    simulated_job(2, tmp_path, every_steps=1, on_saved=upload, max_failed_saves=9)[1](train)
    assert jaxckpt.steps(tmp_path) == [4, 5]


def test_other_keys_at_the_top_of_the_state_are_still_an_error(tmp_path):
    with pytest.raises(HostError, match="Only on host 2: extra"):
        save(3, tmp_path, lambda host: {"w": 1} | ({"extra": 1} if host == 2 else {}))
    assert not jaxckpt.steps(tmp_path)


@pytest.mark.parametrize("differing", [0, 1])
def test_messages_do_not_grow_with_the_leaves_that_are_equal(tmp_path, differing):
    def bytes_sent(leaves):
        messages, on_all = simulated_job(2, tmp_path / str(leaves))
        sizes, put = [], messages.put
        messages.put = lambda key, value: (
            sizes.append(len(value) * ("/reports/" in key)) or put(key, value)
        )
        state = {f"layer {n}": np.ones(2) for n in range(leaves)}
        on_all(lambda host, ckpt: (ckpt.save(1, state | {"at": host * differing}), ckpt.close()))
        return sum(sizes)

    assert bytes_sent(1000) - bytes_sent(10) <= 2000 * differing + 100
    manifest = json.loads((tmp_path / "1000/step_00000001/manifest.json").read_bytes())
    assert ("scopes" in manifest) == bool(differing)
