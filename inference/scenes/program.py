"""A scene as the kernels take it: compiled where it can be, and called back where not."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from inference.scenes import coordinates, hooks
from inference.scenes.hooks import Hook
from inference.scenes.kernels.state import DERIVED, DIRECT, SOLVED
from inference.scenes.painters import PAINTERS
from programs.context import seeded
from programs.likelihoods import Given
from programs.lowering.symbols import NotLowerable
from programs.scene import Scene

_CPU = torch.device("cpu")
#: Rough costs in microseconds, by which effort is shared out. They are not timed, so that a seed
#: gives one answer: a compiled move and each value in its window; a call to Pillow, NumPy or torch.
_MOVE, _VALUE, _PILLOW, _NUMPY, _TORCH = 0.4, 0.0012, 16.0, 100.0, 250.0
_LINES = 75
_compiled: "WeakKeyDictionary[Scene, Program]" = WeakKeyDictionary()


class Program:
    """What is known of a scene with a size, before any image."""

    def __init__(self, scene: Scene, like: Scene) -> None:
        self._like = like.prior(_CPU)
        prior, renderer = self.prior, self.renderer = scene.prior(_CPU), scene.windowed
        self.likelihood, self.channels = scene.likelihood, scene.shape[0]
        self.placement = DERIVED if not prior.location else SOLVED if prior.projects else DIRECT
        self.hooks: dict[str, Hook] = {}
        #: For each part that is called back, why.
        self.reasons: dict[str, str] = {}
        self._by_kind: dict[hooks.Pixels, dict[str, Hook]] = {}
        self.witness = self._witness()
        self.hooks |= self._lower("each", lambda: [hooks.log_each(prior)])
        self.hooks |= self._lower("world", lambda: [hooks.log_world(prior)])
        if pair := scene.interaction:
            self.hooks |= self._lower("interaction", lambda: [hooks.log_pair(prior, pair)])
        if self.placement != DIRECT:
            self.hooks |= self._lower("locate", lambda: [hooks.locate(prior, scene.locate)])
        if painter := PAINTERS.get(renderer.painter):
            self.hooks |= self._lower("renderer", lambda: painter(prior, renderer).values())
        else:
            self.reasons["renderer"] = f"{type(scene.renderer).__name__} runs in Python"

    @staticmethod
    def of(scene: Scene, like: Scene | None = None) -> "Program":
        """It is kept with the scene, until a function that it lowered gives another answer.

        Its objects' coordinates may be those of another scene, ``like`` it but with a smaller
        world.
        """
        program = _compiled.get(scene)
        if program is not None and not np.array_equal(program.witness, program._witness(), True):
            scene.forget()
            program = None
        _compiled[scene] = program or Program(scene, like or scene)
        return _compiled[scene]

    def _witness(self) -> np.ndarray:
        """A few values of the user's functions, which may read variables that have since
        changed."""
        prior, renderer = self.prior, self.renderer
        objects, worlds = prior.survey[:4], prior.survey_worlds[:1]
        first = prior.each.layout.unpack(objects[0])
        shared = [prior.world.layout.unpack(worlds[0])] * prior.has_world
        ones = torch.ones(1, self.channels, 1, 1)
        values = [hooks.log_density_of(prior.each, first, shared)]
        values += [hooks.log_density_of(prior.world, each, []) for each in shared]
        if prior.interaction:
            values += [prior.interaction(prior.survey[:64], prior.survey[64:128])]
        if prior.projects:
            values += [prior.locate(objects[:1], worlds)]
        if renderer.painter == "field":
            offsets = (
                torch.linspace(-0.7, 0.6, 9) ** 3
                * 2
                * min(int(reach := renderer.reach_of(first, *shared)), 32)
            )
            values += [reach]
            values += renderer.layer(offsets, offsets, first, *shared)
        with suppress(RuntimeError, ValueError):  # one that needs the whole frame is not lowered
            given = Given(ones[:, :1], 0.0, prior.world_record(worlds))
            values += [self.likelihood.log_prob(ones, ones / 2, given)]
        return np.concatenate([value.numpy(force=True).ravel() for value in values])

    def _lower(self, part: str, lower: Callable[[], Any]) -> dict[str, Hook]:
        try:
            return {each.name: each for each in lower()}
        except NotLowerable as error:
            self.reasons[part] = str(error)
            return {}

    def hooks_at(self, kind: hooks.Pixels) -> dict[str, Hook]:
        """Every compiled hook, for images of this kind."""
        if kind not in self._by_kind:
            parts = self.prior, self.likelihood, self.channels, kind
            makers = hooks.score, partial(hooks.pull, "pull"), partial(hooks.pull, "deviate")
            self._by_kind[kind] = self._lower(
                "likelihood", lambda: [make(*parts) for make in makers]
            )
        return self.hooks | self._by_kind[kind]

    @property
    def path(self) -> str:
        called = "; ".join(f"{part}, since {why}" for part, why in self.reasons.items())
        return f"compiled moves, which call back {called}" if called else "compiled"

    @cached_property
    def coordinates(self) -> coordinates.Coordinates:
        with seeded(0, _CPU):
            return coordinates.of_objects(self._like)

    @cached_property
    def world_axes(self) -> np.recarray:
        return coordinates.of_world(self.prior)

    @cached_property
    def halo(self) -> int:
        """How far from its place an object may draw, where the frame is cut into tiles. A Field
        says so, and for any other it is half as much again as the most that the prior's draws
        do."""
        prior = self.prior
        if (
            self.renderer.painter == "field"
            and self.placement == DIRECT
            and not callable(self.renderer.reach)
        ):
            return math.ceil(self.renderer.reach) + 1
        boxes = prior.boxes.view(-1, 2, 2)
        reach = (
            (boxes - prior.locate(prior.survey, prior.survey_worlds)[:, None]).abs().amax((1, 2))
        )
        return math.ceil(1.5 * reach.where((boxes[:, 1] > boxes[:, 0]).all(1), 1.0).max())

    @cached_property
    def window(self) -> float:
        """The pixels in a typical object's box."""
        sides = self.prior.boxes[:, 2:] - self.prior.boxes[:, :2]
        return float(
            sides.clamp(min=1).minimum(torch.tensor(self.prior.size)).prod(1).float().mean()
        )

    @cached_property
    def _length(self) -> float:
        """Of the code for one pixel, relative to a Gaussian spot's under Poisson noise."""
        found = self.hooks_at(hooks.Pixels(0.0, math.inf, ()))
        lines = [found[name].source.count("\n") for name in ("paint", "score") if name in found]
        return max(sum(lines) / _LINES, 1) if self.renderer.painter == "field" else 1.0

    def cost(self, pixels: float) -> float:
        """Microseconds for one move whose window has this many pixels."""
        per_pixel = _VALUE * self.channels * (1 if self.renderer.additive else 2) * self._length
        calls = _TORCH * len(self.reasons.keys() - {"renderer", "world"})
        if "renderer" in self.reasons and self.draws:
            calls += _PILLOW
        elif "renderer" in self.reasons:
            calls += _NUMPY if self.renderer.takes_arrays else _TORCH
            per_pixel = self.renderer.pixel_cost / 1000
        return _MOVE + calls + per_pixel * pixels

    @property
    def draws(self) -> bool:
        return self.renderer.painter in ("canvas", "stamps")
