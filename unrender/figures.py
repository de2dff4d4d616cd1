"""Pictures of what inference found: the image, its reconstruction and the residual.

figures.explain(posterior, out / "coins.png")
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from guides import storage
from renderers.files.images import to_image

MARK = "#ffd21f"
_FEW = 20  # objects; more are marked without numbers, which would hide them


@dataclass
class Panels:
    image: Image.Image
    reconstruction: Image.Image
    residual: Image.Image  #: grey where the two agree
    limit: float  #: the residual that shows as black or white


def panels(image: Tensor, reconstruction: Tensor) -> Panels:
    """Both frames on one scale. One that goes far past 1, as counts do, is compressed by asinh."""
    image, reconstruction = image[:3].float(), reconstruction[:3].float()
    if len(image) == 2:
        image, reconstruction = image[:1], reconstruction[:1]
    residual = image - reconstruction
    limit = max(float(residual.abs().max()), 0.1)
    pair = torch.stack([image, reconstruction])
    if reconstruction.max() > 1.5:
        floor = reconstruction.median()
        pair = ((pair - floor) / (2 * residual.std() + 1e-3 * pair.max())).asinh() + 0.5
        pair = pair / pair.max()
    return Panels(
        to_image(pair[0]), to_image(pair[1]), to_image(0.5 + residual / (2 * limit)), limit
    )


def points(posterior: Any, objects: Sequence[Mapping[str, Any]]) -> list[list[float]]:
    """Where each object is in the scene's frame, which is what the panels show."""
    return [posterior.observation.letterbox.to_frame(each["pixel"]) for each in objects]


def explain(posteriors: Any, path: storage.PathLike, titles: Sequence[str] | None = None) -> None:
    """Save a figure with one row for a scene's posterior, or for each of a list of them."""
    from matplotlib.figure import Figure

    rows = list(posteriors) if isinstance(posteriors, Sequence) else [posteriors]
    _, height, width = rows[0].image.shape
    size = 11, len(rows) * (2.6 * min(max(height / width, 0.5), 1.5) + 0.5)
    figure = Figure(size, layout="constrained")
    grid = figure.subplots(len(rows), 4, squeeze=False, width_ratios=[1, 1, 1, 0.8])
    for axes, posterior, title in zip(grid, rows, titles or ["image"] * len(rows), strict=True):
        _draw_row(axes, posterior, title)
    with storage.atomic(path) as scratch:
        figure.savefig(scratch, dpi=100)


def _draw_row(axes: Sequence[Any], posterior: Any, title: str) -> None:
    shown = panels(posterior.image, posterior.reconstruction)
    verdict = "" if posterior.fits else ": does not fit"
    names = title, "reconstruction", f"residual (±{shown.limit:.2g}){verdict}"
    for ax, picture, name in zip(axes, (shown.image, shown.reconstruction, shown.residual), names):
        ax.imshow(picture.convert("RGB"), extent=(0, picture.width, picture.height, 0))
        ax.set_title(name, fontsize=10, parse_math=False)
        ax.set_axis_off()
    found = points(posterior, posterior.best())
    for number, point in enumerate(found, 1):
        axes[0].plot(*point, "+", color=MARK, markersize=6, scalex=False, scaley=False)
        if len(found) <= _FEW:
            label = {"xytext": (4, 4), "textcoords": "offset points", "fontsize": 8}
            axes[0].annotate(number, point, color=MARK, **label)

    probabilities = [float(p) for p in posterior.count_probs]
    likely = [count for count, p in enumerate(probabilities) if p > 1e-3]
    axes[3].bar(range(len(probabilities)), probabilities, color="#2563c9")
    axes[3].set(xlim=(max(likely[0] - 3.5, -0.5), likely[-1] + 3.5), ylim=(0, 1.02))
    axes[3].set_title("P(count)", fontsize=10)
    axes[3].xaxis.get_major_locator().set_params(integer=True)
    axes[3].spines[["top", "right"]].set_visible(False)
