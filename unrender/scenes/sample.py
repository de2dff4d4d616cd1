"""``unrender sample``: images drawn from a program, and the objects that they show."""

import argparse
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from inference.learning.training import rank_and_size
from programs.batch import Scenes
from programs.context import derive_seed, seeded
from programs.scene import Scene, check_frames
from renderers.files import images
from renderers.files.pictures import check_size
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
    size: tuple[int, int] | None
    seed: int
    device: torch.device

    def __call__(self, batch: Batch) -> Done:
        scene, done = loading.load(self.program), Done()
        with seeded(derive_seed(self.seed, "sample", batch.start), self.device), torch.no_grad():
            for each, (frame, truth) in zip(batch.inputs, self._draw(scene)):
                if self.noise:
                    frame = frame + self.noise * torch.randn_like(frame)
                done.files[_file(each.name)] = _encode(frame, each.path.suffix)
                entry = results.finite({"image_filename": each.name, **truth})
                done.results[each.name] = {"entry": entry}
        return done

    def _draw(self, scene: Scene) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        """Frames of a chosen size may be large, so their scenes are drawn one at a time."""
        scene, count = scene.sized(self.size), 1 if self.size else _BATCH
        draw = scene.observe if scene.likelihood.counts else scene.render
        while True:
            scenes = scene.prior(self.device).sample(count, scene.ladder())
            for row in range(count):
                one = scenes[row : row + 1]
                yield check_frames(draw(one))[0], _truth(scene, one)


def _file(name: str) -> str:
    return f"images/{Path(name).name}"


def _suffix(scene: Scene) -> str:
    """PNG holds 0..1. Counts and brighter frames go in a TIFF of floats."""
    bright = scene.peak > 1.5 and scene.shape[0] == 1
    return ".tif" if scene.likelihood.counts or bright else ".png"


def _encode(frame: Tensor, suffix: str) -> bytes:
    file = io.BytesIO()
    if suffix == ".png":
        images.to_image(frame).save(file, "png")
    else:
        import tifffile

        array = frame.float().cpu().movedim(0, -1).squeeze(-1).numpy()
        kind = "rgb" if len(frame) > 2 else "minisblack"
        alpha = ["unassalpha"] if len(frame) % 2 == 0 else None
        tifffile.imwrite(file, array, photometric=kind, extrasamples=alpha, metadata=None)
    return file.getvalue()


def _truth(scene: Scene, one: Scenes) -> dict[str, Any]:
    prior = scene.prior(one.objects.device)
    packed = one.objects[one.present]
    pixels = prior.locate(packed, one.world.expand(len(packed), -1)).tolist()
    objects = scene.describe(packed) if len(packed) else []
    return {
        "world": exports.world_of(scene, one),
        "objects": [each | {"pixel": pixel} for each, pixel in zip(objects, pixels)],
    }


def _check_size(scene: Scene, size: list[int] | None) -> None:
    _, height, width = scene.shape
    if size and width:
        raise ValueError(f"this program has its own size, {width}×{height}; leave out --size")
    if size:
        check_size(math.prod(size))
    elif not width:
        raise ValueError("this program takes any size; choose one with --size WIDTH HEIGHT")


def run(options: argparse.Namespace) -> None:
    out: Path = options.out
    work = Sampler(
        options.program,
        options.noise,
        options.size and tuple(options.size),
        options.seed,
        options.device,
    )
    if rank_and_size()[0] > 0:
        return spreading.serve(work)
    scene = loading.load_afresh(options.program)
    if options.noise and scene.likelihood.counts:
        raise ValueError(
            "--noise is Gaussian, and this program's images have Poisson noise already"
        )
    _check_size(scene, options.size)
    names = [f"{index:06d}{_suffix(scene)}" for index in range(options.count)]
    files = [Input(name, out / "images" / name) for name in names]
    settings = {
        "command": "sample",
        "version": __version__,
        "program": loading.identity(options.program),
        "noise": options.noise,
        "size": options.size,
        "seed": options.seed,
    }
    inputs = {name: name for name in names}
    with Journal(
        out, settings, inputs, ["scenes.json"], options.overwrite, output_of=_file
    ) as journal:
        jobs = options.jobs or spreading.default_jobs(options.device)
        batches.complete(journal, files, work, size=_BATCH, jobs=jobs, label="sampling")
        with journal.writing("scenes.json") as (scratch,):
            exports.write_scenes(scratch, exports.Entries(journal, "entry"), {})
    print(f"wrote {out / 'scenes.json'} and {len(files)} images in {out / 'images'}")
