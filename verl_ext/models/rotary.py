"""Fixing a model's rotary scaling for the whole run.

transformers chooses `longrope` and `dynamic` scaling by the longest sequence in a batch, which would make a token's
log-prob depend on its neighbours.
"""

from collections.abc import Iterator
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from verl_ext.config.settings import ModelSettings
from verl_ext.core.errors import UserError
from verl_ext.models.config import KEY


def fix_rotary_scaling(model: Any, settings: ModelSettings) -> None:
    """If sequences can exceed longrope's original window, use the long factors at every position, as vLLM does.

    Dynamic scaling has no fixed form, so a run that can exceed its window is refused.
    """
    for layer, window in _exceeded_windows(model, settings.max_length):
        if layer.rope_type == "dynamic":
            raise UserError(
                f"Past {window} tokens, the dynamic rotary scaling of {settings.path} makes a token's log-prob depend "
                f"on the length of its batch, and this run has up to {settings.max_length}. Lower "
                f"data.max_response_length, or choose a fixed scaling with {KEY}.rope_scaling.type=yarn."
            )
        layer.inv_freq, _ = ROPE_INIT_FUNCTIONS["longrope"](layer.config, layer.inv_freq.device, seq_len=window + 1)
        layer.rope_type = "default"  # so that transformers never recomputes `inv_freq`
        layer.exceeded_window = window  # for `rotary_notes`


def rotary_notes(model: Any) -> list[str]:
    """Return a note for the user if `fix_rotary_scaling` changed the model."""
    windows = {layer.exceeded_window for layer in model.modules() if hasattr(layer, "exceeded_window")}
    return [
        f"Sequences may pass {window} tokens, so all get this model's long rotary factors, as in vLLM. "
        "transformers itself gives shorter ones the short factors."
        for window in windows
    ]


def _exceeded_windows(model: Any, max_length: int) -> Iterator[tuple[Any, int]]:
    """Yield each length-dependent rotary layer whose window is shorter than `max_length`, with that window."""
    for layer in model.modules():
        if (kind := getattr(layer, "rope_type", None)) in ("longrope", "dynamic"):
            window = layer.config.max_position_embeddings
            if kind == "longrope":
                window = layer.config.rope_parameters["original_max_position_embeddings"]
            if max_length > window:
                yield layer, window
