"""Both error rates of ``converged``, on awkward models with exact answers.

    python -m benchmarks.convergence

A run is wrong if its log evidence is over a nat off, or the mean of the problem's quantity is over
half a posterior sd off. Each seed draws new data. ``--particles`` starves the sampler, which gives
more wrong runs to count.
"""

import argparse
import time
import warnings
from collections import Counter

import torch

import inference
from benchmarks.convergence_problems import problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--particles", type=int)
    parser.add_argument("--only", default="", help="a part of the problems' names")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    tally: Counter[tuple[bool, bool]] = Counter()
    print("| Problem | Nats off | Sds off | Seconds | Verdict |\n|---|--:|--:|--:|---|")
    for seed in options.seeds:
        for problem in (each for each in problems(seed) if options.only in each.name):
            start = time.process_time()
            found = inference.smc(
                problem.model, problem.data, particles=options.particles, seed=seed
            )
            values = problem.quantity(found.values).double().where(found.weights > 0, 0.0)
            nats = found.log_evidence - problem.log_evidence
            sds = (float((found.weights * values).sum()) - problem.mean) / problem.sd
            right = abs(nats) <= 1 and abs(sds) <= 0.5
            tally[right, found.converged] += 1
            verdict = "; ".join(["right" if right else "WRONG", *found.doubts[:1]])
            figures = f"{nats:.2f} | {sds:.2f} | {time.process_time() - start:.1f}"
            print(f"| {problem.name} | {figures} | {verdict} |", flush=True)
    print(f"{tally[False, True]} of {tally[False, True] + tally[False, False]} wrong runs pass")
    print(
        f"{tally[True, False]} of {tally[True, True] + tally[True, False]} right runs are flagged"
    )


if __name__ == "__main__":
    main()
