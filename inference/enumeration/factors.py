"""A discrete Pyro model as a product of tables, one funsor for each site.

The model was written for one particle, so it is never given enumeration dimensions. One plain run
shows which sites each site reads, and the vectorised program then fills each table. The tables are
checked against the model on random values. Code that branches, or whose tables fail that check,
is tabulated over all its sites at once.
"""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import funsor
import torch
from torch import Tensor

from inference.enumeration.dependence import plates_of, scopes_of
from inference.enumeration.marginals import check_size, combinations, every_value
from programs.vectorized import Vectorized

funsor.set_backend("torch")

PLATE = "plate "  # keeps a plate's name apart from a site's
_CHECKS = 256


def table(data: Tensor, names: Sequence[str], dtype: int | str = "real") -> Any:
    """A funsor whose inputs are the dimensions of ``data``."""
    inputs = OrderedDict((name, funsor.Bint[size]) for name, size in zip(names, data.shape))
    return funsor.Tensor(data, inputs, dtype)


@dataclass(frozen=True)
class Variable:
    """A latent site. It has one independent copy for each element of its plates."""

    values: Tensor  #: ``[options, *site's shape]``
    plates: dict[str, int]  #: each plate's dimension in the site's shape, in order

    @property
    def copies(self) -> list[int]:
        return [self.values.shape[1 + dim] for dim in self.plates.values()]

    def spread(self, data: Tensor) -> Tensor:
        """``[n, *copies]``, viewed so that it broadcasts against ``values``."""
        dims = self.plates.values()
        sizes = [size if dim in dims else 1 for dim, size in enumerate(self.values.shape[1:])]
        return data.reshape(len(data), *sizes)

    def choose(self, indices: Tensor) -> Tensor:
        """The site's values, given ``[n, *copies]`` options."""
        return self.values.take_along_dim(self.spread(indices), 0)


class Factors:
    """``tables[site]`` is the site's log density, by the ``variables`` that it reads."""

    def __init__(self, program: Vectorized, plated: bool = True) -> None:
        self.program, self.layout = program, program.layout
        self.names = [*program.layout.names, *program.observed]
        for site in self.layout:  # so that a continuous site is named before anything else fails
            every_value(site.name, site.fn, site.example.shape, range(site.example.ndim))
        if (scopes := scopes_of(program)) is not None:
            self._tabulate(scopes, plated)
            if self._agrees():
                return
        self._tabulate(dict.fromkeys(self.names, frozenset(self.layout.names)), plated=False)

    def _plates(self, name: str) -> dict[str, int]:
        return {PLATE + plate: dim for plate, dim in plates_of(self.program, name).items()}

    def _tabulate(self, scopes: Mapping[str, frozenset[str]], plated: bool) -> None:
        shared = {name: self._plates(name) if plated else {} for name in self.layout.names}
        for name, scope in scopes.items():  # a site that is read outside a plate loses that plate
            for parent in scope:
                shared[parent] = dict(
                    i for i in shared[parent].items() if i[0] in self._plates(name)
                )
        self.variables: dict[str, Variable] = {}
        for site in self.layout:
            plates = {p: dim + len(site.fn.batch_shape) for p, dim in shared[site.name].items()}
            values = every_value(site.name, site.fn, site.example.shape, plates.values())
            self.variables[site.name] = Variable(values, plates)

        # Tables that have no variable in common are filled by the same rows.
        batches: list[tuple[set[str], dict[tuple[str, ...], list[str]]]] = []
        for name in self.names:
            order = tuple(sorted(scopes[name]))
            fitting = (b for b in batches if order in b[1] or b[0].isdisjoint(order))
            if (batch := next(fitting, None)) is None:
                batches.append(batch := (set(), {}))
            batch[0].update(order)
            batch[1].setdefault(order, []).append(name)
        self.tables: dict[str, Any] = {}
        for _, groups in batches:
            self._fill(groups)

    def _fill(self, groups: Mapping[tuple[str, ...], list[str]]) -> None:
        program, variables = self.program, self.variables
        sizes = {scope: [len(variables[name].values) for name in scope] for scope in groups}
        kept = {}
        for scope, names in groups.items():
            plates = {p: n for v in scope for p, n in zip(variables[v].plates, variables[v].copies)}
            check_size(math.prod([*sizes[scope], *plates.values()]), f"the sites {list(scope)}")
            for name in names:
                kept[name] = {p: dim for p, dim in self._plates(name).items() if p in plates}
        grids = {scope: combinations(sizes[scope], program.device) for scope in groups}
        pieces: dict[str, list[Tensor]] = {name: [] for name in kept}
        count = max(map(len, grids.values()))
        for rows in torch.arange(count, device=program.device).split(program.chunk):
            values = {
                name: variables[name].values[grid[rows % len(grid), column]]
                for scope, grid in grids.items()
                for column, name in enumerate(scope)
            }
            packed = self.layout.pack(values, program.example.expand(len(rows), -1))
            elements = program.run(packed, mode="detail").elements
            for name, plates in kept.items():
                terms = elements[name].double()
                terms = terms.movedim([*plates.values()], [*range(1, len(plates) + 1)])
                pieces[name].append(terms[..., None].flatten(len(plates) + 1).sum(-1))
        for scope, names in groups.items():
            for name in names:
                data = torch.cat(pieces[name])[: len(grids[scope])]
                data = data.reshape((*sizes[scope], *data.shape[1:]))
                self.tables[name] = table(data, [*scope, *kept[name]])

    def _agrees(self) -> bool:
        indices, values = {}, {}
        for name, variable in self.variables.items():
            options, shape = len(variable.values), (_CHECKS, *variable.copies)
            drawn = torch.randint(options, shape, device=self.program.device)
            indices[name] = table(drawn, [PLATE, *variable.plates], options)
            values[name] = variable.choose(drawn)
        run = self.program.run(self.layout.pack(values, self.program.blank(_CHECKS)))
        for name, truth in zip(self.names, torch.cat([run.log_probs, run.log_likelihoods], 1).T):
            factor = self.tables[name]
            terms = factor(**{v: indices[v] for v in factor.inputs if v in indices})
            terms = terms.reduce(funsor.ops.add, frozenset(terms.inputs) - {PLATE})
            if not terms.data.isclose(truth, rtol=1e-5, atol=1e-5, equal_nan=True).all():
                return False
        return True
