from tests.plans import tiny_plan
from verl_ext.runtime.machine import shortfall
from verl_ext.runtime.ray.placement import Node, Placement

GPUS = "trainer.device=cuda", "trainer.n_gpus_per_node=4", "rollout.tensor_model_parallel_size=2"


def placed(nodes, gpus):
    placement = Placement()
    placement.nodes = [Node(f"{index:056x}", "127.0.0.1", list(gpus), 8) for index in range(1, nodes + 1)]
    return placement


def test_colocated_replicas_take_whole_runs_of_their_learners_gpus():
    plan, placement = tiny_plan("none", *GPUS, "trainer.nnodes=2"), placed(2, "4567")
    assert [(seat.node.id[-1], seat.gpu_index) for seat in placement.learner_seats(plan)] == [
        (n, g) for n in "12" for g in range(4)
    ]
    replicas = {(seat.node.id[-1], "".join(seat.visible_gpus)) for seat in placement.rollout_seats(plan)}
    assert replicas == {(node, gpus) for node in "12" for gpus in ("45", "67")}


def test_a_rollout_pool_has_nodes_of_its_own():
    plan, placement = tiny_plan("none", *GPUS, "rollout.nnodes=1"), placed(2, "0123")
    assert {seat.node.id[-1] for seat in placement.learner_seats(plan)} == {"1"}
    assert [seat.node.id[-1] for seat in placement.rollout_seats(plan)] == ["2", "2"]
    assert shortfall(plan, 8) is None and "8 GPU(s); available: this machine, with 4" in shortfall(plan, 4)


def test_on_cpu_both_sides_get_every_core_and_see_no_gpu():
    plan, placement = tiny_plan("none"), placed(1, "")
    for seat in placement.learner_seats(plan) + placement.rollout_seats(plan):
        variables = seat.actor_options(plan)["runtime_env"]["env_vars"]
        assert (variables["OMP_NUM_THREADS"], variables["CUDA_VISIBLE_DEVICES"]) == ("8", "")
