"""The result files: ``scenes.json``, CSV and COCO. Each is streamed."""

import csv
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any

import torch

from programs.batch import Scenes
from programs.scene import Scene, describe
from unrender import results
from unrender.results import Entry

_FORMULA = ("=", "+", "-", "@", "\t", "\r")  # how a cell starts that a spreadsheet would run


@dataclass
class Entries:
    """One key of each stored result. Unlike a generator, it can be gone through again."""

    stored: Iterable[Mapping[str, Any]]
    key: str

    def __iter__(self) -> Iterator[Entry]:
        return (each[self.key] for each in self.stored)


def world_of(scene: Scene, one: Scenes) -> dict[str, Any]:
    """The sites that a scene's objects share, as plain values."""
    world = scene.prior(one.world.device).world_record(one.world)
    return describe(world)[0] if world else {}


def _open(path: Path, encoding: str = "utf-8") -> IO[str]:
    return path.open("w", encoding=encoding, errors="replace", newline="")


def _write_json(path: Path, values: Mapping[str, Any], lists: Mapping[str, Iterable[Any]]) -> None:
    """One object, with a line for each item of its lists."""
    with _open(path) as file:
        file.write(json.dumps(values).removesuffix("}"))
        for name, items in lists.items():
            file.write(f",\n{json.dumps(name)}: [")
            for index, item in enumerate(items):
                file.write(("," if index else "") + "\n" + json.dumps(item, allow_nan=False))
            file.write("\n]")
        file.write("}\n")


def write_scenes(path: Path, entries: Iterable[Entry], errors: Mapping[str, str]) -> None:
    failed = [{"image_filename": name, "error": error} for name, error in errors.items()]
    lists = {"scenes": entries} | ({"errors": failed} if failed else {})
    _write_json(path, {"format": results.FORMAT}, lists)


def write_csv(path: Path, entries: Iterable[Entry]) -> None:
    def as_text(cell: Any) -> Any:
        return "'" + cell if isinstance(cell, str) and cell.startswith(_FORMULA) else cell

    # Excel reads accents as UTF-8 only after a byte order mark.
    with _open(path, "utf-8-sig") as file:
        keys = (key for row in results.rows(entries) for key in row)
        columns = list(dict.fromkeys(chain(["image_filename"], keys)))
        writer = csv.writer(file)
        writer.writerow(map(as_text, columns))
        writer.writerows([as_text(row.get(c)) for c in columns] for row in results.rows(entries))


def write_coco(path: Path, entries: Iterable[Entry], scene: Scene, names: Iterable[str]) -> None:
    """An image's id is its place among ``names``, the inputs, whichever of them have a result.

    A category is a combination of labels, and its id depends on the program alone.
    """
    ids = {name: id for id, name in enumerate(names, 1)}
    layout = scene.prior(torch.device("cpu")).each.layout
    labels = {s.name: results.finite(s.labels) for s in layout if s.labels and not s.example.ndim}
    categories: dict[int, str] = {}

    def category(each: Entry) -> int:
        number = 0
        for name, choices in labels.items():
            number = number * len(choices) + choices.index(each[name])
        categories[number + 1] = " ".join(str(each[name]) for name in labels) or "object"
        return number + 1

    def annotations() -> Iterator[dict[str, Any]]:
        for entry in entries:
            for each, (left, top, right, bottom) in zip(entry["objects"], entry["boxes"]):
                box = [left, top, right - left, bottom - top]
                place = {"bbox": box, "area": math.prod(box[2:]), "iscrowd": 0}
                kind = {"category_id": category(each), "score": each["confidence"]}
                yield {"image_id": ids[entry["image_filename"]], **kind, **place}

    def used_categories() -> Iterator[dict[str, Any]]:
        yield from ({"id": number, "name": categories[number]} for number in sorted(categories))

    def image(entry: Entry) -> dict[str, Any]:
        name, size = entry["image_filename"], {key: entry[key] for key in ("width", "height")}
        return {"id": ids[name], "file_name": name, **size}

    images = map(image, entries)
    numbered = ({"id": id, **each} for id, each in enumerate(annotations(), 1))
    info = {"description": f"objects that unrender found under the program {scene.name}"}
    lists = {"images": images, "annotations": numbered, "categories": used_categories()}
    _write_json(path, {"info": info}, lists)
