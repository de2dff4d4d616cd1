"""What a guide's backbone does: turn images into slots that each may hold an object."""

from abc import abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from guides.heads import Heads


@dataclass
class Slots:
    presence: Tensor  #: ``[B, S]`` probabilities
    features: Tensor  #: ``[B, S, F]``, for the heads
    anchors: Tensor  #: ``[B, S, 2]``: the pixel that each slot's offsets start from
    modes: Tensor  #: ``[B, S, D]``: the heads' greedy values
    summary: Tensor  #: ``[B, F]``, for the world's heads


@dataclass
class Targets:
    """The objects of simulated scenes."""

    values: Tensor  #: ``[B, N, D]``, with pixels in the ``location`` columns
    present: Tensor  #: ``[B, N]``
    pixels: Tensor  #: ``[B, N, 2]``
    location: list[int]

    def relative(self, values: Tensor, anchors: Tensor) -> Tensor:
        """The values with their location measured from ``anchors``."""
        shifts = anchors.new_zeros(*anchors.shape[:-1], values.shape[-1])
        if self.location:
            shifts[..., self.location] = anchors
        return values - shifts


class Backbone(nn.Module):
    features: int

    @abstractmethod
    def loss(self, images: Tensor, targets: Targets, heads: Heads) -> tuple[Tensor, Tensor]:
        """The batch's total ``-log q`` of its objects, and each image's summary features."""

    @abstractmethod
    def propose(self, images: Tensor, heads: Heads, location: list[int], most: int) -> Slots:
        """Slots for scenes of up to ``most`` objects."""


class Block(nn.Module):
    """Convolution, batch norm and ReLU. The kernel is stored as a matrix, as Muon needs."""

    def __init__(self, inputs: int, outputs: int, size: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.size, self.stride = size, stride
        self.kernel = nn.Parameter(torch.empty(outputs, size * size * inputs))
        nn.init.kaiming_uniform_(self.kernel, 5**0.5)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, grid: Tensor) -> Tensor:
        kernel = self.kernel.view(len(self.kernel), self.size, self.size, -1).permute(0, 3, 1, 2)
        padding = (self.size - self.stride + 1) // 2
        return self.norm(functional.conv2d(grid, kernel, None, self.stride, padding)).relu_()


def low_precision(device: torch.device, wanted: bool) -> AbstractContextManager[Any]:
    """bfloat16 for training, where the hardware has it."""
    if device.type == "cpu":
        native = any(torch.cpu.get_capabilities().get(name) for name in ("amx_bf16", "avx512_bf16"))
    else:
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.bfloat16, enabled=wanted and native)
