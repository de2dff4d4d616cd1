"""Paint order: which of two overlapping objects the image shows on top."""

import torch
from torch import Tensor
from torch.nn import functional

from inference.scenes.scoring import Hypotheses, Scorer, overlap, union
from programs.batch import take

_SUREST = 12.0  # nats


def swaps(scorer: Scorer, scenes: Hypotheses) -> tuple[Tensor, Tensor, Tensor]:
    """For each overlapping pair: its (row, lower slot, upper slot), what reversing it gains, and
    the scene's depths once it is reversed. Either object may be the one that moves."""
    boxes, present, depth = scenes.boxes, scenes.present, scenes.depth
    touching = overlap(boxes[:, :, None], boxes[:, None]) & present[:, :, None] & present[:, None]
    pairs = (touching & (depth[:, :, None] < depth[:, None]) & scorer.ordered).nonzero()
    rows, lower, upper = pairs.unbind(1)
    if not len(pairs):
        return pairs, scorer.constant[:0], depth[:0]
    lineup = scenes[rows.repeat_interleave(3)]
    depths, index = lineup.depth.view(len(rows), 3, -1), torch.arange(len(rows), device=rows.device)
    nudge = 0.1 / depth.shape[1]
    depths[index, 1, lower] = depth[rows, upper] + nudge
    depths[index, 2, upper] = depth[rows, lower] - nudge
    scores = scorer.compare(lineup, union(boxes[rows, lower], boxes[rows, upper]))
    gain, way = (scores[:, 1:] - scores[:, :1]).max(1)
    return pairs, gain, depths[index, way + 1]


def spaced(depth: Tensor) -> Tensor:
    """The same order, at even distances inside (0, 1)."""
    return (depth.argsort(dim=1, stable=True).argsort(1) + 0.5) / depth.shape[1]


def preferences(scorer: Scorer, scenes: Hypotheses) -> Tensor | None:
    """``[B, S, S]``: a log factor for slot i being under slot j; ``None`` if no order matters."""
    pairs, gain, _ = swaps(scorer, scenes)
    if not (gain.abs() > 0.5).any():
        return None
    (rows, lower, upper), gain = pairs.unbind(1), gain.clamp(-_SUREST, _SUREST)
    table = gain.new_zeros(*scenes.present.shape, scenes.present.shape[1])
    table[rows, lower, upper], table[rows, upper, lower] = (-gain).clamp(max=0), gain.clamp(max=0)
    return table


def stack(factors: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """Depths, and log weights that make them a sample of ``uniform * exp(sum(factors))``.

    ``factors[p, i, j]`` applies if slot i is under slot j. Objects are laid from the bottom up.
    """
    slots = present.shape[1]
    left, rank = present.clone(), torch.full_like(present, slots - 1, dtype=torch.long)
    log_weight = -(present.sum(1) + 1).double().lgamma()
    logits = (factors * present[:, None]).sum(2)
    noise = torch.empty_like(logits).exponential_
    for place in range(int(present.sum(1).max())):
        open_ = logits.masked_fill(~left, -torch.inf)
        log_weight += open_.logsumexp(1).nan_to_num(neginf=0.0)
        chosen = (open_ - noise().log()).argmax(1, keepdim=True)
        laid = functional.one_hot(chosen[:, 0], slots).bool() & left
        rank, left = rank.masked_fill(laid, place), left & ~laid
        logits = logits - take(factors.mT, chosen)[:, 0]
    levels = torch.rand(present.shape, device=present.device).masked_fill(~present, 1.0)
    return levels.sort(1).values.gather(1, rank), log_weight
