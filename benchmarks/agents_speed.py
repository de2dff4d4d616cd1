"""The speed and memory of ``discover`` with a trained model, on one thread, as the clip grows.

    python -m benchmarks.agents_speed --folder DIR

It reads 80×80 billiards with seven entities. Each length runs in a process of its own.
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.agents_agency import save_h264
from benchmarks.agents_unseen import billiards
from unrender import agents


def measure(folder, length):
    torch.set_num_threads(1)
    model = agents.load(folder / "model.safetensors")
    agents.discover(folder / "100.mp4", model=model)  # compiled kernels load on first use
    with tempfile.TemporaryDirectory() as scratch:
        for name, out in (("results only", None), ("with the annotated clip", scratch)):
            start = time.process_time()
            assert not agents.discover(folder / f"{length}.mp4", out, model=model)["errors"]
            rate = length / (time.process_time() - start)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            print(f"{length} frames, {name}: {rate:.0f} frames a CPU second, peak {peak} MB")


def prepare(folder, lengths):
    clips = [billiards(seed)[0] for seed in range(30)]
    agents.train(clips, folder / "model.safetensors", steps=60)
    for length in (100, *lengths):
        if not (folder / f"{length}.mp4").exists():
            save_h264(folder / f"{length}.mp4", billiards(1000, length)[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--lengths", type=int, nargs="+", default=[300, 3000])
    options = parser.parse_args()
    # A child inherits its parent's peak memory, so the parent does no work.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        pool.submit(prepare, options.folder, options.lengths).result()
        for length in options.lengths:
            pool.submit(measure, options.folder, length).result()


if __name__ == "__main__":
    main()
