"""Time and memory as the work grows, or is only a part."""

import functools
import timeit

import jaxckpt
from benchmarks.measuring import (
    GIB,
    MIB,
    drop_cache,
    even_state,
    interleaved,
    random_state,
    report,
    save_and_restore,
    size_of,
    timed,
)
from benchmarks.peers import Jaxckpt, Orbax
from jaxckpt.saving.plan import Planner
from tests.saving.many_hosts import leaves_on, manifest_size, plan_of
from tests.support import peak_rise


def part(places, rounds):
    state = {f"part{number}": even_state(100 * MIB, 10) for number in range(10)}
    like = state["part3"]
    jaxckpt.save(places.disk / "all", state)
    jaxckpt.save(places.disk / "tenth", like)

    def load(name, **options):
        drop_cache(places.disk)
        return {
            "secs": timed(lambda: jaxckpt.load(places.disk / name, like, **options), 100 * MIB)[0]
        }

    secs = interleaved(
        {"only": lambda: load("all", only="part3"), "tenth": lambda: load("tenth")}, 2 * rounds + 1
    )["secs"]
    report(
        "only= a tenth of the bytes",
        "time over a checkpoint of that size",
        secs["only"] / secs["tenth"],
        "<=",
        1.5,
    )


def _tenfold(work, folder, states, rounds):
    peers = [Jaxckpt(folder / str(number)) for number in range(2)]
    trials = {n: lambda n=n: save_and_restore(peers[n], states[n]) for n in range(2)}
    results = interleaved(trials, rounds)
    for measure in ("save", "restore"):
        report(
            work, f"{measure}: times the time", results[measure][1] / results[measure][0], "<=", 15
        )


def leaves(places, rounds):
    states = [even_state(256 * count, count) for count in (10_000, 100_000)]
    _tenfold("10,000 to 100,000 leaves", places.disk, states, rounds)


def size(places, rounds):
    states = [even_state(GIB // 2, 32), even_state(5 * GIB, 320)]
    _tenfold("0.5 to 5 GiB", places.disk, states, rounds)


def extra_mib(work, allowed):
    """The peak of resident memory during `work`, beyond what was there and `allowed` bytes."""
    rise, result = peak_rise(work)
    return rise - allowed / MIB, result


def memory(places, rounds):
    states = {
        "32 even": even_state(512 * MIB, 32),
        "500 odd-sized": random_state(268_001 + 2 * n for n in range(500)),
    }
    extra = {}
    for kind in (Jaxckpt, Orbax):
        warm = kind(places.disk / f"{kind.name} warm")
        warm.save(tiny := even_state(MIB, 2))
        warm.restore(tiny)
        for name, state in states.items():
            peer = kind(places.disk / f"{kind.name} {name}")
            extra[kind, name, "save"], _ = extra_mib(
                lambda p=peer, s=state: p.save(s), size_of(state)
            )
            extra[kind, name, "restore"], _ = extra_mib(
                lambda p=peer, s=state: p.restore(s), size_of(state)
            )
            peer.close()
    for (kind, name, measure), value in extra.items():
        if kind is Jaxckpt:
            theirs = extra[Orbax, name, measure]
            text = f"{measure}: MiB beyond the state and one copy (Orbax: {theirs:.0f})"
            report(f"512 MiB in {name} arrays", text, value, "<=", 64)


def hosts(places, rounds):
    def second_plan(count):
        planning = functools.partial(plan_of, leaves_on(count), Planner(1, gather=False))
        planning()
        return lambda: {"secs": timeit.timeit(planning, number=10)}

    secs = interleaved({count: second_plan(count) for count in (8, 1024)}, rounds)["secs"]
    work = "1,024 simulated hosts, 1,000 leaves"
    report(work, "MiB of the manifest", manifest_size(1024) / MIB, "<=", 2)
    report(work, "a second save's planning, over that for 8 hosts", secs[1024] / secs[8], "<=", 10)
