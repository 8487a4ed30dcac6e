"""What follows from a config and the hardware: every `auto` and null made concrete."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from verl_ext.config.schema import Config
from verl_ext.core.sampling import Tolerance


@dataclass(frozen=True, kw_only=True)
class Resolved:
    config: Config
    run_dir: Path
    joins_cluster: bool
    seed: int
    deterministic: bool
    """Whether to pay for bit-for-bit kernels."""
    device: Literal["cpu", "cuda"]
    gpus_per_node: int
    """GPUs that the run uses on each learner node; 0 on CPU."""
    engine_name: Literal["torch", "vllm"]
    num_learners: int
    num_rollout_workers: int
    rollout_nodes: int
    """Nodes of the rollout pool; 0 when colocated."""
    reward_workers_each: int
    """Scoring processes of each rollout worker."""
    engine_slots: int
    """Answers that one replica generates at once."""
    engine_dtype: Literal["float32", "bfloat16"]
    compute_dtype: Literal["float32", "bfloat16"]
    micro_batch_tokens: int
    gradient_checkpointing: bool
    mini_batch_groups: int
    draw_cap: int | None
    """Most draws that a step examines."""
    epochs: int | None
    importance_level: Literal["token", "sequence"] | None

    @property
    def max_length(self) -> int:
        return self.config.data.max_prompt_length + self.config.data.max_response_length

    @property
    def uses_reference(self) -> bool:
        return self.config.algorithm.use_kl_in_reward or self.config.actor.use_kl_loss or self.has_own_reference

    @property
    def has_own_reference(self) -> bool:
        return bool(self.config.ref.model.path)

    @property
    def uses_critic(self) -> bool:
        return self.config.algorithm.adv_estimator == "gae"

    @property
    def filter_needs_kl(self) -> bool:
        algorithm = self.config.algorithm
        rule = algorithm.filter_groups
        return rule.enable and rule.metric == "seq_final_reward" and algorithm.use_kl_in_reward

    @property
    def shares_gpus(self) -> bool:
        """Whether generation and training must take turns."""
        return self.device == "cuda" and not self.rollout_nodes

    @property
    def is_local(self) -> bool:
        return self.config.trainer.runtime == "local"

    @property
    def learner_shards(self) -> int:
        size = self.config.actor.fsdp_config.fsdp_size
        return size if 0 < size < self.num_learners else self.num_learners

    @property
    def sequence_ranks(self) -> int:
        """The largest size that the learners allow, up to the one asked for."""
        asked = self.config.actor.ulysses_sequence_parallel_size if self.config.model.use_remove_padding else 1
        return max(size for size in range(1, asked + 1) if self.num_learners % size == 0)

    @property
    def gpus_a_replica(self) -> int:
        return self.config.rollout.tensor_model_parallel_size * self.config.rollout.data_parallel_size

    @property
    def weight_transfer(self) -> Literal["object_store", "broadcast"]:
        if self.is_local:  # which hands them over within its process
            return "object_store"
        if (asked := self.config.trainer.weight_transfer) != "auto":
            return asked
        return "broadcast" if self.device == "cuda" else "object_store"

    @property
    def tolerance(self) -> Tolerance | None:
        """None if the engine and the learner describe different distributions by design."""
        rollout = self.config.rollout
        if rollout.top_p < 1 or rollout.top_k > 0 or rollout.min_p or rollout.quantization:
            return None
        return Tolerance.of(self.engine_dtype, self.compute_dtype)

    @property
    def max_log_prob_gap(self) -> float | None:
        if (asked := self.config.trainer.max_log_prob_gap) is not None:
            return asked or None
        return self.tolerance.broken_mean if self.tolerance else None

    @property
    def gpus_by_node(self) -> list[int]:
        """The learners' nodes, then the rollout pool's, then the reward model's."""
        pools = (
            (self.config.trainer.nnodes, None),
            (self.rollout_nodes, self.config.rollout.n_gpus_per_node),
            (self.reward_nodes, self.config.reward.reward_model.n_gpus_per_node),
        )
        return [self.gpus_per_node and (gpus or self.gpus_per_node) for nodes, gpus in pools for _ in range(nodes)]

    @property
    def reward_nodes(self) -> int:
        """Of the reward model's own pool; 0 if each rollout worker has a copy."""
        model = self.config.reward.reward_model
        return max(model.nnodes, 1) if model.enable and model.enable_resource_pool else 0

    @property
    def reward_model_dtype(self) -> Literal["float32", "bfloat16"]:
        asked = self.config.reward.reward_model.rollout.dtype
        return asked if asked != "auto" else "bfloat16" if self.device == "cuda" else "float32"

    @property
    def clip_range(self) -> tuple[float, float]:
        actor = self.config.actor
        return actor.clip_ratio_low or actor.clip_ratio, actor.clip_ratio_high or actor.clip_ratio

    @property
    def overlong_limit(self) -> int:
        return self.config.reward.reward_kwargs.max_resp_len or self.config.data.max_response_length

    def total_steps(self, train_rows: int) -> int | None:
        """The number of steps, where it can be known beforehand."""
        limits = [self.config.trainer.total_training_steps]
        if self.epochs and not self.config.algorithm.filter_groups.enable:
            limits.append(self.epochs * train_rows // self.config.data.train_batch_size)
        return min((limit for limit in limits if limit is not None), default=None)


def resolve_config(config: Config, gpus_per_node: int) -> Resolved:
    trainer, rollout, actor, data = config.trainer, config.rollout, config.actor, config.data
    gpus = gpus_per_node if trainer.n_gpus_per_node is None else trainer.n_gpus_per_node
    on_gpu = trainer.device == "cuda" or (trainer.device == "auto" and gpus > 0)
    gpus = 1 if trainer.runtime == "local" else max(gpus, 1)
    learners = trainer.num_learners or trainer.nnodes * (gpus if on_gpu else 1)
    rollout_gpus = rollout.nnodes * (rollout.n_gpus_per_node or gpus) or learners
    width = rollout.tensor_model_parallel_size * rollout.data_parallel_size
    replicas = rollout.num_workers or max(1, rollout_gpus // width if on_gpu else rollout.nnodes)
    engine = rollout.name if rollout.name != "auto" else "vllm" if on_gpu else "torch"
    native: Literal["float32", "bfloat16"] = "bfloat16" if on_gpu else "float32"
    rule, correction = config.algorithm.filter_groups, config.algorithm.rollout_correction
    capped = rule.enable and rule.max_num_gen_batches > 0
    checkpointing = config.model.enable_gradient_checkpointing
    if checkpointing is None:
        checkpointing = on_gpu or data.max_prompt_length + data.max_response_length > 2048
    nearly_free = not on_gpu and engine == "torch" and trainer.schedule == "fixed_lag"
    stale = trainer.max_staleness > 0
    folder = trainer.default_local_dir or f"checkpoints/{trainer.project_name}/{trainer.experiment_name}"
    reward_workers = (8 if on_gpu else 2) if config.reward.num_workers is None else config.reward.num_workers
    return Resolved(
        config=config,
        run_dir=Path(folder).expanduser().absolute(),
        joins_cluster=joins_cluster(config),
        seed=trainer.seed or 0,
        deterministic=nearly_free if trainer.deterministic == "auto" else trainer.deterministic,
        device="cuda" if on_gpu else "cpu",
        gpus_per_node=gpus if on_gpu else 0,
        engine_name=engine,
        num_learners=learners,
        num_rollout_workers=replicas,
        rollout_nodes=rollout.nnodes,
        reward_workers_each=-(-reward_workers // replicas),
        engine_slots=rollout.max_num_seqs or (256 if on_gpu else 96),
        engine_dtype=native if rollout.dtype == "auto" else rollout.dtype,
        compute_dtype=native if actor.fsdp_config.dtype == "auto" else actor.fsdp_config.dtype,
        micro_batch_tokens=actor.ppo_max_token_len_per_gpu or (16384 if on_gpu else data.max_prompt_length + 512),
        gradient_checkpointing=checkpointing,
        mini_batch_groups=min(actor.ppo_mini_batch_size or data.train_batch_size, data.train_batch_size),
        draw_cap=rule.max_num_gen_batches * (data.gen_batch_size or data.train_batch_size) if capped else None,
        epochs=trainer.total_epochs or (None if trainer.total_training_steps else 1),
        importance_level=correction.rollout_is if correction.rollout_is != "auto" else "token" if stale else None,
    )


def joins_cluster(config: Config) -> bool:
    address = config.ray_kwargs.ray_init.get("address") or os.environ.get("RAY_ADDRESS") or "local"
    return config.trainer.runtime == "ray" and address != "local"


def locate_model(name: str) -> str:
    """Make a folder absolute, since workers may start elsewhere; leave a hub name as it is."""
    folder = Path(name).expanduser()
    return str(folder.absolute()) if name and folder.is_dir() else name


def with_model(config: Config, path: str) -> Config:
    """The config with a whole model in place of its own, and so with no adapter."""
    model = config.model.model_copy(update={"path": path, "lora_rank": 0, "lora_adapter_path": None})
    parts = config.actor_rollout_ref.model_copy(update={"model": model})
    return config.model_copy(update={"actor_rollout_ref": parts})
