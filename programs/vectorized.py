"""Running a Pyro program that was written for one particle on many.

A particle plate would change what the program means: under one, ``w.sum()`` also sums over
particles, with no error and a wrong answer. Mapping the program over rows keeps its meaning.

    >>> program = Vectorized(model, device)
    >>> run = program.sample(1000)          # from the prior
    >>> program.run(run.values).log_prior   # the same density again
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import constraints
from torch.utils._pytree import tree_map

from programs.context import default_device, seeded
from programs.sites import Layout, Site, elementwise_support
from renderers.batching import Rowwise, is_batched

Mode = Literal["score", "draw", "clamp", "detail"]
_CHUNK = 2**21  # site elements in one pass, which bounds memory


class ProgramError(ValueError):
    """A mistake in a program. The message names the site and the fix."""


@dataclass
class Run:
    """The outcome for each of K particles. A value outside its support scores ``-inf``."""

    values: Tensor  #: ``[K, width]``
    log_probs: Tensor  #: ``[K, latent sites]``
    log_likelihoods: Tensor  #: ``[K, observed sites]``
    recorded: dict[str, Tensor]  #: the ``pyro.deterministic`` sites
    elements: dict[str, Tensor]  #: in "detail" mode, each site's log density by batch element

    @property
    def log_prior(self) -> Tensor:
        return total(self.log_probs)


def total(terms: Tensor) -> Tensor:
    """Sum log densities. One impossible term settles it, even if it left later ones undefined."""
    return terms.sum(-1).masked_fill((terms == -torch.inf).any(-1), -torch.inf)


def log_density(fn: Any, value: Tensor, spare: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The log density by batch element, and the value with ``spare`` wherever it is invalid.

    With validation off, torch gives a finite density to some values outside the support.
    """
    support = fn.support
    if constraints.is_dependent(support) or elementwise_support(fn) is constraints.real:
        return fn.log_prob(value), value
    valid = support.check(value)
    if support.is_discrete:
        lowest = getattr(elementwise_support(fn), "lower_bound", 0)
        spare = torch.as_tensor(lowest, device=value.device).to(value.dtype)
    if spare is not None:
        value = torch.where(valid.reshape(valid.shape + (1,) * support.event_dim), value, spare)
    return torch.where(valid, fn.log_prob(value), -torch.inf), value


def scaled_and_masked(log_prob: Tensor, message: Mapping[str, Any]) -> Tensor:
    """Apply ``poutine.scale`` and ``poutine.mask``."""
    scale, mask = message["scale"], message["mask"]
    if isinstance(scale, Tensor) or scale != 1:
        log_prob = log_prob * scale
    if mask is not None and mask is not True:
        log_prob = torch.where(torch.as_tensor(mask, device=log_prob.device), log_prob, 0.0)
    return log_prob


def _clamp(value: Tensor, fn: Any) -> Tensor:
    support = elementwise_support(fn)
    for bound, sign in (("lower_bound", 1), ("upper_bound", -1)):
        if hasattr(support, bound):
            edge = torch.as_tensor(getattr(support, bound), device=value.device)
            edge = edge + sign * 1e-6 * (1 + edge.abs())
            value = torch.where(sign * (value - edge) < 0, edge, value)
    return value


