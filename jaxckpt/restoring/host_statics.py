"""Chooses this host's static values, where those of the hosts that saved were not the same."""

from typing import Any

from jaxckpt.cluster import job_size
from jaxckpt.format.checkpoint import Checkpoint
from jaxckpt.restoring.options import Remedies
from jaxckpt.tree import static_values
from jaxckpt.tree.keys import join
from jaxckpt.tree.named_values import LoadedClasses
from jaxckpt.tree.provenance import Provenance


def own_provenance(checkpoint: Checkpoint, remedies: Remedies) -> tuple[Provenance, list[str]]:
    """Also returns the names of the trained values for which `on_resize` is needed, and not given.

    As with leaves, a load takes the first host's values, and so do floats and text after a resize.
    """
    hosts = Provenance.of_each_host(checkpoint.provenance, checkpoint.location)
    host, count = job_size()
    if len(hosts) == 1:
        return hosts[0], []
    if len(hosts) == count and remedies.lineage is not None:
        return hosts[host], []
    own, unresolved = hosts[0], []
    own.changed = set().union(*(each.changed for each in hosts))
    for owner, statics in own.statics.items():
        kept = own.statics[owner] = dict(statics)
        for attribute, first in statics.items():
            saved = [each.statics.get(owner, {}).get(attribute, first) for each in hosts]
            if all(static_values.is_same(first, each) for each in saved):
                continue
            name, on_resize = join(owner, attribute), remedies.on_resize
            trained = {each for each in own.changed if f"{each}/".startswith(f"{name}/")}
            if trained and (type(first) in (float, str) or on_resize == "first"):
                continue
            if not trained or on_resize == "reset":  # Each host's template has its own.
                del kept[attribute]
                own.changed -= trained
            elif callable(on_resize):
                kept[attribute] = _encoded(attribute, on_resize(_decoded(saved)))
            elif remedies.is_resuming:
                unresolved.append(name)
    return own, unresolved


def _decoded(saved: list[Any]) -> list[Any]:
    """A value that needs a template, such as a generator, stays in its stored form."""
    decoder, values = static_values.Decoder(LoadedClasses()), []
    for stored in saved:
        try:
            values.append(decoder.decode(stored))
        except static_values.CannotDecode:
            values.append(stored)
    return values


def _encoded(attribute: str, value: Any) -> Any:
    if static_values.tag_of(value) is not None:
        return value
    stored = static_values.Encoder(static_values.LARGE).encode(attribute, value)
    if stored is static_values.UNSTORABLE:
        raise TypeError(f"on_resize returned a {type(value).__name__} for {attribute}.")
    return stored
