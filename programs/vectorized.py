"""Running a Pyro program that was written for one particle on many.

A particle plate would change what the program means: under one, ``w.sum()`` also sums over
particles, with no error and a wrong answer. Mapping the program over rows keeps its meaning.

    >>> program = Vectorized(model, device)
    >>> run = program.sample(1000)          # from the prior
    >>> program.run(run.values).log_prior   # the same density again
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from programs.context import default_device, seeded
from programs.densities import ProgramError, log_density, naming, scaled_and_masked, total
from programs.recording import Recorder
from programs.sampling import sample_row
from programs.sites import Layout, Site, elementwise_support
from renderers.batching import Rowwise, is_batched, map_leaves

Mode = Literal["score", "draw", "clamp", "detail"]
Reader = Callable[[dict[str, Any]], Any]
_CHUNK = 2**19  # site elements in one pass, which bounds memory and keeps it in cache


@dataclass
class Run:
    """The outcome for each of K particles. A value outside its support scores ``-inf``."""

    values: Tensor  #: ``[K, width]``
    log_probs: Tensor  #: ``[K, latent sites]``
    log_likelihoods: Tensor  #: ``[K, observed sites]``
    recorded: dict[str, Tensor]  #: the ``pyro.deterministic`` sites
    elements: dict[str, Tensor]  #: in "detail" mode, each site's log density by batch element

    @property
    def log_prior(self) -> Tensor:
        return total(self.log_probs)


def _clamp(value: Tensor, site: Site, fn: Any) -> Tensor:
    support, value = elementwise_support(fn), site.wrap(value)
    for bound, sign in (("lower_bound", 1), ("upper_bound", -1)):
        if hasattr(support, bound):
            edge = torch.as_tensor(getattr(support, bound), device=value.device)
            edge = edge + sign * 1e-6 * (1 + edge.abs())
            value = torch.where(sign * (value - edge) < 0, edge, value)
    return value


class _Particle(Messenger):
    """Feeds one particle's values to the program, and scores the sites that are not roots."""

    def __init__(self, program: "Vectorized", row: Tensor, mode: Mode) -> None:
        super().__init__()
        self.program, self.row, self.mode = program, row, mode
        self.seen: set[str] = set()
        self.values: dict[str, Tensor] = {}
        self.scores: dict[str, Tensor] = {}
        self.recorded: dict[str, Tensor] = {}

    def _process_message(self, message: dict[str, Any]) -> None:
        if message["type"] != "sample":
            return
        message["stop"] = True
        name, fn, program = message["name"], message["fn"], self.program
        if name not in program.messages:
            if site_is_subsample(message):
                return
            raise _unstable(name)
        if name in self.seen:
            raise ProgramError(f"site {name!r} is sampled twice; give each use its own name")
        self.seen.add(name)
        if name in program.layout:
            site = program.layout[name]
            value = self.row[site.columns].view(site.example.shape)
            if name in program.roots:
                message["value"] = value.to(site.example.dtype, copy=True)
                return
            # A mask on a latent site is ignored: the value is then idle, and keeps its prior.
            value = self._value(site, fn, value).to(site.example.dtype, copy=True)
            self.scores[name], message["value"] = log_density(fn, value, site.example, False)
        elif message["infer"].get("_deterministic"):
            self.recorded[name] = message["value"]
        elif message["is_observed"] or name in program.data:
            value, spare = program.observation(message), program.messages[name]["spare"]
            terms, valid = log_density(fn, value, spare, rounded=name in program.rounded)
            message["value"] = value if spare is None else valid
            self.scores[name] = scaled_and_masked(terms, message)
        else:
            raise _unstable(name)

    def _postprocess_message(self, message: dict[str, Any]) -> None:
        """Nothing to do; the inherited search for a handler is a cost at every site."""

    def _value(self, site: Site, fn: Any, given: Tensor) -> Tensor:
        if fn.shape() != site.example.shape:
            raise ProgramError(
                f"site {site.name!r} has shape {tuple(fn.shape())} in some runs and "
                f"{tuple(site.example.shape)} in others. Always give it its largest shape, and "
                "ignore the elements that do not apply."
            )
        value = given
        if self.mode == "clamp" and not site.discrete:
            value = self.values[site.name] = _clamp(given, site, fn)
        elif self.mode == "draw" and any(self.program.blanks[site.columns]):
            with naming(site.name):
                value = torch.where(given.isnan(), sample_row(fn, given).to(given.dtype), given)
            agreeing = self.program.mappers["draw"].agreeing
            self.values[site.name] = value if agreeing is None else value.where(agreeing, given)
        return value


class _Collector(Messenger):
    def __init__(self, read: Reader) -> None:
        super().__init__()
        self.read = read
        self.found: dict[str, Tensor] = {}

    def _pyro_post_sample(self, message: dict[str, Any]) -> None:
        if not site_is_subsample(message) and (value := self.read(message)) is not None:
            self.found[message["name"]] = value


