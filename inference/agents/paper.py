"""The VAD paper's own parts, trained as it describes. The full schedule needs a GPU."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from pyro.infer import TraceMeanField_ELBO
from torch import Tensor, nn

from guides import storage
from guides.agents.savi import SlotGuide
from inference.learning.svi import svi
from programs.agents.relational import Annealing, RelationalModel, Sizes
from programs.context import Device, resolve_device, seeded
from renderers.files.videos import Clip

KIND = "VAD paper model"
STEPS = 100_000


class PaperModel(nn.Module):
    def __init__(self, sizes: Sizes, seed: int = 0) -> None:
        super().__init__()
        self.sizes, self.record = sizes, dict[str, Any]()
        with seeded(seed, torch.device("cpu")):
            self.model, self.guide = RelationalModel(sizes), SlotGuide(sizes)

    def frames(self, clip: Clip) -> Tensor:
        """``[time, 3, side, side]``, as bytes."""
        return torch.from_numpy(np.stack([*clip.resized((self.sizes.side,) * 2)])).movedim(-1, 1)

    @torch.no_grad()
    def slots(self, clip: Clip) -> Tensor:
        """``[time, slots, size]``."""
        return self.guide.encoder(self.frames(clip)[None].to(self.guide.encoder.start) / 255)[0]

    def fit(
        self,
        clips: Sequence[Clip],
        *,
        steps: int = STEPS,
        batch: int = 16,
        lr: float = 4e-4,
        device: Device = None,
        **options: Any,
    ) -> Tensor:
        """Train on pairs of consecutive frames. ``options`` go to :func:`inference.svi`."""
        where, videos = resolve_device(device), [self.frames(clip) for clip in clips]
        pairs = [(video, start) for video in videos for start in range(len(video) - 1)]

        def data(step: int) -> tuple[Tensor, Annealing]:
            chosen = (pairs[i] for i in torch.randint(len(pairs), (batch,), device="cpu").tolist())
            frames = torch.stack([video[start : start + 2] for video, start in chosen])
            return frames.to(where) / 255, Annealing.at(step / steps)

        settings = {"steps": steps, "lr": lr, "elbo": TraceMeanField_ELBO(), "device": where}
        return svi(self.model, self.guide, data, schedule=lambda done: 1.0, **settings, **options)

    def save(self, path: storage.PathLike) -> None:
        storage.save(path, KIND, self.state_dict(), sizes=asdict(self.sizes), training=self.record)

    @classmethod
    def load(cls, path: storage.PathLike, device: Device = None) -> "PaperModel":
        tensors, header = storage.load(path, KIND)
        parts = cls(Sizes(**header["sizes"]))
        parts.load_state_dict(tensors)
        parts.record = header["training"]
        return parts.to(resolve_device(device)).eval()
