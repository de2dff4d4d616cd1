"""A user's Pyro model, with its data, masks and guide, as one vectorised program."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy
import pyro.distributions as dist
import torch
from pyro.poutine import block
from pyro.poutine.guide import GuideMessenger
from pyro.poutine.messenger import Messenger
from torch import Tensor

from inference.models.guided import guided
from inference.models.precision import double_precision
from programs.context import as_tensor, seeded
from programs.densities import ProgramError, own_mask, total
from programs.vectorized import Vectorized
from renderers.batching import is_batched

_COVERAGE = 256  # draws from the prior that a guide must be able to propose


class _Adapter(Messenger):
    """Applies the masks. It also makes a latent ``Delta`` deterministic, since as a site of its own
    it would reject every move of the sites that it is computed from.

    ``poutine.reparam`` sees a site before any outer handler can observe it, but first shows it to
    the "init messengers". As one of them, this undoes the reparameterisation of a site that has
    data, and keeps any other as a deterministic site.
    """

    def __init__(self, masks: dict[str, Tensor], data: Collection[str]) -> None:
        super().__init__()
        self.masks, self.data = masks, data
        self.reparameterised: dict[str, Any] = {}
        self.announced = False

    def __enter__(self) -> "_Adapter":
        self.reparameterised, self.announced = {}, False
        return super().__enter__()

    def _pyro_post_get_init_messengers(self, message: dict[str, Any]) -> None:
        self.announced = True
        message["value"].append(self)

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        name, fn = message["name"], message["fn"]
        if self.announced:
            self.announced = False
            if name in self.data or not message["is_observed"]:
                self.reparameterised.setdefault(name, fn)
            return
        if (original := self.reparameterised.pop(name, None)) is not None:
            if name in self.data:
                message.update(fn=(fn := original), value=None, is_observed=False)
            elif message["is_observed"] and own_mask(fn) is False:
                message["infer"] = {"_deterministic": True}
        if any(pending in self.data for pending in self.reparameterised):
            message["stop"] = True  # an auxiliary site of one that has data
            return
        if message["infer"].get("was_observed"):
            self._uncondition(message)
        latent = isinstance(fn, dist.Delta) and not message["is_observed"] and name not in self.data
        if latent and not is_batched(fn.log_density) and not fn.log_density.any():
            message.update(value=fn.v, is_observed=True, infer={"_deterministic": True})
        if (mask := self.masks.get(name)) is None:
            return
        shape = fn.batch_shape
        if mask.shape != shape:
            raise ValueError(
                f"the mask for site {name!r} has shape {tuple(mask.shape)}, "
                f"but the site has batch shape {tuple(shape)}"
            )
        message["mask"] = mask if message["mask"] is None else mask & message["mask"]

    @staticmethod
    def _uncondition(message: dict[str, Any]) -> None:
        """``poutine.uncondition`` also frees deterministic sites and factors, which are not data,
        and forgets the shape that the data gave to a site."""
        fn, value = message["fn"], message["infer"]["obs"]
        if message["infer"].get("_deterministic") or isinstance(fn, dist.Unit):
            message.update(value=value, is_observed=True)
        elif isinstance(value, Tensor):
            batch = value.shape[: value.ndim - fn.event_dim]
            message["fn"] = fn.expand(numpy.broadcast_shapes(fn.batch_shape, batch))


def prepare(
    model: Callable[..., Any],
    observation: Mapping[str, Any] | None,
    device: torch.device,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    mask: Mapping[str, Any] | None = None,
) -> Vectorized:
    """The model, with its data, as one vectorised program."""
    if observation is not None and not isinstance(observation, Mapping):
        raise ValueError(
            'a Pyro model takes its observation as {"site": value}; '
            "pass the model's own arguments as args= or kwargs="
        )
    if mask is not None and not isinstance(mask, Mapping):
        raise ValueError('a Pyro model takes its mask as {"site": mask}')
    masks = {name: as_tensor(value, device) != 0 for name, value in (mask or {}).items()}
    bound = partial(_Adapter(masks, observation or ())(model), *args, **kwargs)
    program = Vectorized(bound, device, observation)
    for name in masks.keys() - program.observed:
        raise ValueError(
            f"there is a mask for {name!r}, but the observed sites are {program.observed}"
        )
    return program


@dataclass(frozen=True)
class Problem:
    """A model that is ready for inference, in float64 if it can run so."""

    model: Vectorized
    program: Vectorized  #: the model with its guide, if it has one
    guided: bool  #: whether the user chose where the particles start
    dtypes: dict[str, torch.dtype]  #: each site's, as the model runs by itself
    default_dtype: torch.dtype
    precision: Callable[[], AbstractContextManager[Any]]

    @staticmethod
    def of(
        model: Callable[..., Any],
        observation: Mapping[str, Any] | None,
        guide: Any,
        device: torch.device,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        mask: Mapping[str, Any] | None,
    ) -> "Problem":
        def programs() -> tuple[Vectorized, Vectorized]:
            plain = prepare(model, observation, device, args, kwargs, mask)
            return plain, _with_guide(plain, guide, args, kwargs) if callable(guide) else plain

        # This first run also lets parameters and autoguides make themselves in their own type.
        own, dtypes = None, {}
        with suppress(RuntimeError, ValueError):
            own = programs()
            dtypes = {name: site["value"].dtype for name, site in own[1].messages.items()}
        chosen, default = guide is not None, torch.get_default_dtype()
        try:
            with double_precision():
                wide = programs()
            return Problem(*wide, chosen, dtypes, default, double_precision)
        except (RuntimeError, TypeError) as error:
            if own is None:
                raise
            warnings.warn(f"the model runs in float32, as float64 fails: {error}", stacklevel=4)
            return Problem(*own, chosen, dtypes, default, nullcontext)

    def dtype(self, name: str) -> torch.dtype:
        return self.dtypes.get(name, self.default_dtype)

    @contextmanager
    def running(self) -> Iterator[None]:
        with torch.no_grad(), self.precision():
            yield


def _with_guide(
    model: Vectorized, guide: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Vectorized:
    if hasattr(guide, "prototype_trace") and guide.prototype_trace is None:
        guide(*args, **kwargs)  # an autoguide builds itself on its first call
    if isinstance(guide, GuideMessenger):  # it runs the whole model, of which it proposes the rest
        guide = block(guide, hide_fn=lambda message: message.get("is_observed", False))
    proposing = guided(model.fn, partial(guide, *args, **kwargs), model.observed)
    combined = Vectorized(proposing, model.device, model.data)
    if set(combined.layout.names) == set(model.layout.names):
        _check_coverage(model, combined)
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
