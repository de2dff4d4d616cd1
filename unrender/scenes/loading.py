"""The PROGRAM argument: a shipped scene's name, or ``file.py:name``."""

import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import programs
from programs.scene import Scene
from unrender.inputs import digest
from unrender.journal import fingerprint

_OURS = ("renderers", "programs", "guides", "inference", "unrender")
_CACHES = (".", "__pycache__")
_modules: set[str] = set()  # the user's own, which a program imported


def _split(program: str) -> tuple[Path, str]:
    file, _, name = program.rpartition(":")
    if not file.lower().endswith(".py"):
        shipped = ", ".join(programs.SHIPPED)
        raise ValueError(f"PROGRAM must be {shipped} or file.py:name, not {program!r}")
    if not Path(file).is_file():
        raise ValueError(f"there is no such program file: {file}")
    return Path(file), name


def load(program: str) -> Scene:
    """The scene. A file is imported, so its ``if __name__ == "__main__"`` block does not run."""
    return getattr(programs, program) if program in programs.SHIPPED else _import(program)[0]


def load_afresh(program: str) -> Scene:
    """The scene as its files are now, although this process may have run a command before."""
    _import.cache_clear()
    while _modules:
        sys.modules.pop(_modules.pop(), None)
    return load(program)


def identity(program: str) -> str:
    """Text that changes when the program's file does, or one that it uses, wherever they are."""
    return program if program in programs.SHIPPED else _import(program)[1]


@cache
def _import(program: str) -> tuple[Scene, str]:
    file, name = _split(program)
    spec = importlib.util.spec_from_file_location(f"unrender_program_{file.stem}", file)
    if spec is None or spec.loader is None:
        raise ValueError(f"{file} cannot be imported")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent.resolve()))
    with _watching(file.resolve().parent) as used:
        spec.loader.exec_module(module)
    scene = getattr(module, name, None)
    if not isinstance(scene, Scene):
        scenes = [key for key, value in vars(module).items() if isinstance(value, Scene)]
        found = f"its scenes are: {', '.join(scenes)}" if scenes else "it defines none at top level"
        raise ValueError(f"{file} has no programs.Scene called {name!r}; {found}")
    others = sorted(digest(path) for path in used - {file.resolve()})
    content = fingerprint([digest(file), others]) if others else digest(file)
    return scene, f"{file.name}:{name} {content}"


@contextmanager
def _watching(folder: Path) -> Iterator[set[Path]]:
    """The user's modules that the block imports, and what it reads here or under ``folder``."""
    used: set[Path] = set()
    modules, opened, active = set(sys.modules), set[str](), True

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        reads = active and event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if reads and not isinstance(arguments[0], int):
            opened.add(os.fsdecode(arguments[0]))

    sys.addaudithook(note)  # which cannot be removed
    try:
        yield used
    finally:
        active = False
    for name in set(sys.modules) - modules:
        file = getattr(sys.modules[name], "__file__", None)
        if file and _is_users(Path(file).resolve()):
            used.add(Path(file).resolve())
            _modules.add(name)
    for path in filter(_is_users, (Path(name).resolve() for name in opened)):
        roots = [root for root in (folder, Path.cwd()) if root in path.parents[:-1]]
        if roots and not any(part.startswith(_CACHES) for part in path.relative_to(roots[0]).parts):
            used.add(path)


def _is_users(path: Path) -> bool:
    return _libraries().isdisjoint(path.parents) and path.is_file()


@cache
def _libraries() -> set[Path]:
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    ours = [str(Path(programs.__file__).parents[1] / name) for name in _OURS]
    return {Path(each).resolve() for each in [*installed, *ours]}
