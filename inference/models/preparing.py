"""A user's Pyro model, with its data, masks and guide, as one vectorised program."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import compress
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from inference.models.guided import guided
from programs.context import as_tensor, seeded
from programs.densities import ProgramError, total
from programs.vectorized import Vectorized
from renderers.batching import is_batched

_COVERAGE = 256  # draws from the prior that a guide must be able to propose


class _Adapter(Messenger):
    """Applies the masks. It also makes a latent ``Delta`` deterministic, since as a site of its own
    it would reject every move of the sites that it is computed from."""

    def __init__(self, masks: dict[str, Tensor], data: Collection[str]) -> None:
        super().__init__()
        self.masks, self.data = masks, data

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        name, fn = message["name"], message["fn"]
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
    bound = partial(_Adapter(masks, observation or ())(model), *args, **kwargs)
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
