"""How wide the posterior is round the pilot's optimum.

Gauss-Newton gives the shape. Its size can be far off, under heavy tails or where pixels change in
jumps, so each axis is then measured: out to where the log posterior has dropped by two nats.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from inference.scenes import worlds
from inference.scenes.appraisal import Appraiser, Spots
from inference.scenes.scoring import Hypotheses
from programs.columns import Columns

#: From shifts ``[R, T, F]`` to each one's log posterior, and the shift that the support allowed.
Probe = Callable[[Tensor], tuple[Tensor, Tensor]]

_DROP = 2.0
_DRAWS, _WIDER = 1024, 1.15
_FLAT = 30.0  # times the prior's spread: as good as uniform


def invert(precision: Tensor) -> Tensor:
    """A covariance, even where rounding has left the precision slightly indefinite."""
    scale = precision.diagonal(dim1=-2, dim2=-1).rsqrt()
    outer = scale[..., None] * scale[..., None, :]
    values, vectors = torch.linalg.eigh((precision * outer).nan_to_num(0, 0, 0))
    return (vectors / values.abs().clamp(min=1e-7)[..., None, :]) @ vectors.mT * outer


def factor(covariance: Tensor) -> Tensor:
    """Its Cholesky factor, or that of its diagonal if it has none."""
    tril, failed = torch.linalg.cholesky_ex(covariance)
    plain = covariance.diagonal(dim1=-2, dim2=-1).abs().sqrt().diag_embed()
    return tril.where(failed[..., None, None] == 0, plain)


def measure(probe: Probe, tril: Tensor, spread: Tensor, rough: bool) -> tuple[Tensor, Tensor]:
    """By how much to stretch each column of ``tril``, and how far to shift the centre."""
    count, size = tril.shape[:2]
    axes = torch.cat([tril.mT, -tril.mT], 1)
    reach = tril.new_full((count, 2 * size), 2.0)
    inner, outer = torch.zeros_like(reach), torch.full_like(reach, torch.inf)
    own = torch.eye(size, device=tril.device).repeat(2, 1)
    farthest = (_FLAT * spread / tril.diagonal(dim1=1, dim2=2)).repeat(1, 2)
    for _ in range(6 if rough else 2):
        shifts = axes * reach[..., None]
        scores, allowed = probe(torch.cat([shifts[:, :1] * 0, shifts], 1))
        drop = (scores[:, :1] - scores[:, 1:]).nan_to_num(1e9, 1e9)
        cut = ((allowed[:, 1:] - shifts) * own).sum(2).abs() > 0.1 * (shifts * own).sum(2).abs()
        inner, outer = reach.where(drop < _DROP, inner), outer.where(drop < _DROP, reach)
        open_ = cut & (drop < _DROP) & outer.isinf()
        if rough:
            reach = (inner * outer).sqrt().nan_to_num(0.0).clamp(reach / 4, reach * 4)
        else:
            # Both sides together, so that a slope at the centre cancels.
            both = (drop / reach.square()).view(count, 2, size).mean(1).repeat(1, 2)
            lopsided = cut.view(count, 2, size).any(1).repeat(1, 2)
            bend = both.where(~lopsided, drop / reach.square()).clamp(min=1e-12)
            reach = (_DROP / bend).sqrt().clamp(reach / 4, reach * 4)
        reach = reach.minimum(farthest)
    (up, down), (open_up, open_down) = reach.tensor_split(2, 1), open_.tensor_split(2, 1)
    # Where the support ends before the posterior does, the other side gives the width.
    up, down = up.where(~open_up, down), down.where(~open_down, up)
    stretch = ((up + down) / 4).where(~(open_up & open_down), farthest[:, :size])
    return stretch, (tril @ ((up - down) / 2)[..., None])[..., 0]


def of_objects(
    appraiser: Appraiser, scenes: Hypotheses, spots: Spots, objects: Tensor, precision: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each object's factor given the rest of its scene, its stretch, and its centre's shift."""
    traits, columns = appraiser.traits, appraiser.prior.columns
    tril = factor(invert(precision) + traits.rough * (traits.steps.double() / 8).square().diag())

    def probe(shifts: Tensor) -> tuple[Tensor, Tensor]:
        points = _shifted(objects, shifts, columns)
        tried = appraiser.appraise(scenes, spots, points, potential=False)
        return tried.score, columns.difference(tried.objects, objects[:, None])[..., traits.free]

    return tril, *measure(probe, tril, columns.spread[traits.free], traits.rough)


