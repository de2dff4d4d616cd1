"""Pictures of a run's stages and of calibration ranks. Neither touches pyplot's global state."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

GOOD, BAD, BAND = "#2a6f97", "#c1121f", "#dde3e8"
_MOST_PANELS, _COLUMNS, _BINS = 12, 4, 10

Path = str | os.PathLike[str] | None


def plot_stages(posterior: Any, path: Path) -> Figure:
    outcome, history = posterior.outcome, posterior.history
    ran, running = ~outcome.ess.isnan(), outcome.log_increments.cumsum(1)
    panels = {"ESS / K": outcome.ess / outcome.log_weights.shape[1]}
    if "beta" in history:
        panels = {"power of the likelihood": history["beta"], **panels}
    if "acceptance" in history and not history["acceptance"].isnan().all():
        panels["moves accepted"] = history["acceptance"]
    if posterior.sequential:
        panels["log p(y | earlier y)"] = outcome.log_increments
    figure = Figure((2.4 * (len(panels) + 1), 2.7), layout="constrained")
    *axes, last = figure.subplots(1, len(panels) + 1)
    for axis, (title, values) in zip(axes, panels.items()):
        lines = values.where(ran, math.nan).T.numpy()
        axis.plot(lines, marker="." if len(lines) < 40 else "", linewidth=1)
        axis.set_title(title, fontsize=10)
        axis.set_xlabel("step" if posterior.sequential else "stage")
        axis.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        if title.startswith("power"):
            axis.set_yscale("log")
        elif not title.startswith("log"):
            axis.set_ylim(0, 1.03)
    gaps = (running[:, -1] - posterior.log_evidence).numpy()
    runs = numpy.arange(len(gaps))
    last.axhspan(-1, 1, color=BAND)
    last.scatter(runs, gaps, c=[f"C{run % 10}" for run in runs])
    last.set_title(f"log evidence, less {posterior.log_evidence:.1f}", fontsize=10)
    last.set(xlabel="run", xlim=(-0.5, len(gaps) - 0.5))
    last.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    verdict = "converged" if posterior.converged else "not converged: " + posterior.doubts[0]
    figure.suptitle(verdict, color=GOOD if posterior.converged else BAD, parse_math=False)
    return _finish(figure, path)


def plot_ranks(ranks: Any, levels: Sequence[float], path: Path) -> Figure:
    p_values, failures, (low, high) = ranks.p_values, ranks.failures, ranks.band()
    shown = sorted(p_values, key=p_values.__getitem__)[:_MOST_PANELS]
    names = [name for name in ranks.values if name in shown]
    columns = min(len(names), _COLUMNS)
    rows = math.ceil(len(names) / columns)
    figure = Figure((2.4 * columns + 0.4, 2.6 * rows), layout="constrained")
    axes = figure.subplots(2 * rows, columns, squeeze=False, sharex=True)
    points = numpy.array(levels)
    for index in range(rows * columns):
        row, column = divmod(index, columns)
        top, bottom = axes[2 * row : 2 * row + 2, column]
        if index >= len(names):
            top.remove()
            bottom.remove()
            continue
        name = names[index]
        values, colour = numpy.sort(ranks.values[name].numpy()), BAD if name in failures else GOOD
        top.hist(values, bins=_BINS, range=(0, 1), color=colour, rwidth=0.9)
        top.axhline(len(values) / _BINS, color="black", linewidth=0.8)
        top.set_title(f"{name} (p = {p_values[name]:.2g})", fontsize=9, parse_math=False)
        bottom.fill_between(points, low - points, high - points, color=BAND)
        bottom.plot(values, numpy.arange(1, len(values) + 1) / len(values) - values, color=colour)
        bottom.set_xlim(0, 1)
        if column == 0:
            top.set_ylabel("trials")
            bottom.set_ylabel("excess\nbelow")
    figure.supxlabel("rank of the truth", fontsize=10)
    return _finish(figure, path)


def _finish(figure: Figure, path: Path) -> Figure:
    for axis in figure.axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.tick_params(labelsize=8)
    if path is not None:
        figure.savefig(path, dpi=90)
    return figure
