"""MPE's ``simple_spread``: agents share out three landmarks and cover them."""

from typing import Any

import numpy as np
import pygame
from mpe2._mpe_utils.core import Landmark
from mpe2.simple_spread.simple_spread import raw_env
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist, pdist

LANDMARKS = 3
CAMERA = 1.15  # the coordinate that is drawn at nine tenths of the way to the frame's edge
_APART, _COVERED = 0.35, 0.2
_PUSHES = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])
_COAST, _NUDGE = 0.4, 0.2  # an agent coasts for _COAST × velocity, and a push adds _NUDGE to that


class Spread(raw_env):
    """Two agents, or three when ``novel``. An episode ends when each has covered its landmark."""

    def __init__(self, variant: str, render_mode: str | None) -> None:
        super().__init__(N=LANDMARKS, max_cycles=1000, render_mode=render_mode)
        agents = 2 if variant == "familiar" else 3
        del self.world.agents[agents:], self.possible_agents[agents:]
        self._agent_selector.reinit(self.possible_agents[:])
        self.scenario.is_terminal = lambda world: self._covered()
        self._pin = Landmark()
        self._pin.size, self._pin.color = 0.0, np.ones(3)
        self._pin.state.p_pos = np.full(2, CAMERA)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        super().reset(seed, options)
        while pdist(self._places(self.world.entities)).min() < _APART:
            super().reset()
        self.original_cam_range = CAMERA
        costs = cdist(self._places(self.world.agents), self._places(self.world.landmarks))
        self.targets = linear_sum_assignment(costs)[1]

    def render(self) -> Any:
        """The library's frame, copied row by row, which is several times quicker."""
        self.draw()
        pixels = np.frombuffer(pygame.image.tobytes(self.screen, "RGB"), np.uint8)
        return pixels.reshape(self.height, self.width, 3)

    def draw(self) -> None:
        """The library zooms to fit its entities, so an unseen one in the corner holds it still."""
        entities = self.world.entities
        actual = [entity.state.p_pos for entity in entities]
        for entity in entities:
            entity.state.p_pos = entity.state.p_pos.clip(-CAMERA, CAMERA)
        self.world.landmarks.append(self._pin)
        super().draw()
        self.world.landmarks.pop()
        for entity, place in zip(entities, actual):
            entity.state.p_pos = place

    @staticmethod
    def _places(entities: list[Any]) -> Any:
        return np.array([entity.state.p_pos for entity in entities])

    def _offsets(self) -> Any:
        return self._places(self.world.landmarks)[self.targets] - self._places(self.world.agents)

    def _velocities(self) -> Any:
        return np.array([agent.state.p_vel for agent in self.world.agents])

    def _covered(self) -> bool:
        return bool(np.linalg.norm(self._offsets(), axis=1).max() < _COVERED)

    def expert(self) -> list[int]:
        """The push that brings the place where the agent would coast to a halt nearest its goal."""
        miss = self._offsets() - _COAST * self._velocities()
        return cdist(miss, _NUDGE * _PUSHES).argmin(1).tolist()

    def truth(self) -> dict[str, Any]:
        places = self._places(self.world.entities).clip(-CAMERA, CAMERA)
        return {
            "positions": (places * [1, -1] * 0.45 / CAMERA + 0.5) * self.width - 0.5,
            "goals": self.targets + len(self.targets),
            "poses": self._velocities(),
        }

    def states(self) -> Any:
        return np.hstack([self._offsets(), self._velocities()]) * 4
