from functools import partial

import pytest

slow = partial(pytest.param, marks=pytest.mark.slow)
"""A case of a parametrised test that only `make test-slow` runs."""
