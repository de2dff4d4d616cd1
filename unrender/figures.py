"""Matplotlib figures of what inference found. Every axis is in the file's pixels.

figures.explain(posterior, "stars.pdf")  # image, reconstruction, residual and count

ax = figures.image(posterior)  # or one panel, on axes of your own if you pass them
figures.ellipses(posterior, ax, magnify=5)
ax.figure.savefig("stars.png")
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import EllipseCollection, LineCollection, PathCollection
from matplotlib.colors import FuncNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator

from guides import storage
from unrender import stretch

SURE, UNSURE, ERROR = "#ffd21f", "#ff6a3d", "#2fe0ff"
_SURE = 0.9  # the confidence from which an object has the first colour
_FEW = 20  # objects; more are marked without numbers, which would hide them
_BARS = 20  # for the count; a few hundred draws fill no more
_CROWD = 100  # objects; more get finer marks, and no outlines unless they are asked for


def explain(
    posteriors: Any, path: storage.PathLike | None = None, titles: Sequence[str] | None = None
) -> Figure:
    """A row of panels for a scene's posterior, or for each of a list, saved to any ``path``."""
    rows = list(posteriors) if isinstance(posteriors, Sequence) else [posteriors]
    width, height = rows[0].observation.letterbox.source
    size = 14, len(rows) * (2.6 * min(max(height / width, 0.5), 1.5) + 0.8)
    figure = Figure(size, dpi=200 if width > 400 else 100, layout="constrained")
    grid = figure.subplots(len(rows), 4, squeeze=False, width_ratios=[1, 1, 1, 0.7])
    for axes, posterior, title in zip(grid, rows, titles or ["image"] * len(rows), strict=True):
        image(posterior, axes[0]).set_title(title, parse_math=False)
        reconstruction(posterior, axes[1])
        residual(posterior, axes[2])
        counts(posterior, axes[3])
        if len(posterior.best()) > _CROWD:  # the marks would hide the image
            marks(posterior, axes[1])
            continue
        marks(posterior, axes[0])
        outlines(posterior, axes[1])
        if _position_sds(posterior) is not None:
            ellipses(posterior, axes[0])
    if path is not None:
        with storage.atomic(path) as scratch:
            figure.savefig(scratch)
    return figure


def image(posterior: Any, ax: Axes | None = None) -> Axes:
    """The image, with a colour bar in the program's units."""
    return _stretched(posterior, posterior.image, _axes(ax, "image"))


def reconstruction(posterior: Any, ax: Axes | None = None) -> Axes:
    """What the program draws for the objects found, on the image's scale."""
    return _stretched(posterior, posterior.reconstruction, _axes(ax, "reconstruction"))


def residual(posterior: Any, ax: Axes | None = None) -> Axes:
    """The image less its reconstruction, in the worst channel, with a ring round any misfit."""
    ax = _axes(ax, "residual" if posterior.fits else "residual: does not fit")
    gaps, limit = stretch.colours(posterior.residual), stretch.choose(posterior).residual
    worst = np.take_along_axis(gaps, abs(gaps).argmax(-1, keepdims=True), -1)
    shown = _show(posterior, worst, ax, cmap="RdBu_r", norm=Normalize(-limit, limit))
    _colour_bar(shown, ax, extend="both")
    if posterior.misfit is not None:
        x, y = posterior.misfit.pixel
        ax.scatter(x, y, s=300, facecolors="none", edgecolors="black")
    return ax


def counts(posterior: Any, ax: Axes | None = None) -> Axes:
    """The probability of each number of objects."""
    ax, probabilities = _axes(ax, "count"), np.array(posterior.count_probs.tolist())
    likely = np.flatnonzero(probabilities > 1e-3 * probabilities.max())
    first, last = max(likely[0] - 2, 0), min(likely[-1] + 2, len(probabilities) - 1)
    width = math.ceil((last + 1 - first) / _BARS)
    starts = np.arange(first, last + 1, width)
    heights = np.add.reduceat(probabilities[: last + 1], starts)
    ax.bar(starts + (width - 1) / 2, heights, 0.85 * width, color="#2563c9")
    ax.set(xlabel="objects" + f", in bins of {width}" * (width > 1), ylabel="probability")
    ax.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def marks(posterior: Any, ax: Axes) -> PathCollection:
    """A ring at each object of ``best()``, in orange if its confidence is under 0.9."""
    objects = posterior.best()
    if len(objects) <= _FEW:
        label: dict[str, Any] = {"xytext": (4, 4), "textcoords": "offset points", "fontsize": 8}
        label["path_effects"] = [withStroke(linewidth=1.5, foreground="black")]
        for number, each in enumerate(objects, 1):
            ax.annotate(str(number), each["pixel"], color="white", weight="bold", **label)
    scale = min(math.sqrt(_CROWD / max(len(objects), 1)), 1)
    x, y = _centres(objects).T
    return ax.scatter(
        x,
        y,
        s=(7 * scale**0.7) ** 2,
        facecolors="none",
        edgecolors=[SURE if each["confidence"] >= _SURE else UNSURE for each in objects],
        linewidths=0.7 * scale**0.7,
    )


