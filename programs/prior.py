"""A scene's prior on one device: its density, its draws, and where an object appears."""

import math
from collections.abc import Callable
from functools import cached_property
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from programs.batch import Scenes
from programs.columns import Columns, check_supported
from programs.context import default_device, seeded
from programs.counts import Count
from programs.distributions import framed
from programs.interactions import Interaction
from programs.likelihoods import Ladder
from programs.vectorized import ProgramError, Vectorized
from renderers.batching import Rowwise
from renderers.record import Record
from renderers.windowed import Windowed

_SURVEY = 512  # draws that show what the prior's values look like
_WORLD_CELLS = 16  # in one prior sd: worlds that close share their Z_n
#: With an interaction, the prior's mean density leaves an object this many others to meet. Any
#: more, and its tail would hold scenes that have no room.
_CROWDING = 0.12


class Prior:
    """``count(n) * prod(each) * exp(sum(U)) / Z_n`` for a list of n objects, times the world's.

    Args:
        renderer: It gives the frame that ``Anywhere`` means, and the scale of an inferred density.
    """

    def __init__(
        self,
        each: Callable[..., Any],
        world: Callable[[], Any] | None,
        interaction: Callable[..., Any] | None,
        locate: Callable[..., Any] | None,
        count: Count,
        renderer: Any,
        device: torch.device,
    ) -> None:
        self.device, self.has_world = device, world is not None
        self.projects = locate is not None
        self.count, self.renderer = count, renderer
        self.size: Any = getattr(renderer, "size", None)
        self.world = Vectorized(framed(world or (lambda: None), self.size), device)
        self.each = Vectorized(
            framed(each, self.size), device, context=self.world if world else None
        )
        self._normalisers: dict[tuple[float, ...], Tensor] = {}
        for program in (self.world, self.each):
            for name in program.observed:
                raise ProgramError(
                    f"site {name!r} is observed, but a scene's prior has latent sites only; "
                    "express a constraint through `interaction` or a site's distribution"
                )
            for site in program.layout:
                check_supported(site)
        if not self.each.layout.width:
            raise ProgramError("`each` samples nothing; give an object at least one pyro.sample")
        with seeded(0, device):
            self.survey_worlds = self.world.sample(_SURVEY).values
            self.survey = self.draw(self.survey_worlds)
        self.columns = Columns.of(self.each.layout, self.survey)
        self.world_columns = Columns.of(self.world.layout, self.survey_worlds)
        self.interaction = interaction and Interaction(interaction, self.each.layout)
        self._locate: Any = Rowwise(lambda *sites: _pair(locate(*sites))) if locate else None
        if getattr(locate, "batched", False):
            self._locate = locate
        if locate is None and "position" not in self.each.layout.names:
            raise ProgramError("there is no site 'position'; sample one, or pass locate=")
        if locate is None and self.each.layout["position"].example.shape != (2,):
            raise ProgramError(
                "site 'position' must be one (x, y) pair, as from "
                "dist.Uniform(low, high).expand([2]).to_event(1); otherwise pass locate="
            )

    def draw(self, world: Tensor) -> Tensor:
        """One object for each world, regardless of the interaction."""
        return self.each.sample(len(world), world).values

    def wrap(self, values: Tensor, world: bool = False) -> Tensor:
        """Packed objects, or worlds, with their angles brought into range."""
        layout = (self.world if world else self.each).layout
        angles = {s.name: s.wrap(values[..., s.columns]) for s in layout if s.period is not None}
        return layout.pack(angles, values) if angles else values

    def world_record(self, world: Tensor) -> Record | None:
        return self.world.layout.unpack(world) if self.has_world else None

    @cached_property
    def log_counts(self) -> Tensor:
        if self.count.capped is not None:
            return self.count.capped.to(self.device)
        return self.count.log_probs(math.prod(self.size), self.mean_count).to(self.device)

    @property
    def slots(self) -> int:
        """The most objects that a scene can have."""
        return len(self.log_counts) - 1

    @cached_property
    def boxes(self) -> Tensor:
        """The renderer's box round each object of the survey."""
        assert isinstance(self.renderer, Windowed)
        objects = self.each.layout.unpack(self.survey)
        return self.renderer.boxes(objects, self.world_record(self.survey_worlds))

    @cached_property
    def mean_count(self) -> float:
        """Where the density is inferred, its prior's mean is one object in a typical box."""
        area = float((self.boxes[:, 2:] - self.boxes[:, :2]).prod(1).median().clamp(min=1))
        return min(max(math.prod(self.size) / area, 1.0), _CROWDING / max(self.exclusion, 1e-12))

    def _pairs_at(self, distances: Tensor) -> Tensor:
        """U for pairs from the survey, moved these distances apart in random directions."""
        assert self.interaction
        first, second = torch.randint(_SURVEY, (2, len(distances)), device=self.device)
        lower, upper, world = self.survey[first], self.survey[second], self.survey_worlds[first]
        turn = math.tau * torch.rand_like(distances)
        offsets = distances[:, None] * torch.stack([turn.cos(), turn.sin()], 1)
        return self.interaction(
            lower, self.place(upper, world, self.locate(lower, world) + offsets)
        )

    @cached_property
    def interaction_range(self) -> float:
        """Half as far again, in pixels, as any pair was seen to interact."""
        if not self.interaction or not self.location:
            return math.inf if self.interaction else 0.0
        with seeded(0, self.device):
            distances = math.hypot(*self.size) ** torch.rand(16 * _SURVEY, device=self.device)
            return 1.5 * float(distances.where(self._pairs_at(distances) < -1e-6, 1.0).max())

    @cached_property
    def exclusion(self) -> float:
        """``-log E exp(U)`` for two independent objects: the second virial coefficient."""
        if not self.interaction:
            return 0.0
        reach, area = self.interaction_range, math.prod(self.size)
        with seeded(0, self.device):
            if math.pi * reach**2 > area / 4:
                return -float(self.interaction.log_normalisers(2, self.survey_worlds, self.draw)[2])
            distances = reach * torch.rand(16 * _SURVEY, device=self.device).sqrt()
            return -float(self._pairs_at(distances).expm1().mean()) * math.pi * reach**2 / area

    @cached_property
    def crowding_columns(self) -> list[int]:
        """The world's columns on which ``Z_n`` depends."""
        return self.shaping_columns if self.interaction and self.count.capped is not None else []

    @cached_property
    def shaping_columns(self) -> list[int]:
        """The world's columns on which an object's prior depends."""
        objects, worlds = self.survey[:64], self.survey_worlds[:64]
        own = self.each.run(objects, worlds).log_prior

        def matters(column: int) -> bool:
            others = worlds.clone()
            others[:, column] = worlds[:, column].roll(1)
            return not self.each.run(objects, others).log_prior.equal(own)

        return list(filter(matters, range(worlds.shape[1])))

    def log_normalisers(self, world: Tensor) -> Tensor:
        """``log Z_n`` for each n, in one world.

        With a cap it is estimated by Monte Carlo, once for each small cell of the worlds that
        change it. With none it is the virial expansion, which is exact up to two objects.
        """
        columns, facts = self.crowding_columns, self.world_columns
        cell = (facts.spread / _WORLD_CELLS).where(~facts.discrete, 1.0)
        nearest = ((world - facts.typical) / cell).round() * cell + facts.typical
        if (key := tuple(nearest[columns].tolist())) not in self._normalisers:
            counts = torch.arange(self.slots + 1, device=self.device).double()
            values = torch.zeros_like(counts)
            if self.count.capped is None:
                values = -self.exclusion * counts * (counts - 1) / 2
            elif self.interaction:
                most, worlds = int(counts[self.log_counts.isfinite()].max()), self.survey_worlds
                if columns:
                    worlds = self.world.run(nearest[None], mode="clamp").values.expand_as(worlds)
                with seeded(0, self.device):
                    values[: most + 1] = self.interaction.log_normalisers(most, worlds, self.draw)
            self._normalisers[key] = values
        return self._normalisers[key]

    def log_normaliser(self, counts: Tensor, worlds: Tensor) -> Tensor:
        """``log Z_n`` for each scene. A count past the cap gets the cap's."""
        counts = counts.clamp(max=self.slots)
        if not self.crowding_columns:
            return self.log_normalisers(worlds[0])[counts]
        return torch.stack([self.log_normalisers(w)[n] for n, w in zip(counts, worlds)])

    def log_set_count(self, counts: Tensor, worlds: Tensor) -> Tensor:
        """``log(count(n) * n! / Z_n)``: what n adds to the density of a set."""
        values = self.log_counts[counts.clamp(max=self.slots)] + (counts + 1).double().lgamma()
        return (values - self.log_normaliser(counts, worlds)).where(
            counts <= self.slots, -torch.inf
        )

    def sample(self, count: int, ladder: Ladder) -> Scenes:
        """Scenes whose slots are in paint order."""
        sizes = torch.multinomial(self.log_counts.exp(), count, replacement=True)
        scenes = self.populate(sizes, self.world.sample(count).values)
        return scenes.replace(noise=torch.randint(ladder.rungs, (count,), device=self.device))

    def populate(self, sizes: Tensor, world: Tensor) -> Scenes:
        width = self.slots if self.count.capped is not None else max(int(sizes.max()), 1)
        slots = torch.arange(width, device=self.device)
        present = slots < sizes[:, None]
        objects = self.draw(world.repeat_interleave(width, 0)).unflatten(0, present.shape)
        if self.interaction:
            objects = self.interaction.relax(objects, present, world, self.draw)
        depth = ((slots + 0.5) / width).expand_as(present)
        return Scenes(objects, present, depth, world, torch.zeros_like(sizes))

    def locate(self, objects: Tensor, world: Tensor) -> Tensor:
        """``[R, 2]``: each object's (x, y) in the image."""
        if not self._locate:
            return objects[:, self.each.layout["position"].columns]
        if not len(objects):
            return objects.new_zeros(0, 2)
        records = [self.each.layout.unpack(objects), self.world_record(world)]
        with default_device(self.device):
            return self._locate(*(record for record in records if record)).to(objects.dtype)

    @cached_property
    def location(self) -> list[int]:
        """The two continuous columns that put an object at any given pixel, or none if there are
        no such two."""
        if not self._locate:
            site = self.each.layout["position"]
            return [] if site.discrete else list(range(site.columns.start, site.columns.stop))
        objects, world = self.survey[:64], self.survey_worlds[:64]
        free = (~self.columns.discrete).nonzero()[:, 0].tolist()
        pixels, slopes = self.slopes(objects, world, free)
        slopes = slopes * self.columns.spread[free]
        areas = {
            (free[a], free[b]): float(slopes[..., [a, b]].det().abs().median())
            for a, b in combinations(range(len(free)), 2)
        }
        if not areas or max(areas.values()) == 0:
            return []
        best = list(max(areas, key=areas.__getitem__))
        start = objects.clone()
        start[:, best] = self.columns.typical[best]
        error = (self._solve(start, world, pixels, best) - objects).abs() / self.columns.spread
        return best if error.max() < 1e-3 else []

    def slopes(self, objects: Tensor, world: Tensor, columns: list[int]) -> tuple[Tensor, Tensor]:
        """Each location, and its derivative in these columns, ``[R, 2, columns]``."""
        steps = 0.01 * self.columns.spread
        shifts = torch.cat(
            [torch.zeros_like(steps)[None], steps.diag()[columns], -steps.diag()[columns]]
        )
        tried = (objects[:, None] + shifts).flatten(0, 1)
        pixels = self.locate(tried, world.repeat_interleave(len(shifts), 0)).view(
            -1, len(shifts), 2
        )
        ahead, behind = pixels[:, 1:].tensor_split(2, 1)
        return pixels[:, 0], (ahead - behind).mT / (2 * steps[columns])

    def _solve(self, objects: Tensor, world: Tensor, pixels: Tensor, columns: list[int]) -> Tensor:
        objects = objects.clone()
        for _ in range(8):
            here, slopes = self.slopes(objects, world, columns)
            step = torch.linalg.solve_ex(slopes, pixels - here)[0].nan_to_num(0.0, 0.0, 0.0)
            limit = 2 * self.columns.spread[columns]
            objects[:, columns] += step.clamp(-limit, limit)
            if not ((pixels - here).abs() > 0.02).any():
                break
        return objects

    def place(self, objects: Tensor, world: Tensor, pixels: Tensor) -> Tensor:
        """The objects, moved so that they appear at ``pixels``. They may leave their support."""
        if not self.location or not len(objects):
            return objects
        if self._locate:
            return self._solve(objects, world, pixels, self.location)
        objects = objects.clone()
        objects[:, self.location] = pixels.to(objects.dtype)
        return objects

    def magnification(self, objects: Tensor, world: Tensor) -> Tensor:
        """The image area per unit area of the location columns."""
        if not self._locate or not self.location:
            return objects.new_ones(len(objects))
        return self.slopes(objects, world, self.location)[1].det().abs()


def _pair(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        value = torch.stack([torch.as_tensor(part).float() for part in value])
    if value.shape != (2,):
        raise ProgramError(f"locate must return one (x, y), not shape {tuple(value.shape)}")
    return value
