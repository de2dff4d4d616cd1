"""SA-MESH, the ICSA paper's backbone: slot attention as optimal transport.

Attention is a Sinkhorn plan between slots and image locations. MESH first nudges the costs to
lower that plan's entropy, which breaks ties between identical objects. A slot's anchor is its
attention mask's centre of mass, and slots are matched to objects for the loss.

Two things are not in the paper, and spare it most of its training. Distance in the image from a
slot's last centre is part of the cost. And a slot is told its mask's mass and spread, from which it
can see that it holds half an object, or two.

The slots' random start is drawn once for each image and then held fixed, so the proposal that they
give has an exact density.
"""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from guides.backbone import Backbone, Block, Slots, Targets, low_precision
from guides.heads import Heads

_STRIDE = 8
_PULL = 0.15  # nats for each pixel between a mask's centre and its object
# The weight of the whole density in the loss, beside that of the object's looks. At 1, the sharp
# density of its offset drowns the labels' gradients, and shapes are hardly learnt.
_OFFSETS = 0.1


def sinkhorn(
    cost: Tensor, slots: Tensor, places: Tensor, scale: Tensor | None = None, iterations: int = 5
) -> tuple[Tensor, Tensor]:
    """The plan ``[B, S, P]`` with row sums ``slots`` and column sums ``places``, and the columns'
    scale, from which a call with similar costs can start."""
    kernel = (-cost).softmax(1) + 1e-8
    scale = places if scale is None else scale
    for _ in range(iterations):
        rows = slots / (kernel * scale[:, None]).sum(2)
        scale = places / (kernel * rows[..., None]).sum(1)
    return rows[..., None] * kernel * scale[:, None], scale


def mesh(cost: Tensor, slots: Tensor, places: Tensor, steps: int = 4, rate: float = 5.0) -> Tensor:
    """Equations 4 and 5: the plan of costs near ``cost`` that give it less entropy.

    The costs take normalised gradient steps from a noisy start, which gradients pass straight by.
    """
    moved, scale = cost.detach() + 1e-3 * torch.rand_like(cost), None
    for _ in range(steps):
        with torch.enable_grad():
            moved.requires_grad_()
            plan, scale = sinkhorn(moved, slots.detach(), places.detach(), scale, 2)
        slope = -1 - (plan.detach() + 1e-20).log()  # of the entropy
        (gradient,) = torch.autograd.grad(plan, moved, slope)
        norm = torch.linalg.vector_norm(gradient, dim=(1, 2), keepdim=True)
        moved, scale = moved.detach() - rate / (norm + 1e-20) * gradient, scale.detach()
    return sinkhorn(cost + (moved - cost).detach(), slots, places, scale)[0]


def assign(cost: Tensor, counts: Tensor) -> Tensor:
    """The cheapest distinct slots for each scene's objects, from costs ``[objects, S]``."""
    from scipy.optimize import linear_sum_assignment

    scenes = cost.detach().nan_to_num().cpu().split(counts.tolist())
    slots = [slot for each in scenes for slot in linear_sum_assignment(each.numpy())[1].tolist()]
    return counts.new_tensor(slots)


class Attended(NamedTuple):
    slots: Tensor  #: ``[B, S, F]``
    logits: Tensor  #: ``[B, S]``: of holding an object
    centres: Tensor  #: ``[B, S, 2]``: of the attention masks, in pixels
    summary: Tensor  #: ``[B, F]``


