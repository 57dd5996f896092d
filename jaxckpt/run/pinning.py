"""Pins a run's steps by their numbers."""

from jaxckpt.errors import NotFoundError
from jaxckpt.format import pins, writer_claim
from jaxckpt.run import listing
from jaxckpt.storage import Location


def pin(run: Location, step: int) -> None:
    try:
        pins.pin(listing.step_location(run, step))
    except NotFoundError:
        raise _no_such_step("pin", run, step) from None


def unpin(run: Location, step: int) -> bool:
    """Says whether it was pinned."""
    was_pinned = pins.unpin(listing.step_location(run, step))
    if was_pinned:
        writer_claim.note_unpinned(run, step)
    elif not listing.is_committed(run, step):
        raise _no_such_step("unpin", run, step)
    return was_pinned


def _no_such_step(action: str, run: Location, step: int) -> NotFoundError:
    steps = listing.committed_steps(run)
    return NotFoundError(f"Cannot {action} step {step} of {run}: its steps are {steps[-10:]}.")
