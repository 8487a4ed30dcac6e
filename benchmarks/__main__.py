"""Measure verl-ext beside its peers, and print the table. `make bench` installs what this needs."""

import argparse
import fnmatch
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.learning import plot
from benchmarks.machine import stolen_share
from benchmarks.precision import in_both
from benchmarks.processes import ROOT, MeasurementFailed, call
from benchmarks.report import render
from benchmarks.suite import Suite
from benchmarks.workloads import GSM8K
from verl_ext.core.errors import UserError

SETS = {
    "speed": "steps, generation and start-up beside the peers (the default)",
    "quick": "a few minutes: short steps and generation, no peers",
    "learning": "learning curves beside TRL's",
    "lengths": "the same on answers of varied length, also with partial rollouts",
    "scaling": "long prompts, large batches, long answers, many rows, and the waste of sampling",
}


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    sets = parser.add_mutually_exclusive_group()
    for name, meaning in SETS.items():
        sets.add_argument(f"--{name}", dest="set", action="store_const", const=name, default="speed", help=meaning)
    parser.add_argument("--gsm8k", default=GSM8K, help="a file with the columns `question` and `answer`")
    parser.add_argument("--only", nargs="*", metavar="GLOB", help="measure only these, and keep the other results")
    parser.add_argument(
        "--bfloat16",
        action=argparse.BooleanOptionalAction,
        help="measure in bfloat16 too (default: if the processor has instructions for it, or on a GPU)",
    )
    parser.add_argument("--results", type=Path, help="where results are kept (default: benchmarks/results)")
    return parser.parse_args()


def main() -> int:
    arguments, failed = read_arguments(), []
    results_folder = arguments.results or ROOT / "benchmarks" / "results" / arguments.set
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measurements = getattr(Suite(folder, arguments.gsm8k), arguments.set)()
        if call("machine.has_bfloat16", folder)["found"] if arguments.bfloat16 is None else arguments.bfloat16:
            measurements = in_both(measurements, getattr(Suite(folder, arguments.gsm8k, "bfloat16"), arguments.set)())
        patterns = ["*"] if arguments.only is None else arguments.only
        if unknown := [pattern for pattern in patterns if not fnmatch.filter(measurements, pattern)]:
            raise UserError(f"No measurement matches {unknown[0]}. Choose from: {', '.join(measurements)}.")
        chosen = [name for name in measurements if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]
        results_folder.mkdir(parents=True, exist_ok=True)
        for name in chosen:
            (results_folder / f"{name}.json").unlink(missing_ok=True)
        for number, name in enumerate(chosen, 1):
            print(f"{time.strftime('%X')} Measuring {name} ({number} of {len(chosen)})", file=sys.stderr, flush=True)
            try:
                machine, began = call("machine.describe", folder), psutil.cpu_times()
                figures = measurements[name]()
                machine["stolen"] = stolen_share(began)
                (results_folder / f"{name}.json").write_text(json.dumps({"machine": machine} | figures))
            except MeasurementFailed as error:
                print(error, file=sys.stderr)
                failed.append(name)
    results = {path.stem: json.loads(path.read_text()) for path in sorted(results_folder.glob("*.json"))}
    (results_folder / "table.md").write_text(table := render(results))
    if arguments.set in ("learning", "lengths"):
        plot(results, results_folder / f"{arguments.set}.png")
    print(table)
    if failed:
        print(f"These could not be measured: {' '.join(failed)}. Repeat them with --only.", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(str(error))
