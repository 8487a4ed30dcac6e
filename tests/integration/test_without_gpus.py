"""What can be known of the GPU presets on a CPU: memory on fake tensors, collectives in a fake group, placement."""

import copy
import json
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from tests.commands import ROOT, run
from tests.integration.test_reward_model import judged_by
from tests.integration.test_several_ranks import ALL_MODELS, SETTINGS, split_by, uneven_batch, update
from tests.plans import spell, tiny_plan
from tests.pretend import fused_attention, lone_rank, trusting_probes
from tests.published_sizes import PRESETS, config_of, plan_and_shape
from tests.samples import sequence
from verl_ext.config.memory import GIB, estimate_memory
from verl_ext.core.seeding import Generators
from verl_ext.core.shape import Sizes
from verl_ext.kernels.base import Kernels
from verl_ext.learner import building, network
from verl_ext.learner.learner import Learner
from verl_ext.learner.sharded_model import local


class TotalTracker(MemTracker):
    """Without the figures for each module, which take minutes."""

    _pre_fw_hook = _post_fw_hook = _pre_bw_hook = _post_bw_hook = lambda *_: None


def traced_peak(plan, config):
    """Bytes of a rank in the second of two full passes, beside the first one's gradients and AdamW's moments."""
    settings = plan.learner.replace(mesh=plan.learner.mesh.replace(device="cpu"))
    tokens = max(plan.config.actor.ppo_max_token_len_per_gpu * plan.sequence_ranks, plan.max_length)
    gpu_kernels = patch.object(network, "kernels_for", lambda _: Kernels())
    with lone_rank(settings.mesh) as ranks, gpu_kernels, fused_attention(), trusting_probes(), Generators(0):
        if plan.sequence_ranks > 1:
            ranks.split_sequences(plan.sequence_ranks)
        with FakeTensorMode(allow_non_fake_inputs=True):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
            with patch.object(network.Network, "choose_path"):
                policy = building._shard(model, lambda tensor: tensor.data, settings, ranks)
            policy.use_tree(True)
            policy.chunked, policy.split = True, ranks.split
            shards, tracker = [local(tensor) for tensor in policy.parameters()], TotalTracker()
            tracker.track_external(*shards)
            with tracker:
                for _ in range(2):
                    policy([sequence(np.arange(200), np.arange(tokens - 199))])[0].sum().backward()
    return max(usage["Total"] for usage in tracker.get_tracker_snapshot("peak").values()) + 2 * sum(
        tensor.nbytes for tensor in shards
    )


@pytest.mark.parametrize("preset", PRESETS)
def test_a_presets_estimate_is_within_a_tenth_of_its_traced_peak(preset):
    plan, shape = plan_and_shape(preset)
    memory = estimate_memory(plan, Sizes(shape))
    estimate, traced = (memory.learner_state + memory.activations) / GIB, traced_peak(plan, config_of(preset)) / GIB
    assert estimate == pytest.approx(traced, rel=0.1)
    assert not memory.shortfall


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if "c10d" in operation.namespace:
            self.seen.append(str(operation))
        return operation(*arguments, **keywords or {})


def test_ranks_of_64_make_the_same_collectives_though_most_have_no_episode(model_folder):
    chosen = *SETTINGS, *ALL_MODELS, "trainer.num_learners=64", split_by(2), "actor.ppo_mini_batch_size=2"
    settings, told_by_first = tiny_plan(model_folder(), *chosen).learner, []

    def collectives_of(rank):
        def gather(value):
            collectives.seen.append("gather")
            if rank == 0:
                told_by_first.append(copy.deepcopy(value))
            return [told_by_first[collectives.seen.count("gather") - 1], *[value] * 63]

        with lone_rank(settings.mesh, rank) as ranks, trusting_probes(), Generators(0), Collectives() as collectives:
            ranks.gather = gather
            update(Learner(settings, ranks, 10), uneven_batch())
        return collectives.seen

    first, *others = map(collectives_of, (0, 1, 7, 63))
    assert others == [first] * 3 and len(set(first)) >= 5


LOOK = """
import asyncio, json, os, sys
from tests.published_sizes import plan_and_shape
from verl_ext.runtime.ray.session import ray_session

class Look:
    async def gpus(self):
        return os.environ["CUDA_VISIBLE_DEVICES"], os.environ.get("PYTORCH_CUDA_ALLOC_CONF")

async def main(plan):
    from verl_ext.runtime.ray.actors import spawn
    from verl_ext.runtime.ray.placement import Placement
    await (placement := Placement(plan.cluster)).reserve()
    places = [*placement.learner_places()[-1:], *placement.rollout_places(), *placement.reward_places()]
    workers = [spawn("", "Look", Look, placement.actor_options(place, trains=not n)) for n, place in enumerate(places)]
    return await asyncio.gather(*(worker.call.gpus() for worker in workers))

with ray_session({"num_gpus": 8, "num_cpus": 3}, joins=False):
    print(json.dumps(asyncio.run(main(plan_and_shape("dapo_7b_one_node", *sys.argv[1:])[0]))))
"""


def test_three_pools_divide_eight_gpus_that_ray_is_only_told_of(tmp_path):
    pools = "trainer.n_gpus_per_node=2", "rollout.nnodes=1", "rollout.n_gpus_per_node=4"
    pools += "rollout.tensor_model_parallel_size=2", *judged_by("judge"), "reward_model.enable_resource_pool=true"
    command = [sys.executable, "-c", LOOK, *spell([*pools, f"trainer.default_local_dir={tmp_path}"])]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True, timeout=300).stdout
    gpus, allocators = zip(*json.loads(output.splitlines()[-1]), strict=True)
    assert [ids.count(",") + 1 for ids in gpus] == [2, 2, 2, 1, 1] and sorted(",".join(gpus).split(",")) == list(
        "01234567"
    )
    assert allocators == ("expandable_segments:True", None, None, None, None)


def test_the_cpu_form_of_check_gpu_passes_without_ray(tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError('There is no Ray.')")
    output = run(
        ["--cpu"],
        tmp_path / "log",
        module="benchmarks.check_gpu",
        env={"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"},
    )
    assert "a resume gives the same bits" in output and output.count("tokens a second") == 3
