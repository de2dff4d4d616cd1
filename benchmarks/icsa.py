"""The ICSA paper's studies on its shapes, as the figures and tables of docs/icsa.md.

    python -m benchmarks.icsa --work icsa-work [--data FOLDER]

Networks and each finished measurement are kept in the work folder, so an interrupted run resumes.
The data folder holds the paper's ``shapes/`` and ``shapes_novel/``. Without it, the test scenes
are generated.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

import inference
import programs
from benchmarks import icsa_models as models
from benchmarks import icsa_report as report
from benchmarks import icsa_scenes as scenes
from benchmarks.icsa_scenes import Case
from guides import storage
from guides.guide import Guide, load
from programs.context import seeded
from programs.flat_shapes import SIDE, build
from renderers.files.images import read
from unrender.scoring import average_precision, wholly_right

#: The paper's six, which are fractions of the image's side, and 2 px.
THRESHOLDS = [math.inf, *(SIDE * share for share in (1, 0.5, 0.25, 0.125, 0.0625)), 2.0]
PAPERS = {"particles": 100, "runs": 1}
SAMPLERS: dict[str, Callable[..., Any]] = {
    "IS": partial(inference.importance, **PAPERS),
    "IS, calibrated": partial(inference.importance, calibrate=True, **PAPERS),
    "SR, by distance": partial(inference.score_resample, align="distance", **PAPERS),
    "SR, by slots": partial(inference.score_resample, **PAPERS),
    "smc": inference.smc,
}
MAIN = ["baseline", "IS", "SR, by distance", "SR, by slots", "smc"]
CELLS = "smc, cell guide"


class Studies:
    """Each study is a method that returns JSON."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.work, self.steps = options, options.work, options.steps
        self.scenes = {10: programs.shapes, 20: build(24)}
        self.cases = scenes.generate([*range(1, 11)], self.size(10))
        self.novel_cases = scenes.novel(self.size(16))
        if options.data:
            self.cases = scenes.published(options.data / "shapes")
            self.novel_cases = scenes.published_novel(options.data / "shapes_novel")

    def size(self, usual: int) -> int:
        return math.ceil(usual * self.options.scale)

    def kept(self, name: str, measure: Callable[[], Any]) -> Any:
        """A measurement, made only if the work folder lacks it."""
        source = "published" if self.options.data else "generated"
        path = self.work / f"{source}-{self.options.scale}" / f"{name}.json"
        if not path.exists():
            print(name, flush=True)
            with storage.atomic(path) as scratch:
                scratch.write_text(json.dumps(measure()))
        return json.loads(path.read_text())

    def runner(self, method: str, step: int, most: int = 10, **options: Any) -> Callable[..., Any]:
        """A function from images to each one's objects, and its posterior if it has one."""
        scene = self.scenes[most]
        if method == "baseline":
            network = models.load_baseline(self.work, step)

            def regress(images: list[Any]) -> Any:
                pixels = torch.stack([read(image).scaled() for image in images])
                with seeded(0, pixels.device):
                    return network.predict(pixels, most), None

            return regress
        guide = None if method == CELLS else load(self.work / f"guide-{step}.safetensors")
        sampler = SAMPLERS["smc" if method == CELLS else method]
        options |= {"guide": guide, "seed": 0, "device": self.options.device}

        def sample(images: list[Any]) -> Any:
            posteriors = sampler(scene, images, **options)
            return [posterior.best() for posterior in posteriors], posteriors

        def one_by_one(images: list[Any]) -> Any:
            """So few particles may all be impossible, which counts as finding nothing."""
            found = []
            for seed, image in enumerate(images):
                try:
                    found.append(sampler(scene, image, **options | {"seed": seed}).best())
                except ValueError as error:
                    if "zero weight" not in str(error):
                        raise
                    found.append([])
            return found, None

        return one_by_one if "particles" in options else sample

    def measure(
        self, study: str, cases: list[Case], method: str, step: int | None = None, **options: Any
    ) -> dict[str, Any]:
        """One method's scores on these cases, overall and for each count."""
        step = step or self.steps

        def predict() -> dict[str, Any]:
            run, start = self.runner(method, step, **options), time.process_time()
            objects = run([case.image for case in cases])[0]
            return {"objects": objects, "ms": 1000 * (time.process_time() - start) / len(cases)}

        kept = self.kept("-".join(map(str, [study, method, step, *options.values()])), predict)
        pairs = list(zip(kept["objects"], (case.objects for case in cases)))
        by_count = {
            count: score([pair for pair in pairs if len(pair[1]) == count], method)
            for count in sorted({len(truth) for _, truth in pairs})
        }
        return score(pairs, method) | {"ms": kept["ms"], "by count": by_count}

    def training(self) -> dict[str, Any]:
        steps = models.snapshots(self.steps)
        return {
            m: {step: self.measure("test", self.cases, m, step) for step in steps} for m in MAIN
        }

    def final(self) -> dict[str, Any]:
        return {m: self.measure("test", self.cases, m) for m in ["baseline", *SAMPLERS, CELLS]}

    def fresh(self) -> dict[str, Any]:
        cases = scenes.generate([*range(1, 11)], self.size(30))
        return {method: self.measure("fresh", cases, method) for method in ("IS", "smc")}

    def particles(self) -> dict[str, Any]:
        cases = scenes.generate([5], self.size(50))
        return {
            method: {k: self.measure("five", cases, method, particles=k) for k in (1, 10, 30, 100)}
            for method in ("IS", "SR, by slots")
        }

    def crowds(self) -> dict[str, Any]:
        def row(method: str, count: int) -> dict[str, Any]:
            cases = scenes.generate([count], self.size(100 if method == CELLS else 15))
            return self.measure(f"crowd{count}", cases, method, most=20)

        methods = ["baseline", "IS", "SR, by slots", "smc", CELLS]
        return {
            method: {count: row(method, count) for count in (10, 12, 15, 17, 20)}
            for method in methods
        }

    def novel(self) -> dict[str, Any]:
        def row(method: str) -> dict[str, Any]:
            found, posteriors = self.runner(method, self.steps)([c.image for c in self.novel_cases])
            counts = [len(sure(objects, method)) for objects in found]
            return {
                "images": len(counts),
                "right": sum(n == len(case.objects) for n, case in zip(counts, self.novel_cases)),
                "flagged": posteriors and sum(not posterior.fits for posterior in posteriors),
            }

        return {method: self.kept(f"novel-{method}", partial(row, method)) for method in MAIN}

    def gallery(self) -> dict[str, Any]:
        """What each method sees in a few generated novel images."""

        def row(method: str) -> Any:
            found = self.runner(method, self.steps)([case.image for case in scenes.novel(3)])[0]
            return [sure(objects, method) for objects in found]

        return {method: self.kept(f"gallery-{method}", partial(row, method)) for method in MAIN}

    def timing(self) -> dict[str, Any]:
        """Median CPU milliseconds for one call on one scene of five objects, and for each image
        of a training step of 64."""

        def median_ms(calls: list[Callable[[], Any]]) -> float:
            times = []
            for call in calls:
                start = time.process_time()
                call()
                times.append(time.process_time() - start)
            return 1000 * statistics.median(times[1:])

        def inference_ms(method: str) -> float:
            run = self.runner(method, self.steps)
            return median_ms([partial(run, [case.image]) for case in scenes.generate([5], 11)])

        def training_ms() -> float:
            ticks: list[float] = []

            def watch(step: int, guide: Guide) -> None:
                ticks.append(time.process_time())

            options: dict[str, Any] = {"batch": 64, "progress": False, "watch": watch}
            inference.compile(models.training_scene(), steps=12, backbone="sa-mesh", **options)
            return 1000 * statistics.median(b - a for a, b in pairwise(ticks[1:])) / 64

        rows = {m: self.kept(f"time-{m}", partial(inference_ms, m)) for m in [*MAIN, CELLS]}
        return {"scene": rows, "training": self.kept("time-training", training_ms)}


