"""bfloat16 on a CPU, through oneDNN's float32 kernel on every machine. `make test-bfloat16` takes its bfloat16 one."""

import asyncio
import gc
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule

from tests.commands import assert_identical
from tests.integration.test_learner import KL_LOSS, NO_GAP_LIMIT, batch, gradients, step, textbook_backward
from tests.integration.test_resume import cut_back
from tests.integration.test_torch_engine import complete, largest_gap, requests, weights_of
from tests.plans import tiny_plan
from tests.task import STATEFUL, metrics_of
from tests.tiny import tiny_model, tiny_tokenizer
from tests.unit.conftest import one_thread_and_restored_flags  # noqa: F401
from verl_ext.core.errors import UserError
from verl_ext.core.seeding import Generators
from verl_ext.engines.torch import bfloat16_matmul
from verl_ext.engines.torch.bfloat16_matmul import Bfloat16Matmul
from verl_ext.engines.torch.model import TorchModel
from verl_ext.kernels import bfloat16
from verl_ext.kernels.cpu import fused_layers
from verl_ext.learner.learner import Learner
from verl_ext.learner.ranks import Ranks
from verl_ext.weights.shared_memory import SharedWeights

BFLOAT16 = "rollout.dtype=bfloat16", "actor.fsdp_config.dtype=bfloat16"
STEP = 2**-8  # the largest relative error of rounding to bfloat16


@pytest.fixture(autouse=True)
def chosen_kernel(monkeypatch):
    if os.environ.get("BFLOAT16_KERNEL"):
        assert bfloat16.has_kernel(), "oneDNN has no bfloat16 kernel for this processor."
    else:
        monkeypatch.setattr(bfloat16, "has_kernel", lambda: False)
    bfloat16_matmul._may_use_threads.cache_clear()
    yield
    bfloat16_matmul._may_use_threads.cache_clear()