class _Recorder(Messenger):
    """Runs the program once, as it is, and keeps its sites."""

    def __init__(self, data: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.data = data
        self.messages: dict[str, dict[str, Any]] = {}

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        message["stop"] = True
        name, fn = message["name"], message["fn"]
        if site_is_subsample(message):
            if fn.subsample_size is not None and fn.subsample_size < fn.size:
                raise ProgramError(f"plate {name!r} subsamples; remove its subsample_size")
            return
        if name in self.messages:
            raise ProgramError(f"site {name!r} is sampled twice; give each use its own name")
        if not isinstance(fn, torch.distributions.Distribution):
            raise ProgramError(f"site {name!r} needs a distribution from pyro.distributions")
        if name in self.data:
            expected = fn.shape() if message["value"] is None else message["value"].shape
            if self.data[name].shape != expected:
                raise ValueError(
                    f"the observation for site {name!r} has shape {tuple(self.data[name].shape)}, "
                    f"but the site has shape {tuple(expected)}"
                )
            message["value"], message["is_observed"] = self.data[name], True
        if not message["is_observed"] and (torch.as_tensor(message["scale"]) != 1).any():
            raise ProgramError(f"latent site {name!r} is scaled; scale only observed sites")
        self.messages[name] = message


class _Particle(Messenger):
    """Feeds one particle's values to the program, and scores its sites."""

    def __init__(self, program: "Vectorized", row: Tensor, mode: Mode) -> None:
        super().__init__()
        self.program, self.row, self.mode = program, row, mode
        self.values: dict[str, Tensor] = {}
        self.scores: dict[str, Tensor] = {}
        self.recorded: dict[str, Tensor] = {}

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        message["stop"] = True
        name, fn, program = message["name"], message["fn"], self.program
        if site_is_subsample(message):
            return
        if name not in program.messages:
            raise _unstable(name)
        if name in program.deterministic:
            self.recorded[name] = message["value"]
        elif name in program.observed:
            value = message["value"] = program.data.get(name, message["value"])
            self.scores[name] = scaled_and_masked(log_density(fn, value)[0], message)
        else:
            # A mask on a latent site is ignored: the value is then idle, and keeps its prior.
            site = program.layout[name]
            value = self._value(site, fn).to(site.example.dtype)
            self.scores[name], message["value"] = log_density(fn, value, site.example)

    def _value(self, site: Site, fn: Any) -> Tensor:
        if fn.shape() != site.example.shape:
            raise ProgramError(
                f"site {site.name!r} has shape {tuple(fn.shape())} in some runs and "
                f"{tuple(site.example.shape)} in others. Always give it its largest shape, and "
                "ignore the elements that do not apply."
            )
        given = value = self.row[site.columns].reshape(site.example.shape)
        if self.mode == "clamp" and not site.discrete:
            value = self.values[site.name] = _clamp(site.wrap(given), fn)
        elif self.mode == "draw" and site.name not in self.program.roots:
            value = torch.where(given.isnan(), fn.sample().to(given.dtype), given)
            agreeing = self.program.mappers["draw"].agreeing
            self.values[site.name] = value if agreeing is None else value.where(agreeing, given)
        return value


class Vectorized:
    """A program with a fixed set of sites, ready to sample and score K particles at a time.

    Args:
        fn: The program. It takes no argument, or the record of ``context``'s sites.
        device: Where its tensors are made.
        data: Observed values by site, beside any that the program has as ``obs=``.
        context: Another program whose values this one depends on.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        device: torch.device,
        data: Mapping[str, Tensor] | None = None,
        context: "Vectorized | None" = None,
    ) -> None:
        self.fn, self.device, self.data, self.context = fn, device, data or {}, context
        with seeded(0, device):
            self.messages = self.trace()
        if unknown := [name for name in self.data if name not in self.messages]:
            raise ValueError(
                f"there is an observation for {unknown[0]!r}, "
                f"but the model's sites are {list(self.messages)}"
            )
        sites: list[Site] = []
        self.observed: list[str] = []
        self.deterministic: list[str] = []
        for name, message in self.messages.items():
            if message["infer"].get("_deterministic"):
                self.deterministic.append(name)
            elif message["is_observed"]:
                self.observed.append(name)
            else:
                start, value = sites[-1].columns.stop if sites else 0, message["value"].detach()
                columns = slice(start, start + value.numel())
                sites.append(Site(name, message["fn"], value, columns))
        self.layout = Layout(sites)
        modes: tuple[Mode, ...] = ("score", "draw", "clamp", "detail")
        self.mappers = {mode: Rowwise(partial(self._one, mode), mode == "draw") for mode in modes}
        self.roots = self._find_roots()
        elements = sum(
            max(message["value"].numel(), message["fn"].shape().numel())
            for message in self.messages.values()
        )
        self._chunk = max(_CHUNK // max(elements, 1), 1)

    def trace(self, wrap: Callable[[Any], Any] = lambda fn: fn) -> dict[str, dict[str, Any]]:
        """Pyro's message at each site in one plain run of ``wrap(fn)``."""
        arguments = []
        if self.context is not None:
            arguments = [self.context.layout.unpack(self.context.sample(1).values[0])]
        recorder = _Recorder(self.data)
        with default_device(self.device), pyro.validation_enabled(False), recorder:
            wrap(self.fn)(*arguments)
        return recorder.messages

    def blank(self, count: int) -> Tensor:
        """Rows of NaN, which ``run(..., mode="draw")`` fills."""
        shape = (count, self.layout.width)
        return torch.full(shape, torch.nan, dtype=self.layout.dtype, device=self.device)

    def sample(self, count: int, context: Tensor | None = None) -> Run:
        return self.run(self.blank(count), context, "draw")

    def run(self, values: Tensor, context: Tensor | None = None, mode: Mode = "score") -> Run:
        """Score ``values``, one row for each particle.

        With ``mode="draw"`` each NaN is first drawn from the prior, given the sites before it.
        With ``mode="clamp"`` each continuous value is first moved inside its support.
        """
        context = values[:, :0] if context is None else context
        if not len(values) or not self.messages:
            sizes = len(self.layout), len(self.observed)
            latent, observed = (values.new_zeros(len(values), size).double() for size in sizes)
            return Run(values, latent, observed, {}, {})
        with default_device(self.device), pyro.validation_enabled(False):
            if mode == "draw":
                draws = {name: self.layout[name].fn.sample((len(values),)) for name in self.roots}
                values = torch.where(values.isnan(), self.layout.pack(draws, values), values)
            if len(values) <= self._chunk:
                return Run(*self.mappers[mode](values, context))
            chunks = zip(values.split(self._chunk), context.split(self._chunk))
            parts = [self.mappers[mode](*chunk) for chunk in chunks]
        return Run(*tree_map(lambda *pieces: torch.cat(pieces), *parts))

    def _find_roots(self) -> list[str]:
        """The sites whose distribution depends on no other. They are drawn outside vmap, where
        every sampler works."""
        layout, roots = self.layout, []

        class Watcher(Messenger):
            def _pyro_sample(self, message: dict[str, Any]) -> None:
                if (name := message["name"]) in layout.names:
                    score = message["fn"].log_prob(layout[name].example)
                    roots.extend([] if is_batched(score) else [name])

        def example(program: Vectorized) -> Tensor:
            values = {site.name: site.example for site in program.layout}
            return program.layout.pack(values, program.blank(1))

        rows = example(self), example(self.context) if self.context else self.blank(1)
        # If the code branches, vmap stops there, and the sites before that are still known.
        with default_device(self.device), pyro.validation_enabled(False), suppress(Exception):
            torch.vmap(partial(self._one, "score", wrap=Watcher()))(*rows)
        return roots

    def _one(
        self, mode: Mode, row: Tensor, context: Tensor, wrap: Callable[[Any], Any] = lambda fn: fn
    ) -> tuple[Any, ...]:
        with _Particle(self, row, mode) as particle:
            wrap(self.fn)(*([self.context.layout.unpack(context)] if self.context else []))
        for name in self.messages:
            if name not in particle.scores and name not in particle.recorded:
                raise _unstable(name)

        def totals(names: list[str]) -> Tensor:
            scores = [particle.scores[name] for name in names]
            scores = [score.sum(dtype=torch.float64) if score.ndim else score for score in scores]
            return (torch.stack(scores) if scores else row[:0]).double()

        return (
            self.layout.pack(particle.values, row) if particle.values else row,
            totals(self.layout.names),
            totals(self.observed),
            particle.recorded,
            particle.scores if mode == "detail" else {},
        )


def _unstable(name: str) -> ProgramError:
    return ProgramError(
        f"site {name!r} is sampled in some runs and not in others. "
        "Sample it in every run, and ignore its value where it does not apply."
    )