def outlines(posterior: Any, ax: Axes, labels: Any = None) -> LineCollection:
    """Each object's box or, given ``labels``, the edges in that label image of the file's size."""
    if labels is None:
        corners = np.array(posterior.boxes()).reshape(-1, 4)
        lines = corners[:, [[0, 1], [2, 1], [2, 3], [0, 3], [0, 1]]]
    else:
        padded = np.pad(np.asarray(labels), 1)
        upright = np.argwhere(padded[1:-1, 1:] != padded[1:-1, :-1])[:, None, ::-1]
        level = np.argwhere(padded[1:, 1:-1] != padded[:-1, 1:-1])[:, None, ::-1]
        right, down = np.array([[[0, 0], [1, 0]], [[0, 0], [0, 1]]])
        lines = np.concatenate([upright + down, level + right])
    drawn = LineCollection(list(lines), colors=SURE, linewidths=0.6, capstyle="projecting")
    ax.add_collection(drawn, autolim=False)
    return drawn


def ellipses(
    posterior: Any, ax: Axes, probability: float = 0.9, magnify: float = 1.0
) -> EllipseCollection:
    """The region that holds each position with this probability, for independent Gaussian x and y.

    Errors are often far under a pixel. ``magnify`` enlarges them, and says so in the corner.
    """
    if not 0 < probability < 1 or not magnify > 0:
        raise ValueError("probability must be between 0 and 1, and magnify must be positive")
    if (sds := _position_sds(posterior)) is None:
        raise ValueError("error ellipses need a continuous site 'position' that is in pixels")
    widths, heights = 2 * math.sqrt(-2 * math.log1p(-probability)) * magnify * sds.T
    place: dict[str, Any] = {
        "offsets": _centres(posterior.best()),
        "offset_transform": ax.transData,
    }
    drawn = EllipseCollection(widths, heights, 0 * widths, units="xy", **place)
    drawn.set(facecolor="none", edgecolor=ERROR, linewidth=0.8)
    ax.add_collection(drawn, autolim=False)
    if magnify != 1:
        note, box = f"{probability:.0%} ellipses × {magnify:g}", {"color": "black", "pad": 2}
        ax.text(0.02, 0.02, note, color=ERROR, fontsize=8, bbox=box, transform=ax.transAxes)
    return drawn


def _centres(objects: Sequence[Mapping[str, Any]]) -> np.ndarray:
    return np.array([each["pixel"] for each in objects]).reshape(-1, 2)


def _position_sds(posterior: Any) -> np.ndarray | None:
    """In the file's pixels, or ``None`` where a position is not a place in the frame."""
    box, objects = posterior.observation.letterbox, posterior.best()
    for each in objects:
        if np.shape(each["sd"].get("position")) != (2,):
            return None
        if math.dist(each["position"], box.to_frame(each["pixel"])) > 1:
            return None
    sds = np.array([each["sd"]["position"] for each in objects]).reshape(-1, 2)
    return sds * np.divide(box.source, box.inner)


def _axes(ax: Axes | None, title: str) -> Axes:
    ax = ax or Figure((6, 5), dpi=200, layout="constrained").add_subplot()
    ax.set_title(title)
    return ax


def _stretched(posterior: Any, planes: Any, ax: Axes) -> Axes:
    scale, pixels = stretch.choose(posterior), stretch.colours(planes)
    norm = FuncNorm((scale.forward, scale.inverse), scale.low, scale.high)
    if pixels.shape[2] == 1:
        shown = _show(posterior, pixels, ax, cmap="gray", norm=norm)
    else:
        _show(posterior, scale.shade(pixels), ax)
        if (scale.low, scale.high) == (0, 1):
            return ax  # true colours need no key
        shown = ScalarMappable(norm, "gray")
    # Ticks are evenly spaced along the bar, and as round as that allows.
    values = scale.inverse(np.linspace(scale.forward(scale.low), scale.forward(scale.high), 6))
    units = 10 ** np.floor(np.log10(0.6 * np.gradient(values)))
    _colour_bar(shown, ax, ticks=(values / units).round() * units + 0.0, format="{x:,.8g}")
    return ax


def _show(posterior: Any, pixels: np.ndarray, ax: Axes, **options: Any) -> ScalarMappable:
    box = posterior.observation.letterbox
    (left, top), (right, bottom) = box.to_source([0, 0]), box.to_source(list(box.frame))
    shown = ax.imshow(pixels, extent=(left, right, bottom, top), origin="upper", **options)
    ax.set(xlim=(0, box.source[0]), ylim=(box.source[1], 0), xlabel="x (px)", ylabel="y (px)")
    return shown


def _colour_bar(shown: ScalarMappable, ax: Axes, **options: Any) -> None:
    ax.figure.colorbar(shown, cax=ax.inset_axes((1.03, 0, 0.04, 1)), **options)
