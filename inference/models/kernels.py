"""Moves of all a plain model's continuous sites at once, without their constraints.

Each leaves ``prior * likelihood^b`` invariant, and takes its shape from the particles' spread.
A shape fitted to the particles that it moves would favour them, and with a hundred dimensions add
several nats to the evidence. So each half of the particles is moved in the shape of the other.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints, transforms

from inference.models.gibbs import Particles
from inference.particles.tempering import accept
from programs.sites import Site, elementwise_support
from programs.vectorized import Vectorized

_LANDMARKS = 512
_MOST_LEAPS = 10


class Unconstrained:
    """The continuous sites as one unconstrained vector."""

    def __init__(self, program: Vectorized) -> None:
        self.program, self.layout = program, program.layout
        self.parts: list[tuple[Site, transforms.Transform, torch.Size]] = []
        self.others: list[Site] = []
        for site in program.layout:
            transform = _bijection(site, site.name in program.roots)
            if transform is None:
                self.others.append(site)
            elif site.example.numel():
                self.parts.append((site, transform, transform.inv(site.example).shape))
        self.sizes = [math.prod(shape) for _, _, shape in self.parts]

    def release(self, values: Tensor) -> Tensor:
        sites = self.layout.unpack(values)
        free = [t.inv(sites[site.name]).reshape(len(values), -1) for site, t, _ in self.parts]
        return torch.cat(free, 1).nan_to_num(posinf=80.0, neginf=-80.0)

    def constrain(self, free: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """``values`` with these continuous sites, and the log Jacobian."""
        sites, jacobian = {}, free.new_zeros(len(free), dtype=torch.float64)
        for (site, transform, shape), piece in zip(self.parts, free.split(self.sizes, 1)):
            piece = piece.reshape(-1, *shape)
            value = transform(piece)
            if transform is not transforms.identity_transform:
                terms = transform.log_abs_det_jacobian(piece, value)
                jacobian = jacobian + terms.reshape(len(free), -1).sum(1)
            sites[site.name] = site.wrap(value)
        return self.layout.pack(sites, values), jacobian


def _bijection(site: Site, fixed: bool) -> transforms.Transform | None:
    if site.discrete:
        return None
    support = elementwise_support(site.fn)
    bounds = [getattr(support, name, None) for name in ("lower_bound", "upper_bound")]
    # Bounds that may follow another site cannot be mapped away, so steps past them are rejected.
    shifting = not fixed and any(isinstance(bound, Tensor) for bound in bounds)
    if shifting or site.period is not None or support is constraints.real:
        return transforms.identity_transform
    try:
        return biject_to(site.fn.support)
    except NotImplementedError:
        return None


@dataclass(frozen=True)
class Shape:
    """The spread of the particles, once for each half of those that will be moved."""

    centres: list[Tensor]
    roots: list[Tensor]  #: lower triangular square roots of the covariances
    landmarks: list[Tensor]  #: some of the particles

    @staticmethod
    def fit(free: Tensor, fits: Tensor, share: float = 1.0) -> "Shape":
        """Of the ``share`` of each half that has the highest ``fits``."""
        shape = Shape([], [], [])
        halves = zip(free.tensor_split(2), fits.tensor_split(2))
        for half, scores in reversed([*halves] if len(free) > 1 else [(free, fits)] * 2):
            if share < 1:
                half = half[scores.topk(math.ceil(share * len(half))).indices]
            (count, width), centre = half.shape, half.double().mean(0)
            offsets = half - centre
            covariance = offsets.T @ offsets / count
            # Shrink towards the diagonal, as few particles cannot estimate many correlations.
            variances = covariance.diagonal() + 1e-12 * (1 + centre.square())
            covariance = covariance.lerp(variances.diag(), min(1.0, (width / count) ** 2 + 1e-8))
            shape.centres.append(centre.to(free.dtype))
            shape.roots.append(torch.linalg.cholesky(covariance).to(free.dtype))
            shape.landmarks.append(half[:: math.ceil(count / _LANDMARKS)].clone())
        return shape

    def stretch(self, vectors: Tensor) -> Tensor:
        """From coordinates in which the covariance is the identity."""
        return torch.cat([v @ root.T for v, root in zip(vectors.tensor_split(2), self.roots)])

    def pull_back(self, gradients: Tensor) -> Tensor:
        return torch.cat([g @ root for g, root in zip(gradients.tensor_split(2), self.roots)])

    def place(self, standard: Tensor) -> Tensor:
        halves = zip(self.stretch(standard).tensor_split(2), self.centres)
        return torch.cat([half + centre for half, centre in halves])

    def log_student(self, free: Tensor, freedom: int) -> Tensor:
        """The log density of a t distribution with this shape, up to a constant."""
        terms = []
        for half, centre, root in zip(free.tensor_split(2), self.centres, self.roots):
            standard = torch.linalg.solve_triangular(root.T, half - centre, upper=True, left=False)
            distance = (standard.square().sum(1) / freedom).log1p()
            terms.append(-(freedom + len(root)) / 2 * distance - root.diagonal().log().sum())
        return torch.cat(terms)

    def differences(self, count: int) -> Tensor:
        """For each particle, the vector between two random landmarks."""
        pairs = torch.randint(2**30, (count, 2), device=self.roots[0].device).tensor_split(2)
        ends = [points[pair % len(points)] for points, pair in zip(self.landmarks, pairs)]
        return torch.cat(ends).diff(dim=1)[:, 0]


@dataclass(frozen=True)
class Kernel:
    """A Metropolis-Hastings move. Calling it returns the swarm, and which particles moved."""

    space: Unconstrained
    shape: Shape
    step: float = 1.0

    def propose(self, free: Tensor) -> tuple[Tensor, Tensor | float]:
        """New positions, and ``log q(old | new) - log q(new | old)``."""
        raise NotImplementedError

    def score(self, free: Tensor, swarm: Particles, beta: Tensor) -> tuple[Particles, Tensor]:
        values, jacobian = self.space.constrain(free, swarm.values)
        scored = Particles.of(self.space.program.run(values))
        return scored, scored.log_target(beta) + jacobian

    def steps(self, free: Tensor) -> Tensor:
        """A step of random length reaches several scales, and keeps trajectories off cycles."""
        return self.step * (0.3 + torch.rand_like(free[:, :1]))

    def __call__(self, swarm: Particles, beta: Tensor) -> tuple[Particles, Tensor]:
        free = self.space.release(swarm.values)
        before = swarm.log_target(beta) + self.space.constrain(free, swarm.values)[1]
        free, correction = self.propose(free)
        moved, after = self.score(free, swarm, beta)
        accepted = accept(after - before + correction)
        return moved.where(accepted, swarm), accepted


class RandomWalk(Kernel):
    """A random walk."""

    def propose(self, free: Tensor) -> tuple[Tensor, float]:
        return free + self.shape.stretch(self.steps(free) * torch.randn_like(free)), 0.0


class DifferentialEvolution(Kernel):
    """A step by the difference between two other particles, which crosses between modes."""

    def propose(self, free: Tensor) -> tuple[Tensor, float]:
        return free + self.shape.differences(len(free)), 0.0


@dataclass(frozen=True)
class Independence(Kernel):
    """An independent draw from Student's t, whose tails let stray particles come back.

    With ``inner`` shapes it is an equal mixture. Fitted to ever better-fitting particles, they
    follow a funnel down its neck, as in a regression whose noise is unknown.
    """

    inner: tuple[Shape, ...] = ()

    def propose(self, free: Tensor) -> tuple[Tensor, Tensor]:
        (count, width), shapes = free.shape, (self.shape, *self.inner)
        freedom = 5 + 2 * width
        radii = torch.distributions.Chi2(free.new_full((), freedom), False).sample((count, 1))
        noise = torch.randn_like(free) * (freedom / radii).sqrt()
        choice, drawn = torch.randint(len(shapes), (count, 1), device=free.device), free
        for index, shape in enumerate(shapes):
            drawn = shape.place(noise).where(choice == index, drawn)
        old, new = (
            torch.stack([shape.log_student(v, freedom) for shape in shapes]).logsumexp(0)
            for v in (free, drawn)
        )
        return drawn, old - new


class Hamiltonian(Kernel):
    """Leapfrog steps along the gradient, for about a quarter of a Gaussian's period."""

    def force(
        self, free: Tensor, swarm: Particles, beta: Tensor
    ) -> tuple[Particles, Tensor, Tensor]:
        """Also the gradient. It is taken chunk by chunk, since its graph holds every term."""
        parts, size = [], self.space.program.chunk
        for rows in (slice(start, start + size) for start in range(0, len(free), size)):
            with torch.enable_grad():
                position = free[rows].detach().requires_grad_()
                scored, density = self.score(position, swarm[rows], beta[rows])
                (gradient,) = torch.autograd.grad(density.sum(), position)
            parts.append([value.detach() for value in (*vars(scored).values(), density, gradient)])
        *scores, density, gradient = map(torch.cat, zip(*parts))
        return Particles(*scores), density, self.shape.pull_back(gradient.nan_to_num(0.0, 0.0, 0.0))

    def __call__(self, swarm: Particles, beta: Tensor) -> tuple[Particles, Tensor]:
        free = self.space.release(swarm.values)
        noise, step = torch.randn_like(free), self.steps(free)
        _, before, force = self.force(free, swarm, beta)
        momentum = noise + step / 2 * force
        for leap in range(min(math.ceil(1.8 / self.step), _MOST_LEAPS), 0, -1):
            free = free + self.shape.stretch(step * momentum)
            moved, after, force = self.force(free, swarm, beta)
            momentum = momentum + step * force * (1.0 if leap > 1 else 0.5)
        accepted = accept(after - before + (noise.square().sum(1) - momentum.square().sum(1)) / 2)
        return moved.where(accepted, swarm), accepted
