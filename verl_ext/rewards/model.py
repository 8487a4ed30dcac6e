"""A Hugging Face sequence-classification model as a reward."""

from datetime import date

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from verl_ext.core.errors import UserError
from verl_ext.core.task import Task
from verl_ext.data.tokenizer import fixed_date
from verl_ext.kernels.threads import threads
from verl_ext.models.loading import load_checked, require_embeddings, require_whole


class RewardModel:
    """Scores one answer at a time, on one CPU thread, so that no neighbour or padding can change a score."""

    def __init__(self, path: str, trust_remote_code: bool, day: date | None) -> None:
        fix = "Set reward.reward_model.model_path to a trained sequence-classification model with one or two labels."
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load the reward model '{path}': {str(error).splitlines()[0]}\n{fix}") from None
        self._model, missing, unused = load_checked(
            AutoModelForSequenceClassification, path, dtype=torch.float32, trust_remote_code=trust_remote_code
        )
        if missing and not any(name.startswith(f"{self._model.base_model_prefix}.") for name in missing):
            raise UserError(f"'{path}' lacks {missing[0]}, so its scores would be random. {fix}")
        require_whole(path, missing, unused)
        require_embeddings(path, self._model, self._tokenizer)
        config, self._date = self._model.config, fixed_date(day)
        if config.num_labels > 2:
            raise UserError(f"'{path}' has {config.num_labels} labels. {fix}")
        self._limit = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 2**31))
        self._tokenizer.truncation_side = "left"  # the end of the answer matters most

    def __call__(self, task: Task, response: str) -> float:
        messages = task.messages or [{"role": "user", "content": task.text}]
        chat = bool(self._tokenizer.chat_template)
        if chat:
            turns = [*messages, {"role": "assistant", "content": response}]
            texts = [self._tokenizer.apply_chat_template(turns, tokenize=False, **self._date)]
        else:
            texts = ["\n\n".join(message["content"] for message in messages), response]
        inputs = self._tokenizer(
            *texts, add_special_tokens=not chat, truncation=True, max_length=self._limit, return_tensors="pt"
        )
        with torch.inference_mode(), threads(1):
            logits = self._model(**inputs).logits[0]
        return float(logits[0] if len(logits) == 1 else logits[1] - logits[0])
