"""Keeps a data loader's worker processes alive through a signal to the whole job.

Slurm and systemd signal every process, but the loop needs its next batch to reach the last save.

- A **worker** is any process that `multiprocessing` starts after `import jaxckpt`.
- Its **shield** is a signal handler that holds back the signals that a `Checkpointer` watches. It
  is raised only while one is open. A worker with a lowered shield is like any other process.
- Its **slot** is shared memory, in which the parent names those signals.

`parent` sees each worker start, and decides when its shield is raised. `launch` gets the shield
into the new process, `shield` runs there, and `handle` is the parent's view of it.
`wandb_helper` deals with the one common process of a job that can have no shield.
"""

from jaxckpt.cluster.workers.parent import end_all, note_signal, release, shield_from

__all__ = ["end_all", "note_signal", "release", "shield_from"]
