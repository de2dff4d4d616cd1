"""SA-MESH, the ICSA paper's backbone: slot attention as optimal transport.

Attention is a Sinkhorn plan between slots and image locations. MESH first nudges the costs to
lower that plan's entropy, which breaks ties between identical objects. A slot's position is its
attention mask's centre of mass, and slots are matched to objects for the loss.

The slots' random start is drawn once for each image and then held fixed, so the proposal that they
give has an exact density.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from guides.backbone import Backbone, Block, Slots, Targets, low_precision
from guides.heads import Heads

_STRIDE = 8


def sinkhorn(cost: Tensor, slots: Tensor, places: Tensor, iterations: int = 5) -> Tensor:
    """The plan ``[B, S, P]`` with row sums ``slots`` and column sums ``places``."""
    kernel = (-cost).softmax(1) + 1e-8
    scale = torch.ones_like(places)
    for _ in range(iterations):
        rows = slots / (kernel @ scale[..., None])[..., 0]
        scale = places / (rows[:, None] @ kernel)[:, 0]
    return rows[..., None] * kernel * scale[:, None]


def mesh(cost: Tensor, slots: Tensor, places: Tensor, steps: int = 4, rate: float = 5.0) -> Tensor:
    """Equation 4: costs near ``cost`` whose plan has less entropy. Gradients pass straight through."""
    moved = cost.detach() + 1e-3 * torch.randn_like(cost)
    for _ in range(steps):
        with torch.enable_grad():
            moved.requires_grad_()
            plan = sinkhorn(moved, slots.detach(), places.detach())
            (gradient,) = torch.autograd.grad(-(plan * (plan + 1e-20).log()).sum(), moved)
        moved = moved.detach() - rate * gradient / (gradient.norm(dim=(1, 2), keepdim=True) + 1e-20)
    return cost + (moved - cost).detach()


class SlotAttention(Backbone):
    """
    Args:
        slots: How many, in training. In use there are at least one more than ``max_objects``.
        discriminative: Train as the paper's baseline does: by a matched regression of positions and
            labels, with no proposal density to speak of.
    """

    def __init__(
        self, channels: int, slots: int, width: int = 64, iterations: int = 3, discriminative: bool = False
    ) -> None:
        super().__init__()
        self.features, self.slots, self.iterations = width, slots, iterations
        self.discriminative = discriminative
        self.encoder = nn.Sequential(
            Block(channels, width // 2, 4, 4), Block(width // 2, width, 4, 2), Block(width, width), Block(width, width)
        )
        self.position = nn.Linear(2, width)
        self.inputs = nn.Sequential(nn.LayerNorm(width), _mlp(width), nn.LayerNorm(width))
        self.keys, self.values, self.queries = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.start = nn.Parameter(torch.stack([torch.zeros(width), torch.zeros(width)]))
        self.place_mass, self.slot_mass = nn.Linear(width, 1, bias=False), nn.Linear(width, 1, bias=False)
        self.norm = nn.LayerNorm(width)
        self.update = nn.GRUCell(width, width)
        self.refine = nn.Sequential(nn.LayerNorm(width), _mlp(width))
        self.presence = nn.Sequential(_mlp(width), nn.ReLU(), nn.Linear(width, 1))

    def _attend(self, images: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Slots, their presence logits and positions, and the image's mean features."""
        images = functional.pad(images, (0, -images.shape[-1] % _STRIDE, 0, -images.shape[-2] % _STRIDE))
        with low_precision(images.device, self.training):
            grid = self.encoder(images.contiguous(memory_format=torch.channels_last))
            axes = [(torch.arange(n, device=grid.device) + 0.5) * _STRIDE for n in grid.shape[:1:-1]]
            centres = torch.stack(torch.meshgrid(*axes, indexing="xy"), -1).flatten(0, 1)
            inputs = grid.permute(0, 2, 3, 1).flatten(1, 2) + self.position(centres / centres[-1] * 4 - 2)
            inputs = self.inputs(inputs)
            keys, values = self.keys(inputs).float(), self.values(inputs).float()
            places = self.place_mass(inputs)[..., 0].float().softmax(-1) * count + 1e-8
        noise = torch.randn(len(images), count, self.features, device=images.device)
        slots = self.start[0] + self.start[1].exp() * noise
        for _ in range(self.iterations):
            normed = self.norm(slots)
            masses = self.slot_mass(normed)[..., 0].softmax(-1) * count + 1e-8
            queries = self.queries(normed)
            # Squared distance, less the terms that depend on one side only, which no plan sees.
            cost = -(queries @ keys.mT) / math.sqrt(self.features)
            plan = sinkhorn(mesh(cost, masses, places), masses, places)
            slots = self.update((plan @ values).flatten(0, 1), slots.flatten(0, 1)).view_as(slots)
            slots = slots + self.refine(slots)
        positions = plan @ centres / plan.sum(-1, keepdim=True)
        return slots, self.presence(slots)[..., 0], positions, inputs.float().mean(1)

    def loss(self, images: Tensor, targets: Targets, heads: Heads) -> tuple[Tensor, Tensor]:
        from scipy.optimize import linear_sum_assignment

        slots, logits, positions, summary = self._attend(images, self.slots)
        rows, objects = targets.present.nonzero(as_tuple=True)

        def cost(features: Tensor, anchors: Tensor, logit: Tensor, values: Tensor, pixels: Tensor) -> Tensor:
            """What giving an object to a slot adds to the loss of leaving the slot empty."""
            distance = functional.smooth_l1_loss(*torch.broadcast_tensors(anchors, pixels), reduction="none")
            # The baseline regresses positions; its heads are asked for no offset from them.
            origin = pixels.expand_as(anchors) if self.discriminative else anchors.detach()
            return distance.sum(-1) / 4 - heads.log_prob(features, targets.relative(values, origin)) - logit

        truth = targets.values[rows, objects], targets.pixels[rows, objects]
        with torch.no_grad():
            costs = cost(slots[rows], positions[rows], logits[rows], *(t[:, None] for t in truth))
        scenes = costs.cpu().split(targets.present.sum(1).tolist())
        chosen = [slot for each in scenes for slot in linear_sum_assignment(each.numpy())[1].tolist()]
        matched = (rows, rows.new_tensor(chosen))
        loss = cost(slots[matched], positions[matched], logits[matched], *truth).sum()
        return loss + functional.softplus(logits).sum(), summary

    def propose(self, images: Tensor, heads: Heads, location: list[int], most: int) -> Slots:
        slots, logits, positions, summary = self._attend(images, max(self.slots, most + 1))
        return Slots(logits.sigmoid(), slots, positions, heads.draw(slots, greedy=True), summary)


def _mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
