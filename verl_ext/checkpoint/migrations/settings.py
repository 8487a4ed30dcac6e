"""Comparing a run with the settings that an earlier format stored.

Those formats computed some digests in other ways. So each is computed again in the old way, from the present inputs.
Where it matches the stored one, that input is unchanged, and today's digest takes its place.
"""

import ast
import hashlib
import json
from pathlib import Path
from typing import Any

from verl_ext.checkpoint import names
from verl_ext.checkpoint.identity import RunInputs, tokenizer_settings
from verl_ext.checkpoint.manifest import Identity
from verl_ext.checkpoint.migrations.format_1_data import format_1_fingerprint
from verl_ext.compat.verl.keys import ARR
from verl_ext.config.changes import MASK_REPLAY, MODEL_PATHS, READS_IMAGES
from verl_ext.config.keys import settings_of
from verl_ext.config.schema import Config, Rollout
from verl_ext.config.settings import AgentSettings
from verl_ext.data.stream import fingerprint
from verl_ext.data.tokenizer import load_tokenizer
from verl_ext.models.identity import content
from verl_ext.user_code import UserCode, UserFile, UserObject
from verl_ext.user_code.digests import json_digest
from verl_ext.user_code.files import PACKAGE_SCHEME

_DATA_KEY = "data.train_files"
_REWARD_KEY = "reward.code"
_TARGETS_KEY = "actor_rollout_ref.model.target_modules"
_CALL_FORMAT_KEY = "actor_rollout_ref.rollout.multi_turn.format"


def upgrade_settings(
    earlier: Identity, now: Identity, inputs: RunInputs, agent: AgentSettings | None, checkpoint: Path | None
) -> dict[str, Any]:
    """Return the settings of `earlier` as today's format would have stored them, to be compared with those of `now`.

    `inputs` and `agent` are what `now` describes. `checkpoint` is None if the earlier run never saved.
    """
    stored = earlier.settings
    unchanged = []
    if earlier.format == 1:
        unchanged = [key for key, digest in _format_1_digests(inputs).items() if stored.get(key) == digest]
        # Format 1 stored models by their path as typed, and LoRA's targets in the order typed.
        unchanged += [key for key in MODEL_PATHS if _resolved(stored.get(key)) == _resolved(inputs.settings[key])]
        if sorted(stored[_TARGETS_KEY]) == sorted(now.settings[_TARGETS_KEY]):
            unchanged.append(_TARGETS_KEY)
        if checkpoint:  # format 1 stored no digest of the tokenizer, but the checkpoint holds the tokenizer itself
            model = inputs.prompts.model.replace(path=str(checkpoint / names.DESCRIPTION))
            stored = stored | tokenizer_settings(inputs.prompts.replace(model=model), load_tokenizer(model))
    elif earlier.format == 2:
        unchanged = [key for key, digest in _format_2_digests(inputs, agent).items() if stored.get(key) == digest]
    if stored.get(_CALL_FORMAT_KEY) == "hermes" and now.settings.get(_CALL_FORMAT_KEY) == "auto":
        unchanged.append(_CALL_FORMAT_KEY)  # `hermes` was the default, and did what `auto` does
    return _with_later_keys(stored | {key: now.settings[key] for key in unchanged})


def truncated_without_masks(stored: dict[str, Any]) -> bool:
    """Return whether the run that stored these settings truncated its sampling, and replayed no masks."""
    if MASK_REPLAY in stored:
        return not stored[MASK_REPLAY]
    limits = {name: stored[key] for name in ("top_p", "top_k", "min_p") if (key := f"{ARR}.rollout.{name}") in stored}
    return Rollout(**limits).truncates  # earlier formats had no masks


def upgrade_notes(earlier: Identity) -> list[str]:
    """Return what to tell a user who resumes this run."""
    if earlier.format == names.FORMAT_VERSION:
        return []
    return [
        "An earlier release began this run. Scoring and the reading of some data files have been corrected "
        "since, so rewards and prompts may differ from here on. CHANGELOG.md has the details."
    ]


