"""Where one more, faint object might be.

Under heavy noise, dozens of weak peaks in the residual each have a small chance of being an object.
Together they hold much of the doubt about the count, and the pilot cannot keep a ghost for each.
A matched filter scores every pixel for every combination of labels, and the proposal's spare
objects are drawn from that table. The scores are rough, but the table's density is exact.
"""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

from inference.scenes.dimming import Dimmer
from inference.scenes.pilot import Pilot
from inference.scenes.scoring import Scorer
from programs.batch import Scenes
from programs.context import seeded
from programs.prior import Prior
from programs.vectorized import Run

_TEMPLATES = 32  # at most; a scene with more combinations of labels goes without
_MOST_CELLS = 2**22  # templates times pixels
PLAIN = 2.0  # up to this log likelihood ratio, an object is left to draws from the prior
_LOUDEST = 0.2  # the most objects that one cell is expected to hold
_GHOST_REACH, _NEAR_GHOST = 3, 0.1


@dataclass
class Templates:
    """Draws from the prior, in equal numbers for each combination of labels."""

    labels: Tensor  #: ``[L, discrete columns]``
    spectra: Tensor  #: ``[L, T, 2C, H, W/2 + 1]``: of each one's contrast, and of its square
    mass: Tensor  #: ``[L, H, W]``: the prior's probability of these labels in this pixel


_KNOWN: WeakKeyDictionary[Prior, Templates | None] = WeakKeyDictionary()


