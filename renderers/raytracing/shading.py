"""The colour of a ray: direct light from four lamps, and closed forms for the light that bounces.

A ``stage`` is one scene's ``(view, lamps, bodies, look)``: see the records in :mod:`studio`.
"""

import math
from typing import Any

from renderers.raytracing.solids import blocked, meet_floor, miss, sideways, surface, uphill
from renderers.raytracing.studio import FAINTEST_BOUNCE, LAMPS, UPHILL
from renderers.raytracing.vectors import (
    Value,
    Vector,
    along,
    anywhere,
    dot,
    ease,
    inline,
    maximum,
    minimum,
    minus,
    saturate,
    scaled,
    triple,
    unit,
)

_ALBEDO = 0.8 / math.pi  # the floor's radiance for unit irradiance


@inline
def towards(lamp: Any, point: Vector) -> tuple[Vector, Value, Value]:
    """The direction to a lamp, its irradiance per unit power, and its angular half-width."""
    offset = minus(triple(lamp.position), point)
    nearness = 1 / math.sqrt(dot(offset, offset))
    ray = scaled(offset, nearness)
    return (
        ray,
        maximum(dot(ray, triple(lamp.axis)), 0.0) * nearness * nearness,
        lamp.reach * nearness,
    )


@inline
def _touches(box: Any, tile: tuple[int, int, int]) -> bool:
    x, y, side = tile
    return (x + side > box[0]) & (x < box[2]) & (y + side > box[1]) & (y < box[3])


@inline
def _floor(point: Vector, tile: Any, blur: Value, stage: Any) -> Vector:
    """The floor's radiance. Only shadows whose boxes touch the tile (x, y, side) are traced."""
    view, lamps, bodies, look = stage
    height = maximum(point[2], 0.0)
    low, root, terms = (
        minimum(height, 2.0),
        math.sqrt(minimum(height, 2.0) + 0.01) - 0.1,
        look.floor_slope,
    )
    slope = root * (terms[0] + low * terms[1]) + low * (terms[2] + low * terms[3]) + height - low
    upright = 1 / math.sqrt(1 + slope * slope)
    normal = -UPHILL[0] * slope * upright, -UPHILL[1] * slope * upright, upright

    # Light from the wall: a smooth field, times how brightly these lamps light the wall.
    u, v, terms = (
        minimum(maximum(0.1 * uphill(point), -1.0), 1.5),
        0.1 * sideways(point),
        look.wall_light,
    )
    field = terms[0] + u * (terms[1] + u * (terms[2] + u * terms[3])) + terms[4] * (1 - upright)
    field *= 1 + v * (terms[5] + terms[6] * u + view.tilt)
    field /= 1 + v * v * abs(terms[7] + terms[8] * u * u) + abs(terms[9]) * height
    light = scaled(triple(view.glow), maximum(field, 0.0))

    for index in range(LAMPS):
        lamp = lamps[index]
        ray, strength, spread = towards(lamp, point)
        strength *= maximum(dot(ray, normal), 0.0) * _ALBEDO
        for slot in range(view.count):
            if _touches(bodies[slot].boxes[index], tile):
                strength *= 1 - blocked(bodies[slot], point, ray, spread, blur)
        light = along(light, triple(lamp.power), strength)

    for slot in range(view.count):  # each object bounces its colour, most of all on its lit side
        body = bodies[slot]
        x, y = point[0] - body.centre[0], point[1] - body.centre[1]
        squared = x * x + y * y + body.softness
        if anywhere(squared < body.influence):
            nearness = 1 / math.sqrt(squared)
            share = maximum(body.bulk * nearness * nearness * nearness - FAINTEST_BOUNCE, 0.0)
            lit = share * (1 + (x * body.lit[0] + y * body.lit[1] + body.lit[2]) * nearness)
            red, green, blue = along(light, triple(body.bounce), lit)
            shade = share * (body.shade[0] + body.shade[1] * nearness)
            light = red - shade, green - shade, blue - shade
    return light


@inline
def _lobe(cos: Value, width: Value) -> Value:
    """The GGX distribution, for a squared roughness ``width``."""
    depth = cos * cos * (width - 1) + 1
    return width / (math.pi * depth * depth)


@inline
def _mirror(slot: int, point: Vector, ray: Vector, blur: Value, stage: Any) -> Vector:
    """What a reflected ray sees: the floor with its shadows, and the other objects."""
    view, _, bodies, look = stage
    # The sky is black. It starts just below the level in front, and above the wall behind.
    climb, terms = uphill(ray), look.horizon
    horizon = terms[0] * point[2] * minimum(climb, 0.0) + terms[1] * maximum(climb - terms[2], 0.0)
    inside = ease((horizon - ray[2]) / (0.02 + terms[3] * blur))
    seen = scaled(ray, 0.0)
    if anywhere(inside > 0.0):
        lowered = unit((ray[0], ray[1], minimum(ray[2], horizon - 0.05 - terms[4] * blur)))
        target = meet_floor(point, lowered)
        width = 0.03 + blur * minimum(dot(minus(target, point), lowered), 3.0)
        everywhere = -(2**20), -(2**20), 2**21
        seen = scaled(_floor(target, everywhere, width, stage), inside)
    for other in range(view.count):
        if other != slot:
            body = bodies[other]
            share = blocked(body, point, ray, blur, 0.0 * blur + 0.02)
            if anywhere(share > 0.0):
                facing = 1 - look.mirrored_side * (ray[0] * body.key[0] + ray[1] * body.key[1])
                seen = along(seen, minus(scaled(triple(body.mirrored), facing), seen), share)
    return seen


