"""`inference.smc` on the ICSA paper's shapes, beside its peers.

    python -m benchmarks.shapes accuracy --data FOLDER
    python -m benchmarks.shapes speed

FOLDER holds the paper's test images and their scenes.json. Times are CPU time on one thread, after
a warm-up. JAX and BlackJAX are left out if they are not installed.
"""

import argparse
import os
import resource
import statistics
import time
from importlib.util import find_spec
from itertools import product

import numpy as np
import torch

import inference
import programs
from benchmarks import shapes_peers as peers
from benchmarks.shapes_data import HALF, INKS, jpeg, load, noisy, simulate
from inference.scenes.observations import observe
from inference.scenes.program import Program
from inference.scenes.scoring import Scorer
from inference.scenes.target import Target
from programs.batch import Scenes
from programs.flat_shapes import build
from unrender.scoring import wholly_right

SIGMA = 0.1


def accuracy(options):
    rng = np.random.default_rng(options.seed)

    def scenes(count, *overlap):
        return [simulate(rng, index % 10 + 1, *overlap) for index in range(count)]

    clean = load(options.data) if options.data else scenes(100, 0.05)
    some = scenes(options.scenes // 5, 0.05)
    sets = {
        "the paper's" if options.data else "simulated": (clean, 1.0),
        "unseen": (scenes(options.scenes, 0.05), 1.0),
        "noise 0.5": ([(noisy(image, 0.5, rng), truth) for image, truth in some], 1.5),
        "JPEG 30": ([(jpeg(image, 30), truth) for image, truth in some], 1.5),
        "overlap to 30%": (scenes(len(some), 0.3, 0.6), 1.5),
    }
    print(f"{'scenes':16}{'count':>6}{'smc, % wholly right':>22}{'thresholds':>12}{'CPU ms':>8}")
    for name, (examples, within) in sets.items():
        images, truths = zip(*examples)
        start = time.process_time()
        found = [
            each.best()
            for each in inference.smc(programs.shapes, images, seed=0, device=options.device)
        ]
        each = (time.process_time() - start) / len(images)
        ours, plain = (
            100 * statistics.mean(wholly_right(*pair, within) for pair in zip(guesses, truths))
            for guesses in (found, map(peers.threshold, images))
        )
        print(f"{name:16}{len(images):6}{ours:22.1f}{plain:12.1f}{each * 1e3:8.0f}", flush=True)


def timed(function, *arguments):
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def posteriors(options):
    """One image at a time, with noise of a known scale so that the evidences can be compared."""
    rng, scene = np.random.default_rng(options.seed), build(10, programs.Gaussian(SIGMA))
    examples = [simulate(rng, count, 0.05) for count in (2, 4, 6, 8, 10)]
    tensors = [np.array(image).transpose(2, 0, 1) / 255 for image, _ in examples]
    tensors = [torch.tensor(each + rng.normal(0, SIGMA, each.shape)).float() for each in tensors]

    def ours(program):
        def run(pixels, seed):
            posterior = inference.smc(program, pixels, seed=seed, device=options.device)
            return posterior.log_evidence, posterior.best()

        return run

    systems = {"smc, 2 × 100": ours(scene), "smc, noise inferred": ours(programs.shapes)}
    systems["smc, no evidence"] = lambda pixels, seed: (
        0.0,
        inference.smc(scene, pixels, seed=seed, device=options.device).best(),
    )
    systems["Pyro Importance, 100"] = lambda pixels, seed: (
        float(peers.pyro_importance(pixels, 5, SIGMA, 100)),
        [],
    )
    if find_spec("blackjax"):
        for moves in (60, 120, 240):
            systems[f"BlackJAX, {moves} moves"] = peers.blackjax_smc(SIGMA, 100, moves)
    print(f"{'a whole posterior':24}{'CPU ms':>8}{'wholly right':>14}{'sd of log evidence':>20}")
    for system in systems.values():
        system(tensors[0], 0)
    # The systems take turns, so that a change in the machine's speed falls on all alike.
    timings = {name: [[] for _ in tensors] for name in systems}
    for seed, (index, pixels), name in product(range(options.seeds), enumerate(tensors), systems):
        timings[name][index].append(timed(systems[name], pixels, seed))
    for name, runs in timings.items():
        seconds = statistics.median(took for row in runs for took, _ in row)
        right = [
            wholly_right(found, truth)
            for row, (_, truth) in zip(runs, examples)
            for _, (_, found) in row
        ]
        spread = statistics.mean(statistics.stdev(result[0] for _, result in row) for row in runs)
        print(
            f"{name:24}{seconds * 1e3:8.0f}{sum(right):9} of {len(right)}{spread:20.2f}", flush=True
        )


def scoring(options, count=1000, objects=5):
    """Distinct scenes from the prior, with whatever overlap they have."""
    rng, scene = np.random.default_rng(options.seed), build(objects, programs.Gaussian(SIGMA))
    pixels, device = torch.from_numpy(rng.random((3, 128, 128), "f4")), torch.device(options.device)
    shape, size, colour = (rng.integers(0, n, (count, objects)) for n in (2, len(HALF), len(INKS)))
    places = rng.integers(10, 118, (2, count, objects))
    values = torch.tensor(np.stack([shape, size, colour, *places + 0.5], 2), device=device).float()
    depth = torch.linspace(0.1, 0.9, objects, device=device).expand(count, -1)
    image = torch.zeros(count, dtype=torch.long, device=device)
    scenes, observation = (
        Scenes(values, depth > 0, depth, values[:, 0, :0], image),
        observe(scene, pixels),
    )
    target = Target(scene, Program.of(scene), observation, {}, np.zeros(1, np.int64))
    systems = {"unrender": lambda: Scorer([target], device).score(scenes, image).cpu().numpy()}
    if find_spec("jax"):
        import jax

        squares, rows = (
            peers.jax_squares(),
            np.stack([shape * 0 + 1, shape * 3 + size, colour, *places], 2),
        )
        constant = pixels.numel() * np.log(SIGMA * np.sqrt(2 * np.pi))
        for batch in (1, 25, count):
            score = jax.jit(
                lambda e, rows, b=batch: jax.lax.map(lambda s: squares(e, s), rows, batch_size=b)
            )
            systems[f"JAX, {batch} at a time"] = lambda score=score: (
                -np.array(score(peers.colour_errors(pixels), rows), "f8") / (2 * SIGMA**2)
                - constant
            )
    print(f"{'scoring':24}{'particles a second':>20}")
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    for system in systems.values():
        np.testing.assert_allclose(system(), systems["unrender"](), rtol=1e-4)
    seconds = {name: [] for name in systems}
    for _, name, _ in product(range(10), systems, range(10)):
        start = clock()
        systems[name]()
        seconds[name].append(clock() - start)
    for name, times in seconds.items():
        print(f"{name:24}{count / statistics.median(times):20,.0f}", flush=True)


def memory(options):
    """The process's peak, which can only rise from row to row."""
    rng = np.random.default_rng(options.seed)
    for images, particles in ((1, 100), (1, 10_000), (32, 100), (320, 100)):
        some = [simulate(rng, index % 10 + 1)[0] for index in range(images)]
        inference.smc(programs.shapes, some, particles=particles, seed=0, device=options.device)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{images:4} images, {particles:6} particles: peak memory {peak:.0f} MB", flush=True)


def main():
    parts = {"accuracy": [accuracy], "speed": [scoring, posteriors], "memory": [memory]}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data", help="(default: simulations in its place)")
    parser.add_argument(
        "--scenes",
        type=int,
        default=1000,
        help="unseen ones, and a fifth as many of each other kind",
    )
    parser.add_argument("--seeds", type=int, default=4, help="runs on each image")
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false")
    torch.set_num_threads(1)
    for part in parts[options.part]:
        part(options)


if __name__ == "__main__":
    main()
