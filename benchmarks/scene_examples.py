"""How well the example programs do.

    python -m benchmarks.scene_examples stars --scenes 500

`figures` also needs --data, a folder of images whose names start with their count.
"""

import argparse
import time
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

import inference
import programs

WITHIN = 1.5  # pixels between a star and its detection


def infer(scene, images, guide):
    inference.smc(scene, images[0], guide=guide, particles=2)
    start = time.process_time()
    posteriors = inference.smc(scene, images, guide=guide, seed=0)
    for each in posteriors:
        each.best()
    print(f"{(time.process_time() - start) / len(images):.3f} CPU s an image")
    print(f"converged: {sum(each.converged for each in posteriors)} of {len(images)}")
    return posteriors


def figures(scene, guide, options):
    images = sorted(options.data.glob("*.png"))
    counts = [["three", "four"].index(path.name.split("_")[0]) + 3 for path in images]
    posteriors = infer(scene, images, guide)
    print("right count:", sum(len(each.best()) == count for each, count in zip(posteriors, counts)))
    print("always three:", counts.count(3))
    print("every pixel right:", sum(bool(each.residual.abs().max() < 1e-6) for each in posteriors))
    print(
        "programs.shapes fits:",
        sum(each.fits for each in inference.smc(programs.shapes, images, seed=0)),
    )


def coins(scene, guide, options):
    """Radii are compared with those of a watershed's regions, which is no ground truth."""
    from skimage import data, filters, measure, segmentation

    image = data.coins()
    markers = np.where(image < 30, 1, np.where(image > 150, 2, 0))
    regions = measure.regionprops(
        measure.label(segmentation.watershed(filters.sobel(image), markers) == 2)
    )
    regions = [region for region in regions if region.area_filled > 500]
    found = infer(scene, [image], guide)[0].best()
    ours, theirs = match([each["pixel"] for each in found], [r.centroid[::-1] for r in regions], 6)
    gaps = [
        found[i]["radius"] - np.sqrt(regions[j].area_filled / np.pi) for i, j in zip(ours, theirs)
    ]
    print(f"{len(found)} coins; {len(ours)} match the watershed's {len(regions)}")
    print("radii differ by, median and most:", np.percentile(np.abs(gaps), [50, 100]).round(2))


def match(found, truth, within=WITHIN):
    found, truth = (np.reshape(each, (-1, 2)) for each in (found, truth))
    distances = np.linalg.norm(found[:, None] - truth, axis=2)
    rows, columns = linear_sum_assignment(np.where(distances < within, distances, 1e6))
    close = distances[rows, columns] < within
    return rows[close], columns[close]


def f1(detections, truths):
    hits = sum(len(match(found, truth)[0]) for found, truth in zip(detections, truths))
    return 2 * hits / sum(map(len, [*detections, *truths]))


def stars(scene, guide, options):
    import sep

    truth = scene.simulate(options.scenes, seed=options.seed)
    images = [image[0].numpy().astype("uint16") for image in truth.images]
    places = [[star["position"] for star in field] for field in truth.objects]
    posteriors = infer(scene, images, guide)
    found = [each.best() for each in posteriors]
    print(f"F1: {f1([[star['position'] for star in field] for field in found], places):.3f}")

    def extract(image, threshold, blur):
        line = np.exp(-(np.arange(-3, 4) ** 2) / (2 * blur**2))
        settings = {
            "filter_kernel": np.outer(line, line),
            "minarea": 2,
            "deblend_cont": 1e-5,
            "clean": False,
        }
        sky = sep.Background(image := image.astype("f8"))
        stars = sep.extract(
            image - sky, threshold, err=sky.globalrms, deblend_nthresh=64, **settings
        )
        return (
            np.stack([stars["xpeak"], stars["ypeak"]], 1) / 2
            + np.stack([stars["x"], stars["y"]], 1) / 2
            + 0.5
        )

    settings = [(threshold, blur) for threshold in np.arange(0.4, 3, 0.2) for blur in (0.7, 1, 1.5)]
    best = max((f1([extract(image, *each) for image in images], places), each) for each in settings)
    print(f"F1 of sep: {best[0]:.3f}, at its best threshold and filter {np.round(best[1], 1)}")

    if options.sbc:
        print(inference.sbc(scene, trials=options.scenes, seed=options.seed))

    # A randomised rank is uniform for a calibrated count, despite ties.
    rng, ranks, scores = np.random.default_rng(0), [], []
    for posterior, field, real in zip(posteriors, found, truth.objects):
        chances = np.asarray(posterior.count_probs)
        ranks.append(chances[: len(real)].sum() + rng.random() * chances[len(real)])
        pairs = match(*([star["position"] for star in each] for each in (field, real)))
        scores += [
            (field[i]["flux"] - real[j]["flux"]) / field[i]["sd"]["flux"] for i, j in zip(*pairs)
        ]
    print(f"90% intervals hold the count in {np.mean(np.abs(np.array(ranks) - 0.5) < 0.45):.0%}")
    print(f"the count's mean rank is {np.mean(ranks):.2f} ± {(12 * len(ranks)) ** -0.5:.2f}")
    print(f"90% intervals hold the flux in {np.mean(np.abs(scores) < 1.645):.1%} of {len(scores)}")


def readme(scene, guide, options):
    """The coins of the README, whose noise is fixed."""
    text = (Path(__file__).parents[1] / "README.md").read_text()
    block = next(part for part in text.split("```python") if "def coin()" in part)
    exec(block.split("image = ")[0], names := {})
    counted(names["coins"], None, options, None)


def counted(scene, guide, options, noise=0.1):
    truth = scene.simulate(options.scenes, noise=noise, seed=options.seed)
    posteriors = infer(scene, truth.images, guide)
    right = sum(len(each.best()) == len(real) for each, real in zip(posteriors, truth.objects))
    commonest = np.bincount([len(real) for real in truth.objects]).max()
    print(f"right count: {right} of {options.scenes}; the commonest count: {commonest}")


def main():
    studies = {
        "figures": figures,
        "coins": coins,
        "stars": stars,
        "garden": partial(counted, noise=0.5),
        "readme": readme,
        "rods": counted,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("example", choices=studies)
    parser.add_argument("--guides", type=Path, help="(default: none, for a search from the prior)")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--scenes", type=int, default=40)
    parser.add_argument("--sbc", action="store_true", help="calibrate the stars' every site too")
    parser.add_argument("--seed", type=int, default=2027, help="of the simulations")
    options = parser.parse_args()
    torch.set_num_threads(1)
    name = options.example.replace("readme", "coins")
    scene = getattr(import_module(f"examples.{name}"), name)
    guide = options.guides and options.guides / f"{options.example}.safetensors"
    studies[options.example](scene, guide, options)


if __name__ == "__main__":
    main()
