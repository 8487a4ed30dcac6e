"""Every measurement by name, and the settings that each side is given."""

import ctypes.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import ours, sampling, tiny_runs
from benchmarks.machine import has_vllm
from benchmarks.processes import ROOT, MeasurementFailed, call
from benchmarks.workloads import WORKLOADS, write_data
from verl_ext.kernels import process_variables
from verl_ext.system.machine import gpu_count, local_threads

SEEDS = 0, 1, 2
KEEP_RATES = 20, 60, 90
# The quickest to the target of those tried: 2 to 8 prompts a step, rates of 2e-5 to 1e-4, with and without the filter.
OUR_BEST_START = "data.train_batch_size=4", "actor.optim.lr=2e-5", "algorithm.filter_groups.enable=false"
TRL_BEST_START = {"prompts": 4, "learning_rate": 2e-5, "max_steps": 40}
VLLM_ON_CPU = {"kv_cache_memory_bytes": 2**31, "block_size": 32, "enforce_eager": True}
QUICK = "ours.short", "ours.generation", "ours.commands", "ours.sampling"
Result = dict[str, Any]


class Suite:
    def __init__(self, folder: Path, gsm8k: str, quick: bool) -> None:
        self._folder, self._quick, self._steps = folder, quick, 2 if quick else 3
        self._data = {name: str(write_data(workload, gsm8k, folder)) for name, workload in WORKLOADS.items()}

    def measurements(self) -> dict[str, Callable[[], Result]]:
        """Each of ours is followed by its peer's, so that both meet the machine in the same mood."""
        folder, steps, chosen = self._folder, self._steps, {}
        for name, data in self._data.items():
            chosen[f"ours.{name}"] = partial(ours.steps, folder, name, data, 2 * steps if name == "short" else steps)
            theirs = 2 if name == "long_prompts" else steps  # each takes TRL minutes, and all are of one size
            chosen[f"trl.{name}"] = partial(call, "trl_peer.steps", folder, name, data, theirs, weigh=True)
        chosen["ours.generation"] = partial(self._as_a_worker, "generation.ours", self._data["long_answers"], steps)
        chosen["vllm.generation"] = self._vllm
        chosen["ours.commands"] = partial(ours.quick_answers, folder)
        chosen["ours.sampling"] = lambda: {"rows": sampling.measure(1 if self._quick else 3)}
        if self._quick:
            return {name: measure for name, measure in chosen.items() if name in QUICK}
        for seed in SEEDS:
            chosen[f"ours.target.{seed}"] = partial(ours.to_target, folder, f"trainer.seed={seed}", *OUR_BEST_START)
            chosen[f"trl.target.{seed}"] = partial(self._trl_to_target, seed)
        for percent in KEEP_RATES:
            chosen[f"ours.counts.{percent}"] = partial(tiny_runs.sampling_counts, folder, percent / 100)
        for prompts in (8, 24, 80):
            batch = f"data.train_batch_size={prompts}", "trainer.dump_prompts=0", ours.VARIED_REWARD
            chosen[f"ours.batch.{prompts}"] = partial(ours.steps, folder, "short", self._data["short"], 3, *batch)
        for path in ("packed", "plain"):
            chosen[f"ours.4096.{path}"] = partial(self._as_a_worker, "long_answers.update", path == "packed", 3)
        chosen["ours.gpu_model"] = partial(call, "gpu_model.simulate", folder)
        chosen["ours.queue"] = partial(call, "queue_load.carry", folder, 5)
        chosen["ours.million_rows"] = partial(tiny_runs.million_rows, folder)
        return chosen

    def _as_a_worker(self, function: str, *arguments: Any) -> Result:
        return call(
            function, self._folder, *arguments, env=process_variables("cpu", True, trains=False, contended=False)
        )

    def _trl_to_target(self, seed: int) -> Result:
        result = call("trl_peer.to_target", self._folder, self._data["short"], TRL_BEST_START | {"seed": seed})
        return result | {"seconds": result["ended"] - result["launched"]}

    def _vllm(self) -> Result:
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
        arguments = self._data["long_answers"], self._steps, {} if gpu_count() else VLLM_ON_CPU
        return call("generation.vllm", self._folder, *arguments, python=python, env=env)
