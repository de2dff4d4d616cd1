"""Agents in video: ``discover``, ``train``, ``load``, ``record`` and ``evaluate``.

They are imported when first used, so that the command line starts quickly.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "discover": "discovery",
    "evaluate": "evaluation",
    "load": "training",
    "record": "episodes",
    "train": "training",
}
__all__ = ["discover", "evaluate", "load", "record", "train"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
