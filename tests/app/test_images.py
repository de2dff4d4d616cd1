"""Files as people save them are observed as the clean one is."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from astropy.io import fits
from PIL import Image, ImageCms, ImageOps

import programs
from inference.scenes.observations import observe
from renderers.files import images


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
    picture = images.read(tmp_path / f"faint.{suffix}")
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
        images.read(png(tmp_path / "huge.png", side, side, 8, []))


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
            images.read(tmp_path / "bad.png")


def test_floats_on_the_wrong_scale_are_refused(clean):
    with pytest.raises(ValueError, match="divide by 255"):
        seen(np.array(clean, np.float32))


COUNTS = np.random.default_rng(0).integers(0, 4000, (6, 9, 12)).astype(np.uint16)
COLOURS = np.moveaxis(COUNTS[:3], 0, -1)


def numbers(source):
    found = list(images.pages(source))
    assert images.page_count(source) == len(found)
    return np.stack([picture.pixels.numpy() for picture in found]).squeeze()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"metadata": None, "compression": "lzw", "predictor": True},
        {"bigtiff": True, "byteorder": ">", "tile": (16, 16)},
        {"imagej": True, "metadata": {"axes": "TYX"}},
        {"imagej": True, "metadata": {"axes": "ZYX"}, "truncate": True, "byteorder": ">"},
        {"ome": True, "metadata": {"axes": "TYX"}},
        {"ome": True},  # which calls them channels
    ],
    ids=str,
)
def test_a_tiff_stack_gives_each_page_and_is_no_single_image(options, tmp_path):
    tifffile.imwrite(path := tmp_path / "stack.tif", COUNTS, **options)
    assert np.array_equal(numbers(path), COUNTS)
    with pytest.raises(ValueError, match="stack of 6"):
        images.read(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match=r"cannot read .*stack\.tif"):
        numbers(path)


def test_pages_written_one_by_one_keep_their_order_and_lose_their_thumbnail(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(COUNTS[0, ::2, ::2], subfiletype=1)
        for index, page in enumerate(COUNTS):
            file.write(page, compression="zlib" if index % 2 else None, metadata=None)
    assert np.array_equal(numbers(tmp_path / "a.tif"), COUNTS)


@pytest.mark.parametrize(
    ("stored", "options", "shown"),
    [
        (np.rot90(COUNTS[0]), {"extratags": [(274, "H", 1, 6)]}, COUNTS[0]),
        (COUNTS[:3], {"photometric": "rgb", "planarconfig": "separate"}, COUNTS[:3]),
        (COLOURS, {"photometric": "rgb", "iccprofile": SRGB}, COUNTS[:3]),
        (COUNTS[0] / np.float32(4), {"byteorder": ">", "compression": "zlib"}, COUNTS[0] / 4),
        (COUNTS[0].astype("i2") - 900, {}, COUNTS[0] - 900.0),
        (65535 - COUNTS[0], {"photometric": "miniswhite"}, COUNTS[0]),
        (COUNTS[0] > 2000, {"photometric": "minisblack"}, COUNTS[0] > 2000),
    ],
    ids=["turned", "planar", "profile", "float", "signed", "white-is-zero", "bits"],
)
def test_a_tiff_gives_its_numbers(stored, options, shown, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert np.array_equal(numbers(tmp_path / "a.tif"), shown)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["RGB.png", "RGB.tif", "P.tif", "CMYK.tif"])
def test_every_orientation_is_as_pillow_shows_it(orientation, name, clean, tmp_path):
    image = clean.crop((0, 0, 60, 40)).convert(name[:-4])
    image.getexif()[0x0112] = orientation
    image.save(tmp_path / name, exif=image.getexif())
    shown = ImageOps.exif_transpose(image).convert("RGB")
    assert np.array_equal(numbers(tmp_path / name), np.moveaxis(np.array(shown), -1, 0))


@pytest.mark.parametrize("kind", ["i2", "i4"])
def test_a_dark_page_has_the_depth_of_its_stack(kind, tmp_path):
    stack = np.stack([COUNTS[0] // 100, COUNTS[1]]).astype(kind)
    tifffile.imwrite(tmp_path / "a.tif", stack)
    assert [page.depth for page in images.pages(tmp_path / "a.tif")] == [65535, 65535]


@pytest.mark.parametrize("dialect", ["imagej", "ome"])
@pytest.mark.parametrize(
    ("axes", "named"), [("TCYX", r"time \(3\) × channel \(2\)"), ("CYX", r"channel \(2\)")]
)
def test_ambiguous_axes_are_named(dialect, axes, named, tmp_path):
    stack = COUNTS.reshape(3, 2, 9, 12) if "T" in axes else COUNTS[:2]
    tifffile.imwrite(tmp_path / "a.tif", stack, metadata={"axes": axes}, **{dialect: True})
    with pytest.raises(ValueError, match=named):
        images.page_count(tmp_path / "a.tif")


def test_three_frames_stored_as_colours_are_refused(tmp_path):
    options = {"photometric": "rgb", "planarconfig": "separate", "metadata": {"axes": "TYX"}}
    tifffile.imwrite(tmp_path / "a.tif", COUNTS[:3], **options)
    with pytest.raises(ValueError, match="axes are TYX"):
        images.read(tmp_path / "a.tif")


@pytest.mark.parametrize("name", ["a.fits", "a.fits.gz"])
@pytest.mark.parametrize("unit", [fits.ImageHDU, fits.CompImageHDU])
@pytest.mark.parametrize("stored", [COUNTS[0], COUNTS, COUNTS[None].astype("i4")], ids=np.ndim)
def test_fits_gives_its_first_image(name, unit, stored, tmp_path):
    table = fits.BinTableHDU.from_columns([fits.Column("a", "E", array=[1.0])])
    fits.HDUList([fits.PrimaryHDU(), table, unit(stored), unit(stored * 0)]).writeto(
        tmp_path / name
    )
    assert np.array_equal(numbers(tmp_path / name), stored.squeeze())


@pytest.mark.parametrize(("scale", "zero"), [(0.5, 100), (1, 32768), (1, 0)])
def test_fits_is_scaled_and_its_blanks_are_masked(scale, zero, tmp_path):
    unit = fits.PrimaryHDU(np.array([[-7, 2], [4, 6]], "i2"))
    unit.header.update(BSCALE=scale, BZERO=zero, BLANK=-7)
    unit.writeto(tmp_path / "a.fits")
    picture = images.read(tmp_path / "a.fits")
    assert picture.seen.flatten().tolist() == [False, True, True, True]
    assert picture.pixels.flatten().tolist() == [0, *(zero + scale * n for n in (2, 4, 6))]


def test_fits_with_two_more_axes_names_them(tmp_path):
    header = fits.Header({"CTYPE3": "FREQ", "CTYPE4": "STOKES"})
    fits.writeto(tmp_path / "a.fits", COUNTS.reshape(2, 3, 9, 12), header)
    with pytest.raises(ValueError, match=r"STOKES \(2\) × FREQ \(3\)"):
        images.read(tmp_path / "a.fits")


@pytest.mark.parametrize(
    ("content", "values", "depth"),
    [
        (b"P5\n# a camera\n2 1\n4095\n" + struct.pack(">2H", 10, 200), [10, 200], 4095),
        (b"P6 1 1 65535 " + struct.pack(">3H", 50, 1000, 7), [50, 1000, 7], 65535),
        (b"P2\r\n2 1\r\n100\r\n10 99\r\n", [10, 99], 100),
    ],
)
def test_pgm_and_ppm_give_their_numbers(content, values, depth, tmp_path):
    (tmp_path / "a.pgm").write_bytes(content)
    picture = images.read(tmp_path / "a.pgm")
    assert (picture.pixels.flatten().tolist(), picture.depth) == (values, depth)


def test_16_bit_colour_keeps_its_depth(tmp_path):
    rows = [row.astype(">u2").tobytes() for row in COLOURS]
    assert np.array_equal(numbers(png(tmp_path / "a.png", 12, 9, 16, rows)), COUNTS[:3])


@pytest.mark.parametrize("mode", ["RGB", "P"])
def test_a_profile_and_a_transparent_colour_both_apply(mode, tmp_path):
    swapped = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
    image = Image.fromarray(np.array([[[255, 0, 0], [0, 0, 255]]], np.uint8)).convert(mode)
    image.save(tmp_path / "a.png", icc_profile=swapped, transparency=image.getpixel((1, 0)))
    picture = images.read(tmp_path / "a.png")
    assert picture.pixels[:, 0, 0].tolist() == pytest.approx([0, 255, 0], abs=2)
    assert picture.alpha.flatten().tolist() == [1, 0]


def test_masks_and_nan_are_unseen():
    hidden = COUNTS[0] > 3000
    for source in (np.ma.array(COUNTS[0], mask=hidden), np.where(hidden, np.nan, COUNTS[0])):
        picture = images.read(images.read(source))
        assert np.array_equal(picture.seen[0], ~hidden)
        assert np.array_equal(picture.pixels[0], COUNTS[0] * ~hidden)
    assert images.read(COUNTS[0]).seen is None


def test_stacks_in_memory():
    tensor = torch.from_numpy(COUNTS.astype("f4"))
    for source in (COUNTS, COUNTS[..., None], np.ma.array(COUNTS), tensor, tensor[:, None]):
        assert np.array_equal(numbers(source), COUNTS)
    with pytest.raises(ValueError, match="channels last"):
        numbers(COUNTS[:3])
