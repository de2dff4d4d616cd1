"""What inference returns: weighted particles, the evidence, and reasons for doubt."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from inference.particles.loop import Outcome, effective_size
from programs.context import seeded

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

Values = dict[str, Tensor]
Dims = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Calibration:
    """How :func:`inference.importance` widened the likelihood. The weights are then tempered."""

    target: float  #: the ESS fraction that was asked for
    reached: bool
    power: float | None  #: the likelihood's exponent, where that is what was chosen
    sigma: float | None  #: the widened likelihood's scale, if it is a Gaussian with one scale

    def __str__(self) -> str:
        chosen = {"sigma": self.sigma, "the likelihood's power": self.power}
        text = ", ".join(f"{name} is {value:.3g}" for name, value in chosen.items() if value)
        if self.reached:
            return f"{text}, for ESS/K = {self.target:g}"
        return f"{text}; ESS/K = {self.target:g} cannot be reached by widening the likelihood"


@dataclass(frozen=True)
class Diagnostics:
    """Figures that know about weights. Each list has one entry for each run."""

    ess: list[float]  #: of the final weights
    ancestors: list[int]  #: first-stage particles that still have a descendant with weight
    distinct: list[int]  #: different particles with weight
    pareto_k: list[float]  #: the weights' tail shape; NaN where they have no tail to fit
    log_evidence: list[float]
    stages: list[int]

    @property
    def log_evidence_sd(self) -> float:
        """The spread between runs; NaN for one run, or where the evidence was not computed."""
        if len(self.log_evidence) < 2 or any(map(math.isnan, self.log_evidence)):
            return math.nan
        return float(_doubles(self.log_evidence).std().nan_to_num(math.inf))


def _doubles(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def pareto_k(log_weights: Tensor) -> float:
    """The shape of a generalised Pareto fit to the largest weights. Above 0.7, distrust them."""
    weights = (log_weights[log_weights > -torch.inf] - log_weights.max()).exp().sort().values
    size = int(min(len(weights) / 5, 3 * math.sqrt(len(weights))))
    tail = weights[len(weights) - size :] - weights[len(weights) - size - 1]
    if len(tail.unique()) < 5 or tail[size // 4 - 1] <= 1e-6 * weights[-size]:
        return math.inf if effective_size(log_weights) < size else math.nan
    with tail.device, suppress(ZeroDivisionError):  # ties can put a point of its grid on a pole
        return float(fit_generalized_pareto(tail)[0])
    return math.nan


@dataclass(repr=False, eq=False)
class Posterior:
    """Weighted particles from independent runs, which count equally. Tensors are on the CPU."""

    values: dict[str, Tensor]  #: each site or state key, ``[runs, particles, ...]``
    outcome: Outcome
    history: dict[str, Tensor] = field(default_factory=dict)  #: by stage, ``[runs, stages]``
    dims: Dims = field(default_factory=dict)  #: names for a value's own dimensions
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)  #: each Choice's labels
    #: For a sequence: each state key's mean given the observations so far, ``[steps, ...]``.
    filtered: dict[str, Tensor] = field(default_factory=dict)
    sequential: bool = False
    calibration: Calibration | None = None
    warnings: list[str] = field(default_factory=list)  #: doubts that the sampler itself raised

    @property
    def log_evidence(self) -> float:
        """The log of the runs' mean estimate of p(observation), with every constant."""
        estimates = self.outcome.log_evidence
        return float(estimates.logsumexp(0)) - math.log(len(estimates))

    @property
    def log_increments(self) -> Tensor:
        """The evidence by stage. For a sequence, entry t is log p(y[t] | the y before it)."""
        running = self.outcome.log_increments.cumsum(1).logsumexp(0)
        return running.diff(prepend=running.new_full((1,), math.log(len(self.weights))))

    @cached_property
    def weights(self) -> Tensor:
        """``[runs, particles]``, summing to 1."""
        weights = self.outcome.log_weights.exp() * self._alive[:, None]
        return weights / weights.sum()

    @property
    def log_weights(self) -> Tensor:
        """``[runs, particles]``, not normalised: a run's mean weight is its evidence."""
        outcome = self.outcome
        return outcome.log_weights + outcome.log_evidence[:, None] + math.log(self.weights.shape[1])

    @property
    def _alive(self) -> Tensor:
        """A run whose evidence is NaN has not had it computed."""
        return self.outcome.log_evidence != -torch.inf

    @property
    def ess(self) -> float:
        """The effective sample size of a run's final weights, averaged over runs."""
        return float(effective_size(self.weights.log()).mean())

    @property
    def sigma(self) -> float | None:
        """The likelihood's scale that calibrated importance sampling chose."""
        return self.calibration and self.calibration.sigma  # type: ignore[return-value]

    def mean(self, name: str) -> Tensor:
        """The posterior mean of a site or state key."""
        value = self._value(name)
        weighty = self.weights > 0  # a particle without weight may hold anything, even NaN
        mean = torch.tensordot(self.weights[weighty], value[weighty].double(), 1)
        return mean.to(value.dtype if value.is_floating_point() else torch.float32)

    def sd(self, name: str) -> Tensor:
        """The posterior standard deviation of a site or state key."""
        mean, weighty = self.mean(name), self.weights > 0
        squares = (self._value(name)[weighty].double() - mean).square()
        return torch.tensordot(self.weights[weighty], squares, 1).sqrt().to(mean.dtype)

    def _value(self, name: str) -> Tensor:
        if name not in self.values:
            raise ValueError(f"there is no site {name!r}; the sites are {list(self.values)}")
        return self.values[name]

    def sample(self, draws: int | None = None, *, seed: int | None = None) -> dict[str, Tensor]:
        """One draw of every site, or ``draws`` of them along a first dimension."""
        rows = self._draw_rows(draws, seed)
        return {name: value.flatten(0, 1)[rows] for name, value in self.values.items()}

    def _draw_rows(self, draws: int | None, seed: int | None) -> Tensor:
        if draws is not None and draws < 1:
            raise ValueError(f"draws must be at least 1, not {draws}")
        with seeded(seed, self.weights.device):
            points = torch.rand(draws or 1, dtype=torch.float64, device=self.weights.device)
        total = self.weights.flatten().cumsum(0)
        rows = torch.searchsorted(total / total[-1], points, right=True)
        return rows[0] if draws is None else rows

    def _identities(self) -> Tensor:
        """``[runs, particles, n]``: rows that are equal where particles are."""
        flat = [value.reshape(*self.weights.shape, -1).double() for value in self.values.values()]
        return torch.cat([self.weights[..., None][..., :0], *flat], -1)

    def _distinct(self, rows: Tensor) -> list[Tensor]:
        """For each run, one key for each different row with more than a negligible weight."""
        log_weights = self.outcome.log_weights
        weighty = log_weights > log_weights.amax(1, keepdim=True) - 20
        # Irrational multipliers tell rows apart without sorting whole rows.
        multipliers = torch.arange(2, rows.shape[-1] + 2, device="cpu").double().sqrt().sin()
        keys = (rows.nan_to_num(0.0, 0.0, 0.0) * multipliers).sum(-1)
        return [run[kept].unique() for run, kept in zip(keys, weighty)]

    @cached_property
    def diagnostics(self) -> Diagnostics:
        return Diagnostics(
            ess=effective_size(self.weights.log()).tolist(),
            ancestors=[len(run) for run in self._distinct(self.outcome.ancestors[..., None])],
            distinct=[len(run) for run in self._distinct(self._identities())],
            pareto_k=[pareto_k(run) for run in self.outcome.log_weights],
            log_evidence=self.outcome.log_evidence.tolist(),
            stages=(~self.outcome.ess.isnan()).sum(1).tolist(),
        )

    @cached_property
    def doubts(self) -> list[str]:
        """Every reason that the run gives to distrust it."""
        found, figures, count = list(self.warnings), self.diagnostics, self.weights.shape[1]
        few = min(max(0.05 * count, 5), 50)
        lowest = float(self.outcome.ess.nan_to_num(math.inf).min())
        if not self._alive.all():
            found.append("a run lost all its particles")
        elif min(figures.ess) < few or lowest < min(few, 20):
            found.append(f"the ESS fell to {min(lowest, *figures.ess):.1f} of {count}")
        elif self.sequential and len(figures.ess) > 1:
            found += self._collapsed(few)
        elif min(figures.distinct) < few and self._is_continuous():
            found.append(f"a run has only {min(figures.distinct)} distinct particles")
        elif any(k > 0.7 and ess < 0.3 * count for k, ess in zip(figures.pareto_k, figures.ess)):
            found.append("the weights are heavy-tailed (Pareto k is above 0.7)")
        # Two runs say little of their own spread, so a filter reads it from its genealogy.
        if figures.log_evidence_sd > 1 + 0.5 * self.sequential:
            found.append(f"the log evidence has sd {figures.log_evidence_sd:.1f} between runs")
        return found + self._disagreements()[:5]

    def _collapsed(self, few: float) -> list[str]:
        """A filter cannot renew a static parameter. Its last few values differ between runs, as
        those of a constant or a discrete key do not."""
        for name, value in self.values.items():
            keys = self._distinct(value.reshape(*self.weights.shape, -1))
            if (least := min(map(len, keys))) < few and not torch.isin(keys[0], keys[1]).any():
                return [f"a run has only {least} distinct values of {name!r}"]
        return []

    def _is_continuous(self) -> bool:
        return any(v.is_floating_point() and v.frac().any() for v in self.values.values())

    def _disagreements(self) -> list[str]:
        """Sites whose mean differs between runs by a large share of their spread."""
        if self._alive.sum() < 2:
            return []
        weights = self.outcome.log_weights[self._alive].exp()[..., None]
        chance = 3 / math.sqrt(max(min(self.diagnostics.ess), 1))
        found = []
        for name, value in self.values.items():
            value = (
                value[self._alive].reshape(*weights.shape[:2], -1).double().where(weights > 0, 0)
            )
            means = (weights * value).sum(1)
            spread = self.sd(name).flatten() + 1e-6 * means.abs().amax(0)
            if (means.std(0) > max(0.5, chance) * spread).any():
                found.append(f"the runs disagree about {name!r}")
        return found

    @property
    def converged(self) -> bool:
        """False when the run gives reason to distrust it; :attr:`doubts` says why."""
        return not self.doubts

    def to_arviz(
        self,
        *,
        coords: Mapping[str, Sequence[Any]] | None = None,
        dims: Dims | None = None,
        prior: bool = False,
    ) -> Any:
        """Runs as chains, in an ``InferenceData`` on ArviZ 0.x and a ``DataTree`` on 1.x.

        Args:
            coords: Labels along a dimension, as in ``{"school": names}``.
            dims: Names for a site's own dimensions, as in ``{"beta": ["predictor"]}``.
            prior: Also make the groups ``prior`` and ``prior_predictive``.
        """
        from inference.diagnostics.arviz import to_arviz

        return to_arviz(self, coords or {}, dims or {}, prior)

    def plot_stages(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Each run's temperature, ESS and acceptance by stage, and its evidence."""
        from inference.diagnostics.plots import plot_stages

        return plot_stages(self, path)

    def _observed(self) -> Values:
        """The data by site, with NaN where it is masked: ArviZ's ``observed_data``."""
        return {}

    def _predict(self, rows: Tensor) -> tuple[Values, Values]:
        """``posterior_predictive`` and the pointwise ``log_likelihood``, ``[runs, draws, ...]``,
        of these ``[runs, draws]`` flat particles. A point that is always 0 counts as masked."""
        return {}, {}

    def _prior(self, draws: int) -> tuple[Values, Values]:
        """``prior`` and ``prior_predictive``, ``[1, draws, ...]``."""
        raise ValueError("prior=True needs a Pyro model, which this posterior does not hold")

    def _by_step(self) -> dict[str, Values]:
        return {"filtered": self.filtered} if self.filtered else {}

    def _extra_groups(self, rows: Tensor) -> dict[str, Any]:
        """More ArviZ groups, given the ``[runs, draws]`` particles that were exported."""
        return {}

    def to_pandas(self) -> "pandas.DataFrame":
        """The mean and sd of each element of each site."""
        import numpy
        import pandas

        rows = {}
        for name in self.values:
            mean, sd = self.mean(name), self.sd(name)
            for index in numpy.ndindex(*mean.shape):
                label = f"{name}{list(index)}" if index else name
                rows[label] = [float(mean[index]), float(sd[index])]
        return pandas.DataFrame.from_dict(rows, orient="index", columns=["mean", "sd"])

    def _headline(self) -> list[str]:
        runs, count = self.weights.shape
        lines = [
            f"{type(self).__name__}: {runs} × {count} particles, ESS {self.ess:.0f}, "
            f"log evidence {self.log_evidence:.2f}",
            "converged" if self.converged else "NOT CONVERGED: " + "; ".join(self.doubts),
        ]
        if self.calibration is not None:
            lines.append(f"tempered: {self.calibration}")
        return lines

    def __repr__(self) -> str:
        table = self.to_pandas().to_string(max_rows=30, float_format="{:.3g}".format)
        return "\n".join([*self._headline(), table])

    def _repr_html_(self) -> str:
        from html import escape

        table = self.to_pandas().to_html(max_rows=30, float_format="{:.3g}".format)
        return f"<p>{'<br>'.join(map(escape, self._headline()))}</p>{table}"
