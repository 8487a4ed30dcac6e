"""An image as it travels: the bytes of a compressed file, named by their digest. Only `open` makes pixels.

In a message's text, a *mark* such as `<image:3fa9...>` stands where an image belongs. So whatever compares or stores
text tells two images apart, and the images themselves travel beside it, by their digests.
"""

import hashlib
import io
import re
import struct
import urllib.request
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageCms

MARK = re.compile(r"<image:([0-9a-f]{32})>")
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
"""Pillow reads more, but some of those through outside programs, such as PostScript through Ghostscript."""
_TURNS = {
    2: PIL.Image.Transpose.FLIP_LEFT_RIGHT,
    3: PIL.Image.Transpose.ROTATE_180,
    4: PIL.Image.Transpose.FLIP_TOP_BOTTOM,
    5: PIL.Image.Transpose.TRANSPOSE,
    6: PIL.Image.Transpose.ROTATE_270,
    7: PIL.Image.Transpose.TRANSVERSE,
    8: PIL.Image.Transpose.ROTATE_90,
}
"""By EXIF orientation, what turns a picture upright. Pillow's `exif_transpose` fails on tags that it cannot rewrite."""
_ALMOST_BLACK = 16  # of 255, which is where 12 bits of 16 end
_QUARTER_TURNS = range(5, 9)  # the EXIF orientations that swap width and height


class BadImage(ValueError):
    """An image that cannot be used. The message is a clause with the cause and the fix, without the image's place."""


@dataclass(frozen=True)
class Image:
    """An image file's content. Two are equal if their digests are.

    >>> image = Image.of_pil(PIL.Image.new("L", (3, 2)))
    >>> image.size, image.open().mode, image == Image.of(image.data)
    ((3, 2), 'RGB', True)
    """

    digest: str
    data: bytes = field(compare=False, repr=False)

    @classmethod
    def of(cls, data: bytes) -> "Image":
        return cls(hashlib.sha256(data).hexdigest()[:32], data)

    @classmethod
    def of_pil(cls, picture: PIL.Image.Image) -> "Image":
        """Compress a picture without loss."""
        file = io.BytesIO()
        with _reading():
            as_seen(picture).save(file, "PNG", compress_level=3)
        return cls.of(file.getvalue())

    @classmethod
    def of_data_url(cls, url: str) -> "Image":
        """Decode `data:image/png;base64,...`."""
        try:
            return cls.of(urllib.request.DataHandler().data_open(urllib.request.Request(url)).read())
        except ValueError as error:
            raise BadImage(f"its data URL cannot be decoded ({error!s:.100}). Encode the image again.") from None

    @property
    def mark(self) -> str:
        return f"<image:{self.digest}>"

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height, once it is turned upright. Only a rare kind of PNG must be decoded for this."""
        with _reading(), self._file() as picture:
            if picture.format == "PNG" and _has_tags_after_pixels(self.data):
                picture.load()
            is_turned = _orientation(picture) in _QUARTER_TURNS
            is_turned &= picture.format != "TIFF"  # whose size Pillow has already turned
            return (picture.height, picture.width) if is_turned else picture.size

    @property
    def may_be_cut_off(self) -> bool:
        """True if the file does not end as its format asks. Only `open` can tell for certain."""
        data = self.data
        if data.startswith(b"\xff\xd8"):  # JPEG: the end of the image follows the start of the last scan
            return not data.endswith(b"\xff\xd9") and data.rfind(b"\xff\xd9") <= data.rfind(b"\xff\xda")
        return data.startswith(b"\x89PNG") and not data.endswith(b"IEND\xaeB`\x82")

    @property
    def uses_little_of_its_range(self) -> bool:
        """True if it is grey of more than 8 bits and not blank, but comes out almost black."""
        with _reading(), self._file() as picture:
            if not picture.mode.startswith(("I", "F")):
                return False
            return bool(np.asarray(picture).any() and np.asarray(_in_8_bits(picture)).max() <= _ALMOST_BLACK)

    def require_at_most(self, pixels: int) -> None:
        width, height = self.size
        if width * height > pixels:
            raise BadImage(
                f"it has {width:,} x {height:,} pixels, more than data.max_image_pixels={pixels}. "
                "Scale it down, or raise that limit."
            )

    def open(self) -> PIL.Image.Image:
        """Decode it, as a person sees it. An animation gives its first frame."""
        with _reading(), self._file() as picture:
            return as_seen(picture)

    def _file(self) -> PIL.Image.Image:
        PIL.Image.init()
        return PIL.Image.open(io.BytesIO(self.data), formats=[name for name in _FORMATS if name in PIL.Image.OPEN])


Images = Mapping[str, Image]
"""Images by their digests."""


def split_at_marks(text: str, images: Images) -> list[str | Image]:
    """Return a text's parts and images in order. What only looks like a mark, and names no known image, stays text."""
    parts: list[str | Image] = []
    start = 0
    for found in MARK.finditer(text) if images else ():
        if found[1] in images:
            parts += [text[start : found.start()], images[found[1]]]
            start = found.end()
    return [part for part in [*parts, text[start:]] if part]


