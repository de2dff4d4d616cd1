"""``unrender infer``: images in, and result files and a report out."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

import inference
from guides import guide as guide_files
from guides import storage
from inference.learning.training import rank_and_size
from inference.scenes.observations import observe
from programs import ProgramError, Scene
from renderers.files.images import SUFFIXES
from unrender import __version__, batches, inputs, results, spreading
from unrender.batches import Batch, Done
from unrender.journal import Journal
from unrender.scenes import exports, loading, report

OUTPUTS = ("scenes.json", "objects.csv", "coco.json", "report.html")
_CPU_PIXELS, _GPU_PIXELS = 2**17, 2**23  # in a batch; on a CPU, more would leave the cache
_MOST_IMAGES = 512  # in a batch
_MOST_ERRORS = 20  # that are printed


@dataclass(frozen=True)
class Explainer:
    """The work on one batch. It holds names, not objects, so any process can be sent it."""

    program: str
    guide: str | None
    particles: int | None
    runs: int | None
    seed: int
    device: torch.device

    def __call__(self, batch: Batch) -> Done:
        scene, done, images = loading.load(self.program), Done(), {}
        for each in batch.inputs:
            try:
                images[each.name] = observe(scene, each.path)
            except (ValueError, OSError) as error:
                done.errors[each.name] = str(error).replace(f"read {each.path}:", "be read:")
        posteriors = self._infer(scene, list(images.values())) if images else []
        for name, posterior in zip(images, posteriors, strict=True):
            if isinstance(posterior, Exception):
                done.errors[name] = f"inference failed: {posterior}"
                continue
            entry = _entry(name, posterior)
            pictured = batch.start < report.CARDS or report.is_doubtful(entry)
            pictures = report.pictures(posterior, entry) if pictured else None
            done.results[name] = {"entry": entry, "pictures": pictures}
        return done

    def _infer(self, scene: Scene, images: Sequence[Any]) -> list[Any]:
        """Each image's posterior, or what it raised: one image must not stop a whole folder."""
        sizes = {"particles": self.particles, "runs": self.runs}
        settings: dict[str, Any] = {name: value for name, value in sizes.items() if value}
        guide = _open_guide(self.guide, self.program)
        try:
            return inference.smc(
                scene, images, guide=guide, seed=self.seed, device=self.device, **settings
            )
        except ProgramError:
            raise
        except (ValueError, ArithmeticError, torch.linalg.LinAlgError) as error:
            if len(images) == 1:
                return [error]
            return [self._infer(scene, [image])[0] for image in images]


@cache
def _open_guide(name: str | None, program: str) -> Any:
    if name is None or name == "prior":
        return name
    guide = guide_files.load(name)
    guide.check(loading.load(program))
    return guide


def _guide_identity(name: str | None, scene: Scene) -> str:
    if name == "prior" or not (name or scene.shipped_guide):
        return "prior"
    path = Path(name or storage.SHIPPED / f"{scene.shipped_guide}.safetensors")
    return inputs.Input(path.name, path).digest()


def _entry(name: str, posterior: Any) -> dict[str, Any]:
    """An image's part of ``scenes.json``."""
    width, height = posterior.observation.letterbox.source
    noise = {"noise": float(posterior.mean("noise"))} if "noise" in posterior.values else {}
    entry = {
        "image_filename": name,
        "width": width,
        "height": height,
        "fits": bool(posterior.fits),
        "converged": bool(posterior.converged),
        "doubts": list(posterior.doubts),
        "count_probs": posterior.count_probs.tolist(),
        "log_evidence": posterior.log_evidence,
        "world": exports.world_of(posterior.scene, posterior.central) | noise,
        "objects": posterior.best(),
        "boxes": posterior.boxes(),
    }
    return results.finite(entry)


def run(options: argparse.Namespace) -> int:
    out, device = options.out, options.device
    work = Explainer(
        options.program, options.guide, options.particles, options.runs, options.seed, device
    )
    if rank_and_size()[0] > 0:
        spreading.serve(work)
        return 0
    files = inputs.find(options.images, SUFFIXES)
    scene = loading.load(options.program)
    _open_guide.cache_clear()
    _open_guide(options.guide, options.program)
    settings = {
        "command": "infer",
        "version": __version__,
        "program": loading.identity(options.program),
        "guide": _guide_identity(options.guide, scene),
        **{name: getattr(options, name) for name in ("particles", "runs", "seed")},
    }
    pixels = _CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS
    size = min(max(pixels // (scene.shape[1] * scene.shape[2]), 1), _MOST_IMAGES)
    jobs = options.jobs or spreading.default_jobs(device)
    with Journal(out, settings, batches.digests(files), OUTPUTS, options.overwrite) as journal:
        errors = batches.complete(
            journal,
            files,
            work,
            size=size,
            jobs=jobs,
            label="inferring",
        )
        if len(errors) < len(files):
            entries = exports.Entries(journal, "entry")
            exports.write_scenes(out / "scenes.json", entries, errors)
            exports.write_csv(out / "objects.csv", entries)
            exports.write_coco(out / "coco.json", entries, scene)
            totals = report.write(out / "report.html", scene.name, journal, errors)
            print(f"{totals}\nwrote {out / 'scenes.json'} and {out / 'report.html'}")
    for name, error in list(errors.items())[:_MOST_ERRORS]:
        print(f"unrender: {name}: {error}", file=sys.stderr)
    if errors:
        print(f"unrender: {len(errors)} of {len(files)} images have no result", file=sys.stderr)
    return 1 if errors else 0
