import json
import math

import arviz
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray

import inference
import programs
import renderers
from programs import shapes
from tests.paper import tiny
from tests.paper.made import posterior_of

BALL, SQUARE, SMALL, LARGE, RED, BLUE = 0, 1, 0, 2, 0, 2


def red(x, y, shape=BALL):
    return [shape, SMALL, RED, x, y]


BIG = [SQUARE, LARGE, BLUE, 90.5, 40.5]


@pytest.fixture(scope="module")
def unsure():
    """A sure square; a red thing that is mostly a ball; and a third object that may be there."""
    particles = [
        [red(20, 30), BIG],
        [BIG, red(21, 30)],
        [red(25, 30, SQUARE), BIG],
        [red(20.5, 30), red(60, 100), BIG],
        [[math.nan] * 5],
    ]
    return posterior_of(shapes, particles, [0.3, 0.3, 0.1, 0.3, 0.0])


def test_best_matches_objects_across_orders(unsure):
    square, ball = sorted(unsure.best(), key=lambda each: each["color"])
    assert square == {
        "shape": "square",
        "size": "large",
        "color": "blue",
        "position": [90.5, 40.5],
        "sd": {"position": [0, 0]},
        "pixel": pytest.approx([90.5, 40.5]),
        "confidence": 1.0,
    }
    assert (ball["shape"], ball["confidence"]) == ("ball", pytest.approx(0.9))
    assert ball["position"] == pytest.approx([20.5, 30])
    assert ball["sd"]["position"] == pytest.approx([math.sqrt(1 / 6), 0])
    assert json.loads(json.dumps(unsure.best())) == unsure.best()


def test_counts_doubtful_objects_and_labels(unsure):
    assert unsure.count_probs.tolist() == pytest.approx([0, 0, 0.7, 0.3] + [0] * 7)
    assert [each["confidence"] for each in unsure.objects()] == pytest.approx([1, 0.9, 0.3])
    assert len(unsure.objects(0.5)) == 2
    assert unsure.label_probs(0.05)[1]["shape"] == pytest.approx({"ball": 0.9, "square": 0.1})
    assert unsure.mean("count") == pytest.approx(2.3)
    assert unsure.mean("noise") == pytest.approx(1 / 255 / math.sqrt(12))
    with pytest.raises(ValueError, match="belongs to each object"):
        unsure.mean("position")
    with pytest.raises(ValueError, match="is a probability"):
        unsure.objects(50)


def test_best_is_central_rather_than_heaviest():
    odd = [red(20, 30), red(100, 100)]
    usual = [[red(20, 30), red(60 + 0.1 * step, 60)] for step in range(4)]
    best = posterior_of(shapes, [odd, *usual], [2, 1, 1, 1, 1]).best()
    assert best[1]["position"] == pytest.approx([60.15, 60])


def test_identical_neighbours_are_matched_one_to_one():
    pair = [red(20, 30), red(22, 30)]
    best = posterior_of(shapes, [pair, pair[::-1], pair[:1]]).best()
    found = sorted((each["position"][0], each["confidence"]) for each in best)
    assert found == [(20, 1), (22, pytest.approx(2 / 3))]


def test_angles_average_the_short_way_round():
    def needle():
        pyro.sample("angle", programs.Angle(90.0))
        pyro.sample("position", dist.Uniform(0.0, 16.0).expand([2]).to_event(1))

    renderer = renderers.Pillow(
        lambda canvas, each: canvas.circle(each.position, 3, "red"), (16, 16)
    )
    scene = programs.Scene(needle, renderer, max_objects=2)
    (best,) = posterior_of(scene, [[[87, 8, 8]], [[1, 8, 8]]]).best()
    assert best["angle"] == pytest.approx(89, abs=1e-3)
    assert posterior_of(scene, [[[87, 8, 9]]]).boxes() == [[5, 6, 12, 13]]
    assert best["sd"]["angle"] == pytest.approx(2, abs=1e-3)


