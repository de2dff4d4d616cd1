"""The ambient state that a program runs under: generators, default device and validation."""

import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy
import torch

Device = str | torch.device | None


def resolve_device(device: Device) -> torch.device:
    """The device that was asked for, with its index; the CPU for ``None``."""
    try:
        return torch.empty(0, device=device or "cpu").device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device {device!r} cannot be used here: {error}") from error


def default_device(device: torch.device) -> AbstractContextManager[Any]:
    """Make user code such as ``dist.Uniform(6.0, 12.0)`` build its tensors on ``device``."""
    # The mode taxes every torch call, so it is entered only where it changes something.
    return nullcontext() if torch.empty(0).device == device else device


def as_tensor(value: Any, device: torch.device) -> torch.Tensor:
    """A user's observation. Tensors keep their type; other numbers get torch's default float."""
    if isinstance(value, torch.Tensor):
        return value.to(device)
    return torch.tensor(numpy.array(value), dtype=torch.get_default_dtype(), device=device)


def derive_seed(*parts: object) -> int:
    """A seed that depends on ``parts`` alone, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Run on generators seeded with ``seed``, and leave the caller's as they were.

    With ``None`` the caller's generators are used, so ``pyro.set_rng_seed`` works as usual.
    """
    if seed is None:
        yield
        return
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(int(seed))
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(int(seed))
        yield