def sure(objects: list[dict[str, Any]], method: str) -> list[dict[str, Any]]:
    """The scene that a method reports. The baseline lists every slot, for AP to rank."""
    return [each for each in objects if method != "baseline" or each["confidence"] > 0.5]


def score(pairs: list[Any], method: str) -> dict[str, Any]:
    found, truths = zip(*pairs)
    right = [wholly_right(sure(objects, method), truth) for objects, truth in pairs]
    return {
        "ap": list(average_precision(found, truths, THRESHOLDS).values()),
        "right": 100 * sum(right) / len(right),
        "scenes": len(right),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--work", type=Path, required=True, help="keeps networks and measurements")
    parser.add_argument("--data", type=Path, help="holds the paper's shapes/ and shapes_novel/")
    parser.add_argument("--docs", type=Path, default=Path("docs"), help="holds icsa.md to update")
    parser.add_argument("--steps", type=int, default=4000, help="the paper has 10000")
    parser.add_argument("--batch", type=int, default=16, help="the paper has 64")
    parser.add_argument("--scale", type=float, default=1.0, help="times as many generated scenes")
    parser.add_argument("--device")
    options = parser.parse_args(arguments)
    options.work.mkdir(parents=True, exist_ok=True)
    seconds = models.ensure_trained(options.work, options.steps, options.batch, options.device)
    studies = Studies(options)
    names = "final", "training", "fresh", "particles", "crowds", "novel", "gallery", "timing"
    results = {name: getattr(studies, name)() for name in names}
    budget = {"steps": options.steps, "batch": options.batch, "seconds": seconds}
    report.write(options.docs, results | {"budget": budget})


if __name__ == "__main__":
    main()
