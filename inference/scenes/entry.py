"""From a user's images and options to posteriors, a batch at a time."""

import copy
import os
from collections.abc import Iterator
from typing import Any

import torch

from guides.guide import Guide, load, shipped
from inference.particles.loop import Plan
from inference.scenes.observations import Observation, observe
from inference.scenes.stamp_scoring import make_scorer
from programs.context import derive_seed, seeded
from programs.scene import Scene

PARTICLES, RUNS = 100, 2
COSTLY_PARTICLES = 32  # where windows are not exact, and every move of smc costs a whole frame
MAX_SLOTS = 2_000_000  # particles × runs × max_objects


def infer(
    method: str,
    scene: Scene,
    observation: Any,
    *,
    guide: Any,
    particles: int | None,
    runs: int | None,
    seed: int | None,
    device: torch.device,
    mask: Any,
    resampling: str,
    **options: Any,
) -> Any:
    """A posterior for one image, or a list of them for a list."""
    many = isinstance(observation, list | tuple)
    sources = list(observation) if many else [observation]
    per_image = many and isinstance(mask, list | tuple)
    masks = list(mask) if per_image else [mask] * len(sources)
    if len(masks) != len(sources):
        raise ValueError(f"there are {len(masks)} masks for {len(sources)} images")
    guide = resolve_guide(scene, guide, device)
    costly = method == "smc" and not getattr(scene.renderer, "exact", True)
    particles, runs = particles or (COSTLY_PARTICLES if costly else PARTICLES), runs or RUNS
    if particles * runs * scene.max_objects > MAX_SLOTS:
        raise ValueError(
            f"particles × runs × max_objects must be at most {MAX_SLOTS:,}, "
            f"not {particles} × {runs} × {scene.max_objects}"
        )
    size = _batch_size(scene, particles * runs, device)
    results: dict[int, Any] = {}
    for indices, observations in _batches(scene, sources, masks, size):
        plan = Plan(particles, runs, device, resampling, len(indices))
        own_seed = None if seed is None else derive_seed(seed, indices[0])
        with torch.no_grad(), seeded(own_seed, device):
            scorer = make_scorer(scene, observations, device)
            posteriors = _method(method)(scorer, observations, guide, plan, **options)
        results.update(zip(indices, posteriors))
    return [results[index] for index in range(len(sources))] if many else results[0]


def _method(name: str) -> Any:
    if name == "importance":
        from inference.scenes.weighting import weigh

        return weigh
    if name == "score_resample":
        from inference.scenes.slotwise import resample_by_object

        return resample_by_object
    from inference.scenes.sampling import sample

    return sample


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


def _batch_size(scene: Scene, particles: int, device: torch.device) -> int:
    """As many images as keep pixels and particles within a fixed amount of memory."""
    room = 1 if device.type == "cpu" else 32
    by_pixels = room * 2**19 // (scene.shape[1] * scene.shape[2])
    return max(min(by_pixels, room * 2**17 // (particles * scene.max_objects)), 1)


def _batches(
    scene: Scene, sources: list[Any], masks: list[Any], size: int
) -> Iterator[tuple[list[int], list[Observation]]]:
    """Images that share their quantisation, since that sets the ladder of noise levels."""
    for start in range(0, len(sources), size):
        groups: dict[float, dict[int, Observation]] = {}
        for index in range(start, min(start + size, len(sources))):
            observation = observe(scene, sources[index], masks[index])
            groups.setdefault(observation.step, {})[index] = observation
        for group in groups.values():
            yield list(group), list(group.values())
