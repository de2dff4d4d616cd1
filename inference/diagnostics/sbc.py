"""Simulation-based calibration (Talts et al., 2018), for weighted particles.

Draw the causes from the prior and the data from the causes, and infer the causes again. If the
sampler is right, the truth is one more draw from its posterior, so its rank among the particles is
uniform. Ties, as in a count, are broken at random.

    ranks = inference.sbc(model, observe=["y"], trials=200)
    ranks.passed
    ranks.plot("ranks.png")
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy
import torch
from pyro import poutine
from pyro.distributions import Unit
from torch import Tensor

from inference import api
from inference.diagnostics.posterior import Posterior
from inference.models.preparing import prepare
from inference.models.stepping import is_sequential
from inference.progress import ticking
from inference.scenes.calibration import scene_trials
from programs.context import Device, derive_seed, resolve_device, seeded
from programs.scene import Scene

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FALSE_ALARMS = 0.01  #: at most this share of right samplers fails, over all the quantities
POINTS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98)

#: A posterior, each quantity's true value, and its value in every particle.
Trial = tuple[Posterior, dict[str, Tensor], dict[str, Tensor]]


@dataclass(repr=False, eq=False)
class Ranks:
    """The truth's rank in each trial's posterior, from 0 to 1."""

    values: dict[str, Tensor]  #: ``[trials]`` for each scalar quantity
    converged: Tensor  #: ``[trials]``
    fits: Tensor | None = None  #: for a scene, ``[trials]``: each false one is a false alarm

    @property
    def p_values(self) -> dict[str, float]:
        """For uniformity: the most surprising count of ranks below one of ``POINTS``."""
        from scipy.stats import binom

        found = {}
        for name, ranks in self.values.items():
            counts, law = (ranks.numpy()[:, None] < POINTS).sum(0), binom(len(ranks), POINTS)
            tail = min(law.cdf(counts).min(), law.sf(counts - 1).min())
            found[name] = min(float(2 * len(POINTS) * tail), 1.0)
        return found

    @property
    def failures(self) -> list[str]:
        """The quantities whose ranks are not uniform."""
        return [name for name, p in self.p_values.items() if p < FALSE_ALARMS / len(self.values)]

    @property
    def passed(self) -> bool:
        return not self.failures

    def band(self) -> tuple[numpy.ndarray, numpy.ndarray]:
        """The least and greatest share of ranks below each of ``POINTS`` that passes."""
        from scipy.stats import binom

        trials = len(self.converged)
        law, tail = binom(trials, POINTS), FALSE_ALARMS / len(self.values) / (2 * len(POINTS))
        return law.ppf(tail) / trials, law.isf(tail) / trials

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """A histogram and a cumulative view of the ranks, for the twelve least uniform."""
        from inference.diagnostics.plots import plot_ranks

        return plot_ranks(self, POINTS, path)

    def __repr__(self) -> str:
        verdict = "calibrated" if self.passed else "NOT CALIBRATED: " + ", ".join(self.failures)
        trials = len(self.converged)
        lines = [f"Ranks: {trials} trials, {int(self.converged.sum())} converged", verdict]
        worst = sorted(self.p_values.items(), key=lambda pair: pair[1])[:12]
        return "\n".join(lines + [f"{name}: p = {p:.2g}" for name, p in worst])


def sbc(
    program: Any,
    *,
    observe: Sequence[str] = (),
    trials: int = 200,
    sampler: Callable[..., Any] = api.smc,
    seed: int | None = None,
    device: Device = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    progress: bool = True,
    **options: Any,
) -> Ranks:
    """Check a sampler on a program's own simulations.

    For a Pyro model the quantities are each element of each site, and the log likelihood, which
    catches a sampler that ignores the data. For a scene they are the count, the noise, the world's
    sites, the sums of the objects' positions, and the sites of the object nearest a random point.

    Args:
        program: A Pyro model or a ``programs.Scene``.
        observe: The sites that are data, besides those with ``obs=``, which are simulated afresh.
        trials: Simulations, at most 100,000.
        sampler: Called as :func:`smc` is, with ``options`` such as ``particles`` and ``guide``.
    """
    args, kwargs = api.checked_call(program, args, kwargs)
    trials, where = api.whole_number("trials", trials, 1, 100_000), resolve_device(device)
    args, kwargs = api.moved(args, kwargs, where)
    if is_sequential(program):
        raise ValueError("sbc takes a Pyro model or a Scene, not a model with init and step")
    observe = [observe] if isinstance(observe, str) else list(observe)

    def infer(observation: Any) -> Any:
        return sampler(program, observation, device=where, args=args, kwargs=kwargs, **options)

    if isinstance(program, Scene):
        source = scene_trials(program, infer, trials, where)
    else:
        source = _model_trials(program, observe, infer, trials, where, args, kwargs)
    ranks: dict[str, list[Tensor]] = {}
    converged, fits = [], []
    with seeded(None if seed is None else derive_seed(seed, "sbc"), where), torch.no_grad():
        for posterior, truth, particles in _counted(source, trials, progress):
            for name, value in truth.items():
                ranks.setdefault(name, []).append(rank(value, particles[name], posterior.weights))
            converged.append(posterior.converged)
            fits.append(getattr(posterior, "fits", True))
    values = {}
    for name, rows in ranks.items():
        table = torch.stack(rows, -1)
        for index in numpy.ndindex(*table.shape[:-1]):
            values[f"{name}{list(index)}" if index else name] = table[index]
    flags = torch.tensor([converged, fits], device="cpu")
    return Ranks(values, flags[0], flags[1] if isinstance(program, Scene) else None)


def _counted(trials: Iterator[Trial], count: int, progress: bool) -> Iterator[Trial]:
    if not progress:
        yield from trials
        return
    with ticking(count, "sbc") as bar:
        for trial in trials:
            yield trial
            bar.update()


def rank(truth: Tensor, particles: Tensor, weights: Tensor) -> Tensor:
    """Each element's rank. It is exactly uniform for independent, equally weighted particles."""
    weights, truth = weights.flatten(), truth.cpu()
    particles = particles.cpu().reshape(len(weights), *truth.shape)
    below, tied = (
        torch.tensordot(weights, side.double(), 1)
        for side in (particles < truth, particles == truth)
    )
    own = weights.square().sum()  # the truth counts as one more effective particle
    return (below + torch.rand_like(tied) * (tied + own)) / (1 + own)


