"""``unrender sample``: images drawn from a program, and the objects that they show."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from guides import storage
from inference.learning.training import rank_and_size
from programs.batch import Scenes
from programs.context import derive_seed, seeded
from programs.scene import Scene, check_frames
from renderers.files import images
from unrender import __version__, batches, results, spreading
from unrender.batches import Batch, Done
from unrender.inputs import Input
from unrender.journal import Journal
from unrender.scenes import exports, loading

_BATCH = 64  # a whole batch is always drawn, so a larger --count only adds images


@dataclass(frozen=True)
class Sampler:
    program: str
    noise: float
    seed: int
    device: torch.device

    def __call__(self, batch: Batch) -> Done:
        scene, done = loading.load(self.program), Done()
        with seeded(derive_seed(self.seed, "sample", batch.start), self.device), torch.no_grad():
            scenes = scene.prior(self.device).sample(_BATCH, scene.ladder())
            for row, each in enumerate(batch.inputs):
                one = scenes[row : row + 1]
                with storage.atomic(each.path) as scratch:
                    self._image(scene, one).save(scratch)
                done.results[each.name] = {"entry": _entry(each.name, scene, one)}
        return done

    def _image(self, scene: Scene, one: Scenes) -> Image.Image:
        if scene.likelihood.counts:
            return _as_numbers(scene.observe(one)[0])
        frame = check_frames(scene.render(one))[0]
        if self.noise:
            frame = frame + self.noise * torch.randn_like(frame)
        return _as_numbers(frame) if _suffix(scene) == ".tif" else images.to_image(frame)


def _suffix(scene: Scene) -> str:
    """PNG holds 0..1. Counts and brighter frames go in a TIFF of floats, which has one channel."""
    if not scene.likelihood.counts and scene.peak <= 1.5:
        return ".png"
    if scene.shape[0] == 1:
        return ".tif"
    if scene.likelihood.counts:
        raise ValueError(
            "no image format holds counts in several channels; call the scene in Python"
        )
    return ".png"


def _as_numbers(frame: Tensor) -> Image.Image:
    return Image.fromarray(frame[0].float().cpu().numpy())


def _entry(name: str, scene: Scene, one: Scenes) -> dict[str, Any]:
    prior = scene.prior(one.objects.device)
    packed = one.objects[one.present]
    pixels = prior.locate(packed, one.world.expand(len(packed), -1)).tolist()
    objects = scene.describe(packed) if len(packed) else []
    entry = {
        "image_filename": name,
        "world": exports.world_of(scene, one),
        "objects": [each | {"pixel": pixel} for each, pixel in zip(objects, pixels)],
    }
    return results.finite(entry)


def run(options: argparse.Namespace) -> None:
    out: Path = options.out
    work = Sampler(options.program, options.noise, options.seed, options.device)
    if rank_and_size()[0] > 0:
        return spreading.serve(work)
    scene = loading.load(options.program)
    if options.noise and scene.likelihood.counts:
        raise ValueError(
            "--noise is Gaussian, and this program's images have Poisson noise already"
        )
    names = [f"{index:06d}{_suffix(scene)}" for index in range(options.count)]
    files = [Input(name, out / "images" / name) for name in names]
    settings = {
        "command": "sample",
        "version": __version__,
        "program": loading.identity(options.program),
        "noise": options.noise,
        "seed": options.seed,
    }
    inputs = {name: name for name in names}
    with Journal(out, settings, inputs, ["scenes.json", "images"], options.overwrite) as journal:
        for name in journal.dropped:
            (out / "images" / Path(name).name).unlink(missing_ok=True)
        journal.forget([each.name for each in files if not each.path.exists()])
        jobs = options.jobs or spreading.default_jobs(options.device)
        batches.complete(journal, files, work, size=_BATCH, jobs=jobs, label="sampling")
        exports.write_scenes(out / "scenes.json", exports.Entries(journal, "entry"), {})
    print(f"wrote {out / 'scenes.json'} and {len(files)} images in {out / 'images'}")
