"""How long a save of a real NNX model blocks the loop, where the leaves count and not the bytes."""

import jax
from flax import nnx

from benchmarks.measuring import MIB, free_space, interleaved, report, report_costs, size_of, timed
from benchmarks.models import nnx_transformer_with_adam
from benchmarks.peers import JAXCKPT, ORBAX, Jaxckpt, Orbax, OrbaxUncompressed


def transformer(places, rounds):
    objects = nnx_transformer_with_adam(layers=42, width=64)
    size, leaves = size_of(nnx.state(objects)), len(jax.tree.leaves(nnx.state(objects)))
    work = f"an NNX Transformer with Adam, {leaves:,} leaves and {size / MIB:.0f} MiB, disk"

    def trial(peer):
        stepped = jax.tree.map(lambda array: array + 1, nnx.state(objects))
        nnx.update(objects, jax.block_until_ready(stepped))

        def start_save():
            # Orbax takes no modules, so its caller must take their state at each save.
            peer.start_save(objects if peer.name == JAXCKPT else nnx.state(objects))

        blocked = timed(start_save, size)[0]
        peer.wait()
        free_space(peer.folder)
        return {"seconds blocked": blocked}

    kinds = (Jaxckpt, Orbax, OrbaxUncompressed)
    peers = [kind(places.disk / str(number)) for number, kind in enumerate(kinds)]
    results = interleaved({peer.name: lambda peer=peer: trial(peer) for peer in peers}, rounds)
    for peer in peers:
        peer.close()
    report_costs(work, results)
    secs = results["seconds blocked"]
    report(work, "time blocked in save, over Orbax's", secs[JAXCKPT] / secs[ORBAX], "<=", 0.1)
