"""The ``unrender`` command. Heavy imports wait until a command runs, so ``--help`` is instant."""

import argparse
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from unrender import __version__
from unrender.agents import commands as agent_commands
from unrender.scenes import commands as scene_commands


def build_parser() -> argparse.ArgumentParser:
    """Each command sets ``run``: a function of the parsed options that returns an exit code."""
    parser = argparse.ArgumentParser(
        prog="unrender", description="Turn pixels back into their causes, with honest uncertainty."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    scene_commands.register(subparsers)
    agent_commands.register(subparsers)
    return parser


def _import_quickly() -> None:
    """Torch's import makes many objects that never die. Not scanning them saves a third of it."""
    if "torch" not in sys.modules:
        gc.disable()
        import_module("inference")
        gc.freeze()
        gc.enable()


def _keep_freed_memory() -> None:
    """By default glibc returns each large tensor's pages, and faults them in for the next one."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # mallopt's names for them
        ctypes.CDLL(None).mallopt(trim_threshold, 2**27)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


@contextmanager
def _machine(options: argparse.Namespace) -> Iterator[None]:
    """Choose the device, and join the other processes when started by ``torchrun``."""
    if "device" not in options:
        yield
        return
    _keep_freed_memory()
    _import_quickly()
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
        how = ", without --overwrite," if getattr(options, "overwrite", False) else ""
        print(f"unrender: interrupted; run the same command{how} to continue", file=sys.stderr)
        return 130
