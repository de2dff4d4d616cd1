"""Awkward models whose evidence, and the mean and sd of one quantity, are known exactly."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import special, stats
from torch import Tensor


@dataclass(frozen=True)
class Problem:
    name: str
    model: Any
    data: Any
    log_evidence: float
    mean: float
    sd: float
    quantity: Callable[[dict[str, Tensor]], Tensor] = lambda sites: sites["x"]


def on_grid(grid: np.ndarray, log_joint: np.ndarray) -> tuple[float, float, float]:
    """The log evidence, mean and sd of a density on an even grid."""
    weights = special.softmax(log_joint)
    mean, cell = weights @ grid, math.log(grid[1] - grid[0])
    return special.logsumexp(log_joint) + cell, mean, math.sqrt(weights @ (grid - mean) ** 2)


def first(sites: dict[str, Tensor]) -> Tensor:
    return sites["x"][..., 0]


def log_of(sites: dict[str, Tensor]) -> Tensor:
    return sites["x"].double().log()


def vector(loc: float, scale: float, size: int) -> Any:
    return dist.Normal(loc, scale).expand([size]).to_event(1)


def counts(rate: float, shape: float, random: Any) -> Problem:
    y, inverse = random.poisson(rate, 20), shape / max(rate, 1)

    def model() -> None:
        x = pyro.sample("x", dist.Gamma(shape, inverse))
        pyro.sample("y", dist.Poisson(x).expand([20]))

    a, b = shape + y.sum(), inverse + 20
    evidence = shape * math.log(inverse) - math.lgamma(shape) + math.lgamma(a) - a * math.log(b)
    evidence -= special.gammaln(y + 1).sum()
    name = f"Poisson {rate:g} under Gamma({shape:g})"
    return Problem(name, model, {"y": y}, evidence, a / b, a**0.5 / b)


def offset(centre: float, random: Any) -> Problem:
    y = centre + random.normal(size=100)

    def model() -> None:
        pyro.sample("y", vector(pyro.sample("x", dist.Normal(centre, centre / 10)), 1.0, 100))

    evidence = stats.norm.logpdf(y, y.mean()).sum() + math.log(math.tau / 100) / 2
    evidence += stats.norm.logpdf(y.mean(), centre, centre / 10)
    return Problem(f"data near {centre:g}", model, {"y": y}, evidence, y.mean(), 0.1)


def sparse(size: int, concentration: float) -> Problem:
    y, prior = np.zeros(size), np.full(size, concentration)
    y[[0, size // 2, -1]] = 30, 10, 3

    def model() -> None:
        pyro.sample(
            "y", dist.Multinomial(43, pyro.sample("x", dist.Dirichlet(torch.tensor(prior))))
        )

    answer = stats.beta(30 + concentration, 13 + (size - 1) * concentration)
    evidence = stats.dirichlet_multinomial.logpmf(y, prior, 43)
    name = f"Dirichlet({concentration:g}) on {size}"
    return Problem(name, model, {"y": y}, evidence, answer.mean(), answer.std(), first)


def hierarchy(groups: int, spread: float, centred: bool, random: Any) -> Problem:
    y = random.normal(size=groups) * math.hypot(1, spread)

    def model() -> None:
        mean, scale = (
            pyro.sample("mean", dist.Normal(0.0, 5.0)),
            pyro.sample("x", dist.HalfCauchy(5)),
        )
        with pyro.plate("group", groups):
            own = pyro.sample("own", dist.Normal(*((mean, scale) if centred else (0.0, 1.0))))
            pyro.sample("y", dist.Normal(own if centred else mean + scale * own, 1.0))

    logs = np.linspace(-14, 6, 4000)
    variance = 1 + np.exp(2 * logs)
    joint = stats.halfcauchy.logpdf(np.exp(logs), scale=5) + logs - groups * y.var() / variance / 2
    joint += stats.norm.logpdf(y.mean(), 0, (25 + variance / groups) ** 0.5)
    joint -= (groups - 1) / 2 * np.log(math.tau * variance) + math.log(groups) / 2
    name = f"{'centred' if centred else 'non-centred'} hierarchy of {groups}, spread {spread:g}"
    return Problem(name, model, {"y": y}, *on_grid(logs, joint), log_of)


def regression(rows: int, columns: int, noise: float, random: Any) -> Problem:
    design = random.normal(size=(rows, columns)) + 3 * random.normal(size=(rows, 1))
    y = design @ random.normal(size=columns) + noise * random.normal(size=rows)

    def model() -> None:
        mean = torch.tensor(design) @ pyro.sample("w", vector(0.0, 10.0, columns)).double()
        pyro.sample("y", dist.Normal(mean, pyro.sample("x", dist.HalfCauchy(1.0))).to_event(1))

    axes, singular, _ = np.linalg.svd(design)
    variances, logs = (
        np.pad(100 * singular**2, (0, rows - len(singular))),
        np.linspace(-14, 8, 4000),
    )
    joint = stats.norm.logpdf(y @ axes, 0, np.sqrt(variances + np.exp(2 * logs)[:, None])).sum(1)
    joint += stats.halfcauchy.logpdf(np.exp(logs)) + logs
    name = f"regression {rows} by {columns}, noise {noise:g}"
    return Problem(name, model, {"y": y}, *on_grid(logs, joint), log_of)


def modes(count: int, size: int, widths: tuple[float, float], random: Any) -> Problem:
    centres, scales = random.normal(0, 3, (count, size)), np.geomspace(*widths, count)[:, None]

    def model() -> None:
        each = dist.Normal(torch.tensor(centres), torch.tensor(scales))
        x = pyro.sample("x", vector(0.0, 5.0, size))
        pyro.factor("modes", each.log_prob(x).sum(1).logsumexp(0))

    masses = stats.norm.logpdf(centres, 0, np.hypot(5, scales)).sum(1)
    shares, kept = special.softmax(masses), 25 / (25 + scales[:, 0] ** 2)
    mean = shares @ (kept * centres[:, 0])
    sd = math.sqrt(shares @ ((kept * centres[:, 0] - mean) ** 2 + kept * scales[:, 0] ** 2))
    name = f"{count} modes in {size} dimensions, {widths[0]:g} to {widths[1]:g} wide"
    return Problem(name, model, None, special.logsumexp(masses), mean, sd, first)


def separable(name: str, size: int, log_likelihood: Callable[[Tensor], Tensor]) -> Problem:
    def model() -> None:
        pyro.factor("y", log_likelihood(pyro.sample("x", vector(0.0, 3.0, size))).sum())

    grid = np.linspace(-60, 60, 400_000)
    joint = stats.norm.logpdf(grid, 0, 3) + log_likelihood(torch.tensor(grid)).numpy()
    evidence, mean, sd = on_grid(grid, joint)
    return Problem(f"{name} in {size} dimensions", model, None, size * evidence, mean, sd, first)


def shell(size: int, width: float) -> Problem:
    def model() -> None:
        radius = pyro.sample("x", vector(0.0, 1.0, size)).norm()
        pyro.sample("y", dist.Normal(radius, width))

    radii = np.linspace(1e-6, 8, 100_000)
    evidence, mean, sd = on_grid(
        radii, stats.chi.logpdf(radii, size) + stats.norm.logpdf(2, radii, width)
    )
    spread = math.sqrt((mean**2 + sd**2) / size)
    return Problem(f"a shell in {size} dimensions", model, {"y": 2.0}, evidence, 0, spread, first)


def frequency(amplitude: float, random: Any) -> Problem:
    times = np.sort(random.uniform(0, 100, 40))
    y = amplitude * np.sin(3.3 * times) + random.normal(size=40)

    def model() -> None:
        wave = (pyro.sample("x", dist.Uniform(0.0, 10.0)) * torch.tensor(times)).sin()
        pyro.sample("y", dist.Normal(amplitude * wave, 1.0).to_event(1))

    grid = np.linspace(0, 10, 100_000)
    joint = stats.norm.logpdf(y, amplitude * np.sin(grid[:, None] * times)).sum(1) - math.log(10)
    evidence, _, _ = on_grid(grid, joint)
    near = special.softmax(joint) @ (abs(grid - 3.3) < 0.05)
    name, sd = f"a frequency at amplitude {amplitude:g}", max(near - near**2, 0.01) ** 0.5
    return Problem(name, model, {"y": y}, evidence, near, sd, lambda s: (s["x"] - 3.3).abs() < 0.05)


def switches(size: int, chance: float, upstream: bool) -> Problem:
    """``upstream`` switches set a latent site's prior, so they cannot be summed out."""
    y = np.r_[10.0, np.zeros(size - 1)]

    def model() -> None:
        with pyro.plate("switch", size):
            shift = 10 * pyro.sample("on", dist.Bernoulli(chance))
            x = pyro.sample("x", dist.Normal(shift if upstream else 0.0, 1.0))
            pyro.sample("y", dist.Normal(x if upstream else x + shift, 1.0))

    terms = np.log([1 - chance, chance]) + stats.norm.logpdf(y[:, None], [0, 10], 2**0.5)
    on = special.softmax(terms[0])[1]
    mean, sd = 5 + (5 if upstream else -5) * on, math.sqrt(0.5 + 25 * on * (1 - on))
    name = f"{size} {'upstream ' * upstream}switches of chance {chance:g}"
    return Problem(name, model, {"y": y}, special.logsumexp(terms, 1).sum(), mean, sd, first)


