"""TRL's GRPOTrainer on a workload. It runs in a process of its own."""

import json
import tempfile
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.machine import has_vllm
from benchmarks.varied_reward import compute_score
from benchmarks.workloads import MODEL, SIBLINGS, TARGET_ACCURACY, WORKLOADS, Workload
from verl_ext.rewards.builtin import addition

# Sequences in a micro-batch on CPU: about 1,000 tokens. Larger ones were no quicker, and took more memory.
MICRO_BATCH = {"short": 16, "long_answers": 4, "long_prompts": 1}


class _AfterStep(TrainerCallback):
    def __init__(self, should_stop: Callable[[], bool]) -> None:
        self._should_stop, self.seconds = should_stop, list[float]()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.began = self._since = time.time()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.time() - self._since)
        control.should_training_stop |= self._should_stop()
        self._since = time.time()


def _trainer(workload: Workload, data: str, settings: dict[str, Any], callback: _AfterStep) -> GRPOTrainer:
    def reward(completions: list, completion_ids: list, reward_model: list, **_: Any) -> list[float]:
        texts, end = [turns[0]["content"] for turns in completions], trainer.processing_class.eos_token_id
        if not workload.is_addition:
            return list(map(compute_score, texts))
        rows = zip(texts, completion_ids, reward_model, strict=True)
        return [addition(text, truth["ground_truth"], ids[-1] != end)["score"] for text, ids, truth in rows]

    answers = settings.pop("prompts", workload.prompts) * SIBLINGS
    micro_batch = answers if torch.cuda.is_available() else settings.pop("micro_batch", MICRO_BATCH[workload.name])
    common = {
        "model_init_kwargs": {"dtype": "float32"},
        "bf16": False,
        "use_cpu": not torch.cuda.is_available(),
        "use_vllm": torch.cuda.is_available() and has_vllm(),
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": answers // micro_batch,
        "num_generations": SIBLINGS,
        "max_completion_length": workload.response_limit,
        "loss_type": "dapo",
        "epsilon_high": 0.28,
        "beta": 0.0,
        "weight_decay": 0.1,
        "lr_scheduler_type": "constant",
        "shuffle_dataset": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "output_dir": tempfile.mkdtemp(dir=Path(data).parent),
    }
    rows = Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
    trainer = GRPOTrainer(MODEL, reward, GRPOConfig(**common | settings), rows, callbacks=[callback])
    return trainer


def _logged(trainer: GRPOTrainer, name: str) -> list[float]:
    return [row[name] for row in trainer.state.log_history if name in row]


def steps(name: str, data: str, count: int, settings: dict[str, Any] | None = None) -> dict[str, Any]:
    callback = _AfterStep(lambda: False)
    trainer = _trainer(WORKLOADS[name], data, {"max_steps": count, "learning_rate": 1e-6} | (settings or {}), callback)
    trainer.train()
    lengths = _logged(trainer, "completions/mean_length")
    return {"step_s": callback.seconds, "response_length": lengths, "version": {"trl": metadata.version("trl")}}


def to_target(data: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Train until the held-out accuracy reaches the target. The clock stops while that is measured."""
    from benchmarks.held_out import HeldOut

    held_out, accuracies = HeldOut(), list[float]()

    def reached() -> bool:
        accuracies.append(held_out.accuracy(trainer.model, give_up_below=TARGET_ACCURACY))
        return accuracies[-1] >= TARGET_ACCURACY

    callback = _AfterStep(reached)
    trainer = _trainer(WORKLOADS["short"], data, {"shuffle_dataset": True} | settings, callback)
    trainer.train()
    assert accuracies[-1] >= TARGET_ACCURACY, f"TRL did not reach the target: {accuracies}"
    return {
        "ended": callback.began + sum(callback.seconds),
        "step_s": callback.seconds,
        "accuracy": accuracies,
        "reward": _logged(trainer, "reward"),
    }
