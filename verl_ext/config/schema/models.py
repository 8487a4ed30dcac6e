"""The keys of the models that the learners hold: the policy, its reference and the critic."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from verl_ext.config.schema.base import UNSET, Auto, Fraction, KlEstimator, PositiveFraction, Precision, Section


class LoraOptions(Section):
    """`actor_rollout_ref.model.lora`: how adapters reach vLLM."""

    merge: bool = False
    """Give vLLM whole weights with the adapters added in, not the adapters.

    The torch engine always merges, and so does vLLM with `rollout.data_parallel_size` above 1.
    """


class Model(Section):
    """`actor_rollout_ref.model`: the policy, and its LoRA adapters."""

    path: Auto[str] = UNSET
    """Hugging Face model: a hub name or a folder. A LoRA adapter's folder stands for its base and that adapter."""
    trust_remote_code: bool = False
    """Run model code that comes with the model."""
    override_config: dict[str, Any] = {}
    """Changes to the model's config, for the learner and the engine alike. One that would do nothing is refused."""
    custom_chat_template: str | None = None
    """Template text that replaces the tokenizer's."""
    reads_images: bool | None = None
    """Load the vision tower. Null: if the data has images, or an agent or a transform may bring some."""
    image_cache_mib: NonNegativeInt = 1024
    """Host memory in each worker for the features of the images that it has seen last."""
    use_remove_padding: bool = True
    """Pack a micro-batch into a prefix tree. False takes the plain, padded path."""
    enable_gradient_checkpointing: Auto[bool] = UNSET
    """Recompute activations in the backward pass. Null: the layers that a GPU needs; on CPU, past 2,048 tokens."""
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

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank

    @property
    def merges_lora(self) -> bool:
        """Whether vLLM gets whole weights in place of adapters. vLLM cannot apply adapters to `target_parameters`."""
        return bool(self.lora_rank and (self.lora.merge or self.target_parameters))


class Optim(Section):
    """`actor_rollout_ref.actor.optim`: AdamW and the learning-rate schedule."""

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
    """`actor_rollout_ref.actor.fsdp_config`: precision, sharding and offloading."""

    dtype: Precision = "auto"
    """Compute precision. Auto: bfloat16 on GPUs, float32 on CPU, and on a resume the checkpoint's."""
    model_dtype: Literal["float32", "bfloat16"] = "float32"
    """Precision of the master weights and the optimizer's state. bfloat16 halves them, and loses small updates."""
    param_offload: bool = False
    """Keep weights in host memory between updates (GPUs)."""
    optimizer_offload: bool = False
    """Keep optimizer state in host memory between updates (GPUs)."""
    fsdp_size: Annotated[int, Field(ge=-1)] = -1
    """Ranks that share one copy of the model; -1 means all."""


class PolicyLoss(Section):
    """`actor_rollout_ref.actor.policy_loss`: the choice of loss, and the options of the covariance losses."""

    loss_mode: str = "vanilla"
    """`vanilla`, another of [these](algorithm.md#the-update), or your own as `file.py:function`."""
    clip_cov_ratio: PositiveFraction = 0.0002
    """The share of a mini-batch's tokens that `clip_cov` leaves out."""
    clip_cov_lb: float = 1.0
    """They are drawn from those whose covariance of advantage and log-prob is above this."""
    clip_cov_ub: float = 5.0
    """The upper bound of that covariance."""
    kl_cov_ratio: PositiveFraction = 0.0002
    """The share with the largest covariance, which `kl_cov` holds near the old policy."""
    ppo_kl_coef: NonNegativeFloat = 0.1
    """The weight of that penalty."""


class ActorCheckpoint(Section):
    """`actor_rollout_ref.actor.checkpoint`: what a checkpoint holds."""

    save_contents: list[Literal["model", "optimizer", "extra", "hf_model"]] = ["model", "optimizer", "extra"]
    """Add `hf_model` for a Hugging Face folder in every checkpoint, not only the last."""


