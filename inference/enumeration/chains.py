"""Exact filtering and smoothing for an ``init``/``step`` model whose state is discrete.

It is a particle filter with one particle for each pair of a reachable state and a choice of the
step's latent values. Particles that arrive at the same state are merged. The number of choices
must be known before ``step`` is called, so a copy of the model takes each step first, on one state.
"""

import copy
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyro
import torch
from funsor import ops
from torch import Tensor

from inference.enumeration.factors import table
from inference.enumeration.marginals import Exact, Marginal, check_size, combinations, every_value
from inference.models.stepping import State, Weigher, step_arguments, with_nesting
from programs.densities import ProgramError, log_density


class _Enumerator(Weigher):
    """Gives each site the option that ``choices`` has for it; the first, if there are none."""

    def __init__(self, particles: int, nesting: int, choices: Tensor | None = None) -> None:
        super().__init__(particles, nesting)
        self.choices = choices
        self.sizes: list[int] = []

    def choose(self, name: str, fn: Any) -> Tensor:
        options = every_value(name, fn, fn.shape()[1:])
        if self.choices is None:
            value = options[:1].expand(fn.shape())
        elif len(self.sizes) < self.choices.shape[1] and (
            len(options) == self.choices[-1, len(self.sizes)] + 1
        ):
            value = options[self.choices[:, len(self.sizes)]]
        else:
            raise ProgramError(f"the values that site {name!r} can take depend on the state")
        self.sizes.append(len(options))
        value = fn.sample() if len(options) == 1 else value  # a Delta may follow the state
        self.add(name, log_density(fn, value, masked=False)[0])
        return value


@dataclass
class _Link:
    """One call to the model. The tables are ``[states before, choices]``."""

    log_weights: Tensor
    successors: Tensor
    states: dict[str, Tensor]  #: the distinct states after it
    forward: Tensor  #: their log probabilities, given the observations so far
    log_increment: float


class _Chain:
    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.scout, self.device = model, copy.deepcopy(model), device
        start = torch.zeros(1, dtype=torch.float64, device=device)
        self.links = [_Link(start, start, {}, start, 0.0)]
        self.nesting = 0

    def rehearse(self, probe: Weigher, calls: list[tuple[str, Any, Any]]) -> None:
        self.nesting, state = probe.nesting, State(probe.particles)
        for method, args, kwargs in calls:
            probe.call(self.scout, None, method, state, *args, **kwargs)

    def advance(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        last, stage = self.links[-1], max(len(self.links) - 2, 0)
        # The widest support is wanted, so the scout sees every state.
        probe = _Enumerator(len(last.forward), self.nesting)
        state = State(probe.particles, {key: value.clone() for key, value in last.states.items()})
        probe.call(self.scout, None, method, state, *args, **kwargs)

        shape = len(last.forward), math.prod(probe.sizes)
        check_size(math.prod(shape), f"the states and choices at stage {stage}")
        rows = combinations([shape[0], *probe.sizes], self.device)
        weigher = _Enumerator(len(rows), self.nesting, rows[:, 1:])
        state = State(len(rows), {key: value[rows[:, 0]] for key, value in last.states.items()})
        weigher.call(self.model, None, method, state, *args, **kwargs)
        total = weigher.total()
        log_weights = last.forward.new_zeros(shape) if total is None else total.double().view(shape)

        reachable = last.forward[:, None] > -torch.inf
        log_weights = log_weights.where(reachable, -torch.inf)
        joint = (last.forward[:, None] + log_weights).flatten()
        increment = float(joint.logsumexp(0))
        if not math.isfinite(increment):
            culprit = weigher.blame(reachable.expand(shape).flatten())
            raise ValueError(f"the observations have no probability at stage {stage}: {culprit}")
        # Impossible states are dropped, since a chain such as a counter would gather them forever.
        alive = (joint > -torch.inf).nonzero()[:, 0]
        columns = [value[alive].reshape(len(alive), -1).double() for value in state.values()]
        distinct, merged = torch.cat([joint.new_zeros(len(alive), 1), *columns], 1).unique(
            dim=0, return_inverse=True
        )
        members = alive.new_empty(len(distinct)).scatter_(0, merged, alive)
        self.links.append(
            _Link(
                log_weights,
                torch.zeros_like(rows[:, 0]).scatter_(0, alive, merged).view(shape),
                {str(key): value[members] for key, value in state.items()},
                _logsumexp_by(merged, joint[alive] - increment, len(distinct)),
                increment,
            )
        )


def _logsumexp_by(groups: Tensor, terms: Tensor, count: int) -> Tensor:
    peaks = terms.new_full((count,), -torch.inf).scatter_reduce_(0, groups, terms, "amax")
    return (
        torch.zeros_like(peaks).index_add_(0, groups, (terms - peaks[groups]).exp()).log() + peaks
    )


def _smooth(links: list[_Link]) -> list[Tensor]:
    """The log probability of each link's states, given all the observations."""
    if not links:
        return []
    future = table(torch.zeros_like(links[-1].forward), ["state"])
    smoothed = []
    for link in reversed(links):
        smoothed.append((link.forward + future.data).log_softmax(0))
        successors = table(link.successors, ["before", "choice"], len(link.forward))
        paths = table(link.log_weights, ["before", "choice"]) + future(state=successors)
        future = paths.reduce(ops.logaddexp, "choice")(before="state")
    return smoothed[::-1]


def _marginals(link: _Link, log_probs: Tensor) -> dict[str, Marginal]:
    weights = log_probs.exp().cpu()
    return {
        key: Marginal(value.cpu(), weights.view(-1, *[1] * (value.ndim - 1)))
        for key, value in link.states.items()
    }


def _draw(link: _Link, draws: int) -> dict[str, Tensor]:
    rows = torch.multinomial(link.forward.exp(), draws, replacement=True)
    return {key: value[rows] for key, value in link.states.items()}


def solve(
    model: Any,
    observations: Any,
    device: torch.device,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Exact:
    calls: list[tuple[str, Any, Any]] = [("init", args, kwargs)]
    calls += [("step", parts, {}) for parts in step_arguments(observations, device)]
    chain = _Chain(model, device)
    with pyro.validation_enabled(False):
        with_nesting(partial(chain.rehearse, calls=calls[:2]), partial(_Enumerator, 2), chain.scout)
        chain.scout = copy.deepcopy(model)
        for method, positional, named in calls:
            chain.advance(method, *positional, **named)
    last, links = chain.links[-1], chain.links[2:]
    increments = torch.tensor(
        [link.log_increment for link in links], dtype=torch.float64, device="cpu"
    )
    increments[:1] += chain.links[1].log_increment
    lasting = [
        key
        for key, value in last.states.items()
        if links
        and all(key in at.states and at.states[key].shape[1:] == value.shape[1:] for at in links)
    ]
    by_step = {}
    kinds = {"filtered": [link.forward for link in links], "smoothed": _smooth(links)}
    for kind, log_probs in kinds.items():
        marginals = list(map(_marginals, links, log_probs))
        by_step[kind] = {key: [step[key] for step in marginals] for key in lasting}
    log_evidence = sum(link.log_increment for link in chain.links)
    final = _marginals(last, last.forward)
    return Exact(log_evidence, final, partial(_draw, last), device, increments, by_step)
