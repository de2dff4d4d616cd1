"""Two distributions that scene programs keep needing."""

import math
from typing import Any

import pyro.distributions as dist
import torch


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
