"""Sequence parallelism and the choice of a path, on four real ranks over gloo."""

import functools
import random

import numpy as np
import pytest
import torch
from torch.distributed.tensor import DTensor

from tests.families import save_family
from tests.family_trial import relative_difference
from tests.plans import tiny_plan
from tests.ranks import rank_processes
from tests.samples import masked_samples, sample, segment
from verl_ext.core.seeding import Generators
from verl_ext.kernels.cpu.kernels import CpuKernels
from verl_ext.learner.learner import Learner
from verl_ext.learner.ranks import Ranks

SETTINGS = "data.train_batch_size=3", "trainer.max_log_prob_gap=0", "actor.optim.clip_grad=1e9"
SETTINGS += "actor.ppo_max_token_len_per_gpu=60", "actor.entropy_coeff=0.1"
ALL_MODELS = "algorithm.adv_estimator=gae", "actor.use_kl_loss=true", "model.enable_gradient_checkpointing=true"


@pytest.fixture(scope="module")
def on_four_ranks():
    with rank_processes(4) as run:
        yield run


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: save_family(tmp_path_factory.mktemp(name), name))


def split_by(size):
    return f"actor.ulysses_sequence_parallel_size={size}"


def uneven_batch():
    """Siblings share a prompt longer than a rank's slice, and one episode has a hole."""
    rng, samples = random.Random(0), []
    for draw, lengths in enumerate([(1, 30, 7), (2, 45, 3), (11, 1, 20)]):
        prompt = rng.choices(range(4, 44), k=19 + 14 * draw)
        for n, length in enumerate(lengths):
            turns = [rng.choices(range(4, 44), k=size) for size in ([length, 5, 4] if length == 7 else [length])]
            samples.append(sample(f"{draw}/{n}", draw, n % 2, segment(prompt, *turns)))
    return samples


def update(learner, samples):
    batch, by_key = [episode.summary for episode in samples], {episode.summary.key: episode for episode in samples}
    local_samples = [by_key[episode.key] for episode, _ in learner.local_episodes(batch, 1)]
    for episode, (_, pack) in zip(local_samples, learner.local_episodes(batch, 1), strict=True):
        episode.micro_batch = pack
    return learner.update(1, batch, local_samples, 0.1).metrics


def metrics_and_gradients(build, batch=uneven_batch):
    learner, seen = build(), {}

    def record(role, model, *_):
        for name, parameter in model.parameters.items():
            seen[f"{role}.{name}"] = (
                parameter.grad.full_tensor() if isinstance(parameter.grad, DTensor) else parameter.grad
            ).clone()

    for role, model in (("policy", learner.policy), ("critic", learner.critic)):
        if model:
            model._optimizer.register_step_pre_hook(functools.partial(record, role, model))
    metrics = update(learner, batch())
    return (
        metrics,
        {name: gradient.numpy() for name, gradient in seen.items()},
        learner.ranks.sequence_parallel_size,
        learner.notes,
    )


def test_split_sequences_take_their_own_rows_of_the_sampling_masks(on_four_ranks, folder_of):
    path, settings = folder_of("llama"), (*SETTINGS, "actor.use_kl_loss=true")
    alone = tiny_plan(path, *settings).learner
    with Generators(0):
        expected, gradients, *_ = metrics_and_gradients(lambda: Learner(alone, Ranks(alone.mesh), 10), masked_samples)
    for size in (2, 4):
        (metrics, found, used, _), *_ = on_four_ranks(
            path, [*settings, split_by(size)], metrics_and_gradients, masked_samples
        )
        assert used == size
        for name in ("rollout/log_prob_gap_mean", "rollout/sampling_mask_size_mean", "actor/entropy"):
            assert metrics[name] == pytest.approx(expected[name], rel=1e-5)
        torch.testing.assert_close(found, gradients, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", ALL_MODELS),  # like most here, it has two key heads
        ("gemma2", ()),
        ("gemma4_text", ("model.enable_gradient_checkpointing=true",)),  # whose later layers use earlier ones' keys
        ("gpt_oss", ("actor.fsdp_config.fsdp_size=2",)),
        ("deepseek_v3", ("model.lora_rank=2",)),
        ("qwen3_5_wrapper", ("model.enable_gradient_checkpointing=true",)),
        (
            "qwen2",
            ("model.override_config={num_attention_heads: 2, num_key_value_heads: 1, head_dim: 64}",),
        ),  # idle ranks
    ],
)
def test_split_sequences_give_the_loss_and_gradients_of_whole_ones(on_four_ranks, folder_of, family, settings):
    path, settings = folder_of(family), (*SETTINGS, *settings)
    alone = tiny_plan(path, *settings).learner
    with Generators(0):
        metrics, gradients, *_ = metrics_and_gradients(lambda: Learner(alone, Ranks(alone.mesh), 10))
    expected = {
        name: value for name, value in metrics.items() if not name.startswith(("perf/", "timing_s/", "actor/experts"))
    }
    for size in (1, 2, 4):
        (metrics, found, used, _), *others = on_four_ranks(path, [*settings, split_by(size)], metrics_and_gradients)
        assert used == size
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=2e-4, abs=2e-5)
        for role in {name.partition(".")[0] for name in gradients}:
            pair = [
                {n: torch.from_numpy(by_name[n]) for n in gradients if n.startswith(role)}
                for by_name in (found, gradients)
            ]
            assert relative_difference(*pair) < 1e-4
        assert all(np.array_equal(other[1][name], found[name]) for other in others for name in found)


def kept_for_backward(build):
    """Bytes of the activations of one long episode, and the tokens of the longest pass."""
    learner, storages = build(), {}
    weights = {parameter.numel() for parameter in learner.policy.parameters.values()}

    def keep(tensor):
        if tensor.numel() not in weights:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        long = [sample(n, 0, n, segment([5 + n] * 100, range(4, 205))) for n in range(2)]
        learner.policy.network(long[0].sequences)
    metrics = update(learner, long)
    return sum(storages.values()), metrics["perf/longest_pass_tokens"], metrics["perf/busy_share"]


def test_a_ranks_activations_fall_by_the_size_of_the_split(on_four_ranks, folder_of):
    found = {n: max(on_four_ranks(folder_of("llama"), [*SETTINGS, split_by(n)], kept_for_backward)) for n in (1, 2, 4)}
    for size, (activations, tokens, busy_share) in found.items():
        assert (tokens, busy_share) == (300 / size, 0.5 if size == 1 else 1)  # two episodes cannot feed four ranks
        assert activations == pytest.approx(found[1][0] / size, rel=0.2)


def path_with_one_faulty_kernel(build):
    stock = CpuKernels.attention
    if torch.distributed.get_rank() == 2:  # as with another build of a kernel on one node
        CpuKernels.attention = lambda *arguments: lambda *parts: 2 * stock(*arguments)(*parts)
    try:
        learner = build()
    finally:
        CpuKernels.attention = stock
    return learner.policy.network.packed, learner.notes, update(learner, uneven_batch())["actor/grad_norm"]


def test_what_one_ranks_probe_finds_decides_the_path_of_all(on_four_ranks, folder_of):
    results = on_four_ranks(folder_of("llama"), [*SETTINGS, split_by(2)], path_with_one_faulty_kernel)
    packed, notes, norm = results[0]
    assert results == [results[0]] * 4 and not packed and norm > 0
    assert "packing changes its output" in notes[0] and "not split" in notes[1]
