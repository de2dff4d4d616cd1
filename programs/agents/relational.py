"""The VAD paper's generative model (appendix B), over vector slots::

    action[i]    ~ policy(slots)
    following[i] ~ Normal(transformer(slots, action[i]), 1)
    next frame   ~ Normal(decoder(the predicted slots), 1)

Under ``TraceMeanField_ELBO``, with :class:`guides.agents.savi.SlotGuide`, the loss is Equation 5.
"""

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor, nn

from renderers.slots import BroadcastDecoder


@dataclass(frozen=True)
class Sizes:
    """The paper's, where it gives them."""

    side: int = 64  #: of a frame: 16, 32, 64, ...
    slots: int = 5
    slot: int = 128
    actions: int = 5
    channels: int = 64
    layers: int = 2
    iterations: int = 3


@dataclass(frozen=True)
class Annealing:
    temperature: float  #: the Gumbel-softmax's
    weight: float  #: Equation 5's lambda_ELBO; lambda_obs is 1

    @classmethod
    def at(cls, done: float) -> "Annealing":
        """From 1 to 0.1 as in the paper; and a weight that it leaves open, from 1e-4 to 1e-2."""
        return cls(0.1**done, 1e-4 * 100 ** min(2 * done, 1.0))


def action_head(inputs: int, sizes: Sizes) -> nn.Module:
    """Two hidden layers with GELU, whose first logits are near zero."""
    first, second = nn.Linear(inputs, sizes.slot), nn.Linear(sizes.slot, sizes.slot)
    last = nn.Linear(sizes.slot, sizes.actions)
    for layer in (first, second):
        nn.init.kaiming_normal_(layer.weight)
    nn.init.normal_(last.weight, std=0.01)
    return nn.Sequential(first, nn.GELU(), second, nn.GELU(), last)


def transformer(width: int) -> nn.Module:
    return nn.TransformerEncoderLayer(
        width, 4, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True
    )


class RelationalModel(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes, self.head = sizes, action_head(2 * sizes.slot, sizes)
        self.dynamics = nn.Sequential(
            nn.Linear(sizes.slot + sizes.actions, sizes.slot),
            *(transformer(sizes.slot) for _ in range(sizes.layers)),
            nn.Linear(sizes.slot, sizes.slot),
        )
        self.decoder = BroadcastDecoder(sizes.side, sizes.slot, sizes.channels)

    def policy(self, slots: Tensor) -> Tensor:
        """Each slot's action logits, from itself and the mean of all."""
        return self.head(torch.cat([slots, slots.mean(-2, keepdim=True).expand_as(slots)], -1))

    def predict(self, slots: Tensor, actions: Tensor) -> Tensor:
        """Equation 2. There is one pass for each slot, in which the others' actions are zero."""
        own = torch.eye(slots.shape[-2], device=slots.device)[..., None] * actions[..., None, :, :]
        tokens = torch.cat([slots[..., None, :, :].expand(*own.shape[:-1], -1), own], -1)
        outputs = self.dynamics(tokens.flatten(0, -3)).unflatten(0, own.shape[:-2])
        return slots + outputs.diagonal(dim1=-3, dim2=-2).mT

    def forward(self, frames: Tensor, annealing: Annealing) -> None:
        """``frames`` is ``[batch, time, 3, side, side]``. The loss is a mean over the batch."""
        batch, steps = len(frames), frames.shape[1] - 1
        anything = frames.new_zeros(batch, steps, self.sizes.slots, self.sizes.slot)
        with poutine.scale(scale=1 / batch):
            slots = pyro.sample("slots", dist.Normal(anything, 1.0).mask(False).to_event())
            with poutine.scale(scale=annealing.weight):
                policy = dist.OneHotCategorical(logits=self.policy(slots), validate_args=False)
                predicted = self.predict(slots, pyro.sample("action", policy.to_event()))
                pyro.sample("following", dist.Normal(predicted, 1.0).to_event())
            picture = dist.Normal(self.decoder(predicted), 1.0)
            pyro.sample("frames", picture.to_event(), obs=frames[:, 1:])
