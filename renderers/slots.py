"""From slots to pixels, differentiably: glimpses over a backdrop, or the VAD paper's decoder."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


def layers(glimpses: Tensor, positions: Tensor, height: int, width: int) -> Tensor:
    """Each ``[..., 4, side, side]`` glimpse on a clear canvas, with its middle at (x, y)."""
    axes = [
        torch.arange(n, device=positions.device, dtype=positions.dtype) for n in (width, height)
    ]
    pixels = torch.stack(torch.meshgrid(*axes, indexing="xy"), -1)
    grid = (pixels - positions.reshape(-1, 1, 1, 2)) * (2 / glimpses.shape[-1])
    placed = functional.grid_sample(glimpses.flatten(0, -4), grid, align_corners=False)
    return placed.view(*glimpses.shape[:-2], height, width)


def paste(backdrop: Tensor, glimpses: Tensor, positions: Tensor, present: Tensor) -> Tensor:
    """``[..., 3, H, W]``: premultiplied RGBA glimpses painted over a backdrop, in slot order."""
    placed = layers(glimpses * present[..., None, None, None], positions, *backdrop.shape[-2:])
    picture = backdrop
    for layer in placed.unbind(-4):
        picture = layer[..., :3, :, :] + (1 - layer[..., 3:, :, :]) * picture
    return picture


class Positions(nn.Module):
    """Adds a projection of Fourier features of each pixel's place to a feature map."""

    waves: Tensor

    def __init__(self, side: int, width: int, octaves: int = 4) -> None:
        super().__init__()
        axis = torch.linspace(-1, 1, side)
        grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"))
        angles = torch.cat([grid * math.pi / 2 * 2**octave for octave in range(octaves)])
        self.register_buffer("waves", torch.cat([angles.sin(), angles.cos()]), persistent=False)
        self.project = nn.Conv2d(4 * octaves, width, 1)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.project(self.waves)


class BroadcastDecoder(nn.Module):
    """Each slot is tiled over an 8×8 grid and upsampled to a colour and a mask."""

    def __init__(self, side: int, slot: int, width: int) -> None:
        super().__init__()
        self.positions = Positions(8, slot)
        stages: list[nn.Module] = []
        for stage in range(int(math.log2(side // 8))):
            stages += [nn.ConvTranspose2d(width if stage else slot, width, 5, 2, 2, 1), nn.ReLU()]
        self.net = nn.Sequential(*stages, nn.Conv2d(width, 4, 3, padding=1))

    def parts(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Each slot's colours ``[..., slots, 3, H, W]``, and masks that sum to 1 over slots."""
        maps = self.net(self.positions(slots.flatten(0, -2)[..., None, None]))
        colours, masks = maps.unflatten(0, slots.shape[:-1]).split([3, 1], -3)
        return colours, masks.softmax(-4)

    def forward(self, slots: Tensor) -> Tensor:
        colours, masks = self.parts(slots)
        return (colours * masks).sum(-4)
