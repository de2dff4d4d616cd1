"""The progress bar that every long computation shows."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

from tqdm import tqdm

DELAY = 2.0  #: seconds before a bar appears


def bar(total: float | None, label: str) -> tqdm:
    """A bar on stderr that appears only once the work proves slow, and leaves nothing behind."""
    counts = "{n:.0f}" if total is None else "{percentage:3.0f}%|{bar}|"
    layout = "{desc}: " + counts + " {elapsed}{postfix}"
    return tqdm(
        total=total,
        desc=label,
        file=sys.stderr,
        delay=DELAY,
        leave=False,
        miniters=0,
        bar_format=layout,
    )


@contextmanager
def ticking(total: float | None, label: str) -> Iterator[tqdm]:
    """A :func:`bar` that shows and keeps time even while one step of the work takes long."""
    done = Event()

    def tick() -> None:
        while not done.wait(DELAY / 2):
            shown.update(0)

    with bar(total, label) as shown:
        clock = Thread(target=tick, daemon=True)
        clock.start()
        try:
            yield shown
        finally:
            done.set()
            clock.join()
