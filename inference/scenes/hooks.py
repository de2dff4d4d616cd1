"""A program's prior and likelihood, lowered into the functions that the kernels call.

Each function here returns a :class:`Hook`, or raises ``NotLowerable``.
"""

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba import types
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from inference.scenes.kernels.native import HOOKS
from inference.scenes.kernels.state import SCALE, SITES, X, Y
from programs.columns import Columns
from programs.densities import log_density
from programs.likelihoods import Given, Likelihood
from programs.lowering.symbols import Code, Symbol
from programs.lowering.tracing import Tracer, discrete, lower
from programs.prior import Prior
from programs.sites import Layout
from programs.vectorized import Vectorized
from renderers import caching, lanes
from renderers.batching import map_leaves
from renderers.record import Record

#: What a hook's source may use.
NAMES = {"math": math, "LANES": lanes.LANES} | {
    name: getattr(lanes, name)
    for name in ("where", "floor", "gather", "ramp", "load", "store", "total")
}
IMPOSSIBLE = -1e9  #: a pixel's least log density, so that a chain can leave an impossible scene
_FAR = math.sqrt(-IMPOSSIBLE)
_KINDS = {"d": types.float64, "f": types.float32, "i": types.int64}


@dataclass(frozen=True)
class Hook:
    """The source of a function called ``hook``, and the numbers that it reads."""

    name: str
    source: str
    constants: np.ndarray

    @property
    def address(self) -> int:
        return _compiled(self.name, self.source).address


@cache
def _compiled(name: str, source: str) -> Any:
    kinds = [types.CPointer(_KINDS[c]) if c in _KINDS else types.int64 for c in f"nd{HOOKS[name]}"]
    function = caching.module(source, caching.fingerprint(), **NAMES)["hook"]
    options = {"error_model": "numpy", "fastmath": {"contract", "arcp", "nsz"}, "_nrt": False}
    return numba.cfunc(types.float64(*kinds), cache=True, **options)(function)


def hook(name: str, template: str, constants: Any, **parts: Any) -> Hook:
    """``template`` with each ``{part}`` filled in. A list is lines, at the indent of its place."""
    lines = []
    for line in textwrap.dedent(template).strip().splitlines():
        part = parts.get(line.strip().strip("{}"))
        indent = line[: len(line) - len(line.lstrip())]
        lines += [indent + each for each in part] if type(part) is list else [line.format(**parts)]
    return Hook(name, "\n".join(lines) + "\n", np.array([*constants, 0.0]))


def record(
    tracer: Tracer, layout: Layout, columns: Columns, row: Tensor, source: str = "{}"
) -> Record:
    """One row's sites as inputs. ``source`` is the code for the number at an index of the row."""
    symbols = [
        discrete(source.format(SITES + column), columns.options.get(column) or ())
        for column in range(layout.width)
    ]
    example = layout.unpack(row)
    sites = {site.name: tracer.input(example[site.name], symbols[site.columns]) for site in layout}
    return Record(sites, layout.labels)


def object_of(tracer: Tracer, prior: Prior, row: int, source: str) -> Record:
    return record(tracer, prior.each.layout, prior.columns, prior.survey[row], source)


def world_of(tracer: Tracer, prior: Prior, row: int) -> list[Record]:
    """The world, as the last argument of a user's function: a list, which is empty with no
    world."""
    parts = prior.world.layout, prior.world_columns, prior.survey_worlds[row], "world[{}]"
    return [record(tracer, *parts)] * prior.has_world


class _Density(Messenger):
    """Feeds a program its sites, and sums their log densities."""

    def __init__(self, sites: Record) -> None:
        super().__init__()
        self.sites, self.total = sites, torch.zeros(())

    def _process_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "sample":
            message["stop"] = True
            if message["name"] in self.sites and not site_is_subsample(message):
                value = message["value"] = self.sites[message["name"]].clone()
                self.total = self.total + log_density(message["fn"], value, masked=False)[0].sum()


