"""Real runs for tests. Most take the local runtime. Ray's workers are slow to start, so they serve test after test."""

import asyncio
import itertools
from contextlib import closing, contextmanager

from tests.task import task_settings
from verl_ext.checkpoint.run_folder import locked
from verl_ext.config.loading import load_config
from verl_ext.config.plan import make_plan
from verl_ext.run.assembly import Run
from verl_ext.run.stop import StopRequest
from verl_ext.run.supervisor import Supervisor
from verl_ext.runtime.local import LocalRuntime
from verl_ext.runtime.workers import Workers


class Lab:
    def __init__(self, folder, model, placement):
        self.folder, self.model, self.placement = folder, model, placement
        self.loop, self._numbers = asyncio.new_event_loop(), itertools.count()

    def new_folder(self):
        return self.folder / f"run_{next(self._numbers)}"

    def settings(self, run_dir, *settings):
        return task_settings(self.folder, self.model, run_dir, *self.placement, *settings)

    def plan(self, run_dir, *settings):
        return make_plan(load_config(self.settings(run_dir, *settings))[0], gpus_per_node=0)

    def run(self, *settings, run_dir=None, **options):
        return self.run_exactly(self.settings(run_dir or self.new_folder(), *settings), **options)

    def run_exactly(self, arguments, meanwhile=None, leaves_keys=False):
        """`meanwhile(stop, run_dir)` is a coroutine that runs beside the job. However it ends, no key may be left."""

        async def scenario():
            stop = StopRequest()
            beside = asyncio.create_task(meanwhile(stop, run.plan.run_dir)) if meanwhile else None
            try:
                await run.train(self.workers, Supervisor(run.plan.trainer, stop))
            finally:
                if beside:
                    await beside
                if leaves_keys:
                    await self.workers.store.clear([f"{ticket}/{n}" for ticket in range(20000) for n in range(4)])
                assert await self.workers.store.live_keys() == 0

        run = Run(load_config(arguments)[0], gpus_per_node=0)
        with locked(run.plan.run_dir), closing(run.claim()):
            self.loop.run_until_complete(scenario())
        return run.plan.run_dir


@contextmanager
def open_lab(folder, model, *placement, python=None):
    lab = Lab(folder, model, placement)
    if (plan := lab.plan(folder)).is_local:
        lab.workers = Workers(LocalRuntime())
    else:
        from verl_ext.runtime.ray.runtime import RayRuntime

        lab.workers = Workers(RayRuntime(plan.cluster, python))
    try:
        lab.loop.run_until_complete(lab.workers.start())
        yield lab
    finally:
        lab.loop.run_until_complete(lab.workers.close())
        lab.loop.close()
