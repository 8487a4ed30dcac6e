"""The torch engine's model: loading it, choosing the fastest path that is exact for it, and updating it in place."""

import gc
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from verl_ext.config.settings import EngineSettings
from verl_ext.core.errors import UserError
from verl_ext.core.model_input import ModelInput
from verl_ext.engines.base import Completion, Request, Sampling
from verl_ext.engines.torch import bfloat16_matmul, gpu
from verl_ext.engines.torch.batcher import Batcher, Runner
from verl_ext.engines.torch.gpu_probe import find_gpu_problem
from verl_ext.engines.torch.invariant_experts import InvariantStack, ListedStack, make_experts_invariant
from verl_ext.engines.torch.invariant_layers import (
    InvariantLinear,
    make_invariant,
    matmul_for,
    with_adapter,
)
from verl_ext.engines.torch.prefix_cache import PrefixCache
from verl_ext.engines.torch.routing import RoutingRecorder
from verl_ext.engines.torch.runners import PagedRunner, PlainRunner, cache_dtype
from verl_ext.engines.torch.vision import Vision
from verl_ext.kernels import kernels_for
from verl_ext.kernels.attention import IMPLEMENTATION_NAME
from verl_ext.kernels.rounding import add_rounded
from verl_ext.kernels.threads import threads
from verl_ext.models.adapters import Adapter, AdapterReader, adapted_tensors
from verl_ext.models.architecture import PROBE_ERRORS, Architecture, agree, describe_probe_error
from verl_ext.models.checkpoint_layout import require_arrival
from verl_ext.models.feature_cache import FeatureCache
from verl_ext.models.layers import decoder_of
from verl_ext.models.loading import load_causal_lm
from verl_ext.models.shape import shape_of
from verl_ext.models.tower import take_tower

_PROBE_PROMPTS = [[5, 6, 7, 8, 9, 4, 6, 5], [5, 6, 7, 4], *([4 + index, 9] for index in range(5))]
"""The first prompt's answer is compared. The second shares a prefix with it, and the rest fill the batch."""
_MIN_CACHE_SLOTS = 64  # enough for the probe


