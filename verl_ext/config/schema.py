"""Every setting, with its type, bounds, default and meaning. Defaults are the DAPO paper's."""

from datetime import date
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

Fraction = Annotated[float, Field(ge=0, le=1)]
TopP = Annotated[float, Field(gt=0, le=1)]
TopK = Annotated[int, Field(ge=-1)]
Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])]
Precision = Literal["auto", "float32", "bfloat16"]
KlEstimator = Annotated[str, Field(pattern=r"^(kl|k1|abs|mse|k2|low_var_kl|k3)\+?$")]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )


class Transform(Section):
    path: str | None = None
    """Python file, or `pkg://module`, with a function that takes a row and returns a row."""
    name: str = "transform"
    """Name of that function."""


class Data(Section):
    train_files: Names = []
    """Paths, folders, globs or fsspec URLs of parquet, Arrow, JSONL, JSON, CSV, TSV or Excel files."""
    val_files: Names = []
    """The same, for validation. Without any, `val_split` of the training rows is held out."""
    val_split: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """Share of rows held out when `val_files` is empty, 512 at most. 0 turns validation off."""
    train_batch_size: PositiveInt = 512
    """Prompts (groups) that a step trains on."""
    gen_batch_size: PositiveInt | None = None
    """Prompts; the unit of `max_num_gen_batches`. Null: `train_batch_size`."""
    max_prompt_length: PositiveInt = 2048
    """Tokens, after templating."""
    max_response_length: PositiveInt = 20480
    """Tokens, the stop token included."""
    prompt_key: str | None = None
    """Column of the prompt. Null: guessed, where only one reading makes sense."""
    answer_key: str | None = None
    """Ground-truth column of a flat file. Null: guessed likewise."""
    data_source: str | None = None
    """Data source of rows that name none; it chooses the built-in scorer. Null: `default`."""
    system_key: str | None = None
    """Column of the system message, for prompts that have none."""
    system_prompt: str | None = None
    """System message for prompts that still have none."""
    prompt_template: str | None = None
    """Text in which `{column}` stands for a column's value, and `{prompt}` for the prompt."""
    apply_chat_template: bool | None = None
    """Null: whenever the tokenizer has a chat template."""
    apply_chat_template_kwargs: dict[str, Any] = {}
    """Passed to the chat template."""
    chat_template_date: date | None = None
    """Today's date for a chat template that prints it, as `2026-01-31`. Null: the day on which the run began."""
    filter_overlong_prompts: bool = False
    """Drop prompts that exceed `max_prompt_length`."""
    truncation: Literal["error", "left", "right", "middle"] = "error"
    """Otherwise refuse them, or cut them on this side."""
    shuffle: bool = True
    """Give each epoch its own row order."""
    seed: NonNegativeInt | None = None
    """Seed of the row order and of subsets. Null: `trainer.seed`."""
    train_max_samples: Annotated[int, Field(ge=-1)] = -1
    """Use only so many training rows; -1 uses all."""
    val_max_samples: Annotated[int, Field(ge=-1)] = -1
    """Use only so many validation rows; -1 uses all."""
    dataloader_num_workers: NonNegativeInt = 0
    """Processes that tokenise and prefetch prompts; 0 does it in the driver."""
    transform: Transform = Transform()


class LoraOptions(Section):
    merge: bool = False
    """Give vLLM whole weights with the adapters added in, not the adapters. The torch engine always merges."""


class Model(Section):
    path: str | None = None
    """Hugging Face model: a hub name or a folder. A LoRA adapter's folder stands for its base and that adapter."""
    trust_remote_code: bool = False
    """Run model code that comes with the model."""
    override_config: dict[str, Any] = {}
    """Changes to the model's config, for the learner and the engine alike. One that would do nothing is refused."""
    custom_chat_template: str | None = None
    """Template text that replaces the tokenizer's."""
    use_remove_padding: bool = True
    """Pack a micro-batch into a prefix tree. False takes the plain, padded path."""
    enable_gradient_checkpointing: bool | None = None
    """Recompute activations in the backward pass. Null: on GPUs, and on CPU past 2,048 tokens a sequence."""
    lora_rank: NonNegativeInt = 0
    """Above 0, train LoRA adapters only."""
    lora_alpha: PositiveFloat = 16
    """LoRA's scale is `lora_alpha / lora_rank`."""
    target_modules: str | list[str] = "all-linear"
    """Layers that get adapters: `all-linear`, a list of names, or a regular expression."""
    exclude_modules: str | list[str] | None = None
    """Layers among those that get none."""
    target_parameters: list[str] | None = None
    """Stacked tensors that get adapters too, such as `[experts.gate_up_proj,experts.down_proj]`."""
    lora_adapter_path: str | None = None
    """Go on training this adapter, a hub name or a folder. It brings its own rank, alpha and targets."""
    lora: LoraOptions = LoraOptions()


