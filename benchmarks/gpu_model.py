"""A model of the GPU presets on H100s: `python -m benchmarks.gpu_model`. Nothing here is measured.

The real balancer assigns made-up episodes, and its cost model says how long ranks wait for each other. Times are
computed from FLOPs and bytes, at the rates below.
"""

from typing import Any

import numpy as np

from benchmarks.schedule_model import Engine, on_policy_step, partial_steps
from tests.published_sizes import plan_and_shape
from verl_ext.buffer.partial import window_for
from verl_ext.config.memory import estimate_memory
from verl_ext.config.plan import Plan
from verl_ext.core.episode import Reward
from verl_ext.core.progress import Progress
from verl_ext.core.shape import ModelShape, Sizes
from verl_ext.core.summaries import Summary
from verl_ext.learner.balance import Balancer, lock_step_flops

FLOPS = 0.45 * 989e12
"""The FLOPs per second of one busy GPU."""
MEMORY_BYTES, WITHIN_NODE_BYTES, BETWEEN_NODES_BYTES = 0.7 * 3.35e12, 200e9, 100e9
"""Bytes per second that a GPU reads from its memory, and that it gathers within a node and across nodes."""
DECODING_STEP_S = 0.002  # the fixed cost, apart from memory reads and matmuls
ATTENTION_IN_PREFILL = 1.1  # as a factor on the matmuls
KEEP_RATE, PROMPT, STEPS = 0.5, 200, 6
ROLLOUT = "actor_rollout_ref.rollout"
SPLIT = "actor_rollout_ref.actor.ulysses_sequence_parallel_size"
CLUSTERS = (
    ("dapo_7b_one_node", "data.max_response_length=20480"),
    ("dapo_32b", "trainer.nnodes=4", f"{SPLIT}=1"),
    ("dapo_32b", f"{SPLIT}=1"),
    ("dapo_32b",),
)
MEDIANS = {"gsm8k_one_gpu": 250, "dapo_7b_one_node": 2000, "dapo_32b": 6000}
PARTIAL = {"dapo_7b_one_node": (192, 256), "dapo_32b": (384, 2048)}
"""The quickest `partial_groups` and `partial_tokens` of eight pairs that were tried in this model."""


def lengths(plan: Plan, groups: int, median: int, rng: np.random.Generator) -> np.ndarray:
    """Draw log-normal answer lengths, with a factor that the answers of a group share."""
    drawn = median * rng.lognormal(0, 0.5, (groups, 1)) * rng.lognormal(0, 0.4, (groups, plan.config.rollout.n))
    return drawn.clip(16, plan.config.data.max_response_length).astype(int)


def assigned(plan: Plan, shape: ModelShape, answers: np.ndarray) -> list[list[Any]]:
    """Return each rank's micro-batches for answers of these lengths."""
    episodes = [
        Summary(
            key="",
            draw=draw,
            reward=Reward(),
            prompt_length=PROMPT,
            response_length=length,
            segment_lengths=(PROMPT + length,),
        )
        for draw, group in enumerate(answers.tolist())
        for length in group
    ]
    split = plan.sequence_ranks
    return Balancer(
        shape, plan.config.trainer.num_learners // split, plan.config.actor.ppo_max_token_len_per_gpu * split
    ).assign(episodes)


def busy_share(plan: Plan, shape: ModelShape, median: int, trials: int = 6) -> dict[str, float]:
    rng, work, waited, tokens, needed = np.random.default_rng(0), 0.0, 0.0, 0, 0
    for _ in range(trials):
        micro_batches = assigned(
            plan, shape, answers := lengths(plan, plan.config.actor.ppo_mini_batch_size, median, rng)
        )
        costs = [[micro_batch.flops for micro_batch in of_rank] for of_rank in micro_batches]
        work, waited = work + sum(map(sum, costs)), waited + lock_step_flops(costs)
        tokens += sum(micro_batch.tokens for of_rank in micro_batches for micro_batch in of_rank)
        needed += int(answers.sum()) + PROMPT * len(answers)
    return {"busy": work / waited, "repeated": tokens / needed - 1}


