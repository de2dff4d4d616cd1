"""Files as people save them are observed as the clean one is."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

import programs
from inference.scenes.observations import observe
from programs import flat_shapes
from renderers import reading


@pytest.fixture(scope="module")
def clean():
    pixels = np.zeros((128, 128, 3), np.uint8)
    pixels[10:31, 20:41, 0] = pixels[70:81, 90:101, 1] = pixels[100:115, 8:23, 2] = 255
    return Image.fromarray(pixels)


def seen(source):
    return observe(programs.shapes, source).pixels


def png(path, width, height, bits, rows):
    def chunk(kind, data):
        body = kind + data
        return struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", width, height, bits, 2, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    parts = chunk(b"IHDR", header), chunk(b"IDAT", data), chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))
    return path


def see_through(image):
    """The background is transparent, with white hidden under it."""
    pixels = np.array(image.convert("RGBA"))
    pixels[~pixels[..., :3].any(-1)] = 255, 255, 255, 0
    return Image.fromarray(pixels)


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
FORMS = {
    "rgba.png": lambda image, path: image.convert("RGBA").save(path),
    "transparent.png": lambda image, path: see_through(image).save(path),
    "palette.png": lambda image, path: image.quantize(8).save(path),
    "palette.gif": lambda image, path: image.save(path),
    "cmyk.tif": lambda image, path: image.convert("CMYK").save(path),
    "lossless.webp": lambda image, path: image.save(path, lossless=True),
    "Été 1.BMP": lambda image, path: image.save(path),
    "lzw.TIFF": lambda image, path: image.save(path, compression="tiff_lzw"),
    "png-inside.jpg": lambda image, path: image.save(path, "png"),
    "profile.png": lambda image, path: image.save(path, icc_profile=SRGB),
    "bad-profile.png": lambda image, path: image.save(path, icc_profile=b"damaged"),
    "thrice.png": lambda image, path: image.resize((384, 384), Image.NEAREST).save(path),
    "16-bit.png": lambda image, path: png(
        path,
        128,
        128,
        16,
        [(row * np.uint16(257)).astype(">u2").tobytes() for row in np.array(image)],
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_lossless_forms_equal_the_clean_image(name, clean, tmp_path):
    FORMS[name](clean, tmp_path / name)
    torch.testing.assert_close(seen(tmp_path / name), seen(clean))


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_a_turned_file_is_set_upright(mode, suffix, clean, tmp_path):
    exif, path = Image.Exif(), tmp_path / f"turned.{suffix}"
    exif[0x0112] = 6
    options = {"quality": 98, "subsampling": 0} if suffix == "jpg" else {}
    clean.rotate(90).convert(mode).save(path, exif=exif, **options)
    assert (seen(path) - seen(clean)).abs().max() < 0.05


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_faint_16_bit_grey_keeps_its_depth(suffix, tmp_path):
    values = np.arange(200, dtype=np.uint16).reshape(10, 20)
    Image.fromarray(values).save(tmp_path / f"faint.{suffix}")
    picture = reading.read(tmp_path / f"faint.{suffix}")
    assert picture.depth == 65535
    assert np.array_equal(picture.pixels[0], values)


def test_grey_equals_its_rgb(clean):
    assert torch.equal(seen(clean.convert("L")), seen(clean.convert("L").convert("RGB")))


def test_another_shape_is_letterboxed(clean):
    observed = observe(programs.shapes, clean.crop((0, 0, 128, 64)).resize((256, 128), 0))
    assert torch.equal(observed.pixels[:, 32:96], seen(clean)[:, :64])
    assert observed.seen[0].any(1).nonzero()[:, 0].tolist() == list(range(32, 96))
    assert observed.letterbox.to_source([30.0, 52.0]) == [60.0, 40.0]
    assert observed.letterbox.to_frame([60.0, 40.0]) == [30.0, 52.0]


def test_the_callers_pixels_are_left_alone():
    pixels = torch.full((3, 128, 128), 200, dtype=torch.uint8)
    assert seen(pixels).max() == pytest.approx(200 / 255)
    assert (pixels == 200).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8_000, 10_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(side, tmp_path):
    with pytest.raises(ValueError, match="50,000,000 pixels"):
        reading.read(png(tmp_path / "huge.png", side, side, 8, []))


def test_a_damaged_file_is_named(clean, tmp_path):
    clean.save(tmp_path / "whole.png")
    whole = (tmp_path / "whole.png").read_bytes()
    for content in (
        b"",
        b"notes",
        whole[:100],
        b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n",
    ):
        (tmp_path / "bad.png").write_bytes(content)
        with pytest.raises(ValueError, match=r"cannot read .*bad\.png"):
            reading.read(tmp_path / "bad.png")


def test_counts_are_never_read_at_less_than_their_depth(clean, tmp_path):
    FORMS["16-bit.png"](clean, tmp_path / "counts.png")
    with pytest.raises(ValueError, match="16-bit colour"):
        observe(flat_shapes.build(likelihood=programs.Poisson()), tmp_path / "counts.png")


def test_floats_on_the_wrong_scale_are_refused(clean):
    with pytest.raises(ValueError, match="divide by 255"):
        seen(np.array(clean, np.float32))
