"""The one training loop: progress, resumable checkpoints and data parallelism.

Every step is seeded from ``(seed, step, rank)``, so a resumed run ends with the weights of one
that was never interrupted. When ``torch.distributed`` is initialised, gradients are averaged.
"""

import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor, nn
from tqdm.auto import tqdm

from guides import storage
from inference.learning.sharing import Sharing
from inference.progress import DELAY
from programs.context import derive_seed, seeded

CHECKPOINT_SECONDS = 10.0

Result = TypeVar("Result")


def rank_and_size() -> tuple[int, int]:
    """This process's rank and the number of processes."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def from_rank_zero(work: Callable[[], Result]) -> Result:
    """Call ``work`` on rank 0 alone, whose disk others may not see. All get its result or error."""
    rank, size = rank_and_size()
    if size == 1:
        return work()
    message: list[Any] = [None, None]
    try:
        message[0] = None if rank else work()
    except (ValueError, OSError) as error:
        message[1] = error
    distributed.broadcast_object_list(message, 0)
    if message[1] is not None:
        raise message[1]
    return message[0]


def warm_then_decay(fraction: float) -> float:
    """The learning rate's multiplier: a short warm-up, a plateau, then linear decay."""
    return min(fraction / 0.03 + 0.02, 1.0, (1 - fraction) / 0.6 + 0.01)


def _average_gradients(parameters: Sequence[Tensor]) -> None:
    """Over the processes, in one message. A gradient that none of them has stays ``None``."""
    used = parameters[0].new_tensor([each.grad is not None for each in parameters])
    own = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
    distributed.all_reduce(flat := torch.cat([used, *(each.flatten() for each in own)]))
    used, *sums = flat.split([len(own), *(each.numel() for each in own)])
    for each, gradient, total, count in zip(parameters, own, sums, used.tolist()):
        if count:
            each.grad = gradient.copy_(total.view(each.shape) / distributed.get_world_size())


def train(
    module: nn.Module,
    loss: Callable[[int], Tensor],
    optimizers: Sequence[torch.optim.Optimizer],
    *,
    steps: int,
    seed: int,
    job: Any = None,
    checkpoint: storage.PathLike | None = None,
    schedule: Callable[[float], float] = warm_then_decay,
    clip: float = 10.0,
    progress: str | None = None,
) -> int:
    """Minimise ``loss(step)`` over ``module``'s parameters, and leave it in eval mode.

    ``loss`` may run its own backward pass and return a detached value. It may also give ``module``
    more parameters, which join the last optimiser.

    Args:
        job: JSON that identifies the data and settings. Another job's checkpoint is refused.
        checkpoint: A file to resume from and save to. It is kept at the end, for the caller to
            delete once the result is safely stored.
        schedule: Maps the fraction of training done to a multiplier of each learning rate.
        clip: The largest gradient norm.
        progress: The label of the bar that a slow run shows, or ``None`` for no bar.

    Returns:
        The number of steps that this call took.
    """
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    rank, size = rank_and_size()
    device = next(module.parameters()).device
    job = json.loads(json.dumps({"job": job, "steps": steps, "seed": seed}))
    first, known = 0, set(module.train().parameters())
    rates = [group["lr"] for each in optimizers for group in each.param_groups]
    growth: list[int] = []  # the steps that made parameters

    def gradients(step: int) -> Tensor:
        module.zero_grad()
        with seeded(derive_seed(seed, step, rank), device):
            value = loss(step)
        if value.requires_grad:
            value.backward()
        if new := [each for each in module.parameters() if each not in known]:
            if size > 1:
                raise ValueError(
                    f"step {step} made a parameter, which the other processes may lack; "
                    "make every parameter in the first step"
                )
            known.update(new)
            growth.append(step)
            optimizers[-1].add_param_group({"params": new})
            rates.append(optimizers[-1].defaults["lr"])
        return value

    if checkpoint is not None and (state := from_rank_zero(lambda: _load(checkpoint, job))):
        tensors, header = state
        first = int(header["step"])
        for step in header.get("growth", []):
            gradients(step)
        _restore(tensors, module, optimizers)
    _share([*module.parameters(), *module.buffers()])

    saved = time.monotonic()
    shown = {"disable": progress is None or rank > 0, "mininterval": 0.5, "delay": DELAY}
    sharing = Sharing(device.type == "cpu" and size == 1)
    with tqdm(desc=progress, initial=first, total=steps, **shown) as bar, sharing as share_cores:
        for step in range(first, steps):
            value = gradients(step)
            if size > 1:
                _average_gradients([each for each in module.parameters() if each.requires_grad])
            if not nn.utils.clip_grad_norm_(module.parameters(), clip).isfinite():
                raise FloatingPointError(f"the gradient is not finite at step {step}")
            groups = [group for each in optimizers for group in each.param_groups]
            for group, rate in zip(groups, rates):
                group["lr"] = rate * schedule(step / steps)
            for optimizer in optimizers:
                optimizer.step()
            bar.set_postfix(loss=f"{value.item():.3f}", refresh=False)
            bar.update()
            share_cores()
            due = time.monotonic() - saved > CHECKPOINT_SECONDS or step + 1 == steps
            if checkpoint is not None and rank == 0 and due:
                _save(checkpoint, job, step + 1, growth, module, optimizers)
                saved = time.monotonic()
    _share(list(module.buffers()))
    module.eval()
    return steps - first


def _share(tensors: Sequence[Tensor]) -> None:
    """Give every process rank 0's values."""
    for tensor in tensors if rank_and_size()[1] > 1 else []:
        distributed.broadcast(dense := tensor.detach().contiguous(), 0)
        tensor.detach().copy_(dense)


def _save(
    path: storage.PathLike,
    job: Any,
    step: int,
    growth: list[int],
    module: nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
) -> None:
    tensors = {f"module/{name}": value for name, value in module.state_dict().items()}
    for index, optimizer in enumerate(optimizers):
        for parameter, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{parameter}/{name}": value for name, value in state.items()}
    storage.save(path, "checkpoint", tensors, job=job, step=step, growth=growth)


def _load(path: storage.PathLike, job: Any) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    if not Path(path).exists():
        return None
    tensors, header = storage.load(path, "checkpoint")
    if header["job"] != job:
        raise ValueError(
            f"{path} is the checkpoint of a run with other inputs or settings. "
            "Repeat that run to finish it, or delete the file to start afresh."
        )
    # Copies, since Windows cannot replace a file while the optimiser's state maps it.
    return {name: value.clone() for name, value in tensors.items()}, header


def _restore(
    tensors: dict[str, Tensor], module: nn.Module, optimizers: Sequence[torch.optim.Optimizer]
) -> None:
    weights = {}
    states: list[dict[int, dict[str, Tensor]]] = [{} for _ in optimizers]
    for key, value in tensors.items():
        owner, name = key.split("/", 1)
        if owner == "module":
            weights[name] = value
        else:
            parameter, name = name.split("/", 1)
            states[int(owner)].setdefault(int(parameter), {})[name] = value
    module.load_state_dict(weights)
    for optimizer, state in zip(optimizers, states):
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
