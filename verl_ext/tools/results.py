"""Finding the images in what a tool or an environment returns."""

import json
import secrets
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import PIL.Image

from verl_ext.compat.trl.content import is_block, refuse_video_and_audio
from verl_ext.core.content import Parts, image_of_base64, images_among, is_image, read_image, with_texts_joined
from verl_ext.core.images import Image
from verl_ext.core.text import encodable
from verl_ext.core.values import plain

_BASE64_STARTS = ("iVBORw0KGgo", "/9j/")  # of PNG and of JPEG
_PIXEL_FIELDS = ("screenshot", "image")


def parts_of_output(output: Any) -> Parts:
    """Return the texts and images in what a Python tool returned, or nothing if it has no image.

    Raises `BadImage` for an image that cannot be read, and `ValueError` for video or audio.
    """
    entries = output if isinstance(output, list | tuple) else [output]
    if all(isinstance(entry, str | PIL.Image.Image) or is_block(entry) for entry in entries):
        refuse_video_and_audio(entries)
        parts = [
            read_image(entry) if is_image(entry) else entry if isinstance(entry, str) else entry["text"]
            for entry in entries
        ]
        return _if_any_image(parts)
    return _json_parts(output, lambda _, value: Image.of_pil(value) if isinstance(value, PIL.Image.Image) else None)


def parts_of_observation(value: Any) -> Parts:
    """Return the texts and images in a server's JSON, or nothing if it has no image."""
    return _json_parts(value, _observed_image)


def parts_of_mcp_blocks(blocks: list[dict[str, Any]], texts: list[str]) -> Parts:
    """Return the texts and images of an MCP result, or nothing if it has no image. `texts` has one for each block."""
    parts = [_mcp_image(block) or text for block, text in zip(blocks, texts, strict=True)]
    return _if_any_image(with_texts_joined(parts, "\n"))


def _mcp_image(block: dict[str, Any]) -> Image | None:
    match block:
        case {"type": "image", "data": str(data)}:
            return image_of_base64(data)
        case {"type": "resource", "resource": {"blob": str(data)} as resource}:
            kind = str(resource.get("mime_type") or resource.get("mimeType"))
            is_bitmap = kind.startswith("image/") and "svg" not in kind
            return image_of_base64(data) if is_bitmap or data.startswith(_BASE64_STARTS) else None
    return None


def _observed_image(name: Any, value: Any) -> Image | None:
    """JSON has no type for images. Environments send them as data URLs, as base64, or as rows of RGB pixels."""
    match value:
        case str() if value.startswith("data:image/") and ";base64," in value[:40] and "svg" not in value[:16]:
            return image_of_base64(value.partition(",")[2])
        case str() if value.startswith(_BASE64_STARTS) and len(value) > 64 and " " not in value:
            return image_of_base64(value)
        case [[[int(), int(), int()], *_], *_] if name in _PIXEL_FIELDS:
            try:
                return Image.of_pil(PIL.Image.fromarray(np.array(value, np.uint8)))
            except (ValueError, TypeError, OverflowError):  # The numbers are no pixels after all.
                return None
    return _mcp_image(value) if isinstance(value, dict) else None


def _json_parts(value: Any, find: Callable[[Any, Any], Image | None]) -> Parts:
    """Write a value as JSON, with each image in the place of the field or entry in which `find` sees it."""
    images: list[Image] = []
    place = secrets.token_hex()  # No text can spell it, and it reaches no result.

    def without_images(name: Any, entry: Any) -> Any:
        if image := find(name, entry):
            images.append(image)
            return place
        if isinstance(entry, Mapping):
            return {key: without_images(key, item) for key, item in entry.items()}
        return [without_images(None, item) for item in entry] if isinstance(entry, list | tuple) else entry

    rest = without_images(None, value)
    if not images:
        return ()
    first, *texts = json.dumps(plain(rest), ensure_ascii=False).split(f'"{place}"')
    return _if_any_image([first, *(part for pair in zip(images, texts, strict=True) for part in pair)])


def _if_any_image(parts: Parts) -> Parts:
    if not images_among(parts):
        return ()
    return tuple(encodable(part) if isinstance(part, str) else part for part in parts if part)
