"""The proposal's components: from a guide's slots, or from Gaussians."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from guides.guide import Guide
from inference.scenes import coordinates
from inference.scenes.kernels.proposal import CENTRE, HIGH, LINKS, LOW, WIDTH
from inference.scenes.kernels.state import SITES
from inference.scenes.program import Program

LOGISTIC = math.sqrt(3) / math.pi  #: the scale of a logistic with unit variance
_TAILS = 7.0  # standard deviations at which a component's place is cut off
_DOUBT = 0.02  # the least chance that a label is drawn afresh


def gaussians(
    axes: np.recarray,
    centres: np.ndarray,
    covariances: np.ndarray,
    doubts: np.ndarray | float,
    reach: float = 0,
) -> np.ndarray:
    """Components that match these moments in the axes that are not labels.

    Args:
        doubts: Each label's chance of being drawn afresh.
        reach: If the first two axes are a place, the most pixels that it may stray.
    """
    components, numbers = coordinates.blank(axes, len(centres)), np.flatnonzero(axes.labels == 0)
    components[:, CENTRE], components[:, WIDTH] = (
        centres + axes.whole / 2,
        np.clip(doubts, _DOUBT, 1),
    )
    root = np.linalg.cholesky(covariances)
    sds = np.diagonal(root, axis1=1, axis2=2)
    components[:, WIDTH, numbers] = LOGISTIC * sds
    links = np.tril(-sds[..., None] * np.linalg.inv(root), -1)
    components[:, LINKS + numbers[:, None], numbers] = links
    half = np.where(axes.period > 0, axes.period / 2, np.inf) * np.ones_like(centres)
    if reach:
        widths = np.diagonal(covariances, axis1=1, axis2=2)[:, :2] ** 0.5
        half[:, :2] = np.minimum(_TAILS * widths + axes.cell[:2], reach)
    components[:, LOW] = np.maximum(centres - half, np.where(axes.period > 0, -np.inf, axes.low))
    components[:, HIGH] = np.minimum(centres + half, np.where(axes.period > 0, np.inf, axes.high))
    return components


@dataclass
class Guess:
    """What a guide makes of one image."""

    components: np.ndarray
    weights: np.ndarray  #: as a chain holds them
    worlds: Tensor  #: a few draws


def guesses(guide: Guide, program: Program, images: Tensor) -> list[Guess]:
    """Each slot's density, along the path of its heads' likeliest values, as a component."""
    prior, axes = program.prior, program.coordinates.axes
    slots = guide(images, prior.slots)
    doubts = torch.empty_like(slots.modes)
    modes = guide.heads.draw(slots.features, True, doubts).cpu().double().numpy()
    spreads = doubts.cpu().double().numpy()
    columns = np.array([*prior.location, *(axes.column[len(prior.location) :] - SITES)], int)
    centres, spreads = modes[..., columns], spreads[..., columns]
    centres[..., : len(prior.location)] += slots.anchors.cpu().numpy()[..., : len(prior.location)]
    logs, numbers = axes.logarithmic > 0, axes.labels == 0
    spreads[..., logs] /= centres[..., logs].clip(1e-30)
    centres[..., logs] = np.log(centres[..., logs].clip(1e-30))
    centres = np.where(axes.period > 0, centres, centres.clip(axes.low, axes.high))
    worlds = prior.survey_worlds[:8].expand(len(images), -1, -1)
    if guide.world_heads:
        worlds = guide.world_heads.draw(slots.summary[:, None].expand(-1, 8, -1)).cpu()
    found = []
    for centre, spread, chance, world in zip(
        centres, spreads, slots.presence.cpu().numpy(), worlds
    ):
        kept = np.isfinite(centre + spread).all(1) & (chance > 0)
        variances = np.minimum(spread[kept], axes.spread)[:, numbers].clip(1e-9) ** 2
        parts = centre[kept], variances[..., None] * np.eye(numbers.sum()), spread[kept]
        components = gaussians(axes, *parts, program.halo * bool(prior.location))
        found.append(Guess(components, np.stack([chance[kept]] * 2, 1).astype(float), world))
    return found
