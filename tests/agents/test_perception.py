import numpy as np
import pytest
import torch
from scipy import ndimage

from guides.agents.perception import Perception
from inference.agents.observer import fit_picture
from renderers.files.videos import Clip
from renderers.slots import paste
from tests.agents.conftest import ARENA

LANDMARKS = [[12.0, 12.0], [68.0, 14.0], [40.0, 70.0]]


def film(*paths):
    places = [np.array([*each, *LANDMARKS[: 5 - len(paths)]]) for each in zip(*paths)]
    return np.stack([ARENA.draw(each) for each in places])


def line(start, stop, frames=24):
    return np.linspace(start, stop, frames)


def error(tracks, path):
    """How far the best single track ever strays from a path."""
    gaps = (tracks.position - torch.tensor(path)[:, None]).norm(dim=-1)
    return float(gaps.where(tracks.present, torch.inf).amax(0).min())


def test_twins_keep_their_identities_through_a_crossing(observer):
    paths = line([15, 30], [65, 50]), line([15, 52], [65, 28])
    tracks = observer.see(film(*paths)).tracks
    assert tracks.entities == 5
    assert max(error(tracks, path) for path in paths) < 1.5


def test_a_track_lasts_through_a_short_occlusion(observer):
    paths = line([10, 35], [70, 45]), line([10, 58], [25, 58])
    frames = film(*paths)
    frames[:, :60, 33:49] = 120
    tracks = observer.see(frames).tracks
    assert not tracks.seen[:, tracks.moves()].all()
    assert error(tracks, paths[0]) < 3


def test_causal_slots_do_not_depend_on_later_frames(observer, takes):
    frames = takes[0].frames
    whole, part = (observer.see(each, causal=True).tracks for each in (frames, frames[:11]))
    assert torch.equal(whole.position[:11, : part.entities], part.position)


def test_large_frames_are_learnt_at_the_same_size(takes):
    clips = [Clip("large", take.frames.repeat(4, 1).repeat(4, 2)) for take in takes[:2]]
    assert Perception.fit(clips).size == (80, 80)


@pytest.mark.parametrize("textured", [False, True])
@pytest.mark.parametrize("motion", ["pan", "shake"])
def test_a_moving_camera_is_named(observer, takes, textured, motion):
    random = np.random.default_rng(0)
    floor = ndimage.gaussian_filter(random.uniform(-200, 300, (80, 80, 3)), (2, 2, 0)) * textured
    frames = np.maximum(takes[0].frames, floor.clip(0, 255).astype(np.uint8))
    shifts = np.arange(30) // 2 if motion == "pan" else random.integers(-3, 4, 30)
    with pytest.raises(ValueError, match="the camera moves"):
        observer.see(np.stack([np.roll(frame, by, 1) for frame, by in zip(frames, shifts)]))


def test_movers_side_by_side_are_not_a_pan(observer):
    assert (
        observer.see(film(line([10, 30], [60, 30]), line([10, 50], [60, 50]))).tracks.entities == 5
    )


def test_svi_improves_the_glimpses(observer, takes):
    clips = [Clip("take", take.frames) for take in takes[:3]]
    stills = observer.perception.stills(clips)

    def residual(album):
        picture = paste(stills.backdrop, album[stills.kind], stills.position, stills.kind > 0)
        return (picture - stills.image).abs().mean()

    learnt = fit_picture(observer.perception, clips, 0, None).album
    assert residual(learnt) < residual(observer.perception.album())
