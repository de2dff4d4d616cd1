"""Work on other threads, while this one shows progress and waits for Ctrl-C."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from inference import progress
from inference.scenes.kernels.state import INTERRUPTED

T = TypeVar("T")
_POLL = 0.1  # seconds


class _Task(threading.Thread):
    """A daemon, so that an interrupted compilation does not hold up the exit."""

    def __init__(self, work: Callable[[], Any], stop: np.ndarray) -> None:
        super().__init__(daemon=True)
        self.work, self.stop = work, stop
        self.error: BaseException | None = None
        self.start()

    def run(self) -> None:
        try:
            with torch.no_grad():
                self.value = self.work()
        except BaseException as error:
            self.error, self.stop[0] = error, self.stop[0] or INTERRUPTED


class Stopped(Exception):
    """Another thread has failed, or the user has interrupted."""


def _raise_first(tasks: Sequence[_Task]) -> None:
    errors = [task.error for task in tasks if task.error is not None]
    for error in sorted(errors, key=lambda error: isinstance(error, Stopped)):
        raise error


def spread(
    work: Callable[[Any], T], items: Sequence[Any], threads: int, stop: np.ndarray
) -> list[T]:
    """``work`` of each item, on up to so many threads."""
    if min(threads, len(items)) <= 1:
        return [work(item) for item in items]
    results: dict[int, T] = {}
    waiting = iter(list(enumerate(items)))

    def serve() -> None:
        for index, item in waiting:
            results[index] = work(item)

    tasks = [_Task(serve, stop) for _ in range(min(threads, len(items)))]
    for task in tasks:
        task.join()
    _raise_first(tasks)
    return [results[index] for index in range(len(items))]


def watch(work: Callable[[], T], stop: np.ndarray, show: Callable[[], None]) -> T:
    """Do ``work``, whose kernels end soon after ``stop`` is set, and ``show`` progress
    meanwhile."""
    task = _Task(work, stop)
    try:
        task.join(_POLL)
        while task.is_alive():
            show()
            task.join(_POLL)
    except BaseException:
        stop[0] = INTERRUPTED
        raise
    _raise_first([task])
    return task.value


class Meter:
    """A progress bar that is made only once there is something to show."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.bar: Any = None

    def show(self, share: float) -> None:
        if self.bar is None:
            self.bar = progress.bar(1.0, self.label)
        self.bar.update(max(min(share, 1.0) - self.bar.n, 0.0))

    def __enter__(self) -> "Meter":
        return self

    def __exit__(self, *_: Any) -> None:
        if self.bar is not None:
            self.bar.close()
