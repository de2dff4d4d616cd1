"""Sampling inside ``torch.vmap``, where Beta, Dirichlet, Exponential and many others cannot.

The distribution is built again outside the map, with the rows as one more batch dimension.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributions

from programs.sites import innermost
from renderers.batching import is_batched

_MAPPABLE = distributions.Normal | distributions.Uniform | distributions.Categorical


class _Outside(torch.autograd.Function):
    """Only its rule for vmap matters, which is handed the parameters of all rows."""

    @staticmethod
    def forward(draw: Callable[..., Tensor], row: Tensor, *parameters: Tensor) -> Tensor:
        return draw(*parameters)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, draw: Any, row: Tensor, *parameters: Tensor) -> Any:
        rows = [
            value.expand(info.batch_size, *value.shape) if dim is None else value.movedim(dim, 0)
            for value, dim in zip(parameters, in_dims[2:])
        ]
        return draw(*rows), 0


@cache
def _parameters(kind: type) -> list[str]:
    """The constructor's arguments. Of several ways to give one thing, only the last is kept."""
    arguments = inspect.signature(kind.__init__).parameters  # type: ignore[misc]
    names = [name for name in arguments if name not in ("self", "validate_args")]
    alternatives = [name for name in names if arguments[name].default is None]
    return [name for name in names if name not in alternatives[:-1]]


def draw(fn: Any, sample_shape: Any = ()) -> Tensor:
    """``fn.sample(sample_shape)``, inside a map or not."""
    if sample_shape:
        return fn.sample(sample_shape)
    return sample_row(fn, torch.rand((), device="cpu"))  # a random number differs between rows


def sample_row(fn: Any, row: Tensor) -> Tensor:
    """``fn.sample()`` for one row of a map, of which ``row`` is any mapped tensor."""
    base = innermost(fn, "base_dist")
    kind: Any = type(base)
    if isinstance(base, _MAPPABLE) or not kind.__module__.startswith(("torch.", "pyro.")):
        return fn.sample()
    batch = fn.shape()[: len(fn.shape()) - len(base.event_shape)]
    base = base.expand(batch)
    values = {name: getattr(base, name, None) for name in _parameters(kind)}
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    plain = all(isinstance(value, Tensor | int | float) for value in values.values())
    aligned = all(value.shape[: len(batch)] == batch for value in tensors.values())
    if not (tensors and plain and aligned and type(base) is kind and is_batched(row)):
        return fn.sample()

    def draw(*parameters: Tensor) -> Tensor:
        return kind(**values | dict(zip(tensors, parameters))).sample()

    return _Outside.apply(draw, row, *(value.detach() for value in tensors.values()))
