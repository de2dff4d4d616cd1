"""The coordinates in which moves work, and their scales, from draws of the prior.

An axis has its ``column`` in a row, which it holds as it is or, if ``logarithmic``, by its log; and
the bounds ``low`` and ``high``. It may have ``labels``, a ``period``, or a ``cell`` within which
nothing changes, which is 1 for ``whole`` numbers. ``spread`` is the prior's robust sd, ``step``
changes an image about as much as a shift of one pixel does, and ``stride`` is the longest step of
the search. A random walk's width is ``exp(log_width + gain * log mass)``.

Continuous axes come first, led by the place in the image. Whole numbers follow, and then labels.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.scenes.kernels.proposal import CENTRE, HIGH, LINKS, LOW, WIDTH
from inference.scenes.kernels.state import AXIS, SITES, X, Y
from programs.columns import Columns
from programs.prior import Prior
from programs.sites import elementwise_support
from programs.vectorized import Vectorized
from renderers.windowed import Windows

_SAMPLES, _PIXELS = 48, 2**21  # the most objects that are drawn to see their scales, and pixels
_MASSIVE = 0.1  # the least prior sd of an object's log mass at which splits conserve it


@dataclass
class Coordinates:
    axes: np.recarray
    broad: np.ndarray  #: a component of the proposal that is fitted to the prior
    radius: float  #: of a disc with a typical object's effective area, in pixels
    mass: int  #: the axis that sets how much light or area an object has; -1 for none
    mass_rate: float  #: the slope of the log of that along the axis
    energy: float  #: the sum of squares of a faint object's contrast


def read(rows: np.ndarray, axes: np.recarray) -> np.ndarray:
    """``[..., axes]``: the coordinates of rows."""
    values = rows[..., axes.column].astype(float)
    values[..., axes.logarithmic > 0] = np.log(values[..., axes.logarithmic > 0].clip(1e-300))
    return values


def as_rows(sites: Tensor, pixels: Tensor | None = None) -> np.ndarray:
    """Packed objects or worlds, as the kernels hold them."""
    rows = np.zeros((len(sites), SITES + sites.shape[1]))
    rows[:, SITES:] = sites.numpy(force=True)
    if pixels is not None:
        rows[:, [X, Y]] = pixels.numpy(force=True)
    return rows


def _axes(
    program: Vectorized, columns: Columns, first: list[int]
) -> tuple[np.recarray, np.ndarray]:
    """An axis for each column, and whether each is known to be bounded though its bounds vary."""
    axes, boxed = np.zeros(program.layout.width, AXIS).view(np.recarray), []
    for column, axis in enumerate(axes):
        site = program.layout.sites[int(columns.site[column])]
        support, bounds = elementwise_support(site.fn), [-math.inf, math.inf]
        for side, name in enumerate(("lower_bound", "upper_bound")):
            bound = getattr(support, name, None)
            if isinstance(bound, Tensor) and site.name in program.roots:
                bound = float(bound.expand_as(site.example).flatten()[column - site.columns.start])
            bounds[side] = bound if isinstance(bound, int | float) else bounds[side]
        boxed.append(hasattr(support, "lower_bound") and hasattr(support, "upper_bound"))
        axis.column, (axis.low, axis.high) = SITES + column, bounds
        if options := columns.options.get(column):
            axis.low, axis.labels = options.start, len(options)
        elif site.discrete:
            axis.whole, axis.cell, axis.high = 1, 1.0, axis.high + 1
        elif site.period is not None:
            axis.period = site.period
            axis.low = getattr(support, "lower_bound", -site.period / 2)
            axis.high = axis.low + site.period
        else:
            axis.logarithmic = (
                hasattr(support, "lower_bound") and not boxed[-1] and not axis.low < 0
            )
    rest = [c for c in range(len(axes)) if c not in first and axes.labels[c] != 1]
    order = first + sorted(rest, key=lambda c: (axes.labels[c] > 0, axes.whole[c]))
    return axes[order].view(np.recarray), np.array(boxed, bool)[order]


def _finish(axes: np.recarray, rows: np.ndarray) -> None:
    logarithmic = axes.logarithmic > 0
    with np.errstate(divide="ignore"):
        axes.low[logarithmic] = np.log(axes.low[logarithmic])
        axes.high[logarithmic] = np.log(axes.high[logarithmic])
    low, high = np.quantile(read(rows, axes), [0.1, 0.9], 0)
    axes.spread = ((high - low) / 2.56).clip(axes.cell).clip(1e-12)
    axes.stride = np.where(axes.period > 0, axes.period / 4, 2 * axes.spread)
    axes.log_width = np.log(axes.spread / 2)


def of_world(prior: Prior) -> np.recarray:
    axes = _axes(prior.world, prior.world_columns, [])[0]
    _finish(axes, as_rows(prior.survey_worlds))
    axes.step = axes.spread / (8 if prior.renderer.hard_edged else 1)
    return axes


def of_objects(prior: Prior) -> Coordinates:
    axes, boxed = _axes(prior.each, prior.columns, prior.location)
    placed = len(prior.location)
    for axis, column in zip(axes[:placed], (X, Y)):
        axis.column, axis.cell, axis.logarithmic, axis.period = column, prior.renderer.lattice, 0, 0
        if prior.projects:
            axis.low, axis.high, axis.cell, boxed[column] = -math.inf, math.inf, 0, False
    rows = as_rows(prior.survey, prior.locate(prior.survey, prior.survey_worlds))
    numbers = int((axes.labels + axes.whole == 0).sum())
    radius, energy, steps, rates, values = _probe(prior, axes.column[placed:numbers] - SITES)

    # Mass is exponential in a site, as in a magnitude, or else a power of it.
    mass, rate, most = -1, 0.0, _MASSIVE
    for index, (slopes, value) in enumerate(zip(rates, values), placed):
        axis, powers = axes[index], slopes * value
        steady = np.std(powers) * abs(np.mean(slopes)) < np.std(slopes) * abs(np.mean(powers))
        logarithmic = bool(axis.logarithmic or (steady and axis.low >= 0))
        slope = np.median(powers if logarithmic else slopes)
        size = abs(slope) * np.std(np.log(value) if logarithmic else value)
        if size > most and placed and not axis.period and index < 62:
            mass, rate, most, in_logs = index, float(slope), size, logarithmic
    if mass >= 0:
        axes.logarithmic[mass] = in_logs
    _finish(axes, rows)
    axes.step[:placed], axes.stride[:placed] = 1.0, radius
    for axis, step, value in zip(axes[placed:], steps, values):
        axis.step = min(np.median(step / (value if axis.logarithmic else 1)), axis.spread / 3)
    return Coordinates(axes, _broad(axes, read(rows, axes), boxed), radius, mass, rate, energy)


def _probe(prior: Prior, columns: np.ndarray) -> tuple[float, float, list, list, list]:
    """Draw some objects alone, shifted by a pixel, and changed a little in each of these columns.

    Returns their radius, and a faint one's energy; and for each column and each object that it
    changes, the step that matches the pixel's, the slope of the log mass, and the value at which
    that was measured.
    """
    sides = (prior.boxes[:, 2:] - prior.boxes[:, :2]).float().quantile(0.9, 0).long() + 4
    width, height = sides.minimum(torch.tensor(prior.size)).tolist()
    count = min(max(_PIXELS // (width * height * (3 + len(columns))), 6), _SAMPLES)
    objects, worlds = prior.survey[:count], prior.survey_worlds[:count]
    corner = (
        prior.boxes[:count, :2] + prior.boxes[:count, 2:] - torch.tensor([width, height])
    ) // 2
    corner = corner.clamp(min=0).minimum(torch.tensor(prior.size) - torch.tensor([width, height]))

    def drawn(objects: Tensor, present: bool = True) -> Tensor:
        sites, shown = prior.each.layout.unpack(objects[:, None]), torch.full((count, 1), present)
        index = torch.arange(count)
        windows = Windows(sites, shown, prior.world_record(worlds), index, corner, height, width)
        return prior.renderer.paint(windows).flatten(1).double()

    def varied(changed: Tensor) -> tuple[Tensor, Tensor]:
        changed = prior.each.run(changed, worlds, "clamp").values
        return changed, drawn(changed)

    empty, own = drawn(objects, False), drawn(objects)
    contrast = (own - empty).view(count, -1, height * width).abs().amax(1)
    areas = (contrast.sum(1).square() / contrast.square().sum(1)).nan_to_num(1.0)
    pixel = (varied(prior.place(objects, worlds, prior.locate(objects, worlds) + 1))[1] - own).abs()
    pixel = pixel.sum(1) / 1.4 if prior.location else contrast.sum(1) / 8
    steps: list[np.ndarray] = []
    rates, values = steps.copy(), steps.copy()
    for column in columns:
        changed, middle = objects.clone(), prior.columns.typical[column]
        length = (prior.columns.spread[column] / 3).minimum(
            objects[:, column].abs() / 3 + 1e-3 * prior.columns.spread[column]
        )
        changed[:, column] += torch.where(objects[:, column] < middle, length, -length)
        changed, frames = varied(changed)
        shift, change = (changed - objects)[:, column].double(), (frames - own).abs().sum(1)
        growth = ((frames - empty).abs().sum(1) / (own - empty).abs().sum(1)).log()
        shows = (change > 0) & (pixel > 0) & growth.isfinite() & (shift != 0)
        found: Any = torch.stack(
            [shift.abs() * pixel / change, growth / shift, objects[:, column] + shift / 2]
        )
        found = found[:, shows].numpy() if shows.any() else np.array([[np.inf], [0.0], [1.0]])
        for series, row in zip((steps, rates, values), found):
            series.append(row)
    energy = float((own - empty).square().sum(1).quantile(0.1))
    return max(float(areas.median() / math.pi) ** 0.5, 1.0), energy, steps, rates, values


def blank(axes: np.recarray, count: int) -> np.ndarray:
    """Components with the axes' own bounds, and nothing else."""
    components = np.zeros((count, LINKS + len(axes), len(axes)))
    components[:, LOW], components[:, HIGH] = axes.low, axes.high
    return components


