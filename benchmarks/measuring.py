"""Times peers in turn, under the same conditions, and reports rows."""

import collections
import ctypes
import gc
import json
import operator
import os
import random
import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.buffers import MIB, allocate

GIB = 1 << 30
QUIET_SECS = 4


def random_state(shapes):
    """Random float32 arrays on the default device, as a flat dict."""
    generator = np.random.default_rng(0)
    # Copied on the device, so that JAX owns the memory, as it does for a step's result.
    return {
        f"w{number:06d}": jnp.copy(jax.device_put(generator.random(shape, np.float32) - 0.5))
        for number, shape in enumerate(shapes)
    }


def even_state(size, arrays):
    return random_state([size // arrays // 4] * arrays)


def size_of(state):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(state))


_nudged = jax.jit(lambda array: array + 2.0**-10, donate_argnums=0)


def changed(state):
    """Changes every value of a flat dict, in place, so that no peer can skip what it has seen.

    An accelerator's array also remembers its copy on the host, which would make a save look free.
    """
    for name, array in state.items():
        state[name] = _nudged(array)
    return jax.block_until_ready(state)


def settle(size):
    """Gets the machine ready for work that takes up to twice `size` bytes of fresh memory.

    On a virtual machine the first touch of idle memory can cost more than the work itself. But
    the host takes freed memory back two seconds later, and the disk stalls meanwhile. So work that
    needs no fresh memory waits for that to be over.
    """
    gc.collect()
    if size:
        allocate(min(2 * size + 64 * MIB, 7 * GIB))[::4096] = 1
    else:
        time.sleep(QUIET_SECS)


def trim_heap():
    """Gives freed memory back to the system, where the C library can."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def files_in(folder):
    return [Path(root, name) for root, _, names in os.walk(folder) for name in names]


def mib_in(folder):
    return sum(file.stat().st_size for file in files_in(folder)) / MIB


def drop_cache(folder):
    for file in files_in(folder):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def free_space(folder):
    """Deletes a measured step's data, outside any timing. What lists the step stays."""
    for file in files_in(folder):
        if file.name != "manifest.json" and file.stat().st_size > MIB // 16:
            file.unlink()
    os.sync()


def timed(work, size):
    """The seconds on the clock and on the processors, and the result."""
    settle(size)
    clock, processor = time.perf_counter(), time.process_time()
    result = jax.block_until_ready(work())
    return time.perf_counter() - clock, time.process_time() - processor, result


def interleaved(trials, rounds):
    """Medians of what each trial returns, a dict of numbers. A first round warms up.

    The order changes with each round, as a trial can pay for what the one before left behind.
    """
    samples = collections.defaultdict(lambda: collections.defaultdict(list))
    for number in range(rounds + 1):
        order = random.Random(number).sample(list(trials), len(trials)) if number else trials
        for name in order:
            for measure, value in trials[name]().items():
                samples[measure][name] += [value] if number else []
    return {
        measure: {name: statistics.median(values) for name, values in by_peer.items()}
        for measure, by_peer in samples.items()
    }


def save_and_restore(peer, state):
    size, live = size_of(state), changed(state)
    before = mib_in(peer.folder)
    save, processor, _ = timed(lambda: peer.save(live), 0 if peer.writes_directly(size) else size)
    stored = mib_in(peer.folder) - before
    drop_cache(peer.folder)
    restore, _, restored = timed(lambda: peer.restore(state), size)
    if isinstance(restored, dict):
        name = max(state)
        assert np.array_equal(restored[name], state[name]), f"{peer.name} returned other values"
    del restored
    free_space(peer.folder)
    if size > 2 * GIB:  # Orbax leaves a state's worth of heap behind, and msgpack needs the room.
        trim_heap()
    return {"save": save, "restore": restore, "processor": processor, "stored": stored}


def race(kinds, folder, state, rounds, **options):
    peers = [kind(folder / str(number), **options) for number, kind in enumerate(kinds)]
    results = interleaved({p.name: lambda p=p: save_and_restore(p, state) for p in peers}, rounds)
    for peer in peers:
        peer.close()
    return results


def emit(**record):
    print("RESULT", json.dumps(record), flush=True)


def report_times(work, results):
    """The seconds to save and to restore, and the MiB that one save stored."""
    measures = {measure: results[measure] for measure in ("save", "restore", "stored")}
    emit(kind="times", work=work, **measures)


def report_costs(work, results):
    """A table of its own, with a column for each measure."""
    emit(kind="costs", work=work, results=results)


def report(work, measure, value, relation, bound):
    """One row of the table: `value` should stand in `relation` to `bound`."""
    holds = {">=": operator.ge, "<=": operator.le}[relation](value, bound)
    emit(
        kind="row",
        work=work,
        measure=measure,
        value=value,
        target=f"{relation} {bound:g}",
        met=bool(holds),
    )
