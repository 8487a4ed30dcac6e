"""The vLLM engine against transformers. Starting it is slow, so tests share three engines."""

import asyncio
import inspect
import ipaddress
import math
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import create_autospec

import psutil
import pytest
import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor
from vllm import AsyncEngineArgs, SamplingParams, envs
from vllm.config import ParallelConfig
from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferUpdateInfo
from vllm.logprobs import FlatLogprobs
from vllm.outputs import CompletionOutput, SamplingMask
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.worker.gpu_worker import Worker

from tests.tiny import VOCAB_SIZE, save_tiny, tiny_model
from verl_ext.config.checks import check_plan
from verl_ext.config.loading import load_config
from verl_ext.config.plan import make_plan
from verl_ext.config.schema import Config
from verl_ext.core.columns import SAMPLING_MASK
from verl_ext.core.episode import Segment
from verl_ext.core.errors import RunError, UserError, WorkerLost
from verl_ext.core.model_input import Item, ModelInput
from verl_ext.engines.base import Request, Sampling
from verl_ext.engines.torch.token_choice import choose_tokens
from verl_ext.engines.vllm.engine import VllmEngine
from verl_ext.engines.vllm.options import (
    OWNER_VARIABLE,
    engine_arguments,
    environment,
    may_return_masks,
    sampling_arguments,
)
from verl_ext.engines.vllm.outputs import Answer
from verl_ext.engines.vllm.statistics import EngineStatistics
from verl_ext.engines.vllm.weight_names import WeightTranslator
from verl_ext.engines.vllm.weights import describe_ipc_update, plain_ipc_handle, send_shared
from verl_ext.engines.vllm.worker import WeightReceiver, restore_ipc_update
from verl_ext.models.adapters import adapted_layers
from verl_ext.rollout.policy import PausableEngine

PROMPT = [4 + index % 40 for index in range(70)]  # long enough to leave whole blocks in the prefix cache
TEMPERATURE = 0.7
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def plan_for(path, gpus=0, model=None, **rollout):
    rollout = {"name": "vllm", "kv_cache_gib": 0.01, "max_num_seqs": 8, "max_num_batched_tokens": 64} | rollout
    settings = {
        "data": {"max_prompt_length": 128, "max_response_length": 512},
        "actor_rollout_ref": {"model": {"path": path} | (model or {}), "rollout": rollout},
    }
    return make_plan(Config.model_validate(settings), gpus).engine


def request(name="a", seed=1, prompt=PROMPT, priority=0, **sampling):
    sampling = Sampling(**{"max_tokens": 12, "temperature": TEMPERATURE} | sampling)
    return Request(id=name, prompt=prompt, sampling=sampling, seed=seed, priority=priority)


@contextmanager
def started(plan):
    with asyncio.Runner() as runner:
        engine = runner.run(VllmEngine.start(plan, threads=1))
        try:
            yield engine, runner.run
        finally:
            runner.run(engine.close())


@torch.no_grad()
def logits_of(model, prompt, answer):
    return model(torch.tensor([prompt + answer.tokens])).logits[0, len(prompt) - 1 : -1] / TEMPERATURE


def gap(model, answer, prompt=PROMPT):
    expected = logits_of(model, prompt, answer).log_softmax(-1)[range(len(answer.tokens)), answer.tokens]
    return (expected - torch.tensor(answer.log_probs)).abs().max().item()


@torch.no_grad()
def perturb(model):
    for parameter in model.parameters():
        parameter.add_(0.03 * torch.randn_like(parameter))


def buckets_of(tensors, size=2):
    """So small that fused layers span buckets."""
    tensors = list(tensors)
    return (dict(tensors[start : start + size]) for start in range(0, len(tensors), size))


def check_updates(engine, run, model):
    assert gap(model, run(engine.generate(request()))) > 0.1  # it has not read the files, since it awaits weights
    run(engine.load_weights(buckets_of(model.named_parameters())))
    for _ in range(3):
        before = run(engine.generate(request()))
        assert gap(model, before) < 1e-3
        perturb(model)
        assert gap(model, before) > 1e-2
        run(engine.sleep())
        run(engine.load_weights(buckets_of(model.named_parameters())))
    assert gap(model, run(engine.generate(request()))) < 1e-3


def engine_core(owner=None):
    (core,) = (child for child in psutil.Process(owner).children() if "EngineCor" in child.name())
    return core


async def until_more_tokens(engine, count):
    target = engine.tokens_generated + count
    while engine.tokens_generated < target:
        await asyncio.sleep(0.001)


@pytest.fixture(scope="class")
def model():
    return tiny_model("qwen2", rms_norm_eps=0.01, rope_parameters=YARN | {"rope_theta": 500.0})


