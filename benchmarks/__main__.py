"""Measure verl-ext beside its peers, and print the table. `make bench` installs what this needs."""

import argparse
import fnmatch
import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import ROOT, MeasurementFailed, call
from benchmarks.report import render
from benchmarks.suite import Suite
from benchmarks.workloads import GSM8K
from verl_ext.core.errors import UserError


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few minutes: short steps and generation, no peers")
    parser.add_argument("--gsm8k", default=GSM8K, help="a file with the columns `question` and `answer`")
    parser.add_argument("--only", nargs="*", metavar="GLOB", help="measure only these, and keep the other results")
    parser.add_argument("--results", type=Path, help="where results are kept (default: benchmarks/results)")
    return parser.parse_args()


def main() -> int:
    arguments, failed = read_arguments(), []
    kept = arguments.results or ROOT / "benchmarks" / "results" / ("quick" if arguments.quick else "full")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measurements = Suite(folder, arguments.gsm8k, arguments.quick).measurements()
        patterns = ["*"] if arguments.only is None else arguments.only
        if unknown := [pattern for pattern in patterns if not fnmatch.filter(measurements, pattern)]:
            raise UserError(f"No measurement matches {unknown[0]}. Choose from: {', '.join(measurements)}.")
        chosen = [name for name in measurements if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]
        kept.mkdir(parents=True, exist_ok=True)
        for name in chosen:
            (kept / f"{name}.json").unlink(missing_ok=True)
        for number, name in enumerate(chosen, 1):
            print(f"{time.strftime('%X')} Measuring {name} ({number} of {len(chosen)})", file=sys.stderr, flush=True)
            try:
                machine = call("machine.describe", folder)
                (kept / f"{name}.json").write_text(json.dumps({"machine": machine} | measurements[name]()))
            except MeasurementFailed as error:
                print(error, file=sys.stderr)
                failed.append(name)
    table = render({path.stem: json.loads(path.read_text()) for path in sorted(kept.glob("*.json"))})
    (kept / "table.md").write_text(table)
    print(table)
    if failed:
        print(f"These could not be measured: {' '.join(failed)}. Repeat them with --only.", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(str(error))
