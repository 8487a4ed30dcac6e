"""Reading sampling masks and routed experts from vLLM's outputs."""

import math

import pytest
from vllm import AsyncEngineArgs, SamplingParams
from vllm.logprobs import FlatLogprobs
from vllm.outputs import CompletionOutput, SamplingMask

from tests.families import save_family
from tests.tiny import VOCAB_SIZE
from tests.vllm.engines import plan_for, request
from verl_ext.core.columns import SAMPLING_MASK
from verl_ext.core.errors import RunError
from verl_ext.engines.vllm.options import (
    engine_arguments,
    may_return_masks,
    replayed_layers,
    sampling_arguments,
)
from verl_ext.engines.vllm.outputs import Answer


def output_of(ids, log_probs, mask=None):
    """One sampled token, which is the first of `ids`."""
    (table := FlatLogprobs()).append_fast(ids, log_probs, [1] * len(ids), [None] * len(ids))
    return CompletionOutput(0, "", ids[:1], None, table, sampling_mask=mask and SamplingMask([mask]))


def test_vllms_own_masks_are_asked_for_in_terms_that_it_accepts_and_are_read(model_folder):
    """The runner that makes them needs a GPU, so this covers our side alone."""
    assert AsyncEngineArgs(model=model_folder(), return_sampling_mask=True).return_sampling_mask
    assert may_return_masks(plan_for(model_folder(), top_p=0.9)) and not may_return_masks(plan_for(model_folder()))
    assert not may_return_masks(plan_for(model_folder(), top_p=0.9, val_kwargs={"temperature": 1}))
    for options, top_k in (
        ({"temperature": 0}, 1),
        ({"top_p": 0.7}, VOCAB_SIZE),
        ({"top_k": 9, "records_mask": True}, 9),
    ):
        params = SamplingParams(**sampling_arguments(request(**options), VOCAB_SIZE, returns_masks=True))
        assert params.temperature > 0 and (params.top_k, params.logprobs, params.max_tokens) == (top_k, 0, 12)
    (answer := Answer(True, VOCAB_SIZE)).add(output_of([7], [-0.5], mask=[4, 7]))
    completion = answer.completion("stop")
    assert completion.log_probs == [-0.5] and completion.columns[SAMPLING_MASK].values.tolist() == [4, 7]


def test_ties_beyond_the_listed_log_probs_are_reported_and_leave_no_gap(caplog):
    (answer := Answer(True, VOCAB_SIZE)).add(output_of([7, 4, 5], [math.log(0.1)] * 3))
    assert answer.completion("stop").log_probs == pytest.approx([math.log(1 / 3)]) and "tied" in caplog.text


def test_routed_experts_are_asked_for_only_of_the_layers_that_have_experts(tmp_path, model_folder):
    experts = plan_for(save_family(tmp_path, "deepseek_v3", num_hidden_layers=3), gpus=1).replace(records_routing=True)
    assert replayed_layers(experts) == [1, 2]
    assert AsyncEngineArgs(**engine_arguments(experts) | {"weight_transfer_config": None}).aux_output_config.enabled
    for settings in (experts.replace(records_routing=False), plan_for(model_folder()).replace(records_routing=True)):
        assert "enable_return_routed_experts" not in engine_arguments(settings)


def test_routed_experts_that_do_not_cover_the_answer_are_an_error():
    (answer := Answer(False, VOCAB_SIZE, [0], prompt_rows=3)).add(output_of([7], [-0.5]))
    with pytest.raises(RunError, match="of 0 positions, where 3 were expected"):
        answer.completion("stop")
