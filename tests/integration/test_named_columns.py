"""A new column takes a change to the engine that records it and to the loss that reads it, and no other."""

import pytest

from tests.agents import TOOLS, agent_settings, dumped, function
from tests.task import metrics_of
from verl_ext.engines.torch.engine import TorchEngine

# The rollout worker imports its reward file, which is how this change gets into the engine under Ray.
ENGINE = """
import zlib
from dataclasses import replace

import numpy as np

from verl_ext.core.columns import Ragged
from verl_ext.engines.torch.engine import TorchEngine

stock_generate, stock_close = (getattr(f, "stock", f) for f in (TorchEngine.generate, TorchEngine.close))


async def generate(engine, request):
    completion = await stock_generate(engine, request)
    if not completion.tokens:
        return completion
    flat = np.float32([completion.log_probs, completion.tokens]).T
    # Like routed experts, the ragged one holds small integers with two further axes. Some of its rows are empty.
    ragged = Ragged.of([np.full((token % 3, 2, 2), token, np.uint8) for token in completion.tokens])
    return replace(completion, columns={"log_prob_and_token": flat, "routes": ragged})


async def close(engine):  # the workers go on to serve other tests
    if TorchEngine.generate is generate:
        TorchEngine.generate, TorchEngine.close = stock_generate, stock_close
    await stock_close(engine)


generate.stock, close.stock = stock_generate, stock_close
TorchEngine.generate, TorchEngine.close = generate, close


def compute_score(messages, **_):
    return zlib.crc32(repr([message["content"] for message in messages]).encode()) % 100 / 100
"""
LOSS = """
import torch


def loss(inputs):
    (log_probs, tokens), routes = inputs.column("log_prob_and_token").T, inputs.column("routes")
    expected = [torch.full((int(token) % 3, 2, 2), token, dtype=torch.uint8) for token in tokens]
    figures = {
        "flat_error": (log_probs - inputs.log_probs).abs(),
        "ragged_is_right": torch.tensor(list(map(torch.equal, routes.unbind(), expected))),
        "ragged_size": routes.offsets().diff(),
    }
    return -inputs.advantages * inputs.ratio, figures
"""


@pytest.mark.parametrize(
    ("runtime", "agent"), [("lab", TOOLS), ("lab", function("forgetful")), ("pair", function("forgetful"))]
)
def test_new_flat_and_ragged_columns_reach_the_loss(request, monkeypatch, agent_model, tmp_path, runtime, agent):
    """`forgetful` rewrites its context, and so makes two segments. `pair` has two learners and the real queue."""
    for method in ("generate", "close"):  # the driver imports the reward file too
        monkeypatch.setattr(TorchEngine, method, getattr(TorchEngine, method))
    (tmp_path / "engine.py").write_text(f"{ENGINE}# {tmp_path}")  # a file of the same content would not run again
    (tmp_path / "loss.py").write_text(LOSS)
    both_ends = (
        f"reward.custom_reward_function.path={tmp_path}/engine.py",
        f"actor.policy_loss.loss_mode={tmp_path}/loss.py:loss",
    )
    settings = agent_settings(agent_model, agent, *both_ends, "actor.ppo_max_token_len_per_gpu=150")
    run_dir = request.getfixturevalue(runtime).run(*settings, "trainer.val_before_train=false")
    assert any(sum(turn["trained"] for turn in line["turns"]) > 1 for line in dumped(run_dir))
    steps = metrics_of(run_dir)
    assert len(steps) == 2
    for step in steps:
        assert step["actor/flat_error"] < 1e-5 and step["actor/ragged_is_right"] == 1
        assert 0 < step["actor/ragged_size"] < 2
