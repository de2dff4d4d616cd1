"""Eight schools and a logistic regression, with reference moments that owe nothing to a sampler."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

# Rubin (1981): each school's estimated effect of coaching, and its standard error.
EFFECTS = torch.tensor([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0])
ERRORS = torch.tensor([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0])

_generator = np.random.default_rng(0)
_features = _generator.normal(size=(500, 10)) + 0.7 * _generator.normal(size=(500, 1))
_labels = _generator.logistic(size=500) < _features @ _generator.normal(0, 0.5, 10)
FEATURES, LABELS = torch.tensor(_features).float(), torch.tensor(_labels).float()


def schools() -> None:
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", 8):
        eta = pyro.sample("eta", dist.Normal(0.0, 1.0))
        pyro.sample("effect", dist.Normal(mu + tau * eta, ERRORS), obs=EFFECTS)


def logistic() -> None:
    w = pyro.sample("w", dist.Normal(torch.zeros(10), 2.5).to_event(1))
    with pyro.plate("row", len(LABELS)):
        pyro.sample("label", dist.Bernoulli(logits=FEATURES @ w), obs=LABELS)


def schools_moments() -> tuple[Tensor, Tensor]:
    """Given mu and tau each eta is Gaussian, which leaves a grid of two dimensions."""
    axes = torch.arange(-20, 30, 0.1).double(), torch.arange(0.025, 100, 0.05).double()
    mu, tau = torch.cartesian_prod(*axes)[..., None].unbind(1)
    variance = tau**2 + ERRORS**2
    prior = dist.Normal(0.0, 5.0).log_prob(mu) + dist.HalfCauchy(5.0).log_prob(tau)
    weights = (prior[:, 0] + dist.Normal(mu, variance.sqrt()).log_prob(EFFECTS).sum(1)).softmax(0)
    means = torch.cat([mu, tau, tau * (EFFECTS - mu) / variance], 1)
    variances = torch.cat([0 * mu, 0 * tau, ERRORS**2 / variance], 1)
    mean = weights @ means
    return mean, (weights @ (variances + (means - mean) ** 2)).sqrt()


def logistic_moments() -> tuple[Tensor, Tensor]:
    """Importance sampling from a widened Laplace approximation, good to 0.003 sd."""
    x, signs = FEATURES.double(), 2 * LABELS.double() - 1
    mode = x.new_zeros(10)
    for _ in range(20):
        p = (x @ mode).sigmoid()
        precision = x.T * (p * (1 - p)) @ x + torch.eye(10) / 2.5**2
        mode += torch.linalg.solve(precision, x.T @ (LABELS - p) - mode / 2.5**2)
    noise = torch.randn(200_000, 10, generator=torch.Generator().manual_seed(0)).double()
    w = mode + 1.1 * noise @ torch.linalg.cholesky(precision.inverse()).T
    fits = [torch.nn.functional.logsigmoid(part @ x.T * signs).sum(1) for part in w.split(1000)]
    weights = (torch.cat(fits) + (noise**2 - (w / 2.5) ** 2).sum(1) / 2).softmax(0)
    mean = weights @ w
    return mean, (weights @ (w - mean) ** 2).sqrt()


@dataclass(frozen=True)
class Problem:
    name: str
    model: Callable[[], None]
    sites: tuple[str, ...]
    moments: Callable[[], tuple[Tensor, Tensor]]  #: the mean and sd of each element of the sites

    def table(self, values: Mapping[str, Tensor], leading: int = 1) -> Tensor:
        """The sites side by side, after their ``leading`` dimensions."""
        return torch.cat([values[name][..., None].flatten(leading) for name in self.sites], -1)


PROBLEMS = [
    Problem("eight schools", schools, ("mu", "tau", "eta"), schools_moments),
    Problem("logistic regression", logistic, ("w",), logistic_moments),
]
