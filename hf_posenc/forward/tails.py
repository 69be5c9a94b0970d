"""Losses on short tails of a long sequence, whose other tokens are run without gradients."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from hf_posenc.errors import InputError
from hf_posenc.forward.loss import head_inputs, token_losses
from hf_posenc.forward.prefix_cache import cache_keyword, has_recurrent_layers

CHUNK = 1024


class Prefix:
    """The cache of one sequence, which grows from one tail to the next.

    Its keys come from the weights of the moment they were made, so they go stale as those move.
    """

    def __init__(self, model: Any) -> None:
        if has_recurrent_layers(model):
            raise InputError(
                "The search and training on tails crop a cache, and this model's linear or "
                "convolutional layers keep a state that cannot be cropped. Use yarn or auto, or "
                "train on whole sequences."
            )
        self._model, self._cache = model, DynamicCache()
        self._inputs = {cache_keyword(model): self._cache, "use_cache": True}

    @torch.no_grad()
    def fill(self, ids: Tensor) -> None:
        """Make the cache hold just ``ids``, ``[1, N]``, which begin as the earlier ones did."""
        if (extra := self._cache.get_seq_length() - ids.shape[1]) > 0:
            self._cache.crop(-extra)
        for at in range(self._cache.get_seq_length(), ids.shape[1], CHUNK):
            self._model(input_ids=ids[:, at : at + CHUNK], logits_to_keep=1, **self._inputs)

    @torch.no_grad()
    def head_inputs(self, ids: Tensor, length: int) -> Tensor:
        """Return what the head is fed at the last ``length`` of ``ids``."""
        self.fill(ids[:, :-length])
        return head_inputs(self._model, input_ids=ids[:, -length:], **self._inputs)

    def losses(self, ids: Tensor, targets: Tensor, **options: Any) -> Tensor:
        """Return the losses of the last T of ``ids``, ``[1, N]``, on ``targets``, ``[1, T]``."""
        start = ids.shape[1] - targets.shape[1]
        self.fill(ids[:, :start])
        losses = token_losses(
            self._model, targets, input_ids=ids[:, start:], **options, **self._inputs
        )
        for layer in self._cache.layers:
            layer.keys, layer.values = layer.keys.detach(), layer.values.detach()
        return losses
