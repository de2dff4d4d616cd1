"""The compact agent model. For each entity that moves::

    agency ~ Bernoulli
    for each frame:
        goal   ~ the last goal, or a fresh choice among the other entities    (if an agent)
        action ~ policy(slots, goal) if an agent, or habit(own past, contacts) if not
        change ~ dynamics(own slot, action)

Given the slots, entities are independent, and actions and goals are summed out exactly.
"""

import math
from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from programs.agents.effects import Effects
from programs.agents.looks import Looks, Situation
from programs.agents.policies import Habit, Pursuit, View
from programs.agents.tracks import Table

ACTIONS = 24
_HASTE, _LOYALTY = 0.7, 1.4
_TOLL = 0.05  # nats a step that a goal must earn before a track trains the agents' policy
_DIRECTNESS = 0.3  # and the share of its path that must bring it nearer to its goals


@dataclass
class Factors(Table):
    """The model's probabilities along some tracks. Each field is ``[tracks, steps, ...]``."""

    policy: Tensor  #: ``[goals, actions]``
    wish: Tensor  #: ``[goals]``: the distribution of a fresh choice
    switch: Tensor  #: ``[goals]``: the chance of a fresh choice just before this step
    habit: Tensor  #: ``[actions]``
    likelihood: Tensor  #: ``[actions]``: the change's density, over ``exp(offset)``; 1 if unseen
    offset: Tensor
    progress: Tensor  #: ``[goals]``: how far the step went towards each
    attendance: Tensor  #: ``[goals]``: near 1 if the step was spent at rest beside each
    length: Tensor  #: of the step
    valid: Tensor  #: whether the step was seen

    def by_goal(self) -> Tensor:
        return (self.policy * self.likelihood[..., None, :]).sum(-1)

    def passive(self) -> Tensor:
        """Each step's log density for a passive entity, less the offset."""
        return (self.habit * self.likelihood).sum(-1).log()

    def forward(
        self, belief: Tensor | None = None, haste: float = 0.0, loyalty: float = 0.0
    ) -> tuple[Tensor, ...]:
        """Filter an agent's goal.

        Returns each step's log density less the offset, the goal's distribution before each step,
        and the one after the last. Training favours rational accounts: ``haste`` is paid, in nats,
        for a step towards the goal or at it, and ``loyalty`` is charged for each fresh choice.
        """
        evidence = (
            self.by_goal() * (haste * (self.progress.clamp(-1, 1) + 2 * self.attendance)).exp()
        )
        wishes = self.wish * math.exp(-loyalty)
        belief = self.wish[:, 0] if belief is None else belief
        totals, beliefs = [], []
        for wish, switch, fit in zip(wishes.unbind(1), self.switch.unbind(1), evidence.unbind(1)):
            leaving = belief * switch
            beliefs.append(torch.addcmul(belief - leaving, leaving.sum(-1, keepdim=True), wish))
            belief = beliefs[-1] * fit
            totals.append(belief.sum(-1, keepdim=True))
            belief = belief / totals[-1]
        return torch.cat(totals, 1).log(), torch.stack(beliefs, 1), belief

    def smoothed(self, predicted: Tensor) -> Tensor:
        """The goal's distribution at each step given all of these steps."""
        evidence, later, messages = self.by_goal(), torch.ones_like(self.wish[:, 0]), []
        for step in reversed(range(predicted.shape[1])):
            messages.append(later * evidence[:, step])
            fresh = (messages[-1] * self.wish[:, step]).sum(-1, keepdim=True)
            later = torch.lerp(messages[-1], fresh, self.switch[:, step])
            later = later / later.sum(-1, keepdim=True)
        posterior = predicted * torch.stack(messages[::-1], 1)
        return posterior / posterior.sum(-1, keepdim=True)


@dataclass
class Steps:
    """Tracks as flat rows: the states before and after each step, and whose step it is."""

    before: Situation  #: ``[rows, entities]``
    after: Situation  #: ``[rows]``: only the entity itself
    me: Tensor
    layout: Tensor  #: ``[tracks, steps]``: true for as many cells as there are rows

    @classmethod
    def of(cls, states: Situation, frames: Tensor, me: Tensor, layout: Tensor) -> "Steps":
        """``frames`` is ``[tracks, steps]`` and ``me`` is ``[tracks]``."""
        me, frames = me[:, None].expand_as(layout)[layout], frames[layout]
        return cls(states[frames], states[(frames + 1).clamp(max=len(states) - 1), me], me, layout)


