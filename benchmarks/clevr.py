"""Set prediction on CLEVR: pooled AP, the coverage of position intervals, time and memory.

python -m benchmarks.clevr FOLDER                     # smc's defaults on the held-out half
python -m benchmarks.clevr FOLDER --methods importance smc --particles 1 10 30 100
python -m benchmarks.clevr --simulated 100            # calibration on the program's own images
"""

import argparse
import json
import resource
import time
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

import inference
import programs
from benchmarks import clevr_data
from programs.context import seeded
from unrender import scoring

LEVELS = {50: 0.6745, 90: 1.6449, 99: 2.5758}  # central intervals, in standard deviations


def real(folder, half):
    examples = clevr_data.load(folder, half)
    truths = [each.annotation["objects"] for each in examples]
    truths = [[each | {"position": each["3d_coords"][:2]} for each in truth] for truth in truths]
    return [each.path for each in examples], truths


def simulated(count, seed):
    """Draws from the program itself, noise included, as 8-bit images."""
    scene, cpu = programs.clevr, torch.device("cpu")
    with seeded(seed, cpu):
        scenes = scene.prior(cpu).sample(count, scene.ladder())
        frames = [scene.observe(scenes[row : row + 1])[0] for row in range(count)]
    images = [each.clamp(0, 1).mul(255).round().byte().permute(1, 2, 0).numpy() for each in frames]
    return images, [
        scene.describe(rows[used]) for rows, used in zip(scenes.objects, scenes.present)
    ]


def position_errors(predicted, truth):
    """The error and the reported sd of each coordinate, for objects paired off within one unit."""
    table = scoring.distances(predicted, truth, list(clevr_data.LABELS)).clip(max=1.0)
    return [
        (ours - true, sd)
        for a, b in zip(*linear_sum_assignment(table))
        if table[a, b] < 1
        for ours, true, sd in zip(
            predicted[a]["position"], truth[b]["position"], predicted[a]["sd"]["position"]
        )
    ]


def run(method, images, **options):
    for index, image in enumerate(images):
        wall, cpu = time.perf_counter(), time.process_time()
        posterior = getattr(inference, method)(programs.clevr, image, seed=index, **options)
        yield {
            "objects": posterior.best(),
            "fits": posterior.fits,
            "converged": posterior.converged,
            "doubts": list(posterior.doubts),
            "wall": time.perf_counter() - wall,
            "cpu": time.process_time() - cpu,
        }


def report(name, results, truths):
    predicted, labels = [each["objects"] for each in results], list(clevr_data.LABELS)
    precision = scoring.average_precision(predicted, truths, labels=labels)
    right = sum(scoring.wholly_right(*pair, labels=labels) for pair in zip(predicted, truths))
    errors, sds = np.array([e for pair in zip(predicted, truths) for e in position_errors(*pair)]).T
    covered = {level: np.mean(np.abs(errors) <= z * sds) for level, z in LEVELS.items()}
    column = {key: [each[key] for each in results] for key in results[0]}
    print(
        f"{name}: {len(truths)} images, {sum(map(len, truths))} objects",
        "  AP at " + ", ".join(f"{limit}: {value:.1f}" for limit, value in precision.items()),
        f"  wholly right {right}, fit {sum(column['fits'])}, converged {sum(column['converged'])}",
        f"  position: RMS error {np.sqrt(np.mean(errors**2)):.4f}, "
        f"RMS sd {np.sqrt(np.mean(sds**2)):.4f}; "
        + ", ".join(f"{level}% intervals cover {share:.1%}" for level, share in covered.items()),
        f"  seconds an image: mean {np.mean(column['wall']):.2f}, most {max(column['wall']):.2f}, "
        f"CPU {np.mean(column['cpu']):.2f}, on {torch.get_num_threads()} threads",
        sep="\n",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("folder", nargs="?", help="with images/ and scenes.json")
    source.add_argument("--simulated", type=int, metavar="COUNT")
    parser.add_argument("--half", choices=clevr_data.HALVES, default="held-out")
    parser.add_argument("--first", type=int, help="use only this many images")
    parser.add_argument("--methods", nargs="+", choices=["smc", "importance"], default=["smc"])
    parser.add_argument("--particles", nargs="+", type=int, default=[None])
    parser.add_argument("--runs", type=int)
    parser.add_argument("--guide")
    parser.add_argument("--seed", type=int, default=1, help="of the simulations")
    parser.add_argument("--out", type=Path, help="a JSON file for every result")
    options = parser.parse_args()

    if options.folder:
        images, truths = real(options.folder, options.half)
    else:
        images, truths = simulated(options.simulated, options.seed)
    images, truths, kept = images[: options.first], truths[: options.first], {}
    for method in options.methods:
        for particles in options.particles:
            name = f"{method}, {particles or 'default'} particles"
            settings = {"particles": particles, "runs": options.runs, "guide": options.guide}
            if method == "importance" and particles != 1:
                settings["calibrate"] = 0.1
            for result in run(method, images, **settings):
                kept.setdefault(name, []).append(result)
                if options.out:
                    options.out.write_text(json.dumps(kept | {"truth": truths}))
            report(name, kept[name], truths)
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")


if __name__ == "__main__":
    main()
