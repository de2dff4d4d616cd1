"""What ``benchmarks.everything`` times.

A case prepares its input in the current folder, untimed, and returns a function to call or the
arguments of a Python command. Its keyword defaults are the usual sizes.
"""

import math
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from PIL import Image, ImageDraw

import inference
import programs
import renderers
from programs import flat_shapes
from renderers.files.images import read, to_image
from unrender import agents, results, scoring
from unrender.scenes import exports


@dataclass
class Case:
    prepare: Callable[..., Any]
    sizes: dict[str, int]


CASES: dict[str, Case] = {}


def case(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(prepare: Callable[..., Any]) -> Callable[..., Any]:
        CASES[name] = Case(prepare, prepare.__kwdefaults__ or {})
        return prepare

    return register


def random_shapes(count: int) -> list[dict[str, Any]]:
    labels = {"shape": ["ball", "square"], "size": [*flat_shapes.HALF_WIDTHS]}
    labels["color"] = ["red", "green", "blue"]
    return [
        {name: random.choice(choices) for name, choices in labels.items()}
        | {"position": [random.uniform(10, 118), random.uniform(10, 118)]}
        for _ in range(count)
    ]


def shape_images(count: int, objects: int = 5) -> list[Image.Image]:
    random.seed(0)
    images = [Image.new("RGB", (128, 128)) for _ in range(count)]
    for image in images:
        for each in random_shapes(objects):
            flat_shapes.draw(ImageDraw.Draw(image), renderers.Record(each))
    return images


def user_scene(kind: str, objects: int, pixels: int) -> programs.Scene:
    """A program that nothing was tuned to: discs, through each kind of renderer."""
    side = math.isqrt(pixels)

    def disc() -> None:
        pyro.sample("metal", programs.Choice("peru", "silver"))
        pyro.sample("position", dist.Uniform(5.0, side - 5.0).expand([2]).to_event(1))

    def draw(canvas: Any, disc: Any) -> None:
        x, y = map(int, disc.position)
        canvas.ellipse([x - 4, y - 4, x + 4, y + 4], fill=disc.metal)

    def glow(dx: torch.Tensor, dy: torch.Tensor, disc: Any) -> torch.Tensor:
        return (0.4 + 0.3 * disc.metal) * (-(dx * dx + dy * dy) / 8).exp()

    if kind == "Field":
        renderer = renderers.Field(glow, (side, side), blend="add", reach=8, mode="L")
    else:
        renderer = getattr(renderers, kind)(draw, (side, side))
    return programs.Scene(disc, renderer, max_objects=2 * objects)


def draws(scene: programs.Scene, count: int, objects: int, device: str) -> Any:
    prior = scene.prior(torch.empty(0, device=device).device)
    sizes = torch.full((count,), objects, device=device)
    return prior.populate(sizes, prior.world.sample(count).values)


@case("renderers.files.images.read")
def _(device, *, pixels=1_200_000):
    shape_images(1)[0].resize((math.isqrt(pixels),) * 2).save("photo.jpg")
    return lambda: read("photo.jpg")


@case("programs.Scene")
def _(device, *, objects=4, pixels=16_384):
    return lambda: user_scene("Sprites", objects, pixels)


@case("programs.shapes()")
def _(device):
    return lambda: programs.shapes()


for kind in ("Pillow", "Sprites", "Field"):

    @case(f"renderers.{kind}")
    def _(device, kind=kind, *, frames=100, objects=4, pixels=16_384):
        scene = user_scene(kind, objects, pixels)
        scenes = draws(scene, frames, objects, device)
        return lambda: scene.render(scenes)

    @case(f"inference.smc, discs on {kind}, no guide")
    def _(device, kind=kind, *, objects=3, pixels=16_384):
        scene = user_scene(kind, objects, pixels)
        frame = scene.render(draws(scene, 1, objects, "cpu"))[0]
        image = frame + 0.05 * torch.randn_like(frame)
        return lambda: inference.smc(scene, image, seed=0, device=device)


for method in ("smc", "importance", "score_resample"):

    @case(f"inference.{method}, shapes")
    def _(device, method=method, *, images=4, particles=100):
        infer, pictures = getattr(inference, method), shape_images(4) * (images // 4)
        return lambda: infer(programs.shapes, pictures, particles=particles, seed=0, device=device)


@case("inference.smc, clevr")
def _(device):
    image = to_image(programs.clevr.render(draws(programs.clevr, 1, 6, "cpu"))[0])
    return lambda: inference.smc(programs.clevr, image, seed=0, device=device)


for summary in ("best", "objects", "sample", "fits", "converged", "to_pandas", "to_arviz"):

    @case(f"Posterior.{summary}")
    def _(device, summary=summary, *, particles=100):
        posterior = inference.smc(programs.shapes, shape_images(1)[0], particles=particles, seed=0)
        fields = dict(vars(posterior))

        def call():
            posterior.__dict__ = dict(fields)  # drops what the last call cached
            value = getattr(posterior, summary)
            return value() if callable(value) else value

        return call


@case("inference.compile")
def _(device, *, steps=5, objects=4, pixels=16_384):
    scene = user_scene("Sprites", objects, pixels)
    return lambda: inference.compile(scene, steps=steps, device=device, progress=False)


def regression(x: torch.Tensor, y: torch.Tensor | None = None) -> None:
    weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    pyro.sample("y", dist.Normal(x @ weights, 0.5).to_event(1), obs=y)


def regression_data(rows: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.randn(rows, 3, device=device)
    return x, x.sum(1) + 0.5 * torch.randn(rows, device=device)


@case("inference.smc, regression")
def _(device, *, particles=1000, rows=100):
    data = regression_data(rows, device)
    return lambda: inference.smc(regression, args=data, particles=particles, seed=0, device=device)


@case("inference.svi, regression")
def _(device, *, steps=50, rows=100):
    data, guide = regression_data(rows, device), pyro.infer.autoguide.AutoNormal(regression)
    return lambda: inference.svi(regression, guide, data, steps=steps, device=device)


@case("inference.sbc, regression")
def _(device, *, trials=20):
    x = regression_data(20, device)[0]
    settings = {"args": (x,), "particles": 200, "seed": 0, "device": device}
    return lambda: inference.sbc(regression, observe=["y"], trials=trials, **settings)


class Switch:
    """A hidden coin that is now and then turned over."""

    def init(self, state: Any) -> None:
        state["side"] = pyro.sample("start", dist.Bernoulli(0.5))

    def step(self, state: Any, y: torch.Tensor) -> None:
        state["side"] = pyro.sample("side", dist.Bernoulli(0.1 + 0.8 * state["side"]))
        pyro.sample("y", dist.Normal(state["side"], 0.5), obs=y)


@case("inference.smc, sequence")
def _(device, *, steps=100, particles=1000):
    ys = torch.rand(steps, device=device)
    return lambda: inference.smc(Switch(), ys, particles=particles, seed=0, device=device)


@case("inference.exact, sequence")
def _(device, *, steps=100):
    ys = torch.rand(steps, device=device)
    return lambda: inference.exact(Switch(), ys, device=device)


def chase(frames: int, pixels: int, objects: int = 3) -> np.ndarray:
    """A clip in which one disc goes round the others."""
    side, clip = math.isqrt(pixels), []
    for frame in range(frames):
        image = Image.new("RGB", (side, side), "white")
        canvas, angles = ImageDraw.Draw(image), np.linspace(0, math.tau, objects)[1:]
        for angle, reach, color in [*((a, 0.4, "gray") for a in angles), (frame / 9, 0.2, "red")]:
            centre = [side * (0.5 + reach * turn(angle)) for turn in (math.cos, math.sin)]
            canvas.circle(centre, side / 24, fill=color)
        clip.append(np.array(image))
    return np.stack(clip)


@case("unrender.agents.record")
def _(device, *, episodes=4):
    return lambda: agents.record("mpe", tempfile.mkdtemp(dir="."), episodes=episodes)


@case("unrender.agents.train")
def _(device, *, clips=4):
    videos = agents.record("mpe", "episodes", episodes=clips)
    return lambda: agents.train(videos, steps=20, device=device)


@case("unrender.agents.discover")
def _(device, *, frames=30, pixels=4096):
    clip = chase(frames, pixels)
    return lambda: agents.discover([clip], model="mpe", device=device)


def scene_entries(images: int, objects: int = 5) -> list[dict[str, Any]]:
    return [
        {"image_filename": f"{n}.png", "objects": random_shapes(objects)} for n in range(images)
    ]


@case("unrender.scoring.average_precision")
def _(device, *, images=100, objects=5):
    scenes = [scene["objects"] for scene in scene_entries(images, objects)]
    return lambda: scoring.average_precision(scenes, scenes)


@case("unrender.results.table")
def _(device, *, images=1000):
    exports.write_scenes(Path("scenes.json"), scene_entries(images), {})
    return lambda: results.table(results.read("scenes.json")["scenes"])


def command(*words: Any) -> list[str]:
    return ["-m", "unrender", *map(str, words)]


def shape_folder(images: int) -> Path:
    for index, image in enumerate(shape_images(images)):
        image.save(f"{index}.png")
    return Path.cwd()


@case("$ python -c 'import torch, pyro'")
def _(device):
    return ["-c", "import torch, pyro"]


@case("$ unrender --help")
def _(device):
    return command("--help")


@case("$ unrender infer shapes, one image")
def _(device):
    return command("infer", "shapes", shape_folder(1), "--out", "out", "--device", device)


@case("$ unrender infer shapes")
def _(device, *, images=100):
    return command("infer", "shapes", shape_folder(images), "--out", "out", "--device", device)


@case("$ unrender sample shapes")
def _(device, *, images=200):
    return command("sample", "shapes", "--count", images, "--out", "out", "--device", device)


@case("$ unrender compile shapes")
def _(device, *, steps=10):
    return command("compile", "shapes", "--steps", steps, "--out", "guide", "--device", device)


@case("$ unrender evaluate")
def _(device, *, images=500):
    path = Path("scenes.json").resolve()
    exports.write_scenes(path, scene_entries(images), {})
    return command("evaluate", path, path)


@case("$ unrender agents record mpe")
def _(device):
    return command("agents", "record", "mpe", "--episodes", 4)


@case("$ unrender agents train")
def _(device):
    folder = agents.record("mpe", Path("episodes").resolve(), episodes=4)[0].parent
    return command("agents", "train", folder, "--steps", 20, "--out", "model", "--device", device)


@case("$ unrender agents discover")
def _(device, *, clips=2):
    folder = agents.record("mpe", Path("episodes").resolve(), episodes=clips)[0].parent
    return command("agents", "discover", folder, "--model=mpe", "--out=out", "--device", device)


@case("$ unrender agents evaluate mpe")
def _(device):
    return command("agents", "evaluate", "mpe", "--episodes", 10, "--out=out", "--device", device)