def test_pixels_and_boxes_are_in_the_users_file():
    hidden = [BALL, SMALL, RED, 88.5, 40.5]
    posterior = posterior_of(shapes, [[hidden, BIG]], image=np.zeros((256, 512, 3), np.uint8))
    assert posterior.best()[1]["position"] == [90.5, 40.5]
    assert posterior.best()[1]["pixel"] == [362, 34]
    assert posterior.boxes() == [[332, 12, 376, 56], [320, 0, 404, 76]]
    assert posterior.image.shape == posterior.residual.shape == (3, 128, 128)
    assert not posterior.residual[:, :32].any()


def test_samples_follow_the_weights_and_replay_in_the_model(unsure):
    draws = unsure.sample(2000, seed=0)
    assert (draws["count"] == 3).float().mean() == pytest.approx(
        0.3, abs=4 * math.sqrt(0.21 / 2000)
    )
    assert [len(objects) for objects in draws["objects"]] == draws["count"].tolist()
    one = unsure.sample(seed=1)
    frame = shapes.renderer(
        renderers.Record({name: one[name] for name in ("shape", "size", "color", "position")}),
        torch.arange(10) < one["count"],
    )
    assert frame[2].sum() == 21 * 21


def test_runs_that_agree_are_healthy_and_collapsed_ones_are_not():
    def run(x):
        return [[red(x + step / 40, 30)] for step in range(40)]

    assert posterior_of(shapes, run(20) + run(20), runs=2).converged
    assert posterior_of(shapes, [[]] * 80, runs=2).converged
    assert "1 distinct" in posterior_of(shapes, [[red(20, 30)]] * 80, runs=2).doubts[0]


@pytest.mark.filterwarnings("ignore:this run did not converge")
@pytest.mark.parametrize("empty", [False, True])
def test_arviz_round_trip(empty, tmp_path):
    particles = [[BIG, red(20, 30)], [red(20, 30), BIG], [BIG], [red(20, 30), BIG]] * 10
    data = posterior_of(shapes, [[]] * 40 if empty else particles, runs=2).to_arviz()
    data.to_netcdf(tmp_path / "scene.nc")
    objects = xarray.open_datatree(tmp_path / "scene.nc")["objects"]
    assert objects["position"].dims == ("chain", "draw", "object", "xy")
    shares = sorted(objects["present"].mean(["chain", "draw"]).values)
    assert shares == ([] if empty else [0.75, 1])
    if not empty:
        assert arviz.summary(data, var_names="count", kind="stats")["mean"].iloc[0] == 1.75


def test_tables_and_reprs(unsure):
    table, empty = unsure.to_pandas(), posterior_of(shapes, [[]])
    assert len(table) == 2
    assert {"color", "position[1]", "sd.position[0]", "confidence"} <= set(table)
    assert list(empty.to_pandas()) == list(table)
    assert "count: 2 (70%), 3 (30%)" in repr(unsure)
    assert "count: 0 (100%)" in repr(empty)


def test_labels_stay_text_in_html():
    def tagged():
        pyro.sample("tag", programs.Choice("<script>"))
        pyro.sample("position", dist.Uniform(0.0, 8.0).expand([2]).to_event(1))

    renderer = renderers.Pillow(lambda canvas, each: canvas.point(each.position, "red"), (8, 8))
    page = posterior_of(
        programs.Scene(tagged, renderer, max_objects=1), [[[0, 4, 4]]]
    )._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_each_image_of_a_batch_gets_its_own_particles_and_world():
    images = [tiny.paint([(0, 0, 0)], sky) - 2 * (sky == 0) + 2 * (sky > 0) for sky in tiny.SKIES]
    dark, bright = inference.importance(tiny.elaborate(), [i.clamp(max=2) for i in images], seed=0)
    assert dark.mean("sky") < 0.2 < 0.8 < bright.mean("sky")
