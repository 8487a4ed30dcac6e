"""What every sandbox offers."""

from dataclasses import dataclass
from typing import Literal, Protocol

MIB = 2**20
Limit = Literal["time", "memory", "output"]


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one program may use.

    >>> Limits(timeout_s=2).max_processes
    64
    """

    timeout_s: float = 10.0
    """How long it may run. Time spent waiting for a core is not counted, up to twice as much again."""
    memory_limit_mb: int = 1024
    """The address space of each process, and the memory of all together."""
    max_processes: int = 64
    """How many processes and threads it may start, in all."""
    max_output_mb: int = 16
    """The size of its standard output, that of its standard error, and that of its files together."""


@dataclass(frozen=True)
class ProgramResult:
    """How a program ended, and what it printed.

    >>> ProgramResult("4\\n", "", exit_status=0).succeeded
    True
    """

    stdout: str
    stderr: str
    exit_status: int | None
    """Negative if a signal ended it, and None if it was stopped at a limit."""
    exceeded: Limit | None = None
    """The limit at which it was stopped. An allocation or a fork that is refused raises in the program instead."""

    @property
    def succeeded(self) -> bool:
        return self.exit_status == 0


class SandboxError(Exception):
    """The sandbox itself failed, so nothing is known about the program."""


class Sandbox(Protocol):
    """Runs programs. Each starts afresh, and leaves nothing behind. Several threads may share one sandbox.

    open_sandbox(Limits(timeout_s=5)).run("print(int(input()) + 1)", stdin="41").stdout
    """

    name: str

    def run(self, code: str, stdin: str = "") -> ProgramResult:
        """Run Python source as a script, and wait for its end. Nothing that the program does raises here."""


def encoded(text: str) -> bytes:
    """Encode text that may hold a lone surrogate, as a model's output can."""
    return text.encode(errors="replace")
