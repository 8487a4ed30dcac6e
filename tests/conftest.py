import functools
import logging

import pytest


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """`model_folder(family, **config)` saves a tiny random model once."""
    from tests.tiny import save_tiny

    return functools.cache(
        lambda family="llama", **config: save_tiny(tmp_path_factory.mktemp(family), family, **config)
    )


@pytest.fixture(scope="session")
def ray_cluster():
    """One private Ray for all tests. One thread a worker is the quickest for tiny models."""
    from verl_ext.config.schema import Config
    from verl_ext.runtime.machine import QUIET_LIBRARIES
    from verl_ext.runtime.ray.session import environment, ray_session

    with environment(QUIET_LIBRARIES | {"OMP_NUM_THREADS": "1", "RAY_ADDRESS": "local"}), ray_session(Config()):
        yield


@pytest.fixture(autouse=True)
def restored_logging():
    """The commands and the Python API set the package's logger up for the whole process."""
    logger = logging.getLogger("verl_ext")
    before = list(logger.handlers), logger.level, logger.propagate
    yield
    logger.handlers, logger.propagate = before[0], before[2]
    logger.setLevel(before[1])
