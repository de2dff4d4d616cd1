import json
import resource
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pandas
import pytest
import tifffile
from PIL import Image

import inference
import programs
from tests.app.conftest import torchrun, unrender
from unrender import results, scoring
from unrender.scenes import infer, report


def scenes_in(folder):
    return results.read(folder / "scenes.json")["scenes"]


@pytest.fixture(scope="module")
def inferred(samples, tmp_path_factory):
    out = tmp_path_factory.mktemp("inferred")
    assert unrender("infer", "shapes", samples / "images", "--out", out, "--jobs", 1) == 0
    return out


@pytest.fixture
def busy_image(samples):
    """The path and truth of a scene with several objects."""
    scene = next(scene for scene in scenes_in(samples) if 2 <= len(scene["objects"]) <= 4)
    return samples / "images" / scene["image_filename"], scene["objects"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = [], [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_main_job(samples, inferred, capsys):
    assert unrender("evaluate", inferred / "scenes.json", samples / "scenes.json", "--json") == 0
    assert json.loads(capsys.readouterr().out)["ap"]["2"] > 95
    assert sum(scene["fits"] for scene in scenes_in(inferred)) >= 18
    for scene in scenes_in(inferred):
        assert sum(scene["count_probs"]) == pytest.approx(1)
        assert scene["count_probs"][len(scene["objects"])] == max(scene["count_probs"])
    page = Page(inferred / "report.html")
    assert len(page.sources) == 3 * 20
    assert all(source.startswith("data:image/") for source in page.sources)


def test_the_table_csv_and_coco_agree(inferred):
    scenes = scenes_in(inferred)
    table = results.table(scenes)
    pandas.testing.assert_frame_equal(pandas.read_csv(inferred / "objects.csv"), table)
    coco = json.loads((inferred / "coco.json").read_text())
    names = {each["id"]: each["name"] for each in coco["categories"]}
    files = {each["id"]: each["file_name"] for each in coco["images"]}
    for row, found in zip(table.to_dict("records"), coco["annotations"], strict=True):
        side = {"small": 11, "medium": 15, "large": 21}[row["size"]]
        left, top = (int(row[f"position_{axis}"]) - side // 2 for axis in "xy")
        assert found["bbox"] == pytest.approx([left, top, side, side], abs=1)
        assert names[found["category_id"]] == f"{row['shape']} {row['size']} {row['color']}"
        assert files[found["image_id"]] == row["image_filename"]


def test_one_image_gets_the_librarys_answer_and_pixels_refer_to_its_file(busy_image, tmp_path):
    path, truth = busy_image
    Image.open(path).resize((384, 384), Image.NEAREST).save(tmp_path / "big.png")
    assert unrender("infer", "shapes", tmp_path / "big.png", "--out", tmp_path, "--seed", 5) == 0
    found = scenes_in(tmp_path)[0]["objects"]
    assert scoring.wholly_right(found, truth)
    expected = inference.smc(programs.shapes, tmp_path / "big.png", seed=5).best()
    assert scoring.wholly_right(found, expected, within=0.2)
    for each in found:
        assert each["pixel"] == pytest.approx([3 * value for value in each["position"]])


def test_bad_files_are_named_and_names_stay_text(busy_image, tmp_path, capsys):
    folder, out = tmp_path / "mes données", tmp_path / "out"
    folder.mkdir()
    names = ["<img src=x>&.PNG", "=1+1.png"]
    for name in names:
        shutil.copy(busy_image[0], folder / name)
    (folder / "<script>.png").write_text("not an image")
    (folder / "notes.txt").write_text("a stray")
    assert unrender("infer", "shapes", folder, tmp_path / "lost.png", "--out", out) == 1
    errors = capsys.readouterr().err
    assert "<script>.png" in errors and "lost.png" in errors and "notes" not in errors
    assert [scene["image_filename"] for scene in scenes_in(out)] == names
    page = Page(out / "report.html")
    assert "script" not in page.tags and "x" not in page.sources
    assert names[0] in page.text and "<script>.png" in page.text
    assert set(pandas.read_csv(out / "objects.csv").image_filename) == {names[0], "'=1+1.png"}

    shutil.copy(busy_image[0], folder / "<script>.png")
    assert unrender("infer", "shapes", folder, "--out", out) == 0
    assert len(scenes_in(out)) == 3


def test_an_image_that_breaks_inference_costs_only_its_own_result(
    busy_image, tmp_path, monkeypatch
):
    def smc(scene, images, real=inference.smc, **settings):
        if any(image.pixels.min() == 1 for image in images):
            raise ValueError("every particle has zero weight")
        return real(scene, images, **settings)

    monkeypatch.setattr(inference, "smc", smc)
    Image.new("RGB", (128, 128), "white").save(tmp_path / "white.png")
    assert (
        unrender("infer", "shapes", tmp_path / "white.png", busy_image[0], "--out", tmp_path) == 1
    )
    content = results.read(tmp_path / "scenes.json")
    assert [each["image_filename"] for each in content["errors"]] == ["white.png"]
    assert scoring.wholly_right(content["scenes"][0]["objects"], busy_image[1])


def test_earlier_results_are_not_overwritten(samples, inferred, busy_image, capsys):
    for folder, options, advice in (
        (inferred, [], "--overwrite"),
        (samples, ["--overwrite"], "`sample`"),
    ):
        before = (folder / "scenes.json").read_bytes()
        assert unrender("infer", "shapes", busy_image[0], "--out", folder, *options) == 1
        assert advice in capsys.readouterr().err
        assert (folder / "scenes.json").read_bytes() == before


def test_a_stack_gives_a_result_for_each_page_in_order(samples, inferred, tmp_path):
    pages = [Image.open(samples / f"images/{index:06d}.png") for index in range(8)]
    tifffile.imwrite(tmp_path / "b.tif", np.stack(pages), compression="lzw")
    (tmp_path / "c.png").write_text("not an image")
    pages[0].save(tmp_path / "d.png")
    assert unrender("infer", "shapes", tmp_path, "--out", tmp_path / "out", "--jobs", 1) == 1
    *found, last = scenes_in(tmp_path / "out")
    for page, (ours, theirs) in enumerate(zip(found, scenes_in(inferred)[:8], strict=True)):
        assert ours == theirs | {"image_filename": f"b.tif[{page}]", "page": page}
    assert last["image_filename"] == "d.png" and "page" not in last
    coco = json.loads((tmp_path / "out/coco.json").read_text())
    assert [image["id"] for image in coco["images"]] == [*range(1, 9), 10]  # c.png keeps its 9
    assert sum(each["image_id"] == 10 for each in coco["annotations"]) == len(last["objects"]) > 0


def test_a_full_disk_is_a_clear_error_and_the_run_continues(samples, inferred, tmp_path, capsys):
    command = "infer", "shapes", samples / "images", "--out", tmp_path, "--jobs", 1
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
    try:
        code = unrender(*command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 1 and "disk may be full" in capsys.readouterr().err
    assert unrender(*command) == 0
    assert scenes_in(tmp_path) == scenes_in(inferred)


KILLED = """
import os, random, signal, sys
import torch
import inference
from unrender import cli
from unrender.scenes import infer

infer._MOST_IMAGES = 2
torch.set_num_threads(1)
watched = ("journal.py", "batches.py", "exports.py")


def run(out, last):
    '''Kill a run at this one of the lines that store results. Return how it ended.'''
    lines = iter(range(last))

    def trace(frame, event, argument):
        if frame.f_code.co_filename.endswith(watched):
            if next(lines, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace

    if not (child := os.fork()):
        sys.settrace(trace)
        os._exit(cli.main([*sys.argv[1:], "--out", out]))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


assert cli.main([*sys.argv[1:], "--out", "whole"]) == 0
moments, kills = random.Random(0), 0
while code := run("killed", moments.randrange(500 + 150 * kills)):
    assert code == -signal.SIGKILL
    kills += 1
assert kills >= 10, kills
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_run_that_is_killed_at_random_moments_ends_with_the_same_files(samples, tmp_path):
    words = ["infer", "shapes", samples / "images", "--jobs=1", "--device=cpu", "--particles=4"]
    subprocess.run([sys.executable, "-c", KILLED, *words], check=True, cwd=tmp_path, timeout=300)
    whole, killed = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("whole", "killed")
    )
    assert killed.keys() == whole.keys()
    assert all(killed[name] == whole[name] for name in infer.OUTPUTS)


def test_an_interrupted_run_continues_to_the_same_result(samples, inferred, tmp_path, monkeypatch):
    command = "infer", "shapes", samples / "images", "--out", tmp_path, "--jobs", 1
    starts = []

    def explain(self, batch, real=infer.Explainer.__call__):
        starts.append(batch.start)
        if len(starts) == 2:
            raise KeyboardInterrupt
        return real(self, batch)

    monkeypatch.setattr(infer.Explainer, "__call__", explain)
    assert unrender(*command) == 130
    assert not (tmp_path / "scenes.json").exists()
    assert unrender(*command) == 0
    assert starts == [0, 8, 8, 16]
    assert scenes_in(tmp_path) == scenes_in(inferred)


@pytest.mark.parametrize("launcher", ["jobs", "torchrun"])
def test_two_processes_give_the_result_of_one(launcher, samples, inferred, tmp_path):
    words = ["-m", "unrender", "infer", "shapes", samples, "--out", tmp_path, "--device=cpu"]
    if launcher == "torchrun":
        torchrun(*words)
    else:
        subprocess.run([sys.executable, *words, "--jobs=2"], check=True, timeout=300)
    assert scenes_in(tmp_path) == scenes_in(inferred)


def test_a_large_report_shows_the_doubtful_first_and_lists_the_rest(
    inferred, tmp_path, monkeypatch
):
    monkeypatch.setattr(report, "CARDS", 3)
    picture = {"image": "", "reconstruction": "", "residual": "", "limit": 1, "size": [9, 9]}
    stored = [
        {
            "entry": entry | {"fits": index != 17, "converged": True},
            "pictures": picture | {"marks": []},
        }
        for index, entry in enumerate(scenes_in(inferred))
    ]
    report.write(tmp_path / "report.html", "shapes", stored, {})
    page = Page(tmp_path / "report.html")
    assert len(page.sources) == 3 * 3
    assert page.text.index("000017.png") < page.text.index("000000.png")
    assert all(page.text.count(f"{index:06d}.png") == 1 for index in range(20))


@pytest.mark.gpu
def test_the_gpu_agrees_with_the_cpu(samples, inferred, tmp_path):
    assert (
        unrender("infer", "shapes", samples / "images", "--out", tmp_path, "--device", "cuda") == 0
    )
    ours, theirs = ([scene["objects"] for scene in scenes_in(f)] for f in (tmp_path, inferred))
    assert scoring.average_precision(ours, theirs, [2.0])[2.0] > 95
