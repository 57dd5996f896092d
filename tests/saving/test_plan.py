import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxckpt.arrays.boxes import box_index, overlap, whole
from jaxckpt.arrays.placement import Placement
from jaxckpt.arrays.spec import ArraySpec
from jaxckpt.buffers import MIB
from jaxckpt.saving.describe import ArrayLeaf
from jaxckpt.saving.plan import Item, Planner, fewer_writers, plan_save
from tests.saving.many_hosts import leaves_on, manifest_size, plan_of

FLOAT = np.dtype("f4")


def tensors_of(plan):
    files = [file for batch in plan.batches for file in (*batch.fitting, *batch.overflow)]
    return [tensor for file in files for tensor in file.tensors]


def everywhere(hosts, ndim):
    return Placement((1,) * ndim, (tuple(range(hosts)),))


@st.composite
def items(draw):
    shards = tuple(draw(st.lists(st.integers(1, 3), max_size=3)))
    hosts = st.sets(st.integers(0, 3), min_size=1).map(sorted).map(tuple)
    holders = tuple(draw(hosts) for _ in range(math.prod(shards)))
    shape = tuple(count * draw(st.sampled_from([1, 2, 7, 40])) for count in shards)
    return Item("w", shape, np.dtype("V256"), Placement(shards, holders))


@settings(max_examples=60)
@given(st.lists(items(), min_size=1, max_size=3), st.integers(0, 10 * MIB))
def test_each_value_is_written_once_by_a_host_that_holds_it(items, room):
    plans = [plan_save(items, host, room) for host in range(4)]
    counts = [np.zeros(item.shape, int) for item in items]
    for host, plan in enumerate(plans):
        assert plan.grids == plans[0].grids
        assert sum(file.data_size for file in plan.batches[0].fitting) <= room
        for tensor in tensors_of(plan):
            grid = plan.grids[tensor.array]
            box = tensor.box or whole(grid.shape)
            counts[tensor.array][box_index(box)] += 1
            assert (grid.writer(tensor.chunk), list(grid.chunks_in(box))) == (host, [tensor.chunk])
            assert host in grid.writers_near(box)
    assert all((each == 1).all() for each in counts)
    for grid in plans[0].grids:
        corner = tuple((size // 3, size // 2 + 1) for size in grid.shape)
        chunks = range(len(grid.placement.holders) * math.prod(grid.cuts))
        meeting = [each for each in chunks if overlap(grid.box(each), corner) is not None]
        assert sorted(grid.chunks_in(corner)) == meeting


shapes = st.sampled_from(
    [(768,), (3, 100_000), (2, 2, 500_000), (1000, 1000), (50_257, 768), (128, 128), (1, 3_000_001)]
)


@settings(max_examples=60)
@given(st.lists(st.tuples(shapes, st.integers(1, 30)), max_size=5), st.sampled_from([2, 3, 8]))
def test_hosts_share_what_is_replicated_within_a_quarter(kinds, hosts):
    shapes = [(1024, 1024), *(shape for shape, count in kinds for _ in range(count))]
    placements = {ndim: everywhere(hosts, ndim) for ndim in (1, 2, 3)}
    items = [Item(str(n), shape, FLOAT, placements[len(shape)]) for n, shape in enumerate(shapes)]
    share = sum(item.nbytes for item in items) / hosts
    for host in range(hosts):
        tensors = tensors_of(plan_save(items, host, math.inf))
        assert 0.75 <= sum(tensor.size for tensor in tensors) / share <= 1.25
        assert all(each.box is None for each in tensors if items[each.array].nbytes <= 64 << 10)


def test_a_small_state_has_few_writers():
    def writers(size):
        leaf = ArrayLeaf("w", ArraySpec((size // 4,), FLOAT), "replicated", everywhere(1024, 1))
        return fewer_writers({0: leaf})[0].most_holders

    assert list(map(writers, (1000, MIB, 1 << 30, 1 << 40))) == [1, 4, 128, 1024]


def test_the_manifest_of_1024_hosts_grows_with_leaves_plus_hosts():
    assert manifest_size(1024) < MIB


def test_a_plan_is_kept_while_the_tree_and_its_shardings_stay():
    leaves, planner = leaves_on(8, 20), Planner(1, gather=False)
    first = plan_of(leaves, planner)
    assert plan_of(list(leaves), planner) is first
    assert plan_of(leaves[1:], planner) is not first
