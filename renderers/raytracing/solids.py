"""Rays against CLEVR's rounded solids and its curved floor.

One quantity, the signed distance by which a line misses a solid, gives antialiased outlines, soft
shadows and blurred reflections. It also makes every pixel continuous in the scene.
"""

import math
from typing import Any

from renderers.raytracing.studio import CYLINDER, FLOOR, SPHERE, UPHILL
from renderers.raytracing.vectors import (
    Value,
    Vector,
    along,
    anywhere,
    copysign,
    dot,
    ease,
    inline,
    maximum,
    minimum,
    minus,
    saturate,
    triple,
    turned,
    unit,
)

_RIM, _EDGE = 0.0525, 0.185  # the rounding of a cylinder and of a cube, in radii


@inline
def _miss_cylinder(point: Vector, ray: Vector, radius: float) -> Value:
    """Seen along the ray, a cylinder is a rectangle with half an ellipse at each end."""
    core = radius * (1 - _RIM)
    level = math.sqrt(ray[0] * ray[0] + ray[1] * ray[1] + 1e-8)
    across = abs(point[0] * ray[1] - point[1] * ray[0]) / level
    above, minor = abs(point[2]) / level - core * level, core * abs(ray[2]) + 1e-3
    u, v = across / core + 1e-4, maximum(above, 0.0) / minor
    size = math.sqrt(u * u + v * v)
    ellipse = size * (size - 1) * minor / math.sqrt(u * u * minor * minor / (core * core) + v * v)
    return maximum(ellipse, maximum(across - core, above - minor)) - radius * _RIM


@inline
def _corner(a: Value, b: Value, cos: Value) -> Value:
    """The distance to a wedge, from those to its sides, whose normals meet at this cosine."""
    far, near = maximum(a, b), minimum(a, b)
    past = maximum(near - far * cos, 0.0) * (far > 0.0)
    return copysign(math.sqrt(far * far + past * past / (1.0001 - cos * cos)), far)


@inline
def _miss_cube(point: Vector, ray: Vector, radius: float, rounded: bool) -> Value:
    """Seen along the ray, a cube is a hexagon with a pair of sides for each axis."""
    (x, y, z), (a, b, c), core = point, ray, radius * (1 - _EDGE)
    mx, my, mz = y * c - z * b, z * a - x * c, x * b - y * a
    ia, ib = 1 / math.sqrt(1.00001 - a * a), 1 / math.sqrt(1.00001 - b * b)
    ic = 1 / math.sqrt(1.00001 - c * c)
    p = (abs(mx) - core * (abs(b) + abs(c))) * ia
    q = (abs(my) - core * (abs(a) + abs(c))) * ib
    r = (abs(mz) - core * (abs(a) + abs(b))) * ic
    if not rounded:
        return maximum(maximum(p, q), r) - radius * _EDGE
    a, b, c = a * copysign(ia, mx), b * copysign(ib, my), c * copysign(ic, mz)
    corners = maximum(_corner(p, q, -a * b), _corner(p, r, -a * c))
    return maximum(corners, _corner(q, r, -b * c)) - radius * _EDGE


@inline
def miss(body: Any, nearest: Vector, ray: Vector, rounded: bool) -> Value:
    """How far a line passes outside a solid. ``nearest`` is its closest point, from the centre."""
    if body.kind == SPHERE:
        return math.sqrt(dot(nearest, nearest)) - body.radius
    if body.kind == CYLINDER:
        return _miss_cylinder(nearest, ray, body.radius)
    nearest, ray = turned(nearest, body.cos, -body.sin), turned(ray, body.cos, -body.sin)
    return _miss_cube(nearest, ray, body.radius, rounded)


@inline
def blocked(body: Any, start: Vector, ray: Vector, spread: Value, blur: Value) -> Value:
    """The share of a beam that a solid stops. Its half-width is ``blur + spread * distance``."""
    offset = minus(start, triple(body.centre))
    ahead = -dot(offset, ray)
    nearest = along(offset, ray, ahead)
    bound = body.bound + blur + spread * (maximum(ahead, 0.0) + body.bound)
    if not anywhere((dot(nearest, nearest) < bound * bound) * (ahead > 0.0)):
        return 0.0 * ahead
    distance = ahead
    if body.kind != SPHERE:  # the outline is the top's rim, or else the side
        side = -(offset[0] * ray[0] + offset[1] * ray[1]) / (1.0001 - ray[2] * ray[2])
        top = maximum(body.radius - offset[2], 0.0) / maximum(ray[2], 0.01)
        distance = minimum(minimum(side, top + 20 * maximum(0.1 - ray[2], 0.0)), ahead + body.bound)
    width = blur + spread * maximum(distance, 0.0)
    fade = saturate((bound * bound - dot(nearest, nearest)) * 20) * saturate(ahead * 8)
    return ease(body.swell - miss(body, nearest, ray, False) / width) * fade


