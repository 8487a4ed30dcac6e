"""What each component is told: small frozen values in our own words, with every `auto` resolved."""

from dataclasses import dataclass
from datetime import date
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, dataclass_transform

from verl_ext.core.sampling import Sampling, Tolerance
from verl_ext.user_code import UserCode
from verl_ext.user_code.tools import Toolbox, ToolDescription

Device = Literal["cpu", "cuda"]
Precision = Literal["float32", "bfloat16"]
LOSSES_BY_ANSWER = "geo_mean", "sapo"
"""These are always averaged within each answer, and then over the answers."""


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)


class Lora(Settings):
    rank: int
    alpha: float
    targets: str | list[str]
    excluded: str | list[str] | None = None
    stacked_targets: list[str] | None = None
    start: str | None = None
    """The adapter that training goes on from."""
    merged: bool = False
    """Whether vLLM gets whole weights."""


class ModelSettings(Settings):
    path: str
    trust_remote_code: bool
    overrides: dict[str, Any]
    chat_template: str | None
    max_length: int
    """Of the sequences that the run gives it."""
    lora: Lora | None


class ColumnSettings(Settings):
    prompt_key: str | None
    answer_key: str | None
    system_key: str | None
    data_source: str | None
    system_prompt: str | None
    prompt_template: str | None
    needs_answer: bool
    prefills: bool = False
    """Whether a prompt may end with the beginning of the assistant's turn."""
    allowed_values: tuple[str, ...] = ()
    """The kinds of value that are meant, though a spreadsheet program could have made them."""


class Casting(Settings):
    """Which rows an agent plays, and with what."""

    by_default: bool
    """Of rows that do not say."""
    tools: list[dict[str, Any]]


class PromptSettings(Settings):
    model: ModelSettings
    transform: UserCode | None
    transform_seed: int
    chat: bool | None
    """None: if the tokenizer has a template."""
    template_variables: dict[str, Any]
    template_date: date | None
    max_length: int
    overlong: Literal["error", "drop", "left", "right", "middle"]
    casting: Casting | None = None


class CurriculumSettings(Settings):
    decay: float
    floor: float


class DataSettings(Settings):
    training: list[Any]
    """Names of files, or rows that were handed over as objects."""
    validation: list[Any]
    held_out: float
    most_training_rows: int | None
    most_validation_rows: int | None
    shuffle: bool
    source_weights: dict[str, float]
    curriculum: CurriculumSettings | None
    seed: int
    columns: ColumnSettings
    prompts: PromptSettings
    processes: int
    timeout_s: float


class RewardPart(Settings):
    """One term of the score: a user's function, a reward model, or with neither the built-in scorers."""

    name: str
    weight: float
    code: UserCode | None = None
    kwargs: dict[str, Any]
    model_path: str | None = None
    sources: tuple[str, ...] = ()
    takes: Literal["auto", "answer", "trl_group", "verl_batch"] = "auto"

    def scores(self, source: str) -> bool:
        return not self.sources or any(source == own or fnmatchcase(source, own) for own in self.sources)


class Overlong(Settings):
    limit: int
    buffer: int
    factor: float
    log: bool


class RewardModelSettings(Settings):
    path: str
    trust_remote_code: bool
    template_date: date | None
    device: Device
    dtype: Precision
    max_length: int | None
    slots: int
    tokens_per_pass: int
    exact: bool
    """Whether a score must not depend on its batch or on the thread count."""
    sleeps: bool


class RewardSettings(Settings):
    parts: tuple[RewardPart, ...]
    is_given: bool
    """Whether the user chose these parts. If not, an environment's own reward replaces them."""
    overlong: Overlong | None
    processes: int
    """Of each rollout worker; with 0, it calls the reward itself."""
    timeout_s: float
    model: RewardModelSettings | None
    retries: int
    concurrency: int | None
    """Of each rollout worker."""
    on_failure: Literal["auto", "worst_score", "leave_out"]
    needs_truth: bool
    """If not, a built-in scorer gives 0 where a row has none."""

    @property
    def uses_builtin(self) -> bool:
        return any(not part.code and not part.model_path for part in self.parts)


class VllmSettings(Settings):
    gpus: int
    """Of one data-parallel rank."""
    data_ranks: int
    splits_experts: bool
    quantization: str | None
    memory_fraction: float
    chunked_prefill: bool
    eager: bool
    sleeps: bool
    arguments: dict[str, Any]


