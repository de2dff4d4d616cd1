"""Finding what is wrong with a model, or slow in it, and naming the site."""

import warnings
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from inference.models.guided import PRIOR
from programs.context import seeded
from programs.densities import ProgramError, total
from programs.sites import innermost
from programs.vectorized import Run, Vectorized

_MISTAKE = 0.25  #: a parameter that is out of range in this share of the prior is no accident
_ROWS = 32


def _terms(run: Run) -> Tensor:
    return torch.cat([run.log_probs, run.log_likelihoods], 1)


def _names(program: Vectorized) -> list[str]:
    return [name.removesuffix(PRIOR) for name in (*program.layout.names, *program.observed)]


def check_runs(program: Vectorized) -> None:
    """Moves would favour lucky draws of any randomness that is not a site."""
    first, again = map(_terms, check_speed(program))
    differs = ~first.isclose(again, 1e-4, 1e-4, equal_nan=True).all(0)
    for name in compress(_names(program), differs.tolist()):
        raise ProgramError(
            f"site {name!r} has another density each time that the model runs. "
            "Draw every random number with pyro.sample, and put networks in eval mode."
        )


def check_speed(program: Vectorized) -> tuple[Run, Run]:
    """Draw a few particles and score them again, and say so if that took a loop."""
    with seeded(0, program.device):
        drawn = program.sample(4)
        again = program.run(drawn.values)
    if program.mappers["score"].loops:
        warnings.warn(
            "the model runs one particle at a time, which is slow. Keep its values as tensors and "
            f"use torch's functions, or lower particles=. torch.vmap said: {program.obstacle}",
            stacklevel=6,
        )
    return drawn, again


def check_defined(program: Vectorized, run: Run) -> None:
    """Say where the prior's draws have NaN densities, and refuse what looks like a mistake."""
    terms = _terms(run)
    undefined = total(terms).isnan()
    if not undefined.any():
        return
    name = _names(program)[int(terms[undefined].isnan().sum(0).argmax())]
    share = float(undefined.double().mean())
    problem = f"site {name!r} has an undefined density at {share:.1%} of the prior's draws"
    rows = run.values[undefined][:_ROWS]
    if share > _MISTAKE and any(v.any() for v in program.collect(_out_of_range, rows).values()):
        raise ProgramError(f"{problem}: a parameter is out of its range; constrain what sets it")
    if share < 1:
        warnings.warn(f"{problem}; they count as impossible", stacklevel=6)


def _out_of_range(message: dict[str, Any]) -> Tensor | None:
    fn = innermost(innermost(message["fn"], "fn"), "base_dist")
    faults = [
        ~constraint.check(value).all() & value.isfinite().all()
        for name, constraint in fn.arg_constraints.items()
        if isinstance(value := vars(fn).get(name), Tensor)
        and not constraints.is_dependent(constraint)
    ]
    return torch.stack(faults).any() if faults else None


def blame(program: Vectorized, rows: Tensor) -> str:
    """Name the site that gave these particles zero or undefined weights."""
    terms = _terms(program.run(rows))
    undefined = (terms.isnan() | (terms == torch.inf)) & (total(terms) != -torch.inf)[:, None]
    faults = undefined if undefined.any() else terms == -torch.inf
    problem = "an undefined density; check its parameters" if undefined.any() else "zero density"
    return f"site {_names(program)[int(faults.sum(0).argmax())]!r} has {problem}"
