import asyncio
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.plans import tiny_plan
from tests.tiny import tiny_model
from verl_ext.core.errors import RunError
from verl_ext.core.images import Image
from verl_ext.core.model_input import Item, ModelInput
from verl_ext.engines.base import Request, Sampling
from verl_ext.engines.torch import invariant_layers
from verl_ext.engines.torch.drafting import Drafter
from verl_ext.engines.torch.engine import TorchEngine
from verl_ext.engines.torch.model import TorchModel
from verl_ext.engines.torch.token_choice import choose_tokens

SAMPLING = Sampling(max_tokens=12, temperature=0.7, stop_ids=(0, 3))


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def requests(count=4, siblings=3, sampling=SAMPLING):
    rng = random.Random(0)
    shared = rng.choices(range(4, 44), k=37)
    prompts = [shared[: rng.choice([5, 37])] + rng.choices(range(4, 44), k=rng.randint(1, 30)) for _ in range(count)]
    return [
        Request(id=f"{draw}/{j}", prompt=prompt, sampling=sampling, seed=100 * draw + j, priority=draw)
        for draw, prompt in enumerate(prompts)
        for j in range(siblings)
    ]


def complete(engine, batch):
    for request in batch:
        engine.batcher.add(request)
    ended = {}
    while engine.batcher.busy:
        ended |= engine.batcher.step()
    return ended


def largest_gap(model, batch, ended):
    gaps = []
    for request in batch:
        answer = ended[request.id]
        logits = model(torch.tensor([request.prompt.tokens + answer.tokens])).logits[0, len(request.prompt) - 1 : -1]
        expected = (logits / 0.7).log_softmax(-1)[range(len(answer.tokens)), answer.tokens]
        gaps.append((expected - torch.tensor(answer.log_probs)).abs().max())
    return max(gaps)


def weights_of(model):
    return [{name: value.data} for name, value in model.named_parameters()]


@pytest.mark.parametrize(
    ("family", "config", "lean"),
    [
        ("llama", {}, True),
        ("llama", {"tie_word_embeddings": False}, True),
        ("llama", {"attention_bias": True, "mlp_bias": True}, False),
        ("llama", {"hidden_act": "gelu"}, False),
        ("mistral", {}, True),
        ("qwen2", {}, True),
        ("qwen3", {}, True),
        ("gpt2", {}, False),
    ],
)
def test_log_probs_match_transformers_before_and_after_new_weights(model_folder, family, config, lean):
    engine, batch = TorchModel(tiny_plan(model_folder(family, **config)).engine), requests(2)
    assert engine.notes == []
    prepacked = isinstance(engine._model.get_output_embeddings().matmul, invariant_layers.PrepackedMatmul)
    assert engine.batcher.runner.lean == (lean and prepacked)
    assert largest_gap(tiny_model(family, **config), batch, complete(engine, batch)) < 1e-4
    other, generator = tiny_model(family, seed=1, **config), torch.Generator().manual_seed(0)
    for value in other.parameters():  # norms begin at 1 and biases at 0, which would hide a missing one
        value += 0.03 * torch.randn(value.shape, generator=generator)
    engine.load_weights(weights_of(other))
    assert largest_gap(other, batch, complete(engine, batch)) < 1e-4


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_sleeping_engine_holds_no_matrix_and_wakes_with_the_same_bits(model_folder, family):
    engine, batch, weights = (
        TorchModel(tiny_plan(model_folder(family)).engine),
        requests(2),
        weights_of(tiny_model(family)),
    )
    engine.load_weights(weights)
    expected = complete(engine, batch)
    engine.release_memory()
    assert all(value.ndim == 1 for value in engine._model.parameters())
    assert not any(hasattr(layer, "matmul") for layer in engine._model.modules())
    engine.load_weights(weights)
    assert complete(engine, batch) == expected


