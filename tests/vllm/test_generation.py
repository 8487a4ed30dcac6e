"""Sampling, scheduling and aborting in one running engine, whose first test gives it weights and whose last ends it."""

import asyncio
import ipaddress
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import pytest

from tests.tiny import VOCAB_SIZE, save_tiny, tiny_model
from tests.vllm.engines import (
    PROMPT,
    TEMPERATURE,
    buckets_of,
    check_updates,
    engine_core,
    gap,
    logits_of,
    plan_for,
    request,
    started,
    until_more_tokens,
)
from verl_ext.core.columns import ROUTED_EXPERTS, SAMPLING_MASK
from verl_ext.core.episode import Segment
from verl_ext.core.errors import WorkerLost
from verl_ext.engines.torch.token_choice import choose_tokens
from verl_ext.rollout.policy import PausableEngine

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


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

    @pytest.mark.parametrize("options", [{}, {"temperature": 0.0}, {"top_k": 3, "records_mask": True}])
    def test_banned_ids_are_never_sampled_and_have_no_share_in_log_probs(self, running, model, options):
        engine, run = running
        banned = tuple({*run(engine.generate(request(**options))).tokens, *range(VOCAB_SIZE // 2)})
        answer = run(engine.generate(request(banned_ids=banned, **options)))
        logits = logits_of(model, PROMPT, answer) * (TEMPERATURE if "temperature" in options else 1)
        logits[:, banned] = -np.inf
        kept = logits.topk(options.get("top_k", VOCAB_SIZE))
        expected = logits[range(12), answer.tokens] - kept.values.logsumexp(-1)
        assert answer.log_probs == pytest.approx(expected.tolist(), abs=1e-3)
        if "top_k" in options:
            assert answer.columns[SAMPLING_MASK].values.tolist() == kept.indices.sort().values.flatten().tolist()

    @pytest.mark.parametrize("ending", ["length", "stop string", "abort"])
    def test_routed_experts_come_through_the_front_end_however_an_answer_ends(self, running, monkeypatch, ending):
        """Only the GPU's runner records them, so here the core's outputs get ones that number the positions."""
        (engine, run), done = running, []
        process_outputs = engine._llm.output_processor.process_outputs

        def with_routing(outputs, *arguments, **named):
            for output in outputs:
                if output.request_id not in engine._llm.output_processor.request_states:
                    continue  # the core may still send tokens of a request that was aborted, which vLLM drops
                first = len(PROMPT) + len(done) - 1 if done else 20
                done.extend(output.new_token_ids)
                positions = np.arange(first, len(PROMPT) + len(done) - 1)
                output.routed_experts = (positions[:, None, None] + 1000 * np.arange(3)[:, None]).astype(np.uint16)
            return process_outputs(outputs, *arguments, **named)

        monkeypatch.setattr(engine._llm.output_processor, "process_outputs", with_routing)
        monkeypatch.setattr(engine, "_replayed_layers", [0, 2])
        asked = replace(request(max_tokens=6 if ending == "length" else 400, records_routing=True), recorded=20)

        async def scenario():
            is_complete = (lambda tokens: len(tokens) == 4) if ending == "stop string" else None
            answering = asyncio.create_task(engine.generate(replace(asked, is_complete=is_complete)))
            if ending == "abort":
                await until_more_tokens(engine, 3)
                await engine.abort([asked.id])
            return await answering

        answer = run(scenario())
        column = answer.columns[ROUTED_EXPERTS]
        positions = np.arange(20, len(PROMPT) + len(answer.tokens) - 1)
        assert len(column) == len(answer.tokens) < 400
        assert column.values[..., 0].tolist() == [[position, position + 2000] for position in positions]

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
