"""A scene's guide: a backbone and heads, built from the scene's own trace."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from guides import storage
from guides.backbone import Backbone, Slots, Targets
from guides.cells import Cells
from guides.heads import Heads, specify
from guides.slot_attention import SlotAttention
from programs.batch import Scenes
from programs.context import seeded
from programs.prior import Prior
from programs.scene import Scene

BACKBONES: dict[str, Any] = {"cells": Cells, "sa-mesh": SlotAttention}
_CPU = torch.device("cpu")


def signature(scene: Scene) -> dict[str, Any]:
    """What two scenes must share for one guide to serve both."""
    prior = scene.prior(_CPU)
    sites = {
        site.name: [list(site.example.shape), [*map(str, site.labels or ())], site.discrete]
        for program in (prior.each, prior.world)
        for site in program.layout
    }
    return {"sites": [[name, *kind] for name, kind in sites.items()], "image": list(scene.shape)}


class Guide(nn.Module):
    """Proposes a scene's objects and world from its image. Make one with ``inference.compile``.

    ``config`` is JSON that says how to build it, and how it was trained.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config, self.location = config, config["location"]
        self.backbone: Backbone = BACKBONES[config["backbone"]](**config["settings"])
        self.heads = Heads(config["objects"], self.backbone.features)
        self.world_heads = (
            Heads(config["world"], self.backbone.features) if config["world"] else None
        )

    @staticmethod
    def for_scene(scene: Scene, backbone: str = "cells", **settings: Any) -> "Guide":
        """An untrained guide."""
        if backbone not in BACKBONES:
            raise ValueError(f"backbone must be one of {list(BACKBONES)}, not {backbone!r}")
        crop = scene.crop()
        prior = crop.prior(_CPU)
        with seeded(0, _CPU):
            frames = crop.render(prior.sample(16, scene.ladder()))
        if backbone == "cells":
            settings = {"levels": _levels(crop, prior)} | settings
            settings |= {"placed": False} if scene.sizeless else {}
        elif scene.sizeless or scene.max_objects is None:
            raise ValueError(f'{backbone!r} needs a scene with a size and max_objects; use "cells"')
        else:
            settings = {"slots": scene.max_objects + 1} | settings
        middle = float(frames.median())
        unit = not scene.likelihood.counts and frames.min() >= 0 and scene.peak <= 1.0
        spread = math.sqrt(middle + 1) if scene.likelihood.counts else float(frames.std()) or 1.0
        return Guide({
            "program": scene.name,
            "signature": signature(scene),
            "backbone": backbone,
            "settings": {"channels": scene.shape[0]} | settings,
            "input": {"middle": middle, "spread": spread, "clip": bool(unit)},
            "location": prior.location,
            "objects": specify(prior.each, prior.columns, prior.survey, prior.location),
            "world": specify(prior.world, prior.world_columns, prior.survey_worlds, []),
        })  # fmt: skip

    def check(self, scene: Scene) -> None:
        """Refuse a scene with other sites or another image size."""
        mine, theirs = self.config["signature"], signature(scene)
        if mine["image"][1] is None:  # it serves any size
            theirs["image"][1:] = None, None
        if mine != theirs or self.location != scene.prior(_CPU).location:
            raise ValueError(
                f"this guide was compiled for the program {self.config['program']!r} "
                f"({_brief(mine)}), not for {scene.name!r} ({_brief(theirs)}); compile one for it"
            )

    def _normalise(self, images: Tensor) -> Tensor:
        settings = self.config["input"]
        if settings["clip"]:
            return images.clamp(0, 1).sub_(settings["middle"]).div_(settings["spread"])
        return ((images - settings["middle"]) / settings["spread"]).asinh()

    def loss(self, prior: Prior, scenes: Scenes, images: Tensor) -> Tensor:
        """The mean of ``-log q(scene | image)``, as in Equation 2 of the ICSA paper."""
        world = scenes.world.repeat_interleave(scenes.present.shape[1], 0)
        pixels = (
            prior.locate(scenes.objects.flatten(0, 1), world).view(*scenes.present.shape, 2).float()
        )
        values = scenes.objects.to(torch.float32, copy=True)
        if self.location:
            values[..., self.location] = pixels
        targets = Targets(values, scenes.present, pixels, self.location)
        loss, summary = self.backbone.loss(self._normalise(images), targets, self.heads)
        if self.world_heads:
            loss = loss - self.world_heads.log_prob(summary, scenes.world).sum()
        return loss / len(images)

    def forward(self, images: Tensor, most: int) -> Slots:
        return self.backbone.propose(self._normalise(images), self.heads, self.location, most)

    def objects(self, prior: Prior, values: Tensor, anchors: Tensor, world: Tensor) -> Tensor:
        """The heads' values ``[R, D]`` as the program's own sites."""
        values = values.to(prior.survey.dtype, copy=True)
        if not self.location:
            return values
        pixels = anchors + values[:, self.location]
        values[:, self.location] = prior.columns.typical[self.location]
        return prior.place(values, world, pixels)

    def log_prob(
        self, prior: Prior, slots: Slots, image: Tensor, objects: Tensor, world: Tensor
    ) -> Tensor:
        """``[R, S]``: the density of each object under each slot of its image."""
        pixels, values = prior.locate(objects, world), objects.clone()
        if self.location:
            values[:, self.location] = pixels
        targets = Targets(values, values, pixels, self.location)
        parts = [
            self.heads.log_prob(
                slots.features[rows], targets.relative(part[:, None], slots.anchors[rows])
            )
            for rows, part in zip(image.split(256), values.split(256))
        ]
        return torch.cat(parts).double() + prior.magnification(objects, world).log()[:, None]

    def save(self, path: storage.PathLike) -> None:
        storage.save(path, "guide", self.state_dict(), config=self.config)


def load(path: storage.PathLike) -> Guide:
    """Open a guide that :meth:`Guide.save` or ``unrender compile`` wrote."""
    tensors, header = storage.load(path, "guide")
    with seeded(0, _CPU), _CPU:
        guide = Guide(header["config"])
    guide.load_state_dict(tensors)
    return guide.eval()


@cache
def shipped(name: str) -> Guide:
    return load(storage.SHIPPED / f"{name}.safetensors")


def _brief(signature: dict[str, Any]) -> str:
    channels, height, width = signature["image"]
    sites = [
        name + (f" in {labels}" if labels else "") for name, _, labels, _ in signature["sites"]
    ]
    frame = f"{width}×{height}" if width else "any size "
    return f"{', '.join(sites)}; {frame}×{channels}"


def _levels(scene: Scene, prior: Prior) -> int:
    """Enough coarse grids for a cell to see the largest objects whole."""
    side = min(scene.shape[1:]) / 2
    if hasattr(scene.renderer, "boxes"):
        boxes = scene.renderer.boxes(
            prior.each.layout.unpack(prior.survey), prior.world_record(prior.survey_worlds)
        )
        side = min(float((boxes[:, 2:] - boxes[:, :2]).float().quantile(0.9)), 2 * side)
    return max(0, min(math.ceil(math.log2(max(side, 1) / 48) + 0.5), 3))
