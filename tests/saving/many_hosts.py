"""The plan and the manifest of a job that is too large to run: only its placements are made up."""

import math

import numpy as np

from jaxckpt.arrays.lazy import MemoryArray
from jaxckpt.arrays.placement import Placement
from jaxckpt.format import manifest, names
from jaxckpt.format.contents import encode_common
from jaxckpt.format.index import WrittenFile
from jaxckpt.saving.describe import ArrayLeaf
from jaxckpt.saving.plan import Planner, fewer_writers
from jaxckpt.saving.writing import HostWriter

DEVICES = 4


def leaves_on(hosts, count=1000):
    """Sharded by rows, by columns, both ways with replicas, and replicated. Four devices a host."""
    devices = hosts * DEVICES
    each_once = tuple((device // DEVICES,) for device in range(devices))
    in_two_halves = tuple((n // DEVICES, n // DEVICES + hosts // 2) for n in range(devices // 2))
    kinds = [
        ("sharded", Placement((devices, 1), each_once)),
        ("sharded", Placement((1, devices), each_once)),
        ("sharded", Placement((devices // 8, 4), in_two_halves)),
        ("replicated", Placement((1, 1), (tuple(range(hosts)),))),
    ]
    leaves = []
    for number in range(count):
        reach, placement = kinds[number % len(kinds)]
        shape = (4096, 4096 * (1 + number % 3))
        array = MemoryArray(shape, np.dtype("f4"), "jax", values=np.empty(0))
        leaves.append(ArrayLeaf(f"layer{number // 10}/w{number % 10}", array, reach, placement))
    return leaves


def plan_of(leaves, planner):
    """All that one host works out for a save, once it has described the state."""
    writers = fewer_writers(dict(enumerate(leaves)))
    return planner.plan(leaves, list(writers.values()), math.inf)


def manifest_size(hosts):
    leaves, token = leaves_on(hosts), names.new_token()
    plan = plan_of(leaves, Planner(1, gather=False))
    files = [
        WrittenFile(
            file, 4096, "0" * 32, [["0" * 32] * -(-t.size // t.block) for t in file.tensors]
        )
        for file in plan.batches[0].fitting
    ]
    entry = HostWriter(lambda *_: None, token, 1, None, print).write_index(
        files, None, is_alone=False
    )
    grids = {leaf.array: each for leaf, each in zip(leaves, enumerate(plan.grids), strict=True)}
    contents = encode_common({leaf.name: leaf.array for leaf in leaves}, [], grids)
    labels = manifest.Manifest(token=token, step=1, saved_at=0, hosts=hosts)
    return len(
        manifest.dumps(labels.holding({"objects": None, "writers": [entry] * hosts, **contents}))
    )
