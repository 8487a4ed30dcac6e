"""Writes small data files, and opens them as a run does."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.tiny import tiny_tokenizer
from verl_ext.config.plan import make_plan
from verl_ext.config.schema import Config
from verl_ext.data.stream import open_data

TOKENIZER = tiny_tokenizer()
AWKWARD = Path(__file__).parent / "data" / "awkward"
CLEAN = 'question,answer\n"one, two",007\nhalf,1/2\n'
PAIRS = [("one, two", "007"), ("half", "1/2")]
OWN_REWARD = {"custom_reward_function": {"path": "reward.py"}}


def plan_for(model=None, reward=None, **data):
    sections = {"data": {"val_split": 0, "shuffle": False} | data, "reward": reward or {}}
    return make_plan(Config(**sections, actor_rollout_ref={"model": model or {}}), 0)


def write(path, content):
    """A list of rows becomes parquet or JSONL, as the name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, list) and path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(content), path)
    else:
        content = "\n".join(map(json.dumps, content)) if isinstance(content, list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def opened(path, tokenizer=TOKENIZER, **data):
    return open_data(plan_for(train_files=str(path), **data).data, tokenizer)


def loader(folder):
    return lambda content, name="rows.csv", **data: opened(write(folder / name, content), **data)


def prompts(stream):
    return [stream.task(draw) for draw in range(len(stream))]


def pairs(stream):
    return [(prompt.messages[-1]["content"], prompt.ground_truth) for prompt in prompts(stream)]


def chat(text):
    return [{"role": "user", "content": text}]


def verl_row(text, truth="1", **more):
    return {"prompt": chat(text), "data_source": "math_dapo", "reward_model": {"ground_truth": truth}} | more
