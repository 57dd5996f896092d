"""A loop that is fed by other processes: `python -m tests.guarantees.loader_job KIND FOLDER`."""

import concurrent.futures
import multiprocessing
import signal
import sys
import time

BATCHES = 10_000


def batch_at(number):
    time.sleep(0.02)
    return number


def ignore_signals(*_):
    """The manual's remedy for workers that are spawned."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


class Batches:
    def __len__(self):
        return BATCHES

    def __getitem__(self, number):
        return batch_at(number)


def batches(kind):
    method, _, library = kind.partition(" ")
    context = multiprocessing.get_context(method)
    remedy = ignore_signals if method == "spawn" else None
    if kind == "spawn pool":
        context.Process.terminate = context.Process.kill
    if library == "pool":
        return context.Pool(2, remedy).imap(batch_at, range(BATCHES))
    if library == "executor":
        executor = concurrent.futures.ProcessPoolExecutor(2, context, remedy)
        return executor.map(batch_at, range(BATCHES))
    if library == "torch":
        import torch

        return torch.utils.data.DataLoader(
            Batches(), None, num_workers=2, multiprocessing_context=context, worker_init_fn=remedy
        )
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    data = grain.MapDataset.source(Batches()).to_iter_dataset(grain.ReadOptions(0, 0))
    return data.mp_prefetch(grain.MultiprocessingOptions(num_workers=1), worker_init_fn=remedy)


def main(kind, folder, when="inside"):
    import jaxckpt

    checkpointer = jaxckpt.Checkpointer(folder, every_secs=300)
    data = iter(batches(kind)) if when == "before" else None
    with checkpointer:
        for step, batch in enumerate(data or batches(kind), 1):
            if step == 5:
                print("training", flush=True)
            # Longer than the loader can have prefetched, so that it is needed after the signal.
            if step % 20 == 0:
                checkpointer.maybe_save(step, {"batch": int(batch)})


if __name__ == "__main__":
    main(*sys.argv[1:])
