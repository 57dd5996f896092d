"""A loop that is fed by other processes: `python -m tests.guarantees.loader_job FOLDER LOADER...`.

A loader is a start method, a library and, if it starts before the `Checkpointer` opens, "before".
"""

import argparse
import concurrent.futures
import multiprocessing
import signal
import time

BATCHES = 10_000  # So many that no test can wait for them all.


def batch_at(number):
    """A batch is the time at which it was made."""
    time.sleep(0.1)
    return time.monotonic()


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


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("loaders", nargs="+", type=str.split)
    parser.add_argument("--last_step_secs", type=float, default=0.3)
    parser.add_argument("--coordinator_address")
    parser.add_argument("--num_processes", type=int)
    parser.add_argument("--process_id", type=int)
    args = parser.parse_args()

    import jax

    import jaxckpt

    if args.coordinator_address:
        place = (args.coordinator_address, args.num_processes, args.process_id)
        jax.distributed.initialize(*place, cluster_detection_method="deactivate")
    streams = [batches(*each[:2]) for each in args.loaders if "before" in each]
    with jaxckpt.Checkpointer(args.folder) as ckpt:
        streams += [batches(*each) for each in args.loaders if "before" not in each]
        for stream in streams:
            next(stream)
        print("training", flush=True)
        while not ckpt.preempted():
            time.sleep(0.02)
        # Only workers that outlive the signal lead to a save: prefetched batches will not do.
        fresh_after = time.monotonic() + args.last_step_secs
        for stream in streams:
            while float(next(stream)) < fresh_after:
                pass
        ckpt.maybe_save(1, {"streams": len(streams)})


if __name__ == "__main__":
    main()
