"""The VAD paper's table: how well do the unsupervised policy and goal predict the true ones?

Slots come from causal perception, so frame t's prediction uses frames 0 to t alone. An agent's slot
is the one nearest to it in the first frame. A linear map from latent to true actions is fitted on
familiar validation episodes, and on nothing else. The goal needs no fitting: it is right when the
likeliest goal slot lies within 4 pixels of the entity that the scripted agent is heading for.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from tqdm.auto import tqdm

from guides import storage
from guides.agents.perception import Perception
from inference.agents import paper
from inference.agents.futures import action_after_next
from inference.agents.observer import Observer
from inference.agents.reading import passages
from inference.learning.training import rank_and_size
from programs.agents.model import AgentModel
from programs.agents.tracks import MOST_ENTITIES, Table, Tracks
from programs.context import Device
from renderers.files.videos import Clip
from unrender.agents import probes, ranking
from unrender.agents.episodes import Demonstrations, Episode
from unrender.agents.probes import percent
from unrender.agents.training import model_path
from unrender.agents.worlds import FRAME_SIZE, WORLDS, splits
from unrender.inputs import digest
from unrender.journal import Journal

FORMAT = 1
_NEAR = 4.0

Case = tuple[Episode, Tracks]


def collect(
    world: str, perception: Perception, episodes: int | None, seed: int, progress: bool = False
) -> dict[str, list[Case]]:
    """Play and track fresh episodes for every split. Their seeds are never those of a recording."""
    if perception.size != FRAME_SIZE:
        raise ValueError(f"the model was not trained on {world}: its frames have another size")
    count, cases = episodes or WORLDS[world].tests, dict[str, list[Case]]()
    for name, (variant, noise) in splits(world).items():
        played = Demonstrations(world, variant, noise=noise).episodes(count, name, seed)
        for episode in tqdm(played, name, count, leave=False, disable=not progress):
            sighting = perception.see(Clip(name, episode.pop("frames")), causal=True)
            cases.setdefault(name, []).append((episode, sighting.tracks))
    return cases


@dataclass
class Rows(Table):
    """One row for each true action of each agent."""

    agent: Tensor
    action: Tensor
    previous: Tensor  #: the action before it, or -1
    shows: Tensor  #: whether it changes the picture before the episode ends
    policy: Tensor  #: the latent action's distribution, from the frames up to the choice
    late_policy: Tensor  #: from the frames up to the last one before it shows
    inverse: Tensor  #: from the frames that show it
    goal: Tensor  #: whether the likeliest goal is right
    late_goal: Tensor
    nearest: Tensor  #: whether the nearest entity that is not an agent is the goal
    slot: Tensor  #: the agent's slot, for the linear probes
    options: Tensor  #: ``[rows, entities, size]``: every slot as a goal, for the same
    correct: Tensor  #: ``[rows, entities]``: whether each is the goal


def _rows(model: AgentModel, episode: Episode, tracks: Tracks, lag: int) -> Rows:
    actions, poses = torch.as_tensor(episode["actions"]).T, torch.as_tensor(episode["poses"])
    agents, steps = actions.shape
    truth, goals = torch.as_tensor(episode["positions"]).float(), torch.as_tensor(episode["goals"])
    passage = next(passages(model, tracks, len(tracks)), None)
    if passage is None:
        raise ValueError("the model finds nothing that moves; was it trained on this world?")
    states, factors = passage.states, passage.factors
    starts = states.position[0, passage.me].where(states.present[0, passage.me, None], 1e4)
    mine = torch.cdist(truth[0, :agents].to(starts), starts).argmin(1)
    targets = truth.gather(1, goals[..., None].expand(-1, -1, 2)).transpose(0, 1).to(starts)
    correct = ((states.position - targets[:, :, None]).norm(dim=-1) < _NEAR) & states.present
    correct[:, -1] = correct[:, -2]  # a goal that was picked up has left the last frame
    hit = correct.gather(2, passage.goals[mine].argmax(-1, keepdim=True))[..., 0]
    policy = (passage.goals[..., None] * factors.policy).sum(2)[mine]
    inverse = functional.normalize(policy * factors.likelihood[mine], 1, -1)
    early = action_after_next(model, passage)[mine] if lag else policy

    me, times = passage.me[mine].repeat_interleave(steps), torch.arange(steps).repeat(agents)
    view = model.view(states[times], me)
    families = functional.one_hot(view.family, len(model.rate))
    closing = (view.direction * view.velocity[:, None]).sum(-1, keepdim=True)
    options = [view.distance[..., None] / 20, view.direction, closing, ~view.others[..., None] * 10]
    slot = [view.mine.position / 20, view.heading, view.own, families[view.rows, me]]
    spare = max(2 * MOST_ENTITIES - states.entities, 0)
    padded = functional.pad(torch.cat([*options, families], -1), (0, 0, 0, spare))
    padded[:, states.entities :, 4] = 10
    distance = torch.cdist(truth[:-1, :agents], truth[:-1, agents:]).nan_to_num(1e4)
    shows = (poses[1:] != poses[:-1]).any(-1).T & (torch.arange(steps) + lag < steps)
    now, late = slice(0, steps), slice(lag, steps + lag)
    columns = [
        torch.arange(agents)[:, None].expand_as(actions),
        actions,
        functional.pad(actions[:, :-1], (1, 0), value=-1),
        shows,
        *(early[:, now], policy[:, late], inverse[:, late], hit[:, now], hit[:, late]),
        (distance.argmin(-1) + agents == goals[:-1]).T,
    ]
    flat = [column.flatten(0, 1) for column in columns]
    correct = functional.pad(correct[:, now].flatten(0, 1), (0, spare))
    flat += [torch.cat(slot, -1), padded, correct]
    return Rows(*flat).to(torch.device("cpu"))


@torch.no_grad()
def score(world: str, model: AgentModel, cases: Mapping[str, list[Case]]) -> dict[str, Any]:
    """Percentages, as ``{measure: {split: value}}``."""
    lag, classes = WORLDS[world].lag, len(WORLDS[world].actions)
    tables = {
        name: Rows.join([_rows(model, *c, lag) for c in each]) for name, each in cases.items()
    }
    fit = tables.pop("validation")
    early, late, slot = (
        probes.linear(features, fit.action, classes)
        for features in (fit.policy, fit.late_policy, fit.slot)
    )
    inverse = probes.linear(fit.inverse[fit.shows], fit.action[fit.shows], classes)
    used = int(fit.options[..., 4].lt(10).any(0).nonzero().max()) + 1
    option = probes.linear(fit.options[:, :used], fit.correct.byte().argmax(-1), 1)
    usual = fit.action.mode().values
    scores: dict[str, dict[str, Any]] = {}
    for name, rows in tables.items():
        right = early(rows.policy) == rows.action
        counts = [
            tracks.present.sum(1).numpy() == np.isfinite(episode["positions"][..., 0]).sum(1)
            for episode, tracks in cases[name]
        ]
        hits = {
            "action": right,
            "goal": rows.goal,
            "action_after_lag": late(rows.late_policy) == rows.action,
            "goal_after_lag": rows.late_goal,
            "inverse": (inverse(rows.inverse) == rows.action)[rows.shows],
            "count": torch.as_tensor(np.concatenate(counts)),
            "action_majority": rows.action == usual,
            "action_repeat_last": rows.action == rows.previous.where(rows.previous >= 0, usual),
            "action_linear_probe": slot(rows.slot) == rows.action,
            "goal_nearest": rows.nearest,
            "goal_linear_probe": rows.correct.gather(1, option(rows.options)[:, None]),
        }
        for measure, values in hits.items():
            if lag or "lag" not in measure:
                scores.setdefault(measure, {})[name] = percent(values)
        for measure in ("action", "goal"):
            each = [percent(hits[measure][rows.agent == agent]) for agent in rows.agent.unique()]
            scores.setdefault(f"{measure}_by_agent", {})[name] = each
        scores.setdefault("steps", {})[name] = len(right)
    return scores


def ceiling(world: str, episodes: int | None, seed: int) -> dict[str, float]:
    """The action accuracy of an MLP that is trained on true states, goals and actions."""

    def labelled(variant: str, noise: float, count: int, name: str) -> tuple[Tensor, Tensor]:
        played = Demonstrations(world, variant, noise=noise, render=False)
        pairs = [(e["states"][:-1], e["actions"]) for e in played.episodes(count, name, seed)]
        states, actions = (torch.as_tensor(np.concatenate(column)) for column in zip(*pairs))
        return states.flatten(0, 1).float(), actions.flatten()

    count = episodes or WORLDS[world].tests
    states, actions = labelled("familiar", 0.0, 6 * count, "ceiling")
    predict = probes.network(
        states, actions, len(WORLDS[world].actions), max(len(states) // 12, 20)
    )
    tests = {name: labelled(*each, count, name) for name, each in list(splits(world).items())[1:]}
    return {name: percent(predict(states) == actions) for name, (states, actions) in tests.items()}


def evaluate(
    world: str,
    out: storage.PathLike | None = None,
    *,
    model: storage.PathLike | None = None,
    episodes: int | None = None,
    seed: int = 0,
    device: Device = None,
    overwrite: bool = False,
    progress: bool = False,
) -> dict[str, Any]:
    """Score a model file, by default the world's shipped one, and write ``out/scores.json``."""
    if world not in WORLDS:
        raise ValueError(f"the worlds are {', '.join(WORLDS)}, not {world!r}")
    source = model_path(model or world)
    job = {"world": world, "model": digest(source), "episodes": episodes, "seed": seed}

    def measure() -> dict[str, Any]:
        if _has_paper_parts(source):
            scores = ranking.score(world, paper.PaperModel.load(source, device), episodes, seed)
        else:
            observer = Observer.load(source, device)
            cases = collect(world, observer.perception, episodes, seed, progress)
            scores = score(world, observer.model, cases)
            scores["action_supervised"] = ceiling(world, episodes, seed)
        return {"format": FORMAT, **job, "lag": WORLDS[world].lag, **scores}

    if not out or rank_and_size()[0] > 0:
        return measure()
    settings = {"command": "agents evaluate", **job}
    with Journal(Path(out), settings, {world: world}, ["scores.json"], overwrite) as journal:
        journal.add([world], {world: (scores := measure())})
        with journal.writing("scores.json") as (scratch,):
            scratch.write_text(json.dumps(scores, indent=1) + "\n")
    return scores


def _has_paper_parts(path: Path) -> bool:
    try:
        return bool(storage.load(path, paper.KIND))
    except ValueError:
        return False


def table(scores: Mapping[str, Any]) -> str:
    """The measures as rows and the splits as columns."""
    rows = {name: each for name, each in scores.items() if isinstance(each, dict)}
    lines = [" " * 20 + "".join(f"{split:>20}" for split in rows["action"])]
    lines += [f"{n:20}" + "".join(f"{v!s:>20}" for v in row.values()) for n, row in rows.items()]
    return "\n".join(lines)
