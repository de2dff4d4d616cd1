"""The evidence, by tempering from a proposal that is fitted to the posterior's draws.

The proposal q is multi-Bernoulli: each entry of the catalogue is there with its own chance, and a
few objects from the prior join them. The path is ``q^(1-b) (prior likelihood)^b``, with the moves
that sample the posterior. The particles are a few long chains, as in waste-free SMC (Dau and
Chopin, 2022).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from inference.particles import loop
from inference.particles.loop import Outcome, Plan
from inference.particles.tempering import Tempering
from inference.scenes import components, coordinates, sampling, threads
from inference.scenes.catalogue import Catalogue
from inference.scenes.chain import Chain
from inference.scenes.kernels import jobs, world
from inference.scenes.kernels.proposal import EXTRA
from inference.scenes.sampling import Draws
from inference.scenes.target import Target
from programs.context import derive_seed, seeded

_RARE = 0.1  # an entry that is less likely is left to the prior's share of the proposal
_LENGTH = 10  # of each chain
#: As many particles as can be drawn in so many microseconds, within these bounds.
_MICROSECONDS, _FEWEST, _MOST = 8000, 40, 2000
_SMALL = 1024  # pixels in a frame whose evidence can be made precise
#: For other frames and for those: the sd at which a second estimate aims, and its microseconds.
_SECOND = (0.2, 150_000), (0.07, 2_250_000)
_MOST_STAGES, _MOST_COSTLY_STAGES = 2000, 6
_EFFORT = 0.3  # between two particles, as a share of that between two of the posterior's draws
_WALL = -1e6  # stands for a forbidden pair, which q may draw and tempering then removes
_GUESSED = 4  # the draws that a width from the chain's own steps is worth


@dataclass
class Evidence:
    outcome: Outcome
    history: dict[str, Tensor]
    sd: float  #: of one run's log evidence, from the spread of its own chains
    stalled: bool


def _proposal(
    target: Target, catalogue: Catalogue, runs: Sequence[Draws]
) -> tuple[np.ndarray, np.ndarray, float]:
    """Components with the entries' moments, their weights, and the mean number of other objects."""
    axes, scales = runs[0].axes, catalogue.scales
    chances, numbers = catalogue.total(np.ones(1)).clip(max=1), int((axes.labels == 0).sum())
    centres = catalogue.values[catalogue.example]
    gaps, covariances = [], np.zeros((catalogue.size, numbers, numbers))
    for index in range(numbers):
        centres[:, index], own = catalogue.centred(catalogue.values[:, index], axes.period[index])
        gaps.append(own)
        for other in range(index + 1):
            covariances[:, index, other] = covariances[:, other, index] = catalogue.mean(
                own * gaps[other]
            )
    masses = scales.mass_rate * (centres[:, scales.mass, None] - target.status["mass_centre"])
    guessed = (
        np.minimum(np.exp(axes.log_width + axes.gain * masses) / 2.4, axes.spread)[:, :numbers] ** 2
    )
    share = (_GUESSED * numbers / (_GUESSED * numbers + chances * len(catalogue.counts)))[
        :, None, None
    ]
    guessed = np.sqrt(guessed * np.diagonal(covariances, axis1=1, axis2=2).clip(guessed / 100))
    covariances = (1 - share) * covariances + share * guessed[..., None] * np.eye(numbers)
    _by_cell(axes, centres, covariances)
    doubts = np.zeros_like(centres)
    for index in range(numbers, len(axes)):
        differs = catalogue.values[:, index] != centres[catalogue.entry, index]
        doubts[:, index] = catalogue.total(differs) / chances / (1 - 1 / axes.labels[index])
    kept, reach = chances >= _RARE, target.program.halo * bool(target.program.placement)
    found = components.gaussians(axes, centres[kept], covariances[kept], doubts[kept], reach)
    weights = np.stack([chances[kept] + EXTRA, chances[kept].clip(max=0.99)], 1)
    return found, weights, float(chances[~kept].sum()) + 0.05


def _by_cell(axes: np.recarray, centres: np.ndarray, covariances: np.ndarray) -> None:
    """A draw is spread evenly over its cell, so take that spread off (Sheppard's correction)."""
    for index in np.flatnonzero((axes.cell > 0) & (axes.whole == 0)):
        cell, variance = axes.cell[index], covariances[:, index, index].copy()
        narrow = variance < cell**2 / 6
        centres[narrow, index] = (np.floor(centres[narrow, index] / cell) + 0.5) * cell
        covariances[narrow, index, :] = covariances[narrow, :, index] = 0.0
        covariances[:, index, index] = np.where(
            narrow, (variance - cell**2 / 12).clip(cell**2 / 40), variance
        )


def _world_proposal(runs: Sequence[Draws]) -> np.ndarray:
    axes, worlds = runs[0].world_axes, np.concatenate([run.worlds for run in runs])
    values, numbers = coordinates.read(worlds, axes), axes.labels == 0
    gaps = np.where(
        axes.period > 0,
        (values - values[0] + axes.period / 2) % axes.period.clip(1e-300) - axes.period / 2,
        values - values[0],
    )
    centre, doubts = values[0] + gaps.mean(0), np.zeros(len(axes))
    for index in np.flatnonzero(~numbers):
        options, counts = np.unique(values[:, index], return_counts=True)
        centre[index] = options[counts.argmax()]
        doubts[index] = (1 - counts.max() / len(values)) / (1 - 1 / axes.labels[index])
    gaps, smooth = (gaps - gaps.mean(0))[:, numbers], runs[0].directions.shape[2]
    guessed, fitted = (
        np.diag(np.exp(2 * axes.log_width[numbers].clip(max=0))),
        runs[0].directions[world.AXES, :smooth],
    )
    guessed[:smooth, :smooth] = fitted.T @ fitted
    weight = _GUESSED * max(smooth, 1) ** 2
    centres, covariances = (
        centre[None],
        ((gaps.T @ gaps + weight * guessed) / (len(gaps) + weight))[None],
    )
    _by_cell(axes[numbers], centres[:, numbers], covariances)
    return components.gaussians(axes, centres, covariances, doubts)[0]


