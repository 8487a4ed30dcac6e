"""A Hugging Face sequence-classification model as a reward."""

from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from verl_ext.config.settings import RewardModelSettings
from verl_ext.core.errors import UserError
from verl_ext.core.hub import from_pretrained
from verl_ext.data.tokenizer import fixed_date
from verl_ext.models.config import load_model_config
from verl_ext.models.loading import load_checked, require_embeddings, require_whole
from verl_ext.models.preflight import has_local_tensors

Encoded = dict[str, Tensor]
_FIX = "Set reward.reward_model.model_path to a trained sequence-classification model with one or two labels."


def check_reward_model(settings: RewardModelSettings) -> int:
    """Without reading its weights. Return the number of its parameters."""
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
    def __init__(self, settings: RewardModelSettings) -> None:
        self._model, self._tokenizer = _load(settings)
        self._date, self._config = fixed_date(settings.template_date), self._model.config.get_text_config()
        self._padding = self._config.pad_token_id
        positions = getattr(self._config, "max_position_embeddings", None)
        self._limit = min(filter(None, (self._tokenizer.model_max_length, positions, settings.max_length, 2**31)))
        self._tokenizer.truncation_side = "left"  # the end of the answer matters most

    def move(self, device: str) -> None:
        if self._model.device.type != device:
            self._model.to(device)
            torch.cuda.empty_cache()

    def encode(self, messages: list[dict[str, Any]]) -> Encoded:
        chat = bool(self._tokenizer.chat_template)
        if chat:
            texts = [self._tokenizer.apply_chat_template(messages, tokenize=False, **self._date)]
        else:
            texts = ["\n\n".join(message["content"] for message in messages[:-1]), messages[-1]["content"]]
        encoded = self._tokenizer(*texts, add_special_tokens=not chat, truncation=True, max_length=self._limit)
        return {name: torch.tensor(values) for name, values in encoded.items()}

    @torch.inference_mode()
    def scores(self, batch: list[Encoded]) -> list[float]:
        if self._padding is None:  # the model scores a row at its last token that is not padding
            last = {int(own["input_ids"][-1]) for own in batch}
            self._config.pad_token_id = next(token for token in count() if token not in last)
        fill = {"input_ids": self._config.pad_token_id}
        inputs = {name: pad_sequence([own[name] for own in batch], True, fill.get(name, 0)) for name in batch[0]}
        logits = self._model(**{name: own.to(self._model.device) for name, own in inputs.items()}).logits.float()
        return (logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]).tolist()


def _load(settings: RewardModelSettings, **options: Any) -> tuple[Any, Any]:
    path, trusted = settings.path, settings.trust_remote_code
    try:
        tokenizer = from_pretrained(AutoTokenizer.from_pretrained, path, trust_remote_code=trusted)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the reward model '{path}': {str(error).splitlines()[0]}\n{_FIX}") from None
    options |= {"dtype": getattr(torch, settings.dtype), "trust_remote_code": trusted}
    model, missing, unused = load_checked(AutoModelForSequenceClassification, path, **options)
    if missing and not any(name.startswith(f"{model.base_model_prefix}.") for name in missing):
        raise UserError(f"'{path}' lacks {missing[0]}, so its scores would be random. {_FIX}")
    require_whole(path, missing, unused)
    require_embeddings(path, model, tokenizer)
    if model.config.num_labels > 2:
        raise UserError(f"'{path}' has {model.config.num_labels} labels. {_FIX}")
    model.config.use_cache = False
    return model, tokenizer
