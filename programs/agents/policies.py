"""How an entity picks its next action: for the sake of a goal, or by habit.

Every network here works on rows. A row is one entity, ``me``, in one frame, with every position
taken relative to it and turned to its heading.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from programs.agents.effects import Effects
from programs.agents.looks import MEMORY, Looks, Situation, rotate

_OWN, _PLACE, _EMBEDDING = 13, 9, 8
_OBSTACLES = 5
_SLIP = 0.003  # how often any entity takes an action at random


def _mlp(*widths: int) -> nn.Sequential:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


def _with_slips(logits: Tensor) -> Tensor:
    return logits.softmax(-1) * (1 - _SLIP) + _SLIP / logits.shape[-1]


class View:
    """The scene from each row's entity. ``state`` is ``[rows, entities]``, ``me`` is ``[rows]``."""

    def __init__(self, looks: Looks, state: Situation, me: Tensor, size: tuple[int, int]) -> None:
        self.state, self.speed, self.size = state, looks.speed, size
        self.rows, self.me = torch.arange(len(me), device=me.device), me
        self.mine = mine = state[self.rows, me]
        self.heading = looks.heading[mine.kind]
        self.family, self.mobility = looks.family[state.kind], looks.mobility[state.kind]
        self.is_me = functional.one_hot(me, state.entities).bool()
        self.others = state.present & ~self.is_me
        self.offset = self._turned(state.position - mine.position[:, None])
        self.distance = self.offset.norm(dim=-1)
        self.direction = self.offset / (self.distance[..., None] + 1e-3)
        self.gap = self.distance - state.radius - mine.radius[:, None]
        self.contact = (4 * (1 - self.gap / self.speed)).sigmoid() * self.others
        self.velocities = self._turned(state.trail[:, :, 0]) / self.speed
        self.walls = self._turned(state.wall)
        trail = self._turned(mine.trail) / self.speed
        self.velocity, age = trail[:, 0], mine.age[:, None]
        known = torch.arange(2, MEMORY + 1, device=me.device) <= age
        unrest = (trail.diff(dim=1).norm(dim=-1) * known).sum(1, keepdim=True) / age.clamp(min=2)
        past = [trail[:, :span].sum(1) / age.clamp(1, span) for span in (3, MEMORY)]
        flags = torch.cat([age == 0, age / MEMORY, mine.altered[:, None]], 1)
        recent = [self.velocity, (self.velocity - past[0]) * 2, (self.velocity - past[1])]
        extras = [self.velocity.norm(dim=-1, keepdim=True), 2 * unrest, self.walls[self.rows, me]]
        self.own = torch.cat([*recent, *extras, flags], -1).clamp(-4, 4)

    def _turned(self, vectors: Tensor) -> Tensor:
        return rotate(vectors, self.heading[:, None])

    def places(self) -> Tensor:
        """Where each entity is, at several scales."""
        steps, nearness = self.offset / self.speed, (-self.gap / 4).exp().clamp(max=3)
        far = self.offset * (4 / max(self.size))
        return torch.cat(
            [self.direction, steps.tanh(), (steps / 3).tanh(), far, nearness[..., None]], -1
        )

    def progress(self, changes: Tensor) -> Tensor:
        """``[rows, entities, changes]``: how far each change moves or turns me towards each."""
        return self.direction @ (changes[..., :2] + 0.7 * changes[..., 2:4]).mT

    def obstacles(self) -> Tensor:
        """``[rows, goals, obstacles, 13]``: the entities that lie most in the way of each goal."""
        goal, count = self.offset[:, :, None], self.state.entities
        apart = torch.cdist(self.offset, self.offset)
        itself = torch.eye(count, dtype=torch.bool, device=apart.device)
        detour = (self.distance[:, None] + apart).masked_fill(~self.others[:, None] | itself, 1e6)
        detour, which = detour.topk(min(_OBSTACLES, count), largest=False)
        rows, real = self.rows[:, None, None], (detour < 1e6)[..., None]
        # Having no obstacle is like having left one behind, which training does show.
        behind = -self.direction[:, :, None] * max(self.size) / 5
        mine = torch.where(real, self.offset[rows, which], behind)
        steps = torch.cat([mine, mine - goal], -1) / self.speed
        aim = (goal / self.speed).tanh().expand_as(mine)
        extras = [mine * (4 / max(self.size)), aim, self.mobility[rows, which, None] * real]
        return torch.cat([steps.tanh(), (-2 * steps**2).exp(), *extras], -1)

    def claims(self) -> Tensor:
        """``[rows, entities]``: the chance that each is mine if movers share out the nearest ones.

        These are the marginals of a matching, by belief propagation.
        """
        mover = (self.mobility > 0.5) & self.state.present | self.is_me
        distance = torch.cdist(self.offset, self.offset).double() * (80 / max(self.size))
        pairs = mover[:, :, None] & (self.state.present & ~mover)[:, None]
        wish, free = (-distance).exp() * pairs, torch.ones_like(distance)
        spare = 1e-40
        others = 1 - torch.eye(self.state.entities, dtype=wish.dtype, device=wish.device)
        for _ in range(6):
            free = 1 / (1 + others @ (wish / ((wish * free) @ others + spare)))
        mine = (wish * free)[self.rows, self.me]
        return (mine / (mine.sum(-1, keepdim=True) + spare)).float()


