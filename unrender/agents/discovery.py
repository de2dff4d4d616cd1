"""``unrender agents discover``: who is an agent, what do they want, and what was surprising."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from guides import storage
from guides.agents import camera
from inference.agents.learning import NothingToLearn
from inference.agents.observer import Observer
from inference.learning.training import rank_and_size
from programs.context import Device
from renderers.files.videos import Clip, find_clips
from unrender import __version__, pages
from unrender.agents import training
from unrender.agents.annotation import write_clip
from unrender.inputs import digest
from unrender.journal import Journal, fingerprint

FORMAT = 1
OUTPUTS = ("agents.json", "report.html")
CARDS = 200  #: clips that the report lists
_SHOWN, _SHOWN_BYTES = 24, 2_000_000  # clips that play inside it, and the largest of them

Video = dict[str, Any]


def describe(observer: Observer, clip: Clip) -> Video:
    """One clip's entry in ``agents.json``. Movers come first."""
    sighting = observer.see(clip)
    tracks, scale = sighting.tracks, sighting.source[0] / sighting.size[0]
    if not tracks.moves().any() and not (tracks.kind.diff(dim=0) * tracks.seen[1:]).any():
        raise ValueError(f"{clip.name}: {camera.STILL}")
    reading = observer.read(sighting)
    moves = reading.log_odds.isfinite()
    order = moves.byte().argsort(descending=True, stable=True)
    goals = order.argsort()[reading.goals].where((reading.goals >= 0) & (reading.agency > 0.5), -1)
    places = sighting.to_source(tracks.position).double().round(decimals=2)

    def listed(values: torch.Tensor, known: torch.Tensor) -> list[Any]:
        return [value if ok else None for value, ok in zip(values.tolist(), known.tolist())]

    entities = [
        {
            "track": listed(places[:, index], tracks.present[:, index]),
            "agency": float(reading.agency[index]),
            "actions": listed(reading.actions[:, index], reading.actions[:, index] >= 0),
            "goals": listed(goals[:, index], goals[:, index] >= 0),
            "moves": bool(moves[index]),
            "radius": round(float(tracks.radius[:, index].max()) * scale, 2),
        }
        for index in order.tolist()
    ]
    surprise = reading.surprise.sum(1).roll(1).double().round(decimals=2)
    width, height = sighting.source
    sizes_and_name = {"video_filename": clip.name, "width": width, "height": height}
    return {**sizes_and_name, "entities": entities, "surprise": [None, *surprise[1:].tolist()]}


def discover(
    videos: Any,
    out: storage.PathLike | None = None,
    *,
    model: Observer | storage.PathLike | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: Device = None,
    overwrite: bool = False,
    progress: bool = False,
) -> dict[str, Any]:
    """Find the agents in videos from a fixed camera, and return what ``agents.json`` holds.

    A clip that cannot be used is left out, and ``"errors"`` says why.

    Args:
        videos: Files, folders, or arrays of ``[frames, height, width, 3]``.
        out: A folder for ``agents.json``, annotated clips, a report and any model that is learnt.
        model: An :class:`Observer`, a file, or a world's name. By default one is learnt from
            ``videos``, in ``steps`` steps.
    """
    job = Discovery(videos, out, model, steps, seed, device, overwrite, progress)
    if out is None:
        found = list(job.results(job.clips))
        return {"format": FORMAT, "videos": found, "errors": job.errors}
    job.write(Path(out))
    path = Path(out) / "agents.json"
    return json.loads(path.read_text("utf-8")) if rank_and_size()[0] == 0 else {}


