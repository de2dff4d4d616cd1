"""A search along the world's sites that the pixels leave open.

Only the prior and the potentials decide those, and walls give them optima between which no Newton
step leads. Neither costs a rendering, so each site is tried over its whole range.
"""

import torch

from inference.scenes import worlds
from inference.scenes.appraisal import Appraiser
from inference.scenes.scoring import Hypotheses
from inference.scenes.widths import invert

_POINTS, _REACH = 49, 3.0  # over this many of the prior's deviations either way
_OPEN = 20.0  # the nats that the pixels may be expected to lose
_RENDERED = 3
_WORTH = 1.0  # nats


def slide(appraiser: Appraiser, scene: Hypotheses, joint: worlds.Joint) -> Hypotheses | None:
    """The scene at a better optimum, if one lies along a single site of the world."""
    prior, split, free = appraiser.prior, joint.split, appraiser.traits.free
    columns = prior.world_columns
    shared = ~columns.discrete
    if not shared.any():
        return None
    assert joint.likelihood is not None
    precision = joint.likelihood.precision[0]
    spread = torch.cat(
        [prior.columns.spread[free].repeat(len(joint.slots)), columns.spread[shared]]
    )
    covariance = invert(precision + spread.double().pow(-2).diag())
    # Everything else follows each site, so as to change the pixels least.
    ways = covariance[split:] / covariance.diagonal()[split:, None]
    line = torch.linspace(-_REACH, _REACH, _POINTS, device=ways.device)
    home = columns.difference(columns.typical, scene.world[0])[shared]
    shifts = ((home + line[:, None] * spread[split:])[..., None] * ways).flatten(0, 1)
    shifts = torch.cat([shifts[:1] * 0, shifts])
    loss = (shifts @ precision * shifts).sum(1) / 2
    shifts, loss = shifts[loss < _OPEN], loss[loss < _OPEN]

    objects, points = joint.shifted(appraiser, scene, shifts)
    hopes = worlds.weigh(appraiser, scene, objects, points)[1] - loss
    best = hopes.topk(min(_RENDERED, len(hopes)))
    rows = best.indices[best.values > hopes[0] + _WORTH]
    if not len(rows):
        return None
    rows = torch.cat([rows[:1] * 0, rows])
    versions, scores = worlds.judge(appraiser, scene, objects[rows], points[rows])
    index = int(scores.argmax())
    return worlds.adopt(appraiser, scene, versions[index : index + 1]) if index else None
