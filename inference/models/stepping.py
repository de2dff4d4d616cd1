"""Calling an ``init``/``step`` model, as ``pyro.infer.SMCFilter`` takes it, and weighing its sites.

Its code sees every particle at once, on the leftmost batch dimension, and keeps what it needs in
``state``. A model with plates needs dimensions to the right of that one. It may say how many as
``max_plate_nesting``; otherwise the first step is tried with more and more until it runs.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from programs.context import as_tensor
from programs.densities import ProgramError, log_density, scaled_and_masked
from programs.sites import innermost

Result = TypeVar("Result")
_DEEPEST = 4


def is_sequential(program: Any) -> bool:
    return all(callable(getattr(program, method, None)) for method in ("init", "step"))


def step_arguments(observations: Any, device: torch.device) -> Iterator[tuple[Any, ...]]:
    """The arguments of each call to ``step``. Floats and arrays become tensors."""
    if not isinstance(observations, Iterable) or isinstance(observations, str | bytes | Mapping):
        raise ValueError(
            "a model with init and step takes a sequence with one observation for each step, "
            f"not {type(observations).__name__}"
        )

    def convert(part: Any) -> Any:
        if isinstance(part, Tensor):
            return part.to(device)
        if numpy.ma.is_masked(part):
            return as_tensor(numpy.ma.filled(part.astype(float), numpy.nan), device)
        if isinstance(part, float | list | numpy.ndarray | numpy.number):
            kind = numpy.asarray(part).dtype.kind
            if kind in "fiub":
                return as_tensor(part, device) if kind == "f" else torch.tensor(part, device=device)
        return part

    if hasattr(observations, "to_numpy"):  # iterating a data frame would give its column names
        observations = observations.to_numpy()
    return (tuple(map(convert, y if type(y) is tuple else (y,))) for y in observations)


class State(dict[str, Tensor]):
    """What the model carries between steps. Each value's first dimension is the particle."""

    def __init__(self, particles: int, values: Mapping[str, Tensor] | None = None) -> None:
        super().__init__(values or {})
        self.particles = particles

    def __setitem__(self, key: str, value: Tensor) -> None:
        if not isinstance(value, Tensor) or not value.ndim or value.shape[0] != self.particles:
            raise ProgramError(
                f"state[{key!r}] must be a tensor whose first dimension is the particle; make it "
                "from a sampled value, or expand it to state.particles"
            )
        super().__setitem__(key, value)


class TooShallow(ProgramError):
    """A site has batch dimensions where the particles' should be."""


