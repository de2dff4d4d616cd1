"""Shape scenes drawn by Pillow alone, as the paper's are, and the ways that files degrade."""

import io
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

HALF = {"small": 5, "medium": 7, "large": 10}
INKS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


def paint(objects, mode="RGB"):
    image = Image.new(mode, (128, 128))
    canvas = ImageDraw.Draw(image)
    for each in objects:
        (x, y), half = map(int, each["position"]), HALF[each["size"]]
        draw = canvas.ellipse if each["shape"] == "ball" else canvas.rectangle
        draw([x - half, y - half, x + half, y + half], INKS[each["color"]] if mode == "RGB" else 1)
    return image


def simulate(rng, count, overlap=0.0, crowd=0.0):
    """No object shares more than ``overlap`` of its pixels. ``crowd`` are put beside another."""
    objects, masks = [], np.zeros((0, 128, 128), bool)
    while len(objects) < count:
        size = str(rng.choice(list(HALF)))
        position = rng.uniform(HALF[size], 128 - HALF[size], 2)
        if objects and rng.random() < crowd:
            position = objects[rng.integers(len(objects))]["position"] + rng.uniform(-16, 16, 2)
        labels = {"shape": rng.choice(["ball", "square"]), "color": rng.choice(list(INKS))}
        new = {k: str(v) for k, v in labels.items()} | {"size": size, "position": position.tolist()}
        both = np.concatenate([masks, np.array(paint([new], "1"))[None]])
        shared = (both & (both.sum(0) > 1)).sum((1, 2)) / both.sum((1, 2)).clip(1)
        if (
            shared.max() <= overlap
            and HALF[size] <= position.min() <= position.max() < 128 - HALF[size]
        ):
            objects, masks = [*objects, new], both
    return paint(objects), objects


def load(folder):
    """The paper's test images, each with its objects."""
    scenes = json.loads((Path(folder) / "scenes.json").read_text())["scenes"]
    images = [Image.open(Path(folder) / "images" / scene["image_filename"]) for scene in scenes]
    return [(image.convert("RGB"), scene["objects"]) for image, scene in zip(images, scenes)]


def noisy(image, sigma, rng):
    """Gaussian noise, clipped and rounded as a PNG would hold it."""
    pixels = np.asarray(image) / 255 + rng.normal(0, sigma, (128, 128, 3))
    return Image.fromarray((pixels.clip(0, 1) * 255).round().astype(np.uint8))


def jpeg(image, quality):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)
