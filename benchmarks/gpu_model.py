"""A model of the GPU presets on H100s: `python -m benchmarks.gpu_model`. Nothing here is measured.

The real balancer assigns made-up episodes, and its cost model says how long ranks wait for each other. Times are
computed from FLOPs and bytes, at the rates below.
"""

from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from benchmarks.engine_model import Engine, Pool
from benchmarks.schedule_model import PartialSteps, on_policy_steps
from tests.published_sizes import plan_and_shape
from verl_ext.buffer.admission import Admission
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
KEEP_RATE, PROMPT = 0.5, 200
WARM_UP_STEPS, STEPS = 2, 6
ROLLOUT = "actor_rollout_ref.rollout"
ON_POLICY = "trainer.schedule=fixed_lag", "trainer.max_staleness=0"
SPLIT = "actor_rollout_ref.actor.ulysses_sequence_parallel_size"
CLUSTERS = (
    ("dapo_7b_one_node", "data.max_response_length=20480"),
    ("dapo_32b", "trainer.nnodes=4", f"{SPLIT}=1"),
    ("dapo_32b", f"{SPLIT}=1"),
    ("dapo_32b",),
)
MEDIANS = {"gsm8k_one_gpu": 250, "dapo_7b_one_node": 2000, "dapo_32b": 6000}
PARTIAL = {"dapo_7b_one_node": (256, 512), "dapo_32b": (384, 2048)}
"""`partial_groups` and `partial_tokens`, within 1% of the quickest that were tried at the `MEDIANS`."""
PARTIAL_MEDIANS = {"dapo_7b_one_node": (1000, 2000, 4000), "dapo_32b": (3000, 6000, 9000)}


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
    gpus, memory, rollout = plan.gpus_per_replica, estimate_memory(plan, Sizes(shape)), plan.config.rollout
    token_bytes, matmul_s = 2 * shape.kv_elements_per_token / gpus, 2 * shape.active_parameters / gpus / FLOPS

    def decoding_step_s(answers: int, contexts: float) -> float:
        return DECODING_STEP_S + max(
            (memory.engine_weights + token_bytes * contexts) / MEMORY_BYTES, matmul_s * answers
        )

    return Engine(
        slots=rollout.max_num_seqs,
        cache_tokens=memory.kv_cache / token_bytes,
        prompt=PROMPT,
        max_response=plan.config.data.max_response_length,
        decoding_step_s=decoding_step_s,
        prefill_s_per_token=ATTENTION_IN_PREFILL * matmul_s,
        # A draw that opens during a tick starts only after it, so a tick must be short beside a round.
        tick=min(median // 24, rollout.partial_tokens // 12 if plan.trainer.has_partial_schedule else median),
    )


def generation(preset: str, median: int, *settings: str) -> dict[str, float]:
    """Return the mean seconds that a step generates, and those of them that compute contexts again."""
    plan, shape = plan_and_shape(preset, *settings)
    rollout, buffer = plan.config.rollout, plan.buffer
    pool = Pool(engine_of(plan, shape, median), rollout.num_workers)

    @cache
    def group_of(draw: int) -> tuple[np.ndarray, bool]:
        rng = np.random.default_rng(draw)
        return lengths(plan, 1, median, rng)[0], rng.random() < KEEP_RATE

    if plan.trainer.has_partial_schedule:
        window = window_for(buffer, Progress(kl_coefficient=0))
        steps = iter(PartialSteps(pool, window, rollout.partial_tokens, group_of))
    else:
        quota, capacity = buffer.data.train_batch_size, buffer.group_capacity
        admission = Admission(cursor=0, quota=quota, cap=None, end=None, group_capacity=capacity, filtering=True)
        steps = on_policy_steps(pool, admission, group_of)
    rows = list(islice(steps, WARM_UP_STEPS, WARM_UP_STEPS + STEPS))
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}


def least_generation(preset: str, median: int) -> float:
    """Return the seconds of generation if every cache were always full and no context were computed again."""
    plan, shape = plan_and_shape(preset)
    engine, groups = engine_of(plan, shape, median), round(plan.config.data.train_batch_size / KEEP_RATE)
    answers = lengths(plan, STEPS * groups, median, np.random.default_rng(0))
    tokens, contexts = answers.sum() / STEPS, (answers * (PROMPT + answers / 2)).sum() / STEPS
    passes = max(contexts / engine.cache_tokens, tokens / engine.slots)
    return passes * engine.decoding_step_s(tokens / passes, contexts / passes) / plan.config.rollout.num_workers


def with_partial_rollouts(preset: str, median: int) -> dict[str, Any]:
    """Return generation's seconds, and how much faster than the default's a step is and could be at best."""
    (groups, tokens), default = PARTIAL[preset], phases(preset, median)
    schedule = "trainer.schedule=partial", "trainer.max_staleness=2"
    row = generation(
        preset, median, *schedule, f"{ROLLOUT}.partial_groups={groups}", f"{ROLLOUT}.partial_tokens={tokens}"
    )
    step_s = sum(default.values())
    rest_s = step_s - default["generation"]
    ratios = {
        "ratio": step_s / (rest_s + row["generation"]),
        "limit": step_s / (rest_s + least_generation(preset, median)),
    }
    return {"preset": preset, "median": median, "default": default["generation"]} | row | ratios


def phases(preset: str, median: int) -> dict[str, float]:
    (plan, shape), rng = plan_and_shape(preset), np.random.default_rng(0)
    batch, groups = plan.config.data.train_batch_size, plan.config.actor.ppo_mini_batch_size
    rate = BETWEEN_NODES_BYTES if plan.config.trainer.nnodes > 1 else WITHIN_NODE_BYTES
    gathering = 2 * shape.parameters / rate if plan.config.trainer.num_learners > 1 else 0
    micro_batches = assigned(plan, shape, lengths(plan, groups, median, rng))
    # Rank 0 has the most expensive micro-batch of each round.
    rounds = [micro_batch.flops / plan.sequence_ranks / FLOPS for micro_batch in micro_batches[0]]
    updates = batch // groups
    return {
        "generation": generation(preset, median, *ON_POLICY)["generation"],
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
    partial = [with_partial_rollouts(preset, median) for preset in PARTIAL for median in PARTIAL_MEDIANS[preset]]
    return {
        "balance": rows,
        "phases": {name: phases(name, median) for name, median in MEDIANS.items()},
        "partial": partial,
    }


if __name__ == "__main__":
    from benchmarks.report import modelled_tables

    print("\n\n".join(modelled_tables(simulate())))
