"""One observation at a time: the particle filter for ``init``/``step`` models.

The model and guide are those of ``pyro.infer.SMCFilter``. Their code sees every particle at once,
on the leftmost batch dimension, and keeps what it needs in ``state``. ``step`` is called once for
each observation, so it may count its own steps. The prior proposes what the guide leaves out.
"""

from collections.abc import Iterable
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from inference import engine
from inference.engine import Plan, Stages
from inference.posterior import Posterior
from programs.context import as_tensor, default_device
from programs.vectorized import ProgramError, log_density, scaled_and_masked

_END = object()
_DEEPEST = 4


def is_sequential(program: Any) -> bool:
    return all(callable(getattr(program, method, None)) for method in ("init", "step"))


class State(dict[str, Tensor]):
    """What the model carries between steps. Each value's first dimension is the particle."""

    def __init__(self, particles: int) -> None:
        super().__init__()
        self.particles = particles

    def __setitem__(self, key: str, value: Tensor) -> None:
        if not isinstance(value, Tensor) or value.shape[:1] != (self.particles,):
            raise ProgramError(
                f"state[{key!r}] must be a tensor whose first dimension is the {self.particles} "
                "particles; make it from a sampled value, or expand it"
            )
        super().__setitem__(key, value)


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    while shape[:1] == (1,):
        shape = shape[1:]
    return tuple(shape)


class _Weigher(Messenger):
    """Samples each site for every particle, and collects the terms of ``log p - log q``."""

    def __init__(self, particles: int, nesting: int) -> None:
        super().__init__()
        self.particles, self.nesting = particles, nesting
        self.proposing = self.saw_plate = False
        self.proposed: dict[str, Tensor] = {}
        self.observed: dict[str, Tensor] = {}
        self.terms: list[tuple[str, Tensor]] = []

    def _process_message(self, message: dict[str, Any]) -> None:
        if message["type"] != "sample":
            return
        message["stop"] = True
        name, fn = message["name"], message["fn"]
        if site_is_subsample(message):
            self.saw_plate = True
            return
        if message["infer"].get("_deterministic"):
            return
        if any(f.vectorized and -f.dim > self.nesting for f in message["cond_indep_stack"]):
            raise ProgramError(f"site {name!r} is in more plates than `model.max_plate_nesting`")
        if message["is_observed"]:
            value = self.observed[name] = message["value"]
            self._check_shape(name, fn, value)
            self._add(message, log_density(fn, value)[0])
        elif name in self.proposed:
            message["value"] = self.proposed.pop(name)
            self._add(message, log_density(fn, message["value"])[0])
        else:
            batch = (1,) * (self.nesting + 1 - len(fn.batch_shape)) + tuple(fn.batch_shape)
            if batch[0] != self.particles:
                fn = fn.expand((self.particles, *batch[1:]))
            message["value"] = fn()
            if self.proposing:
                self.proposed[name] = message["value"]
                self._add(message, -fn.log_prob(message["value"]))

    def _postprocess_message(self, message: dict[str, Any]) -> None:
        """Nothing to do; the inherited search for a handler is a cost at every site."""

    def _check_shape(self, name: str, fn: Any, value: Tensor) -> None:
        full = fn.batch_shape + fn.event_shape
        own = full[1:] if len(fn.batch_shape) > self.nesting else full
        if value.shape != own and _trimmed(value.shape) != _trimmed(own) and value.shape != full:
            raise ValueError(
                f"the observation for site {name!r} has shape {tuple(value.shape)}, "
                f"but the site has shape {tuple(own)}"
            )

    def _add(self, message: dict[str, Any], term: Tensor) -> None:
        term = scaled_and_masked(term, message)
        if term.ndim <= self.nesting or len(term) != self.particles:
            term = term.sum().expand(self.particles)
        elif term.ndim > 1:
            term = term.flatten(1).sum(-1)
        self.terms.append((message["name"], term))


