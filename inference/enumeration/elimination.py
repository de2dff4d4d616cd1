"""Exact inference for a discrete Pyro model, by summing out one variable at a time.

Each sum is a ``logsumexp`` in float64. Contracting by matrix products, as a parallel scan does,
would be quicker, but underflows in silence when the likelihoods span hundreds of nats.

The gradient of the log evidence with respect to a table is the posterior over that table's
variables, so one backward pass gives every marginal.
"""

import math
from collections.abc import Iterable, Mapping
from functools import partial, reduce
from typing import Any

import torch
from funsor import ops
from torch import Tensor

from inference.enumeration.factors import PLATE, Factors, Variable, table
from inference.enumeration.marginals import Exact, Marginal, categorical, check_size
from programs.context import seeded
from programs.densities import ProgramError
from programs.vectorized import Vectorized

_NEVER = -1e100  # stands for log 0, whose gradient is undefined


class _Crossed(Exception):
    """Variables in different plates meet, so their elements cannot be summed out one by one."""


def eliminate(
    factors: Iterable[Any], variables: Mapping[str, Variable]
) -> tuple[Tensor, dict[str, Any]]:
    """The log of the factors' total and, in turn, the product that each variable left."""
    touching: dict[str, list[Any]] = {name: [] for name in variables}
    constants, buckets = [], {}

    def add(factor: Any) -> list[str]:
        scope = [name for name in factor.inputs if name in variables]
        needed = {*scope, *(plate for name in scope for plate in variables[name].plates)}
        factor = factor.reduce(ops.add, frozenset(factor.inputs) - needed)
        for name in scope:
            touching[name].append(factor)
        if not scope:
            constants.append(factor.data)
        return scope

    def cost(name: str) -> float:
        sizes = {key: domain.size for each in touching[name] for key, domain in each.inputs.items()}
        outside = sizes.keys() - variables.keys() - variables[name].plates.keys()
        return math.inf if outside else math.prod(sizes.values())

    for factor in factors:
        add(factor)
    costs = {name: cost(name) for name in variables}
    while costs:
        name = min(costs, key=costs.__getitem__)
        if costs[name] == math.inf:
            raise _Crossed
        check_size(int(costs.pop(name)), f"site {name!r} and its neighbours")
        used = touching.pop(name)
        buckets[name] = reduce(ops.add, used)
        for other in buckets[name].inputs.keys() & touching.keys():
            touching[other] = [each for each in touching[other] if name not in each.inputs]
        costs |= {other: cost(other) for other in add(buckets[name].reduce(ops.logaddexp, name))}
    return torch.stack(constants).sum(), buckets


def solve(program: Vectorized) -> Exact:
    with seeded(0, program.device):
        try:
            return _solve(Factors(program))
        except _Crossed:
            return _solve(Factors(program, plated=False))


def _solve(model: Factors) -> Exact:
    program = model.program
    if not model.tables:
        return Exact(0.0, {}, lambda draws: {}, program.device)
    with torch.enable_grad():
        leaves = {
            name: factor.data.nan_to_num(0.0, 0.0, _NEVER).requires_grad_()
            for name, factor in model.tables.items()
        }
        factors = [table(leaves[name], [*model.tables[name].inputs]) for name in leaves]
        log_evidence, buckets = eliminate(factors, model.variables)
        posteriors = dict(zip(leaves, torch.autograd.grad(log_evidence, [*leaves.values()])))
    _check(model, posteriors, possible=bool(log_evidence > _NEVER / 2))
    marginals = {}
    for name, variable in model.variables.items():
        joint, own = table(posteriors[name], [*model.tables[name].inputs]), (name, *variable.plates)
        weights = joint.reduce(ops.add, frozenset(joint.inputs) - set(own)).align(own).data
        marginals[name] = Marginal(variable.values.cpu(), variable.spread(weights).cpu())
    draw = partial(_draw, buckets, model.variables)
    return Exact(float(log_evidence.detach()), marginals, draw, program.device)


def _check(model: Factors, posteriors: dict[str, Tensor], possible: bool) -> None:
    for name in reversed(model.names):
        factor, reached = model.tables[name], posteriors[name] > 0
        if not possible and (reached & (factor.data == -torch.inf)).any():
            raise ValueError(f"the observation is impossible: site {name!r} has zero density")
        if possible and (reached & ~(factor.data < torch.inf)).any():
            raise ValueError(f"site {name!r} has an undefined density; check its parameters")
        if name in model.variables and (factor.reduce(ops.logaddexp, name).data < -1e-3).any():
            raise ProgramError(
                f"the values that site {name!r} can take depend on another site. Give it its "
                "widest support in every run, with zero probability where a value does not apply."
            )


@torch.no_grad()
def _draw(
    buckets: dict[str, Any], variables: Mapping[str, Variable], draws: int
) -> dict[str, Tensor]:
    """Each variable in the reverse order of elimination, given those that were drawn before it."""
    indices: dict[str, Any] = {}
    for name, bucket in reversed(buckets.items()):
        variable = variables[name]
        given = bucket(**{other: indices[other] for other in bucket.inputs if other in indices})
        given = given + table(bucket.data.new_zeros(draws), [PLATE])
        drawn = categorical(given.align((PLATE, *variable.plates, name)).data)
        indices[name] = table(drawn, [PLATE, *variable.plates], len(variable.values))
    return {name: variable.choose(indices[name].data) for name, variable in variables.items()}
