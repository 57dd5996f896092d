"""The rules for objects that are restored in place."""

import dataclasses
import logging
from typing import Any

from jaxckpt.arrays.kinds import describe, is_same_type
from jaxckpt.arrays.lazy import LazyArray
from jaxckpt.arrays.naming import summary
from jaxckpt.devices.programs import apart_from_the_callers
from jaxckpt.errors import MismatchError
from jaxckpt.restoring.targets import cast_hint
from jaxckpt.text import shown
from jaxckpt.tree.holders import REF, Holder

logger = logging.getLogger("jaxckpt")


@dataclasses.dataclass
class Update:
    name: str
    owner: Any
    holder: Holder
    state: Any


def serves_as_template(
    holder: Holder, current: dict[str, Any], saved: dict[str, Any], strict: bool
) -> bool:
    """Whether an object's present leaves can be the template, which keeps its state's classes.

    If not, the object gets its state in the form in which it was saved.
    """
    if holder.fixed == "names":
        return True
    if saved.keys() != current.keys():
        is_model = holder.fixed == "shapes" and all(describe(each) for each in current.values())
        return not strict and is_model and bool(current.keys() & saved.keys())
    for name, value in saved.items():
        wanted = describe(current[name])
        if isinstance(value, LazyArray):
            if not wanted or not (
                is_same_type(value, wanted) or (holder.fixed == "shapes" and wanted.nbytes)
            ):
                return False
        elif wanted or (current[name] is None and value is not None):
            return False
    return True


def shape_differences(
    holder: Holder, current: dict[str, Any], saved: dict[str, Any]
) -> list[tuple[str, str]]:
    """An empty array may have grown since; any other in a `state_dict` must keep its shape."""
    pairs = ((name, value, describe(current.get(name))) for name, value in saved.items())
    return [
        (name, f"saved {summary(value)}, template {summary(wanted)}")
        for name, value, wanted in pairs
        if holder.fixed == "shapes"
        and isinstance(value, LazyArray)
        and wanted
        and wanted.nbytes
        and wanted.shape != value.shape
    ]


def apply(updates: list[Update], where: object) -> None:
    """Gives objects their new state: all of them, or if one refuses, none."""
    undo = []
    refs = [update for update in updates if update.holder is REF]
    for update in refs:
        if update.state.dtype != update.owner.dtype:
            raise MismatchError(
                f"{shown(update.name)} is a Ref of {update.owner.dtype}, which cannot become "
                f"{update.state.dtype} as in {where}. Give the Ref the saved dtype"
                f"{cast_hint(update.state.dtype, update.owner.dtype)}."
            )
    for update in (update for update in updates if update.holder is not REF):
        try:
            undo.append((update, update.holder.get(update.owner)))
            update.holder.set(update.owner, update.state)
        except Exception as error:
            for earlier, state in reversed(undo):
                try:
                    earlier.holder.set(earlier.owner, state)
                except Exception as second:
                    if repr(second) != repr(error):  # Else it takes no state at all.
                        logger.exception("Could not put %s back as it was.", shown(earlier.name))
            raise MismatchError(
                f"{shown(update.name)} refuses its state from {where}: {error!r}"
            ) from error
    for update in refs:  # Last, as a write gives up the old array, and so cannot be undone.
        with apart_from_the_callers():
            REF.set(update.owner, update.state)
