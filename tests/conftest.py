import functools

import pytest


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """`model_folder(family, **config)` saves a tiny random model once."""
    from tests.tiny import save_tiny

    return functools.cache(
        lambda family="llama", **config: save_tiny(tmp_path_factory.mktemp(family), family, **config)
    )
