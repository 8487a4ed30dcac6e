"""Expert parallelism on real ranks over gloo, against one process."""

import functools

import numpy as np
import pytest
import torch

from tests.families import save_family
from tests.family_trial import relative_difference
from tests.integration.test_several_ranks import ALL_MODELS, SETTINGS, split_by, uneven_batch, update
from tests.plans import tiny_plan
from tests.ranks import rank_processes
from verl_ext.checkpoint.shards import ShardReader
from verl_ext.core.seeding import Generators
from verl_ext.learner import persistence
from verl_ext.learner.learner import Learner
from verl_ext.learner.ranks import Ranks
from verl_ext.models.layers import expert_choices, experts_of, routers_of

RECOMPUTED = "model.enable_gradient_checkpointing=true"
CLIPPED = "actor.optim.clip_grad=0.01"


@pytest.fixture(scope="module")
def on_ranks():
    with rank_processes(4) as run:
        yield run


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name, **changes: save_family(tmp_path_factory.mktemp(name), name, **changes))


def divided_by(size):
    return f"actor.expert_parallel_size={size}"


def alone(path, settings, function, *arguments):
    learner = tiny_plan(path, *settings).learner
    with Generators(0):
        return function(lambda: Learner(learner, Ranks(learner.mesh), 10), *arguments)


def gradient_shards(build, prepare=None):
    """The metrics, and for each update this rank's rows of every gradient as the optimizer gets it."""
    learner, seen = build(), {}
    if prepare:
        prepare(learner)

    def record(role, model, *_):
        for name, parameter in model.parameters.items():
            values, first_row, _ = model._shard(name, parameter.grad)
            seen[f"{role}.{name} of update {model.updates}"] = first_row, values.float().numpy().copy()

    for role, model in (("policy", learner.policy), ("critic", learner.critic)):
        if model:
            model._optimizer.register_step_pre_hook(functools.partial(record, role, model))
    metrics = update(learner, uneven_batch())
    run_here = [layer.num_experts for layer in experts_of(learner.policy.network).values()]
    return metrics, seen if learner.ranks.owns_shard else {}, run_here, learner.notes


def whole(results):
    """Join the ranks' shards by the rows that each says it has."""
    by_rank = [shards for _, shards, *_ in results if shards]
    ordered = {name: sorted((shards[name] for shards in by_rank), key=lambda shard: shard[0]) for name in by_rank[0]}
    return {name: torch.from_numpy(np.concatenate([rows for _, rows in parts])) for name, parts in ordered.items()}


