"""The `Engine` on vLLM's AsyncLLM. vLLM is imported late, after its environment variables are set."""

from __future__ import annotations

import asyncio
import multiprocessing
import os
from collections.abc import Coroutine, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, cast

import psutil

from verl_ext.config.determinism import require_invariant_vllm
from verl_ext.config.settings import EngineSettings
from verl_ext.core.errors import WorkerLost
from verl_ext.core.hub import from_pretrained
from verl_ext.core.model_input import ModelInput
from verl_ext.engines.base import Completion, Request
from verl_ext.engines.vllm.adapter import AdapterSlot
from verl_ext.engines.vllm.image_support import require_image_support
from verl_ext.engines.vllm.images import ImageInputs
from verl_ext.engines.vllm.options import (
    engine_arguments,
    engine_notes,
    environment,
    may_return_masks,
    replayed_layers,
    sampling_arguments,
)
from verl_ext.engines.vllm.outputs import Answer
from verl_ext.engines.vllm.weight_names import WeightTranslator
from verl_ext.engines.vllm.weights import Bucket, send_weights
from verl_ext.processes.tree import kill_and_wait, with_descendants

if TYPE_CHECKING:
    from vllm import AsyncLLMEngine, RequestOutput
    from vllm.inputs import MultiModalInput, TokensInput
    from vllm.v1.engine.output_processor import RequestOutputCollector

    from verl_ext.engines.vllm.statistics import EngineStatistics


def launch(settings: EngineSettings, threads: int) -> tuple[AsyncLLMEngine, EngineStatistics, list[BaseProcess]]:
    """Start vLLM with the environment that it needs, and then restore this process's. Return its processes too."""
    if settings.deterministic and settings.device == "cuda":
        require_invariant_vllm()
    require_image_support(settings)
    before = dict(os.environ)
    os.environ.update(environment(settings, threads))
    try:
        from vllm import AsyncEngineArgs, AsyncLLMEngine
        from vllm.usage.usage_lib import UsageContext

        from verl_ext.engines.vllm.statistics import EngineStatistics

        if settings.device == "cpu":
            import_model_class(settings.model.path)
        arguments = engine_arguments(settings)
        offline = UsageContext.LLM_CLASS  # whose defaults are for throughput
        config = AsyncEngineArgs(**arguments).create_engine_config(offline)
        # Only the V2 runner returns sampling masks. From 0.34 there is no other; before, only a built config can tell.
        if may_return_masks(settings) and getattr(config, "use_v2_model_runner", True):
            arguments.pop("return_sampling_mask", None)  # the user may have given it too
            config = AsyncEngineArgs(**arguments, return_sampling_mask=True).create_engine_config(offline)
        if settings.model.reads_images and settings.device == "cpu":
            # A prompt must not be cut before an image for want of room in the tower's step: see `engine_arguments`.
            scheduler = config.scheduler_config
            room = scheduler.max_num_seqs * config.model_config.max_model_len
            scheduler.max_num_encoder_input_tokens = scheduler.encoder_cache_size = room
        # Inside a Ray actor, vLLM would pass these on to its processes, which must not use Ray.
        config.parallel_config.placement_group = config.parallel_config.ray_runtime_env = None
        statistics, earlier = EngineStatistics(), multiprocessing.active_children()
        llm = AsyncLLMEngine.from_vllm_config(config, stat_loggers=[lambda *_: statistics], disable_log_stats=True)
        return llm, statistics, [child for child in multiprocessing.active_children() if child not in earlier]
    finally:
        # vLLM goes on reading its own variables. The others must not reach this process's later children, and a later
        # run must not take our VLLM_BATCH_INVARIANT for the user's.
        for name in [name for name in os.environ if not name.startswith("VLLM_") or name == "VLLM_BATCH_INVARIANT"]:
            if name in before:
                os.environ[name] = before[name]
            else:
                del os.environ[name]


def shut_down(llm: AsyncLLMEngine, children: list[BaseProcess]) -> None:
    """Stop vLLM, and wait until its processes have ended. vLLM itself does not wait for them to free their memory."""
    running = []
    for child in children:
        with suppress(psutil.NoSuchProcess):
            if child.is_alive():
                running.append(psutil.Process(child.pid))
    processes = with_descendants(running)
    llm.shutdown()
    llm.shutdown = lambda *_, **__: None  # or its finaliser would shut down again, during interpreter exit
    kill_and_wait(processes)
    for child in children:
        child.join(timeout=1)


