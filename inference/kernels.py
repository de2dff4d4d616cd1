"""Markov moves for a plain Pyro model, which leave ``prior * likelihood^b`` invariant.

Continuous sites move together, without their constraints, by Hamiltonian Monte Carlo with the
particles' covariance as its metric, or by random walks and Gaussian jumps where there is no
gradient. Other sites are redrawn from their prior, all of a plate at once where that is valid.
"""

import math
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints, transforms

from inference.tempering import accept
from programs.sites import Site, elementwise_support
from programs.vectorized import Run, Vectorized, total


@dataclass
class Swarm:
    """Particles of a plain model, one for each row."""

    values: Tensor
    log_prior: Tensor
    log_likelihood: Tensor

    @staticmethod
    def of(run: Run) -> "Swarm":
        log_prior = run.log_prior
        likelihood = total(run.log_likelihoods).masked_fill(log_prior == -torch.inf, -torch.inf)
        return Swarm(run.values, log_prior, likelihood)

    def __getitem__(self, rows: Tensor) -> "Swarm":
        return Swarm(*(getattr(self, field.name)[rows] for field in fields(self)))

    def log_target(self, beta: Tensor) -> Tensor:
        return self.log_prior + beta * self.log_likelihood

    def take(self, other: "Swarm", accepted: Tensor) -> "Swarm":
        return Swarm(
            torch.where(accepted[:, None], other.values, self.values),
            torch.where(accepted, other.log_prior, self.log_prior),
            torch.where(accepted, other.log_likelihood, self.log_likelihood),
        )


class FreeSpace:
    """The continuous sites as one unconstrained vector."""

    def __init__(self, program: Vectorized) -> None:
        self.layout = program.layout
        self.parts: list[tuple[Site, transforms.Transform, torch.Size]] = []
        self.others: list[Site] = []
        for site in program.layout:
            transform = _bijection(site, site.name in program.roots)
            if transform is None:
                self.others.append(site)
            elif site.example.numel():
                self.parts.append((site, transform, transform.inverse_shape(site.example.shape)))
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
class Glide:
    """One move of all the continuous sites. The methods return the swarm and who moved."""

    program: Vectorized
    space: FreeSpace
    centre: Tensor
    root: Tensor  #: a square root of the covariance
    step: float
    leaps: int  #: leapfrog steps; 0 is a random walk, and -1 an independent Gaussian jump

    @staticmethod
    def fit(program: Vectorized, space: FreeSpace, swarm: Swarm, step: float) -> "Glide":
        free = space.release(swarm.values).double()
        count, width = free.shape
        covariance = free.T.cov(correction=0).reshape(width, width)
        # Shrink towards the diagonal, as few particles cannot estimate many correlations.
        variances = covariance.diagonal() + 1e-12 * (1 + free.mean(0).square())
        covariance = covariance.lerp(variances.diag(), min(1.0, (width / count) ** 2 * 4 + 1e-6))
        root = torch.linalg.cholesky(covariance).to(swarm.values.dtype)
        return Glide(program, space, free.mean(0).to(root.dtype), root, step, 0)

    def using(self, step: float, leaps: int) -> "Glide":
        return replace(self, step=step, leaps=leaps)

    def _score(self, free: Tensor, swarm: Swarm, beta: Tensor) -> tuple[Swarm, Tensor]:
        values, jacobian = self.space.constrain(free, swarm.values)
        scored = Swarm.of(self.program.run(values))
        return scored, scored.log_target(beta) + jacobian

    def force(self, free: Tensor, swarm: Swarm, beta: Tensor) -> tuple[Swarm, Tensor, Tensor]:
        """Also the gradient, in coordinates where the particles' covariance is the identity."""
        with torch.enable_grad():
            free = free.detach().requires_grad_()
            scored, density = self._score(free, swarm, beta)
            (gradient,) = torch.autograd.grad(density.sum(), free)
        scored = Swarm(*(getattr(scored, field.name).detach() for field in fields(scored)))
        return scored, density.detach(), gradient.nan_to_num(0.0, 0.0, 0.0) @ self.root

    def __call__(self, swarm: Swarm, beta: Tensor) -> tuple[Swarm, Tensor]:
        free = self.space.release(swarm.values)
        noise = torch.randn_like(free)
        # A step of random length reaches several scales, and keeps trajectories off cycles.
        step = self.step * (0.3 + torch.rand_like(free[:, :1]))
        if self.leaps > 0:
            _, before, force = self.force(free, swarm, beta)
            momentum = noise + step / 2 * force
            for leap in range(self.leaps, 0, -1):
                free = free + (step * momentum) @ self.root.T
                moved, after, force = self.force(free, swarm, beta)
                momentum = momentum + step * force * (1.0 if leap > 1 else 0.5)
            correction = (noise.square().sum(1) - momentum.square().sum(1)) / 2
        else:
            before = swarm.log_target(beta) + self.space.constrain(free, swarm.values)[1]
            if self.leaps == 0:
                free, correction = free + (step * noise) @ self.root.T, torch.zeros_like(before)
            else:
                offset = (free - self.centre).T
                white = torch.linalg.solve_triangular(self.root, offset, upper=False)
                free = self.centre + noise @ self.root.T
                correction = (noise.square().sum(1) - white.square().sum(0)) / 2
            moved, after = self._score(free, swarm, beta)
        accepted = accept(after - before + correction)
        return swarm.take(moved, accepted), accepted


