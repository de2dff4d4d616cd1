"""The options of the scene commands. Each command's module is imported only when it runs."""

import argparse
from importlib import import_module
from pathlib import Path
from typing import Any

from unrender.options import add_overwrite, add_run_options, number

MAX_SAMPLES = 1_000_000


def register(subparsers: Any) -> None:
    def add(name: str, summary: str, program: bool = True) -> argparse.ArgumentParser:
        parser = subparsers.add_parser(name, help=summary, description=summary.capitalize() + ".")
        module = f"unrender.scenes.{name}"
        parser.set_defaults(run=lambda options: import_module(module).run(options))
        if program:
            text = "spots, nuclei, shapes, clevr or file.py:name"
            parser.add_argument("program", metavar="PROGRAM", help=text)
        return parser

    count = number(int, 1)
    infer = add("infer", "find the objects in images, and write results and a report")
    infer.add_argument("images", nargs="+", type=Path, metavar="IMAGE_OR_FOLDER")
    infer.add_argument("--out", required=True, type=Path, metavar="DIR")
    infer.add_argument(
        "--guide",
        metavar="FILE",
        help="from `unrender compile`, or `prior` (default: the shipped one, if there is one)",
    )
    infer.add_argument("--particles", type=count, metavar="N", help="in each run")
    infer.add_argument("--runs", type=count, metavar="N", help="independent runs for each image")
    text = "give the log evidence for large frames too, where it may cost more than the objects"
    infer.add_argument("--evidence", action="store_true", default=None, help=text)

    text = "from `unrender fit` (default: spots and nuclei are fitted to these images first)"
    infer.add_argument("--params", type=Path, metavar="FILE", help=text)
    text = "also write a label image for each input, as masks/NAME.tif"
    infer.add_argument("--masks", action="store_true", default=None, help=text)

    fit = add("fit", "learn a program's parameters from unlabelled images")
    fit.add_argument("images", nargs="+", type=Path, metavar="IMAGE_OR_FOLDER")
    fit.add_argument("--out", required=True, type=Path, metavar="FILE")

    compile = add("compile", "train a guide on simulations of a program")
    compile.add_argument("--out", required=True, type=Path, metavar="FILE")
    compile.add_argument("--steps", type=count, metavar="N", help="(default: the program's own)")
    compile.add_argument("--backbone", choices=["cells", "sa-mesh"], default="cells")

    sample = add("sample", "draw images from a program, with their true objects")
    sample.add_argument("--count", required=True, type=number(int, 1, MAX_SAMPLES), metavar="N")
    sample.add_argument("--out", required=True, type=Path, metavar="DIR")
    sample.add_argument(
        "--noise",
        type=number(float, 0),
        default=0.0,
        metavar="SD",
        help="add Gaussian noise, where full brightness is 1 (default: none)",
    )

    text = "of the images, for a program that has no size of its own"
    sample.add_argument("--size", nargs=2, type=count, metavar=("WIDTH", "HEIGHT"), help=text)

    for parser in (infer, sample):
        text = "processes on the CPU (default: one for each core, up to 8)"
        parser.add_argument("--jobs", type=count, metavar="N", help=text)
    for parser in (infer, fit, compile, sample):
        add_run_options(parser)
        add_overwrite(parser)

    evaluate = add("evaluate", "score predicted objects against the true ones", program=False)
    evaluate.add_argument("predicted", type=Path, metavar="PREDICTED.json")
    evaluate.add_argument("true", type=Path, metavar="TRUE.json")
    evaluate.add_argument(
        "--thresholds",
        nargs="+",
        type=number(float, 0),
        metavar="D",
        help="distances (default: inf 8 4 2 1 in pixels, or inf 1 0.5 0.25 0.125 0.0625)",
    )
    text = "take labels such as 'a' and 'A' as different, and not as a slip"
    evaluate.add_argument("--exact-labels", action="store_true", help=text)
    evaluate.add_argument("--json", action="store_true", help="print the scores as JSON")
