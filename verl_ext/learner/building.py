"""Building the policy, the reference, teachers and the critic, sharded as they are loaded."""

import functools
from itertools import zip_longest
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from verl_ext.config.settings import LearnerSettings, ModelSettings
from verl_ext.core.errors import UserError
from verl_ext.core.seeding import Generators, derive_seed
from verl_ext.data.vision_families import placeholder_ids
from verl_ext.learner.network import Network
from verl_ext.learner.ranks import Ranks
from verl_ext.learner.vision import Vision
from verl_ext.models.adapters import add_adapters
from verl_ext.models.feature_cache import FeatureCache
from verl_ext.models.in_parts import Values, load_in_parts
from verl_ext.models.layers import decoder_of, experts_of
from verl_ext.models.rotary import rotary_notes
from verl_ext.models.tower import take_tower


def build_policy(settings: LearnerSettings, ranks: Ranks) -> Network:
    """Load the policy, with LoRA adapters if the settings ask for them."""
    model, values = load_in_parts(settings.model)
    untied = model.get_output_embeddings().weight is not model.get_input_embeddings().weight
    if settings.rollout.name == "vllm" and untied and model.config.tie_word_embeddings:
        raise UserError(
            f"{settings.model.path} has an output head of its own, which vLLM would ignore since config.json ties it. "
            "Set actor_rollout_ref.model.override_config.tie_word_embeddings=false."
        )
    notes = add_adapters(model, settings.model, settings.trainer.seed) if settings.model.lora_rank else []
    vision = _vision(model, settings, ranks, changes=settings.model.trains_tower, is_engines_tower=True)
    network = _shard(model, values, vision, settings, ranks)
    if settings.router_replay.mode != "disabled" or settings.router_aux_loss_coef:
        network.watch_routers(keeps_logits=settings.router_aux_loss_coef > 0)
    network.notes += notes + rotary_notes(model)
    return network


def build_frozen(
    model_settings: ModelSettings, settings: LearnerSettings, ranks: Ranks, policy: Network, is_updated: bool = False
) -> Network:
    """Load a reference or a teacher. `is_updated` keeps full precision, for a reference that follows the policy."""
    model, values = load_in_parts(model_settings)
    changes = is_updated and model_settings.trains_tower
    vision = _shared_vision(model_settings, settings, policy) or _vision(model, settings, ranks, changes)
    if vision:
        vision.tower.requires_grad_(False)
    return _shard(model.requires_grad_(False), values, vision, settings, ranks, is_updated=is_updated)


def build_critic(settings: LearnerSettings, ranks: Ranks, policy: Network) -> Network:
    """Load a decoder, and put a new value head on it."""
    model, values = load_in_parts(settings.critic_model, needs_head=False)
    with Generators(derive_seed(settings.trainer.seed, "value head")):
        head = nn.Linear(model.get_output_embeddings().weight.shape[1], 1)
        nn.init.normal_(head.weight, std=0.01 / head.in_features**0.5)  # so that the first values are near 0
        nn.init.zeros_(head.bias)
    vision = _shared_vision(settings.critic_model, settings, policy) or _vision(model, settings, ranks, changes=False)
    return _shard(decoder_of(model), values, vision, settings, ranks, head)


def _vision(
    model: Any, settings: LearnerSettings, ranks: Ranks, changes: bool, is_engines_tower: bool = False
) -> Vision | None:
    """Set up a model's tower, if it has one. `changes` says that its weights do, so that nothing can be cached."""
    if not (tower := take_tower(model)):
        return None
    if changes:
        # The token budget knows nothing of an image's patches, so the tower's activations are always recomputed.
        _recompute([part for part in tower.modules() if isinstance(part, GradientCheckpointingLayer)])
        return Vision(tower, cache=None, is_engines_tower=False)
    tower.freeze(ranks.device, ranks.dtype)
    return Vision(tower, FeatureCache(tower, settings.model.image_cache_mib, settings.deterministic), is_engines_tower)


def _shared_vision(model: ModelSettings, settings: LearnerSettings, policy: Network) -> Vision | None:
    """Return the policy's frozen tower and its cache, if this model has the same tower."""
    is_same = (model.path, model.override_config) == (settings.model.path, settings.model.override_config)
    return policy.vision if is_same and not policy.tower else None


def _shard(
    model: Any,
    values: Values,
    vision: Vision | None,
    settings: LearnerSettings,
    ranks: Ranks,
    value_head: nn.Module | None = None,
    is_updated: bool = False,
) -> Network:
    """Cast and shard one block at a time. The others stay memory-mapped meanwhile, so no rank holds the whole model.

    Parameters are stored in the master dtype, except those that never change and are already in the compute dtype.
    """
    compute_dtype = ranks.dtype
    master_dtype = getattr(torch, settings.mesh.model_dtype)
    network = Network(model, ranks.device, compute_dtype, value_head, vision, placeholder_ids(settings.model))
    is_mixed = (compute_dtype, master_dtype) == (torch.bfloat16, torch.float32)
    kernels_round = is_mixed and ranks.count == 1 and network.kernels.rounds_for(network)
    if kernels_round:  # only weights and matmuls are rounded, and activations stay in float32
        network.compute_dtype = torch.float32
    precision = MixedPrecisionPolicy(compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    experts = network.shape.experts
    expert_split = ranks.expert_split if experts and experts.is_divisible else None
    copied: set[int] = set()  # ids, since the parameters themselves would keep their unsharded values alive
    for module in [*blocks, network]:
        with network.kernels.loading():
            for parameter in module.parameters():
                if id(parameter) not in copied and type(parameter.data) is torch.Tensor:  # and not sharded yet
                    copied.add(id(parameter))
                    is_constant = not parameter.requires_grad and not is_updated
                    dtype = compute_dtype if is_constant and parameter.dtype == compute_dtype else master_dtype
                    # Copy it, so that it no longer depends on the memory-mapped file.
                    parameter.data = values(parameter).to(dtype, copy=True)
        if expert_split and module is not network:
            for layer in experts_of(module).values():
                expert_split.divide(layer)
                fully_shard(layer, mesh=expert_split.mesh, mp_policy=precision)
        if ranks.mesh is not None and not kernels_round:
            fully_shard(module, mesh=ranks.mesh, mp_policy=precision)
    if expert_split:
        _gather_ahead(blocks)
    network.choose_path(settings.model.use_remove_padding, ranks.first_objection)
    if kernels_round and not network.kernels.round_matmuls(network):
        network.float()
        network.notes.append("The learner computes in float32, because its fused layers change this model's output.")
    if settings.model.enable_gradient_checkpointing:
        kept_layers = settings.kept_layers if network.packed else 0  # they were counted for the prefix tree
        _recompute(blocks[: max(len(blocks) - kept_layers, 0)])
    return network


def _recompute(blocks: list[Any]) -> None:
    """Turn activation checkpointing on. transformers' own switch works only in training mode, which has dropout."""
    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)


def _gather_ahead(blocks: list[Any]) -> None:
    """Have each block start gathering its experts and the next block.

    FSDP otherwise relies on the host running ahead of the device, which the exchange of tokens prevents.
    """
    for block, following in zip_longest(blocks, blocks[1:]):
        block.set_modules_to_forward_prefetch([*experts_of(block).values(), *filter(None, [following])])
