"""Tools that return images."""

import base64
import io

import numpy as np
import PIL.Image
from verl.tools.schemas import ToolResponse


def _picture(seed, size=(84, 56)):
    blocks = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return PIL.Image.fromarray(blocks).resize(size, PIL.Image.Resampling.NEAREST)


def _png(seed):
    _picture(seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def show(form: str, text: str = ""):
    """Return an image in some form."""
    one, two = _picture(1), _picture(2)
    url = "data:image/png;base64," + base64.b64encode(_png(1)).decode()
    return {
        "pil": one,
        "list": ["a", one, "b", two],
        "rewarded": ([one, "a"], 0.5),
        "blocks": [{"type": "text", "text": "a"}, {"type": "image", "image": one}],
        "url": [{"type": "image_url", "image_url": {"url": url}}],
        "verl": (ToolResponse(image=[one, two], text="a"), 0.5, {}),
        "dict": {"page": 1, "screen": one},
        "text": [text, one],
        "cut": [{"type": "image", "image": _png(1)[:-40]}],
        "large": _picture(1, (600, 600)),
        "narrow": _picture(1, (2000, 1)),
        "remote": [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:0/a.png"}}],
        "video": ToolResponse(video=[[one]]),
    }[form]


def count(by: int):
    """Draw a picture."""
    return [f"picture {by}:", _picture(by)]
