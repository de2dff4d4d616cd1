"""Do MPE's three agents share a representation of each action? (The VAD paper's section 5.1.)

The features are the last hidden layer of the policy, averaged over the goal's posterior. Equation 6
correlates two agents' features given an action, without saying how their samples are paired. We
pair the frames in which both take that action at once. One control shuffles one side of the pairs.
The other shuffles only among frames with the same number, since such frames share the clock.
"""

import json
from itertools import combinations, permutations

import matplotlib.pyplot as plt
import torch
from _options import parse

from inference.agents.reading import passages
from unrender import agents
from unrender.agents import probes
from unrender.agents.episodes import Demonstrations
from unrender.agents.worlds import WORLDS

NAMES, AGENTS = WORLDS["mpe"].actions, range(3)


def observe(observer, episodes):
    """Features ``[frames, agents, size]`` from just before each action shows; actions; times."""
    hidden, features, actions, times = [], [], [], []
    layer = observer.model.pursuit.policy[-2]
    layer.register_forward_hook(lambda module, inputs, output: hidden.append(output))
    for episode in Demonstrations("mpe", "novel").episodes(episodes, "shared actions"):
        tracks = observer.see(episode["frames"], causal=True).tracks
        passage = next(passages(observer.model, tracks))
        if not passage.states.present[:, passage.me].all():
            continue
        starts = torch.tensor(episode["positions"][0, :3]).float()
        rows = torch.cdist(starts, passage.states.position[0, passage.me]).argmin(1)
        by_goal = hidden.pop().view(*passage.goals.shape, -1)
        features.append((passage.goals[..., None] * by_goal).sum(2)[rows, 1:].transpose(0, 1))
        actions.append(torch.tensor(episode["actions"]))
        times.append(torch.arange(len(actions[-1])))
    return torch.cat(features), torch.cat(actions), torch.cat(times)


def shared_score(features, actions, action, groups):
    """Equation 7: each feature's absolute correlation, averaged over the pairs of agents.

    Frames in one of ``groups`` are paired at random.
    """
    correlations = []
    for pair in combinations(AGENTS, 2):
        both = (actions[:, pair] == action).all(1)
        orders = ((groups[both] + torch.rand(int(both.sum())) / 2).argsort() for _ in pair)
        one, other = (features[both, agent][order] for agent, order in zip(pair, orders))
        correlations.append(torch.cosine_similarity(one - one.mean(0), other - other.mean(0), 0))
    return torch.stack(correlations).nan_to_num().abs().mean(0)


def transfer(features, actions, shuffle):
    """A linear probe's accuracy on one agent's later frames, when fitted to another's earlier."""
    half, hits = len(actions) // 2, []
    for source, target in permutations(AGENTS, 2):
        labels = actions[torch.randperm(half) if shuffle else slice(half), source]
        predict = probes.linear(features[:half, source], labels, len(NAMES))
        hits.append(predict(features[half:, target]) == actions[half:, target])
    return probes.percent(torch.cat(hits))


def draw(features, actions, results, path):
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    for offset, (name, scores) in enumerate(results["best feature's score"].items(), -1):
        left.bar(torch.arange(len(NAMES)) + offset / 4, scores.values(), 0.25, label=name)
    left.axhline(0.85, color="grey", linestyle="--", label="the paper's best")
    left.set(xticks=range(5), xticklabels=NAMES, ylim=(0, 1.2), title="Best shared action score")
    left.legend(loc="upper left", ncols=2, fontsize=8)
    standard = (features - features.mean((0, 1))) / features.std((0, 1))
    means = torch.stack([standard[actions[:, i] == a, i].mean(0) for a in range(5) for i in AGENTS])
    order = means.nan_to_num().view(5, 3, -1).mean(1).argmax(0).argsort()
    right.imshow(means[:, order], cmap="RdBu_r", vmin=-2.5, vmax=2.5, aspect="auto")
    right.set(yticks=range(1, 15, 3), yticklabels=NAMES, xlabel="feature")
    right.set_title("Mean activation, a row for each agent")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    options = parse(__doc__)
    torch.manual_seed(0)
    features, actions, times = observe(agents.load("mpe"), 6 if options.quick else 205)
    pairings = {
        "paired": torch.arange(len(times)),
        "same frame number": times,
        "shuffled": 0 * times,
    }
    results = {
        "best feature's score": {
            name: {
                label: round(float(shared_score(features, actions, action, groups).max()), 2)
                for action, label in enumerate(NAMES)
            }
            for name, groups in pairings.items()
        },
        "probe on another agent, %": transfer(features, actions, False),
        "with shuffled labels, %": transfer(features, actions, True),
    }
    print(json.dumps(results, indent=1))
    (options.out / "shared-actions.json").write_text(json.dumps(results, indent=1))
    draw(features, actions, results, options.out / "agents-shared-actions.png")