def test_answers_across_several_padded_lengths_match_transformers_and_ignore_their_neighbours(model_folder):
    rng, sampling = random.Random(0), Sampling(max_tokens=6, temperature=0.7)
    batch = [
        Request(id=str(length), prompt=rng.choices(range(4, 44), k=length), sampling=sampling, seed=length)
        for length in (509, 1, 253, 14, 285, 13)
    ]
    engine = TorchModel(tiny_plan(model_folder(), "data.max_prompt_length=512").engine)
    together = complete(engine, batch)
    assert largest_gap(tiny_model(), batch, together) < 1e-4
    assert together == {request.id: complete(engine, [request])[request.id] for request in batch}


def test_an_architecture_that_cannot_share_prefixes_runs_plainly_and_says_so(model_folder):
    engine, batch = TorchModel(tiny_plan(model_folder("bloom")).engine), requests(1, 2)
    assert "attention cannot be replaced" in engine.notes[0]
    assert largest_gap(tiny_model("bloom"), batch, complete(engine, batch)) < 1e-4


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_a_sample_does_not_depend_on_neighbours_sharing_eviction_or_threads(model_folder, family):
    folder, batch = model_folder(family), requests()
    expected = complete(
        TorchModel(tiny_plan(folder, "rollout.enable_prefix_caching=false", "rollout.max_num_seqs=1").engine), batch
    )
    roomy = TorchModel(tiny_plan(folder).engine)
    assert complete(roomy, batch) == expected
    torch.set_num_threads(3)
    assert complete(roomy, batch[::-1]) == expected  # from cached prompts
    torch.set_num_threads(1)
    cramped = ["rollout.kv_cache_gib=1e-9", "data.max_prompt_length=80", "data.max_response_length=20"]
    assert complete(TorchModel(tiny_plan(folder, *cramped).engine), batch) == expected


def test_preempted_sequences_go_on_with_the_same_bits(model_folder):
    sampling = Sampling(max_tokens=50)
    batch = [Request(id=str(j), prompt=[5, 6], sampling=sampling, seed=j) for j in range(3)]
    cramped = ["rollout.kv_cache_gib=1e-9", "data.max_prompt_length=2", "data.max_response_length=50"]
    engine = TorchModel(tiny_plan(model_folder(), *cramped).engine)
    assert engine.batcher.cache.capacity < 3 * 50
    assert complete(engine, batch) == complete(TorchModel(tiny_plan(model_folder()).engine), batch)
    assert engine.batcher.cache.available == engine.batcher.cache.capacity


def test_late_joiners_and_aborts_leave_the_others_unchanged(model_folder):
    engine, batch = TorchModel(tiny_plan(model_folder()).engine), requests()
    expected, ended = complete(engine, batch), {}
    engine.batcher.forget()
    for index, request in enumerate(batch):
        engine.batcher.add(request)
        ended |= engine.batcher.step()
        if index % 4 == 1:
            ended |= engine.batcher.abort({batch[index - 1].id})
    ended |= complete(engine, [])
    assert "abort" in {answer.finish_reason for answer in ended.values()}
    for name, answer in ended.items():
        assert answer == expected[name] or answer.finish_reason == "abort"
        assert answer.log_probs == expected[name].log_probs[: len(answer.tokens)]


def test_a_shared_prefix_is_computed_and_stored_once(model_folder):
    engine, rows = TorchModel(tiny_plan(model_folder()).engine), []
    engine._model.get_input_embeddings().register_forward_hook(lambda _, ids, out: rows.append(ids[0].numel()))
    engine.batcher.drafter, greedy = None, Sampling(max_tokens=3, temperature=0)
    complete(
        engine, [Request(id=f"{j}", prompt=[*range(4, 24), 30 + j % 2], sampling=greedy, seed=j) for j in range(8)]
    )
    assert rows == [22, 2, 2]


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("llama", {}, []),
        ("llama", {}, ["rollout.dtype=bfloat16"]),
        ("mistral", {"sliding_window": 8}, ["rollout.enable_prefix_caching=false"]),
        ("qwen3", {}, ["rollout.kv_cache_gib=1e-9", "data.max_prompt_length=80", "data.max_response_length=100"]),
    ],
)
def test_drafts_save_passes_and_change_no_bit(model_folder, family, config, settings):
    engine, passes = TorchModel(tiny_plan(model_folder(family, **config), *settings).engine), []
    engine._model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    cold, greedy = Sampling(max_tokens=30, temperature=0.1, stop_ids=(3,)), Sampling(max_tokens=30, temperature=0)
    batch = [replace(request, may_continue=True) for request in requests(1, 2, cold)]
    batch.append(
        Request(id="greedy", prompt=[7, 8], sampling=greedy, seed=0, is_complete=lambda tokens: len(tokens) == 27)
    )
    engine.batcher.drafter = None
    expected, plain_passes = complete(engine, batch), len(passes)
    engine.batcher.drafter = Drafter(overhead_rows=20)
    complete(engine, batch)  # from which it learns the answers, and to trust its guesses
    passes.clear()
    assert complete(engine, batch) == expected
    assert len(passes) < plain_passes
    assert engine.batcher.tokens_generated == 3 * sum(len(answer.tokens) for answer in expected.values())
    assert engine.batcher.cache.available == engine.batcher.cache.capacity


