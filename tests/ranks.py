"""A function on each of several real learner ranks, which talk over gloo."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from tests.plans import tiny_plan
from verl_ext.learner.learner import Learner
from verl_ext.learner.ranks import Ranks

_HOST = "127.0.0.1"
_ranks = None


@contextmanager
def rank_processes(count):
    """Yield `run(model, settings, function, *arguments)`, which returns each rank's `function(build, *arguments)`.

    `build()` makes the rank's learner. With `count=`, only so many of the ranks take part.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "transformers.models.llama.modeling_llama"])  # imported once for all
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(count)]

        def run(model, settings, function, *arguments, count=count, reads_images=False):
            plan = tiny_plan(model, f"trainer.num_learners={count}", "trainer.stall_timeout_s=60", *settings)
            plan = replace(plan, reads_images=reads_images)
            port = pools[0].submit(_listen, plan.learner.mesh).result()
            calls = [
                pool.submit(_work, plan.learner, n, port, function, arguments) for n, pool in enumerate(pools[:count])
            ]
            return [call.result() for call in calls]

        yield run


def _listen(mesh):
    global _ranks
    _ranks = Ranks(mesh)
    return _ranks.listen(_HOST)


def _work(settings, rank, port, function, arguments):
    torch.set_num_threads(1)  # there are more ranks than cores
    ranks = Ranks(settings.mesh, rank) if rank else _ranks
    ranks.join(_HOST, port)
    try:
        return function(lambda: Learner(settings, ranks, 10), *arguments)
    finally:
        ranks.leave()
