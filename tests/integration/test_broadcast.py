"""Weights sent rank to engine over gloo, as they are over NCCL on GPUs."""

import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch

from tests.commands import ROOT, assert_identical, steps_done
from tests.integration.test_resume import from_step
from tests.task import STATEFUL, metrics_of, task_settings
from verl_ext.core.errors import WorkerLost
from verl_ext.system.rendezvous import open_store
from verl_ext.weights.broadcast import Broadcaster, Layout, Listener, Transmission
from verl_ext.weights.pair_groups import ENGINE, LEARNER, PairGroup, Rendezvous, open_nccl_group

BROADCAST, OBJECT_STORE = "trainer.weight_transfer=broadcast", "trainer.weight_transfer=object_store"
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "settings",
    [
        ("trainer.max_staleness=0",),
        ("trainer.max_staleness=2",),
        ("trainer.max_staleness=1", "model.lora_rank=3", "ref.update_freq=0"),
        ("rollout.dtype=bfloat16", "actor.fsdp_config.model_dtype=bfloat16", "actor.fsdp_config.fsdp_size=1"),
    ],
    ids=["synchronous", "stale", "lora", "bfloat16 replicas"],
)
def test_both_transports_give_the_same_bytes_and_resume_each_other(pair, settings):
    settings = *STATEFUL, "trainer.total_training_steps=5", "trainer.save_freq=3", *settings
    fetched, sent = pair.run(*settings, OBJECT_STORE), pair.run(*settings, BROADCAST, "trainer.profile_steps=[2]")
    assert_identical(fetched, sent)
    assert '"broadcast"' in next(sent.glob("profile/*")).read_text()
    assert_identical(
        pair.run(*settings, BROADCAST, *from_step(fetched, 3)), pair.run(*settings, OBJECT_STORE, *from_step(sent, 3))
    )


def test_experts_in_many_buckets_keep_up_with_the_free_schedule(pair, model_folder):
    model = model_folder("qwen3_moe", num_experts=5, num_experts_per_tok=2, moe_intermediate_size=700)
    free = "trainer.schedule=free", "trainer.max_staleness=1", "trainer.total_training_steps=4"
    steps = metrics_of(
        pair.run(
            f"model.path={model}",
            "rollout.weight_bucket_mib=1",
            BROADCAST,
            *free,
            "algorithm.filter_groups.metric=spread",
        )
    )[1:]
    assert len(steps) == 4 and all(row["perf/weight_sync_s"] > 0 for row in steps)


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_replica_that_is_lost_gets_its_version_again(pair, staleness):
    async def kill_one(_, run_dir):
        while steps_done(run_dir) < 2:
            await asyncio.sleep(0.005)
        pair.workers.replicas.workers[1].kill()

    settings, before = (*STATEFUL, f"trainer.max_staleness={staleness}"), pair.workers.replicas.workers
    assert_identical(pair.run(*settings, OBJECT_STORE), pair.run(*settings, BROADCAST, meanwhile=kill_one))
    assert [worker in before for worker in pair.workers.replicas.workers] == [True, False]


@pytest.mark.parametrize("shares_device", [False, True])
def test_a_pair_group_that_breaks_in_mid_send_disturbs_no_other(shares_device):
    """On one device, both ends map one buffer: shared memory here, CUDA IPC on a GPU."""
    buckets = [{f"{n}.{m}": torch.full((3 + m, 5), n + m / 8).bfloat16() for m in range(3)} for n in range(4)]
    layout = Layout.of(
        [{name: tensor.shape for name, tensor in bucket.items()} for bucket in buckets], torch.bfloat16, 1
    )
    store = open_store("127.0.0.1", timedelta(seconds=60))
    peers = [Rendezvous(name, "127.0.0.1", store.port, shares_device, 60) for name in ("breaks", "holds")]
    sender, breaks, holds = Broadcaster(layout, None, CPU), Listener(CPU), Listener(CPU)

    def take_one_and_leave():
        next(breaks.buckets(Transmission(peers[0], layout)))
        breaks.close()

    with ThreadPoolExecutor(2) as engines:
        leaving = engines.submit(take_one_and_leave)
        for receivers in (peers, peers[1:]):
            arriving = engines.submit(list, holds.buckets(Transmission(peers[1], layout)))
            sender.send(buckets, receivers)
            torch.testing.assert_close(arriving.result(), buckets, atol=0, rtol=0)
        leaving.result()
        sender.close()
        with pytest.raises(WorkerLost, match="broadcast from the learners failed"):
            next(holds.buckets(Transmission(peers[1], layout)))


def test_a_learner_learns_of_a_lost_engine_without_waiting_for_nccl():
    """NCCL does not notice that its peer is gone, so here the weights go to a group that must never be waited for."""
    store = open_store("127.0.0.1", timedelta(seconds=60))
    peer = Rendezvous("pair", "127.0.0.1", store.port, False, 60)
    with ThreadPoolExecutor(2) as ends:
        learner, engine = ends.map(lambda end: PairGroup(peer, end, CPU), (LEARNER, ENGINE))
    never = SimpleNamespace(wait=lambda _: pytest.fail("The learner waited for NCCL."))
    learner._data = SimpleNamespace(broadcast=lambda *_: never)
    wait = learner.send(torch.zeros(8, dtype=torch.uint8))
    engine.close()
    with pytest.raises(RuntimeError, match="by peer"):
        wait()


def test_only_a_pairs_nccl_group_is_made_without_a_watchdog(monkeypatch):
    monkeypatch.setattr("verl_ext.weights.pair_groups.nccl_options", lambda _: None)
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", lambda *_: dict(os.environ), raising=False)
    assert open_nccl_group(None, LEARNER, timedelta(seconds=1))["TORCH_NCCL_BLOCKING_WAIT"] == "1"
    assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ


def test_two_hosts_give_the_bytes_of_one(pair, tmp_path):
    if subprocess.run(["unshare", "-rn", "true"], check=False).returncode:
        pytest.skip("This system allows no network namespaces.")
    settings = *STATEFUL, "trainer.max_staleness=2", "trainer.total_training_steps=4"
    hosts = "trainer.num_learners=2", "rollout.nnodes=1", "rollout.num_workers=2", "reward.num_workers=0", BROADCAST
    arguments = task_settings(pair.folder, pair.model, tmp_path / "run", *settings, *hosts)
    command = ["unshare", "-rnpf", "--mount-proc", "--kill-child", sys.executable, "-m", "tests.two_hosts", *arguments]
    fresh = {name: value for name, value in os.environ.items() if not name.endswith("_SOCKET_IFNAME")}
    job = subprocess.run(
        command,
        cwd=ROOT,
        env=fresh,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
        check=False,
    )
    assert job.returncode == 0, job.stdout
    assert "(10.0.0.1)" in job.stdout and "(10.0.0.2)" in job.stdout
    assert_identical(pair.run(*settings, OBJECT_STORE), tmp_path / "run")