def _scalar(name: str, function: Callable[[Tracer, int], Any], arguments: str) -> Hook:
    code = lower(lambda tracer, row: tracer.symbols(function(tracer, row)).ravel().tolist())
    ending = [f"row[{at}] = {value}" for at, value in zip((X, Y), code.outputs)] * (
        name == "locate"
    )
    template = """
        def hook(address, constants, {arguments}):
            {body}
            return {result}
    """
    parts = {"arguments": arguments, "body": code.uniform + ending, "result": code.outputs[0]}
    return hook(name, template, code.constants, **parts)


def log_density_of(program: Vectorized, sites: Record, arguments: Sequence[Record]) -> Tensor:
    with _Density(sites) as density:
        program.fn(*arguments)
    return density.total


def _on_one_row(function: Any, *arguments: Record) -> Any:
    if getattr(function, "batched", False):
        return function(*map_leaves(lambda value: value[None], arguments))
    return function(*arguments)


def log_each(prior: Prior) -> Hook:
    def density(tracer: Tracer, row: int) -> Tensor:
        sites = object_of(tracer, prior, row, "row[{}]")
        return log_density_of(prior.each, sites, world_of(tracer, prior, row))

    return _scalar("log_each", density, "row, world")


def log_world(prior: Prior) -> Hook:
    def density(tracer: Tracer, row: int) -> Tensor:
        return log_density_of(prior.world, (*world_of(tracer, prior, row), Record({}))[0], [])

    return _scalar("log_world", density, "row, world")


def log_pair(prior: Prior, interaction: Callable[..., Any]) -> Hook:
    def potential(tracer: Tracer, row: int) -> Tensor:
        lower_one = object_of(tracer, prior, row, "lower[{}]")
        return _on_one_row(interaction, lower_one, object_of(tracer, prior, row + 2, "upper[{}]"))

    return _scalar("log_pair", potential, "lower, upper")


def locate(prior: Prior, function: Callable[..., Any] | None) -> Hook:
    def place(tracer: Tracer, row: int) -> Tensor:
        arguments = object_of(tracer, prior, row, "row[{}]"), *world_of(tracer, prior, row)
        found = _on_one_row(function, *arguments) if function else arguments[0].position
        return torch.stack([torch.as_tensor(part).double() for part in found])

    return _scalar("locate", place, "row, world")


def pixels(tracer: Tracer, example: Tensor, name: str) -> Tensor:
    """An input whose last element is the pixel in hand. A result that reads any other differs
    between the two examples, which have other shapes, and so is not lowered."""
    others = [Symbol("pixel", f"other_{name}")] * (example.numel() - 1)
    return tracer.input(example, [*others, Symbol("pixel", name)])


class Pixels(NamedTuple):
    """What an image is like, beside its values."""

    step: float  #: the quantisation at which some of its pixels are censored, or 0
    full: float  #: the value at which some are saturated, or infinity
    planes: tuple[str, ...]  #: the fields of ``Given`` that follow its own planes
    flat: bool = False  #: whether most pixels equal their neighbours, so that no noise is clipped


def _per_pixel(prior: Prior, channels: int, kind: Pixels, method: Callable[..., Any]) -> list[Code]:
    """A likelihood's method for a pixel that is not censored, and then for any pixel."""

    def traced(after: Code | None) -> Code:
        def function(tracer: Tracer, row: int) -> list[Any]:
            ones = torch.ones(1, 1 + row * (channels - 1), 1 + row, 1 + 2 * row)
            scale = tracer.input(torch.ones(1, 1, 1, 1), Symbol("input", f"world[{SCALE}]", ()))
            worlds = map_leaves(lambda value: value[None], world_of(tracer, prior, row))
            observed = pixels(tracer, ones * row, "observed")
            mean, censored = pixels(tracer, ones / 2, "mean"), after is not None
            planes = {name: pixels(tracer, ones, name) for name in kind.planes}
            given = Given(scale, kind.step * censored, (*worlds, None)[0], censored, **planes)
            return [tracer.symbols(result).flat[-1] for result in method(observed, mean, given)]

        return lower(function, after)

    plain = traced(None)
    return [plain, traced(plain)] if kind.step or kind.full < math.inf else [plain]


