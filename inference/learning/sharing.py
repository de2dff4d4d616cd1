"""Fewer threads while other programs are using the cores.

Torch's threads wait for one another after every operation. Once one has lost its core they all
stall, and training is tens of times slower than it would be on a single thread.
"""

from time import monotonic, thread_time
from typing import Any

import torch

_WINDOW = 0.5  # seconds
_BUSY = 0.8  # of a window: the leading thread runs for nearly all of one, unless it loses its core
_CALM_WINDOWS = 20  # before twice as many threads are tried, which may waste one


class Sharing:
    """Call it after each step. An idle machine keeps its threads, and any has them afterwards."""

    def __init__(self, wanted: bool) -> None:
        self.most = self.threads = torch.get_num_threads() if wanted else 1
        self.calm, self.start = 0, (monotonic(), thread_time())

    def __enter__(self) -> "Sharing":
        return self

    def __call__(self) -> None:
        if self.most == 1 or (passed := monotonic() - self.start[0]) < _WINDOW:
            return
        if thread_time() - self.start[1] < _BUSY * passed:
            self._use(max(self.threads // 2, 1))
        elif (self.calm + 1) % _CALM_WINDOWS == 0:
            self._use(min(2 * self.threads, self.most))
        else:
            self.calm += 1
        self.start = monotonic(), thread_time()

    def _use(self, threads: int) -> None:
        if threads != self.threads:
            torch.set_num_threads(threads)
        self.threads, self.calm = threads, 0

    def __exit__(self, *_: Any) -> None:
        self._use(self.most)
