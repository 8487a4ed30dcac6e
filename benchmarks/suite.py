"""Every measurement by name, and the settings that each side is given."""

import ctypes.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import learning, ours, sampling, tiny_runs
from benchmarks.learning_task import TASKS, LearningTask
from benchmarks.machine import has_vllm
from benchmarks.precision import our_settings
from benchmarks.processes import ROOT, MeasurementFailed, allocator_variables, call
from benchmarks.workloads import WORKLOADS, write_data
from verl_ext.kernels import process_variables
from verl_ext.kernels.cpu.matmuls import prefers_onednn
from verl_ext.system.machine import gpu_count, local_threads

SEEDS = 0, 1, 2
KEEP_RATES = 20, 60, 90
# The fastest to the target of those tried: 2 to 8 prompts a step, rates of 2e-5 to 1e-4, with and without the filter.
OUR_BEST_START = "data.train_batch_size=4", "actor.optim.lr=2e-5", "algorithm.filter_groups.enable=false"
VLLM_ON_CPU = {"kv_cache_memory_bytes": 2**31, "block_size": 32, "enforce_eager": True}
QUICK = "ours.short", "ours.generation", "ours.commands"
STEPS = {"short": 4, "long_answers": 3, "dapo_shape": 3, "episodes": 3, "long_prompts": 3}
PARTIAL, PARTIAL_STEPS = ("trainer.schedule=partial", "trainer.max_staleness=2"), 6
CONTINUOUS = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"num_blocks": 128, "max_batch_tokens": 1024},
}
Result = dict[str, Any]
Measurements = dict[str, Callable[[], Result]]


