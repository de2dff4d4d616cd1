"""Whole frames of stars: a real cluster, a large simulation beside its peers, and the evidence.

    python -m benchmarks.star_fields m2 --data FOLDER   # image.fits and truth_left.csv
    python -m benchmarks.star_fields large | scaling | evidence | first-call

Times are CPU time on one thread, after a warm-up. photutils is left out if it is not installed.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial import KDTree

import inference
import programs
import renderers
from examples import stars as example

DENSITY = 0.005  # stars in a pixel of the simulations
GAIN, OFFSET = 4.62, 1044  # of the camera that took M2


def cluster():
    """Fluxes follow a power law. The point-spread function is a least-squares fit to the
    survey's."""

    def sky():
        pyro.sample("glow", dist.Uniform(500.0, 1500.0))

    def star(sky):
        pyro.sample("flux", dist.Pareto(1000.0, 0.5))
        pyro.sample("position", programs.Anywhere())

    def light(dx, dy, star, sky):
        square = 0.9861 * dx**2 + 1.0139 * dy**2
        core = 0.1144 * torch.exp(-square / 1.3791) + 0.0197 * torch.exp(-square / 4.2907)
        return star.flux * (core + 0.0101 / (1 + square / 8.104) ** 2)

    field = renderers.Field(light, background=lambda sky: sky.glow, blend="add", reach=9, mode="L")
    return programs.Scene(star, field, world=sky, likelihood=programs.Poisson())


def starnet_f1(found, folder):
    """On the left half, less a border: a match is within half a pixel and half a magnitude."""
    truth = np.loadtxt(folder / "truth_left.csv", delimiter=",", skiprows=1)
    sets = [np.array(found), truth[truth[:, 2] > 1000]]
    for index, stars in enumerate(sets):
        stars = stars[(stars[:, 0] > 5.5) & (stars[:, 0] < 50.5) & (abs(stars[:, 1] - 50.5) < 45)]
        sets[index] = np.column_stack([stars[:, :2], 2.5 * np.log10(stars[:, 2].clip(1))])
    precision, recall = (
        np.mean(KDTree(theirs).query(ours, p=np.inf)[0] < 0.5)
        for ours, theirs in (sets, sets[::-1])
    )
    return 2 * precision * recall / (precision + recall)


def timed(function, *arguments, clock=time.process_time):
    start = clock()
    result = function(*arguments)
    return clock() - start, result


def m2(options):
    from astropy.io import fits

    scene = cluster()
    electrons = ((fits.getdata(options.data / "image.fits") - OFFSET) * GAIN).round().astype("f4")
    inference.smc(scene, electrons[:20, :20]).best()
    for seed in range(3):
        start = time.process_time()
        posterior = inference.smc(scene, electrons, seed=seed)
        found = [[*star["pixel"], star["flux"]] for star in posterior.best()]
        print(f"F1 {starnet_f1(found, options.data):.3f} in {time.process_time() - start:.1f} s")
    print(posterior.doubts)


def simulated(count=None):
    def star(sky):
        pyro.sample("flux", dist.LogNormal(7.0, 1.0))
        pyro.sample("position", programs.Anywhere())

    field = renderers.Field(example.light, None, lambda sky: sky.glow, "add", 7, "L")
    return programs.Scene(
        star, field, world=example.sky, count=count, likelihood=programs.Poisson()
    )


def field_of(side, seed):
    truth = simulated(dist.Poisson(DENSITY * side**2)).simulate(size=(side, side), seed=seed)
    return truth.images[0][0].numpy(), [star["position"] for star in truth.objects[0]]


def f1(found, truth, within):
    """With stars paired one to one; and where a blend may count for each of its stars."""
    near = KDTree(found).sparse_distance_matrix(KDTree(truth), within).tocsr() > 0
    pairs = (maximum_bipartite_matching(near) >= 0).sum()
    precision, recall = (np.mean(near.sum(axis) > 0) for axis in (1, 0))
    return 2 * pairs / (len(found) + len(truth)), 2 * precision * recall / (precision + recall)


