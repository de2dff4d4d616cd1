"""A bootstrap filter on a linear-Gaussian model, beside Pyro's SMCFilter, particles and JAX.

    python -m benchmarks.filtering

Each system runs one population, resamples systematically when the ESS is below K/2, and is
given one thread. The figure is the median CPU time after a warm-up. A peer that is not installed
is left out.
"""

import argparse
import math
import os
import statistics
import time
from collections.abc import Callable
from importlib.util import find_spec
from unittest.mock import patch

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SMCFilter, smcfilter

import inference

DECAY, DRIFT, NOISE = 0.9, 1.0, 0.5

#: Takes the observations and K, and returns a function from a seed to the log evidence.
System = Callable[[np.ndarray, int], Callable[[int], float]]


class Walk:
    def init(self, state: dict[str, torch.Tensor]) -> None:
        state["x"] = pyro.sample("start", dist.Normal(0.0, 1.0))

    def step(self, state: dict[str, torch.Tensor], y: torch.Tensor) -> None:
        state["x"] = pyro.sample("x", dist.Normal(DECAY * state["x"], DRIFT))
        pyro.sample("y", dist.Normal(state["x"], NOISE), obs=y)


class Bootstrap:
    """SMCFilter needs a guide, even when it is the prior."""

    def init(self, state: dict[str, torch.Tensor]) -> None:
        pyro.sample("start", dist.Normal(0.0, 1.0))

    def step(self, state: dict[str, torch.Tensor], y: torch.Tensor) -> None:
        pyro.sample("x", dist.Normal(DECAY * state["x"], DRIFT))


def simulate(steps: int) -> np.ndarray:
    generator = np.random.default_rng(0)
    x, ys = generator.normal(), []
    for _ in range(steps):
        x = generator.normal(DECAY * x, DRIFT)
        ys.append(generator.normal(x, NOISE))
    return np.array(ys, dtype=np.float32)


def kalman(ys: np.ndarray) -> float:
    mean, variance, total = 0.0, 1.0, 0.0
    for y in ys.tolist():
        mean, variance = DECAY * mean, DECAY**2 * variance + DRIFT**2
        spread = variance + NOISE**2
        total -= ((y - mean) ** 2 / spread + math.log(math.tau * spread)) / 2
        mean, variance = mean + variance / spread * (y - mean), variance * NOISE**2 / spread
    return total


def ours(ys: np.ndarray, count: int) -> Callable[[int], float]:
    data = torch.tensor(ys)
    return lambda seed: inference.smc(Walk(), data, particles=count, runs=1, seed=seed).log_evidence


def with_pyro(ys: np.ndarray, count: int, validate: bool = True) -> Callable[[int], float]:
    sample = smcfilter._systematic_sample

    def clamped(probs: torch.Tensor) -> torch.Tensor:
        """At large K its float32 cumulative sum often ends below 1, and it raises IndexError."""
        index = sample(probs)
        if index[-1] >= count:
            index.clamp_(max=count - 1)
        return index

    def run(seed: int) -> float:
        torch.manual_seed(seed)
        with (
            pyro.validation_enabled(validate),
            patch.object(smcfilter, "_systematic_sample", clamped),
        ):
            smc = SMCFilter(Walk(), Bootstrap(), count, max_plate_nesting=0)
            smc.init()
            for y in torch.tensor(ys):
                smc.step(y)
        return math.nan  # it keeps no evidence

    return run


def with_particles(ys: np.ndarray, count: int) -> Callable[[int], float]:
    import particles
    from particles import kalman, state_space_models

    first = math.hypot(DECAY, DRIFT)
    model = kalman.LinearGauss(rho=DECAY, sigmaX=DRIFT, sigmaY=NOISE, sigma0=first)

    def run(seed: int) -> float:
        np.random.seed(seed)
        smc = particles.SMC(fk=state_space_models.Bootstrap(model, ys), N=count)
        smc.run()
        return float(smc.logLt)

    return run


def with_jax(ys: np.ndarray, count: int) -> Callable[[int], float]:
    import jax
    import jax.numpy as jnp

    uniform = jnp.full(count, -math.log(count))

    def resample(key, x, weights):  # type: ignore[no-untyped-def]
        ends = (weights.cumsum() * count + jax.random.uniform(key)).astype(int)
        return x[jnp.zeros(count, int).at[ends].add(1, mode="drop").cumsum()], uniform

    def step(carry, inputs):  # type: ignore[no-untyped-def]
        (x, log_weights), (y, (move, comb)) = carry, inputs
        x = DECAY * x + DRIFT * jax.random.normal(move, (count,))
        log_weights += jax.scipy.stats.norm.logpdf(y, x, NOISE)
        increment = jax.nn.logsumexp(log_weights)
        log_weights -= increment
        weights = jnp.exp(log_weights)
        low = weights @ weights > 2 / count
        kept = jax.lax.cond(low, lambda: resample(comb, x, weights), lambda: (x, log_weights))
        return kept, increment

    @jax.jit
    def run(seed):  # type: ignore[no-untyped-def]
        first, rest = jax.random.split(jax.random.key(seed))
        start = jax.random.normal(first, (count,)), uniform
        return jax.lax.scan(step, start, (ys, jax.random.split(rest, (len(ys), 2))))[1].sum()

    return lambda seed: float(run(seed))


SYSTEMS: dict[str, tuple[str, System]] = {
    "inference.smc": ("inference", ours),
    "pyro.infer.SMCFilter": ("pyro", with_pyro),
    "the same, validation off": ("pyro", lambda ys, count: with_pyro(ys, count, False)),
    "particles": ("particles", with_particles),
    "JAX lax.scan, compiled": ("jax", with_jax),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--particles", type=int, nargs="+", default=[1000, 100_000])
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    ys = simulate(100)
    truth = kalman(ys)
    print("| K | System | ms | Error in log Z (rms) |\n|--:|---|--:|--:|")
    for count in options.particles:
        runs = {
            name: make(ys, count) for name, (needs, make) in SYSTEMS.items() if find_spec(needs)
        }
        results: dict[str, list[tuple[float, float]]] = {name: [] for name in runs}
        for seed in range(options.repeats + 1):  # in turn, so that a change of load is shared
            for name, run in runs.items():
                start = time.process_time()
                error = run(seed) - truth
                results[name].append((time.process_time() - start, error))
        for name, rows in results.items():
            seconds, errors = zip(*rows[1:])
            rms = math.sqrt(np.square(errors).mean())
            median = 1000 * statistics.median(seconds)
            print(f"| {count:,} | {name} | {median:.1f} | {rms:.3f} |")


if __name__ == "__main__":
    main()
