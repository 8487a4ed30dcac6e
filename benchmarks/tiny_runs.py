"""Real runs of a tiny random model: a whole short run, the sampling counts, and a start on a million rows."""

import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.keep_rate_reward import passes
from benchmarks.ours import rows_of, training
from benchmarks.processes import call

BATCH, SIBLINGS, SLOTS, STEPS = 128, 4, 64, 3
ROWS = 1_000_000
IMPORTS = "import torch; from transformers import AutoTokenizer, LlamaForCausalLM"


def save_model(folder: str) -> dict[str, Any]:
    from tests.tiny import save_tiny

    save_tiny(Path(folder) / "tiny")
    return {}


def one_step(folder: Path, repeats: int) -> dict[str, list[float]]:
    """Time a one-step run from launch to exit, with a validation, a checkpoint and an export. Time the imports too."""
    call("tiny_runs.save_model", folder, str(folder))
    settings = "experiment=quickstart", f"model.path={folder}/tiny", "data.max_prompt_length=128", "trainer.device=cpu"
    settings += "trainer.total_training_steps=1", "trainer.val_before_train=false", "data.val_max_samples=8"
    seconds: dict[str, list[float]] = {"imports": [], "ray": [], "local": []}
    for _ in range(repeats):
        started = time.time()
        subprocess.run([sys.executable, "-c", IMPORTS], check=True)
        seconds["imports"].append(time.time() - started)
        for runtime in ("ray", "local"):
            variant = f"trainer.runtime={runtime}", "algorithm.filter_groups.enable=false"
            with training(folder, *settings, *variant) as (run, _):
                run.until()
                seconds[runtime].append(run.elapsed)
    return seconds


def prepare(folder: str) -> dict[str, Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    save_model(folder)
    filler = "a shop sells apples and pears by the box and wants to know how many it has left: " * 2
    rows = range(ROWS)
    table = pa.table(
        {
            "prompt": [[{"role": "user", "content": f"{filler}what is {row} + 0?"}] for row in rows],
            "data_source": ["sums"] * ROWS,
            "reward_model": [{"ground_truth": str(row)} for row in rows],
        }
    )
    pq.write_table(table, Path(folder) / "million.parquet")
    pq.write_table(table[:10_000], Path(folder) / "few.parquet")
    return {}


def _settings(folder: Path, data: str) -> list[str]:
    if not (folder / "few.parquet").exists():
        call("tiny_runs.prepare", folder, str(folder))
    return [
        f"model.path={folder}/tiny",
        f"data.train_files={folder}/{data}.parquet",
        "data.max_prompt_length=256",
        "data.max_response_length=128",
        f"rollout.n={SIBLINGS}",
        "actor.optim.lr=1e-6",
        f"reward.custom_reward_function.path={Path(__file__).with_name('keep_rate_reward.py')}",
        # The overlong penalty would make the other groups vary too.
        "reward.reward_kwargs.overlong_buffer_cfg.enable=false",
        "algorithm.filter_groups.metric=seq_reward",
        "trainer.val_before_train=false",
        "trainer.device=cpu",
        f"trainer.total_training_steps={STEPS + 1}",
    ]


def sampling_counts(folder: Path, keep_rate: float) -> dict[str, Any]:
    """Count a real run's examined prompts and wasted tokens. The engine has few slots, as in
    the "scarce" simulation.
    """
    settings = f"data.train_batch_size={BATCH}", f"rollout.max_num_seqs={SLOTS}", "data.shuffle=false"
    settings += "data.val_split=0", f"+reward.custom_reward_function.reward_kwargs.keep_rate={keep_rate}"
    with training(folder, *_settings(folder, "few"), *settings) as (run, run_dir):
        run.until(lambda: len(rows_of(run_dir)) >= STEPS)
    rows = rows_of(run_dir)[:STEPS]
    passing = [row for row in range(10_000) if passes(row, keep_rate)]
    return {
        "examined": sum(row["sampling/prompts_examined"] for row in rows),
        "expected": passing[STEPS * BATCH - 1] + 1,
        "wasted": sum(row["sampling/tokens_wasted"] for row in rows),
        "generated": sum(row["sampling/tokens_generated"] for row in rows),
    }


def million_rows(folder: Path) -> dict[str, Any]:
    with training(folder, *_settings(folder, "million"), "data.train_batch_size=8") as (run, run_dir):
        run.until(lambda: rows_of(run_dir))
        return {"first_step_s": run.elapsed, "driver_bytes": run.peak_of(None)}
