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
    progress: str | None = "svi",
) -> Tensor:
    """Fit a model's and a guide's parameters by maximising the ELBO, with AdamW.

    Args:
        model: A Pyro model. It and the guide may be ``nn.Module``s, which are moved to ``device``,
            or functions that call ``pyro.param``.
        data: The arguments of both, or a function that gives them for a step. That function runs
            under the step's own seed, which differs between the processes of ``torchrun``.
        elbo: Any of Pyro's; ``Trace_ELBO()`` by default.
        schedule: Maps the fraction of training done to a multiplier of ``lr``.
        checkpoint: A file to resume from and save to. ``job`` is JSON that identifies the run.
        progress: The label of the bar that a slow run shows, or ``None`` for no bar.

    Returns:
        The loss at each step that this call took.
    """
    where, estimator, guide = resolve_device(device), elbo or Trace_ELBO(), guide or _no_guide
    modules = nn.ModuleList(
        [each.to(where) for each in (model, guide) if isinstance(each, nn.Module)]
    )
    modules.append(loose := nn.Module())
    losses: list[Tensor] = []
    # Some of Pyro's estimators have no differentiable loss, and make their own backward pass.
    estimate = getattr(estimator, "differentiable_loss", estimator.loss_and_grads)

    def loss(step: int) -> Tensor:
        arguments = data(step) if callable(data) else data
        with default_device(where), poutine.trace(param_only=True) as found:
            value = torch.as_tensor(estimate(model, guide, *arguments))
        losses.append(value.detach())
        owned = set(modules.parameters())
        for site in found.trace.nodes.values():
            if (leaf := site["value"].unconstrained()) not in owned:
                # Pyro's own tensor, which a Parameter would replace.
                loose._parameters[str(len(loose._parameters))] = leaf
        return value

    with seeded(seed, where):
        first = loss(0)  # guides make their parameters when they are first called
    if not list(modules.parameters()):
        raise ValueError("neither the model nor the guide has a parameter to fit")
    if not first.requires_grad and all(each.grad is None for each in modules.parameters()):
        raise ValueError("the loss reaches no parameter; register each network with pyro.module")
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
        taken = training.train(modules, loss, [optimizer], steps=steps, seed=seed, **settings)
    return torch.stack(losses[-taken:]).cpu() if taken else torch.zeros(0)