def _templates(scorer: Scorer) -> Templates | None:
    prior, height, width = scorer.prior, scorer.height, scorer.width
    if prior.projects or not prior.location:
        return None
    marked = functional.pad(prior.survey[:, prior.columns.discrete], (0, 1))
    labels, group, counts = marked.unique(dim=0, return_inverse=True, return_counts=True)
    room = min(_TEMPLATES, _MOST_CELLS // (height * width)) // len(labels)
    if not room:
        return None
    each = min(room, 8) if int((~prior.columns.discrete).sum()) > 2 else 1
    members = torch.multinomial(functional.one_hot(group).T.float(), each, replacement=True)
    objects = prior.survey[members.flatten()].repeat_interleave(2, 0)
    objects[:, prior.location] = objects.new_tensor([width // 2, height // 2]) + 0.5
    world = prior.survey_worlds[members.flatten()].repeat_interleave(2, 0)
    present = (torch.arange(len(objects), device=objects.device) % 2 == 0)[:, None]
    scenes = Scenes(objects[:, None], present, present * 0.5, world, 0 * present[:, 0])
    frames = scorer.scene.render(scenes)
    contrast = (frames[::2] - frames[1::2]).roll((-(height // 2), -(width // 2)), (2, 3))
    spectra = torch.fft.rfft2(torch.cat([contrast, contrast.square()], 1)).conj().resolve_conj()

    lines = (torch.arange(size, device=objects.device) + 0.5 for size in (height, width))
    pixels, site = torch.cartesian_prod(*lines).flip(1), prior.each.layout.names.index("position")
    densities = []
    for member in members[:, 0]:
        placed = prior.survey[member].repeat(len(pixels), 1)
        placed[:, prior.location] = pixels.to(placed.dtype)
        run = prior.each.run(placed, prior.survey_worlds[member].expand(len(pixels), -1))
        densities.append(run.log_probs[:, site].exp().nan_to_num(0.0, 0.0))
    mass = (torch.stack(densities) * counts[:, None] / counts.sum()).float()
    return Templates(
        labels[:, :-1], spectra.unflatten(0, members.shape), mass.view(-1, height, width)
    )


@dataclass
class Haze:
    """A distribution over one object, for each image in which one could hide."""

    prior: Prior
    labels: Tensor
    frame: tuple[int, int]  #: height and width
    table_of: Tensor  #: ``[B]``: each image's table, or -1
    edges: Tensor  #: the running total of all the tables' cells, from 0. Each table sums to 1
    rate: Tensor  #: ``[B]``: the mean likelihood ratio of one more object from the prior
    share: Tensor  #: ``[B]``: the table's part of that. The rest is drawn from the prior
    dimmer: Dimmer | None

    @staticmethod
    def of(pilot: Pilot, hidden: Tensor, plain_rate: Tensor) -> "Haze | None":
        """``plain_rate`` is the mean likelihood ratio with each one capped at ``exp(PLAIN)``."""
        scorer, prior, scenes = pilot.scorer, pilot.prior, pilot.scenes
        rows = hidden.nonzero()[:, 0]
        if len(rows) and prior not in _KNOWN:
            with seeded(0, prior.device):
                _KNOWN[prior] = _templates(scorer)
        if not len(rows) or (templates := _KNOWN[prior]) is None:
            return None
        view, frame = pilot.view[rows], (scorer.height, scorer.width)
        slope, weight = scorer.slopes(view)
        fields = torch.cat([slope, -weight.expand_as(slope) / 2], 1)
        if scorer.ordered:  # the new object lies under the others
            empty = scenes[rows].replace(present=torch.zeros_like(scenes.present[rows]))
            fields *= (scorer.view(empty, empty.image).mean == view.mean).all(1, keepdim=True)
        tables: list[Tensor] = []
        rate = pilot.profile.new_zeros(len(scenes))
        for row, field in zip(rows.tolist(), torch.fft.rfft2(fields.nan_to_num(0.0, 0.0, 0.0))):
            scores = torch.fft.irfft2((templates.spectra * field).sum(2), frame)
            odds = (scores.clamp_(PLAIN, 30).exp_() - math.exp(PLAIN)).mean(
                1
            ).relu_() * templates.mass
            odds = odds.clamp_(max=_LOUDEST / math.exp(pilot.price[scenes.count[row]]))
            ghosts = scenes.objects[row, pilot.notes.live[row] & ~scenes.present[row]]
            for x, y in (ghosts[:, prior.location].long() - _GHOST_REACH).clamp(min=0).tolist():
                odds[:, y : y + 2 * _GHOST_REACH + 1, x : x + 2 * _GHOST_REACH + 1] *= _NEAR_GHOST
            total = (odds.flatten().double() + 1e-30).cumsum(0)
            rate[row] = total[-1]
            tables.append(total / total[-1] + len(tables))
        table_of = torch.full_like(scenes.image, -1)
        table_of[rows] = torch.arange(len(rows), device=rows.device)
        edges = torch.cat([rate.new_zeros(1), *tables])
        whole = rate + plain_rate
        precision = torch.zeros_like(rate).index_copy_(0, rows, weight.mean((1, 2, 3)).double())
        dimmer = Dimmer.of(prior, pilot.explorer.traits.amplitude, precision)
        return Haze(prior, templates.labels, frame, table_of, edges, whole, rate / whole, dimmer)

    def draw(self, image: Tensor, world: Tensor) -> Tensor:
        """One object for each entry of ``image``. Other sites follow their prior."""
        prior, (height, width) = self.prior, self.frame
        choice, point = self.edges.new_empty(2, len(image)).uniform_()
        rows = (choice < self.share[image]).nonzero()[:, 0]
        cell = torch.searchsorted(self.edges, self.table_of[image[rows]] + point[rows]) - 1
        corner = torch.stack([cell % width, cell // width % height], 1)
        objects = prior.each.blank(len(image))
        chosen = objects[rows]
        chosen[:, prior.columns.discrete] = self.labels[cell // (height * width) % len(self.labels)]
        chosen[:, prior.location] = corner + torch.rand_like(chosen[:, :2])
        objects.index_copy_(0, rows, chosen)
        if self.dimmer is not None:
            self.dimmer.fill(objects, image)
        return prior.each.run(objects, world, "draw").values

    def log_density(self, run: Run, image: Tensor) -> Tensor:
        """Of :meth:`draw`, for the objects that the prior scored as ``run``."""
        prior, (height, width), table = self.prior, self.frame, self.table_of[image]
        matches = (run.values[:, None, prior.columns.discrete] == self.labels).all(2)
        x, y = run.values[:, prior.location].floor().long().T
        known = (table >= 0) & matches.any(1) & (x >= 0) & (x < width) & (y >= 0) & (y < height)
        cell = ((table * len(self.labels) + matches.byte().argmax(1)) * height + y) * width + x
        chance = (self.edges[cell * known + 1] - self.edges[cell * known]) * known
        sites = enumerate(prior.each.layout)
        others = [index for index, site in sites if not site.discrete and site.name != "position"]
        own = (self.share[image] * chance).log() + run.log_probs[:, others].sum(1)
        density = torch.logaddexp(own, run.log_prior + (-self.share[image]).log1p())
        return density if self.dimmer is None else density + self.dimmer.log_tilt(run, image)
