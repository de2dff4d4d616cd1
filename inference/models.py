"""Tempered SMC and importance sampling for any Pyro model with a fixed set of sites."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from inference import engine
from inference.engine import Plan
from inference.glides import FreeSpace, Hamiltonian, Jump, Leap, Shape, Walk
from inference.guided import PRIOR, PROPOSAL, guided
from inference.kernels import Entangled, Redraw, Swarm
from inference.posterior import Calibration, Posterior
from inference.tempering import Tempering, calibrated_outcome
from programs.context import as_tensor, seeded
from programs.densities import ProgramError, total
from programs.sites import Site, elementwise_support, innermost
from programs.vectorized import Vectorized

Move = Callable[[Swarm, Tensor], tuple[Swarm, Tensor]]

_MOST_ROUNDS = 12
_COVERAGE = 256  # draws from the prior that a guide must be able to propose


class _Masks(Messenger):
    def __init__(self, masks: dict[str, Tensor]) -> None:
        super().__init__()
        self.masks = masks

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        name, shape = message["name"], message["fn"].batch_shape
        if (mask := self.masks.get(name)) is None:
            return
        if mask.shape != shape:
            raise ValueError(
                f"the mask for site {name!r} has shape {tuple(mask.shape)}, "
                f"but the site has batch shape {tuple(shape)}"
            )
        message["mask"] = mask if message["mask"] is None else mask & message["mask"]


def prepare(
    model: Callable[..., Any],
    observation: Mapping[str, Any] | None,
    guide: Callable[..., Any] | None,
    device: torch.device,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    mask: Mapping[str, Any] | None = None,
) -> Vectorized:
    """The model, with its data and guide, as one vectorised program."""
    if observation is not None and not isinstance(observation, Mapping):
        raise ValueError(
            'a Pyro model takes its observation as {"site": value}; '
            "pass the model's own arguments as args= or kwargs="
        )
    if mask is not None and not isinstance(mask, Mapping):
        raise ValueError('a Pyro model takes its mask as {"site": mask}')
    masks = {name: as_tensor(value, device) != 0 for name, value in (mask or {}).items()}
    bound = partial(_Masks(masks)(model) if masks else model, *args, **kwargs)
    program = Vectorized(bound, device, observation)
    for name in masks.keys() - program.observed:
        raise ValueError(
            f"there is a mask for {name!r}, but the observed sites are {program.observed}"
        )
    if guide is None:
        return program
    if hasattr(guide, "prototype_trace") and guide.prototype_trace is None:
        guide(*args, **kwargs)  # an autoguide builds itself on its first call
    proposing = guided(bound, partial(guide, *args, **kwargs), program.observed)
    combined = Vectorized(proposing, device, program.data)
    if set(combined.layout.names) == set(program.layout.names):
        _check_coverage(program, combined)
    return combined


def _check_coverage(model: Vectorized, guided: Vectorized) -> None:
    """No weight can make up for values that the guide never proposes."""
    with seeded(0, model.device):
        run = model.sample(_COVERAGE)
    possible = run.log_prior + total(run.log_likelihoods) > -torch.inf
    values = guided.layout.pack(model.layout.unpack(run.values), guided.blank(_COVERAGE))
    missed = (guided.run(values).log_probs[possible] == -torch.inf).any(0)
    for name in compress(guided.layout.names, missed.tolist()):
        raise ProgramError(
            f"the guide never proposes some values of {name!r} that the model allows; "
            "widen its support, or leave the site to the prior"
        )


class ModelTempering(Tempering):
    """Tunes its moves to the particles at each stage, or repeats a ``script`` of tuned moves."""

    def __init__(
        self,
        program: Vectorized,
        plan: Plan,
        schedule: Sequence[float] | None = None,
        script: list[list[Move]] | None = None,
    ) -> None:
        super().__init__(plan, 0.6, schedule)
        self.program, self.space = program, FreeSpace(program)
        self.swarm = Swarm.of(program.sample(plan.total))
        self.replaying, self.script = script is not None, script or []
        self.step, self.stride, self.jump_rate, self.smooth = 0.7, 0.5, 0.0, True
        self.redraws = []
        for site in self.space.others:
            move = Redraw(program, site, separately=site.fn.batch_shape.numel() > 1)
            self.redraws += [move, replace(move, stride=3.0)] if _is_wide(site) else [move]
        self.stuck = False

    def log_ratio(self) -> Tensor:
        return self.swarm.log_likelihood

    def resample(self, rows: Tensor) -> None:
        self.swarm = self.swarm[rows]

    def mutate(self, populations: Tensor) -> Tensor:
        rows = self.plan.rows(populations)
        self._moving, self._beta = self.swarm[rows], self.beta[rows // self.plan.particles]
        self._rates: list[Tensor] = []
        if self.replaying:
            for move in self.script[len(self.betas) - 1]:
                with suppress(Entangled):
                    self._apply(move)
        else:
            self.script.append([])
            self._tune_and_move()
        self.swarm[rows] = self._moving
        rates = torch.stack(self._rates or [torch.ones_like(self._beta)]).mean(0)
        return rates.view(len(populations), -1).mean(1)

    def _apply(self, move: Move) -> float:
        self._moving, accepted = move(self._moving, self._beta)
        self._rates.append(accepted.double().view(len(accepted), -1).mean(1))
        if not self.replaying:
            self.script[-1].append(move)
        return float(self._rates[-1].mean())

    def _tune_and_move(self) -> None:
        """Move until the particles have forgotten most of where they started."""
        start, first = self._coordinates(), self._moving.log_likelihood
        shape = Shape.fit(self.space.release(self._moving.values)) if self.space.parts else None
        for turn in range(_MOST_ROUNDS):
            if shape is not None:
                self._glide(shape, turn)
            self.redraws = [self._redraw(move) for move in self.redraws]
            memory = _correlation(start, self._coordinates())
            # The likelihood is what the next weights are made of, and is often the slowest to mix.
            fit = float(_correlation(first[:, None], self._moving.log_likelihood[:, None]))
            if memory.mean() < 0.3 and memory.max() < 0.6 and fit < 0.45:
                return
        # Particles that stay in their own modes, but mix within them, are as they should be.
        self.stuck |= bool(memory.mean() > 0.9 and fit > 0.9)

    def _coordinates(self) -> Tensor:
        values = self._moving.values
        free = [self.space.release(values)] if self.space.parts else []
        others = [values[:, site.columns] for site in self.space.others]
        return torch.cat([values[:, :0], *free, *others], 1)

    def _glide(self, shape: Shape, turn: int) -> None:
        """A jump is the cheapest move and the longest, so the rest wait until jumps fail."""
        if turn == 0 or self.jump_rate > 0.02:
            self.jump_rate = self._apply(Jump(self.space, shape))
        if self.jump_rate > 0.4 and turn < 4:
            return
        self.smooth &= not self.program.mappers["score"].loops
        if self.smooth:
            try:
                rate = self._apply(Hamiltonian(self.space, shape, self.step))
            except (RuntimeError, NotImplementedError):  # the model has no gradient
                self.smooth = False
            else:
                self.step = min(self.step * math.exp(1.5 * (rate - 0.75)), 1.3)
        # A model that steps or kinks has gradients, but they mislead.
        if not self.smooth or turn > 2:
            rate = self._apply(Walk(self.space, shape, self.stride))
            self.stride = min(self.stride * math.exp(2 * (rate - 0.3)), 2.0)
            self._apply(Leap(self.space, shape))

    def _redraw(self, move: Redraw) -> Redraw:
        """Apply the move, and return it tuned to how often it was accepted."""
        elements = move.site.fn.batch_shape.numel()
        for _ in range(min(math.ceil(1 / move.share), 32)):
            try:
                change = math.exp(self._apply(move) - 0.35)
            except Entangled:
                return self._redraw(replace(move, separately=False, share=1 / elements))
            if move.stride is not None:
                move = replace(move, stride=max(move.stride * change**2, 0.5))
            elif not move.separately:
                move = replace(move, share=min(max(move.share * change, 1 / elements), 1.0))
        return move

    def blame(self, population: int) -> str:
        run = self.program.run(self.swarm.values.view(*self.plan.shape, -1)[population])
        terms = torch.cat([run.log_probs, run.log_likelihoods], 1)
        undefined = (terms.isnan() | (terms == torch.inf)) & (total(terms) != -torch.inf)[:, None]
        faults = undefined if undefined.any() else terms == -torch.inf
        name = [*self.program.layout.names, *self.program.observed][int(faults.sum(0).argmax())]
        problem = (
            "an undefined density; check its parameters" if undefined.any() else "zero density"
        )
        return f"site {name.removesuffix(PRIOR)!r} has {problem}"

    def posterior(self, outcome: engine.Outcome) -> Posterior:
        program, layout = self.program, self.program.layout
        record = layout.unpack(self.swarm.values)
        hidden = [n for n, m in program.messages.items() if m["infer"].get("is_auxiliary")]
        values = {name: record[name] for name in record if name not in hidden}
        if program.deterministic:
            values |= program.run(self.swarm.values).recorded
        values = {k: v.cpu().unflatten(0, self.plan.shape) for k, v in values.items()}
        dims = {name: _dims(program.messages[name]) for name in values}
        history = {name: value.cpu() for name, value in self.history().items()}
        warnings = self.warnings(slice(None))
        if self.stuck:
            warnings.append("the moves could not mix the particles")
        return Posterior(values, outcome[:], history, dims, layout.labels, warnings=warnings)


def _is_wide(site: Site) -> bool:
    """Whether the site holds integers with too many values for the prior to propose well."""
    support = elementwise_support(site.fn)
    ordered = hasattr(support, "lower_bound") and site.discrete and not site.labels
    top = torch.as_tensor(getattr(support, "upper_bound", math.inf), device=site.example.device)
    return ordered and bool((top > 20).any())


def _dims(message: dict[str, Any]) -> list[str]:
    """A plate lends its name to its dimension."""
    value, event = message["value"], len(message["fn"].event_shape)
    plates = {f.dim: f for f in message["cond_indep_stack"] if f.vectorized}
    frames = [plates.get(index + event - value.ndim) for index in range(value.ndim)]
    return [f.name if f and f.size == size else "" for f, size in zip(frames, value.shape)]


def _correlation(before: Tensor, after: Tensor) -> Tensor:
    before, after = before - before.mean(0), after - after.mean(0)
    values = (before * after).sum(0) / (before.norm(dim=0) * after.norm(dim=0))
    return torch.cat([values.nan_to_num(0.0, 0.0, 0.0), values.new_zeros(1)[: not len(values)]])


def temper(program: Vectorized, plan: Plan, schedule: Sequence[float] | None) -> Posterior:
    script = None
    if schedule is not None and len(schedule) > 1:
        # Moves tuned on the particles that they move would bias the evidence, so a rehearsal
        # tunes them, and the real runs repeat its moves.
        small = replace(plan, runs=1, particles=max(plan.particles, 500))
        rehearsal = ModelTempering(program, small, schedule)
        engine.run(rehearsal, small)
        script = rehearsal.script
    stages = ModelTempering(program, plan, schedule, script)
    return stages.posterior(engine.run(stages, plan))


def weigh(program: Vectorized, plan: Plan, fraction: float | None) -> Posterior:
    stages = ModelTempering(program, plan, [1.0])
    outcome = engine.run(stages, plan)
    if fraction is None:
        return stages.posterior(outcome)
    terms = program.run(stages.swarm.values).log_likelihoods
    names = [name for name in program.observed if not name.endswith((PRIOR, PROPOSAL))]
    is_data = torch.tensor([name in names for name in program.observed], device=plan.device).bool()
    outcome, power, reached = calibrated_outcome(
        outcome, total(terms[:, ~is_data]), total(terms[:, is_data]), fraction, 1.0
    )
    posterior = stages.posterior(outcome)
    scale = _shared_scale(program, names)
    sigma = None if scale is None else scale / math.sqrt(power)
    posterior.calibration = Calibration(fraction, reached, power, sigma)
    return posterior


def _shared_scale(program: Vectorized, names: list[str]) -> float | None:
    """The one constant scale of these sites, if they are all Normal and have one."""
    traces = program.messages, program.trace()
    fns = [innermost(trace[name]["fn"], "base_dist") for trace in traces for name in names]
    if not fns or not all(isinstance(fn, dist.Normal) for fn in fns):
        return None
    scales = torch.cat([fn.scale.flatten() for fn in fns]).unique()
    return float(scales) if len(scales) == 1 else None
