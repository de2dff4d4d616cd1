"""Test scenes like the ICSA paper's, in which no two objects touch."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from programs.flat_shapes import HALF_WIDTHS, SIDE, draw
from renderers import Record


@dataclass
class Case:
    image: Image.Image | Path
    objects: list[dict[str, Any]]


def _spots(halves: list[int], rng: random.Random) -> list[list[float]]:
    """A centre for each object, drawn again until its box is clear of the earlier ones."""
    spots: list[list[float]] = []
    for half in halves:
        for _ in range(1000):
            x, y = (rng.uniform(half, SIDE - half) for _ in range(2))
            gaps = (max(abs(x - u), abs(y - v)) - other for (u, v), other in zip(spots, halves))
            if all(gap >= half + 1 for gap in gaps):
                spots.append([x, y])
                break
        else:
            return _spots(halves, rng)
    return spots


def generate(counts: list[int], each: int) -> list[Case]:
    """``each`` scenes for each count. A scene depends only on its count and its number."""
    cases = []
    for count in counts:
        for number in range(each):
            rng, image = random.Random(f"{count}/{number}"), Image.new("RGB", (SIDE, SIDE))
            sizes = rng.choices(list(HALF_WIDTHS), k=count)
            objects = [
                {
                    "shape": rng.choice(["ball", "square"]),
                    "size": size,
                    "color": rng.choice(["red", "green", "blue"]),
                    "position": spot,
                }
                for size, spot in zip(sizes, _spots([HALF_WIDTHS[size] for size in sizes], rng))
            ]
            for sites in objects:
                draw(ImageDraw.Draw(image), Record(sites))
            cases.append(Case(image, objects))
    return cases


def published(data: Path) -> list[Case]:
    """The paper's own test scenes, from a folder with ``scenes.json`` and ``images/``."""
    scenes = json.loads((data / "scenes.json").read_text())["scenes"]
    return [Case(data / "images" / each["image_filename"], each["objects"]) for each in scenes]


def novel(number: int) -> list[Case]:
    """Three ovals, oblongs or triangles of any colour, as in the paper's Figure 3b."""
    cases = []
    for seed in range(number):
        rng, image = random.Random(seed), Image.new("RGB", (SIDE, SIDE))
        canvas = ImageDraw.Draw(image)
        for x, y in _spots([12] * 3, rng):
            across, down = rng.uniform(5, 11), rng.uniform(5, 11)
            colour, kind = tuple(rng.randrange(256) for _ in range(3)), rng.randrange(3)
            if kind == 0:
                canvas.polygon([x - across, y + down, x + across, y + down, x, y - down], colour)
            else:
                paint = canvas.ellipse if kind == 1 else canvas.rectangle
                paint([x - across, y - down, x + across, y + down], colour)
        cases.append(Case(image, [{}] * 3))
    return cases


def published_novel(data: Path) -> list[Case]:
    """The paper's own novel images, whose names give their counts."""
    counts = {"three": 3, "four": 4}
    return [
        Case(path, [{}] * counts[path.name.split("_")[0]]) for path in sorted(data.glob("*.png"))
    ]
