"""What motion reveals about each known look: which way it faces, and whether it ever moves.

A triangle that always travels point first has a heading, and its four rotations are one *family*.
Policies work in the heading's frame and see only the family, so what is learnt facing one way holds
facing any other. A disc has no heading, and keeps the picture's axes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor, nn
from torch.nn import functional

from programs.agents.tracks import Tracks

MEMORY = 8  #: how many past steps an entity's state holds
CHANGE = 7  #: a step's length: displacement (2), turn (2) and change of colour (3)
_PATCH = 4.0  # pixels of full colour that count as a unit change


@dataclass
class Situation(Tracks):
    """The Markov state: slots, and each one's recent past."""

    trail: Tensor  #: ``[..., MEMORY, 2]``: its last displacements, the latest first
    age: Tensor  #: how many of those are known
    altered: Tensor  #: whether its family changed in the last step


def rotate(vector: Tensor, heading: Tensor) -> Tensor:
    """From the picture's axes to those in which ``heading`` is (1, 0)."""
    (x, y), (cos, sin) = vector.unbind(-1), heading.unbind(-1)
    return torch.stack([x * cos + y * sin, y * cos - x * sin], -1)


def _mirror(heading: Tensor) -> Tensor:
    return heading * heading.new_tensor([1.0, -1.0])


class Looks(nn.Module):
    """Tables by kind, where kind 0 is any look that training did not show."""

    heading: Tensor
    family: Tensor
    colour: Tensor
    mobility: Tensor  #: the share of the family's tracks that move
    speed: Tensor  #: a typical step, in pixels; the unit of all displacements

    def __init__(self, kinds: int) -> None:
        super().__init__()
        self.register_buffer("heading", torch.tensor([1.0, 0.0]).repeat(kinds + 1, 1))
        self.register_buffer("family", torch.arange(kinds + 1))
        self.register_buffer("colour", torch.zeros(kinds + 1, 3))
        self.register_buffer("mobility", torch.zeros(kinds + 1))
        self.register_buffer("speed", torch.ones(()))

    def fit(self, clips: Sequence[Tracks], album: Tensor) -> None:
        """Fill the tables by counting. ``album`` is each kind's premultiplied RGBA, centred."""
        count, columns = len(self.family), []
        for index, tracks in enumerate(clips):
            valid = tracks.seen[1:] & tracks.seen[:-1] & tracks.moves()
            steps = tracks.position.diff(dim=0)[valid]
            before, after = tracks.kind[:-1][valid], tracks.kind[1:][valid]
            columns.append((steps, before, after, torch.full_like(before, index)))
        steps, before, after, clip = (torch.cat(column) for column in zip(*columns))
        lengths = steps.norm(dim=-1)
        typical = lengths[lengths > lengths.quantile(0.9) / 3] if len(lengths) else lengths
        self.speed.fill_(max(float(typical.median()), 0.2) if len(typical) else 1.0)

        moving = lengths > self.speed / 2
        pairs, pair = (clip * count + before)[moving].unique(return_inverse=True)
        courses = _means(functional.normalize(steps[moving], dim=-1), pair, len(pairs))
        pull = _means(courses, pairs % count, count, doubt=1.5)  # each clip has one vote
        faces = pull.norm(dim=-1) > 0.8
        faces[0] = False
        self.heading[faces] = functional.normalize(pull[faces], dim=-1)

        # A look that was only ever seen on the spot faces the way of the one most like it.
        related = torch.zeros_like(faces).index_fill_(0, after[faces[before]], True) & ~faces
        related[0] = False
        if related.any():
            self.heading[related] = self.heading[faces][_nearest(album[related], album[faces])]
            faces |= related

        turned = (self.heading[before] * self.heading[after]).sum(-1) < 0.95
        turned &= faces[before] & faces[after]
        links = (before * count + after)[turned].bincount(minlength=count**2).view(count, count)
        links = (links > 1) & (links > 0.1 * links.sum(1, keepdim=True))
        self.family.copy_(torch.as_tensor(connected_components(links.cpu().numpy())[1]))
        self.colour.copy_(
            _means(album[:, :3].sum((2, 3)) / _PATCH, self.family, count)[self.family]
        )
        families = torch.cat([self.family[tracks.kind[tracks.opening]] for tracks in clips])
        moves = torch.cat([t.moves().expand_as(t.opening)[t.opening] for t in clips]).float()
        self.mobility.copy_(_means(moves[:, None], families, count)[self.family, 0])
        self.mobility[0] = 0.0

    def situate(self, tracks: Tracks) -> Situation:
        """Each frame's state, from that frame and those before it."""
        frames = torch.arange(len(tracks), device=tracks.kind.device)[:, None]
        kind = tracks.kind.gather(0, (frames * (tracks.kind > 0)).cummax(0).values)
        known = tracks.present & tracks.present.roll(1, 0) & (frames > 0)
        steps = (tracks.position - tracks.position.roll(1, 0)) * known[..., None]
        trail = functional.pad(steps, (0, 0, 0, 0, MEMORY - 1, 0)).unfold(0, MEMORY, 1)
        return Situation(
            **dict(tracks.items()) | {"kind": kind},
            trail=trail.flip(-1).mT,
            age=known.cumsum(0).clamp(max=MEMORY),
            altered=known & (self.family[kind] != self.family[kind.roll(1, 0)]),
        )

    def change(self, before: Situation, after: Situation) -> Tensor:
        """What happened between two states, in the earlier one's own frame."""
        heading = self.heading[before.kind]
        step = rotate(after.position - before.position, heading) / self.speed
        turn = rotate(self.heading[after.kind], heading) - heading.new_tensor([1.0, 0.0])
        # Resampling alters a travelling sprite's look, so colour counts only on the spot.
        counts = (step.norm(dim=-1) < 0.3) & (before.kind > 0)
        colour = (self.colour[after.kind] - self.colour[before.kind]) * counts[..., None]
        return torch.cat([step, turn, colour], -1)

    def advance(self, state: Situation, change: Tensor) -> Situation:
        """The state after ``change``, with the known look that comes nearest to the new one."""
        back = _mirror(self.heading[state.kind])
        step = rotate(change[..., :2], back) * self.speed
        heading = rotate(change[..., 2:4] + change.new_tensor([1.0, 0.0]), back)
        wanted = torch.cat([3 * heading, self.colour[state.kind] + change[..., 4:]], -1)
        nearest = torch.cdist(wanted, torch.cat([3 * self.heading, self.colour], -1)).argmin(-1)
        differs = (change[..., 2:].norm(dim=-1) > 0.2) & (state.kind > 0)
        kind = torch.where(differs, nearest, state.kind)
        new = {
            "position": state.position + step,
            "kind": kind,
            "opening": torch.zeros_like(state.opening),
            "trail": torch.cat([step[..., None, :], state.trail[..., :-1, :]], -2),
            "age": (state.age + 1).clamp(max=MEMORY),
            "altered": self.family[kind] != self.family[state.kind],
        }
        return Situation(**dict(state.items()) | new)


def _nearest(sprites: Tensor, others: Tensor) -> Tensor:
    """For each sprite, the other one that matches it best after a shift of up to two pixels."""
    overlap = functional.conv2d(sprites, others, padding=2).amax((2, 3))
    return (2 * overlap - others.square().sum((1, 2, 3))).argmax(1)


def _means(values: Tensor, groups: Tensor, count: int, doubt: float = 1e-6) -> Tensor:
    sums = values.new_zeros(count, values.shape[-1]).index_add_(0, groups, values)
    return sums / (groups.bincount(minlength=count)[:, None] + doubt)
