"""What an object would be worth in one slot of a scene, with the rest held still."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from inference.scenes.scoring import Hypotheses, Scorer, enclose
from inference.scenes.traits import traits_of
from programs.batch import Rows
from programs.columns import Columns


@dataclass
class Spots(Rows):
    """Slots of scenes, and the depth at which each is filled."""

    rows: Tensor
    slots: Tensor
    depth: Tensor

    @staticmethod
    def of(scenes: Hypotheses, chosen: Tensor) -> "Spots":
        rows, slots = chosen.nonzero(as_tuple=True)
        return Spots(rows, slots, scenes.depth[rows, slots])


@dataclass
class Tried(Rows):
    """T candidates for each spot. An impossible one scores ``-inf``, and holds a stand-in."""

    objects: Tensor  #: ``[R, T, D]``, moved inside the prior's support
    log_prior: Tensor
    boxes: Tensor
    score: Tensor  #: log prior, potential, and log likelihood over that of an empty slot

    def pick(self, index: Tensor) -> "Tried":
        """Candidates ``index[r]`` of each spot; one index for each drops that dimension."""
        rows = torch.arange(len(index), device=index.device).view(-1, *[1] * (index.ndim - 1))
        return Tried(*(value[rows, index] for value in vars(self).values()))

    def window(self) -> Tensor:
        """The box that holds each spot's possible candidates."""
        return enclose(self.boxes, self.score > -torch.inf)


@dataclass
class Quadratic(Rows):
    """The log posterior near a point, by Gauss-Newton."""

    gradient: Tensor  #: ``[R, F]``
    precision: Tensor  #: ``[R, F, F]``
    pinned: Tensor  #: ``[R, F]``: at the edge of the support, and pulled further out

    def step(self) -> Tensor:
        scale = self.precision.diagonal(dim1=1, dim2=2).rsqrt() * ~self.pinned
        balanced = self.precision * scale[:, None] * scale[..., None]
        balanced = balanced + (self.pinned + 1e-9).diag_embed()
        return (torch.linalg.solve_ex(balanced, self.gradient * scale)[0] * scale).nan_to_num(
            0, 0, 0
        )


def stencil(values: Tensor, free: list[int], steps: Tensor) -> Tensor:
    """``[R, 1 + 2F, D]``: each row, then a step up in each free column, then a step down."""
    points = values[:, None].repeat(1, 1 + 2 * len(free), 1)
    shifts = steps.diag_embed().to(values.dtype)
    points[:, 1:, free] += torch.cat([shifts, -shifts], 1)
    return points


def spans(points: Tensor, columns: Columns) -> tuple[Tensor, Tensor]:
    """How far a stencil went up and down in each continuous column, ``[R, F]`` each."""
    moved = columns.difference(points[:, 1:], points[:, :1])[..., ~columns.discrete].double()
    up, down = (half.diagonal(dim1=1, dim2=2).abs() for half in moved.tensor_split(2, 1))
    return up, down


def differentiate(
    points: Tensor, log_prior: Tensor, frames: Tensor, pull: tuple[Tensor, Tensor], columns: Columns
) -> tuple[Quadratic, Tensor]:
    """The quadratic, and the weighted Jacobian ``[R, F, C, h, w]``, from a rendered stencil."""
    span = torch.add(*spans(points, columns)).clamp(min=1e-30)
    ahead, behind = frames[:, 1:].tensor_split(2, 1)
    jacobian = (ahead - behind).div_(span.float()[..., None, None, None])
    slope, weight = pull
    gradient = (jacobian.flatten(2) @ slope.flatten(1)[..., None])[..., 0].double()
    jacobian = jacobian.mul_(weight.sqrt()[:, None])
    precision = (jacobian.flatten(2) @ jacobian.flatten(2).mT).double()
    return with_prior(gradient, precision, points, log_prior, columns), jacobian


def with_prior(
    gradient: Tensor, precision: Tensor, points: Tensor, log_prior: Tensor, columns: Columns
) -> Quadratic:
    """The likelihood's quadratic, plus the prior's from its values on a stencil."""
    (up, down), free = spans(points, columns), ~columns.discrete
    span = (up + down).clamp(min=1e-30)
    rise, fall = (log_prior[:, 1:] - log_prior[:, :1]).nan_to_num(0, 0, 0).tensor_split(2, 1)
    gradient = gradient + (rise - fall) / span
    inside = up.minimum(down) > 0.01 * span
    bend = (-2 * (rise / up + fall / down) / span).where(inside, 0.0)
    # A flat prior still has a width, and a heavy tail is as wide as it is far out.
    width = columns.spread.maximum((points[:, 0] - columns.typical).abs() * (columns.period == 0))
    ridge = bend.maximum(width[:, free].double().pow(-2))
    ridge = ridge + 1e-6 * precision.diagonal(dim1=1, dim2=2)
    pinned = torch.where(gradient > 0, up, down) < 0.01 * span
    return Quadratic(gradient, precision + ridge.diag_embed(), pinned)


