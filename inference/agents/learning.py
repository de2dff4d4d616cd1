"""Fitting the compact agent model to tracks: count, cluster, then SVI."""

from collections.abc import Sequence
from typing import Any

import torch
from pyro.infer import TraceEnum_ELBO
from torch import Tensor

from inference.learning.svi import svi
from programs.agents.looks import MEMORY, Situation
from programs.agents.model import AgentModel, Steps
from programs.agents.tracks import Tracks
from programs.context import Device, resolve_device, seeded

MOST_STEPS = 1200
_WINDOW = 32  # longer tracks are cut into pieces of this many steps
_ROWS = 320  # steps in a batch
_EPOCHS = 25


class NothingToLearn(ValueError):
    def __init__(self) -> None:
        super().__init__("nothing moves that can be tracked, so there is nothing to learn")


def movers(model: AgentModel, tracks: Tracks) -> Tensor:
    """``[entities]``: those that move, or look like ones that do."""
    mobile = model.looks.mobility[tracks.kind] > 0.5
    return tracks.moves() | (mobile & tracks.present).any(0)


class Corpus:
    """Every frame's state in one table, and the pieces of movers' tracks that lie in it."""

    def __init__(self, model: AgentModel, clips: Sequence[Tracks], device: torch.device) -> None:
        tables, pieces, total = [], [], 0
        for tracks in clips:
            moving = movers(model, tracks)
            for start in range(0, len(tracks) - 1, _WINDOW):
                lead = min(start, MEMORY)
                window, kept = tracks.window(start - lead, start + _WINDOW + 1)
                tables.append((window, lead))
                present = window.present[lead:]
                firsts, lengths = present.byte().argmax(0).tolist(), (present.sum(0) - 1).tolist()
                for me in moving[kept].nonzero()[:, 0].tolist():
                    if lengths[me] > 0:
                        pieces.append((total + firsts[me], lengths[me], me))
                total += len(present)
        if not pieces:
            raise NothingToLearn
        width = max(window.entities for window, _ in tables)
        states = [model.looks.situate(window.widened(width))[lead:] for window, lead in tables]
        self.states = Situation.join(states).to(device)
        self.widths = torch.cat(
            [s.kind.new_full((len(s),), w.entities) for s, (w, _) in zip(states, tables)]
        )
        self.starts, self.lengths, self.me = torch.tensor(pieces, device=device).T
        self.rows = int(self.lengths.sum())

    def batch(self, rows: int) -> Steps:
        """Whole pieces, drawn at random, with about this many steps in all."""
        count = -(-rows * len(self.me) // self.rows)
        chosen = torch.randperm(len(self.me), device=self.me.device)[:count]
        starts, lengths = self.starts[chosen, None], self.lengths[chosen, None]
        times = torch.arange(int(lengths.max()), device=starts.device)
        states = self.states[:, : int(self.widths[starts.cpu()].max())]
        return Steps.of(states, starts + times, self.me[chosen], times < lengths)


def learn(
    clips: Sequence[Tracks],
    album: Tensor,
    size: tuple[int, int],
    *,
    steps: int | None = None,
    seed: int = 0,
    device: Device = None,
    **options: Any,
) -> AgentModel:
    """A model of these tracks. ``options`` are :func:`inference.svi`'s checkpoint and progress.

    Args:
        album: Each kind's glimpse, ``[kinds + 1, 4, side, side]``.
        steps: By default 25 passes over the data, and at most 1,200 steps.
    """
    clips = [tracks for tracks in clips if tracks.entities]
    if not clips:
        raise NothingToLearn
    where, cpu = resolve_device(device), torch.device("cpu")
    with seeded(seed, cpu):
        model = AgentModel(len(album) - 1, size)
        model.looks.fit(clips, album)
        corpus = Corpus(model, clips, where)
    model.to(where).experience.fill_(corpus.rows)
    with seeded(seed, where):
        sample = corpus.batch(10_000)
        view = model.view(sample.before, sample.me)
        valid = view.mine.seen & sample.after.seen
        if not valid.any():
            raise NothingToLearn
        change = model.looks.change(view.mine, sample.after)
        model.effects.fit(view.velocity[valid], change[valid])
    total = min(max(_EPOCHS * corpus.rows // _ROWS, 60), MOST_STEPS) if steps is None else steps
    svi(
        model,
        None,
        lambda step: (corpus.batch(_ROWS), step / total),
        steps=total,
        lr=5e-3,
        weight_decay=0.02,
        elbo=TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False),
        seed=seed,
        device=where,
        **options,
    )
    return model
