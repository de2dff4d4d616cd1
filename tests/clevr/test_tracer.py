import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import programs
from renderers import RayTracer, Record, Windows
from renderers.raytracing import studio
from tests.strays import no_strays

CAMERA = torch.tensor(studio.CAMERA)


def alone(shape, size=1, material=0, position=(0.5, -1.0), rotation=20.0, color=1):
    """Batches of one object under lamps at rest. Any argument may be a tensor of T values."""
    sites = {"shape": shape, "size": size, "color": color, "material": material}
    position = torch.as_tensor(position).view(-1, 1, 2)
    rotation = torch.as_tensor(rotation).view(-1, 1)
    count = max(len(position), len(rotation))
    objects = {name: torch.full((count, 1), value) for name, value in sites.items()}
    objects |= {"position": position.expand(count, 1, 2), "rotation": rotation.expand(count, 1)}
    world = {"camera": CAMERA.expand(count, 3), "lamps": torch.zeros(count, 3, 3)}
    return Record(objects), torch.ones(count, 1, dtype=torch.bool), Record(world)


def coverage(tracer, **sites):
    """Where the object itself shows: with no bleeding, nothing else depends on its colour."""
    first, second = (tracer(*alone(color=color, **sites))[0] for color in (1, 6))
    return (first - second).abs().amax(0) > 1e-6


def windows_of(prior, scenes, corner, height, width):
    parts = (
        prior.each.layout.unpack(scenes.objects),
        scenes.present,
        prior.world_record(scenes.world),
    )
    return Windows(*parts, torch.arange(len(scenes), device=corner.device), corner, height, width)


@pytest.mark.parametrize("shape", range(3))
def test_outlines_are_those_of_the_solids(shape):
    """Against marching each pixel's ray through the solid's own distance function."""
    forward = -CAMERA / CAMERA.norm()
    right = torch.nn.functional.normalize(forward.cross(torch.tensor([0.0, 0, 1]), 0), dim=0)
    rows, columns = torch.meshgrid(torch.arange(160.0), torch.arange(240.0), indexing="ij")
    rays = forward * 262.5 + (columns[..., None] - 119.5) * right
    rays = rays + (79.5 - rows[..., None]) * right.cross(forward, 0)
    rays = (rays / rays.norm(dim=-1, keepdim=True))[50:120, 70:150]
    points = CAMERA + rays[..., None, :] * torch.linspace(8.5, 11.5, 150)[:, None]
    x, y, z = (points - torch.tensor([0.5, -1.0, 0.7])).unbind(-1)
    cos, sin = np.cos(np.radians(20)), np.sin(np.radians(20))
    sides, rounding = [
        ([x, y, z], 0.7),
        ([x.hypot(y), z], 0.7 * 0.0525),
        ([cos * x + sin * y, cos * y - sin * x, z], 0.7 * 0.185),
    ][shape]
    distance = (torch.stack(sides, -1).abs() - 0.7 + rounding).clamp(min=0).norm(dim=-1) - rounding
    in_pixels = distance.amin(-1) * 262.5 / 10
    shown = coverage(RayTracer(bleed=[0, 0]), shape=shape)
    assert shown.sum() == shown[50:120, 70:150].sum() > 900
    assert shown[50:120, 70:150][in_pixels < 0.4].all()
    assert not shown[50:120, 70:150][in_pixels > 0.9].any()


@pytest.mark.parametrize("position", [(-2.8, -2.9), (2.5, 2.7), (0.0, 0.3)])
def test_locate_gives_the_middle_of_a_sphere(position):
    tracer = RayTracer(bleed=[0, 0])
    rows, columns = coverage(tracer, shape=0, size=0, position=position).nonzero().T + 0.5
    objects, _, world = alone(0, size=0, position=position)
    expected = torch.stack([columns.mean(), rows.mean()])
    torch.testing.assert_close(tracer.locate(objects, world)[0, 0], expected, atol=0.25, rtol=0)


@given(
    st.integers(0, 239), st.integers(1, 60), st.integers(1, 60), st.floats(0, 1), st.floats(0, 1)
)
def test_a_window_is_a_crop_of_the_frame(prior, scenes, row, height, width, across, down):
    """Tiles fall elsewhere in a window, so this fails if culling ever drops something visible."""
    scene, x, y = scenes[row : row + 1], int(across * (240 - width)), int(down * (160 - height))
    window = programs.clevr.renderer.paint(
        windows_of(prior, scene, torch.tensor([[x, y]]), height, width)
    )
    frame = programs.clevr.render(scene)
    torch.testing.assert_close(window, frame[..., y : y + height, x : x + width], atol=5e-4, rtol=0)


