"""TRL's GRPOTrainer on a workload. It runs in a process of its own."""

import asyncio
import json
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, Image
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks import learning_task, pictures, waiting_tool
from benchmarks.held_out import HeldOut, IsRight
from benchmarks.machine import has_vllm
from benchmarks.varied_reward import compute_score
from benchmarks.workloads import MODEL, SIBLINGS, TARGET_ACCURACY, WORKLOADS, token_ids
from verl_ext.kernels.cpu import matmuls
from verl_ext.rewards.builtin import addition

# Sequences per micro-batch on a CPU, about 1,000 tokens. Larger ones were no faster, and took more memory.
MICRO_BATCH = {"short": 16, "long_answers": 4, "dapo_shape": 2, "episodes": 4, "long_prompts": 1}
MICRO_BATCH |= {"smallest": 32, "counting": 8}
_TOOL_TURN = "<|im_end|>\n<|im_start|>tool\n{}<|im_end|>\n<|im_start|>assistant\n"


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


def _trainer(
    data: str,
    prompts: int,
    micro_batch: int,
    score: IsRight,
    settings: dict[str, Any],
    model: Any = MODEL,
    **options: Any,
) -> GRPOTrainer:
    def reward(completion_ids: list, reward_model: list, **_: Any) -> list[float]:
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        return [
            score(
                tokenizer.decode(ids, skip_special_tokens=True), row["ground_truth"], ids[-1] != tokenizer.eos_token_id
            )
            for ids, row in zip(completion_ids, reward_model, strict=True)
        ]

    answers = prompts * SIBLINGS
    micro_batch = answers if torch.cuda.is_available() else micro_batch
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
    if "image" in rows.column_names:
        rows = rows.cast_column("image", Image())
    trainer = GRPOTrainer(model, reward, GRPOConfig(**common | settings), rows, **options)
    return trainer


def _logged(trainer: GRPOTrainer, name: str) -> list[float]:
    return [row[name] for row in trainer.state.log_history if name in row]


def _run_episodes(prompts: list, trainer: GRPOTrainer) -> dict[str, Any]:
    """Do what TRL's tool loop does, which cannot use this model's template: one batched `generate` for each turn."""

    async def call_all(texts: list[str]) -> list[str]:
        return await asyncio.gather(*map(waiting_tool.tool, texts))

    tokenizer, end = trainer.processing_class, trainer.processing_class.eos_token_id
    prompt_ids = [token_ids(tokenizer, prompt) for prompt in prompts]
    episodes, masks = [list[int]() for _ in prompts], [list[int]() for _ in prompts]
    for turn in range(1, waiting_tool.TURNS + 1):
        contexts = {"input_ids": [prompt + episode for prompt, episode in zip(prompt_ids, episodes, strict=True)]}
        inputs = tokenizer.pad(contexts, padding_side="left", return_tensors="pt").to(trainer.model.device)
        sampled = trainer.model.generate(
            **inputs, generation_config=trainer.generation_config, max_new_tokens=waiting_tool.TURN_TOKENS
        )[:, inputs["input_ids"].shape[1] :].tolist()
        sampled = [tokens[: tokens.index(end) + 1] if end in tokens else tokens for tokens in sampled]
        results = asyncio.run(call_all(tokenizer.batch_decode(sampled))) if turn < waiting_tool.TURNS else None
        for index, tokens in enumerate(sampled):
            shown = tokenizer.encode(_TOOL_TURN.format(results[index]))[tokens[-1] == end :] if results else []
            episodes[index] += tokens + shown
            masks[index] += [1] * len(tokens) + [0] * len(shown)
    return {"prompt_ids": prompt_ids, "completion_ids": episodes, "logprobs": None, "env_mask": masks}


def steps(name: str, data: str, count: int, settings: dict[str, Any], onednn: bool = False) -> dict[str, Any]:
    workload, callback = WORKLOADS[name], _AfterStep(lambda: False)
    trainer = _trainer(
        data,
        workload.prompts,
        MICRO_BATCH[name],
        lambda text, truth, _: compute_score(text, truth),
        {"max_steps": count, "learning_rate": 1e-6, "max_completion_length": workload.response_limit} | settings,
        callbacks=[callback],
        rollout_func=_run_episodes if workload.turns > 1 else None,
    )
    for layer in trainer.model.modules() if onednn else ():
        if type(layer) is torch.nn.Linear:
            layer.forward = partial(_OneDnnLinear.apply, layer.weight)
    trainer.train()
    lengths = _logged(trainer, "completions/mean_length")
    return {"step_s": callback.seconds, "response_length": lengths, "version": {"trl": metadata.version("trl")}}


