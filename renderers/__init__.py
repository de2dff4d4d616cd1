"""Pixels: reading an image, and drawing one from objects.

A renderer is any ``renderer(objects, present, world) -> [..., C, H, W]``. A :class:`Windowed` one
also says how far an object reaches, and is then updated window by window.
"""

from renderers.drawing import Pillow
from renderers.fields import Field
from renderers.raytracing.tracer import RayTracer
from renderers.record import Record
from renderers.stamping import Sprites
from renderers.windowed import Smooth, Windowed, Windows

__all__ = ["Field", "Pillow", "RayTracer", "Record", "Smooth", "Sprites", "Windowed", "Windows"]
