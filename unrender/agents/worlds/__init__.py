"""The paper's three worlds, on the libraries that it names, each with a scripted expert.

Besides its library's API, every environment has ``expert()``, the action of each agent, and
``truth()``, which only evaluation reads:

- ``positions``: every entity's place in pixels, agents first; NaN once it has left the picture.
- ``goals``: the entity that each agent pursues.
- ``poses``: each agent's own state. An action that leaves it alone does not change the picture.

Its ``states()`` are all that each agent's choice depends on, for the supervised ceiling.
"""

import os
from dataclasses import dataclass
from importlib import import_module
from typing import Any

FRAME_SIZE = (80, 80)


@dataclass(frozen=True)
class World:
    """What is known of a world without importing its library."""

    environment: str  #: ``module:class`` in this package
    actions: tuple[str, ...]
    steps: int  #: the longest episode
    episodes: int  #: how many are recorded for training by default
    tests: int  #: and how many are played for each split of an evaluation
    lag: int = 0  #: frames that pass before an action begins to show
    variants: tuple[str, ...] = ("familiar", "novel")

    def make(self, variant: str = "familiar", render_mode: str | None = "rgb_array") -> Any:
        if variant not in self.variants:
            raise ValueError(f"the variants are {', '.join(self.variants)}, not {variant!r}")
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        module, name = self.environment.split(":")
        try:
            environment = getattr(import_module(f"{__name__}.{module}"), name)
        except ModuleNotFoundError as error:
            raise ValueError(f"{error}: pip install 'unrender[worlds]'") from error
        return environment(variant, render_mode)


WORLDS = {
    "minigrid": World(
        "fetch:Fetch",
        ("left", "right", "forward", "pickup"),
        steps=31,
        episodes=2500,
        tests=300,
        variants=("familiar", "novel", "all-novel"),
    ),
    "overcooked": World(
        "kitchen:Kitchen",
        ("forward", "left", "right", "pickup", "putdown"),
        steps=24,
        episodes=600,
        tests=60,
    ),
    "mpe": World(
        "spread:Spread",
        ("stay", "left", "right", "down", "up"),
        steps=24,
        episodes=1500,
        tests=120,
        lag=1,
    ),
}


def splits(world: str) -> dict[str, tuple[str, float]]:
    """Each evaluation split's variant, and its share of random actions."""
    tests = {variant: (variant, 0.0) for variant in WORLDS[world].variants}
    return {"validation": ("familiar", 0.0), **tests, "noisy": ("familiar", 0.1)}
