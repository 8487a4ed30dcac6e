"""Scoring a response by running its program in the sandbox."""

import hashlib
import json
import marshal
import math
import re
import sys
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from verl_ext.compat.verl.scorers import CODE_CASES, CODE_SOURCES
from verl_ext.core.errors import UserError
from verl_ext.core.task import Task
from verl_ext.rewards.answers.thinking import without_thinking
from verl_ext.rewards.code.blocks import last_code_block
from verl_ext.rewards.code.cases import CallCase, Case, StdinCase, read_cases
from verl_ext.rewards.code.harness import main, mirror, peer, values
from verl_ext.rewards.code.python_tests import TestScript
from verl_ext.sandbox import ProgramResult, Sandbox

_DECIMAL = re.compile(r"[-+]?\d*\.\d+(?:[eE][-+]?\d+)?")
"""A number with a point, such as `0.50` or `1.5e-3`."""
_PRELUDE_MODULES = "bisect, collections, copy, functools, heapq, itertools, math, operator, re, string, sys"
_CALL_PRELUDE = (
    "".join(
        f"from {module} import *\n"
        for module in ("bisect", "collections", "copy", "functools", "heapq", "itertools", "math", "string", "typing")
    )
    + f"import {_PRELUDE_MODULES}\nfrom builtins import pow\n"
)
"""As on LeetCode and in verl, a function that is called by `fn_name` may use `List` or `Counter` without an import."""


def cases_of(task: Task) -> list[Case]:
    """Return the cases by which a task is scored, or raise `UserError`."""
    asked = [message["content"] for message in task.messages if message["role"] == "user"]
    prompt = asked[-1] if asked and isinstance(asked[-1], str) else ""
    return _cases(task.data_source, task.ground_truth, task.row | task.extra_info, prompt)


def score_task(sandbox: Sandbox, task: Task, response: str) -> dict[str, Any]:
    return _score(sandbox, cases_of(task), response, pays_share=task.data_source in CODE_SOURCES)


def score_code(
    response: str,
    truth: Any,
    sandbox: Sandbox,
    *,
    data_source: str = "code",
    extra_info: dict[str, Any] | None = None,
    prompt: str = "",
) -> dict[str, Any]:
    """Score a response as the built-in scorer does. `extra_info` holds the row's other columns, such as `entry_point`.

    The result has `score`, `acc`, and whether the program `timed_out`.
    """
    cases = _cases(data_source, truth, extra_info or {}, prompt)
    return _score(sandbox, cases, without_thinking(response), pays_share=data_source in CODE_SOURCES)


def require_modules(sandbox: Sandbox, cases: list[Case]) -> None:
    """Refuse tests that import what the sandbox lacks, since every program would fail them."""
    for module in sorted({module for case in cases if isinstance(case, TestScript) for module in case.modules}):
        if not _has_module(sandbox, module):  # type: ignore[arg-type]
            raise UserError(
                f"The test imports {module}, which {sandbox.name} does not have. Install it, and list it in "
                "reward.sandbox.packages. A test gets the program's names without an import."
            )


@lru_cache(maxsize=256)
def _has_module(sandbox: Sandbox, module: str) -> bool:
    return (
        "missing"
        not in sandbox.run(f"import importlib.util as u\nprint(u.find_spec({module!r}) and 1 or 'missing')").stdout
    )


def share_passed(response: str, truth: Any, sandbox: Sandbox) -> float:
    """Return the share of all the cases that the response passes."""
    return _score(sandbox, read_cases(truth, {}, prompt="", separately=True), response, pays_share=True)["score"]


def _cases(source: str, truth: Any, columns: dict[str, Any], prompt: str) -> list[Case]:
    if source in CODE_SOURCES:
        return read_cases(truth, columns, prompt, separately=True)[:CODE_CASES]
    return read_cases(truth, columns, prompt, separately=False)


def _score(sandbox: Sandbox, cases: list[Case], response: str, pays_share: bool) -> dict[str, Any]:
    """The score is the share of the cases that pass, or else all or nothing."""
    passed, timed_out = 0, False
    require_modules(sandbox, cases)
    if program := last_code_block(response):
        for case in cases:
            is_right, result = _run(sandbox, program, case)
            passed += is_right
            # The cases after a timeout count as failed. An endless loop would otherwise outlast `reward.timeout_s`.
            timed_out = result.exceeded == "time"
            if timed_out or not (is_right or pays_share):
                break
    all_passed = passed == len(cases)
    score = passed / len(cases) if pays_share else float(all_passed)
    return {"score": score, "acc": all_passed, "timed_out": timed_out}


def _run(sandbox: Sandbox, program: str, case: Case) -> tuple[bool, ProgramResult]:
    if isinstance(case, StdinCase):
        result = sandbox.run(program, case.stdin)
        return result.succeeded and _same_output(result.stdout, case.expected), result
    job = _harness_job(program, case)
    # The harness prints this if the test passes. The program cannot, since it never sees the test.
    job["proof"] = hashlib.sha256(json.dumps(job).encode()).hexdigest()
    result = sandbox.run(_harness_source(), json.dumps(job))
    return result.succeeded and job["proof"] in result.stdout, result


def _harness_job(program: str, case: CallCase | TestScript) -> dict[str, Any]:
    job = {"program": program, "prelude": "", "test": "", "names": [], "calls": []}
    if isinstance(case, CallCase):
        return job | {"prelude": _CALL_PRELUDE, "entry_point": case.function, "calls": case.calls}
    return job | {"test": case.source, "names": case.names, "entry_point": case.entry_point}


@cache
def _harness_source() -> str:
    """Return the harness as one script, since the sandbox cannot import this package.

    Each module is there as text, and also compiled, which saves time if the sandbox has the same Python.
    """
    sources = {module.__name__: Path(str(module.__file__)).read_text() for module in (values, mirror, peer, main)}
    modules = [(name, text, marshal.dumps(compile(text, name, "exec"))) for name, text in sources.items()]
    return (
        "import marshal, sys\n"
        f"for name, text, compiled in {modules!r}:\n"
        "    module = sys.modules[name] = type(sys)(name)\n"
        f"    exec(marshal.loads(compiled) if sys.version == {sys.version!r} else text, vars(module))\n"
        "module.main()\n"
    )


def _same_output(printed: str, expected: str) -> bool:
    """Compare line by line and word by word, so that spacing and blank lines do not matter."""
    words, right_words = _words(printed), _words(expected)
    return len(words) == len(right_words) and all(map(_same_word, words, right_words))


def _words(text: str) -> list[str]:
    """Return the words, with a line break after those of each line."""
    return [word for line in text.splitlines() if line.strip() for word in (*line.split(), "\n")]


def _same_word(printed: str, expected: str) -> bool:
    if printed == expected or not _DECIMAL.fullmatch(expected):
        return printed == expected
    # Judges print many decimals where they allow a relative error. An amount such as 123456.70 is meant exactly.
    relative = main.TOLERANCE if len(expected.partition(".")[2]) >= 6 else main.RELATIVE_TOLERANCE
    try:
        return math.isclose(float(printed), float(expected), rel_tol=relative, abs_tol=main.TOLERANCE)
    except ValueError:
        return False