def _branches(codes: list[Code], kind: Pixels, results: str) -> dict[str, Any]:
    """Censoring is costly, so a strip with no such pixel is spared it."""
    bodies = [[*code.varying, f"{results} = {', '.join(code.outputs)}"] for code in codes]
    body = bodies[0]
    if len(codes) > 1:
        plain, clipped = ([f"    {line}" for line in lines] for lines in bodies)
        test = (
            f"abs(observed - 0.5) > {0.5 - kind.step / 2}"
            if kind.step
            else f"{kind.full} <= observed"
        )
        body = [f"if {test}:", *clipped, "else:", *plain]
    size = "window[8] * window[9] * window[10]"
    loads = [f"{n} = load(image, at + {k} * {size})" for k, n in enumerate(kind.planes, 1)]
    return {"uniform": [line for code in codes for line in code.uniform], "body": loads + body}


def score(prior: Prior, likelihood: Likelihood, channels: int, kind: Pixels) -> Hook:
    def log_prob(*arguments: Any) -> list[Tensor]:
        return [likelihood.log_prob(*arguments).clamp(min=IMPOSSIBLE)]

    template = """
        def hook(address, constants, world, image, new, old, window, changed):
            {uniform}
            left, right, height, stride, result = window[0], window[2], window[8], window[9], 0.0
            strip, held = ramp() * 0.0, 0
            for channel in range(window[10]):
                for y in range(channel * height + window[1], channel * height + window[3]):
                    for x in range(left, right, LANES):
                        at = y * stride + x
                        observed, after, before = load(image, at), load(new, at), load(old, at)
                        counted = where(ramp() < right - x, observed == observed, 0.0)
                        if changed:
                            counted = where(after != before, counted, 0.0)
                        if counted:
                            terms, mean = ramp() * 0.0, before
                            for _ in range(1 + changed):
                                {body}
                                terms, mean = value - terms, after
                            strip, held = strip + where(counted, terms, 0.0), held + 1
                            if held == 32:  # float32 would lose a longer sum
                                result, strip, held = result + total(strip), ramp() * 0.0, 0
            return result + total(strip)
    """
    codes = _per_pixel(prior, channels, kind, log_prob)
    return hook("score", template, codes[-1].constants, **_branches(codes, kind, "value"))


def pulls(likelihood: Likelihood, name: str, flat: bool = False) -> Callable[..., list[Tensor]]:
    """What the hook "pull" or "deviate" writes, as a function of the likelihood's arguments."""

    def deviate(observed: Tensor, mean: Tensor, given: Given) -> list[Tensor]:
        kind = Likelihood if flat else type(likelihood)
        score = kind.residual(likelihood, observed, mean, given).clamp(-_FAR, _FAR)
        if likelihood.tolerance:
            gap = observed - likelihood.to_pixels(mean, given)
            score = score.where(gap.abs() > likelihood.tolerance / 4, 0.0)
        return [score] * 2

    return (
        deviate if name == "deviate" else lambda *a: [likelihood.slope(*a), likelihood.weight(*a)]
    )


def pull(name: str, prior: Prior, likelihood: Likelihood, channels: int, kind: Pixels) -> Hook:
    template = """
        def hook(address, constants, world, image, frame, slopes, weights, window):
            {uniform}
            height, stride = window[8], window[9]
            for channel in range(window[10]):
                for y in range(channel * height + window[1], channel * height + window[3]):
                    for at in range(y * stride + window[0], y * stride + window[2], LANES):
                        observed, mean = load(image, at), load(frame, at)
                        {body}
                        usable = (observed == observed) * (abs(slope) + weight < math.inf)
                        store(slopes, at, where(usable, slope, 0.0))
                        store(weights, at, where(usable, weight, 0.0))
            return 0.0
    """
    codes = _per_pixel(prior, channels, kind, pulls(likelihood, name, kind.flat))
    return hook(name, template, codes[-1].constants, **_branches(codes, kind, "slope, weight"))
