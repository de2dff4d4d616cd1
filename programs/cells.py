"""``programs.nuclei``: bright, textured, roughly elliptical bodies that may touch."""

import math

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from programs import measuring
from programs.camera import Camera
from programs.distributions import Anywhere, LogLogistic
from programs.scene import Scene
from renderers import Field, Record, Smooth

#: Each parameter's first value.
PARAMETERS = {
    "median_radius": 13.0,
    "radius_spread": 0.2,
    "median_brightness": 500.0,
    "brightness_spread": 0.25,
    "elongation_sd": 0.2,
    "lobes_sd": 0.03,
    "edge": 1.8,  # pixels over which the outline fades
}
#: These are measured, and not refined.
FIXED = {"level": 100.0, "range": 100.0, "unevenness": 5.0, "smallest": 1.0, "dimmest": 100.0}
FIXED |= {"gain": 1.0, "noise": 20.0, "saturation": math.inf, "grain": 3.5}
TEXTURE = 0.105  # as a share of the light, in patches whose sd is the grain
SHARES = torch.tensor([0.85, 0.15])
OVERLAP = 25.0  # nats for one nucleus wholly on another


def param(name: str) -> Tensor:
    constraint = constraints.positive if name in PARAMETERS else constraints.real
    return pyro.param(name, lambda: torch.tensor((PARAMETERS | FIXED)[name]), constraint=constraint)


def slide() -> None:
    pyro.sample("glow", dist.Normal(param("level"), param("range")))
    pyro.sample("swell", dist.Normal(0.0, param("unevenness")).expand([4, 4]).to_event(2))


def nuclei(slide: Record) -> None:
    medians = param("median_radius") * torch.tensor([1.0, 0.2])  # of nuclei, and of fragments
    spreads = torch.stack([param("radius_spread"), torch.tensor(0.25)])
    sizes = LogLogistic(medians, spreads, param("smallest"))
    radius = pyro.sample("radius", dist.MixtureSameFamily(dist.Categorical(SHARES), sizes))
    stains = map(param, ("median_brightness", "brightness_spread", "dimmest"))
    pyro.sample("brightness", LogLogistic(*stains))
    pyro.sample("elongation", dist.Normal(0.0, param("elongation_sd")).expand([2]).to_event(1))
    pyro.sample("lobes", dist.Normal(0.0, param("lobes_sd")).expand([4]).to_event(1))
    pyro.sample("position", Anywhere(margin=8))
    pyro.deterministic("area", torch.pi * radius**2)


def _sheared(x: Tensor, y: Tensor, nucleus: Record) -> tuple[Tensor, Tensor, Tensor]:
    """An offset's direction and length, under the shear that makes the nucleus a disc."""
    a, b = nucleus.elongation
    norm = (1 + a * a + b * b).sqrt()
    u, v = (norm - a) * x - b * y, (norm + a) * y - b * x
    distance = (u * u + v * v + 1e-6).sqrt()
    return u / distance, v / distance, distance


def body(dx: Tensor, dy: Tensor, nucleus: Record, slide: Record) -> Tensor:
    """Its rim has third and fourth harmonics."""
    (u, v, distance), (c3, s3, c4, s4) = _sheared(dx, dy, nucleus), nucleus.lobes
    c2, s2 = u * u - v * v, 2 * u * v
    lobes = (
        c3 * (c2 * u - s2 * v)
        + s3 * (s2 * u + c2 * v)
        + c4 * (c2 * c2 - s2 * s2)
        + s4 * 2 * c2 * s2
    )
    edge = 1 / (1 / param("edge") + 2 / nucleus.radius)  # a speck is sharper
    inside = torch.sigmoid((nucleus.radius * (1 + lobes) - distance) / edge)
    return nucleus.brightness * (inside - 0.02).clamp(min=0) / 0.98


def reach(nucleus: Record, slide: Record) -> Tensor:
    stretch = nucleus.elongation.norm()
    rim = nucleus.radius * (1 + nucleus.lobes.view(2, 2).norm(dim=1).sum()) + 4 * param("edge")
    return (rim * ((1 + stretch**2).sqrt() + stretch)).clamp(max=6 * param("median_radius"))


def apart(a: Record, b: Record) -> Tensor:
    """Nuclei press on each other, and seldom lie across each other."""
    x, y = a.position - b.position
    radii = [each.radius / _sheared(x, y, each)[2] for each in (a, b)]  # in units of their distance
    depth = (radii[0] + radii[1] - 1) / (2 * torch.minimum(*radii))
    return -OVERLAP * depth.clamp(0, 1) ** 2


def measure(images: list[Tensor]) -> dict[str, float]:
    found = measuring.blobs(images)
    values = {name: value for name, value in vars(found).items() if name in PARAMETERS | FIXED}
    radius, brightness = 1.7 * found.scale, 0.75 * found.height
    sizes = {"median_radius": 1, "edge": 0.13, "smallest": 0.07, "grain": 0.25}
    values |= {name: share * radius for name, share in sizes.items()}
    values["noise"] = math.hypot(found.noise, brightness / 15)  # with the haze round nuclei
    return values | {"median_brightness": brightness, "dimmest": brightness / 5}


def build() -> Scene:
    background = Smooth(lambda slide: slide.glow + slide.swell)
    field = Field(body, background=background, blend="max", reach=reach, mode="L")
    names = "gain", "level", "noise", "saturation", "grain"
    *settings, patch = (lambda slide, name=name: param(name) for name in names)
    camera = Camera(*settings, error=TEXTURE, patch=patch, electrons=False)
    parts = {"world": slide, "interaction": apart, "likelihood": camera}
    return Scene(nuclei, field, measure=measure, fixed=FIXED, **parts)  # type: ignore[arg-type]
