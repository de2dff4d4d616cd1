"""A scene whose parameters are one site of its world, so that inference can change them."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints, transform_to

from programs.parameters import supplied
from programs.scene import Scene
from renderers.windowed import Windowed

SITE = "parameters"


class _Flat(dist.Normal):
    """Its draws are close to one point, and its density is the same everywhere."""

    def log_prob(self, value: Tensor) -> Tensor:
        return value * 0


def names(scene: Scene) -> list[str]:
    return [name for name in scene.parameters if name not in scene.fixed]


def pack(scene: Scene, values: Mapping[str, Tensor] | None = None) -> np.ndarray:
    """The free parameters as one unconstrained vector, which is not finite if they break a
    bound."""
    parts = []
    for name in names(scene):
        constraint, value = scene.parameters[name].constraint, (values or scene.params)[name]
        parts.append(
            transform_to(constraint).inv(value).where(constraint.check(value).all(), torch.nan)
        )
    return np.concatenate([part.double().numpy().ravel() for part in parts])


def unbounded(scene: Scene) -> np.ndarray:
    """Which of its elements are a parameter's own value."""
    each = [scene.parameters[name] for name in names(scene)]
    return np.repeat(
        [p.constraint is constraints.real for p in each], [p.unconstrained.numel() for p in each]
    )


def _places(scene: Scene) -> dict[str, tuple[slice, torch.Size]]:
    places, start = {}, 0
    for name in names(scene):
        shape = scene.parameters[name].unconstrained.shape
        places[name], start = (slice(start, start + shape.numel()), shape), start + shape.numel()
    return places


def unpack(scene: Scene, free: Tensor) -> dict[str, Tensor]:
    parts = {name: free[at].reshape(shape) for name, (at, shape) in _places(scene).items()}
    return {name: scene.parameters[name].constrained(part) for name, part in parts.items()}


def lift(scene: Scene) -> Scene:
    """An interaction does not see the world, so any parameter keeps its value there."""
    places, start = _places(scene), torch.from_numpy(pack(scene)).float()

    def value(name: str, free: Any) -> Tensor:
        if name not in places:
            return scene.parameters[name].value
        at, shape = places[name]
        return scene.parameters[name].constrained(torch.as_tensor(free)[at].reshape(shape))

    def wrap(function: Any, always: bool = False) -> Any:
        """It takes the world last. One that ``always`` does is given None if there is none."""

        @wraps(function, assigned=("__name__",))
        def plain(*arguments: Any) -> Any:
            return function(*(arguments if scene.world else arguments[:-1] + (None,) * always))

        return function and supplied(
            plain, lambda name, arguments: value(name, arguments[-1][SITE])
        )

    def world() -> None:
        free = pyro.sample(SITE, _Flat(start, 1e-4 * (start.abs() + 1)).to_event(1))
        if scene.world:
            supplied(scene.world, lambda name, _: value(name, free))()

    renderer: Callable[..., Any] = scene.renderer
    if isinstance(renderer, Windowed):
        renderer = renderer.wrapped(wrap)
    likelihood = scene.declared_likelihood.wrapped(lambda fn: wrap(fn, True), scene.likelihood)
    return Scene(
        wrap(scene.each),
        renderer,
        max_objects=scene.max_objects,
        count=scene.count,
        world=world,
        interaction=supplied(scene.interaction, lambda name, _: scene.params[name]),
        locate=wrap(scene.locate),
        likelihood=likelihood,
    )
