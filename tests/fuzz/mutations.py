"""Changes that keep an input's syntax, and so reach further than changes of random bytes."""

import json
import pickle
import pickletools
import random
import warnings

ODD_VALUES = [
    *(None, True, 0, -1, 1, 2, 7, 2**31, 2**63, 10**30, 10**400, 0.5, 1e308),
    *("", "a", "..", "/", "a/b", "../a", "\0", "\ud800", "0", "²"),
    *([], [[]], [0], [2**40, 2**40], [0, 2**62], {}, {"a": 1}),
]
_ODD_OPCODES = [
    *(pickle.dumps(value, 2)[2:-1] for value in [*ODD_VALUES, (), (1,), b"", b"abcd"]),
    *(b"(", b"t", b"R", b"b", b"0", b"2", b"a", b"s", b"u", b"e", b"\x81", b"\x85", b"Q"),
]


def mutate(data, max_size, seed, mutate_bytes):
    """The first byte of an input picks its target, and stays."""
    rng, target, body = random.Random(seed), data[:1], data[1:]
    changed = None
    if rng.random() < 0.75:
        changed = _in_json(body, rng) if body[:1] == b"{" else _in_pickle(body, rng)
    if changed is None:
        changed = mutate_bytes(body or b"\0", max(1, max_size - 1))
    return (target + changed)[:max_size]


def _in_json(data, rng):
    try:
        document = json.loads(data)
        places = list(_places(document))
        if not places:
            return None
        container, key = rng.choice(places)
        other, other_key = rng.choice(places)
        copy = json.loads(json.dumps(other[other_key]))
        if rng.random() < 0.15:
            del container[key]
        else:
            container[key] = copy if rng.random() < 0.4 else rng.choice(ODD_VALUES)
        return json.dumps(document, separators=(",", ":")).encode()
    except (ValueError, RecursionError):
        return None


def _places(node):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _places(node[key])


def _in_pickle(data, rng):
    try:
        with warnings.catch_warnings(action="ignore"):
            opcodes = list(pickletools.genops(data))
    except (ValueError, OverflowError):
        return None
    # Replacing one value by another keeps the stack in balance.
    values = [n for n, (op, _, _) in enumerate(opcodes) if op.stack_after and not op.stack_before]
    if not values:
        return None
    starts = [position for _, _, position in opcodes] + [len(data)]
    at = rng.choice(values) if rng.random() < 0.85 else rng.randrange(len(opcodes))
    other = rng.choice(values)
    choices = [
        data[starts[other] : starts[other + 1]],
        b"h" + bytes([rng.randrange(min(at, 255) + 1)]),
    ]
    new = rng.choice([*choices, rng.choice(_ODD_OPCODES)])
    changed = data[: starts[at]] + new + data[starts[at + 1] :]
    # A frame would give a shorter pickle away as cut off.
    return changed[:2] + changed[11:] if changed[2:3] == pickle.FRAME else changed
