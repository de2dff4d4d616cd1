"""The PROGRAM argument: a shipped scene's name, or ``file.py:name``."""

import importlib.util
import sys
from functools import cache
from pathlib import Path

import programs
from programs.scene import Scene
from unrender.inputs import Input


def _split(program: str) -> tuple[Path, str]:
    file, _, name = program.rpartition(":")
    if not file.lower().endswith(".py"):
        shipped = ", ".join(programs.SHIPPED)
        raise ValueError(f"PROGRAM must be {shipped} or file.py:name, not {program!r}")
    if not Path(file).is_file():
        raise ValueError(f"there is no such program file: {file}")
    return Path(file), name


@cache
def load(program: str) -> Scene:
    """The scene. A file is imported, so its ``if __name__ == "__main__"`` block does not run."""
    if program in programs.SHIPPED:
        return getattr(programs, program)
    file, name = _split(program)
    spec = importlib.util.spec_from_file_location(f"unrender_program_{file.stem}", file)
    if spec is None or spec.loader is None:
        raise ValueError(f"{file} cannot be imported")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent.resolve()))
    spec.loader.exec_module(module)
    scene = getattr(module, name, None)
    if not isinstance(scene, Scene):
        scenes = [key for key, value in vars(module).items() if isinstance(value, Scene)]
        found = f"its scenes are: {', '.join(scenes)}" if scenes else "it defines none at top level"
        raise ValueError(f"{file} has no programs.Scene called {name!r}; {found}")
    return scene


def identity(program: str) -> str:
    """Text that changes when the program's file does, wherever that file is."""
    if program in programs.SHIPPED:
        return program
    file, name = _split(program)
    return f"{file.name}:{name} {Input(file.name, file).digest()}"
