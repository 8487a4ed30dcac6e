"""Router replay and the auxiliary loss, from the torch engine's record to the learner's gradient."""

import asyncio
import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from tests.families import save_family
from tests.family_trial import relative_difference
from tests.integration.test_several_ranks import SETTINGS, uneven_batch
from tests.integration.test_torch_engine import complete, requests
from tests.plans import tiny_plan
from tests.samples import sample, segment, update
from tests.tiny import save_tiny
from verl_ext.core.columns import ROUTED_EXPERTS, PerPosition
from verl_ext.core.episode import Turn
from verl_ext.core.errors import UserError
from verl_ext.core.model_input import ModelInput
from verl_ext.core.sampling import Sampling
from verl_ext.engines.torch.engine import TorchEngine
from verl_ext.engines.torch.model import TorchModel
from verl_ext.engines.torch.runners import PlainRunner
from verl_ext.kernels.prefix_tree import PrefixTree
from verl_ext.learner.learner import Learner
from verl_ext.learner.ranks import Ranks
from verl_ext.models.layers import expert_choices, experts_of
from verl_ext.rollout.policy import PausableEngine, RecordingPolicy, Sampler

R2, R3 = "actor.router_replay.mode=R2", "actor.router_replay.mode=R3"
RECOMPUTED = "model.enable_gradient_checkpointing=true"
RECORDING = Sampling(max_tokens=6, records_routing=True)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: save_family(tmp_path_factory.mktemp(name), name))


def learner_of(path, *settings):
    settings = tiny_plan(path, *SETTINGS, *settings).learner
    return Learner(settings, Ranks(settings.mesh), 10)


def plain_model(path):
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


def watch_experts(model):
    """A list that gets the choices of each call of an experts layer."""
    seen = []
    for layer in experts_of(model).values():
        layer.register_forward_pre_hook(lambda _, arguments: seen.append(expert_choices(arguments, {})))
    return seen


def assert_routed_as_transformers_does(model, tokens, routing):
    seen = watch_experts(model)
    with torch.no_grad():
        model(torch.tensor([tokens[:-1]]))
    assert np.array_equal(np.sort(routing), torch.stack(seen, 1).sort().values)


def gradients_of(learner, samples):
    """The metrics, and the gradients of the last update."""
    seen = {}
    learner.policy._optimizer.register_step_pre_hook(
        lambda *_: seen.update({name: tensor.grad.clone() for name, tensor in learner.policy.parameters.items()})
    )
    return update(learner, samples).metrics, seen


