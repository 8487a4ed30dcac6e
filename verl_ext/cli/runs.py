"""Commands that read run folders: compare, report and export."""

import logging
from pathlib import Path

from verl_ext.checkpoint import names
from verl_ext.checkpoint.manifest import Damaged, verify
from verl_ext.core.errors import UserError
from verl_ext.tracking.compare import compare_runs
from verl_ext.tracking.report import write_report

logger = logging.getLogger(__name__)


def compare(runs: list[Path]) -> int:
    difference = compare_runs(*runs)
    print(difference or "identical")
    return 1 if difference else 0


def report(runs: list[Path], output: Path | None) -> None:
    output = output or (runs[0] if len(runs) == 1 else Path()) / "report.html"
    write_report(runs, output)
    logger.info("Wrote %s", output)


def export(source: Path, output: Path, merge: bool) -> None:
    checkpoint = verified_checkpoint(source)
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output} exists and is not empty. Name a new folder.")
    if merge and not has_adapter(checkpoint):
        raise UserError(f"{checkpoint} has no LoRA adapter, so there is nothing to merge. Leave --merge out.")
    from verl_ext.checkpoint.export import export as write_export

    try:
        write_export(checkpoint, output.absolute(), merge)
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error}") from None
    logger.info("Wrote %s from %s", output, checkpoint)


def verified_checkpoint(source: Path) -> Path:
    """`source` is a checkpoint, or a run folder that stands for its newest."""
    folder = next(iter(names.checkpoints(source).values()), source)
    try:
        return verify(folder).folder
    except Damaged as damage:
        raise UserError(f"{folder} is damaged or no checkpoint: {damage}. Name a global_step_<N> folder.") from None


def has_adapter(checkpoint: Path) -> bool:
    return (checkpoint / names.DESCRIPTION / "adapter_config.json").exists()
