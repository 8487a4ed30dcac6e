"""Showing an error that the user's code raised."""

import importlib
import traceback
from pathlib import Path

from verl_ext.core.text import safe_message

_HIDDEN_FRAMES = str(Path(__file__).parents[1]), str(Path(importlib.__file__).parent), "<frozen importlib"


def describe(error: BaseException) -> str:
    """Return the error's traceback, without the frames of verl-ext and importlib that lead to the user's code."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(_HIDDEN_FRAMES)]
    return safe_message("".join(summary.format()).rstrip())