class Optim(Section):
    lr: NonNegativeFloat = 1e-6
    """AdamW's peak learning rate."""
    weight_decay: NonNegativeFloat = 0.1
    """AdamW's decoupled weight decay."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """AdamW's moment decay rates."""
    clip_grad: PositiveFloat = 1.0
    """Largest global gradient norm."""
    lr_warmup_steps: int = -1
    """Steps of linear warm-up; if not positive, the ratio applies."""
    lr_warmup_steps_ratio: Fraction = 0.0
    """Warm-up as a share of all steps."""
    lr_scheduler_type: Literal["constant", "cosine"] = "constant"
    """Shape after the warm-up."""
    min_lr_ratio: Fraction = 0.0
    """Floor of the cosine, as a share of `lr`."""
    num_cycles: PositiveFloat = 0.5
    """Periods of the cosine."""


class Fsdp(Section):
    dtype: Precision = "auto"
    """Compute precision. Auto: bfloat16 on GPUs, float32 on CPU."""
    model_dtype: Literal["float32", "bfloat16"] = "float32"
    """Precision of the master weights and the optimizer's state. bfloat16 halves them, and loses small updates."""
    param_offload: bool = False
    """Keep weights in host memory between updates (GPUs)."""
    optimizer_offload: bool = False
    """Keep optimizer state in host memory between updates (GPUs)."""
    fsdp_size: Annotated[int, Field(ge=-1)] = -1
    """Ranks that share one copy of the model; -1 means all."""


class PolicyLoss(Section):
    loss_mode: str = "vanilla"
    """`vanilla`, `gspo`, `cispo`, or your own as `file.py:function`."""


class ActorCheckpoint(Section):
    save_contents: list[Literal["model", "optimizer", "extra", "hf_model"]] = ["model", "optimizer", "extra"]
    """Add `hf_model` for a Hugging Face folder in every checkpoint, not only the last."""


class Actor(Section):
    ppo_mini_batch_size: PositiveInt | None = 32
    """Prompts (whole groups) an update, at most the batch. Null: the whole batch."""
    ppo_epochs: PositiveInt = 1
    """Passes over each batch."""
    shuffle: bool = False
    """Deal groups to mini-batches at random in each pass, not in draw order."""
    ppo_max_token_len_per_gpu: PositiveInt | None = None
    """Tokens a micro-batch, a shared prefix counted once. Null: 16,384 on GPUs; on CPU, the prompt limit + 512."""
    ppo_micro_batch_size_per_gpu: PositiveInt | None = None
    """Also limit a micro-batch to so many sequences."""
    ulysses_sequence_parallel_size: PositiveInt = 1
    """Ranks that split each micro-batch between them; it then holds so many times the tokens."""
    clip_ratio: PositiveFloat = 0.2
    """Fills a side of the clip range that is null."""
    clip_ratio_low: PositiveFloat | None = 0.2
    """The ratio is clipped below at 1 minus this."""
    clip_ratio_high: PositiveFloat | None = 0.28
    """The ratio is clipped above at 1 plus this."""
    clip_ratio_c: Annotated[float, Field(gt=1)] = 10.0
    """Dual clip: the largest ratio that counts when the advantage is negative."""
    policy_loss: PolicyLoss = PolicyLoss()
    loss_agg_mode: Literal[
        "token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
    ] = "token-mean"
    """How token losses become one number."""
    loss_scale_factor: PositiveFloat | None = None
    """Divisor of `seq-mean-token-sum-norm`. Null: `data.max_response_length`."""
    mask_truncated: bool = False
    """Leave answers that hit the length limit out of the loss."""
    entropy_coeff: float = 0.0
    """Weight of the entropy bonus."""
    use_kl_loss: bool = False
    """Add KL to the reference to the loss."""
    kl_loss_coef: NonNegativeFloat = 0.001
    """Weight of that term."""
    kl_loss_type: KlEstimator = "low_var_kl"
    """`kl` (`k1`), `abs`, `mse` (`k2`) or `low_var_kl` (`k3`); a `+` suffix takes k2's gradient."""
    optim: Optim = Optim()
    fsdp_config: Fsdp = Fsdp()
    checkpoint: ActorCheckpoint = ActorCheckpoint()


