"""A loop that is fed by other processes: `python -m tests.guarantees.loader_job FOLDER LOADER...`.

A loader is a start method, a library and, if it starts before the `Checkpointer` opens, "before".
"""

import concurrent.futures
import multiprocessing
import signal
import sys
import time

BATCHES = 10_000


def batch_at(number):
    time.sleep(0.02)
    return number


def produce(queue):
    for number in range(BATCHES):
        queue.put(batch_at(number))


class Batches:
    def __len__(self):
        return BATCHES

    def __getitem__(self, number):
        return batch_at(number)


def batches(method, library):
    context = multiprocessing.get_context(method)
    if library == "pool":
        # Programs do this so that their workers do not inherit a handler.
        pool = context.Pool(2, signal.signal, (signal.SIGTERM, signal.SIG_DFL))
        return pool.imap(batch_at, range(BATCHES))
    if library == "executor":
        executor = concurrent.futures.ProcessPoolExecutor(2, context)
        futures = [executor.submit(batch_at, number) for number in range(BATCHES)]
        return (future.result() for future in futures)
    if library == "process":
        queue = context.Queue(2)
        context.Process(target=produce, args=(queue,)).start()
        return iter(queue.get, None)
    if library == "torch":
        import torch

        loader = torch.utils.data.DataLoader
        return iter(loader(Batches(), None, num_workers=2, multiprocessing_context=context))
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    data = grain.MapDataset.source(Batches()).to_iter_dataset(grain.ReadOptions(0, 0))
    return iter(data.mp_prefetch(grain.MultiprocessingOptions(num_workers=1)))


def main(folder, *loaders):
    import jaxckpt

    words = [loader.split() for loader in loaders]
    streams = [batches(*each[:2]) for each in words if "before" in each]
    with jaxckpt.Checkpointer(folder, every_secs=300) as ckpt:
        streams += [batches(*each) for each in words if "before" not in each]
        for step, batch in enumerate(zip(*streams, strict=True), 1):
            if step == 5:
                print("training", flush=True)
            # The only state that can be saved is one that needs batches from after the signal.
            if ckpt.preempted():
                break
        for _ in range(20):
            step, batch = step + 1, [next(stream) for stream in streams]
        ckpt.maybe_save(step, {"batches": [int(each) for each in batch]})


if __name__ == "__main__":
    main(*sys.argv[1:])