@inline
def _solid(slot: int, nearest: Vector, ray: Vector, stage: Any) -> Vector:
    """The radiance of one object."""
    view, lamps, bodies, look = stage
    body = bodies[slot]
    distance, normal, bend = surface(body, nearest, ray, body.pixel * look.edge_blur)
    x, y, z = along(along(triple(body.centre), nearest, 1.0), ray, distance)
    point, facing = (x, y, maximum(z, 0.002)), saturate(-dot(normal, ray))
    grazing = (1 - facing) * (1 - facing)
    smear = bend * body.pixel  # how far the normal turns within a pixel
    tinted, white = scaled(normal, 0.0), scaled(normal, 0.0)
    ground = scaled(normal, 0.0)  # the radiance of the floor that this point faces
    mirrored = along(ray, normal, 2 * facing)
    outward = mirrored if body.metal else normal
    bounce = look.metal_bounce if body.metal else look.rubber_bounce
    low = 1 - 0.5 * z / body.radius

    for index in range(LAMPS):
        lamp = lamps[index]
        light, strength, spread = towards(lamp, point)
        away = -(outward[0] * light[0] + outward[1] * light[1])
        own_shadow = ease(away + bounce[0]) * (bounce[1] + bounce[2] * low)
        lit_floor = (1 - own_shadow - bounce[3] * away) * strength * light[2] * _ALBEDO
        ground = along(ground, triple(lamp.power), lit_floor)
        cos = dot(normal, light)
        edge = spread * look.terminator
        cos = maximum(cos, 0.0) + maximum(edge - abs(cos), 0.0) * maximum(edge - abs(cos), 0.0) / (
            4 * edge
        )
        if not anywhere(cos > 0.0):
            continue
        for other in range(view.count):
            if other != slot:
                strength *= 1 - blocked(bodies[other], point, light, spread, 0.0 * spread + 0.03)
        half = saturate(dot(normal, unit(minus(light, ray))))
        shine = strength * cos / ((cos + 0.02) * (4 * facing + abs(look.masking)))
        if body.metal:
            sharp, rough = look.sharp_lobe, look.rough_lobe
            width = sharp[1] * sharp[1] * spread * spread + sharp[2] * sharp[2] * smear * smear
            gloss = sharp[0] * _lobe(half, width + 1e-4)
            gloss += rough[0] * _lobe(half, rough[1] * rough[1] + width)
            tinted = along(tinted, triple(lamp.power), gloss * shine)
        else:
            terms = look.rubber_gloss
            gloss = (terms[0] + terms[1] * grazing * grazing) * _lobe(half, terms[2] * terms[2])
            white = along(white, triple(lamp.power), gloss * shine)
            matte = (
                look.rubber_matte[0] + grazing * look.rubber_matte[1] + cos * look.rubber_matte[2]
            )
            tinted = along(tinted, triple(lamp.power), strength * cos * matte / math.pi)

    down = ease((bounce[4] - outward[2] + bounce[5] * uphill(outward)) / bounce[6])
    around = scaled(ground, bounce[7] * down)
    around = along(around, triple(view.glow), bounce[8] + bounce[9] * uphill(outward))
    for other in range(view.count):  # a neighbour hides some floor, and shows its own colour
        if other != slot:
            offset = minus(triple(bodies[other].centre), point)
            nearness = 1 / math.sqrt(dot(offset, offset) + 0.01)
            cos = maximum(dot(offset, outward) * nearness, 0.0)
            share = saturate(bodies[other].area * nearness * nearness * cos * bounce[10])
            around = along(around, minus(triple(bodies[other].mirrored), around), share)
    tinted = along(tinted, around, 1.0)
    if body.metal:
        blur = look.mirror[1] + look.mirror[2] * smear
        seen = _mirror(slot, point, mirrored, abs(blur), stage)
        tinted = along(tinted, seen, look.mirror[0] + look.mirror[3] * grazing)
    else:
        terms = look.rubber_sheen
        white = along(white, around, terms[0] + terms[1] * grazing * grazing)
        white = along(white, ground, terms[2] * grazing * saturate(0.5 - mirrored[2]))
    red, green, blue = triple(body.color)
    return tinted[0] * red + white[0], tinted[1] * green + white[1], tinted[2] * blue + white[2]


@inline
def _encode(radiance: Value) -> Value:
    """The sRGB curve, to within 0.4 of an 8-bit step."""
    x = math.sqrt(saturate(radiance) + 0.00744774)
    return 0.0869134 + x * (0.9029368 + x * (0.1303726 - 0.11042 * x)) - 0.0144368 / x


@inline
def _display(light: Vector) -> Vector:
    return _encode(light[0]), _encode(light[1]), _encode(light[2])


@inline
def trace(x: Value, y: Value, tile: Any, stage: Any) -> Vector:
    """The sRGB colour at (x, y) in the frame, which lies in the tile (left, top, side)."""
    view, _, bodies, look = stage
    eye = triple(view.eye)
    ray = unit(along(along(triple(view.corner), triple(view.right), x), triple(view.down), y))
    blur = 0.0 * x + view.pixel * look.shadow_blur
    color = _display(_floor(meet_floor(eye, ray), tile, blur, stage))
    for slot in range(view.count):  # from the back to the front
        body = bodies[slot]
        if _touches(body.boxes[LAMPS], tile):
            offset = minus(eye, triple(body.centre))
            nearest = along(offset, ray, -dot(offset, ray))
            depth = -miss(body, nearest, ray, True) / body.pixel
            cover = ease((depth + look.outline[0]) / look.outline[1])
            if anywhere(cover > 0.0):
                own = _display(_solid(slot, nearest, ray, stage))
                color = along(color, minus(own, color), cover)
    return color
