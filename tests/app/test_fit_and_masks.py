"""``unrender fit``, and ``infer`` with parameters and label images."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
import tifffile

import inference
import programs
from guides import storage
from tests.app.conftest import unrender
from tests.app.test_infer import Page, scenes_in
from unrender.inputs import Input
from unrender.scenes import loading, masks

BEADS = """
import pyro
import pyro.distributions as dist
import torch

import programs
import renderers


def bead():
    height = pyro.sample("height", dist.Uniform(400.0, 700.0))
    pyro.sample("position", programs.Anywhere())
    pyro.deterministic("double", 2 * height)


def light(dx, dy, bead):
    blur = pyro.param("blur", torch.tensor(1.8), constraint=dist.constraints.positive)
    return bead.height * torch.exp(-(dx**2 + dy**2) / (2 * blur**2))


field = renderers.Field(light, background=100.0, blend="add", reach=7, mode="L")
beads = programs.Scene(bead, field, likelihood=programs.Poisson())
measured = programs.Scene(bead, field, likelihood=beads.likelihood, measure=lambda _: {"blur": 1.6})
"""
BLUR, PLACES = 1.5, [(8.5, 9.5), (30.5, 20.5), (20.5, 8.5)]


def page(count, seed=0):
    y, x = np.mgrid[:28, :40] + 0.5
    squares = [(x - across) ** 2 + (y - down) ** 2 for across, down in PLACES[:count]]
    mean = 100 + sum(500 * np.exp(-square / (2 * BLUR**2)) for square in squares)
    return np.random.default_rng([count, seed]).poisson(mean, x.shape).astype(np.uint16)


def write_inputs(folder):
    (folder / "images").mkdir()
    (folder / "beads.py").write_text(BEADS)
    tifffile.imwrite(folder / "images/one.tif", page(2, 1))
    pages = np.stack([page(count) for count in (3, 0, 1)])
    tifffile.imwrite(folder / "images/stack.tif", pages, photometric="minisblack")


def infer(program, *words, out="out"):
    return unrender("infer", f"beads.py:{program}", "images", "--out", out, "--jobs", 1, *words)


def fit(*words):
    return unrender("fit", "beads.py:beads", "images", "--out", "beads.safetensors", *words)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    write_inputs(folder := tmp_path_factory.mktemp("beads"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert fit() == 0 and infer("measured", "--masks") == 0
    return folder


@pytest.fixture(autouse=True)
def copy(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "copy"))


def test_fit_saves_and_prints_each_parameter_with_its_error(capsys, monkeypatch):
    scene = inference.load_params(loading.load_afresh("beads.py:beads"), "beads.safetensors")
    blur, error = float(scene.params["blur"]), float(scene.errors["blur"])
    assert abs(blur - BLUR) < 4 * error < 0.05
    header = storage.load("beads.safetensors", "params")[1]
    assert header["format"] == 1 and header["signature"]["sites"][0][0] == "height"
    assert header["notes"]["command"] == "unrender fit beads.py:beads images --seed 0"
    monkeypatch.setattr("inference.fit", None)
    assert fit() == 0
    name, value, sign, sd = capsys.readouterr().out.split()[:4]
    assert (name, sign) == ("blur", "±")
    assert [float(value), float(sd)] == pytest.approx([blur, error], abs=error / 10)


def test_fit_replaces_only_its_own_file_and_only_when_told(capsys, monkeypatch):
    monkeypatch.setattr("inference.fit", lambda scene, *_, **__: scene.with_params({"blur": 3.0}))
    before = {path: path.read_bytes() for path in Path().rglob("*.*") if path.is_file()}
    assert fit("--seed", 1) == 1 and "--overwrite" in capsys.readouterr().err
    for taken in ("beads.py", "images/one.tif"):
        assert fit("--out", taken, "--overwrite") == 1
        assert "never replaced" in capsys.readouterr().err
    assert all(path.read_bytes() == content for path, content in before.items())
    assert fit("--seed", 1, "--overwrite") == 0
    assert storage.load("beads.safetensors", "params")[0]["value.blur"] == 3


def test_an_interrupted_fit_ends_as_an_unbroken_one_does(monkeypatch):
    whole, save, stages = Path("beads.safetensors").read_bytes(), storage.save, []

    def interrupt(path, kind, tensors, **header):
        save(path, kind, tensors, **header)
        if stages.append(header.get("stage")) or stages == [1, 2]:
            raise KeyboardInterrupt

    Path("beads.safetensors").unlink()
    monkeypatch.setattr(storage, "save", interrupt)
    assert fit() == 130 and fit() == 0
    assert stages.count(1) == 1 and not list(Path().glob("*.checkpoint"))
    assert Path("beads.safetensors").read_bytes() == whole


def test_a_fit_names_an_unreadable_image_and_uses_the_rest(capsys, monkeypatch):
    def count(scene, images, **_):
        return scene.with_params({"blur": len(list(images))})

    monkeypatch.setattr("inference.fit", count)
    Path("images/broken.tif").write_bytes(b"II*\0 and no more")
    assert fit("--overwrite") == 1 and "broken.tif was left out" in capsys.readouterr().err
    assert storage.load("beads.safetensors", "params")[0]["value.blur"] == 4


def test_infer_uses_the_parameters_that_it_is_given(capsys, monkeypatch):
    monkeypatch.setattr("inference.fit", None)
    assert infer("beads", out="first") == 0 and not scenes_in(Path("first"))[0]["fits"]
    assert infer("beads", "--params", "beads.safetensors", out="first") == 1
    assert "differs in its params" in capsys.readouterr().err
    assert infer("measured", "--params", "out/params.safetensors", "--overwrite") == 0
    assert all(scene["fits"] for scene in scenes_in(Path("out")))
    assert Path("out/params.safetensors").exists()  # it is an input now
    assert not list(Path("out/masks").iterdir())  # and these would be another run's


def test_parameters_for_another_program_are_refused():
    with pytest.raises(ValueError, match=r"for the program 'bead' .* not for 'shapes'"):
        inference.load_params(programs.shapes, "beads.safetensors")


def test_an_unfitted_program_is_fitted_once_for_a_folder(capsys, monkeypatch):
    saved = Path("out/params.safetensors").read_bytes()
    assert storage.load("out/params.safetensors", "params")[0]["value.blur"] == pytest.approx(
        BLUR, abs=0.03
    )
    assert "blur" in Page(Path("out/report.html")).text
    monkeypatch.setattr("inference.fit", None)
    tifffile.imwrite("images/two.tif", page(3, 2))
    assert infer("measured", "--masks") == 0 and "blur" in capsys.readouterr().out
    assert Path("out/params.safetensors").read_bytes() == saved
    assert [len(scene["objects"]) for scene in scenes_in(Path("out"))] == [2, 3, 0, 1, 3]
    Path("out/params.safetensors").unlink()
    assert infer("measured", "--masks") == 1 and "is gone" in capsys.readouterr().err


def test_each_page_has_a_label_image_that_follows_its_objects():
    stack = tifffile.imread("out/masks/stack.tif")
    assert stack.shape == (3, 28, 40) and stack.dtype == np.uint16
    pages = [tifffile.imread("out/masks/one.tif"), *stack]
    for labels, scene in zip(pages, scenes_in(Path("out")), strict=True):
        found = [labels[int(y), int(x)] for x, y in (each["pixel"] for each in scene["objects"])]
        assert [0, *found] == np.unique(labels).tolist()
    table = pandas.read_csv("out/objects.csv")
    assert np.allclose(table[["double", "sd_double"]], 2 * table[["height", "sd_height"]], 1e-3)


def test_an_edited_mask_is_never_replaced(capsys):
    Path("out/masks/one.tif").write_bytes(b"corrected")
    assert infer("measured", "--masks", "--overwrite") == 1
    assert "never replaced" in capsys.readouterr().err
    assert Path("out/masks/one.tif").read_bytes() == b"corrected"


def test_a_failed_page_keeps_its_place_and_masks_are_not_taken_for_inputs():
    pages = np.stack([page(1), page(1), page(2)]).astype(np.float32)
    pages[1, 0, 0] = np.inf
    tifffile.imwrite("images/stack.tif", pages, photometric="minisblack")
    for _ in range(2):
        assert infer("beads", "--params", "beads.safetensors", "--masks", out="images/out") == 1
    assert tifffile.imread("images/out/masks/stack.tif").max((1, 2)).tolist() == [1, 0, 2]
    assert len(json.loads(Path("images/out/scenes.json").read_text())["scenes"]) == 3


def test_inputs_with_one_stem_get_masks_of_their_own():
    names = ["a.png", "A.jpg", "a.png.tif", "m2.fits.gz", "day 1/b.tif", "/b.tif"]
    found = masks.names([Input(name, Path(name)) for name in names])
    assert [name.removeprefix("masks/") for name in found.values()] == [
        *("a.png.tif", "A.jpg.tif", "a.png.tif.tif", "m2.tif", "day 1/b.tif", "b.tif")
    ]
