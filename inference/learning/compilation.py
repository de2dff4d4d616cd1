"""Inference compilation: train a guide on fresh simulations of its scene."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from guides import storage
from guides.guide import Guide
from inference.learning.muon import Muon
from inference.learning.training import rank_and_size, train
from programs.batch import Scenes
from programs.context import Device, derive_seed, resolve_device, seeded
from programs.scene import Scene

_BLOCK = 32  # steps whose scenes are drawn together, since one large draw is the cheaper
_PIXELS = 2**19  # in one step's images
_STEPS = 1500
_RATES = {"cells": (0.02, 6e-3), "sa-mesh": (0.01, 4e-3)}  # Muon's and AdamW's


def compile(
    scene: Scene,
    *,
    steps: int | None = None,
    seed: int = 0,
    device: Device = None,
    backbone: str = "cells",
    batch: int | None = None,
    checkpoint: storage.PathLike | None = None,
    out: storage.PathLike | None = None,
    progress: bool = True,
    command: str | None = None,
    watch: Callable[[int, Guide], None] | None = None,
    **settings: Any,
) -> Guide:
    """Train a guide for ``scene``. It needs no data, and sees no simulation twice.

    A scene with no size is trained on small crops, and its guide serves any frame.

    Args:
        steps: 1,500 by default, which takes a minute or a few on two cores.
        backbone: "cells", or the ICSA paper's "sa-mesh".
        batch: Images in a step, over all processes. By default as many as make half a megapixel,
            from 4 to 32.
        checkpoint: A file that an interrupted run resumes from. It is deleted at the end.
        out: A file to save the guide to. The checkpoint is then beside it, unless named.
        command: The command line that asked for this guide, to be kept in its file.
        watch: Called before each step with the number of steps done and the guide so far.
        settings: For the backbone, such as ``width=96``.
    """
    if not isinstance(scene, Scene):
        raise ValueError(f"only a programs.Scene can be compiled, not {type(scene).__name__}")
    where, (rank, processes) = resolve_device(device), rank_and_size()
    recipe = dict(scene.recipe) if backbone == "cells" else {}
    steps = recipe.pop("steps", _STEPS) if steps is None else steps
    recipe.pop("steps", None)
    crop = scene.crop()
    batch = batch or min(max(_PIXELS // (crop.shape[1] * crop.shape[2]), 4), 32)
    share = max(batch // processes, 2)
    with seeded(derive_seed(seed), torch.device("cpu")):
        guide = Guide.for_scene(scene, backbone, **recipe | settings).to(where)
    guide.config["training"] = {"steps": steps, "batch": batch, "seed": seed}
    prior = crop.prior(where)

    @lru_cache(1)
    def simulations(block: int) -> Scenes:
        with seeded(derive_seed(seed, "scenes", block, rank), where):
            return prior.sample(_BLOCK * share, scene.ladder())

    def loss(step: int) -> Tensor:
        if watch is not None:
            watch(step, guide)
        start = step % _BLOCK * share
        scenes = simulations(step // _BLOCK)[start : start + share]
        with torch.no_grad():
            images = crop.observe(scenes)
        return guide.loss(prior, scenes, images)

    if checkpoint is None and out is not None:
        checkpoint = f"{out}.checkpoint"
    with torch.enable_grad():
        label = f"compiling {scene.name}" if progress else None
        train(
            guide,
            loss,
            optimizers(guide, backbone),
            steps=steps,
            seed=seed,
            job=guide.config,
            checkpoint=checkpoint,
            progress=label,
        )
    if command is not None:  # only now, so that a reworded command can resume the checkpoint
        guide.config["training"]["command"] = command
    if rank == 0:
        if out is not None:
            guide.save(out)
        if checkpoint is not None:
            Path(checkpoint).unlink()
    return guide


def optimizers(network: nn.Module, backbone: str) -> list[torch.optim.Optimizer]:
    """Muon for the backbone's hidden matrices, and AdamW for every other parameter."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, value in network.named_parameters():
        hidden = name.startswith("backbone.") and value.ndim == 2 and min(value.shape) > 8
        (matrices if hidden or name.endswith("kernel") else others).append(value)
    rates = _RATES[backbone]
    return [
        Muon(matrices, rates[0], weight_decay=0.02, momentum=0.9),
        torch.optim.AdamW(others, rates[1], (0.9, 0.98), fused=True),
    ]
