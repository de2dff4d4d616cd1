"""Compiled hooks that find an object's box and draw it, for the renderers that allow them."""

import math
from itertools import product
from typing import Any

import numpy as np
import torch

from inference.scenes import hooks
from inference.scenes.hooks import Hook
from inference.scenes.kernels.state import BOTTOM, LEFT, RIGHT, SITES, TOP
from programs.lowering.symbols import NotLowerable
from programs.lowering.tracing import Tracer, lower
from programs.prior import Prior
from programs.sites import elementwise_support

_MOST_STAMPS = 20_000  # each takes Pillow about 0.1 ms
_ENCLOSE = """
    def hook(address, constants, rows, count, world):
        for row in range(0, count * {width}, {width}):
            across, down = rows[row + {across}], rows[row + {down}]
            {box}
        return 0.0
"""
_PAINT = """
    def hook(address, constants, rows, lineup, count, world, backdrop, frame, window):
        stride, plane = window[9], window[8] * window[9]
        for turn in range(count):
            row = max(lineup[turn], -1 - lineup[turn]) * {width}
            across, down = rows[row + {across}], rows[row + {down}]
            {paint}
        return 0.0
"""
_BLENDS = {
    "add": "below + sign * {light}",
    "over": "below + {light} - {opacity} * below",
    "max": "where(below < load(backdrop, at) + {light}, load(backdrop, at) + {light}, below)",
}


def _hooks(prior: Prior, box: list[str], paint: list[str], *constants: Any) -> dict[str, Hook]:
    layout = prior.each.layout
    across = SITES + layout["position"].columns.start
    parts = {"width": SITES + layout.width, "across": across, "down": across + 1}
    return {
        "enclose": hooks.hook("enclose", _ENCLOSE, constants[0], box=box, **parts),
        "paint": hooks.hook("paint", _PAINT, constants[-1], paint=paint, **parts),
    }


def field(prior: Prior, renderer: Any) -> dict[str, Hook]:
    def layer(tracer: Tracer, row: int) -> list[Any]:
        dx = hooks.pixels(tracer, torch.linspace(-1, 0.3, 1 + 4 * row), "dx")
        dy = hooks.pixels(tracer, torch.linspace(-1, 0.6, 1 + row), "dy")
        sites = hooks.object_of(tracer, prior, row, "rows[row + {}]")
        light, opacity = renderer.layer(dx, dy, sites, *hooks.world_of(tracer, prior, row))
        planes = [*light.expand(renderer.channels, -1, -1), opacity]
        return [tracer.symbols(plane).flat[-1] for plane in planes]

    code, strip = lower(layer), []
    for light in code.outputs[:-1]:
        blended = _BLENDS[renderer.blend].format(light=light, opacity=code.outputs[-1])
        strip += ["below = load(frame, at)", f"store(frame, at, where(inside, {blended}, below))"]
        strip += ["at += plane"]
    paint = [
        *code.uniform,
        "sign = 1.0 if lineup[turn] >= 0 else -1.0",
        f"left = max(window[0], int(rows[row + {LEFT}]))",
        f"top = max(window[1], int(rows[row + {TOP}]))",
        f"right = min(window[2], int(rows[row + {RIGHT}]))",
        f"bottom = min(window[3], int(rows[row + {BOTTOM}]))",
        "for x in range(left, right, LANES):",
        "    dx, inside = ramp() + (x + 0.5 - across), ramp() < right - x",
        "    for y in range(top, bottom):",
        "        dy, at = ramp() * 0.0 + (y + 0.5 - down), y * stride + x",
        *(f"        {line}" for line in code.varying + strip),
    ]

    def reach(tracer: Tracer, row: int) -> list[Any]:
        sites = hooks.object_of(tracer, prior, row, "rows[row + {}]")
        return [
            tracer.symbols(renderer.reach_of(sites, *hooks.world_of(tracer, prior, row))).item()
        ]

    extent = lower(reach)
    box = [
        *extent.uniform,
        f"x, y, reach = floor(across), floor(down), {extent.outputs[0]}",
        f"rows[row + {LEFT}], rows[row + {RIGHT}] = x - reach, x + reach + 1",
        f"rows[row + {TOP}], rows[row + {BOTTOM}] = y - reach, y + reach + 1",
    ]
    return _hooks(prior, box, paint, extent.constants, code.constants)