class _Path(Tempering):
    def __init__(
        self, chains: list[Chain], plan: Plan, count: float, schedule: Sequence[float] | None
    ) -> None:
        super().__init__(plan, schedule=schedule)
        self.chains, self.count, self.variances = (
            chains,
            count,
            torch.zeros(plan.runs, dtype=torch.float64),
        )
        self.max_stages = (
            _MOST_COSTLY_STAGES
            if sampling.is_costly(target := chains[0].target)
            and math.prod(target.prior.size) > _SMALL
            else _MOST_STAGES
        )
        self.workers = torch.get_num_threads() if chains[0].target.compiled else 1
        self._each(self._draw, range(plan.runs))

    def _each(self, work: object, runs: Sequence[int]) -> list[float]:
        return threads.spread(work, runs, self.workers, self.chains[0].target.stop)  # type: ignore[arg-type]

    def _draw(self, run: int) -> None:
        self.chains[run].do(
            [(jobs.DRAW, 0, 0), (jobs.RECORD, 0, 0), (jobs.WEIGH, 0, 0)] * self.plan.particles
        )

    def log_ratio(self) -> Tensor:
        facts = [
            c.state.draw_facts[c.status.recorded - self.plan.particles : c.status.recorded]
            for c in self.chains
        ]
        return torch.from_numpy(
            np.concatenate(facts)[:, [jobs.LOG_LIKELIHOOD, jobs.LOG_RATIO]].sum(1)
        )

    def observe(self, weights: Tensor, totals: Tensor) -> None:
        """Add this stage's variance, from those of the chains' own mean weights."""
        means = weights.view(len(weights), -1, _LENGTH if len(self.betas) > 1 else 1).mean(2)
        self.variances += means.var(1) / means.shape[1] / means.mean(1).square()

    def resample(self, rows: Tensor) -> None:
        self.parents = (rows.view(self.plan.shape) % self.plan.particles).numpy()

    def mutate(self, populations: Tensor) -> Tensor:
        return torch.tensor(self._each(self._move, populations.tolist()))

    def _move(self, run: int) -> float:
        chain, status = self.chains[run], self.chains[run].status
        starts = self.parents[run, chain.random.integers(_LENGTH) :: _LENGTH]
        chain.hold(*chain.held(status.recorded - self.plan.particles + starts))
        status.beta, chain.tiles.tried, chain.tiles.accepted = float(self.beta[run]), 0, 0
        steps = [
            *sampling.round_of_moves(chain, self.count, _EFFORT),
            (jobs.RECORD, 0, 0),
            (jobs.WEIGH, 0, 0),
        ]
        chain.do(*([(jobs.LOAD, 0, start), *steps * _LENGTH] for start in range(len(starts))))
        return chain.tiles.accepted.sum() / max(chain.tiles.tried.sum(), 1)

    def blame(self, population: int) -> str:
        return "the prior rules out every scene that was proposed for the evidence"


def estimate(
    target: Target,
    catalogue: Catalogue,
    runs: Sequence[Draws],
    seed: int,
    particles: int | None,
    schedule: Sequence[float] | None,
    resampling: str,
) -> Evidence:
    """It is that of the likelihood itself, whatever its power in the posterior.

    If a first estimate is rough and more particles are affordable, a second takes its place.
    """
    found, weights, clutter = _proposal(target, catalogue, runs)
    count, paths = float(catalogue.weights @ catalogue.counts), list[_Path]()

    def chain_for(run: Draws, index: int) -> Chain:
        chain = Chain(target, derive_seed(seed, "evidence", len(paths), index))
        chain.status.independent, chain.workers, chain.status.beta = 0, 1, 0.0
        chain.status.clutter, chain.status.wall = clutter, _WALL
        chain.axes[:], chain.world_axes[:] = run.axes, run.world_axes
        chain.world[:] = run.worlds[-1]
        chain.replace(directions=run.directions, world_component=_world_proposal(runs))
        chain.propose(found, weights)
        return chain

    def temper(size: float) -> Evidence:
        plan = Plan(_LENGTH * math.ceil(size / _LENGTH), len(runs), torch.device("cpu"), resampling)
        with seeded(derive_seed(seed, "evidence", len(paths)), plan.device):
            chains = [chain_for(run, index) for index, run in enumerate(runs)]
            paths.append(path := _Path(chains, plan, count, schedule))
            outcome = loop.run(path, plan)
        outcome.log_increments[:, 0] += target.log_constant + target.image_constant()
        sd = float(path.variances.nan_to_num(math.inf).mean().sqrt())
        return Evidence(outcome, path.history(), sd, bool(path.stalled.any()))

    def work() -> Evidence:
        cost = sampling.frame_cost(target, count)
        size = max(min(max(_MICROSECONDS / cost, _FEWEST), _MOST), particles or 0)
        first = temper(size)
        aim, budget = _SECOND[math.prod(target.prior.size) <= _SMALL]
        more = min(size * (first.sd / aim) ** 2, budget / cost / first.outcome.ess.shape[1])
        return temper(more) if schedule is None and more > 2 * size else first

    def show() -> None:  # the steps in beta grow about geometrically
        meter.show(float(paths[-1].beta.min()) ** 0.2 if paths else 0)

    with threads.Meter("evidence") as meter:
        return threads.watch(work, target.stop, show)
