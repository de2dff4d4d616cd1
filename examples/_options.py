"""The options that every example takes."""

import argparse
from pathlib import Path


def parse(description, **extra):
    """``extra`` maps further options to their help. Each takes a path."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("out"), help="(default: out)")
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    for name, text in extra.items():
        parser.add_argument(f"--{name}", type=Path, help=text)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    return options
