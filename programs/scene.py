"""A scene program: a prior for one object, a renderer, and a likelihood."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import MappingProxyType
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.condition_messenger import ConditionMessenger
from torch import Tensor

from programs.batch import Scenes, take
from programs.context import default_device, resolve_device, seeded
from programs.counts import MAX_OBJECTS, Count
from programs.likelihoods import Custom, Given, Ladder, Likelihood, Textured
from programs.linting import RESERVED, lint
from programs.parameters import Parameter, declaring, supplied, updated
from programs.prior import Prior
from programs.tracing import sample_objects
from programs.vectorized import ProgramError
from renderers.record import Record, labels_of, to_python
from renderers.windowed import WholeFrames, Windowed

_BRIGHTEST = 8.0  # a scene that draws anything brighter is in counts, and not in 0..1
_CROP = 64  # the least side of the frames that a scene with no size draws, unless told otherwise
_BOXES = 3  # how many of its objects' boxes fit along that side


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
        max_objects: The most objects that a scene can have. With none, the count is Poisson.
        count: The number of objects, truncated to ``0..max_objects`` and by default uniform. With
            no cap it is a ``dist.Poisson``, by default of a ``density`` that is inferred.
        world: Samples what the scene shares. ``each``, ``draw`` and ``locate`` then receive it as
            their last argument.
        interaction: A log potential ``U(a, b) <= 0`` for each pair. The prior is normalised for
            each count, so ``count`` keeps its meaning.
        locate: An object's (x, y) in the image. By default its ``position`` site.
        likelihood: ``Textured()`` by default; or ``Gaussian()``, ``Cauchy()``, ``Poisson()``,
            ``Camera()``, or any ``(mean, world) -> Distribution``.
        measure: Takes some images, ``[C, H, W]`` in the files' own numbers with NaN where they are
            masked, and returns first values for any ``pyro.param``s. Such a scene is fitted to its
            images before it is used, and never scales their pixels.
        fixed: The names of parameters that ``inference.fit`` leaves as they are, or as measured.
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
        max_objects: int | None = None,
        count: Any = None,
        world: Callable[[], Any] | None = None,
        interaction: Callable[..., Any] | None = None,
        locate: Callable[..., Any] | None = None,
        likelihood: Likelihood | Callable[..., Any] | None = None,
        measure: Callable[[list[Tensor]], Mapping[str, Any]] | None = None,
        fixed: Iterable[str] = (),
    ) -> None:
        if isinstance(likelihood, type):
            raise ProgramError(f"pass an instance, as in likelihood={likelihood.__name__}()")
        self.each, self.renderer, self.max_objects, self.count = each, renderer, max_objects, count
        self.world, self.interaction, self.locate = world, interaction, locate
        likelihood = likelihood or Textured()
        self.declared_likelihood = (
            likelihood if isinstance(likelihood, Likelihood) else Custom(likelihood)
        )
        self.name = getattr(each, "__name__", type(each).__name__)
        self.measure, self.fixed, self._count = measure, {*fixed}, Count.of(count, max_objects)
        #: Whether it takes each image's own size.
        self.sizeless = isinstance(renderer, Windowed) and renderer.size is None
        #: Whether some of its parameters must come from the images.
        self.unfitted = bool(measure or self.declared_likelihood.unknown)
        #: The standard error of each parameter that has been fitted.
        self.errors: dict[str, Tensor] = {}
        self.parameters: dict[str, Parameter] = {}
        with declaring(found := dict[str, Parameter]()):
            self._build()
        if found:
            self.parameters = found
            self._build()

    @property
    def params(self) -> dict[str, Tensor]:
        """The value of each ``pyro.param``."""
        return {name: parameter.value for name, parameter in self.parameters.items()}

    def with_params(
        self, values: Mapping[str, Any], errors: Mapping[str, Tensor] | None = None
    ) -> "Scene":
        """A new scene, with other values for some of its parameters."""
        other = copy.copy(self)
        other.parameters, other.unfitted = updated(self.parameters, values), False
        other.errors, other.shipped_guide = {n: e.float() for n, e in (errors or {}).items()}, None
        other._build()
        return other

    def measured(self, images: list[Tensor]) -> dict[str, Any]:
        """First values for the parameters that must come from the images."""
        scene = self.sized()
        scenes = scene.prior(torch.device("cpu")).sample(32, self.ladder())
        empty = scene.render(scenes.replace(present=scenes.present & False)).mean((1, 2, 3))
        return {
            **self.likelihood.measure(images, empty),
            **(self.measure(images) if self.measure else {}),
        }

    @property
    def renders_counts(self) -> bool:
        """Whether integer pixels keep their numbers, or else are fractions of full brightness."""
        return bool(self.likelihood.counts or self.measure or self.peak > _BRIGHTEST)

    def _supplied(self, function: Any) -> Any:
        values = self.params
        if not values:
            return function
        return supplied(function, lambda name, _: values[name].to(torch.empty(0).device))

    def _build(self) -> None:
        """Bind the program's functions to its parameters, and check them."""
        renderer, max_objects = self.renderer, self.max_objects
        self.likelihood = self.declared_likelihood
        if self.parameters:
            self.likelihood = self.likelihood.wrapped(self._supplied)
            renderer = (
                renderer.wrapped(self._supplied)
                if isinstance(renderer, Windowed)
                else self._supplied(renderer)
            )
        #: The renderer, with a size and its declarations.
        self.windowed: Any = renderer
        self._bound: Any = renderer
        self._priors: dict[torch.device, Prior] = {}
        self._sized = lru_cache(8)(self._resized)
        if self.sizeless:
            self._set_size((_CROP, _CROP))
            boxes = self.prior(resolve_device(None)).boxes
            side = _BOXES * float((boxes[:, 2:] - boxes[:, :2]).median())
            self._set_size((max(8 * math.ceil(side / 8), _CROP),) * 2)
        elif max_objects is None and not isinstance(renderer, Windowed):
            raise ProgramError("a renderer that is not a renderers.Windowed needs max_objects")
        prior = self.prior(resolve_device(None))
        names = prior.each.layout.names + prior.each.deterministic + prior.world.layout.names
        for name in names:
            if name in RESERVED or (names + ["density"] * self.infers_density).count(name) > 1:
                taken = (
                    f"is reserved, as are {sorted(RESERVED)}"
                    if name in RESERVED
                    else "is used twice"
                )
                raise ProgramError(f"the name of site {name!r} {taken}; rename it")
        with seeded(0, prior.device):
            lint(prior, *map(self._supplied, (self.interaction, self.locate)))
            frames = self._try_renderer(prior)
        if not isinstance(renderer, Windowed):
            self.windowed = WholeFrames(renderer, (frames.shape[3], frames.shape[2]))
            prior.renderer, prior.size = self.windowed, self.windowed.size
        #: (C, H, W), or (C, None, None) with no size.
        self.shape: tuple[Any, ...] = tuple(frames.shape[1:])
        if self.sizeless:
            self.shape = self.shape[0], None, None
        self.peak = float(frames.abs().max())  #: the brightest value seen in a few renderings
        if self.likelihood.functions:
            ones, world = torch.ones(1, 1, 1, 1), prior.world_record(prior.survey_worlds[:1])
            frame = frames[:1].float()  # this shows any parameters that it has
            self.likelihood.log_prob(frame.round(), frame, Given(ones, 0.0, world, light=ones))

    @property
    def infers_density(self) -> bool:
        return self.max_objects is None and self.count is None

    def sized(self, size: tuple[int, int] | None = None) -> "Scene":
        """This scene in a frame of this (width, height), or by default in a small crop."""
        if self.sizeless:
            return self._sized(tuple(size or self.windowed.size))
        if size is not None and tuple(size) != self.windowed.size:
            raise ValueError(f"this scene's renderer has the size {self.windowed.size}, not {size}")
        return self

    def crop(self) -> "Scene":
        """What a guide is trained on. With no size, that is a small frame at any likely density,
        since a count that is meant for whole frames says nothing of a part of one."""
        if not self.sizeless:
            return self
        other = self._resized(self.windowed.size)
        other.max_objects, other.count, other._count = None, None, Count(None)
        return other

    def _resized(self, size: tuple[int, int]) -> "Scene":
        other = copy.copy(self)
        other._set_size(size)
        other.renderer, other.sizeless = other.windowed, False
        other.shape = self.shape[0], *other.windowed.size[::-1]
        return other

    def _set_size(self, size: tuple[int, ...]) -> None:
        self.windowed, self._priors = self._bound.sized(size), {}

    def forget(self) -> None:
        """Drop what was worked out from the program's functions, since they have changed."""
        self._priors = {}

    def prior(self, device: torch.device) -> Prior:
        if device not in self._priors:
            each, world, *others = map(
                self._supplied, (self.each, self.world, self.interaction, self.locate)
            )
            self._priors[device] = Prior(
                each, world, others[0], others[1], self._count, self.windowed, device
            )
        return self._priors[device]

    def _try_renderer(self, prior: Prior) -> Tensor:
        if isinstance(self.windowed, Windowed):
            prior.boxes  # noqa: B018  (Sprites meets its looks here)
        slots = min(self.max_objects or 8, 8)
        objects = prior.survey[: 5 * slots].view(5, slots, -1)
        present = torch.ones_like(objects[..., 0], dtype=torch.bool)
        world = prior.world_record(prior.survey_worlds[:5])
        frames = self.windowed(prior.each.layout.unpack(objects), present, world)
        size = getattr(self.windowed, "size", None)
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
            frames = self.windowed(
                objects, take(scenes.present, order), prior.world_record(scenes.world)
            )
        if frames.shape != (len(scenes), self.shape[0], *self.windowed.size[::-1]):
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
        self,
        count: int = 1,
        *,
        noise: float | None = None,
        seed: int | None = None,
        size: tuple[int, int] | None = None,
    ) -> Simulations:
        """Scenes from the prior, and their images.

        ``noise`` is the scale of a Gaussian or Cauchy likelihood. If the scene infers that, it is
        0 by default. ``size`` is the (width, height) for a scene that has none.
        """
        if (sized := self.sized(size)) is not self:
            return sized.simulate(count, noise=noise, seed=seed)
        prior, ladder = self.prior(resolve_device(None)), self.ladder()
        if self.infers_density and prior.mean_count > MAX_OBJECTS:
            raise ValueError(
                f"so large a frame would have over {MAX_OBJECTS:,} objects; give count="
            )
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
        if self.sizeless:
            return self.sized(None if image is None else (image.shape[-1], image.shape[-2]))(image)
        prior = self.prior(torch.empty(0).device if image is None else image.device)
        law = self.count
        if self.infers_density:
            area = math.prod(prior.size)
            law = dist.Poisson(
                area * pyro.sample("density", dist.Exponential(area / prior.mean_count))
            )
        elif self.max_objects is not None:
            law = dist.Categorical(logits=prior.log_counts.float())
        count = pyro.sample("count", law).long()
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
        many = f"up to {self.max_objects}" if self.max_objects else "any number of"
        frame = "any frame" if self.sizeless else f"{width}×{height}×{channels}"
        return f"<Scene {self.name}: {many} objects in {frame}>"


def unwrap(program: Any) -> tuple[Scene, dict[str, Any]] | None:
    """The scene inside any number of ``poutine.condition``, and the values that they fix."""
    if isinstance(program, Scene):
        return program, {}
    # Pyro wraps a program as ``partial(_context_wrap, messenger, program)``.
    messenger, inner = (*getattr(program, "args", ()), None, None)[:2]
    if not isinstance(messenger, ConditionMessenger) or not (found := unwrap(inner)):
        return None
    data = messenger.data
    if isinstance(data, poutine.Trace):
        data = {name: site["value"] for name, site in data.nodes.items() if "fn" in site}
    return found[0], found[1] | dict(data)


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