class SlotAttention(Backbone):
    """
    Args:
        slots: How many, in training. In use there is at least one more than ``max_objects``.
        width: Features for each slot and each 8×8 place.
        iterations: Rounds of attention.
    """

    def __init__(self, channels: int, slots: int, width: int = 64, iterations: int = 3) -> None:
        super().__init__()
        self.features, self.slots = width, slots
        self.encoder = nn.Sequential(
            Block(channels, width // 2, 4, 4), Block(width // 2, width, 4, 2), Block(width, width)
        )
        self.geometry = nn.Linear(7, width)
        self.reach = nn.Parameter(torch.linspace(2.5, 1.5, iterations))  # in log pixels
        self.inputs = nn.Sequential(nn.Linear(width, width), nn.ReLU())
        self.keys, self.values, self.queries = (nn.Linear(width, width) for _ in range(3))
        self.start = nn.Parameter(torch.zeros(2, width))  # the mean and log sd of a new slot
        self.place_mass = nn.Linear(width, 1, bias=False)
        self.slot_mass = nn.Linear(width, 1, bias=False)
        self.norm = nn.LayerNorm(width)
        self.update = nn.GRUCell(width, width)
        self.refine = nn.Sequential(nn.LayerNorm(width), _mlp(width, width))
        self.presence = _mlp(width, 1)

    def forward(self, images: Tensor, count: int) -> Attended:
        height, width = images.shape[-2:]
        images = functional.pad(images, (0, -width % _STRIDE, 0, -height % _STRIDE))
        with low_precision(images.device, self.training):
            grid = self.encoder(images.contiguous(memory_format=torch.channels_last))
        axes = [(torch.arange(n, device=grid.device) + 0.5) * _STRIDE for n in grid.shape[:1:-1]]
        pixels = torch.stack(torch.meshgrid(*axes, indexing="xy"), -1).flatten(0, 1)
        inputs = grid.permute(0, 2, 3, 1).flatten(1, 2).float()
        inputs = inputs + self.inputs(inputs)
        keys, values = self.keys(inputs), self.values(inputs)
        places = self.place_mass(inputs)[..., 0].sigmoid() / 4 + 1e-6
        noise = torch.randn(len(images), count, self.features, device=images.device)
        slots = self.start[0] + self.start[1].exp() * noise
        size = pixels[0] + pixels[-1]
        centres = torch.rand_like(noise[..., :2]) * size
        for reach in self.reach.exp():
            normed = self.norm(slots)
            masses = self.slot_mass(normed).softmax(1) * places.sum(1).view(-1, 1, 1) + 1e-8
            # Squared distance, less the terms that depend on one side only, which no plan sees.
            cost = (self.queries(normed) / -math.sqrt(self.features)) @ keys.mT
            cost = cost + torch.cdist(centres.detach(), pixels[None]) / reach
            plan = mesh(cost, masses[..., 0], places)
            masks = plan / plan.sum(-1, keepdim=True)
            before, centres = centres, masks @ pixels
            spread = (masks @ pixels.square() - centres.square()).clamp(min=0).log1p() - 4
            step = ((centres - before) / _STRIDE).asinh()
            geometry = torch.cat([masses.log(), spread, step, 2 * centres / size - 1], -1)
            update = masks @ values + self.geometry(geometry)
            slots = self.update(update.flatten(0, 1), slots.flatten(0, 1)).view_as(slots)
            slots = slots + self.refine(slots)
        return Attended(slots, self.presence(slots)[..., 0], centres, inputs.mean(1))

    def loss(self, images: Tensor, targets: Targets, heads: Heads) -> tuple[Tensor, Tensor]:
        slots, logits, centres, summary = self(images, self.slots)
        rows, objects = targets.present.nonzero(as_tuple=True)
        values, pixels = targets.values[rows, objects], targets.pixels[rows, objects]
        looks = copy.copy(heads)  # without the location's heads, which come last
        looks.columns = [column for column in heads.columns if column not in targets.location]

        def cost(chosen: tuple[Tensor, ...], values: Tensor, pixels: Tensor) -> Tensor:
            """What giving an object to a slot adds to the loss of leaving the slot empty."""
            distance = ((centres[chosen] - pixels).square().sum(-1) + 0.25).sqrt()
            return _PULL * distance - looks.log_prob(slots[chosen], values) - logits[chosen]

        with torch.no_grad():
            costs = cost((rows,), values[:, None], pixels[:, None])
        matched = rows, assign(costs, targets.present.sum(1))
        offsets = targets.relative(values, centres[matched].detach())
        loss = cost(matched, values, pixels) - _OFFSETS * heads.log_prob(slots[matched], offsets)
        return loss.sum() + functional.softplus(logits).sum(), summary

    def propose(self, images: Tensor, heads: Heads, location: list[int], most: int) -> Slots:
        slots, logits, centres, summary = self(images, max(self.slots, most + 1))
        return Slots(logits.sigmoid(), slots, centres, heads.draw(slots, greedy=True), summary)


def _mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 2 * inputs), nn.ReLU(), nn.Linear(2 * inputs, outputs))
