"""Weights and adapters on their way into vLLM."""

import asyncio
from pathlib import Path

import pytest
import torch

from tests.tiny import save_tiny, tiny_model
from tests.vllm.engines import (
    buckets_of,
    check_updates,
    engine_core,
    gap,
    plan_for,
    request,
    started,
    until_more_tokens,
)
from verl_ext.core.errors import RunError, WorkerLost
from verl_ext.engines.vllm.options import (
    engine_arguments,
)
from verl_ext.engines.vllm.weight_names import WeightTranslator
from verl_ext.engines.vllm.weights import send_weights
from verl_ext.models.adapters import adapted_layers


def test_lora_follows_the_adapters_and_a_dead_core_fails_requests(tmp_path):
    plan = plan_for(save_tiny(tmp_path, "qwen3"), model={"lora_rank": 4, "lora_alpha": 6})
    with started(plan) as (engine, run):
        base = run(engine.generate(request()))
        assert gap(tiny_model("qwen3"), base) < 1e-3
        for spread in (0.1, 0.1, 0.1, 0.0):
            merged, adapters = tiny_model("qwen3"), {}
            for name, layer in merged.named_modules():
                if name.endswith("_proj"):
                    down, up = 0.1 * torch.randn(4, layer.in_features), spread * torch.randn(layer.out_features, 4)
                    adapters |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
                    layer.weight.data += 6 / 4 * up @ down
            run(engine.load_weights(buckets_of(adapters.items(), 3)))
            answer = run(engine.generate(request()))
            assert gap(merged, answer) < 1e-3
            adapter = engine._adapter.request
            assert run(engine._llm.remove_lora(adapter.lora_int_id))  # as a dummy batch evicts it
            assert gap(merged, run(engine.generate(request(seed=2)))) < 1e-3
        assert answer.log_probs == pytest.approx(base.log_probs, abs=1e-5)

        async def kill_in_mid_answer():
            task = asyncio.create_task(engine.generate(request(max_tokens=500)))
            await until_more_tokens(engine, 1)
            engine_core().kill()
            await task

        with pytest.raises(WorkerLost, match="core died"):
            run(kill_in_mid_answer())
    assert not Path(adapter.lora_path).exists()


def test_an_untied_head_and_closing_a_core_that_hangs(tmp_path):
    with started(plan_for(save_tiny(tmp_path, "gpt2", tie_word_embeddings=False))) as (engine, run):
        check_updates(engine, run, model := tiny_model("gpt2", tie_word_embeddings=False))
        with pytest.raises(RunError, match=r"vLLM needs \d+ tensor.*lm_head"):  # by vLLM's own account
            run(send_weights(engine._llm, buckets_of(list(model.named_parameters())[:-1]), "cpu"))
        core = engine_core()
        core.suspend()  # it cannot end in good order, so it has to be killed
    assert not core.is_running()


def test_with_lora_merge_vllm_gets_whole_weights_and_no_adapter_slot(model_folder):
    kept, merged = (
        plan_for(model_folder(), model={"lora_rank": 2, "lora": {"merge": merge}}) for merge in (False, True)
    )
    assert engine_arguments(kept)["enable_lora"] and "enable_lora" not in engine_arguments(merged)
    model, adapters = tiny_model(), {}
    for name in adapted_layers(model, merged.model):
        rows, columns = (weight := model.get_submodule(name).weight.data).shape
        adapters |= {f"{name}.lora_A.weight": torch.ones(2, columns), f"{name}.lora_B.weight": torch.ones(rows, 2)}
        weight += merged.model.lora_alpha
    [whole] = WeightTranslator(merged).whole_model([adapters])
    torch.testing.assert_close(whole, dict(model.named_parameters()))
