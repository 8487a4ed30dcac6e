"""What can be known of the GPU presets on a CPU: memory on fake tensors, collectives in a fake group, placement."""

import copy
import json
import subprocess
import sys

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from tests.commands import ROOT, run
from tests.integration.test_reward_model import judged_by
from tests.integration.test_several_ranks import ALL_MODELS, SETTINGS, split_by, uneven_batch, update
from tests.plans import spell, tiny_plan
from tests.pretend import lone_rank, trusting_probes
from tests.published_sizes import PRESETS, config_of, plan_and_shape
from tests.traces import on_gpus_of, trace
from verl_ext.config.memory import estimate_memory
from verl_ext.core.seeding import Generators
from verl_ext.core.shape import Sizes
from verl_ext.learner.learner import Learner


@pytest.mark.parametrize(
    ("preset", "recomputes"),
    [*((preset, True) for preset in PRESETS), ("qwen3_one_gpu", False), ("qwen3_30b_one_node", False)],
)
def test_a_presets_estimate_is_within_a_tenth_of_its_traced_peak(preset, recomputes):
    plan, _ = plan_and_shape(preset, *spell([f"model.enable_gradient_checkpointing={recomputes}"]))
    traced = trace(plan, config_of(preset, num_hidden_layers=4))
    assert traced.estimate == pytest.approx(traced.peak, rel=0.1)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_fits_its_gpus(preset):
    plan, shape = plan_and_shape(preset)
    with on_gpus_of(24 if preset == "gsm8k_one_gpu" else 79):
        assert not estimate_memory(plan, Sizes(shape)).shortfall


def test_a_run_that_the_estimate_finds_too_large_is_warned_and_not_refused(lab):
    with on_gpus_of(1e-4):
        warnings = (lab.run("trainer.total_training_steps=1") / "warnings.jsonl").read_text()
    assert "probably not fit" in warnings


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