@dataclass(frozen=True)
class Redraw:
    """Redraw a site from its prior: a random ``share`` of its batch elements, or each separately."""

    program: Vectorized
    site: Site
    share: float = 1.0
    separately: bool = False

    def __call__(self, swarm: Swarm, beta: Tensor) -> tuple[Swarm, Tensor]:
        site, count = self.site, len(beta)
        elements = site.fn.batch_shape.numel()
        chosen = torch.rand(count, elements, device=beta.device).argsort(1) < self.share * elements
        blanked = self._mix(torch.full_like(swarm.values, torch.nan), swarm.values, chosen)
        proposed = self.program.run(blanked, mode="draw")
        before = self.program.run(swarm.values, mode="detail" if self.separately else "score")
        if self.separately:
            after = self.program.run(proposed.values, mode="detail")
            gains = self._by_element(after, beta) - self._by_element(before, beta)
            chosen = accept(gains)
            moved = self.program.run(self._mix(proposed.values, swarm.values, chosen))
            change = self._others(moved, beta) - self._others(before, beta)
            predicted = gains.where(chosen, 0.0).sum(1)
            slack = 1e-4 * (1 + self._others(before, beta).abs())
            if not ((change - predicted).abs() <= slack).all():
                raise Entangled
            return Swarm.of(moved), chosen
        accepted = accept(self._others(proposed, beta) - self._others(before, beta))
        return swarm.take(Swarm.of(proposed), accepted), accepted

    def _mix(self, new: Tensor, old: Tensor, chosen: Tensor) -> Tensor:
        mask = torch.zeros_like(old, dtype=torch.bool)
        mask[:, self.site.columns] = chosen.repeat_interleave(self.site.fn.event_shape.numel(), 1)
        return torch.where(mask, new, old)

    def _others(self, run: Run, beta: Tensor) -> Tensor:
        """The log target less this site's prior, which cancels against the proposal."""
        own = run.log_probs[:, self.program.layout.names.index(self.site.name)]
        return Swarm.of(run).log_target(beta) - own

    def _by_element(self, run: Run, beta: Tensor) -> Tensor:
        """The terms that belong to each of the site's batch elements, ``[K, elements]``."""
        shape = self.site.fn.batch_shape
        result = beta.new_zeros(len(beta), *shape)
        for name, terms in run.elements.items():
            own = terms.shape[1:]
            aligned = len(own) >= len(shape) and all(
                a in (1, b) for a, b in zip(shape[::-1], own[::-1])
            )
            if aligned and name != self.site.name:
                terms = terms.double().sum_to_size(
                    len(beta), *[1] * (len(own) - len(shape)), *shape
                )
                power = beta if name in self.program.observed else torch.ones_like(beta)
                result += (terms.flatten(1) * power[:, None]).view(result.shape)
        return result.view(len(beta), -1)


class Entangled(Exception):
    """A site's batch elements act on the density together, so cannot be accepted one by one."""