@pytest.fixture(scope="class")
def running(tmp_path_factory):
    path = save_tiny(tmp_path_factory.mktemp("tied"), "qwen2")
    overrides = {"rms_norm_eps": 0.01, "rope_theta": 500.0, "rope_scaling": YARN}
    with started(plan_for(path, model={"override_config": overrides}, kv_cache_gib=0.001)) as pair:
        yield pair


class TestTiedModel:
    def test_log_probs_follow_the_weights(self, running, model):
        check_updates(*running, model)

    def test_a_seed_decides_the_answer(self, running):
        engine, run = running
        first, again, other = (run(engine.generate(request(seed=seed))).tokens for seed in (2**64 - 1, 2**64 - 1, 2))
        assert first == again != other

    def test_only_the_given_ids_stop_an_answer(self, running):
        engine, run = running
        whole = run(engine.generate(request(max_tokens=400, temperature=2.0)))
        assert (len(whole.tokens), whole.finish_reason) == (400, "length")
        assert {0, 3, VOCAB_SIZE - 1} <= set(whole.tokens)  # the model's stop ids, and one that has no text
        cut = run(engine.generate(request(max_tokens=400, temperature=2.0, stop_ids=(7,))))
        assert (cut.tokens, cut.finish_reason) == (whole.tokens[: whole.tokens.index(7) + 1], "stop")

    def test_greedy_top_k_and_top_p(self, running, model):
        engine, run = running
        greedy = run(engine.generate(request(temperature=0.0)))
        assert greedy.tokens == logits_of(model, PROMPT, greedy).argmax(-1).tolist()
        assert run(engine.generate(request(top_p=1e-6))).tokens == greedy.tokens
        answer = run(engine.generate(request(top_k=3)))
        logits = logits_of(model, PROMPT, answer)
        expected = logits[range(12), answer.tokens] - logits.topk(3).values.logsumexp(-1)
        assert answer.log_probs == pytest.approx(expected.tolist(), abs=1e-3)

    @pytest.mark.parametrize("streams", [False, True])
    @pytest.mark.parametrize("options", [{"top_k": 3}, {"top_k": 512, "top_p": 0.6}, {"top_k": 512, "min_p": 0.3}])
    def test_sampling_masks_are_recovered_from_the_top_log_probs(self, running, model, options, streams):
        engine, run = running
        asked = request(records_mask=True, max_tokens=20, **options)
        answer = run(engine.generate(replace(asked, is_complete=(lambda ids: len(ids) == 9) if streams else None)))
        masks, logits = answer.columns[SAMPLING_MASK], logits_of(model, PROMPT, answer)
        assert len(masks) == len(answer.tokens) == (9 if streams else 20)
        for index, (token, log_prob) in enumerate(zip(answer.tokens, answer.log_probs, strict=True)):
            kept = masks[index : index + 1].values.tolist()
            assert (
                kept
                == choose_tokens(logits[index, None], [0], [0.5], replace(asked.sampling, temperature=1))[
                    0
                ].mask.tolist()
            )
            assert log_prob == pytest.approx((logits[index, token] - logits[index, kept].logsumexp(0)).item(), abs=1e-3)

    def test_a_long_answer_with_masks_comes_in_pieces(self, running, monkeypatch):
        engine, run = running
        monkeypatch.setattr("verl_ext.engines.vllm.options._TOP_LOG_PROBS_PER_REQUEST", 5 * VOCAB_SIZE)
        asked, answer = request(records_mask=True, top_k=40), Segment()
        assert len(run(engine.generate(asked)).tokens) == 5
        assert run(PausableEngine(engine).sample(answer, asked)) == "length"
        assert len(answer.tokens) == len(answer.columns[SAMPLING_MASK]) == 12

    def test_prompts_with_other_items_share_no_cache(self, running, monkeypatch):
        engine, run = running
        cached, add_request = [], engine._llm.add_request

        async def watched(*arguments, **named):
            stream = await add_request(*arguments, **named)
            put, stream.put = stream.put, lambda output: (cached.append(output.num_cached_tokens), put(output))
            return stream

        monkeypatch.setattr(engine._llm, "add_request", watched)
        for digest in ("cat", "cat", "dog"):
            run(engine.generate(request(prompt=ModelInput(Item((9, 9), digest), PROMPT))))
        assert cached == [0, 64, 0]

    def test_an_aborted_answer_can_be_continued(self, running, model):
        engine, run = running

        async def interrupt():
            task = asyncio.create_task(engine.generate(request(max_tokens=500)))
            await until_more_tokens(engine, 3)
            with pytest.raises(RuntimeError, match="requests are running"):
                await engine.load_weights([])
            await engine.abort(["a", "unknown"])
            return await task

        part = run(interrupt())
        assert part.finish_reason == "abort" and 3 <= len(part.tokens) < 500
        assert gap(model, part) < 1e-3
        run(engine.load_weights(buckets_of(model.named_parameters())))
        prompt = PROMPT + part.tokens
        assert gap(model, run(engine.generate(request(prompt=prompt))), prompt) < 1e-3

    @pytest.mark.parametrize("turns", range(4))
    def test_an_abort_that_races_with_submission(self, running, turns):
        engine, run = running

        async def race():
            task = asyncio.create_task(engine.generate(request(max_tokens=500)))
            for _ in range(turns):
                await asyncio.sleep(0)
            await engine.abort(["a"])
            return await task

        assert run(race()).finish_reason == "abort"

    def test_a_flood_of_long_prompts_is_served_by_priority(self, running, model):
        engine, run = running
        prompts = [[4 + index, *PROMPT, *PROMPT, *PROMPT] for index in range(33)]  # three fill a forward pass
        order = []

        async def serve(index):
            answer = await engine.generate(request(str(index), index, prompts[index], -index, max_tokens=30))
            order.append(index)
            return gap(model, answer, prompts[index])

        async def flood():
            return await asyncio.gather(*map(serve, range(33)))

        assert max(run(flood())) < 1e-3
        assert 32 not in order[-8:]  # it was the last to arrive

    def test_a_full_cache_is_counted_and_changes_no_log_prob(self, running, model):
        engine, run = running
        prompts = [[4 + index] * 9 for index in range(8)]

        async def crowd():
            return await asyncio.gather(
                *(engine.generate(request(str(prompt[0]), prompt=prompt, max_tokens=300)) for prompt in prompts)
            )

        engine.usage.take()
        assert max(map(partial(gap, model), run(crowd()), prompts)) < 1e-3
        assert engine.usage.preemptions > 0 and engine.usage.peak_share > 0.9

    def test_bad_requests_leave_the_engine_alive(self, running):
        engine, run = running
        for prompt in ([], [-1], [VOCAB_SIZE]):
            with pytest.raises(ValueError, match="token ids"):
                run(engine.generate(request(prompt=prompt)))
        assert run(engine.generate(request(max_tokens=0))).tokens == []
        assert len(run(engine.generate(request(prompt=[VOCAB_SIZE - 1]))).tokens) == 12

    def test_it_uses_loopback_only(self, running):
        for connection in engine_core().net_connections() + psutil.Process().net_connections():
            assert ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:")).is_loopback

    def test_a_core_that_dies_in_an_update_raises(self, running, model):
        engine, run = running

        def buckets():
            engine_core().kill()
            yield dict(model.named_parameters())

        with pytest.raises(WorkerLost, match="core died"):
            run(engine.load_weights(buckets()))
        with pytest.raises(WorkerLost, match="core died"):
            run(engine.generate(request()))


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
        assert answer.log_probs == pytest.approx(base.log_probs, abs=1e-5)

        async def kill_in_mid_answer():
            task = asyncio.create_task(engine.generate(request(max_tokens=500)))
            await until_more_tokens(engine, 1)
            engine_core().kill()
            await task

        with pytest.raises(WorkerLost, match="core died"):
            run(kill_in_mid_answer())