def selection(size: int, random: Any) -> Problem:
    design = random.normal(size=(30, size)) + random.normal(size=(30, 1))
    y = 2 * design[:, 0] - 0.6 * design[:, 1] + random.normal(size=30)

    def model() -> None:
        with pyro.plate("column", size):
            x = pyro.sample("x", dist.Bernoulli(0.2))
            w = pyro.sample("w", dist.Normal(0.0, torch.where(x > 0, 3.0, 0.01)))
        pyro.sample("y", dist.Normal(torch.tensor(design) @ w.double(), 1.0).to_event(1))

    options = np.array(list(product([0, 1], repeat=size)))
    covariances = [np.eye(30) + design * np.where(on, 9, 1e-4) @ design.T for on in options]
    terms = [stats.multivariate_normal.logpdf(y, cov=each) for each in covariances]
    terms += stats.bernoulli.logpmf(options, 0.2).sum(1)
    on, name = special.softmax(terms) @ options[:, 1], f"spike and slab on {size}"
    sd = max(math.sqrt(on * (1 - on)), 0.1)
    return Problem(
        name, model, {"y": y}, special.logsumexp(terms), on, sd, lambda s: s["x"][..., 1]
    )


def kalman(ys: np.ndarray, pull: Any, step: Any, noise: float) -> tuple[Any, Any, Any]:
    """The log evidence, and the last state's mean and sd. The parameters may be arrays."""
    mean, variance, evidence = 0.0, 1.0, 0.0
    for y in ys:
        mean, variance = pull * mean, pull**2 * variance + step**2
        spread = variance + noise**2
        evidence = evidence - ((y - mean) ** 2 / spread + np.log(math.tau * spread)) / 2
        mean, variance = mean + variance / spread * (y - mean), variance * noise**2 / spread
    return evidence, mean, variance**0.5


