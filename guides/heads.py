"""Proposal heads, built from a scene's trace: one for each number in an object or a world.

Each is conditioned on the backbone's features and on the numbers before it, so a guide can learn
how sites depend on one another. An object's place in the image comes last, in pixels.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.distributions import VonMises, constraints
from torch.nn import functional

from programs.columns import Columns
from programs.sites import elementwise_support
from programs.vectorized import Vectorized

Spec = dict[str, Any]


class Head(ABC):
    """A family of distributions over one number. Parameters are the last dimension."""

    parameters = 2
    inputs = 1

    @abstractmethod
    def encode(self, value: Tensor) -> Tensor:
        """A value as input for the later heads."""

    @abstractmethod
    def log_prob(self, parameters: Tensor, value: Tensor) -> Tensor: ...

    @abstractmethod
    def draw(self, parameters: Tensor, greedy: bool) -> Tensor: ...

    @abstractmethod
    def doubt(self, parameters: Tensor, mode: Tensor) -> Tensor:
        """A number's sd round its mode, or the chance that a label is not its likeliest."""


class Categorical(Head):
    """For labels, Bernoulli sites and small ranges of integers."""

    def __init__(self, first: int, size: int) -> None:
        self.first, self.parameters, self.inputs = first, size, size

    def _index(self, value: Tensor) -> Tensor:
        return (value.long() - self.first).clamp(0, self.inputs - 1)

    def encode(self, value: Tensor) -> Tensor:
        return functional.one_hot(self._index(value), self.inputs).float()

    def log_prob(self, parameters: Tensor, value: Tensor) -> Tensor:
        return parameters.log_softmax(-1).gather(-1, self._index(value)[..., None])[..., 0]

    def draw(self, parameters: Tensor, greedy: bool) -> Tensor:
        noise = 0 if greedy else torch.empty_like(parameters).exponential_().log()
        return (parameters - noise).argmax(-1).float() + self.first

    def doubt(self, parameters: Tensor, mode: Tensor) -> Tensor:
        return 1 - parameters.softmax(-1).amax(-1)