class Appraiser:
    def __init__(self, scorer: Scorer) -> None:
        self.scorer, self.prior, self.traits = scorer, scorer.prior, traits_of(scorer)

    def admit(self, objects: Tensor, world: Tensor) -> Tried:
        """Candidates ``[R, T, D]`` under ``world[r]``, with only their prior as a score."""
        shape, world = objects.shape[:2], world.repeat_interleave(objects.shape[1], 0)
        run = self.prior.each.run(objects.flatten(0, 1), world, "clamp")
        log_prior = run.log_prior.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        values = run.values.where(log_prior[:, None] > -torch.inf, self.prior.survey[0])
        boxes = self.scorer.boxes(values, world).unflatten(0, shape)
        return Tried(
            values.unflatten(0, shape), log_prior.view(shape), boxes, log_prior.view(shape)
        )

    def appraise(
        self, scenes: Hypotheses, spots: Spots, objects: Tensor, potential: bool = True
    ) -> Tried:
        tried = self.admit(objects, scenes.world[spots.rows])
        if potential:
            tried.score = tried.score + self._potential(scenes, spots, tried.objects)
        rows = (tried.score > -torch.inf).any(1).nonzero()[:, 0]
        if not len(rows):
            return tried
        some, spots = tried[rows], spots[rows]
        around = scenes.near(spots.rows, some.window(), spots.slots)
        gains = self.scorer.gains(
            around, some.objects, some.score > -torch.inf, spots.depth, some.boxes
        )
        return tried.replace(score=tried.score.index_add(0, rows, gains))

    def _potential(self, scenes: Hypotheses, spots: Spots, objects: Tensor) -> Tensor | float:
        if not self.prior.interaction:
            return 0.0
        size, slots = objects.shape[1], torch.arange(scenes.present.shape[1], device=objects.device)
        counted = scenes.present[spots.rows] & (slots != spots.slots[:, None])
        on_top = spots.depth[:, None] > scenes.depth[spots.rows]
        others = (
            x.repeat_interleave(size, 0) for x in (scenes.objects[spots.rows], counted, on_top)
        )
        return self.prior.interaction.against(objects.flatten(0, 1), *others).sum(1).view(-1, size)

    def linearise(
        self,
        scenes: Hypotheses,
        spots: Spots,
        objects: Tensor,
        zoom: Tensor,
        together: bool = False,
    ) -> Iterator[tuple[Tensor, Quadratic, Tensor, Tensor]]:
        """For some spots at a time: their indices, quadratics, weighted Jacobians, and their
        windows' corners. ``zoom`` widens the finite differences."""
        columns, free = self.prior.columns, self.traits.free
        steps = (self.traits.steps * zoom[:, None]).minimum(columns.spread[free] / 2)
        tried = self.admit(stencil(objects, free, steps), scenes.world[spots.rows])
        possible = tried.log_prior > -torch.inf
        points = tried.objects.where(possible[..., None], objects[:, None])
        window, size = tried.window(), points.shape[1]
        around = scenes.near(spots.rows, window, spots.slots)
        lineup = around.lineup(points, torch.ones_like(possible), spots.depth[:, None], tried.boxes)
        for rows, view in self.scorer.views(lineup, window, together):
            centre, frames = view[::size], view.mean.unflatten(0, (-1, size))
            pull = self.scorer.slopes(centre)
            quadratic, jacobian = differentiate(
                points[rows], tried.log_prior[rows], frames, pull, columns
            )
            yield rows, quadratic, jacobian, centre.corner

    def quadratic(
        self, scenes: Hypotheses, spots: Spots, objects: Tensor, zoom: Tensor
    ) -> Quadratic:
        parts = [part[:2] for part in self.linearise(scenes, spots, objects, zoom)]
        order = torch.cat([rows for rows, _ in parts]).argsort()
        return Quadratic.cat([quadratic for _, quadratic in parts])[order]

    def extents(self, objects: Tensor, world: Tensor, boxes: Tensor) -> Tensor:
        """``[B, N, 4]``: where objects mainly show, even if their boxes are whole frames."""
        world = world.repeat_interleave(objects.shape[1], 0)
        pixels = self.prior.locate(objects.flatten(0, 1), world).view(*objects.shape[:2], 2)
        pixels, reach = pixels.nan_to_num(0, 0, 0).long(), int(1.5 * self.traits.widest) + 1
        return torch.cat(
            [boxes[..., :2].maximum(pixels - reach), boxes[..., 2:].minimum(pixels + reach)], -1
        )
