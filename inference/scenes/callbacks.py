"""The hooks that are not compiled: Python functions, which the same kernels call back."""

import ctypes
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.scenes import hooks
from inference.scenes.kernels.native import HOOKS, kernel
from inference.scenes.kernels.state import INTERRUPTED, LEFT, SCALE, SITES, X, Y, stride_of
from programs.likelihoods import Given
from programs.scene import Scene
from programs.sites import Layout
from renderers import caching
from renderers.drawing import UNTOUCHED, Canvas
from renderers.record import Record
from renderers.windowed import WholeFrames, Windows

_KINDS: dict[str, Any] = {
    "d": ctypes.POINTER(ctypes.c_double),
    "f": ctypes.c_void_p,
    "i": ctypes.POINTER(ctypes.c_int64),
    "n": ctypes.c_int64,
}


@cache
def _prototype(name: str) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_double, *(_KINDS[kind] for kind in f"nn{HOOKS[name]}"))


class Callbacks:
    """Every hook in Python, for one call to the sampler. An error stops the kernels, and is kept.

    Args:
        stop: The flag that the kernels watch.
        step: The quantisation at which pixels are censored, or 0.
        maps: Further planes for the likelihood.
    """

    def __init__(
        self, scene: Scene, stop: np.ndarray, step: float, maps: dict[str, Tensor]
    ) -> None:
        self.maps = maps
        self.scene, self.prior, self.renderer = (
            scene,
            scene.prior(torch.device("cpu")),
            scene.windowed,
        )
        self.stop, self.step, self.error = stop, step, None
        self.width = SITES + self.prior.each.layout.width
        self._pointers: dict[str, Any] = {}
        self._tables: dict[tuple[float, ...], np.ndarray] = {}
        self._frames: dict[int, np.ndarray] = {}
        if self.renderer.painter in ("canvas", "stamps"):
            self.enclose, self.paint = self._enclose_drawing, self._paint_drawing  # type: ignore[method-assign]

    def address(self, name: str) -> int:
        method = getattr(self, name)

        def guarded(address: int, constants: int, *arguments: Any) -> float:
            try:
                return 0.0 if self.stop[0] else method(*arguments) or 0.0
            except BaseException as error:
                self.error, self.stop[0] = error, INTERRUPTED  # type: ignore[assignment]
                return 0.0

        if name not in self._pointers:
            self._pointers[name] = _prototype(name)(guarded)
        return ctypes.cast(self._pointers[name], ctypes.c_void_p).value or 0

    def _frame(self, address: int) -> np.ndarray:
        """``[C, H, W]``, in the kernels' own memory."""
        if address not in self._frames:
            channels, height, width = self.scene.shape
            memory = (ctypes.c_float * (channels * height * stride_of(width))).from_address(address)
            self._frames[address] = np.frombuffer(memory, "f4").reshape(channels, height, -1)[
                ..., :width
            ]
        return self._frames[address]

    def _objects(self, rows: Any, slots: Any = (0,)) -> Tensor:
        values = [rows[slot * self.width + SITES : (slot + 1) * self.width] for slot in slots]
        return torch.tensor(values, dtype=self.prior.survey.dtype).view(-1, self.width - SITES)

    def _world(self, world: Any) -> Tensor:
        layout = self.prior.world.layout
        return torch.tensor([world[SITES : SITES + layout.width]], dtype=layout.dtype)

    def log_each(self, row: Any, world: Any) -> float:
        return float(self.prior.each.run(self._objects(row), self._world(world)).log_prior)

    def log_world(self, row: Any, world: Any) -> float:
        return float(self.prior.world.run(self._world(world)).log_prior)

    def log_pair(self, lower: Any, upper: Any) -> float:
        assert self.prior.interaction
        return float(self.prior.interaction(self._objects(lower), self._objects(upper)))

    def locate(self, row: Any, world: Any) -> None:
        row[X], row[Y] = self.prior.locate(self._objects(row), self._world(world))[0].tolist()

    #: The table of counts for a world, which the sampler supplies.
    counts: Callable[[Tensor], np.ndarray]

    def count(self, world: Any, table: Any) -> None:
        """The last two tables are kept, since a rejected move asks for the old one again."""
        key = tuple(world[SITES + column] for column in self.prior.crowding_columns)
        values = self._tables.pop(key, None)
        if values is None:
            values = self.counts(self._world(world)[0])
        self._tables = dict([*self._tables.items(), (key, values)][-2:])
        np.ctypeslib.as_array(table, values.shape)[:] = values

    def backdrop(self, world: Any, frame: int) -> None:
        shared = self.prior.world_record(self._world(world)[0])
        self._frame(frame)[:] = self.renderer.empty_frame(shared).numpy(force=True)

    def _records(self, rows: Any, slots: Any, world: Any) -> tuple[np.ndarray, np.ndarray]:
        width = self.width
        objects = np.array([rows[slot * width + SITES : (slot + 1) * width] for slot in slots])
        shared = np.array([world[SITES : SITES + self.prior.world.layout.width]])
        return objects.reshape(-1, width - SITES), shared

    def _unpack(self, objects: np.ndarray, worlds: np.ndarray) -> tuple[Record, Record | None]:
        layouts = self.prior.each.layout, self.prior.world.layout
        own, shared = (
            layout.views(rows)
            if self.renderer.takes_arrays
            else layout.unpack(torch.from_numpy(rows))
            for layout, rows in zip(layouts, (objects, worlds))
        )
        return own, shared if self.prior.has_world else None

    def enclose(self, rows: Any, count: int, world: Any) -> None:
        objects, worlds = self._records(rows, range(count), world)
        boxes = self.renderer.boxes(*self._unpack(objects, worlds.repeat(count, 0)))
        for slot, box in enumerate(boxes.tolist()):
            for side, value in enumerate(box):
                rows[slot * self.width + LEFT + side] = value

    def paint(
        self, rows: Any, lineup: Any, count: int, world: Any, _: int, frame: int, window: Any
    ) -> None:
        (left, top, right, bottom), slots = window[:4], max(count, 1)
        objects, worlds = self._records(rows, lineup[:count], world)
        if isinstance(self.renderer, WholeFrames):  # a plain function gets every slot
            slots = max(slots, self.prior.slots)
        if slots > count:
            objects = np.concatenate(
                [objects, self.prior.survey[:1].numpy().repeat(slots - count, 0)]
            )
        own, shared = self._unpack(objects[None], worlds)
        parts: Any = np.arange(slots)[None] < count, np.zeros(1, int), np.array([[left, top]])
        present, index, corner = (
            parts if self.renderer.takes_arrays else map(torch.from_numpy, parts)
        )
        windows = Windows(own, present, shared, index, corner, bottom - top, right - left)
        self._frame(frame)[:, top:bottom, left:right] = self.renderer.paint(windows).numpy(
            force=True
        )[0]

    @cached_property
    def _canvas(self) -> Canvas:
        return Canvas(self.renderer.size, self.renderer.mode)

    @cached_property
    def _sketch(self) -> tuple[Any, np.ndarray, np.ndarray]:
        """A pen on a canvas that is kept untouched, its pixels, and a box to fill."""
        canvas = Canvas(self.renderer.size, "RGB")
        words = canvas.pixels.view("<u4")[..., 0]
        words[:] = UNTOUCHED
        return canvas.pen, words, np.zeros(4, np.int64)

    @cached_property
    def _readers(self) -> list[Callable[[list[float]], Record]]:
        return [_reader(program.layout) for program in (self.prior.each, self.prior.world)]

    def _draw(self, pen: Any, rows: Any, slots: Any, world: Any) -> None:
        width, shared = self.width, []
        if self.prior.has_world:
            shared = [self._readers[1](world[SITES : SITES + self.prior.world.layout.width])]
        for slot in slots:
            self.renderer.draw(
                pen, self._readers[0](rows[slot * width + SITES : (slot + 1) * width]), *shared
            )

    def _enclose_drawing(self, rows: Any, count: int, world: Any) -> None:
        pen, words, box = self._sketch
        for slot in range(count):
            self._draw(pen, rows, (slot,), world)
            at = slot * self.width
            _wipe(words, rows[at + X], rows[at + Y], self.reach, box)
            at += LEFT
            rows[at], rows[at + 1], rows[at + 2], rows[at + 3] = box.tolist()

    #: How far from an object's place its ink is looked for.
    reach = np.inf

    def _paint_drawing(
        self, rows: Any, lineup: Any, count: int, world: Any, _: int, frame: int, window: Any
    ) -> None:
        if count:
            parts = self._frame(frame), self._canvas.pixels, *window[:4]
            _exchange(*parts, False)
            self._draw(self._canvas.pen, rows, lineup[:count], world)
            _exchange(*parts, True)

    def _given(self, world: Any) -> Given:
        shared = self.prior.world_record(self._world(world))
        return Given(torch.full((1, 1, 1, 1), world[SCALE]), self.step, shared, True, **self.maps)

    def _tensors(self, image: int, *frames: int) -> list[Tensor]:
        """Where the image is seen; the image, with no NaN; and the frames."""
        observed, *means = (torch.from_numpy(self._frame(each))[None] for each in (image, *frames))
        return [~observed.isnan(), observed.nan_to_num(0.0), *means]

    def score(self, world: Any, image: int, new: int, old: int, window: Any, changed: int) -> float:
        """Such a likelihood may tie any pixels together, so it sees whole frames."""
        (left, top, right, bottom), given = window[:4], self._given(world)
        seen, observed, after, before = self._tensors(image, new, old)
        mean = before.clone()
        mean[..., top:bottom, left:right] = after[..., top:bottom, left:right]
        totals = [
            self.scene.likelihood.log_prob(observed, frame, given)[seen]
            .clamp(min=hooks.IMPOSSIBLE)
            .double()
            .sum()
            for frame in (mean, before)[: 1 + changed]
        ]
        return float(totals[0] - sum(totals[1:]))

    def _pull(self, name: str, world: Any, image: int, mean: int, *planes: Any) -> None:
        seen, observed, frame = self._tensors(image, mean)
        found = hooks.pulls(self.scene.likelihood, name)(observed, frame, self._given(world))
        for plane, values in zip(planes, found):
            self._frame(plane)[:] = (
                values.where(seen, 0.0).nan_to_num(0.0, 0.0, 0.0)[0].numpy(force=True)
            )

    def pull(self, *arguments: Any) -> None:
        self._pull("pull", *arguments)

    def deviate(self, *arguments: Any) -> None:
        self._pull("deviate", *arguments)


