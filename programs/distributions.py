"""Distributions that scene programs keep needing."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import pyro.distributions as dist
import torch
from torch.distributions import constraints
from torch.distributions.utils import broadcast_all

from programs.densities import ProgramError

_frame: ContextVar[tuple[int, int] | None] = ContextVar("frame", default=None)


class Choice(dist.Categorical):
    """One of several labels: ``Choice("ball", "square")``.

    The value is an index inside the program, and the label itself in ``draw`` and in results.

    Args:
        labels: Strings, numbers, or tuples of numbers such as colours.
        probs: Each label's probability, up to a factor. Equal by default.
    """

    def __init__(self, *labels: Any, probs: Any = None) -> None:
        if not labels or any(isinstance(label, list) for label in labels):
            raise ValueError('Choice takes its labels one by one, as in Choice("ball", "square")')
        if len(set(labels)) < len(labels):
            raise ValueError(f"Choice has the same label twice: {labels}")
        probs = torch.ones(len(labels)) if probs is None else torch.as_tensor(probs).float()
        if probs.shape[-1:] != (len(labels),):
            raise ValueError(f"Choice needs one probability for each of the labels {labels}")
        self.labels = labels
        super().__init__(probs)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Choice":
        new = self._get_checked_instance(Choice, _instance)
        new.labels = self.labels
        return super().expand(batch_shape, new)


class Angle(dist.Uniform):
    """A uniform angle that wraps round at ``period``: ``Angle(90.0)`` for a square, in degrees."""

    def __init__(self, period: float = math.tau) -> None:
        self.period = float(period)
        super().__init__(0.0, self.period)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Angle":
        new = self._get_checked_instance(Angle, _instance)
        new.period = self.period
        return super().expand(batch_shape, new)


class LogLogistic(dist.TorchDistribution):
    """A positive number whose log is logistic, cut off below at ``least``. Both of its tails are
    power laws, so a population's few giants and dwarfs are not ruled out.

    Args:
        median: Before the cut.
        spread: The logistic's scale, which is 0.55 of the sd of the log.
    """

    arg_constraints = {"median": constraints.positive, "spread": constraints.positive}  # noqa: RUF012

    def __init__(self, median: Any, spread: Any, least: Any = 0.0) -> None:
        (self.median, self.spread), self.least = (
            broadcast_all(median, spread),
            torch.as_tensor(least),
        )
        super().__init__(self.median.shape, validate_args=False)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:
        return constraints.greater_than(self.least)

    def _logit(self, value: torch.Tensor) -> torch.Tensor:
        return (value / self.median).clamp(min=1e-30).log() / self.spread

    def sample(self, sample_shape: Any = ()) -> torch.Tensor:
        share = torch.rand(self.shape(sample_shape), device=self.median.device).clamp(
            1e-6, 1 - 1e-6
        )
        above = share * torch.sigmoid(-self._logit(self.least))
        return self.median * (self.spread * ((-above).log1p() - above.log())).exp()

    def log_prob(self, value: torch.Tensor) -> torch.Tensor:
        size, kept = self._logit(value).abs(), (self._logit(self.least).exp() + 1).log()
        return kept - size - (self.spread * value * (1 + (-size).exp()) ** 2).log()


def Anywhere(margin: float = 0.0) -> Any:
    """A position that is uniform over the scene's frame, and ``margin`` pixels beyond it."""
    if (size := _frame.get()) is None:
        raise ProgramError(
            "Anywhere is for a site of a Scene whose renderer is Windowed, or has a size"
        )
    if not -min(size) / 2 < margin < math.inf:
        raise ProgramError(f"a margin of {margin} leaves no room in a frame of {size}")
    far = torch.tensor([float(side + margin) for side in size])
    return dist.Uniform(torch.full_like(far, -margin), far, validate_args=False).to_event(1)


def framed(program: Callable[..., Any], size: tuple[int, int] | None) -> Callable[..., Any]:
    """``program``, in which :func:`Anywhere` means a frame of this (width, height)."""

    def run(*arguments: Any) -> Any:
        token = _frame.set(size)
        try:
            return program(*arguments)
        finally:
            _frame.reset(token)

    return run
