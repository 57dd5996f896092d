"""The state of NumPy's generators, with the `SeedSequence` from which they spawn children."""

from typing import Any

import numpy as np

_SEEDS = "seed_sequence"


def seeds_state(seeds: np.random.SeedSequence) -> dict[str, Any]:
    """Returns the arguments that make the sequence again, as plain numbers."""
    return {
        "entropy": np.asarray(seeds.entropy, object).tolist(),
        "spawn_key": [int(each) for each in seeds.spawn_key],
        "pool_size": seeds.pool_size,
        "n_children_spawned": seeds.n_children_spawned,
    }


def set_seeds_state(seeds: Any, state: dict[str, Any]) -> None:
    seeds.__init__(**state)  # Its attributes are read-only.


def state_of(bits: Any) -> dict[str, Any]:
    state = dict(bits.state)
    if isinstance(bits.seed_seq, np.random.SeedSequence):
        state[_SEEDS] = seeds_state(bits.seed_seq)
    return state


def set_state(bits: Any, state: dict[str, Any]) -> None:
    """A state from an earlier format has no sequence, and the generator keeps its own."""
    state = dict(state)
    arguments = state.pop(_SEEDS, None)
    bits.state = state  # First, as it refuses the state of another algorithm.
    if arguments is None:
        return
    seeds = np.random.SeedSequence(**arguments)
    if np.lib.NumpyVersion(np.__version__) >= "2.0.0":
        bits.__setstate__((state, seeds))
    else:  # NumPy 1 takes a sequence only as it seeds.
        bits.__init__(seeds)
        bits.state = state