class Vectorized:
    """A program with a fixed set of sites, ready to sample and score K particles at a time.

    Args:
        fn: The program. It takes no argument, or the record of ``context``'s sites.
        device: Where its tensors are made.
        data: Observed values by site, beside any that the program has as ``obs=``.
        context: Another program whose values this one depends on.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        device: torch.device,
        data: Mapping[str, Any] | None = None,
        context: "Vectorized | None" = None,
    ) -> None:
        self.fn, self.device, self.data, self.context = fn, device, dict(data or {}), context
        with seeded(0, device):
            self.messages = self.trace()
        if unknown := [name for name in self.data if name not in self.messages]:
            raise ValueError(
                f"there is an observation for {unknown[0]!r}, "
                f"but the model's sites are {list(self.messages)}"
            )
        sites: list[Site] = []
        self.observed: list[str] = []
        self.deterministic: list[str] = []
        for name, message in self.messages.items():
            if message["infer"].get("_deterministic"):
                self.deterministic.append(name)
            elif message["is_observed"]:
                self.observed.append(name)
            else:
                start, value = sites[-1].columns.stop if sites else 0, message["value"].detach()
                columns = slice(start, start + value.numel())
                sites.append(Site(name, message["fn"], value, columns))
        self.layout = Layout(sites)
        #: One valid row, ``[1, width]``.
        self.example = self.layout.pack({site.name: site.example for site in sites}, self.blank(1))
        modes: tuple[Mode, ...] = ("score", "draw", "clamp", "detail")
        self.mappers = {mode: Rowwise(partial(self._one, mode), mode == "draw") for mode in modes}
        #: The sites whose distribution depends on no other. They are handled outside vmap.
        self.roots: dict[str, Site] = {}
        #: The observed sites whose distribution may follow a continuous site.
        self.rounded = set() if all(site.discrete for site in sites) else {*self.observed}
        #: Why plain vmap cannot run the program, if it cannot.
        self.obstacle: str | None = None
        self._only_roots = self._find_roots() and len(self.roots) == len(self.messages)
        elements = sum(
            max(message["value"].numel(), message["fn"].shape().numel())
            for message in self.messages.values()
        )
        # A program of many small sites spends its time in Python, so it takes more rows at once.
        self.chunk = max(_CHUNK * min(1 + len(self.messages) // 16, 16) // max(elements, 1), 1)

    def trace(self, wrap: Callable[[Any], Any] = lambda fn: fn) -> dict[str, dict[str, Any]]:
        """Pyro's message at each site in one plain run of ``wrap(fn)``."""
        arguments = []
        if self.context is not None:
            arguments = [self.context.layout.unpack(self.context.sample(1).values[0])]
        recorder = Recorder(self.data, self.device)
        with default_device(self.device), pyro.validation_enabled(False), recorder:
            wrap(self.fn)(*arguments)
        return recorder.messages

    def observation(self, message: Mapping[str, Any]) -> Tensor:
        """The value at an observed site."""
        name = message["name"]
        value = self.data.get(name, message["value"])
        return (
            value if isinstance(value, Tensor) else self.messages[name]["value"].new_tensor(value)
        )

    def blank(self, count: int) -> Tensor:
        """Rows of NaN, which ``run(..., mode="draw")`` fills."""
        shape = (count, self.layout.width)
        return torch.full(shape, torch.nan, dtype=self.layout.dtype, device=self.device)

    def sample(self, count: int, context: Tensor | None = None) -> Run:
        return self.run(self.blank(count), context, "draw")

    def run(self, values: Tensor, context: Tensor | None = None, mode: Mode = "score") -> Run:
        """Score ``values``, one row for each particle.

        With ``mode="draw"`` each NaN is first drawn from the prior, given the sites before it.
        With ``mode="clamp"`` each continuous value is first moved inside its support.
        """
        if not len(values) or not self.messages:
            sizes = len(self.layout), len(self.observed)
            latent, observed = (values.new_zeros(len(values), size).double() for size in sizes)
            return Run(values, latent, observed, {}, {})
        inputs = [values] if context is None or self.context is None else [values, context]
        with default_device(self.device), pyro.validation_enabled(False):
            if len(values) <= self.chunk:
                return Run(*self._pass(mode, *inputs))
            return Run(*self.by_chunks(partial(self._pass, mode), *inputs))

    def by_chunks(self, fn: Callable[..., Any], *inputs: Tensor) -> Any:
        """``fn`` of the rows, a chunk at a time. Its results go straight into their place: small
        ones that were kept between the large temporaries would stop the heap from reusing those."""
        count, whole = len(inputs[0]), None
        for start in range(0, count, self.chunk):
            rows = slice(start, start + self.chunk)
            part = fn(*(each[rows] for each in inputs))
            if whole is None:
                whole = map_leaves(lambda x: x.new_empty(count, *x.shape[1:]), part)
            map_leaves(lambda into, x, rows=rows: into.__setitem__(rows, x), whole, part)
        return whole

    def collect(self, read: Reader, values: Tensor) -> dict[str, Any]:
        """By site, what ``read`` makes of its finished message in each row, unless that is None."""

        def one(row: Tensor) -> tuple[Tensor, dict[str, Any]]:
            collector = _Collector(read)
            self._one("score", row, wrap=collector)
            return row[:0], {name: collector.found[name] for name in sorted(collector.found)}

        with default_device(self.device), pyro.validation_enabled(False):
            return self.by_chunks(Rowwise(one), values)[1]

    def _pass(self, mode: Mode, values: Tensor, *context: Tensor) -> tuple[Any, ...]:
        count, scores, changed, valid = len(values), {}, {}, {}
        self.blanks = values.isnan().any(0).tolist() if mode == "draw" else []
        for name, site in self.roots.items():
            value = values[:, site.columns].reshape(count, *site.example.shape)
            if any(self.blanks[site.columns]):
                drawn = site.fn.sample((count,)).to(value.dtype)
                value = changed[name] = torch.where(value.isnan(), drawn, value)
            elif mode == "clamp" and not site.discrete:
                value = changed[name] = _clamp(value, site, site.fn)
            value = value.to(site.example.dtype)
            scores[name], valid[name] = log_density(site.fn, value, site.example, False)
        recorded = {}
        if not self._only_roots:
            rows = self.layout.pack(valid, values) if valid else values
            filled, others, recorded = self.mappers[mode](rows.contiguous(), *context)
            scores |= others
            if mode in ("draw", "clamp"):
                changed |= {
                    s.name: filled[:, s.columns] for s in self.layout if s.name not in valid
                }

        def totals(names: list[str]) -> Tensor:
            if not names:
                return values.new_zeros(count, 0, dtype=torch.float64)
            return torch.stack([_total(scores[name]) for name in names], 1)

        values = self.layout.pack(changed, values) if changed else values
        details = scores if mode == "detail" else {}
        return values, totals(self.layout.names), totals(self.observed), recorded, details

    def _find_roots(self) -> bool:
        """Fill ``roots``, and say whether the program ran to its end."""
        layout, rounded, observation, roots = self.layout, self.rounded, self.observation, {}

        class Watcher(Messenger):
            def _pyro_sample(self, message: dict[str, Any]) -> None:
                if (name := message["name"]) in layout:
                    score = log_density(message["fn"], layout[name].example, masked=False)[0]
                    roots.update({} if is_batched(score) else {name: layout[name]})
                elif name in rounded:
                    score = log_density(message["fn"], observation(message))[0]
                    rounded.difference_update([] if is_batched(score) else [name])

        def watched(*rows: Tensor) -> Tensor:
            self._one("score", *rows, wrap=Watcher())
            return rows[0]

        # If the code branches, vmap stops there, and the sites before that are still known.
        try:
            with default_device(self.device), pyro.validation_enabled(False):
                torch.vmap(watched)(self.example, *([self.context.example] if self.context else []))
        except Exception as error:
            self.obstacle = str(error).partition(". ")[0]
        self.roots = roots
        return self.obstacle is None

    def _one(
        self, mode: Mode, row: Tensor, *context: Tensor, wrap: Callable[[Any], Any] = lambda fn: fn
    ) -> tuple[Any, ...]:
        with _Particle(self, row, mode) as particle:
            wrap(self.fn)(*([self.context.layout.unpack(*context)] if self.context else []))
        if len(particle.seen) < len(self.messages):
            raise _unstable(next(name for name in self.messages if name not in particle.seen))
        # The order of the sites may differ between paths, and the results' order must not.
        scores = {name: particle.scores[name] for name in sorted(particle.scores)}
        recorded = {name: particle.recorded[name] for name in self.deterministic}
        filled = self.layout.pack(particle.values, row) if particle.values else row
        return filled if mode in ("draw", "clamp") else (), scores, recorded


def _total(score: Tensor) -> Tensor:
    """Each row's sum, in float64. Short blocks are summed first, which spares most of the cast."""
    if score.ndim == 1:
        return score.double()
    score = score.flatten(1)
    whole = score.shape[1] // 32 * 32
    if whole < 256:
        return score.sum(1, dtype=torch.float64)
    blocks = score[:, :whole].unflatten(1, (-1, 32)).sum(2)
    return torch.cat([blocks, score[:, whole:]], 1).sum(1, dtype=torch.float64)


def _unstable(name: str) -> ProgramError:
    return ProgramError(
        f"site {name!r} is sampled in some runs and not in others. "
        "Sample it in every run, and ignore its value where it does not apply."
    )
