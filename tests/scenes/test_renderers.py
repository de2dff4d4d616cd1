import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from programs.flat_shapes import draw as draw_shape
from renderers import Field, Pillow, Record, Sprites, Windows

SIZE = (40, 28)
LABELS = {
    "shape": ("ball", "square"),
    "size": ("small", "medium", "large"),
    "color": ("red", "green", "blue"),
}


def draw_fractional(canvas, each):
    """Pillow truncates these towards zero, so they change at half pixels and at the edge."""
    (x, y), half = each.position, {"small": 2.5, "medium": 4, "large": 5.5}[each.size]
    paint = canvas.ellipse if each.shape == "ball" else canvas.rectangle
    paint([x - half, y - half, x + half, y + half], fill=each.color, outline="white")


def some_objects(seed, scenes=3, slots=5):
    generator = torch.Generator().manual_seed(seed)
    values = {
        name: torch.randint(len(labels), (scenes, slots), generator=generator)
        for name, labels in LABELS.items()
    }
    values["position"] = torch.rand(scenes, slots, 2, generator=generator) * torch.tensor(SIZE)
    return Record(values, LABELS), torch.rand(scenes, slots, generator=generator) < 0.8


def by_hand(draw, objects, present, row, background):
    image = Image.new("RGB", SIZE, background)
    for slot in present[row].nonzero()[:, 0]:
        labels = {name: LABELS[name][objects[name][row, slot]] for name in LABELS}
        draw(
            ImageDraw.Draw(image),
            Record(labels | {"position": objects.position[row, slot].tolist()}),
        )
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def glow(dx, dy, each):
    return (1 + each.size) * (-(dx**2 + dy**2) / 8).exp() / 3


def tinted(dx, dy, each):
    return glow(dx, dy, each), torch.eye(3)[each.color]


RENDERERS = {
    "pillow": Pillow(draw_fractional, SIZE, "navy"),
    "sprites": Sprites(draw_fractional, SIZE, "navy"),
    "whole sprites": Sprites(draw_shape, SIZE, "navy"),
    "add": Field(glow, SIZE, 0.25, blend="add", reach=4),
    "over": Field(tinted, SIZE, "navy", reach=4),
}


@pytest.mark.parametrize("name", ["pillow", "sprites", "whole sprites"])
@given(seed=st.integers(0, 10**6))
def test_a_drawing_is_pillows_own_pixel_for_pixel(name, seed):
    renderer, (objects, present) = RENDERERS[name], some_objects(seed)
    frames = (renderer(objects, present) * 255).round().byte()
    for row, frame in enumerate(frames):
        assert torch.equal(frame, by_hand(renderer.draw, objects, present, row, "navy"))


@pytest.mark.parametrize("name", RENDERERS)
@given(seed=st.integers(0, 10**6), left=st.integers(0, 29), top=st.integers(0, 19))
def test_a_window_is_a_crop_of_the_frame(name, seed, left, top):
    renderer, (objects, present) = RENDERERS[name], some_objects(seed)
    corner = torch.tensor([[left, top]] * 3)
    window = renderer.paint(Windows(objects, present, None, torch.arange(3), corner, 9, 11))
    torch.testing.assert_close(
        window, renderer(objects, present)[..., top : top + 9, left : left + 11]
    )


@pytest.mark.parametrize("name", RENDERERS)
@given(seed=st.integers(0, 10**6))
def test_an_object_changes_nothing_outside_its_box(name, seed):
    renderer, (objects, present) = RENDERERS[name], some_objects(seed, 1, 1)
    changed = (renderer(objects, present | True) != renderer(objects, present & False)).any(1)[0]
    first = Record({name: objects[name][0] for name in objects}, LABELS)
    left, top, right, bottom = renderer.boxes(first, None)[0].clamp(min=0).tolist()
    assert changed.sum() == changed[top:bottom, left:right].sum() > 0


@pytest.mark.parametrize("blend", ["add", "over"])
def test_a_field_blends_as_its_formula_says(blend):
    objects, present = some_objects(0, 1)
    x, y = torch.meshgrid(torch.arange(40) + 0.5, torch.arange(28) + 0.5, indexing="xy")
    expected = torch.full((3, 28, 40), 0.25)
    for slot in present[0].nonzero()[:, 0]:
        each = Record({name: objects[name][0, slot] for name in objects})
        light, colour = tinted(x - each.position[0], y - each.position[1], each)
        expected = (
            expected + light if blend == "add" else expected.lerp(colour[:, None, None], light)
        )
    renderer = Field(glow if blend == "add" else tinted, SIZE, 0.25, blend=blend)
    torch.testing.assert_close(renderer(objects, present)[0], expected)


def test_a_background_may_be_an_image_or_follow_the_world():
    (objects, present), picture = some_objects(0), Image.radial_gradient("L").resize(SIZE)
    empty = Pillow(draw_shape, SIZE, picture)(objects, present & False)
    assert torch.equal((empty[0, 1] * 255).round().byte(), torch.from_numpy(np.array(picture)))
    world = Record({"tone": torch.tensor([0.2, 0.4, 1.0])})
    empty = Pillow(draw_shape, SIZE, lambda world: world.tone)(objects, present & False, world)
    torch.testing.assert_close(empty.mean((1, 2, 3)), world.tone)


def test_sprites_refuse_what_they_cannot_stamp():
    objects, present = some_objects(0)
    objects = Record(vars(objects) | {"radius": torch.rand(3, 5) + 2}, LABELS)
    with pytest.raises(ValueError, match=r"radius.*renderers\.Pillow"):
        Sprites(lambda canvas, each: canvas.circle(each.position, each.radius), SIZE)(
            objects, present
        )
    with pytest.raises(ValueError, match=r"moves with 'position'"):
        Sprites(lambda canvas, each: canvas.line([(0, 0), each.position]), SIZE)(objects, present)
