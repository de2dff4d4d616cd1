"""The posterior over the scenes behind one image.

posterior.best()  # [{"shape": "ball", ..., "pixel": [40.5, 77.5], "confidence": 1.0}, ...]
posterior.count_probs
posterior.fits  # false where the program cannot explain the image; `residual` shows where
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from inference.diagnostics.posterior import Posterior
from inference.scenes import checking, counting, masks, summaries
from inference.scenes.catalogue import Catalogue
from inference.scenes.kernels.state import DEPTH, SITES, X, Y
from inference.scenes.observations import Observation
from inference.scenes.program import Program
from inference.scenes.scoring import rows_of
from inference.scenes.target import Target
from programs.batch import Scenes, take
from programs.likelihoods import Given, Ladder, Scatter
from programs.scene import Scene

if TYPE_CHECKING:
    import pandas

DOUBTFUL, LIKELY = 0.05, 0.5


def values_of(target: Target, scenes: Scenes, runs: int) -> dict[str, Tensor]:
    """What a draw's objects share, ``[runs, particles, ...]``: the count, the noise and the
    world."""
    values = {"count": scenes.count}
    if isinstance(target.scene.likelihood, Scatter):
        values["noise"] = target.ladder.scale(scenes.noise)
    values |= vars(target.prior.world.layout.unpack(scenes.world))
    return {name: value.unflatten(0, (runs, -1)) for name, value in values.items()}


@dataclass(repr=False, eq=False, kw_only=True)
class ScenePosterior(Posterior):
    """Weighted scenes. ``values`` holds what they share: ``count``, ``noise`` and the world."""

    scene: Scene  #: with the image's size, if it had none
    program: Program
    observation: Observation
    ladder: Ladder
    particles: Scenes  #: run by run. One without weight may hold anything
    path: str  #: "compiled", or which parts of the program were called back in Python, and why
    power: float = 1.0  #: of the likelihood: under ``Textured``, the share of independent pixels

    @cached_property
    def count_probs(self) -> Tensor:
        """P(0 objects), ..., P(``max_objects``); with no cap, up to the most in any draw."""
        most = self.scene.max_objects
        counts = self.values["count"].flatten()
        counts = counts if most is None else counts.clamp(max=most)
        return counts.bincount(self.weights.flatten(), (most or 0) + 1)

    def count_in(self, region: Any = None, probability: float = 0.9) -> counting.Count:
        """How many objects lie in a region, with a central interval of at least this probability.

        ``region`` is a box (left, top, right, bottom) or a boolean mask, in the file's pixels. By
        default it is the whole image, which leaves out any object beyond its edge.
        """
        catalogue, box = self.catalogue, self.observation.letterbox
        x, y = box.to_source([catalogue.rows[:, X], catalogue.rows[:, Y]])  # type: ignore[list-item]
        draws = catalogue.draw[counting.inside(region, x, y, box.source)]
        counts = np.bincount(draws, minlength=len(catalogue.counts))
        return counting.Count.of(counts, catalogue.weights, probability)

    def best(self) -> list[dict[str, Any]]:
        """The catalogue that the draws agree on: ``objects(0.5)``."""
        return self._describe(self._best)

    def objects(self, min_confidence: float = DOUBTFUL) -> list[dict[str, Any]]:
        """Every object that is at least this likely: the surest first, and otherwise in paint
        order.

        Each has its sites, with continuous ones and each ``pyro.deterministic`` as means over the
        draws that have it; their ``sd``; its ``pixel`` in the file; and its ``confidence``, the
        probability that it exists with those labels.
        """
        return self._describe(self._likely(min_confidence))

    def label_probs(self, min_confidence: float = LIKELY) -> list[dict[str, dict[Any, float]]]:
        """``{site: {label: probability}}`` for each of those objects, given that it is there."""
        return summaries.label_probs(
            self.program.prior, self.catalogue, self._likely(min_confidence)
        )

    def boxes(self) -> list[list[float]]:
        """Left, top, right and bottom of each object of :meth:`best`, hidden parts included, in
        the file's pixels."""
        box, objects = self.observation.letterbox, self._moments[0][self._best]
        corners = masks.boxes(self.program.prior, objects, self.central.world).view(-1, 2).tolist()
        inside = [
            [min(max(value, 0.0), float(size)) for value, size in zip(point, box.source)]
            for point in map(box.to_source, corners)
        ]
        return [first + second for first, second in zip(inside[::2], inside[1::2])]

    def labels(self) -> np.ndarray:
        """A label image in the file's pixels: 0 for the background, and n for ``best()[n - 1]``.

        Each object is drawn alone at its mean, and claims the pixels where it has over 1/e of its
        own greatest contrast, so one that is nearly all beyond the frame may have none. The greater
        share wins a pixel or, where paint order matters, the upper object.
        """
        objects, catalogue = self._moments[0][self._best], self.catalogue
        depths = torch.from_numpy(catalogue.mean(catalogue.rows[:, DEPTH])[self._best])
        frame = masks.labels(self.program.prior, objects, depths, self.central.world)
        return masks.to_source(frame, self.observation.letterbox)

    @cached_property
    def central(self) -> Scenes:
        """The draw that is most like :meth:`best`. It is behind ``reconstruction`` and ``fits``."""
        return self.particles[self._weighty[self.catalogue.central(), None]]

    @property
    def image(self) -> Tensor:
        """``[C, H, W]``: the observation, in the scene's frame and units."""
        return self.observation.pixels

    @cached_property
    def reconstruction(self) -> Tensor:
        """``[C, H, W]``: the central draw, rendered without noise, in the image's units."""
        return self.scene.likelihood.to_pixels(self._rendering, self._given(self.central))[0]

    @cached_property
    def _rendering(self) -> Tensor:
        return self.scene.render(self.central)

    @cached_property
    def residual(self) -> Tensor:
        """``[C, H, W]``: the image less its mean under the central draw, which allows for noise
        that is clipped. It is zero where the image is masked."""
        mean = self.scene.likelihood.expected(self._rendering, self._given(self.central))
        return checking.masked(self.observation, self.image - mean[0])

    @cached_property
    def misfit(self) -> checking.Misfit | None:
        """The worst patch that the central draw does not explain, if there is one."""
        parts = self.scene, self.observation, self.central, self._rendering[0]
        return checking.worst_misfit(*parts, self._given(self.central), self.power < 1)

    @property
    def fits(self) -> bool:
        """Whether the scene explains the image. At most 1% of the program's own images fail when
        inference is right."""
        return self.misfit is None

    def sample(self, draws: int | None = None, *, seed: int | None = None) -> dict[str, Any]:
        """One scene, or ``draws`` of them along a first dimension.

        Sites are as in the Pyro model, where the first ``count`` rows of a per-object site are
        used. ``"objects"`` has those rows as plain values.
        """
        rows, prior = self._draw_rows(draws or 1, seed), self.program.prior
        scenes = self.particles[rows]
        most = self.scene.max_objects or max(int(scenes.count.max()), 1)
        order = scenes.paint_order()[:, :most]
        used = take(scenes.objects, order)[take(scenes.present, order)]
        padded = prior.survey[0].repeat(len(rows), most, 1)
        padded[torch.arange(most, device=rows.device) < scenes.count[:, None]] = used
        described = iter(self.scene.describe(used))
        sites: dict[str, Any] = {
            "objects": [[next(described) for _ in range(n)] for n in scenes.count.tolist()],
            **{name: value.flatten(0, 1)[rows] for name, value in self.values.items()},
            **vars(prior.each.layout.unpack(padded)),
        }
        return {name: value[0] for name, value in sites.items()} if draws is None else sites

    @cached_property
    def catalogue(self) -> Catalogue:
        scenes, weights = self.particles, self.weights.flatten()
        if len(self._weighty) < len(weights):
            scenes, weights = scenes[self._weighty], weights[self._weighty]
        rows, area = rows_of(self.program.prior, scenes), math.prod(self.program.prior.size)
        return Catalogue(
            rows, scenes.count.numpy(), weights.numpy(), self.program.coordinates, area
        )

    def _given(self, scenes: Scenes) -> Given:
        scale = self.ladder.scale(scenes.noise).view(-1, 1, 1, 1)
        world, maps = (
            self.program.prior.world_record(scenes.world),
            self.observation.maps(self.scene.likelihood),
        )
        return Given(scale, self.observation.step, world, True, **maps)

    @cached_property
    def _weighty(self) -> Tensor:
        return self.weights.flatten().nonzero()[:, 0]

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor, np.ndarray]:
        return summaries.moments(self.program.prior, self.catalogue)

    @cached_property
    def _derived(self) -> summaries.Derived:
        worlds = self.particles.world[self._weighty]
        return summaries.derived(self.program.prior, self.catalogue, worlds)

    @cached_property
    def _best(self) -> np.ndarray:
        return self.catalogue.likely(LIKELY)

    def _likely(self, least: float) -> np.ndarray:
        if not 0 <= least <= 1:
            raise ValueError(f"min_confidence is a probability, not {least}")
        return self.catalogue.likely(least)

    def _describe(self, entries: np.ndarray) -> list[dict[str, Any]]:
        parts = (part[entries] for part in (*self._moments, self.catalogue.confidence))
        derived = {name: (m[entries], s[entries]) for name, (m, s) in self._derived.items()}
        return summaries.describe(self.scene, self.observation.letterbox, derived, *parts)

    def _value(self, name: str) -> Tensor:
        if name in self.program.prior.each.messages:
            raise ValueError(
                f"site {name!r} belongs to each object, and a scene's objects have no order to "
                "average over; best() and objects() give each object's mean and sd"
            )
        return super()._value(name)

    def _identities(self) -> Tensor:
        objects = self.particles.objects.double().where(self.particles.present[..., None], 0.0)
        sums = torch.cat([objects.sum(1), objects.square().sum(1)], 1)
        return torch.cat([super()._identities(), sums.view(*self.weights.shape, -1)], -1)

    def _is_continuous(self) -> bool:
        """Particles that agree have collapsed only if they hold something continuous."""
        prior = self.program.prior
        objects = self.count_probs[0] < 0.5 and not prior.columns.discrete.all()
        return bool(objects or not prior.world_columns.discrete.all())

    def _observed(self) -> dict[str, Tensor]:
        return {"image": checking.masked(self.observation, self.image, math.nan)}

    def _predict(self, rows: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        likelihood, step, replicas, terms = self.scene.likelihood, self.observation.step, [], []
        for chunk in rows.flatten().split(max(2**20 // self.image.numel(), 1)):
            scenes = self.particles[chunk]
            means, given = self.scene.render(scenes), self._given(scenes)
            drawn = likelihood.sample(means, given)
            replicas.append((drawn.clamp(0, 1) / step).round() * step if step else drawn)
            own = likelihood.log_prob(self.image[None], means, given) + likelihood.constant(
                self.image
            )
            terms.append(checking.masked(self.observation, own.float()))
        return tuple(
            {"image": torch.cat(part).unflatten(0, rows.shape)} for part in (replicas, terms)
        )  # type: ignore[return-value]

    def _prior(self, draws: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        scenes = self.program.prior.sample(draws, self.scene.ladder())
        sites = {
            "count": scenes.count,
            **vars(self.program.prior.world.layout.unpack(scenes.world)),
        }
        return {name: value[None] for name, value in sites.items()}, {
            "image": self.scene.observe(scenes)[None]
        }

    def _extra_groups(self, rows: Tensor) -> dict[str, Any]:
        """Each likely object's sites. A draw that lacks it has ``present`` 0, and the mean's
        values, so that ArviZ's summaries are finite; its sd is then too small by the root of
        its chance."""
        from inference.diagnostics.arviz import dataset

        catalogue, layout = self.catalogue, self.program.prior.each.layout
        entries = catalogue.likely(DOUBTFUL)
        places = np.full(catalogue.size, len(entries))
        places[entries] = np.arange(len(entries))
        at = catalogue.draw, places[catalogue.entry]
        found = np.zeros((len(catalogue.counts), len(entries) + 1), bool)
        values = np.zeros((*found.shape, layout.width), self.particles.objects.numpy().dtype)
        values[:, :-1] = self._moments[0][entries].numpy()
        found[at], values[at] = True, catalogue.rows[:, SITES:]
        draws = torch.searchsorted(self._weighty, rows).numpy()
        found, values = found[draws, :-1], values[draws, :-1]
        sites = {
            s.name: values[..., s.columns].reshape(*found.shape, *s.example.shape) for s in layout
        }
        dims = {n: ["xy"] for n, v in sites.items() if n == "position" and v.shape[3:] == (2,)}
        leading = ["chain", "draw", "object"]
        return {"objects": dataset({"present": found} | sites, leading, dims, layout.labels)}

    def to_pandas(self) -> "pandas.DataFrame":
        """One row for each object of :meth:`best`, and one column for each number."""
        return summaries.table(self.program.prior, self.best())

    def _title(self) -> str:
        return super()._headline()[0]

    def _headline(self) -> list[str]:
        lines = [
            self._title(),
            "converged" if self.converged else "NOT CONVERGED: " + "; ".join(self.doubts),
        ]
        lines += [f"tempered: {self.calibration}"] * (self.calibration is not None)
        lines += [f"path: {self.path}", "fits"]
        if self.misfit is not None:
            lines[-1] = "DOES NOT FIT: worst at x = {:.0f}, y = {:.0f}".format(*self.misfit.pixel)
            if self.misfit.cause:
                lines[-1] = f"DOES NOT FIT: {self.misfit.cause}"
            if self.scene.max_objects and self.count_probs[-1] > 0.5:
                lines[-1] += "; the count is at max_objects"
        likely = [(n, p) for n, p in enumerate(self.count_probs.tolist()) if p >= 0.005]
        counts = ", ".join(f"{n} ({p:.0%})" for n, p in likely)
        lines.append(
            f"count: {counts}"
            if len(likely) <= 5
            else f"count: {self.mean('count'):.1f} ± {self.sd('count'):.1f}"
        )
        if "noise" in self.values:
            lines[-1] += f"; noise: {self.mean('noise'):.3g}"
        if self.power < 1:
            lines[-1] += f"; the likelihood's power: {self.power:.3g}"
        return lines

    def __repr__(self) -> str:
        return super().__repr__() if len(self._best) else "\n".join(self._headline())

    def _repr_html_(self) -> str:
        return summaries.strip(self.image, self.reconstruction) + super()._repr_html_()
