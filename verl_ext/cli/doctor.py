"""Testing the configured engine and placement, through the very workers that a run would use."""

from collections.abc import AsyncIterator

import numpy as np

from verl_ext.checkpoint.run_folder import locked
from verl_ext.config.checks import guarantee
from verl_ext.config.loading import load_config, override_keys
from verl_ext.config.settings import EngineSettings
from verl_ext.core.sampling import Tolerance
from verl_ext.core.summaries import Summary
from verl_ext.core.task import Task
from verl_ext.run.launch import opened
from verl_ext.run.stop import StopRequest, run_until_stopped
from verl_ext.run.supervisor import Supervisor
from verl_ext.runtime.workers import Workers
from verl_ext.system.concurrency import together

_ROLLOUT = "actor_rollout_ref.rollout"
# Short answers from the untruncated distribution, which is the one that the learner computes.
_SETTINGS = [
    "data.max_response_length=16",
    f"{_ROLLOUT}.n=4",
    f"{_ROLLOUT}.top_p=1",
    f"{_ROLLOUT}.top_k=-1",
    "reward.reward_kwargs.overlong_buffer_cfg.enable=false",
    "reward.reward_kwargs.max_resp_len=null",
]


def doctor(overrides: list[str], config_name: str) -> int:
    has_data = override_keys(overrides) & {"experiment", "data", "data.train_files"}
    sums = [] if has_data else ["data.train_files=builtin://addition/train", "data.val_split=0"]
    config, _ = load_config([*overrides, *sums, *_SETTINGS], config_name)
    with opened(config) as (run, start_runtime), locked(run.plan.run_dir):
        run.read_inputs()
        plan, new_runtime = run.plan, start_runtime()

        async def report(workers: Workers) -> bool:
            tolerance, passed = Tolerance.of(plan.engine_dtype, plan.compute_dtype), []
            tasks = run.first_tasks(2 * plan.num_rollout_workers)
            examination = _Examination(workers, tasks, plan.engine, tolerance, plan.shares_gpus)
            async for name, good, detail in examination.checks(guarantee(plan)):
                print(f"{'ok  ' if good else 'FAIL'}  {name}: {detail}", flush=True)
                passed.append(good)
            return all(passed)

        async def supervise(stop: StopRequest) -> bool:
            async def examine(workers: Workers) -> bool:
                await run.load(workers, supervisor)
                return await supervisor.watching(workers, stop.unless_requested(report(workers)), lambda: "a check")

            supervisor = Supervisor(plan.recovery, stop)
            return await supervisor.supervise(new_runtime, examine, None)

        return 0 if run_until_stopped(supervise) else 1


class _Examination:
    def __init__(
        self, workers: Workers, tasks: list[Task], engine: EngineSettings, tolerance: Tolerance, shares_gpus: bool
    ) -> None:
        self._workers, self._tasks, self._engine, self._tolerance = workers, tasks, engine, tolerance
        self._shares_gpus, self._version = shares_gpus, 0

    async def checks(self, guarantee: str) -> AsyncIterator[tuple[str, bool, str]]:
        workers = self._workers
        await workers.weights.publish(0)
        first = await self._generate()
        yield "log-prob gap", *await self._agreement(first)
        same = await self._identical(first, await self._generate(one_by_one=True))
        found = f"alone and in a batch, answers are {'identical' if same else 'not identical'}. {guarantee}"
        yield "repeatability", same or not self._engine.deterministic, found
        await self._yield_gpus()
        await together(rank.perturb() for rank in workers.learners.ranks)
        unnoticed, detail = await self._agreement(first)
        yield "perturbation", not unnoticed, f"against the old weights' answers, {detail}"
        self._version += 1
        await workers.weights.publish(self._version)
        yield "weight transfer", *await self._agreement(await self._generate())
        await workers.replicas.use(None)
        good, detail = await self._agreement(await self._generate())
        stays_awake = self._engine.vllm and not self._engine.vllm.sleeps
        yield "sleep and wake", good, detail + ("; here vLLM keeps its weights" if stays_awake else "")

    async def _yield_gpus(self) -> None:
        if self._shares_gpus:
            await self._workers.replicas.use(None)

    async def _generate(self, one_by_one: bool = False) -> list[Summary]:
        replicas = self._workers.replicas
        await replicas.use(self._version)
        if one_by_one:
            groups = [await replicas.play(task) for task in self._tasks]
        else:
            groups = await together(map(replicas.play, self._tasks))
        return [episode for group in groups for episode in group.episodes]

    async def _agreement(self, batch: list[Summary]) -> tuple[bool, str]:
        await self._yield_gpus()
        largest, mean = (await together(rank.log_prob_gap(batch) for rank in self._workers.learners.ranks))[0]
        bound = f"agreement is {self._tolerance.statistic} under {self._tolerance.limit:g}"
        return self._tolerance.allows(largest, mean), f"largest difference {largest:.2g}, mean {mean:.2g} ({bound})"

    async def _identical(self, *attempts: list[Summary]) -> bool:
        columns = ["tokens", "rollout_log_probs"]
        first, second = [await self._workers.store.get([own.key for own in batch], columns) for batch in attempts]
        return all(np.array_equal(a[name], b[name]) for a, b in zip(first, second, strict=True) for name in columns)