class Discovery:
    def __init__(
        self,
        videos: Any,
        out: storage.PathLike | None,
        model: Observer | storage.PathLike | None,
        steps: int | None,
        seed: int,
        device: Device,
        overwrite: bool,
        progress: bool,
    ) -> None:
        self.clips, self.errors = find_clips(videos, skip=out), dict[str, str]()
        self.overwrite, self.progress = overwrite, progress
        self.digests = {clip.name: clip.digest() for clip in self.clips}
        self.observer, self.identity = model if isinstance(model, Observer) else None, ""
        job = {"clips": fingerprint(self.digests), "parts": "compact", "steps": steps, "seed": seed}
        self.run = training.Run(
            out and Path(out) / "model.safetensors", job, device, progress, overwrite
        )
        if model is None:
            self.identity = fingerprint(job)
        elif isinstance(model, Observer):
            self.identity = fingerprint(model.training)
        else:
            self.observer = training.load(model, device)
            self.identity = digest(training.model_path(model))

    def _learn(self) -> Observer | None:
        """A model of the clips that can be used, if there are any."""
        if observer := self.run.finished():
            return observer
        usable = []
        for clip in tqdm(self.clips, "checking", unit="clip", disable=not self.progress, delay=2):
            try:
                camera.screen(clip)
                usable.append(clip)
            except ValueError as error:
                self.errors[clip.name] = str(error)
        try:
            return self.run.learn(usable, None, strict=False) if usable else None
        except NothingToLearn as error:
            self.errors |= {clip.name: f"{clip.name}: {error}" for clip in usable} | self.run.errors
            return None

    def results(self, clips: Sequence[Clip]) -> Iterator[Video]:
        self.observer = self.observer or self._learn()
        clips = [clip for clip in clips if clip.name not in self.errors]
        for clip in tqdm(clips, "reading", unit="clip", disable=not self.progress or not clips):
            assert self.observer is not None
            try:
                yield describe(self.observer, clip)
            except ValueError as error:
                self.errors[clip.name] = str(error)

    def write(self, out: Path) -> int:
        """Write every output, and return the number of clips that have a result."""
        if rank_and_size()[0] > 0:  # the other processes share the training only
            self.observer = self.observer or self._learn()
            return 0
        settings = {"command": "discover", "version": __version__, "model": self.identity}
        named = {clip.name: clip for clip in self.clips}
        paths = [clip.path for clip in self.clips if clip.path]
        for path in paths:
            if (out / "clips").resolve() in (path.resolve(), path.resolve().parent):
                raise ValueError(
                    f"the annotated clips would go among the inputs, in {out / 'clips'}. "
                    "Choose another --out."
                )
        with Journal(
            out,
            settings,
            self.digests,
            OUTPUTS,
            self.overwrite,
            output_of=_clip_path,
            sources=paths,
        ) as journal:
            todo = [clip for name, clip in named.items() if not journal.has([name])]
            for video in self.results(todo):
                name = video["video_filename"]
                video["annotated"] = _clip_path(name)
                with journal.writing(video["annotated"]) as (scratch,):
                    write_clip(scratch, named[name], video)
                journal.add([name], {name: video})
            with journal.writing(*OUTPUTS) as (results, page):
                count = _write_json(results, journal, self.errors)
                cards = (_card(out, video, index) for index, video in zip(range(CARDS), journal))
                values = {"cards": cards, "count": count, "listed": CARDS, "errors": self.errors}
                pages.write(page, "agents.html", **values)
        return count


def _clip_path(name: str) -> str:
    stem = re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII).strip("._")[-80:]
    return f"clips/{stem}-{fingerprint(name)[:6]}.gif"


def _write_json(path: Path, videos: Iterable[Video], errors: dict[str, str]) -> int:
    count = 0
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"format": {FORMAT}, "videos": [')
        for count, video in enumerate(videos, 1):
            file.write("," * (count > 1) + "\n" + json.dumps(video, allow_nan=False))
        file.write(f'\n], "errors": {json.dumps(errors)}}}\n')
    return count


def _card(out: Path, video: Video, index: int) -> dict[str, Any]:
    path, surprise = out / video["annotated"], video["surprise"][1:]
    shown = index < _SHOWN and path.stat().st_size < _SHOWN_BYTES
    stride = -(-len(surprise) // 300)
    peaks = [max(surprise[start : start + stride]) for start in range(0, len(surprise), stride)]
    low, span = min(peaks), max(max(peaks) - min(peaks), 5)
    curve = [
        (300 * (i + 0.5) / len(peaks), 58 - 56 * (y - low) / span) for i, y in enumerate(peaks)
    ]
    return {
        "video": video,
        "picture": pages.data_url(path.read_bytes(), "image/gif") if shown else None,
        "curve": " ".join(f"{x:.1f},{y:.1f}" for x, y in curve),
        "peak": 1 + surprise.index(max(surprise)),
        "movers": [
            (n, each, _runs(each["goals"]))
            for n, each in enumerate(video["entities"])
            if each["moves"]
        ],
    }


def _runs(goals: list[int | None]) -> list[tuple[int, int]]:
    """The frames at which the goal changes, and to what."""
    pairs = enumerate(zip([None, *goals], goals))
    return [(frame, goal) for frame, (last, goal) in pairs if goal is not None and goal != last]