def matrices(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def rounded(values):
    return values.bfloat16().float()


@pytest.fixture(params=["oneDNN", "without oneDNN", "torch's own bfloat16"])
def each_kernel(request, monkeypatch):
    if request.param != "oneDNN":
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
        monkeypatch.setattr(bfloat16, "has_kernel", lambda: request.param == "torch's own bfloat16")
    bfloat16_matmul._may_use_threads.cache_clear()


@pytest.mark.parametrize(("count", "inputs", "outputs"), [(70, 576, 100), (1, 19, 50), (5, 64, 1), (33, 2, 7)])
def test_each_form_is_the_exact_product_of_rounded_operands_rounded(each_kernel, count, inputs, outputs):
    rows, weight, other = matrices((count, inputs), (outputs, inputs), (count, outputs))
    exact, matmul = rounded(rows).double() @ rounded(weight).double().T, Bfloat16Matmul(weight.bfloat16())
    transposed = bfloat16.linear(rows.T.contiguous().T, weight.T.contiguous().T)
    for product in (matmul(rows), transposed):
        torch.testing.assert_close(product.double(), exact, rtol=STEP, atol=1e-4)
    fused = [matmul.with_silu(rows).double(), matmul.combined(rows, "mul", other).double()]
    torch.testing.assert_close(fused, [F.silu(exact), exact * rounded(other)], rtol=2 * STEP, atol=0.01)
    assert torch.equal(matmul.combined(rows, "add", other), matmul(rows) + other)  # a residual is not rounded


@pytest.mark.parametrize("shape", [(192, 576), (576, 1536), (100, 63)])
def test_a_row_has_the_same_bits_in_batches_of_1_to_64_and_more_on_1_and_2_threads(shape):
    tile, weight = bfloat16_matmul._cancelling(torch.Size(shape))
    rows, matmul = torch.cat([tile, -tile.flip(0), 2 * tile, tile / 4, tile])[:150].float(), Bfloat16Matmul(weight)

    def every_form(rows):
        return torch.cat([matmul(rows), matmul.combined(rows, "mul", matmul.with_silu(rows))], 1)

    together = every_form(rows)
    assert 0 < together.abs().max() < 1e-3  # nothing but rounding errors
    for count in (1, 2):
        torch.set_num_threads(count)
        for size in (*range(1, 66), 129):
            assert torch.equal(every_form(rows[3 : 3 + size]), together[3 : 3 + size]), (count, size)


@pytest.fixture
def sum_in_halves(monkeypatch):
    """`sum_in_halves(which)` makes a kernel that sums the rows `which()` in another order, as a real one may."""

    def install(which):
        def linear(rows, weight, silu=False, times=None):
            terms = rounded(rows)[:, None] * weight.float()
            sums, half = terms.sum(-1), rows.shape[1] // 2
            sums[which()] = (terms[..., :half].sum(-1) + terms[..., half:].sum(-1))[which()]
            return (F.silu(sums) if silu else sums if times is None else sums * times).bfloat16()

        monkeypatch.setattr(bfloat16, "pack", lambda weight, _: weight.bfloat16())
        monkeypatch.setattr(bfloat16, "linear", linear)

    bfloat16_matmul._may_use_threads.cache_clear()
    yield install
    bfloat16_matmul._may_use_threads.cache_clear()


def test_a_kernel_that_divides_its_sums_among_threads_gets_one_thread(sum_in_halves):
    sum_in_halves(lambda: slice(None if torch.get_num_threads() > 1 else 0))
    rows, weight = bfloat16_matmul._cancelling(torch.Size((40, 200)))
    expected = Bfloat16Matmul(weight)(rows)
    torch.set_num_threads(2)
    assert not torch.equal(bfloat16.linear(rows, weight), expected)
    assert torch.equal(Bfloat16Matmul(weight)(rows), expected) and torch.get_num_threads() == 2


def test_the_start_up_probe_finds_a_kernel_that_treats_a_tiles_last_row_differently(model_folder, sum_in_halves):
    sum_in_halves(lambda: -1)
    with torch.no_grad():
        assert "bfloat16 matmul" in TorchModel(tiny_plan(model_folder(), *BFLOAT16).engine).invariance_problem
        with pytest.raises(UserError, match="not batch-invariant on this processor"):
            TorchModel(tiny_plan(model_folder(), *BFLOAT16, "trainer.deterministic=true").engine)


def noisy_model(family, **config):
    """Norms begin at 1 and biases at 0, which would hide a missing one. The weights lie on the grid of bfloat16."""
    model, generator = tiny_model(family, **config), torch.Generator().manual_seed(0)
    for value in model.parameters():
        value.data = rounded(value.data + 0.03 * torch.randn(value.shape, generator=generator))
    return model


@torch.no_grad()
@pytest.mark.parametrize(("family", "lean"), [("llama", True), ("qwen2", True), ("qwen3", True), ("gpt2", False)])
def test_the_engine_is_near_float32_and_ignores_neighbours_and_threads(model_folder, family, lean):
    engine, model = TorchModel(tiny_plan(model_folder(family), *BFLOAT16).engine), noisy_model(family)
    assert (engine.notes, engine.invariance_problem, engine.batcher.runner.lean) == ([], None, lean)
    engine.load_weights(weights_of(model))
    asked = requests(2)
    together = complete(engine, asked)
    assert 1e-4 < largest_gap(model, asked, together) < 0.06
    torch.set_num_threads(2)
    assert together == {request.id: complete(engine, [request])[request.id] for request in asked}
    torch.set_num_threads(1)
    engine.release_memory()
    engine.load_weights(weights_of(model))
    assert together == complete(engine, asked[::-1])


@pytest.fixture
def build(tmp_path):
    def make(model, *settings):
        model.save_pretrained(tmp_path)
        tiny_tokenizer().save_pretrained(tmp_path)
        base = "data.train_batch_size=3", "rollout.temperature=0.7", "actor.optim.clip_grad=1e9", NO_GAP_LIMIT
        plan = tiny_plan(tmp_path, *base, *BFLOAT16, *settings)
        return Learner(plan.learner, ranks, 10)

    ranks = Ranks(tiny_plan("model", *BFLOAT16).learner.mesh)
    ranks.join("127.0.0.1", ranks.listen("127.0.0.1"))
    with Generators(0):
        yield make
    ranks.leave()


def distances(found, expected):
    return [((found[name] - value).norm() / value.norm()).item() for name, value in expected.items()]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_each_gradient_is_near_that_of_float32_and_nearer_than_plain_bfloat16s(build, each_kernel, family):
    model, samples = noisy_model(family), batch()
    learner = build(model, "actor.entropy_coeff=0.02")
    assert not isinstance(learner.policy.network, FSDPModule) and learner.notes == []
    [found] = gradients(learner, samples)
    textbook_backward(model, samples, entropy_weight=0.02)
    exact = {name: value.grad for name, value in model.named_parameters()}
    textbook_backward(half := noisy_model(family).bfloat16(), samples, entropy_weight=0.02)
    ours, plain = distances(found, exact), distances({n: value.grad for n, value in half.named_parameters()}, exact)
    assert min(ours) > 1e-4 and max(ours) < 0.03 and sum(ours) < sum(plain)


@pytest.mark.parametrize(
    "settings",
    [("model.enable_gradient_checkpointing=true", "algorithm.adv_estimator=gae"), ("model.lora_rank=2", *KL_LOSS)],
)
def test_paired_passes_repeat_and_the_shared_copies_of_weights_change_no_bit(build, monkeypatch, settings):
    torch.set_num_threads(2)
    settings = *settings, "actor.ppo_max_token_len_per_gpu=12", "actor.ppo_epochs=2", "actor.optim.lr=1e-2"
    first, second = (build(noisy_model("llama").bfloat16(), *settings) for _ in range(2))
    assert first.policy.network.kernels.runs_passes_in_pairs
    assert not any(isinstance(model.network, FSDPModule) for model in first.models)
    for model in second.models:
        monkeypatch.setattr(model.network.kernels, "constant_weights", ExitStack)
    torch.testing.assert_close(gradients(first), gradients(second), atol=0, rtol=0)


def test_the_learner_computes_with_the_weights_that_an_engine_gets(build):
    """The master weights have offsets, which must reach no result."""
    with_offsets, without = (build(noisy_model("qwen2")) for _ in range(2))
    for value in without.policy.parameters.values():
        assert not torch.equal(value, rounded(value))
        value.data = rounded(value.data)
    torch.testing.assert_close(gradients(with_offsets), gradients(without), atol=0, rtol=0)


def test_another_family_is_cast_by_fsdp_and_fused_layers_that_disagree_leave_float32(build, monkeypatch):
    assert isinstance(build(noisy_model("gpt2")).policy.network, FSDPModule)
    monkeypatch.setattr(fused_layers._RmsNorm, "apply", lambda inputs, *_: inputs)
    learner = build(noisy_model("llama").bfloat16(), "model.lora_rank=2")
    assert "computes in float32" in learner.notes[0] and step(learner).metrics["actor/grad_norm"] > 0


@pytest.fixture
def lab(lab):
    """A bfloat16 learner holds a process group until its next run, and other tests start their own."""
    yield lab
    lab.loop.run_until_complete(lab.workers.learners.ranks[0].close())


def test_a_run_repeats_on_any_transport_and_resumes_in_its_precision(lab):
    settings = *STATEFUL, "trainer.total_training_steps=4", "trainer.save_freq=2"
    unbroken = lab.run(*settings, *BFLOAT16)
    assert isinstance(asyncio.run(lab.workers.learners.ranks[0].publish(5, None)), SharedWeights)
    rows = [row for row in metrics_of(unbroken) if row["step"]]
    assert all(0 < row["rollout/log_prob_gap_mean"] < 0.01 and not row["training/inexact"] for row in rows)
    copied = "trainer.weight_transfer=object_store", "rollout.max_num_seqs=3"
    assert_identical(unbroken, lab.run(*settings, *BFLOAT16, *copied))
    assert_identical(unbroken, lab.run(*settings, run_dir=cut_back(unbroken, lab.new_folder(), 2)))
    freed = "trainer.allow_changes=[actor_rollout_ref.rollout.dtype,actor_rollout_ref.actor.fsdp_config.dtype]"
    in_float32 = lab.run(*settings, freed, run_dir=cut_back(unbroken, lab.new_folder(), 2))
    assert metrics_of(in_float32)[-1]["rollout/log_prob_gap_max"] < 1e-4


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_float32_engine_takes_the_weights_of_a_bfloat16_learner(lab, model_folder, family):
    run_dir = lab.run(f"model.path={model_folder(family)}", "actor.fsdp_config.dtype=bfloat16")
    assert metrics_of(run_dir)[-1]["rollout/log_prob_gap_mean"] < 0.03


def test_after_a_sharded_run_the_process_can_fork_as_ray_does(lab, model_folder):
    lab.run(f"model.path={model_folder('gpt2')}", *BFLOAT16)
    lab.loop.run_until_complete(lab.workers.learners.ranks[0].close())
    gc.collect()
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(subprocess.call, ["true"], preexec_fn=lambda: None).result() == 0
