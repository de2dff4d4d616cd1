"""``unrender infer``: images in, and result files and a report out."""

import argparse
import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import inference
from guides import guide as guide_files
from guides import storage
from inference.learning import parameters
from inference.learning.training import rank_and_size
from inference.scenes.observations import observe
from programs import ProgramError, Scene
from renderers.files.images import SUFFIXES
from unrender import __version__, batches, inputs, results, spreading
from unrender.batches import Batch, Done
from unrender.inputs import Input
from unrender.journal import Journal
from unrender.scenes import exports, fit, loading, masks, reading, report

OUTPUTS = ("scenes.json", "objects.csv", "coco.json", "report.html")
PARAMS = "params.safetensors"
_SETTINGS = ("particles", "runs", "evidence", "masks", "seed")
_CPU_PIXELS, _GPU_PIXELS = 2**17, 2**23  # in a batch; on a CPU, more would leave the cache
_MOST_IMAGES = 512  # in a batch
_MOST_ERRORS = 20  # that are printed
_reader = reading.Reader()  # one for each process


@dataclass(frozen=True)
class Explainer:
    """The work on one batch. It holds names, not objects, so any process can be sent it."""

    program: str
    guide: str | None
    particles: int | None
    runs: int | None
    evidence: bool
    masks: bool
    seed: int
    device: torch.device
    params: bytes | None = None  #: as safetensors

    def __call__(self, batch: Batch) -> Done:
        scene, done, images = _with_params(loading.load(self.program), self.params), Done(), {}
        for each in batch.inputs:
            try:
                images[each] = observe(scene, _reader.read(each))
            except (ValueError, OSError) as error:
                done.errors[each.name] = reading.fault(each, error)
        posteriors = self._infer(scene, list(images.values())) if images else []
        for each, posterior in zip(images, posteriors, strict=True):
            if isinstance(posterior, Exception):
                done.errors[each.name] = f"inference failed: {posterior}"
                continue
            entry = _entry(each, posterior, self.evidence)
            pictured = batch.start < report.CARDS or report.is_doubtful(entry)
            close_up = batch.start < report.CLOSE_UPS
            pictures = report.pictures(posterior, entry, close_up) if pictured else None
            done.results[each.name] = {"entry": entry, "pictures": pictures}
            if self.masks:
                done.results[each.name]["labels"] = masks.pack(posterior.labels())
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


@lru_cache(1)
def _with_params(scene: Scene, params: bytes | None) -> Scene:
    return scene if params is None else scene.with_params(safetensors.torch.load(params))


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
    return inputs.digest(path)


def _entry(each: Input, posterior: Any, evidence: bool) -> dict[str, Any]:
    """An image's part of ``scenes.json``."""
    width, height = posterior.observation.letterbox.source
    noise = {"noise": float(posterior.mean("noise"))} if "noise" in posterior.values else {}
    entry = {
        "image_filename": each.name,
        **({} if each.page is None else {"page": each.page}),
        "width": width,
        "height": height,
        "fits": bool(posterior.fits),
        **({"cause": cause} if (cause := posterior.misfit and posterior.misfit.cause) else {}),
        "converged": bool(posterior.converged),
        "doubts": list(posterior.doubts),
        "count_probs": posterior.count_probs.tolist(),
        "log_evidence": posterior.log_evidence if evidence else None,
        **({"power": posterior.power} if posterior.power < 1 else {}),
        "world": exports.world_of(posterior.scene, posterior.central) | noise,
        "objects": posterior.best(),
        "boxes": posterior.boxes(),
    }
    return results.finite(entry)


def _fitted(
    scene: Scene, journal: Journal, pages: Mapping[Input, str], options: argparse.Namespace
) -> Scene:
    """The scene, fitted once for this folder: images that are added later get the same values."""
    path, notes = options.out / PARAMS, fit.notes_on("infer", options, pages)
    saved = storage.load(path, parameters.KIND)[1]["notes"]["job"] if path.exists() else None
    if any(journal):
        if not saved:
            raise ValueError(
                f"{path} is gone, and the results so far depend on it. "
                "Put it back, or pass --overwrite to start afresh."
            )
    elif saved != notes["job"]:
        fitted, _ = fit.learn(scene, list(pages), notes, path, options.overwrite)
        with journal.writing(PARAMS) as (scratch,):
            parameters.save_params(fitted, scratch, **notes)
    scene = parameters.load_params(scene, path)
    print(f"{fit.table(scene)}\nthese parameters are in {path}", flush=True)
    return scene


def _write(journal: Journal, scene: Scene, errors: Mapping[str, str]) -> None:
    entries, out = exports.Entries(journal, "entry"), journal.folder
    with journal.writing(*OUTPUTS) as (scenes, table, coco, page):
        exports.write_scenes(scenes, entries, errors)
        exports.write_csv(table, entries)
        exports.write_coco(coco, entries, scene, journal.inputs)
        totals = report.write(page, scene.name, journal, errors, report.params(scene))
    print(f"{totals}\nwrote {out / 'scenes.json'} and {out / 'report.html'}")


def run(options: argparse.Namespace) -> int:
    out, device, scene = options.out, options.device, loading.load_afresh(options.program)
    _, height, width = scene.shape
    area = height * width if height and width else math.inf  # a scene may take any size
    chosen = {name: getattr(options, name) for name in _SETTINGS}
    work = Explainer(options.program, options.guide, device=device, **chosen)
    work = replace(work, evidence=options.evidence or area <= _CPU_PIXELS)
    if rank_and_size()[0] > 0:
        spreading.serve(replace(work, params=spreading.from_first(None)))
        return 0
    files = inputs.find(options.images, SUFFIXES, options.masks and out / masks.FOLDER)
    _open_guide.cache_clear()
    _open_guide(options.guide, options.program)
    scene = parameters.load_params(scene, options.params) if options.params else scene
    settings = {
        "command": "infer",
        "version": __version__,
        "program": loading.identity(options.program),
        "guide": _guide_identity(options.guide, scene),
        "params": options.params and inputs.digest(options.params),
        **chosen,
    }
    pixels = _CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS
    size = min(max(int(pixels / area), 1), _MOST_IMAGES)
    jobs, pages = options.jobs or spreading.default_jobs(device), reading.pages(files)
    digests = {each.name: pages[each] for each in pages}
    labelled = masks.names(files) if options.masks else {}
    outputs = [*OUTPUTS, *labelled.values(), *[PARAMS] * scene.unfitted]
    sources = [*(each.path for each in files), *filter(None, [options.params])]
    journal = Journal(out, settings, digests, outputs, options.overwrite, sources=sources)
    with journal, closing(_reader):
        if options.overwrite:  # or an earlier job's masks and parameters would pass for this one's
            journal.discard(n for n in journal.written() if n.startswith((masks.FOLDER, PARAMS)))
        varies = scene.unfitted or options.params
        scene = _fitted(scene, journal, pages, options) if scene.unfitted else scene
        params = safetensors.torch.save(dict(scene.params)) if varies else None
        work = replace(work, params=spreading.from_first(params))
        errors = batches.complete(journal, [*pages], work, size=size, jobs=jobs, label="inferring")
        if options.masks:
            masks.write(journal, pages, labelled)
        if len(errors) < len(pages):
            _write(journal, scene, errors)
    for name, error in list(errors.items())[:_MOST_ERRORS]:
        print(f"unrender: {name}: {error}", file=sys.stderr)
    if errors:
        print(f"unrender: {len(errors)} of {len(pages)} images have no result", file=sys.stderr)
    return 1 if errors else 0