class Filter(Stages):
    """One stage for each observation. A tuple is several arguments to ``step``."""

    def __init__(
        self,
        model: Any,
        guide: Any,
        observations: Iterable[Any],
        plan: Plan,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        resample: bool = True,
    ) -> None:
        self.threshold = Stages.threshold if resample else 0.0
        self.model, self.guide, self.plan = model, guide, plan
        self.args, self.kwargs = args, kwargs
        self.observations = iter(observations)
        self.upcoming = next(self.observations, _END)
        self.means: list[dict[str, Tensor]] = []

    def reweight(self, log_weights: Tensor) -> Tensor:
        if self.means:
            self.weigher.terms.clear()
            self.weigher.observed.clear()
            self._step()
        else:
            self._start()
        self.upcoming = next(self.observations, _END)
        terms = [term for _, term in self.weigher.terms]
        if not terms:
            return log_weights.new_zeros(())
        increment = terms[0]
        if len(terms) > 1:
            increment = increment.to(torch.float64, copy=True)
            for term in terms[1:]:
                increment += term
            if increment.sum().isnan():  # an impossible value leaves later terms undefined
                increment[(torch.stack(terms) == -torch.inf).any(0)] = -torch.inf
        return increment.reshape(self.plan.shape)

    def _start(self) -> None:
        """Run ``init`` and the first step, starting again if a plate needs another dimension."""
        stated = getattr(self.model, "max_plate_nesting", None)
        owners = [vars(each) for each in (self.model, self.guide) if hasattr(each, "__dict__")]
        before = [dict(attributes) for attributes in owners]
        for nesting in range(_DEEPEST + 1) if stated is None else [stated]:
            self.state = State(self.plan.total)
            self.weigher: _Weigher = _Weigher(self.plan.total, nesting)
            try:
                self._call("init", self.args, self.kwargs)
                return self._step()
            except (RuntimeError, ValueError):
                if stated is not None or nesting == _DEEPEST or not self.weigher.saw_plate:
                    raise
                for attributes, saved in zip(owners, before):
                    attributes.update(saved)

    def _step(self) -> None:
        if self.upcoming is not _END:
            parts = self.upcoming if type(self.upcoming) is tuple else (self.upcoming,)
            self._call("step", tuple(map(self._convert, parts)), {})

    def _convert(self, observation: Any) -> Any:
        numeric = isinstance(observation, float | int | list) or hasattr(observation, "__array__")
        return as_tensor(observation, self.plan.device) if numeric else observation

    def _call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with self.weigher:
            if self.guide is not None:
                self.weigher.proposing = True
                getattr(self.guide, method)(self.state, *args, **kwargs)
                self.weigher.proposing = False
            getattr(self.model, method)(self.state, *args, **kwargs)
        for name in self.weigher.proposed:
            raise ProgramError(f"the guide samples {name!r}, which the model's {method} does not")

    def observe(self, weights: Tensor, totals: Tensor) -> None:
        shares = weights.float().div_(totals[:, None]).view(-1)
        self.means.append({key: _mean(shares, value) for key, value in self.state.items()})

    def unfinished(self) -> bool:
        return self.upcoming is not _END

    def resample(self, rows: Tensor) -> None:
        self.state.update({key: value.index_select(0, rows) for key, value in self.state.items()})

    def blame(self, population: int) -> str:
        for name, value in self.weigher.observed.items():
            if value.isnan().any():
                return f"the observation for site {name!r} is NaN"
        faults = {
            name: int((~term.reshape(self.plan.shape)[population].isfinite()).sum())
            for name, term in self.weigher.terms
        }
        return f"site {max(faults, key=faults.__getitem__)!r} is impossible or undefined there"

    def run(self) -> Posterior:
        with default_device(self.plan.device), pyro.validation_enabled(False):
            outcome = engine.run(self, self.plan)
        filtered = {}
        for key, last in self.means[-1].items():
            steps = [means[key] for means in self.means if key in means]
            if len(steps) == len(self.means) and all(mean.shape == last.shape for mean in steps):
                filtered[str(key)] = torch.stack(steps).cpu() / self.plan.runs
        values = {str(k): v.cpu().unflatten(0, self.plan.shape) for k, v in self.state.items()}
        return Posterior(values, outcome[:], filtered=filtered, sequential=True)


def _mean(shares: Tensor, value: Tensor) -> Tensor:
    if value.dtype != shares.dtype:
        value = value.to(shares.dtype)
    return shares @ value if value.ndim < 3 else torch.tensordot(shares, value, 1)
