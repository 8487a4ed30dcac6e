"""Where a run would start and on what, found without changing anything. A dry run stops here."""

import secrets
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from verl_ext.checkpoint import run_folder
from verl_ext.checkpoint.manifest import Checkpoint
from verl_ext.checkpoint.space import space_warning
from verl_ext.config.plan import Plan, make_plan
from verl_ext.core.errors import UserError
from verl_ext.models.config import KEY, is_idle
from verl_ext.models.preflight import check_models
from verl_ext.run.identity import Settings, run_settings, upgraded
from verl_ext.run.inputs import Inputs

_DATE = "data.chat_template_date"


@dataclass
class Outset:
    plan: Plan
    """With the seed and the date that the run keeps."""
    inputs: Inputs
    model: Any
    start: Checkpoint | None
    settings: Settings
    notes: list[str] = field(default_factory=list)
    warnings: list[tuple[str, str]] = field(default_factory=list)
    refusal: UserError | None = None

    def describe(self) -> str:
        if self.refusal:
            return "refused"
        return f"goes on from step {self.start.state.step} ({self.start.folder})" if self.start else "from step 0"

    def warn(self, key: str, message: str) -> None:
        self.warnings.append((key, message))


def find_outset(plan: Plan) -> Outset:
    warnings: list[tuple[str, str]] = []
    outset = _from(run_folder.find_start(plan, lambda *warning: warnings.append(warning)), plan)
    if outset.refusal and plan.config.trainer.overwrite and run_folder.is_requeued(plan):
        outset = _from(run_folder.named_start(plan), plan)  # other settings make it another run, and not a requeue
    outset.warnings[:0] = warnings
    return outset


def _from(start: Checkpoint | None, given: Plan) -> Outset:
    earlier = run_folder.recorded(given.run_dir) if given.config.trainer.resume_mode != "disable" else {}
    if start:
        earlier = {"format": start.format, "seed": start.state.seed, "settings": start.state.settings}
    plan = _settled(given, earlier)
    inputs = Inputs.read(plan)
    model = check_models(plan, inputs.data.tokenizer)
    outset = Outset(plan, inputs, model, start, run_settings(plan, inputs), list(inputs.data.notes))
    if "strftime_now" in str(inputs.data.tokenizer.chat_template) and not given.config.data.chat_template_date:
        day = plan.config.data.chat_template_date
        outset.notes.append(f"The chat template prints the date. To repeat this run on another day, set {_DATE}={day}.")
    if idle := [name for name in plan.config.model.override_config if is_idle(name)]:
        outset.notes.append(f"Without effect in {KEY}: {', '.join(idle)}.")
    outset.warnings += [(warning, warning) for warning in inputs.data.warnings]
    total = plan.total_steps(len(inputs.data.train))
    if warning := space_warning(plan, model, total and max(total - (start.state.step if start else 0), 0)):
        outset.warn(f"disk_space_{start.state.step if start else 0}", warning)
    try:
        _compare(outset, earlier)
    except UserError as refusal:
        outset.refusal = refusal
    return outset


def _settled(plan: Plan, earlier: dict[str, Any]) -> Plan:
    """An unset seed or date is chosen once, when the run begins."""
    config, seed = plan.config, 0
    if config.trainer.deterministic is False:
        seed = earlier.get("seed", secrets.randbits(31))
    began = date.fromisoformat(earlier.get("settings", {}).get(_DATE) or date.today().isoformat())
    data = config.data.model_copy(update={"chat_template_date": config.data.chat_template_date or began})
    return make_plan(config.model_copy(update={"data": data}), plan.gpus_per_node, seed)


def _compare(outset: Outset, earlier: dict[str, Any]) -> None:
    plan, before = outset.plan, earlier.get("settings", {})
    if before and earlier.get("format", 1) == 1:
        outset.notes.append(
            "An earlier release began this run. The default scorer and the reading of some data files have been "
            "corrected since, so rewards and prompts may differ from here on."
        )
        before = upgraded(before, outset.settings, plan, outset.inputs, outset.start)
    changed = run_folder.differences(before, outset.settings)
    if outset.start:
        run_folder.require_allowed(plan, changed)
        for change in changed.values():
            outset.warn(change, f"Changed on resume, as trainer.allow_changes permits: {change}")
    run_folder.require_claim(plan, outset.start, bool(before) and not changed, outset.warn)
