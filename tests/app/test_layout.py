"""The rules that keep the packages apart."""

import ast
import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = ["renderers", "programs", "guides", "inference", "unrender"]


def imports(file):
    package = file.relative_to(ROOT).parts[0]
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{package if node.level else node.module}.{a.name}" for a in node.names)


@pytest.mark.parametrize("package", LAYERS)
def test_a_package_imports_only_those_below_it(package):
    above = {*LAYERS[LAYERS.index(package) + 1 :], "benchmarks", "examples", "tests"}
    files = list((ROOT / package).rglob("*.py"))
    assert files
    assert not [(f.name, name) for f in files for name in imports(f) if name.split(".")[0] in above]


def test_the_engine_knows_nothing_of_images_objects_or_agents():
    topics = ("renderers", "guides", "programs.scene", "programs.agents", "inference.scenes")
    assert not [
        name for name in imports(ROOT / "inference/particles/loop.py") if name.startswith(topics)
    ]


@pytest.mark.parametrize("name", LAYERS)
def test_no_module_is_called_utils_or_hides_an_export(name):
    package = importlib.import_module(name)
    exported = {*getattr(package, "__all__", ()), *getattr(package, "SHIPPED", ())}
    exported -= {key for key, value in vars(package).items() if isinstance(value, ModuleType)}
    assert not exported & {module.name for module in pkgutil.iter_modules(package.__path__)}
    assert not list((ROOT / name).rglob("utils*"))


def test_every_folder_of_source_is_a_package():
    folders = {file.parent for name in LAYERS for file in (ROOT / name).rglob("*.py")}
    assert not [folder for folder in folders if not (folder / "__init__.py").exists()]


def test_shipped_weights_are_small():
    files = list((ROOT / "guides/weights").glob("*.safetensors"))
    assert files
    assert not [file.name for file in files if file.stat().st_size >= 4_000_000]


def test_help_imports_no_heavy_library():
    code = "import sys, unrender.cli as c; c.build_parser(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"torch", "numpy", "PIL"} & set(loaded)
