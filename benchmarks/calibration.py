"""Simulation-based calibration of the scene sampler, and the false alarms of ``fits``.

    python -m benchmarks.calibration --plot ranks.png

The scenes are shapes under pixel noise of sd 2, twice the shapes' brightness, where a small shape
is at the edge of what can be seen.
"""

import argparse
import time
from typing import Any

import torch

import inference
import programs
from programs import flat_shapes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", type=int, default=500)
    parser.add_argument("--noise", type=float, default=2.0, help="0 draws and infers it per scene")
    parser.add_argument("--max-objects", type=int, default=10)
    parser.add_argument("--particles", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot")
    options = parser.parse_args()
    torch.set_num_threads(1)
    scene = flat_shapes.build(options.max_objects, programs.Gaussian(options.noise or None))
    sureness: list[float] = []

    def sampler(*arguments: Any, **settings: Any) -> list[Any]:
        posteriors = inference.smc(*arguments, **settings)
        sureness.extend(float(posterior.count_probs.max()) for posterior in posteriors)
        return posteriors

    start = time.process_time()
    settings = {"trials": options.scenes, "particles": options.particles, "seed": options.seed}
    ranks = inference.sbc(scene, sampler=sampler, **settings)
    assert ranks.fits is not None
    print(ranks)
    print(f"the likeliest count is under 90% sure in {sum(p < 0.9 for p in sureness)} scenes")
    print(f"fits is false for {int((~ranks.fits).sum())} of {options.scenes}")
    print(f"{(time.process_time() - start) / options.scenes:.2f} CPU seconds a scene")
    if options.plot:
        ranks.plot(options.plot)


if __name__ == "__main__":
    main()
