"""Running a model in float64, whatever types its own tensors have.

In float32 a Poisson count of 1e7 loses tens of nats to rounding, and a time stamp has a spacing of
two minutes. Results go back to the model's own type wherever that type can hold them.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_RESOLUTION = 0.003  #: the rounding that a result may suffer, as a share of its spread
#: These get the tensor itself. A view may be written through, a size is not worth a copy, and
#: ``deepcopy`` would mistake one freed copy for another.
_METHODS = (
    *("__getitem__", "view", "reshape", "flatten", "squeeze", "unsqueeze", "diagonal", "detach"),
    *("t", "transpose", "permute", "narrow", "select", "unbind", "split", "chunk", "expand"),
    *("__len__", "dim", "size", "numel", "stride", "__deepcopy__"),
)
_PROPERTIES = "T", "mT", "data", "shape", "ndim", "device", "requires_grad", "_version"
_UNTOUCHED = {getattr(Tensor, name) for name in _METHODS}
_UNTOUCHED |= {getattr(Tensor, name).__get__ for name in _PROPERTIES}


class _Widen(TorchFunctionMode):
    """Torch refuses a product of matrices of two types, and gives float32 for some other pairs."""

    needed = False  #: whether it has met float32

    def widened(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)([self.widened(each) for each in value])
        if (value.dtype if isinstance(value, Tensor) else value) is not torch.float32:
            return value
        self.needed = True
        return value.double() if isinstance(value, Tensor) else torch.float64

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if fn in _UNTOUCHED:
            return fn(*args, **(kwargs or {}))
        if fn is Tensor.float:
            return args[0].to(self.widened(torch.float32), copy=True)
        wide = [self.widened(each) for each in args]
        if args and wide[0] is not args[0] and _writes(fn):
            return fn(*args, **(kwargs or {}))
        if not kwargs:
            return fn(*wide)
        return fn(*wide, **{k: v if k == "out" else self.widened(v) for k, v in kwargs.items()})


def _writes(fn: Any) -> bool:
    """Whether ``fn`` changes its first argument, for which a copy then cannot stand."""
    name = getattr(fn, "__name__", "")
    return name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))


@contextmanager
def double_precision(widen: bool = True) -> Iterator[_Widen | None]:
    """New tensors are float64. With ``widen``, which doubles the cost of a small operation, each
    takes float32 ones as float64."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Widen() if widen else nullcontext() as mode:
            yield mode
    finally:
        torch.set_default_dtype(before)


def narrowed(draws: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """``[runs, particles, ...]`` in ``dtype``, unless that would blur them or lose their range."""
    if not draws.is_floating_point() or not dtype.is_floating_point or not draws.numel():
        return draws
    weighty, weights = draws[weights > 0], weights[weights > 0].to(draws.dtype)
    rounded = weighty.to(dtype)
    errors = torch.tensordot(weights, (rounded - weighty).abs_().nan_to_num_(0.0, torch.inf), 1)
    centre = torch.tensordot(weights, weighty - weighty[0], 1)
    spread = torch.tensordot(weights, (weighty - weighty[0] - centre).abs_(), 1)
    blurs = (errors >= _RESOLUTION * spread) & (spread > 0)
    return draws if blurs.any() or ((rounded == 0) & (weighty != 0)).any() else draws.to(dtype)