class Pursuit(nn.Module):
    """An agent's policy for each goal, its choice of goal, and when it chooses again."""

    def __init__(self, kinds: int, actions: int, width: int = 80) -> None:
        super().__init__()
        self.embedding = nn.Embedding(kinds + 1, _EMBEDDING)
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.own, self.goal = (
            nn.Linear(_OWN + _EMBEDDING, width),
            nn.Linear(_PLACE + 4 + _EMBEDDING, width),
        )
        self.obstacle, self.way = _mlp(13, 32, 32), nn.Linear(32, width, bias=False)
        nn.init.zeros_(self.way.weight)
        self.policy = _mlp(width, width, width, actions + 2)
        self.wish = _mlp(3 * _EMBEDDING + 4, 48, 48, 1)
        self.loyalty = nn.Parameter(torch.zeros(()))

    def forward(
        self, view: View, effects: Effects, careful: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """P(action | goal), P(goal | choosing afresh) and P(choosing afresh | goal).

        Args:
            careful: Whether to heed obstacles. Early in training they would stand in for the goal.
        """
        looks = 3 * self.embedding(view.family) * view.state.present[..., None]
        if self.training:  # so that a look which is new later on gets the base rate
            strange = torch.rand(view.family.shape, device=looks.device) < 0.05
            looks = torch.where(
                (strange & view.others)[..., None], 3 * self.embedding.weight[0], looks
            )
        mine, places = looks[view.rows, view.me], view.places()
        hidden = self.own(torch.cat([view.own, mine], -1))[:, None]
        touched = looks * view.contact[..., None]  # a goal's look matters only on arrival
        goal = torch.cat([places, view.velocities.clamp(-4, 4), view.walls, touched], -1)
        hidden = hidden + self.goal(goal)
        if careful:
            hidden = hidden + self.way(self.obstacle(view.obstacles()).max(2).values)
        output = self.policy(functional.silu(hidden))
        logits, haste, restless = output[..., :-2], output[..., -2:-1], output[..., -1]
        progress = view.progress(effects.means(view.velocity).detach())
        policy = _with_slips(logits + functional.softplus(2 + 4 * haste) * progress.clamp(-2, 2))

        claim = view.claims()
        relation = [
            view.distance * (4 / max(view.size)),
            places[..., -1],
            claim,
            (claim + 0.01).log(),
        ]
        context = torch.cat([mine, looks.sum(1) / 3], -1)[:, None].expand(-1, looks.shape[1], -1)
        wish = 3 * self.wish(torch.cat([looks, context, torch.stack(relation, -1)], -1))[..., 0]
        # An entity that is alone has itself for a goal, and drops it as soon as it can.
        wish = wish.masked_fill(~view.others, -1e4).masked_fill(view.is_me, -1e3).softmax(-1)
        options = view.others.sum(-1, keepdim=True)
        wish = torch.where(
            options > 0, 0.998 * wish + 0.002 * view.others / options.clamp(min=1), wish
        )
        switch = (
            (2 * restless - 3 - 3 * self.loyalty * (wish + 0.01).log()).sigmoid().clamp(min=1e-3)
        )
        return policy, wish, torch.where(view.others, switch, 1.0)


class Habit(nn.Module):
    """Motion with no goal: it depends on the entity's own past and on whatever it touches."""

    def __init__(self, actions: int, width: int = 96) -> None:
        super().__init__()
        self.contact = _mlp(7, 32, 16)
        self.policy = _mlp(_OWN + 16 + 6, width, width, width, actions)

    def forward(self, view: View) -> Tensor:
        gap = view.gap / view.speed
        touch = (2 * (2 - gap)).sigmoid() * view.others
        relative = (view.velocities - view.velocity[:, None]).clamp(-4, 4)
        closing = (relative * view.direction).sum(-1, keepdim=True)
        pair = [
            view.direction,
            relative,
            closing,
            gap.clamp(-3, 5)[..., None],
            view.mobility[..., None],
        ]
        contacts = (self.contact(torch.cat(pair, -1)) * touch[..., None]).sum(1)
        ahead = view.mine.position + view.mine.trail[:, 0]
        edges = torch.cat([ahead, ahead.new_tensor(view.size) - 1 - ahead], -1)
        edges = ((edges - view.mine.radius[:, None]) / (-2 * view.speed)).clamp(max=1).exp()
        return _with_slips(self.policy(torch.cat([view.own, contacts, edges, view.heading], -1)))
