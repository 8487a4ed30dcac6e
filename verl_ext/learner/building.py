"""Building the policy, the reference and the critic, sharded as they are loaded."""

import functools
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from verl_ext.config.plan import Plan, locate_model
from verl_ext.core.errors import UserError
from verl_ext.core.seeding import derive_seed, seeded
from verl_ext.learner.network import Network
from verl_ext.learner.ranks import Ranks
from verl_ext.models.loading import load_causal_lm, one_thread


def build_policy(plan: Plan, ranks: Ranks) -> Network:
    model = load_causal_lm(plan.model_path, plan.config.model, "auto")
    untied = model.get_output_embeddings().weight is not model.get_input_embeddings().weight
    if plan.engine == "vllm" and untied and model.config.tie_word_embeddings:
        raise UserError(
            f"{plan.model_path} has an output head of its own, which vLLM would ignore since config.json ties it. "
            "Set actor_rollout_ref.model.override_config.tie_word_embeddings=false."
        )
    if plan.config.model.lora_rank:
        _add_adapters(model, plan)
    return _place(model, plan, ranks)


def build_reference(plan: Plan, ranks: Ranks) -> Network:
    return _place(load_causal_lm(plan.model_path, plan.config.model, "auto").requires_grad_(False), plan, ranks)


def build_critic(plan: Plan, ranks: Ranks) -> Network:
    path = locate_model(plan.config.critic.model.path or plan.model_path)
    model = load_causal_lm(path, plan.config.model, "auto", needs_head=False)
    with seeded(derive_seed(plan.seed, "value head")):
        head = nn.Linear(model.get_output_embeddings().weight.shape[1], 1)
        nn.init.normal_(head.weight, std=0.01 / head.in_features**0.5)  # first values near 0, whatever the backbone
        nn.init.zeros_(head.bias)
    return _place(model.base_model, plan, ranks, head)


def _add_adapters(model: Any, plan: Plan) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    settings = plan.config.model
    config = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,  # type: ignore[arg-type]
        target_modules=settings.target_modules,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
        base_model_name_or_path=plan.model_path,
    )
    try:
        with seeded(derive_seed(plan.seed, "lora")):
            inject_adapter_in_model(config, model)
    except ValueError as error:
        raise UserError(f"actor_rollout_ref.model.target_modules does not fit this model: {error}") from None
    if any(hasattr(layer, "lora_A") for layer in (model.get_input_embeddings(), model.get_output_embeddings())):
        raise UserError("LoRA on the embeddings or the output head is not supported. Take them out of target_modules.")


def _place(model: Any, plan: Plan, ranks: Ranks, value_head: nn.Module | None = None) -> Network:
    """Widen and shard one block at a time; the rest stays memory-mapped, so no rank holds the whole model."""
    dtype = getattr(torch, plan.compute_dtype)
    network = Network(model, ranks.device, dtype, value_head)
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    for module in [*blocks, network]:
        with one_thread() if plan.device == "cpu" else nullcontext():
            for parameter in module.parameters():
                if type(parameter.data) is torch.Tensor:  # not sharded yet
                    parameter.data = parameter.data.to(torch.float32, copy=True)  # no longer tied to the file
        if plan.gradient_checkpointing and module is not network:
            # Transformers' own switch works only in training mode, which would turn dropout on.
            module.forward = functools.partial(
                checkpoint, module.forward, use_reentrant=False, preserve_rng_state=False
            )  # type: ignore[method-assign]
        if ranks.mesh is not None:
            fully_shard(module, mesh=ranks.mesh, mp_policy=precision)
    return network
