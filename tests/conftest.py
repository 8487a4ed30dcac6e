import functools
import gc
import logging
import os

import pytest

from verl_ext.kernels import process_variables
from verl_ext.system.variables import QUIET_LIBRARIES

# Before torch loads, so that runs in this process round as workers do. One thread is the quickest for tiny models.
os.environ["MKL_CBWR"] = process_variables("cpu", deterministic=True, trains=True, contended=False)["MKL_CBWR"]
os.environ |= QUIET_LIBRARIES | {"OMP_NUM_THREADS": "1", "RAY_ADDRESS": "local"}
gc.set_threshold(50_000)  # as the commands do


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """`model_folder(family, **config)` saves a tiny random model once."""
    from tests.tiny import save_tiny

    return functools.cache(
        lambda family="llama", **config: save_tiny(tmp_path_factory.mktemp(family), family, **config)
    )


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    from tests.agents import save_agent

    return save_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def ray_cluster():
    """One private Ray for all tests. Yields the command that forks its actors, as the commands' own Ray does."""
    from tests.plans import tiny_plan
    from verl_ext.runtime.ray.preloading import preloading
    from verl_ext.runtime.ray.session import ray_session

    with preloading(tiny_plan("model").cluster, {}) as python, ray_session({}, joins=False):
        yield python


@pytest.fixture(autouse=True)
def restored_logging():
    """The commands and the Python API set the package's logger up for the whole process."""
    logger = logging.getLogger("verl_ext")
    before = list(logger.handlers), logger.level, logger.propagate
    yield
    logger.handlers, logger.propagate = before[0], before[2]
    logger.setLevel(before[1])


@pytest.fixture
def onednn_products(monkeypatch):
    """The learner's products go to oneDNN, whatever the processor."""
    import torch

    if not torch.backends.mkldnn.is_available():
        pytest.skip("This build of torch has no oneDNN.")
    monkeypatch.setattr("verl_ext.kernels.cpu.matmuls.prefers_onednn", lambda: True)


@pytest.fixture(params=["blas", "onednn"])
def each_product_library(request, monkeypatch):
    monkeypatch.setattr("verl_ext.kernels.cpu.matmuls.prefers_onednn", lambda: False)
    if request.param == "onednn":
        request.getfixturevalue("onednn_products")
