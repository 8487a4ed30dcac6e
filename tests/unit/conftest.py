import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread_and_restored_flags():
    """Tiny tensors are quickest on one thread."""
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(deterministic)
