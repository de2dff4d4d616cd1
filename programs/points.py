"""``programs.spots``: stars, molecules or beads, bright or dark, in the file's own pixel values."""

import math
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from programs import measuring, parameters
from programs.camera import Camera
from programs.distributions import Anywhere, LogLogistic
from programs.scene import Scene
from renderers import Field, Record, Smooth

#: Each parameter's first value, and its bounds if it need not just be positive.
PARAMETERS: dict[str, Any] = {
    "blur": 1.5,  # the sd of a spot's core, in pixels
    "wings": (0.1, 0.0, 0.9),  # the share of its light that is in a wider Moffat profile
    "wing_width": (4.0, 2.5, 9.0),  # in blurs
    "ellipticity": ([0.0, 0.0], -0.5, 0.5),  # along the axes, and along the diagonals
    "median_flux": 2000.0,
    "flux_spread": (1.2, 0.12, 2.0),
    "gain": 1.0,
    "noise": 10.0,  # on the background
    "error": (0.03, 0.003, 0.08),  # of the profile
}
#: These are measured, and not refined.
FIXED = {"level": 100.0, "range": 50.0, "unevenness": 3.0, "faintest": 100.0, "sign": 1.0}
FIXED |= {"saturation": math.inf, "rounding": 0.3}
param = parameters.table(PARAMETERS, FIXED)


def sky() -> None:
    pyro.sample("glow", dist.Normal(param("level"), param("range")))
    pyro.sample("swell", dist.Normal(0.0, param("unevenness")).expand([4, 4]).to_event(2))


def spots(sky: Record) -> None:
    pyro.sample("flux", LogLogistic(param("median_flux"), param("flux_spread"), param("faintest")))
    pyro.sample("position", Anywhere(margin=4))  # light spills in from beyond the frame


def light(dx: Tensor, dy: Tensor, spot: Record, sky: Record) -> Tensor:
    (a, b), blur, wings, wide = map(param, ("ellipticity", "blur", "wings", "wing_width"))
    norm = (1 + a * a + b * b).sqrt()
    square = ((norm - a) * dx * dx + (norm + a) * dy * dy - 2 * b * dx * dy) / blur**2
    core, skirt = torch.exp(-square / 2) / 2, 2 / wide**2 / (1 + square / wide**2) ** 3
    profile = (1 - wings) * core + wings * skirt
    return param("sign") * spot.flux / (math.pi * blur**2) * profile


def noise(sky: Record) -> Tensor:
    return param("noise").maximum(param("rounding"))


def reach(spot: Record, sky: Record) -> Tensor:
    """Where the wings fall to a twentieth of the noise."""
    blur, wide = param("blur"), param("blur") * param("wing_width")
    peak = 2 * spot.flux * param("wings") / (math.pi * wide**2 * noise(sky) / 20)
    return (wide * (peak ** (1 / 3) - 1).clamp(min=0).sqrt()).clamp(3.8 * blur, 12 * blur)


def measure(images: list[Tensor]) -> dict[str, float]:
    found = measuring.blobs(images)
    area = math.tau * found.scale**2
    values = {name: value for name, value in vars(found).items() if name in PARAMETERS | FIXED}
    faintest = 3 * found.noise * math.sqrt(2 * area)  # three sds of a flux
    return values | {"blur": found.scale, "median_flux": found.height * area, "faintest": faintest}


def build() -> Scene:
    background = Smooth(lambda sky: sky.glow + sky.swell)
    field = Field(light, background=background, blend="add", reach=reach, mode="L")
    names = "gain", "level", "saturation", "error"
    gain, level, full, error = (lambda sky, name=name: param(name) for name in names)
    camera = Camera(gain, level, noise, full, error=error, hot_pixels=True, electrons=False)
    return Scene(spots, field, world=sky, likelihood=camera, measure=measure, fixed=FIXED)