def _shifted(values: Tensor, shifts: Tensor, columns: Columns) -> Tensor:
    points = values[:, None].repeat(1, shifts.shape[1], 1)
    points[..., ~columns.discrete] += shifts.to(points.dtype)
    return points


@dataclass
class Together:
    """One scene's objects and world, as a joint Gaussian."""

    slots: Tensor  #: the present ones
    covariance: Tensor | None  #: ``[n, F, F]``: each object's, given only the world
    shear: Tensor  #: ``[n, F, continuous world columns]``
    world_tril: Tensor
    world_shift: Tensor


def of_scene(
    appraiser: Appraiser, scene: Hypotheses, polished: worlds.Joint | None = None
) -> Together:
    """A ``polished`` quadratic is already the posterior's, and is not measured again."""
    columns, free = appraiser.prior.world_columns, appraiser.traits.free
    joint = polished or worlds.linearise(appraiser, scene, appraiser.prior.has_world)
    covariance, split, count = invert(joint.quadratic.precision[0]), joint.split, len(joint.slots)
    tril = factor(covariance[split:, split:])
    shear, blocks = tril.new_zeros(count, len(free), len(tril)), None
    if split:
        slopes = torch.cholesky_solve(covariance[split:, :split], tril).T
        given = (covariance[:split, :split] - slopes @ covariance[split:, :split]).view(
            count, len(free), count, -1
        )
        shear, blocks = slopes.reshape(shear.shape), given.diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    if not len(tril):
        return Together(joint.slots, blocks, shear, tril, tril.diagonal())
    if polished:
        return Together(
            joint.slots, blocks, shear, *_within_walls(appraiser, scene, joint, shear, tril)
        )

    def probe(shifts: Tensor) -> tuple[Tensor, Tensor]:
        objects = scene.objects[:, joint.slots].repeat(shifts.shape[1], 1, 1)
        points = appraiser.prior.world.run(
            _shifted(scene.world, shifts, columns)[0], mode="clamp"
        ).values
        allowed = columns.difference(points, scene.world)[:, ~columns.discrete].double()
        objects[..., free] += (shear @ allowed.T).permute(2, 0, 1).to(objects.dtype)
        return worlds.judge(appraiser, scene, objects, points, potential=False)[1][None], allowed[
            None
        ]

    stretch, shift = measure(
        probe, tril[None], columns.spread[~columns.discrete], appraiser.traits.rough
    )
    return Together(joint.slots, blocks, shear, tril * stretch, shift[0])


def _within_walls(
    appraiser: Appraiser, scene: Hypotheses, joint: worlds.Joint, shear: Tensor, tril: Tensor
) -> tuple[Tensor, Tensor]:
    """The world's factor and shift, matched to the moments that the prior and potentials leave.

    Those can cut a Gaussian off wherever the pixels say little. They cost no rendering, so many
    draws are weighed by them and by the likelihood's quadratic.
    """
    prior, likelihood, size = appraiser.prior, joint.likelihood, len(tril)
    assert likelihood is not None
    units = _WIDER * tril.new_empty(_DRAWS // 2, size).normal_()
    units = torch.cat([units, -units])
    moves = units @ tril.T
    follow = (shear @ moves.T).permute(2, 0, 1)
    shifts = torch.cat([follow.flatten(1), moves], 1)
    objects, points = joint.shifted(appraiser, scene, shifts)
    versions, scores = worlds.weigh(appraiser, scene, objects, points)
    scores += ((likelihood.gradient - shifts @ likelihood.precision[0] / 2) * shifts).sum(1)
    clamped = (prior.world_columns.difference(versions.world, points).abs() > 1e-6).any(1)
    weights = (
        (scores + (units / _WIDER).square().sum(1) / 2).masked_fill(clamped, -torch.inf).softmax(0)
    )
    count = float(1 / weights.square().sum())
    if not count > size:
        return tril, tril.diagonal() * 0
    mean = weights @ units
    variances, axes = torch.linalg.eigh((units - mean).T * weights @ (units - mean))
    # Only what stands out from Monte Carlo error is kept.
    error = (size / count) ** 0.5
    real = (variances.sqrt() - 1).abs() > 1.2 * error
    offsets = mean @ axes
    offsets = offsets * (real | (offsets.abs() > 3 / count**0.5))
    root = tril @ axes * variances.where(real, 1.0).sqrt()
    return factor(root @ root.T), tril @ axes @ offsets
