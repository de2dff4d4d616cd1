"""Minigrid: fetch one object from a room of walls and distractors."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from minigrid.core.grid import Grid
from minigrid.core.mission import MissionSpace
from minigrid.core.world_object import Ball, Box, Key, Wall
from minigrid.minigrid_env import MiniGridEnv

from unrender.agents.worlds import WORLDS, grids

TILE = 8
OBSTACLES, DISTRACTORS = 4, 3
_COLOURS = ("blue", "purple", "yellow", "grey")
_FAMILIAR = [(kind, colour) for kind in (Ball, Key, Box) for colour in _COLOURS]
_UNSEEN = [(Ball, "red"), (Box, "red"), (Ball, "green"), (Key, "green")]


class Fetch(MiniGridEnv):
    """The goal is a green box, or a red key when ``novel``. ``all-novel`` hides it among others."""

    def __init__(self, variant: str, render_mode: str | None) -> None:
        self.variant = variant
        super().__init__(
            MissionSpace(lambda: "fetch the goal"),
            grid_size=10,
            highlight=False,  # the field of view would give away the agent's heading
            tile_size=TILE,
            render_mode=render_mode,
        )
        self.action_space = Discrete(4)

    def _gen_grid(self, width: int, height: int) -> None:
        looks = _UNSEEN if self.variant == "all-novel" else _FAMILIAR
        while True:
            self.grid = Grid(width, height)
            self.grid.wall_rect(0, 0, width, height)
            self.agent_pos = (-1, -1)
            things: list[Any] = [Box("green") if self.variant == "familiar" else Key("red")]
            for index in self.np_random.integers(len(looks), size=DISTRACTORS):
                things.append(looks[index][0](looks[index][1]))
            things += [Wall() for _ in range(OBSTACLES)]
            self.cells = [(int(x), int(y)) for x, y in map(self.place_obj, things)]
            self.place_agent()
            self.free = {(x, y) for x in range(1, width - 1) for y in range(1, height - 1)}
            self.free -= set(self.cells)
            self.remaining = grids.distances(self.free, self.cells[0])
            if self.remaining.get(self._pose, 0) >= 2:
                return

    @property
    def _pose(self) -> grids.Pose:
        return int(self.agent_pos[0]), int(self.agent_pos[1]), int(self.agent_dir)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if action == self.actions.pickup and self.remaining[self._pose] > 0:
            action = self.actions.done  # only the goal can be lifted
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, self.carrying is not None, truncated, info

    def expert(self) -> list[int]:
        arrived = self.remaining[self._pose] == 0
        move = "pickup" if arrived else grids.next_move(self.remaining, self._pose)
        return [WORLDS["minigrid"].actions.index(move)]

    def truth(self) -> dict[str, Any]:
        positions = (np.array([self._pose[:2], *self.cells]) + 0.5) * TILE - 0.5
        if self.carrying is not None:
            positions[1] = np.nan
        return {
            "positions": positions,
            "goals": [1],
            "poses": [(*self._pose, self.carrying is not None)],
        }

    def states(self) -> Any:
        return [grids.egocentric(self.free, self._pose, self.cells[0])]