def _with_later_keys(stored: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that did not exist when the run began.

    It ran as their defaults do, except that it had no agent, no sampling masks and no images.
    """
    defaults = settings_of(Config()) | {"agent.code": None, MASK_REPLAY: not truncated_without_masks(stored)}
    defaults[READS_IMAGES] = False
    del defaults["data.val_split"], defaults["data.chat_template_date"]  # neither has one value for all runs
    return defaults | stored


def _format_1_digests(inputs: RunInputs) -> dict[str, str]:
    """Format 1 hashed code as plain text, and the reward's code together with its settings."""
    parts = [
        (p.name, p.function.weight, p.code and format_1_digest(p.code), p.function.reward_kwargs, p.model_path)
        for p in inputs.reward.parts
    ]
    limit, overlong = inputs.reward.reward_kwargs.max_resp_len, inputs.reward.reward_kwargs.overlong_buffer_cfg
    reward = [parts, (limit, overlong.len, overlong.penalty_factor) if overlong.enable else None]
    transform = inputs.prompts.transform_code
    digests = {key: format_1_digest(code) for key, code in inputs.algorithm_code.items()}
    digests[_REWARD_KEY] = hashlib.sha256(json.dumps(reward, sort_keys=True, default=str).encode()).hexdigest()
    digests[_DATA_KEY] = format_1_fingerprint(inputs.data.train, format_1_digest(transform) if transform else "")
    return {key: f"content {digest[:12]}" for key, digest in digests.items()}


def format_1_digest(code: UserCode) -> str:
    """Hash the plain text of a file and of the single modules beside it that it imports. Packages did not count."""
    if not isinstance(code, UserFile):  # that format had no objects, so nothing will match
        return code.digest
    files = [next(iter(code.sources))]  # the user's file itself
    if not code.path.startswith(PACKAGE_SCHEME):
        for file in files:  # the list grows during the loop, so imports are followed breadth first
            for node in ast.walk(ast.parse(code.sources[file])):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    from_module = getattr(node, "module", None)
                    modules = [from_module] if from_module else [alias.name for alias in node.names]
                    beside = dict.fromkeys(f"{module.partition('.')[0]}.py" for module in modules)
                    files += [name for name in beside if name in code.sources and name not in files]
    return json_digest([code.name, [code.sources[file] for file in files]])


def _format_2_digests(inputs: RunInputs, agent: AgentSettings | None) -> dict[str, str]:
    """Format 2 included secrets in the digests of Python objects and of verl's tool configs."""
    digests = {key: content(_digest_with_secrets(code)) for key, code in inputs.algorithm_code.items()}
    digests[_REWARD_KEY] = content([_digest_with_secrets(part.code) for part in inputs.reward.parts])
    train = inputs.data.train
    transform = _digest_with_secrets(inputs.prompts.transform_code)
    digests[_DATA_KEY] = f"content {fingerprint(train.rows.digest, train.chosen, transform or '')[:12]}"
    if agent:
        toolbox = agent.toolbox
        tools: list[Any] = [
            _digest_with_secrets(code) for code in (*toolbox.functions, toolbox.file, toolbox.environment)
        ]
        tools += [[tool.code.digest, tool.entry.config] for tool in toolbox.classes]
        text = json.dumps(
            [[tool.schema for tool in agent.tools], tools, _digest_with_secrets(agent.episode_function)], default=str
        )
        digests["agent.code"] = f"content {hashlib.sha256(text.encode()).hexdigest()[:12]}"
    return digests


def _digest_with_secrets(code: UserCode | None) -> str | None:
    if isinstance(code, UserObject):
        return code.digest_with_secrets
    return code.digest if code else None


def _resolved(path: str | None) -> Path | None:
    return Path(path).expanduser().resolve() if path else None