class RefFsdp(Section):
    param_offload: bool = False
    """Keep the reference in host memory between its passes (GPUs)."""


class Ref(Section):
    update_freq: NonNegativeInt = 0
    """Blend the policy into the reference every so many steps; 0 keeps it frozen."""
    update_alpha: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The policy's share in that blend."""
    on_load_failure: Literal["base", "previous_checkpoint", "error"] = "base"
    """What a resume does when the saved moving reference is unusable."""
    fsdp_config: RefFsdp = RefFsdp()


class ValSampling(Section):
    n: PositiveInt = 1
    """Answers a validation prompt."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy."""
    top_p: TopP = 1.0
    """Nucleus mass."""
    top_k: TopK = -1
    """Keep so many tokens; -1 or 0 keeps all."""


class EngineKwargs(Section):
    vllm: dict[str, Any] = {}
    """Further arguments of vLLM's engine."""


class Rollout(Section):
    name: Literal["auto", "vllm", "torch"] = "auto"
    """The engine. Auto: vLLM on GPUs, else torch."""
    n: PositiveInt = 16
    """Answers a prompt."""
    temperature: PositiveFloat = 1.0
    """Scales the logits, in sampling and in training."""
    top_p: TopP = 1.0
    """Nucleus mass."""
    top_k: TopK = -1
    """Keep so many tokens; -1 or 0 keeps all."""
    ignore_eos: bool = False
    """Always generate `data.max_response_length` tokens."""
    seed: NonNegativeInt | None = None
    """Seed of sampling alone. Null: `trainer.seed`."""
    val_kwargs: ValSampling = ValSampling()
    dtype: Precision = "auto"
    """The engine's precision. Auto: bfloat16 on GPUs, float32 on CPU."""
    num_workers: PositiveInt | None = None
    """Engine replicas. Null: as many as the GPUs hold, 1 on CPU."""
    tensor_model_parallel_size: PositiveInt = 1
    """GPUs over which vLLM splits each layer."""
    data_parallel_size: PositiveInt = 1
    """vLLM's data-parallel ranks in one replica, which then takes this times `tensor_model_parallel_size` GPUs."""
    expert_parallel_size: PositiveInt = 1
    """1, or all the GPUs of a replica: vLLM then gives each of them whole experts."""
    quantization: str | None = None
    """vLLM quantises the weights that it is sent, as with `fp8`."""
    nnodes: NonNegativeInt = 0
    """Nodes of a pool for rollout alone; 0 colocates it with the learners."""
    n_gpus_per_node: PositiveInt | None = None
    """GPUs on each node of that pool. Null: as `trainer.n_gpus_per_node`."""
    max_num_seqs: PositiveInt | None = None
    """Answers that a replica generates at once. Null: 256 on GPUs, 96 on CPU."""
    max_num_batched_tokens: PositiveInt = 8192
    """Tokens in one forward pass of the engine."""
    kv_cache_gib: PositiveFloat = 2.0
    """Size of the KV cache of the torch engine, and of vLLM on CPU."""
    gpu_memory_utilization: TopP = 0.5
    """Share of a GPU's memory that vLLM takes."""
    enable_chunked_prefill: bool = True
    """vLLM's option."""
    enable_prefix_caching: bool = True
    """Compute and store a shared prefix once."""
    enforce_eager: bool = False
    """Turn vLLM's CUDA graphs off."""
    free_cache_engine: bool = True
    """While an engine waits for the update, a colocated vLLM sleeps (GPUs) and the torch engine frees its memory."""
    weight_bucket_mib: PositiveInt = 256
    """Weights travel and are exported in pieces of this size, or of one tensor if larger."""
    engine_kwargs: EngineKwargs = EngineKwargs()


class ActorRolloutRef(Section):
    model: Model = Model()
    actor: Actor = Actor()
    rollout: Rollout = Rollout()
    ref: Ref = Ref()


class CriticModel(Section):
    path: str | None = None
    """The critic's backbone. Null: the policy's."""


class CriticOptim(Optim):
    lr: NonNegativeFloat = 1e-5
    """AdamW's peak learning rate."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's decoupled weight decay."""


