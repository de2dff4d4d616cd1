"""Summing a mixture's labels out of a plain model, and drawing them again at the end.

With a label for each data point among the particles, a component cannot move without its labels,
nor they without it, and tempering meets a cliff. Without them the model is smooth. This applies to
a site with a few values that only observed sites in its plates read, so also to a single switch.
"""

from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from inference.enumeration.dependence import plates_of, scopes_of
from inference.enumeration.marginals import categorical, every_value
from programs.context import seeded
from programs.densities import log_density, scaled_and_masked
from programs.sites import Site, innermost
from programs.vectorized import Vectorized

_MOST_OPTIONS = 16
_CHECKS = 32


class _Pass(Messenger):
    """One run with every label the same. Later passes repeat the first one's other values."""

    def __init__(self, labels: "Labels", option: Tensor, values: dict[str, Tensor]) -> None:
        super().__init__()
        self.labels, self.option, self.values = labels, option, values
        self.terms: Tensor | float = 0.0

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        name, site, program = message["name"], self.labels.site, self.labels.program
        if name in self.labels.readers:
            own = name == site.name
            value = self.option if own else program.observation(message)
            spare = program.messages[name].get("spare")
            terms = log_density(message["fn"], value, spare, not own, name in program.rounded)[0]
            terms = terms if own else scaled_and_masked(terms, message)
            self.terms = self.terms + terms.sum_to_size(site.fn.batch_shape)
            message.update(value=value, stop=True)
        elif name in program.deterministic:
            message["stop"] = True
        elif name in self.values:
            message.update(value=self.values[name], stop=True)

    def _pyro_post_sample(self, message: dict[str, Any]) -> None:
        if not site_is_subsample(message):
            self.values[message["name"]] = message["value"]


@dataclass(frozen=True)
class Labels:
    """A site of ``program`` that can be summed out element by element."""

    program: Vectorized
    site: Site
    options: Tensor  #: ``[values, *site's shape]``
    readers: list[str]  #: the site itself, and the observed sites that read it

    @staticmethod
    def find(program: Vectorized, most: int = _MOST_OPTIONS) -> "Labels | None":
        sites = [site for site in program.layout if _is_label(program, site)]
        with seeded(0, program.device):
            scopes = scopes_of(program) if sites else None
            for site in sites if scopes else []:
                readers = [name for name, scope in (scopes or {}).items() if site.name in scope]
                shape, plates = site.example.shape, plates_of(program, site.name).items()
                options = every_value(site.name, site.fn, shape, range(len(shape)))
                observed = set(readers) - {site.name} <= set(program.observed)
                inside = all(plates <= plates_of(program, name).items() for name in readers)
                labels = Labels(program, site, options, readers)
                if observed and inside and len(options) <= most and labels._act_apart():
                    return labels
        return None

    def summed_out(self) -> Vectorized:
        """The program without the site. A factor with its first reader's name stands for them."""

        def model() -> None:
            values: dict[str, Tensor] = {}
            terms = []
            for option in self.options:
                with _Pass(self, option, values) as one:
                    self.program.fn()
                terms.append(torch.as_tensor(one.terms))
            observed = [name for name in self.readers if name != self.site.name]
            pyro.factor([*observed, self.site.name][0], torch.stack(terms).logsumexp(0))

        data = {name: v for name, v in self.program.data.items() if name not in self.readers}
        return Vectorized(model, self.program.device, data)

    def restore(self, others: Vectorized, values: Tensor) -> Tensor:
        """Rows of the whole program, with the labels drawn given the other sites and the data."""
        blank = self.program.example.expand(len(values), -1)
        rows = self.program.layout.pack(others.layout.unpack(values), blank)
        chunks = rows.split(self.program.chunk)
        return torch.cat([self._with(chunk, categorical(self._table(chunk))) for chunk in chunks])

    def _with(self, rows: Tensor, indices: Tensor) -> Tensor:
        return self.program.layout.pack({self.site.name: indices}, rows)

    def _table(self, rows: Tensor) -> Tensor:
        """``[K, *plates, values]``: each element's log density, with its readers'."""
        shape, columns = self.site.fn.batch_shape, []
        for option in self.options:
            same = {self.site.name: option.expand(len(rows), *option.shape)}
            elements = self.program.run(
                self.program.layout.pack(same, rows), mode="detail"
            ).elements
            terms = [elements[name].double() for name in self.readers]
            sizes = [(len(rows), *[1] * (t.ndim - 1 - len(shape)), *shape) for t in terms]
            columns.append(
                sum(t.sum_to_size(size).view(len(rows), *shape) for t, size in zip(terms, sizes))
            )
        return torch.stack(columns, -1)  # type: ignore[arg-type]

    def _act_apart(self) -> bool:
        """Whether the table gives the program's own density for mixed labels."""
        run = self.program.sample(_CHECKS)
        table = self._table(run.values)
        indices = torch.randint(len(self.options), table.shape[:-1], device=table.device)
        mixed = self.program.run(self._with(run.values, indices))
        names = [*self.program.layout.names, *self.program.observed]
        reads = torch.tensor([name in self.readers for name in names], device=table.device)
        before, after = (torch.cat([r.log_probs, r.log_likelihoods], 1) for r in (run, mixed))
        expected = table.gather(-1, indices[..., None]).flatten(1).sum(1)
        same = after[:, reads].sum(1).isclose(expected, 1e-5, 1e-4, equal_nan=True).all()
        return bool(same and before[:, ~reads].equal(after[:, ~reads]))


@dataclass(frozen=True)
class Collapsed:
    """A program, once ``labels`` have been summed out of it in turn."""

    program: Vectorized
    labels: tuple[Labels, ...] = ()

    @staticmethod
    def of(program: Vectorized) -> "Collapsed":
        """Each site multiplies the model's runs by its values, so their product is bounded."""
        found, most = [], _MOST_OPTIONS
        while labels := Labels.find(program, most):
            found.append(labels)
            program, most = labels.summed_out(), most // len(labels.options)
        return Collapsed(program, tuple(found))

    def restore(self, rows: Tensor) -> Tensor:
        """Rows of the first program."""
        program = self.program
        for labels in reversed(self.labels):
            program, rows = labels.program, labels.restore(program, rows)
        return rows


def _is_label(program: Vectorized, site: Site) -> bool:
    """Its elements are those of its plates, and its values do not depend on another site."""
    kinds = torch.distributions.Bernoulli | torch.distributions.Categorical
    plates, shape = plates_of(program, site.name), site.fn.batch_shape
    return (
        isinstance(innermost(site.fn, "base_dist"), kinds)
        and not site.fn.event_shape
        and len(plates) == sum(size > 1 for size in shape)
    )
