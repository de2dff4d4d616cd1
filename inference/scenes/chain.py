"""One chain's arrays, and how jobs are handed to the kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from inference.scenes import threads
from inference.scenes.coordinates import blank
from inference.scenes.kernels import jobs, moves, state
from inference.scenes.kernels.gauss_newton import PAD, Scratch
from inference.scenes.kernels.search import GROUP
from inference.scenes.kernels.state import SITES, SLACK, STATUS, TILE
from inference.scenes.target import Target
from renderers.lanes import LANES

Job = tuple[int, int, float]
JOINT = 160  #: the most coordinates that are fitted together with the world
_JACOBIAN = 2**28  # floats
_Status: Any = np.ctypeslib.as_ctypes_type(STATUS)  # whose fields are quicker than a record's


def _shares(target: Target) -> np.ndarray:
    """How often each kind of move is tried. Those that a program has no use for never are."""
    status, axes = target.status[0], target.program.coordinates.axes
    varies = float(target.log_counts.isfinite().sum() > 1)
    shares = np.zeros(moves.KINDS)
    shares[moves.STEP] = 1.5 * (status["smooth"] > 0) * (not axes.cell[: status["smooth"]].all())
    shares[moves.STEP_ONE] = 1.5 * (status["numeric"] > 0)
    shares[moves.RELABEL] = 0.7 * (status["numeric"] < len(axes))
    shares[moves.RESTACK] = 0.5 * status["ordered"] or 0.1
    shares[moves.REDRAW] = 1.0
    shares[[moves.BIRTH, moves.DEATH]] = varies
    shares[[moves.SPLIT, moves.MERGE]] = (
        varies * bool(status["placement"]) * (0.5 + status["additive"])
    )
    return shares / shares.sum()


class Chain:
    """
    Args:
        workers: How many threads may share its tiles.
        sweeper: Does a SWEEP of every colour somewhere else than on the CPU.
    """

    #: The share of its work that was done before its last jobs, and the share that each job is.
    progress = job_share = 0.0

    def __init__(
        self,
        target: Target,
        seed: int,
        workers: int = 1,
        sweeper: Callable[["Chain", float], None] | None = None,
    ) -> None:
        self.sweeper = sweeper
        self.target, self.random = target, np.random.default_rng(seed)
        statuses = target.status.copy()
        status = self.status = _Status.from_buffer(statuses)
        status.counter = seed
        axes, prior = target.program.coordinates.axes.copy(), target.prior
        tiles, width, shared = (
            status.columns * status.rows,
            SITES + prior.each.layout.width,
            status.world_smooth,
        )
        self.workers = workers if status.independent and target.compiled else 1
        self.colours = range(4 if tiles > 1 else 1)
        # Pages that are never touched cost nothing.
        capacity = 2 * (prior.slots + 1) + SLACK * tiles
        windows = np.zeros((tiles, 11), np.int64)
        windows[:, 8:] = status.height, status.stride, status.channels
        worlds = np.zeros((3, SITES + prior.world.layout.width))
        self.state = state.Chain(
            status=statuses, stop=target.stop, hooks=target.hooks, constants=target.constants,
            axes=axes.view(np.ndarray), world_axes=target.world_axes.copy().view(np.ndarray),
            counts=target.counts(prior.survey_worlds[0]), image=target.memory,
            planes=np.empty((state.PLANES, len(target.image)), "f4"),
            rows=np.zeros((capacity, width)), spare=np.zeros((capacity, width)), worlds=worlds,
            tiles=np.zeros(tiles, TILE), windows=windows, lineups=np.empty(9 * capacity, np.int64),
            tuning=np.zeros((tiles, len(axes), 2)), shares=_shares(target),
            components=blank(axes, 0), weights=np.zeros((0, 2)), occupancy=np.zeros(0, np.int64),
            members=np.zeros(0, np.int64), world_component=blank(target.world_axes, 1)[0],
            directions=np.zeros((3, shared + 3, shared)), anchors=np.zeros((0, 2)),
            shear=np.zeros((0, status.smooth, shared)), shifts=np.zeros((capacity, status.smooth)),
            draws=np.zeros((0, width)), draw_worlds=worlds[:0], draw_facts=np.zeros((0, 4)),
        )  # fmt: skip
        self.axes, self.world_axes = axes, self.state.world_axes.view(np.recarray)
        self.tiles, self.world = self.state.tiles.view(np.recarray), worlds[0]
        self.scratches = self._scratches(capacity, width)
        self.propose(blank(axes, 0), np.zeros((0, 2)))
        if (
            hasattr(renderer := target.program.renderer, "empty_frame")
            and not status.varying_backdrop
        ):
            self.plane(0)[:] = renderer.empty_frame(None).numpy()

    def _scratches(self, capacity: int, width: int) -> list[Scratch]:
        status, alone = self.status, len(self.tiles) == 1
        columns = max(GROUP * status.smooth, JOINT * alone) + status.world_smooth
        side = status.side + 2 * (status.halo + PAD + LANES)
        pixels = min(side, status.height + 1) * min(side, status.stride + 1)
        floats = status.world_smooth * len(self.target.image) + min(
            columns * pixels * status.channels, _JACOBIAN
        )
        grid = -(-status.height // status.spacing), -(-status.width // status.spacing)
        shared = (
            np.zeros((3, *grid), "f4"),
            np.empty((capacity, width)),
            np.empty((capacity, status.smooth, status.smooth)),
        )
        return [
            Scratch(
                np.empty(floats + LANES, "f4"), np.zeros((columns + 1, 5), np.int64),
                np.empty((columns, columns)), np.empty((columns, columns)), np.zeros((4, columns)),
                np.empty((2 * GROUP, width)), np.empty(pixels), np.zeros(status.channels), *shared,
            )
            for _ in range(self.workers)
        ]  # fmt: skip

    def anew(self) -> "Chain":
        return Chain(self.target, int(self.random.integers(2**62)), self.workers, self.sweeper)

    def follow(self, leader: "Chain") -> None:
        """Take up the scene that another chain's search found, with random numbers of its own."""
        counter = self.status.counter
        for name in ("status", "rows", "tiles", "worlds", "planes"):
            getattr(self.state, name)[:] = getattr(leader.state, name)
        self.scratches[0].found[:] = leader.scratches[0].found
        self.scratches[0].found_precision[:] = leader.scratches[0].found_precision
        self.status.counter = counter

    def census(self) -> list[list[float]]:
        """The labels of the objects in a frame of one tile, in order."""
        columns = self.axes.column[self.status.numeric :]
        return sorted(self.state.rows[: self.tiles.count[0], columns].tolist())

    @property
    def share_done(self) -> float:
        return self.progress + self.job_share * self.status.done

    def replace(self, **arrays: np.ndarray) -> None:
        self.state = self.state._replace(
            **{name: np.ascontiguousarray(a) for name, a in arrays.items()}
        )

    def plane(self, index: int) -> np.ndarray:
        return self.target.frame(self.state.planes[index])

    def propose(self, components: np.ndarray, weights: np.ndarray) -> None:
        """Propose from these and the prior, once the frame has been cut afresh."""
        count = self.status.components = len(components) + 1
        self.replace(
            components=np.concatenate([self.target.program.coordinates.broad[None], components]),
            weights=np.concatenate([np.zeros((1, 2)), weights]),
            occupancy=np.zeros(count, np.int64),
            members=np.zeros(count, np.int64),
        )

    def make_room(self, draws: int, rows: int) -> None:
        """For so many more draws, of so many objects in all."""
        status, kept = self.status, {}
        for name, used, more in (
            ("draws", status.filled, rows),
            ("draw_worlds", status.recorded, draws),
            ("draw_facts", status.recorded, draws),
        ):
            old = getattr(self.state, name)
            if used + more > len(old):
                kept[name] = np.empty((used + more, old.shape[1]))
                kept[name][:used] = old[:used]
        self.replace(**kept)

    def hold(self, rows: np.ndarray, counts: np.ndarray, worlds: np.ndarray) -> None:
        """Make these scenes the chain's only draws, from which it can LOAD."""
        facts = np.zeros((len(counts), 4))
        facts[:, jobs.FIRST], facts[:, jobs.COUNT] = counts.cumsum() - counts, counts
        self.status.filled, self.status.recorded = len(rows), len(counts)
        self.replace(draws=rows, draw_worlds=worlds, draw_facts=facts)

    def held(self, chosen: Any = slice(None)) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Some of its draws, as :meth:`hold` takes them."""
        facts = self.state.draw_facts[: self.status.recorded][chosen]
        first, counts = facts[:, jobs.FIRST].astype(int), facts[:, jobs.COUNT].astype(int)
        rows = np.arange(counts.sum()) + np.repeat(first - counts.cumsum() + counts, counts)
        return (
            self.state.draws[rows],
            counts,
            self.state.draw_worlds[: self.status.recorded][chosen],
        )

    def on_tiles(self, kind: int, amount: float = 0.0) -> list[Job]:
        """The jobs that do this on every tile, cut afresh."""
        cut = [(jobs.RETILE, 0, 0.0)] * (len(self.colours) > 1)
        return cut + [(kind, colour, amount) for colour in self.colours]

    def do(self, *parts: Sequence[Job] | np.ndarray) -> float:
        """Do these lists of jobs, and return the result of the last that has one."""
        waiting = np.concatenate([np.reshape(part, (-1, 3)) for part in parts], dtype=float)
        while len(waiting):
            apart = self.workers > 1 or self.sweeper is not None
            shared = np.flatnonzero((waiting[:, 0] < jobs.RETILE) & apart)
            stop = shared[0] if len(shared) else len(waiting)
            if stop:
                done = jobs.work(self.state, self.scratches[0], waiting[:stop], 0, 1)
            else:
                done = self._share(waiting[:1])
            self.target.check()
            waiting = waiting[done:]
            if done < stop:  # a draw found no room
                draws = int((waiting[:, 0] == jobs.RECORD).sum())
                self.make_room(draws, math.ceil(draws * (1.1 * self.status.count + 2)))
        return float(self.status.result)

    def _share(self, job: np.ndarray) -> int:
        if self.sweeper is not None and job[0, 0] == jobs.SWEEP:
            self.sweeper(self, job[0, 2])
            self.status.done += len(self.colours)
            return len(self.colours)

        def work(worker: int) -> int:
            return jobs.work(self.state, self.scratches[worker], job, worker, self.workers)

        threads.spread(work, range(self.workers), self.workers, self.target.stop)
        return 1
