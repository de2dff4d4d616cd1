"""The CPU's loops: a tile of pixels in each step, and strips of tiles across torch's threads."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from renderers import caching
from renderers.lanes import TILE, store_tile, tile_offsets
from renderers.raytracing.shading import trace
from renderers.raytracing.staging import set_stage
from renderers.raytracing.studio import BODY, LAMP, LAMPS, VIEW
from renderers.raytracing.vectors import inline

_JOB_PIXELS = 2**14  # fewer are not worth handing to another thread


@inline
def _paint_strips(first: int, last: int, corners: Any, records: Any, pixels: Any) -> None:
    views, lamps, bodies, looks = records
    height, width = pixels.shape[2:]
    columns, rows = tile_offsets()
    strips = height // TILE
    for strip in range(first, last):
        window, top = strip // strips, strip % strips * TILE
        stage = views[window], lamps[window], bodies[window], looks[0]
        for left in range(0, width, TILE):
            x, y = corners[window, 0] + left, corners[window, 1] + top
            color = trace(columns + (x + 0.5), rows + (y + 0.5), (x, y, TILE), stage)
            start = (3 * window * height + top) * width + left
            store_tile(pixels, start, width, color[0])
            store_tile(pixels, start + height * width, width, color[1])
            store_tile(pixels, start + 2 * height * width, width, color[2])


@inline
def _set_stages(objects: Any, worlds: Any, size: Any, records: Any) -> None:
    views, lamps, bodies, looks = records
    for row in range(len(objects)):
        set_stage(objects[row], worlds[row], size, (views[row], lamps[row], bodies[row], looks[0]))


_VERSION = caching.fingerprint(*Path(__file__).parent.glob("*.py"))
_stage = caching.entry_point(_set_stages, _VERSION, fastmath=True)
_paint = caching.entry_point(_paint_strips, _VERSION, fastmath=True)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), "raytracing")


def stage(objects: Tensor, worlds: Tensor, size: tuple[int, int], look: np.ndarray) -> Any:
    """Each scene's records."""
    count, slots = objects.shape[:2]
    lamps, bodies = np.empty((count, LAMPS), LAMP), np.zeros((count, slots), BODY)
    records = np.empty(count, VIEW), lamps, bodies, look
    _stage(objects.numpy(), worlds.numpy(), size, records)
    return records


def boxes(records: Any) -> Tensor:
    return torch.from_numpy(records[2]["boxes"].copy())


def paint(records: Any, corners: Tensor, height: int, width: int) -> Tensor:
    strips, padded = -(-height // TILE), -(-width // TILE) * TILE
    pixels = corners.new_empty(len(corners), 3, strips * TILE, padded, dtype=torch.float32)
    arguments, total = (corners.numpy(), records, pixels.numpy()), len(corners) * strips
    threads = max(min(torch.get_num_threads(), total * padded * TILE // _JOB_PIXELS), 1)
    step = max(
        total if threads == 1 else max(_JOB_PIXELS // (padded * TILE), total // (8 * threads)), 1
    )
    starts = iter(range(0, total, step))

    def work() -> None:
        for start in starts:
            _paint(start, min(start + step, total), *arguments)

    helpers = [_pool(os.getpid()).submit(work) for _ in range(threads - 1)]
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return pixels[..., :height, :width]
