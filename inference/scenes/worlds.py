"""Fitting one scene's world and all its objects together, by Gauss-Newton.

While the world changes, objects keep their place in the image. A camera is then told apart from
the objects by what really distinguishes them, and not by the difference of two large slopes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from inference.scenes.appraisal import Appraiser, Quadratic, Spots, differentiate, stencil
from inference.scenes.exploring import relabel
from inference.scenes.scoring import Hypotheses, overlap
from programs.batch import Scenes
from renderers.windowed import crop

_STEP = 0.1  # of a world site's spread
_MOST_ITERATIONS = 10
_SETTLED = 1.0  # nats


@dataclass
class Joint:
    """The quadratic over the present objects' continuous columns, then the world's."""

    quadratic: Quadratic
    slots: Tensor  #: the present ones
    split: int  #: where the world's columns start
    likelihood: Quadratic | None = None  #: its part alone, if it has the posterior's curvature

    def shifted(
        self, appraiser: Appraiser, scene: Hypotheses, shifts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The present objects and the world after each of T shifts, as :func:`vary` takes them."""
        free, count = appraiser.traits.free, len(shifts)
        objects = scene.objects[:, self.slots].repeat(count, 1, 1)
        worlds = scene.world.repeat(count, 1)
        if self.split:
            own = shifts[:, : self.split].reshape(count, len(self.slots), len(free))
            objects[..., free] += own.to(objects.dtype)
        shared = ~appraiser.prior.world_columns.discrete
        worlds[:, shared] += shifts[:, self.split :].to(worlds.dtype)
        return objects, worlds


def carry(appraiser: Appraiser, scene: Hypotheses, objects: Tensor, worlds: Tensor) -> Tensor:
    """``[T, N, D]``: objects of the scene's world, at the same pixels under each of T others."""
    prior, (count, slots) = appraiser.prior, objects.shape[:2]
    flat = objects.flatten(0, 1)
    pixels = prior.locate(flat, scene.world.expand(count * slots, -1))
    return prior.place(flat, worlds.repeat_interleave(slots, 0), pixels).view_as(objects)


def vary(
    appraiser: Appraiser, scene: Hypotheses, objects: Tensor, worlds: Tensor
) -> tuple[Scenes, Tensor]:
    """T versions of the scene's present objects and world, and their log priors less U."""
    prior, present = appraiser.prior, scene.present[0]
    run = prior.world.run(worlds, mode="clamp")
    worlds = run.values.where(run.log_prior[:, None] > -torch.inf, scene.world)
    objects = carry(appraiser, scene, objects, worlds)
    each = prior.each.run(
        objects.flatten(0, 1), worlds.repeat_interleave(objects.shape[1], 0), "clamp"
    )
    log_prior = run.log_prior + each.log_prior.view(objects.shape[:2]).sum(1)
    log_prior = log_prior.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    versions = scene[scene.image.new_zeros(len(worlds))]
    possible = log_prior[:, None, None] > -torch.inf
    versions.objects[:, present] = each.values.view_as(objects).where(
        possible, scene.objects[:, present]
    )
    return Scenes(
        versions.objects, versions.present, versions.depth, worlds, versions.noise
    ), log_prior


def weigh(
    appraiser: Appraiser, scene: Hypotheses, objects: Tensor, worlds: Tensor
) -> tuple[Scenes, Tensor]:
    """As :func:`vary`, with U."""
    versions, scores = vary(appraiser, scene, objects, worlds)
    if interaction := appraiser.prior.interaction:
        scores = scores + interaction.total(versions.objects, versions.present, versions.depth)
    return versions, scores


def judge(
    appraiser: Appraiser, scene: Hypotheses, objects: Tensor, worlds: Tensor, potential: bool = True
) -> tuple[Scenes, Tensor]:
    """As :func:`vary`, with each version's log posterior."""
    versions, scores = (weigh if potential else vary)(appraiser, scene, objects, worlds)
    return versions, scores + appraiser.scorer.score(versions, scene.image.expand(len(scores)))


def adopt(appraiser: Appraiser, scene: Hypotheses, version: Scenes) -> Hypotheses:
    """The scene as in one of its versions, with new boxes. Absent slots are carried along."""
    present, idle = scene.present[..., None], carry(appraiser, scene, scene.objects, version.world)
    version = version.replace(objects=version.objects.where(present, idle))
    moved = appraiser.scorer.hypotheses(version, scene.image)
    return moved.replace(boxes=moved.boxes.where(present, scene.boxes))


