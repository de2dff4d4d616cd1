"""What ``inference.smc`` gives for a scene: equally weighted draws from long chains."""

import copy
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.diagnostics.posterior import Diagnostics
from inference.particles.loop import Outcome
from inference.scenes import evidence, sampling
from inference.scenes.kernels.state import NOISE, SITES
from inference.scenes.posterior import ScenePosterior, values_of
from inference.scenes.sampling import Draws
from inference.scenes.target import Target
from programs.batch import Scenes
from programs.context import seeded
from programs.likelihoods import RUNG

_BATCHES = 4  # of a run's draws, whose means give its Monte Carlo error
_APART = 0.5  # posterior sds between the runs' means, beyond that error, that are a doubt
_DISPUTED, _MOST_DISPUTED = (
    0.9,
    0.02,
)  # a gap in confidence, and the share of objects that may have it
_QUICK = 2000.0  # microseconds for a frame, under which an export computes the evidence


@dataclass(frozen=True)
class _Diagnostics(Diagnostics):
    #: Of each run's log evidence, from the spread of its own chains.
    own_sd: list[float]

    @property
    def log_evidence_sd(self) -> float:
        """The greater of the spread between the runs and that within them."""
        return float(np.fmax(super().log_evidence_sd, self.own_sd[0]))


class ChainPosterior(ScenePosterior):
    """The evidence, and with it the stages and ``diagnostics``, is computed when first asked
    for."""

    def __init__(
        self, target: Target, runs: list[Draws], path: str, settings: tuple[Any, ...]
    ) -> None:
        counts = torch.from_numpy(np.concatenate([run.counts for run in runs]))
        worlds = torch.from_numpy(np.concatenate([run.worlds for run in runs]))
        found = torch.from_numpy(np.concatenate([run.objects for run in runs]))
        present = torch.arange(max(int(counts.max()), 1)) < counts[:, None]
        padded = found.new_zeros(*present.shape, found.shape[1]).index_put_((present,), found)
        world = worlds[:, SITES:].to(target.prior.survey_worlds.dtype)
        scenes = Scenes(padded[..., :-1], present, padded[..., -1], world, worlds[:, NOISE].long())
        values = values_of(target, scenes, len(runs))
        if target.scene.infers_density:
            with seeded(settings[0], counts.device):
                rates = torch._standard_gamma(values["count"] + 1.0) / (
                    1 + 1 / target.prior.mean_count
                )
            values["density"] = (
                torch.full_like(rates, target.rate) if target.rate else rates
            ) / math.prod(target.prior.size)
        super().__init__(
            values,
            None,  # type: ignore[arg-type]
            choices=target.prior.world.layout.labels,
            scene=target.scene,
            program=target.program,
            observation=target.observation,
            ladder=target.ladder,
            particles=scenes,
            path=path,
            power=runs[0].power,
        )
        del self.outcome, self.history
        for run in runs:
            run.objects = run.objects[:0]
        self._runs, self._fixed, self._settings = runs, target.fixed, settings
        self._quick = sampling.frame_cost(target, float(counts.max())) < _QUICK

    @cached_property
    def _evidence(self) -> evidence.Evidence:
        target = Target(
            self.scene, self.program, self.observation, self._fixed, np.zeros(1, np.int64)
        )
        return evidence.estimate(target, self.catalogue, self._runs, *self._settings)

    def _outcome(self, ess: Tensor, log_increments: Tensor) -> Outcome:
        shape = self.weights.shape
        return Outcome(
            self.weights.log().log_softmax(1),
            torch.arange(shape[1]).expand(shape),
            ess,
            log_increments,
        )

    @cached_property
    def outcome(self) -> Outcome:  # type: ignore[override]
        return self._outcome(self._evidence.outcome.ess, self._evidence.outcome.log_increments)

    @cached_property
    def history(self) -> dict[str, Tensor]:  # type: ignore[override]
        return self._evidence.history

    @cached_property
    def weights(self) -> Tensor:
        counts = self.values["count"]
        return torch.full_like(counts, 1 / counts.numel(), dtype=torch.float64)

    @cached_property
    def diagnostics(self) -> Diagnostics:
        known = super().diagnostics
        sd = self._evidence.sd if "_evidence" in vars(self) else math.nan
        return _Diagnostics(**vars(known), own_sd=[sd] * len(self._runs))

    def to_arviz(self, **options: Any) -> Any:
        """On a large or costly scene the evidence is NaN, unless it has been asked for."""
        if self._quick or "_evidence" in vars(self):
            return super().to_arviz(**options)
        unweighed, sizes = copy.copy(self), self.weights.new_full((len(self._runs), 1), self.ess)
        unweighed.outcome, unweighed.history = self._outcome(sizes, sizes * math.nan), {}
        return ScenePosterior.to_arviz(unweighed, **options)

    @cached_property
    def doubts(self) -> list[str]:
        found, most = [], self.scene.max_objects
        pressed = most and "count" not in self._fixed and self.count_probs[-1] > 0.5
        if pressed and self._prior_allows_fewer() and max(run.pressure for run in self._runs) > 1:
            found.append(f"the count presses against max_objects={most}: one more would fit better")
        if any(run.followed for run in self._runs):
            found.append("not every run's search reached the best scene, so there may be a better")
        if len(self._runs) > 1:
            found += [
                f"the runs disagree or drift in {name!r}"
                for name in self.values
                if self._differs(name)
            ][:5]
            if (count := len(self._disputed)) > _MOST_DISPUTED * len(self._best):
                found.append(f"the runs disagree about {count} of the objects")
        return found

    def _prior_allows_fewer(self) -> bool:
        return bool(self.program.prior.log_counts[:-1].isfinite().any())

    def _differs(self, name: str) -> bool:
        value = self.values[name].numpy().astype(float).reshape(*self.weights.shape, -1)
        if value.shape[1] < _BATCHES:
            return False
        # A whole number, or a rung of the noise, may be sure in one run and the next one in
        # another.
        value, grain = (np.log(value), 2 * RUNG) if name == "noise" else (value, 0.0)
        parts = np.array_split(value, _BATCHES, 1)
        batches = np.stack([part.mean(1) for part in parts], 1)
        error = np.sqrt(batches.var(1, ddof=1).mean(0) / _BATCHES)
        errors = 2 + math.sqrt(2 * math.log(value.shape[2]))  # more numbers, more chances
        grain = grain + 1e-6 * np.abs(value).max((0, 1))
        apart = value.mean(1).std(0, ddof=1) > _APART * value.std((0, 1)) + errors * error + grain
        within = np.mean([part.std(1) for part in parts], (0, 1))
        drift = np.abs((batches[:, -1] - batches[:, 0]).mean(0))
        return bool((apart | (drift > 3 * errors * within + grain + (name == "count"))).any())

    @cached_property
    def _disputed(self) -> np.ndarray:
        catalogue, runs = self.catalogue, len(self._runs)
        run = catalogue.draw // self.weights.shape[1]
        chances = np.stack(
            [runs * catalogue.total(catalogue.same * (run == each)) for each in range(runs)]
        )
        return np.flatnonzero(np.ptp(chances, axis=0) > _DISPUTED)

    def disputed(self) -> list[dict[str, Any]]:
        """The objects of which one run is sure, and which another hardly ever has."""
        return self._describe(self._disputed)

    def _title(self) -> str:
        known = f", log evidence {self.log_evidence:.2f}" if "_evidence" in vars(self) else ""
        return "ScenePosterior: {} × {} draws".format(*self.weights.shape) + known