class Logistic(Head):
    """For reals, intervals (truncated), positive values (in logs) and counts (rounded)."""

    def __init__(
        self,
        centre: float,
        spread: float,
        low: float | None = None,
        high: float | None = None,
        log: bool = False,
        whole: bool = False,
    ) -> None:
        self.centre, self.spread, self.log, self.whole = centre, spread, log, whole
        self.low = -math.inf if low is None else (low - centre) / spread
        self.high = math.inf if high is None else (high - centre) / spread

    def _standard(self, value: Tensor) -> Tensor:
        return ((value.clamp(min=1e-30).log() if self.log else value) - self.centre) / self.spread

    def encode(self, value: Tensor) -> Tensor:
        return self._standard(value).asinh()[..., None]

    def _unpack(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        # A location kept near the support keeps the truncated mass away from zero.
        location = parameters[..., 0]
        location = location + (location.clamp(self.low, self.high) - location).detach()
        return location, (parameters[..., 1] - 1).clamp(-7, 2).exp()

    def _mass_below(self, bound: float, location: Tensor, scale: Tensor) -> Tensor | float:
        return ((bound - location) / scale).sigmoid() if math.isfinite(bound) else float(bound > 0)

    def log_prob(self, parameters: Tensor, value: Tensor) -> Tensor:
        (location, scale), standard = self._unpack(parameters), self._standard(value)
        z = (standard - location) / scale
        if self.whole:
            half = 0.5 / (self.spread * scale)
            edges = functional.logsigmoid(z + half) + functional.logsigmoid(half - z)
            log_prob = edges + (-(-2 * half).expm1()).log()
        else:
            log_prob = (
                functional.logsigmoid(z) + functional.logsigmoid(-z) - (scale * self.spread).log()
            )
        if self.log:
            log_prob = log_prob - value.clamp(min=1e-30).log()
        low, high = (self._mass_below(b, location, scale) for b in (self.low, self.high))
        return log_prob - (high - low + torch.zeros_like(z)).log()

    def draw(self, parameters: Tensor, greedy: bool) -> Tensor:
        location, scale = self._unpack(parameters)
        if not greedy:
            low, high = (self._mass_below(b, location, scale) for b in (self.low, self.high))
            location = location + scale * (low + (high - low) * torch.rand_like(scale)).logit(1e-7)
        value = location * self.spread + self.centre
        return value.exp() if self.log else value.round() if self.whole else value

    def doubt(self, parameters: Tensor, mode: Tensor) -> Tensor:
        sd = self._unpack(parameters)[1] * (self.spread * math.pi / math.sqrt(3))
        return sd * mode if self.log else sd


class Circular(Head):
    """A von Mises distribution, for angles."""

    inputs = 2

    def __init__(self, start: float, period: float) -> None:
        self.start, self.period = start, period

    def encode(self, value: Tensor) -> Tensor:
        angle = value * (math.tau / self.period)
        return torch.stack([angle.cos(), angle.sin()], -1)

    def log_prob(self, parameters: Tensor, value: Tensor) -> Tensor:
        concentration = (parameters.square().sum(-1) + 1e-8).sqrt()
        normaliser = torch.special.i0e(concentration).log() + concentration + math.log(self.period)
        return (parameters * self.encode(value)).sum(-1) - normaliser

    def draw(self, parameters: Tensor, greedy: bool) -> Tensor:
        angle = torch.atan2(parameters[..., 1], parameters[..., 0])
        if not greedy:
            angle = VonMises(angle, parameters.norm(dim=-1) + 1e-4, validate_args=False).sample()
        return (angle * (self.period / math.tau) - self.start) % self.period + self.start

    def doubt(self, parameters: Tensor, mode: Tensor) -> Tensor:
        return (parameters.norm(dim=-1) + 0.3).rsqrt() * (self.period / math.tau)


_KINDS: dict[str, Any] = {"categorical": Categorical, "logistic": Logistic, "circular": Circular}


def specify(
    program: Vectorized, columns: Columns, draws: Tensor, location: list[int]
) -> list[Spec]:
    """JSON that describes a head for each column. The ``location`` columns get pixel offsets."""
    specs: list[Spec] = []
    for column in sorted(set(range(program.layout.width)) - set(location)):
        site = program.layout.sites[int(columns.site[column])]
        values, support = draws[:, column], elementwise_support(site.fn)
        if options := columns.options.get(column):
            spec: Spec = {"kind": "categorical", "first": options.start, "size": len(options)}
        elif site.period is not None:
            start = float(site.wrap(values.new_tensor(site.period * 0.75))) - site.period * 0.75
            spec = {"kind": "circular", "start": start / 2, "period": site.period}
        else:
            spec = {"kind": "logistic"}
            for key, name in (("low", "lower_bound"), ("high", "upper_bound")):
                bound = getattr(support, name, None)
                if isinstance(bound, Tensor) and site.name in program.roots:
                    bound = float(
                        bound.expand_as(site.example).flatten()[column - site.columns.start]
                    )
                if isinstance(bound, int | float):
                    spec[key] = bound + site.discrete * (0.5 if key == "high" else -0.5)
            bounded_below = isinstance(
                support, constraints.greater_than | constraints.greater_than_eq
            )
            if site.discrete:
                spec["whole"] = True
            elif values.min() > 0 and (bounded_below or values.max() > 8 * values.median()):
                values = values.log()
                spec = {"kind": "logistic", "log": True}
            spec |= {
                "centre": float(values.median()),
                "spread": float(values.std().clamp(min=1e-6)),
            }
        specs.append(spec | {"column": column})
    offset = {"kind": "logistic", "centre": 0.0, "spread": 4.0}
    return specs + [offset | {"column": column} for column in location]


class Heads(nn.Module):
    """The joint distribution of a row's columns, given features."""

    def __init__(self, specs: list[Spec], features: int, hidden: int = 96) -> None:
        super().__init__()
        self.columns = [spec["column"] for spec in specs]
        self.heads: list[Head] = [
            _KINDS[spec["kind"]](**{k: v for k, v in spec.items() if k not in ("kind", "column")})
            for spec in specs
        ]
        self.start = nn.Linear(features, hidden)
        self.outputs = nn.ModuleList(nn.Linear(hidden, head.parameters) for head in self.heads)
        self.inputs = nn.ModuleList(
            nn.Linear(h.inputs, hidden, bias=False) for h in self.heads[:-1]
        )
        with torch.no_grad():
            for layer in (*self.outputs, *self.inputs):
                layer.weight.mul_(0.2)

    def _walk(self, features: Tensor, choose: Callable[[Head, Tensor, int], Tensor]) -> None:
        """Give each head's parameters and column to ``choose``, which returns that column's
        value."""
        hidden = self.start(features)
        for index, (head, column) in enumerate(zip(self.heads, self.columns)):
            value = choose(head, self.outputs[index](hidden.relu()), column)
            if index < len(self.inputs):
                hidden = hidden + self.inputs[index](head.encode(value))

    def log_prob(self, features: Tensor, values: Tensor) -> Tensor:
        terms = []

        def score(head: Head, parameters: Tensor, column: int) -> Tensor:
            value = values[..., column].float()
            shape = numpy.broadcast_shapes(value.shape, parameters.shape[:-1])
            terms.append(head.log_prob(parameters.expand(*shape, -1), value.expand(shape)))
            return value

        self._walk(features, score)
        return sum(terms[1:], terms[0])

    def draw(self, features: Tensor, greedy: bool = False, doubts: Tensor | None = None) -> Tensor:
        """A sample, or with ``greedy`` each column's most likely value in turn. ``doubts`` is
        filled with each head's :meth:`Head.doubt` there."""
        drawn = features.new_empty(*features.shape[:-1], len(self.heads))

        def choose(head: Head, parameters: Tensor, column: int) -> Tensor:
            value = drawn[..., column] = head.draw(parameters, greedy)
            if doubts is not None:
                doubts[..., column] = head.doubt(parameters, value)
            return value

        self._walk(features, choose)
        return drawn
