"""Building the policy, the reference and the critic, sharded as they are loaded."""

import functools
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from verl_ext.config.settings import LearnerSettings, Lora
from verl_ext.core.errors import UserError
from verl_ext.core.seeding import Generators, derive_seed
from verl_ext.learner.network import Network
from verl_ext.learner.ranks import Ranks
from verl_ext.models.loading import load_causal_lm


def build_policy(settings: LearnerSettings, ranks: Ranks) -> Network:
    model = load_causal_lm(settings.model, "auto")
    untied = model.get_output_embeddings().weight is not model.get_input_embeddings().weight
    if settings.engine_trusts_tying and untied and model.config.tie_word_embeddings:
        raise UserError(
            f"{settings.model.path} has an output head of its own, which vLLM would ignore since config.json ties it. "
            "Set actor_rollout_ref.model.override_config.tie_word_embeddings=false."
        )
    if settings.model.lora:
        _add_adapters(model, settings.model.lora, settings.model.path, settings.seed)
    return _place(model, settings, ranks)


def build_reference(settings: LearnerSettings, ranks: Ranks) -> Network:
    return _place(load_causal_lm(settings.model, "auto").requires_grad_(False), settings, ranks)


def build_critic(settings: LearnerSettings, ranks: Ranks) -> Network:
    model = load_causal_lm(settings.critic.model, "auto", needs_head=False)
    with Generators(derive_seed(settings.seed, "value head")):
        head = nn.Linear(model.get_output_embeddings().weight.shape[1], 1)
        nn.init.normal_(head.weight, std=0.01 / head.in_features**0.5)  # first values near 0, whatever the backbone
        nn.init.zeros_(head.bias)
    return _place(model.base_model, settings, ranks, head)


def _add_adapters(model: Any, lora: Lora, path: str, seed: int) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        target_modules=lora.targets,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
        base_model_name_or_path=path,
    )
    try:
        with Generators(derive_seed(seed, "lora")):
            inject_adapter_in_model(config, model)
    except ValueError as error:
        raise UserError(f"actor_rollout_ref.model.target_modules does not fit this model: {error}") from None
    if any(hasattr(layer, "lora_A") for layer in (model.get_input_embeddings(), model.get_output_embeddings())):
        raise UserError("LoRA on the embeddings or the output head is not supported. Take them out of target_modules.")


def _place(model: Any, settings: LearnerSettings, ranks: Ranks, value_head: nn.Module | None = None) -> Network:
    """Widen and shard one block at a time; the rest stays memory-mapped, so no rank holds the whole model."""
    dtype = ranks.dtype
    network = Network(model, ranks.device, dtype, value_head)
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    for module in [*blocks, network]:
        with network.kernels.loading():
            for parameter in module.parameters():
                if type(parameter.data) is torch.Tensor:  # not sharded yet
                    parameter.data = parameter.data.to(torch.float32, copy=True)  # no longer tied to the file
        if settings.passes.recomputes and module is not network:
            # Transformers' own switch works only in training mode, which would turn dropout on.
            module.forward = functools.partial(
                checkpoint, module.forward, use_reentrant=False, preserve_rng_state=False
            )  # type: ignore[method-assign]
        if ranks.mesh is not None:
            fully_shard(module, mesh=ranks.mesh, mp_policy=precision)
    network.choose_path(settings.passes.packs, settings.model.max_length)
    return network
