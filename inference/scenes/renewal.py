"""A move that replaces the whole scene, for an image that says little of it.

Where a discrete site of the world sets the objects' prior, it can change only while every object
suits both values, which may almost never be. This move chooses among the current scene and fresh
ones from the prior, in proportion to ``likelihood exp(sum(U)) / Z_n`` (iterated importance
resampling; Andrieu, Doucet and Holenstein, 2010).
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from inference.scenes import coordinates
from inference.scenes.chain import Chain
from inference.scenes.kernels import jobs
from inference.scenes.kernels.state import DEPTH, NOISE, SITES
from inference.scenes.scoring import Scorer, rows_of
from inference.scenes.target import Target
from programs.batch import Scenes
from programs.prior import Prior

INTERVAL = 4  #: draws between two such moves
_TRIES, _PILOT = 48, 256  # fresh scenes: in one move, and to see whether it is of any use
_USEFUL = 0.1  # the least ESS of the pilot's likelihoods, as a share
_MOST_SLOTS, _MOST_MOVES = 16, 2000


def _log_interaction(prior: Prior, scenes: Scenes) -> Tensor:
    """``sum(U) - log Z_n``."""
    if not prior.interaction:
        return torch.zeros(len(scenes), dtype=torch.float64)
    total = prior.interaction.total(scenes.objects, scenes.present, scenes.depth)
    kinds = scenes.world[:, prior.shaping_columns].unique(dim=0, return_inverse=True)[1]
    for kind in kinds.unique():
        alike = kinds == kind
        total[alike] -= prior.log_normalisers(scenes.world[alike][0])[scenes.count[alike]]
    return total


def _fresh(target: Target, count: int) -> tuple[Scenes, Tensor]:
    """Scenes whose objects ignore one another, and their log likelihoods as a chain has them."""
    prior = target.prior
    worlds = prior.world.sample(count).values
    present = torch.arange(prior.slots) < target.log_counts.exp().multinomial(count, True)[:, None]
    objects = prior.draw(worlds.repeat_interleave(prior.slots, 0)).unflatten(0, present.shape)
    noise = torch.randint(target.ladder.rungs, (count,))
    scenes = Scenes(objects, present, torch.rand(present.shape), worlds, noise)
    scores = Scorer([target], prior.device).score(scenes, torch.zeros_like(noise))
    return scenes, scores - target.image_constant()


@dataclass
class Renewal:
    """One chain's fresh scenes, of which each is offered once."""

    scenes: Scenes
    log_likelihoods: Tensor
    log_interactions: Tensor
    used: int = 0

    @staticmethod
    def for_runs(target: Target, draws: int, runs: int) -> "list[Renewal | None]":
        """``None`` for each run, unless the move is both needed and likely to be accepted."""
        prior = target.prior
        needed = prior.slots <= _MOST_SLOTS and prior.has_world and bool(prior.shaping_columns)
        needed = needed and bool(prior.world_columns.discrete[prior.shaping_columns].all())
        if not needed or not target.held.isnan().all():
            return [None] * runs
        if not _fresh(target, _PILOT)[1].softmax(0).square().sum() < 1 / (_USEFUL * _PILOT):
            return [None] * runs
        size = _TRIES * min(draws // INTERVAL + 1, _MOST_MOVES)
        pools = [_fresh(target, size) for _ in range(runs)]
        return [Renewal(*pool, _log_interaction(prior, pool[0])) for pool in pools]

    def __call__(self, chain: Chain) -> None:
        """Move a chain whose last draw is its current scene."""
        prior, tries = chain.target.prior, slice(self.used, self.used + _TRIES)
        rows, _, worlds = (torch.from_numpy(part).to(prior.survey) for part in chain.held([-1]))
        present = torch.ones(1, len(rows), dtype=torch.bool)
        now = Scenes(
            rows[None, :, SITES:], present, rows[None, :, DEPTH], worlds[:, SITES:], worlds
        )
        own = chain.do([(jobs.SCORE, 0, 0)]) + _log_interaction(prior, now)
        others = chain.status.power * self.log_likelihoods[tries] + self.log_interactions[tries]
        log_weights = torch.cat([own, others]).numpy()
        if chosen := int(np.argmax(log_weights + chain.random.gumbel(size=len(log_weights)))):
            scene = self.scenes[tries][chosen - 1 : chosen]
            world = coordinates.as_rows(scene.world)
            world[:, NOISE] = scene.noise.numpy() + 0.5
            chain.hold(rows_of(prior, scene), scene.count.numpy(), world)
            chain.do([(jobs.LOAD, 0, 0), (jobs.ASSESS, 0, 0)])  # which gives each row its log prior
        self.used += _TRIES
