"""Finds and sets the fields of a configuration by their dotted names, such as `model.width`."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict


def leaves(group: Mapping[str, Any] | ConfigDict, prefix: str = "") -> dict[str, Any]:
    """Returns each field by its dotted name. A group with other keys than names is one field."""
    found: dict[str, Any] = {}
    for key, value in group.items():
        if _is_group(value):
            found |= leaves(value, f"{prefix}{key}.")
        else:
            found[f"{prefix}{key}"] = value
    return found


def overlap(name: str, other: str) -> bool:
    """Whether two dotted names are the same, or one is a group that holds the other."""
    return f"{name}.".startswith(f"{other}.") or f"{other}.".startswith(f"{name}.")


def may_have(defaults: ConfigDict, name: str) -> bool:
    """Whether the experiment has this field, or leaves its group open for a file to fill."""
    node = defaults
    for key in name.split("."):
        if node is None or (isinstance(node, ConfigDict) and len(node) == 0):
            return True
        if not isinstance(node, ConfigDict) or key not in node:
            return False
        node = node[key]
    return True


def set_field(config: ConfigDict, name: str, value: Any) -> None:
    """Makes the groups that are missing. A value of the wrong type is a `TypeError`."""
    *groups, key = name.split(".")
    with config.unlocked():
        node = config
        for group in groups:
            if node.get(group) is None:
                node[group] = ConfigDict()
            node = node[group]
        node[key] = value


def _is_group(value: Any) -> bool:
    if not isinstance(value, Mapping | ConfigDict) or len(value) == 0:
        return False
    return all(isinstance(key, str) and "." not in key for key in value)