@pytest.mark.parametrize("shape", range(3))
@pytest.mark.parametrize("material", range(2))
def test_pixels_are_continuous_in_position_and_rotation(shape, material):
    """Over a path of a whole pixel, a jump would be as large for small steps as for large ones."""
    along = torch.linspace(0, 1, 241)
    path = torch.tensor([0.5, -1.0]) + 0.06 * along[:, None] * torch.tensor([1.0, 0.3])
    frames = RayTracer()(*alone(shape, material=material, position=path, rotation=40 + 3 * along))
    fine, coarse = (frames[::stride].diff(dim=0).abs().max() for stride in (1, 4))
    assert fine < 0.4 * coarse


def test_a_cube_repeats_every_quarter_turn():
    frames = RayTracer()(*alone(2, material=1, rotation=torch.tensor([10.0, 100.0, 55.0])))
    assert (frames[0] - frames[1]).abs().max() < 2e-3
    assert (frames[0] - frames[2]).abs().max() > 0.2


def test_list_order_and_absent_slots_change_nothing(prior, scenes):
    some = scenes[:6]
    objects = some.objects.where(some.present[..., None], torch.nan).flip(1)
    world = prior.world_record(some.world)
    frames = programs.clevr.renderer(prior.each.layout.unpack(objects), some.present.flip(1), world)
    assert torch.equal(frames, programs.clevr.render(some))


def test_threads_share_the_work_without_changing_it(scenes):
    before = torch.get_num_threads()
    try:
        frames = [torch.set_num_threads(n) or programs.clevr.render(scenes[:3]) for n in (1, 3)]
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*frames)


def test_a_box_holds_all_that_an_object_plainly_changes(prior, scenes):
    one = scenes[:40].replace(present=(torch.arange(10) == 0).expand(40, -1))
    change = programs.clevr.render(one) - programs.clevr.render(
        one.replace(present=one.present & False)
    )
    records = prior.each.layout.unpack(one.objects[:, 0]), prior.world_record(one.world)
    for plane, box in zip(change.abs().amax(1), programs.clevr.renderer.boxes(*records)):
        left, top, right, bottom = box.clamp(min=0)
        inside = plane[top:bottom, left:right].square().sum()
        assert inside > 0.6 * plane.square().sum()


def test_frames_are_finite_and_in_range(scenes):
    frames = programs.clevr.render(scenes[:60])
    assert frames.min() > -0.002 and frames.max() < 1.002


def test_the_gpu_kernels_source_agrees_with_the_cpus(prior, scenes):
    """What one GPU thread runs, run here as plain Python, one ray at a time."""
    from renderers.raytracing.on_cuda import paint_pixel
    from renderers.raytracing.staging import set_stage

    tracer, scene = RayTracer((36, 24)), scenes[scenes.count == 7][:1]
    windows = windows_of(prior, scene, torch.tensor([[6, 4]]), 14, 24)
    objects, worlds = tracer.pack(windows.objects, windows.present, windows.worlds, slice(None))
    shapes = (1, studio.VIEW), ((1, studio.LAMPS), studio.LAMP), ((1, 10), studio.BODY)
    records = [np.zeros(*each).view(np.recarray) for each in shapes] + [
        tracer.look.view(np.recarray)
    ]
    set_stage(objects[0].numpy(), worlds[0].numpy(), tracer.size, [each[0] for each in records])
    pixels = np.empty((1, 3, 14, 24), np.float32)
    for index in range(14 * 24):
        paint_pixel(index, windows.corner.numpy(), records, pixels)
    torch.testing.assert_close(torch.from_numpy(pixels), tracer.paint(windows), atol=2e-3, rtol=0)


@pytest.mark.gpu
def test_a_gpu_draws_what_the_cpu_does(prior, scenes):
    some, tracer = scenes[:8], programs.clevr.renderer
    frames = programs.clevr.render(some.to("cuda"))
    assert frames.is_cuda
    torch.testing.assert_close(frames.cpu(), programs.clevr.render(some), atol=5e-3, rtol=0)
    boxes = [
        tracer.boxes(prior.each.layout.unpack(each.objects[:, 0]), prior.world_record(each.world))
        for each in (some, some.to("cuda"))
    ]
    assert (boxes[0] - boxes[1].cpu()).abs().max() <= 1


def test_no_tensor_strays_from_its_device(prior, scenes):
    windows = windows_of(prior, scenes[:2], torch.tensor([[3, 5], [90, 70]]), 9, 7)
    first = prior.each.layout.unpack(scenes.objects[:2, 0])
    with no_strays():
        assert programs.clevr.renderer.paint(windows).shape == (2, 3, 9, 7)
        assert programs.clevr.renderer.boxes(first, windows.worlds).shape == (2, 4)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="no constant 'glitter'"):
        RayTracer(glitter=1.0)
    with pytest.raises(ValueError, match="'camera' and 'lamps'"):
        RayTracer()(*alone(0)[:2])


def test_numba_is_loaded_only_to_trace():
    code = "import renderers, sys; renderers.RayTracer(); sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
