"""A model and a Pyro guide as one program whose prior is the guide.

The guide's sites become the latents, and the model's density over the guide's becomes part of the
likelihood. Tempering that program from its prior follows ``q^(1-b) * (prior * likelihood)^b``.
A site that the guide leaves out keeps its prior. A ``Delta``, as autoguides use for a transformed
value, is a function of the other sites, and its ``log_density`` is the Jacobian.
"""

from collections.abc import Callable, Collection
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from programs.densities import ProgramError, log_density
from programs.sites import innermost

PRIOR = " (prior)"
PROPOSAL = "(guide)"


class _Propose(Messenger):
    def __init__(self, observed: Collection[str]) -> None:
        super().__init__()
        self.observed = observed
        self.values: dict[str, Tensor] = {}
        self.auxiliary: set[str] = set()
        self.derived = False
        self.log_q: Tensor | float = 0.0

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        fn = message["fn"]
        if message["name"] in self.observed:
            raise ProgramError(f"the guide samples {message['name']!r}, which is observed")
        if not message["is_observed"] and isinstance(innermost(fn, "base_dist"), dist.Delta):
            self.derived = True
            message["value"], message["is_observed"] = fn(), True
            message["infer"] = {"_deterministic": True, "proposed": True}

    def _pyro_post_sample(self, message: dict[str, Any]) -> None:
        if site_is_subsample(message):
            return
        if message["infer"].get("proposed") or not message["is_observed"]:
            self.values[message["name"]] = message["value"]
            terms = log_density(message["fn"], message["value"], masked=False)[0]
            self.log_q = self.log_q + terms.double().sum()
            if message["infer"].get("is_auxiliary"):
                self.auxiliary.add(message["name"])


class _Replay(Messenger):
    def __init__(self, values: dict[str, Tensor]) -> None:
        super().__init__()
        self.values = values

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        name = message["name"]
        if name in self.values and not message["is_observed"]:
            value = self.values.pop(name)
            if value.shape != message["fn"].shape():
                raise ProgramError(
                    f"site {name!r} has shape {tuple(value.shape)} in the guide and "
                    f"{tuple(message['fn'].shape())} in the model"
                )
            message.update(name=name + PRIOR, value=value, is_observed=True, mask=None)


def guided(
    model: Callable[[], Any], guide: Callable[[], Any], observed: Collection[str]
) -> Callable[[], None]:
    def program() -> None:
        with _Propose(observed) as proposal:
            guide()
        with _Replay(proposal.values):
            model()
        if proposal.derived and not proposal.auxiliary:
            raise ProgramError("the guide proposes a single point (a Delta), which has no density")
        for name in proposal.values:
            if name not in proposal.auxiliary or not proposal.derived:
                raise ProgramError(f"the guide samples {name!r}, which is no latent of the model")
        pyro.factor(PROPOSAL, -torch.as_tensor(proposal.log_q))

    return program