def assert_same_update(results, expected, tolerance=1e-4):
    found, wanted = whole(results), whole([expected])
    for kind in ("experts.", "gate.", "router.", ""):  # apart, since the experts' gradients are the smaller ones
        if names := [name for name in wanted if kind in name]:
            assert relative_difference(*({name: side[name] for name in names} for side in (found, wanted))) < tolerance
    for name in expected[0].keys() & {"actor/grad_norm", "actor/entropy", "actor/kl_loss", "actor/router_aux_loss"}:
        assert results[0][0][name] == pytest.approx(expected[0][name], rel=tolerance, abs=1e-6)
    assert results[0][3] == expected[3]  # no fast path was lost


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", (CLIPPED,)),
        ("mixtral", ALL_MODELS),
        ("gpt_oss", (RECOMPUTED, CLIPPED)),  # its experts have biases, and transposed matrices
        ("deepseek_v3", (RECOMPUTED,)),  # a dense layer, shared experts, and a router that picks groups
        ("glm4_moe", ("model.use_remove_padding=false",)),
        ("nemotron_h", ()),  # experts without a gate, beside recurrent layers
        ("gemma4_moe", ()),
    ],
)
def test_gradients_equal_those_of_one_process(on_ranks, folder_of, family, settings):
    path, settings = folder_of(family), (*SETTINGS, *settings)
    expected = alone(path, settings, gradient_shards)
    assert CLIPPED not in settings or expected[0]["actor/grad_norm"] > 0.1
    for ranks, size in ((2, 2), (4, 2), (4, 4)):
        results = on_ranks(path, [*settings, divided_by(size)], gradient_shards, count=ranks)
        assert all(run_here == [count // size for count in expected[2]] for _, _, run_here, _ in results)
        assert_same_update(results, expected)


@pytest.mark.parametrize(
    "settings",
    [
        (split_by(2), divided_by(4), RECOMPUTED),
        (split_by(4), divided_by(2)),
        ("actor.fsdp_config.fsdp_size=2", divided_by(2), CLIPPED),
        ("model.lora_rank=2", "actor.use_kl_loss=true", divided_by(2), RECOMPUTED),
        (split_by(2), divided_by(2), "actor.router_aux_loss_coef=0.5"),
        (split_by(2), divided_by(2), "actor.router_replay.mode=R2", "actor.ppo_mini_batch_size=2", RECOMPUTED),
    ],
)
def test_it_goes_with_the_learners_other_features(on_ranks, folder_of, settings):
    path, settings = folder_of("qwen3_moe"), (*SETTINGS, *settings)
    expected = alone(path, [*settings, divided_by(1)], gradient_shards)
    assert_same_update(on_ranks(path, settings, gradient_shards), expected)


@pytest.mark.parametrize(("experts", "size"), [(6, 2), (2, 2), (5, 4)])
def test_the_ranks_need_not_divide_the_experts(on_ranks, folder_of, experts, size):
    path = folder_of("mixtral", num_local_experts=experts, num_experts_per_tok=min(2, experts))
    results = on_ranks(path, [*SETTINGS, divided_by(size)], gradient_shards)
    assert_same_update(results, alone(path, SETTINGS, gradient_shards))


def starve_all_but_two_experts(learner):
    def check(layer, arguments):
        assert expert_choices(arguments, {}).max() < 2

    for router, layer in zip(
        routers_of(learner.policy.network), experts_of(learner.policy.network).values(), strict=True
    ):
        router.e_score_correction_bias[:2] += 100
        layer.register_forward_pre_hook(check)


@pytest.mark.parametrize("size", [2, 4])
def test_a_rank_that_receives_no_tokens_stays_in_step(on_ranks, folder_of, size):
    path, settings = folder_of("deepseek_v3"), (*SETTINGS, RECOMPUTED)
    results = on_ranks(path, [*settings, divided_by(size)], gradient_shards, starve_all_but_two_experts)
    assert_same_update(results, alone(path, settings, gradient_shards, starve_all_but_two_experts))


def test_bfloat16_keeps_the_fast_paths_and_the_gradients_size(on_ranks, folder_of):
    path, settings = folder_of("qwen3_moe"), (*SETTINGS, "actor.fsdp_config.dtype=bfloat16", RECOMPUTED)
    undivided, divided = (on_ranks(path, [*settings, divided_by(size)], gradient_shards, count=2) for size in (1, 2))
    assert relative_difference(whole(divided), whole(undivided)) < 0.03
    assert not divided[0][3]


def first_fingerprint(build):
    return build().policy.fingerprint()


def test_the_offsets_for_rounding_do_not_depend_on_the_ranks(on_ranks, folder_of):
    path, settings = folder_of("qwen3_moe", num_experts=6), ("actor.fsdp_config.dtype=bfloat16",)
    [undivided] = on_ranks(path, settings, first_fingerprint, count=1)
    assert (
        on_ranks(path, [*settings, divided_by(2)], first_fingerprint)[0]
        == undivided
        != alone(path, (), first_fingerprint)
    )


def train(build, load, save):
    """Resume, write what was loaded, make an update, and write again. Return both fingerprints."""
    learner, fingerprints = build(), []
    if load:
        persistence.restore(learner, load, with_reference=False)
    for folder in (save / "before", save / "after"):
        folder.mkdir(parents=True, exist_ok=True)
        persistence.Snapshot(learner, {}, True, None, persistence.random_state_of(learner)).write(folder)
        fingerprints.append(learner.policy.fingerprint())
        update(learner, uneven_batch())
    return fingerprints


def stored(folder):
    readers = {part: ShardReader(folder / "actor" / part) for part in ("model", "optimizer")}
    return {(part, name): reader.read(name) for part, reader in readers.items() for name in reader.shapes}


@pytest.mark.parametrize("experts", [8, 6])
def test_a_checkpoint_resumes_under_any_size_and_repeats_under_its_own(on_ranks, folder_of, tmp_path, experts):
    path, settings = folder_of("qwen3_moe", num_experts=experts), (*SETTINGS, "actor.optim.lr=1e-3")
    first = on_ranks(path, [*settings, divided_by(2)], train, None, tmp_path / "first")[0]
    assert on_ranks(path, [*settings, divided_by(2)], train, None, tmp_path / "again")[0] == first
    saved = stored(tmp_path / "first/after")
    assert len(saved["model", "model.layers.0.mlp.experts.down_proj"]) == experts
    for ranks, size in ((4, 4), (2, 2), (2, 1)):
        folder = tmp_path / f"{ranks}-{size}"
        resumed = on_ranks(path, [*settings, divided_by(size)], train, tmp_path / "first/after", folder, count=ranks)[0]
        assert resumed[0] == first[1] != resumed[1]
        torch.testing.assert_close(stored(folder / "before"), saved, rtol=0, atol=0)
