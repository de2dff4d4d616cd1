"""Pairwise potentials: their value, scenes that respect them, and their normaliser."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from programs.batch import take
from programs.context import default_device
from programs.sites import Layout
from programs.vectorized import ProgramError
from renderers.batching import Rowwise

_FORBIDDEN = -1e4  # stands for -inf while a scene relaxes, so that fewer violations are better
_STEEP = -10.0  # a pair below this is taken for one that has yet to settle
_SWEEPS, _MOST_SWEEPS = 4, 60
_RENEWALS, _MOST_CALM_SWEEPS = 1.5, 6  # fresh draws for each object, once no pair is steep

Draw = Callable[[Tensor], Tensor]  # objects from the prior, one for each row of worlds


class Interaction:
    """``U(a, b) <= 0``, where ``a`` is painted before ``b``."""

    def __init__(self, fn: Callable[..., Any], layout: Layout) -> None:
        self.layout, self.pairs = layout, Rowwise(fn)

    def __call__(self, lower: Tensor, upper: Tensor) -> Tensor:
        if not len(lower):
            return lower.new_zeros(0, dtype=torch.float64)
        with default_device(lower.device):
            values = self.pairs(self.layout.unpack(lower), self.layout.unpack(upper))
        if values.numel() != len(lower) or values.dtype == torch.bool or not (values <= 0).all():
            raise ProgramError(
                "interaction(a, b) must return one log potential, at most 0: "
                "0.0 allows the pair, and -inf forbids it"
            )
        return values.reshape(-1).double()

    def against(self, objects: Tensor, others: Tensor, counted: Tensor, on_top: Tensor) -> Tensor:
        """``[R, M]``: U between ``objects[r]`` and each of ``others[r]`` that is ``counted``."""
        rows, slots = counted.nonzero(as_tuple=True)
        own, other, above = objects[rows], others[rows, slots], on_top[rows, slots, None]
        values = self(other.where(above, own), own.where(above, other))
        return values.new_zeros(counted.shape).index_put_((rows, slots), values)

    def table(self, objects: Tensor, present: Tensor, depth: Tensor) -> Tensor:
        """``[P, N, N]``: U where slot i lies under slot j, and 0 elsewhere."""
        pairs = present[:, :, None] & present[:, None] & (depth[:, :, None] < depth[:, None])
        rows, lower, upper = at = pairs.nonzero(as_tuple=True)
        values = self(objects[rows, lower], objects[rows, upper])
        return values.new_zeros(pairs.shape).index_put_(at, values)

    def total(self, objects: Tensor, present: Tensor, depth: Tensor) -> Tensor:
        """Each scene's sum over pairs."""
        return self.table(objects, present, depth).sum((1, 2))

    def _weigh(self, candidates: Tensor, objects: Tensor, counted: Tensor, slot: int) -> Tensor:
        """``[P, T]``: each candidate's potential in ``slot``, with the counted others."""
        scenes, tries = candidates.shape[:2]
        rows = torch.arange(scenes, device=objects.device).repeat_interleave(tries)
        below = torch.arange(objects.shape[1], device=objects.device).expand(len(rows), -1) < slot
        values = self.against(candidates.flatten(0, 1), objects[rows], counted[rows], below)
        return values.clamp(min=_FORBIDDEN).sum(1).view(scenes, tries)

    def relax(self, objects: Tensor, present: Tensor, world: Tensor, draw: Draw) -> Tensor:
        """Move scenes, whose slots are in paint order, towards ``prod(each) * exp(sum(U))``.

        Each slot in turn is resampled among itself and fresh draws, which leaves that law
        invariant. A crowded scene goes on until no pair is forbidden or very unlikely, and then
        until its objects are renewed, since it has come to rest against the walls.
        """
        objects, tries = objects.clone(), 2 if self.pairs.loops else 8
        slots, count = torch.arange(present.shape[1], device=present.device), present.sum(1)
        waiting, calm, renewed = count > 1, torch.zeros_like(count), torch.zeros_like(count)
        for sweep in range(_MOST_SWEEPS):
            for slot in range(present.shape[1]):
                rows = (waiting & present[:, slot]).nonzero()[:, 0]
                if not len(rows):
                    break
                fresh = draw(world[rows].repeat_interleave(tries, 0)).unflatten(0, (-1, tries))
                candidates = torch.cat([objects[rows, slot, None], fresh], 1)
                counted = present[rows] & (slots != slot)
                log_weights = self._weigh(candidates, objects[rows], counted, slot)
                chosen = torch.multinomial(log_weights.softmax(1), 1)
                objects[rows, slot] = take(candidates, chosen)[:, 0]
                renewed[rows] += (chosen[:, 0] > 0) & (calm[rows] > 0)
            pairs = (present & waiting[:, None])[:, None] & (slots[:, None] < slots)
            rows, lower, upper = pairs.nonzero(as_tuple=True)
            values = self(objects[rows, lower], objects[rows, upper])
            calm = (calm + 1).index_fill_(0, rows[values < _STEEP], 0)
            if sweep + 1 >= _SWEEPS:
                waiting &= (calm == 0) | (
                    (renewed < _RENEWALS * count) & (calm <= _MOST_CALM_SWEEPS)
                )
                if not waiting.any():
                    return objects
                tries = min(2 * tries, 64)
        stuck = rows[values == -torch.inf]
        if not len(stuck):
            return objects
        raise ProgramError(
            f"the interaction leaves no room for {int(present[stuck].sum(1).min())} objects; "
            "lower max_objects, or give that count no probability"
        )

    def log_normalisers(self, most: int, world: Tensor, draw: Draw) -> Tensor:
        """``log Z_n`` for n in ``0..most``, by inserting one object at a time into a population.

        ``Z_(n+1) / Z_n`` is the mean of ``exp(U)`` for a fresh object among n settled ones.
        """
        scenes, tries = len(world), 4 if self.pairs.loops else 32
        objects = draw(world)[:, None]
        ratios = [world.new_zeros((), dtype=torch.float64)] * 2
        for count in range(1, most):
            fresh = draw(world.repeat_interleave(tries, 0)).unflatten(0, (scenes, tries))
            full = torch.ones_like(objects[..., 0], dtype=torch.bool)
            weights = self._weigh(fresh, objects, full, count).exp().flatten()
            if not weights.any():
                raise ProgramError(
                    f"the interaction leaves no room for {count + 1} objects; "
                    "lower max_objects, or give that count no probability"
                )
            ratios.append(weights.mean().log())
            chosen = torch.multinomial(weights, scenes, replacement=True)
            world = world[chosen // tries]
            objects = torch.cat([objects[chosen // tries], fresh.flatten(0, 1)[chosen, None]], 1)
        return torch.stack(ratios[: most + 1]).cumsum(0)