class Weigher(Messenger):
    """Samples each site for every particle, and collects the terms of ``log p - log q``."""

    def __init__(self, particles: int, nesting: int) -> None:
        super().__init__()
        self.particles, self.nesting = particles, nesting
        self.proposing = self.saw_plate = False
        self.sites = 0
        self.arguments: tuple[Any, ...] = ()
        self.proposed: dict[str, Tensor] = {}
        self.clear()

    def clear(self) -> None:
        """Forget the last step."""
        self.observed: dict[str, dict[str, Any]] = {}
        self.pointwise: dict[str, Tensor] = {}
        self.terms: list[tuple[str, Tensor]] = []

    def call(self, model: Any, guide: Any, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Run the guide's method and then the model's, on the same draws."""
        self.arguments = args
        with self:
            if guide is not None:
                self.proposing = True
                getattr(guide, method)(*args, **kwargs)
                self.proposing = False
            getattr(model, method)(*args, **kwargs)
        for name in self.proposed:
            raise ProgramError(f"the guide samples {name!r}, no latent of the model's {method}")

    def _process_message(self, message: dict[str, Any]) -> None:
        if message["type"] != "sample":
            return
        message["stop"] = True
        name, fn = message["name"], message["fn"]
        if site_is_subsample(message):
            if fn.subsample_size is not None and fn.subsample_size < fn.size:
                raise ProgramError(f"plate {name!r} subsamples; remove its subsample_size")
            self.saw_plate = True
            return
        if message["infer"].get("_deterministic"):
            return
        batch = fn.batch_shape
        batch = (1,) * (self.nesting + 1 - len(batch)) + tuple(batch)
        plated = any(f.vectorized and -f.dim > self.nesting for f in message["cond_indep_stack"])
        if plated or len(batch) > self.nesting + 1 or batch[0] not in (1, self.particles):
            raise TooShallow(
                f"site {name!r} has batch shape {tuple(fn.batch_shape)}, with no room for the "
                f"particles at dimension {-1 - self.nesting}. Use to_event, or state the number "
                "of plate dimensions as the model's max_plate_nesting."
            )
        self.sites += 1
        if message["is_observed"]:
            if self.proposing:
                raise ProgramError(f"the guide observes {name!r}; only the model may")
            value = message["value"] = self._checked(name, fn, message)
            self.observed[name] = message
            self.pointwise[name] = scaled_and_masked(log_density(fn, value)[0], message)
            self.add(name, self.pointwise[name])
        elif name in self.proposed:
            value = message["value"] = self.proposed.pop(name)
            if value.shape[1:] != (*batch[1:], *fn.event_shape):
                raise ProgramError(
                    f"site {name!r} has one shape in the guide, another in the model"
                )
            self.add(name, log_density(fn, value, masked=False)[0])
        else:
            batch = (self.particles, *batch[1:])
            fn = fn if fn.batch_shape == batch else fn.expand(batch)
            message["value"] = self.choose(name, fn)

    def _postprocess_message(self, message: dict[str, Any]) -> None:
        """Nothing to do; the inherited search for a handler is a cost at every site."""

    def choose(self, name: str, fn: Any) -> Tensor:
        """Each particle's value at a latent site."""
        if type(fn) is dist.Normal:  # torch.normal makes three more passes over the particles
            value = _noise(fn.loc)
            torch.addcmul(fn.loc, value, fn.scale, out=value)
        else:
            value = fn.sample()
        if self.proposing:
            self.proposed[name] = value
            self.add(name, -log_density(fn, value, masked=False)[0])
        return value

    def _checked(self, name: str, fn: Any, message: dict[str, Any]) -> Tensor:
        value = message["value"]
        if not isinstance(value, Tensor):
            value = torch.as_tensor(value)
        if not value.is_floating_point():
            indexes = isinstance(innermost(fn, "base_dist"), dist.Categorical)
            value = value.long() if indexes else value.to(torch.get_default_dtype())
        full = fn.batch_shape + fn.event_shape
        own = full[1:] if len(fn.batch_shape) > self.nesting else full
        fits = value.shape == own or _trimmed(value.shape) == _trimmed(own)
        if not fits and value.shape == full:  # one for each particle: the model made it
            fits = all(message["value"] is not argument for argument in self.arguments)
        if not fits and not isinstance(fn, dist.Unit):
            raise ValueError(
                f"the observation for site {name!r} has shape {tuple(value.shape)}, "
                f"but the site has shape {tuple(own)}"
            )
        return value

    def add(self, name: str, term: Tensor) -> None:
        if term.ndim <= self.nesting or term.shape[0] != self.particles:
            term = term.sum().expand(self.particles)
        elif term.ndim > 1:
            term = term.flatten(1).sum(-1)
        self.terms.append((name, term))

    def total(self) -> Tensor | None:
        """Each particle's log weight, if any site gave it one."""
        terms = [term for _, term in self.terms]
        if len(terms) < 2:
            return terms[0] if terms else None
        total = terms[0].to(torch.float64, copy=True)
        for term in terms[1:]:
            total += term
        if total.sum().isnan():  # an impossible value leaves later terms undefined
            total[(torch.stack(terms) == -torch.inf).any(0)] = -torch.inf
        return total

    def blame(self, rows: slice | Tensor) -> str:
        """Name the site that gave these particles zero or undefined weights."""
        undefined = {name: ~(term[rows] < torch.inf) for name, term in self.terms}
        impossible = {name: term[rows] == -torch.inf for name, term in self.terms}
        for name, message in self.observed.items():
            if message["value"].isnan().any() and (undefined[name] | impossible[name]).all():
                return f"the observation for site {name!r} has NaN"
        excused = torch.stack([*impossible.values()]).any(0)
        for name, faults in undefined.items():
            if (faults & ~excused).any():
                return f"site {name!r} has an undefined density; check its parameters"
        name = max(impossible, key=lambda name: int(impossible[name].sum()))
        return f"site {name!r} has zero density"


def _noise(like: Tensor) -> Tensor:
    """Standard normals drawn in float32, which is several times quicker and precise enough."""
    with torch._C.DisableTorchFunction():
        noise = torch.randn(like.shape, dtype=torch.float32, device=like.device)
        return noise.to(torch.promote_types(like.dtype, torch.get_default_dtype()))


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    while shape[:1] == (1,):
        shape = shape[1:]
    return tuple(shape)


def with_nesting(
    begin: Callable[[Weigher], Result], make: Callable[[int], Weigher], *owners: Any
) -> Result:
    """``begin(make(nesting))`` at the first nesting that works. ``owners`` forget failed tries."""
    stated = getattr(owners[0], "max_plate_nesting", None)
    if stated is not None:
        return begin(make(stated))
    attributes = [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
    errors = []
    for nesting in range(_DEEPEST + 1):
        before = [(each, dict(each)) for each in attributes]
        held = [v for each in attributes for v in each.values() if type(v) in (list, dict, set)]
        contents = [(each, copy.copy(each)) for each in held]
        weigher = make(nesting)
        try:
            return begin(weigher)
        except (RuntimeError, ValueError, IndexError) as error:
            if not weigher.saw_plate and not isinstance(error, TooShallow):
                raise
            errors.append((weigher.sites, error))
        for container, saved in [*before, *contents]:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(saved)
    # The try that came the furthest had the right nesting, and met the model's own mistake.
    raise max(errors, key=lambda pair: pair[0])[1]
