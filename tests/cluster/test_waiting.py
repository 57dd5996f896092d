"""What waiting and reports of progress cost host 0. The clock in these tests is simulated."""

import types

import pytest

from jaxckpt.cluster import Cluster, agreement
from jaxckpt.saving import watchdog


class Store:
    """Holds only reports of progress, so each wait lasts as long as it may."""

    def __init__(self):
        self.now, self.requests, self.values = 0.0, 0, {}

    def get(self, key, wait_secs):
        self.requests += 1
        self.now += max(wait_secs, 0)
        return self.values.get(key)

    def replace(self, key, value):
        self.requests += 1
        self.values[key] = value


@pytest.fixture
def store(monkeypatch):
    store = Store()
    clock = types.SimpleNamespace(monotonic=lambda: store.now, time_ns=lambda: store.now * 1e9)
    monkeypatch.setattr(agreement, "time", clock)
    monkeypatch.setattr(watchdog, "monotonic", clock.monotonic)
    return store


def test_a_host_that_waits_ten_minutes_makes_few_requests_and_gives_up_on_time(store):
    def absent():
        raise AssertionError("This fetches the reports of all hosts.")

    assert Cluster(7, 256, store).wait_for("answer", 600, absent, "save") is None
    assert store.now == 600 and store.requests <= 14


@pytest.mark.parametrize("count", [8, 256])
def test_reports_of_progress_do_not_grow_with_the_hosts(store, count):
    hosts = [watchdog._OtherHosts(Cluster(host, count, store), 1) for host in range(count)]
    for store.now in range(300):
        for host in hosts[::2]:
            host.tell_of_progress()
        for host in hosts[1::2]:
            host.quiet_secs()
    assert store.requests <= 3 * 300


def test_one_slow_host_of_many_is_not_taken_for_stalled_until_it_is(store):
    slow, waiting = (watchdog._OtherHosts(Cluster(host, 256, store), 1) for host in (255, 3))
    for store.now in range(1000):
        slow.tell_of_progress()
        assert waiting.quiet_secs() < watchdog.STALLED_AFTER_SECS
    for store.now in range(1000, 1400):
        quiet = waiting.quiet_secs()
    assert quiet >= watchdog.STALLED_AFTER_SECS
