"""What to score with, and the records that go to and from the scoring processes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date
from typing import TYPE_CHECKING, Any

from verl_ext.core.errors import UserError
from verl_ext.core.task import Prompt
from verl_ext.rewards.scorers import scorer_for
from verl_ext.user_code.files import UserCode

if TYPE_CHECKING:  # scoring processes import this file, and start sooner without the schema
    from verl_ext.config.schema import Config, RewardFunction


@dataclass(frozen=True)
class RewardRequest:
    prompt: Prompt
    response: str
    response_length: int
    truncated: bool
    seed: int
    raw_response: str | None = None
    """The response with its special tokens, which may include `<think>`. Only the default scorer reads it."""

    @property
    def where(self) -> str:
        prompt = self.prompt
        return f"row {prompt.row} (draw {prompt.draw}, source {prompt.data_source}, truth {prompt.ground_truth!r:.80})"


@dataclass(frozen=True)
class RewardResult:
    score: float
    """The weighted total, after overlong shaping. 0 after an error or a timeout."""
    extras: dict[str, Any]
    """Plain JSON values; `score` is the one before shaping."""
    error: str | None = None
    timed_out: bool = False
    """Whether the retry missed the deadline too."""
    timeouts: int = 0


@dataclass(frozen=True)
class Part:
    """One term of the score: a user's function, a reward model, or with neither the built-in scorers."""

    name: str
    weight: float
    code: UserCode | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    model_path: str | None = None


@dataclass(frozen=True)
class Overlong:
    limit: int
    buffer: int
    factor: float
    log: bool

    def penalty(self, length: int) -> float:
        excess = length - (self.limit - self.buffer)
        return -self.factor * excess / self.buffer if excess > 0 else 0.0


@dataclass(frozen=True)
class RewardSpec:
    parts: tuple[Part, ...]
    overlong: Overlong | None
    timeout_s: float
    trust_remote_code: bool
    template_date: date | None

    @classmethod
    def from_config(cls, config: "Config") -> "RewardSpec":
        from verl_ext.config.plan import locate_model

        reward, custom, model = config.reward, config.reward.custom_reward_function, config.reward.reward_model
        parts = [_part(name, function, f"reward.functions.{name}") for name, function in reward.functions.items()]
        if custom.path or not (parts or model.enable):
            parts.append(_part("custom", custom, "reward.custom_reward_function"))
        if model.enable:
            if not model.model_path:
                raise UserError("reward.reward_model.enable needs a model. Set reward.reward_model.model_path.")
            parts.append(Part("reward_model", model.weight, model_path=locate_model(model.model_path)))
        if len({part.name for part in parts}) < len(parts):
            raise UserError("The names 'custom' and 'reward_model' are taken. Rename that entry of reward.functions.")
        overlong = reward.reward_kwargs.overlong_buffer_cfg
        max_length = reward.reward_kwargs.max_resp_len or config.data.max_response_length
        if overlong.enable and not 0 < overlong.len <= max_length:
            raise UserError(
                f"reward.reward_kwargs.overlong_buffer_cfg.len is {overlong.len}. Set it between 1 and the "
                f"response limit of {max_length}, or turn the penalty off with overlong_buffer_cfg.enable=false."
            )
        parts.sort(key=lambda part: part.name)  # the order of a sum shows in its last bit
        shaping = Overlong(max_length, overlong.len, overlong.penalty_factor, overlong.log) if overlong.enable else None
        return cls(
            tuple(parts), shaping, reward.timeout_s, config.model.trust_remote_code, config.data.chat_template_date
        )

    @property
    def uses_builtin(self) -> bool:
        return any(not part.code and not part.model_path for part in self.parts)

    def check_sources(self, data_sources: Iterable[str]) -> None:
        if self.uses_builtin:
            for source in sorted(data_sources):
                scorer_for(source)


def _part(name: str, function: "RewardFunction", key: str) -> Part:
    if function.path:
        return Part(name, function.weight, UserCode.read(function.path, function.name), function.reward_kwargs)
    if function.reward_kwargs or function.name != type(function)().name:
        raise UserError(f"{key} has a name or reward_kwargs but no file. Set {key}.path.")
    return Part(name, function.weight)
