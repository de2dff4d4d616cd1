"""One image under one program, with any conditions: what all its chains share."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.scenes.callbacks import Callbacks
from inference.scenes.hooks import Pixels
from inference.scenes.kernels import state
from inference.scenes.kernels.gauss_newton import PAD
from inference.scenes.kernels.native import HOOKS
from inference.scenes.kernels.search import RULED_OUT
from inference.scenes.kernels.state import AXIS, NOISE, SITES, SLACK, STATUS
from inference.scenes.observations import Observation
from inference.scenes.program import Program
from inference.scenes.threads import Stopped
from programs.context import as_tensor
from programs.likelihoods import RUNG, Ladder, Scatter
from programs.scene import Scene
from programs.vectorized import ProgramError
from renderers.lanes import LANES

_SIDE = 48  # pixels: a smaller tile costs more in bookkeeping than it saves
_FEW = 64  # objects that are as quickly kept in one tile
_NO_CONSTANTS = np.zeros(1)


class Target:
    """
    Args:
        fixed: Values for any of the world's sites, ``count``, ``noise`` and ``density``.
        stop: The flag that ends the kernels' work.
    """

    def __init__(
        self,
        scene: Scene,
        program: Program,
        observation: Observation,
        fixed: Mapping[str, Any],
        stop: np.ndarray,
    ) -> None:
        self.scene, self.program, self.prior = scene, program, program.prior
        self.observation, self.fixed, self.stop = observation, fixed, stop
        self.ladder = scene.ladder(observation.step)
        self._condition(dict(fixed))
        channels, height, width = scene.shape
        maps, plane = observation.maps(scene.likelihood), channels * height * state.stride_of(width)
        self.memory = np.zeros((1 + len(maps)) * plane + LANES, "f4")
        self.image = self.memory[: plane + LANES]
        for index, values in enumerate([observation.pixels, *maps.values()]):
            self.frame(self.memory[index * plane :][: plane + LANES])[:] = values.numpy()
        pixels, full = (
            self.frame(self.image),
            scene.likelihood.full(self.prior.world_record(self.prior.survey_worlds[:1])),
        )
        flat = bool((pixels[:, ::4, 1:] == pixels[:, ::4, :-1]).sum() > pixels[:, ::4].size / 2)
        # Censoring is costly, and changes nothing where no pixel is clipped.
        half = observation.step / 2
        self.step = (
            observation.step if half and (pixels.min() < half or pixels.max() > 1 - half) else 0.0
        )
        self.seen = pixels.size
        if observation.seen is not None:
            pixels[:, ~observation.seen[0].numpy()] = np.nan
            self.seen = channels * int(observation.seen.sum())

        hooks = self.lowered = program.hooks_at(
            Pixels(self.step, full if (pixels >= full).any() else math.inf, (*maps,), flat)
        )
        self.callbacks = Callbacks(scene, stop, self.step, maps)
        self.callbacks.counts = self.counts
        self.hooks = np.array(
            [hooks[n].address if n in hooks else self.callbacks.address(n) for n in HOOKS]
        )
        self.constants = tuple(hooks[n].constants if n in hooks else _NO_CONSTANTS for n in HOOKS)
        #: Whether Python is called only for the backdrop, so that threads can share the work.
        self.compiled = not program.reasons and not self.prior.crowding_columns
        self.status = self._status()

    def frame(self, flat: np.ndarray) -> np.ndarray:
        """A plane as ``[C, H, W]``."""
        channels, height, width = self.scene.shape
        return flat[:-LANES].reshape(channels, height, -1)[..., :width]

    def image_constant(self) -> float:
        """The part of the log likelihood that no scene changes."""
        pixels, seen = self.observation.pixels, self.observation.seen
        terms = self.scene.likelihood.constant(pixels).double().expand_as(pixels)
        return float((terms if seen is None else terms * seen).sum())

    def _condition(self, fixed: dict[str, Any]) -> None:
        prior, layout = self.prior, self.prior.world.layout
        self.log_counts, self.rate, self.log_constant = prior.log_counts, prior.count.rate, 0.0
        counts, area = torch.arange(prior.slots + 1), math.prod(prior.size)
        if "density" in fixed and self.scene.infers_density:
            self.rate = float(fixed.pop("density")) * area
            self.log_counts = (
                counts * math.log(self.rate) - self.rate - (counts + 1.0).double().lgamma()
            )
            self.log_constant += math.log(area / prior.mean_count) - self.rate / prior.mean_count
        self.uncapped = prior.count.capped is None and "count" not in fixed
        if "count" in fixed:
            self.log_counts = self.log_counts.where(counts == float(fixed.pop("count")), -torch.inf)
            if not self.log_counts.isfinite().any():
                raise ValueError(
                    "the scene gives no probability to the count that it is conditioned on"
                )
        if (
            "noise" in fixed
            and isinstance(self.scene.likelihood, Scatter)
            and self.ladder.rungs > 1
        ):
            self.log_constant -= math.log(self.ladder.rungs)
            self.ladder = Ladder(float(fixed.pop("noise")), 1)
        self.held = torch.full((layout.width,), torch.nan, dtype=layout.dtype)
        for name, value in fixed.items():
            if name not in layout:
                free = [*layout.names, "count"] + ["noise"] * (self.ladder.rungs > 1)
                raise ValueError(
                    f"a scene can be conditioned on {free} and 'image', not on {name!r}"
                )
            site = layout[name]
            value = site.labels.index(value) if isinstance(value, str) and site.labels else value
            value = as_tensor(value, self.held.device)
            if value.shape != site.example.shape:
                raise ValueError(
                    f"site {name!r} has shape {tuple(site.example.shape)}, not {tuple(value.shape)}"
                )
            self.held[site.columns] = value.flatten()
        axes = self.program.world_axes
        axes = axes[self.held.isnan().numpy()[axes.column - SITES]]
        noise = np.zeros(int(self.ladder.rungs > 1), AXIS).view(np.recarray)
        noise.column, noise.high, noise.cell, noise.spread = (
            NOISE,
            self.ladder.rungs,
            1,
            self.ladder.rungs / 3,
        )
        self.world_axes = np.concatenate([axes, noise], dtype=AXIS).view(np.recarray)

    def counts(self, world: Tensor) -> np.ndarray:
        """The kernels' table of ``log(count(n) n! / Z_n)``."""
        factorials = torch.ones_like(self.log_counts).cumsum(0).lgamma()
        table = self.log_counts + factorials - self.prior.log_normalisers(world)
        return np.concatenate([table.numpy(), np.full(SLACK, -np.inf)])

    def _status(self) -> np.ndarray:
        program, prior, renderer = self.program, self.prior, self.program.renderer
        found, statuses = program.coordinates, np.zeros(1, STATUS).view(np.recarray)
        channels, height, width = self.scene.shape
        side, reach = max(width, height), math.inf
        local = renderer.exact and "likelihood" not in program.reasons and program.placement
        if prior.slots > _FEW and local:
            margin = max(PAD, math.ceil(0.6 * found.radius) + 1)
            needed = max(2 * (program.halo + margin) + LANES, prior.interaction_range, _SIDE)
            if 1.8 * needed < side:
                side, reach = math.ceil(needed), prior.interaction_range
                self.callbacks.reach = 2.0 * program.halo
        tiled, numbers = side < max(width, height), found.axes.labels == 0
        across, down = prior.location or (0, 0)
        steps = prior.columns.spread * (1e-5 if "locate" in program.hooks else 1e-2)
        values = {
            "width": width, "height": height, "channels": channels,
            "stride": state.stride_of(width), "side": side, "halo": program.halo, "range": reach,
            "columns": 1 + tiled * -(-width // side), "rows": 1 + tiled * -(-height // side),
            "radius": found.radius, "spacing": max(int(found.radius / 5), 1 + (found.radius > 6)),
            "placement": program.placement, "across": SITES + across, "down": SITES + down,
            "across_start": prior.columns.typical[across], "across_step": steps[across],
            "down_start": prior.columns.typical[down], "down_step": steps[down],
            "smooth": (numbers & (found.axes.whole == 0)).sum(), "numeric": numbers.sum(),
            "world_smooth": (self.world_axes.labels + self.world_axes.cell == 0).sum(),
            "mass": found.mass, "mass_rate": found.mass_rate,
            "mass_centre": found.broad[0, found.mass],
            "additive": renderer.additive and "renderer" not in program.reasons,
            "ordered": renderer.ordered, "exact": renderer.exact,
            "rough": renderer.hard_edged, "interacts": bool(prior.interaction),
            "crowded": bool(prior.crowding_columns), "most": prior.slots,
            "varying_backdrop": callable(getattr(renderer, "background", None)),
            "likelihood_reads_world": bool(program.likelihood.functions) and prior.has_world,
            "lowest_scale": self.ladder.lowest, "rungs": self.ladder.rungs,
            "beta": 1.0, "power": 1.0, "wall": -math.inf,
        }  # fmt: skip
        if self.uncapped and tiled:
            values |= {"independent": 1, "rate": self.rate or 0.0, "exclusion": prior.exclusion}
            values["mean_count"] = prior.mean_count
        return np.array([tuple(values.get(name, 0) for name in STATUS.names or ())], statuses.dtype)

    def check(self) -> None:
        """Raise whatever stopped the kernels."""
        if self.callbacks.error is not None:
            raise self.callbacks.error
        if self.stop[0] == state.TOO_MANY:
            raise ValueError(
                f"this image has over {self.prior.slots:,} objects, which is the limit"
            )
        if self.stop[0] == state.UNDEFINED:
            raise ProgramError(
                "the renderer returned NaN or an infinity for site 'image', or its likelihood did"
            )
        if self.stop[0]:
            raise Stopped

    def rung(self, scale: float) -> float:
        """The middle of the rung of the noise ladder that is nearest to this scale."""
        place = round(math.log(max(scale / self.ladder.lowest, 1.0)) / RUNG)
        return min(place, self.ladder.rungs - 1) + 0.5


def softened(counts: np.ndarray, bridged: bool) -> np.ndarray:
    """A table of counts for the search, which slopes towards those that the prior allows.

    It allows one more than the cap, to see if that is wanted; and any gaps, if they are
    ``bridged``.
    """
    allowed, every = np.flatnonzero(np.isfinite(counts)), np.arange(len(counts))
    table = np.interp(every, allowed, counts[allowed])
    if allowed[-1] == len(counts) - SLACK - 1:
        table[-SLACK:] += math.log(len(counts) - SLACK)
        allowed = np.append(allowed, allowed[-1] + 1)
    if bridged:
        allowed = np.arange(allowed[0], allowed[-1] + 1)
    after = np.searchsorted(allowed, every).clip(max=len(allowed) - 1)
    gaps = np.minimum(abs(allowed[after] - every), abs(allowed[(after - 1).clip(0)] - every))
    return table + RULED_OUT * gaps