def test_an_untied_head_and_closing_a_core_that_hangs(tmp_path):
    with started(plan_for(save_tiny(tmp_path, "gpt2", tie_word_embeddings=False))) as (engine, run):
        check_updates(engine, run, model := tiny_model("gpt2", tie_word_embeddings=False))
        with pytest.raises(RunError, match=r"vLLM needs \d+ tensor.*lm_head"):  # by vLLM's own account
            run(send_shared(engine._llm, buckets_of(list(model.named_parameters())[:-1])))
        core = engine_core()
        core.suspend()  # it cannot end in good order, so it has to be killed
    assert not core.is_running()


def test_vllm_processes_end_with_a_killed_owner(monkeypatch):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as owner:
        monkeypatch.setenv(OWNER_VARIABLE, str(owner.pid))
        code = "import verl_ext.engines.vllm.worker; print('ready', flush=True); input()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[2], **pipes) as core:
            assert b"ready\n" in core.stdout
            owner.kill()
            assert core.wait(timeout=120) == 1


def test_gpu_options_are_vllms(tmp_path):
    plan = plan_for(save_tiny(tmp_path), gpus=2, tensor_model_parallel_size=2, engine_kwargs={"vllm": {"seed": 5}})
    arguments = AsyncEngineArgs(**engine_arguments(plan))
    assert arguments.weight_transfer_config.backend == "ipc"
    assert (arguments.enable_sleep_mode, arguments.distributed_executor_backend, arguments.seed) == (True, "mp", 5)
    assert arguments.enable_chunked_prefill and arguments.max_num_batched_tokens == 64
    whole = engine_arguments(plan_for(str(tmp_path), gpus=1, enable_chunked_prefill=False))
    assert not whole["enable_chunked_prefill"] and whole["max_num_batched_tokens"] == plan.model.max_length
    assert environment(plan.replace(deterministic=True), 2)["VLLM_BATCH_INVARIANT"] == "1"
    for each in (plan, plan_for(str(tmp_path))):
        assert {name for name in environment(each, 2) if name.startswith("VLLM_")} <= set(envs.environment_variables)


