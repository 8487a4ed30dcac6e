"""All that a resumed run must share with its checkpoint. Files count by their content, not by their place."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_ext.checkpoint import names
from verl_ext.config.changes import MODEL_PATHS, TEACHERS
from verl_ext.config.secrets import comparable, reconciled
from verl_ext.config.settings import AlgorithmSettings, DataSettings, RewardSettings
from verl_ext.data.stream import Datasets
from verl_ext.data.tokenizer import load_tokenizer, stop_token_ids
from verl_ext.models.identity import config_identity, content, tokenizer_identity, weights_identity
from verl_ext.user_code import Reads, UserCode, reads_by

_TARGETS = "actor_rollout_ref.model.target_modules"


@dataclass(frozen=True)
class Ingredients:
    typed: dict[str, Any]
    """The config's keys that affect results."""
    data: Datasets
    prompts: DataSettings
    reward: RewardSettings
    algorithm: AlgorithmSettings

    def describe(self) -> dict[str, Any]:
        settings = self.typed | {key: weights_identity(self.typed[key]) for key in MODEL_PATHS if self.typed[key]}
        settings[TEACHERS] = {key: weights_identity(path) for key, path in self.typed[TEACHERS].items()}
        settings |= _tokens(self.prompts, self.data.tokenizer)
        settings["model.config"] = config_identity(self.prompts.model.path)
        settings["data.train_files"] = f"content {self.data.train.fingerprint[:12]}"
        settings["reward.code"] = content([part.code.digest if part.code else None for part in self.reward.parts])
        return settings | {key: content(code.digest) for key, code in self._algorithm_code.items()}

    def reads(self) -> dict[str, Reads]:
        """Of the code that the driver has loaded itself."""
        return {
            "data.transform": reads_by([self.prompts.transform_code]),
            "algorithm": reads_by(self._algorithm_code.values()),
        }

    def digests_with_secrets(self) -> dict[str, str]:
        """As format 2 recorded them."""
        codes = [part.code.digest_with_secrets if part.code else None for part in self.reward.parts]
        of_algorithm = {key: content(code.digest_with_secrets) for key, code in self._algorithm_code.items()}
        return {"reward.code": content(codes)} | of_algorithm

    def upgrade(self, before: dict[str, Any], now: dict[str, Any], checkpoint: Path | None) -> dict[str, Any]:
        """Settings of format 1, in today's terms. That format hashed files as they stood, and took paths as typed."""
        limit, ramp = self.reward.reward_kwargs.max_resp_len, self.reward.reward_kwargs.overlong_buffer_cfg
        parts = [
            (p.name, p.function.weight, p.code and p.code.format_1_digest, p.function.reward_kwargs, p.model_path)
            for p in self.reward.parts
        ]
        text = json.dumps(
            [parts, (limit, ramp.len, ramp.penalty_factor) if ramp.enable else None], sort_keys=True, default=str
        )
        digests = {key: code.format_1_digest for key, code in self._algorithm_code.items()}
        digests["reward.code"] = hashlib.sha256(text.encode()).hexdigest()
        digests["data.train_files"] = self.data.train.format_1_fingerprint
        same = [key for key, digest in digests.items() if before.get(key) == f"content {digest[:12]}"]
        same += [key for key in MODEL_PATHS if _place(before.get(key)) == _place(self.typed[key])]
        same += [_TARGETS] if sorted(before[_TARGETS]) == sorted(now[_TARGETS]) else []
        before = before | {key: now[key] for key in same}
        if checkpoint:  # it has no digests of the tokenizer, but the thing itself
            saved = self.prompts.model.replace(path=str(checkpoint / names.DESCRIPTION))
            before |= _tokens(self.prompts.replace(model=saved), load_tokenizer(saved))
        return before

    @property
    def _algorithm_code(self) -> dict[str, UserCode]:
        own = self.algorithm
        roles = {"advantage": own.estimator, "loss": own.loss, "filter": own.filter and own.filter.rule}
        return {f"algorithm.{role}_code": code for role, code in roles.items() if isinstance(code, UserCode)}


def differences(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """By key, a description of each change. `now` holds no secret, and those of an earlier format are not repeated."""
    before = reconciled(comparable(reconciled(before, now)), now)
    return {key: f"{key}: {before[key]} -> {now[key]}" for key in now if key in before and before[key] != now[key]}


def changed_files(before: dict[str, dict[str, str]], now: dict[str, dict[str, str]]) -> dict[str, str]:
    """A file that is not read this time is no change: a process that has imported the code before skips some."""
    changed = {
        key: [name for name, digest in now[key].items() if before[key].get(name) != digest]
        for key in now.keys() & before.keys()
    }
    return {
        key: f"{key}: the code reads other contents in {', '.join(names[:5])}"
        for key, names in sorted(changed.items())
        if names
    }


def _tokens(prompts: DataSettings, tokenizer: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {"model.tokenizer": tokenizer_identity(tokenizer)}
    if prompts.model.custom_chat_template is None and prompts.apply_chat_template is not False:
        settings["model.chat_template"] = content(tokenizer.chat_template)
    return settings | {"model.stop_token_ids": list(stop_token_ids(prompts.model, tokenizer))}


def _place(path: str | None) -> Path | None:
    return Path(path).expanduser().resolve() if path else None
