"""The ``unrender`` command. Heavy imports wait until a command runs, so ``--help`` is instant."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from unrender import __version__


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """Add ``--seed`` and ``--device``. :func:`main` fills in the device that was left out."""
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    parser.add_argument("--device", help="cpu, cuda, cuda:1, ... (default: a GPU if there is one)")


def build_parser() -> argparse.ArgumentParser:
    """Each command sets ``run``: a function of the parsed options that returns an exit code."""
    parser = argparse.ArgumentParser(
        prog="unrender", description="Turn pixels back into their causes, with honest uncertainty."
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_subparsers(required=True, metavar="COMMAND")
    return parser


@contextmanager
def _machine(options: argparse.Namespace) -> Iterator[None]:
    """Choose the device, and join the other processes when started by ``torchrun``."""
    if "device" not in options:
        yield
        return
    import torch

    from programs.context import resolve_device

    if options.device is None and torch.cuda.is_available():
        options.device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    options.device = resolve_device(options.device)
    if options.device.type == "cuda":
        torch.cuda.set_device(options.device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    torch.distributed.init_process_group("nccl" if options.device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    try:
        with _machine(options):
            return int(options.run(options) or 0)
    except (ValueError, OSError) as error:
        print(f"unrender: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("unrender: interrupted; run the same command to continue", file=sys.stderr)
        return 130
