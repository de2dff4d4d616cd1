"""A scene's objects as Pyro sample sites: one site for each name, in a plate of slots."""

from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from programs.batch import Scenes
from programs.prior import Prior
from programs.sites import Site


class _AcrossSlots(dist.TorchDistribution):
    """One site of every slot, given the sites before it, which ``rows`` holds."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, prior: Prior, site: Site, rows: Tensor, world: Tensor, drawn: Tensor | None):
        self.program, self.site, self.rows, self.drawn = prior.each, site, rows, drawn
        self.world = world.expand(len(rows), -1)
        super().__init__(rows.shape[:1], site.example.shape, validate_args=False)

    @property
    def support(self) -> Any:
        constraints = torch.distributions.constraints
        return constraints.dependent(is_discrete=self.site.discrete, event_dim=self.event_dim)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        rows = self.drawn
        if rows is None:
            rows = self.program.run(self.rows, self.world, "draw").values
        return self.program.layout.unpack(rows)[self.site.name]

    def log_prob(self, value: Tensor) -> Tensor:
        layout = self.program.layout
        later = {site.name: site.example.expand(len(value), *site.example.shape) for site in layout}
        rows = layout.pack({self.site.name: value}, self.rows)
        rows = rows.where(~rows.isnan(), layout.pack(later, rows))
        log_probs = self.program.run(rows, self.world).log_probs
        return log_probs[:, layout.names.index(self.site.name)].to(rows.dtype)


def sample_objects(prior: Prior, count: Tensor, world: Tensor) -> Scenes:
    """Sample every slot. The slots past ``count`` are masked out."""
    slots = prior.slots if prior.count.capped is not None else max(int(count), 1)
    present = torch.arange(slots, device=prior.device) < count
    # Sites drawn one by one would ignore the interaction, so such a scene is drawn whole.
    drawn = prior.populate(count[None], world[None]).objects[0] if prior.interaction else None
    rows = prior.each.blank(slots)
    with pyro.plate("objects", slots), pyro.poutine.mask(mask=present):
        for site in prior.each.layout:
            value = pyro.sample(site.name, _AcrossSlots(prior, site, rows, world, drawn))
            rows = prior.each.layout.pack({site.name: value}, rows)
    depth = torch.arange(slots, device=prior.device)[None] / slots
    scenes = Scenes(rows[None], present[None], depth, world[None], torch.zeros_like(count)[None])
    if prior.interaction:
        energy = prior.interaction.total(scenes.objects, scenes.present, depth)[0]
        pyro.factor("interaction", (energy - prior.log_normalisers(world)[count]).float())
    return scenes
