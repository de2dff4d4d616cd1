"""The manual stays true: its Python runs, its commands parse and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from unrender import cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    """Each fenced block, after blank lines that put it at its line numbers in the page."""
    text = page.read_text("utf-8")
    for match in re.finditer(rf"^```(?:{language})\n(.*?)^```", text, re.M | re.S):
        yield "\n" * text.count("\n", 0, match.start(1)) + match[1]


def commands(page):
    for block in blocks(page, "sh|bash|console|shell"):
        for line in block.replace("\\\n", " ").splitlines():
            if words := shlex.split(line.removeprefix("$ "), comments=True):
                yield words


@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(blocks(p, "python"))], ids=lambda p: p.stem
)
def test_a_pages_python_runs(page, tmp_path):
    script = "__import__('torch').manual_seed(0)\n" + "".join(
        f"exec(compile({block!r}, {str(page)!r}, 'exec'))\n" for block in blocks(page, "python")
    )
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]


@each_page
def test_a_pages_commands_exist(page):
    for words in commands(page):
        if words[0] == "unrender" and "--help" not in words:
            assert cli.build_parser().parse_args(words[1:]).run
    text = page.read_text("utf-8")
    named = re.findall(r"(?<![\w/])((?:benchmarks|examples|tests)/[\w/]+\.py)", text)
    named += [f"{m.replace('.', '/')}.py" for m in re.findall(r"-m (benchmarks\.[\w.]*\w)", text)]
    assert not [file for file in named if not (ROOT / file).exists()]


@each_page
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)", prose)
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_the_index_lists_every_page():
    index = (ROOT / "docs/README.md").read_text("utf-8")
    assert not [p.name for p in PAGES if p.name != "README.md" and f"({p.name})" not in index]


def test_the_command_lines_walk_through_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [words for words in commands(ROOT / "docs/command-line.md") if words[0] == "unrender"]
    assert lines
    assert [cli.main(words[1:]) for words in lines] == [0] * len(lines)
