"""Which files a command that trains may replace."""

from pathlib import Path
from typing import Any

from guides import storage


def replaceable(path: Path, *kinds: str) -> dict[str, Any] | None:
    """The header of our own file of one of these kinds, or ``None`` if nothing is there.

    Any other file is refused, which covers the command's inputs.
    """
    if not path.exists():
        return None
    for kind in kinds:
        try:
            return storage.load(path, kind)[1]
        except ValueError:
            continue
    raise ValueError(
        f"{path} is no {kinds[0]} that unrender wrote, so it is never replaced. "
        "Move it away, or choose another --out."
    )
