"""Other objects that could be in a slot, found by changing labels and pose at once.

A cube at the wrong angle fits worse than a cylinder, and a half-hidden object with the wrong shape
settles in the wrong place. No single change leads out of either, so random ones are bred instead.
"""

import torch
from torch import Tensor

from inference.scenes.appraisal import Appraiser, Spots, Tried
from inference.scenes.scoring import Hypotheses

RIVALS = 3
_PIXELS = 2**17  # rendered for one slot in one generation
_FEWEST, _MOST = 12, 96
#: For each generation, the chance that a site is redrawn, and the longest move in object widths.
_GENERATIONS = (0.5, 0.15), (0.25, 0.08)


def rivals(
    appraiser: Appraiser,
    scenes: Hypotheses,
    spots: Spots,
    objects: Tensor,
    count: int,
    repeats: int,
) -> Tensor:
    """``[R, count, D]``: the best few found for each spot, with different labels where possible."""
    found = objects[:, None].repeat(1, count, 1)
    boxes = appraiser.admit(objects[:, None], scenes.world[spots.rows]).boxes[:, 0]
    for row, area in enumerate(_areas(boxes).tolist()):
        size, spot = min(max(_PIXELS // max(area, 1), _FEWEST), _MOST), spots[row : row + 1]
        world = scenes.world[spot.rows]
        for chance, reach in _GENERATIONS * repeats:
            parents = found[row].repeat(2 * size // count, 1)
            children = _mutated(appraiser, parents, world.expand(len(parents), -1), chance, reach)
            # One much larger child would make every window as large.
            admitted = appraiser.admit(children[None], world)
            fitting = (_areas(admitted.boxes[0]) < 2 * area) & (admitted.log_prior[0] > -torch.inf)
            brood = torch.cat([found[row], admitted.objects[0, fitting][:size]])
            found[row] = _best_kinds(
                appraiser, appraiser.appraise(scenes, spot, brood[None]), count
            )
    return found


def _areas(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def _mutated(
    appraiser: Appraiser, parents: Tensor, world: Tensor, chance: float, reach: float
) -> Tensor:
    prior = appraiser.prior
    redrawn = parents.new_empty(len(parents), len(prior.each.layout)).uniform_() < chance
    redrawn = redrawn[:, prior.columns.site] | (prior.columns.period > 0) & redrawn.any(
        1, keepdim=True
    )
    redrawn[:, prior.location] = False
    donors = prior.survey[torch.randint(len(prior.survey), (len(parents),), device=parents.device)]
    pixels = prior.locate(parents, world)
    lengths = reach * appraiser.traits.side * torch.rand_like(pixels[:, :1]).square()
    return prior.place(
        donors.where(redrawn, parents), world, pixels + lengths * torch.randn_like(pixels)
    )


def _best_kinds(appraiser: Appraiser, tried: Tried, count: int) -> Tensor:
    order = tried.score[0].argsort(descending=True)
    objects = tried.objects[0, order]
    labels = objects[:, appraiser.prior.columns.discrete]
    repeated = (labels[:, None] == labels).all(2).tril(-1).any(1)
    return objects[repeated.byte().argsort(stable=True)[:count]]