class Critic(Section):
    """Used by `algorithm.adv_estimator=gae`. Batching, sharding and precision follow the actor."""

    model: CriticModel = CriticModel()
    optim: CriticOptim = CriticOptim()
    cliprange_value: PositiveFloat = 0.5
    """How far an update may move a value."""


class KlControl(Section):
    type: Literal["fixed", "adaptive"] = "fixed"
    """The controller of the coefficient."""
    kl_coef: NonNegativeFloat = 0.001
    """The (first) coefficient of KL in the reward."""
    target_kl: PositiveFloat = 0.1
    """What the adaptive controller aims at."""
    horizon: PositiveInt = 10000
    """Its time scale, in sequences."""


class FilterGroups(Section):
    enable: bool = True
    """Drop groups whose metric does not vary, and sample more."""
    metric: str = "acc"
    """A reward extra such as `acc`, or `seq_reward`, or `seq_final_reward`."""
    function: str | None = None
    """Your own rule as `file.py:function`: it takes a group's metric values and returns whether to keep it."""
    max_num_gen_batches: int = 10
    """A step examines at most this times `data.gen_batch_size` prompts; 0 or less means no cap."""
    on_exhausted: Literal["stop", "skip", "train_partial"] = "stop"
    """What happens at the cap."""
    max_consecutive_skips: PositiveInt = 10
    """Stop after so many skips in a row."""


class RolloutCorrection(Section):
    rollout_is: Literal["auto", "token", "sequence"] | None = "auto"
    """Truncated importance weights. Auto: by token when `trainer.max_staleness` is above 0."""
    rollout_is_threshold: PositiveFloat | str = 2.0
    """The largest weight, or `lo_hi` to zero the weights outside that range."""
    rollout_is_batch_normalize: bool = False
    """Divide the weights by their mean."""
    rollout_rs: str | None = None
    """Rejection: a comma list of `{token,seq_sum,seq_mean}_{k1,k2,k3}` and `seq_max_{k2,k3}`."""
    rollout_rs_threshold: str | None = None
    """One threshold for all, or a comma list; k1 takes `hi` or `lo_hi`."""
    rollout_token_veto_threshold: PositiveFloat | None = None
    """Reject an answer in which any token's ratio is below this."""
    bypass_mode: bool = False
    """Take the engine's log-probs as the old policy's."""
    loss_type: Literal["ppo_clip", "reinforce"] = "ppo_clip"
    """The loss in bypass mode."""


class Algorithm(Section):
    adv_estimator: str = "grpo"
    """`grpo`, `rloo`, `reinforce_plus_plus`, `reinforce_plus_plus_baseline`, `gae`, or `file.py:function`."""
    norm_adv_by_std_in_grpo: bool = True
    """Divide by the group's standard deviation."""
    gamma: Fraction = 1.0
    """Discount of `gae` and `reinforce_plus_plus`."""
    lam: Fraction = 1.0
    """GAE's lambda."""
    use_kl_in_reward: bool = False
    """Subtract KL to the reference from each token's reward."""
    kl_penalty: KlEstimator = "kl"
    """Its estimator; see `kl_loss_type`."""
    kl_ctrl: KlControl = KlControl()
    filter_groups: FilterGroups = FilterGroups()
    rollout_correction: RolloutCorrection = RolloutCorrection()


class RewardFunction(Section):
    path: str | None = None
    """Python file, or `pkg://module`. Null: the built-in scorer of each row's data source."""
    name: str = "compute_score"
    """Name of the function."""
    reward_kwargs: dict[str, Any] = {}
    """Further keyword arguments for it."""
    weight: float = 1.0
    """Its weight in the score."""


class RewardModel(Section):
    enable: bool = False
    """Score with a Hugging Face sequence-classification model."""
    model_path: str | None = None
    """Its hub name or folder."""
    weight: float = 1.0
    """Its weight in the score."""


class OverlongBuffer(Section):
    enable: bool = False
    """Penalise answers that come near the length limit."""
    len: NonNegativeInt = 0
    """Tokens before the limit at which the penalty starts. Null: a fifth of the limit, 4,096 at most."""
    penalty_factor: NonNegativeFloat = 1.0
    """The penalty at the limit."""
    log: bool = False
    """Add the extras `overlong_reward` and `overlong`."""


