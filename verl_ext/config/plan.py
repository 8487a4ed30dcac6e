"""What follows from a config and the hardware: every `auto` and null made concrete."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from verl_ext.config.schema import Config


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: Config
    run_dir: Path
    model_path: str
    seed: int
    deterministic: bool
    """Whether to pay for bit-for-bit kernels."""
    device: Literal["cpu", "cuda"]
    gpus_per_node: int
    """GPUs that the run uses on each learner node; 0 on CPU."""
    engine: Literal["torch", "vllm"]
    num_learners: int
    num_rollout_workers: int
    rollout_nodes: int
    """Nodes of the rollout pool; 0 when colocated."""
    reward_workers_each: int
    """Scoring processes of each rollout worker."""
    storage_units: int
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
        return self.config.algorithm.use_kl_in_reward or self.config.actor.use_kl_loss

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

    def total_steps(self, train_rows: int) -> int | None:
        """The number of steps, where it can be known beforehand."""
        limits = [self.config.trainer.total_training_steps]
        if self.epochs and not self.config.algorithm.filter_groups.enable:
            limits.append(self.epochs * train_rows // self.config.data.train_batch_size)
        return min((limit for limit in limits if limit is not None), default=None)


def make_plan(config: Config, gpus_per_node: int, seed: int | None = None) -> Plan:
    """Derive the plan for nodes with `gpus_per_node` GPUs. `seed` stands in for an unset `trainer.seed`."""
    trainer, rollout, actor, data = config.trainer, config.rollout, config.actor, config.data
    gpus = gpus_per_node if trainer.n_gpus_per_node is None else trainer.n_gpus_per_node
    on_gpu = trainer.device == "cuda" or (trainer.device == "auto" and gpus > 0)
    gpus = max(gpus, 1)
    learners = trainer.num_learners or trainer.nnodes * (gpus if on_gpu else 1)
    rollout_gpus = rollout.nnodes * (rollout.n_gpus_per_node or gpus) or learners
    replicas = rollout.num_workers or max(
        1, rollout_gpus // rollout.tensor_model_parallel_size if on_gpu else rollout.nnodes
    )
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
    return Plan(
        config=config,
        run_dir=Path(folder).expanduser().absolute(),
        model_path=locate_model(config.model.path or ""),
        seed=(seed or 0) if trainer.seed is None else trainer.seed,
        deterministic=nearly_free if trainer.deterministic == "auto" else trainer.deterministic,
        device="cuda" if on_gpu else "cpu",
        gpus_per_node=gpus if on_gpu else 0,
        engine=engine,
        num_learners=learners,
        num_rollout_workers=replicas,
        rollout_nodes=rollout.nnodes,
        reward_workers_each=-(-(config.reward.num_workers or (8 if on_gpu else 2)) // replicas),
        storage_units=config.transfer_queue.backend.SimpleStorage.num_data_storage_units
        or trainer.nnodes + rollout.nnodes,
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


def locate_model(name: str) -> str:
    """Make a folder absolute, since workers may start elsewhere; leave a hub name as it is."""
    folder = Path(name).expanduser()
    return str(folder.absolute()) if name and folder.is_dir() else name