def _broad(axes: np.recarray, values: np.ndarray, boxed: np.ndarray) -> np.ndarray:
    """For each axis, the likeliest of a few truncated logistics, or the uniform."""
    component = blank(axes, 1)[0]
    for index, (axis, draws) in enumerate(zip(axes, values.T + axes.whole[:, None] / 2)):
        if axis.labels:
            shares = np.bincount((draws - axis.low).astype(int), minlength=axis.labels) / len(draws)
            width = np.clip((1 - shares.max()) / (1 - 1 / axis.labels) * 1.2, 0.2, 1)
            component[[CENTRE, WIDTH], index] = axis.low + shares.argmax(), width
            continue
        low, high, margin = axis.low, axis.high, 0.05 * np.ptp(draws) + axis.cell
        if boxed[index]:
            low, high = max(low, draws.min() - margin), min(high, draws.max() + margin)
            low, high = (
                own if math.isfinite(own) else b for own, b in ((axis.low, low), (axis.high, high))
            )
        centres, widths = np.meshgrid(
            np.quantile(draws, [0, 0.25, 0.5, 0.75, 1]), axis.spread * 2.0 ** np.arange(-1, 2, 0.5)
        )
        sizes = np.abs(draws - centres[..., None]) / widths[..., None]
        whole = (np.tanh((high - centres) / widths / 2) - np.tanh((low - centres) / widths / 2)) / 2
        fits = (-sizes - 2 * np.log1p(np.exp(-sizes))).mean(2) - np.log(widths * whole)
        width = (
            math.inf if -math.log(high - low) > fits.max() - 0.02 else widths.flat[fits.argmax()]
        )
        component[:LINKS, index] = centres.flat[fits.argmax()], width, low, high
    return component
