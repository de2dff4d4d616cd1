"""The GPU's loops: a thread for each window's stage, and then a thread for each pixel."""

from typing import Any

import numpy as np
import torch
from numba import cuda
from torch import Tensor

from renderers.raytracing.shading import trace
from renderers.raytracing.staging import set_stage
from renderers.raytracing.studio import BODY, LAMP, LAMPS, VIEW
from renderers.raytracing.vectors import inline

_BLOCK = 128


@inline
def paint_pixel(index: int, corners: Any, records: Any, pixels: Any) -> None:
    views, lamps, bodies, looks = records
    height, width = pixels.shape[2], pixels.shape[3]
    window, row, column = index // (height * width), index // width % height, index % width
    x, y = corners[window, 0] + column, corners[window, 1] + row
    color = trace(
        x + 0.5, y + 0.5, (x, y, 1), (views[window], lamps[window], bodies[window], looks[0])
    )
    for channel in range(3):
        pixels[window, channel, row, column] = color[channel]


@cuda.jit(fastmath=True)
def _stage(objects: Any, worlds: Any, size: Any, records: Any) -> None:
    views, lamps, bodies, looks = records
    row = cuda.grid(1)
    if row < len(objects):
        set_stage(objects[row], worlds[row], size, (views[row], lamps[row], bodies[row], looks[0]))


@cuda.jit(fastmath=True)
def _paint(corners: Any, records: Any, pixels: Any) -> None:
    index = cuda.grid(1)
    if index < pixels.size // 3:
        paint_pixel(index, corners, records, pixels)


def _shared(value: Any) -> Any:
    """Tensors as numba's arrays, in the same memory. A (bytes, dtype) pair becomes records."""
    if isinstance(value, list):
        return tuple(cuda.as_cuda_array(raw, sync=False).view(kind) for raw, kind in value)
    return cuda.as_cuda_array(value, sync=False) if isinstance(value, Tensor) else value


def _launch(kernel: Any, threads: int, *arguments: Any) -> None:
    """Run on torch's own stream, so that neither has to wait for the other."""
    device = arguments[0].device
    if threads:
        with cuda.gpus[device.index]:
            stream = cuda.external_stream(torch.cuda.current_stream(device).cuda_stream)
            kernel[-(-threads // _BLOCK), _BLOCK, stream](*map(_shared, arguments))


def stage(objects: Tensor, worlds: Tensor, size: tuple[int, int], look: np.ndarray) -> Any:
    """Each scene's records, as bytes that torch owns."""
    count, slots = objects.shape[:2]
    shapes = (VIEW, [count]), (LAMP, [count, LAMPS]), (BODY, [count, max(slots, 1)])
    records = [
        (objects.new_zeros(*shape[:-1], shape[-1] * kind.itemsize, dtype=torch.uint8), kind)
        for kind, shape in shapes
    ]
    records.append((torch.from_numpy(look.view(np.uint8)).to(objects.device), look.dtype))
    _launch(_stage, count, objects, worlds, size, records)
    return records


def boxes(records: Any) -> Tensor:
    field, start = BODY.fields["boxes"][:2]  # type: ignore[index]
    bodies = records[2][0].unflatten(1, (-1, BODY.itemsize))
    return bodies[..., start : start + field.itemsize].view(torch.float32).unflatten(2, field.shape)


def paint(records: Any, corners: Tensor, height: int, width: int) -> Tensor:
    pixels = corners.new_empty(len(corners), 3, height, width, dtype=torch.float32)
    _launch(_paint, len(corners) * height * width, corners, records, pixels)
    return pixels
