"""Times every public function and command, cold and warm, at usual and tenfold sizes.

    python -m benchmarks.everything [--only TEXT] [--device cuda] [--out FILE.json]

A function's case runs in a process of its own, which has imported the packages and called nothing:
"cold" is its first call there, and "warm" the median of later ones. A command is timed whole,
imports included: "cold" with no compiled kernels on disk, and "warm" with them. Each size is then
multiplied by ten in turn, and "growth" is that warm time over the usual one.
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.everything_cases import CASES

WARM_SECONDS = 0.3  # warm calls are repeated until they have taken this long
SLOW_SECONDS = 3.0  # a tenfold case slower than this is run once
ON_CPU_TIME = False  # set by --cpu-time
MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10  # in the units of ru_maxrss


def clock() -> float:
    if not ON_CPU_TIME:
        return time.perf_counter()
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def timed(call: Callable[[], Any]) -> float:
    start = clock()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return clock() - start


def time_function(call: Callable[[], Any], usual: bool) -> dict[str, float]:
    cold, warm = timed(call), []
    while (usual or cold < SLOW_SECONDS) and sum(warm) < WARM_SECONDS:
        warm.append(timed(call))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MEGABYTE
    return {"cold": cold, "warm": statistics.median(warm or [cold]), "memory": memory}


def time_command(words: list[str], usual: bool) -> dict[str, float]:
    def run(**environment: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            start = clock()
            command = [sys.executable, *words]
            settings = {"cwd": folder, "env": os.environ | environment, "text": True}
            done = subprocess.run(command, capture_output=True, **settings)
            if done.returncode:
                raise RuntimeError(done.stderr.strip().splitlines()[-1])
            return clock() - start

    with tempfile.TemporaryDirectory() as empty:
        cold = run(NUMBA_CACHE_DIR=empty) if usual else None
    warm = run()
    memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / MEGABYTE
    return {"cold": cold or warm, "warm": warm, "memory": memory}


def measure(name: str, sizes: dict[str, int], device: str) -> dict[str, float]:
    case = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        torch.manual_seed(0)
        job = case.prepare(device, **sizes)
        timer = time_function if callable(job) else time_command
        return timer(job, sizes == case.sizes)


def rows(name: str, device: str, tenfold: bool) -> Iterator[dict[str, Any]]:
    sizes, usual = CASES[name].sizes, None
    for grown in [None, *(sizes if tenfold else ())]:
        row: dict[str, Any] = {"case": name, "tenfold": grown}
        row["sizes"] = {key: size * (10 if key == grown else 1) for key, size in sizes.items()}
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
            try:
                row |= fresh.submit(measure, name, row["sizes"], device).result()
            except Exception as error:  # one broken case must not hide the others
                yield row | {"error": f"{type(error).__name__}: {error}"}
                return
        usual = usual or row["warm"]
        yield row | {"growth": row["warm"] / usual}


def line(row: dict[str, Any]) -> str:
    if grown := row["tenfold"]:
        title = f"  {row['sizes'][grown]:,} {grown}"
    else:
        sizes = ", ".join(f"{size:,} {key}" for key, size in row["sizes"].items())
        title = row["case"] + (f" ({sizes})" if sizes else "")
    if "error" in row:
        return f"| {title} | FAILED: {row['error']} | | | |"
    times = " | ".join(f"{row[key]:8.4f}" for key in ("cold", "warm"))
    growth = f"{row['growth']:.1f}×" if grown else ""
    return f"| {title:<72} | {times} | {growth:>6} | {row['memory']:5.0f} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="cases whose name has this text")
    parser.add_argument("--usual", action="store_true", help="leave out the tenfold sizes")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, help="also write the rows as JSON")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    options = parser.parse_args()
    global ON_CPU_TIME
    ON_CPU_TIME = options.cpu_time

    print("| Case | Cold (s) | Warm (s) | Growth | Peak MB |\n|---|--:|--:|--:|--:|")
    measured = []
    for name in CASES:
        if any(text in name for text in options.only):
            for row in rows(name, options.device, not options.usual):
                print(line(row), flush=True)
                measured.append(row)
    if options.out:
        options.out.write_text(json.dumps(measured, indent=1))
    worst = sorted(
        (row for row in measured if row.get("growth", 0) > 1), key=lambda r: -r["growth"]
    )
    for row in worst[:3]:
        print(f"\n{row['case']} grows {row['growth']:.1f}× with its {row['tenfold']}", end="")
    print()
    return int(any("error" in row for row in measured))


if __name__ == "__main__":
    sys.exit(main())
