"""A Hugging Face sequence-classification model as a reward."""

import json
from contextlib import suppress
from itertools import count, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from verl_ext.config.settings import RewardModelSettings
from verl_ext.core.errors import UserError
from verl_ext.core.hub import from_pretrained
from verl_ext.data.cells import BadRow
from verl_ext.data.long_text import WindowedTokenizer, is_long
from verl_ext.data.rendering import Message, Renderer, with_calls_as_text
from verl_ext.data.template_variables import RESERVED
from verl_ext.models.config import load_model_config
from verl_ext.models.loading import load_checked, require_embeddings, require_matching_tensors
from verl_ext.models.preflight import has_local_tensors

Encoded = dict[str, Tensor]
_FIX = "Set reward.reward_model.model_path to a trained sequence-classification model with one or two labels."


def check_reward_model(settings: RewardModelSettings) -> int:
    """Check the model without reading its weights, and return its number of parameters."""
    if has_local_tensors(settings.path):
        return _load(settings, device_map="meta")[0].num_parameters()
    config = load_model_config(settings.path, settings.trust_remote_code, {})
    try:
        with torch.device("meta"):
            model = AutoModelForSequenceClassification.from_config(config, trust_remote_code=settings.trust_remote_code)
    except ValueError:
        raise UserError(f"'{settings.path}' is a {config.model_type}, which cannot classify. {_FIX}") from None
    return model.num_parameters()


class RewardModel:
    """A loaded reward model with its tokenizer. `encode` prepares a conversation, and `scores` runs a batch of them."""

    def __init__(self, settings: RewardModelSettings) -> None:
        self._model, self._tokenizer = _load(settings)
        self._config = self._model.config.get_text_config()
        self._configured_pad_token = self._config.pad_token_id
        positions = getattr(self._config, "max_position_embeddings", None)
        # A tokenizer without a limit reports a huge one, hence the cap of 2**31.
        limits = (self._tokenizer.model_max_length, positions, settings.max_model_len, 2**31)
        self._max_tokens = min(limit for limit in limits if limit)
        self._tokenizer.truncation_side = "left"  # the end of the answer matters most
        self._renderer = Renderer(
            self._tokenizer, uses_template=True, write_call=_write_call, day=settings.template_date
        )
        self._windows = WindowedTokenizer(self._tokenizer)

    def move(self, device: str) -> None:
        if self._model.device.type != device:
            self._model.to(device)
            torch.cuda.empty_cache()

    def encode(self, messages: list[Message], variables: dict[str, Any] | None = None) -> Encoded:
        """Tokenise a conversation, cut on the left to the model's length.

        `variables` are the keyword arguments that the policy's chat template got.
        """
        messages = [message | {"content": message.get("content") or ""} for message in messages]
        chat = bool(self._tokenizer.chat_template)
        if chat:
            texts = [self._windows.ending(self._render(messages, variables or {}), self._max_tokens)]
        else:  # a model without a chat template takes a pair of texts: the prompt and the answer
            *earlier, answer = (with_calls_as_text(message, _write_call)["content"] for message in messages)
            texts = self._shortened_pair("\n\n".join(earlier), answer)
        encoded = self._tokenizer(*texts, add_special_tokens=not chat, truncation=True, max_length=self._max_tokens)
        return {name: torch.tensor(values) for name, values in encoded.items()}

    def _render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Apply the chat template. If it refuses the messages, try again with only user and assistant turns."""
        options = {name: value for name, value in variables.items() if name not in RESERVED}
        with suppress(BadRow):
            return self._renderer.render(messages, options)
        try:
            return self._renderer.render(_as_dialogue(messages), options)
        except BadRow as error:
            cause = str(error).partition(". ")[0]  # the rest is advice about the policy's template
            raise UserError(
                f"The reward model cannot read a conversation: {cause}. Fix the template in its folder, or choose "
                "another in reward.reward_model.model_path."
            ) from None

    def _shortened_pair(self, first: str, second: str) -> list[str]:
        """Cut a very long text before tokenising it.

        The tokenizer's truncation depends on which text of a pair has more tokens, so the cut keeps that order.
        """
        shorter, longer = sorted((first, second), key=len)
        if is_long(longer, self._max_tokens):
            longer = self._windows.ending(longer, max(self._max_tokens, len(self._windows.whole(shorter)) + 1))
        return [shorter, longer] if len(first) <= len(second) else [longer, shorter]

    @torch.inference_mode()
    def scores(self, batch: list[Encoded]) -> list[float]:
        """Return each conversation's score: the model's one logit, or the second of two minus the first."""
        # The model scores a row at its last token that is not padding. Without a pad token, use one that ends no row.
        if self._configured_pad_token is None:
            last = {int(row["input_ids"][-1]) for row in batch}
            self._config.pad_token_id = next(token for token in count() if token not in last)
        fill = {"input_ids": self._config.pad_token_id}
        inputs = {  # each [batch, longest]
            name: pad_sequence([row[name] for row in batch], batch_first=True, padding_value=fill.get(name, 0))
            for name in batch[0]
        }
        logits = self._model(**{name: ids.to(self._model.device) for name, ids in inputs.items()}).logits.float()
        return (logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]).tolist()


def _write_call(name: str, arguments: Any) -> str:
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False, default=str)


def _as_dialogue(messages: list[Message]) -> list[Message]:
    """Merge all but the assistant's messages into user turns, for a template that needs the two to alternate."""
    turns = groupby(messages, lambda message: "assistant" if message["role"] == "assistant" else "user")
    return [
        {"role": role, "content": "\n\n".join(with_calls_as_text(message, _write_call)["content"] for message in turn)}
        for role, turn in turns
    ]


def _load(settings: RewardModelSettings, **options: Any) -> tuple[Any, Any]:
    path, trusted = settings.path, settings.trust_remote_code
    try:
        tokenizer = from_pretrained(AutoTokenizer.from_pretrained, path, trust_remote_code=trusted)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the reward model '{path}': {str(error).splitlines()[0]}\n{_FIX}") from None
    options |= {"dtype": getattr(torch, settings.dtype), "trust_remote_code": trusted}
    model, missing, unused = load_checked(AutoModelForSequenceClassification, path, **options)
    lacks_only_the_head = missing and not any(name.startswith(f"{model.base_model_prefix}.") for name in missing)
    if lacks_only_the_head:
        raise UserError(f"'{path}' lacks {missing[0]}, so its scores would be random. {_FIX}")
    require_matching_tensors(path, missing, unused)
    require_embeddings(path, model, tokenizer)
    if model.config.num_labels > 2:
        raise UserError(f"'{path}' has {model.config.num_labels} labels. {_FIX}")
    model.config.use_cache = False
    return model, tokenizer