def test_a_guess_must_be_likelier_in_a_fuller_pass_and_text_that_never_repeats_gets_none():
    looping, noisy, rng = Drafter(overhead_rows=20), Drafter(overhead_rows=20), random.Random(0)
    loop, noise = [1, 2, 3] * 20, [rng.randrange(100) for _ in range(1000)]
    for drafter, text in ((looping, loop), (noisy, noise)):
        for end in range(1, len(text) + 1):
            drafter.learn_sampled(text[:end])
    assert looping.draft(loop, rows=1, max_tokens=4) == [1, 2, 3, 1]
    assert looping.draft(loop, rows=5000, max_tokens=4) == []
    assert noisy.draft(noise, rows=2, max_tokens=4) == []


@pytest.mark.parametrize(("second", "computed"), [("cat", 1), ("dog", 5), (None, 5)])
def test_equal_ids_share_the_cache_only_if_their_digests_are_equal(model_folder, second, computed):
    """The two text tokens before the item are always shared. The last token is always run, for its logits."""
    engine, sampling, rows = TorchModel(tiny_plan(model_folder()).engine), Sampling(max_tokens=1), []
    prompts = [
        ModelInput([5, 6], Item((9, 9, 9), Image(digest, b"")) if digest else [9, 9, 9], [7, 8])
        for digest in ("cat", second)
    ]
    complete(engine, [Request(id="first", prompt=prompts[0], sampling=sampling, seed=0)])
    attention = engine.batcher.runner._attention
    prepare, attention.prepare = (
        attention.prepare,
        lambda slots, tiles: (rows.append(len(slots)), prepare(slots, tiles)),
    )
    complete(engine, [Request(id="second", prompt=prompts[1], sampling=sampling, seed=0)])
    assert rows == [computed]


def test_a_private_name_that_torch_has_dropped_is_an_error_and_no_slower_path(model_folder, monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("This build of torch has no oneDNN.")
    invariant_layers._prepacking_is_invariant.cache_clear()
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    with pytest.raises(RunError, match="_reorder_linear_weight, which torch"):
        TorchModel(tiny_plan(model_folder()).engine)


def test_every_stop_id_ends_an_answer_and_stays_in_it(model_folder):
    sampling = Sampling(max_tokens=25, stop_ids=(0, 3))
    answers = complete(TorchModel(tiny_plan(model_folder()).engine), requests(3, 10, sampling)).values()
    assert {answer.tokens[-1] for answer in answers if answer.finish_reason == "stop"} == {0, 3}
    assert {len(answer.tokens) for answer in answers if answer.finish_reason == "length"} == {25}
    assert not any({0, 3} & set(answer.tokens[:-1]) for answer in answers)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [0.1, 0.4, 0.2, 0.3]), ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]), ({"top_p": 0.8}, [0, 4 / 9, 2 / 9, 3 / 9])],
)
def test_tokens_follow_the_truncated_distribution(options, expected):
    logits, uniforms = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log(), [(i + 0.5) / 630 for i in range(630)]
    choices = choose_tokens(logits, [0] * 630, uniforms, Sampling(max_tokens=1, **options))
    counts = Counter(token for token, *_ in choices)
    assert [counts[token] / 630 for token in range(4)] == pytest.approx(expected)
    assert all(torch.tensor(log_prob).exp() == pytest.approx(expected[token]) for token, log_prob, _ in set(choices))


