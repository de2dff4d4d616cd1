"""The VAD paper's guide (appendix B): SAVi for the slots, and a Gumbel-softmax inverse model."""

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor, nn
from torch.nn import functional

from programs.agents.relational import Annealing, Sizes, action_head, transformer
from renderers.slots import Positions


class GumbelSoftmax(dist.OneHotCategorical):
    """Draws relaxed samples, and has the categorical's exact KL divergence."""

    has_rsample = True

    def __init__(self, logits: Tensor, temperature: float) -> None:
        super().__init__(logits=logits, validate_args=False)
        self.temperature = temperature

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        logits = self.logits.expand(*sample_shape, *self.logits.shape)
        return functional.gumbel_softmax(logits, self.temperature)


class SAVi(nn.Module):
    """Slot attention on each frame, started from a prediction from the frame before."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.iterations, width, slot = sizes.iterations, sizes.channels, sizes.slot
        stack = [nn.Conv2d(width if i else 3, width, 5, 1 if i else 2, 2) for i in range(4)]
        layers = [layer for convolution in stack for layer in (convolution, nn.ReLU())]
        for convolution in stack:  # or the image would fade beside the position embedding
            nn.init.kaiming_normal_(convolution.weight)
        self.cnn = nn.Sequential(*layers, Positions(sizes.side // 2, width))
        self.inputs = nn.Sequential(_mlp(width), nn.LayerNorm(width), nn.Linear(width, 2 * slot))
        self.start = nn.Parameter(torch.randn(sizes.slots, slot))
        self.query = nn.Sequential(nn.LayerNorm(slot), nn.Linear(slot, slot, bias=False))
        self.update, self.refine = nn.GRUCell(slot, slot), _mlp(slot)
        self.predictor = transformer(slot)

    def _attend(self, slots: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Inverted attention: the slots compete for each place."""
        attention = (self.query(slots) @ keys.mT / keys.shape[-1] ** 0.5).softmax(-2) + 1e-8
        read = functional.normalize(attention, 1, -1) @ values
        slots = self.update(read.flatten(0, 1), slots.flatten(0, 1)).view_as(slots)
        return slots + self.refine(slots)

    def forward(self, frames: Tensor) -> Tensor:
        """``[batch, time, 3, H, W]`` to ``[batch, time, slots, size]``."""
        features = self.inputs(self.cnn(2 * frames.flatten(0, 1) - 1).flatten(2).mT)
        guess, found = self.start.expand(len(frames), -1, -1), []
        for frame in features.unflatten(0, frames.shape[:2]).unbind(1):
            keys, values = frame.chunk(2, -1)
            slots = guess
            with torch.no_grad():  # implicit differentiation: only the last iteration has gradients
                for _ in range(self.iterations - 1):
                    slots = self._attend(slots, keys, values)
            # The start takes the fixed point's gradient, or it and the predictor would never learn.
            found.append(self._attend(slots.detach() + guess - guess.detach(), keys, values))
            guess = self.predictor(found[-1])
        return torch.stack(found, 1)


def _mlp(width: int) -> nn.Module:
    hidden = nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
    return nn.Sequential(nn.LayerNorm(width), *hidden)


class SlotGuide(nn.Module):
    """The guide of :class:`programs.agents.relational.RelationalModel`."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.encoder, self.inverse = SAVi(sizes), action_head(2 * sizes.slot, sizes)

    def forward(self, frames: Tensor, annealing: Annealing) -> None:
        slots = self.encoder(frames)
        before, after = slots[:, :-1], slots[:, 1:]
        with poutine.scale(scale=1 / len(frames)):
            pyro.sample("slots", dist.Delta(before, event_dim=4))
            with poutine.scale(scale=annealing.weight):
                logits = self.inverse(torch.cat([before, after], -1))
                pyro.sample("action", GumbelSoftmax(logits, annealing.temperature).to_event())
                pyro.sample("following", dist.Delta(after, event_dim=4))
