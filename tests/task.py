"""A task that a tiny random model can be scored on, and the settings of a quick run on it."""

import json
from pathlib import Path

from tests.plans import spell

REWARD = Path(__file__).with_name("task_reward.py")
# Everything that has state: filtering, shuffling, adaptive KL and a moving reference.
STATEFUL = [
    "algorithm.filter_groups.metric=spread",
    "algorithm.use_kl_in_reward=true",
    "algorithm.kl_ctrl.type=adaptive",
    "algorithm.kl_ctrl.kl_coef=0.05",
    "algorithm.kl_ctrl.horizon=100",
    "ref.update_freq=2",
    "ref.update_alpha=0.5",
    "actor.ppo_mini_batch_size=2",
    "actor.shuffle=true",
    "trainer.test_freq=2",
    "rollout.val_kwargs.temperature=1.0",
    "trainer.total_training_steps=6",
]


def write_questions(path, first, count):
    rows = [{"question": f"what is {n} + {n % 7}?", "answer": str(n + n % 7)} for n in range(first, first + count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def task_settings(folder, model, run_dir, *settings):
    base = [
        f"model.path={model}",
        f"data.train_files={write_questions(folder / 'train.jsonl', 0, 12)}",
        f"data.val_files={write_questions(folder / 'val.jsonl', 50, 3)}",
        "data.train_batch_size=4",
        "data.max_prompt_length=40",
        "data.max_response_length=8",
        "rollout.n=4",
        "actor.optim.lr=1e-3",
        "actor.optim.lr_warmup_steps=0",
        f"reward.custom_reward_function.path={REWARD}",
        "reward.num_workers=1",
        "trainer.total_training_steps=2",
        f"trainer.default_local_dir={run_dir}",
    ]
    return spell([*base, *settings])


def metrics_of(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]
