"""The settings for mixtures of experts: the expert-parallel size, and what cannot work or would do nothing."""

import math
from collections.abc import Iterator

from verl_ext.compat.verl.keys import ARR
from verl_ext.config.resolved import Resolved
from verl_ext.core.shape import ExpertShape, ModelShape

SIZE = f"{ARR}.actor.expert_parallel_size"
REPLAY = f"{ARR}.actor.router_replay.mode"
AUX_LOSS = f"{ARR}.actor.router_aux_loss_coef"
_MAX_EXCESS = 0.15


def expert_ranks(plan: Resolved, shape: ModelShape | None) -> int:
    """Return the expert-parallel size. Without the policy's `shape`, `auto` is 1."""
    asked = plan.config.actor.expert_parallel_size
    if shape and not shape.experts:
        return 1
    if asked != "auto":
        return asked
    if not (shape and shape.experts and shape.experts.is_divisible) or plan.device == "cpu" or _adapts_experts(plan):
        return 1
    experts, trainer, shards = shape.experts, plan.config.trainer, plan.learner_shards
    # Tokens are exchanged several times a layer, so they stay on the fast links within a node.
    within_node = math.gcd(math.ceil(trainer.num_learners / trainer.nnodes), shards)
    sizes = [size for size in range(2, within_node + 1) if within_node % size == 0]
    even_sizes = [size for size in sizes if _excess(experts.count, shards, size) <= _MAX_EXCESS]
    return min([1, *even_sizes], key=lambda size: _layer_bytes(plan, experts, shape.hidden, size))


def expert_problems(plan: Resolved) -> Iterator[str]:
    """Yield what cannot work, whatever the model."""
    actor, rollout, shards = plan.config.actor, plan.config.rollout, plan.learner_shards
    size = expert_ranks(plan, shape=None)
    if shards % size:
        sizes = [size for size in range(1, shards + 1) if shards % size == 0]
        yield f"{SIZE}={size} does not divide the {shards} learner(s) that hold one copy of the model; {sizes} do."
    if size > 1 and _adapts_experts(plan):
        yield f"{SIZE}={size} does not go with LoRA on experts. Set it to 1, or unset {ARR}.model.target_parameters."
    if actor.router_replay.mode == "R3" and rollout.name == "vllm":
        if plan.device == "cpu":
            yield f"{REPLAY}=R3: on CPU, vLLM does not return its routing. Use R2, or set {ARR}.rollout.name=torch."
        elif not rollout.enable_prefix_caching:
            yield f"{REPLAY}=R3: vLLM returns its routing only with {ARR}.rollout.enable_prefix_caching=true."


def expert_notes(plan: Resolved, shape: ModelShape) -> Iterator[str]:
    """Yield notes on the settings that do nothing for this policy, or that it probably needs."""
    actor = plan.config.actor
    updates = math.ceil(plan.config.data.train_batch_size / actor.ppo_mini_batch_size) * actor.ppo_epochs
    mode = actor.router_replay.mode
    if not shape.experts:
        if keys := expert_keys_in_use(plan):
            yield f"Without effect for a model that has no experts: {', '.join(keys)}."
    elif mode == "disabled" and updates > 1:
        yield (
            f"The experts that a token goes to may change between the {updates} updates of a step, which is reported "
            f"to make training collapse. {REPLAY}=R3 or R2 holds them still."
        )
    elif mode == "R2" and updates == 1:
        yield f"Without effect with one update a step: {REPLAY}=R2."


def expert_keys_in_use(plan: Resolved) -> list[str]:
    """Return the keys with which the user has asked for something that needs experts."""
    actor = plan.config.actor
    in_use = {
        SIZE: actor.expert_parallel_size not in ("auto", 1),
        REPLAY: actor.router_replay.mode != "disabled",
        AUX_LOSS: actor.router_aux_loss_coef > 0,
    }
    return [key for key, is_used in in_use.items() if is_used]


def _adapts_experts(plan: Resolved) -> bool:
    model = plan.config.model
    return bool(model.lora_rank) and any("proj" in name for name in model.target_parameters or ())


def _excess(experts: int, shards: int, size: int) -> float:
    """Return how far the rank with the most experts is above an even share. A rank runs whole shards of them."""
    per_shard = math.ceil(experts / shards)
    return math.ceil(experts / (per_shard * size)) * per_shard / (experts / size) - 1


def _layer_bytes(plan: Resolved, experts: ExpertShape, hidden: int, size: int) -> float:
    """Return the bytes that a rank sends for one layer's experts, in a bfloat16 pass that recomputes the layer."""
    peers = plan.learner_shards / size
    # Weights are gathered for the forward and the backward pass, and their gradients are reduced in float32.
    per_weight = 2 + 2 + (0 if plan.config.model.lora_rank else 4)
    # A token goes to each of its experts and back, in the forward, the recomputed and the backward pass.
    per_token = experts.per_token * hidden * 2 * 6
    weights = experts.parameters / size * per_weight * (peers - 1) / peers
    return weights + plan.tokens_per_pass * per_token * (size - 1) / size
