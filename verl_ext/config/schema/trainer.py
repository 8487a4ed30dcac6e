"""The keys of the run as a whole: the trainer, the queue and Ray."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from verl_ext.config.schema.base import UNSET, Auto, Names, Section


class Trainer(Section):
    """`trainer`: the length, schedule and placement of the run, its validation, checkpoints and logging."""

    project_name: str = "verl-ext"
    """Names the run, in its folder and in loggers."""
    experiment_name: str = "dapo"
    """Names the run within its project."""
    default_local_dir: Auto[str] = UNSET
    """The run folder. Null: `checkpoints/<project_name>/<experiment_name>`."""
    total_training_steps: PositiveInt | None = None
    """Stop after so many trained batches."""
    total_epochs: PositiveInt | None = None
    """Stop after so many passes over the prompts. Null: no limit if steps are given, else 1."""
    dry_run: bool = False
    """Check config, data and reward, print the plan, and exit."""
    seed: Auto[NonNegativeInt] = UNSET
    """The one seed. Null: 0 when deterministic, else drawn and recorded."""
    deterministic: bool | Literal["auto"] = "auto"
    """Bit-for-bit runs: `auto` (wherever nearly free), `true` (or refuse), `false`."""
    max_staleness: NonNegativeInt = 0
    """Steps by which the weights that sampled a token may be older than those that train on it."""
    schedule: Literal["fixed_lag", "partial", "free"] = "fixed_lag"
    """Under [`partial`](algorithm.md#partial-rollouts), answers go on across updates. Under `free` too, by timing."""
    partial_lag: NonNegativeInt = 0
    """Under `partial`, steps by which the engines' weights trail. At 1, a rollout pool generates during each update."""
    weight_transfer: Literal["auto", "object_store", "broadcast"] = "auto"
    """How weights reach the engines. Auto: `broadcast` on GPUs, where they then never leave the devices."""
    max_log_prob_gap: NonNegativeFloat | None = None
    """Stop when the engine's log-probs miss the learner's by this mean. Null: far beyond rounding. 0: never."""
    critic_warmup: NonNegativeInt = 0
    """The policy trains from this step on."""
    runtime: Literal["ray", "local"] = "ray"
    """`local` runs one learner and one engine in this process, without Ray."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Auto: GPUs if there are any."""
    nnodes: PositiveInt = 1
    """Nodes that hold learners."""
    n_gpus_per_node: NonNegativeInt | None = None
    """GPUs on each. Null: all that it has."""
    num_learners: Auto[PositiveInt] = UNSET
    """Learner ranks. Null: one a GPU, or one a node on CPU."""
    logger: Annotated[
        list[Literal["console", "file", "tensorboard", "wandb", "mlflow", "swanlab"]],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = ["console"]
    """Where metrics go, besides `metrics.jsonl`."""
    val_before_train: bool = True
    """Validate at step 0."""
    val_only: bool = False
    """Validate and exit."""
    test_freq: int = -1
    """Validate every so many steps, if positive. The last step is always validated."""
    dump_prompts: Annotated[int, Field(ge=-1)] = 64
    """Prompts a step or validation whose answers are written to the run folder; 0 none, -1 all."""
    record_episodes: bool = False
    """Keep all that came from outside the policy (tools, episode functions, rewards) in `episodes/`."""
    replay_episodes: str | None = None
    """The folder of a run that did so. Its record then stands in for all of those."""
    profile_steps: list[PositiveInt] | None = None
    """Steps for which a timeline of all workers is written to `profile/`."""
    save_freq: int = -1
    """Save every so many steps, if positive. The last step is always saved."""
    save_interval_s: NonNegativeFloat = 1800.0
    """Also save when so much time has passed since the last save; 0 turns the timer off. Its newest two stay."""
    async_save: bool = True
    """Write checkpoints in the background, from a copy in host memory."""
    max_actor_ckpt_to_keep: PositiveInt | None = None
    """Keep so many checkpoints. Null: all but the timer's older ones."""
    keep_best_metric: str | None = None
    """Also save and keep the step with the best value of this validation metric."""
    keep_best_mode: Literal["max", "min"] = "max"
    """Which end of it is best."""
    early_stop_patience: PositiveInt | None = None
    """End the run after so many validations in a row that do not improve on the best."""
    resume_mode: Literal["auto", "disable", "resume_path"] = "auto"
    """Continue from the run folder's newest checkpoint, start afresh, or use `resume_from_path`."""
    resume_from_path: str | None = None
    """A `global_step_<N>` folder to start from. It implies `resume_mode=resume_path`."""
    allow_changes: Names = []
    """Keys that may differ from the checkpoint's although they affect results; `threads` frees the thread count."""
    overwrite: bool = False
    """Let this run delete what another run wrote to the run folder."""
    max_restarts: NonNegativeInt = 3
    """How often in a row lost workers are replaced, with no new step between, before the job gives up."""
    stall_timeout_s: PositiveFloat = 1800.0
    """A worker that makes no progress for so long counts as lost."""
    resource_timeout_s: PositiveFloat = 120.0
    """How long to wait for a joined cluster to offer what the run needs, and for room for the last checkpoint."""

    @property
    def run_dir(self) -> Path:
        return Path(self.default_local_dir)

    @property
    def has_free_schedule(self) -> bool:
        return self.schedule == "free"

    @property
    def has_partial_schedule(self) -> bool:
        return self.schedule == "partial"

    @property
    def mixes_versions(self) -> bool:
        """Whether an answer may go on under newer weights."""
        return self.schedule != "fixed_lag"

    @property
    def lag(self) -> int:
        """The steps by which generation may run ahead of training. At 0, the two take turns."""
        return self.partial_lag if self.has_partial_schedule else self.max_staleness

    @property
    def partial_carry(self) -> int:
        """Under partial rollouts, the most steps by which a draw's training may follow the step that opened it."""
        return self.max_staleness - self.lag

    @property
    def dumped_groups(self) -> float:
        """`dump_prompts` as a limit to compare with: infinite for all."""
        return math.inf if self.dump_prompts < 0 else self.dump_prompts

    @property
    def start_timeout_s(self) -> float:
        """How long a worker may be inactive while it starts. Loading a model can be quiet for minutes."""
        return max(self.stall_timeout_s, 600) + self.resource_timeout_s


class StorageUnits(Section):
    """`transfer_queue.backend.SimpleStorage`: the queue's storage actors."""

    num_data_storage_units: PositiveInt | None = None
    """TransferQueue's storage actors. Null: one a node."""


class QueueBackend(Section):
    """`transfer_queue.backend`: the queue's storage."""

    SimpleStorage: StorageUnits = StorageUnits()


class TransferQueue(Section):
    """`transfer_queue`: the queue that carries episodes to the learners."""

    backend: QueueBackend = QueueBackend()


class RayKwargs(Section):
    """`ray_kwargs`: how Ray is started or joined."""

    ray_init: dict[str, Any] = {}
    """Arguments of `ray.init`. With `address`, or `RAY_ADDRESS`, the run joins that cluster."""
