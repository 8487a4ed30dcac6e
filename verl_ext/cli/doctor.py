"""Testing the configured engine and placement, through the very workers that a run would use."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, closing

from verl_ext.checkpoint.run_folder import locked
from verl_ext.config.checks import guarantee
from verl_ext.config.loading import load_config, override_keys
from verl_ext.config.plan import Plan
from verl_ext.core.records import Tag
from verl_ext.core.task import Prompt
from verl_ext.models.preflight import check_models
from verl_ext.run.inputs import Inputs
from verl_ext.run.launch import planned
from verl_ext.run.stop import StopRequest
from verl_ext.run.supervisor import dismiss, first_of, while_starting
from verl_ext.runtime.machine import QUIET_LIBRARIES
from verl_ext.runtime.ray.actors import together
from verl_ext.runtime.ray.session import environment
from verl_ext.runtime.workers import Fleet

logger = logging.getLogger(__name__)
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
    with environment(QUIET_LIBRARIES), ExitStack() as stack:
        with planned(config, stack) as plan:
            stack.enter_context(locked(plan.run_dir))
            inputs = Inputs.read(plan)
            stack.enter_context(closing(inputs.data))
            check_models(plan, inputs.data.tokenizer)
        return 0 if asyncio.run(_run(plan, inputs)) else 1


async def _run(plan: Plan, inputs: Inputs) -> bool:
    async def report() -> bool:
        passed = []
        async for name, good, detail in _Examination(
            plan, fleet, inputs.first_prompts(2 * plan.num_rollout_workers)
        ).checks():
            print(f"{'ok  ' if good else 'FAIL'}  {name}: {detail}", flush=True)
            passed.append(good)
        return all(passed)

    fleet, stop = Fleet(), StopRequest()
    try:
        await while_starting(plan, stop, fleet.spawn(plan), "the workers to start")
        for note in await while_starting(
            plan, stop, fleet.load(plan, inputs.reward, inputs.code, None), "the models to load"
        ):
            logger.info("%s", note)
        return await first_of(report(), fleet.watch())
    finally:
        await dismiss(fleet)


class _Examination:
    def __init__(self, plan: Plan, fleet: Fleet, prompts: list[Prompt]) -> None:
        self._plan, self._fleet, self._prompts, self._version = plan, fleet, prompts, 0

    async def checks(self) -> AsyncIterator[tuple[str, bool, str]]:
        plan, fleet = self._plan, self._fleet
        await self._publish()
        first = await self._generate()
        yield "log-prob gap", *await self._agreement(first)
        same = await self._identical(first, await self._generate(one_by_one=True))
        found = "identical" if same else "not identical"
        yield (
            "repeatability",
            same or not plan.deterministic,
            f"alone and in a batch, answers are {found}. {guarantee(plan)}",
        )
        await self._yield_gpus()
        await fleet.learners.all("perturb")
        unnoticed, detail = await self._agreement(first)
        yield "perturbation", not unnoticed, f"against the old weights' answers, {detail}"
        self._version += 1
        await self._publish()
        yield "weight transfer", *await self._agreement(await self._generate())
        await fleet.rollouts.use(None)
        good, detail = await self._agreement(await self._generate())
        stays_awake = plan.device == "cpu" and plan.engine == "vllm"
        yield "sleep and wake", good, detail + ("; on CPU vLLM keeps its weights" if stays_awake else "")

    async def _publish(self) -> None:
        self._fleet.rollouts.versions[self._version] = await self._fleet.learners.publish(self._version, self._version)

    async def _yield_gpus(self) -> None:
        if self._plan.shares_gpus:
            await self._fleet.rollouts.use(None)

    async def _generate(self, one_by_one: bool = False) -> list[Tag]:
        rollouts = self._fleet.rollouts
        await rollouts.use(self._version)
        if one_by_one:
            groups = [await rollouts.produce(prompt) for prompt in self._prompts]
        else:
            groups = await together(map(rollouts.produce, self._prompts))
        return [tag for group in groups for tag in group.tags]

    async def _agreement(self, tags: list[Tag]) -> tuple[bool, str]:
        await self._yield_gpus()
        largest, mean = (await self._fleet.learners.all("log_prob_gap", tags))[0]
        exact = self._plan.engine_dtype == self._plan.compute_dtype == "float32"
        good, bound = (largest < 1e-3, "largest under 0.001") if exact else (mean < 0.05, "mean under 0.05")
        return good, f"largest difference {largest:.2g}, mean {mean:.2g} (agreement is {bound})"

    async def _identical(self, *attempts: list[Tag]) -> bool:
        columns = ["response", "rollout_log_probs"]
        first, second = [await self._fleet.store.get([tag.key for tag in tags], columns) for tags in attempts]
        return all(a[column].equal(b[column]) for a, b in zip(first, second, strict=True) for column in columns)