def steps_in_bfloat16(model: str, data: str, prompts: int, length: int, count: int) -> tuple[list[float], list[float]]:
    """Return each step's seconds and mean answer length, under random rewards, with two groups in a micro-batch."""
    settings = {"bf16": True, "use_vllm": False, "max_steps": count, "max_completion_length": length}
    settings |= {"per_device_train_batch_size": 2 * SIBLINGS, "gradient_accumulation_steps": prompts // 2}
    callback = _AfterStep(lambda: False)
    trainer = _trainer(data, prompts, 1, lambda *_: random.random(), settings, model, callbacks=[callback])
    trainer.train()
    return callback.seconds, _logged(trainer, "completions/mean_length")


def picture_steps(path: str, data: str, count: int) -> dict[str, Any]:
    """Time steps on pictures, with the tower and the connector frozen, and one group in a micro-batch."""
    model, callback = AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32), _AfterStep(lambda: False)
    for frozen in (model.model.vision_model, model.model.connector):
        frozen.requires_grad_(False)
    settings = {"max_steps": count, "learning_rate": pictures.LEARNING_RATE, "model_init_kwargs": None}
    settings |= {"max_completion_length": pictures.RESPONSE_TOKENS, "use_cpu": True, "use_vllm": False}
    settings["generation_kwargs"] = {"suppress_tokens": [model.config.image_token_id]}
    trainer = _trainer(
        data,
        pictures.PROMPTS,
        SIBLINGS,
        lambda text, truth, _: compute_score(text, truth),
        settings,
        model,
        callbacks=[callback],
        processing_class=AutoProcessor.from_pretrained(path, do_image_splitting=False, padding_side="left"),
    )
    trainer.train()
    return {"step_s": callback.seconds, "response_length": _logged(trainer, "completions/mean_length")}


class _OneDnnLinear(torch.autograd.Function):
    """A linear layer on our learner's matmuls, so that TRL is not held back where MKL is slow, as on AMD processors."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(weight, inputs)
        return matmuls.linear(inputs, weight)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        (weight, inputs), rows = ctx.saved_tensors, grad.flatten(0, -2)
        return matmuls.matmul(rows.T, inputs.flatten(0, -2)), matmuls.matmul(rows, weight).view(inputs.shape)


def to_target(data: str, prompts: int, settings: dict[str, Any]) -> dict[str, Any]:
    """Train until the held-out accuracy reaches the target. The clock stops while that is measured."""

    def score(text: str, truth: str, cut_off: bool) -> float:
        return addition(text, truth, cut_off)["score"]

    def reached() -> bool:
        accuracies.append(held_out.accuracy(trainer.model, give_up_below=TARGET_ACCURACY))
        return accuracies[-1] >= TARGET_ACCURACY

    tokens, callback = WORKLOADS["short"].response_limit, _AfterStep(reached)
    held_out, accuracies = HeldOut("builtin://addition/validation", tokens, score), list[float]()
    settings = settings | {"shuffle_dataset": True, "max_completion_length": tokens}
    trainer = _trainer(data, prompts, MICRO_BATCH["short"], score, settings, callbacks=[callback])
    trainer.train()
    assert accuracies[-1] >= TARGET_ACCURACY, f"TRL did not reach the target: {accuracies}"
    return {"ended": callback.began + sum(callback.seconds), "step_s": callback.seconds, "accuracy": accuracies}


def learn(source: str, data: str, held_out_data: str, seed: int) -> dict[str, Any]:
    """Record a learning curve. The clock stops while the held-out accuracy is measured."""
    task = learning_task.TASKS[source]

    def score(text: str, truth: str, _: bool) -> float:
        return learning_task.compute_score(source, text, truth)

    def measure() -> bool:
        if len(callback.seconds) % task.measured_every == 0:
            accuracies.append(held_out.accuracy(trainer.model))
        return False

    held_out, accuracies, callback = HeldOut(held_out_data, task.tokens, score), list[float](), _AfterStep(measure)
    settings = {"seed": seed, "max_steps": task.steps, "learning_rate": task.learning_rate}
    settings["max_completion_length"] = task.tokens
    trainer = _trainer(data, learning_task.PROMPTS, MICRO_BATCH[source], score, settings, callbacks=[callback])
    loaded = time.time()
    measure()
    paused = time.time() - loaded
    trainer.train()
    times = {"began": callback.began - paused, "step_s": callback.seconds}
    return times | {"accuracy": accuracies, "response_length": _logged(trainer, "completions/mean_length")}
