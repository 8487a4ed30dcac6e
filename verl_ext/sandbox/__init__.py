"""Runs Python that a model wrote, under limits, with no access to the user's files, variables or network.

| Module              | Job                                                                    |
|---------------------|------------------------------------------------------------------------|
| `base`              | The types: `Sandbox`, its `Limits`, and a `ProgramResult`              |
| `choice`            | `open_sandbox`, which finds a backend that works here                  |
| `local`             | The two local backends, bubblewrap and Landlock                        |
| `supervisor`        | The process that confines one local program and holds it to the limits |
| `seccomp`, `files`  | The system calls that a local program may make, and what it may read   |
| `fusion`            | The client of a Sandbox Fusion service                                 |
| `timeouts`          | Whether the clock has stopped a program, which makes a run inexact     |
"""

from verl_ext.sandbox.base import Limits, ProgramResult, Sandbox, SandboxError
from verl_ext.sandbox.choice import open_sandbox

__all__ = ["Limits", "ProgramResult", "Sandbox", "SandboxError", "open_sandbox"]
