"""The ICSA studies' figures, and their tables between the markers of docs/icsa.md."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from benchmarks import icsa_scenes as scenes
from programs.flat_shapes import SIDE, draw
from renderers import Record

THRESHOLDS = ["∞", "1", "0.5", "0.25", "0.125", "0.0625", "2 px"]
STYLES = {
    "baseline": ("#d55e00", "s"),
    "IS": ("#009e73", "o"),
    "SR, by distance": ("#cc79a7", "v"),
    "SR, by slots": ("#0072b2", "^"),
    "smc": ("#000000", "D"),
    "smc, cell guide": ("#999999", "x"),
}
Curves = dict[str, dict[int, dict[str, Any]]]


def plot(
    path: Path, curves: Curves, panels: list[int | str], across: str, log: bool = False
) -> None:
    """A panel for each threshold's AP, or for another score; a line for each method."""
    columns = min(len(panels), 4)
    rows = -(-len(panels) // columns)
    figure = Figure((2.6 * columns + 0.4, 2.3 * rows + 0.5), layout="constrained")
    titles = {"right": "scenes wholly right, %", "ms": "CPU ms for each scene"}
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        for method, points in curves.items():
            values = [p[panel] if panel in titles else p["ap"][panel] for p in points.values()]
            colour, marker = STYLES[method]
            axes.plot(list(points), values, color=colour, marker=marker, ms=4, lw=1.2, label=method)
        title = titles[panel] if isinstance(panel, str) else f"AP at {THRESHOLDS[panel]}"
        axes.set(title=title, xlabel=across, xscale="log" if log else "linear")
        axes.set_ylim(*((0, None) if panel == "ms" else (-3, 103)))
        axes.set_xticks(list(points), list(map(str, points)))
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    legend = {"loc": "outside lower center", "ncols": len(curves), "frameon": False}
    figure.legend(*axes.get_legend_handles_labels(), **legend)
    figure.savefig(path, dpi=90)


def gallery(path: Path, found: dict[str, list[list[dict[str, Any]]]]) -> None:
    cases = scenes.novel(len(found["smc"]))
    figure = Figure((1.4 * (len(found) + 1), 1.4 * len(cases) + 0.3), layout="constrained")
    grid = figure.subplots(len(cases), len(found) + 1)
    for row, case in enumerate(cases):
        pictures = {"image": case.image}
        for method, objects in found.items():
            picture = pictures[method] = Image.new("RGB", (SIDE, SIDE))
            for sites in objects[row]:
                draw(ImageDraw.Draw(picture), Record(sites))
        for axes, (title, picture) in zip(grid[row], pictures.items()):
            axes.imshow(picture)
            axes.set_axis_off()
            axes.set_title(title if row == 0 else "", fontsize=10)
    figure.savefig(path, dpi=90)


def table(header: list[str], rows: Iterable[list[Any]]) -> str:
    def line(cells: list[Any]) -> str:
        return (
            "| " + " | ".join(f"{c:.1f}" if isinstance(c, float) else str(c) for c in cells) + " |"
        )

    return "\n".join([line(header), "|---" + "|--:" * (len(header) - 1) + "|", *map(line, rows)])


def tables(results: dict[str, Any]) -> dict[str, str]:
    def scores(study: str) -> str:
        rows = ([method, *s["ap"], s["right"]] for method, s in results[study].items())
        count = results[study]["smc"]["scenes"]
        return table([f"{count} scenes", *THRESHOLDS, "Wholly right, %"], rows)

    budget, timing, cells = (
        results["budget"],
        results["timing"],
        results["crowds"]["smc, cell guide"],
    )
    return {
        "budget": table(
            ["Network", "Steps", "Batch", "CPU minutes"],
            ([n, budget["steps"], budget["batch"], s / 60] for n, s in budget["seconds"].items()),
        ),
        "final": scores("final"),
        "fresh": scores("fresh"),
        "crowds": table(
            ["Objects", *map(str, cells)],
            [
                ["Wholly right, %", *(each["right"] for each in cells.values())],
                ["CPU ms for each scene", *(round(each["ms"]) for each in cells.values())],
            ],
        ),
        "novel": table(
            ["Method", "Right count", "`fits` is false"],
            (
                [
                    method,
                    *(
                        f"{n} of {row['images']}" if n is not None else "no check"
                        for n in (row["right"], row["flagged"])
                    ),
                ]
                for method, row in results["novel"].items()
            ),
        ),
        "timing": table(
            ["Job", "CPU ms"],
            [*map(list, timing["scene"].items()), ["training, for each image", timing["training"]]],
        ),
    }


def write(docs: Path, results: dict[str, Any]) -> None:
    images = docs / "images"
    images.mkdir(parents=True, exist_ok=True)
    by_count = {m: s["by count"] for m, s in results["final"].items() if m in results["training"]}
    everything: list[int | str] = [*range(len(THRESHOLDS)), "right"]
    plot(images / "icsa-training.png", results["training"], everything, "training steps", log=True)
    plot(images / "icsa-counts.png", by_count, [0, 5, 6, "right"], "objects")
    plot(images / "icsa-particles.png", results["particles"], [0, 5, 6, "right"], "particles", True)
    plot(images / "icsa-crowds.png", results["crowds"], [0, 6, "right", "ms"], "objects")
    gallery(images / "icsa-novel.png", results["gallery"])
    page = docs / "icsa.md"
    text = page.read_text("utf-8")
    for name, content in tables(results).items():
        block = f"<!-- {name} -->\n\n{content}\n\n<!-- end -->"
        text, found = re.subn(rf"<!-- {name} -->.*?<!-- end -->", block, text, flags=re.S)
        if not found:
            raise SystemExit(f"{page} has no place marked <!-- {name} --> for its table")
    page.write_text(text, "utf-8")
