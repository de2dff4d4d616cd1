"""A scene's ``pyro.param``s, learnt from unlabelled images by marginal likelihood.

The parameters become sites of the world that all images share, with a nearly flat prior. A Gibbs
sampler alternates between the scene sampler's moves on each image and the parameters, whose draws
then have the marginal likelihood's mean and sd. It runs in stages, each with a fresh search, since
objects that were found under poor parameters would hold those in place.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from guides import storage
from inference.learning import crops
from inference.scenes import sampling, threads, warmup
from inference.scenes.chain import Chain
from inference.scenes.kernels import jobs
from inference.scenes.kernels.state import SITES
from inference.scenes.observations import Observation
from inference.scenes.program import Program
from inference.scenes.target import Target
from programs import lifting
from programs.context import derive_seed
from programs.scene import Scene

_OBJECTS, _PIXELS = 600, 2**20  # crops are added until they hold so many of either
_STAGES = 12, 12, 16, 100  # the iterations in each; the first half of each is warm-up
_PRIOR_SD = 3.0  # of an unconstrained parameter, in units of its size where that is over 1
_FACTORS, _CLEAR = (2.5, 1.5, 1.2), 10.0  # that the scan tries, and the nats by which one must win
_LONGEST = 0.3  # step of an unconstrained parameter, in those units


class _Ensemble:
    """A chain for each crop, under one lifted scene, whose parameters are the vector ``free``."""

    def __init__(self, scene: Scene, seed: int, stop: np.ndarray) -> None:
        self.scene, self.lifted, self.stop = scene, lifting.lift(scene), stop
        self.random, self.chains = np.random.default_rng(seed), list[Chain]()
        self.start = self.free = lifting.pack(scene)
        self.units = np.maximum(np.abs(self.start) * lifting.unbounded(scene), 1)
        first = (
            SITES
            + self.lifted.sized()
            .prior(torch.device("cpu"))
            .world.layout[lifting.SITE]
            .columns.start
        )
        self.columns = slice(first, first + len(self.free))

    def searched(self, crop: Observation, free: np.ndarray) -> Chain:
        sized = self.lifted.sized(crop.letterbox.frame)
        program = Program.of(sized, self.scene.sized(crop.letterbox.frame))
        target = Target(sized, program, crop, {lifting.SITE: free}, self.stop)
        chain = Chain(target, int(self.random.integers(2**62)))
        warmup.search(chain, None)
        return chain

    def fill(self, some: Sequence[Observation]) -> None:
        count = pixels = 0
        for crop in some:
            self.chains.append(chain := self.searched(crop, self.free))
            count, pixels = count + chain.tiles.count.sum(), pixels + crop.pixels[0].numel()
            if count >= _OBJECTS or pixels >= _PIXELS:
                break
        self.rounds = [sampling.warm_up(chain, None, 8) for chain in self.chains]

    def log_target(self, free: np.ndarray) -> float:
        """Move every chain to these parameters."""
        total = -0.5 * float(np.square((free - self.start) / (_PRIOR_SD * self.units)).sum())
        for chain in self.chains:
            chain.world[self.columns] = free
            total += chain.do([(jobs.REPAINT, 0, 0), (jobs.ASSESS, 0, 0)])
        return total

    def _bend(self, axis: np.ndarray, here: float) -> tuple[float, float]:
        ahead, behind = (self.log_target(self.free + way * axis) for way in (1, -1))
        return (ahead - behind) / 2, 2 * here - ahead - behind

    def principal_axes(self) -> np.ndarray:
        """Those of the parameters given the objects, each one sd long, by finite differences."""
        here, axes = self.log_target(self.free), np.diag(0.01 * self.units)
        bends = np.ones(len(axes))
        for index, axis in enumerate(axes):
            for _ in range(3):
                bend = abs(self._bend(axis, here)[1])
                factor = np.clip(bend**-0.5, 0.03, 30) if 0 < bend < math.inf else 0.1
                axis *= min(factor, _LONGEST * self.units[index] / axis[index])
            bends[index] = self._bend(axis, here)[1]
        precision = np.diag(bends)
        for a, b in combinations(range(len(axes)), 2):
            both = self._bend(axes[a] + axes[b], here)[1]
            precision[a, b] = precision[b, a] = (both - bends[a] - bends[b]) / 2
        values, vectors = np.linalg.eigh(np.nan_to_num(precision, posinf=0, neginf=0))
        return (vectors / np.sqrt(np.abs(values).clip(0.02))).T @ axes

    def update(self, axes: np.ndarray) -> None:
        """Move the objects, and then draw along each axis from the parabola through three
        points."""
        for chain, moves in zip(self.chains, self.rounds):
            chain.do(moves, moves)
        here = self.log_target(self.free)
        for axis in axes:
            most = _LONGEST / np.abs(axis / self.units).max()
            slope, bend = self._bend(axis * min(most, 1), here)
            if not math.isfinite(slope):
                continue
            bend = max(abs(bend), 0.02)
            length = (slope / bend + self.random.normal() / math.sqrt(bend)) * min(most, 1)
            tried = self.free + np.clip(length, -most, most) * axis
            if (value := self.log_target(tried)) > here - 6:
                self.free, here = tried, value
        self.log_target(self.free)


def _scan(ensemble: _Ensemble, crop: Observation) -> Scene:
    """A pattern search in the scalar parameters, by the Laplace evidence of fresh searches."""
    scene = ensemble.scene
    values, first = dict(scene.params), ensemble.searched(crop, ensemble.free)
    best = first.do([(jobs.ASSESS, 0, 0)])
    measured = scene.likelihood.unknown
    scalars = [n for n in lifting.names(scene) if not values[n].ndim and n not in measured]
    for factor in _FACTORS:
        for name in scalars:
            for way in (factor, 1 / factor):
                for _ in range(4):
                    tried = values | {name: values[name] * way}
                    free = lifting.pack(scene, tried)
                    if not np.isfinite(free).all():
                        break
                    chain = ensemble.searched(crop, free)
                    chain.status.power = first.status.power
                    if not (score := chain.do([(jobs.ASSESS, 0, 0)])) > best + _CLEAR:
                        break
                    values, best = tried, score
    return scene.with_params(values)


def _stages(
    scene: Scene,
    seen: list[Observation],
    first: int,
    seed: int,
    stop: np.ndarray,
    tick: Callable[[], None],
) -> Iterator[Scene]:
    if not first and scene.unfitted:
        scene = scene.with_params(scene.measured([each.gapped for each in seen]))
    if not first and scene.measure is None:
        busiest = crops.busiest(scene, seen)
        scene = _scan(_Ensemble(scene, derive_seed(seed, "scan"), stop), busiest)
    for stage in range(first, len(_STAGES)):
        ensemble, draws = _Ensemble(scene, derive_seed(seed, stage), stop), []
        ensemble.fill(crops.shuffled(scene, seen, seed))
        for turn in range(_STAGES[stage]):
            if turn in (0, 4, 16):
                axes = ensemble.principal_axes()
            ensemble.update(axes)
            draws.append(lifting.unpack(scene, torch.from_numpy(ensemble.free)))
            tick()
        kept = draws[min(len(draws) // 2, 20) :]
        stacks: dict[str, Tensor] = {name: torch.stack([d[name] for d in kept]) for name in kept[0]}
        means = {name: values.mean(0) for name, values in stacks.items()}
        yield (scene := scene.with_params(means, {name: _error(v) for name, v in stacks.items()}))


def _error(draws: Tensor) -> Tensor:
    """The draws' sd, with their mean's Monte Carlo error, which is also what their sd lacks."""
    batches = torch.stack([part.mean(0) for part in draws.tensor_split(4)])
    return (draws.var(0) + 2 * batches.var(0) / len(batches)).sqrt()


def fit(
    scene: Scene, images: Any, seed: int | None, mask: Any, checkpoint: storage.PathLike | None
) -> Scene:
    if not lifting.names(scene):
        raise ValueError("the scene has no pyro.param to fit")
    seen, stop = crops.observed(scene, images, mask), np.zeros(1, np.int64)
    if not seen:
        raise ValueError("fit needs at least one image")
    job = derive_seed(seed, scene.params, [float(each.pixels.double().sum()) for each in seen])
    header = {
        "job": job,
        "stage": 0,
        "seed": int(torch.randint(2**62, ())) if seed is None else seed,
    }
    if checkpoint is not None and Path(checkpoint).exists():
        values, saved = storage.load(checkpoint, "fit checkpoint")
        if saved["job"] == job:
            scene, header = scene.with_params(values), {key: saved[key] for key in header}
    done = [sum(_STAGES[: header["stage"]])]

    def tick() -> None:
        done[0] += 1

    def work() -> Scene:
        for fitted in _stages(scene, seen, header["stage"], header["seed"], stop, tick):
            header["stage"] += 1
            if checkpoint is not None and header["stage"] < len(_STAGES):
                storage.save(checkpoint, "fit checkpoint", fitted.params, **header)
        return fitted

    with threads.Meter("fit") as meter:
        result = threads.watch(work, stop, lambda: meter.show(done[0] / sum(_STAGES)))
    if checkpoint is not None:
        Path(checkpoint).unlink(missing_ok=True)
    return result
