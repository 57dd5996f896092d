"""Runs tasks on a few threads.

`concurrent.futures` refuses work once the main thread has ended, which is just when the last save
of a program that never calls `close` is written.
"""

import os
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
IO_THREADS = max(4, min(CORES, 8))


def as_finished(
    work: Callable[[Task], Result], tasks: Sequence[Task], threads: int = IO_THREADS
) -> Generator[Result, None, None]:
    """Yields `work(task)` in the order of finishing. No thread outlives the generator."""
    remaining = iter(tasks)
    stop = threading.Event()
    finished: queue.SimpleQueue[tuple[Result] | BaseException] = queue.SimpleQueue()

    def drain() -> None:
        try:
            for task in remaining:
                if stop.is_set():
                    return
                finished.put((work(task),))
        except BaseException as error:
            stop.set()
            finished.put(error)

    workers = _start(drain, count) if (count := min(threads, len(tasks))) > 1 else []
    if not workers:
        yield from map(work, tasks)
        return
    try:
        for _ in tasks:
            outcome = finished.get()
            if isinstance(outcome, BaseException):
                raise outcome
            yield outcome[0]
    finally:
        stop.set()
        for worker in workers:
            worker.join()


def run_all(
    work: Callable[[Task], Result], tasks: Sequence[Task], threads: int = IO_THREADS
) -> list[Result]:
    """Returns `work(task)` for each task, in the order of the tasks."""
    numbered = as_finished(lambda index: (index, work(tasks[index])), range(len(tasks)), threads)
    results = dict(numbered)
    return [results[index] for index in range(len(tasks))]


def one_ahead(
    work: Callable[[Task], Result], tasks: Sequence[Task]
) -> Generator[Result, None, None]:
    """Yields `work(task)` in order, and has a thread do the next one meanwhile."""
    finished: queue.SimpleQueue[tuple[Result] | BaseException] = queue.SimpleQueue()

    def begin(task: Task) -> list[threading.Thread]:
        def run() -> None:
            try:
                finished.put((work(task),))
            except BaseException as error:
                finished.put(error)

        if not (started := _start(run, 1)):
            run()
        return started

    running = begin(tasks[0]) if tasks else []
    try:
        for number in range(1, len(tasks) + 1):
            outcome = finished.get()
            if isinstance(outcome, BaseException):
                raise outcome
            running = begin(tasks[number]) if number < len(tasks) else running
            yield outcome[0]
    finally:
        for thread in running:
            thread.join()


def threads_within(memory: int | None, each: int, most: int = IO_THREADS) -> int:
    """How many threads fit into `memory`, if each holds that many bytes. At least one."""
    return most if memory is None else max(1, min(most, memory // max(each, 1)))


def _start(target: Callable[[], None], count: int) -> list[threading.Thread]:
    started = []
    for _ in range(count):
        thread = threading.Thread(target=target, name="jaxckpt-io", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Some Pythons start no thread while the program is ending.
            break
        started.append(thread)
    return started
