"""Mixtures of Student's t distributions, as proposals and as a place to start."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from programs.batch import Rows

_ITERATIONS = 8  #: of EM; a proposal need not be the best fit
_MOST_POINTS, _MOST_COMPONENTS = 4000, 12


@dataclass
class Mixture(Rows):
    """One row for each component."""

    weights: Tensor
    centres: Tensor
    roots: Tensor  #: lower triangular square roots of the scale matrices
    freedoms: Tensor

    @staticmethod
    def around(weights: Tensor, centres: Tensor, roots: Tensor) -> "Mixture":
        """Close to these Gaussians in any dimension, but with tails that hold stray particles."""
        return Mixture(weights, centres, roots, torch.full_like(weights, 5 + 2 * centres.shape[1]))

    @staticmethod
    def fit(points: Tensor, components: int = 1) -> "Mixture":
        """The points' mean and covariance, or a Gaussian mixture fitted by EM."""
        points = points[:: math.ceil(len(points) / _MOST_POINTS)]
        if components == 1:
            return _from_moments(points, torch.ones_like(points[None, :, 0]))
        # Ranks keep a heavy tail, or one coordinate's units, from deciding the first clusters.
        ranks = points.argsort(0).argsort(0).to(points.dtype)
        seeds = ranks[torch.randperm(len(points), device=points.device)[:components]]
        shares = (-torch.cdist(seeds, ranks)).softmax(0)
        for _ in range(_ITERATIONS):
            mixture = _from_moments(points, shares[shares.sum(1) > points.shape[1] + 4])
            shares = mixture.log_terms(points).softmax(0)
        return mixture

    def defended(self, share: float) -> "Mixture":
        """With this share given to wider copies of the components, whose tails are heavy."""
        wide = Mixture(
            share * self.weights, self.centres, 1.5 * self.roots, 0 * self.freedoms + 3.0
        )
        return Mixture.cat([self.replace(weights=(1 - share) * self.weights), wide])

    def distances(self, points: Tensor) -> Tensor:
        """``[components, points]``: squared Mahalanobis distances."""
        solved = (
            torch.linalg.solve_triangular(root.T, points - centre, upper=True, left=False)
            for centre, root in zip(self.centres, self.roots)
        )
        return torch.stack([each.square().sum(1) for each in solved])

    def log_terms(self, points: Tensor) -> Tensor:
        """``[components, points]``: each one's weighted log density."""
        freedoms, width = self.freedoms[:, None], self.centres.shape[1]
        volumes = self.roots.diagonal(dim1=1, dim2=2).log().sum(1, keepdim=True)
        volumes = volumes + width / 2 * (math.pi * freedoms).log() + (freedoms / 2).lgamma()
        peaks = self.weights[:, None].log() + ((freedoms + width) / 2).lgamma() - volumes
        return peaks - (freedoms + width) / 2 * (self.distances(points) / freedoms).log1p()

    def log_prob(self, points: Tensor) -> Tensor:
        return self.log_terms(points).logsumexp(0)

    def sample(self, count: int) -> Tensor:
        points = self.centres.new_empty(count, self.centres.shape[1]).normal_()
        if not count:
            return points
        choices = torch.multinomial(self.weights, count, replacement=True)
        freedoms = self.freedoms[choices, None]
        points *= (freedoms / torch.distributions.Chi2(freedoms, False).sample()).sqrt()
        for index, (centre, root) in enumerate(zip(self.centres, self.roots)):
            rows = (choices == index).nonzero()[:, 0]
            points[rows] = centre + points[rows] @ root.T
        return points


def affordable_components(points: Tensor) -> int:
    """As many as these points can estimate the covariances of."""
    return min(max(len(points) // (40 + 24 * points.shape[1]), 1), _MOST_COMPONENTS)


def _from_moments(points: Tensor, shares: Tensor) -> Mixture:
    """A component for each row of ``shares``, which says how much of each point it has."""
    counts, width = shares.sum(1), points.shape[1]
    centres = shares @ points / counts[:, None]
    offsets = (points - centres[:, None]) * (shares / counts[:, None]).sqrt()[..., None]
    covariances = offsets.mT @ offsets
    # Shrink towards the diagonal, as few points cannot estimate many correlations. It must vanish
    # quickly with more: a share of 1e-4 spoils the fit to a regression on collinear columns.
    limits = torch.finfo(points.dtype)
    floor = (100 * limits.eps * centres).square() + limits.tiny**0.5
    variances = (covariances.diagonal(dim1=1, dim2=2) + floor).diag_embed()
    shrinkage = ((-counts / (2 * width)).exp() + 100 * limits.eps).clamp(max=1.0)
    roots, failed = torch.linalg.cholesky_ex(covariances.lerp(variances, shrinkage[:, None, None]))
    roots = roots.where(failed[:, None, None] == 0, variances.sqrt())
    return Mixture.around(counts / counts.sum(), centres, roots)
