"""Everything that is learnt from video, as one object and one file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from guides import storage
from guides.agents.detection import Placement
from guides.agents.perception import Perception, Sighting, glimpses
from inference.agents import filtering, futures
from inference.agents.reading import Reading, read
from inference.diagnostics.posterior import Posterior
from inference.learning.svi import svi
from programs.agents.chain import Mover
from programs.agents.model import AgentModel
from programs.agents.picture import Picture
from programs.context import Device, resolve_device, seeded
from renderers.files.videos import Clip, find_clips
from renderers.slots import paste

KIND = "agent model"
MOST_FUTURES = 1_000_000  #: samples × steps in one call


def fit_picture(
    perception: Perception, clips: Sequence[Clip], seed: int, device: Device, steps: int = 60
) -> Picture:
    """Refine the glimpses, each cut from a single frame, by SVI on many frames."""
    picture, stills = Picture(perception.album()), perception.stills(clips)
    if stills is not None:
        frames = stills.to(resolve_device(device))

        def batch(step: int) -> list[Any]:
            return [frames[torch.randint(len(frames.kind), (2,), device=frames.kind.device)]]

        svi(picture, Placement(), batch, steps=steps, lr=0.01, seed=seed, device=device)
    return picture


@dataclass
class Futures:
    """Sampled futures. The first step of each is the frame that they start from."""

    positions: Tensor  #: ``[samples, steps + 1, entities, 2]``, in the user's pixels; NaN if absent
    frames: NDArray[np.uint8] | None  #: ``[samples, steps + 1, height, width, 3]``, at working size


@dataclass
class Observer:
    """A trained model: perception, the picture's decoder, and the agents' dynamics."""

    perception: Perception
    picture: Picture
    model: AgentModel
    training: dict[str, Any]  #: how it was made

    def see(self, video: Any, *, causal: bool = False) -> Sighting:
        """Track one video: a path, a folder of frames, an array or a :class:`Clip`."""
        clips = find_clips(video)
        if len(clips) > 1:
            raise ValueError(f"see takes one video, and this is {len(clips)}")
        return self.perception.see(clips[0], causal=causal)

    def read(self, sighting: Sighting) -> Reading:
        """Agency, goals, actions and surprise, by exact summation."""
        return read(self.model, sighting.tracks)

    def mover(self, sighting: Sighting, entity: int) -> Mover:
        """One entity's ``init``/``step`` model, for ``inference.smc`` or ``inference.exact``."""
        return filtering.mover(self.model, sighting.tracks, entity)

    def smc(self, sighting: Sighting, entity: int, **options: Any) -> Posterior:
        """One entity through the particle filter. The options are those of ``inference.smc``."""
        return filtering.particle_filter(self.model, sighting.tracks, entity, **options)

    @torch.no_grad()
    def rollouts(
        self,
        sighting: Sighting,
        frame: int,
        steps: int,
        *,
        samples: int = 1,
        decode: bool = True,
        seed: int | None = None,
    ) -> Futures:
        """What may happen in the ``steps`` frames after ``frame``, given the tracks up to it."""
        if not 0 <= frame < len(sighting.tracks):
            raise ValueError(f"frame must be from 0 to {len(sighting.tracks) - 1}, not {frame}")
        if steps < 1 or samples < 1 or steps * samples > MOST_FUTURES:
            raise ValueError(
                f"steps and samples must be positive, with a product to {MOST_FUTURES:,}"
            )

        def walls(position: Tensor) -> Tensor:
            return position.new_tensor(sighting.stage.slope_at(position.cpu().numpy()))

        with seeded(seed, self.model.rate.device):
            past = sighting.tracks[: frame + 1]
            states = futures.rollouts(self.model, past, steps, samples, walls).to(
                torch.device("cpu")
            )
        positions = sighting.to_source(states.position).where(states.present[..., None], torch.nan)
        if not decode:
            return Futures(positions, None)
        looks = torch.where(
            states.kind == states.kind[:, :1], sighting.looks[frame], states.kind - 1
        )
        cells = zip(*(each.flatten(0, 1) for each in (looks, states.position, states.present)))
        album, order = self.glimpses(sighting), past.radius[-1].argsort(descending=True)
        backdrop = torch.from_numpy(sighting.stage.backdrop).permute(2, 0, 1)
        pictures = (
            paste(backdrop, album[look[order]], at[order], on[order]) for look, at, on in cells
        )
        frames = np.stack(
            [each.clamp(0, 1).mul(255).round().byte().movedim(0, -1) for each in pictures]
        )
        return Futures(positions, frames.reshape(samples, steps + 1, *frames.shape[1:]))

    def glimpses(self, sighting: Sighting) -> Tensor:
        """A glimpse for each of the clip's looks: the learnt one where there is one."""
        album, learnt = glimpses(sighting.sprites), self.picture.album[1:].detach().cpu()
        margin = (album.shape[-1] - learnt.shape[-1]) // 2
        inside = album[: len(learnt), 3:] > 0  # beyond its outline, a glimpse may copy the backdrop
        album[: len(learnt)] = torch.nn.functional.pad(learnt.clamp(0, 1), [margin] * 4) * inside
        return album

    def save(self, path: storage.PathLike) -> None:
        parts = self.perception.tensors(), self.picture.state_dict(), self.model.state_dict()
        names = "perception", "picture", "model"
        tensors = {
            f"{n}/{key}": value for n, part in zip(names, parts) for key, value in part.items()
        }
        storage.save(path, KIND, tensors, training=self.training)

    @classmethod
    def load(cls, path: storage.PathLike, device: Device = None) -> "Observer":
        tensors, header = storage.load(path, KIND)

        def part(name: str) -> dict[str, Tensor]:
            return {k.split("/", 1)[1]: v for k, v in tensors.items() if k.startswith(f"{name}/")}

        try:
            perception, where = Perception.from_tensors(part("perception")), resolve_device(device)
            with seeded(0, torch.device("cpu")):
                model = AgentModel(len(perception.stage.sprites), perception.size)
            picture = Picture(tensors["picture/album"])
            model.load_state_dict(part("model"))
            picture.load_state_dict(part("picture"))
            return cls(perception, picture, model.to(where).eval(), header["training"])
        except (KeyError, RuntimeError) as error:
            raise ValueError(f"{path} is not a whole agent model: {error}") from error
