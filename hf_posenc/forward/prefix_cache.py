"""Feed prompts to a model in chunks, and reuse the cache where one begins like the last."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionLayer

from hf_posenc.patching import routing
from hf_posenc.patching.api import rotary_info_of
from hf_posenc.patching.rotary import Rotary
from hf_posenc.patching.rotary_info import find_decoder

CHUNK = {"cpu": 256}
CHUNK_ELSEWHERE = 512
WIDER = 4
"""Where no other prompt will branch off, chunks are so many times wider, which is faster."""


def cache_keyword(model: Any) -> str:
    """Return the name under which this version of transformers takes a cache."""
    names = inspect.signature(type(find_decoder(model)).forward).parameters
    return "cache" if "cache" in names else "past_key_values"


def has_recurrent_layers(model: Any) -> bool:
    """Return whether some layers cache a state, as linear and convolutional ones do."""
    layers = DynamicCache(config=find_decoder(model).config).layers
    return any(isinstance(layer, LinearAttentionLayer) for layer in layers)


def _switches_by_length(model: Any) -> bool:
    """Whether the checkpoint's own scaling picks its table from the length of each call."""
    decoder = find_decoder(model)
    if isinstance(decoder.rotary_emb, Rotary):
        return False
    settings = decoder.config.rope_parameters
    own = settings.get(rotary_info_of(model).scaled_type, settings)
    return own["rope_type"] == "dynamic" or own.get("short_factor") != own.get("long_factor")


class PrefixCache:
    """One cache for one model under one scheme.

    Chunks start at fixed places and only whole ones are reused. So a prompt's logits are the same
    to the last bit, whatever was read before it.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._keyword = model, cache_keyword(model)
        weight = model.get_input_embeddings().weight
        self._device = torch.device("cpu") if weight.is_meta else weight.device
        self._chunk = CHUNK.get(self._device.type, CHUNK_ELSEWHERE)
        self._one_pass, self._recurrent = _switches_by_length(model), has_recurrent_layers(model)
        self.reset()

    def reset(self) -> None:
        """Drop the cache. Made without a config, it keeps the keys of sliding layers too."""
        config = find_decoder(self._model).config if self._recurrent else None
        self._cache = DynamicCache(config=config)
        self._fed: list[Tensor] = []
        self._known = torch.zeros(0, dtype=torch.int32)

    def prefill(self, ids: Tensor, keep: int = 1, sharing: int | None = None) -> Iterator[Tensor]:
        """Fill the cache with ``ids``, and yield the logits of the last ``keep``, in pieces.

        ``sharing`` says that other prompts have no more than so many first tokens in common.
        """
        if self._one_pass:
            # Stock dynamic scaling keeps its longest length until it meets a short input.
            self.reset()
            self.extend([0])
        chunk = len(ids) if self._one_pass else self._chunk
        narrow = (len(ids) if sharing is None else sharing) // chunk * chunk
        common = min(len(self._known), len(ids) - keep, narrow)
        shared = int((ids[:common] == self._known[:common]).cumprod(0).sum()) // chunk * chunk
        self.crop(shared)
        starts = [*range(shared, narrow, chunk), *range(narrow, len(ids), WIDER * chunk)]
        for start, stop in itertools.pairwise([*starts, len(ids)]):
            wanted = min(stop - start, stop - (len(ids) - keep))
            logits = self._forward(ids[start:stop], max(wanted, 1))
            if stop <= narrow:
                self._known = ids[:stop]
            if wanted > 0:
                yield logits

    def extend(self, ids: Sequence[int]) -> Tensor:
        """Add a few tokens to the cache, and return their logits."""
        return self._forward(torch.tensor(ids), len(ids))

    def attention(self, ids: Sequence[int]) -> list[Tensor]:
        """Add a few tokens to the cache, and return their weights ``[H, T, S]`` in each layer."""
        config = find_decoder(self._model).config
        own = config._attn_implementation_internal
        config._attn_implementation_internal = own if own == routing.NAME else "eager"
        try:
            layers = self._call(torch.tensor(ids), 1, output_attentions=True).attentions
        finally:
            config._attn_implementation_internal = own
        return [shares[0].float().cpu() for shares in layers]

    def crop(self, length: int) -> None:
        """Keep only the first ``length`` tokens."""
        if length == 0:
            self.reset()
        elif (extra := self._cache.get_seq_length() - length) > 0:
            if self._recurrent:
                self._refill(length)
            else:
                self._cache.crop(-extra)
        self._known = self._known[: length // self._chunk * self._chunk]

    def _refill(self, length: int) -> None:
        """Feed the first tokens again, in the same chunks, since a state cannot be cropped."""
        fed, known = self._fed, self._known
        self.reset()
        self._known = known
        for ids in fed:
            if length > 0:
                self._call(ids[:length], 1)
            length -= len(ids)

    def _forward(self, ids: Tensor, keep: int) -> Tensor:
        logits: Tensor = self._call(ids, keep).logits[0, -keep:].float()
        return logits

    @torch.no_grad()
    def _call(self, ids: Tensor, keep: int, **keywords: Any) -> Any:
        if self._recurrent:
            self._fed.append(ids)
        return self._model(
            input_ids=ids[None].to(self._device, torch.long),
            use_cache=True,
            logits_to_keep=keep,
            **{self._keyword: self._cache},
            **keywords,
        )
