"""Finding equal rows without comparing them, so that each is drawn or scored once."""

from functools import cache

import torch
from torch import Tensor


@cache
def _multipliers(width: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(width)
    return (torch.randint(2**62, (width,), generator=generator, device="cpu") * 2 + 1).to(device)


def hash_rows(rows: Tensor) -> Tensor:
    """One int64 for each row of ``[R, width]``. Two different rows share one with odds near 2^-32
    at the very worst."""
    if rows.dtype == torch.float64:
        rows = (rows + 0.0).contiguous().view(torch.int32)
    elif rows.is_floating_point():
        rows = (rows.float() + 0.0).contiguous().view(torch.int32)  # adding zero merges -0 with 0
    return (rows * _multipliers(rows.shape[-1], rows.device)).sum(-1)


def first_of_each(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The index of one row for each distinct key, and each row's index among those."""
    distinct, inverse = keys.unique(return_inverse=True)
    rows = torch.arange(len(keys), device=keys.device)
    first = torch.empty_like(distinct).scatter_reduce_(0, inverse, rows, "amin", include_self=False)
    return first, inverse
