"""A wheel holds everything that the main job needs."""

import os
import shutil
import subprocess
import sys

from tests.app.test_layout import LAYERS, ROOT
from unrender import results


def test_a_wheel_runs_the_main_job_outside_the_checkout(samples, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in LAYERS:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = [f.relative_to(source) for name in LAYERS for f in (source / name).rglob("*.*")]
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        *offline,
        "--target",
        site,
        source,
    ]
    subprocess.run(install, check=True)
    assert not [file for file in files if not (site / file).exists()]

    command = [site / "bin/unrender", "infer", "shapes", samples / "images/000000.png", "--out=out"]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert results.read(tmp_path / "out/scenes.json")["scenes"][0]["fits"]
