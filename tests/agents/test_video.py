"""Video as people have it reads as the same frames, or as an error that names the file."""

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from renderers.files import timing, videos
from renderers.files.videos import Clip, find_clips, sample_evenly

FRAMES = np.zeros((6, 21, 33, 3), np.uint8)
for _time, _column in enumerate((0, 4, 4, 8, 12, 16)):  # two frames are the same
    FRAMES[_time, 2:8, _column : _column + 6] = 200, 100, 50


def only(source):
    (clip,) = find_clips(source)
    return np.stack(list(clip))


def save_movie(path, frames, rotation=0, mirror=False, times=None, kind="rgb24"):
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as container:
        codec = "libx264rgb" if kind == "rgb24" else "ffv1"
        stream = container.add_stream(codec, rate=10, options={"crf": "0"})
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], kind
        stream.set_display_rotation(rotation, hflip=mirror)
        for time, pixels in zip(times or range(len(frames)), frames):
            frame = av.VideoFrame.from_ndarray(pixels, format=kind)
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def save_animation(path, frames, **options):
    first, *rest = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=rest, lossless=True, **options)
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


@pytest.mark.parametrize("name", ["é 1.GIF", "a.webp", "a.png", "a.mp4", "a.mkv"])
@pytest.mark.parametrize("steps", [(1, 1, 10, 1, 1), (3, 3, 1, 3, 1), (2, 3, 2, 5, 1)], ids=str)
def test_time_steps_are_even_in_every_format(name, steps, tmp_path):
    distinct = FRAMES[[0, 1, 3, 4, 5]]
    if name.startswith("a.m"):
        save_movie(tmp_path / name, distinct, times=np.cumsum([0, *steps]).tolist())
    else:
        save_animation(tmp_path / name, distinct.repeat(steps, 0), duration=50)
    assert np.array_equal(only(tmp_path), distinct.repeat(steps, 0))


@pytest.mark.parametrize("rate", [24, 30, 40, 60])
def test_a_clocks_rounding_and_jitter_repeat_no_frame(rate):
    times = np.arange(300) * 1000 / rate
    jitter = np.random.default_rng(0).normal(0, 60 / rate, 300)
    for stamps, clock in (times.round(-1), 10), (times.round(), 1), (times + jitter, 1):
        assert timing.repeats(np.diff(stamps).tolist(), clock) == [1] * 299


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("quarters", [0, 1, 2, 3])
def test_an_odd_sized_movie_is_shown_as_a_player_would_turn_it(tmp_path, quarters, mirror):
    stored = np.rot90(FRAMES[:, :, ::-1] if mirror else FRAMES, -quarters, (1, 2)).copy()
    movie = save_movie(tmp_path / "a.mp4", stored, 90 * quarters, mirror)
    assert np.array_equal(only(movie), FRAMES)


@pytest.mark.parametrize("name", ["gray16le.mkv", "gray12le.mkv", "a.tif", "a.npy"])
def test_faint_16_bit_grey_keeps_its_depth(name, tmp_path):
    counts = np.where(FRAMES[..., 0], 700, 400).astype(np.uint16)
    if name.endswith("mkv"):
        save_movie(tmp_path / name, counts, kind=name[:-4])
    else:
        (np.save if name == "a.npy" else tifffile.imwrite)(tmp_path / name, counts)
    (clip,) = find_clips(tmp_path)
    assert np.array_equal([each.pixels[0].numpy() for each in clip.pictures()], counts)
    assert np.unique(list(clip)).tolist() == [100, 174]


def test_each_stack_in_a_folder_is_a_clip_and_links_are_followed(tmp_path):
    for name in ("in", "far"):
        (tmp_path / name).mkdir()
    for name in ("in/a.tif", "in/b.webp", "in/c.png", "far/d.tif"):
        save_animation(tmp_path / name, FRAMES, duration=50)
    (tmp_path / "in/more").symlink_to("../far")
    (tmp_path / "in/round").symlink_to("..")
    clips = find_clips(tmp_path / "in")
    assert [clip.name for clip in clips] == ["a.tif", "b.webp", "c.png", "more/d.tif"]
    assert all(np.array_equal(list(clip), FRAMES) for clip in clips)


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_movie(tmp_path / "other.mp4", FRAMES)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(ValueError, match="unreadable"):
        only("list.mp4")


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
    tifffile.imwrite(tmp_path / "axes.tif", FRAMES[..., 0].reshape(3, 2, 21, 33), imagej=True)
    clips = find_clips([tmp_path, tmp_path / "lost.mp4"])
    assert len(clips) == 9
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
