"""Find out what a caller has done to a cache since our last call.

The identity and the version counter of its tensors tell that nothing has, without reading them.
Otherwise a fingerprint of each key tells a crop or a new order of the rows from an eviction.
"""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache

from hf_posenc.errors import InputError

_EXACT_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "LinearAttentionAndStaticFullAttentionLayer",
    "LinearAttentionAndStaticSlidingWindowAttentionLayer",
    "LinearAttentionLayer",
    "StaticLayer",
    "StaticSlidingWindowLayer",
    "StreamingLayer",
}
_WATCHED = ("keys", "values", "cumulative_length", "cumulative_length_int")
_CHANNELS = 8
Snapshot = list[Any]


def check_cache(cache: Any) -> None:
    """Refuse a cache that does not return its keys as they were stored."""
    layers = getattr(cache, "layers", None)
    if layers is None or not {type(layer).__name__ for layer in layers} <= _EXACT_LAYERS:
        raise InputError(
            f"{type(cache).__name__} cannot give exact results with this method. Use DynamicCache "
            "or StaticCache, or a static method such as yarn, which takes any cache."
        )


def check_own_cache(config: Any) -> None:
    """Refuse a model whose default cache selects among its keys."""
    if (
        odd := {type(layer).__name__ for layer in DynamicCache(config=config).layers}
        - _EXACT_LAYERS
    ):
        raise InputError(
            f"This model keeps its keys in a cache layer of its own ({min(odd)}). Use a static "
            "method, such as yarn, which takes any cache."
        )


def filled_layers(cache: Any) -> list[Any]:
    """Return the layers of a cache that hold keys."""
    return [x for x in cache.layers if isinstance(x, CacheLayerMixin) and x.keys is not None]


def cached_length(cache: Any) -> int:
    """Return the number of slots in a cache."""
    lengths = {int(layer.get_seq_length()) for layer in filled_layers(cache)} - {0}
    if len(lengths) > 1:
        raise InputError(
            f"The layers of this cache hold from {min(lengths)} to {max(lengths)} tokens, so their "
            "positions are unknown. Fill a new cache."
        )
    return max(lengths, default=0)


def snapshot(cache: Any) -> Snapshot:
    """Note the tensors and the lengths of a cache, without keeping them alive."""
    found: Snapshot = []
    for layer in filled_layers(cache):
        for name in _WATCHED:
            if isinstance(value := vars(layer).get(name), Tensor):
                if value.is_inference():
                    setattr(layer, name, value := _with_version(value, layer.is_compileable))
                value = weakref.ref(value), value._version
            found.append(value)
    return found


def _with_version(x: Tensor, static: bool) -> Tensor:
    """Return a tensor on the same memory that counts its changes, as inference tensors do not."""
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=x.dtype, device=x.device)
        alias.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
    if static:
        torch._dynamo.mark_static_address(alias)
    return alias


def is_unchanged(cache: Any, before: Snapshot) -> bool:
    """Return whether a cache is as it was at a snapshot."""
    now = [vars(layer).get(name) for layer in filled_layers(cache) for name in _WATCHED]
    return len(now) == len(before) and all(
        old[0]() is new and old[1] == new._version if isinstance(old, tuple) else old == new
        for old, new in zip(before, now, strict=True)
    )


def fingerprinted_layer(cache: Any) -> int | None:
    """Return the last layer that keeps all keys in one place, if any does."""
    if cache.offloading:
        return None
    whole = [x for x in filled_layers(cache) if not x.is_sliding and x.keys.ndim == 4]
    return cache.layers.index(whole[-1]) if whole else None


def fingerprints(keys: Tensor) -> Tensor:
    """Map keys, ``[B, Hkv, S, D]``, to a whole number for each slot, ``[B, S]``."""
    bits = keys.detach()[..., :_CHANNELS].float().contiguous().view(torch.int32).long()
    return (bits * torch.arange(1, 2 * bits.shape[-1], 2, device=keys.device)).sum((1, 3))


def matching_rows(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Return for each new row of fingerprints the old one that is most like it."""
    scores = np.array([2 * (old[:, : new.shape[1]] == row).sum(1) for row in new])
    return np.asarray((scores + np.eye(*scores.shape)).argmax(1))


def tokens_moved(old: np.ndarray, new: np.ndarray, *, shorter: bool) -> bool:
    """Return whether rows of fingerprints differ by more than a crop or an edit in place."""
    changed = new[old[:, : new.shape[1]] != new]
    return bool(changed.size and (shorter or np.isin(changed[changed != 0], old).any()))
