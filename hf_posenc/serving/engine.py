"""The served model, in the shape that the handlers of transformers expect of an engine."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from transformers.cli.serving.utils import Detokenizer, Modality, _StreamError

from hf_posenc.errors import InputError
from hf_posenc.serving.options import Options
from hf_posenc.serving.runners import BatchRunner, SerialRunner
from hf_posenc.serving.sampling import Sampling

DEFAULT_MAX_TOKENS = 1024


class TextQueue(asyncio.Queue[Any]):
    """Passes on the pieces of an answer up to its first stop string, which is left out."""

    def __init__(self, stop: Sequence[str]) -> None:
        super().__init__()
        self._stop, self._held, self.stopped = stop, "", False

    def put_nowait(self, item: Any) -> None:
        if type(item) is not str:
            # Reasoning, a tool call, an error or the end.
            self._release(len(self._held))
            super().put_nowait(item)
        elif not self.stopped:
            text = self._held = self._held + item
            if found := [text.index(stop) for stop in self._stop if stop in text]:
                self._held, self.stopped = text[: min(found)], True
            else:
                starts = (n for n in range(len(text)) if self._may_begin_stop(text[n:]))
                self._release(next(starts, len(text)))

    def _may_begin_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stop)

    def _release(self, length: int) -> None:
        if length:
            super().put_nowait(self._held[:length])
            self._held = self._held[length:]


class Engine:
    """One loaded model. It is its own model manager, so no request can load another.

    Args:
        name: The name under which it is listed and answers.
        model: A causal language model.
        tokenizer: Its tokenizer.
        runner: What generates its tokens.
    """

    modality = Modality.LLM
    use_cb = True
    """Makes the handlers give prompts as lists."""

    def __init__(
        self, name: str, model: Any, tokenizer: Any, runner: BatchRunner | SerialRunner
    ) -> None:
        self.model_id, self.processor, self.runner, self._model = name, tokenizer, runner, model
        self.model_config, self.generation_config = model.config, model.generation_config

    @property
    def is_dead(self) -> bool:
        return self.runner.error is not None

    def get_engine(self, _name: Any) -> "Engine":
        """Return the one model, whatever name a request gives."""
        return self

    def list_models(self) -> list[dict[str, Any]]:
        """Return the entries of ``/v1/models``."""
        entry = {"id": self.model_id, "object": "model", "created": 0, "owned_by": "hf-posenc"}
        return [entry | {"max_model_len": self.runner.max_length}]

    def shutdown(self) -> None:
        """Do nothing: whoever started the runner closes it."""

    async def generate_non_streaming(
        self, inputs: Any, generation_kwargs: dict[str, Any]
    ) -> tuple[str, int, list[int]]:
        """Return the answer, the length of the prompt, and the answer's tokens."""
        sampling = self._accept(inputs["input_ids"], generation_kwargs)
        queue = TextQueue(generation_kwargs["options"].stop)
        tokens = await self._generate(sampling, self._detokenizer(queue, None), queue)
        if not queue.stopped:
            return self._decode(tokens), len(sampling.prompt), tokens
        text = "".join(iter(queue.get_nowait, None))
        # The handlers parse tool calls from the tokens, so these too must end where the text does.
        while not text.startswith(self._decode(tokens)):
            tokens.pop()
        rest = text.removeprefix(self._decode(tokens))
        tokens += self.processor.encode(rest, add_special_tokens=False)
        generation_kwargs["max_new_tokens"] = None
        return text, len(sampling.prompt), tokens

    def generate_streaming(
        self, inputs: Any, generation_kwargs: dict[str, Any], response_parser: Any = None
    ) -> tuple[TextQueue, Any]:
        """Start an answer. Return the queue of its pieces, and the streamer that can cancel it."""
        sampling = self._accept(inputs["input_ids"], generation_kwargs)
        queue = TextQueue(generation_kwargs["options"].stop)
        streamer = self._detokenizer(queue, response_parser)

        async def run() -> None:
            try:
                await self._generate(sampling, streamer, queue)
            except Exception as error:
                queue.put_nowait(_StreamError(str(error)))
            if queue.stopped:
                generation_kwargs["max_new_tokens"] = None

        streamer.task = asyncio.create_task(run())
        # The handler cancels it too, but only once its stream has begun.
        if (handler := asyncio.current_task()) is not None:
            handler.add_done_callback(lambda _: streamer.cancel())
        return queue, streamer

    def _accept(self, prompt: list[int], generation_kwargs: dict[str, Any]) -> Sampling:
        """Check the lengths, and note the ``max_new_tokens`` that decides the finish reason."""
        options: Options = generation_kwargs["options"]
        limit = self.runner.max_length
        if not prompt:
            raise InputError("The prompt is empty")
        if len(prompt) + (options.max_tokens or 1) > limit:
            answer = f"up to {options.max_tokens}" if options.max_tokens else "at least 1"
            raise InputError(
                f"This model's maximum context length is {limit} tokens. The request needs "
                f"{len(prompt) + (options.max_tokens or 1)}: {len(prompt)} for the prompt and "
                f"{answer} for the answer."
            )
        most = options.max_tokens or min(DEFAULT_MAX_TOKENS, limit - len(prompt))
        generation_kwargs["max_new_tokens"] = most
        return Sampling(self._model, prompt, options, most)

    async def _generate(self, sampling: Sampling, streamer: Any, queue: TextQueue) -> list[int]:
        tokens = []
        async with contextlib.aclosing(self.runner.tokens(sampling)) as answer:
            async for token in answer:
                tokens.append(token)
                streamer.put_token(token)
                if queue.stopped:
                    break
        streamer.end()
        return tokens

    def _detokenizer(self, queue: TextQueue, response_parser: Any) -> Any:
        return Detokenizer(self.processor.backend_tokenizer, queue, response_parser)

    def _decode(self, tokens: list[int]) -> str:
        return str(self.processor.decode(tokens, skip_special_tokens=True))