def import_model_class(path: str) -> None:
    """Register the model's class directly. Otherwise vLLM inspects it in a new interpreter, which takes 15 s."""
    from transformers import PreTrainedConfig
    from vllm import ModelRegistry

    for name in from_pretrained(PreTrainedConfig.get_config_dict, path)[0].get("architectures") or []:
        if name in ModelRegistry.models:
            ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


class VllmEngine:
    """The `Engine` on vLLM, whose engine core and workers are child processes of the rollout worker."""

    def __init__(
        self,
        settings: EngineSettings,
        translator: WeightTranslator,
        images: ImageInputs | None,
        llm: AsyncLLMEngine,
        statistics: EngineStatistics,
        processes: list[BaseProcess],
    ) -> None:
        self._processes = processes
        self._statistics = statistics
        self.usage = statistics.usage
        self._vocab_size = llm.model_config.get_vocab_size()
        self._returns_masks = llm.model_config.return_sampling_mask
        self._replayed_layers = replayed_layers(settings)
        self._translator = translator
        self._images = images
        self.notes = engine_notes(settings, self._returns_masks)
        self.invariance_problem: str | None = None
        self._settings = settings
        self._llm = llm
        self._adapter = AdapterSlot(llm, settings.model)
        self._asleep = False
        self._submitting: dict[str, bool] = {}  # requests on their way to vLLM, and whether they were aborted
        self._running: set[str] = set()

    @classmethod
    async def start(cls, settings: EngineSettings, threads: int) -> VllmEngine:
        translator = await asyncio.to_thread(WeightTranslator, settings)
        images = await asyncio.to_thread(ImageInputs, settings) if settings.model.reads_images else None
        llm, statistics, processes = await asyncio.to_thread(launch, settings, threads)
        return cls(settings, translator, images, llm, statistics, processes)

    @property
    def tokens_generated(self) -> int:
        return self._statistics.tokens

    async def generate(self, request: Request) -> Completion:
        if request.sampling.max_tokens <= 0:
            return Completion([], [], "length")
        layers = self._replayed_layers if request.sampling.records_routing else []
        answer = Answer(request.sampling.records_mask, self._vocab_size, layers, len(request.prompt) - request.recorded)
        try:
            stream, max_tokens = await self._submit(request)
            while True:
                output = cast("RequestOutput", await stream.get()).outputs[0]
                checked_length = len(answer.tokens)
                answer.add(output)
                if request.is_complete:  # an output may bring several tokens, and the answer can end at any of them
                    for length in range(checked_length + 1, len(answer.tokens) + 1):
                        if request.is_complete(answer.tokens[:length]):
                            await self._llm.abort(request.id)
                            while answer.awaits_routing:
                                answer.add(cast("RequestOutput", await stream.get()).outputs[0])
                            return answer.completion("stop", length)
                if output.finish_reason == "length" and max_tokens < request.sampling.max_tokens:
                    # `sampling_arguments` lowered the limit. On "abort", the caller continues in a new request.
                    return answer.completion("abort")
                if output.finish_reason in ("stop", "length", "abort"):
                    return answer.completion(output.finish_reason)
                if output.finish_reason:
                    raise RuntimeError(f"vLLM ended request {request.id} with the reason {output.finish_reason!r}")
        except asyncio.CancelledError:
            await self._llm.abort(request.id)
            raise
        except Exception as error:
            raise self._as_run_error(error) from None
        finally:
            self._running.discard(request.id)

    def _as_run_error(self, error: Exception) -> Exception:
        from vllm.v1.engine.exceptions import EngineDeadError

        return WorkerLost("vLLM's engine core died.") if isinstance(error, EngineDeadError) else error

    async def _submit(self, request: Request) -> tuple[RequestOutputCollector, int]:
        """Return the stream of the request's outputs, and the number of tokens at which vLLM will end it."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        if self._asleep:
            raise RuntimeError("vLLM is asleep: load weights before generating")
        # Without a tokenizer, vLLM does not check the ids, and a bad id would kill its core.
        tokens = request.prompt.tokens
        if not tokens or min(tokens) < 0 or max(tokens) >= self._vocab_size:
            raise ValueError(f"request {request.id} needs a prompt of token ids from 0 to {self._vocab_size - 1}")
        arguments = sampling_arguments(request, self._vocab_size, self._returns_masks)
        # Streaming takes several times the processor time, so it is used only for stop strings.
        kind = RequestOutputKind.DELTA if request.is_complete else RequestOutputKind.FINAL_ONLY
        self._submitting[request.id] = False
        try:
            async with self._sending(request.prompt) as prompt:
                stream = await self._llm.add_request(
                    request.id,
                    prompt,
                    SamplingParams(**arguments, output_kind=kind),
                    lora_request=self._adapter.request,
                    priority=request.priority,
                )
        finally:
            aborted = self._submitting.pop(request.id)
        self._running.add(request.id)
        if aborted:
            await self._llm.abort(request.id)
        return stream, arguments["max_tokens"]

    def _sending(self, prompt: ModelInput) -> AbstractAsyncContextManager[TokensInput | MultiModalInput]:
        """Return a context that gives the prompt in vLLM's form."""
        if not prompt.items:
            text: TokensInput = {"type": "token", "prompt_token_ids": prompt.tokens}
            return nullcontext(text)
        if self._images is None:
            raise ValueError("this prompt has an image, but vLLM was started without the vision tower")
        return self._images.sending(prompt, self._llm.renderer.mm_processor_cache)

    async def abort(self, request_ids: list[str]) -> None:
        await asyncio.sleep(0)  # lets calls of `generate` that are scheduled but not yet started register themselves
        for request_id in request_ids:
            if request_id in self._submitting:
                self._submitting[request_id] = True  # `_submit` aborts it once vLLM has it
        if running := [request_id for request_id in request_ids if request_id in self._running]:
            await self._llm.abort(running)

    async def load_weights(self, buckets: Iterable[Bucket]) -> None:
        if self._running or self._submitting:
            raise RuntimeError("weights cannot be loaded while requests are running")
        try:
            await self._while_alive(self._update(buckets))
        except BaseException:
            await self.close()  # half-updated weights must never answer
            raise

    async def _update(self, buckets: Iterable[Bucket]) -> None:
        llm, model = self._llm, self._settings.model
        # Sleeping and pausing both empty the prefix cache, and the cache of the tower's features too.
        if self._asleep:
            await llm.wake_up(tags=["weights"])  # the KV cache comes last, which leaves room for the buckets
        else:
            await llm.pause_generation(mode="abort", clear_cache=True)
        if model.lora_rank and not model.merges_lora:
            await self._adapter.load(buckets)
        else:
            await send_weights(llm, self._translator.whole_model(buckets), self._settings.device)
        if self._asleep:
            await llm.wake_up()
            self._asleep = False
        await llm.resume_generation()

    async def sleep(self) -> None:
        if self._llm.model_config.enable_sleep_mode and not self._asleep:
            # Level 1 moves the weights to CPU memory, and level 2 drops them. A draft model's weights, and the base
            # weights under an unmerged adapter, are never sent again, so those must be kept.
            model = self._settings.model
            has_draft_model = self._llm.vllm_config.speculative_config
            takes_adapters = model.lora_rank and not model.merges_lora
            await self._while_alive(self._llm.sleep(level=1 if has_draft_model or takes_adapters else 2))
            self._asleep = True

    async def close(self) -> None:
        if not self._llm.errored:
            await self.abort([*self._submitting, *self._running])
        if handler := self._llm.output_handler:  # otherwise it would report the shutdown as a crash
            handler.cancel()
        await asyncio.to_thread(shut_down, self._llm, self._processes)
        self._adapter.close()

    async def _while_alive(self, work: Coroutine[Any, Any, None]) -> None:
        """Await a call, and raise if the engine core dies meanwhile.

        When its core dies, vLLM fails the running requests, but leaves any other call waiting for ever.
        """
        task = asyncio.create_task(work)
        try:
            while not task.done():
                if self._llm.errored:
                    raise self._llm.dead_error
                await asyncio.wait([task], timeout=1)
            task.result()
        except Exception as error:
            raise self._as_run_error(error) from None
        finally:
            task.cancel()
