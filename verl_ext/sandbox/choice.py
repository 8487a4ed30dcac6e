"""Finding a sandbox that works on this machine."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from verl_ext.core.errors import UserError
from verl_ext.sandbox.base import Limits, Sandbox, SandboxError

Backend = Literal["auto", "bubblewrap", "landlock"]
_ADVICE = (
    "Install the packages bubblewrap and libseccomp2 (or libseccomp), and allow user namespaces. Without those "
    "namespaces, Linux 5.13 or later with Landlock will do. Or give a service in reward.sandbox_fusion.url."
)


@dataclass(frozen=True, kw_only=True)
class SandboxChoice:
    """Which sandbox to open: the Sandbox Fusion service at `url`, or else a local one."""

    limits: Limits = field(default_factory=Limits)
    backend: Backend = "auto"
    packages: tuple[str, ...] = ()
    url: str | None = None

    def open(self) -> Sandbox:
        if self.url:
            from verl_ext.sandbox.fusion import SandboxFusion

            return SandboxFusion(self.url, self.limits)
        if sys.platform != "linux":
            raise UserError("Only Linux has a local sandbox for the model's code. Set reward.sandbox_fusion.url.")
        return _local_sandbox(self.limits, self.backend, self.packages)


_defaults: dict[ExitStack, SandboxChoice] = {}
"""The choices of the open `use_by_default` blocks. The newest applies."""


def default_sandbox() -> SandboxChoice:
    return next(reversed(_defaults.values()), SandboxChoice())


def use_by_default(choice: SandboxChoice) -> ExitStack:
    """Have `open_sandbox` follow a run's settings, until the result is closed. A helper process need not close it."""
    block = ExitStack()
    _defaults[block] = choice
    block.callback(_defaults.pop, block)
    return block


def open_sandbox(
    limits: Limits | None = None,
    *,
    backend: Backend | None = None,
    packages: Sequence[str] | None = None,
    url: str | None = None,
) -> Sandbox:
    """Return the Sandbox Fusion service at `url`, or else a local sandbox in which a trial program has run.

    `packages` names installed distributions that local programs may import, besides the usual numerical ones. In a
    run's rewards and tools, what is not given comes from `reward.sandbox` and `reward.sandbox_fusion.url`.
    Raises `UserError` if no local sandbox works. A program is never run without one.
    """
    default = default_sandbox()
    return SandboxChoice(
        limits=limits or default.limits,
        backend=backend or default.backend,
        packages=default.packages if packages is None else tuple(packages),
        url=url or (None if backend else default.url),  # To name a backend is to ask for a local sandbox.
    ).open()


def require_working(sandbox: Sandbox) -> None:
    """Raise `SandboxError` unless a program in this sandbox can read its input and print."""
    result = sandbox.run("print(int(input()) + 1)", stdin="41\n")
    if result.stdout.strip() != "42":
        cause = f"exceeded the limit on {result.exceeded}" if result.exceeded else f"failed: {result.stderr[-300:]}"
        raise SandboxError(f"a trial program {cause.strip()}")


@cache
def _local_sandbox(limits: Limits, backend: Backend, packages: tuple[str, ...]) -> Sandbox:
    from verl_ext.sandbox.local import Bubblewrap, Landlock

    if not (kinds := [kind for kind in (Bubblewrap, Landlock) if backend in ("auto", kind.name)]):
        raise UserError(f"There is no sandbox '{backend}'. Choose auto, bubblewrap or landlock.")
    reasons = []
    for kind in kinds:
        try:
            require_working(sandbox := kind(limits, packages))
            return sandbox
        except (SandboxError, OSError) as error:
            reasons.append(f"  {kind.name}: {error}")
    raise UserError("\n".join(["The model's code needs a sandbox, and none works here.", *reasons, _ADVICE]))
