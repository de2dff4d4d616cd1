"""Matched objects as plain values, tables and pictures."""

import base64
import io
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy
import torch
from torch import Tensor

from inference.scenes.catalogue import Catalogue
from inference.scenes.kernels.state import SITES, X, Y
from programs.prior import Prior
from programs.scene import Scene
from renderers.files.images import Letterbox, to_image

if TYPE_CHECKING:
    import pandas

Derived = Mapping[str, tuple[numpy.ndarray, ...]]  #: by name, the means and the sds


def moments(prior: Prior, catalogue: Catalogue) -> tuple[Tensor, Tensor, numpy.ndarray]:
    """Each entry's labels and the means of its other sites given them; their sds; and its pixel."""
    means = catalogue.rows[catalogue.example, SITES:]
    sds, periods = numpy.zeros_like(means), prior.columns.period.tolist()
    for column in (~prior.columns.discrete).nonzero()[:, 0].tolist():
        means[:, column], gaps = catalogue.centred(
            catalogue.rows[:, SITES + column], periods[column]
        )
        sds[:, column] = numpy.sqrt(catalogue.mean(gaps**2))
    pixels = numpy.stack([catalogue.centred(catalogue.rows[:, axis], 0)[0] for axis in (X, Y)], 1)
    return prior.wrap(torch.from_numpy(means)), torch.from_numpy(sds), pixels


def derived(prior: Prior, catalogue: Catalogue, worlds: Tensor) -> Derived:
    """Each entry's mean and sd of each ``pyro.deterministic``, given every draw's world."""
    if not prior.each.deterministic:
        return {}
    objects = torch.from_numpy(catalogue.rows[:, SITES:]).to(prior.survey.dtype)
    recorded, found = prior.each.run(objects, worlds[catalogue.draw]).recorded, {}
    for name in prior.each.deterministic:
        shape = prior.each.messages[name]["value"].shape
        means, sds = found[name] = tuple(numpy.zeros((catalogue.size, *shape)) for _ in range(2))
        for index in numpy.ndindex(*shape) if catalogue.size else ():
            at = slice(None), *index
            means[at], gaps = catalogue.centred(recorded[name][at].double().numpy(force=True), 0)
            sds[at] = numpy.sqrt(catalogue.mean(gaps**2))
    return found


def describe(
    scene: Scene,
    letterbox: Letterbox,
    derived: Derived,
    means: Tensor,
    sds: Tensor,
    pixels: Any,
    confidence: Any,
) -> list[dict[str, Any]]:
    spreads = {
        site.name: sds[:, site.columns].reshape(len(sds), *site.example.shape).tolist()
        for site in scene.prior(sds.device).each.layout
        if not site.discrete
    }
    spreads |= {name: sd.tolist() for name, (_, sd) in derived.items()}
    others = {name: mean.tolist() for name, (mean, _) in derived.items()}
    objects = zip(scene.describe(means), pixels.tolist(), confidence.tolist())
    return [
        sites
        | {name: values[index] for name, values in others.items()}
        | {
            "sd": {name: values[index] for name, values in spreads.items()},
            "pixel": letterbox.to_source(pixel),
            "confidence": probability,
        }
        for index, (sites, pixel, probability) in enumerate(objects)
    ]


def label_probs(
    prior: Prior, catalogue: Catalogue, entries: numpy.ndarray
) -> list[dict[str, dict[Any, float]]]:
    """Each entry's distribution over the values of each scalar site that has few."""
    result: list[dict[str, dict[Any, float]]] = [{} for _ in entries]
    for site in prior.each.layout:
        if (options := prior.columns.options.get(site.columns.start)) and not site.example.ndim:
            values = catalogue.rows[:, SITES + site.columns.start]
            shares = numpy.stack(
                [catalogue.total(values == option)[entries] for option in options], 1
            )
            for entry, probs in zip(result, (shares / shares.sum(1, keepdims=True)).tolist()):
                entry[site.name] = dict(zip(site.labels or options, probs))
    return result


def table(prior: Prior, objects: list[dict[str, Any]]) -> "pandas.DataFrame":
    """Described objects, with the same columns however many there are."""
    import pandas

    columns: dict[str, Any] = {}

    def add(title: str, shape: tuple[int, ...], values: list[Any]) -> None:
        for index in numpy.ndindex(*shape):
            parts = values
            for axis in index:
                parts = [part[axis] for part in parts]
            columns[f"{title}{list(index)}" if index else title] = parts

    layout, names = prior.each.layout, prior.each.layout.names + prior.each.deterministic
    shapes = {name: prior.each.messages[name]["value"].shape for name in names}
    for name, shape in shapes.items():
        add(name, shape, [each[name] for each in objects])
    for name, shape in shapes.items():
        if name not in layout or not layout[name].discrete:
            add(f"sd.{name}", shape, [each["sd"][name] for each in objects])
    add("pixel", (2,), [each["pixel"] for each in objects])
    add("confidence", (), [each["confidence"] for each in objects])
    return pandas.DataFrame(columns).rename_axis("object")


def strip(image: Tensor, reconstruction: Tensor) -> str:
    """An HTML picture of the image, its reconstruction and their difference, side by side."""
    panels = torch.cat([image, reconstruction, (image - reconstruction).abs()], -1)
    panels = panels[: 3 if len(panels) > 2 else 1] / reconstruction.max().clamp(min=1)
    file = io.BytesIO()
    to_image(panels).save(file, "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="image, reconstruction and residual" src="data:image/png;base64,{data}">'
