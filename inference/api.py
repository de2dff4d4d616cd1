"""The entry points. Each checks its arguments, and hands one of three kinds of program on.

=====================  ======================================  ==================================
Program                Observation                             Stages
=====================  ======================================  ==================================
A ``programs.Scene``   An image, or a list of them             From the guide to the posterior
A Pyro model           ``{"site": value}``, or its own obs=    From the prior or guide, likewise
``init`` and ``step``  The sequence of arguments to ``step``   One observation at a time
=====================  ======================================  ==================================
"""

import os
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch

from inference.diagnostics.posterior import Posterior
from inference.enumeration.marginals import Exact
from inference.models import sampler, sequences
from inference.models.precision import double_precision, narrowed
from inference.models.preparing import Problem
from inference.models.stepping import is_sequential
from inference.particles.loop import Plan
from inference.particles.resampling import SCHEMES
from inference.particles.tempering import checked_schedule
from inference.progress import ticking
from programs.context import Device, default_device, resolve_device, seeded
from programs.scene import Scene, unwrap

PARTICLES = 1000
MAX_PARTICLES = 20_000_000  #: over all runs
MAX_RUNS = 10_000
CALIBRATION = 0.1  #: the ICSA paper's ESS/K


def smc(
    program: Any,
    observation: Any = None,
    *,
    guide: Any = None,
    particles: int | None = None,
    runs: int | None = None,
    seed: int | None = None,
    device: Device = None,
    mask: Any = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    resampling: str = "systematic",
    schedule: Sequence[float] | None = None,
) -> Any:
    """The posterior and the evidence of a program, by sequential Monte Carlo.

    Args:
        program: A ``programs.Scene``; any Pyro model with a fixed set of sites; or an object with
            ``init(state)`` and ``step(state, y)``, as ``pyro.infer.SMCFilter`` takes.
        observation: An image or a list of images; ``{"site": value}``; or the sequence of ``y``,
            where a tuple is several arguments to ``step``.
        guide: Proposes the first particles, or each step's. The prior proposes what it leaves out.
        particles: In each run. 1,000 by default, except that a scene chooses its own number.
        runs: Independent runs, whose agreement is the main check. By default 4 for a Pyro model
            and 2 for a sequence. At most 10,000, with 20 million particles in all.
        seed: Makes the result repeatable, and leaves the global generators as they were.
        device: Where to compute. The result is on the CPU.
        mask: True where there is data: an image's pixels, or ``{"site": mask}``.
        args: For the model and its guide, or for their ``init``. So are ``kwargs``.
        resampling: "systematic", "stratified", "residual" or "multinomial".
        schedule: Increasing powers of the likelihood that end at 1, in place of steps chosen by
            ESS. The evidence is then exactly unbiased.

    Returns:
        A :class:`Posterior`, or a list of them for a list of images.
    """
    options = {} if schedule is None else {"schedule": checked_schedule(schedule)}
    common = guide, particles, runs, seed, device, mask, args, kwargs
    return _infer("smc", program, observation, *common, resampling, options)


def importance(
    program: Any,
    observation: Any = None,
    *,
    guide: Any = None,
    particles: int | None = None,
    runs: int | None = None,
    seed: int | None = None,
    device: Device = None,
    mask: Any = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    resampling: str = "systematic",
    calibrate: bool | float = False,
) -> Any:
    """Importance sampling: weighted draws from the guide or the prior, with no moves.

    Args:
        calibrate: Widen the likelihood until ESS/K is this fraction, or 0.1 for ``True``. The
            weights are then tempered, and ``posterior.calibration`` says how. The evidence stays
            that of the true likelihood.

    The other arguments are those of :func:`smc`.
    """
    options: dict[str, Any] = {}
    if calibrate is not False and calibrate is not None:
        fraction = CALIBRATION if calibrate is True else calibrate
        if not isinstance(fraction, Real) or not 0 < fraction < 1:
            raise ValueError(f"calibrate must be True or between 0 and 1, not {calibrate!r}")
        options["calibrate"] = float(fraction)
    common = guide, particles, runs, seed, device, mask, args, kwargs
    result = _infer("importance", program, observation, *common, resampling, options)
    calibrations = [each.calibration for each in (result if isinstance(result, list) else [result])]
    if missed := [each for each in calibrations if each is not None and not each.reached]:
        share = f"for {len(missed)} of the images, " if len(calibrations) > 1 else ""
        warnings.warn(f"{share}{missed[0]}", stacklevel=2)
    return result


def score_resample(
    program: Scene,
    observation: Any = None,
    *,
    guide: Any = None,
    particles: int | None = None,
    runs: int | None = None,
    seed: int | None = None,
    device: Device = None,
    mask: Any = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    resampling: str = "systematic",
    align: Any = None,
) -> Any:
    """The ICSA paper's sampler for scenes, which scores and resamples one object at a time.

    Args:
        align: How the guide's proposals are matched across particles.

    The other arguments are those of :func:`smc`.
    """
    if not unwrap(program):
        raise ValueError("score_resample takes a programs.Scene; use inference.smc for any other")
    options = {} if align is None else {"align": align}
    common = guide, particles, runs, seed, device, mask, args, kwargs
    return _infer("score_resample", program, observation, *common, resampling, options)