def _reader(layout: Layout) -> Callable[[list[float]], Record]:
    """From a row's numbers to what ``draw`` gets, as ``to_python`` does, but several times
    sooner."""

    def code(site: Any, columns: np.ndarray) -> str:
        if columns.ndim:
            return f"({''.join(code(site, part) + ',' for part in columns)})"
        if site.labels:
            return f"labels[{site.name!r}][int(v[{columns}])]"
        return f"v[{columns}]" if site.example.is_floating_point() else f"int(v[{columns}])"

    columns = np.arange(layout.width)
    fields = [f"{s.name!r}: {code(s, columns[s.columns].reshape(s.example.shape))}" for s in layout]
    return eval(
        f"lambda v: Record({{{', '.join(fields)}}})", {"Record": Record, "labels": layout.labels}
    )


@kernel
def _find_and_wipe(words: Any, x: float, y: float, reach: float, box: Any) -> None:
    """The box of what has been drawn near a point, which is then rubbed out."""
    height, width = words.shape
    left, right = int(min(max(x - reach, 0.0), width)), int(max(min(x + reach, width), 0.0))
    box[0], box[1], box[2], box[3] = width, height, 0, 0
    for row in range(int(min(max(y - reach, 0.0), height)), int(max(min(y + reach, height), 0.0))):
        line, marks = words[row, left:right], np.uint32(0)
        for column in range(len(line)):
            marks |= line[column] ^ np.uint32(UNTOUCHED)
        for column in range(len(line) * (marks != 0)):
            if line[column] != UNTOUCHED:
                line[column] = UNTOUCHED
                box[0], box[2] = min(box[0], left + column), max(box[2], left + column + 1)
                box[1], box[3] = min(box[1], row), row + 1


@kernel
def _swap_pixels(
    frame: Any, canvas: Any, left: int, top: int, right: int, bottom: int, back: bool
) -> None:
    """Copy a window from a frame of floats to Pillow's bytes, or ``back``."""
    for channel in range(len(frame)):
        for y in range(top, bottom):
            floats, levels = frame[channel, y, left:right], canvas[y, left:right, channel]
            for x in range(len(floats)):
                if back:
                    floats[x] = np.float32(levels[x]) / np.float32(255)
                else:
                    levels[x] = np.int32(floats[x] * np.float32(255) + np.float32(0.5))


_wipe, _exchange = (
    caching.entry_point(function, caching.fingerprint(__file__), _nrt=False)
    for function in (_find_and_wipe, _swap_pixels)
)
