"""A scene's simulations, and the quantities whose ranks :func:`inference.sbc` checks."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from programs.batch import Scenes, take
from programs.prior import Prior
from programs.scene import Scene

_IMAGES = 32  # in one call to the sampler


def scene_trials(
    scene: Scene, infer: Callable[[Any], Any], trials: int, device: torch.device
) -> Iterator[tuple[Any, dict[str, Tensor], dict[str, Tensor]]]:
    """Each simulation's posterior, its true quantities, and theirs in every particle."""
    scene = scene.sized()
    prior, local = scene.prior(device), scene.prior(torch.device("cpu"))
    for start in range(0, trials, _IMAGES):
        scenes = prior.sample(min(_IMAGES, trials - start), scene.ladder())
        posteriors = infer(list(scene.observe(scenes).cpu()))
        for index, posterior in enumerate(posteriors):
            true = scenes[index : index + 1].to("cpu")
            point = torch.rand(2, device="cpu") * true.objects.new_tensor(scene.shape[:0:-1])
            truth = _quantities(local, true, point)
            particles = _quantities(local, posterior.particles, point)
            if "noise" in posterior.values and scene.ladder().rungs > 1:
                truth["noise"], particles["noise"] = true.noise, posterior.particles.noise
            yield posterior, {name: value[0] for name, value in truth.items()}, particles


def _quantities(prior: Prior, scenes: Scenes, point: Tensor) -> dict[str, Tensor]:
    """Numbers that do not depend on the order of a scene's objects."""
    present = scenes.present
    pixels = scenes.objects.new_zeros(*present.shape, 2)
    pixels[present] = prior.locate(scenes.objects[present], scenes.world[present.nonzero()[:, 0]])
    nearest = (pixels - point).norm(dim=-1).masked_fill(~present, math.inf).argmin(1, keepdim=True)
    chosen = take(scenes.objects, nearest)[:, 0].where(present.any(1, keepdim=True), -math.inf)
    own = {
        f"nearest {site.name}": chosen[:, site.columns].reshape(-1, *site.example.shape)
        for site in prior.each.layout
    }
    sums = dict(zip(("sum of x", "sum of y"), pixels.double().sum(1).T))
    return {"count": scenes.count, **vars(prior.world.layout.unpack(scenes.world)), **sums, **own}
