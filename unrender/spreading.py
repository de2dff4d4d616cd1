"""Spreads independent tasks over this machine's cores, or over the processes of ``torchrun``.

The order of a threaded sum, and so its rounding, depends on the number of threads. That number
therefore follows from the whole job, and not from how much is left or how it is spread.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as distributed

from inference.learning.training import rank_and_size

Task = TypeVar("Task")
Result = TypeVar("Result")

_MOST_JOBS = 8  # by default, which bounds the memory on a large machine


def default_jobs(device: torch.device) -> int:
    if device.type != "cpu":
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_JOBS)


def threads_for(tasks: int) -> int:
    """Each task's share of torch's threads, in a job of so many tasks."""
    return max(torch.get_num_threads() // min(tasks, _MOST_JOBS), 1)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def spread(
    work: Callable[[Task], Result], tasks: Sequence[Task], jobs: int, threads: int = 1
) -> Generator[Result, None, None]:
    """``map(work, tasks)``, in ``jobs`` processes. ``work`` and the tasks must be picklable.

    Under ``torchrun``, rank 0 calls this while the others call :func:`serve`.
    """
    if rank_and_size()[1] > 1:
        yield from _over_ranks(work, tasks)
    elif min(jobs, len(tasks)) > 1:
        yield from _over_cores(work, tasks, min(jobs, len(tasks)), threads)
    else:
        with _threads(threads):
            yield from map(work, tasks)


def from_first(value: Any) -> Any:
    """Rank 0's ``value``, in each process of ``torchrun``."""
    message = [value]
    if rank_and_size()[1] > 1:
        distributed.broadcast_object_list(message, 0)
    return message[0]


def serve(work: Callable[[Any], Any]) -> None:
    """Do this rank's share of the tasks that rank 0 spreads."""
    deque(_over_ranks(work, []), maxlen=0)


def _over_ranks(work: Callable[[Task], Result], tasks: Sequence[Task]) -> Iterator[Result]:
    rank, size = rank_and_size()
    tasks = from_first(tasks)
    with _threads(1):
        for start in range(0, len(tasks), size):
            mine = [work(task) for task in tasks[start : start + size][rank : rank + 1]]
            shares: list[Any] = [[] for _ in range(size)]
            distributed.gather_object(mine, shares if rank == 0 else None, 0)
            yield from (result for share in shares for result in share)


def _over_cores(
    work: Callable[[Task], Result], tasks: Sequence[Task], jobs: int, threads: int
) -> Iterator[Result]:
    # A forked worker starts with torch and the program already loaded, which saves seconds.
    # But neither CUDA nor OpenMP's threads survive a fork.
    forks = sys.platform == "linux" and threads == 1 and not torch.cuda.is_initialized()
    context = multiprocessing.get_context("fork" if forks else "spawn")
    pool = ProcessPoolExecutor(jobs, context, _start_worker, (threads,))
    try:
        yield from pool.map(work, tasks)
    except BrokenProcessPool as error:
        raise OSError("a worker was killed, perhaps for want of memory; try --jobs 1") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(threads: int) -> None:
    def die_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=die_with_parent, daemon=True).start()
