"""``unrender infer``: images in, and result files and a report out."""

import argparse
import math
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

import inference
from guides import guide as guide_files
from guides import storage
from inference.learning.training import rank_and_size
from inference.scenes.observations import observe
from programs import ProgramError, Scene
from renderers.files.images import SUFFIXES, Picture, Stack, open_stack, page_count
from unrender import __version__, batches, inputs, results, spreading
from unrender.batches import Batch, Done
from unrender.inputs import Input
from unrender.journal import Journal
from unrender.scenes import exports, loading, report

OUTPUTS = ("scenes.json", "objects.csv", "coco.json", "report.html")
_CPU_PIXELS, _GPU_PIXELS = 2**17, 2**23  # in a batch; on a CPU, more would leave the cache
_MOST_IMAGES = 512  # in a batch
_MOST_ERRORS = 20  # that are printed


class _Reader:
    """Keeps the last file open, since finding a stack's pages takes time for each of them."""

    def __init__(self) -> None:
        self._opened = ExitStack()
        self._stacks: dict[Path, Stack] = {}

    def read(self, each: Input) -> Picture:
        if each.path not in self._stacks:
            self.close()
            self._stacks[each.path] = self._opened.enter_context(open_stack(each.path))
        return self._stacks[each.path].page(each.page or 0)

    def close(self) -> None:
        self._stacks.clear()
        self._opened.close()


_reader = _Reader()  # one for each process


@dataclass(frozen=True)
class Explainer:
    """The work on one batch. It holds names, not objects, so any process can be sent it."""

    program: str
    guide: str | None
    particles: int | None
    runs: int | None
    evidence: bool
    seed: int
    device: torch.device

    def __call__(self, batch: Batch) -> Done:
        scene, done, images = loading.load(self.program), Done(), {}
        for each in batch.inputs:
            try:
                images[each] = observe(scene, _reader.read(each))
            except (ValueError, OSError) as error:
                done.errors[each.name] = str(error).replace(f"read {each.path}:", "be read:")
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
    return inputs.digest(path)


def _pages(files: Sequence[Input]) -> dict[Input, str]:
    """Each page, with a digest. A file that cannot be read is one page, and fails in its turn."""
    found = {}
    for file in tqdm(files, "reading", unit="file", delay=2, leave=False):
        content, count = "", 1
        with suppress(ValueError, OSError):
            content = file.digest()
            count = page_count(file.path)
        for each in file.pages(count):
            found[each] = content if each.page is None else f"{content}[{each.page}]"
    return found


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
        "converged": bool(posterior.converged),
        "doubts": list(posterior.doubts),
        "count_probs": posterior.count_probs.tolist(),
        "log_evidence": posterior.log_evidence if evidence else None,
        "world": exports.world_of(posterior.scene, posterior.central) | noise,
        "objects": posterior.best(),
        "boxes": posterior.boxes(),
    }
    return results.finite(entry)


def run(options: argparse.Namespace) -> int:
    out, device, scene = options.out, options.device, loading.load_afresh(options.program)
    _, height, width = scene.shape
    area = height * width if height and width else math.inf  # a scene may take any size
    evidence = options.evidence or area <= _CPU_PIXELS
    work = Explainer(
        options.program,
        options.guide,
        options.particles,
        options.runs,
        evidence,
        options.seed,
        device,
    )
    if rank_and_size()[0] > 0:
        spreading.serve(work)
        return 0
    files = inputs.find(options.images, SUFFIXES)
    _open_guide.cache_clear()
    _open_guide(options.guide, options.program)
    settings = {
        "command": "infer",
        "version": __version__,
        "program": loading.identity(options.program),
        "guide": _guide_identity(options.guide, scene),
        **{name: getattr(options, name) for name in ("particles", "runs", "evidence", "seed")},
    }
    pixels = _CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS
    size = min(max(int(pixels / area), 1), _MOST_IMAGES)
    jobs, pages = options.jobs or spreading.default_jobs(device), _pages(files)
    digests, sources = {each.name: pages[each] for each in pages}, [each.path for each in files]
    journal = Journal(out, settings, digests, OUTPUTS, options.overwrite, sources=sources)
    with journal, closing(_reader):
        errors = batches.complete(journal, [*pages], work, size=size, jobs=jobs, label="inferring")
        if len(errors) < len(pages):
            entries = exports.Entries(journal, "entry")
            with journal.writing(*OUTPUTS) as (scenes, table, coco, page):
                exports.write_scenes(scenes, entries, errors)
                exports.write_csv(table, entries)
                exports.write_coco(coco, entries, scene, digests)
                totals = report.write(page, scene.name, journal, errors)
            print(f"{totals}\nwrote {out / 'scenes.json'} and {out / 'report.html'}")
    for name, error in list(errors.items())[:_MOST_ERRORS]:
        print(f"unrender: {name}: {error}", file=sys.stderr)
    if errors:
        print(f"unrender: {len(errors)} of {len(pages)} images have no result", file=sys.stderr)
    return 1 if errors else 0
