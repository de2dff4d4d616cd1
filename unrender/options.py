"""Options that several commands share."""

import argparse
import math
from collections.abc import Callable


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], float]:
    """An option's ``type``: an ``int`` or a ``float`` from ``low`` to ``high``."""

    def parse(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            limits = f"at least {low}" if high == math.inf else f"from {low} to {high:,}"
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse's word for it when the text is no number at all
    return parse


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """Add ``--seed`` and ``--device``. The command gets a ``torch.device``, given or not."""
    parser.add_argument("--seed", type=number(int, 0, 2**63), default=0, help="(default: 0)")
    parser.add_argument("--device", help="cpu, cuda, cuda:1, ... (default: a GPU if there is one)")


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    text = "compute afresh, and replace this command's earlier results"
    parser.add_argument("--overwrite", action="store_true", help=text)
