"""A clip with its reading drawn on it, written as a GIF one frame at a time."""

import math
from pathlib import Path
from typing import Any

from PIL import GifImagePlugin, Image, ImageDraw, ImageFont

from renderers.files.videos import Clip, Frame

SIDE = 240
_TAIL = 10
_PICTURE_COLOURS = 252
_AGENT, _PASSIVE, _INK, _PAPER = range(_PICTURE_COLOURS, 256)
_PALETTE = [255, 170, 0, 60, 200, 230, 255, 255, 255, 20, 20, 20]
_FONT = ImageFont.load_default_imagefont()


def annotated(frame: Frame, video: dict[str, Any], time: int) -> Image.Image:
    """One frame, with each mover's track, agency and action, and an arrow to an agent's goal."""
    zoom = SIDE / max(video["width"], video["height"])
    size = max(round(video["width"] * zoom), 1), max(round(video["height"] * zoom), 1)
    image = Image.fromarray(frame)
    image = image.resize(size, Image.Resampling.BOX) if zoom < 1 else image
    image = image.quantize(_PICTURE_COLOURS, Image.Quantize.FASTOCTREE).resize(size)
    image.putpalette(((image.getpalette() or []) + [0] * 768)[: 3 * _PICTURE_COLOURS] + _PALETTE)
    canvas, entities = ImageDraw.Draw(image), video["entities"]

    def point(place: list[float]) -> tuple[float, float]:
        return (place[0] + 0.5) * zoom, (place[1] + 0.5) * zoom

    for index, entity in enumerate(entities):
        if entity["track"][time] is None or not entity["moves"]:
            continue
        (x, y), radius = point(entity["track"][time]), entity["radius"] * zoom + 4
        colour = _AGENT if entity["agency"] > 0.5 else _PASSIVE
        tail = entity["track"][max(time - _TAIL, 0) : time + 1]
        canvas.line([point(place) for place in tail if place], colour)
        canvas.circle((x, y), radius, outline=colour, width=2)
        goal, action = entity["goals"][time], entity["actions"][time]
        if goal is not None:
            _arrow(canvas, (x, y), point(entities[goal]["track"][time]), radius)
        label = f"{index}: {entity['agency']:.2f}" + ("" if action is None else f" a{action}")
        width = 6 * len(label)
        left, top = min(max(x - width / 2, 0), size[0] - width), y - radius - 13
        top = top if top >= 0 else y + radius + 2
        canvas.rectangle((left - 1, top, left + width, top + 11), _PAPER)
        canvas.text((left, top), label, _INK, _FONT)
    return image


def _arrow(
    canvas: ImageDraw.ImageDraw, start: tuple[float, float], end: tuple[float, float], gap: float
) -> None:
    if math.dist(start, end) > gap + 6:
        tail, tip = complex(*start), complex(*end)
        way = (tip - tail) / abs(tip - tail)
        points = [tail + gap * way, tip, tip - way * (10 + 5j), tip - way * (10 - 5j)]
        corners = [(each.real, each.imag) for each in points]
        canvas.line(corners[:2], _AGENT, 2)
        canvas.polygon(corners[1:], _AGENT)


def write_clip(path: Path, clip: Clip, video: dict[str, Any]) -> None:
    with path.open("wb") as file:
        for time, frame in enumerate(clip):
            image = annotated(frame, video, time)
            if time == 0:
                file.writelines(GifImagePlugin.getheader(image.copy(), info={"loop": 0})[0])
            file.writelines(GifImagePlugin.getdata(image, duration=120, include_color_table=True))
        file.write(b";")
