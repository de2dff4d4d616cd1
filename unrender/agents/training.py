"""``unrender agents train``: from clips to a model file, resumably and on several processes.

Work in progress lies in a folder beside the file: what perception has learnt, the tracks in shards,
and the optimiser's checkpoint. It is removed once the model is safely written.
"""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor, distributed
from tqdm.auto import tqdm

from guides import storage
from guides.agents.perception import Perception
from inference.agents import paper
from inference.agents.learning import learn
from inference.agents.observer import KIND, Observer, fit_picture
from inference.learning.training import from_rank_zero, rank_and_size
from programs.agents.relational import Sizes
from programs.agents.tracks import Tracks
from programs.context import Device, resolve_device
from renderers.files.videos import Clip, find_clips
from unrender.agents.worlds import WORLDS
from unrender.journal import fingerprint
from unrender.weights import replaceable

MOST_FRAMES = 200_000  #: training reads the beginning of each clip, up to about this many in all
MOST_CLIPS = 10_000
_SHARD = 100

Tensors = dict[str, Tensor]


def load(model: storage.PathLike, device: Device = None) -> Observer:
    """A model file, or the shipped model of ``minigrid``, ``overcooked`` or ``mpe``."""
    return Observer.load(model_path(model), device)


def model_path(model: storage.PathLike) -> Path:
    shipped = isinstance(model, str) and model in WORLDS
    path = storage.SHIPPED / f"{model}.safetensors" if shipped else Path(model)
    if not path.is_file():
        raise ValueError(f"{model} is not a model file, nor one of {', '.join(WORLDS)}")
    return path


def train(
    videos: Any,
    out: storage.PathLike | None = None,
    *,
    parts: str = "compact",
    steps: int | None = None,
    seed: int = 0,
    device: Device = None,
    overwrite: bool = False,
    progress: bool = False,
    command: str | None = None,
) -> Any:
    """Learn a model from the frames of these videos, and from nothing else in their files.

    Args:
        out: Where to save it. With this, an interrupted run continues where it stopped.
        parts: ``compact`` gives an :class:`Observer`; ``paper`` gives a :class:`PaperModel`.
    """
    if parts not in ("compact", "paper"):
        raise ValueError(f"parts is 'compact' or 'paper', not {parts!r}")
    clips = find_clips(videos)
    size = clips[0].size
    for clip in clips:
        if clip.size != size:
            sizes = ["×".join(map(str, each)) for each in (clip.size, size)]
            raise ValueError(f"{clip.name} is {sizes[0]}, but {clips[0].name} is {sizes[1]}")
    job = {"clips": fingerprint([c.digest() for c in clips]), "parts": parts, "steps": steps}
    run = Run(out and Path(out), job | {"seed": seed}, device, progress, overwrite)
    return run.finished() or run.learn(clips, command, strict=True)


class Run:
    """One training job, and whatever an earlier attempt at it has left."""

    def __init__(
        self, out: Any, job: dict[str, Any], device: Device, progress: bool, overwrite: bool
    ) -> None:
        self.out, self.job, self.overwrite = out, job, overwrite
        self.device, self.progress = resolve_device(device), progress and not rank_and_size()[0]
        self.errors: dict[str, str] = {}  #: why each clip that was passed over was
        self.work = out and out.with_name(f".{out.name}.{fingerprint(job)[:12]}")

    def finished(self) -> Any:
        """The model, if this very job has written it. Another job's file is not replaced."""
        content = self.out and from_rank_zero(self._earlier)
        if not content:
            return None
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # rank 0 may be far away
            Path(folder, "model").write_bytes(content)
            kind = Observer if self.job["parts"] == "compact" else paper.PaperModel
            return kind.load(Path(folder, "model"), self.device)

    def _earlier(self) -> bytes | None:
        if self.out.is_dir():
            raise ValueError(f"{self.out} is a folder; the model needs a file's name")
        header = replaceable(self.out, KIND, paper.KIND)
        if self.overwrite:
            shutil.rmtree(self.work, ignore_errors=True)
        if self.overwrite or header is None:
            return None
        if header.get("training", {}).get("job") != self.job:
            raise ValueError(
                f"{self.out} is there from another run; pass --overwrite to replace it"
            )
        return self.out.read_bytes()

    def learn(self, clips: Sequence[Clip], command: str | None, strict: bool) -> Any:
        """Train and save. Unless ``strict``, clips that cannot be used are passed over."""
        clips = clips[:: -(-len(clips) // MOST_CLIPS)]
        clips = [replace(clip, limit=max(MOST_FRAMES // len(clips), 32)) for clip in clips]
        record, steps = {"job": self.job, "command": command}, self.job["steps"]
        options = {
            "seed": self.job["seed"],
            "device": self.device,
            "checkpoint": self.work and self.work / "checkpoint.safetensors",
            "progress": "training" if self.progress else None,
        }
        result: Observer | paper.PaperModel
        if self.job["parts"] == "paper":
            result = paper.PaperModel(Sizes(), self.job["seed"])
            result.fit(clips, steps=steps or paper.STEPS, **options)
            result.record = record
        else:
            learnt = self._kept("perception", lambda: Perception.fit(clips).tensors())
            perception = Perception.from_tensors(learnt)
            tracks = self._track(perception, clips, strict)
            picture = fit_picture(perception, clips, self.job["seed"], self.device)
            model = learn(tracks, perception.album(), perception.size, steps=steps, **options)
            result = Observer(perception, picture, model, record)
        if self.out and rank_and_size()[0] == 0:
            result.save(self.out)
            shutil.rmtree(self.work, ignore_errors=True)
        return result

    def _kept(self, name: str, make: Callable[[], Tensors]) -> Tensors:
        path = self.work and self.work / f"{name}.safetensors"
        if path and path.exists():
            return storage.load(path, "tracking")[0]
        tensors = make()
        if path:
            storage.save(path, "tracking", tensors)
        return tensors

    def _track(self, perception: Perception, clips: Sequence[Clip], strict: bool) -> list[Tracks]:
        rank, size = rank_and_size()
        starts = range(0, len(clips), _SHARD)[rank::size]
        bar = tqdm(
            desc="tracking", total=len(clips) // size, unit="clip", disable=not self.progress
        )

        def shard(start: int) -> Tensors:
            tensors: Tensors = {}
            for index, clip in enumerate(clips[start : start + _SHARD], start):
                try:
                    tracks = perception.see(clip).tracks
                    tensors |= {f"{index}/{name}": value for name, value in tracks.items()}
                except ValueError as error:
                    if strict:
                        raise
                    self.errors[clip.name] = str(error)
                bar.update()
            return tensors

        with bar:
            shards = [self._kept(f"tracks-{at}", lambda at=at: shard(at)) for at in starts]  # type: ignore[misc]
        if size > 1:
            everyone: list[Any] = [None] * size
            distributed.all_gather_object(everyone, shards)
            shards = [each for theirs in everyone for each in theirs]
        fields: dict[int, Tensors] = {}
        for key, value in (item for each in shards for item in each.items()):
            index, name = key.split("/")
            fields.setdefault(int(index), {})[name] = value
        return [Tracks(**fields[index]) for index in sorted(fields)]
