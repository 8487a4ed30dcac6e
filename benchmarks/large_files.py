"""Times a dry run on the same rows in parquet and in JSONL: `python -m benchmarks.large_files [CASE ...]`."""

import argparse
import codecs
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "apples coins boxes train speed sum each twice half left buys more than $x^2$ \\frac{1}{2} café 12 45 7".split()  # noqa: SIM905
SCHEMAS = ("verl", "flat")
VARIANTS: dict[str, Callable[[bytes], bytes]] = {
    "jsonl": lambda content: content,
    "crlf-bom.jsonl": lambda content: codecs.BOM_UTF8 + content.replace(b"\n", b"\r\n"),
    "jsonl.gz": lambda content: gzip.compress(content, 1),
    "ragged.jsonl": lambda content: content,
}
"""By the end of a file's name, how its bytes are saved. `ragged` has mixed answers, and a key that few rows have."""


def make_rows(schema: str, count: int, ragged: bool) -> Iterator[dict[str, Any]]:
    """Prompts of about 260 bytes, all different."""
    rng = random.Random(0)
    phrases = [" ".join(rng.choices(WORDS, k=42)) for _ in range(1000)]
    for index in range(count):
        question = f"Problem {index}:\n{phrases[index % 1000]}?"
        answer = index % 997 if ragged and index % 2 else str(index % 997)
        row: dict[str, Any] = {"question": question, "answer": answer}
        if schema == "verl":
            row = {
                "data_source": "math_dapo",
                "prompt": [{"role": "user", "content": question}],
                "ability": "math",
                "reward_model": {"style": "rule", "ground_truth": answer},
                "extra_info": {"split": "train", "index": index},
            }
        yield row | {"checked_on": "2024-01-31"} if ragged and index % 7 == 3 else row


def write_file(path: Path, count: int) -> None:
    schema, _, variant = path.name.partition(".")
    rows = make_rows(schema, count, ragged=variant.startswith("ragged"))
    if variant == "parquet":
        pq.write_table(pa.Table.from_pylist(list(rows)), path)
    else:
        path.write_bytes(VARIANTS[variant]("".join(json.dumps(row) + "\n" for row in rows).encode()))


def time_dry_run(path: Path, model: str) -> tuple[float, float, float]:
    """Return the command's wall time and CPU time in seconds, and its peak memory in GB."""
    settings = [f"actor_rollout_ref.model.path={model}", f"data.train_files={path}", "data.max_response_length=256"]
    command = [sys.executable, "-m", "recipes.dapo", *settings, "trainer.dry_run=true"]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    errors = process.stderr.read().decode() if process.stderr else ""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"The dry run on {path} failed:\n{errors}")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    cases = [f"{schema}.{variant}" for schema in SCHEMAS for variant in ("parquet", *VARIANTS)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=cases, help=f"any of: {', '.join(cases)}")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--folder", type=Path, help="keep the files here, and use those that it has")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.cases) - set(cases)):
        parser.error(f"there is no case {unknown[0]}")
    with tempfile.TemporaryDirectory() as scratch:
        for case in arguments.cases:
            if not (path := (arguments.folder or Path(scratch)) / case).exists():
                with ProcessPoolExecutor(1) as writer:  # a child's peak memory would begin at this process's
                    writer.submit(write_file, path, arguments.rows).result()
            wall, cpu, memory = time_dry_run(path, arguments.model)
            print(f"{case:22}{wall:6.1f} s wall{cpu:6.1f} s CPU{memory:5.1f} GB peak", flush=True)


if __name__ == "__main__":
    main()