class Suite:
    """The sets of measurements. Each of ours is followed by its peer's, so that both see the same machine load."""

    def __init__(self, folder: Path, gsm8k: str, precision: str = "float32") -> None:
        self._folder, self._gsm8k, self._precision = folder, gsm8k, precision
        self._our_precision = our_settings(precision)
        self._trl_precision = {"bf16": precision == "bfloat16"}  # autocast, with float32 master weights like ours
        self._for_trl = allocator_variables()

    def speed(self) -> Measurements:
        folder, chosen = self._folder, self._steps("short")
        if prefers_onednn():  # otherwise our learner calls the library that TRL does
            chosen["trl.short.onednn"] = partial(self._trl_steps, "short", CONTINUOUS, True)
        chosen |= self._steps("long_answers") | self._steps("dapo_shape")
        arguments = "dapo_shape", self._data("dapo_shape"), PARTIAL_STEPS, *PARTIAL, *self._our_precision
        chosen["ours.dapo_shape.partial"] = partial(ours.steps, folder, *arguments)
        chosen |= self._steps("episodes")
        chosen["ours.generation"] = partial(
            self._as_a_worker, "generation.ours", self._data("long_answers"), 4, *self._our_precision
        )
        chosen["vllm.generation"] = partial(self._vllm, 4)
        chosen["ours.tail"] = partial(self._as_a_worker, "generation.tail", self._data("long_answers"), 2, 256)
        for seed in SEEDS:
            chosen[f"ours.target.{seed}"] = partial(
                ours.to_target, folder, f"trainer.seed={seed}", *OUR_BEST_START, *self._our_precision
            )
            chosen[f"trl.target.{seed}"] = partial(self._trl_to_target, seed)
        chosen["ours.one_step"] = partial(tiny_runs.one_step, folder, 3)
        chosen["ours.commands"] = partial(ours.quick_answers, folder)
        return chosen

    def quick(self) -> Measurements:
        return {name: measure for name, measure in self.speed().items() if name in QUICK}

    def learning(self) -> Measurements:
        return self._curves(TASKS["smallest"], "filtered", "algorithm.filter_groups.enable=true")

    def lengths(self) -> Measurements:
        return self._curves(TASKS["counting"], "partial", *PARTIAL)

    def scaling(self) -> Measurements:
        folder, chosen = self._folder, self._steps("long_prompts")
        chosen["ours.sampling"] = lambda: {"rows": sampling.measure(3)}
        for percent in KEEP_RATES:
            chosen[f"ours.counts.{percent}"] = partial(tiny_runs.sampling_counts, folder, percent / 100)
        for prompts in (8, 24, 80):
            batch = f"data.train_batch_size={prompts}", "trainer.dump_prompts=-1"
            chosen[f"ours.batch.{prompts}"] = partial(ours.steps, folder, "short", self._data("short"), 3, *batch)
        for path in ("packed", "plain"):
            chosen[f"ours.4096.{path}"] = partial(self._as_a_worker, "long_answers.update", path == "packed", 3)
        chosen["ours.gpu_model"] = partial(call, "gpu_model.simulate", folder)
        chosen["ours.queue"] = partial(call, "queue_load.carry", folder, 5)
        chosen["ours.million_rows"] = partial(tiny_runs.million_rows, folder)
        return chosen

    def _curves(self, task: LearningTask, variant: str, *variant_settings: str) -> Measurements:
        chosen: Measurements = {}
        for seed in SEEDS:
            train = partial(learning.ours, self._folder, task, seed, *self._our_precision)
            chosen[f"ours.learning.{seed}"] = train
            chosen[f"trl.learning.{seed}"] = partial(learning.trl, self._folder, task, seed, self._for_trl)
            chosen[f"ours.{variant}.{seed}"] = partial(train, *variant_settings)
        return chosen

    def _data(self, name: str) -> str:
        return str(write_data(WORKLOADS[name], self._gsm8k, self._folder))

    def _steps(self, name: str) -> Measurements:
        # Under autocast, TRL's continuous batching fails: accelerate tries to convert its cache to float32.
        is_continuous = name in ("short", "dapo_shape") and self._precision == "float32"
        return {
            f"ours.{name}": partial(
                ours.steps, self._folder, name, self._data(name), STEPS[name], *self._our_precision
            ),
            f"trl.{name}": partial(self._trl_steps, name, CONTINUOUS if is_continuous else {}),
        }

    def _trl_steps(self, name: str, settings: dict[str, Any], onednn: bool = False) -> Result:
        arguments = name, self._data(name), STEPS[name], settings | self._trl_precision, onednn
        return call("trl_peer.steps", self._folder, *arguments, track_memory=True, env=self._for_trl)

    def _as_a_worker(self, function: str, *arguments: Any) -> Result:
        return call(
            function, self._folder, *arguments, env=process_variables("cpu", True, trains=False, contended=False)
        )

    def _trl_to_target(self, seed: int) -> Result:
        settings = {"learning_rate": 2e-5, "max_steps": 40, "seed": seed} | self._trl_precision
        result = call("trl_peer.to_target", self._folder, self._data("short"), 4, settings, env=self._for_trl)
        return result | {"seconds": result["ended"] - result["launched"]}

    def _vllm(self, rounds: int) -> Result:
        python = sys.executable if has_vllm() else str(ROOT / ".venv-vllm" / "bin" / "python")
        if not Path(python).exists() or (gpu_count() and not has_vllm()):
            raise MeasurementFailed(
                "vLLM is not installed. On a GPU, install the `vllm` extra; else `make install-vllm`."
            )
        env = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        env |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "NCCL_SOCKET_IFNAME": "lo"}
        if not gpu_count():
            env |= {"OMP_NUM_THREADS": str(local_threads()), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
            env |= {"VLLM_USE_V2_MODEL_RUNNER": "0", "LD_PRELOAD": ctypes.util.find_library("tcmalloc_minimal") or ""}
        settings = {"dtype": self._precision} | ({} if gpu_count() else VLLM_ON_CPU)
        arguments = self._data("long_answers"), rounds, settings
        return call("generation.vllm", self._folder, *arguments, python=python, env=env)
