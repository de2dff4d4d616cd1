"""CPU time and accuracy on posteriordb's reference posteriors, beside NumPyro's NUTS.

    python -m benchmarks.posteriordb DATA MODELS

``DATA`` is a folder with a ``NAME.json`` for each posterior: its ``data``, and the ``mean`` and
``sd`` of each parameter in Stan's reference draws. ``MODELS`` is a Python file whose ``MODELS``
maps each name to a function from the data to a Pyro model.

A result is right if every mean is within 0.2 reference sd and every sd within 25%. A parameter
whose reference draws have so heavy a tail that their own sd is noise is judged on the log scale,
against a long NUTS run. Each job has a new process and one thread, and its time includes whatever
it compiles. ``inference.smc`` has its defaults. NumPyro gets the shortest chain that is right, with
the quicker of a diagonal and a dense mass matrix. It is left out if it is not installed.
"""

import argparse
import json
import os
import runpy
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

LENGTHS = (150, 300, 600, 1200, 2400)  #: warm-up steps, and as many draws
REFERENCE_LENGTH = 20_000

Draws = dict[str, np.ndarray]
Moments = dict[str, tuple[np.ndarray, np.ndarray]]


def with_smc(models: Path, name: str, data: Any, seed: int) -> tuple[Draws, float, bool]:
    import inference

    model = runpy.run_path(str(models))["MODELS"][name](data)
    start = time.process_time()
    posterior = inference.smc(model, seed=seed)
    converged, seconds = posterior.converged, time.process_time() - start
    draws = {site: v.double().numpy() for site, v in posterior.sample(100_000, seed=0).items()}
    return draws, seconds, converged


def with_nuts(name: str, data: Any, length: int, dense: bool, seed: int) -> tuple[Draws, float]:
    import jax
    from numpyro.infer import MCMC, NUTS

    jax.config.update("jax_enable_x64", True)
    from benchmarks.posteriordb_numpyro import MODELS

    data = {key: np.asarray(value) for key, value in data.items()}
    start = time.process_time()
    kernel = NUTS(lambda: MODELS[name](data), dense_mass=dense)
    mcmc = MCMC(kernel, num_warmup=min(length, 2400), num_samples=length, progress_bar=False)
    mcmc.run(jax.random.key(seed))
    draws = {site: np.asarray(value) for site, value in mcmc.get_samples().items()}
    return draws, time.process_time() - start


def afresh(job: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def errors(draws: Draws, reference: Moments) -> tuple[float, float]:
    """The worst error of a mean, in reference sds, and of an sd, as a share."""
    draws = draws | {f"log {site}": np.log(v) for site, v in draws.items() if (v > 0).all()}
    means = [abs(draws[site].mean(0) - mean) / sd for site, (mean, sd) in reference.items()]
    sds = [abs(draws[site].std(0) / sd - 1) for site, (_, sd) in reference.items()]
    return float(max(map(np.max, means))), float(max(map(np.max, sds)))


def is_right(draws: Draws, reference: Moments) -> bool:
    mean, sd = errors(draws, reference)
    return mean <= 0.2 and sd <= 0.25


def reference_moments(name: str, stored: dict[str, Any], nuts: bool) -> Moments:
    """Stan's, unless the chain shows a positive parameter with an sd of over twice its mean."""
    found = {k: (np.array(stored["mean"][k]), np.array(stored["sd"][k])) for k in stored["mean"]}
    suspects = [k for k, (mean, sd) in found.items() if not mean.ndim and 0 < 2 * mean < sd]
    if not suspects or not nuts:
        return found
    draws = afresh(with_nuts, name, stored["data"], REFERENCE_LENGTH, False, 0)[0]
    if not any((draws[site] > 0).all() for site in suspects):
        return found
    logs = {f"log {site}": np.log(draws[site]) for site in found}
    return {site: (value.mean(0), value.std(0)) for site, value in logs.items()}


def time_nuts(name: str, data: Any, reference: Moments, seed: int) -> float:
    best = np.inf
    for dense in (True, False):
        for length in LENGTHS:
            draws, seconds = afresh(with_nuts, name, data, length, dense, seed)
            if is_right(draws, reference):
                best = min(best, seconds)
            if seconds >= best:
                break
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--only", default="*", help="a pattern for the posteriors' names")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    nuts, ratios = find_spec("numpyro") is not None, []
    print("| Posterior | Mean's error | Sd's error | Converged | Seconds | NumPyro |")
    print("|---|--:|--:|---|--:|--:|")
    for file in sorted(options.data.glob(f"{options.only}.json")):
        name, stored = file.stem, json.loads(file.read_text("utf-8"))
        reference, data = reference_moments(name, stored, nuts), stored["data"]
        draws, seconds, converged = afresh(with_smc, options.models, name, data, options.seed)
        peer = time_nuts(name, data, reference, options.seed) if nuts else np.nan
        ratios.append(peer / seconds)
        mean, sd = errors(draws, reference)
        row = f"{mean:.2f} | {sd:.0%} | {converged} | {seconds:.1f} | {peer:.1f}"
        print(f"| {name.partition('-')[2]} | {row} |", flush=True)
    print(f"NumPyro's time over ours: median {median(ratios):.1f}, least {min(ratios):.1f}")


if __name__ == "__main__":
    main()