def test_choosing_by_blocks_picks_the_token_that_a_running_sum_would():
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(3, 1000, generator=generator)
    logits[0, :300] = logits[1, 700:] = logits[2, 100:500] = -torch.inf  # whole blocks without weight
    uniforms = torch.rand(3, 200, dtype=torch.float64, generator=generator)
    expected = torch.searchsorted(logits.double().softmax(-1).cumsum(-1), uniforms, right=True)
    rows, sampling = [row for row in range(3) for _ in range(200)], Sampling(max_tokens=1)
    choices = choose_tokens(logits, rows, uniforms.flatten().tolist(), sampling)
    assert [token for token, *_ in choices] == expected.flatten().tolist()
    extremes = choose_tokens(logits, [0, 1], [0.0, 1 - 2**-53], sampling)
    assert [token for token, *_ in extremes] == [300, 699]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_named_as_the_cause(value):
    with pytest.raises(RunError, match="not finite"):
        choose_tokens(torch.tensor([[0.0, value, 1.0]]), [0], [0.5], Sampling(max_tokens=1))


@pytest.mark.parametrize(("family", "activation"), [("llama", "gelu"), ("qwen3", "silu")])
def test_grouped_heads_in_place_and_gathered_in_bfloat16_match_transformers(model_folder, family, activation):
    config, batch = {"num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 96}, requests(2)
    config["hidden_act"] = activation  # with GELU the stock decoder runs, whose bfloat16 cache is gathered
    for dtype, tolerance in (("float32", 1e-4), ("bfloat16", 0.3)):
        engine = TorchModel(tiny_plan(model_folder(family, **config), f"rollout.dtype={dtype}").engine)
        assert not any("one sequence at a time" in note for note in engine.notes)
        assert largest_gap(tiny_model(family, **config), batch, complete(engine, batch)) < tolerance


def test_the_fallback_matmul_is_invariant_too():
    generator = torch.Generator().manual_seed(0)
    weight, rows = torch.randn(100, 64, generator=generator), torch.randn(40, 64, generator=generator)
    matmul = invariant_layers.tiled_matmul(weight)
    torch.testing.assert_close(matmul(rows), rows @ weight.T)
    assert all(torch.equal(matmul(rows[3 : 3 + size]), matmul(rows)[3 : 3 + size]) for size in (1, 2, 7, 20))


def test_the_async_engine_aborts_and_reports_errors(model_folder):
    async def scenario():
        engine = await TorchEngine.start(tiny_plan(model_folder()).engine, threads=1)
        endless = Request(id="a", prompt=[5], sampling=Sampling(max_tokens=900), seed=0)
        running = asyncio.create_task(engine.generate(endless))
        finished = await engine.generate(Request(id="b", prompt=[5], sampling=Sampling(max_tokens=3), seed=0))
        await engine.abort(["a", "unknown"])
        aborted = await running
        with pytest.raises(ValueError, match="empty"):
            await engine.generate(Request(id="c", prompt=[], sampling=SAMPLING, seed=0))
        await engine.close()
        return finished, aborted

    finished, aborted = asyncio.run(scenario())
    assert (finished.finish_reason, aborted.finish_reason) == ("length", "abort")
    assert aborted.tokens[:3] == finished.tokens


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="shown on x86-64 only")
@pytest.mark.parametrize("width", [576, 1536, 4864])
def test_layers_of_real_widths_keep_the_prepacked_matmul_and_its_bits_for_a_lone_row(width):
    torch.set_num_threads(2)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        stock, rows = torch.nn.Linear(width, 64, bias=False), torch.randn(300, width)
    layer = invariant_layers.InvariantLinear(
        stock.weight.data, None, transposed=False, deterministic=True, keep_base=False
    )
    assert isinstance(layer.matmul, invariant_layers.PrepackedMatmul)
    together = layer(rows)
    torch.set_num_threads(1)
    assert all(torch.equal(layer(rows[:count]), together[:count]) for count in (1, 2, 3, 64))
