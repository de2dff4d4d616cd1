"""posteriordb's models in NumPyro, with each loop as a ``scan``.

A wide proper prior stands in for each of Stan's flat ones, as in the Pyro models.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.lax import scan
from jax.nn import logsumexp
from numpyro import deterministic, factor, sample

Data = dict[str, np.ndarray]


def regression(y: np.ndarray, columns: list[np.ndarray], width: float, noise: Any) -> None:
    design = np.column_stack([np.ones(len(y)), *columns])
    beta = sample("beta", dist.Normal(0, width), sample_shape=design.shape[1:])
    sample("y", dist.Normal(design @ beta, sample("sigma", noise)), obs=y)


def kidscore(data: Data) -> None:
    columns = [data["mom_hs"], data["mom_iq"], data["mom_hs"] * data["mom_iq"]]
    regression(data["kid_score"], columns, 1000, dist.HalfCauchy(2.5))


def mesquite(data: Data) -> None:
    names = ["diam1", "diam2", "canopy_height", "total_height", "density", "group"]
    regression(data["weight"], [data[name] for name in names], 10_000, dist.HalfNormal(2000))


def nes(data: Data) -> None:
    ages = [data["age_discrete"] == group for group in (2, 3, 4)]
    others = [data["educ1"], data["gender"], data["income"]]
    columns = [data["real_ideo"], data["race_adj"], *ages, *others]
    regression(data["partyid7"], columns, 100, dist.HalfNormal(10))


def diamonds(data: Data) -> None:
    centred = (data["X"] - data["X"].mean(0))[:, 1:]
    slopes = sample("b", dist.Normal(0, 1), sample_shape=centred.shape[1:])
    mean = sample("Intercept", dist.StudentT(3, 8, 10)) + centred @ slopes
    noise = sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    sample("Y", dist.Normal(mean, noise), obs=data["Y"])


def schools(data: Data) -> None:
    standard = sample("standard", dist.Normal(0, 1), sample_shape=data["y"].shape)
    theta = sample("mu", dist.Normal(0, 5)) + sample("tau", dist.HalfCauchy(5)) * standard
    sample("y", dist.Normal(deterministic("theta", theta), data["sigma"]), obs=data["y"])


def arma(data: Data) -> None:
    mu, phi = sample("mu", dist.Normal(0, 10)), sample("phi", dist.Normal(0, 2))
    theta, y = sample("theta", dist.Normal(0, 2)), data["y"]

    def step(error: Any, surprise: Any) -> tuple[Any, Any]:
        return (surprise - theta * error,) * 2

    errors = scan(step, 0.0, y - mu - phi * jnp.append(mu, y[:-1]))[1]
    sample("errors", dist.Normal(0, sample("sigma", dist.HalfCauchy(2.5))), obs=errors)


def poisson_process(data: Data) -> None:
    rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
    gaps = np.subtract.outer(data["x"], data["x"])
    covariance = alpha**2 * jnp.exp(-((gaps / rho) ** 2) / 2) + 1e-10 * np.eye(len(gaps))
    standard = sample("standard", dist.Normal(0, 1), sample_shape=data["x"].shape)
    f = deterministic("f", jnp.linalg.cholesky(covariance) @ standard)
    sample("k", dist.Poisson(jnp.exp(f)), obs=data["k"])


def drive(data: Data) -> None:
    rows = [sample(f"theta{i + 1}", dist.Dirichlet(data["alpha"][i] * 1.0)) for i in range(2)]
    moves, emissions = jnp.log(jnp.stack(rows)), 0.0
    ordered = dist.ImproperUniform(dist.constraints.positive_ordered_vector, (), (2,))
    for name, key in [("phi", "u"), ("lambda", "v")]:
        rates = sample(name, ordered)
        factor(f"{name} prior", dist.Normal(np.array([0.0, 3.0]), 1).log_prob(rates).sum())
        emissions += dist.Exponential(rates).log_prob(data[key][:, None])

    def step(forward: Any, emission: Any) -> tuple[Any, None]:
        return logsumexp(forward[:, None] + moves, 0) + emission, None

    factor("data", logsumexp(scan(step, emissions[0], emissions[1:])[0]))


def one_compartment(data: Data) -> None:
    """Two Runge-Kutta steps from each measurement to the next."""
    k_a, k_m, v_m, sigma = (sample(n, dist.HalfCauchy(1)) for n in ("k_a", "K_m", "V_m", "sigma"))
    ends = np.append(data["t0"], data["times"])
    grid = np.interp(np.arange(2 * len(ends) - 1) / 2, np.arange(len(ends)), ends)

    def slope(t: Any, c: Any) -> Any:
        return (data["D"] * k_a * jnp.exp(-k_a * t) - v_m * c / (k_m + c)) / data["V"]

    def step(c: Any, interval: Any) -> tuple[Any, Any]:
        t, h = interval
        slopes = [slope(t, c)]
        for share in (0.5, 0.5, 1.0):
            slopes.append(slope(t + share * h, c + share * h * slopes[-1]))
        return (c + h * jnp.dot(jnp.array([1, 2, 2, 1]) / 6, jnp.stack(slopes)),) * 2

    path = scan(step, 0.0, (grid[:-1], np.diff(grid)))[1][1::2]
    sample("C_hat", dist.LogNormal(jnp.log(path), sigma), obs=data["C_hat"])


MODELS = {
    "arma-arma11": arma,
    "bball_drive_event_0-hmm_drive_0": drive,
    "diamonds-diamonds": diamonds,
    "eight_schools-eight_schools_noncentered": schools,
    "gp_pois_regr-gp_pois_regr": poisson_process,
    "kidiq-kidscore_interaction": kidscore,
    "mesquite-mesquite": mesquite,
    "nes2000-nes": nes,
    "one_comp_mm_elim_abs-one_comp_mm_elim_abs": one_compartment,
}
