"""Flax's decode caches and sown values, which a model may have at one time and lack at another."""

from jaxckpt.tree.flatten import Flat
from jaxckpt.tree.keys import BOXED, join

_OF_ATTENTION = ("cached_key", "cached_value", "cache_index")
_LINEN_COLLECTION = "cache"


def cache_names(flat: Flat) -> set[str]:
    """Of subtrees, in a live tree or a stored one."""
    found = {branch.name for branch in flat.branches if branch.level.is_cache}
    found |= {join(branch.name, key) for branch, notes in flat.noted for key in notes.caches}
    # Linen, earlier releases and other tools mark none, but Flax's own names give them away.
    paths = [leaf.name.removesuffix(f"/{BOXED}") for leaf in flat.leaves if "cache" in leaf.name]
    names = set(paths)
    layers = set()
    for path in paths:
        parent, _, last = path.rpartition("/")
        if last not in _OF_ATTENTION:
            continue
        if _LINEN_COLLECTION in parent.split("/"):
            layers.add(parent)
        elif all(join(parent, each) in names for each in _OF_ATTENTION):
            found.add(path)
    return found | {path for path in paths if path.rpartition("/")[0] in layers}
