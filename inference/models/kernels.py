"""Metropolis-Hastings moves of all a plain model's continuous sites at once.

Each leaves the tempered target invariant, and takes its shape from the particles' spread. A shape
fitted to the particles that it moves would favour them, and with a hundred dimensions add several
nats to the evidence. So each half of the particles is moved in the shape of the other.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from inference.models.mixtures import Mixture
from inference.models.target import Particles, Target
from inference.particles.tempering import accept

_LANDMARKS = 512
_MOST_LEAPS = 16


@dataclass(frozen=True)
class Shape:
    """The spread of the particles, once for each half of those that will be moved."""

    mixtures: list[Mixture]
    roots: list[Tensor]  #: square roots of the covariances within a component
    landmarks: list[Tensor]  #: some of the particles

    @staticmethod
    def fit(free: Tensor, components: int = 1) -> "Shape":
        shape = Shape([], [], [])
        for half in reversed(free.tensor_split(2) if len(free) > 1 else (free, free)):
            mixture = Mixture.fit(half, components)
            scaled = mixture.roots * mixture.weights.sqrt()[:, None, None]
            pooled = torch.linalg.qr(scaled.mT.flatten(0, 1), "r").R.T if components > 1 else None
            shape.roots.append(mixture.roots[0] if pooled is None else pooled)
            shape.mixtures.append(mixture.defended(0.1))
            shape.landmarks.append(half[:: math.ceil(len(half) / _LANDMARKS)].clone())
        return shape

    def stretch(self, vectors: Tensor) -> Tensor:
        """From coordinates in which the covariance is the identity."""
        return torch.cat([v @ root.T for v, root in zip(vectors.tensor_split(2), self.roots)])

    def pull_back(self, gradients: Tensor) -> Tensor:
        return torch.cat([g @ root for g, root in zip(gradients.tensor_split(2), self.roots)])

    def differences(self, count: int) -> Tensor:
        """For each particle, the vector between two random landmarks."""
        pairs = torch.randint(2**30, (count, 2), device=self.roots[0].device).tensor_split(2)
        ends = [points[pair % len(points)] for points, pair in zip(self.landmarks, pairs)]
        return torch.cat(ends).diff(dim=1)[:, 0]


@dataclass(frozen=True)
class Kernel:
    """Calling it returns the particles, and which of them moved."""

    target: Target
    shape: Shape
    step: float = 1.0

    def propose(self, particles: Particles, beta: Tensor) -> tuple[Particles, Tensor | float]:
        """New particles, and ``log q(old | new) - log q(new | old)``."""
        raise NotImplementedError

    def steps(self, free: Tensor) -> Tensor:
        """A step of random length reaches several scales, and keeps trajectories off cycles."""
        return self.step * (0.3 + torch.rand_like(free[:, :1]))

    def __call__(self, particles: Particles, beta: Tensor) -> tuple[Particles, Tensor]:
        moved, correction = self.propose(particles, beta)
        after = moved.log_target(beta)
        accepted = accept(after - particles.log_target(beta) + correction) & after.isfinite()
        return moved.where(accepted, particles), accepted


class RandomWalk(Kernel):
    def propose(self, particles: Particles, beta: Tensor) -> tuple[Particles, float]:
        free = self.target.free(particles)
        steps = self.shape.stretch(self.steps(free) * torch.randn_like(free))
        return self.target.moved(particles, free + steps), 0.0


class DifferentialEvolution(Kernel):
    """A step by the difference between two other particles, which crosses between modes."""

    def propose(self, particles: Particles, beta: Tensor) -> tuple[Particles, float]:
        free = self.target.free(particles) + self.shape.differences(len(particles))
        return self.target.moved(particles, free), 0.0


class Independence(Kernel):
    """A draw from the mixture."""

    def propose(self, particles: Particles, beta: Tensor) -> tuple[Particles, Tensor]:
        drawn, ratios = [], []
        for half, mixture in zip(self.target.free(particles).tensor_split(2), self.shape.mixtures):
            drawn.append(mixture.sample(len(half)))
            ratios.append(mixture.log_prob(half) - mixture.log_prob(drawn[-1]))
        return self.target.moved(particles, torch.cat(drawn)), torch.cat(ratios)


class Hamiltonian(Kernel):
    """Leapfrog steps along the gradient, for about a quarter of a Gaussian's period."""

    def propose(self, particles: Particles, beta: Tensor) -> tuple[Particles, Tensor]:
        target, shape, free = self.target, self.shape, self.target.free(particles)
        noise, step = torch.randn_like(free), self.steps(free)
        momentum = noise + step / 2 * shape.pull_back(target.gradient(particles.values, beta)[1])
        for leap in range(min(math.ceil(1.8 / self.step), _MOST_LEAPS), 0, -1):
            free = free + shape.stretch(step * momentum)
            rows = particles.values.index_copy(1, target.space.columns, free)
            moved, gradient = target.gradient(rows, beta)
            momentum = momentum + step * shape.pull_back(gradient) * (1.0 if leap > 1 else 0.5)
        return moved, (noise.square().sum(1) - momentum.square().sum(1)) / 2


@dataclass(frozen=True)
class Switch:
    """Go between centred and non-centred coordinates, so that moves in the two are interwoven
    (Yu and Meng, 2011). What is a funnel in one is usually round in the other."""

    source: Target
    target: Target

    def __call__(self, particles: Particles, beta: Tensor) -> tuple[Particles, None]:
        return self.target.score(self.source.space.switch(particles.values)), None
