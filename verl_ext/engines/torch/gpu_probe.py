"""The start-up check that this GPU gives a request the same bits, whatever runs beside it or ran before."""

from importlib.util import find_spec

from verl_ext.core.model_input import ModelInput
from verl_ext.engines.base import Completion, Request, Sampling
from verl_ext.engines.torch.batcher import Batcher

_SAMPLING = Sampling(max_tokens=2, top_p=0.9)
_SIZE = 72
"""The number of short prompts, and the length of the long one. That is more rows, and more keys, than a tile has."""
_UNREPEATABLE_PACKAGES = "fla", "causal_conv1d", "mamba_ssm"
"""transformers runs recurrent layers on these if they are installed. They are autotuned, or add atomically."""


def find_gpu_problem(batcher: Batcher, recurrent: bool) -> str | None:
    """Return why results on this GPU do not repeat, as a clause for a message, or None if the probe finds no reason."""
    if recurrent and (package := next(filter(find_spec, _UNREPEATABLE_PACKAGES), None)):
        return f"kernels of the package {package}, which this model uses while that is installed, do not repeat"
    length = min(_SIZE, batcher.cache.capacity - _SAMPLING.max_tokens)
    prompts = [[4 + index % 9, 4 + index // 9] for index in range(_SIZE)] + [[4 + n % 7 for n in range(length)]]
    requests = [
        Request(id=str(seed), prompt=ModelInput(prompt), sampling=_SAMPLING, seed=seed)
        for seed, prompt in enumerate(prompts)
    ]
    alone = complete(batcher, requests[-1:])
    batcher.forget()
    together = complete(batcher, requests)
    from_the_cache = complete(batcher, requests[::-1])
    batcher.forget()
    batcher.tokens_generated = 0
    if together == from_the_cache == together | alone:
        return None
    return "torch engine is not batch-invariant for this model on this GPU"


def complete(batcher: Batcher, requests: list[Request]) -> dict[str, Completion]:
    """Run the requests to their ends, and return the answers by id."""
    for request in requests:
        batcher.add(request)
    ended: dict[str, Completion] = {}
    while batcher.busy:
        ended |= batcher.step()
    return ended