class TorchModel:
    """The model and its `Batcher`.

    It uses paged attention if a probe agrees with transformers, and otherwise runs one sequence at a time.
    """

    batcher: Batcher

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._kernels = kernels_for(settings.device)
        self._device = torch.device(settings.device)
        self.notes: list[str] = []
        self.invariance_problem: str | None = None
        dtype = getattr(torch, settings.dtype)
        self._load(torch.float32)  # probe in float32 first, where a fault stands out from rounding
        reason = Architecture.of(self._model).unsupported_reason or self._try_paged(dtype)
        if not reason and dtype != torch.float32:
            self._load(dtype)
            reason = self._try_paged(dtype)
        if reason:
            self._load(dtype)  # a fresh copy, since `_try_paged` may have replaced layers
            self.notes.append(f"The torch engine runs this model one sequence at a time, because {reason}.")
            if settings.deterministic:
                torch.set_num_threads(1)  # torch's own kernels round differently for each thread count
        if settings.deterministic and gpu.uses_triton(self._device):
            self._note_invariance(find_gpu_problem(self.batcher, Architecture.of(self._model).recurrent))
        self._kernels.release_memory()

    def load_weights(self, buckets: Iterable[dict[str, Tensor]]) -> None:
        tensors = (item for bucket in buckets for item in bucket.items())
        if self._adapter_reader:
            arrived = set(self._merge_each(self._adapter_reader, tensors))
        else:
            arrived = set(self._set_each(tensors))
        require_arrival(self._needed_names, arrived, "The torch engine")
        if self.vision and self._tower_names:
            self.vision.cache.clear()
        self.batcher.forget()

    def release_memory(self) -> None:
        """Free the KV cache, and the large weights that the next `load_weights` will bring again."""
        self.batcher.forget()
        self.batcher.runner.release_memory()
        for layer in self._reloaded_layers:
            if isinstance(layer, InvariantLinear | InvariantStack):
                layer.release()
            elif isinstance(layer, torch.nn.Embedding):
                layer.weight.data = layer.weight.data.new_empty(0)
        self._kernels.release_memory()

    @threads(1)
    def _load(self, dtype: torch.dtype) -> None:
        """Load the unmodified transformers model, and set the batcher to run it one sequence at a time."""
        settings = self._settings
        self._dtype = dtype
        lora = settings.model if settings.model.lora_rank else None
        if hasattr(self, "batcher"):  # so that two copies are never in memory together
            del self.batcher, self._model, self.vision
            gc.collect()
        self._model: Any = load_causal_lm(settings.model, self._dtype)
        self._model.to(self._device).requires_grad_(False)
        self.vision: Vision | None = None
        if tower := take_tower(self._model):
            tower.freeze(self._device, dtype)
            self.vision = Vision(FeatureCache(tower, settings.model.image_cache_mib, settings.deterministic))
        self._tower_names = set(dict(tower.named_parameters())) if tower and settings.model.trains_tower else set()
        """The tower's tensors, if the learner sends them too."""
        self._base_weights: dict[str, Tensor] = {}
        """With LoRA, the original values of the adapted tensors outside the invariant layers."""
        self._reloaded_layers: set[torch.nn.Module] = set()
        """The layers whose weight `load_weights` overwrites, and which `release_memory` may therefore free."""
        names: dict[Tensor, list[str]] = {}
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append(name)
        self._aliases = {aliases[0]: aliases for aliases in names.values()}  # a tied head has two names
        self._aliases |= {name: [name] for name in self._tower_names}
        self._adapter_reader = AdapterReader(self._model, lora.lora_scale, lora.target_parameters) if lora else None
        self._needed_names = adapted_tensors(self._model, lora) if lora else list(self._aliases)
        shape = shape_of(self._model)
        experts = shape.experts if settings.records_routing else None
        self._recorder = RoutingRecorder(self._model, experts) if experts else None
        self._numbers_per_token = max(shape.kv_elements_per_token, self._model.get_input_embeddings().embedding_dim)
        self._size_cache(dtype)
        self._set_runner(PlainRunner(self._model, self._recorder, self.vision), settings.max_num_seqs)

    def _size_cache(self, dtype: torch.dtype) -> None:
        tokens_that_fit = self._settings.kv_cache_bytes // (self._numbers_per_token * dtype.itemsize)
        self._capacity = max(tokens_that_fit, self._settings.model.max_length, _MIN_CACHE_SLOTS)

    def _layer_with(self, name: str) -> tuple[Any, str]:
        """Return the layer that now holds the named tensor, and the name of the tensor within that layer."""
        owner, _, attribute = name.rpartition(".")
        model = self.vision.cache.tower if self.vision and name in self._tower_names else self._model
        layer: Any = model.get_submodule(owner)
        if isinstance(stack := getattr(layer, attribute), InvariantStack):  # it replaced a tensor of experts
            return stack, "weight"
        return layer, attribute

    def _set_each(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[str]:
        """Overwrite each tensor of the model, and yield its name."""
        for name, tensor in tensors:
            for layer, attribute in map(self._layer_with, self._aliases[name]):
                if attribute == "weight":
                    self._reloaded_layers.add(layer)
                if isinstance(layer, InvariantLinear | InvariantStack) and attribute == "weight":
                    layer.load(tensor)
                elif not getattr(layer, attribute).numel():  # freed by `release_memory`
                    getattr(layer, attribute).data = tensor.to(self._device, self._dtype, copy=True)
                else:
                    getattr(layer, attribute).data.copy_(tensor)
            yield name

    def _merge_each(self, reader: AdapterReader, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[str]:
        """Merge each LoRA adapter into its base tensor, and yield that tensor's name."""
        for name, adapter in reader.adapters(tensors):
            layer, attribute = self._layer_with(name)
            if isinstance(layer, InvariantLinear | InvariantStack):
                layer.merge(adapter)
            else:
                self._merge_into_plain_tensor(name, getattr(layer, attribute).data, adapter)
            yield name

    def _merge_into_plain_tensor(self, name: str, weight: Tensor, adapter: Adapter) -> None:
        if name not in self._base_weights:
            self._base_weights[name] = weight.clone()
        base = self._base_weights[name]
        if base.ndim == 2 and not adapter.transposed:  # a router, whose bits must not depend on the thread count
            weight.copy_(with_adapter(base, adapter, matmul_for(adapter.down.T.to(base.device))))
        else:
            weight.copy_(add_rounded(base, adapter.change()))

    def _set_runner(self, runner: Runner, max_sequences: int) -> None:
        cache = PrefixCache(self._capacity, self._settings.enable_prefix_caching)
        self.batcher = Batcher(runner, cache, max_sequences, self._settings.max_num_batched_tokens)

    def _try_paged(self, final_dtype: torch.dtype) -> str | None:
        """Switch to paged attention, and compare it with the unmodified model.

        Return the reason why it cannot be used, or None if it can. Batch invariance is checked only when the model is
        loaded in `final_dtype`, the one that it will run in.
        """
        settings = self._settings
        with threads(1):
            [expected] = self._complete(_PROBE_PROMPTS[:1])
        try:
            decoder_of(self._model).set_attn_implementation(IMPLEMENTATION_NAME)
            make_experts_invariant(self._model, settings.deterministic, keep_base=bool(settings.model.lora_rank))
            make_invariant(self._model, settings.deterministic, keep_base=bool(settings.model.lora_rank))
            self._size_cache(cache_dtype(self._model))
            runner = PagedRunner(
                self._model, self._capacity, settings.max_num_seqs, settings.deterministic, self._recorder, self.vision
            )
            self._set_runner(runner, settings.max_num_seqs)
            [alone] = self._complete(_PROBE_PROMPTS[:1])
            together = self._complete(_PROBE_PROMPTS)[0]
        except PROBE_ERRORS as error:
            return f"paged attention fails on it ({describe_probe_error(error)})"
        log_probs, expected_log_probs = torch.tensor(together.log_probs), torch.tensor(expected.log_probs)
        if self._dtype == torch.float32:
            is_plausible = agree(log_probs, expected_log_probs)
        else:  # in half precision, rounding alone moves log-probs too far for a comparison
            is_plausible = bool(log_probs.isfinite().all())
        if not is_plausible:
            return "paged attention gives it other log-probs"
        if runner.operations and runner.operations.unknown:
            unknown = min(runner.operations.unknown)
            return f"it calls {unknown}, which may round by the batch (trainer.deterministic=false batches it anyway)"
        if self._dtype != final_dtype:
            return None
        if settings.deterministic:
            self._note_invariance(bfloat16_matmul.find_problem(layer.matmul for layer in self._linear_layers()))
        if settings.deterministic and alone != together:
            self._note_invariance("torch engine is not batch-invariant for this model on this processor")
        if runner.recurrence:
            self._set_runner(runner, runner.recurrence.fit_into(settings.kv_cache_bytes))
        return None

    def _linear_layers(self) -> Iterator[InvariantLinear]:
        for layer in self._model.modules():
            if isinstance(layer, InvariantLinear):
                yield layer
            elif isinstance(layer, ListedStack):
                yield from layer.experts

    def _note_invariance(self, problem: str | None) -> None:
        """Take the claim of equal bits away if there is a problem, or stop if the user insists on that claim."""
        if problem and self._settings.requires_determinism:
            raise UserError(f"The {problem}. Set trainer.deterministic=auto to run without that guarantee.")
        if problem:
            self.invariance_problem = f"the {problem}"

    def _complete(self, prompts: list[list[int]]) -> list[Completion]:
        """Decode two greedy tokens for each of a probe's prompts, in one batch, and leave the batcher clean."""
        greedy = Sampling(max_tokens=2, temperature=0)
        for index, prompt in enumerate(prompts):
            self.batcher.add(Request(id=str(index), prompt=ModelInput(prompt), sampling=greedy, seed=0))
        ended: dict[str, Completion] = {}
        while self.batcher.busy:
            ended |= self.batcher.step()
        self.batcher.forget()
        self.batcher.tokens_generated = 0
        return [ended[str(index)] for index in range(len(prompts))]
