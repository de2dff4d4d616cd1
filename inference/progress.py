"""The progress bar that every long computation shows."""

import sys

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