class RewardKwargs(Section):
    overlong_buffer_cfg: OverlongBuffer = OverlongBuffer()
    max_resp_len: PositiveInt | None = None
    """The limit of overlong shaping. Null: `data.max_response_length`."""


class Reward(Section):
    custom_reward_function: RewardFunction = RewardFunction()
    functions: dict[str, RewardFunction] = {}
    """Several rewards by name, each with `path`, `name`, `reward_kwargs` and `weight`; logged apart."""
    reward_model: RewardModel = RewardModel()
    reward_kwargs: RewardKwargs = RewardKwargs()
    num_workers: NonNegativeInt | None = None
    """Scoring processes, shared out among the rollout workers; 0 scores in those. Null: 8 on GPUs, 2 on CPU."""
    timeout_s: PositiveFloat = 60.0
    """Deadline for scoring one answer."""


class Trainer(Section):
    project_name: str = "verl-ext"
    """Names the run, in its folder and in loggers."""
    experiment_name: str = "dapo"
    """Likewise."""
    default_local_dir: str | None = None
    """The run folder. Null: `checkpoints/<project_name>/<experiment_name>`."""
    total_training_steps: PositiveInt | None = None
    """Stop after so many trained batches."""
    total_epochs: PositiveInt | None = None
    """Stop after so many passes over the prompts. Null: no limit if steps are given, else 1."""
    dry_run: bool = False
    """Check config, data and reward, print the plan, and exit."""
    seed: NonNegativeInt | None = None
    """The one seed. Null: 0 when deterministic, else drawn and recorded."""
    deterministic: bool | Literal["auto"] = "auto"
    """Bit-for-bit runs: `auto` (wherever nearly free), `true` (or refuse), `false`."""
    max_staleness: NonNegativeInt = 0
    """Steps by which generation may run ahead of training."""
    schedule: Literal["fixed_lag", "free"] = "fixed_lag"
    """`fixed_lag` is reproducible; under `free`, answers continue across weight updates."""
    weight_transfer: Literal["auto", "object_store", "broadcast"] = "auto"
    """How weights reach the engines. Auto: `broadcast` to a separate pool of GPUs, else the quickest local way."""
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
    num_learners: PositiveInt | None = None
    """Learner ranks. Null: one a GPU, or one a node on CPU."""
    logger: Annotated[
        list[Literal["console", "tensorboard", "wandb", "mlflow"]],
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
    resume_mode: Literal["auto", "disable", "resume_path"] = "auto"
    """Continue from the run folder's newest checkpoint, start afresh, or use `resume_from_path`."""
    resume_from_path: str | None = None
    """A `global_step_<N>` folder."""
    allow_changes: Names = []
    """Keys that may differ from the checkpoint's although they affect results."""
    overwrite: bool = False
    """Let this run delete what another left in the run folder."""
    max_restarts: NonNegativeInt = 3
    """How often lost workers are replaced before the job gives up."""
    stall_timeout_s: PositiveFloat = 1800.0
    """A worker that makes no progress for so long counts as lost."""
    resource_timeout_s: PositiveFloat = 120.0
    """How long to wait for a joined cluster to offer what the run needs, and for room for the last checkpoint."""


class StorageUnits(Section):
    num_data_storage_units: PositiveInt | None = None
    """TransferQueue's storage actors. Null: one a node."""


class QueueBackend(Section):
    SimpleStorage: StorageUnits = StorageUnits()


class TransferQueue(Section):
    backend: QueueBackend = QueueBackend()


class RayKwargs(Section):
    ray_init: dict[str, Any] = {}
    """Arguments of `ray.init`. With `address`, or `RAY_ADDRESS`, the run joins that cluster."""


class Config(Section):
    data: Data = Data()
    actor_rollout_ref: ActorRolloutRef = ActorRolloutRef()
    algorithm: Algorithm = Algorithm()
    critic: Critic = Critic()
    reward: Reward = Reward()
    trainer: Trainer = Trainer()
    transfer_queue: TransferQueue = TransferQueue()
    ray_kwargs: RayKwargs = RayKwargs()

    @property
    def model(self) -> Model:
        return self.actor_rollout_ref.model

    @property
    def actor(self) -> Actor:
        return self.actor_rollout_ref.actor

    @property
    def rollout(self) -> Rollout:
        return self.actor_rollout_ref.rollout

    @property
    def ref(self) -> Ref:
        return self.actor_rollout_ref.ref
