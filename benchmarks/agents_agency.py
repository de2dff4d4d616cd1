"""Agency and tracking in an unseen world, as the clips get fewer and as they are saved differently.

    python -m benchmarks.agents_agency pond --folder DIR

Figures are for the clips that the model learnt from, as in ``unrender agents discover``, unless
they say otherwise. A mover with no track has agency 0. With few clips, several runs are pooled.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from benchmarks.agents_unseen import UNSEEN
from unrender import agents

RUNS = {300: 1, 30: 2, 3: 5, 1: 10}


def save_h264(path, frames):
    """With x264's default quality, and subsampled colour."""
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=10)
        stream.height, stream.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return path


def match(video, truth, zoom=1):
    """Each true mover's agency and share of frames within 3 px, by one track for the whole clip."""
    entities = video["entities"] if video else []
    tracks = [[place or [np.nan] * 2 for place in each["track"]] for each in entities]
    tracks = (np.reshape(tracks, (-1, len(truth), 2)) + 0.5) / zoom - 0.5
    near = (np.linalg.norm(truth.swapaxes(0, 1)[:, None] - tracks, axis=-1) <= 3).mean(-1)
    agency, tracked = np.zeros((2, truth.shape[1]))
    for mover, entity in zip(*linear_sum_assignment(-near)):
        agency[mover], tracked[mover] = entities[entity]["agency"], near[mover, entity]
    return agency, tracked


def discovered(videos, takes, model, zoom=1):
    """``[2, movers]`` over all the clips, from :func:`match`."""
    found = [(agents.discover([each], model=model)["videos"] or [None])[0] for each in videos]
    return np.hstack([match(video, take[1], zoom) for video, take in zip(found, takes)])


def figures(agency, tracked, labels):
    order = np.sign(agency[labels][:, None] - agency[~labels])
    bins = np.minimum(agency * 10, 9).astype(int)
    values = {
        "AUC": (order.mean() + 1) / 2,
        "Brier": np.square(agency - labels).mean(),
        "calibration error": abs(np.bincount(bins, agency - labels)).sum() / len(labels),
        "confident and wrong": (abs(agency - labels) > 0.9).mean(),
        "furthest from 0.5": abs(agency - 0.5)[agency > 0].max(),
        "within 3 px": tracked.mean(),
    }
    return {name: round(float(value), 3) for name, value in values.items()}


def resaved(takes, model, agency, folder):
    """The share of movers whose verdict is unchanged when 60 of the clips are saved otherwise."""
    takes = takes[:60]
    copies = {
        "H.264": ([save_h264(folder / f"{n}.mp4", take[0]) for n, take in enumerate(takes)], 1),
        "four times the size": ((take[0].repeat(4, 1).repeat(4, 2) for take in takes), 4),
    }
    for name, (videos, zoom) in copies.items():
        again, tracked = discovered(videos, takes, model, zoom)
        same = ((again > 0.5) == (agency[: len(again)] > 0.5)).mean()
        print(f"{name}: the same verdict {same:.3f}, within 3 px {tracked.mean():.3f}", flush=True)


def fresh(world, model):
    takes = [UNSEEN[world](5000 + index) for index in range(100)]
    found = discovered([take[0] for take in takes], takes, model)
    table = figures(*found, np.hstack([take[2] for take in takes]))
    print(f"100 new clips: {json.dumps(table)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("world", choices=list(UNSEEN))
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--clips", type=int, nargs="+", choices=list(RUNS), default=list(RUNS))
    options = parser.parse_args()
    folder = options.folder / options.world
    folder.mkdir(parents=True, exist_ok=True)
    for count in options.clips:
        results, labels, start = [], [], time.process_time()
        for run in range(RUNS[count]):
            takes = [UNSEEN[options.world](1000 * run + index) for index in range(count)]
            videos = [take[0] for take in takes]
            model = agents.train(videos, folder / f"{count}-{run}.safetensors", seed=run)
            results.append(discovered(videos, takes, model))
            labels += [take[2] for take in takes]
        table = figures(*np.hstack(results), np.hstack(labels))
        seconds = (time.process_time() - start) / RUNS[count]
        print(f"{count} clips, {seconds:.0f} CPU s a run: {json.dumps(table)}", flush=True)
        if count == 300:
            resaved(takes, model, results[0][0], folder)
            fresh(options.world, model)


if __name__ == "__main__":
    main()