def by_sep(image, threshold=1.0, blur=example.BLUR):
    import sep

    line = np.exp(-(np.arange(-3, 4) ** 2) / (2 * (0.7 * blur) ** 2))
    sky = sep.Background(image := image.astype("f8"))
    sep.set_extract_pixstack(image.size)
    settings = {"minarea": 2, "deblend_cont": 1e-5, "deblend_nthresh": 64, "clean": False}
    stars = sep.extract(
        image - sky, threshold, err=sky.globalrms, filter_kernel=np.outer(line, line), **settings
    )
    return np.stack([stars["x"] + stars["xpeak"], stars["y"] + stars["ypeak"]], 1) / 2 + 0.5


def by_photutils(image):
    """A grouped fit of the true point-spread function, twice over."""
    from astropy.stats import sigma_clipped_stats
    from photutils import detection, psf

    _, sky, noise = sigma_clipped_stats(image, sigma=2.5)
    width = 2.355 * example.BLUR
    fitter = psf.IterativePSFPhotometry(
        psf.CircularGaussianPRF(fwhm=width),
        (7, 7),
        detection.DAOStarFinder(2 * noise, width),
        grouper=psf.SourceGrouper(5),
        aperture_radius=3,
        maxiters=2,
    )
    with warnings.catch_warnings(action="ignore"):
        stars = fitter(image - sky, error=np.sqrt(image.clip(1)))
    stars = stars[stars["flux_fit"] > 3 * stars["flux_err"]]
    return np.stack([stars["x_fit"], stars["y_fit"]], 1) + 0.5


def ours(device="cpu"):
    scene = simulated()

    def find(image):
        return [star["pixel"] for star in inference.smc(scene, image, seed=0, device=device).best()]

    find(field_of(128, 0)[0])
    return find


def large(options):
    image, truth = field_of(options.side, options.seed)
    systems = {"unrender": ours(options.device), "sep": by_sep}
    for name, find in (
        systems | {"photutils": by_photutils} if find_spec("photutils") else systems
    ).items():
        seconds, found = timed(find, image)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        scores = "F1 {:.3f}; {:.3f} with blends".format(*f1(found, truth, 1.0))
        print(
            f"{name}: {len(found)} of {len(truth)}; {scores}; {seconds:.1f} s; peak {peak:.2f} GB"
        )


def scaling(options):
    find, small = ours(), round(options.side / 10**0.5)
    images = [field_of(side, options.seed)[0] for side in (small, options.side)]
    times = [timed(find, image, clock=time.perf_counter)[0] for image in images]
    torch.set_num_threads(2)
    both = timed(find, images[1], clock=time.perf_counter)[0]
    print(f"ten times the area: {times[1] / times[0]:.1f}×; two cores: {times[1] / both:.2f}×")


def evidence(options):
    """On crowded fields of the stars example, the stated sd beside the spread over seeds."""
    truth = example.stars.simulate(12, seed=options.seed)
    crowded = [pair for pair in zip(truth.images, truth.objects) if len(pair[1]) > 25]
    for image, stars in crowded[:3]:
        posteriors = [inference.smc(example.stars, image, seed=seed) for seed in range(10)]
        seconds, values = timed(lambda some=posteriors: [each.log_evidence for each in some])
        stated = np.median([each.diagnostics.log_evidence_sd for each in posteriors])
        spread = np.std(values, ddof=1)
        print(f"{len(stars)} stars: stated {stated:.2f}, spread {spread:.2f}; {seconds / 10:.1f} s")


_CALLS = """
import time, torch, inference, benchmarks.star_fields as fields
torch.set_num_threads(1)
scene = fields.{}()
image = scene.simulate(size=(32, 32), seed=0).images[0].clamp(max=1e4)
first, second = (fields.timed(lambda: inference.smc(scene, image, seed=0).best())[0] for _ in "ab")
print(f"{{first - second:.1f}} s more than a warm call")
"""


def first_call(options):
    with tempfile.TemporaryDirectory() as cache:
        cases = {
            "a new install": "simulated",
            "a new program": "cluster",
            "a new process": "cluster",
        }
        for name, program in cases.items():
            print(name, end=": ", flush=True)
            command = [sys.executable, "-c", _CALLS.format(program)]
            subprocess.run(command, env=os.environ | {"UNRENDER_CACHE": cache}, check=True)


def main():
    parts = {
        part.__name__.replace("_", "-"): part for part in (m2, large, scaling, evidence, first_call)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    parts[options.part](options)


if __name__ == "__main__":
    main()
