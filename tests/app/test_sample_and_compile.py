import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from guides import guide
from inference.learning import training
from programs import flat_shapes
from renderers import Record
from tests.app.conftest import COINS, torchrun, unrender
from unrender import results


def test_a_sample_is_clean_and_shows_its_truth(samples):
    scenes = results.read(samples / "scenes.json")["scenes"]
    assert len(scenes) == 20
    for scene in scenes:
        drawn = Image.new("RGB", (128, 128))
        for each in scene["objects"]:
            flat_shapes.draw(ImageDraw.Draw(drawn), Record(each))
        assert np.array_equal(drawn, Image.open(samples / "images" / scene["image_filename"]))


def test_noise_changes_the_pixels_and_not_the_scenes(samples, tmp_path):
    assert unrender("sample", "shapes", "--count", 3, "--noise", 0.1, "--out", tmp_path) == 0
    noisy, clean = (
        results.read(folder / "scenes.json")["scenes"] for folder in (tmp_path, samples)
    )
    assert noisy == clean[:3]
    noisy, clean = (np.array(Image.open(f / "images/000000.png")) for f in (tmp_path, samples))
    assert np.sqrt(2 * np.mean((noisy[clean == 0] / 255) ** 2)) == pytest.approx(0.1, rel=0.02)


def test_other_samples_are_replaced_only_on_request(tmp_path, coins):
    out = tmp_path / "out"
    assert unrender("sample", coins, "--count", 4, "--out", out) == 0
    (out / "images/000001.png").unlink()
    assert unrender("sample", coins, "--count", 4, "--out", out) == 0
    assert unrender("sample", coins, "--count", 2, "--seed", 1, "--out", out) == 1
    assert len(list((out / "images").iterdir())) == 4
    assert unrender("sample", coins, "--count", 2, "--seed", 1, "--out", out, "--overwrite") == 0
    assert len(list((out / "images").iterdir())) == 2


@pytest.mark.parametrize(
    ("program", "message"),
    [("circles", "file.py:name"), ("lost.py:x", "no such program"), ("{}:x", "scenes are: coins")],
)
def test_a_wrong_program_is_named(program, message, coins, tmp_path, capsys):
    program = program.format(coins.removesuffix(":coins"))
    assert unrender("sample", program, "--count", 1, "--out", tmp_path / "out") == 1
    assert message in capsys.readouterr().err


def test_a_users_own_image_is_not_replaced(coins, tmp_path):
    assert unrender("sample", coins, "--count", 1, "--out", tmp_path) == 0
    (tmp_path / "images/000001.png").write_text("mine")
    assert unrender("sample", coins, "--count", 2, "--out", tmp_path, "--overwrite") == 1
    assert (tmp_path / "images/000001.png").read_text() == "mine"


@pytest.mark.parametrize(
    ("file", "line"),
    [("metals.py", "from metals import METAL"), ("metals.txt", "exec(open('metals.txt').read())")],
)
def test_a_change_in_a_file_that_the_program_uses_is_noticed(file, line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("p.py").write_text(line + COINS.replace('"peru", "silver"', 'METAL, "tan"'))
    command = "sample", "p.py:coins", "--count", 8, "--out", "out"
    Path(file).write_text("METAL = 'gold'")
    assert unrender(*command) == unrender(*command) == 0
    Path(file).write_text("METAL = 'silver'")
    assert unrender(*command) == 1
    assert unrender(*command, "--overwrite") == 0
    assert "silver" in Path("out/scenes.json").read_text()


def test_compile_replaces_no_source_and_resumes_no_other_program(coins, tmp_path, monkeypatch):
    source = Path(coins.removesuffix(":coins"))
    assert unrender("compile", coins, "--steps", 1, "--out", source, "--overwrite") == 1
    assert source.read_text() == COINS

    def interrupt(*_):
        raise KeyboardInterrupt

    command = "compile", coins, "--steps", 1, "--out", tmp_path / "guide"
    with monkeypatch.context() as patch:
        patch.setattr(guide.Guide, "save", interrupt)
        assert unrender(*command) == 130
    source.write_text(COINS.replace("ellipse", "rectangle"))
    assert (unrender(*command), unrender(*command, "--overwrite")) == (1, 0)


def test_a_compiled_guide_records_its_command_and_serves_only_its_program(
    coins, samples, tmp_path, capsys
):
    file = tmp_path / "coins.safetensors"
    assert unrender("compile", coins, "--steps", 2, "--out", file) == 0
    assert guide.load(file).config["training"]["command"].endswith("--seed 0 --steps 2")
    content = file.read_bytes()
    assert unrender("compile", coins, "--steps", 3, "--out", file) == 1
    assert file.read_bytes() == content

    assert unrender("infer", "shapes", samples, "--guide", file, "--out", tmp_path / "no") == 1
    assert "compiled for the program 'coin'" in capsys.readouterr().err
    assert unrender("sample", coins, "--count", 2, "--out", tmp_path / "in") == 0
    assert (
        unrender("infer", coins, tmp_path / "in", "--guide", file, "--out", tmp_path / "yes") == 0
    )
    assert len(results.read(tmp_path / "yes/scenes.json")["scenes"]) == 2


EACH_RANK_SAVES = """
import os, sys
import inference
from inference.learning import training
from unrender import cli

def compile(*args, out, real=inference.compile, **settings):
    real(*args, out=out, **settings).save("kept")

def optimizing(*args, real=training.seeded):
    print("step", file=open("steps", "a"))
    return real(*args)

inference.compile, training.seeded = compile, optimizing
os.chdir(os.path.join(os.path.dirname(__file__), os.environ["RANK"]))  # a disk of its own
sys.exit(cli.main())
"""


def test_two_machines_resume_from_the_first_ones_checkpoint(coins, tmp_path, monkeypatch):
    def save(*args, real=training._save):
        real(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", -1)
    monkeypatch.setattr(training, "_save", save)
    assert unrender("compile", coins, "--steps=3", "--out", tmp_path / "0/guide") == 130
    (tmp_path / "1").mkdir()
    (tmp_path / "script.py").write_text(EACH_RANK_SAVES)
    torchrun(tmp_path / "script.py", "compile", coins, "--steps=3", "--out=guide", "--device=cpu")
    saved = guide.load(tmp_path / "0/guide").state_dict()
    for rank in "01":
        assert (tmp_path / rank / "steps").read_text().split() == ["step"] * 2
        weights = guide.load(tmp_path / rank / "kept").state_dict()
        torch.testing.assert_close(weights, saved, rtol=0, atol=0)
