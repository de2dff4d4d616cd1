"""CPU time to a given error in the posterior means, beside NUTS and two other SMC samplers.

    python -m benchmarks.nuts

The error is in posterior standard deviations, as a root mean square over elements and seeds. Each
system's draws or particles grow by factors of 1.5 until it meets the target. Each has one thread.
"First call" is the same job with whatever the system compiles. A peer that is not installed is left
out.
"""

import argparse
import os
import resource
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import numpy as np
import torch
from pyro.infer import MCMC, NUTS

import inference
from benchmarks.nuts_models import EFFECTS, ERRORS, FEATURES, LABELS, PROBLEMS, Problem

SIZES = [round(200 * 1.5**power) for power in range(12)]
WARMUP = 150

#: From a size and a seed to the posterior means and the CPU seconds that they took.
Sampler = Callable[[int, int], tuple[np.ndarray, float]]


def clock() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def timed(means: Callable[[int, int], np.ndarray]) -> Sampler:
    def sampler(size: int, seed: int) -> tuple[np.ndarray, float]:
        start = clock()
        return means(size, seed), clock() - start

    return sampler


def ours(problem: Problem) -> Sampler:
    def means(size: int, seed: int) -> np.ndarray:
        posterior = inference.smc(problem.model, particles=size, runs=1, seed=seed)
        return problem.table({name: posterior.mean(name) for name in problem.sites}, 0).numpy()

    return timed(means)


def with_nuts(problem: Problem, draws: int = SIZES[4]) -> Sampler:
    """With Pyro's JIT, which is its quickest. A shorter chain is the start of a longer one."""

    @cache
    def chain(seed: int, length: int) -> tuple[np.ndarray, list[float]]:
        torch.manual_seed(seed)
        stamps, start = [], clock()
        kernel = NUTS(problem.model, jit_compile=True, ignore_jit_warnings=True)
        stamp = lambda *_: stamps.append(clock() - start)  # noqa: E731
        mcmc = MCMC(kernel, length, WARMUP, hook_fn=stamp, disable_progbar=True)
        mcmc.run()
        return problem.table(mcmc.get_samples()).numpy(), stamps[WARMUP:]

    def sampler(size: int, seed: int) -> tuple[np.ndarray, float]:
        values, stamps = chain(seed, max(size, draws))
        return values[:size].mean(0), stamps[size - 1]

    return sampler


def with_blackjax(problem: Problem) -> Sampler:
    """Adaptive tempering, with two HMC moves in the particles' covariance at each stage."""
    import blackjax
    import jax
    import jax.numpy as jnp
    from blackjax.smc import extend_params, resampling
    from jax.scipy.stats import cauchy, norm

    effects, errors, features, labels = (t.numpy() for t in (EFFECTS, ERRORS, FEATURES, LABELS))
    is_schools = "tau" in problem.sites

    def log_prior(v):  # type: ignore[no-untyped-def]
        if not is_schools:
            return norm.logpdf(v, 0, 2.5).sum()
        tau = cauchy.logpdf(jnp.exp(v[1]), 0, 5) + v[1]
        return norm.logpdf(v[0], 0, 5) + tau + norm.logpdf(v[2:]).sum()

    def log_likelihood(v):  # type: ignore[no-untyped-def]
        if is_schools:
            return norm.logpdf(effects, v[0] + jnp.exp(v[1]) * v[2:], errors).sum()
        return jax.nn.log_sigmoid((2 * labels - 1) * (features @ v)).sum()

    def algorithm(particles):  # type: ignore[no-untyped-def]
        moves = {"step_size": 0.45, "inverse_mass_matrix": jnp.cov(particles.T)}
        moves = extend_params(moves | {"num_integration_steps": 3})
        hmc = blackjax.hmc.build_kernel(), blackjax.hmc.init, moves
        return blackjax.adaptive_tempered_smc(
            log_prior, log_likelihood, *hmc, resampling.systematic, 0.6, num_mcmc_steps=2
        )

    step = jax.jit(lambda key, state: algorithm(state.particles).step(key, state)[0])
    start = jax.jit(lambda particles: algorithm(particles).init(particles))

    def means(size: int, seed: int) -> np.ndarray:
        generator = np.random.default_rng(seed)
        particles = generator.normal(size=(size, 10)) * (1 if is_schools else 2.5)
        if is_schools:
            particles[:, 0] *= 5
            particles[:, 1] = np.log(np.abs(5 * generator.standard_cauchy(size)))
        state, key = start(particles.astype("f4")), jax.random.key(seed)
        while state.tempering_param < 1:
            key, own = jax.random.split(key)
            state = step(own, state)
        particles = np.array(state.particles)
        if is_schools:
            particles[:, 1] = np.exp(particles[:, 1])
        return np.asarray(state.weights) @ particles

    return timed(means)


def with_pymc(problem: Problem) -> Sampler:
    """``sample_smc`` with its defaults. It builds its graph at each call, from cached C code."""
    import logging

    import pymc as pm

    logging.getLogger("pymc").setLevel(logging.ERROR)
    with pm.Model() as model:
        if "tau" in problem.sites:
            mean = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("eta", shape=8)
            pm.Normal("effect", mean, ERRORS.numpy(), observed=EFFECTS.numpy())
        else:
            logits = FEATURES.numpy() @ pm.Normal("w", 0, 2.5, shape=10)
            pm.Bernoulli("label", logit_p=logits, observed=LABELS.numpy())

    def means(size: int, seed: int) -> np.ndarray:
        options = {"chains": 1, "cores": 1, "progressbar": False, "random_seed": seed}
        data = pm.sample_smc(size, model=model, compute_convergence_checks=False, **options)
        return np.hstack([data["posterior"][name].values[0].mean(0) for name in problem.sites])

    return timed(means)


SYSTEMS = {"inference": ours, "pyro": with_nuts, "blackjax": with_blackjax, "pymc": with_pymc}


def measure(sampler: Sampler, problem: Problem, target: float, seeds: int) -> str:
    mean, sd = (value.numpy() for value in problem.moments())
    setup = None
    for size in SIZES:
        first = sampler(size, 0)[1]  # JAX compiles again for each size
        estimates, seconds = zip(*(sampler(size, seed) for seed in range(seeds)))
        setup = max(first - seconds[0], 0.0) if setup is None else setup
        error = np.sqrt(np.mean(((np.array(estimates) - mean) / sd) ** 2))
        if error <= target:
            break
    warm = np.mean(seconds)
    return f"{size:,} | {error:.3f} | {warm:.3f} | {warm + setup:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--error", type=float, default=0.05)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    print("| Model | System | Size | Error | Seconds | First call |\n|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={empty_cache}"
        for name in filter(find_spec, options.systems):
            for problem in PROBLEMS:
                row = measure(SYSTEMS[name](problem), problem, options.error, options.seeds)
                print(f"| {problem.name} | {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
