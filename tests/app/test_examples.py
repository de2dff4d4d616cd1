"""Every example runs at a small size, from a folder outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


@pytest.mark.parametrize("example", [e for e in EXAMPLES if e.stem[0] != "_"], ids=lambda e: e.stem)
def test_an_example_runs_and_writes_only_where_it_is_told(example, tmp_path):
    command = [sys.executable, example, "--quick", "--out", tmp_path / "here"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    assert [path.name for path in tmp_path.iterdir()] == ["here"]
    assert any((tmp_path / "here").iterdir())
