"""Reads one image from a cell, whichever way the file's writer stored it."""

import base64
import math
import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import fsspec
import PIL.Image

from verl_ext.core.images import BadImage, Image

SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "base64", "data", "source")
"""Where an object may hold its image. The first counts: beside `bytes`, a `path` is only the file's old name."""
_SIZING_KEYS = ("resized_width", "resized_height", "min_pixels", "max_pixels")
"""verl's keys for the size at which one image is shown."""
_MAX_FILE_BYTES = 2**30
_MAX_PATH = 4096
_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{32,}={0,2}")
_IN_LOCAL_ARCHIVE = re.compile(r"(zip|tar)://[^:]+::(file://)?/[^:]+")
"""How the datasets library names an image in an archive that it has downloaded."""


@dataclass(frozen=True)
class Folder:
    """The place of a data file, against which the paths in its rows are resolved."""

    path: str = ""
    """Empty for rows from Python, whose paths start at the working directory."""
    system: Any = None
    """The fsspec file system, or None for the local one."""

    def read(self, name: str) -> bytes:
        """Return a file's content. No host is contacted but the one that has the data file."""
        try:
            return self._read(name)
        except BadImage:
            raise
        except FileNotFoundError:
            start = f", which starts at {self.path or Path.cwd()}" if _is_relative(name) else ""
            slashes = " Write / between folders." if "\\" in name else ""
            raise BadImage(f"there is no file '{name:.200}'. Check the path{start}.{slashes}") from None
        except Exception as error:  # every file system has its own exceptions
            raise BadImage(f"'{name:.200}' cannot be read ({error!s:.200}). Check that it is within reach.") from None

    def _read(self, name: str) -> bytes:
        if name.startswith("file://"):  # verl's users write the path as it is, and `Path.as_uri` escapes it
            name = name.removeprefix("file://")
            return _read_local(Path(name if Path(name).exists() else unquote(name)))
        if _IN_LOCAL_ARCHIVE.fullmatch(name):
            with fsspec.open(name) as file:
                return file.read()
        if "://" in name:
            if not self.system or urlsplit(name)[:2] != urlsplit(self.system.unstrip_protocol(self.path))[:2]:
                raise BadImage(
                    f"'{name:.200}' is a URL, and a run contacts only the host of its data files. "
                    "Download the images, and give their paths or bytes."
                )
            return self.system.cat_file(name)
        if self.system and _is_relative(name):
            start, path = re.findall(r"^(\w+://)?(.*)$", posixpath.join(self.path, name), re.DOTALL)[0]
            return self.system.cat_file(start + posixpath.normpath(path))
        return _read_local(Path(self.path, Path(name).expanduser()))


def _is_relative(name: str) -> bool:
    return not name.startswith(("/", "~/")) and "://" not in name


def _read_local(path: Path) -> bytes:
    if path.stat().st_size > _MAX_FILE_BYTES or not path.is_file():  # a pipe or a device might never end
        raise BadImage(f"'{path}' is no plain file of at most {_MAX_FILE_BYTES >> 30} GiB. Check the path.")
    return path.read_bytes()


class StoredImage(NamedTuple):
    """An image as the data has it, and the width and height at which its row wants it shown."""

    image: Image
    size: tuple[int, int]

    def shown(self) -> Image:
        """Return the image at that size. Only if it has another one are its pixels decoded."""
        if self.size == self.image.size:
            return self.image
        return Image.of_pil(self.image.open().resize(self.size, PIL.Image.Resampling.BICUBIC))


def read_image(entry: Any, folder: Folder, max_pixels: int, side_step: Callable[[], int]) -> StoredImage:
    """Read an entry and its header, or raise `BadImage`. A resized image's sides are multiples of `side_step()`."""
    sizing: dict[str, Any] = {}
    while isinstance(entry, dict):
        sizing |= {key: entry[key] for key in _SIZING_KEYS if entry.get(key) is not None}
        entry = image_source(entry)
    image = _image_of(entry, folder)
    size = image.size
    if math.prod(size) > max_pixels:
        image.require_at_most(max_pixels)
    if sizing and math.prod(size := _sized(size, sizing, side_step())) > max_pixels:
        raise BadImage(f"its {', '.join(sizing)} would enlarge it past data.max_image_pixels={max_pixels}. Lower that.")
    return StoredImage(image, size)


def image_source(entry: dict[str, Any]) -> Any:
    """Return what an object holds as its image, or None."""
    sources = (entry.get(key) for key in SOURCE_KEYS)
    return next((item for item in sources if item is not None and not (isinstance(item, str) and not item)), None)


def _image_of(entry: Any, folder: Folder) -> Image:
    if isinstance(entry, Image):
        return entry
    if isinstance(entry, PIL.Image.Image):
        return Image.of_pil(entry)
    if isinstance(entry, bytes | bytearray | memoryview):
        return Image.of(bytes(entry))
    if entry is None or (isinstance(entry, str) and not entry.strip()):
        raise BadImage("it is empty. Fill it in, or remove the row.")
    if not isinstance(entry, str | Path):
        raise BadImage(f"it is of the type {type(entry).__name__}. Give a path, bytes, a data URL or a PIL image.")
    text = str(entry).strip()
    if text.startswith("data:"):
        return Image.of_data_url(text)
    if _BASE64.fullmatch(text):  # so may be a path without an extension, and JPEG's base64 starts with a slash
        with suppress(ValueError):
            image = Image.of(base64.b64decode(text + "=="))
            if len(text) > _MAX_PATH or image.size:
                return image
    if len(text) > _MAX_PATH:
        raise BadImage("it is too long for a path, and is no valid base64. Encode the image again.")
    return Image.of(folder.read(text))


def _sized(size: tuple[int, int], sizing: dict[str, Any], step: int) -> tuple[int, int]:
    """Return the size that verl's keys ask for. An image that is within its bounds is left to the processor."""
    for key, value in sizing.items():
        if not isinstance(value, int | float) or not 1 <= value < math.inf:
            raise BadImage(f"its {key} is {value!r:.40}. Give a number above 0.")
    if "resized_width" in sizing and "resized_height" in sizing:
        return round(sizing["resized_width"]), round(sizing["resized_height"])
    if "resized_width" in sizing or "resized_height" in sizing:
        raise BadImage("it has only one of resized_width and resized_height. Give both.")
    rounded_area = math.prod(max(round(side / step), 1) * step for side in size)
    to_whole: Callable[[float], int]
    if rounded_area > sizing.get("max_pixels", math.inf):
        area, to_whole = sizing["max_pixels"], math.floor
    elif rounded_area < sizing.get("min_pixels", 0):
        area, to_whole = sizing["min_pixels"], math.ceil
    else:
        return size
    shrink = math.sqrt(math.prod(size) / area)
    width, height = (max(to_whole(side / shrink / step), 1) * step for side in size)
    return width, height
