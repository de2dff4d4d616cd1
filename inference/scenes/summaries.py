"""Matched objects as plain values, tables, boxes and pictures."""

import base64
import io
from typing import TYPE_CHECKING, Any

import numpy
import torch
from torch import Tensor

from inference.scenes.matching import Matched, Matcher
from programs.batch import Scenes
from programs.prior import Prior
from programs.scene import Scene
from renderers import Sprites
from renderers.files.images import Letterbox, to_image

if TYPE_CHECKING:
    import pandas

_FAINT = 0.05  # of an object's greatest contrast: fainter pixels are outside its box


def describe(matcher: Matcher, matched: Matched, letterbox: Letterbox) -> list[dict[str, Any]]:
    """Each object's labels, and the moments of its other sites given those labels."""
    columns, layout = matcher.prior.columns, matcher.prior.each.layout
    weights = matched.same * matcher.weights
    confidence = weights.sum(1)
    shares = (weights / confidence[:, None])[:, None]
    gaps = columns.difference(matched.values.double(), matched.reference[:, None])
    shift = shares @ gaps
    if columns.period.any():  # the mean direction, which no reference biases
        turns = gaps * (2 * torch.pi) / columns.period
        angle = torch.atan2(shares @ turns.sin(), shares @ turns.cos())
        shift = shift.where(columns.period == 0, angle * columns.period / (2 * torch.pi))
    sd = (shares @ columns.difference(gaps, shift).square())[:, 0].sqrt()
    mean = matched.reference.where(columns.discrete, matched.reference + shift[:, 0])
    for site in layout:
        mean[:, site.columns] = site.wrap(mean[:, site.columns])
    spreads = {
        site.name: sd[:, site.columns].reshape(len(sd), *site.example.shape).tolist()
        for site in layout
        if not site.discrete
    }
    pixels = (shares @ matched.pixels.double())[:, 0].tolist()
    return [
        sites
        | {
            "sd": {name: values[index] for name, values in spreads.items()},
            "pixel": letterbox.to_source(pixels[index]),
            "confidence": round(probability, 12),
        }
        for index, (sites, probability) in enumerate(
            zip(matcher.scene.describe(mean), confidence.tolist())
        )
    ]


def label_probs(matcher: Matcher, matched: Matched) -> list[dict[str, dict[Any, float]]]:
    """Each object's distribution over the values of each scalar site that has few."""
    weights = matched.found * matcher.weights
    shares = weights / weights.sum(1, keepdim=True)
    result: list[dict[str, dict[Any, float]]] = [{} for _ in range(len(matched))]
    for site in matcher.prior.each.layout:
        column = site.columns.start
        if column in matcher.labels and not site.example.ndim:
            options = matcher.prior.columns.options[column] or ()
            chosen = matched.values[..., column, None] == shares.new_tensor(options)
            for entry, probs in zip(result, (shares[..., None] * chosen).sum(1).tolist()):
                entry[site.name] = dict(zip(site.labels or options, probs))
    return result


def boxes(scene: Scene, particle: Scenes) -> Tensor:
    """``[count, 4]``: the box of each of one scene's objects in the frame, in paint order.

    A renderer whose objects also shade their surroundings can say where the objects themselves
    are, as ``extents(objects, world)``. Otherwise each object is drawn alone.
    """
    prior, count = scene.prior(particle.objects.device), int(particle.count)
    slots = particle.paint_order()[0, :count]
    objects, world = particle.objects[0, slots], particle.world.expand(count, -1)
    if not count:
        return objects.new_zeros(0, 4)
    name = "boxes" if isinstance(scene.renderer, Sprites) else "extents"  # a stamp's reach is tight
    if extents := getattr(scene.renderer, name, None):
        return extents(prior.each.layout.unpack(objects), prior.world_record(world))
    result = prior.locate(objects, world).repeat(1, 2)  # all that an invisible object has
    empty = scene.render(particle.replace(present=torch.zeros_like(particle.present)))
    for index, slot in enumerate(slots):
        alone = torch.zeros_like(particle.present).index_fill(1, slot, True)
        contrast = (scene.render(particle.replace(present=alone)) - empty)[0].abs().amax(0)
        spots = (contrast > _FAINT * contrast.max()).nonzero().flip(1)
        if len(spots):
            result[index] = torch.cat([spots.amin(0), spots.amax(0) + 1])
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

    for site in prior.each.layout:
        add(site.name, site.example.shape, [each[site.name] for each in objects])
    for site in prior.each.layout:
        if not site.discrete:
            add(f"sd.{site.name}", site.example.shape, [each["sd"][site.name] for each in objects])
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