class EngineSettings(Settings):
    model: ModelSettings
    device: Device
    dtype: Precision
    slots: int
    """Sequences that it generates at once."""
    tokens_per_pass: int
    kv_cache_bytes: int
    prefix_caching: bool
    deterministic: bool
    insists_on_determinism: bool
    awaits_weights: bool
    """Whether it must be sent the first version, since what it loads by itself is not that."""
    vllm: VllmSettings | None
    """None for the torch engine."""


class GroupSettings(Settings):
    size: int
    sampling: Sampling


class AgentSettings(Settings):
    toolbox: Toolbox
    tools: list[ToolDescription]
    function: UserCode | None
    call_format: str
    max_turns: int | None
    max_rounds: int | None
    turn_tokens: list[int]
    max_calls: int | None
    result_length: int | None
    result_cut: Literal["left", "right", "middle"]
    timeout_s: float
    retries: int
    concurrency: int
    processes: int
    in_process: bool
    prompts: PromptSettings
    response_length: int
    """Tokens after a prompt, whoever wrote them."""
    stop: tuple[str, ...] = ()
    stop_ids: tuple[int, ...] = ()
    """The run's, besides the model's own."""


class RolloutSettings(Settings):
    agent: AgentSettings | None
    records: bool
    replays: bool
    greedy_baseline: bool
    teacher_key: str | None
    """The column that chooses among several teachers."""
    engine: EngineSettings
    reward: RewardSettings
    training: GroupSettings
    validation: GroupSettings
    seed: int
    setup_seed: int
    """Of the problems that environments pose."""
    secrets: dict[str, str]
    """Values that must reach no message or dump, each with the text that replaces it."""
    ignore_eos: bool
    stop: tuple[str, ...]
    stop_ids: tuple[int, ...]
    sleeps_when_paused: bool
    mixes_versions: bool
    """Whether an episode may go on under newer weights."""


class Rejection(Settings):
    """Keep a token or a sequence while `low <= estimate <= high`."""

    level: str
    estimator: str
    low: float
    high: float


class Correction(Settings):
    """For the difference between the policy that is trained and the one that sampled."""

    level: Literal["token", "sequence"] | None
    """Of the importance weights."""
    bounds: tuple[float | None, float]
    normalises: bool
    rules: list[Rejection]
    veto: float | None
    bypass: bool
    """Whether the engine's log-probs stand for the old policy's."""

    @property
    def rejects(self) -> bool:
        return bool(self.rules or self.veto)


class KlTerm(Settings):
    estimator: str
    coefficient: float
    target: float | None = None
    """What the coefficient adapts to, if it does."""
    horizon: int = 1


class FilterSettings(Settings):
    metric: str
    rule: UserCode | None
    after_kl: bool
    """Whether the learners must score a group before it can be judged."""


class LossOptions(Settings):
    """Of the losses that have some of their own."""

    tau: tuple[float, float] = 1.0, 1.05
    """For positive advantages, and for the others."""
    clip_cov_share: float = 0.0002
    clip_cov_range: tuple[float, float] = 1.0, 5.0
    kl_cov_share: float = 0.0002
    kl_cov_weight: float = 0.1


class DistillationSettings(Settings):
    teacher_keys: tuple[str, ...]
    """In the teachers' order. With one teacher, it serves every row."""
    estimator: str
    top_k: int
    """0 unless the loss runs over the teacher's likeliest tokens."""
    as_advantage: bool
    stands_alone: bool
    weight: float
    most_loss: float | None
    least_log_prob: float | None
    clip_low: float
    clip_high: float


class AlgorithmSettings(Settings):
    distillation: DistillationSettings | None
    has_own_reference: bool
    reward_weights: dict[str, float]
    """By the name of an extra, for `gdpo`."""
    overlong_factor: float
    """0 without overlong shaping."""
    loss_options: LossOptions
    filter: FilterSettings | None
    estimator: str | UserCode
    divides_by_std: bool
    gamma: float
    lam: float
    loss: str | UserCode
    clip_low: float
    clip_high: float
    clip_dual: float
    value_clip: float
    aggregation: str
    loss_scale: float
    masks_truncated: bool
    entropy_weight: float
    kl_in_loss: KlTerm | None
    kl_in_reward: KlTerm | None
    correction: Correction


class OptimizerSettings(Settings):
    lr: float
    weight_decay: float
    betas: tuple[float, float]
    clip_norm: float
    warmup_steps: int
    warmup_fraction: float
    cosine_cycles: float | None
    """None for a constant rate."""
    floor: float


