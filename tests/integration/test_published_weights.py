"""SmolLM2-135M as it was published. Tiny random models round far less than trained ones, which hides faults."""

import logging

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import verl_ext
from tests.agents import dumped
from tests.plans import spell, tiny_plan
from tests.task import metrics_of
from verl_ext.engines.torch.model import TorchModel
from verl_ext.engines.torch.runners import PagedRunner
from verl_ext.kernels import attention
from verl_ext.kernels.base import Kernels
from verl_ext.learner import building
from verl_ext.learner.ranks import Ranks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BFLOAT16 = "rollout.dtype=bfloat16", "actor.fsdp_config.dtype=bfloat16"


@pytest.mark.parametrize(("dtype", "gap"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_a_step_takes_the_fast_paths_and_exports_what_it_validated(tmp_path, caplog, dtype, gap):
    settings = (
        *(
            "experiment=quickstart",
            "trainer.runtime=local",
            f"rollout.dtype={dtype}",
            f"actor.fsdp_config.dtype={dtype}",
        ),
        *("data.train_batch_size=2", "rollout.n=4", "data.val_max_samples=2", "algorithm.filter_groups.enable=false"),
        *("trainer.total_training_steps=1", "trainer.val_before_train=false", f"trainer.default_local_dir={tmp_path}"),
    )
    logging.getLogger("verl_ext").addHandler(caplog.handler)
    caplog.set_level("INFO", "verl_ext")
    result = verl_ext.train(*spell(settings), reward=lambda solution_str: len(solution_str) / 100)
    assert not any(note in caplog.text for note in ("padded path", "one sequence at a time", "full logits"))
    [metrics] = metrics_of(tmp_path)
    assert metrics["rollout/log_prob_gap_mean"] < gap and metrics["actor/grad_norm"] > 0 == metrics["training/inexact"]
    if dtype == "float32":
        model, tokenizer = (auto.from_pretrained(result.model_dir) for auto in (AutoModelForCausalLM, AutoTokenizer))
        line = dumped(tmp_path, "validation")[0]
        prompt = tokenizer(line["prompt"], return_tensors="pt", add_special_tokens=False)
        tokens = model.generate(**prompt, do_sample=False, max_new_tokens=16)[0, prompt.input_ids.shape[1] :]
        assert tokenizer.decode(tokens, skip_special_tokens=True) == line["response"]


@pytest.fixture
def sharded(monkeypatch):
    """One rank in bfloat16, with the kernels that a GPU runs."""
    monkeypatch.setattr("verl_ext.learner.network.kernels_for", lambda device: Kernels())
    monkeypatch.setattr("verl_ext.kernels.flex_attention._FEWEST_NODES", 128)  # uncompiled, it computes the padding too
    monkeypatch.setattr("verl_ext.kernels.fused_head.BLOCK_ROWS", 8)
    settings = tiny_plan(MODEL, *BFLOAT16).learner
    ranks = Ranks(settings.mesh)
    ranks.join("127.0.0.1", ranks.listen("127.0.0.1"))
    yield lambda: building.build_policy(settings, ranks)
    ranks.leave()


def test_in_bfloat16_the_probes_pass_a_right_path_and_catch_a_slight_fault(sharded, monkeypatch):
    def takes_fast_paths():
        with torch.no_grad():
            engine = TorchModel(tiny_plan(MODEL, *BFLOAT16).engine)
        network = sharded()
        assert network.chunked
        return network.packed, isinstance(engine.batcher.runner, PagedRunner)

    assert takes_fast_paths() == (True, True)
    right = attention.AttentionOptions
    monkeypatch.setattr(attention, "AttentionOptions", lambda scale, *more: right(scale * 1.02, *more))
    monkeypatch.setattr("verl_ext.engines.torch.lean_decoder.supports", lambda model: False)
    assert takes_fast_paths() == (False, False)
