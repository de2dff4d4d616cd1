"""The compact forward dynamics: change = the action's inertia × last step + its effect + noise.

An entity's next state depends on nothing but its own state and its own action, so the action cannot
be ignored. The noise is Student-t, and a collision is an outlier.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from programs.agents.looks import CHANGE

_FREEDOM = 4.0
_FINEST = 0.06  # the least noise in a displacement, as a share of the typical step
_LOOK_NOISE = 0.12


def _student(squares: Tensor, scale: Tensor, dimensions: int) -> Tensor:
    """The log density of an isotropic Student-t, at this squared distance from its centre."""
    half = (_FREEDOM + dimensions) / 2
    constant = math.lgamma(half) - math.lgamma(_FREEDOM / 2)
    constant -= dimensions / 2 * math.log(_FREEDOM * math.pi)
    return constant - dimensions * scale.log() - half * torch.log1p(squares / scale**2 / _FREEDOM)


class Effects(nn.Module):
    inertia: Tensor  #: ``[actions]``: 0 for a step that sets the velocity, 1 for a push
    start: Tensor  #: ``[actions, CHANGE]``, from :meth:`fit`
    scale: Tensor  #: ``[actions]``: the noise in each one's displacement

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.register_buffer("inertia", torch.zeros(actions))
        self.register_buffer("start", torch.zeros(actions, CHANGE))
        self.register_buffer("scale", torch.ones(actions))
        self.shift = nn.Parameter(torch.zeros(actions, CHANGE))

    @property
    def effect(self) -> Tensor:
        return self.start + 0.03 * self.shift  # gradient steps refine what EM found, slowly

    def mean(self, velocity: Tensor, action: Tensor) -> Tensor:
        carried = self.inertia[action, None] * velocity
        return self.effect[action] + functional.pad(carried, (0, CHANGE - 2))

    def means(self, velocity: Tensor) -> Tensor:
        """``[..., actions, CHANGE]``: the expected change under every action."""
        return self.mean(
            velocity[..., None, :], torch.arange(len(self.scale), device=velocity.device)
        )

    def sample(self, velocity: Tensor, action: Tensor) -> Tensor:
        noise = torch.distributions.Gamma(*velocity.new_full((2,), _FREEDOM / 2)).sample(
            action.shape
        )
        noise = torch.randn_like(velocity) * (self.scale[action] / noise.sqrt())[..., None]
        return self.mean(velocity, action) + functional.pad(noise, (0, CHANGE - 2))

    def _squares(self, velocity: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        squares = (change[..., None, :] - self.means(velocity)).square()
        return squares[..., :2].sum(-1), squares[..., 2:].sum(-1)

    def log_prob(self, velocity: Tensor, change: Tensor) -> Tensor:
        """``[..., actions]``: the change's log density under each action."""
        step, look = self._squares(velocity, change)
        looks = _student(look, look.new_full((), _LOOK_NOISE), CHANGE - 2)
        return _student(step, self.scale, 2) + looks

    @torch.no_grad()
    def fit(self, velocity: Tensor, change: Tensor) -> None:
        """k-means++ and EM from several inertias. A random start finds only the majority action."""
        results = []
        for inertias in ([0.0], [0.75], [1.0], [0.0, 1.0]):
            self._seed(velocity, change, velocity.new_tensor(inertias))
            fit = self._maximise(velocity, change)
            results.append((fit, {name: each.clone() for name, each in self.state_dict().items()}))
        self.load_state_dict(max(results, key=lambda result: result[0])[1])

    def _seed(self, velocity: Tensor, change: Tensor, inertias: Tensor) -> None:
        pushes = change - functional.pad(inertias[:, None, None] * velocity, (0, CHANGE - 2))
        self.scale.fill_(2 * _FINEST)
        distance = torch.ones_like(change[:, 0])
        for action in range(len(self.start)):
            options = pushes[:, torch.multinomial(distance + 1e-9, 8, replacement=True)]
            left = torch.cdist(options, pushes).square().minimum(distance).flatten(0, 1)
            best = left.sum(1).argmin()
            self.start[action], distance = options.flatten(0, 1)[best], left[best]
            self.inertia[action] = inertias[best // 8]

    def _maximise(self, velocity: Tensor, change: Tensor) -> float:
        shares = torch.zeros_like(self.scale)
        for _ in range(12):
            joint = self.log_prob(velocity, change) + shares
            owners, squares = joint.softmax(-1), self._squares(velocity, change)[0]
            weights = owners * (_FREEDOM + 2) / (_FREEDOM + squares / self.scale**2)
            totals = weights.sum(0)[:, None] + 1e-9
            usual, outcome = weights.T @ velocity / totals, weights.T @ change / totals
            before, after = velocity[:, None] - usual, change[:, None, :2] - outcome[:, :2]
            moments = [(weights * (before * each).sum(-1)).sum(0) for each in (after, before)]
            self.inertia.copy_(((moments[0] + self.inertia) / (moments[1] + 1)).clamp(0, 1))
            fitted = outcome - functional.pad(self.inertia[:, None] * usual, (0, CHANGE - 2))
            self.start.copy_(torch.where(totals > 1e-3, fitted, self.start))
            spread = ((weights * squares).sum(0) + 4 * _FINEST**2) / (2 * owners.sum(0) + 1)
            self.scale.copy_(spread.sqrt().clamp(min=_FINEST))
            shares = (owners.mean(0) + 1e-6).log()
        return float(joint.logsumexp(-1).mean())
