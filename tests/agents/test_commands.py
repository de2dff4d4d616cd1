"""``discover`` and ``train``, as their users meet them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.agents_agency import discovered, figures, save_h264
from guides import storage
from inference.learning import training
from unrender import agents
from unrender.agents import discovery
from unrender.cli import main

ROOT = Path(__file__).parents[2]


def truths(takes):
    return [(take.frames, take.positions[:, :2], take.is_agent) for take in takes]


def save(folder, takes, length=30):
    folder.mkdir(exist_ok=True)
    for number, take in enumerate(takes):
        np.savez(folder / f"{number}.npz", frames=take.frames[: length - number])
    return str(folder)


def weights(path):
    return storage.load(path, "agent model")[0]


def test_agents_are_told_from_their_passive_twins(observer, takes):
    found = discovered([take.frames for take in takes], truths(takes), observer)
    table = figures(*found, np.hstack([take.is_agent for take in takes]))
    assert table["AUC"] > 0.97 and table["Brier"] < 0.1 and table["within 3 px"] > 0.97


def test_the_goal_is_the_one_pursued(observer, takes):
    hits = []
    for take, video in zip(
        takes, agents.discover([t.frames for t in takes], model=observer)["videos"]
    ):
        agent = max(video["entities"], key=lambda entity: entity["agency"])
        for time, goal in enumerate(agent["goals"]):
            place = video["entities"][goal]["track"][time] if goal is not None else np.inf
            hits.append(np.linalg.norm(place - take.positions[time, take.goals[time, 0]]) < 3)
    assert np.mean(hits) > 0.75


def test_h264_and_four_times_the_size_give_the_same_agents(observer, takes, tmp_path):
    pytest.importorskip("av")
    takes = truths(takes[:5])
    clean = discovered([take[0] for take in takes], takes, observer)[0]
    movies = [save_h264(tmp_path / f"{n}.mp4", take[0]) for n, take in enumerate(takes)]
    large = [take[0].repeat(4, 1).repeat(4, 2) for take in takes]
    for videos, zoom in ((movies, 1), (large, 4)):
        agency, tracked = discovered(videos, takes, observer, zoom)
        assert np.array_equal(agency > 0.5, clean > 0.5) and tracked.mean() > 0.95


def test_one_clip_leaves_agency_near_its_prior(takes):
    (video,) = agents.discover(takes[0].frames)["videos"]
    movers = [entity["agency"] for entity in video["entities"] if entity["moves"]]
    assert len(movers) == 2 and max(abs(agency - 0.5) for agency in movers) < 0.1


def test_bad_clips_are_named_and_the_rest_are_written(takes, tmp_path, capsys):
    folder, out = save(tmp_path / "in", takes[:2], 12), tmp_path / "in" / "out"
    np.save(f"{folder}/<b>still.npy", takes[0].frames[[0] * 5])
    np.save(f"{folder}/pan.npy", [np.roll(f, t, 1) for t, f in enumerate(takes[0].frames[:20])])
    Path(folder, "broken.gif").write_text("x")
    command = ["agents", "discover", folder, "--out", str(out), "--steps", "3"]
    assert main(command) == 1
    said = capsys.readouterr().err
    for message in (
        "still.npy: nothing moves",
        "pan.npy: the camera moves",
        "broken.gif: it is unr",
    ):
        assert message in said
    first = (out / "agents.json").read_text()
    results = json.loads(first)
    assert [video["video_filename"] for video in results["videos"]] == ["0.npz", "1.npz"]
    for video, length in zip(results["videos"], (12, 11)):
        for entity in video["entities"]:
            assert {len(entity[key]) for key in ("track", "actions", "goals")} == {length}
        with Image.open(out / video["annotated"]) as clip:
            assert clip.n_frames == length
    report = (out / "report.html").read_text()
    assert "&lt;b&gt;still" in report and "<b>" not in report and "data:image/gif" in report
    assert main(command) == 1
    assert json.loads((out / "agents.json").read_text()) == results


def test_nothing_usable_is_an_error_for_each_clip(takes):
    pan = np.stack([np.roll(frame, time, 1) for time, frame in enumerate(takes[0].frames)])
    results = agents.discover([pan, takes[0].frames[[0, 0]]])
    assert not results["videos"] and len(results["errors"]) == 2


def test_discover_continues_and_keeps_other_results(model_file, takes, tmp_path, monkeypatch):
    folder, out = save(tmp_path / "in", takes[:3], 8), tmp_path / "out"
    describe, seen = discovery.describe, []

    def failing(observer, clip):
        seen.append(clip.name)
        if len(seen) == 2:
            raise KeyboardInterrupt
        return describe(observer, clip)

    monkeypatch.setattr(discovery, "describe", failing)
    command = ["agents", "discover", folder, "--out", str(out), "--model", str(model_file)]
    assert (main(command), main(command)) == (130, 0)
    assert seen == ["0.npz", "1.npz", "1.npz", "2.npz"]
    with pytest.raises(ValueError, match="--overwrite"):
        agents.discover(takes[4].frames, out, model=model_file)
    assert (
        len(agents.discover(takes[4].frames, out, model=model_file, overwrite=True)["videos"]) == 1
    )
    assert len(list((out / "clips").iterdir())) == 1


def test_discover_never_writes_among_its_inputs(model_file, takes, tmp_path):
    folder = save(tmp_path / "clips", takes[:1], 6)
    with pytest.raises(ValueError, match="among the inputs"):
        agents.discover(folder, tmp_path, model=model_file, overwrite=True)
    with pytest.raises(ValueError, match="never replaced"):
        agents.train(folder, f"{folder}/0.npz", overwrite=True)
    assert [path.name for path in tmp_path.rglob("*")] == ["clips", "0.npz"]


def test_training_resumes_to_the_same_weights(takes, tmp_path, monkeypatch):
    folder, (whole, cut) = save(tmp_path / "in", takes[:3], 12), (tmp_path / n for n in "ab")
    agents.train(folder, whole, steps=6)
    checkpoint, saved = training._save, []

    def failing(path, job, step, *rest):
        checkpoint(path, job, step, *rest)
        saved.append(step)
        if len(saved) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", -1)
    monkeypatch.setattr(training, "_save", failing)
    command = ["agents", "train", folder, "--out", str(cut), "--steps", "6"]
    assert (main(command), main(command), main(command)) == (130, 0, 0)
    assert saved == [1, 2, 3, 4, 5, 6]
    assert all(torch.equal(value, weights(cut)[name]) for name, value in weights(whole).items())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "in"]
    with pytest.raises(ValueError, match="--overwrite"):
        agents.train(folder, cut, steps=7)


def test_training_names_a_bad_episode(takes, tmp_path):
    folder = save(tmp_path, takes[:2], 6)
    for frames, message in (
        (takes[0].frames[:, :60], "is 80×60"),
        (takes[0].frames[:1], "two frames"),
    ):
        np.savez(tmp_path / "odd.npz", frames=frames)
        with pytest.raises(ValueError, match=f"odd.npz.*{message}"):
            agents.train(folder)


def test_a_file_that_is_not_a_model_is_refused(tmp_path):
    storage.save(tmp_path / "guide", "guide", {})
    storage.save(tmp_path / "hollow", "agent model", {})
    for name in ("guide", "hollow", "missing"):
        with pytest.raises(ValueError, match=name):
            agents.load(tmp_path / name)


def test_two_processes_end_with_the_same_weights(takes, tmp_path):
    script = tmp_path / "worker.py"
    script.write_text(
        "import sys, torch\n"
        "from unrender.agents import training\n"
        "from unrender.cli import main\n"
        "train, training._SHARD = training.train, 2\n"
        "def keeping(videos, out, **options):\n"
        "    train(videos, out, **options).save(f'{out}{torch.distributed.get_rank()}')\n"
        "training.train = keeping\n"
        "sys.exit(main(sys.argv[1:]))\n"
    )
    folder = save(tmp_path / "in", takes[:3], 12)
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [script, "agents", "train", folder, "--out", tmp_path / "m", "--steps", "4"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    subprocess.run(
        [sys.executable, *launch.split(), *command, "--device", "cpu"], env=environment, check=True
    )
    first, second = weights(tmp_path / "m0"), weights(tmp_path / "m1")
    assert all(torch.equal(value, second[name]) for name, value in first.items())
    assert first["model/experience"] == agents.train(folder, steps=1).model.experience
