"""Video as people have it reads as the same frames, or as an error that names the file."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from renderers.files import videos
from renderers.files.videos import Clip, find_clips, sample_evenly

FRAMES = np.zeros((6, 21, 33, 3), np.uint8)
for _time, _column in enumerate((0, 4, 4, 8, 12, 16)):  # two frames are the same
    FRAMES[_time, 2:8, _column : _column + 6] = 200, 100, 50


def only(source):
    (clip,) = find_clips(source)
    return np.stack(list(clip))


def save_movie(path, frames, rotation=0):
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb", rate=10, options={"crf": "0"})
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "rgb24"
        stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    "source",
    [
        FRAMES / 255,
        FRAMES.astype(np.uint16) * 257,
        list(FRAMES),
        [Image.fromarray(frame) for frame in FRAMES],
        torch.tensor(FRAMES).movedim(-1, 1) / 255,
        np.concatenate([FRAMES, np.full_like(FRAMES[..., :1], 255)], -1),
    ],
    ids=["float", "16-bit", "list", "pillow", "tensor", "rgba"],
)
def test_frames_in_memory(source):
    assert np.array_equal(only(source), FRAMES)


def test_a_gif_keeps_its_repeated_frames(tmp_path):
    first, *rest = map(Image.fromarray, FRAMES)
    first.save(tmp_path / "é 1.GIF", save_all=True, append_images=rest, duration=50)
    assert np.array_equal(only(tmp_path), FRAMES)


@pytest.mark.parametrize("quarters", [0, 1, 2, 3])
def test_an_odd_sized_movie_is_shown_as_a_player_would_turn_it(tmp_path, quarters):
    stored = np.ascontiguousarray(np.rot90(FRAMES, -quarters, (1, 2)))
    assert np.array_equal(only(save_movie(tmp_path / "a.mp4", stored, 90 * quarters)), FRAMES)


def test_a_folder_of_frames_is_in_numerical_order_and_ignores_strays(tmp_path):
    for number, frame in enumerate(FRAMES, 8):
        Image.fromarray(frame).save(tmp_path / f"frame{number}.png")
    for name in (".DS_Store", "notes.txt", "._frame9.png"):
        (tmp_path / name).write_text("x")
    assert np.array_equal(only(tmp_path), FRAMES)


def test_files_with_one_name_stay_apart(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "clip.npy", FRAMES)
    for sources in (tmp_path, [tmp_path / "a", tmp_path / "b"]):
        assert len({clip.name for clip in find_clips(sources)}) == 2


def test_faults_name_the_file(tmp_path):
    np.save(tmp_path / "single.npy", FRAMES[:1])
    np.save(tmp_path / "pickled.npy", np.array([{}, {}]))
    np.save(tmp_path / "nan.npy", FRAMES * np.nan)
    np.savez_compressed(tmp_path / "cut.npz", frames=FRAMES)
    for path in (tmp_path / "cut.npz", save_movie(tmp_path / "cut.mp4", FRAMES)):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    (tmp_path / "empty.gif").touch()
    (tmp_path / "mixed").mkdir()
    for number, frame in enumerate([FRAMES[0], FRAMES[1, :15]]):
        Image.fromarray(frame).save(tmp_path / "mixed" / f"{number}.png")
    clips = find_clips(tmp_path)
    assert len(clips) == 7
    for clip in clips:
        with pytest.raises(ValueError, match=f"^{clip.name}: "):
            list(clip)


def test_limits(monkeypatch):
    huge = np.broadcast_to(np.uint8(0), (2, 5000, 5000, 3))
    with pytest.raises(ValueError, match="over the limit"):
        list(Clip("huge", huge))
    monkeypatch.setattr(videos, "MAX_FRAMES", 4)
    with pytest.raises(ValueError, match="limit of 4 frames"):
        list(Clip("long", FRAMES))


@given(st.integers(1, 500), st.integers(2, 40))
def test_an_even_sample(length, most):
    kept = sample_evenly(range(length), most)
    assert min(length, most // 2) <= len(kept) <= most
    assert kept[0] == 0 and len(set(np.diff(kept))) <= 1
