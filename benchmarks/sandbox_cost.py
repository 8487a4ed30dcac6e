"""What the sandbox costs for each program: `python -m benchmarks.sandbox_cost`."""

import argparse
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

from verl_ext.core.errors import UserError
from verl_ext.rewards.code.scorer import score_code
from verl_ext.sandbox import open_sandbox

RESPONSE = "```python\ndef double(x):\n    return 2 * x\n```"
ASSERTS = [f"assert double({number}) == {2 * number}" for number in range(10)]


def processor_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def report(name: str, run: Callable[[], object], repeats: int) -> None:
    times, used_before = [], processor_seconds()
    for _ in range(repeats):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    used = (processor_seconds() - used_before) / repeats
    print(f"{name:<32} {1000 * statistics.median(times):5.0f} ms, with {1000 * used:.0f} ms of processor time")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sandbox_cost", description=__doc__)
    parser.add_argument("--repeats", type=int, default=50)
    parser.add_argument("--url", help="also measure this Sandbox Fusion service")
    arguments = parser.parse_args()
    report("no sandbox: empty program", partial(subprocess.run, [sys.executable, "-S", "-c", ""]), arguments.repeats)
    choices = [{"backend": "bubblewrap"}, {"backend": "landlock"}, *([{"url": arguments.url}] if arguments.url else [])]
    for choice in choices:
        try:
            sandbox = open_sandbox(**choice)
        except UserError as error:
            print(error)
            continue
        report(f"{sandbox.name}: empty program", partial(sandbox.run, ""), arguments.repeats)
        report(f"{sandbox.name}: import numpy", partial(sandbox.run, "import numpy"), arguments.repeats)
        report(f"{sandbox.name}: ten asserts", partial(score_code, RESPONSE, ASSERTS, sandbox), arguments.repeats)


if __name__ == "__main__":
    main()
