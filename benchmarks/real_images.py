"""``programs.nuclei``, ``programs.spots`` and ``inference.fit``, with no labels and no settings.

    python -m benchmarks.real_images nuclei --data FOLDER   # images/ and masks/ of BBBC039
    python -m benchmarks.real_images m2 --data FOLDER       # image.fits and truth_left.csv
    python -m benchmarks.real_images molecules | fit

Times are CPU time on one thread.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import ndimage
from torch.distributions import constraints

import inference
import programs
import renderers
from benchmarks.star_fields import GAIN, by_sep, f1, starnet_f1, timed
from renderers.files.images import read

#: The program was written while looking at these, in sorted order, so they are not scored.
DEVELOPMENT = 0, 1, 3, 6, 9, 12, 15
LEVELS = np.linspace(0.5, 0.9, 9)


def overlaps(found, truth):
    """The intersection over union of each pair of labels. One with no pixels overlaps nothing."""
    both = np.zeros((found.max() + 1, truth.max() + 1))
    np.add.at(both, (found, truth), 1)
    return (both / (both.sum(1)[:, None] + both.sum(0) - both).clip(1))[1:, 1:]


def watershed(image):
    """Otsu's threshold, split at the peaks of the distance to the background. Its settings were
    chosen with labels."""
    from skimage import filters, morphology, segmentation

    smooth = ndimage.gaussian_filter(image, 1)
    dark, bright = np.percentile(smooth, [10, 99])
    otsu = filters.threshold_otsu(smooth.clip(max=bright))
    inside = ndimage.binary_fill_holes(smooth > 0.8 * otsu + 0.2 * dark)
    depth = ndimage.gaussian_filter(ndimage.distance_transform_edt(inside), 1)
    peaks = morphology.local_maxima(morphology.reconstruction(depth - 0.5, depth)) & inside
    labels = segmentation.watershed(-depth, ndimage.label(peaks, np.ones((3, 3)))[0], mask=inside)
    return np.where(np.bincount(labels.ravel())[labels] < 15, 0, labels)


def renumbered(labels):
    return np.unique(np.append(0, labels), return_inverse=True)[1][1:].reshape(labels.shape)


def nuclei(options):
    files, masks = (sorted((options.data / part).iterdir()) for part in ("images", "masks"))
    kept = [pair for index, pair in enumerate(zip(files, masks)) if index not in DEVELOPMENT]
    truths = [renumbered(read(mask).pixels[0].numpy()) for _, mask in kept]
    seconds, scene = timed(lambda: inference.fit(programs.nuclei, [f for f, _ in kept], seed=0))
    print(
        f"{len(kept)} images, {sum(each.max() for each in truths)} nuclei; fit in {seconds:.0f} s"
    )
    found, intervals, sure, times = [], [], [], []
    for (file, _), truth in zip(kept, truths):
        seconds, posterior = timed(lambda file=file: inference.smc(scene, file, seed=0))
        found.append(posterior.labels())
        right = overlaps(found[-1], truth).max(1, initial=0) > 0.5
        sure += [hit for hit, each in zip(right, posterior.best()) if each["confidence"] >= 0.9]
        # The masks include nuclei whose centre is beyond the frame, and so does this count.
        intervals.append(np.quantile(posterior.values["count"].numpy(), [0.05, 0.95]))
        times.append(seconds)
    baseline = [watershed(read(file).pixels[0].numpy()) for file, _ in kept]
    for name, labels in {"unrender": found, "watershed": baseline}.items():
        tables = [overlaps(renumbered(ours), truth) for ours, truth in zip(labels, truths)]
        hits = np.array([sum((table > level).sum() for table in tables) for level in LEVELS])
        scores = 2 * hits / (total := sum(sum(table.shape) for table in tables))
        print(f"{name}: F1 {scores[0]:.3f}, mean {scores.mean():.3f}, {total - 2 * hits[0]} errors")
    counts, (low, high) = np.array([each.max() for each in truths]), np.transpose(intervals)
    print(f"90% intervals hold {((low <= counts) & (counts <= high)).sum()} counts", end="; ")
    print(f"median half-width {np.median((high - low) / 2 / counts.clip(1)):.1%}", end="; ")
    print(f"median bias {np.median(((high + low) / 2 - counts) / counts.clip(1)):.1%}")
    print(f"at confidence 0.9, {np.mean(sure):.1%} are right; {np.mean(times):.1f} s an image")


def m2(options):
    file = options.data / "image.fits"
    seconds, found = timed(lambda: inference.smc(programs.spots, file, seed=0).best())
    score = starnet_f1([[*each["pixel"], GAIN * each["flux"]] for each in found], options.data)
    print(f"F1 {score:.3f} in {seconds:.0f} s, with the fit")


def dots(blur, fluxes, glow, **settings):
    def sky():
        pyro.sample("glow", dist.Uniform(0.8 * glow, 1.2 * glow))

    def dot(sky):
        pyro.sample("flux", fluxes)
        pyro.sample("position", programs.Anywhere())

    def light(dx, dy, dot, sky):
        sd = pyro.param("blur", torch.tensor(blur), constraint=constraints.positive)
        return dot.flux * torch.exp(-(dx**2 + dy**2) / (2 * sd**2)) / (math.tau * sd**2)

    field = renderers.Field(light, None, lambda sky: sky.glow, "add", 7, "L")
    return programs.Scene(dot, field, world=sky, **{"likelihood": programs.Poisson()} | settings)


def molecules(options):
    """Four frames of 250 molecules, each of about 1,500 photons on a background of 80."""
    fluxes, camera = dist.LogNormal(math.log(1500), 0.1), programs.Camera(0.4, 300.0, 1.5)
    scene = dots(1.2, fluxes, 80.0, likelihood=camera, max_objects=250, count=250)
    truth = scene.simulate(4, size=(64, 64), seed=options.seed)
    images = [image[0].numpy().round().astype("u2") for image in truth.images]
    places = [[each["position"] for each in objects] for objects in truth.objects]
    seconds, scene = timed(lambda: inference.fit(programs.spots, images, seed=0))
    took, posteriors = timed(lambda: inference.smc(scene, images, seed=0))

    def score(found):
        return np.mean([f1(each, true, 0.5)[0] for each, true in zip(found, places)])

    ours = score([[each["pixel"] for each in posterior.best()] for posterior in posteriors])
    best = max(
        score([by_sep(each, t, b) for each in images]) for t in (0.1, 0.3, 1) for b in (0.5, 1)
    )
    print(
        f"F1 {ours:.3f}; sep at best {best:.3f}; fit in {seconds:.0f} s, {took / 4:.1f} s a frame"
    )


def fit(options):
    """The blur, from 70% too low and too high in turn, on four fields of about 30 stars."""
    fluxes, errors, scores, times = dist.LogNormal(7.0, 1.0), [], [], []
    for trial in range(options.trials):
        truth = dots(1.5, fluxes, 100.0, count=dist.Poisson(30.0))
        images = truth.simulate(4, size=(80, 80), seed=options.seed + trial).images
        start = dots(1.5 * (0.3, 1.7)[trial % 2], fluxes, 100.0)
        seconds, scene = timed(lambda s=start, each=images: inference.fit(s, each, seed=0))
        errors.append(float(scene.params["blur"]) - 1.5)
        scores.append(errors[-1] / float(scene.errors["blur"]))
        times.append(seconds)
    covered = int((np.abs(scores) < 1.645).sum())
    print(f"worst error {np.abs(errors).max() / 1.5:.1%}; 90% intervals cover {covered}", end=" ")
    print(f"of {options.trials}; {np.mean(times):.1f} s each")


def main():
    parts = {part.__name__: part for part in (nuclei, m2, molecules, fit)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--seed", type=int, default=2027)
    options = parser.parse_args()
    torch.set_num_threads(1)
    parts[options.part](options)


if __name__ == "__main__":
    main()
