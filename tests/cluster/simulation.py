"""Many hosts as threads, which run the real `Checkpointer` over a key-value store in memory."""

import collections
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np

import jaxckpt
from jaxckpt.cluster import Cluster


class CountingMessages:
    def __init__(self):
        self.values = {}
        self.count = 0
        self._lock = threading.Lock()
        self._arrivals = collections.defaultdict(threading.Event)

    def put(self, key, value):
        with self._lock:
            self.count += 1
            is_new = key not in self.values
            self.values.setdefault(key, value)
            self._arrivals[key].set()
        return is_new

    def replace(self, key, value):
        with self._lock:  # Not counted: how many reports of progress there are depends on time.
            self.values[key] = value
            self._arrivals[key].set()

    def get(self, key, wait_secs):
        with self._lock:
            self.count += 1
            arrival = self._arrivals[key]
        arrival.wait(60 if wait_secs > 0 else 0)  # A slow machine must not add to the count.
        return self.values.get(key)

    def values_in(self, folder):
        with self._lock:
            self.count += 1
            return {k.rpartition("/")[2]: v for k, v in self.values.items() if k.startswith(folder)}

    def delete(self, folder):
        with self._lock:
            self.count += 1
            self.values = {k: value for k, value in self.values.items() if not k.startswith(folder)}


def simulated_job(count, folder, **options):
    """The store, and a function that calls `work(host, checkpointer)` on every host."""
    messages = CountingMessages()
    clusters = [Cluster(host, count, messages, "job") for host in range(count)]
    with mock.patch.object(Cluster, "of_job", side_effect=clusters):
        checkpointers = [jaxckpt.Checkpointer(folder, **options) for _ in clusters]

    def on_all(work):
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(work, range(count), checkpointers))

    return messages, on_all


def simulated_hosts(count, folder, position=int, **options):
    """The store, and a function that makes each host do one timed save."""
    messages, on_all = simulated_job(count, folder, every_secs=0, **options)

    def save_on_all(step):
        def save(host, checkpointer):
            state = {"w": np.ones(4), "position": jaxckpt.PerHost(position(host))}
            assert checkpointer.maybe_save(step, state)
            checkpointer.wait()

        on_all(save)

    return messages, save_on_all


def messages_per_save(count, folder):
    messages, save_on_all = simulated_hosts(count, folder)
    save_on_all(1)  # The first also compares the hosts' copies.
    before = messages.count
    save_on_all(2)
    return messages.count - before
