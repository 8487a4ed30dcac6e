"""What `train` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class RunResult:
    """Where a run ended, and where its files are.

    >>> RunResult(Path("checkpoints/run"), steps=3, metrics={"step": 3}).metrics["step"]
    3
    """

    run_dir: Path
    steps: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)
    """The last line of `metrics.jsonl`."""
    model_dir: Path | None = None
    """The folder of the final model, which `from_pretrained` can load."""
    history: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """Every line of `metrics.jsonl`."""
    best_checkpoint: Path | None = None
    """The checkpoint that did best by `trainer.keep_best_metric`."""
