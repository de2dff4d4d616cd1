"""The compact inverse dynamics: Bayes' rule on the forward model, which needs no network."""

import pyro
import pyro.distributions as dist

from programs.agents.chain import Mover, State


class Inverse:
    """Proposes a step's goal and action from their exact posterior, given the state before it."""

    def __init__(self, model: Mover) -> None:
        self.model = model

    def init(self, state: State) -> None:
        """Agency comes from its prior."""

    def step(self, state: State, step: int) -> None:
        goal = pyro.sample("goal", dist.Categorical(logits=self.model.fits(state, step).log()))
        joint = self.model.actions(state, goal, step) * self.model.factors.likelihood[step]
        pyro.sample("action", dist.Categorical(logits=joint.log()))
