"""The files that a command was given, found in their folders and named apart."""

import hashlib
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

_CLUTTER = (".", "__MACOSX", "@eaDir")  # hidden files, and the thumbnails that systems leave


@dataclass(frozen=True)
class Input:
    name: str  #: the file's name, with as many of its folders as tell it from the other inputs
    path: Path
    page: int | None = None  #: its place in a stack, from 0

    def digest(self) -> str:
        return digest(self.path)

    def pages(self, count: int) -> list["Input"]:
        """An input for each page, if there are several."""
        if count == 1:
            return [self]
        return [Input(f"{self.name}[{page}]", self.path, page) for page in range(count)]


def digest(path: Path) -> str:
    """A fingerprint of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def find(
    paths: Iterable[str | Path], suffixes: Collection[str], skip: Path | None = None
) -> list[Input]:
    """The files that ``paths`` name, and those with these suffixes in its folders, at any depth.

    A file that is named outright is kept whatever it is called, and even if it is missing, so that
    reading it reports the fault. ``skip`` is a subfolder that the command itself fills.
    """
    given = [Path(path) for path in paths]
    files: dict[Path, Path] = {}
    for path in given:
        for file in _walk(path, suffixes, skip) if path.is_dir() else [path]:
            files.setdefault(file.parent.resolve() / file.name, file)
    if not any(path.exists() for path in given):
        raise ValueError(f"there is no such file or folder: {', '.join(map(str, given))}")
    if not files:
        kinds = " ".join(sorted(suffixes))
        raise ValueError(f"found no file to read ({kinds}) in {', '.join(map(str, given))}")
    return [Input(name, file) for name, file in zip(_names(list(files)), files.values())]


def _walk(top: Path, suffixes: Collection[str], skip: Path | None) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    visited = {skip.resolve()} - {top.resolve()} if skip else set()
    for folder, folders, names in os.walk(top, onerror=refuse, followlinks=True):
        real = Path(folder).resolve()
        if real in visited or real in top.resolve().parents:  # a link that leads round in a circle
            folders.clear()
            continue
        visited.add(real)
        folders[:] = [name for name in sorted(folders) if not name.startswith(_CLUTTER)]
        for name in sorted(names):
            if not name.startswith(_CLUTTER) and name.lower().endswith(tuple(suffixes)):
                yield Path(folder, name)


def _names(files: list[Path]) -> list[str]:
    """The shortest ending of each path that no other shares."""
    names, depth = [file.name for file in files], 1
    while len(uses := Counter(names)) < len(names):
        depth += 1
        names = [
            Path(*file.parts[-depth:]).as_posix() if uses[name] > 1 else name
            for name, file in zip(names, files)
        ]
    return names
