"""Choose each request's next token by its own options, as ``generate`` would.

Left alone, continuous batching has one setting for all requests, and drops repetition penalties.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList
from transformers.generation.continuous_batching.cb_logits_processors import (
    ContinuousBatchingLogitsProcessor,
    ContinuousBatchingLogitsProcessorList,
)

from hf_posenc.errors import InputError
from hf_posenc.serving.options import Options

_GREEDY_BELOW = 1e-5


class Penalties(LogitsProcessor):
    """The logit bias of the OpenAI API, and its penalties on tokens of the answer so far."""

    def __init__(self, options: Options, prompt_length: int, device: torch.device) -> None:
        self._options, self._prompt_length = options, prompt_length
        self._biased = torch.tensor(list(options.logit_bias), dtype=torch.long, device=device)
        self._bias = torch.tensor(list(options.logit_bias.values()), device=device).float()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        counts = input_ids[0, self._prompt_length :].bincount(minlength=scores.shape[1])
        frequency, presence = self._options.frequency_penalty, self._options.presence_penalty
        penalized: Tensor = scores - frequency * counts - presence * (counts > 0)
        return penalized.index_add(1, self._biased, self._bias[None])


class Sampling:
    """The generation config of one request, and the state of its random numbers.

    Raises:
        InputError: If the options name a token that the model does not have.
    """

    def __init__(self, model: Any, prompt: list[int], options: Options, max_tokens: int) -> None:
        vocabulary = model.config.get_text_config().vocab_size
        if max(options.logit_bias, default=0) >= vocabulary:
            raise InputError(f"logit_bias: The model has only the tokens 0 to {vocabulary - 1}")
        self.prompt, self.seed = prompt, options.seed
        self.config, _ = model._prepare_generation_config(None)
        changes = {"max_new_tokens": max_tokens, "max_length": len(prompt) + max_tokens}
        changes |= {"num_beams": 1, "num_return_sequences": 1}
        if options.temperature is not None:
            changes["do_sample"] = options.temperature >= _GREEDY_BELOW
        if changes.get("do_sample", self.config.do_sample):
            changes |= options.model_dump(
                include={"temperature", "top_p", "top_k"}, exclude_none=True
            )
        vars(self.config).update(changes)
        self.penalties = LogitsProcessorList()
        if options.logit_bias or options.frequency_penalty or options.presence_penalty:
            self.penalties.append(Penalties(options, len(prompt), model.device))
        model._prepare_special_tokens(self.config, device=model.device)
        self._processors = model._get_logits_processor(
            self.config, len(prompt), logits_processor=self.penalties, device=model.device
        )
        self._generator = None
        if self.seed is not None:
            self._generator = torch.Generator(model.device).manual_seed(self.seed)
        self._tokens = torch.tensor([prompt], device=model.device)

    def scores(self, state: Any, logits: Tensor) -> Tensor:
        """Return scores, ``[1, vocabulary]``, whose largest is that of the next token."""
        if self._processors:
            new = (state.initial_tokens + state.generated_tokens)[self._tokens.shape[1] :]
            self._tokens = torch.cat((self._tokens, self._tokens.new_tensor([new])), 1)
            logits = self._processors(self._tokens, logits)
        if not self.config.do_sample:
            return logits
        # This is how torch.multinomial draws, but a NaN in one request raises no error in all.
        return logits.softmax(-1) / torch.empty_like(logits).exponential_(generator=self._generator)


class BatchSampler(ContinuousBatchingLogitsProcessor):
    """Applies the ``Sampling`` in ``requests`` to each request's row of a greedy batch."""

    def __init__(self) -> None:
        self.supported_kwargs: dict[str, type] = {}
        self.ignored_kwargs = ()
        self.requests: dict[str, Sampling] = {}
        self._states: list[Any] = []

    def as_list(self) -> Any:
        """Return what a manager of continuous batching takes as its ``logit_processor``."""
        processors = ContinuousBatchingLogitsProcessorList(LogitsProcessorList([self]))
        processors.tensors_required = 1
        return processors

    def fill_defaults(self, int32_tensor: Tensor) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> Tensor:
        self._states = [request.state for request in requests_with_new_token]
        return torch.empty(0, dtype=torch.int32)

    def __call__(self, scores: Tensor, tensor_arg: Tensor) -> Tensor:
        for row, state in enumerate(self._states):
            if (sampling := self.requests.get(state.request_id)) is not None:
                scores[row] = sampling.scores(state, scores[row : row + 1])[0]
        return scores
