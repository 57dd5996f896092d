"""`jaxckpt rewind`: sets a run's later steps aside."""

import argparse

from jaxckpt.cli import sources
from jaxckpt.cli.terminal import BAD_INPUT, Report, confirmed
from jaxckpt.errors import ConflictError
from jaxckpt.run.writer import RunWriter, steps_after
from jaxckpt.text import counted


def run(args: argparse.Namespace) -> Report:
    folder = sources.place(args, args.directory)
    sources.own_steps(folder)
    with sources.opened(folder, args.step) as checkpoint:
        sources.read_every_byte(checkpoint)
    step = checkpoint.step
    assert step is not None
    later = steps_after(folder, step)
    data = {"path": str(folder), "step": step, "set_aside": later, "done": False}
    if not later:
        return Report(data, [f"Step {step} is already the newest in {folder}."])
    what = f"{counted(len(later), 'step')} of {folder}: {', '.join(map(str, later))}."
    if not (args.yes or confirmed(f"Rewind to step {step}?", [f"This sets aside {what}"])):
        lines = [f"This would set aside {what}", "Nothing was changed. To act, pass --yes."]
        return Report(data, lines, BAD_INPUT)
    if steps_after(folder, step) != later:
        raise ConflictError(f"A job has saved in {folder} meanwhile. Stop it, and then rewind.")
    RunWriter(folder, keep=None).rewind(step)
    lines = [
        f"Set aside {what}",
        f"The run goes on from step {step}. Their files stay until `jaxckpt prune` deletes them.",
    ]
    return Report(data | {"done": True}, lines)
