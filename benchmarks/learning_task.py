"""A task that SmolLM2-135M learns gradually: continue `Smallest of 37, 82, 15:` with that number and nothing else."""

import json
import random
from pathlib import Path

STEPS, MEASURED_EVERY, HELD_OUT = 30, 5, 128
PROMPTS, TOKENS, LEARNING_RATE = 4, 3, 1e-5
SOURCE = "smallest"


def compute_score(solution_str: str, ground_truth: str) -> float:
    return float(solution_str.strip() == ground_truth)


def write_data(folder: Path, seed: int) -> tuple[str, str]:
    """Return the files for training, in this seed's order, and for validation. They share no set of numbers."""
    rng = random.Random(0)
    triples = list(
        {frozenset(triple): triple for triple in (rng.sample(range(10, 100), 3) for _ in range(4000))}.values()
    )
    training = random.Random(seed).sample(triples[HELD_OUT:], len(triples) - HELD_OUT)
    paths = folder / f"{SOURCE}_{seed}.jsonl", folder / f"{SOURCE}_held_out.jsonl"
    for path, split in zip(paths, (training, triples[:HELD_OUT]), strict=True):
        rows = (
            {
                "prompt": f"Smallest of {', '.join(map(str, numbers))}:",
                "data_source": SOURCE,
                "reward_model": {"ground_truth": str(min(numbers))},
            }
            for numbers in split
        )
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(paths[0]), str(paths[1])
