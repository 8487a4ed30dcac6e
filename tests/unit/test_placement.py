from tests.plans import tiny_plan
from verl_ext.config.checks import missing_resources
from verl_ext.runtime.ray.placement import Node, Placement

GPUS = "trainer.device=cuda", "trainer.n_gpus_per_node=4", "rollout.tensor_model_parallel_size=2"


def placed(plan, nodes, gpus):
    placement = Placement(plan.cluster)
    placement.nodes = [Node(f"{index:056x}", "127.0.0.1", list(gpus), 8) for index in range(1, nodes + 1)]
    return placement


def test_colocated_replicas_take_whole_runs_of_their_learners_gpus():
    placement = placed(tiny_plan("none", *GPUS, "trainer.nnodes=2"), 2, "4567")
    assert [(place.node.id[-1], place.gpu_index) for place in placement.learner_places()] == [
        (n, g) for n in "12" for g in range(4)
    ]
    replicas = {(place.node.id[-1], "".join(place.visible_gpus)) for place in placement.rollout_places()}
    assert replicas == {(node, gpus) for node in "12" for gpus in ("45", "67")}


def test_a_rollout_pool_has_nodes_of_its_own():
    placement = placed(plan := tiny_plan("none", *GPUS, "rollout.nnodes=1"), 2, "0123")
    assert {place.node.id[-1] for place in placement.learner_places()} == {"1"}
    assert [place.node.id[-1] for place in placement.rollout_places()] == ["2", "2"]
    assert "needs" not in str(
        missing_resources(plan, 8)
    ) and "8 GPU(s); available: this machine, with 4" in missing_resources(plan, 4)


def test_on_cpu_both_sides_get_every_core_and_see_no_gpu():
    placement = placed(tiny_plan("none"), 1, "")
    for place in placement.learner_places() + placement.rollout_places():
        variables = placement.actor_options(place)["runtime_env"]["env_vars"]
        assert (variables["OMP_NUM_THREADS"], variables["CUDA_VISIBLE_DEVICES"]) == ("8", "")
