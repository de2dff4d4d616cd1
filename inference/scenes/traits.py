"""How a scene's objects show in its images, measured once on draws from its prior."""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from inference.scenes.scoring import Hypotheses, Scorer
from programs.batch import Scenes
from programs.prior import Prior

_DRAWS = 16
_VISIBLE = 0.005  # of an object's own energy: the change that a finite difference should make


@dataclass
class Amplitude:
    """A column that only scales an object's light: as itself, or as ``exp(rate * column)``."""

    column: int
    rate: float | None
    energy: float = 1.0  #: the summed squared contrast of a typical object with one unit of light

    def of(self, value: Tensor) -> Tensor:
        return value if self.rate is None else (self.rate * value).exp()

    def value(self, light: Tensor) -> Tensor:
        return light if self.rate is None else light.log() / self.rate

    def slope(self, light: Tensor) -> Tensor:
        """The light's derivative in the column."""
        return torch.ones_like(light) if self.rate is None else self.rate * light


@dataclass
class Traits:
    free: list[int]  #: the continuous columns
    steps: Tensor  #: ``[F]``: a finite difference for each of them
    lattice: float | None  #: the cell size, if only an object's cell and labels change its pixels
    rough: bool  #: whether pixels change in jumps, as they do without antialiasing
    side: float  #: the width of a typical object, in pixels
    widest: float
    faintest: float  #: the summed squared contrast of a faint object
    amplitude: Amplitude | None  #: where objects add their light
    blind: list[int]  #: the sites that show in no pixel

    @property
    def gridded(self) -> bool:
        """Whether an object's appearances can be enumerated."""
        return self.lattice is not None or not self.free

    @property
    def smooth(self) -> bool:
        return not self.gridded and not self.rough


_KNOWN: WeakKeyDictionary[Prior, Traits] = WeakKeyDictionary()


def traits_of(scorer: Scorer) -> Traits:
    if scorer.prior not in _KNOWN:
        _KNOWN[scorer.prior] = _measure(scorer)
    return _KNOWN[scorer.prior]


def _measure(scorer: Scorer) -> Traits:
    prior = scorer.prior
    objects, world = prior.survey[:_DRAWS], prior.survey_worlds[:_DRAWS]
    energy, area = _contrast(scorer, torch.stack([objects, objects], 1), world, alone=True)
    sides = area[energy > 0].sqrt() if energy.any() else energy.new_ones(1)
    free = (~prior.columns.discrete).nonzero()[:, 0].tolist()
    lattice = getattr(scorer.scene.renderer, "lattice", None)
    steps, rough = prior.columns.spread[free].clone(), False

    def change(column: int, step: float) -> Tensor:
        pair = objects[:, None].repeat(1, 2, 1)
        pair[:, :, column] += pair.new_tensor([-step, step])
        run = prior.each.run(pair.flatten(0, 1), world.repeat_interleave(2, 0), "clamp")
        return _contrast(scorer, run.values.view_as(pair), world)[0] / energy.clamp(min=1e-30)

    for index, column in enumerate(free if lattice is None else []):
        step = float(steps[index]) / 4
        responsive = change(column, step) > 0
        if not responsive.any():
            continue
        rough |= bool((change(column, step * 2e-4)[responsive] == 0).float().mean() > 0.5)
        for _ in range(12):
            if change(column, step / math.sqrt(2))[responsive].quantile(0.2) < _VISIBLE:
                break
            step /= math.sqrt(2)
        steps[index] = step
    faintest = float(energy.quantile(0.1))
    amplitude = None
    if not scorer.ordered and prior.location and not prior.projects:
        found = (_amplitude(scorer, column, energy) for column in set(free) - set(prior.location))
        amplitude = next(filter(None, found), None)
    side, widest = float(sides.median()), float(sides.max())
    return Traits(free, steps, lattice, rough, side, widest, faintest, amplitude, _blind(scorer))


def _blind(scorer: Scorer) -> list[int]:
    prior, blind = scorer.prior, []
    for index, site in enumerate(prior.each.layout):
        # Most sites show at once, and only the others are worth many draws.
        for count in (4, 256):
            objects, world = prior.survey[:count], prior.survey_worlds[:count]
            others = objects.clone()
            others[:, site.columns] = prior.survey[-count:, site.columns]
            if _contrast(scorer, torch.stack([objects, others], 1), world)[0].any():
                break
        else:
            places = [prior.locate(each, world) for each in (objects, others)]
            blind += [index] * (int((objects != others).any(1).sum()) >= 4 and torch.equal(*places))
    return blind


def _amplitude(scorer: Scorer, column: int, energy: Tensor) -> Amplitude | None:
    prior = scorer.prior
    objects, world = prior.survey[:_DRAWS], prior.survey_worlds[:_DRAWS]
    if int((prior.columns.site == prior.columns.site[column]).sum()) > 1:
        return None
    others = objects.clone()
    others[:, column] = objects[:, column].roll(1)
    gains = (_contrast(scorer, torch.stack([others, others], 1), world, True)[0] / energy).sqrt()
    changes = _contrast(scorer, torch.stack([objects, others], 1), world)[0] / energy
    if not torch.allclose(changes.sqrt(), (gains - 1).abs(), 0.02, 0.01) or changes.max() == 0:
        return None
    before, after = objects[:, column].double(), others[:, column].double()
    for rate in (None, float((gains.log() / (after - before)).median())):
        amplitude = Amplitude(column, rate)
        if torch.allclose(amplitude.of(after) / amplitude.of(before), gains, 0.02):
            amplitude.energy = float((energy / amplitude.of(before).square()).median())
            return amplitude
    return None


def _contrast(
    scorer: Scorer, pairs: Tensor, world: Tensor, alone: bool = False
) -> tuple[Tensor, Tensor]:
    """The energy and the area of the difference within each pair, or from an empty frame."""
    present = torch.ones_like(pairs[..., :1], dtype=torch.bool)
    present[:, 1] = not alone
    present, image = present.flatten(0, 1), torch.zeros_like(present, dtype=torch.long).flatten()
    objects, worlds = pairs.flatten(0, 1)[:, None], world.repeat_interleave(2, 0)
    scenes = Scenes(objects, present, present * 0.5, worlds, image)
    lineup: Hypotheses = scorer.hypotheses(scenes, image, torch.ones_like(present))
    boxes = lineup.boxes.view(-1, 2, 4)
    box = torch.cat([boxes[..., :2].amin(1), boxes[..., 2:].amax(1)], 1)
    energy, area = pairs.new_zeros(2, len(pairs), dtype=torch.float64)
    for rows, view in scorer.views(lineup, box):
        squares = (view.mean[::2] - view.mean[1::2]).double().square().sum(1).flatten(1)
        energy[rows] = squares.sum(1)
        area[rows] = squares.sum(1).square() / squares.square().sum(1)
    return energy, area
