"""Shortens a prompt that has images. Only its text is cut: each image stays whole, with the tokens that frame it."""

from dataclasses import replace

import numpy as np

from verl_ext.core.model_input import Item, ItemSpan, ModelInput
from verl_ext.core.task import Task
from verl_ext.data.cells import BadRow
from verl_ext.data.chat_template import ChatTemplate


def cut_text_only(task: Task, template: ChatTemplate, limit: int, side: str) -> Task:
    """Return the task with `limit` tokens. `side` is the part of the text that goes: left, middle or right."""
    prompt = (
        task.model_input or template.encode(task.messages, task.tools, task.template_variables, images=task.images)[1]
    )
    assert prompt, "without a limit, every prompt gets its tokens"
    kept = _images_with_frames(prompt, set(template.tokenizer.added_tokens_decoder))
    if (room := limit - int(kept.sum())) <= 0:
        raise BadRow(
            f"its images alone take {kept.sum()} tokens of data.max_prompt_length={limit}, and an image is never cut. "
            "Raise that limit, make images smaller with data.mm_processor_kwargs, or drop such prompts with "
            "data.filter_overlong_prompts=true."
        )
    text = np.flatnonzero(~kept)
    head = {"left": 0, "middle": room // 2, "right": room}[side]
    kept[text[:head]] = kept[text[len(text) - (room - head) :]] = True
    kept_before = np.cumsum(kept) - kept
    spans = [
        ItemSpan(int(kept_before[start]), int(kept_before[start]) + stop - start, digest)
        for start, stop, digest in prompt.items
    ]
    cut = ModelInput.of(np.array(prompt.tokens)[kept].tolist(), spans, prompt.images)
    parts = (
        chunk.image.mark if isinstance(chunk, Item) else template.tokenizer.decode(chunk) for chunk in cut.chunks()
    )
    return replace(task, token_ids=cut.tokens, image_spans=cut.items, text="".join(parts))


def _images_with_frames(prompt: ModelInput, special_ids: set[int]) -> np.ndarray:
    """Say for each position whether it belongs to an image, or to a run of special tokens that touches one."""
    tokens = prompt.tokens
    belongs = np.zeros(len(tokens), bool)
    for start, stop, _ in prompt.items:
        while start and tokens[start - 1] in special_ids:
            start -= 1
        while stop < len(tokens) and tokens[stop] in special_ids:
            stop += 1
        belongs[start:stop] = True
    return belongs
