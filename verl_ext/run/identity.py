"""All that a resumed run must share with its checkpoint. Files count by their content, not by their place."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from verl_ext.checkpoint import names
from verl_ext.checkpoint.manifest import Checkpoint
from verl_ext.config.changes import MODEL_PATHS, result_settings
from verl_ext.config.plan import Plan
from verl_ext.data.tokenizer import load_tokenizer, stop_token_ids
from verl_ext.models.identity import config_identity, content, tokenizer_identity, weights_identity
from verl_ext.run.inputs import Inputs

Settings = dict[str, Any]


def run_settings(plan: Plan, inputs: Inputs) -> Settings:
    settings = result_settings(plan)
    settings |= {key: weights_identity(settings[key]) for key in MODEL_PATHS if settings[key]}
    settings |= _tokens(plan, inputs.data.tokenizer) | {"model.config": config_identity(plan.model_path)}
    settings["data.train_files"] = f"content {inputs.data.train.fingerprint[:12]}"
    settings["reward.code"] = content([part.code and part.code.digest for part in inputs.reward.parts])
    return settings | {f"algorithm.{role}_code": content(code.digest) for role, code in inputs.code.items()}


def _tokens(plan: Plan, tokenizer: Any) -> Settings:
    settings = {"model.tokenizer": tokenizer_identity(tokenizer)}
    if plan.config.model.custom_chat_template is None and plan.config.data.apply_chat_template is not False:
        settings["model.chat_template"] = content(tokenizer.chat_template)
    return settings | {"model.stop_token_ids": list(stop_token_ids(plan, tokenizer))}


def upgraded(before: Settings, now: Settings, plan: Plan, inputs: Inputs, start: Checkpoint | None) -> Settings:
    """Settings of format 1, in today's terms. That format hashed files as they stood, and took paths as typed."""
    reward, typed, shaping = inputs.reward, result_settings(plan), inputs.reward.overlong
    parts = [(p.name, p.weight, p.code and p.code.format_1_digest, p.kwargs, p.model_path) for p in reward.parts]
    text = json.dumps([parts, shaping and (shaping.limit, shaping.buffer, shaping.factor)], sort_keys=True, default=str)
    digests = {f"algorithm.{role}_code": code.format_1_digest for role, code in inputs.code.items()}
    digests["reward.code"] = hashlib.sha256(text.encode()).hexdigest()
    digests["data.train_files"] = inputs.data.train.format_1_fingerprint
    same = [key for key, digest in digests.items() if before.get(key) == f"content {digest[:12]}"]
    same += [key for key in MODEL_PATHS if _place(before.get(key)) == _place(typed[key])]
    if isinstance(targets := before.get(key := "actor_rollout_ref.model.target_modules"), list):
        before = before | {key: sorted(targets)}
    before = before | {key: now[key] for key in same}
    if start:  # it has no digests of the tokenizer, but the thing itself
        saved = replace(plan, model_path=str(start.folder / names.DESCRIPTION))
        before |= _tokens(saved, load_tokenizer(saved))
    return before


def _place(path: str | None) -> Path | None:
    return Path(path).expanduser().resolve() if path else None
