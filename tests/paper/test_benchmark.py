import numpy as np
import torch
from PIL import Image, ImageDraw

import programs
from benchmarks import icsa, icsa_models, icsa_scenes
from programs.context import seeded
from programs.flat_shapes import draw
from renderers import Record
from tests.paper.made import CPU


def test_generated_objects_never_touch():
    (case,) = icsa_scenes.generate([20], 1)
    painted = 0
    for sites in case.objects:
        alone = Image.new("RGB", case.image.size)
        draw(ImageDraw.Draw(alone), Record(sites))
        painted += np.asarray(alone).any(2).astype(int)
    assert np.array_equal(painted, np.asarray(case.image).any(2))


def test_the_baselines_loss_is_zero_for_the_truth_in_any_order(monkeypatch):
    scene = icsa_models.training_scene()
    with seeded(0, CPU):
        scenes, network = scene.prior(CPU).sample(3, scene.ladder()), icsa_models.Baseline()
    objects = scenes.objects
    labels = [torch.eye(n)[objects[..., i].long()] for i, n in enumerate(icsa_models.LABELS)]
    truth = torch.cat([*labels, objects[..., 3:] / 128, torch.ones(3, 15, 1)], -1)
    outputs = (truth * scenes.present[..., None]).flip(1)
    monkeypatch.setattr(network, "forward", lambda *args: outputs)
    assert abs(network.loss(scenes, objects)) < 1e-4
    true = [programs.shapes.describe(each[kept]) for each, kept in zip(objects, scenes.present)]
    scores = icsa.score(list(zip(network.predict(objects, 10), true)), "baseline")
    assert (scores["ap"], scores["right"]) == ([100] * 7, 100)
