"""The compact model of a frame: each slot's glimpse, at a latent position, over the backdrop."""

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from programs.agents.tracks import Table
from renderers.slots import paste


@dataclass
class Stills(Table):
    """Frames, with what the detector found in each: ``[frames, ...]``."""

    image: Tensor
    backdrop: Tensor
    kind: Tensor  #: ``[slots]``, back to front; 0 for an empty slot
    position: Tensor  #: ``[slots, 2]``; only the guide reads it


class Picture(nn.Module):
    """A Pyro model of :class:`Stills`. Its parameters are the glimpses and the pixels' noise."""

    def __init__(self, album: Tensor) -> None:
        super().__init__()
        self.album = nn.Parameter(album.clone())
        self.log_noise = nn.Parameter(torch.tensor(-3.0))

    def forward(self, stills: Stills) -> None:
        height, width = stills.image.shape[-2:]
        size, present = stills.position.new_tensor([width, height]), stills.kind > 0
        with pyro.plate("frames", len(present)):
            anywhere = dist.Normal(size / 2, size).expand(stills.position.shape)
            position = pyro.sample("position", anywhere.mask(present[..., None]).to_event(2))
            mean = paste(stills.backdrop, self.album[stills.kind], position, present)
            noise = dist.Laplace(mean, self.log_noise.exp())
            pyro.sample("image", noise.to_event(3), obs=stills.image)