@inline
def _enter_slab(x: Value, step: Value, radius: float) -> Value:
    return -(x * copysign(1.0, step) + radius) / (abs(step) + 1e-6)


@inline
def _beyond(x: Value, core: Value) -> Value:
    return x - minimum(maximum(x, -core), core)


@inline
def surface(body: Any, nearest: Vector, ray: Vector, blur: float) -> tuple[Value, Vector, Value]:
    """Where a ray meets a solid, as a distance from ``nearest``; the normal; and the curvature.

    A ray that just misses gets the outline's values. Edges are rounded by at least ``blur``.
    """
    radius = body.radius
    if body.kind == SPHERE:
        inside = radius * radius - dot(nearest, nearest)
        soft = 0.5 * (inside + math.sqrt(inside * inside + radius * radius * blur * blur))
        distance = -math.sqrt(soft + 1e-9)
        return distance, unit(along(nearest, ray, distance)), 0.0 * distance + 1 / radius
    nearest, ray = turned(nearest, body.cos, -body.sin), turned(ray, body.cos, -body.sin)
    if body.kind == CYLINDER:
        level = ray[0] * ray[0] + ray[1] * ray[1] + 1e-8
        sideways = nearest[0] * ray[1] - nearest[1] * ray[0]
        inside = radius * radius - sideways * sideways / level
        soft = 0.5 * (inside + math.sqrt(inside * inside + radius * radius * blur * blur))
        side = -(nearest[0] * ray[0] + nearest[1] * ray[1]) / level - math.sqrt(soft / level + 1e-9)
        rounding = radius * _RIM
    else:
        side = maximum(
            _enter_slab(nearest[0], ray[0], radius), _enter_slab(nearest[1], ray[1], radius)
        )
        rounding = radius * _EDGE
    distance = maximum(side, _enter_slab(nearest[2], ray[2], radius))
    rounding = math.sqrt(rounding * rounding + blur * blur)
    core, normal = radius - rounding, ray
    for _ in range(3):  # damped Newton steps from the sharp solid on to the rounded one
        x, y, z = along(nearest, ray, distance)
        if body.kind == CYLINDER:
            outside = maximum(1 - core / math.sqrt(x * x + y * y + 1e-9), 0.0)
            gap = x * outside, y * outside, _beyond(z, core)
        else:
            gap = _beyond(x, core), _beyond(y, core), _beyond(z, core)
        normal = unit(gap)
        facing = -dot(normal, ray)
        distance += (dot(gap, normal) - rounding) * facing / (facing * facing + 0.1)
    xx, yy, zz = normal[0] * normal[0], normal[1] * normal[1], normal[2] * normal[2]
    if body.kind == CYLINDER:
        bend = (1 - zz) / radius + saturate(8 * zz * (1 - zz)) / rounding
    else:
        bend = saturate(8 * (xx * yy + yy * zz + zz * xx)) / rounding
    return distance, turned(normal, body.cos, body.sin), bend


@inline
def uphill(point: Vector) -> Value:
    return UPHILL[0] * point[0] + UPHILL[1] * point[1]


@inline
def sideways(point: Vector) -> Value:
    return UPHILL[1] * point[0] - UPHILL[0] * point[1]


@inline
def meet_floor(start: Vector, ray: Vector) -> Vector:
    """The floor curves up into a wall, so a ray meets it at the first of its facets' planes."""
    position, climb = uphill(start), uphill(ray)
    distance = minimum(start[2] / maximum(-ray[2], 1e-6), 60.0)
    for knot, height, slope in FLOOR:
        if not anywhere(position + climb * distance > knot):
            break
        above = start[2] - height - slope * (position - knot)
        distance = minimum(distance, maximum(above, 0.0) / maximum(slope * climb - ray[2], 1e-6))
    return along(start, ray, distance)
