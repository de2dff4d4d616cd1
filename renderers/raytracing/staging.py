"""What the kernels work out once for each window: its camera, lamps and sorted objects."""

import math
from typing import Any

from renderers.raytracing.shading import towards
from renderers.raytracing.solids import meet_floor
from renderers.raytracing.studio import (
    CAMERA,
    COLORS,
    CUBE,
    FAINTEST_BOUNCE,
    FOCAL_LENGTH,
    LAMP_POSITIONS,
    LAMP_POWERS,
    LAMP_SIDES,
    LAMPS,
    RADII,
    SPHERE,
    UPHILL,
)
from renderers.raytracing.vectors import (
    Vector,
    along,
    dot,
    inline,
    maximum,
    minimum,
    minus,
    scaled,
    triple,
    unit,
)

_COLORS = tuple(tuple(part / 255 for part in color) for color in COLORS.values())
_SMALL, _LARGE = RADII.values()
_KEY, _SUN = 0, LAMPS - 1
_REST = math.dist(CAMERA, (0, 0, 0))


@inline
def _put(array: Any, value: Vector) -> None:
    array[0], array[1], array[2] = value


@inline
def _aim(view: Any, eye: Vector, width: int, height: int) -> None:
    forward = unit(scaled(eye, -1.0))
    right = unit((forward[1], -forward[0], 0.0))
    level = right[0] * forward[1] - right[1] * forward[0]
    down = -forward[2] * right[1], forward[2] * right[0], -level
    step = 1 / (FOCAL_LENGTH * width)
    _put(view.eye, eye)
    _put(view.right, scaled(right, step))
    _put(view.down, scaled(down, step))
    _put(view.corner, along(along(forward, right, -step * width / 2), down, -step * height / 2))
    view.pixel = step * _REST


@inline
def _light(view: Any, lamps: Any, look: Any, world: Any) -> None:
    glow, tilt = (0.0, 0.0, 0.0), 0.0
    for index in range(LAMPS):
        lamp, position = lamps[index], LAMP_POSITIONS[index]
        if index != _SUN:
            position = along(position, triple(world[3 + 3 * index :]), 1.0)
        else:
            position = position[0] + 100 * look.sun[0], position[1] + 100 * look.sun[1], position[2]
        _put(lamp.position, position)
        _put(lamp.axis, unit(position))
        _put(lamp.power, scaled(LAMP_POWERS[index], float(look.lamp_gain[index])))
        lamp.reach = LAMP_SIDES[index] * look.lamp_spread[int(index == _SUN)]
        for side in (-6.0, 6.0):  # two patches of the wall
            x, y = 14 * UPHILL[0] + side * UPHILL[1], 14 * UPHILL[1] - side * UPHILL[0]
            ray, strength, _ = towards(lamp, (x, y, 2.0))
            strength *= 2 * maximum(dot(ray, (-0.7 * UPHILL[0], -0.7 * UPHILL[1], 0.7)), 0.0) / 2.3
            glow = along(glow, triple(lamp.power), strength)
            tilt += side * strength * lamp.power[1]
    _put(view.glow, glow)
    view.tilt = look.wall_tilt * tilt


@inline
def _bound(box: Any, body: Any, view: Any, lamp: Any, blur: float, shadow: bool) -> None:
    """The box in the frame round an object, or round its shadow from ``lamp``."""
    eye, centre = triple(view.eye), triple(body.centre)
    right, down, forward = (
        triple(view.right),
        triple(view.down),
        unit(scaled(triple(view.eye), -1.0)),
    )
    across, corner = unit(right), triple(view.corner)
    behind = -across[1], across[0], 0.0
    if shadow:
        ray, _, spread = towards(lamp, centre)
        blur += spread * minimum(2.5 * body.radius / maximum(ray[2], 0.05), 12.0)
    reach = body.radius * (1.35 if body.kind == CUBE else 1.0) + blur
    box[0], box[1], box[2], box[3] = 1e9, 1e9, -1e9, -1e9
    for index in range(8):
        x, y, _ = along(
            along(centre, across, reach * (2 * (index & 1) - 1)), behind, reach * ((index & 2) - 1)
        )
        point = x, y, (2 * body.radius + blur) * (index >> 2)
        if shadow and index >> 2:
            point = meet_floor(point, unit(minus(point, triple(lamp.position))))
        offset = minus(point, eye)
        offset = minus(scaled(offset, 1 / maximum(dot(offset, forward), 0.05)), corner)
        column, row = dot(offset, right) / dot(right, right), dot(offset, down) / dot(down, down)
        box[0], box[1] = minimum(box[0], column), minimum(box[1], row - 1)
        box[2], box[3] = maximum(box[2], column), maximum(box[3], row + 1)


