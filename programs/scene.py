"""A scene program: a prior for one object, a renderer, and a likelihood."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from programs.batch import Scenes, take
from programs.context import default_device, resolve_device, seeded
from programs.likelihoods import Custom, Gaussian, Given, Ladder, Likelihood
from programs.linting import RESERVED, lint
from programs.prior import Prior
from programs.tracing import sample_objects
from programs.vectorized import ProgramError, log_density
from renderers.record import Record, labels_of, to_python

MAX_OBJECTS = 1000


@dataclass
class Simulations:
    images: list[Tensor]  #: each ``[C, H, W]``, neither clipped nor rounded
    objects: list[list[dict[str, Any]]]  #: in paint order
    worlds: list[dict[str, Any]]


class Scene:
    """A generative model of images. It is a Pyro model: call it, trace it or condition it.

    Args:
        each: The prior of one object, as ordinary Pyro with a fixed set of sites.
        renderer: Any ``renderer(objects, present, world) -> [..., C, H, W]``.
        max_objects: The most objects that a scene can have.
        count: The number of objects, truncated to ``0..max_objects``. Uniform by default.
        world: Samples what the scene shares. ``each``, ``draw`` and ``locate`` then receive it as
            their last argument.
        interaction: A log potential ``U(a, b) <= 0`` for each pair. The prior is normalised for
            each count, so ``count`` keeps its meaning.
        locate: An object's (x, y) in the image. By default its ``position`` site.
        likelihood: ``Gaussian()`` by default; or ``Cauchy()``, ``Poisson()``, or any
            ``(mean, world) -> Distribution``.
    """

    #: The name of the guide that ships with this scene, if one does.
    shipped_guide: str | None = None
    #: Defaults for ``inference.compile``, where this scene needs a longer or wider training.
    recipe: Mapping[str, Any] = MappingProxyType({})

    def __init__(
        self,
        each: Callable[..., Any],
        renderer: Callable[..., Tensor],
        *,
        max_objects: int,
        count: Any = None,
        world: Callable[[], Any] | None = None,
        interaction: Callable[..., Any] | None = None,
        locate: Callable[..., Any] | None = None,
        likelihood: Likelihood | Callable[..., Any] | None = None,
    ) -> None:
        if not isinstance(max_objects, int) or not 1 <= max_objects <= MAX_OBJECTS:
            raise ProgramError(f"max_objects must be from 1 to {MAX_OBJECTS}, not {max_objects!r}")
        if isinstance(likelihood, type):
            raise ProgramError(f"pass an instance, as in likelihood={likelihood.__name__}()")
        self.each, self.renderer, self.max_objects, self.count = each, renderer, max_objects, count
        self.world, self.interaction, self.locate = world, interaction, locate
        likelihood = likelihood or Gaussian()
        self.likelihood = likelihood if isinstance(likelihood, Likelihood) else Custom(likelihood)
        self.name = getattr(each, "__name__", type(each).__name__)
        self._log_counts = _truncate(count, max_objects)
        self._priors: dict[torch.device, Prior] = {}
        prior = self.prior(resolve_device(None))
        names = prior.each.layout.names + prior.world.layout.names
        for name in names:
            if name in RESERVED or names.count(name) > 1:
                taken = (
                    f"is reserved, as are {sorted(RESERVED)}"
                    if name in RESERVED
                    else "is used twice"
                )
                raise ProgramError(f"the name of site {name!r} {taken}; rename it")
        with seeded(0, prior.device):
            lint(prior, interaction, locate)
            frames = self._try_renderer(prior)
        self.shape: tuple[int, ...] = tuple(frames.shape[1:])  #: (C, H, W)
        self.peak = float(frames.abs().max())  #: the brightest value seen in a few renderings

    def prior(self, device: torch.device) -> Prior:
        if device not in self._priors:
            parts = self.each, self.world, self.interaction, self.locate
            self._priors[device] = Prior(*parts, self._log_counts, device)
        return self._priors[device]

    def _try_renderer(self, prior: Prior) -> Tensor:
        if hasattr(self.renderer, "boxes"):
            self.renderer.boxes(
                prior.each.layout.unpack(prior.survey), prior.world_record(prior.survey_worlds)
            )
        slots = min(self.max_objects, 8)
        objects = prior.survey[: 5 * slots].view(5, slots, -1)
        present = torch.ones_like(objects[..., 0], dtype=torch.bool)
        world = prior.world_record(prior.survey_worlds[:5])
        frames = self.renderer(prior.each.layout.unpack(objects), present, world)
        size = getattr(self.renderer, "size", None)
        if not isinstance(frames, Tensor) or not frames.is_floating_point():
            raise ProgramError("the renderer must return a float tensor for site 'image'")
        shape = tuple(frames.shape)
        if (
            len(shape) != 4
            or shape[0] != 5
            or shape[1] > 4
            or shape[:1:-1] != tuple(size or shape[:1:-1])
        ):
            wanted = f"{size[1]}, {size[0]}" if size else "height, width"
            raise ProgramError(
                f"the renderer returned shape {shape} for site 'image' of 5 scenes; "
                f"it must return [5, channels, {wanted}]"
            )
        return check_frames(frames)

    def ladder(self, step: float = 0.0) -> Ladder:
        """The noise levels, for an image quantised in steps of ``step``."""
        return self.likelihood.ladder(step, self.peak)

    def render(self, scenes: Scenes) -> Tensor:
        """The noiseless frames, ``[P, C, H, W]``."""
        prior, order = (
            self.prior(scenes.objects.device),
            scenes.paint_order()[:, : self.max_objects],
        )
        objects = prior.each.layout.unpack(take(scenes.objects, order))
        with default_device(prior.device):
            frames = self.renderer(
                objects, take(scenes.present, order), prior.world_record(scenes.world)
            )
        if frames.shape != (len(scenes), *self.shape):
            raise ProgramError(
                f"the renderer returned shape {tuple(frames.shape)} for site 'image' of "
                f"{len(scenes)} scenes; it must always return {self.shape} for each"
            )
        return frames.float()

    def given(self, scenes: Scenes, step: float = 0.0) -> Given:
        scale = self.ladder(step).scale(scenes.noise).view(-1, 1, 1, 1)
        return Given(scale, step, self.prior(scale.device).world_record(scenes.world))

    def observe(self, scenes: Scenes) -> Tensor:
        """The frames with the likelihood's noise, neither clipped nor rounded."""
        with default_device(scenes.objects.device):
            return self.likelihood.sample(check_frames(self.render(scenes)), self.given(scenes))

    def simulate(
        self, count: int = 1, *, noise: float | None = None, seed: int | None = None
    ) -> Simulations:
        """Scenes from the prior, and their images.

        ``noise`` is the scale of a Gaussian or Cauchy likelihood. If the scene infers that, it is
        0 by default.
        """
        prior, ladder = self.prior(resolve_device(None)), self.ladder()
        with seeded(seed, prior.device), default_device(prior.device):
            scenes = prior.sample(count, ladder)
            frames, given = check_frames(self.render(scenes)), self.given(scenes)
            if noise is not None or ladder.rungs > 1:
                given.scale = torch.full_like(given.scale, noise or 0.0)
            images = self.likelihood.sample(frames, given)
        objects = [self.describe(rows[used]) for rows, used in zip(scenes.objects, scenes.present)]
        worlds = describe(given.world) if given.world else [{} for _ in objects]
        return Simulations(list(images), objects, worlds)

    def describe(self, objects: Tensor) -> list[dict[str, Any]]:
        """Packed objects as plain values, with labels for indices."""
        return describe(self.prior(objects.device).each.layout.unpack(objects))

    def __call__(self, image: Tensor | None = None) -> Tensor:
        """The Pyro model. A per-object site has ``max_objects`` rows, and ``count`` are used."""
        prior = self.prior(torch.empty(0).device if image is None else image.device)
        count = pyro.sample("count", dist.Categorical(logits=prior.log_counts.float()))
        if count.ndim:
            raise ProgramError("a Scene draws one image in a call; use Predictive(parallel=False)")
        with poutine.trace() as tracer, default_device(prior.device):
            prior.world.fn()
        sites = {name: tracer.trace.nodes[name]["value"] for name in prior.world.layout.names}
        world = prior.world.layout.pack(sites, prior.world.blank(1)[0])
        scenes = sample_objects(prior, count, world)
        ladder = self.ladder()
        scale = ladder.scale(scenes.noise[0])
        if ladder.rungs > 1:
            rungs = ladder.scale(torch.arange(ladder.rungs, device=prior.device))
            scale = pyro.sample("noise", dist.Empirical(rungs, torch.zeros_like(rungs)))
        fn = self.likelihood.distribution(self.render(scenes)[0], scale, prior.world_record(world))
        return pyro.sample("image", fn.to_event(len(fn.batch_shape)), obs=image)

    def __repr__(self) -> str:
        channels, height, width = self.shape
        return (
            f"<Scene {self.name}: up to {self.max_objects} objects in {width}×{height}×{channels}>"
        )


