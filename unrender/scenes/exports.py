"""The result files: ``scenes.json``, CSV and COCO. Each is streamed, and replaced atomically."""

import csv
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch

from guides import storage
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


@contextmanager
def _open(path: Path, encoding: str = "utf-8") -> Iterator[IO[str]]:
    with (
        storage.atomic(path) as scratch,
        scratch.open("w", encoding=encoding, errors="replace", newline="") as file,
    ):
        yield file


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
        columns = list(next(results.rows(entries), {"image_filename": ""}))
        writer = csv.writer(file)
        writer.writerow(map(as_text, columns))
        writer.writerows([as_text(row.get(c)) for c in columns] for row in results.rows(entries))


def write_coco(path: Path, entries: Iterable[Entry], scene: Scene) -> None:
    """A category is a combination of labels, and its id depends on the program alone."""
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
        for image, entry in enumerate(entries, 1):
            for each, (left, top, right, bottom) in zip(entry["objects"], entry["boxes"]):
                box = [left, top, right - left, bottom - top]
                place = {"bbox": box, "area": math.prod(box[2:]), "iscrowd": 0}
                kind = {"category_id": category(each), "score": each["confidence"]}
                yield {"image_id": image, **kind, **place}

    def used_categories() -> Iterator[dict[str, Any]]:
        yield from ({"id": number, "name": categories[number]} for number in sorted(categories))

    images = (
        {"id": id, "file_name": e["image_filename"], "width": e["width"], "height": e["height"]}
        for id, e in enumerate(entries, 1)
    )
    numbered = ({"id": id, **each} for id, each in enumerate(annotations(), 1))
    info = {"description": f"objects that unrender found under the program {scene.name}"}
    lists = {"images": images, "annotations": numbered, "categories": used_categories()}
    _write_json(path, {"info": info}, lists)
