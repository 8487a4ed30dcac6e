"""Training on images: a step beside TRL's with SmolVLM, and peak memory against the group size and the images."""

import argparse
import io
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from benchmarks.ours import rows_of, training
from benchmarks.processes import ROOT, allocator_variables, call
from benchmarks.workloads import SIBLINGS, read_rows
from verl_ext.system.machine import local_threads

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPTS, RESPONSE_TOKENS, LEARNING_RATE = 4, 4, 1e-6
SIDE, PATCH = 1024, 128  # of the tiny model's pictures: 12 MiB of float32 pixels become 16 tokens
MEMORY_CASES = (8, 2), (8, 8), (8, 32), (80, 8)  # the images of a step, and `rollout.n`
MEMORY_STEPS = 2
_MIB = 2**20


def write_rows(folder: Path, pictures: list[bytes]) -> Path:
    """Write one row for each picture, in a form that both trainers read."""
    rows = []
    for number, picture in enumerate(pictures):
        (file := folder / f"picture_{number}.{PIL.Image.open(io.BytesIO(picture)).format}").write_bytes(picture)
        prompt = [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "How many shapes are there?"}]}
        ]
        rows.append({"prompt": prompt, "image": str(file), "reward_model": {"ground_truth": "unused"}})
    (path := folder / "pictures.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run_steps(folder: Path, model: str, data: Path, count: int, *changes: str) -> tuple[list[dict[str, Any]], int]:
    """Return the metrics of the first steps, and the peak memory of all the run's processes."""
    settings = [
        *("experiment=pictures", f"model.path={model}", f"data.train_files={data}", "data.shuffle=false"),
        *("trainer.device=cpu", "trainer.deterministic=true", "trainer.val_before_train=false"),
        *("data.val_max_samples=0", "algorithm.filter_groups.enable=false", "actor.freeze_vision_tower=true"),
        *(f"data.max_response_length={RESPONSE_TOKENS}", f"actor.optim.lr={LEARNING_RATE}"),
        # This reward varies with the text, so a group seldom has nothing to train on.
        f"reward.custom_reward_function.path={ROOT}/benchmarks/varied_reward.py",
        f"trainer.total_training_steps={count + 1}",  # so that it is killed before its last save
    ]
    with training(folder, *settings, *changes, track_memory=True) as (run, run_dir):
        run.until(lambda: len(rows_of(run_dir)) >= count)
        return rows_of(run_dir)[:count], run.peak_bytes


def speed(folder: Path, model: str, steps: int, trainers: list[str]) -> None:
    """Time both trainers on the same pictures, none of which comes twice. The first step warms up."""
    count, needed = steps + 1, (steps + 2) * PROMPTS
    pictures = [row["images"][0] for row in read_rows("builtin://pictures/train", needed)]
    if len(set(pictures)) < needed:
        raise SystemExit(f"The task has too few pictures for {steps} steps.")
    data, means = write_rows(folder, pictures), {}
    print(f"{model}: {PROMPTS} prompts x {SIBLINGS} answers, a frozen tower, float32, {local_threads()} threads")
    for trainer in trainers:
        if trainer == "trl":
            figures = call("trl_peer.picture_steps", folder, model, str(data), count, env=allocator_variables())
            seconds, lengths = figures["step_s"], figures["response_length"]
        else:
            sizes = f"data.train_batch_size={PROMPTS}", f"rollout.n={SIBLINGS}", "data.max_prompt_length=128"
            rows, _ = run_steps(folder, model, data, count, *sizes)
            seconds, lengths = ([row[name] for row in rows] for name in ("timing_s/step", "response_length/mean"))
        means[trainer], length = (statistics.mean(values[1:] or values) for values in (seconds, lengths))
        each = ", ".join(f"{step:.1f}" for step in seconds)
        print(f"{trainer}: {means[trainer]:.1f} s a step (all: {each}), {length:.1f} tokens each", flush=True)
    if len(means) == 2:
        print(f"TRL's step takes {means['trl'] / means['ours']:.1f} times as long.")


def save_model(folder: str) -> dict[str, Any]:
    """Save a tiny Idefics3 that takes large pictures in few patches."""
    from tests.families import DENSE, in_wrapper
    from tests.vision_families import RELATIVES, VISION_FAMILIES, save_vision_family

    edge = {"longest_edge": SIDE}
    RELATIVES["idefics3 large"] = VISION_FAMILIES["idefics3"] | {
        "config": in_wrapper(DENSE, {"image_size": SIDE, "patch_size": PATCH}, scale_factor=2, pad_token_id=0),
        "images": ("Idefics3", {"size": edge, "max_image_size": edge}),
        "processor": ("Idefics3", {"image_seq_len": (SIDE // PATCH // 2) ** 2}),
    }
    return {"path": save_vision_family(Path(folder, "tiny"), "idefics3 large")}


def photo(seed: int) -> bytes:
    """Return a JPEG file of smooth noise, which compresses about as a photograph does."""
    colours = np.random.default_rng(seed).integers(0, 256, (128, 128, 3), np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(colours).resize((SIDE, SIDE)).save(file, "JPEG", quality=90)
    return file.getvalue()


def memory(folder: Path) -> None:
    model, pixel_bytes = call("pictures.save_model", folder, str(folder))["path"], 3 * SIDE**2 * 4
    print(f"Peak PSS of all processes over {MEMORY_STEPS} steps, with pictures of {SIDE} x {SIDE} that never repeat")
    print("| Images a step | `rollout.n` | Peak, MiB | A step's pixels if each sample had its own, MiB |")
    print("|---|---|---|---|")
    for images, siblings in MEMORY_CASES:
        data = write_rows(folder, [photo(seed) for seed in range(images * (MEMORY_STEPS + 1))])
        sizes = f"data.train_batch_size={images}", f"rollout.n={siblings}", "data.max_prompt_length=128"
        _, peak = run_steps(folder, model, data, MEMORY_STEPS, *sizes)
        print(
            f"| {images} | {siblings} | {peak / _MIB:,.0f} | {images * siblings * pixel_bytes / _MIB:,.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = parser.add_subparsers(dest="kind", required=True)
    timing = kinds.add_parser("speed", help="a step of ours beside TRL's")
    timing.add_argument("--model", default=MODEL, help="an Idefics3")
    timing.add_argument("--steps", type=int, default=2, help="how many are timed after the first; 0 times that one")
    timing.add_argument("--trainers", nargs="+", choices=("ours", "trl"), default=["ours", "trl"])
    kinds.add_parser("memory", help="peak memory on a tiny model with large pictures")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.kind == "speed":
            speed(Path(scratch), options.model, options.steps, options.trainers)
        else:
            memory(Path(scratch))


if __name__ == "__main__":
    main()
