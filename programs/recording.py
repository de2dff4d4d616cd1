"""One plain run of a program, which finds its sites and checks them against the observations."""

from contextlib import suppress
from typing import Any

import numpy
import torch
from pyro.distributions import ImproperUniform
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from programs.densities import ProgramError, log_density, naming, own_mask, scaled_and_masked
from programs.sites import innermost


class Recorder(Messenger):
    """Keeps each site's message. It converts ``data``, in place, to what each site takes."""

    def __init__(self, data: dict[str, Any], device: torch.device) -> None:
        super().__init__()
        self.data, self.device = data, device
        self.messages: dict[str, dict[str, Any]] = {}

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        message["stop"] = True
        name, fn = message["name"], message["fn"]
        if site_is_subsample(message):
            if fn.subsample_size is not None and fn.subsample_size < fn.size:
                raise ProgramError(f"plate {name!r} subsamples; remove its subsample_size")
            return
        if name in self.messages:
            raise ProgramError(f"site {name!r} is sampled twice; give each use its own name")
        if not isinstance(fn, torch.distributions.Distribution):
            raise ProgramError(f"site {name!r} needs a distribution from pyro.distributions")
        if message["infer"].get("_deterministic"):
            if name in self.data:
                raise ValueError(f"site {name!r} is deterministic, so it cannot be observed")
        elif name in self.data or message["is_observed"]:
            self._observe(name, fn, message)
        elif (torch.as_tensor(message["scale"]) != 1).any():
            raise ProgramError(f"latent site {name!r} is scaled; scale only observed sites")
        elif own_mask(fn) is False or isinstance(innermost(fn, "base_dist"), ImproperUniform):
            raise ProgramError(
                f"site {name!r} has a flat prior, so no evidence; give it a proper one"
            )
        elif message["value"] is None:
            with naming(name):
                message["value"] = fn.sample()
        self.messages[name] = dict(message)  # inner handlers may go on to change it

    def _observe(self, name: str, fn: Any, message: dict[str, Any]) -> None:
        own, shape = message["value"], fn.batch_shape + fn.event_shape
        example = None
        with suppress(NotImplementedError, RuntimeError, AssertionError):  # it may have no sampler
            example = fn.sample()
        value = own
        if name in self.data or not isinstance(own, Tensor):
            value = self._converted(name, self.data.get(name, own), example)
            if name in self.data or not isinstance(own, int | float):  # a number may vary by run
                self.data[name] = value
            shape = own.shape if isinstance(own, Tensor) else shape
        if getattr(fn, "duration", 1) is None and value.ndim == len(shape):  # an HMM of any length
            time = len(fn.batch_shape)
            shape = (*shape[:time], value.shape[time], *shape[time + 1 :])
        # With obs=, either side may broadcast, as in Pyro. If both do, a column has met a row.
        fits = value.shape == shape
        if own is not None and (value is own or not isinstance(own, Tensor)):
            with suppress(ValueError):  # torch's own broadcast_shapes takes a second to import
                fits = numpy.broadcast_shapes(value.shape, shape) in (value.shape, shape)
                fits |= value.numel() in (0, 1)
        if not fits:
            raise ValueError(
                f"the observation for site {name!r} has shape {tuple(value.shape)}, "
                f"but the site has shape {tuple(shape)}"
            )
        if not value.isfinite().all():
            value = self.data[name] = _filled(name, fn, message, value, example)
        # The program goes on from a valid value, so that an impossible one breaks nothing later.
        fitting = example is not None and value.shape == example.shape
        message["spare"] = example.to(value.dtype) if example is not None and fitting else None
        message["value"] = (
            log_density(fn, value, message["spare"])[1].reshape(value.shape) if fitting else value
        )
        message["is_observed"] = True

    def _converted(self, name: str, given: Any, example: Tensor | None) -> Tensor:
        """A tensor of the site's own type, since the model may go on to index with it."""
        try:
            value = given if isinstance(given, Tensor) else torch.tensor(numpy.array(given, float))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"the observation for site {name!r} is not an array of numbers"
            ) from error
        if isinstance(given, numpy.ma.MaskedArray):
            value = torch.tensor(numpy.ma.filled(given.astype(float), numpy.nan))
        value = value.to(self.device)
        dtype = torch.get_default_dtype() if example is None else example.dtype
        if not dtype.is_floating_point and (value.to(dtype) != value).any():
            return value  # NaN, or a fraction: it is masked or refused later
        keeps = isinstance(given, Tensor) and dtype.is_floating_point and value.is_floating_point()
        return value if keeps else value.to(dtype)


def _filled(
    name: str, fn: Any, message: dict[str, Any], value: Tensor, example: Tensor | None
) -> Tensor:
    """``value`` with its masked gaps filled, since NaN would reach the gradient through a mask."""
    filler = torch.ones_like(value) if example is None else example
    filled = value.where(value.isfinite(), filler).to(filler.dtype)
    before, after = (scaled_and_masked(log_density(fn, v)[0], message) for v in (value, filled))
    if not before.isclose(after.to(before.dtype), equal_nan=True).all():
        raise ValueError(
            f"the observation for site {name!r} has NaN or an infinity; mask what is missing"
        )
    return filled
