import pytest
import torch

from verl_ext.kernels.cpu import products


@pytest.fixture(autouse=True)
def one_thread_and_restored_flags():
    """Tiny tensors are quickest on one thread."""
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(deterministic)


@pytest.fixture
def onednn_products(monkeypatch):
    """The learner's products go to oneDNN, whatever the processor."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("This build of torch has no oneDNN.")
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)


@pytest.fixture(params=["blas", "onednn"])
def each_product_library(request, monkeypatch):
    monkeypatch.setattr(products, "prefers_onednn", lambda: False)
    if request.param == "onednn":
        request.getfixturevalue("onednn_products")
