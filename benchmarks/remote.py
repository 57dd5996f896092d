"""gfile and S3, beside those libraries moving the same bytes alone."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxckpt
from benchmarks.delay import delayed
from benchmarks.measuring import (
    MIB,
    changed,
    drop_cache,
    even_state,
    free_space,
    interleaved,
    report,
    size_of,
    timed,
)
from jaxckpt.storage import locate
from jaxckpt.storage.local import sync_tree
from tests.storage import servers

THREADS, CHUNK = 4, 8 * MIB


def _compare(work, path, state, put, get, between, rounds):
    """`put(name, bytes)` and `get(name)` are the library alone, on a quarter of the bytes each."""
    size = size_of(state)
    parts = [
        each.tobytes()
        for each in np.split(np.concatenate(list(map(np.asarray, state.values()))), THREADS)
    ]
    checkpointer, steps = (
        jaxckpt.Checkpointer(path, keep=jaxckpt.Keep(last=None)),
        iter(range(1000)),
    )

    def trial(save, restore):
        result = {"save": timed(save, size)[0]}
        between("saved")
        result["restore"] = timed(restore, size)[0]
        between("restored")
        return result

    def ours():
        live = changed(state)
        return trial(
            lambda: (checkpointer.save(next(steps), live), checkpointer.wait()),
            lambda: checkpointer.restore(state).state,
        )

    def alone():
        names = [f"bare-{next(steps)}" for _ in parts]
        with ThreadPoolExecutor(THREADS) as pool:
            return trial(
                lambda: list(pool.map(put, names, parts)), lambda: list(pool.map(get, names))
            )

    report_overhead(work, interleaved({"ours": ours, "alone": alone}, rounds))


def report_overhead(work, results):
    for measure, secs in results.items():
        ratio = secs["ours"] / secs["alone"]
        report(work, f"{measure}: time over the library's alone", ratio, "<=", 1.3)


def gfile(places, rounds):
    run = locate(f"file://{places.disk}/run", "gfile")  # Imports TensorFlow, its devices hidden.
    from tensorflow.io import gfile

    def put(name, data):
        (places.disk / name).mkdir()
        with gfile.GFile(f"file://{places.disk}/{name}/data", "wb") as file:
            for start in range(0, len(data), CHUNK):
                file.write(data[start : start + CHUNK])
        sync_tree(str(places.disk / name))

    def get(name):
        with gfile.GFile(f"file://{places.disk}/{name}/data", "rb") as file:
            return list(iter(lambda: file.read(CHUNK), b""))

    def between(stage):
        (drop_cache if stage == "saved" else free_space)(places.disk)

    _compare(
        "512 MiB through gfile",
        run,
        even_state(512 * MIB, 32),
        put,
        get,
        between,
        rounds,
    )


@contextlib.contextmanager
def s3_server(folder):
    """Yields its name, the server, and a new bucket, which the environment now points to."""
    name = "SeaweedFS" if (servers.TOOLS / "seaweedfs").exists() else "moto"
    with getattr(servers, name.lower())(folder) as server:
        server.use(pytest.MonkeyPatch(), "s3")
        yield name, server, f"s3://{server.new_bucket()}"


def bare_store(url):
    import obstore.store

    return obstore.store.from_url(url, client_options={"allow_http": True})


def s3(places, rounds):
    with s3_server(places.disk) as (name, _, url):
        store = bare_store(url)
        _compare(
            f"256 MiB to S3 ({name}) on loopback",
            f"{url}/run",
            even_state(256 * MIB, 16),
            lambda key, data: store.put(key, data, chunk_size=CHUNK),
            lambda key: store.get(key).bytes(),
            lambda _: None,
            rounds,
        )


def latency(places, rounds):
    state, size = even_state(1024 * MIB, 64), 4 * MIB
    with s3_server(places.disk) as (name, server, url), delayed(server.port, 0.05) as port:
        with jaxckpt.Checkpointer(f"{url}/run") as checkpointer:
            checkpointer.save(1, state)
        server.use(pytest.MonkeyPatch(), "s3", port)
        store, checkpointer = bare_store(url), jaxckpt.Checkpointer(f"{url}/run", read_only=True)
        ranges = [
            (each["path"], start, min(size, each["size"] - start))
            for each in store.list("run").collect()
            for start in range(0, each["size"], size)
        ]

        def alone():
            with ThreadPoolExecutor(32) as pool:
                return list(
                    pool.map(lambda r: store.get_range(r[0], start=r[1], length=r[2]), ranges)
                )

        reads = {"ours": lambda: checkpointer.restore(state).state, "alone": alone}
        trials = {
            k: lambda f=read: {"secs": timed(f, size_of(state))[0]} for k, read in reads.items()
        }
        secs = interleaved(trials, rounds)["secs"]
    work = f"1 GiB from S3 ({name}), with 50 ms added to each request"
    report(
        work,
        "restore: time over the library's with 32 readers",
        secs["ours"] / secs["alone"],
        "<=",
        1.3,
    )
