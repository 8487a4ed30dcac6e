"""How many tokens the curriculum saves a tiny model, on a set in which 70% of the prompts are
always or never solved.
"""

import argparse
import tempfile
from pathlib import Path

import verl_ext
from tests.tiny import save_tiny

ROWS, STEPS = 200, 30


def reward(solution_str: str, ground_truth: str) -> bool:
    return sum(map(str.isdigit, solution_str)) >= 3 if ground_truth == "digits" else ground_truth == "always"


def trial(folder: Path, seed: int, curriculum: bool) -> str:
    kinds = ["digits"] * 6 + ["always", "never"] * 7
    settings = {
        "data": {"train_batch_size": 8, "max_prompt_length": 32, "max_response_length": 8},
        "data.curriculum.enable": curriculum,
        "actor_rollout_ref.model.path": str(folder / "model"),
        "actor_rollout_ref.actor.optim": {"lr": 5e-5, "lr_warmup_steps": 0},
        "actor_rollout_ref.rollout": {"n": 8, "val_kwargs": {"n": 8, "temperature": 1}},
        "algorithm.filter_groups.max_num_gen_batches": 100,
        "reward": {"num_workers": 0, "reward_kwargs.overlong_buffer_cfg.enable": False},
        "trainer": {"runtime": "local", "seed": seed, "total_training_steps": STEPS, "logger": []},
        "trainer.default_local_dir": str(folder / f"{seed}-{curriculum}"),
    }
    rows = [{"question": f"row {n}", "answer": kinds[n % len(kinds)]} for n in range(ROWS)]
    held_out = [{"question": f"row {ROWS + n}", "answer": "digits"} for n in range(128)]
    first, *steps = verl_ext.train(settings, data=rows, val_data=held_out, reward=reward).history
    later = steps[[step["training/epoch"] for step in steps].count(0) + 1 :]
    tokens, name = sum(step["sampling/tokens_generated"] for step in later) / len(later), "val-core/default/acc/mean@8"
    return f"{tokens:,.0f} tokens a step after the first epoch; accuracy {first[name]:.0%} -> {steps[-1][name]:.0%}"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        save_tiny(Path(scratch, "model"))
        for seed in range(3):
            for curriculum in (False, True):
                print(f"seed {seed}, curriculum {curriculum}: {trial(Path(scratch), seed, curriculum)}", flush=True)


if __name__ == "__main__":
    main()
