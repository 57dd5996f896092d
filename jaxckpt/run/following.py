"""Finds the steps of a run that are new since the last look."""

from jaxckpt.run import listing
from jaxckpt.storage import Location


class NewSteps:
    """Goes by tokens, not numbers: after a rewind, a step number comes again with other values."""

    def __init__(self, run: Location, after: int | None) -> None:
        self._run = run
        self._after = -1 if after is None else after
        self._seen: dict[int, str] = {}

    def look(self) -> list[tuple[int, str]]:
        """The new steps and their tokens, oldest first."""
        new = []
        for step in reversed(listing.step_entries(self._run)):
            if (token := listing.token_of(self._run, step)) is None:
                continue
            # A rewind takes the newest steps first, so nothing changes below one that has not.
            if self._seen.get(step) == token:
                break
            new.append((step, token))
        new.reverse()
        if new and new[0][0] <= max(self._seen, default=-1):  # The run went back.
            self._after = min(self._after, new[0][0] - 1)
            self._seen = {step: token for step, token in self._seen.items() if step < new[0][0]}
        self._seen.update(each for each in new if each[0] <= self._after)
        return [each for each in new if each[0] > self._after]

    def mark_seen(self, step: int, token: str) -> None:
        self._seen[step] = token