def fit(
    scene: Scene,
    images: Any,
    *,
    seed: int | None = None,
    mask: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Scene:
    """A new scene, whose ``params`` best explain the images, with their standard ``errors``.

    Args:
        images: One image, a stack, or a sequence of images. It reads up to 16 of them, and fits
            about 600 objects or a megapixel.
        mask: True where there is data; or a list, with a mask for each image.
        checkpoint: A file in which progress is kept, and from which the same call resumes.
    """
    from inference.learning import fitting  # this imports numba

    if not isinstance(scene, Scene):
        raise ValueError("fit takes a programs.Scene; use inference.svi for any other program")
    if seed is not None:
        seed = whole_number("seed", seed, 0, 2**64 - 1)
    return fitting.fit(scene, images, seed, mask, checkpoint)


def exact(
    program: Any,
    observation: Any = None,
    *,
    device: Device = None,
    mask: Any = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Exact:
    """The exact evidence and marginals of a model whose latent sites take finitely many values.

    The program is a Pyro model, or a chain with ``init`` and ``step``; the arguments are those of
    :func:`smc`. It is refused if a table would have more than 2^24 entries.
    """
    from inference.enumeration import chains, elimination  # these set funsor's backend

    args, kwargs = checked_call(program, args, kwargs)
    if unwrap(program):
        raise ValueError("a Scene cannot be summed out exactly; use inference.smc")
    where = resolve_device(device)
    args, kwargs = moved(args, kwargs, where)
    with torch.no_grad(), default_device(where), ticking(None, "exact"):
        if not is_sequential(program):
            problem = Problem.of(program, observation, None, where, args, kwargs, mask)
            with problem.running():
                return elimination.solve(problem.program)
        if mask is not None:
            raise ValueError("mask does not apply to a model with init and step")
        with double_precision():
            return chains.solve(program, observation, where, args, kwargs)


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
    return int(value)


def checked_call(
    program: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A program's own arguments, once it is known to be a program."""
    if isinstance(program, type):
        raise ValueError(f"pass an instance of the model, as in {program.__name__}()")
    if not callable(program) and not is_sequential(program):
        raise ValueError(
            "the program must be a programs.Scene, a Pyro model, or an object with init and "
            f"step methods, not {type(program).__name__}"
        )
    if not isinstance(args, tuple | list):
        raise ValueError(f"args must be a tuple, as in args=(x,), not {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise ValueError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    if unwrap(program) and (args or kwargs):
        raise ValueError("a Scene takes no args or kwargs")
    return tuple(args), dict(kwargs or {})


def moved(
    args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A program's arguments, with those that are tensors on ``device``."""

    def move(value: Any) -> Any:
        return value.to(device) if isinstance(value, torch.Tensor) else value

    return tuple(map(move, args)), {name: move(value) for name, value in kwargs.items()}


def _infer(
    method: str,
    program: Any,
    observation: Any,
    guide: Any,
    particles: int | None,
    runs: int | None,
    seed: int | None,
    device: Device,
    mask: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    resampling: str,
    options: dict[str, Any],
) -> Posterior | list[Posterior]:
    args, kwargs = checked_call(program, args, kwargs)
    if particles is not None:
        particles = whole_number("particles", particles, 1, MAX_PARTICLES)
    if runs is not None:
        runs = whole_number("runs", runs, 1, MAX_RUNS)
    if seed is not None:
        seed = whole_number("seed", seed, 0, 2**64 - 1)
    if not isinstance(resampling, str) or resampling not in SCHEMES:
        raise ValueError(f"resampling must be one of {list(SCHEMES)}, not {resampling!r}")
    sequential, where = is_sequential(program), resolve_device(device)
    usual_runs = 2 if sequential or unwrap(program) else 4
    plan = Plan(particles or PARTICLES, runs or usual_runs, where, resampling)
    if plan.total > MAX_PARTICLES:
        raise ValueError(f"particles × runs is {plan.total:,}; the most is {MAX_PARTICLES:,}")

    if unwrap(program):
        from inference.scenes.entry import infer

        settings = {"guide": guide, "particles": particles, "runs": runs, "seed": seed}
        settings |= {"device": where, "mask": mask, "resampling": resampling}
        return infer(method, program, observation, **settings, **options)

    args, kwargs = moved(args, kwargs, where)
    from_prior = guide is None or (isinstance(guide, str) and guide == "prior")
    if not from_prior and not (is_sequential if sequential else callable)(guide):
        wanted = "have init and step methods" if sequential else "be a function"
        raise ValueError(f"the guide must {wanted}, like its model; it is {guide!r}")
    grows = particles is None and method == "smc"
    if sequential:
        for name in [*options, *(["mask"] if mask is not None else [])]:
            raise ValueError(f"{name} does not apply to a model with init and step")
        guide, call = None if from_prior else guide, (args, kwargs)
        with seeded(seed, where), torch.no_grad():
            return sequences.infer(program, guide, observation, plan, call, method == "smc", grows)
    with seeded(seed, where), torch.no_grad(), ticking(None, method) as bar:
        problem = Problem.of(program, observation, guide, where, args, kwargs, mask)
        with problem.running():
            if method == "smc":
                posterior = sampler.temper(problem, plan, bar, options.get("schedule"), grows)
            else:
                posterior = sampler.weigh(problem, plan, bar, options.get("calibrate"))
        for name, value in posterior.values.items():
            posterior.values[name] = narrowed(value, posterior.weights, problem.dtype(name))
        return posterior
