"""Memory and traffic of one learner rank, with and without expert parallelism: `python -m benchmarks.expert_traces`.

It needs no GPU. The real learner runs on fake tensors in a fake process group, with all layers recomputed.
"""

from transformers import AutoConfig

from tests.plans import spell
from tests.published_sizes import QWEN3_30B, QWEN3_235B, plan_and_shape
from tests.traces import trace
from verl_ext.config.experts import expert_ranks
from verl_ext.config.memory import GIB
from verl_ext.models.checkpoint_layout import empty_model
from verl_ext.models.shape import shape_of

RUNS = [  # the model, the preset, more settings, and the expert-parallel sizes
    ("Qwen3-30B-A3B", QWEN3_30B, "qwen3_30b_one_node", [], (1, 8)),
    ("Qwen3-30B-A3B", QWEN3_30B, "qwen3_30b_four_nodes", [], (1, 8, 32)),
    ("Qwen3-235B-A22B", QWEN3_235B, "qwen3_30b_four_nodes", ["trainer.nnodes=16"], (1, 8, 32)),
]


def main() -> None:
    print("| Model | GPUs | Tokens a pass | Size | Peak | Estimate | Sent | Between nodes |\n" + "|---" * 8 + "|")
    for name, sizes, preset, settings, expert_sizes in RUNS:
        config = AutoConfig.for_model(**sizes)
        automatic = expert_ranks(plan_and_shape(preset, *settings)[0], shape_of(empty_model(config)))
        for size in expert_sizes:
            chosen = spell(
                [*settings, f"actor.expert_parallel_size={size}", "model.enable_gradient_checkpointing=true"]
            )
            plan, _ = plan_and_shape(preset, *chosen)
            figures = " | ".join(f"{figure / GIB:,.1f}" for figure in trace(plan, config))
            label = f"{size} (`auto`)" if size == automatic else size
            gpus = plan.config.trainer.num_learners
            print(f"| {name} | {gpus} | {plan.tokens_per_pass:,.0f} | {label} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
