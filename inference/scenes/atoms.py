"""The proposal's one family of distributions: correlated logistics, cut off at a box.

Each column is logistic given those before it, and truncated. That has an exact density and wastes
no draw at the edge of a support. With a box of no width it is a label, and with a huge scale it is
uniform, as a sprite is within its pixel.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from programs.batch import Rows
from programs.columns import Columns
from programs.prior import Prior

_SCALE = 0.58  # the logistic that best stands in for a standard normal


@dataclass
class Atoms(Rows):
    """The leading dimensions are ``[images, atoms]``, or just ``[R]`` once some are chosen."""

    log_weight: Tensor  #: within its component; ``-inf`` for padding
    component: Tensor
    anchor: Tensor  #: ``[..., D]``: a nearby value of the program's own sites
    centre: Tensor  #: ``[..., D]``, in the chart
    low: Tensor  #: ``[..., D]``: the box, measured from the centre
    high: Tensor
    tril: Tensor  #: ``[..., F, F]``: a Cholesky factor for the continuous columns

    def pick(self, image: Tensor, atom: Tensor) -> "Atoms":
        return Atoms(*(value[image, atom] for value in vars(self).values()))

    def without(self, dropped: Tensor, columns: Columns) -> "Atoms":
        """The marginal of the other columns. The dropped ones have density 1 at zero."""
        gone = dropped[~columns.discrete]
        kept = self.tril * ~gone[:, None]
        covariance = kept @ kept.mT + (1e6 * gone).diag()
        half = 0.5 * ~columns.discrete
        return self.replace(
            centre=self.centre.masked_fill(dropped, 0.0),
            low=self.low.where(~dropped, -half),
            high=self.high.where(~dropped, half),
            tril=torch.linalg.cholesky_ex(covariance)[0],
        )

    def draw(self, columns: Columns) -> Tensor:
        free = (~columns.discrete).nonzero()[:, 0]
        tril, low, high = self.tril * _SCALE, self.low[:, free], self.high[:, free]
        gap, uniforms = (
            tril.new_zeros(low.shape),
            tril.new_empty(low.shape).uniform_(1e-9, 1 - 1e-9),
        )
        for index in range(len(free)):
            a, b = (
                (edge[:, index] - gap[:, index]) / tril[:, index, index] for edge in (low, high)
            )
            side = torch.where(a > 0, -1.0, 1.0)  # the lower tail is the one that keeps its digits
            z = (side * a).sigmoid().lerp((side * b).sigmoid(), uniforms[:, index]).logit() * side
            gap = gap + tril[:, :, index] * z.clamp(a, b)[:, None]
        return self.centre.index_add(1, free, gap.to(self.centre.dtype))

    def log_density(self, gap: Tensor, columns: Columns) -> Tensor:
        """At ``centre + gap``, which lies in the box."""
        free, tril = ~columns.discrete, self.tril * _SCALE
        gap, scale = gap[:, free].double(), tril.diagonal(dim1=1, dim2=2)
        z, rest = torch.empty_like(gap), gap
        for index in range(gap.shape[1]):
            z[:, index] = rest[:, index] / scale[:, index]
            rest = rest - tril[:, :, index] * z[:, index, None]
        a, b = (z + (edge[:, free] - gap) / scale for edge in (self.low, self.high))
        mass = logsigmoid(b) + logsigmoid(-a) + (-(a - b).expm1()).log()
        return (logsigmoid(z) + logsigmoid(-z) - scale.log() - mass).sum(1)

    def choose(self, image: Tensor, component: Tensor) -> Tensor:
        """A random atom of each of these components, which are stored in order from 1."""
        total = self.log_weight.exp().cumsum(1)
        rows = torch.arange(len(total), device=total.device)[:, None]
        span = int(self.component.max()) + 2
        ordered = (total + rows * span).flatten()
        target = image * span + component - 1 + total.new_empty(len(image)).uniform_(1e-9, 1 - 1e-9)
        return (torch.searchsorted(ordered, target) - image * total.shape[1]).clamp(
            0, total.shape[1] - 1
        )

    def mixtures(
        self,
        values: Tensor,
        image: Tensor,
        columns: Columns,
        count: int,
        shifts: Tensor | None = None,
    ) -> Tensor:
        """``[R, count]``: each value's log density under each component of its image.

        ``shifts``, ``[R, count, D]``, moves each component's atoms.
        """
        result = self.log_weight.new_zeros(len(values), count)
        size, usable = max(2**20 // self.log_weight.shape[1], 1), self.log_weight > -torch.inf
        # Few atoms are near any one value, and the column with the tightest boxes finds them.
        widths = (self.high - self.low)[usable].sum(0) / columns.spread
        key = int(widths.masked_fill(columns.discrete | (columns.period > 0), torch.inf).argmin())
        for start in range(0, len(values), size):
            part = slice(start, start + size)
            own = image[part] if len(self) > 1 else image[:1]
            centres, near = self.centre[..., key][own], usable[own]
            if shifts is not None:
                centres = centres + shifts[part, :, key].take_along_dim(self.component[own], 1)
            gap = values[part, None, key] - centres
            within = (gap >= self.low[..., key][own]) & (gap <= self.high[..., key][own])
            rows, index = (near & (within | (columns.period[key] > 0))).nonzero(as_tuple=True)
            atoms = self.pick(image[part][rows], index)
            centres = atoms.centre
            if shifts is not None:
                centres = centres + shifts[part][rows, atoms.component]
            gap = columns.difference(values[part][rows], centres)
            inside = ((gap >= atoms.low) & (gap <= atoms.high)).all(1).nonzero()[:, 0]
            rows, atoms = rows[inside], atoms[inside]
            terms = atoms.log_weight + atoms.log_density(gap[inside], columns)
            result[part].index_put_((rows, atoms.component), terms.exp(), accumulate=True)
        return result.log()


class Chart:
    """Objects with their place in the image in their location columns, where a world moves that.

    An image fixes where things appear far better than where the camera is. The posterior is then
    a curved ridge in the program's own sites, and a straight one in these.
    """

    def __init__(self, prior: Prior) -> None:
        self.prior, self.active = prior, prior.has_world and prior.projects and bool(prior.location)

    def forward(self, objects: Tensor, world: Tensor) -> Tensor:
        if not self.active:
            return objects
        values = objects.clone()
        values[:, self.prior.location] = self.prior.locate(objects, world)
        return values

    def log_jacobian(self, objects: Tensor, world: Tensor) -> Tensor:
        if not self.active:
            return objects.new_zeros(len(objects), dtype=torch.float64)
        return self.prior.magnification(objects, world).double().log()

    def slopes(self, objects: Tensor, world: Tensor) -> Tensor:
        """``[R, F, F]``: the derivative of the chart's continuous columns in the program's."""
        free = (~self.prior.columns.discrete).nonzero()[:, 0].tolist()
        slopes = torch.eye(len(free), device=objects.device).double().repeat(len(objects), 1, 1)
        rows = [free.index(column) for column in self.prior.location]
        slopes[:, rows] = self.prior.slopes(objects, world, free)[1].double()
        return slopes

    def back(self, values: Tensor, near: Tensor, world: Tensor) -> Tensor:
        if not self.active:
            return values
        objects, location = values.clone(), self.prior.location
        objects[:, location] = near[:, location]
        return self.prior.place(objects, world, values[:, location])
