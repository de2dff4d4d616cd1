"""From a user's images and options to posteriors, a batch at a time."""

import copy
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch

from guides.guide import Guide, load, shipped
from inference.learning import fitting
from inference.particles.loop import Plan
from inference.scenes import components, sampling, slotwise, threads, weighting
from inference.scenes.chain import Chain
from inference.scenes.chain_posterior import ChainPosterior
from inference.scenes.observations import Observation, observe, sources
from inference.scenes.program import Program
from inference.scenes.renewal import Renewal
from inference.scenes.scoring import Scorer
from inference.scenes.target import Target
from programs.context import derive_seed, seeded
from programs.scene import Scene, unwrap

_CPU = torch.device("cpu")
PARTICLES, RUNS = 100, 2
COSTLY_PARTICLES = 32  # where every move calls torch
MAX_SLOTS = 2_000_000  # particles × runs × max_objects, in importance sampling


def infer(
    method: str,
    program: Any,
    observation: Any,
    *,
    guide: Any,
    seed: int | None,
    device: torch.device,
    mask: Any,
    **options: Any,
) -> Any:
    """A posterior for one image, or a list of them for a list or a stack."""
    scene, fixed = unwrap(program) or (program, {})
    if isinstance(observation, Mapping):
        if "image" not in observation:
            raise ValueError(
                f"a scene's observation needs the site 'image', but has {list(observation)}"
            )
        fixed, observation = fixed | dict(observation), None
    given = fixed.pop("image", None)
    observation = given if observation is None else observation
    if "variance" in fixed and "variance" not in scene.sized().prior(_CPU).world.layout:
        observation = {"image": observation, "variance": fixed.pop("variance")}
    if method != "smc" and (fixed or scene.max_objects is None):
        raise ValueError(
            f"{method} needs a scene with max_objects and no conditions; use inference.smc"
        )
    many, total, pairs = sources(observation, mask)
    if scene.unfitted and total:
        scene = fitting.fit(scene, observation, seed, mask, None)
    guide = resolve_guide(scene, guide, device)
    results: list[Any] = []
    observations = (observe(scene, *pair) for pair in pairs)
    with threads.Meter(method) as meter, torch.no_grad():
        for batch in _batches(observations, device):
            sized, done = scene.sized(batch[0].letterbox.frame), len(results)
            compiled, stop = Program.of(sized), np.zeros(1, np.int64)
            targets = [Target(sized, compiled, each, fixed, stop) for each in batch]
            with seeded(None if seed is None else derive_seed(seed, done), device):
                if method == "smc":
                    results += _sample(
                        targets,
                        guide,
                        device,
                        lambda share, done=done: meter.show((done + share) / total),
                        **options,
                    )
                else:
                    results += _weigh(method, targets, guide, device, **options)
            if total > len(results):
                meter.show(len(results) / total)
    return results if many else results[0]


def _sample(
    targets: list[Target],
    guide: Guide | None,
    device: torch.device,
    show: Any,
    *,
    particles: int | None,
    runs: int | None,
    resampling: str,
    schedule: Any = None,
) -> list[ChainPosterior]:
    first, seeds = targets[0], torch.randint(2**62, (len(targets),), device="cpu").tolist()
    draws, runs = (
        particles or (COSTLY_PARTICLES if sampling.is_costly(first) else PARTICLES),
        runs or RUNS,
    )
    guesses: list[Any] = [None] * len(targets)
    if guide is not None:
        pixels = torch.stack([target.observation.pixels for target in targets]).to(device)
        guesses = components.guesses(guide, first.program, pixels)
    workers = torch.get_num_threads() if all(target.compiled for target in targets) else 1
    sweeper, path = None, first.program.path
    if device.type == "cuda":
        from inference.scenes import cuda

        sweeper, path = cuda.sweeper(first, device)
    renewals = [Renewal.for_runs(target, draws, runs) for target in targets]
    running: dict[int, list[Chain]] = {}
    finished: list[int] = []

    def explain(index: int) -> list[sampling.Draws]:
        share = max(workers // len(targets), 1)
        chains = running[index] = [
            Chain(targets[index], derive_seed(seeds[index], run), max(share // runs, 1), sweeper)
            for run in range(runs)
        ]
        found = sampling.sample(chains, guesses[index], draws, share, renewals[index])
        finished.append(index)
        del running[index]
        return found

    def report() -> None:
        chains = [chain for each in list(running.values()) for chain in each]
        show(len(finished) + sum(chain.share_done for chain in chains) / runs)

    found = threads.watch(
        lambda: threads.spread(explain, range(len(targets)), workers, first.stop),
        first.stop,
        report,
    )
    return [
        ChainPosterior(target, own, path, (seed, particles, schedule, resampling))
        for target, own, seed in zip(targets, found, seeds)
    ]


def _weigh(
    method: str,
    targets: list[Target],
    guide: Guide | None,
    device: torch.device,
    *,
    particles: int | None,
    runs: int | None,
    resampling: str,
    **options: Any,
) -> list[Any]:
    plan, most = (
        Plan(particles or PARTICLES, runs or RUNS, device, resampling),
        targets[0].prior.slots,
    )
    if plan.total * most > MAX_SLOTS:
        raise ValueError(
            f"particles × runs × max_objects must be at most {MAX_SLOTS:,}, "
            f"not {plan.particles} × {plan.runs} × {most}"
        )
    sampler = weighting.weigh if method == "importance" else slotwise.resample_by_object
    size, results = max(2**17 // (plan.total * most), 1), []
    for start in range(0, len(targets), size):
        some = targets[start : start + size]
        results += sampler(
            Scorer(some, device), guide, replace(plan, problems=len(some)), **options
        )
    return results


def resolve_guide(scene: Scene, guide: Any, device: torch.device) -> Guide | None:
    """The guide on ``device``, or ``None`` for the prior. The caller's own is left as it is."""
    if guide is None and scene.shipped_guide:
        guide = shipped(scene.shipped_guide)
    if guide is None or guide == "prior":
        return None
    if isinstance(guide, str | os.PathLike):
        guide = load(guide)
    if not isinstance(guide, Guide):
        raise ValueError(
            f'a scene\'s guide comes from inference.compile, a file, or "prior"; not {guide!r}'
        )
    guide.check(scene)
    if guide.training or next(guide.parameters()).device != device:
        guide = copy.deepcopy(guide).to(device).eval()
    return guide


def _batches(
    observations: Iterator[Observation], device: torch.device
) -> Iterator[list[Observation]]:
    """Runs of images that share their size and their quantisation, within a fixed memory."""
    room = 2**19 if device.type == "cpu" else 2**24
    for ((width, height), _), alike in groupby(
        observations, lambda each: (each.letterbox.frame, each.step)
    ):
        while batch := list(islice(alike, min(max(room // (width * height), 1), 64))):
            yield batch