def engine_of(plan: Plan, shape: ModelShape, median: int) -> Engine:
    gpus, memory = plan.gpus_per_replica, estimate_memory(plan, Sizes(shape))
    token_bytes, matmul_s = 2 * shape.kv_elements_per_token / gpus, 2 * shape.active_parameters / gpus / FLOPS

    def decoding_step_s(answers: int, contexts: float) -> float:
        return DECODING_STEP_S + max(
            (memory.engine_weights + token_bytes * contexts) / MEMORY_BYTES, matmul_s * answers
        )

    return Engine(
        slots=plan.config.rollout.max_num_seqs,
        cache_tokens=memory.kv_cache / token_bytes,
        prompt=PROMPT,
        max_response=plan.config.data.max_response_length,
        decoding_step_s=decoding_step_s,
        prefill_s_per_token=ATTENTION_IN_PREFILL * matmul_s,
        tick=median // 24,
    )


def generation(preset: str, *settings: str) -> dict[str, float]:
    """Return the mean seconds that a step generates, and those of them that compute contexts again."""
    (plan, shape), rng = plan_and_shape(preset, *settings), np.random.default_rng(0)
    engine, rollout = engine_of(plan, shape, MEDIANS[preset]), plan.config.rollout

    def draw_group() -> tuple[np.ndarray, bool]:
        return lengths(plan, 1, MEDIANS[preset], rng)[0], rng.random() < KEEP_RATE

    if plan.trainer.has_partial_schedule:
        window = window_for(plan.buffer, Progress(kl_coefficient=0))
        return partial_steps(engine, rollout.num_workers, window, rollout.partial_tokens, draw_group, STEPS)
    batch = plan.config.data.train_batch_size
    steps = [on_policy_step(engine, rollout.num_workers, batch, draw_group) for _ in range(STEPS)]
    return {name: float(np.mean([step[name] for step in steps])) for name in steps[0]}


def phases(preset: str) -> dict[str, float]:
    (plan, shape), rng = plan_and_shape(preset), np.random.default_rng(0)
    batch, groups, median = plan.config.data.train_batch_size, plan.config.actor.ppo_mini_batch_size, MEDIANS[preset]
    rate = BETWEEN_NODES_BYTES if plan.config.trainer.nnodes > 1 else WITHIN_NODE_BYTES
    gathering = 2 * shape.parameters / rate if plan.config.trainer.num_learners > 1 else 0
    micro_batches = assigned(plan, shape, lengths(plan, groups, median, rng))
    # Rank 0 has the most expensive micro-batch of each round.
    rounds = [micro_batch.flops / plan.sequence_ranks / FLOPS for micro_batch in micro_batches[0]]
    updates = batch // groups
    return {
        "generation": generation(preset)["generation"],
        "old log-probs": (updates - 1) * sum(max(compute, gathering) for compute in rounds),
        # Forward, recomputation and backward. The weights are gathered twice, and float32 gradients are reduced.
        "update": updates * 4 * sum(max(compute, gathering) for compute in rounds),
        "weight sync": gathering + plan.gpus_per_replica * 2 * shape.parameters / WITHIN_NODE_BYTES,
    }


def simulate() -> dict[str, Any]:
    rows = []
    for cluster in CLUSTERS:
        plan, shape = plan_and_shape(*cluster)
        row = {
            "billions": shape.parameters / 1e9,
            "gpus": plan.config.trainer.num_learners,
            "split": plan.sequence_ranks,
        }
        rows += [row | {"median": median} | busy_share(plan, shape, median) for median in (2000, 6000)]
    schedule = "trainer.schedule=partial", "trainer.max_staleness=2"
    partial = {
        preset: {"groups": groups, "tokens": tokens}
        | generation(preset, *schedule, f"{ROLLOUT}.partial_groups={groups}", f"{ROLLOUT}.partial_tokens={tokens}")
        for preset, (groups, tokens) in PARTIAL.items()
    }
    return {"balance": rows, "phases": {preset: phases(preset) for preset in MEDIANS}, "partial": partial}


if __name__ == "__main__":
    from benchmarks.report import modelled_tables

    print("\n\n".join(modelled_tables(simulate())))
