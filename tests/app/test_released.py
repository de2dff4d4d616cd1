"""What an earlier release stored still opens. ``released/1`` is what 0.1.0 wrote."""

import shutil
from pathlib import Path

import pytest

from guides import guide
from renderers.files.videos import find_clips
from tests.app.conftest import unrender
from unrender import agents, journal, results
from unrender.scenes import loading

RELEASED = Path(__file__).parent / "released/1"
COMMANDS = {
    "drawn": "sample coins.py:coins --count 4 --jobs 1",
    "found": "infer coins.py:coins drawn/images --guide coins.safetensors --jobs 1",
    "watched": "agents discover episodes --model agents.safetensors",
}


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))


def test_weights_results_and_episodes_open():
    guide.load("coins.safetensors").check(loading.load_afresh("coins.py:coins"))
    assert unrender("evaluate", "found/scenes.json", "drawn/scenes.json") == 0
    assert len(results.table(results.read("found/scenes.json")["scenes"])) > 0
    clips = find_clips("episodes")
    (video,) = agents.discover(clips[0], model=agents.load("agents.safetensors"))["videos"]
    assert len(clips) == 4 and len(video["surprise"]) == len(list(clips[0]))


def test_a_recording_continues():
    pytest.importorskip("mpe2")
    assert len(agents.record("mpe", "episodes", episodes=5, seed=77)) == 5


@pytest.mark.parametrize("out", ["drawn", "found"])
def test_a_journals_results_are_written_again(out, monkeypatch):
    monkeypatch.setattr(f"unrender.scenes.{COMMANDS[out].split()[0]}.__version__", "0.1.0")
    monkeypatch.setattr("inference.smc", None)
    Path(out, "scenes.json").unlink()
    assert unrender(*COMMANDS[out].split(), "--out", out) == 0
    assert results.read(f"{out}/scenes.json") == results.read(RELEASED / out / "scenes.json")


@pytest.mark.parametrize("out", COMMANDS)
def test_overwriting_loses_none_of_the_files_which_may_have_been_edited(out):
    command = COMMANDS[out].replace("drawn/images", "drawn/images/000000.png --particles 10")
    assert unrender(*command.split(), "--out", out, "--overwrite") == 0
    for file in (RELEASED / out).rglob("[!.]*.*"):
        name = file.relative_to(RELEASED / out)
        places = Path(out, name), Path(out, journal.SET_ASIDE, name)
        assert file.read_bytes() in [place.read_bytes() for place in places if place.exists()]
