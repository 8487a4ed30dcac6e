"""`make check-gpu`: the learner and the torch engine on one GPU, with a random model and no network, Ray or vLLM.

It checks the kernels, runs the doctor, trains, repeats and resumes, and times an update against plain transformers.
"""

import argparse
import gc
import os
import random
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import verl_ext
from benchmarks import plain_loop
from tests.plans import spell, tiny_plan
from tests.published_sizes import config_of
from tests.samples import sample, segment, sequence, update
from tests.tiny import tiny_tokenizer
from verl_ext.cli.doctor import doctor
from verl_ext.core.shape import ModelShape
from verl_ext.kernels import kernels_for, process_variables
from verl_ext.kernels.attention import AttentionOptions, Window
from verl_ext.kernels.prefix_tree import PrefixTree
from verl_ext.kernels.tree_attention import PlainAttention
from verl_ext.learner.learner import Learner
from verl_ext.learner.ranks import Ranks
from verl_ext.learner.usage import peak_flops
from verl_ext.tracking.compare import compare_runs

TINY = {"num_hidden_layers": 2, "hidden_size": 112, "intermediate_size": 128, "vocab_size": 64}


@dataclass
class Checks:
    """The checks, as methods. Each yields lines to print, and raises if it fails."""

    folder: Path
    device: torch.device
    prompt: int
    answer: int
    """The length of the longest answer, in tokens."""

    def __post_init__(self) -> None:
        self.model, self.on_gpu = str(self.folder / "model"), self.device.type == "cuda"
        self.config = config_of("gsm8k_one_gpu", eos_token_id=0, **{} if self.on_gpu else TINY)
        self.settings = [f"trainer.device={self.device.type}", "trainer.runtime=local", "rollout.name=torch"]
        self.settings += ["actor.fsdp_config.dtype=bfloat16", "rollout.dtype=bfloat16", "actor.optim.lr=1e-5"]
        self.settings += [f"data.max_prompt_length={self.prompt}", f"data.max_response_length={self.answer}"]
        self.settings += ["actor.ppo_max_token_len_per_gpu=8192", "reward.num_workers=0"]

    def model_of_published_size(self) -> Iterator[str]:
        torch.manual_seed(0)
        with self.device:
            model = AutoModelForCausalLM.from_config(self.config, dtype=torch.bfloat16)
        model.save_pretrained(self.model)
        tiny_tokenizer().save_pretrained(self.model)
        yield f"{model.num_parameters() / 1e6:,.1f} million random parameters"

    def kernels(self) -> Iterator[str]:
        rng, width = np.random.default_rng(0), self.config.hidden_size // self.config.num_attention_heads
        tree = PrefixTree([sequence(np.arange(200), rng.integers(0, 99, size)) for size in (1, 90, 300, 400)])
        heads = self.config.num_attention_heads, *[self.config.num_key_value_heads] * 2
        rounded = [torch.randn(1, count, len(tree.tokens), width, device=self.device).bfloat16() for count in heads]
        sinks, direction = torch.randn(heads[0], device=self.device), torch.randn_like(rounded[0].transpose(1, 2))
        kinds = {
            "causal": {},
            "window": {"window": Window(150)},
            "soft cap": {"softcap": 2.0},
            "sinks": {"sinks": sinks},
        }
        for name, more in kinds.items():
            results, ours = [], kernels_for(self.device.type).attention(tree, self.device)
            for attend, dtype in ((ours, torch.bfloat16), (PlainAttention(tree), torch.float32)):
                parts = [tensor.to(dtype, copy=True).requires_grad_() for tensor in rounded]
                output = attend(*parts, AttentionOptions(width**-0.5, **more))
                results.append([output, *torch.autograd.grad(output, parts, direction.to(dtype))])
            worst = max(((fast - plain).norm() / plain.norm()).item() for fast, plain in zip(*results, strict=True))
            yield f"{name}: values and gradients within {worst:.2%} of plain attention in float32"
            assert worst < 0.02

    def preflight(self) -> Iterator[str]:
        run = f"model.path={self.model}", f"trainer.default_local_dir={self.folder / 'doctor'}"
        assert doctor(spell([*self.settings, *run]), "dapo") == 0
        yield "the doctor found nothing"

    def training(self) -> Iterator[str]:
        first = self._train("first", "trainer.save_freq=2")
        gap = max(row["rollout/log_prob_gap_mean"] for row in first.history)
        rate = first.metrics["sampling/tokens_generated"] / first.metrics["timing_s/gen"]
        yield f"3 steps, with a mean log-prob gap of up to {gap:.2g}; the engine made {rate:,.0f} tokens a second"
        assert gap < 0.1 and all(row["actor/grad_norm"] > 0 for row in first.history)
        resume = "trainer.resume_mode=resume_path", f"trainer.resume_from_path={first.run_dir}/global_step_2"
        for name, settings in (("repeat", ()), ("resume", resume)):
            again = self._train(name, *settings)
            difference = compare_runs(first.run_dir, again.run_dir)
            yield f"a {name} gives " + (
                f"other bits, as it may on a GPU: {difference}" if difference else "the same bits"
            )
            assert again.steps == 3 and (self.on_gpu or not difference)
            shutil.rmtree(again.run_dir)

    def speed(self) -> Iterator[str]:
        rng = np.random.default_rng(0)
        prompts = rng.integers(4, self.config.vocab_size, (8, self.prompt))
        lengths = (self.answer / 3 * rng.lognormal(0, 0.6, (8, 8))).clip(1, self.answer).astype(int)
        pairs = [
            (prompt, rng.permutation(np.resize(prompts, length)))
            for prompt, group in zip(prompts, lengths, strict=True)
            for length in group
        ]
        settings = tiny_plan(
            self.model, *self.settings, "data.train_batch_size=8", "trainer.max_log_prob_gap=0"
        ).learner
        (ranks := Ranks(settings.mesh)).join("127.0.0.1", ranks.listen("127.0.0.1"))
        try:
            shape = (learner := Learner(settings, ranks, None)).policy.network.shape
            yield "verl-ext: " + self._timed(partial(our_update, learner, pairs), pairs, shape)
        finally:
            ranks.leave()
        del learner
        step = plain_loop.trainer(
            self.model,
            self.device,
            settings.ppo_max_token_len_per_gpu // 2,
            settings.model.enable_gradient_checkpointing,
        )
        yield "plain transformers: " + self._timed(lambda: step(pairs), pairs, shape)

    def _train(self, name: str, *settings: str) -> Any:
        run = f"model.path={self.model}", f"trainer.default_local_dir={self.folder / name}", "data.val_split=0"
        sizes = (
            "data.train_batch_size=8",
            "rollout.n=4",
            "data.max_response_length=24",
            "trainer.total_training_steps=3",
        )
        rows = [{"question": f"what is {n} + {n}?"} for n in range(24)]
        overrides = spell([*self.settings, *run, *sizes, "algorithm.filter_groups.enable=false", *settings])
        return verl_ext.train(*overrides, data=rows, reward=random_reward)

    def _timed(self, step: Callable[[], object], pairs: plain_loop.Pairs, shape: ModelShape) -> str:
        """Time an update. Both sides get credit for the same work: forward and backward over each whole sequence."""
        gc.collect()
        step()  # a warm-up, which compiles the kernels
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        step(), step()  # each ends by reading a number from the device, so no sync is needed
        seconds, lengths = (time.perf_counter() - began) / 2, np.array([len(a) + len(b) for a, b in pairs])
        figures = [f"{seconds:.2f} s an update", f"{lengths.sum() / seconds:,.0f} tokens a second"]
        if peak := peak_flops(self.device):
            figures.append(f"MFU {3 * shape.flops(lengths).sum() / seconds / peak:.1%}")
        if self.on_gpu:
            figures.append(f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GiB at the peak")
        return ", ".join(figures)


def our_update(learner: Learner, pairs: plain_loop.Pairs) -> None:
    update(learner, [sample(n, n // 8, n % 2, segment(*pair)) for n, pair in enumerate(pairs)])


def random_reward() -> float:
    """A random reward, since a random model's tokens have no text. Reward calls are seeded, so it is reproducible."""
    return random.random()


def main() -> int:
    parser = argparse.ArgumentParser("make check-gpu", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="the same steps on the CPU, with a tiny model")
    on_cpu, failed, began = parser.parse_args().cpu, [], time.monotonic()
    os.environ |= process_variables("cpu" if on_cpu else "cuda", deterministic=on_cpu, trains=True, contended=False)
    if not on_cpu and not torch.cuda.is_available():
        parser.exit(
            2, f"torch {torch.__version__} sees no GPU. To try the steps without one: make check-gpu CHECK=--cpu\n"
        )
    print(f"{'CPU' if on_cpu else torch.cuda.get_device_name()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        checks = (
            Checks(Path(folder), torch.device("cpu"), 48, 64)
            if on_cpu
            else Checks(Path(folder), torch.device("cuda", 0), 256, 2048)
        )
        for check in (checks.model_of_published_size, checks.kernels, checks.preflight, checks.training, checks.speed):
            try:
                for line in check():
                    print(f"[{time.monotonic() - began:3.0f} s] {check.__name__.partition('_')[0]}: {line}", flush=True)
            except Exception:  # GPU time is scarce, so run the other checks anyway
                traceback.print_exc()
                failed.append(check.__name__)
    print(f"FAILED: {', '.join(failed)}" if failed else "All checks passed.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
