"""Looking ahead: the next action but one, and whole sampled futures."""

from collections.abc import Callable

import torch
from torch import Tensor

from inference.agents.reading import Passage, passages, read
from programs.agents.looks import CHANGE, Situation
from programs.agents.model import AgentModel
from programs.agents.tracks import Tracks

_BRANCHES = 4


@torch.no_grad()
def action_after_next(model: AgentModel, passage: Passage) -> Tensor:
    """``[movers, frames, actions]``: P(the action of step t + 1 | frames up to t), for an agent.

    This is the prediction to use where a simulator shows each action one frame late. It sums over
    the likeliest pairs of a goal and a first action.
    """
    joint = passage.goals[..., None] * passage.factors.policy
    weights, best = joint.flatten(2).topk(_BRANCHES)
    goal, action = best.flatten() // joint.shape[-1], best.flatten() % joint.shape[-1]
    me = passage.me[:, None, None].expand_as(best).flatten()
    frames = torch.arange(best.shape[1], device=me.device)[:, None].expand_as(best).flatten()
    view = model.view(passage.states[frames], me)
    change = view.velocity.new_zeros(*view.is_me.shape, CHANGE)
    change[view.rows, me] = model.effects.mean(view.velocity, action)
    later = model.view(model.looks.advance(view.state, change), me)
    policy = model.pursuit(later, model.effects)[0][view.rows, goal]
    return (weights[..., None] * policy.view(*best.shape, -1)).sum(2) / weights.sum(2, keepdim=True)


@torch.no_grad()
def rollouts(
    model: AgentModel,
    tracks: Tracks,
    steps: int,
    samples: int,
    walls: Callable[[Tensor], Tensor] | None = None,
) -> Situation:
    """``[samples, steps + 1, entities]``: futures drawn from the last frame of ``tracks`` on.

    Each sample draws every mover's agency and goal from their posterior, and then runs the model.
    ``walls`` gives the scenery's direction at any positions.
    """
    device = model.rate.device
    state = model.looks.situate(tracks.to(device))[-1:]
    state = state.map(lambda value: value.repeat_interleave(samples, 0))
    *_, last = None, *passages(model, tracks)
    if last is None or last.start + last.goals.shape[1] < len(tracks):
        return Situation.join([state[:, None]] * (steps + 1), 1)
    me = last.entities[last.me].repeat(samples)
    sample = torch.arange(samples, device=device).repeat_interleave(len(last.me))
    goal = last.entities[_draw(last.goals[:, -1].repeat(samples, 1))]
    is_agent = read(model, tracks).log_odds.to(device)[me].sigmoid().bernoulli().bool()
    states = [state]
    for step in range(steps):
        view = model.view(state[sample], me)
        policy, wish, switch = model.pursuit(view, model.effects)
        if step:
            goal = _draw(wish).where(switch[view.rows, goal].bernoulli().bool(), goal)
        action = _draw(policy[view.rows, goal].where(is_agent[:, None], model.habit(view)))
        change = view.velocity.new_zeros(samples, state.entities, CHANGE)
        change[sample, me] = model.effects.sample(view.velocity, action)
        state = model.looks.advance(state, change)
        if walls is not None:
            state.wall = walls(state.position)
        states.append(state)
    return Situation.join([each[:, None] for each in states], 1)


def _draw(probabilities: Tensor) -> Tensor:
    return torch.multinomial(probabilities, 1)[:, 0]
