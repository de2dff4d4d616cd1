"""``programs.nuclei``: bright, textured, roughly elliptical bodies that may touch."""

import math

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from programs import Anywhere, Camera, LogLogistic, Scene, measuring, parameters
from renderers import Field, Record, Smooth

#: First values. The edge is the pixels over which the outline fades.
PARAMETERS = {"median_radius": 13.0, "radius_spread": 0.2, "elongation_sd": 0.2, "lobes_sd": 0.03}
PARAMETERS |= {"median_brightness": 500.0, "brightness_spread": 0.25, "edge": 1.8}
#: These are measured, and not refined.
FIXED = {"level": 100.0, "range": 100.0, "unevenness": 5.0, "smallest": 1.0, "dimmest": 100.0}
FIXED |= {"gain": 1.0, "noise": 20.0, "saturation": math.inf, "grain": 3.5}
param = parameters.table(PARAMETERS, FIXED)
TEXTURE = 0.135  # as a share of the light, in patches whose sd is the grain
DOME, SLOPE = 0.2, 0.12  # shares too: the fall from the middle to the rim, and the sd of a tilt
SHARES = torch.tensor([0.85, 0.15])  # of nuclei, and of specks
SPECK_SPREAD, ZEROS = torch.tensor(0.25), torch.zeros(2)
OVERLAP = 35.0  # nats for one nucleus wholly on another


def slide() -> None:
    pyro.sample("glow", dist.Normal(param("level"), param("range")))
    pyro.sample("swell", dist.Normal(0.0, param("unevenness")).expand([4, 4]).to_event(2))


def nuclei(slide: Record) -> None:
    usual, spreads = param("median_radius"), torch.stack([param("radius_spread"), SPECK_SPREAD])
    sizes = LogLogistic(usual * torch.tensor([1.0, 0.2]), spreads, param("smallest"))
    radius = pyro.sample("radius", dist.MixtureSameFamily(dist.Categorical(SHARES), sizes))
    spread = param("brightness_spread") * (1 + torch.sigmoid(8 - 16 * radius / usual))
    pyro.sample("brightness", LogLogistic(param("median_brightness"), spread, param("dimmest")))
    pyro.sample("slope", dist.Normal(ZEROS, SLOPE).to_event(1))
    long = pyro.sample("elongation", dist.Normal(ZEROS, param("elongation_sd")).to_event(1))
    bent = 1 + torch.tensor([12.0, 12.0, 3.6, 3.6]) * long.square().sum()  # as a kidney is
    pyro.sample("lobes", dist.Normal(0.0, param("lobes_sd") * bent).to_event(1))
    pyro.sample("position", Anywhere(margin=8))
    pyro.deterministic("area", torch.pi * radius**2)


def _sheared(x: Tensor, y: Tensor, nucleus: Record) -> tuple[Tensor, Tensor, Tensor]:
    """An offset's direction and length, under the shear that makes the nucleus a disc."""
    (a, b), norm = nucleus.elongation, (1 + nucleus.elongation.square().sum()).sqrt()
    u, v = (norm - a) * x - b * y, (norm + a) * y - b * x
    distance = (u * u + v * v + 1e-6).sqrt()
    return u / distance, v / distance, distance


def body(dx: Tensor, dy: Tensor, nucleus: Record, slide: Record) -> Tensor:
    """A tilted dome, whose rim has third and fourth harmonics."""
    (u, v, distance), (c3, s3, c4, s4) = _sheared(dx, dy, nucleus), nucleus.lobes
    radius, c2, s2 = nucleus.radius, u * u - v * v, 2 * u * v
    third = c3 * (c2 * u - s2 * v) + s3 * (s2 * u + c2 * v)
    rim = radius * (1 + third + c4 * (c2 * c2 - s2 * s2) + s4 * 2 * c2 * s2)
    inside = torch.sigmoid((rim - distance) * (1 / param("edge") + 2 / radius))  # specks are sharp
    out = (distance * (1 / radius)).clamp(max=1)
    shade = 1 + DOME * (0.5 - out * out) + (nucleus.slope[0] * u + nucleus.slope[1] * v) * out
    return nucleus.brightness / 0.95 * shade * (inside - 0.05).clamp(min=0)


def reach(nucleus: Record, slide: Record) -> Tensor:
    stretch = nucleus.elongation.norm()
    rim = nucleus.radius * (1 + nucleus.lobes.view(2, 2).norm(dim=1).sum()) + 3 * param("edge")
    return (rim * ((1 + stretch**2).sqrt() + stretch)).clamp(max=6 * param("median_radius"))


def apart(a: Record, b: Record) -> Tensor:
    """Nuclei press on each other, and seldom lie across each other."""
    x, y = a.position - b.position
    radii = [each.radius / _sheared(x, y, each)[2] for each in (a, b)]  # in units of their distance
    return -OVERLAP * ((radii[0] + radii[1] - 1) / (2 * torch.minimum(*radii))).clamp(0, 1) ** 2


def measure(images: list[Tensor]) -> dict[str, float]:
    found = measuring.blobs(images, discs=True)
    values = {name: value for name, value in vars(found).items() if name in FIXED}
    radius, brightness = 1.2 * found.scale, 0.85 * found.height
    sizes = {"median_radius": 1, "edge": 0.13, "smallest": 0.07, "grain": 0.25}
    values |= {name: share * radius for name, share in sizes.items()}
    values["noise"] = math.hypot(found.noise, brightness / 11.5)  # with the haze round nuclei
    return values | {"median_brightness": brightness, "dimmest": brightness / 3}


def build() -> Scene:
    background = Smooth(lambda slide: slide.glow + slide.swell)
    field = Field(body, background=background, blend="max", reach=reach, mode="L")
    names = "gain", "level", "noise", "saturation", "grain"
    *settings, patch = (lambda slide, name=name: param(name) for name in names)
    camera = Camera(*settings, error=TEXTURE, patch=patch, electrons=False)
    parts = {"world": slide, "interaction": apart, "likelihood": camera}
    return Scene(nuclei, field, measure=measure, fixed=FIXED, **parts)  # type: ignore[arg-type]
