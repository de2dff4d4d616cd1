"""Stochastic variational inference, on the shared loop: progress, checkpoints, data parallelism."""

from collections.abc import Callable, Sequence
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import ELBO, Trace_ELBO
from torch import Tensor, nn

from guides.storage import PathLike
from inference.learning import training
from programs.context import Device, default_device, resolve_device, seeded


def _no_guide(*arguments: Any) -> None:
    """For a model whose latent sites are all enumerated."""


def svi(
    model: Callable[..., Any],
    guide: Callable[..., Any] | None = None,
    data: Sequence[Any] | Callable[[int], Sequence[Any]] = (),
    *,
    steps: int = 1000,
    lr: float = 0.01,
    weight_decay: float = 0.0,
    elbo: ELBO | None = None,
    schedule: Callable[[float], float] = training.warm_then_decay,
    seed: int = 0,
    device: Device = None,
    checkpoint: PathLike | None = None,
    job: Any = None,
    progress: str | None = None,
) -> Tensor:
    """Fit a model's and a guide's parameters by maximising the ELBO, with AdamW.

    Args:
        model: A Pyro model. It and the guide may be ``nn.Module``s, which are moved to ``device``,
            or functions that call ``pyro.param``.
        data: The arguments of both, or a function that gives them for a step. That function runs
            under the step's own seed, which differs between the processes of ``torchrun``.
        elbo: ``Trace_ELBO()`` by default.
        schedule: Maps the fraction of training done to a multiplier of ``lr``.
        checkpoint: A file to resume from and save to. ``job`` is JSON that identifies the run.
        progress: A label for a progress bar.

    Returns:
        The loss at each step that this call took.
    """
    where, estimator, guide = resolve_device(device), elbo or Trace_ELBO(), guide or _no_guide
    modules = nn.ModuleList(
        [each.to(where) for each in (model, guide) if isinstance(each, nn.Module)]
    )
    losses: list[Tensor] = []

    def loss(step: int) -> Tensor:
        arguments = data(step) if callable(data) else data
        with default_device(where):
            value = estimator.differentiable_loss(model, guide, *arguments)
        losses.append(value.detach())
        return value

    with seeded(seed, where), poutine.trace(param_only=True) as found:
        loss(0)  # guides make their parameters when they are first called
    losses.clear()
    owned = set(modules.parameters())
    stored = [site["value"].unconstrained() for site in found.trace.nodes.values()]
    loose = nn.Module()
    for index, leaf in enumerate(leaf for leaf in stored if leaf not in owned):
        loose._parameters[str(index)] = leaf  # Pyro's own tensor, which a Parameter would replace
    modules.append(loose)
    if not list(modules.parameters()):
        raise ValueError("neither the model nor the guide has a parameter to fit")
    optimizer = torch.optim.AdamW(
        modules.parameters(), lr, (0.9, 0.99), 1e-8, weight_decay, fused=True
    )
    with pyro.validation_enabled(False):
        settings = {
            "job": job,
            "checkpoint": checkpoint,
            "schedule": schedule,
            "progress": progress,
        }
        training.train(modules, loss, [optimizer], steps=steps, seed=seed, **settings)
    return torch.stack(losses).cpu() if losses else torch.zeros(0)
