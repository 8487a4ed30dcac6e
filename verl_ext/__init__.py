"""Reproducible DAPO training. The names in `__all__` are the whole public Python surface."""

from verl_ext.core.errors import Interrupted, RunError, SamplingExhausted, UserError
from verl_ext.core.records import RunResult

__all__ = ["Interrupted", "RunError", "RunResult", "SamplingExhausted", "UserError", "train"]


def train(*overrides: str, config_name: str = "dapo") -> RunResult:
    """Do what `python -m recipes.dapo OVERRIDES...` does, and raise a `RunError` where that would exit with one."""
    from verl_ext.cli.exit_status import configure_logging
    from verl_ext.config.loading import load_config
    from verl_ext.run.launch import launch

    configure_logging()
    return launch(*load_config(list(overrides), config_name))