def _model_trials(
    model: Any,
    observe: list[str],
    infer: Callable[[Any], Posterior],
    trials: int,
    device: torch.device,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Iterator[Trial]:
    plain = prepare(model, None, device, args, kwargs)
    for name in set(observe) - {*plain.layout.names, *plain.observed}:
        raise ValueError(f"cannot observe {name!r}; the model's sites are {list(plain.messages)}")
    for name in plain.observed:
        message = plain.messages[name]
        if isinstance(message["fn"], Unit) or (torch.as_tensor(message["scale"]) != 1).any():
            raise ValueError(f"site {name!r} is a factor or is scaled, so it cannot be simulated")
    if not (observe := list(dict.fromkeys([*observe, *plain.observed]))):
        raise ValueError('the model has no data; name its sites, as in observe=["y"]')

    class Simulate(poutine.messenger.Messenger):
        def _pyro_sample(self, message: dict[str, Any]) -> None:
            if message["name"] in plain.observed:
                fn, shape = message["fn"], plain.messages[message["name"]]["value"].shape
                batch = torch.broadcast_shapes(shape[: len(shape) - fn.event_dim], fn.batch_shape)
                if batch + fn.event_shape != shape:
                    raise ValueError(f"site {message['name']!r} is larger than its observation")
                message["value"] = fn.expand(batch).sample()

    for _ in range(trials):
        drawn = {name: message["value"] for name, message in plain.trace(Simulate()).items()}
        data = {name: drawn[name] for name in observe}
        posterior = infer(data)
        truth = {name: value for name, value in drawn.items() if name in posterior.values}
        particles = {name: posterior.values[name].flatten(0, 1) for name in truth}
        program = prepare(model, data, device, args, kwargs)
        rows = {
            name: torch.cat([drawn[name][None], particles[name].to(device)])
            for name in program.layout.names
        }
        blank = program.blank(1 + posterior.weights.numel())
        fit = program.run(program.layout.pack(rows, blank)).log_likelihoods.sum(1)
        yield posterior, truth | {"log likelihood": fit[0]}, particles | {"log likelihood": fit[1:]}
