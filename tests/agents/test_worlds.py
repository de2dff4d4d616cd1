"""Recording, and the shipped models on their own worlds."""

import json

import numpy as np
import pytest

from unrender import agents
from unrender.agents import episodes, evaluation
from unrender.cli import main

gymnasium = pytest.importorskip("gymnasium")


@pytest.mark.parametrize(
    ("world", "count", "least"), [("minigrid", 25, 90), ("overcooked", 6, 78), ("mpe", 12, 88)]
)
def test_a_shipped_model_predicts_actions_and_goals(world, count, least):
    """The bounds are some four standard errors below the full benchmark's figures."""
    observer = agents.load(world)
    cases = evaluation.collect(world, observer.perception, count, seed=1)
    scores = evaluation.score(world, observer.model, cases)
    for split in ("familiar", "novel"):
        assert min(scores["action"][split], scores["goal"][split]) > least
        assert scores["action"][split] > scores["action_majority"][split] + 15
        assert min(scores["inverse"][split], scores["count"][split]) > 95


def test_evaluate_writes_scores_and_keeps_those_of_another_run(tmp_path, capsys):
    command = ["agents", "evaluate", "minigrid", "--out", str(tmp_path), "--episodes", "2"]
    assert main(command) == 0
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["format"] == 1
    assert all(
        {"familiar", "novel"} < set(scores[k]) for k in ("action", "goal", "action_supervised")
    )
    assert main([*command, "--seed", "1"]) == 1
    assert "--overwrite" in capsys.readouterr().err


def test_an_interrupted_recording_continues_with_the_same_episodes(tmp_path, monkeypatch):
    whole = agents.record("minigrid", tmp_path / "whole", episodes=3)
    play, calls = episodes.play, []

    def failing(*args, **kwargs):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return play(*args, **kwargs)

    monkeypatch.setattr(episodes, "play", failing)
    command = ["agents", "record", "minigrid", "--out", str(tmp_path / "cut"), "--episodes", "3"]
    assert (main(command), main(command), len(calls)) == (130, 0, 4)
    for path in whole:
        assert np.array_equal(
            np.load(path)["frames"], np.load(tmp_path / "cut" / path.name)["frames"]
        )
    assert main([*command, "--variant", "novel"]) == 1


def test_any_environment_that_renders_can_be_recorded(tmp_path):
    from mpe2 import simple_tag_v4

    cart = gymnasium.make("minigrid:MiniGrid-Empty-5x5-v0", render_mode="rgb_array")
    for name, env, count in (
        ("one", cart, 1),
        ("many", simple_tag_v4.env(render_mode="rgb_array"), 4),
    ):
        (path,) = agents.record(env, tmp_path / name, episodes=1, steps=3, size=(40, 40))
        episode = np.load(path)
        assert (episode["frames"].shape, episode["actions"].shape) == ((4, 40, 40, 3), (3, count))


def test_the_mpe_camera_is_still_and_its_actions_show_one_frame_late():
    episode = episodes.Demonstrations("mpe")(0)
    assert np.ptp(episode["positions"][:, 2:], axis=0).max() == 0
    assert episode["actions"][0].any() and np.array_equal(*episode["frames"][:2])
    assert not np.array_equal(*episode["frames"][1:3])
