"""The black-box renderer: anything that Pillow can draw."""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from renderers.record import Record, to_python
from renderers.windowed import OnBackground, Windows

Draw = Callable[..., Any]

UNTOUCHED = 0x00030201  # an ink that nothing draws with: its fourth byte is zero


class Canvas:
    """A Pillow drawing surface that shares its memory with ``pixels``, ``[H, W, 4 or 1]``."""

    def __init__(self, size: tuple[int, int], mode: str) -> None:
        raw = "RGBX" if mode == "RGB" else mode
        self.pixels = np.zeros((size[1], size[0], len(raw)), np.uint8)
        image = Image.frombuffer(raw, size, self.pixels, "raw", raw, 0, 1)
        image.readonly = 0
        self.pen = ImageDraw.Draw(image)


def arguments(objects: Record, world: Record | None) -> Iterator[tuple[Record, ...]]:
    """What ``draw`` takes after the canvas, for each row."""
    rows = to_python(objects)
    return zip(rows, to_python(world)) if world else zip(rows)


class Pillow(OnBackground):
    """Calls ``draw(canvas, obj)`` for each object, on the CPU.

    Args:
        draw: Gets a ``PIL.ImageDraw`` and one object as plain Python values, then the world if the
            scene has one.
        size: (width, height), or ``None`` to take each image's own.
        background: A colour, an image, or a function of the world that returns either.
        mode: "RGB", or "L" for grey.
    """

    hard_edged = True
    painter = "canvas"
    functions = "draw", "background"

    def __init__(
        self,
        draw: Draw,
        size: tuple[int, int] | None = None,
        background: Any = "black",
        mode: str = "RGB",
    ) -> None:
        self.draw = draw
        super().__init__(size, background, mode)

    def boxes(self, objects: Record, world: Record | None) -> Tensor:
        canvas = Canvas(self.size, "RGB")
        words = canvas.pixels.view("<u4")[..., 0]
        words[:] = UNTOUCHED
        marks, width = bytearray(words.size), self.size[0]
        touched = np.frombuffer(marks, bool).reshape(words.shape)
        found: list[int] = []
        for each in arguments(objects, world):
            self.draw(canvas.pen, *each)
            np.not_equal(words, UNTOUCHED, touched)
            # Searching bytes is several times faster than any reduction of an array.
            if (first := marks.find(1)) < 0:
                found += 0, 0, 0, 0
                continue
            top, bottom = first // width, marks.rfind(1) // width + 1
            columns = np.logical_or.reduce(touched[top:bottom]).tobytes()
            words[top:bottom].fill(UNTOUCHED)
            found += columns.find(1), top, columns.rfind(1) + 1, bottom
        device = objects[next(iter(objects))].device
        return torch.from_numpy(np.array(found, np.int64).reshape(-1, 4)).to(device)

    def paint(self, windows: Windows) -> Tensor:
        canvas, backdrop = Canvas(self.size, self.mode), self.backdrop(windows)
        shape = len(backdrop), windows.height, windows.width, canvas.pixels.shape[-1]
        result = torch.empty(shape, dtype=torch.uint8, device="cpu")
        colours = result[..., : self.channels].permute(0, 3, 1, 2)
        uniform = backdrop.stride()[2:] == (0, 0)
        colours[:] = (backdrop[..., :1, :1] if uniform else backdrop).clamp(0, 1).mul(255).round()
        _, _, objects, world = windows.drawn()
        waiting = arguments(objects, world)
        rows = zip(result.numpy(), windows.corner.tolist(), windows.present.sum(1).tolist())
        for window, (left, top), count in rows:
            view = canvas.pixels[top : top + windows.height, left : left + windows.width]
            view[:] = window
            for pen, each in zip(repeat(canvas.pen, count), waiting):
                self.draw(pen, *each)
            window[:] = view
        return colours.to(backdrop.device).contiguous().div(255)
