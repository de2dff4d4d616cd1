"""Overcooked on cogrid: two cooks fill pots with onions, plate the soup and deliver it."""

import copy
from typing import Any

import numpy as np
from cogrid.cogrid_env import CoGridEnv
from cogrid.envs import cramped_room_config
from cogrid.envs.overcooked.agent import OvercookedAgent
from gymnasium.spaces import Box, Discrete

from unrender.agents.worlds import WORLDS, grids

TILE = 10
LAYOUT = (
    "CCUCCUCC",
    "C      C",
    "O      C",
    "C +  + C",
    "C      @",
    "C      C",
    "C      C",
    "CCC=CCCC",
)
_ACTIONS = WORLDS["overcooked"].actions
_COLOURS = ((235, 40, 40), (60, 90, 255))
_MOVES, _INTERACT, _WAIT = (3, 1, 2, 0), 4, 6  # cogrid's compass actions; moves by direction
_POT_SIZE, _COOKING_STEPS = 3, 30
_CONTENTS, _TIMER = "overcooked.pot_contents", "overcooked.pot_timer"


class Kitchen(CoGridEnv):
    """The paper's five actions over cogrid's compass moves. ``novel`` flips the kitchen."""

    def __init__(self, variant: str, render_mode: str | None) -> None:
        rows = list(LAYOUT if variant == "familiar" else LAYOUT[::-1])
        config = copy.deepcopy(cramped_room_config) | {
            "features": ["agent_position"],
            "rewards": [],
            "grid": {"layout_fn": lambda **_: ("kitchen", rows, np.zeros((len(rows),) * 2))},
        }
        super().__init__(config, render_mode=render_mode, agent_class=OvercookedAgent)
        self.tile_size, self.render_mode = TILE, render_mode
        marks = {(x, y): mark for y, row in enumerate(rows) for x, mark in enumerate(row)}
        self.floor = {cell for cell, mark in marks.items() if mark in " +"}
        self.stations = [cell for kind in "UO=@" for cell, mark in marks.items() if mark == kind]
        self.onions, self.plates, self.hatch = range(len(self.stations) - 3, len(self.stations))
        self.action_spaces = {agent: Discrete(len(_ACTIONS)) for agent in self.possible_agents}
        self._observation_space = Box(0, len(rows), (2,), np.int32)

    def observation_space(self, agent: int) -> Box:
        return self._observation_space

    def update_grid_agents(self) -> None:
        super().update_grid_agents()
        for agent, colour in zip(self.grid.grid_agents.values(), _COLOURS):
            agent.color = colour

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        """Start in the middle of a shift: any places, anything in hand, pots at any stage."""
        result = super().reset(seed=seed, options=options)
        random, state, kinds = self.np_random, self.get_state(), self._type_ids
        places = random.permutation(sorted(self.floor))[:2]
        state["agent_pos"] = places[:, ::-1].tolist()
        state["agent_dir"] = random.integers(4, size=2).tolist()
        while True:
            filled = random.integers(_POT_SIZE + 1, size=self.onions)
            hands = [
                random.choice(["", "onion"]),
                random.choice(["", "onion", "plate", "onion_soup"]),
            ]
            room = (_POT_SIZE - filled).sum()
            if hands.count("onion") <= room and hands.count("plate") <= (filled == _POT_SIZE).sum():
                break
        state["agent_inv"] = [[kinds.get(held, -1)] for held in hands]
        pots = state["extra_state"]
        pots[_CONTENTS]["data"] = [[kinds["onion"]] * n + [-1] * (_POT_SIZE - n) for n in filled]
        cooked = random.integers(_COOKING_STEPS, size=len(filled))
        pots[_TIMER]["data"] = np.where(filled == _POT_SIZE, cooked, _COOKING_STEPS).tolist()
        self.set_state(state)
        return result

    def step(self, actions: dict[int, int]) -> Any:
        state, compass = self.get_state(), {}
        for cook, action in actions.items():
            name, compass[cook] = _ACTIONS[action], _WAIT
            if name == "forward":
                compass[cook] = _MOVES[state["agent_dir"][cook]]
            elif name in ("left", "right"):
                state["agent_dir"][cook] = (state["agent_dir"][cook] + (-1, 1)[name == "right"]) % 4
            elif name == self._interaction(cook) and self._ahead(cook) in self.stations:
                compass[cook] = _INTERACT
        # The library would rebuild its objects twice and draw a frame that nobody reads.
        mode, self.render_mode = self.render_mode, None
        self.set_state(state)
        result = super().step(compass)
        self.render_mode = mode
        if mode is not None:
            self._sync_objects_from_state()
        return result

    def _pose(self, cook: int) -> grids.Pose:
        y, x = self._env_state.agent_pos[cook]
        return int(x), int(y), int(self._env_state.agent_dir[cook])

    def _ahead(self, cook: int) -> grids.Cell:
        x, y, direction = self._pose(cook)
        return x + grids.STEPS[direction][0], y + grids.STEPS[direction][1]

    def _held(self, cook: int) -> str:
        kind = self._env_state.agent_inv[cook, 0]
        return next((name for name, number in self._type_ids.items() if number == kind), "")

    def _interaction(self, cook: int) -> str:
        """Ladling soup on to a plate counts as picking it up."""
        return "pickup" if self._held(cook) in ("", "plate") else "putdown"

    def _goal(self, cook: int) -> int:
        """The station that a cook needs next. The red one fetches onions; the blue one serves."""
        held, other = self._held(cook), self._held(1 - cook)
        filled = (self._env_state.extra_state[_CONTENTS] > 0).sum(1)
        full = filled == _POT_SIZE
        if held == "onion_soup":
            return self.hatch
        if held == "plate":
            return int(np.where(full, self._env_state.extra_state[_TIMER], np.inf).argmin())
        if held == "onion":
            return int(np.where(full, -1, filled).argmax())
        room = (_POT_SIZE - filled).sum() - (other == "onion")
        return self.plates if cook == 1 and (full.any() or room == 0) else self.onions

    def _free(self, cook: int) -> set[grids.Cell]:
        return self.floor - {self._pose(1 - cook)[:2]}

    def expert(self) -> list[int]:
        return [_ACTIONS.index(self._choose(cook)) for cook in self.possible_agents]

    def _choose(self, cook: int) -> str:
        target = self.stations[self._goal(cook)]
        if self._ahead(cook) == target:
            return self._interaction(cook)
        # Go round the other cook, or queue behind one who stands at the station.
        route = grids.distances(self._free(cook), target) or grids.distances(self.floor, target)
        return grids.next_move(route, self._pose(cook))

    def truth(self) -> dict[str, Any]:
        cooks = self.possible_agents
        cells = [self._pose(cook)[:2] for cook in cooks] + self.stations
        return {
            "positions": (np.array(cells) + 0.5) * TILE - 0.5,
            "goals": [self._goal(cook) + len(cooks) for cook in cooks],
            "poses": [(*self._pose(cook), self._env_state.agent_inv[cook, 0]) for cook in cooks],
        }

    def states(self) -> Any:
        return [
            [
                *grids.egocentric(self._free(cook), self._pose(cook), self.stations[goal]),
                float(self._interaction(cook) == "pickup"),
            ]
            for cook in self.possible_agents
            for goal in [self._goal(cook)]
        ]
