import errno
import os
import resource
from contextlib import ExitStack

import pytest
import torch

from tests.integration.test_learner import NO_GAP_LIMIT, step
from tests.plans import tiny_plan
from verl_ext.core.seeding import Generators
from verl_ext.learner.learner import Learner
from verl_ext.learner.ranks import Ranks
from verl_ext.weights.sender import Sender
from verl_ext.weights.shards import CopiedShards
from verl_ext.weights.shared_memory import move_to_shared_memory


def sender_of(plan, parameters):
    shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
    return Sender(plan.weights, CopiedShards, parameters, shapes, None, torch.device("cpu"))


@pytest.fixture
def lifetime():
    with Generators(0), ExitStack() as stack:
        yield stack


@pytest.mark.parametrize("settings", [(), ("model.lora_rank=3",)])
def test_readers_see_the_bits_of_a_learner_that_does_not_share(model_folder, lifetime, settings):
    plan = tiny_plan(model_folder(), "data.train_batch_size=3", "actor.optim.lr=1e-2", NO_GAP_LIMIT, *settings)
    sharing, private = (Learner(plan.learner, Ranks(plan.learner.mesh), 10) for _ in range(2))
    sender = sender_of(plan, sharing.policy.parameters)
    lifetime.callback(sender.close)
    shared = sender.publish(0, {})
    for number in (1, 2):
        assert step(sharing, number).fingerprint == step(private, number).fingerprint
        [found] = shared.buckets()
        torch.testing.assert_close(found, private.policy.parameters, atol=0, rtol=0)


def test_buckets_are_bounded_and_tensors_aligned(lifetime):
    parameters = {name: torch.nn.Parameter(torch.randn(100_001)) for name in "abc"}
    sender = sender_of(tiny_plan("model", "rollout.weight_bucket_mib=1"), parameters)
    lifetime.callback(sender.close)
    buckets = sender.publish(0, {}).buckets()
    assert [list(bucket) for bucket in buckets] == [["a", "b"], ["c"]]
    assert {parameter.data_ptr() % 64 for parameter in parameters.values()} == {0}


def test_a_limit_on_file_sizes_leaves_the_parameters_alone(lifetime):
    parameter = torch.nn.Parameter(torch.ones(2**23))
    before, limits = parameter.data_ptr(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        shared = move_to_shared_memory({"weight": parameter}, [["weight"]])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert shared is None and parameter.data_ptr() == before


def test_a_refused_memfd_leaves_the_parameters_alone(monkeypatch):
    def refuse(name):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "memfd_create", refuse)
    parameter = torch.nn.Parameter(torch.ones(4))
    before = parameter.data_ptr()
    assert move_to_shared_memory({"weight": parameter}, [["weight"]]) is None
    assert parameter.data_ptr() == before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_parameters_that_are_not_float32_are_left_alone(dtype):
    parameter = torch.nn.Parameter(torch.ones(4, dtype=dtype))
    assert move_to_shared_memory({"weight": parameter}, [["weight"]]) is None
    assert parameter.dtype == dtype


def test_only_a_lone_learner_with_float32_masters_that_takes_turns_with_its_engines_shares():
    assert tiny_plan("model").weights.in_place and not tiny_plan("model", "rollout.nnodes=1").weights.in_place
    others = "trainer.max_staleness=1", "trainer.num_learners=2", "rollout.dtype=bfloat16"
    assert [setting for setting in others if tiny_plan("model", setting).weights.in_place] == []
    schedules = "trainer.schedule=free", "trainer.schedule=partial"
    assert [tiny_plan("model", one, "trainer.max_staleness=1").weights.in_place for one in schedules] == [False, True]
    both = "rollout.dtype=bfloat16", "actor.fsdp_config.dtype=bfloat16"
    assert tiny_plan("model", *both).weights.in_place
    assert not tiny_plan("model", *both, "rollout.name=vllm").weights.in_place
