"""The results as Markdown. A figure that was not measured is left out, and never counts as met."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from statistics import median
from typing import Any

from benchmarks.workloads import TARGET_ACCURACY

Results = dict[str, dict[str, Any]]
Row = tuple[str, ...]
_STEPS = {
    "short": ("Short: step time", 6, 10),
    "long_answers": ("Long answers: step time", 2.5, 4),
    "long_prompts": ("Long prompts: step time", 6, 10),
}
_FLAT = 1.1


def render(results: Results) -> str:
    if not results:
        return "Nothing has been measured.\n"
    machines = [result["machine"] for result in results.values()]
    peers = {name: version for result in results.values() for name, version in result.get("version", {}).items()}
    versions = machines[-1]["versions"] | peers
    peaks = sorted(machine["peak_flops"] / 1e9 for machine in machines)
    sections = [
        f"{machines[-1]['hardware']}. Matrix products peaked at {peaks[0]:.0f} to {peaks[-1]:.0f} GFLOP/s.\n"
        + ", ".join(f"{name} {version}" for name, version in versions.items())
        + ".",
        _table(("Measure", "verl-ext", "Peer", "Ratio", "Must", "Aim", "Meets"), _beside_peers(results)),
        _table(("Check", "Measured", "Limit", "Met"), _checks(results)),
        _table(("Step", "Generation", "Update", "The rest", "Mean answer (TRL's)"), _parts(results)),
        _table(
            ("Slots", "Keep rate", "Time against rounds", "Worst step", "Tokens past the cursor", "Worst step"),
            _simulation(results),
        ),
        *(modelled_tables(results["ours.gpu_model"]) if "ours.gpu_model" in results else ()),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def modelled_tables(model: dict[str, Any]) -> list[str]:
    forms = "{billions:.1f}B on {gpus} GPUs", "{split}", "{median:,}", "{busy:.1%}", "{repeated:.1%}"
    balance = (tuple(form.format(**row) for form in forms) for row in model["balance"])
    phases = ((f"`{name}`", *(f"{own:,.1f} s" for own in row.values())) for name, row in model["phases"].items())
    return [
        _table(("Modelled, not measured", "Sequence ranks", "Median answer", "Busy share", "Tokens repeated"), balance),
        _table(("Modelled, not measured", "Generation", "Old log-probs", "Update", "Weight sync"), phases),
    ]


def _table(header: Row, rows: Iterator[Row]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines]) if lines else ""


def _later(values: list[float]) -> float:
    return median(values[1:])


def _against(
    label: str,
    sides: tuple[dict | None, dict | None],
    peer: str,
    figure: Callable[[Any], float],
    unit: str,
    goals: tuple[float, float],
) -> Iterator[Row]:
    """The ratio is above 1 where we are ahead."""
    ours, theirs = (side and figure(side) for side in sides)
    shown = f"{goals[0]:g}×", f"{goals[1]:g}×"
    if ours and theirs:
        ratio = ours / theirs if unit.endswith("/s") else theirs / ours
        yield label, f"{ours:.1f} {unit}", f"{peer} {theirs:.1f} {unit}", f"{ratio:.2f}×", *shown, _meets(ratio, *goals)
    elif ours:
        yield label, f"{ours:.1f} {unit}", "not measured", "", *shown, ""


def _meets(value: float, must: float, aim: float) -> str:
    return "the aim" if value >= aim else "the must" if value >= must else "**neither**"


def _beside_peers(results: Results) -> Iterator[Row]:
    def sides(name: str, peer: str = "trl") -> tuple[dict | None, dict | None]:
        return results.get(f"ours.{name}"), results.get(f"{peer}.{name}")

    for name, (label, *goals) in _STEPS.items():
        yield from _against(label, sides(name), "TRL", lambda result: _later(result["step_s"]), "s", goals)
    starts = [{name: r for name, r in results.items() if name.startswith(f"{side}.target")} for side in ("ours", "trl")]
    label = f"Launch to {TARGET_ACCURACY:.0%} held out, median of {min(map(len, starts))} seeds"
    yield from _against(label, starts, "TRL", lambda runs: median(r["seconds"] for r in runs.values()), "s", (3, 6))
    generation = sides("generation", "vllm")
    yield from _against("Generation", generation, "vLLM", lambda r: _later(r["tokens_per_s"]), "tokens/s", (2, 3))
    if run := results.get("ours.long_answers"):
        rate = _later([flop / seconds for flop, seconds in zip(run["useful_flop"], run["update_s"], strict=True)])
        peak = median(result["machine"]["peak_flops"] for result in results.values())
        figures = f"{rate / 1e9:.0f} GFLOP/s", f"peak {peak / 1e9:.0f} GFLOP/s", f"{rate / peak:.0%}"
        yield "Long answers: useful work of the update", *figures, "60%", "80%", _meets(rate / peak, 0.6, 0.8)
    memory = sides("long_answers")
    yield from _against("Long answers: peak memory", memory, "TRL", lambda r: r["peak_bytes"] / 1e9, "GB", (1, 2))


def _under(label: str, value: float, limit: float, form: str) -> Row:
    return label, form.format(value), form.format(limit), "yes" if value <= limit else "**no**"


def _checks(results: Results) -> Iterator[Row]:
    with suppress(KeyError):
        run = results["ours.short"]
        share = _later([1 - work / step for work, step in zip(run["work_s"], run["step_s"], strict=True)])
        yield _under("Share of a short step outside engine, reward and update", share, 0.1, "{:.1%}")
        yield _under("Launch to first token", run["first_token_s"], 45, "{:.0f} s")
    with suppress(KeyError):
        yield _under("`--help`", results["ours.commands"]["help_s"], 2, "{:.1f} s")
        yield _under("A config error", results["ours.commands"]["error_s"], 2, "{:.1f} s")
    with suppress(KeyError):
        small, large = results["ours.batch.8"], results["ours.batch.80"]
        yield _under("Ten times the batch: time", _later(large["step_s"]) / _later(small["step_s"]), 11, "{:.1f}×")
        growth = large["learner_bytes"] / small["learner_bytes"]
        yield _under("Ten times the batch: the learner's memory", growth, _FLAT, "{:.2f}×")
        growth = large["learner_bytes"] / results["ours.batch.24"]["learner_bytes"]
        yield _under("From three to ten times the batch: the learner's memory", growth, _FLAT, "{:.2f}×")
    with suppress(KeyError):
        packed, plain = results["ours.4096.packed"], results["ours.4096.plain"]
        label = "4,096-token answers, packed against plain"
        yield _under(f"{label}: time", _later(packed["step_s"]) / _later(plain["step_s"]), 1, "{:.2f}×")
        yield _under(f"{label}: memory", packed["bytes"] / plain["bytes"], 1, "{:.2f}×")
    with suppress(KeyError):
        seconds, resident = results["ours.queue"]["batch_s"], results["ours.queue"]["driver_bytes"]
        yield _under("512 × 16 × 2,048 tokens through buffer and queue, slowest batch", max(seconds), 15, "{:.1f} s")
        yield _under(f"The driver's memory after {len(seconds)} such", resident[-1] / resident[0], _FLAT, "{:.2f}×")
    with suppress(KeyError):
        gigabytes = results["ours.million_rows"]["driver_bytes"] / 1e9
        yield _under("A million rows of parquet: the driver's peak memory", gigabytes, 1, "{:.2f} GB")
    with suppress(KeyError):
        rows = results["ours.sampling"]["rows"]
        yield _under("Simulated sampling: worst time against rounds", max(r["worst_time"] for r in rows), 1, "{:.2f}×")
        wasted = max(row["worst_waste"] for row in rows if row["slots"] == "scarce")
        yield _under("Simulated sampling: most tokens past the cursor, scarce slots", wasted, 0.1, "{:.1%}")
    for name, run in results.items():
        if name.startswith("ours.counts."):
            label, exact = f"Real sampling, keep rate {name.rpartition('.')[2]}%", run["examined"] == run["expected"]
            yield f"{label}: prompts examined", str(run["examined"]), str(run["expected"]), "yes" if exact else "**no**"
            yield _under(f"{label}: tokens past the cursor", run["wasted"] / run["generated"], 0.1, "{:.1%}")


def _parts(results: Results) -> Iterator[Row]:
    for name, (label, *_) in _STEPS.items():
        if run := results.get(f"ours.{name}"):
            rest = [
                step - a - b for step, a, b in zip(run["step_s"], run["generation_s"], run["update_s"], strict=True)
            ]
            seconds = (f"{_later(part):.1f} s" for part in (run["generation_s"], run["update_s"], rest))
            peer = results.get(f"trl.{name}")
            theirs = f" ({_later(peer['response_length']):.0f})" if peer else ""
            yield label.partition(":")[0], *seconds, f"{_later(run['response_length']):.0f} tokens{theirs}"


def _simulation(results: Results) -> Iterator[Row]:
    for row in results.get("ours.sampling", {}).get("rows", ()):
        times, wasted = (row["time"], row["worst_time"]), (row["waste"], row["worst_waste"])
        yield row["slots"], f"{row['keep_rate']:.0%}", *map("{:.2f}".format, times), *map("{:.1%}".format, wasted)
