"""Episodes from any Gymnasium or PettingZoo environment that renders.

An episode file is a compressed ``.npz``: ``format``, ``frames`` as ``[T + 1, height, width, 3]``,
``actions`` as ``[T, agents]``, and whatever the environment's ``truth()`` gives for each frame.
Every episode has a seed of its own, so an interrupted recording carries on with the same episodes.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from guides.storage import PathLike, atomic
from programs.context import derive_seed
from renderers.files.videos import EPISODE_FORMAT, Size, resize
from unrender.agents.worlds import FRAME_SIZE, WORLDS

Episode = dict[str, Any]
Policy = Callable[[Any], Any]


def play(
    env: Any, policy: Policy | None, *, steps: int, seed: int, size: Size | None = None
) -> Episode:
    """One episode. ``policy`` maps what ``env.step`` observes to what it takes; None is random."""
    several = hasattr(env, "possible_agents")
    observation, _ = env.reset(seed=seed)
    spaces = {a: env.action_space(a) for a in env.possible_agents} if several else {}
    for index, space in enumerate(spaces.values() if several else [env.action_space]):
        space.seed(derive_seed(seed, index))
    rows, actions = [_look(env, size)], []
    for _ in range(steps):
        if policy is not None:
            action = policy(observation)
        else:
            action = (
                {a: spaces[a].sample() for a in env.agents}
                if several
                else env.action_space.sample()
            )
        observation, _, ended, cut, _ = env.step(action)
        actions.append(list(action.values()) if several else [action])
        rows.append(_look(env, size))
        if not env.agents if several else ended or cut:
            break
    episode = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    if len({len(each) for each in actions}) == 1:  # agents may leave a PettingZoo episode early
        episode["actions"] = np.array(actions)
    return episode


def _look(env: Any, size: Size | None) -> Episode:
    """The truth and the frame, in whose pixels the positions are; with no frame, the states."""
    inner = env.unwrapped
    row = dict(inner.truth()) if hasattr(inner, "truth") else {}
    if inner.render_mode == "rgb_array":
        frame = np.asarray(env.render(), np.uint8)
        row["frames"] = resize(frame, size) if size else frame
        if "positions" in row:
            scale = np.divide(row["frames"].shape[1::-1], frame.shape[1::-1])
            row["positions"] = (row["positions"] + 0.5) * scale - 0.5
    else:
        row["states"] = inner.states()
    return row


def _parallel(env: Any) -> Any:
    if not hasattr(env, "agent_iter"):
        return env
    from pettingzoo.utils.conversions import aec_to_parallel

    return aec_to_parallel(env)


class Demonstrations:
    """A world's scripted expert. With probability ``noise`` an agent acts at random instead."""

    def __init__(
        self, world: str, variant: str = "familiar", *, noise: float = 0.0, render: bool = True
    ) -> None:
        if world not in WORLDS:
            raise ValueError(f"the worlds are {', '.join(WORLDS)}, not {world!r}")
        if not 0 <= noise <= 1:
            raise ValueError(f"noise is a probability, not {noise}")
        self.world, self.noise = WORLDS[world], noise
        self.env = _parallel(self.world.make(variant, "rgb_array" if render else None))

    def __call__(self, seed: int) -> Episode:
        random = np.random.default_rng(derive_seed(seed, "noise"))

        def policy(_: Any) -> Any:
            actions = [
                int(random.integers(len(self.world.actions))) if random.random() < self.noise else a
                for a in self.env.unwrapped.expert()
            ]
            return (
                dict(zip(self.env.agents, actions)) if hasattr(self.env, "agents") else actions[0]
            )

        return play(self.env, policy, steps=self.world.steps, seed=seed, size=FRAME_SIZE)

    def episodes(self, count: int, *purpose: object) -> Iterator[Episode]:
        """Episodes whose seeds follow from ``purpose``, and so belong to no other split."""
        return (self(derive_seed(*purpose, index)) for index in range(count))


def record(
    env: Any,
    out: PathLike,
    *,
    episodes: int | None = None,
    policy: Policy | None = None,
    steps: int = 30,
    size: Size | None = None,
    variant: str = "familiar",
    noise: float = 0.0,
    seed: int = 0,
    progress: bool = False,
) -> list[Path]:
    """Write episodes to the folder ``out``, passing over those that are already there.

    Args:
        env: A world's name, which takes ``variant`` and ``noise``; or an environment made with
            ``render_mode="rgb_array"``, which takes ``policy``, ``steps`` and ``size``.
    """
    source: Callable[[int], Episode]
    if isinstance(env, str):
        source = Demonstrations(env, variant, noise=noise)
        episodes = WORLDS[env].episodes if episodes is None else episodes
        job: dict[str, Any] = {"world": env, "variant": variant, "noise": noise}
    else:
        if env.unwrapped.render_mode != "rgb_array":
            raise ValueError('make the environment with render_mode="rgb_array" to record it')
        parallel = _parallel(env)
        episodes = 300 if episodes is None else episodes
        job = {"world": type(env.unwrapped).__qualname__, "steps": steps, "size": size}

        def source(seed: int) -> Episode:
            return play(parallel, policy, steps=steps, seed=seed, size=size)

    if episodes < 1:
        raise ValueError(f"episodes must be at least 1, not {episodes}")
    _claim(Path(out), {"format": EPISODE_FORMAT, **job, "seed": seed})
    paths = [Path(out) / f"episode-{index:06}.npz" for index in range(episodes)]
    for index, path in enumerate(tqdm(paths, "recording", disable=not progress)):
        if not path.exists():
            episode = source(derive_seed("record", seed, index))
            with atomic(path) as scratch:
                np.savez_compressed(scratch, format=EPISODE_FORMAT, **episode)
    return paths


def _claim(folder: Path, job: dict[str, Any]) -> None:
    """Note what the folder is for, and refuse one that holds another recording."""
    path, text = folder / "recording.json", json.dumps(job)
    if path.exists() and path.read_text() != text:
        raise ValueError(f"{folder} holds another recording ({path.read_text()}); use a new folder")
    with atomic(path) as scratch:
        scratch.write_text(text)