def sampled_by(engine):
    with torch.no_grad():
        ended = complete(engine, batch := requests(3, sampling=RECORDING))
    segments = [
        segment(request.prompt.tokens, answer.tokens, log_probs=answer.log_probs, **answer.columns)
        for request, answer in ((request, ended[request.id]) for request in batch)
    ]
    return segments, lambda: [sample(n, n // 3, n % 2, one) for n, one in enumerate(segments)]


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3", "glm4_moe", "nemotron_h", "gemma4_moe"]
)
def test_on_policy_in_float32_the_engines_routing_leaves_the_gradient_as_it_is(folder_of, family):
    path = folder_of(family)
    with torch.no_grad():
        engine = TorchModel(tiny_plan(path, R3).engine)
    segments, batch = sampled_by(engine)
    assert not engine.notes
    assert_routed_as_transformers_does(
        plain_model(path), segments[-1].tokens, segments[-1].columns[ROUTED_EXPERTS].values
    )
    (_, expected), (metrics, found) = (
        gradients_of(learner_of(path, *mode), batch()) for mode in ((), (R3, RECOMPUTED))
    )
    assert relative_difference(found, expected) < 1e-5 and metrics["rollout/log_prob_gap_max"] < 1e-4


def test_the_engines_plain_path_records_the_same(folder_of):
    with torch.no_grad():
        engine = TorchModel(tiny_plan(folder_of("qwen3_moe"), R3).engine)
        paged, _ = sampled_by(engine)
        engine._load(torch.float32)
    assert isinstance(engine.batcher.runner, PlainRunner)
    for one, other in zip(paged, sampled_by(engine)[0], strict=True):
        assert np.array_equal(one.columns[ROUTED_EXPERTS].values, other.columns[ROUTED_EXPERTS].values)


def test_every_position_is_recorded_once_through_turns_a_pause_and_a_branch(folder_of):
    async def play():
        engine = PausableEngine(await TorchEngine.start(tiny_plan(folder_of("qwen3_moe"), R3).engine, 1))
        policy = RecordingPolicy(Sampler(engine, replace(RECORDING, max_tokens=12), (), None, 0), "key", 0)
        first = Turn(ModelInput([5, 6, 7]), 1)
        second = Turn(ModelInput([8, 9]), 2, first)
        for turn in (first, second, Turn(ModelInput([10]), 3, second), Turn(ModelInput([11, 12]), 4, first)):
            sampling, before = asyncio.create_task(policy.sample(turn, True)), engine.engine.tokens_generated
            if turn is second:
                while engine.engine.tokens_generated == before:
                    await asyncio.sleep(0)
                await engine.pause()
                engine.version += 1
                engine.running.set()
            await sampling
            policy.episode.add(turn)
        await engine.engine.close()
        assert set(second.answer.versions) == {0, 1} and len(second.answer.columns[ROUTED_EXPERTS].values) == 2 + 12
        return policy.episode

    segments = asyncio.run(play()).segments
    assert len(segments) == 2
    for one in segments:
        assert_routed_as_transformers_does(
            plain_model(folder_of("qwen3_moe")), one.tokens, one.columns[ROUTED_EXPERTS].values
        )


def with_random_routing(shape):
    """Siblings agree on the routing of their prompt's first ten tokens only."""
    samples = uneven_batch()
    for number, one in enumerate(samples):
        for sequence in one.sequences:
            scores = np.random.default_rng(number).random((len(sequence.inputs), shape.layers, shape.count))
            scores[:10] = np.random.default_rng(99).random(scores[:10].shape)
            routing = scores.argsort()[..., : shape.per_token].astype(np.uint8)
            sequence.columns[ROUTED_EXPERTS] = PerPosition.ending_with(len(sequence.targets), routing)
    return samples


def _renormalised(weights):
    return weights / weights.sum(-1, keepdim=True)


WEIGHTS_AT = {  # each family's weights of given experts, from its paper
    "qwen3_moe": lambda logits, experts, config: _renormalised(logits.softmax(-1).gather(1, experts)),
    "gpt_oss": lambda logits, experts, config: logits.gather(1, experts).softmax(-1),
    "deepseek_v2": lambda logits, experts, config: logits.softmax(-1).gather(1, experts) * config.routed_scaling_factor,
    "deepseek_v3": lambda logits, experts, config: (
        _renormalised(logits.sigmoid().gather(1, experts)) * config.routed_scaling_factor
    ),
}


@pytest.mark.parametrize("family", WEIGHTS_AT)
@pytest.mark.parametrize("settings", [(RECOMPUTED,), ("model.use_remove_padding=false",)])
def test_other_experts_than_the_routers_own_are_replayed_in_values_and_gradients(folder_of, family, settings):
    network, model = learner_of(folder_of(family), R3, *settings).policy.network, plain_model(folder_of(family))
    sequences = [one.sequences[0] for one in with_random_routing(network.shape.experts)[:3]]
    assert len(PrefixTree(sequences).tokens) == sum(len(one.inputs) for one in sequences) - 2 * 10
    routers = [part for name, part in model.named_modules() if name.endswith(("mlp.gate", "mlp.router"))]
    expected = []
    for sequence in sequences:

        def force(router, arguments, outputs, routing=sequence.routed_experts):
            experts = torch.from_numpy(routing[:, routers.index(router)]).long()
            return outputs[0], WEIGHTS_AT[family](outputs[0], experts, model.config), experts

        hooks = [router.register_forward_hook(force) for router in routers]
        log_probs = model(torch.tensor(sequence.inputs)[None]).logits[0].log_softmax(-1)
        expected.append(log_probs[sequence.predictors, sequence.targets])
        for hook in hooks:
            hook.remove()
    torch.cat(expected).sum().backward()
    found = network(sequences, replays=True).main
    found.sum().backward()
    torch.testing.assert_close(found, torch.cat(expected), atol=5e-5, rtol=0)
    for ours, theirs in zip(network.model.parameters(), model.parameters(), strict=True):
        assert theirs.grad.any() and (ours.grad - theirs.grad).norm() < 2e-4 * theirs.grad.norm() + 1e-5
    assert (network(sequences).main - found).abs().max() > 0.01  # as for the reference, which routes by itself


@pytest.mark.parametrize(
    "settings",
    [(), ("algorithm.rollout_correction.bypass_mode=true",), ("actor.router_aux_loss_coef=0.1", "actor.shuffle=true")],
)
def test_r2_holds_the_old_weights_routing_through_all_updates(folder_of, settings):
    path, samples = folder_of("qwen3_moe"), uneven_batch()
    settings += "actor.optim.lr=0.02", "actor.ppo_mini_batch_size=1", "actor.ppo_epochs=2"
    recorded = learner_of(path, R2, *settings)
    update(recorded, samples)
    sequences = [one.sequences[0] for one in samples]
    for sequence in sequences:
        assert_routed_as_transformers_does(plain_model(path), [*sequence.inputs, 0], sequence.routed_experts)
    with torch.no_grad():
        by_now = recorded.policy.network(sequences).routing.experts()
    assert np.mean(np.concatenate(by_now) != np.concatenate([one.routed_experts for one in sequences])) > 0.3
    given = uneven_batch()
    for one, sequence in zip(given, sequences, strict=True):
        one.sequences[0].columns.update(sequence.columns)
    norms = [
        update(learner_of(path, mode, *settings), batch).metrics["actor/grad_norm"]
        for mode, batch in ((R2, uneven_batch()), (R3, given), ("actor.router_replay.mode=disabled", uneven_batch()))
    ]
    assert norms[0] == pytest.approx(norms[1], rel=2e-3) and norms[0] != pytest.approx(norms[2], rel=1e-2)


@pytest.mark.parametrize(
    "settings",
    [
        ("actor.router_aux_loss_coef=0.5",),
        ("actor.router_aux_loss_coef=0.5", "actor.ppo_max_token_len_per_gpu=1000", RECOMPUTED, R2),
        ("model.override_config={router_aux_loss_coef: 0.5}", "model.use_remove_padding=false"),
    ],
)
def test_the_auxiliary_loss_is_transformers_over_the_mini_batchs_sampled_tokens(folder_of, settings):
    model, samples = plain_model(folder_of("qwen3_moe")), uneven_batch()
    by_sequence = []
    for sequence in (one.sequences[0] for one in samples):
        logits = model(torch.tensor(sequence.inputs)[None], output_router_logits=True).router_logits
        by_sequence.append([layer[sequence.predictors] for layer in logits])
    loss = load_balancing_loss_func(tuple(map(torch.cat, zip(*by_sequence, strict=True))), 8, 2)
    (0.5 * loss).backward()
    for one in samples:  # no advantage, so that this loss is the only one
        one.summary = replace(one.summary, reward=replace(one.summary.reward, score=0.0))
    metrics, found = gradients_of(learner_of(folder_of("qwen3_moe"), "actor.entropy_coeff=0", *settings), samples)
    expected = {name: tensor.grad for name, tensor in model.named_parameters() if tensor.grad is not None}
    assert metrics["actor/router_aux_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert relative_difference({name: found[name] for name in expected}, expected) < 1e-4
    assert metrics["actor/experts/max_load"] > 1


def test_a_router_without_a_top_k_is_refused_as_the_learner_loads(tmp_path):
    with pytest.raises(UserError, match="routers of phimoe do not each choose"):
        learner_of(save_tiny(tmp_path, "phimoe", num_local_experts=4, intermediate_size=64), R3)
