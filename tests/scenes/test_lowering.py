"""Lowered source computes what torch does, for the code that people write."""

import math
from functools import cache
from types import SimpleNamespace

import numba
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import gammaln
from torch.nn import functional

import programs
from inference.scenes import hooks
from programs.densities import log_density
from programs.lowering.symbols import NotLowerable, Symbol
from programs.lowering.tracing import discrete, lower
from renderers.lanes import LANES

_SEEDED = torch.Generator().manual_seed(0)
TABLE, COLOURS = torch.tensor([0.7, 1.9, 1.2]), torch.rand(3, 3, generator=_SEEDED)
PSF, LARGE = torch.rand(9, 7, generator=_SEEDED), torch.rand(3, 101, 101, generator=_SEEDED)
COVARIANCE = torch.tensor([[2.0, 0.6], [0.6, 1.0]])
NET = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.GELU(), torch.nn.Linear(4, 1))
for _weights in NET.requires_grad_(False).parameters():
    _weights.uniform_(-1, 1, generator=_SEEDED)


def sampled(x, y, image=PSF[None], **options):
    grid = torch.stack([x, y], -1).view(1, 1, -1, 2) / 2.5
    options = {"align_corners": False} | options
    return functional.grid_sample(image[None], grid, **options)[0, :, 0]


def bilinear(x, y):
    u, v = (x + 3).clamp(0, 5.999), (y + 4).clamp(0, 7.999)
    i, j = u.floor().long(), v.long()
    a, b = u - i, v.frac()
    top = PSF[j, i] * (1 - a) + PSF[j, i + 1] * a
    return torch.lerp(top, PSF[j + 1, i] * (1 - a) + PSF[j + 1, i + 1] * a, b)


def profile(radius):
    knots = torch.tensor([0.0, 0.4, 1.0, 2.5, 9.0])
    at = torch.searchsorted(knots, radius, right=True).clamp(1, 4)
    share = (radius - knots[at - 1]) / (knots[at] - knots[at - 1])
    return torch.lerp(PSF[at - 1, 0], PSF[at, 0], share)


def turned(x, y, s):
    rotation = torch.tensor([[s.cos(), -s.sin()], [s.sin(), s.cos()]])
    return (torch.stack([x, y], -1) @ rotation).T


def quadratic(x, y, s, solve):
    offsets = torch.stack([x, y], -1)
    return solve(COVARIANCE + s * torch.eye(2), offsets)


def overwritten(x, y):
    out = torch.zeros_like(x)
    out[x > y] = 2.0
    out += y
    return out


def selected(x, y):
    out, inside = torch.zeros_like(x), x > y
    out[inside] = x[inside].exp()
    return out


