"""The part of the plan that says what the user brings: the model, data, rewards and tools."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from verl_ext.config import settings as s
from verl_ext.config.resolved import Resolved, locate_model
from verl_ext.core.errors import UserError
from verl_ext.core.hub import with_revision
from verl_ext.core.seeding import Generators
from verl_ext.user_code import OBJECT, UserCode, UserFile, UserObject
from verl_ext.user_code.tools import Toolbox, ToolDescription
from verl_ext.user_code.verl_tools import read_tool_classes


@dataclass(frozen=True, kw_only=True)
class Inputs(Resolved):
    """Users' files are read when the settings that hold them are first asked for."""

    objects: Mapping[str, Any] = field(default_factory=dict)
    recorded_agent: dict[str, Any] | None = None
    """In a replay, the recorded run's `agent_description`."""
    revisions: Mapping[str, str] = field(default_factory=dict)
    """By the name of a hub model, the commit that every process of the run loads."""

    def located(self, name: str) -> str:
        return with_revision(locate_model(name), self.revisions.get(name))

    @cached_property
    def model(self) -> s.ModelSettings:
        model = self.config.model
        lora = s.Lora(
            rank=model.lora_rank,
            alpha=model.lora_alpha,
            targets=model.target_modules,
            excluded=model.exclude_modules,
            stacked_targets=model.target_parameters,
            start=model.lora_adapter_path and self.located(model.lora_adapter_path),
            merged=model.lora.merge or bool(model.target_parameters),
        )
        return s.ModelSettings(
            path=self.located(model.path or ""),
            trust_remote_code=model.trust_remote_code,
            overrides=model.override_config,
            chat_template=model.custom_chat_template,
            max_length=self.max_length,
            lora=lora if lora.rank else None,
        )

    def other_model(self, path: str) -> s.ModelSettings:
        """A frozen model that need not be of the policy's kind, and so takes none of its changes."""
        return replace(self.model, path=self.located(path), overrides={}, lora=None)

    @cached_property
    def data(self) -> s.DataSettings:
        data, reward, tools = self.config.data, self.config.reward, self.agent_description["tools"]
        own_reward = self._reward_is_given or self.may_score_itself or self.config.distillation.stands_alone
        rests = data.curriculum
        variables = dict(data.apply_chat_template_kwargs)
        prefills = variables.pop("continue_final_message", False) or data.continue_final_message
        keys = "prompt_key", "answer_key", "system_key", "data_source", "system_prompt", "prompt_template"
        return s.DataSettings(
            training=[self._object(name) if name.startswith(OBJECT) else name for name in data.train_files],
            validation=[self._object(name) if name.startswith(OBJECT) else name for name in data.val_files],
            held_out=0 if data.val_files else data.val_split,
            most_training_rows=None if data.train_max_samples < 0 else data.train_max_samples,
            most_validation_rows=None if data.val_max_samples < 0 else data.val_max_samples,
            shuffle=data.shuffle,
            source_weights=data.source_weights,
            curriculum=s.CurriculumSettings(decay=rests.decay, floor=rests.floor) if rests.enable else None,
            seed=self.seed if data.seed is None else data.seed,
            columns=s.ColumnSettings(
                **{key: getattr(data, key) for key in keys},
                needs_answer=not own_reward or any(part.path is None for part in reward.functions.values()),
                prefills=bool(prefills),
                allowed_values=tuple(data.allow_values),
            ),
            prompts=s.PromptSettings(
                model=self.model,
                transform=self._code(data.transform.path, data.transform.name) if data.transform.path else None,
                transform_seed=self.seed,
                chat=data.apply_chat_template,
                template_variables=variables,
                template_date=data.chat_template_date,
                max_length=data.max_prompt_length,
                overlong="drop" if data.filter_overlong_prompts else data.truncation,
                casting=None if tools is None else s.Casting(by_default=self._plays_by_default, tools=tools),
            ),
            processes=data.dataloader_num_workers,
            timeout_s=self.config.trainer.stall_timeout_s,
        )

    @cached_property
    def reward(self) -> s.RewardSettings:
        reward, model = self.config.reward, self.config.reward.reward_model
        functions = dict(reward.functions)
        if reward.custom_reward_function.path or not (functions or model.enable):
            functions["custom"] = reward.custom_reward_function
        parts = [
            s.RewardPart(
                name=name,
                weight=own.weight,
                code=self._code(own.path, own.name) if own.path else None,
                kwargs=own.reward_kwargs,
                sources=tuple(own.data_sources),
                takes=own.takes,
            )
            for name, own in functions.items()
        ]
        if self.reward_model:
            path = self.reward_model.path
            parts.append(s.RewardPart(name="reward_model", weight=model.weight, kwargs={}, model_path=path))
        ramp = reward.reward_kwargs.overlong_buffer_cfg
        overlong = s.Overlong(limit=self.overlong_limit, buffer=ramp.len, factor=ramp.penalty_factor, log=ramp.log)
        return s.RewardSettings(
            parts=tuple(sorted(parts, key=lambda part: part.name)),  # the order of a sum shows in its last bit
            is_given=self._reward_is_given,
            overlong=overlong if ramp.enable else None,
            processes=self.reward_workers_each,
            timeout_s=reward.timeout_s,
            model=self.reward_model,
            retries=reward.max_retries,
            concurrency=reward.max_concurrency and max(reward.max_concurrency // self.num_rollout_workers, 1),
            on_failure=reward.on_failure,
            needs_truth=not self.config.distillation.stands_alone,
        )

    @cached_property
    def reward_model(self) -> s.RewardModelSettings | None:
        model = self.config.reward.reward_model
        settings = s.RewardModelSettings(
            path=self.located(model.model_path or ""),
            trust_remote_code=self.model.trust_remote_code,
            template_date=self.config.data.chat_template_date,
            device=self.device,
            dtype=self.reward_model_dtype,
            max_length=model.rollout.max_model_len,
            slots=model.rollout.max_num_seqs,
            tokens_per_pass=model.rollout.max_num_batched_tokens,
            exact=self.deterministic,
            sleeps=self.shares_gpus and not self.reward_nodes and model.rollout.free_cache_engine,
        )
        return settings if model.enable else None

    @cached_property
    def agent_description(self) -> dict[str, Any]:
        """What a run must know of its agent without calling it: the tools' schemas, and a digest of the code."""
        if self.recorded_agent or not self.config.rollout.has_agent:
            return self.recorded_agent or {"tools": None, "code": None}
        return {"tools": [tool.schema for tool in self._tools], "code": self.agent_digest()}

    def agent_digest(self, with_secrets: bool = False) -> str:
        function = self._function and (self._function.digest_with_secrets if with_secrets else self._function.digest)
        parts = [[tool.schema for tool in self._tools], self._toolbox.digests(with_secrets), function]
        return f"content {hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:12]}"

    @cached_property
    def agent(self) -> s.AgentSettings | None:
        turns, agent = self.config.rollout.multi_turn, self.config.rollout.agent
        if self.replayed or not self.config.rollout.has_agent:
            return None
        return s.AgentSettings(
            toolbox=self._toolbox,
            tools=self._tools,
            function=self._function,
            call_format=turns.format,
            max_turns=turns.max_assistant_turns or None,
            max_rounds=turns.max_user_turns or None,
            turn_tokens=turns.max_turn_tokens,
            max_calls=turns.max_parallel_calls,
            result_length=turns.max_tool_response_length,
            result_cut=turns.tool_response_truncate_side,
            timeout_s=agent.timeout_s,
            retries=agent.max_retries,
            concurrency=agent.max_concurrency,
            processes=agent.max_processes,
            in_process=agent.in_process,
            prompts=self.data.prompts,
            response_length=self.config.data.max_response_length,
            stop=tuple(self.config.rollout.stop),
            stop_ids=tuple(self.config.rollout.stop_token_ids),
        )

    @property
    def may_score_itself(self) -> bool:
        return bool(self.config.rollout.agent.function or self.config.rollout.agent.environment)

    @cached_property
    def _toolbox(self) -> Toolbox:
        turns, environment = self.config.rollout.multi_turn, self.config.rollout.agent.environment
        path = turns.function_tool_path or ""
        return Toolbox(
            functions=tuple(map(UserObject, self._object(path))) if path.startswith(OBJECT) else (),
            file=UserFile.read(path, "") if path and not path.startswith(OBJECT) else None,
            classes=read_tool_classes(turns.tool_config_path) if turns.tool_config_path else (),
            environment=self._named(environment) if environment else None,
        )

    @cached_property
    def _tools(self) -> list[ToolDescription]:
        with Generators(0):  # for what a user's file draws while it loads
            return self._toolbox.describe()

    @cached_property
    def _function(self) -> UserCode | None:
        function = self.config.rollout.agent.function
        return self._named(function) if function else None

    @property
    def _plays_by_default(self) -> bool:
        """Whether the agent plays rows that do not say. verl's key for that knows nothing of our own two kinds."""
        return self.may_score_itself or self.config.rollout.agent.default_agent_loop != "single_turn_agent"

    @property
    def replayed(self) -> Path | None:
        run = self.config.trainer.replay_episodes
        return Path(run).expanduser().absolute() if run else None

    @property
    def _reward_is_given(self) -> bool:
        reward = self.config.reward
        return bool(reward.custom_reward_function.path or reward.reward_model.enable or reward.functions)

    def _name_or_code(self, value: str) -> str | UserCode:
        return self._named(value) if ":" in value else value

    def _named(self, reference: str) -> UserCode:
        path, _, name = (reference, "", "object") if reference.startswith(OBJECT) else reference.rpartition(":")
        if not path or not name.isidentifier():
            raise UserError(f"'{reference}' names no function. Write file.py:function or pkg://module:function.")
        return self._code(path, name)

    def _code(self, path: str, name: str) -> UserCode:
        return UserObject(self._object(path)) if path.startswith(OBJECT) else UserFile.read(path, name)

    def _object(self, name: str) -> Any:
        if name not in self.objects:
            raise UserError(f"{name} stands for an object that was handed over from Python. Give it again, or a file.")
        return self.objects[name]
