"""The two networks of the ICSA paper's studies, trained alike and saved along the way.

Both are SA-MESH on scenes of up to 15 shapes. The guide learns a proposal by inference compilation.
The discriminative baseline regresses each object's attributes from a fixed set of 30,000 scenes.
"""

import json
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import inference
import programs
from guides import storage
from guides.guide import Guide
from guides.slot_attention import SlotAttention, assign
from inference.learning.compilation import optimizers
from inference.learning.training import train
from programs.batch import Scenes
from programs.context import resolve_device, seeded
from programs.flat_shapes import SIDE, build

MOST = 15
DATA_SET = 30_000
LABELS = 2, 3, 3  # shape, size and colour


def training_scene() -> programs.Scene:
    """The paper's images are clean, so no training is spent on heavy noise."""
    return build(MOST, programs.Gaussian(0.02))


def snapshots(steps: int) -> list[int]:
    """The paper's 100, 500 and 1,000 steps, and the end."""
    return [*(step for step in (100, 500, 1000) if step < steps), steps]


class Baseline(nn.Module):
    """Set prediction: each slot gives one-hot labels, a position and a confidence, under a matched
    Huber loss. It has no notion of a proposal, and never renders."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = SlotAttention(3, MOST + 1)
        width = self.backbone.features
        self.readout = nn.Sequential(
            nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, sum(LABELS) + 3)
        )

    def forward(self, images: Tensor, slots: int = MOST + 1) -> Tensor:
        return self.readout(self.backbone(4 * images.clamp(0, 1), slots).slots).sigmoid()

    def loss(self, scenes: Scenes, images: Tensor) -> Tensor:
        objects, rows = scenes.objects[scenes.present], scenes.present.nonzero()[:, 0]
        labels = [functional.one_hot(objects[:, i].long(), n) for i, n in enumerate(LABELS)]
        targets = torch.cat([*labels, objects[:, 3:] / SIDE, torch.ones_like(objects[:, :1])], 1)
        outputs = self(images)
        # No error reaches 1, where the Huber loss stops being quadratic. Empty slots aim at zero.
        empty = outputs.square().sum(-1)
        cost = (outputs[rows] - targets[:, None]).square().sum(-1) - empty[rows]
        matched = cost.gather(1, assign(cost, scenes.count)[:, None])
        return (matched.sum() + empty.sum()) / (2 * len(images))

    @torch.no_grad()
    def predict(self, images: Tensor, most: int) -> list[list[dict[str, Any]]]:
        """Every slot of each image, with its confidence."""
        outputs = self(images, max(MOST, most) + 1)
        *labels, position, confidence = outputs.split([*LABELS, 2, 1], -1)
        packed = torch.cat([*(part.argmax(-1, True) for part in labels), SIDE * position], -1)
        return [
            [each | {"confidence": p} for each, p in zip(programs.shapes.describe(objects), probs)]
            for objects, probs in zip(packed, confidence[..., 0].tolist())
        ]


def train_guide(work: Path, steps: int, batch: int, device: str | None) -> None:
    def watch(step: int, guide: Guide) -> None:
        if step in snapshots(steps):
            guide.save(work / f"guide-{step}.safetensors")

    out = work / f"guide-{steps}.safetensors"
    options: dict[str, Any] = {"batch": batch, "device": device, "out": out, "watch": watch}
    inference.compile(training_scene(), steps=steps, backbone="sa-mesh", **options)


def train_baseline(work: Path, steps: int, batch: int, device: str | None) -> None:
    scene, where = training_scene(), resolve_device(device)
    with seeded(0, where):
        network, data = Baseline().to(where), scene.prior(where).sample(DATA_SET, scene.ladder())

    def save(step: int) -> None:
        storage.save(work / f"baseline-{step}.safetensors", "baseline", network.state_dict())

    def loss(step: int) -> Tensor:
        if step in snapshots(steps):
            save(step)
        scenes = data[torch.randint(DATA_SET, (batch,), device=where)]
        return network.loss(scenes, scene.observe(scenes))

    options: dict[str, Any] = {"checkpoint": work / "baseline.checkpoint", "progress": "baseline"}
    train(network, loss, optimizers(network, "sa-mesh"), steps=steps, seed=0, job=batch, **options)
    save(steps)


def ensure_trained(work: Path, steps: int, batch: int, device: str | None) -> dict[str, float]:
    """Train whichever network ``work`` lacks, and return the CPU seconds that each took."""
    seconds = {}
    for name, fit in (("guide", train_guide), ("baseline", train_baseline)):
        record = work / f"{name}.json"
        if not record.exists():
            start = time.process_time()
            fit(work, steps, batch, device)
            record.write_text(json.dumps([steps, batch, time.process_time() - start]))
        *trained, seconds[name] = json.loads(record.read_text())
        if trained != [steps, batch]:
            raise SystemExit(f"{work} holds a run of {trained[0]} steps of {trained[1]} images")
    return seconds


def load_baseline(work: Path, step: int) -> Baseline:
    network = Baseline()
    network.load_state_dict(storage.load(work / f"baseline-{step}.safetensors", "baseline")[0])
    return network.eval()
