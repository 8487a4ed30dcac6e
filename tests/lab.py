"""Real runs on one fleet of Ray workers that serves test after test, since starting one takes most of a minute."""

import asyncio
import itertools
from contextlib import contextmanager

from tests.task import task_settings
from verl_ext.config.loading import load_config
from verl_ext.config.plan import make_plan
from verl_ext.run.launch import checked, open_job
from verl_ext.run.stop import StopRequest
from verl_ext.run.supervisor import dismiss
from verl_ext.runtime.workers import Fleet


class Lab:
    def __init__(self, folder, model, placement):
        self.folder, self.model, self.placement = folder, model, placement
        self.fleet, self.loop, self._numbers = Fleet(), asyncio.new_event_loop(), itertools.count()

    def new_folder(self):
        return self.folder / f"run_{next(self._numbers)}"

    def plan(self, run_dir, *settings):
        config, _ = load_config(task_settings(self.folder, self.model, run_dir, *self.placement, *settings))
        return checked(make_plan(config, gpus_per_node=0))

    def run(self, *settings, run_dir=None, **options):
        run_dir = run_dir or self.new_folder()
        return self.run_exactly(task_settings(self.folder, self.model, run_dir, *self.placement, *settings), **options)

    def run_exactly(self, arguments, meanwhile=None, leaves_keys=False):
        """`meanwhile(stop, run_dir)` is a coroutine that runs beside the job. However it ends, no key may be left."""

        async def scenario(job):
            stop = StopRequest()
            beside = asyncio.create_task(meanwhile(stop, run_dir)) if meanwhile else None
            try:
                await job.run_on(self.fleet, stop)
            finally:
                if beside:
                    await beside
                if leaves_keys:
                    await self.fleet.store.clear([f"{ticket}/{n}" for ticket in range(20000) for n in range(4)])
                assert await self.fleet.store.live_keys() == 0

        plan = checked(make_plan(load_config(arguments)[0], gpus_per_node=0))
        run_dir = plan.run_dir
        with open_job(plan) as job:
            self.loop.run_until_complete(scenario(job))
        return run_dir


@contextmanager
def open_lab(folder, model, *placement):
    lab = Lab(folder, model, placement)
    try:
        lab.loop.run_until_complete(lab.fleet.spawn(lab.plan(folder, *placement)))
        yield lab
    finally:
        lab.loop.run_until_complete(dismiss(lab.fleet))
        lab.loop.close()