def test_quantisation_and_expert_parallelism_reach_vllm(model_folder):
    chosen = {"tensor_model_parallel_size": 2, "data_parallel_size": 2, "expert_parallel_size": 4}
    plan = plan_for(model_folder(), gpus=4, quantization="fp8", **chosen)
    arguments = AsyncEngineArgs(**engine_arguments(plan))
    assert (arguments.quantization, arguments.data_parallel_size, arguments.enable_expert_parallel) == ("fp8", 2, True)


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


def test_speculation_reaches_vllm_on_gpus_with_real_weights_and_is_refused_on_cpu(model_folder):
    drafts = {"method": "ngram", "num_speculative_tokens": 3}
    settings = (
        "actor_rollout_ref.rollout.name=vllm",
        {"actor_rollout_ref.rollout.engine_kwargs.vllm": {"speculative_config": drafts}},
    )
    config, _ = load_config([f"actor_rollout_ref.model.path={model_folder()}", "data=addition", *settings])
    arguments = AsyncEngineArgs(**engine_arguments(make_plan(config, 1).engine))
    assert (arguments.speculative_config, arguments.load_format) == (drafts, "auto")
    with pytest.raises(UserError, match="wrong log-probs"):
        check_plan(make_plan(config, 0))


def test_cuda_graphs_and_sleep_can_be_turned_off(model_folder):
    def options(**rollout):
        arguments = engine_arguments(plan_for(model_folder(), gpus=1, **rollout))
        return arguments["enforce_eager"], arguments["enable_sleep_mode"]

    assert options() == (False, True)
    assert options(enforce_eager=True) == (True, True)
    assert options(free_cache_engine=False) == (False, False)


def test_gpu_sleep_and_update_calls_fit_vllms_signatures(monkeypatch, model_folder):
    llm = create_autospec(AsyncLLM, instance=True)  # refuses a call that the real method would
    llm.errored, llm.collective_rpc.return_value = False, []
    llm.model_config = llm.vllm_config = type("Settings", (), {"enable_sleep_mode": True, "world_size_across_dp": 0})
    llm.vllm_config.speculative_config = None
    llm.model_config.return_sampling_mask, llm.model_config.get_vocab_size = False, lambda: VOCAB_SIZE
    assert hasattr(ParallelConfig, "world_size_across_dp")
    llm.vllm_config.parallel_config = llm.vllm_config
    monkeypatch.setattr(torch.cuda, "ipc_collect", lambda: None)
    plan = plan_for(model_folder(), gpus=2, tensor_model_parallel_size=2)
    engine = VllmEngine(plan, llm, WeightTranslator(plan), EngineStatistics())
    asyncio.run(engine.sleep())
    asyncio.run(engine.load_weights(buckets_of(tiny_model().named_parameters())))
    assert [(name, keywords) for name, _, keywords in llm.method_calls if name != "collective_rpc"] == [
        ("sleep", {"level": 2}),
        ("wake_up", {"tags": ["weights"]}),
        ("start_weight_update", {}),
        ("finish_weight_update", {}),
        ("wake_up", {}),
        ("resume_generation", {}),
    ]


def test_ipc_handles_reach_vllms_engine_without_pickle():
    values = dict.fromkeys(inspect.signature(rebuild_cuda_tensor).parameters, 0)
    values |= {"tensor_cls": torch.Tensor, "tensor_size": torch.Size([2, 3]), "tensor_stride": (3, 1)}
    values |= {"storage_cls": torch.storage.TypedStorage, "dtype": torch.bfloat16, "storage_handle": b"\0memory"}
    handle = tuple(values.values())
    inspect.signature(rebuild_cuda_tensor).bind(*handle)
    update = describe_ipc_update({"w": torch.zeros(2, 3).bfloat16()}, [{"gpu": plain_ipc_handle(handle)}])
    restored = restore_ipc_update(MsgpackDecoder().decode(MsgpackEncoder().encode(update)))
    assert IPCWeightTransferUpdateInfo(**restored).ipc_handles == [{"gpu": handle}]
    worker = create_autospec(Worker, instance=True)
    WeightReceiver.load_ipc_bucket(worker, update)
    worker.update_weights.assert_called_once_with(restored)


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
