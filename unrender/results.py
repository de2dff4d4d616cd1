"""Reading ``scenes.json``, ours or CLEVR's, and laying it out as a table.

results.table(results.read("out/scenes.json")["scenes"])  # a pandas table of every object
"""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unrender.scoring import PLACES

if TYPE_CHECKING:
    import pandas

FORMAT = 1
MAX_BYTES = 500_000_000

Entry = Mapping[str, Any]


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's content, checked: ``"scenes"`` lists a name and the objects for each image."""
    if Path(path).stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB")
    try:
        content = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict) or not isinstance(content.get("scenes"), list):
        raise ValueError(f'{path} must be an object with a list called "scenes"')
    if content.get("format", FORMAT) != FORMAT:
        found = content["format"]
        raise ValueError(f"{path} has format {found!r}, and this version reads format {FORMAT}")
    for index, scene in enumerate(content["scenes"]):
        if fault := _fault(scene):
            raise ValueError(f"{path}, scenes[{index}]: {fault}")
    return content


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


def _fault(scene: Any) -> str | None:
    if not isinstance(scene, dict) or not isinstance(scene.get("image_filename"), str):
        return 'a scene needs an "image_filename"'
    objects = scene.get("objects")
    if not isinstance(objects, list) or not all(isinstance(each, dict) for each in objects):
        return 'a scene needs a list of "objects"'
    for index, each in enumerate(objects):
        if not _is_number(each.get("confidence", 1)):
            return f"objects[{index}] has the confidence {each['confidence']!r}, not a number"
        for key in (key for key in PLACES if key in each):
            point = each[key] if isinstance(each[key], list) else [each[key]]
            if not point or not all(map(_is_number, point)):
                return f"objects[{index}] has the {key} {each[key]!r}, not a list of numbers"
    return None


def finite(value: Any) -> Any:
    """``value`` with ``None`` for each NaN or infinity, which JSON cannot hold."""
    if isinstance(value, Mapping):
        return {key: finite(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [finite(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cells(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _cells(f"{name}_{key}", part)
    elif isinstance(value, list):
        for key, part in zip("xy" if len(value) == 2 else range(len(value)), value):
            yield from _cells(f"{name}_{key}", part)
    else:
        yield name, value


def rows(scenes: Iterable[Entry]) -> Iterator[dict[str, Any]]:
    """One flat dict for each object. A pair such as ``position`` becomes ``_x`` and ``_y``."""
    for scene in scenes:
        verdicts = {f"image_{key}": scene[key] for key in ("fits", "converged") if key in scene}
        image = {"image_filename": scene["image_filename"]}
        image |= {"image_page": scene["page"]} if "page" in scene else {}
        for each in scene["objects"]:
            cells = dict(cell for name, value in each.items() for cell in _cells(name, value))
            yield image | cells | verdicts


def table(scenes: Iterable[Entry]) -> "pandas.DataFrame":
    """:func:`rows` as a pandas table."""
    import pandas

    return pandas.DataFrame(rows(scenes))
