"""The VAD paper's table: record a world, train with several seeds, and score each model.

    python -m benchmarks.agents_worlds minigrid --folder DIR

DIR gets the episodes, ``WORLD.json``, a figure of the slots, and seed 0's model, which is the one
that ``unrender agents train`` makes. Tracking has no seed, so it is done once for all.
"""

import argparse
import json
import resource
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from guides.agents.perception import Perception
from inference.agents.learning import learn
from inference.agents.observer import Observer, fit_picture
from renderers.files.videos import find_clips
from renderers.slots import layers
from unrender.agents import evaluation
from unrender.agents.episodes import Demonstrations, record
from unrender.agents.worlds import WORLDS


def draw_slots(observer, world, path):
    """A familiar and a novel frame, each beside its backdrop and its slots."""
    figure, rows = plt.subplots(2, 11, figsize=(11, 2.4), layout="constrained")
    for axes, variant in zip(rows, ("familiar", "novel")):
        frames = next(Demonstrations(world, variant).episodes(1, "figure"))["frames"]
        sighting = observer.see(frames)
        agency, tracks = observer.read(sighting).agency, sighting.tracks[2]
        slots = layers(observer.glimpses(sighting)[sighting.looks[2]], tracks.position, 80, 80)
        axes[0].imshow(frames[2]).axes.set_title(variant, fontsize=9)
        axes[1].imshow(sighting.stage.backdrop.clip(0, 1)).axes.set_title("backdrop", fontsize=9)
        for axis, index in zip(axes[2:], agency.argsort(descending=True, stable=True)):
            picture = slots[index, :3] + 0.8 * (1 - slots[index, 3:])
            axis.imshow(picture.clamp(0, 1).movedim(0, -1))
            axis.set_title(f"agency {agency[index]:.2f}", fontsize=9)
    for axis in rows.flat:
        axis.axis("off")
    figure.savefig(path, dpi=100, bbox_inches="tight")


def summary(runs):
    """Each figure's mean over the seeds, and its lowest."""
    table = {}
    for measure, splits in runs[0].items():
        for split in splits:
            values = np.array([run[measure][split] for run in runs])
            pair = {"mean": values.mean(0).round(1).tolist(), "worst": values.min(0).tolist()}
            table.setdefault(measure, {})[split] = pair
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("world", choices=list(WORLDS))
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    world, folder = options.world, options.folder
    clips = find_clips(record(world, folder / world))

    start = time.process_time()
    perception = Perception.fit(clips)
    tracks = [perception.see(clip).tracks for clip in clips]
    models, cost = [learn(tracks, perception.album(), perception.size, seed=0)], {}
    command = {"command": f"python -m benchmarks.agents_worlds {world}", "job": {"seed": 0}}
    observer = Observer(perception, fit_picture(perception, clips, 0, None), models[0], command)
    cost["training CPU seconds"] = round(time.process_time() - start)
    cost["peak MB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    observer.save(folder / f"{world}.safetensors")
    draw_slots(observer, world, folder / f"agents-slots-{world}.png")

    cases = evaluation.collect(world, perception, None, 0)
    runs = [evaluation.score(world, models[0], cases)]
    for seed in range(1, options.seeds):
        print(evaluation.table(runs[-1]), flush=True)
        model = learn(tracks, perception.album(), perception.size, seed=seed)
        runs.append(evaluation.score(world, model, cases))
    results = cost | {"action_supervised": evaluation.ceiling(world, None, 0)} | summary(runs)
    (folder / f"{world}.json").write_text(json.dumps(results))
    print(*(f"{name}: {json.dumps(value)}" for name, value in results.items()), sep="\n")


if __name__ == "__main__":
    main()
