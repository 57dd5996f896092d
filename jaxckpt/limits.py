"""What a checkpoint may hold. A save refuses what a load would refuse."""

MAX_MANIFEST_BYTES = 512 << 20
"""The description of a checkpoint, without its arrays."""
MAX_DEPTH = 100
"""Containers inside containers."""
MAX_LEAVES = 4_000_000
"""Leaves and containers together."""
MAX_NAME_BYTES = 1 << 30
"""The names of all leaves together. A long key counts once for each leaf below it."""
MAX_FORWARDED_BYTES = 128 << 20
"""The `PerHost` values of a host that cannot write to the folder. They travel as messages."""