def _looks(prior: Prior) -> tuple[list[tuple[str, range]], torch.Tensor, torch.Tensor]:
    """The code and the values of each discrete number; and an object and a world for each look."""
    sources = [("rows[row + {}]", prior.columns), ("world[{}]", prior.world_columns)]
    places = [(part, column) for part in (0, 1) for column in sources[part][1].options]
    options: list[Any] = [sources[part][1].options[column] for part, column in places]
    if not all(options) or math.prod(map(len, options)) > _MOST_STAMPS:
        raise NotLowerable("its discrete sites take too many values to draw each")
    looks = torch.tensor([*product(*options)], dtype=prior.survey.dtype)
    rows = [survey[0].repeat(len(looks), 1) for survey in (prior.survey, prior.survey_worlds)]
    for (part, column), values in zip(places, looks.T):
        rows[part][:, column] = values
    codes = [sources[part][0].format(SITES + column) for part, column in places]
    return list(zip(codes, options)), rows[0], rows[1]


def stamps(prior: Prior, renderer: Any) -> dict[str, Hook]:
    """Every stamp is drawn beforehand, and listed by look and by cell as in the renderer's
    atlas."""
    digits, objects, worlds = _looks(prior)
    layout, atlas, site = prior.each.layout, renderer.atlas, prior.each.layout["position"]
    try:
        renderer.boxes(layout.unpack(objects), prior.world_record(worlds))
    except Exception as error:
        raise NotLowerable(f"it cannot draw every combination of labels ({error})") from error
    bounded = hasattr(elementwise_support(site.fn), "lower_bound")
    lowest = 0 if bounded and prior.survey[:, site.columns].min() >= 0 else -atlas.margin
    cells = torch.arange(lowest, atlas.inland + atlas.phases)
    if len(objects) * len(cells) ** 2 > _MOST_STAMPS:
        raise NotLowerable("its drawings change in too many ways near the frame's edge")
    spots = (torch.cartesian_prod(cells, cells) + 0.5) / atlas.phases
    objects, worlds = (rows.repeat_interleave(len(spots), 0) for rows in (objects, worlds))
    objects[:, site.columns] = spots.repeat(len(objects) // len(spots), 1).to(objects.dtype)
    stamp, _, drawn = renderer.place(layout.unpack(objects), prior.world_record(worlds))

    # An entry is a stamp's box, and where its runs start and end. A run is a row, a start and an
    # end, all from the object's own pixel, and then its colour.
    used, stamp = stamp.unique(return_inverse=True)
    runs = drawn.runs[used]
    lengths, runs = (runs[..., 0] > 0).sum(1), runs[runs[..., 0] > 0]
    size = 3 + renderer.channels
    ends = 6 * len(stamp) + size * lengths.cumsum(0)
    entries = torch.cat([drawn.boxes[used], torch.stack([ends - size * lengths, ends], 1)], 1)
    runs = torch.cat([runs[:, 1:] - atlas.reach, drawn.colours[runs[:, 0]]], 1)
    constants = np.concatenate([entries[stamp].flatten(), runs.flatten()])

    find = [
        "entry = 0",
        *(f"entry = entry * {len(o)} + int({code}) - {o.start}" for code, o in digits),
    ]
    for name in ("across", "down"):
        find += [
            f"cell = int(floor({name} * {atlas.phases}))",
            f"inland = {atlas.inland} + cell % {atlas.phases}",
            f"cell = max(cell, {lowest}) if cell < {atlas.inland} else inland",
            f"entry = entry * {len(cells)} + cell - {lowest}",
        ]
    find += ["entry, x, y = 6 * entry, int(floor(across)), int(floor(down))"]
    box = [
        f"rows[row + {LEFT + side}] = constants[entry + {side}] + {'xy'[side % 2]}"
        for side in range(4)
    ]
    paint = [
        f"for run in range(int(constants[entry + 4]), int(constants[entry + 5]), {size}):",
        "    line = y + int(constants[run])",
        "    left = max(x + int(constants[run + 1]), window[0])",
        "    right = min(x + int(constants[run + 2]), window[2]) * (window[1] <= line < window[3])",
        "    for column in range(left, right, LANES):",
        "        at, inside = line * stride + column, ramp() < right - column",
        f"        for channel in range({renderer.channels}):",
        "            ink = constants[run + 3 + channel]",
        "            store(frame, at, where(inside, ink, load(frame, at)))",
        "            at += plane",
    ]
    return _hooks(prior, find + box, find + paint, constants)


PAINTERS = {"field": field, "stamps": stamps}
