"""Generate the tokens of many requests: by continuous batching, or else one request at a time."""

import asyncio
import math
import threading
import uuid
import warnings
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.cli.serving.utils import EngineDeadError
from transformers.generation.continuous_batching.utils import get_device_and_memory_breakdown

from hf_posenc.patching.api import describe
from hf_posenc.runs.devices import out_of_memory
from hf_posenc.serving.sampling import BatchSampler, Sampling

CPU_REQUESTS = 8
"""How many requests of the full length the cache holds on a CPU, if the memory allows."""
_CPU_MEMORY_SHARE = 0.5
_MOST_REQUESTS_IN_A_BATCH = 256


class BatchRunner:
    """Hands requests to the continuous batching of transformers, which runs in its own thread.

    Args:
        model: A causal language model, patched or not.
        max_length: The length of the longest request.
        cache_tokens: The size of the paged cache. By default it is chosen from the free memory.
    """

    def __init__(self, model: Any, max_length: int, cache_tokens: int | None) -> None:
        self._sampler = BatchSampler()
        self._manager = manager = model.init_continuous_batching(
            GenerationConfig(do_sample=False, eos_token_id=-1),
            _batching_config(model, max_length, cache_tokens),
        )
        manager.logit_processor = self._sampler.as_list()
        manager.warmup()
        manager.start()
        self._cache = manager.batch_processor.cache
        self._scheduler = manager.batch_processor.scheduler
        manager.add_request([0, 0], max_new_tokens=2)
        if error := next((output.error for output in manager), "It stopped"):
            self.close()
            raise RuntimeError(error)
        fits = self._cache.can_hold_request(max_length)
        self.max_length = max_length if fits else int(self._cache.max_single_request_tokens)

    @property
    def error(self) -> Exception | None:
        """The error that ended all generation, if any."""
        error: Exception | None = self._manager.background_thread_status.fatal_error
        return error

    def load(self) -> dict[str, int]:
        """Count the requests, and the tokens that their pages of the cache can hold."""
        held = (
            len({block for table in list(part.block_table.values()) for block in table})
            * part.tokens_per_page
            for part in self._cache.cache_allocators.values()
        )
        return {
            "running": len(self._scheduler.active_requests),
            "waiting": len(self._scheduler.waiting_requests),
            "cache_tokens_held": max(held),
        }

    async def tokens(self, sampling: Sampling) -> AsyncGenerator[int, None]:
        """Yield the answer's tokens. Closing the generator frees the request's pages."""
        manager, name, sent = self._manager, uuid.uuid4().hex, 0
        outputs: asyncio.Queue[Any] = asyncio.Queue()
        manager.register_result_handler(name, outputs.put_nowait)
        self._sampler.requests[name] = sampling
        try:
            config = sampling.config
            ends = {"max_new_tokens": config.max_new_tokens, "eos_token_id": config.eos_token_id}
            if manager.add_request(sampling.prompt, name, streaming=True, **ends) is None:
                raise EngineDeadError(f"The model has stopped: {self.error}")
            while (output := await outputs.get()).error is None:
                for token in output.generated_tokens[sent:]:
                    yield token
                if output.is_finished():
                    return
                sent = len(output.generated_tokens)
            raise EngineDeadError(f"Generation failed: {output.error}")
        finally:
            manager.cancel_request(name)
            del self._sampler.requests[name]
            manager.output_router.result_handlers.pop(name, None)
            # The last output of a cancelled request finds no handler, and waits in this queue.
            while manager.get_result(timeout=0) is not None:
                pass

    def close(self) -> None:
        """Stop the thread, and fail the requests that are left."""
        self._manager.stop(hard_stop=True)
        self._manager.destroy()


class SerialRunner:
    """Runs ``generate`` for one request at a time."""

    error = None

    def __init__(self, model: Any, max_length: int) -> None:
        self._model, self.max_length = model, max_length
        self._thread, self._requests = ThreadPoolExecutor(1), 0

    def load(self) -> dict[str, int]:
        """Count the requests."""
        return {"running": min(self._requests, 1), "waiting": max(self._requests - 1, 0)}

    async def tokens(self, sampling: Sampling) -> AsyncGenerator[int, None]:
        """Yield the answer's tokens. Closing the generator ends ``generate``."""
        loop, closed = asyncio.get_running_loop(), threading.Event()
        tokens: asyncio.Queue[int | None] = asyncio.Queue()

        def send(input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
            loop.call_soon_threadsafe(tokens.put_nowait, int(input_ids[0, -1]))
            return torch.tensor([closed.is_set()], device=input_ids.device)

        job = loop.run_in_executor(self._thread, self._generate, sampling, send)
        job.add_done_callback(lambda _: tokens.put_nowait(None))
        self._requests += 1
        try:
            while (token := await tokens.get()) is not None:
                yield token
            await job
        finally:
            self._requests -= 1
            closed.set()
            job.cancel()

    def _generate(self, sampling: Sampling, stopping_criterion: Any) -> None:
        if sampling.seed is not None:
            torch.manual_seed(sampling.seed)
        ids = torch.tensor([sampling.prompt], device=self._model.device)
        # generate warns if it gets this beside max_new_tokens.
        sampling.config.max_length = None
        self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            generation_config=sampling.config,
            logits_processor=sampling.penalties,
            stopping_criteria=[stopping_criterion],
        )

    def close(self) -> None:
        """Drop the requests that wait."""
        self._thread.shutdown(cancel_futures=True)


def start_runner(
    model: Any, max_length: int, cache_tokens: int | None
) -> BatchRunner | SerialRunner:
    """Start continuous batching. For a model that it does not take, warn and do without."""
    implementation = model.config._attn_implementation
    try:
        runner = BatchRunner(model, max_length, cache_tokens)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if out_of_memory(error):
            raise
        if model.config._attn_implementation != implementation:
            model.set_attn_implementation(implementation)
        warnings.warn(
            f"Continuous batching does not run {type(model).__name__} ({error}), so requests are "
            "answered one at a time.",
            stacklevel=2,
        )
        return SerialRunner(model, max_length)
    if runner.max_length < max_length:
        warnings.warn(
            f"The cache holds only {runner.max_length} of the model's {max_length} tokens, so "
            "longer requests are refused. If the memory allows, give a larger cache_tokens.",
            stacklevel=2,
        )
    return runner


def _batching_config(model: Any, max_length: int, cache_tokens: int | None) -> Any:
    scheme, on_cpu = describe(model), model.device.type == "cpu"
    # The sampler works on the host, between two steps.
    config = ContinuousBatchingConfig(use_cuda_graph=False, use_async_batching=False)
    config.max_requests_per_batch = _MOST_REQUESTS_IN_A_BATCH
    if on_cpu:
        # Stock attention gets a mask of so many rows, as wide as the whole cache.
        config.max_batch_tokens = 256 if scheme is None or scheme.is_static else 2048
        config.auto_switch_to_flash = False
        _, total, _, used = get_device_and_memory_breakdown()
        affordable = int((total - used) * _CPU_MEMORY_SHARE / _bytes_per_token(model))
        cache_tokens = cache_tokens or min(CPU_REQUESTS * max_length, affordable)
    if cache_tokens is not None:
        config.num_blocks = math.ceil(cache_tokens / config.page_size)
    return config


def _bytes_per_token(model: Any) -> int:
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int(2 * config.num_hidden_layers * heads * width * model.dtype.itemsize)
