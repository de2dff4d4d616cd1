"""Teleological reasoning, after Gergely and Csibra and section 5.2 of the VAD paper.

The model sees only an agent that jumps an obstacle to reach a goal. With the obstacle removed, does
it expect the direct path, and does the familiar jump surprise it more than the new straight line?
"""

import json

import matplotlib.pyplot as plt
import numpy as np
import torch
from _options import parse
from PIL import Image, ImageDraw

from unrender import agents

SIDE, GROUND, RADIUS, SPEED, LEAP = 80, 62, 3.5, 3.0, 4  # a jump lasts 2 × LEAP steps


def film(seed, obstacle=True, jump=True):
    """A layout's frames, and the agent's path. It ends beside the goal."""
    random = np.random.default_rng(seed)
    steps, top = random.integers(17, 21), random.uniform(9, 14)
    over = random.integers(LEAP + 2, steps - LEAP)  # the step at which it is above the obstacle
    x = random.uniform(5, SIDE - 12 - SPEED * steps) + SPEED * np.arange(steps + 3)
    x = x if random.random() < 0.5 else SIDE - x
    height = jump * (top + 8) * np.clip(1 - ((np.arange(steps + 1) - over) / LEAP) ** 2, 0, None)
    path = np.stack([x[: steps + 1], GROUND - RADIUS - 2 - height], 1)
    frames = []
    for place in path:
        image = Image.new("RGB", (4 * SIDE, 4 * SIDE), (244, 242, 236))
        canvas = ImageDraw.Draw(image)
        canvas.rectangle([0, 4 * GROUND, 4 * SIDE, 4 * SIDE], (190, 200, 180))
        if obstacle:
            box = np.array([x[over] - 2, GROUND - 2 - top, x[over] + 2, GROUND - 2])
            canvas.rectangle((4 * box).tolist(), (50, 50, 60))
        canvas.circle((4 * x[-1], 4 * path[0, 1]), 12, (40, 160, 90))
        canvas.circle(tuple(4 * place), 4 * RADIUS, (220, 60, 50))
        frames.append(np.asarray(image.reduce(4)))
    return np.stack(frames), path - 0.5


def predict(observer, seed, obstacle):
    """Twenty futures from the second frame, the agent's paths in them, and its true path."""
    frames, path = film(seed, obstacle)
    sighting = observer.see(frames[:2], causal=True)
    agent = (sighting.tracks.position[0] - torch.tensor(path[0])).norm(dim=-1).argmin()
    futures = observer.rollouts(sighting, 1, len(path) - 2, samples=20, decode=False, seed=seed)
    return sighting, futures.positions[:, :, agent].numpy(), path


def surprise(observer, seed, obstacle, jump):
    return float(observer.read(observer.see(film(seed, obstacle, jump)[0])).surprise.sum())


def measure(observer, layouts, obstacle):
    """A path is direct if it stays within 3 pixels of the ground and ends within 6 of the goal."""
    direct, startled = [], []
    for seed in layouts:
        _, paths, truth = predict(observer, seed, obstacle)
        level = abs(paths[..., 1] - truth[0, 1]).max(1) < 3
        direct.append(level & (np.linalg.norm(paths[:, -1] - truth[-1], axis=1) < 6))
        jumped, straight = (surprise(observer, seed, obstacle, jump) for jump in (True, False))
        startled.append(jumped > straight)
    return {
        "layouts where most futures are direct": np.mean(np.mean(direct, 1) > 0.5),
        "futures that are direct": np.mean(direct),
        "layouts where the jump is the more surprising": np.mean(startled),
    }


def draw(observer, seed, path):
    figure, rows = plt.subplots(2, 5, figsize=(9, 3.2), layout="constrained")
    for axes, obstacle in zip(rows, (True, False)):
        sighting, paths, truth = predict(observer, seed, obstacle)
        decoded = observer.rollouts(sighting, 1, len(truth) - 2, seed=seed).frames[0]
        axes[0].imshow(decoded[0])
        axes[0].plot(*paths.T, color="tab:red", alpha=0.25, linewidth=1)
        axes[0].set_title("as in training" if obstacle else "obstacle removed", fontsize=9)
        for axis, step in zip(axes[1:], np.linspace(4, len(decoded) - 1, 4).astype(int)):
            axis.imshow(decoded[step])
            axis.set_title(f"predicted, +{step}", fontsize=9)
    for axis in rows.flat:
        axis.set(xlim=(0, SIDE - 1), ylim=(SIDE - 10, 20), xticks=[], yticks=[])
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    options = parse(__doc__)
    clips, layouts = (8, 2) if options.quick else (300, 100)
    videos = [film(seed)[0] for seed in range(clips)]
    observer = agents.train(videos, steps=10 if options.quick else None, progress=True)
    tests = range(10_000, 10_000 + layouts)
    names = {"obstacle removed": False, "obstacle in place (control)": True}
    results = {name: measure(observer, tests, there) for name, there in names.items()}
    print(json.dumps(results, indent=1))
    (options.out / "teleology.json").write_text(json.dumps(results, indent=1))
    draw(observer, tests[0], options.out / "agents-teleology.png")
