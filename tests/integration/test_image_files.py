"""Image files come out as a person sees them."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageCms
import PIL.ImageOps
import PIL.PngImagePlugin
import pytest

from verl_ext.core.images import BadImage, Image

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return Image.of(file.getvalue())


def corner():
    """Blue, with a red top left corner."""
    picture = PIL.Image.new("RGB", (48, 32), BLUE)
    picture.paste(RED, (0, 0, 16, 16))
    return picture


def turned(orientation):
    exif = PIL.Image.Exif()
    exif[274] = orientation
    return exif


def assert_looks_like(image, expected, within=0):
    assert image.size == image.open().size == expected.size
    assert np.abs(np.asarray(image.open(), int) - np.asarray(expected)).mean() <= within


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_photo_is_turned_upright(kind):
    for orientation in range(1, 9):
        tagged = corner()
        tagged.getexif()[274] = orientation
        upright = PIL.ImageOps.exif_transpose(tagged)
        image = saved(corner(), kind, exif=turned(orientation))
        assert_looks_like(image, upright, within=8)
        assert_looks_like(Image.of_pil(PIL.Image.open(io.BytesIO(image.data))), upright, within=8)
        assert_looks_like(Image.of_pil(image.open()), upright, within=8)  # it is not turned twice


@pytest.mark.parametrize(
    ("name", "content"),
    [(b"eXIf", turned(6).tobytes()[6:]), (b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0<x tiff:Orientation="6"/>')],
)
def test_a_turn_after_the_pixels_of_a_png_counts(name, content):
    data = saved(corner()).data
    chunk = struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))
    assert_looks_like(Image.of(data[:-12] + chunk + data[-12:]), corner().transpose(PIL.Image.Transpose.ROTATE_270))


def test_damaged_tags_leave_a_picture_as_it_is():
    assert_looks_like(saved(corner(), exif=b"Exif\0\0nonsense"), corner())


def two_pixels(mode, first, second):
    picture = PIL.Image.new(mode, (2, 1), first)
    picture.putpixel((1, 0), second)
    return picture


def with_palette():
    picture = two_pixels("P", 0, 1)
    picture.putpalette([*RED, *BLUE])
    return picture


GREY = (128, 128, 128)
COLOURS = {
    "palette": (lambda: saved(with_palette()), RED, BLUE),
    "palette with a clear entry": (lambda: saved(with_palette(), transparency=1), RED, WHITE),
    "palette with alphas": (lambda: saved(with_palette(), transparency=b"\xff\x80"), RED, (127, 127, 255)),
    "clear in a GIF": (lambda: saved(with_palette(), "GIF", transparency=1), RED, WHITE),
    "RGBA": (lambda: saved(two_pixels("RGBA", (0, 0, 0, 0), (*RED, 255))), WHITE, RED),
    "LA": (lambda: saved(two_pixels("LA", (0, 0), (128, 255))), WHITE, GREY),
    "RGB with a clear colour": (lambda: saved(two_pixels("RGB", RED, BLUE), transparency=BLUE), RED, WHITE),
    "grey with a clear shade": (lambda: saved(two_pixels("L", 128, 0), transparency=0), GREY, WHITE),
    "one bit": (lambda: saved(two_pixels("1", 0, 1)), (0, 0, 0), WHITE),
    "16 bits": (lambda: saved(two_pixels("I;16", 128 * 257, 65535)), GREY, WHITE),
    "16 bits with a clear shade": (lambda: saved(two_pixels("I;16", 128 * 257, 7), transparency=7), GREY, WHITE),
    "16 bits, big-endian": (lambda: saved(two_pixels("I;16B", 128 * 257, 65535), "TIFF"), GREY, WHITE),
    "floats": (lambda: saved(two_pixels("F", 0.502, 1.0), "TIFF"), GREY, WHITE),
    "CMYK": (lambda: saved(two_pixels("CMYK", (0, 255, 255, 0), (0, 0, 0, 0)), "TIFF"), RED, WHITE),
    "Adobe's inverted CMYK": (lambda: saved(PIL.Image.new("CMYK", (2, 1), (0, 255, 255, 0)), "JPEG"), RED, RED),
    "animation": (
        lambda: saved(with_palette(), "GIF", save_all=True, append_images=[PIL.Image.new("RGB", (2, 1))]),
        RED,
        BLUE,
    ),
}


@pytest.mark.parametrize("name", COLOURS)
def test_colours(name):
    make, first, second = COLOURS[name]
    assert_looks_like(make(), two_pixels("RGB", first, second))


def test_a_colour_profile_is_applied_once():
    srgb = PIL.ImageCms.ImageCmsProfile(PIL.ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    picture = two_pixels("RGB", RED, BLUE)
    image = saved(picture, icc_profile=swapped)
    assert_looks_like(image, two_pixels("RGB", BLUE, RED), within=1)
    assert_looks_like(Image.of_pil(image.open()), image.open())
    for harmless in (srgb, b"no profile"):
        assert_looks_like(saved(picture, icc_profile=harmless), picture)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM"])
def test_a_file_that_is_cut_off_is_refused(kind):
    whole = saved(PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)), kind)
    assert not whole.may_be_cut_off
    for size in (0, 10, 40, len(whole.data) // 2, len(whole.data) * 9 // 10):
        with pytest.raises(BadImage):
            Image.of(whole.data[:size]).open()
    if kind in ("JPEG", "PNG"):
        assert Image.of(whole.data[:-100]).may_be_cut_off
