"""The agent model for one mover, a frame at a time, as ``inference.smc`` and ``exact`` take it.

Its observations are the step numbers ``range(len(model))``. The state has ``agency``, ``goal`` and
``action``. A passive mover's goal is itself.
"""

from collections.abc import Callable, MutableMapping

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn import functional

from programs.agents.model import Factors

State = MutableMapping[str, Tensor]


class Mover:
    """
    Args:
        factors: The model's probabilities along one track: ``[steps, ...]``.
        me: The mover's own index among the entities.
        log_odds: Of agency, before any step is seen.
        temper: Maps the particles' log weights for a frame to the power that they are raised to.
    """

    max_plate_nesting = 0

    def __init__(
        self,
        factors: Factors,
        me: int,
        log_odds: Tensor,
        temper: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.factors, self.me, self.log_odds, self.temper = factors, me, log_odds, temper

    def __len__(self) -> int:
        return len(self.factors.valid)

    def init(self, state: State) -> None:
        state["agency"] = pyro.sample("agency", dist.Bernoulli(logits=self.log_odds))
        state["goal"] = torch.full_like(state["agency"], self.me, dtype=torch.long)

    def goals(self, state: State, step: int) -> Tensor:
        """``[particles, entities]``: P(goal | the last one)."""
        wish, switch = self.factors.wish[step], self.factors.switch[step, state["goal"]]
        last = functional.one_hot(state["goal"], len(wish)).to(wish)
        return torch.lerp(last, wish, (switch * state["agency"])[:, None])

    def actions(self, state: State, goal: Tensor, step: int) -> Tensor:
        """``[particles, actions]``: P(action | agency, goal)."""
        policy, habit = self.factors.policy[step, goal], self.factors.habit[step]
        return torch.where(state["agency"][:, None] > 0, policy, habit)

    def fits(self, state: State, step: int) -> Tensor:
        """``[particles, entities]``: p(goal, the step's change | state), up to a constant."""
        now = self.factors[step]
        fit = torch.where(state["agency"][:, None] > 0, now.by_goal(), now.passive().exp())
        return self.goals(state, step) * fit

    def step(self, state: State, step: int) -> None:
        if self.temper is not None:
            fit = self.fits(state, step).sum(-1).log()
            pyro.factor("tempering", (self.temper(fit) - 1) * (fit - fit.max()))
        goal = pyro.sample("goal", dist.Categorical(logits=self.goals(state, step).log()))
        action = pyro.sample("action", dist.Categorical(self.actions(state, goal, step)))
        now = self.factors[step]
        pyro.factor("change", now.likelihood[action].log() + now.offset)
        state["goal"], state["action"] = goal, action