@inline
def _dress(body: Any, values: Any, view: Any, lamps: Any, look: Any) -> None:
    shape, metal = minimum(maximum(int(values[1]), 0), CUBE), int(values[4] > 0)
    radius = _LARGE if values[2] > 0 else _SMALL
    color, centre = _COLORS[int(values[3]) % len(_COLORS)], (values[6], values[7], radius)
    body.kind, body.metal, body.radius = shape, metal, radius
    body.bound = radius * (1.05 if shape == SPHERE else 1.7 if shape == CUBE else 1.45) + 0.02
    body.swell = look.shadow_swell[shape]
    body.cos, body.sin = math.cos(math.radians(values[5])), math.sin(math.radians(values[5]))
    _put(body.centre, centre)
    _put(body.color, along(color, (1.0, 1.0, 1.0), float(look.albedo_floor)))
    offset = minus(centre, triple(view.eye))
    body.pixel = view.pixel * math.sqrt(dot(offset, offset)) / _REST

    light, lit = (0.0, 0.0, 0.0), (0.0, 0.0, 0.0)
    for index in range(LAMPS):
        ray, strength, _ = towards(lamps[index], centre)
        light = along(light, triple(lamps[index].power), strength)
        lit = along(lit, ray, strength * lamps[index].power[1])
        if index == _KEY:
            body.key[0], body.key[1] = ray[0], ray[1]
        _bound(body.boxes[index], body, view, lamps[index], view.pixel * look.shadow_blur, True)
    _bound(body.boxes[LAMPS], body, view, lamps[0], 1.5 * body.pixel, False)
    shown = color[0] * light[0], color[1] * light[1], color[2] * light[2]
    gain, white = float(look.mirrored_gain[metal]), float(look.mirrored_white[metal])
    _put(body.mirrored, along(scaled(shown, gain), light, white))
    _put(body.bounce, scaled(shown, float(look.bleed[metal])))
    side = look.bleed_side[metal] / (0.3 * light[1] + 1e-6)
    _put(body.lit, (lit[0] * side, lit[1] * side, look.bleed_near[metal] * radius))
    body.shade[0], body.shade[1] = look.occlusion[2 * metal], look.occlusion[2 * metal + 1] * radius
    size = 1.0 if shape == SPHERE else look.bulk[shape - 1]
    body.area, body.bulk = size * radius * radius, size * radius * radius * radius
    body.influence = (body.bulk / FAINTEST_BOUNCE) ** (2 / 3)
    body.softness = look.softness[shape] * radius * radius


@inline
def _farness(values: Any, eye: Vector) -> float:
    """The power distance, by which any two objects that stand apart can be painted in order."""
    radius = _LARGE if values[2] > 0 else _SMALL
    x, y = values[6] - eye[0], values[7] - eye[1]
    return x * x + y * y - radius * radius


@inline
def set_stage(objects: Any, world: Any, size: tuple[int, int], stage: Any) -> None:
    """Fill one window's records.

    Args:
        objects: Rows of present, shape, size, color, material, rotation, x and y.
        world: The camera's position, then each lamp's offset from its place at rest.
    """
    view, lamps, bodies, look = stage
    eye = float(world[0]), float(world[1]), float(world[2])
    _aim(view, eye, size[0], size[1])
    _light(view, lamps, look, world)
    view.count = 0
    for slot in range(len(objects)):
        if objects[slot, 0] > 0:
            own, rank = _farness(objects[slot], eye), 0
            for other in range(len(objects)):
                theirs = _farness(objects[other], eye)
                if objects[other, 0] > 0 and (theirs > own or (theirs == own and other < slot)):
                    rank += 1
            _dress(bodies[rank], objects[slot], view, lamps, look)
            view.count += 1
