"""The ways in which a run ends early, each with its exit status."""


class RunError(Exception):
    """A failure whose message says everything, so it is shown without a traceback."""

    exit_status = 1


class UserError(RunError):
    """Bad config or input. The message names the cause and the fix."""

    exit_status = 2


class SamplingExhausted(RunError):
    """A step reached the sampling cap with its batch unfilled."""

    exit_status = 3


class RewardFailures(RunError):
    """Scoring failed for most of a step's answers."""


class WorkerLost(RunError):
    """A worker that holds state died or stalled; the job can go on from its last checkpoint."""


class Interrupted(RunError):
    """A signal asked the run to stop."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number
