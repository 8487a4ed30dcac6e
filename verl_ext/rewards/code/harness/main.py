"""Runs a test against a program that is in another process, and prints the job's `proof` if it passes.

The program's process is forked before the job is read from standard input, so the test is never in its memory. It has
no way to that input or to the output, and may not look into the test's process.
"""

from __future__ import annotations

import builtins
import ctypes
import json
import math
import os
import struct
import sys

from verl_ext.rewards.code.harness.peer import OPERATIONS, Peer

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

CANDIDATE = "__candidate__"
"""The name under which a test finds the function under test."""
TOLERANCE, RELATIVE_TOLERANCE = 1e-6, 1e-9
"""How far a decimal number may be from an expected output."""
_PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS, _CAPABILITY_VERSION_3 = 4, 38, 0x20080522
_SIGKILL = 9


def main() -> None:
    _close_to_inspection()
    if hasattr(sys, "set_int_max_str_digits"):  # large integers travel as text
        sys.set_int_max_str_digits(0)
    to_program, to_test = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        try:
            _discard(0, 1, 2)
            os.close(to_program[1])
            os.close(to_test[0])
            program = _Program()
            operations = {**OPERATIONS, "load": program.load, "look_up": program.look_up, "find": program.find}
            Peer(to_program[0], to_test[1], operations).answer_questions()
        finally:
            os._exit(1)
    os.close(to_program[0])
    os.close(to_test[1])
    # The program can write to the working folder, so nothing may be imported from there.
    sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != os.path.realpath(".")]
    job = json.loads(sys.stdin.buffer.read())
    output = os.dup(1)
    _discard(1)
    try:
        _run_test(job, Peer(to_test[0], to_program[1], _operations_on_tests()))
    finally:
        os.kill(pid, _SIGKILL)
    os.write(output, job["proof"].encode())
    os._exit(0)


def _close_to_inspection() -> None:
    """Close this process's memory and files in /proc, and drop root's right to read them all the same."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        libc.capset(struct.pack("=Ii", _CAPABILITY_VERSION_3, 0), bytes(24))
        libc.prctl(_PR_SET_DUMPABLE, *map(ctypes.c_ulong, (0, 0, 0, 0)))


def _discard(*descriptors: int) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        os.dup2(nothing, descriptor)
    os.close(nothing)


def _new_module(name: str) -> dict[str, Any]:
    module = sys.modules[name] = type(sys)(name)
    return vars(module)


class _Program:
    """The model's code, in its own process. It is loaded as a module, so `if __name__ == "__main__"` is skipped."""

    def __init__(self) -> None:
        self._names = _new_module("solution")
        self._prelude: dict[str, Any] = {}

    def load(self, prelude: str, source: str) -> None:
        exec(prelude, self._prelude)
        self._names.update(self._prelude)
        exec(compile(source, "solution.py", "exec", dont_inherit=True), self._names)

    def look_up(self, names: list[str]) -> dict[str, Any]:
        return {name: self._names[name] for name in names if name in self._names}

    def find(self, entry_point: str) -> Any:
        """Return the function under test: by its name, as a method of `Solution`, or else the last one."""
        if not entry_point:
            functions = [value for value in self._names.values() if callable(value)]
            return [value for value in functions if getattr(value, "__module__", None) == "solution"][-1]
        if self._names.get(entry_point) is not self._prelude.get(entry_point):
            return self._names[entry_point]
        return getattr(self._names["Solution"](), entry_point)


def _operations_on_tests() -> dict[str, Any]:
    """Return what the program may do with the objects that a test hands it. None of it leads to the test's code."""

    def on_public_attributes(function: Any) -> Any:
        def guarded(target: Any, name: str, *value: Any) -> Any:
            if type(target).__module__ != "__main__" or name.startswith("_"):
                raise AttributeError(name)
            return function(target, name, *value)

        return guarded

    return {**OPERATIONS, "getattr": on_public_attributes(getattr), "setattr": on_public_attributes(setattr)}


class _WithVariables(dict):
    """The test's builtins, and behind them the program's variables, read anew since a call may rebind them."""

    def __init__(self, program: Peer, variables: list[str]) -> None:
        super().__init__(vars(builtins))
        self._program, self._variables = program, variables

    def __missing__(self, name: str) -> Any:
        if name not in self._variables:
            raise KeyError(name)
        return self._program.ask("look_up", [name])[name]


def _run_test(job: dict[str, Any], program: Peer) -> None:
    """Raise unless the program passes."""
    program.ask("load", job["prelude"], job["program"])
    names = _new_module("__main__")
    found = program.ask("look_up", list(job["names"]))
    defined = [name for name in job["names"] if name in found]  # only what was asked for
    names.update({name: found[name] for name in defined if callable(found[name])})
    names["__builtins__"] = _WithVariables(program, [name for name in defined if name not in names])
    if job["entry_point"] is not None:
        names[CANDIDATE] = names[job["entry_point"]] = program.ask("find", job["entry_point"])
    readings = None  # the ways to read the outputs that fit every call so far
    for arguments, right_results in job["calls"]:
        result = json.loads(json.dumps(names[CANDIDATE](*arguments)))  # tuples become lists, as in the truth
        if not (readings := [n for n in readings or range(len(right_results)) if _same(result, right_results[n])]):
            raise AssertionError("a call returned another result")
    try:
        exec(compile(job["test"], "test.py", "exec", dont_inherit=True, optimize=0), names)
    except SystemExit as end:  # as from `unittest.main()`. The program cannot raise it here.
        if end.code:
            raise


def _same(result: Any, expected: Any) -> bool:
    if isinstance(expected, float) and isinstance(result, (int, float)):
        return math.isclose(result, expected, rel_tol=RELATIVE_TOLERANCE, abs_tol=TOLERANCE)
    if isinstance(expected, list) and isinstance(result, list):
        return len(result) == len(expected) and all(map(_same, result, expected))
    return result == expected
