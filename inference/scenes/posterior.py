"""The posterior over the scenes behind one image.

posterior.best()  # [{"shape": "ball", ..., "pixel": [40.5, 77.5], "confidence": 1.0}, ...]
posterior.count_probs
posterior.fits  # false where the program cannot explain the image; `residual` shows where
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from inference.diagnostics.posterior import Calibration, Posterior
from inference.particles.loop import Outcome, Plan
from inference.scenes import checking, summaries
from inference.scenes.matching import Matched, Matcher
from inference.scenes.observations import Observation
from inference.scenes.scoring import Scorer
from programs.batch import Scenes, take
from programs.likelihoods import RUNG, Scatter
from programs.prior import Prior
from programs.scene import Scene

if TYPE_CHECKING:
    import pandas

DOUBTFUL = 0.05


@dataclass(repr=False, eq=False, kw_only=True)
class ScenePosterior(Posterior):
    """Weighted scenes. ``values`` holds what they share: ``count``, ``noise`` and the world."""

    scene: Scene
    observation: Observation
    particles: Scenes  #: run by run. One without weight may hold anything

    @cached_property
    def count_probs(self) -> Tensor:
        """P(0 objects), ..., P(``max_objects``)."""
        most = self.scene.max_objects
        counts = self.values["count"].flatten().clamp(max=most)
        return counts.bincount(self.weights.flatten(), most + 1)

    def best(self) -> list[dict[str, Any]]:
        """The objects of the most central particle of the likeliest count, in paint order.

        Each has its sites, with continuous ones as means over the particles' matching objects;
        their ``sd``; its ``pixel`` in the file; and its ``confidence``, the probability of a
        matching object with the same labels.
        """
        return summaries.describe(self._matcher, self._best, self.observation.letterbox)

    def objects(self, min_confidence: float = DOUBTFUL) -> list[dict[str, Any]]:
        """Every object that is at least this likely, in :meth:`best` or not; surest first."""
        matched = self._likely(min_confidence)
        return summaries.describe(self._matcher, matched, self.observation.letterbox)

    def label_probs(self, min_confidence: float | None = None) -> list[dict[str, dict[Any, float]]]:
        """``{site: {label: probability}}`` for each object, given that it is there.

        The objects are those of :meth:`best`, or of :meth:`objects` with this ``min_confidence``.
        """
        matched = self._best if min_confidence is None else self._likely(min_confidence)
        return summaries.label_probs(self._matcher, matched)

    def boxes(self) -> list[list[float]]:
        """Left, top, right and bottom of each object of :meth:`best`, hidden parts included, in
        the file's pixels."""
        box = self.observation.letterbox
        corners = summaries.boxes(self.scene, self.central).view(-1, 2).tolist()
        inside = [
            [min(max(value, 0.0), float(size)) for value, size in zip(point, box.source)]
            for point in map(box.to_source, corners)
        ]
        return [first + second for first, second in zip(inside[::2], inside[1::2])]

    @cached_property
    def central(self) -> Scenes:
        """The one particle behind :meth:`best`, :attr:`reconstruction` and :attr:`fits`."""
        return self.particles[self._weighty[self._centre, None]]

    @property
    def image(self) -> Tensor:
        """``[C, H, W]``: the observation, in the scene's frame and units."""
        return self.observation.pixels

    @cached_property
    def reconstruction(self) -> Tensor:
        """``[C, H, W]``: the best scene, rendered without noise."""
        return self.scene.render(self.central)[0]

    @cached_property
    def residual(self) -> Tensor:
        """``[C, H, W]``: the image less its reconstruction; zero where it is masked."""
        return checking.residual(self.observation, self.reconstruction)

    @cached_property
    def misfit(self) -> checking.Misfit | None:
        """The worst patch that the best scene does not explain, if there is one."""
        parts = self.scene, self.observation, self.central, self.reconstruction
        return checking.worst_misfit(*parts)

    @property
    def fits(self) -> bool:
        """Whether the best scene explains the image. At most 1% of the program's own images fail
        when inference is right."""
        return self.misfit is None

    def sample(self, draws: int | None = None, *, seed: int | None = None) -> dict[str, Any]:
        """One scene, or ``draws`` of them along a first dimension.

        Sites are as in the Pyro model, where the first ``count`` rows of a per-object site are
        used. ``"objects"`` has those rows as plain values.
        """
        rows = self._draw_rows(draws or 1, seed)
        scenes, most = self.particles[rows], self.scene.max_objects
        order = scenes.paint_order()[:, :most]
        used = take(scenes.objects, order)[take(scenes.present, order)]
        padded = self._prior.survey[0].repeat(len(rows), most, 1)
        padded[torch.arange(most, device=rows.device) < scenes.count[:, None]] = used
        described = iter(self.scene.describe(used))
        sites: dict[str, Any] = {
            "objects": [[next(described) for _ in range(n)] for n in scenes.count.tolist()],
            **{name: value.flatten(0, 1)[rows] for name, value in self.values.items()},
            **vars(self._prior.each.layout.unpack(padded)),
        }
        return {name: value[0] for name, value in sites.items()} if draws is None else sites

    @property
    def _prior(self) -> Prior:
        return self.scene.prior(self.weights.device)

    @cached_property
    def _weighty(self) -> Tensor:
        return self.weights.flatten().nonzero()[:, 0]

    @cached_property
    def _matcher(self) -> Matcher:
        rows = self._weighty
        return Matcher(self.scene, self.particles[rows], self.weights.flatten()[rows])

    @cached_property
    def _centre(self) -> int:
        return self._matcher.central(int(self.count_probs.argmax()))

    @cached_property
    def _best(self) -> Matched:
        return self._matcher.follow(self._centre)

    def _likely(self, least: float) -> Matched:
        if not 0 <= least <= 1:
            raise ValueError(f"min_confidence is a probability, not {least}")
        matched = self._matcher.others(self._best, least)
        confidence, order = (matched.same.double() @ self._matcher.weights).sort(
            descending=True, stable=True
        )
        return matched[order[confidence >= least - 1e-9]]

    def _value(self, name: str) -> Tensor:
        if name in self._prior.each.layout.names:
            raise ValueError(
                f"site {name!r} belongs to each object, and a scene's objects have no order to "
                "average over; best() and objects() give each object's mean and sd"
            )
        return super()._value(name)

    def _identities(self) -> Tensor:
        objects = self.particles.objects.where(self.particles.present[..., None], 0.0)
        objects = take(objects, self.particles.paint_order())
        return torch.cat([super()._identities(), objects.view(*self.weights.shape, -1)], -1)

    def _is_continuous(self) -> bool:
        """Particles that agree have collapsed only if they hold something continuous."""
        objects = self.count_probs[0] < 0.5 and not self._prior.columns.discrete.all()
        return bool(objects or not self._prior.world_columns.discrete.all())

    def _disagreements(self) -> list[str]:
        found = super()._disagreements()
        by_run = (self.weights / self.weights.sum(1, keepdim=True))[self._alive]
        if "noise" in self.values:  # its posterior can be narrower than a rung
            levels = (by_run * self.values["noise"][self._alive].log()).nansum(1)
            if levels.max() - levels.min() < 2 * RUNG:
                found = [doubt for doubt in found if not doubt.endswith("'noise'")]
        same = self.weights.new_zeros(len(self._best), self.weights.numel())
        same[:, self._weighty] = self._best.same.double()
        confidence = (same.unflatten(1, self.weights.shape)[:, self._alive] * by_run).sum(-1)
        if split := int((confidence.amax(1) - confidence.amin(1) > 0.5).sum()):
            found.append(f"the runs disagree about {split} of the objects")
        return found

    def _extra_groups(self, rows: Tensor) -> dict[str, Any]:
        from inference.diagnostics.arviz import dataset

        matched, layout = self._matcher.others(self._best, DOUBTFUL), self._prior.each.layout
        kept = matched.found.double() @ self._matcher.weights >= DOUBTFUL
        kept[: len(self._best)] = True
        matched, columns = matched[kept], torch.searchsorted(self._weighty, rows)
        found = matched.found.T[columns]
        values = matched.values.transpose(0, 1)[columns].where(found[..., None], torch.nan)
        sites = {
            site.name: values[..., site.columns].reshape(*found.shape, *site.example.shape)
            for site in layout
        }
        dims = {n: ["xy"] for n, v in sites.items() if n == "position" and v.shape[3:] == (2,)}
        leading = ["chain", "draw", "object"]
        return {"objects": dataset({"present": found} | sites, leading, dims, layout.labels)}

    def to_pandas(self) -> "pandas.DataFrame":
        """One row for each object of :meth:`best`, and one column for each number."""
        return summaries.table(self._prior, self.best())

    def _headline(self) -> list[str]:
        likely = [(n, p) for n, p in enumerate(self.count_probs.tolist()) if p >= 0.005]
        likely = sorted(sorted(likely, key=lambda pair: -pair[1])[:5])
        lines = [*super()._headline(), "fits"]
        if self.misfit is not None:
            lines[-1] = "DOES NOT FIT: worst at x = {:.0f}, y = {:.0f}".format(*self.misfit.pixel)
            if self.count_probs[-1] > 0.5:
                lines[-1] += "; the count is at max_objects"
        lines.append("count: " + ", ".join(f"{n} ({p:.0%})" for n, p in likely))
        if "noise" in self.values:
            lines[-1] += f"; noise: {self.mean('noise'):.3g}"
        return lines

    def __repr__(self) -> str:
        return super().__repr__() if len(self._best) else "\n".join(self._headline())

    def _repr_html_(self) -> str:
        return summaries.strip(self.image, self.reconstruction) + super()._repr_html_()


