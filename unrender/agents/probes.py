"""The supervised parts of evaluation: linear probes and alignments, and the ceiling."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from programs.context import seeded


def linear(features: Tensor, labels: Tensor, classes: int) -> Callable[[Tensor], Tensor]:
    """Fit a softmax regression, and return its prediction.

    Features are ``[rows, size]``; or ``[rows, options, size]`` with ``classes=1``, to choose
    among each row's own options.
    """
    weight = features.new_zeros(features.shape[-1] + 1, classes, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight], max_iter=100, line_search_fn="strong_wolfe")

    def logits(rows: Tensor) -> Tensor:
        return (rows @ weight[1:] + weight[0]).flatten(1)

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = functional.cross_entropy(logits(features), labels) + 1e-5 * weight.square().sum()
        loss.backward()
        return loss

    with torch.enable_grad():
        optimizer.step(closure)
    return lambda rows: logits(rows).argmax(-1)


def network(
    features: Tensor, labels: Tensor, classes: int, steps: int
) -> Callable[[Tensor], Tensor]:
    """Fit a small MLP, and return its prediction."""
    with seeded(0, features.device), torch.enable_grad():
        hidden = nn.Linear(features.shape[-1], 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU()
        net = nn.Sequential(*hidden, nn.Linear(128, classes))
        optimizer = torch.optim.AdamW(net.parameters(), weight_decay=0.1, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
        for rows in torch.randint(len(labels), (steps, 256)):
            optimizer.zero_grad()
            functional.cross_entropy(net(features[rows]), labels[rows]).backward()
            optimizer.step()
            schedule.step()
    return lambda rows: net(rows).argmax(-1)


def percent(hits: Tensor) -> float:
    return round(100 * float(hits.float().mean()), 1)