def linearise(appraiser: Appraiser, scene: Hypotheses, with_world: bool) -> Joint:
    prior, scorer, spots = appraiser.prior, appraiser.scorer, Spots.of(scene, scene.present)
    objects = scene.objects[0, spots.slots]
    free = len(appraiser.traits.free) if appraiser.traits.smooth else 0
    shared = (~prior.world_columns.discrete).nonzero()[:, 0].tolist() if with_world else []
    split = len(objects) * free
    gradient = scorer.constant.new_zeros(split + len(shared))
    precision, pinned = gradient.diag(), gradient.bool()
    if shared:
        points = stencil(scene.world, shared, _STEP * prior.world_columns.spread[None, shared])[0]
        versions, log_prior = vary(appraiser, scene, objects.expand(len(points), -1, -1), points)
        view = scorer.view(versions, scene.image.expand(len(points)))
        pull = scorer.slopes(view[:1])
        parts = versions.world[None], log_prior[None], view.mean[None], pull, prior.world_columns
        own, world_jacobian = differentiate(*parts)
        gradient[split:], precision[split:, split:], pinned[split:] = vars(own[0]).values()
    if split:
        zoom = objects.new_ones(len(objects))
        _, own, jacobian, corner = next(appraiser.linearise(scene, spots, objects, zoom, True))
        gradient[:split], pinned[:split] = own.gradient.flatten(), own.pinned.flatten()
        blocks = _couplings(jacobian, corner, scene.boxes[0, spots.slots])
        blocks.diagonal().copy_(own.precision.permute(1, 2, 0))
        precision[:split, :split] = blocks.transpose(1, 2).reshape(split, split)
        if shared:
            windows = crop(world_jacobian.flatten(1, 2), spots.rows, corner, *jacobian.shape[-2:])
            cross = jacobian.flatten(2) @ windows.reshape(len(objects), len(shared), -1).mT
            precision[:split, split:] = cross.flatten(0, 1)
            precision[split:, :split] = cross.flatten(0, 1).T
    return Joint(Quadratic(gradient[None], precision[None], pinned[None]), spots.slots, split)


def _couplings(jacobian: Tensor, corner: Tensor, boxes: Tensor) -> Tensor:
    """``[N, N, F, F]``: the products of each two objects' Jacobians, where their windows meet."""
    count, free, _, height, width = jacobian.shape
    blocks = jacobian.new_zeros(count, count, free, free, dtype=torch.float64)
    a, b = overlap(boxes[:, None], boxes).triu(1).nonzero(as_tuple=True)
    if len(a):
        shift = corner[a] - corner[b]
        across, down = shift.abs().amax(0).tolist()
        padded = functional.pad(jacobian.flatten(1, 2), (across, across, down, down))
        shift = shift + shift.new_tensor([across, down])
        for rows in torch.arange(len(a), device=a.device).split(
            max(2**22 // jacobian[0].numel(), 1)
        ):
            other = crop(padded, b[rows], shift[rows], height, width).reshape(len(rows), free, -1)
            blocks[a[rows], b[rows]] = (jacobian[a[rows]].flatten(2) @ other.mT).double()
    return blocks + blocks.permute(1, 0, 3, 2)


def fit(appraiser: Appraiser, scene: Hypotheses, with_world: bool) -> tuple[Hypotheses, float]:
    """The scene at a nearby optimum, and the nats that it gained."""
    prior, total = appraiser.prior, 0.0
    shared = ~prior.world_columns.discrete & with_world
    for iteration in range(_MOST_ITERATIONS):
        joint = linearise(appraiser, scene, with_world)
        step = joint.quadratic.step()[0]
        worlds = scene.world
        if with_world and iteration < 2:
            worlds = relabel(scene.world, prior.world_columns)[0][0]
        if len(worlds) == 1 and step @ joint.quadratic.gradient[0] < _SETTLED:
            break
        lengths = step.new_tensor([0.1, 0.4, 1.0, 1.7, 3.0])
        shifts = torch.cat([step.new_zeros(len(worlds), len(step)), lengths[:, None] * step])
        shifts = shifts.to(scene.objects.dtype)
        worlds = torch.cat([worlds, scene.world.expand(len(lengths), -1)])
        worlds[:, shared] += shifts[:, joint.split :].to(worlds.dtype)
        objects = scene.objects[:, joint.slots].repeat(len(worlds), 1, 1)
        if joint.split:
            objects[..., appraiser.traits.free] += shifts[:, : joint.split].view(
                *objects.shape[:2], -1
            )
        versions, scores = judge(appraiser, scene, objects, worlds)
        best = int(scores.argmax())
        gain = float((scores[best] - scores[0]).nan_to_num(0.0, 1e9))
        if gain > 0:
            scene = adopt(appraiser, scene, versions[best : best + 1])
        total += gain
        if gain < max(_SETTLED, 1e-3 * total):
            break
    return scene, total
