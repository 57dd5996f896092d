"""Tries whether all hosts write to one folder: each must see host 0's file, and host 0 theirs."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxckpt.cluster import Cluster
from jaxckpt.errors import CheckpointError
from jaxckpt.format import names
from jaxckpt.format.attempt import Attempt
from jaxckpt.format.removal import delete_payload


class Trouble(NamedTuple):
    """Why one host cannot write into the step's folder. It travels as JSON."""

    message: str
    is_refusal: bool = False
    """The storage gave an error. Otherwise the host sees another folder than host 0 does."""


def why_not_shared(cluster: Cluster, attempt: Attempt, patience: float) -> Trouble | None:
    """None if every host can write into the step's folder. The answer is the same on all."""
    folder = attempt.folder
    probes = [folder / names.probe_file(attempt.token, host) for host in range(cluster.count)]

    def soon(is_true: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + patience
        while not (found := is_true()) and time.monotonic() < deadline:
            time.sleep(0.1)
            folder.parent.entries()  # Listing refreshes what NFS has cached.
            folder.entries()
        return found

    def mark() -> None:
        attempt.begin()
        probes[0].write([b"\n"], 1)

    def answer() -> Trouble | None:
        try:
            if cluster.index and not soon(lambda: probes[0].size() is not None):
                return Trouble(
                    f"In {folder.parent}, it does not see what host 0 writes. That is another "
                    "path than host 0's, or a disk that they do not share."
                )
            if cluster.index:
                probes[cluster.index].write([b"\n"], 1)
        except CheckpointError as error:
            return Trouble(str(error), is_refusal=True)
        return None

    def unseen() -> list[int]:
        present = {entry.name for entry in folder.entries()}
        return [host for host, probe in enumerate(probes) if probe.name not in present]

    def judge(answers: list[Any]) -> Trouble | None:
        troubles = [answer and Trouble(*answer) for answer in answers]
        if not any(troubles) and not soon(lambda: not unseen()):
            troubles[max(unseen(), default=0)] = Trouble(
                f"Host 0 does not see what it writes to {folder.parent}."
            )
        with contextlib.suppress(CheckpointError):
            ours = {probe.name for probe in probes}
            delete_payload(folder, [entry for entry in folder.entries() if entry.name in ours])
        for host, trouble in enumerate(troubles):
            if trouble:
                message = f"host {host} cannot write to host 0's folder. {trouble.message}"
                return Trouble(message, trouble.is_refusal)
        return None

    cluster.from_host_0("mark the folder", mark)
    trouble = cluster.together("try the folder", answer, judge)
    return None if trouble is None else Trouble(*trouble)
