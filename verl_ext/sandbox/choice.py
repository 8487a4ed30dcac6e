"""Finding a sandbox that works on this machine."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Literal

from verl_ext.core.errors import UserError
from verl_ext.sandbox.base import Limits, Sandbox, SandboxError

Backend = Literal["auto", "bubblewrap", "landlock"]
_ADVICE = (
    "Install the packages bubblewrap and libseccomp2 (or libseccomp), and allow user namespaces. Without those "
    "namespaces, Linux 5.13 or later with Landlock will do. Or give a service in reward.sandbox_fusion.url."
)


def open_sandbox(
    limits: Limits | None = None, *, backend: Backend = "auto", packages: Sequence[str] = (), url: str | None = None
) -> Sandbox:
    """Return the Sandbox Fusion service at `url`, or else a local sandbox in which a trial program has run.

    `packages` names installed distributions that local programs may import, besides the usual numerical ones.
    Raises `UserError` if no local sandbox works. A program is never run without one.
    """
    limits = limits or Limits()
    if url:
        from verl_ext.sandbox.fusion import SandboxFusion

        return SandboxFusion(url, limits)
    if sys.platform != "linux":
        raise UserError("Only Linux has a local sandbox for the model's code. Set reward.sandbox_fusion.url.")
    return _local_sandbox(limits, backend, tuple(packages))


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
