"""Choosing the dumped answers that the report shows: all of them, or an even sample if they exceed its size budget."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from verl_ext.checkpoint.names import ROLLOUTS, VALIDATION
from verl_ext.tracking import history
from verl_ext.tracking.history import Row, is_finite
from verl_ext.tracking.report_images import describe_images, image_sizes
from verl_ext.tracking.report_values import evenly_spaced, short_number, short_text

PROMPTS_WANTED = {ROLLOUTS: 8, VALIDATION: 64}
"""Steps are left out until each remaining step has room for this many prompts, or only `MIN_STEPS` remain."""
MIN_STEPS = {ROLLOUTS: 24, VALIDATION: 6}

# These limits apply only if the dumps exceed the budget.
MAX_ANSWERS = 16
MAX_CHARACTERS = 4000
MAX_EXTRA_CHARACTERS = 200
MIN_TURN_CHARACTERS = 400


def describe_dumps(folder: Path, budget: int) -> Row:
    """Return the groups in a dump folder, in about `budget` characters, and a note on what was left out.

    The thumbnails of their images may take as many characters again.
    """
    image_budget = budget
    sizes_of_images: dict[str, str] = {}
    paths = history.dump_files(folder)
    sizes = {}
    for step, path in paths.items():
        with suppress(FileNotFoundError):  # a resume may delete the file at any moment
            sizes[step] = path.stat().st_size
    # The length to which each text is cut. None means that everything fits, so nothing is cut or left out.
    limit = None if sum(sizes.values()) <= budget else MAX_CHARACTERS

    def groups_at(step: int) -> Iterator[Row]:
        for _, of_draw in groupby(history.read_rows(paths[step]), key=lambda line: line.get("draw")):
            lines = list(of_draw)
            sizes_of_images.update(image_sizes(lines))
            yield _group(step, lines, limit)

    steps = list(sizes)
    if limit and len(steps) > MIN_STEPS[folder.name]:
        # Estimate from three steps how much room one takes.
        sample_sizes = [
            _size(list(islice(groups_at(step), PROMPTS_WANTED[folder.name]))) for step in evenly_spaced(steps, 3)
        ]
        steps_that_fit = budget * len(sample_sizes) // sum(sample_sizes)
        steps = list(evenly_spaced(steps, max(MIN_STEPS[folder.name], steps_that_fit)))

    groups: list[Row] = []
    is_cut = False
    # Take the small steps first, so that the large ones get the room that those leave.
    for done, step in enumerate(sorted(steps, key=sizes.__getitem__)):
        left_for_others = budget - budget // (len(steps) - done)
        # Take the first draws of each file. That shows the same validation prompts at every step, and reads little.
        unread = groups_at(step)
        for group in unread:
            groups.append(group)
            budget -= _size(group)
            if limit and budget <= left_for_others:
                break
        if next(unread, None) is not None:
            is_cut = True

    selection = []
    if len(steps) < len(sizes):
        selection.append(f"{len(steps):,} evenly spaced steps of {len(sizes):,}")
    if is_cut:
        selection.append("the first prompts of each step")
    note = f"A sample: {', and '.join(selection)}. The rest is in {folder.name}/." if selection else ""
    groups.sort(key=lambda group: group["step"])
    if not sizes_of_images:
        return {"groups": groups, "note": note}
    images, images_note = describe_images(folder.parent, groups, sizes_of_images, image_budget)
    return {"groups": groups, "note": f"{note} {images_note}".strip(), "images": images}


def _size(value: Any) -> int:
    """Return the number of characters that a value takes in the report."""
    return len(json.dumps(value, separators=(",", ":"), ensure_ascii=False))


def _group(step: int, lines: list[Row], limit: int | None) -> Row:
    first = lines[0]
    scores = [line["score"] for line in lines if is_finite(line.get("score"))]
    included = lines[:MAX_ANSWERS] if limit else lines
    return {
        "step": step,
        "draw": short_text(first.get("draw"), limit),
        "source": short_text(first.get("data_source"), limit),
        "prompt": short_text(first.get("prompt"), limit),
        "truth": short_text(first.get("ground_truth"), limit),
        "kept": any(line.get("kept") for line in lines),
        "size": len(lines),
        "score": short_number(sum(scores) / len(scores)) if scores else None,
        "answers": [_answer(line, limit) for line in included],
    }


def _answer(line: Row, limit: int | None) -> Row:
    extras = dict(line.get("extras") or {})
    # If the reward failed, "error" is the only extra. An "error" among other extras is one that the reward returned.
    error = extras.pop("error") if extras.keys() == {"error"} and isinstance(extras["error"], str) else None
    answer: Row = {
        "score": short_number(line.get("score")),
        "advantage": short_number(line.get("advantage")),
        "extras": {name: _extra(value) for name, value in extras.items()},
    }
    if turns := line.get("turns"):
        turn_limit = max(MIN_TURN_CHARACTERS, 2 * limit // len(turns)) if limit else None
        answer |= {"turns": [_turn(turn, turn_limit) for turn in turns], "end": short_text(line.get("end"), limit)}
    else:
        answer["text"] = short_text(line.get("response"), limit)
    optional = {
        "truncated": line.get("finish_reason") == "length",
        "error": short_text(error, limit),
        "leftOut": bool(line.get("left_out")),
    }
    return answer | {name: value for name, value in optional.items() if value}


def _turn(turn: Row, limit: int | None) -> Row:
    calls = [
        {part: short_text(call.get(part), limit) for part in ("name", "arguments")} for call in turn.get("calls") or []
    ]
    return {
        **{key: short_text(turn[key], limit) for key in ("role", "text", "name", "error") if turn.get(key)},
        "segment": short_number(turn.get("segment")) or 0,
        "trained": bool(turn.get("trained")),
        "tokens": short_number(turn.get("tokens")),
        "calls": calls,
    }


def _extra(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else short_text(value, MAX_EXTRA_CHARACTERS)
