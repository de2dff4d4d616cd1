"""The VAD paper's evaluation, for its own parts: probe every slot and keep the best."""

from typing import Any

import numpy as np
import torch

from inference.agents.paper import PaperModel
from renderers.files.videos import Clip
from unrender.agents import probes
from unrender.agents.episodes import Demonstrations
from unrender.agents.probes import percent
from unrender.agents.worlds import FRAME_SIZE, WORLDS, splits


def score(world: str, model: PaperModel, episodes: int | None, seed: int) -> dict[str, Any]:
    """Each agent gets the slot that does best in validation; a novel one, the best in the test.

    These slots have no position, so the goal is probed as one of nine regions of the picture.
    """
    tables = {}
    for name, (variant, noise) in splits(world).items():
        played = Demonstrations(world, variant, noise=noise)
        rows = []
        for episode in played.episodes(episodes or WORLDS[world].tests, name, seed):
            slots = model.slots(Clip(name, episode["frames"]))[:-1]
            places = np.take_along_axis(episode["positions"], episode["goals"][..., None], 1)[:-1]
            regions = torch.as_tensor((places * 3 // FRAME_SIZE).clip(0, 2) @ [1, 3]).long()
            policy = model.model.policy(slots).detach().softmax(-1)
            rows.append((policy.cpu(), torch.as_tensor(episode["actions"]), slots.cpu(), regions))
        tables[name] = [torch.cat(column) for column in zip(*rows)]
    fit, scores = tables.pop("validation"), dict[str, dict[str, Any]]()
    for measure, x, y in (("action", 0, 1), ("goal", 2, 3)):
        for name, test in tables.items():
            shares = []
            for agent in range(test[y].shape[1]):
                labels = fit[y][:, min(agent, fit[y].shape[1] - 1)]  # a novel agent borrows a map
                maps = [(probes.linear(each, labels, 9), each) for each in fit[x].unbind(1)]
                slot = int(np.argmax([percent(read(each) == labels) for read, each in maps]))
                tried = [slot] if agent < fit[y].shape[1] else range(len(maps))
                hits = (maps[slot][0](test[x][:, other]) == test[y][:, agent] for other in tried)
                shares.append(max(map(percent, hits)))
            scores.setdefault(measure, {})[name] = round(float(np.mean(shares)), 1)
            scores.setdefault(f"{measure}_by_agent", {})[name] = shares
    return scores