def describe(record: Record) -> list[dict[str, Any]]:
    """Each row of a record as a dict that JSON can hold."""

    def listed(value: Any) -> Any:
        return [listed(part) for part in value] if isinstance(value, tuple) else value

    labels = labels_of(record)
    return [
        {name: row[name] if name in labels else listed(row[name]) for name in row}
        for row in to_python(record)
    ]


def check_frames(frames: Tensor) -> Tensor:
    if not frames.sum().isfinite():
        raise ProgramError("the renderer returned NaN or an infinity for site 'image'")
    return frames


def _truncate(count: Any, most: int) -> Tensor:
    values = torch.arange(most + 1, device="cpu")
    if count is None:
        return torch.full_like(values, -math.log(most + 1), dtype=torch.float64)
    if isinstance(count, int):
        count = dist.Delta(torch.tensor(float(count)))
    elif (
        not isinstance(count, torch.distributions.Distribution)
        or count.batch_shape
        or not (getattr(count.support, "is_discrete", False) or isinstance(count, dist.Delta))
    ):
        raise ProgramError(
            "site 'count' needs one distribution over integers, as dist.Poisson(3.0)"
        )
    if labels := getattr(count, "labels", None):
        values = values.new_tensor(
            [labels.index(n) if n in labels else -1 for n in range(most + 1)]
        )
    log_probs = log_density(count, values.float())[0].double().cpu()
    if not log_probs.exp().sum() > 0:
        raise ProgramError(f"site 'count' gives no probability to 0..{most}; raise max_objects")
    return log_probs.log_softmax(0)