#: Of two rows of pixels, a positive number and a label. The last dimension is the pixels.
FIELDS = {
    "table": lambda x, y, s, k: TABLE[k] * x,
    "table of rows": lambda x, y, s, k: COLOURS[k][:, None] * x + COLOURS[:, k, None],
    "list": lambda x, y, s, k: [1.5, 2.5, 4.0][k] * x,
    "dict": lambda x, y, s, k: {0: x, 1: y, 2: x * y}[int(k)],
    "branch": lambda x, y, s, k: x if k == 1 else y * s if s > 1 else -y,
    "stacked choice": lambda x, y, s, k: torch.stack([x, y, x * y])[k],
    "one hot": lambda x, y, s, k: (functional.one_hot(k, 3) * TABLE).sum() * x,
    "norm": lambda x, y, s, k: torch.stack([x, y]).norm(dim=0) + torch.hypot(x, y),
    "other norms": lambda x, y, s, k: torch.stack(
        [torch.linalg.norm(torch.stack([x, y], -1), p, -1) for p in (1, 3, math.inf)]
    ),
    "trigonometry": lambda x, y, s, k: torch.stack(
        [x.sin(), (s * y).cos(), (x / 3).tan(), y.atan2(x), x.atan(), (x / 4).asin(), x.sinc()]
    ),
    "hyperbolic": lambda x, y, s, k: torch.stack(
        [x.tanh(), x.sinh(), y.cosh(), x.asinh(), (x / 4).atanh(), (1 + s + x * x).acosh()]
    ),
    "rotation": lambda x, y, s, k: turned(x, y, s),
    "where": lambda x, y, s, k: torch.where((x > 0) & ~(y > s) | (k == 2), x.abs().log(), -1.0),
    "guarded NaN": lambda x, y, s, k: torch.where(x > 0, x.sqrt() + x.log(), 0.0),
    "masked write": lambda x, y, s, k: overwritten(x, y),
    "Moffat": lambda x, y, s, k: (1 + (x**2 + y**2) / s**2) ** -(1 + s),
    "Sersic": lambda x, y, s, k: torch.exp(-2 * (torch.hypot(x, y) / 2) ** (1 / s)),
    "Airy": lambda x, y, s, k: torch.special.bessel_j1(9 * x) + torch.special.bessel_j0(9 * y),
    "pixel integral": lambda x, y, s, k: torch.erf((x + 0.5) / s) - torch.special.ndtr(y / s),
    "soft edges": lambda x, y, s, k: torch.stack(
        [(4 * x).sigmoid(), functional.softplus(x, 2), x.relu(), x.clamp(-s, s), x.heaviside(s)]
    ),
    "rounding": lambda x, y, s, k: torch.stack([x.round(), x.ceil(), x % s, x // s, x.fmod(s)]),
    "special": lambda x, y, s, k: torch.stack(
        [(x.abs() + s).lgamma(), x.expm1(), x.abs().log1p(), 10**x, x.logaddexp(y)]
    ),
    "mixture": lambda x, y, s, k: (TABLE[:, None] * (-(x**2) / TABLE[:, None]).exp()).sum(0),
    "einsum": lambda x, y, s, k: quadratic(
        x, y, s, lambda c, v: torch.einsum("pi,ij,pj->p", v, c, v)
    ),
    "inverse": lambda x, y, s, k: quadratic(
        x, y, s, lambda c, v: (v @ torch.linalg.inv(c) * v).sum(-1) / torch.det(c)
    ),
    "solve": lambda x, y, s, k: quadratic(x, y, s, lambda c, v: torch.linalg.solve(c, v.T)),
    "Gaussian by its density": lambda x, y, s, k: quadratic(
        x, y, s, lambda c, v: dist.MultivariateNormal(torch.zeros(2), c).log_prob(v).exp()
    ),
    "network": lambda x, y, s, k: NET(torch.stack([x, y], -1))[:, 0],
    "grid_sample": lambda x, y, s, k: sampled(x, y),
    "grid_sample, aligned": lambda x, y, s, k: sampled(x / s, y, align_corners=True),
    "grid_sample, border": lambda x, y, s, k: sampled(x, y, padding_mode="border"),
    "grid_sample, reflected": lambda x, y, s, k: sampled(x, y, padding_mode="reflection"),
    "grid_sample, nearest": lambda x, y, s, k: sampled(x, y, mode="nearest"),
    "grid_sample, bicubic": lambda x, y, s, k: sampled(x, y, mode="bicubic"),
    "grid_sample, bicubic and reflected": lambda x, y, s, k: sampled(
        3 * x, y, mode="bicubic", padding_mode="reflection", align_corners=True
    ),
    "grid_sample, large": lambda x, y, s, k: sampled(x, y, LARGE)[k],
    "bilinear by hand": lambda x, y, s, k: bilinear(x, y),
    "radial profile": lambda x, y, s, k: profile(torch.hypot(x, y)),
}
#: Of a positive number and a label, with a value that may lie outside the support.
LAWS = {
    "Normal": lambda x, y, s, k: (dist.Normal(TABLE[k], s), x),
    "Uniform": lambda x, y, s, k: (dist.Uniform(-s, 2.0), x),
    "LogNormal": lambda x, y, s, k: (dist.LogNormal(0.3, s), x),
    "HalfNormal": lambda x, y, s, k: (dist.HalfNormal(s), x),
    "HalfCauchy": lambda x, y, s, k: (dist.HalfCauchy(s), x),
    "Cauchy": lambda x, y, s, k: (dist.Cauchy(1.0, s), x),
    "Laplace": lambda x, y, s, k: (dist.Laplace(1.0, s), x),
    "StudentT": lambda x, y, s, k: (dist.StudentT(2 + s, 0.5, s), x),
    "Exponential": lambda x, y, s, k: (dist.Exponential(s), x),
    "Gamma": lambda x, y, s, k: (dist.Gamma(s, TABLE[k]), x),
    "InverseGamma": lambda x, y, s, k: (dist.InverseGamma(s, 2.0), x),
    "Weibull": lambda x, y, s, k: (dist.Weibull(s, 1.5), x),
    "Gumbel": lambda x, y, s, k: (dist.Gumbel(0.0, s + 1), x),
    "Pareto": lambda x, y, s, k: (dist.Pareto(0.5, s), x),
    "Beta": lambda x, y, s, k: (dist.Beta(s, 2.0), x / 2),
    "VonMises": lambda x, y, s, k: (dist.VonMises(0.3, 3 * s), x),
    "Angle": lambda x, y, s, k: (programs.Angle(2.0), x),
    "log uniform": lambda x, y, s, k: (
        dist.TransformedDistribution(dist.Uniform(-s, 1.0), dist.transforms.ExpTransform()),
        x,
    ),
    "mixture": lambda x, y, s, k: (
        dist.MixtureSameFamily(dist.Categorical(TABLE), dist.Normal(TABLE, s)),
        x,
    ),
    "MultivariateNormal": lambda x, y, s, k: (
        dist.MultivariateNormal(torch.zeros(2), s * COVARIANCE),
        torch.stack([x, y], -1),
    ),
    "Independent": lambda x, y, s, k: (
        dist.Uniform(-2.0, s).expand([2]).to_event(1),
        torch.stack([x, y], -1),
    ),
    "Bernoulli": lambda x, y, s, k: (dist.Bernoulli(s / 3), x.floor()),
    "Categorical": lambda x, y, s, k: (dist.Categorical(COLOURS[k]), x.floor().long()),
    "Categorical logits": lambda x, y, s, k: (dist.Categorical(logits=s * TABLE), x.floor().long()),
    "Choice": lambda x, y, s, k: (programs.Choice(*"abc", probs=TABLE + s), x.floor().long()),
    "Poisson": lambda x, y, s, k: (dist.Poisson(s), (3 * x).floor()),
    "Binomial": lambda x, y, s, k: (dist.Binomial(5, s / 3), (3 * x).floor()),
    "Geometric": lambda x, y, s, k: (dist.Geometric(s / 3), (3 * x).floor()),
    "NegativeBinomial": lambda x, y, s, k: (dist.NegativeBinomial(s, 0.4), (3 * x).floor()),
}
CASES = FIELDS | {
    f"{name} density": lambda *inputs, law=law: log_density(*law(*inputs), masked=False)[0]
    for name, law in LAWS.items()
}
#: Between them, these use every primitive.
COMPILED = [
    "table of rows",
    "trigonometry",
    "where",
    "guarded NaN",
    "rounding",
    "special",
    "Moffat",
]
COMPILED += ["grid_sample", "bilinear by hand", "Gamma density"]
_MATH = {name: getattr(np, name) for name in ("sqrt", "exp", "log", "sin", "cos", "inf")}
NUMPY = {
    "math": SimpleNamespace(**_MATH, lgamma=gammaln),
    "where": np.where,
    "floor": np.floor,
    "gather": lambda table, index: table[np.asarray(index, int)],
}


def lowered(function):
    def traced(tracer, row):
        x = hooks.pixels(tracer, torch.linspace(0.6, 0.9, 1 + 2 * row), "x")
        y = hooks.pixels(tracer, torch.linspace(0.2, 0.4, 1 + 2 * row), "y")
        s = tracer.input(torch.tensor(0.8 + row), Symbol("input", "s", ()))
        k = tracer.input(torch.tensor(row), discrete("k", range(3)))
        return tracer.symbols(function(x, y, s, k))[..., -1].ravel()

    return lower(traced)


@cache
def evaluator(name, form):
    """``f(constants, xs, ys, s, k, out)``, for one strip of pixels."""
    code = lowered(CASES[name])
    start, store = {
        "numpy": ("for _ in [0]:\n        x, y = xs, ys", "out[{} * LANES:][:LANES] = {}"),
        "scalar": (
            "for at in range(LANES):\n        x, y = 1.0 * xs[at], 1.0 * ys[at]",
            "out[{} * LANES + at] = {}",
        ),
        "simd": (
            "for _ in range(1):\n        x, y = load(xs, 0), load(ys, 0)",
            "store(out, {} * LANES, {})",
        ),
    }[form]
    lines = code.uniform + code.varying + [store.format(*pair) for pair in enumerate(code.outputs)]
    source = f"def f(constants, xs, ys, s, k, out):\n    {start}\n        "
    exec(
        source + "\n        ".join(lines), names := hooks.NAMES | (NUMPY if form == "numpy" else {})
    )
    function = names["f"] if form == "numpy" else numba.njit(error_model="numpy")(names["f"])
    return function, np.array([*code.constants, 0.0])


def check(name, form, seed):
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(-3, 3, (2, LANES)).astype("f4")
    s, k = np.float32(rng.uniform(0.3, 2.5)), rng.integers(3)
    with pyro.validation_enabled(False):
        expected = CASES[name](*map(torch.tensor, (x, y, s, k))).numpy().ravel()
    (function, constants), found = evaluator(name, form), np.zeros(len(expected), "f4")
    with np.errstate(all="ignore"):
        function(constants, x, y, np.float64(s), np.float64(k), found)
    np.testing.assert_allclose(found, expected, rtol=3e-5, atol=3e-5)  # torch's are float32


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=10)
@given(seed=st.integers(0, 10**6))
def test_the_source_computes_what_torch_does(name, seed):
    check(name, "numpy", seed)


@pytest.mark.parametrize("form", ["scalar", "simd"])
@pytest.mark.parametrize("name", COMPILED)
@given(seed=st.integers(0, 10**6))
def test_compiled_code_computes_what_torch_does(name, form, seed):
    check(name, form, seed)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda x, y, s, k: x * math.exp(s), "Python number"),
        (lambda x, y, s, k: torch.from_numpy(np.exp(x.numpy())), "out of torch"),
        (lambda x, y, s, k: x + torch.rand(()), "random"),
        (lambda x, y, s, k: x / x.sum(), "depends on values or shapes"),
        (lambda x, y, s, k: selected(x, y), "depends on values or shapes"),
        (lambda x, y, s, k: x * len(x), "depends on values or shapes"),
        (lambda x, y, s, k: torch.special.bessel_y1(x), "no rule for torch's"),
    ],
)
def test_what_straight_line_code_cannot_do_is_refused_with_the_reason(function, why):
    with pytest.raises(NotLowerable, match=why):
        lowered(function)