class AgentModel(nn.Module):
    """A Pyro model of :class:`Steps`. ``kinds`` looks are known, in frames of about ``size``."""

    experience: Tensor  #: how many steps of movers it was trained on

    def __init__(self, kinds: int, size: tuple[int, int], actions: int = ACTIONS) -> None:
        super().__init__()
        self.size = size
        self.looks, self.effects = Looks(kinds), Effects(actions)
        self.pursuit, self.habit = Pursuit(kinds, actions), Habit(actions)
        self.rate = nn.Parameter(torch.zeros(kinds + 1))
        self.register_buffer("experience", torch.zeros(()))

    def prior(self, kind: Tensor) -> Tensor:
        """The log odds that a mover with this look is an agent."""
        return 4 * (2 * self.rate[self.looks.family[kind]]).tanh()

    def view(self, state: Situation, me: Tensor) -> View:
        return View(self.looks, state, me, self.size)

    def factors(self, steps: Steps, careful: bool = True) -> Factors:
        view = self.view(steps.before, steps.me)
        policy, wish, switch = self.pursuit(view, self.effects, careful)
        change = self.looks.change(view.mine, steps.after)
        valid = view.mine.seen & steps.after.seen
        log_likelihood = self.effects.log_prob(view.velocity, change) * valid[:, None]
        offset = log_likelihood.detach().amax(-1)
        rows = Factors(
            policy,
            wish,
            torch.where(view.mine.opening[:, None], 1.0, switch),
            self.habit(view),
            (log_likelihood - offset[:, None]).exp(),
            offset,
            view.progress(change[:, None])[..., 0] * valid[:, None],
            view.contact * (valid & (change[:, :4].norm(dim=-1) < 0.3))[:, None],
            change[:, :2].norm(dim=-1) * valid,
            valid,
        )
        # A cell outside its track holds a neighbour's probabilities, and observes nothing.
        table = rows[(steps.layout.flatten().cumsum(0) - 1).clamp(min=0).view_as(steps.layout)]
        inside = steps.layout[..., None]
        table.likelihood = table.likelihood.where(inside, 1)
        table.progress, table.attendance = table.progress * inside, table.attendance * inside
        for name in ("offset", "length", "valid"):
            setattr(table, name, getattr(table, name) * steps.layout)
        return table

    def forward(self, steps: Steps, done: float = 1.0) -> None:
        """The training objective, when the fraction ``done`` of the schedule has passed.

        Habit is fitted to every track, so that it is the control for an agent: the same manner of
        moving, with no goal. An entity is then an agent if a goal predicts it better.
        """
        factors = self.factors(steps, careful=done > 0.2)
        guided = factors.forward(None, _HASTE, _LOYALTY)[0].sum(1)
        passive = factors.passive().sum(1)
        with torch.no_grad():
            increments, goals, _ = factors.forward()
            directness = (goals * factors.progress).sum((1, 2)) / (factors.length.sum(1) + 1e-3)
            excess = increments.sum(1) - passive - _TOLL * factors.valid.sum(1)
            # Until the policy has learnt, a track that heads for something is an agent's.
            trust = min(max((done - 0.2) / 0.4, 0.0), 1.0)
            hunch = 10 * (directness - directness.median().clamp(max=0.5))
            excess = trust**2 * excess + (1 - trust) * hunch - 30.0 * (directness < _DIRECTNESS)
        first = steps.layout.sum(1).cumsum(0) - steps.layout.sum(1)
        odds = self.prior(steps.before.kind[first, steps.me[first]]) * trust
        with pyro.plate("tracks", len(guided)):
            pyro.factor("control", passive + factors.offset.sum(1))
            agency = pyro.sample(
                "agency", dist.Bernoulli(logits=odds), infer={"enumerate": "parallel"}
            )
            pyro.factor("pursuit", agency * (excess * (done > 0.1) + guided - guided.detach()))
