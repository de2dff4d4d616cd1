"""The exact posterior for a clip: agency, goals, actions and surprise.

A clip is read in passages of bounded length, so the working memory does not grow with it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from inference.agents.learning import movers
from programs.agents.looks import MEMORY, Situation
from programs.agents.model import AgentModel, Factors, Steps
from programs.agents.tracks import Tracks

_PASSAGE = 128
_HALF_TRUST = 2500.0  # the training steps at which log odds are halved


@dataclass
class Passage:
    """Some frames of a clip. Tensors are ``[movers, frames, ...]``; goals index ``entities``."""

    start: int
    entities: Tensor  #: the clip's index of each entity in the passage
    me: Tensor  #: the passage's index of each mover
    states: Situation
    factors: Factors
    pursued: Tensor  #: each step's log density for an agent, less ``factors.offset``
    goals: Tensor  #: an agent's goal, given the frames up to this one


@torch.no_grad()
def passages(model: AgentModel, tracks: Tracks, length: int = _PASSAGE) -> Iterator[Passage]:
    """Filter every mover's goal through the clip."""
    device = model.rate.device
    tracks = tracks.to(device)
    moving, carried = movers(model, tracks), dict[int, Tensor]()
    for start in range(0, len(tracks), length):
        lead, frames = min(start, MEMORY), min(length, len(tracks) - start)
        window, entities = tracks.window(start - lead, start + length + 1)
        states = model.looks.situate(window)[lead:]
        me = (moving[entities] & states.present[:frames].any(0)).nonzero()[:, 0]
        if not len(me):
            continue
        layout = states.present[:frames, me].T
        times = torch.arange(frames, device=device).expand_as(layout)
        steps = Steps.of(states, times, me, layout)
        steps.after.seen &= times[layout] + 1 < len(states)  # the last frame has no step after it
        factors = model.factors(steps)
        names, belief = entities[me].tolist(), factors.wish[:, 0].clone()
        for row, name in enumerate(names):
            if name in carried:
                belief[row] = carried[name][entities]
                belief[row, me[row]] += (1 - belief[row].sum()).clamp(min=0)  # its goal has gone
        pursued, goals, belief = factors.forward(belief)
        whole = belief.new_zeros(len(me), tracks.entities).index_copy_(1, entities, belief)
        carried = dict(zip(names, whole))
        yield Passage(start, entities, me, states, factors, pursued, goals)


@dataclass
class Reading:
    """What a model makes of one clip. Frame t's entries concern the step from t to t + 1."""

    log_odds: Tensor  #: ``[entities]``: the model's own, of agency; -inf for what never moves
    agency: Tensor  #: ``[entities]``: the probability to report, nearer 1/2 after little training
    actions: Tensor  #: ``[frames, entities]``: the likeliest latent action, or -1
    goals: Tensor  #: ``[frames, entities]``: the likeliest goal if it is an agent, or -1
    confidence: Tensor  #: ``[frames, entities]``: that goal's probability
    surprise: Tensor  #: ``[frames, entities]``: -log p(step | the frames before it), in nats


@torch.no_grad()
def read(model: AgentModel, tracks: Tracks) -> Reading:
    """The posterior by exact summation. Goals are smoothed within passages of 128 frames."""
    tracks = tracks.to(model.rate.device)
    actions, goals = (torch.full_like(tracks.kind, -1) for _ in range(2))
    confidence, surprise = (torch.zeros_like(tracks.radius) for _ in range(2))
    odds = model.prior((tracks.kind * tracks.opening).sum(0))
    for passage in passages(model, tracks):
        factors, who = passage.factors, passage.entities[passage.me]
        cells = slice(passage.start, passage.start + factors.valid.shape[1]), who
        passive = factors.passive()
        gains = passage.pursued - passive
        before = odds[who, None] + gains.cumsum(1) - gains
        mixed = torch.logaddexp(
            functional.logsigmoid(before) + gains, functional.logsigmoid(-before)
        )
        surprise[cells] = -((mixed + passive + factors.offset) * factors.valid).T
        odds[who] += gains.sum(1)
        smoothed = factors.smoothed(passage.goals)
        best, present = smoothed.max(-1), tracks.present[cells]
        has_goal = present & (best.indices != passage.me[:, None]).T
        goals[cells] = passage.entities[best.indices].T.where(has_goal, -1)
        confidence[cells] = best.values.T * has_goal
        pursued = ((smoothed / factors.by_goal())[..., None] * factors.policy).sum(2)
        habitual = factors.habit / passive.exp()[..., None]
        chances = (
            torch.lerp(habitual, pursued, odds[who, None, None].sigmoid()) * factors.likelihood
        )
        actions[cells] = chances.argmax(-1).where(factors.valid, -1).T
    odds = odds.where(movers(model, tracks), -torch.inf)
    results = odds, _reported(odds, model.experience), actions, goals, confidence, surprise
    return Reading(*(each.cpu() for each in results))


def _reported(log_odds: Tensor, experience: Tensor) -> Tensor:
    """Large odds mostly measure the model's own errors, and little video makes those larger."""
    trust = experience**2 / (experience**2 + _HALF_TRUST**2)
    return (trust * 4 * (log_odds.double() / 4).asinh()).sigmoid()