def as_seen(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Return a picture as a viewer shows it: upright, in 8-bit sRGB, and on white where it is transparent."""
    picture.load()  # which turns a TIFF, and finds the tags at a PNG's end
    turn, profile = _TURNS.get(_orientation(picture)), picture.info.get("icc_profile")
    if picture.mode.startswith(("I", "F")):  # `convert` would clip these at 255, and leave a white image
        picture = _in_8_bits(picture)
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = (_in_srgb(picture, profile) if profile else picture).convert("RGB")
    picture = picture if turn is None else picture.transpose(turn)
    picture.info = {}  # or a second reading would apply the turn and the profile again
    return picture


def _orientation(picture: PIL.Image.Image) -> int:
    """Return the EXIF orientation, from the tags read so far. As in a viewer, damaged tags leave a picture as it is."""
    try:
        # PNG's own `getexif` would decode all pixels.
        orientation = PIL.Image.Image.getexif(picture).get(PIL.ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):
        return 1
    return orientation if isinstance(orientation, int) else 1


def _has_tags_after_pixels(png: bytes) -> bool:
    """Say whether EXIF or XMP tags, which may turn the picture, follow the pixels of a PNG file."""
    at, after_pixels = 8, False
    while at < len(png):  # A chunk is its content's length, its name, the content and a checksum.
        start = png[at + 4 : at + 32]
        if after_pixels and (start.startswith(b"eXIf") or start[4:].startswith((b"Raw profile type exif", b"XML:"))):
            return True
        after_pixels |= start.startswith(b"IDAT")
        at += int.from_bytes(png[at : at + 4]) + 12
    return False


def _in_srgb(picture: PIL.Image.Image, profile: bytes) -> PIL.Image.Image:
    """Convert from the picture's ICC profile, such as a phone's Display P3. One that does not fit is ignored."""
    with suppress(PIL.ImageCms.PyCMSError, OSError, ImportError):  # Pillow may be built without colour management
        source = PIL.ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" not in (source.profile.profile_description or ""):
            colours = picture if picture.mode in ("CMYK", "L") else picture.convert("RGB")
            converted = PIL.ImageCms.profileToProfile(
                colours, source, PIL.ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            return converted or picture
    return picture


def _in_8_bits(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Scale 16-bit grey. 32-bit integers and floats have no fixed range, so theirs is the first usual one that fits."""
    values: Any = np.nan_to_num(np.asarray(picture, np.float32))
    ranges = (65535,) if picture.mode.startswith("I;16") else (1, 255, 65535)
    overshoot = 2 if picture.mode == "F" else 1  # resampling takes floats a little past white
    white = next((top for top in ranges if values.max() <= overshoot * top), values.max())
    grey = PIL.Image.fromarray((values.clip(0, white) * (255 / white)).round().astype(np.uint8))
    if (transparent := picture.info.get("transparency")) is not None:
        grey.paste(255, mask=PIL.Image.fromarray(values == transparent))
    return grey


@contextmanager
def _reading() -> Iterator[None]:
    """Turn Pillow's errors into `BadImage`."""
    try:
        yield
    except PIL.UnidentifiedImageError:
        raise BadImage("it is no PNG, JPEG, WebP, GIF, BMP, TIFF, AVIF or PPM file. Save it as one of those.") from None
    except PIL.Image.DecompressionBombError:
        raise BadImage("it has more pixels than Pillow reads. Scale it down.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:  # Pillow's readers raise all of these
        raise BadImage(f"it is damaged ({error!s:.100}). Restore the file.") from None


warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)  # `require_at_most` says it better