class MeshSettings(Settings):
    device: Device
    dtype: Precision
    master_dtype: Precision
    ranks: int
    shards: int
    """Ranks that hold one copy of the model between them."""
    sequence_ranks: int
    """Ranks that split one micro-batch between them."""
    timeout_s: float


class PassSettings(Settings):
    """How the learner runs a model."""

    packs: bool
    tokens: int
    episodes: int | None
    recomputes: bool
    temperature: float


class CriticSettings(Settings):
    model: ModelSettings
    optimizer: OptimizerSettings
    first_policy_step: int


class ReferenceSettings(Settings):
    model: ModelSettings | None
    """None for the policy as the run began."""
    moves_every: int
    moves_by: float
    offload: bool


class LearnerSettings(Settings):
    model: ModelSettings
    algorithm: AlgorithmSettings
    mesh: MeshSettings
    passes: PassSettings
    optimizer: OptimizerSettings
    critic: CriticSettings
    reference: ReferenceSettings
    teachers: tuple[ModelSettings, ...]
    stop_ids: tuple[int, ...]
    """The tokens that end an answer besides the policy's own."""
    mini_batch_groups: int
    epochs: int
    shuffle: bool
    seed: int
    deterministic: bool
    offload_weights: bool
    offload_optimizer: bool
    engine_trusts_tying: bool
    max_gap: float | None
    """The mean gap between fresh log-probs of the engine and the learner's at which the run stops."""
    threads: list[int] | None = None
    """By rank, the count that a resumed run had, since results round by it. None: what the machine has."""


class WeightSettings(Settings):
    dtype: Precision
    bucket_bytes: int
    in_place: bool
    """Whether the engines can read the learner's own memory."""
    transfer: Literal["object_store", "broadcast"]
    takes_turns: bool
    """Whether a version is done with before the learner moves on."""


class BufferSettings(Settings):
    batch_size: int
    filtering: bool
    judged_after_kl: bool
    draw_cap: int | None
    draws_a_round: int
    on_exhausted: Literal["stop", "skip", "train_partial"]
    max_skips: int
    places: float
    """Whole groups that the engines hold at once."""
    carries_over: bool
    dumped_groups: float
    max_prompt_length: int
    tallies_sources: bool = False


class ScheduleSettings(Settings):
    staleness: int
    free: bool
    shares_gpus: bool
    epochs: int | None
    profiled_steps: list[int]


class ValidationSettings(Settings):
    every: int
    first: bool
    only: bool
    best_metric: str | None
    best_is_lowest: bool
    patience: int | None
    dumped_groups: float
    concurrency: int


class SaveSettings(Settings):
    run_dir: Path
    every: int
    interval_s: float
    in_background: bool
    keep: int | None
    exports_each: bool
    timeout_s: float
    patience_s: float
    """For room on a full disk."""


class ResumeSettings(Settings):
    run_dir: Path
    enabled: bool
    origin: str | None
    """The checkpoint that the run is to begin at, in place of the base model."""
    allowed_changes: list[str]
    overwrite: bool
    lost_reference: Literal["base", "previous_checkpoint", "error"] | None
    """None unless the reference moves."""


class ClusterSettings(Settings):
    device: Device
    run_dir: Path
    joins: bool
    """Whether it is the user's cluster, and not a private Ray."""
    gpus_by_node: list[int]
    """The learners' nodes first, and the reward model's last."""
    learner_nodes: int
    reward_nodes: int
    learners: int
    replicas: int
    gpus_a_replica: int
    storage_units: int
    overlaps: bool
    deterministic: bool
    timeout_s: float


class RecoverySettings(Settings):
    max_restarts: int
    stall_timeout_s: float
    start_timeout_s: float
    shares_gpus: bool


class HealthSettings(Settings):
    max_response_length: int | None
    """None if answers are meant to reach it."""
    batch_size: int
    draw_cap: int | None
    unfiltered_group_size: int | None
    """None if groups whose rewards do not vary are dropped, or have a teacher to learn from."""
    may_be_stale: bool
    tolerance: Tolerance | None
    """None if the engine and the learner describe different distributions by design."""
    reward_timeout_s: float


class TrackingSettings(Settings):
    run_dir: Path
    loggers: list[str]
    project: str
    experiment: str
    config: dict[str, Any]
    """Dotted keys, for the loggers to show."""
    progress_bar: bool
    health: HealthSettings
