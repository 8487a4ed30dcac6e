"""The torch engine's model: set up for the fastest path that is exact for it, and updated in place."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from verl_ext.config.settings import EngineSettings
from verl_ext.core.errors import UserError
from verl_ext.engines.base import Completion, Request, Sampling
from verl_ext.engines.torch import paged_attention
from verl_ext.engines.torch.batcher import Batcher, Runner
from verl_ext.engines.torch.invariant_layers import InvariantLinear, make_invariant
from verl_ext.engines.torch.prefix_cache import PrefixCache
from verl_ext.engines.torch.runners import PagedRunner, PlainRunner
from verl_ext.kernels import kernels_for
from verl_ext.kernels.threads import threads
from verl_ext.models.architecture import agree, prefix_sharing_obstacle
from verl_ext.models.loading import load_causal_lm


class TorchModel:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings, self._kernels, self.notes = settings, kernels_for(settings.device), list[str]()
        self._device, self._dtype = torch.device(settings.device), getattr(torch, settings.dtype)
        self._load()
        self._attention = paged_attention.PagedAttention(self._cache_capacity(), self._device, self._dtype)
        obstacle = prefix_sharing_obstacle(self._model, settings.model.max_length) or self._try_paged()
        if obstacle:
            self._load()
            self._use(PlainRunner(self._model, self._device))
            self.notes.append(f"The torch engine runs this model one sequence at a time, because {obstacle}.")
            if settings.deterministic:
                torch.set_num_threads(1)  # the stock kernels round by the thread count
        self._kernels.release_memory()

    def load_weights(self, buckets: Iterable[dict[str, Tensor]]) -> None:
        lora, halves = self._settings.model.lora, {}
        for bucket in buckets:
            for name, tensor in bucket.items():
                layer, adapter, half = name.removesuffix(".weight").rpartition(".lora_")
                if not adapter:
                    for alias in self._aliases[name]:
                        self._set(alias, tensor)
                elif layer not in halves:
                    halves[layer] = tensor.clone()
                else:
                    down, up = (halves.pop(layer), tensor) if half == "B" else (tensor, halves.pop(layer))
                    assert lora is not None
                    self._merge(layer, down, up, lora.alpha / lora.rank)
        self.batcher.cache.reset()

    def release_memory(self) -> None:
        """Give up the cache, and the large weights that every `load_weights` brings anew."""
        self.batcher.cache.reset()
        self._attention.release_memory()
        for layer in self._replaced:
            if isinstance(layer, InvariantLinear):
                layer.release()
            elif isinstance(layer, torch.nn.Embedding):
                layer.weight.data = layer.weight.data.new_empty(0)
        self._kernels.release_memory()

    @threads(1)
    def _load(self) -> None:
        self._model: Any = load_causal_lm(self._settings.model, self._dtype)
        self._model.to(self._device).requires_grad_(False)
        self._bases: dict[str, Tensor] = {}
        self._replaced: set[torch.nn.Module] = set()
        names: dict[Tensor, list[str]] = {}
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append(name)
        self._aliases = {aliases[0]: aliases for aliases in names.values()}  # a tied head has two names

    def _set(self, name: str, tensor: Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        layer = self._model.get_submodule(owner)
        if attribute == "weight":
            self._replaced.add(layer)
        if isinstance(layer, InvariantLinear) and attribute == "weight":
            layer.load(tensor)
        elif not getattr(layer, attribute).numel():  # released
            getattr(layer, attribute).data = tensor.to(self._device, self._dtype, copy=True)
        else:
            getattr(layer, attribute).data.copy_(tensor)

    def _merge(self, name: str, down: Tensor, up: Tensor, scale: float) -> None:
        layer = self._model.get_submodule(name)
        if isinstance(layer, InvariantLinear):
            layer.merge(down, up, scale)
            return
        if name not in self._bases:
            self._bases[name] = layer.weight.data.clone()
        change = (up @ down * scale).to(layer.weight)
        layer.weight.data.copy_(self._bases[name] + (change if isinstance(layer, torch.nn.Linear) else change.T))

    def _cache_capacity(self) -> int:
        config = self._model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        numbers = 2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * width
        fitting = self._settings.kv_cache_bytes // (numbers * self._dtype.itemsize)
        return max(fitting, self._settings.model.max_length, 64)

    def _use(self, runner: Runner) -> None:
        cache = PrefixCache(self._cache_capacity(), self._settings.prefix_caching)
        self.batcher = Batcher(runner, cache, self._settings.slots, self._settings.tokens_per_pass)

    def _try_paged(self) -> str | None:
        """Switch to the paged path and probe it against the stock model; return what speaks against it."""
        prompts = [[5, 6, 7, 8, 9], [5, 6, 7, 4], *([4 + index, 9] for index in range(5))]
        self._use(PlainRunner(self._model, self._device))
        with threads(1):
            [expected] = self._complete(prompts[:1])
        try:
            self._model.set_attn_implementation(paged_attention.NAME)
            make_invariant(self._model, self._settings.deterministic, bool(self._settings.model.lora))
            self._use(PagedRunner(self._model, self._attention, self._device))
            [alone], [together, *_] = self._complete(prompts[:1]), self._complete(prompts)
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            return f"paged attention fails on it ({error})"
        if not agree(torch.tensor(together.log_probs), torch.tensor(expected.log_probs), self._dtype):
            return "paged attention gives it other log-probs"
        if self._settings.deterministic and alone != together:
            problem = "The torch engine is not batch-invariant for this model on this processor"
            if self._settings.insists_on_determinism:
                raise UserError(f"{problem}. Set trainer.deterministic=auto to run without that guarantee.")
            self.notes.append(f"{problem}, so the run cannot be repeated bit for bit.")
        return None

    def _complete(self, prompts: list[list[int]]) -> list[Completion]:
        for index, prompt in enumerate(prompts):
            self.batcher.add(
                Request(id=str(index), prompt=prompt, sampling=Sampling(max_tokens=2, temperature=0), seed=0)
            )
        ended: dict[str, Completion] = {}
        while self.batcher.busy:
            ended |= self.batcher.step()
        self.batcher.cache.reset()
        self.batcher.tokens_generated = 0
        return [ended[str(index)] for index in range(len(prompts))]
