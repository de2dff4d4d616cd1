"""``unrender evaluate``: pooled average precision, from two scene files."""

import argparse
import json
import sys
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from unrender import results, scoring
from unrender.results import Entry


def run(options: argparse.Namespace) -> None:
    ours, true_scenes = results.read(options.predicted), results.read(options.true)["scenes"]
    # An image that could not be read counts as one in which nothing was found.
    scenes = ours["scenes"] + [each | {"objects": []} for each in ours.get("errors", [])]
    if not scenes:
        raise ValueError(f"{options.predicted} has no scenes")
    predicted = [scene["objects"] for scene in scenes]
    paired = _pair(scenes, true_scenes, options.true)
    truth = [scene["objects"] for scene in paired]

    labels = scoring.label_names(predicted, truth)
    for label in () if options.exact_labels else labels:
        _check_spelling(label, {options.predicted: scenes, options.true: paired})
    in_pixels = all(_in_pixels(each) for objects in truth for each in objects)
    usual = scoring.PIXEL_THRESHOLDS if in_pixels else scoring.WORLD_THRESHOLDS
    precisions = scoring.average_precision(predicted, truth, options.thresholds or usual, labels)
    right = {
        within: sum(scoring.wholly_right(*pair, within, labels) for pair in zip(predicted, truth))
        for within in precisions
    }
    scores: dict[str, Any] = {
        "format": results.FORMAT,
        "images": len(truth),
        "images_left_out": len(true_scenes) - len(truth),
        "objects": sum(map(len, truth)),
        "labels": labels,
        "units": "pixels" if in_pixels else "world units",
        "count_right": 100 * sum(len(a) == len(b) for a, b in zip(predicted, truth)) / len(truth),
        "ap": {f"{within:g}": value for within, value in precisions.items()},
        "wholly_right": {f"{within:g}": 100 * n / len(truth) for within, n in right.items()},
    }
    if scores["images_left_out"]:
        left_out = f"{scores['images_left_out']} of the {len(true_scenes)} true scenes"
        print(f"unrender: {left_out} have no prediction, and are not scored", file=sys.stderr)
    print(json.dumps(scores) if options.json else _table(scores))


def _check_spelling(label: str, files: Mapping[Path, Sequence[Entry]]) -> None:
    """Refuse a label that is missing or spelt in two ways, either of which would score as wrong."""
    spellings: dict[str, str] = {}
    for path, scenes in files.items():
        for name, each in ((s["image_filename"], o) for s in scenes for o in s["objects"]):
            value, place = each.get(label), f"{path}, {name}"
            if value is None or value == "":
                raise ValueError(f"{place}: an object has no {label!r}")
            value = scoring.spelling(value)
            folded = unicodedata.normalize("NFKC", value).casefold().strip().removesuffix(".")
            if (first := spellings.setdefault(folded, value)) != value:
                raise ValueError(
                    f"{place}: the {label} {value!r} is spelt {first!r} elsewhere. "
                    "Correct one, or pass --exact-labels if they are different labels."
                )


def _in_pixels(true: Entry) -> bool:
    if "3d_coords" in true:
        return False
    return "position" not in true or true.get("pixel", true["position"]) == true["position"]


def _parts(scene: Entry) -> tuple[str, ...]:
    """A name's folders and file, whichever system wrote it."""
    return PureWindowsPath(scoring.spelling(scene["image_filename"])).parts


def _pair(scenes: Sequence[Entry], truth: Sequence[Entry], path: Path) -> list[Entry]:
    """Each scene's truth. Names match if they are equal, or else if one ends with the other."""
    by_file: dict[tuple[str, ...], list[Entry]] = {}
    for true in truth:
        by_file.setdefault(_parts(true)[-1:], []).append(true)
    paired = []
    for scene in scenes:
        parts = _parts(scene)
        near = by_file.get(parts[-1:], [])
        matches = [true for true in near if _parts(true) == parts] or [
            true for true in near if all(a == b for a, b in zip(_parts(true)[::-1], parts[::-1]))
        ]
        if len(matches) != 1:
            count = len(matches) or "no"
            raise ValueError(f"{path} has {count} scenes for {scene['image_filename']!r}")
        paired.append(matches[0])
    name, uses = Counter(true["image_filename"] for true in paired).most_common(1)[0]
    if uses > 1:
        raise ValueError(f"{uses} predicted scenes are for the same image, {name!r}")
    return paired


def _table(scores: dict[str, Any]) -> str:
    def line(title: str, cells: list[str]) -> str:
        return f"{title:<24}" + "".join(f"{cell:>8}" for cell in cells)

    return "\n".join([
        f"{scores['images']} images, {scores['objects']} objects; "
        f"labels: {', '.join(scores['labels']) or 'none'}",
        line(f"distance ({scores['units']})", list(scores["ap"])),
        line("AP", [f"{value:.1f}" for value in scores["ap"].values()]),
        line("scenes wholly right (%)", [f"{v:.1f}" for v in scores["wholly_right"].values()]),
        f"count right in {scores['count_right']:.1f}% of scenes",
    ])  # fmt: skip