@dataclass
class Walk:
    """With no ``stride``, that is a static parameter with a log-normal prior."""

    pull: float
    stride: float | None
    noise: float

    def init(self, state: Any) -> None:
        state["x"] = pyro.sample("start", dist.Normal(0.0, 1.0))
        if self.stride is None:
            state["stride"] = pyro.sample("stride", dist.LogNormal(0.0, 1.0))

    def step(self, state: Any, y: Tensor) -> None:
        moved = dist.Normal(self.pull * state["x"], state.get("stride", self.stride))
        state["x"] = pyro.sample("x", moved)
        pyro.sample("y", dist.Normal(state["x"], self.noise), obs=y)

    def simulate(self, steps: int, random: Any) -> np.ndarray:
        path = [random.normal()]
        for _ in range(steps):
            path.append(self.pull * path[-1] + (self.stride or 0.4) * random.normal())
        return np.array(path[1:]) + self.noise * random.normal(size=steps)


def walk(model: Walk, steps: int, random: Any, shift: float = 0, outlier: float = 0) -> Problem:
    ys = model.simulate(steps, random)
    ys[3 * steps // 4 :] += shift
    ys[steps // 2] += outlier
    name = f"{steps} steps of {model}" + f", shift {shift}" * bool(shift)
    name += f", outlier {outlier}" * bool(outlier)
    if model.stride is not None:
        return Problem(name, model, ys, *kalman(ys, model.pull, model.stride, model.noise))
    logs = np.linspace(-6, 3, 2000)
    joint = kalman(ys, model.pull, np.exp(logs), model.noise)[0] + stats.norm.logpdf(logs)
    return Problem(name, model, ys, *on_grid(logs, joint), lambda state: state["stride"].log())


def problems(seed: int) -> Iterator[Problem]:
    random = np.random.default_rng(seed)
    for rate, shape in [(1e7, 1.0), (4.0, 0.001), (1e4, 0.01)]:
        yield counts(rate, shape, random)
    yield offset(1.7e9, random)
    for size, concentration in [(20, 0.1), (20, 0.01), (8, 0.001)]:
        yield sparse(size, concentration)
    for groups, spread in [(8, 0.0), (50, 0.0), (30, 1.0), (30, 10.0)]:
        yield hierarchy(groups, spread, True, random)
    yield hierarchy(20, 10.0, False, random)
    for rows, columns, noise in [(100, 10, 0.1), (30, 3, 1e-4), (12, 10, 1.0), (200, 60, 1.0)]:
        yield regression(rows, columns, noise, random)
    yield modes(2, 1, (0.01, 0.5), random)
    yield modes(2, 10, (0.3, 0.3), random)
    yield modes(2, 6, (0.1, 0.5), random)
    yield modes(5, 3, (0.05, 0.5), random)
    yield modes(30, 2, (0.05, 0.1), random)
    yield separable("two signs", 8, lambda x: -((x.abs() - 2) ** 2) / 0.02)
    yield separable("a distant datum", 3, lambda x: -((x - 30) ** 2) / 2)
    yield separable("a heavy-tailed conflict", 1, lambda x: -25 * ((x - 20) ** 2).log1p())
    yield separable("a kink", 10, lambda x: -30 * (x - 1).abs())
    yield separable("steps", 4, lambda x: -3 * (x - 1).floor().abs())
    yield separable("a wall", 6, lambda x: torch.where(x > 0, -20 * x, -torch.inf))
    yield separable("a Cauchy peak", 5, lambda x: -((x / 0.01) ** 2).log1p())
    yield separable("ripples", 4, lambda x: 5 * (4 * x).cos() - (x - 1) ** 2)
    yield separable("a skew", 40, lambda x: 2 * x - x.exp())
    yield separable("a Gaussian", 200, lambda x: -((x - 1) ** 2) / 2)
    yield shell(2, 0.01)
    yield shell(8, 0.02)
    yield frequency(1.0, random)
    yield frequency(3.0, random)
    for size, chance in [(1, 1e-5), (1, 1e-11), (10, 1e-6)]:
        yield switches(size, chance, False)
        yield switches(size, chance, True)
    yield selection(8, random)
    quick, slow = Walk(0.9, 1.0, 0.5), Walk(1.0, 0.05, 1.0)
    yield from (walk(quick, steps, random) for steps in (20, 200, 1000))
    yield walk(Walk(0.9, 1.0, 0.02), 50, random)
    yield from (walk(quick, 50, random, outlier=outlier) for outlier in (5, 8, 15))
    yield from (walk(slow, 200, random, shift=shift) for shift in (0, 1, 2, 3, 5))
    yield walk(Walk(0.9, None, 0.5), 150, random)