def collect(
    scorer: Scorer,
    observations: Sequence[Observation],
    scenes: Scenes,
    outcome: Outcome,
    plan: Plan,
    history: Mapping[str, Tensor] | None = None,
    warnings: Sequence[Sequence[str]] | None = None,
    calibrations: Sequence[Calibration | None] | None = None,
) -> list[ScenePosterior]:
    """One posterior for each image, from particles ordered by image, then run, then particle.

    ``outcome`` and ``history`` are by population, ``warnings`` and ``calibrations`` by image.
    """
    parts = scenes.objects, scenes.present, scenes.depth, scenes.world, scenes.noise
    scenes, layout = Scenes(*parts).to("cpu"), scorer.prior.world.layout
    shape, posteriors = (plan.runs, plan.particles), []
    for index, observation in enumerate(observations):
        runs = slice(index * plan.runs, (index + 1) * plan.runs)
        own = scenes[runs.start * plan.particles : runs.stop * plan.particles].clone()
        values = {"count": own.count.view(shape)}
        if isinstance(scorer.likelihood, Scatter):
            values["noise"] = scorer.ladder.scale(own.noise).view(shape)
        values |= vars(layout.unpack(own.world.unflatten(0, shape)))
        result = outcome[runs]
        stages = result.ess.shape[1]
        posteriors.append(
            ScenePosterior(
                values,
                result,
                {name: rows[runs, :stages].cpu() for name, rows in (history or {}).items()},
                labels=layout.labels,
                calibration=calibrations[index] if calibrations else None,
                warnings=list(warnings[index]) if warnings else [],
                scene=scorer.scene,
                observation=observation,
                particles=own,
            )
        )
    return posteriors
