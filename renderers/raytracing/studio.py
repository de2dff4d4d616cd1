"""CLEVR's studio: what its generator fixes, and the records that the kernels work on."""

import json
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

SHAPES = ("sphere", "cylinder", "cube")
SPHERE, CYLINDER, CUBE = range(3)
RADII = {"small": 0.35, "large": 0.7}
MATERIALS = ("rubber", "metal")
#: The generator divides these by 255 and takes them as linear.
COLORS = {
    "gray": (87, 87, 87),
    "red": (173, 35, 35),
    "blue": (42, 75, 215),
    "green": (29, 105, 20),
    "brown": (129, 74, 25),
    "purple": (129, 38, 192),
    "cyan": (41, 208, 208),
    "yellow": (255, 238, 51),
}

CAMERA = (7.48113, -6.50764, 5.34367)  #: at rest. It aims at the origin, as the lamps do
FOCAL_LENGTH = 35 / 32  #: in frame widths

#: The key, fill and back lamps at rest, and the sun as a fourth lamp 1,000 units away.
LAMP_POSITIONS = (
    (6.44671, -2.90517, 4.25840),
    (-4.67112, -4.01360, 3.01122),
    (-1.16850, 2.64602, 5.81574),
    (414.50, -194.58, 889.01),
)
LAMP_POWERS = ((25.0, 23.308, 20.417), (5.7125, 6.1329, 7.5), (12.5,) * 3, (4.5e5,) * 3)
LAMP_SIDES = (0.5, 0.5, 1.0, 200.0)
LAMPS = len(LAMP_POSITIONS)

UPHILL = (-0.9032, 0.4292)  #: the direction in which the floor rises into a wall
_PROFILE = (
    (0.0, 0.0), (4.0, 0.03), (7.0, 0.1), (9.0, 0.21), (11.0, 0.44), (12.0, 0.66), (13.0, 1.0),
    (14.0, 1.6), (15.0, 2.7), (16.0, 5.2), (17.0, 11.3),
)  # fmt: skip
#: Each facet's start, its height there, and its slope.
FLOOR = tuple((s, z, (z2 - z) / (s2 - s)) for (s, z), (s2, z2) in pairwise(_PROFILE))

FAINTEST_BOUNCE = 0.01  #: the share of a point's sky below which an object's bounce is dropped

#: The constants that stand in for bounced light. ``benchmarks/clevr_fit.py`` writes this file.
LOOK_FILE = Path(__file__).with_name("look.json")
FITTED: Mapping[str, Any] = json.loads(LOOK_FILE.read_text())["constants"]


def _record(**fields: Any) -> np.dtype:
    return np.dtype([(name, *kind) for name, kind in fields.items()], align=True)


_REAL, _WHOLE, _PAIR, _TRIPLE = ("f4",), ("i4",), ("f4", 2), ("f4", 3)

LOOK = _record(**{name: ("f4", np.shape(value)) for name, value in FITTED.items()})
LAMP = _record(position=_TRIPLE, axis=_TRIPLE, power=_TRIPLE, reach=_REAL)
#: One window's world. The ray through (x, y) is ``corner + x * right + y * down``.
VIEW = _record(
    eye=_TRIPLE,
    corner=_TRIPLE,
    right=_TRIPLE,
    down=_TRIPLE,
    pixel=_REAL,  # a pixel's width at the origin
    glow=_TRIPLE,  # the light on the wall
    tilt=_REAL,  # how much brighter its right is than its left
    count=_WHOLE,
)
BODY = _record(
    kind=_WHOLE,
    metal=_WHOLE,
    centre=_TRIPLE,
    radius=_REAL,
    bound=_REAL,  # the radius of a sphere that holds it
    swell=_REAL,  # how much wider its shadows are, in penumbrae
    cos=_REAL,
    sin=_REAL,
    color=_TRIPLE,
    pixel=_REAL,  # a pixel's width at its distance
    boxes=("f4", (LAMPS + 1, 4)),  # in the frame: round each of its shadows, and round itself
    key=_PAIR,  # the direction of the key lamp
    mirrored=_TRIPLE,  # its radiance, as other objects see it
    area=_REAL,
    # Its effect on the floor round it.
    bulk=_REAL,
    softness=_REAL,
    influence=_REAL,  # the squared distance at which it ends
    bounce=_TRIPLE,
    lit=_TRIPLE,
    shade=_PAIR,
)
