"""Inference for an ``init``/``step`` model: how many passes it takes, and what they return."""

import math
import warnings
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from inference.diagnostics.posterior import Posterior, Values
from inference.models import static
from inference.models.filter import Filter, StateSpace
from inference.models.precision import double_precision, narrowed
from inference.models.smoothing import MOST_PENDING, Smoothed, Smoother, joined
from inference.models.stepping import Weigher, step_arguments
from inference.particles.loop import Outcome, Plan, effective_size
from inference.particles.resampling import systematic
from programs.context import seeded

_AIM, _DOUBTFUL = 0.25, 0.45  #: standard errors of the log evidence
_SUDDEN = 0.1  #: a block's variance beyond this rests on too few ancestors to be believed
_ENOUGH = 100  #: effective values of a static parameter
_MOST_PARTICLES, _MOST_WORK = 2**18, 5 * 10**8  #: in a pass that we size, and times its steps
_MOST_NUMBERS = 2**24  #: in its state


@dataclass(frozen=True)
class _Replay:
    """How to make the last pass again."""

    space: StateSpace
    plan: Plan
    width: int  #: the numbers in a particle's state
    tied: static.Draws | None = None  #: one for each population, which then counts by its evidence

    def smooth(self, draws: int) -> tuple[Smoothed, Tensor]:
        """Also each population's share. As many go at once as could keep their whole paths."""
        plan, parts, estimates = self.plan, [], []
        numbers = plan.particles * self.width * len(self.space.steps)
        size = max(MOST_PENDING // max(numbers * (2 if draws else 1), 1), 1)
        with seeded(0, plan.device):
            for first in range(0, plan.runs, size):
                own = replace(plan, runs=min(size, plan.runs - first))
                weigher = Weigher if self.tied is None else self.tied[first : first + size].weigher
                smoother = Smoother(self.space.copy(), own, weigher, draws)
                estimates.append(smoother.run().log_evidence.cpu())
                parts.append(smoother.result)
        evidence = torch.cat(estimates)
        shares = evidence.isfinite().double().log() if self.tied is None else evidence
        return Smoothed.cat(parts), shares.softmax(0)


@dataclass(repr=False, eq=False)
class SequencePosterior(Posterior):
    """Its values are those of the last state. Smoothing takes a pass of its own, when asked for."""

    replay: _Replay | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A model is code, so a pickled posterior leaves it behind."""
        return vars(self) | {"replay": None}

    @property
    def smoothed(self) -> Values:
        """Each state key's mean given all the observations, ``[steps, ...]``."""
        return self._smoothed[0]

    @property
    def smoothed_sd(self) -> Values:
        return self._smoothed[1]

    @cached_property
    def _smoothed(self) -> tuple[Values, Values]:
        if self.replay is None:
            raise ValueError("a pickled posterior has no model; read smoothed before pickling it")
        return self._moments(*self.replay.smooth(0))

    def _moments(self, smoother: Smoothed, shares: Tensor) -> tuple[Values, Values]:
        means, sds, kept = {}, {}, shares > 0
        for key, filtered in self.filtered.items():
            mean, variance = torch.stack(smoother.moments[key], 2)[:, kept]
            pooled = torch.tensordot(shares[kept], mean, 1)
            variance = torch.tensordot(shares[kept], variance + (mean - pooled).square(), 1)
            means[key], sds[key] = pooled.to(filtered.dtype), variance.sqrt().to(filtered.dtype)
        return means, sds

    @cached_property
    def _checks(self) -> dict[str, Values]:
        """By kind: the data, and for each run smoothed log likelihoods and replicates."""
        if self.replay is None:
            return {}
        runs, populations = len(self.weights), self.replay.plan.populations
        steps = max(len(self.replay.space.steps), 1)
        draws = min(self.weights.shape[1], 1000, max(_MOST_NUMBERS // (steps * runs), 50))
        own = math.ceil(draws * runs / populations)
        smoother, shares = self.replay.smooth(own)
        vars(self).setdefault("_smoothed", self._moments(smoother, shares))
        with seeded(0, shares.device):
            chosen = systematic(shares.repeat_interleave(own)[None], runs * draws).view(runs, -1)
        found: dict[str, Values] = {"data": {k: joined(v, 0) for k, v in smoother.data.items()}}
        for (kind, name), values in smoother.records.items():
            found.setdefault(kind, {})[name] = joined(values, 2).flatten(0, 1)[chosen]
        return found

    def _observed(self) -> Values:
        return self._checks.get("data", {})

    def _predict(self, rows: Tensor) -> tuple[Values, Values]:
        predictive, terms = (
            {
                name: v[: len(rows), : rows.shape[1]]
                for name, v in self._checks.get(kind, {}).items()
            }
            for kind in ("replicate", "log likelihood")
        )
        return predictive, terms

    def _by_step(self) -> dict[str, Values]:
        known = self.replay is not None or "_smoothed" in vars(self)
        return super()._by_step() | ({"smoothed": self.smoothed} if known else {})


def infer(
    model: Any,
    guide: Any,
    observations: Any,
    plan: Plan,
    call: tuple[tuple[Any, ...], dict[str, Any]],
    resample: bool,
    grows: bool,
) -> Posterior:
    """With ``grows``, the filter is run again with as many particles as it proves to need."""
    with double_precision():
        steps = list(step_arguments(observations, plan.device))
    given = StateSpace(model, guide, _cast(steps, torch.float64), *call, double_precision, resample)
    space = given.copy()
    own = replace(space, steps=_cast(steps, torch.get_default_dtype()), precision=nullcontext)
    try:
        outcome = (stages := Filter(given, plan)).run()
    except (RuntimeError, TypeError) as error:
        space = own
        outcome = (stages := Filter(space.copy(), plan)).run()
        warnings.warn(f"the model runs in float32, as float64 fails: {error}", stacklevel=4)

    most = min(_MOST_PARTICLES, _MOST_WORK // max(len(steps), 1), _MOST_NUMBERS // stages.width)
    if resample and _ancestors(outcome) < _ENOUGH and (prior := static.prior_draws(space, stages)):
        posterior = _from_passes(space, static.adapt(space, prior, plan, most), plan)
    else:
        posterior = _from_filter(space, stages, outcome)
        while grows and (growth := _growth(stages, posterior)) > 1:
            particles = min(math.ceil(growth * plan.particles), most // plan.runs)
            if particles < 2 * plan.particles:
                break
            stages = Filter(space.copy(), plan := replace(plan, particles=particles))
            posterior = _from_filter(space, stages, stages.run())
    _narrow(posterior, own, plan.device)
    return posterior


def _cast(steps: list[tuple[Any, ...]], dtype: torch.dtype) -> list[tuple[Any, ...]]:
    def cast(part: Any) -> Any:
        return part.to(dtype) if isinstance(part, Tensor) and part.is_floating_point() else part

    return [tuple(map(cast, step)) for step in steps]


def _narrow(posterior: Posterior, own: StateSpace, device: torch.device) -> None:
    """Give each key the type that it has when the model runs by itself, if that can hold it."""
    trial = Filter(replace(own.copy(), steps=own.steps[:1]), Plan(16, 1, device))
    with suppress(RuntimeError, ValueError), seeded(0, device):
        trial.run()
    dtypes = {str(key): value.dtype for key, value in getattr(trial, "state", {}).items()}
    for key, value in posterior.values.items():
        dtype = dtypes.get(key, torch.get_default_dtype())
        value = posterior.values[key] = narrowed(value, posterior.weights, dtype)
        if key in posterior.filtered and value.dtype != torch.float64:
            posterior.filtered[key] = posterior.filtered[key].float()


def _ancestors(outcome: Outcome) -> float:
    """The effective number of first particles that a typical run descends from."""
    weights = outcome.log_weights.exp()
    shares = torch.zeros_like(weights).scatter_add_(1, outcome.ancestors, weights)
    return float((1 / shares.square().sum(1)).median())


def _errors(stages: Filter) -> tuple[float, float]:
    """The standard error of the pooled log evidence, and the greatest variance in one block."""
    variances = stages.genealogy.variances.mean(0)
    return math.sqrt(variances.sum() / stages.plan.runs), float(variances.max())


def _growth(stages: Filter, posterior: Posterior) -> float:
    growth = (_errors(stages)[0] / _AIM) ** 2
    return max(growth, 8.0) if posterior.doubts and growth < 8 else growth


def _from_filter(space: StateSpace, stages: Filter, outcome: Outcome) -> SequencePosterior:
    plan, (error, sudden), doubts = stages.plan, _errors(stages), []
    if space.resample and error > _DOUBTFUL:
        doubts.append(f"the particles lose ancestors so fast that the log evidence is ±{error:.1f}")
    elif space.resample and sudden > _SUDDEN * plan.runs:
        doubts.append("the data leave the particles behind: a stretch has few ancestors")
    alive = outcome.log_increments.cumsum(1).T.isfinite()  # a run counts until it dies
    return SequencePosterior(
        {str(key): value.cpu().unflatten(0, plan.shape) for key, value in stages.state.items()},
        outcome[:],
        filtered=stages.means(alive / alive.sum(1, keepdim=True).double()),
        sequential=True,
        warnings=doubts,
        replay=_Replay(space, plan, stages.width),
    )


def _from_passes(space: StateSpace, passes: list[static.Pass], plan: Plan) -> SequencePosterior:
    """The last pass's draws are shared among the runs. Early in the sequence the posterior is wide,
    so each step's filtered figures come from the pass that has the most effective draws there."""
    last, runs = passes[-1], plan.runs
    best = torch.stack([effective_size(each.running) for each in passes]).argmax(0)
    best[-1], steps = len(passes) - 1, torch.arange(len(best), device=best.device)
    by_run = [each.running.unflatten(1, (runs, -1)) for each in passes]
    running = torch.stack([each.logsumexp(2) - math.log(each.shape[2]) for each in by_run])
    running = running[best, steps].T
    means = [each.stages.means(each.running.softmax(1)) for each in passes]
    filtered = {k: torch.stack([m[k] for m in means])[best.cpu(), steps.cpu()] for k in means[-1]}

    weights = (last.outcome.log_weights + last.running[-1][:, None]).view(runs, -1)
    chosen = systematic(weights.softmax(1).nan_to_num(1.0), plan.particles)
    rows = chosen + weights.shape[1] * torch.arange(runs, device=chosen.device)[:, None]
    outcome = Outcome(
        weights.new_full(plan.shape, -math.log(plan.particles)),
        chosen // last.stages.plan.particles,
        last.outcome.ess.view(runs, -1, len(best)).sum(1),
        running.diff(prepend=running.new_zeros(runs, 1)).nan_to_num(-torch.inf, neginf=-torch.inf),
    )
    size = float(effective_size(last.running[-1]))
    doubts = [f"only {size:.0f} draws of {', '.join(last.draws.columns)} are effective"]
    return SequencePosterior(
        {str(key): value[rows].cpu() for key, value in last.stages.state.items()},
        outcome[:],
        filtered=filtered,
        sequential=True,
        warnings=doubts if size < _ENOUGH / 2 else [],
        replay=_Replay(space, last.stages.plan, last.stages.width, last.draws),
    )
