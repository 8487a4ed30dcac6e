"""What follows from a config and the hardware: every `auto` and null made concrete."""

import math
import os
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from verl_ext.compat.verl.keys import ARR, CORRECTION
from verl_ext.config.schema import Config, Trainer
from verl_ext.core.sampling import Tolerance


@dataclass(frozen=True, kw_only=True)
class Resolved:
    """A config with each `auto` and null filled in for the hardware, and the values that follow from several keys."""

    config: Config
    given: Config
    """The config as the user wrote it. This is the one that a run folder stores."""
    joins_cluster: bool
    gpus_per_node: int
    """How many GPUs the run uses on each learner node; 0 on CPU."""

    @property
    def device(self) -> Literal["cpu", "cuda"]:
        return "cuda" if self.gpus_per_node else "cpu"

    @property
    def run_dir(self) -> Path:
        return self.config.trainer.run_dir

    @property
    def deterministic(self) -> bool:
        """Whether to use the slower kernels that give the same bits every time."""
        return self.config.trainer.deterministic is True

    @property
    def draw_cap(self) -> int | None:
        """The most prompts that one step may sample for, under dynamic sampling. None if there is no limit."""
        rule = self.config.algorithm.filter_groups
        is_capped = rule.enable and rule.max_num_gen_batches > 0
        return rule.max_num_gen_batches * self.config.data.gen_batch_size if is_capped else None

    @property
    def max_length(self) -> int:
        return self.config.data.max_prompt_length + self.config.data.max_response_length

    @property
    def uses_reference(self) -> bool:
        return self.config.algorithm.use_kl_in_reward or self.config.actor.use_kl_loss or self.has_separate_reference

    @property
    def has_separate_reference(self) -> bool:
        return bool(self.config.ref.model.path)

    @property
    def uses_critic(self) -> bool:
        return self.config.algorithm.adv_estimator == "gae"

    @property
    def shares_gpus(self) -> bool:
        """Whether generation and training must take turns."""
        # In one process, the torch engine's cache has a fixed size, so it can generate beside an update.
        overlaps = self.is_local and self.config.rollout.name == "torch" and self.config.trainer.lag > 0
        return self.device == "cuda" and not self.config.rollout.nnodes and not overlaps

    @property
    def is_local(self) -> bool:
        return self.config.trainer.runtime == "local"

    @property
    def learner_shards(self) -> int:
        """How many ranks hold one copy of the model between them."""
        size = self.config.actor.fsdp_config.fsdp_size
        return size if 0 < size < self.config.trainer.num_learners else self.config.trainer.num_learners

    @property
    def sequence_ranks(self) -> int:
        """The sequence-parallel size: the largest that divides the number of learners, up to the one asked for."""
        asked = self.config.actor.ulysses_sequence_parallel_size if self.config.model.use_remove_padding else 1
        return max(size for size in range(1, asked + 1) if self.config.trainer.num_learners % size == 0)

    @property
    def tokens_per_pass(self) -> float:
        """The most tokens that a learner rank has in one pass. A sequence that exceeds the budget is not cut."""
        return max(self.config.actor.ppo_max_token_len_per_gpu, self.max_length / self.sequence_ranks)

    @property
    def gpus_per_replica(self) -> int:
        return self.config.rollout.tensor_model_parallel_size * self.config.rollout.data_parallel_size

    @property
    def engine_slots(self) -> int:
        """The most answers that all the engines generate at once."""
        rollout = self.config.rollout
        return rollout.num_workers * rollout.data_parallel_size * rollout.max_num_seqs

    @property
    def weight_transfer(self) -> Literal["object_store", "broadcast"]:
        if self.is_local:  # the weights are handed over within the process
            return "object_store"
        if (asked := self.config.trainer.weight_transfer) != "auto":
            return asked
        return "broadcast" if self.device == "cuda" else "object_store"

    @property
    def tolerance(self) -> Tolerance | None:
        """How far the engine's log-probs may be from the learner's. It is None if they differ by design."""
        rollout = self.config.rollout
        if rollout.truncates_without_masks or rollout.quantization:
            return None
        return Tolerance.of(self.config.rollout.dtype, self.config.actor.fsdp_config.dtype)

    @property
    def max_log_prob_gap(self) -> float | None:
        """The mean gap between the engine's and the learner's log-probs at which the run stops. None for no limit."""
        if (asked := self.config.trainer.max_log_prob_gap) is not None:
            return asked or None  # 0 turns the check off
        return self.tolerance.fatal_mean_gap if self.tolerance else None

    @property
    def gpus_by_node(self) -> list[int]:
        """The GPUs of each node: first the learners' nodes, then the rollout pool's, then the reward model's."""
        pools = (
            (self.config.trainer.nnodes, None),
            (self.config.rollout.nnodes, self.config.rollout.n_gpus_per_node),
            (self.reward_nodes, self.config.reward.reward_model.n_gpus_per_node),
        )
        by_node = [gpus or self.gpus_per_node for nodes, gpus in pools for _ in range(nodes)]
        return by_node if self.device == "cuda" else [0] * len(by_node)

    @property
    def reward_nodes(self) -> int:
        """The nodes of the reward model's own pool, or 0 if each rollout worker has a copy of the model."""
        model = self.config.reward.reward_model
        return max(model.nnodes, 1) if model.enable and model.enable_resource_pool else 0

    def total_steps(self, train_rows: int) -> int | None:
        """Return the number of steps, or None if it cannot be known beforehand."""
        limits = [self.config.trainer.total_training_steps]
        if self.config.trainer.total_epochs and not self.config.algorithm.filter_groups.enable:
            limits.append(self.config.trainer.total_epochs * train_rows // self.config.data.train_batch_size)
        return min((limit for limit in limits if limit is not None), default=None)


def resolve_config(config: Config, gpus_per_node: int) -> Resolved:
    """Fill in each `auto` and null. `gpus_per_node` is what the hardware has."""
    gpus = _gpus_to_use(config.trainer, gpus_per_node)
    resolved = config
    for key, value in _automatic_values(config, gpus).items():
        if attrgetter(key)(config) in (None, "auto", ""):
            resolved = resolved.replace(**{key: value})
    resolved = resolved.replace(**_normalised_values(resolved), **_correction_level(config))
    return Resolved(config=resolved, given=config, joins_cluster=joins_cluster(config), gpus_per_node=gpus)


def _gpus_to_use(trainer: Trainer, available: int) -> int:
    """Return how many GPUs the run uses on each learner node; 0 if it runs on CPU."""
    gpus = available if trainer.n_gpus_per_node is None else trainer.n_gpus_per_node
    on_gpu = trainer.device == "cuda" or (trainer.device == "auto" and gpus > 0)
    if not on_gpu:
        return 0
    return 1 if trainer.runtime == "local" else max(gpus, 1)


def _automatic_values(config: Config, gpus: int) -> dict[str, Any]:
    """By key, the value that stands for `auto` or null. `gpus` counts those of a learner node, and is 0 on CPU."""
    trainer, rollout, actor, data = config.trainer, config.rollout, config.actor, config.data
    learners = trainer.num_learners or trainer.nnodes * (gpus or 1)
    pool_gpus = rollout.nnodes * (rollout.n_gpus_per_node or gpus)
    rollout_gpus = pool_gpus or learners  # without a pool of their own, the engines use the learners' GPUs
    gpus_per_replica = rollout.tensor_model_parallel_size * rollout.data_parallel_size
    precision = "bfloat16" if gpus else "float32"
    seed = trainer.seed or 0
    is_long = data.max_prompt_length + data.max_response_length > 2048
    return {
        "trainer.default_local_dir": f"checkpoints/{trainer.project_name}/{trainer.experiment_name}",
        "trainer.seed": seed,
        # Determinism is cheap only with the torch engine on CPU, and `trainer.schedule=free` rules it out.
        "trainer.deterministic": not gpus and rollout.name != "vllm" and not trainer.has_free_schedule,
        "trainer.device": "cuda" if gpus else "cpu",
        "trainer.num_learners": learners,
        "trainer.total_epochs": None if trainer.total_training_steps else 1,
        "data.seed": seed,
        "data.gen_batch_size": data.train_batch_size,
        f"{ARR}.model.path": "",  # `rules.py` refuses a run without a model; this only makes the type `str`
        f"{ARR}.model.enable_gradient_checkpointing": bool(gpus) or is_long,
        f"{ARR}.rollout.name": "vllm" if gpus else "torch",
        f"{ARR}.rollout.dtype": precision,
        f"{ARR}.rollout.seed": seed,
        f"{ARR}.rollout.partial_tokens": max(data.max_response_length // 16, 16),
        f"{ARR}.rollout.partial_groups": max(data.train_batch_size, math.ceil(32 / rollout.n)),
        # As many replicas as the GPUs hold; on CPU, one for each node of a rollout pool.
        f"{ARR}.rollout.num_workers": max(1, (rollout_gpus // gpus_per_replica) if gpus else rollout.nnodes),
        f"{ARR}.rollout.max_num_seqs": (256 if rollout.name == "torch" else 1024) if gpus else 96,
        f"{ARR}.actor.fsdp_config.dtype": precision,
        f"{ARR}.actor.ppo_mini_batch_size": data.train_batch_size,
        # A longer sequence is not refused: it gets a micro-batch to itself.
        f"{ARR}.actor.ppo_max_token_len_per_gpu": 16384 if gpus else data.max_prompt_length + 512,
        f"{ARR}.actor.router_aux_loss_coef": _aux_loss_override(config.model.override_config),
        f"{ARR}.actor.clip_ratio_low": actor.clip_ratio,
        f"{ARR}.actor.clip_ratio_high": actor.clip_ratio,
        f"{ARR}.actor.loss_scale_factor": data.max_response_length,
        "reward.num_workers": 8 if gpus else 2,
        "reward.reward_kwargs.max_resp_len": data.max_response_length,
        "reward.reward_model.rollout.dtype": precision,
    }


def _aux_loss_override(overrides: dict[str, Any]) -> float:
    """Return the weight that the user gave the router's auxiliary loss under its name in transformers, or 0."""
    return (overrides | overrides.get("text_config", {})).get("router_aux_loss_coef") or 0.0


def _normalised_values(config: Config) -> dict[str, Any]:
    """By key, the values that other settings limit or overrule, and paths made absolute."""
    trainer, data = config.trainer, config.data
    template_kwargs = dict(data.apply_chat_template_kwargs)
    continues = bool(template_kwargs.pop("continue_final_message", False)) or data.continue_final_message
    checkpoint = trainer.resume_from_path if trainer.resume_mode == "resume_path" else None
    # With experts, an idle data-parallel rank of vLLM 0.32 evicts the adapter, and 0.36 takes no second one.
    needs_merge = bool(config.model.lora_rank) and config.rollout.data_parallel_size > 1
    return {
        f"{ARR}.model.lora.merge": config.model.lora.merge or needs_merge,
        "trainer.default_local_dir": str(trainer.run_dir.expanduser().absolute()),
        "trainer.resume_from_path": checkpoint and str(Path(checkpoint).expanduser().resolve()),
        "trainer.max_restarts": 0 if trainer.runtime == "local" else trainer.max_restarts,
        "trainer.logger": list(dict.fromkeys(trainer.logger)),
        "data.val_split": 0.0 if data.val_files else data.val_split,
        "data.apply_chat_template_kwargs": template_kwargs,
        "data.continue_final_message": continues,
        f"{ARR}.actor.ppo_mini_batch_size": min(config.actor.ppo_mini_batch_size, data.train_batch_size),
    }


def _correction_level(config: Config) -> dict[str, Any]:
    """Resolve `rollout_is`. It is not among `_automatic_values`, because for this key null means off."""
    if config.algorithm.rollout_correction.rollout_is != "auto":
        return {}
    return {f"{CORRECTION}.rollout_is": "token" if config.trainer.max_staleness else None}


def joins_cluster(config: Config) -> bool:
    """Return whether the run uses an existing Ray cluster, and not a private one."""
    address = config.ray_kwargs.ray_init.get("address") or os.environ.get("RAY_ADDRESS") or "local"
    return config.trainer.runtime == "ray" and address != "local"


def locate_model(name: str) -> str:
    """Make a folder absolute, since workers may start elsewhere; leave a hub name as it is."""
    folder = Path(name).expanduser()
    return str(folder.absolute()) if name and folder.is_dir() else name


def with_model(config: Config, path: str) -> Config:
    """Return the config with the full model at `path` as its policy, and with LoRA off."""
    return config.replace(**{f"{ARR}.model": config.model.replace(path=path, lora_rank=0, lora_adapter_path=None)})