class RouterReplay(Section):
    """`actor_rollout_ref.actor.router_replay`: training on the experts that an earlier pass chose."""

    mode: Literal["disabled", "R2", "R3"] = "disabled"
    """`R2` keeps the experts that the learner chose before the step's first update, and `R3` those of the engine."""


class Actor(Section):
    """`actor_rollout_ref.actor`: the policy's update, from batch sizes to the terms of the loss."""

    ppo_mini_batch_size: Auto[PositiveInt] = 32
    """Prompts (whole groups) an update, at most the batch. Null: the whole batch."""
    ppo_epochs: PositiveInt = 1
    """Passes over each batch."""
    shuffle: bool = False
    """Assign groups to mini-batches at random in each pass, not in draw order."""
    ppo_max_token_len_per_gpu: Auto[PositiveInt] = UNSET
    """Tokens a micro-batch, a shared prefix counted once. Null: 16,384 on GPUs; on CPU, the prompt limit + 512."""
    ppo_micro_batch_size_per_gpu: PositiveInt | None = None
    """Also limit a micro-batch to so many sequences."""
    ulysses_sequence_parallel_size: PositiveInt = 1
    """Ranks that split each micro-batch between them; it then holds so many times the tokens."""
    expert_parallel_size: PositiveInt | Literal["auto"] = "auto"
    """Ranks that divide a layer's experts between them. Auto: [a node's GPUs, if that sends less](experts.md)."""
    freeze_vision_tower: bool = True
    """Leave the vision tower and its projector as they are, so that an image's features are computed once."""
    router_replay: RouterReplay = RouterReplay()
    router_aux_loss_coef: Auto[NonNegativeFloat] = UNSET
    """Weight of the loss that evens out the experts' load. Null: that of `model.override_config`, else 0."""
    clip_ratio: PositiveFloat = 0.2
    """Fills a side of the clip range that is null."""
    clip_ratio_low: Auto[PositiveFloat] = 0.2
    """The ratio is clipped below at 1 minus this."""
    clip_ratio_high: Auto[PositiveFloat] = 0.28
    """The ratio is clipped above at 1 plus this."""
    clip_ratio_c: Annotated[float, Field(gt=1)] = 10.0
    """Dual clip: the largest ratio that counts when the advantage is negative."""
    tau_pos: PositiveFloat = 1.0
    """The steepness of `sapo`'s gate for positive advantages."""
    tau_neg: PositiveFloat = 1.05
    """The steepness for the other advantages."""
    policy_loss: PolicyLoss = PolicyLoss()
    loss_agg_mode: Literal[
        "token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
    ] = "token-mean"
    """How token losses become one number."""
    loss_scale_factor: Auto[PositiveFloat] = UNSET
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
    """`actor_rollout_ref.ref.fsdp_config`: where the reference waits between passes."""

    param_offload: bool = False
    """Keep the reference in host memory between its passes (GPUs)."""


class RefModel(Section):
    """`actor_rollout_ref.ref.model`: a reference other than the initial policy."""

    path: str | None = None
    """Another model with the policy's tokens. Null: the policy as the run began."""


class Ref(Section):
    """`actor_rollout_ref.ref`: the reference model for KL."""

    model: RefModel = RefModel()
    update_freq: NonNegativeInt = 0
    """Blend the policy into the reference every so many steps; 0 keeps it frozen."""
    update_alpha: PositiveFraction = 1.0
    """The policy's share in that blend."""
    on_load_failure: Literal["base", "previous_checkpoint", "error"] = "previous_checkpoint"
    """What a resume does when the saved moving reference is unusable."""
    fsdp_config: RefFsdp = RefFsdp()


class CriticModel(Section):
    """`critic.model`: the critic's weights."""

    path: str | None = None
    """The critic's backbone. Null: the policy's."""


class CriticOptim(Optim):
    """`critic.optim`: the actor's optimizer keys, with the critic's defaults."""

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
