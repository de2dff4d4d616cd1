"""The log likelihood of many whole scenes, for importance sampling, by the same kernels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from inference.scenes import coordinates, noise
from inference.scenes.chain import Chain
from inference.scenes.kernels import jobs
from inference.scenes.kernels.state import DEPTH, NOISE
from inference.scenes.target import Target
from programs.batch import Scenes
from programs.prior import Prior

_PRECISE = 1e4  # nats
_KNOTS = np.array([0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512])  # rungs from the likeliest


def rows_of(prior: Prior, scenes: Scenes) -> np.ndarray:
    """The objects that are present, scene by scene, as the kernels hold them."""
    objects, owners = scenes.objects[scenes.present], scenes.present.nonzero()[:, 0]
    rows = coordinates.as_rows(objects, prior.locate(objects, scenes.world[owners]))
    rows[:, DEPTH] = scenes.depth[scenes.present].numpy(force=True)
    return rows


class Scorer:
    """Scores scenes against a batch of images, which share their ladder of noise levels."""

    def __init__(self, targets: Sequence[Target], device: torch.device) -> None:
        self.targets, self.device = targets, device
        self.scene, self.ladder = targets[0].scene, targets[0].ladder
        self.prior = self.scene.prior(device)
        self.pixels = torch.stack([target.observation.pixels for target in targets]).to(device)
        self._chains = [Chain(target, 0) for target in targets]
        self._constants = [target.image_constant() for target in targets]

    def _hold(self, chain: Chain, scenes: Scenes) -> None:
        worlds = coordinates.as_rows(scenes.world)
        worlds[:, NOISE] = scenes.noise.numpy(force=True) + 0.5
        chain.hold(rows_of(self.prior, scenes), scenes.count.numpy(force=True), worlds)

    def score(self, scenes: Scenes, image: Tensor) -> Tensor:
        """Scenes with the same noise are compared with one of them, at the pixels that differ."""
        scores, owners = np.empty(len(scenes)), image.numpy(force=True)
        for index in np.unique(owners):
            chain, own = self._chains[index], np.flatnonzero(owners == index)
            self._hold(chain, scenes[torch.from_numpy(own).to(self.device)])
            groups = chain.state.draw_worlds[:, NOISE]
            if chain.status.likelihood_reads_world:
                groups = np.arange(len(own))
            for group in np.unique(groups):
                members = np.flatnonzero(groups == group).tolist()
                first = chain.do([(jobs.LOAD, 0, members[0]), (jobs.SCORE, 0, 0)])
                chain.do([(jobs.COMPARE, 0, member) for member in members])
                changes = chain.state.draw_facts[members, jobs.LOG_LIKELIHOOD]
                if changes.max() > _PRECISE:  # a difference from a poor scene is rounded
                    first = chain.do(
                        [(jobs.LOAD, 0, members[changes.argmax()]), (jobs.SCORE, 0, 0)]
                    )
                    chain.do([(jobs.COMPARE, 0, member) for member in members])
                    changes = chain.state.draw_facts[members, jobs.LOG_LIKELIHOOD]
                scores[own[members]] = first + changes + self._constants[index]
        return torch.from_numpy(scores).to(self.device)

    def noise_profile(self, scenes: Scenes) -> Tensor:
        """``[images, rungs]``: the log likelihood of each noise level, given one scene for each
        image. It is exact at its peak, and interpolated further out."""
        profiles, rungs = [], np.arange(self.ladder.rungs)
        for index, chain in enumerate(self._chains):
            self._hold(chain, scenes[index : index + 1])
            chain.do([(jobs.LOAD, 0, 0)])
            noise.fit(chain)
            knots = np.unique(
                (int(chain.world[NOISE]) + np.append(_KNOTS, -_KNOTS)).clip(0, rungs[-1])
            )
            profiles.append(
                np.interp(rungs, knots, [noise.log_likelihood(chain, k) for k in knots])
            )
        return torch.from_numpy(np.stack(profiles)).to(self.device)
