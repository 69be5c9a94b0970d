"""Remember the positions of cached tokens, which transformers' caches do not store.

The ledger is an attribute of the caller's own cache. A cache may be reordered, cropped or
rebuilt between calls, so the ledger is trusted in full only while the cache holds the very
tensors that the last call left. Otherwise positions are counted from the mask again.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_posenc.attention.blockwise import Pass, TurnedKeys
from hf_posenc.attention.layout import Layout
from hf_posenc.errors import InputError

_ATTRIBUTE = "_hf_posenc_ledger"
_GROWING = {"DynamicLayer", "DynamicSlidingWindowLayer"}
_EXACT = _GROWING | {"StaticLayer", "StaticSlidingWindowLayer"}


@dataclass(frozen=True, eq=False)
class _Ledger:
    positions: Tensor
    counted: bool
    keys: list[Tensor | None]
    turned: TurnedKeys


def check_cache(cache: Any) -> None:
    """Refuse a cache that does not return its keys as they were stored."""
    layers = getattr(cache, "layers", None)
    if layers is None or not _layer_kinds(cache) <= _EXACT:
        raise InputError(
            f"{type(cache).__name__} cannot give exact results with this method. Use DynamicCache "
            "or StaticCache, or a static method such as yarn, which takes any cache."
        )


def _layer_kinds(cache: Any) -> set[str]:
    return {type(layer).__name__ for layer in cache.layers}


def _count(valid: Tensor) -> Tensor:
    return (valid.cumsum(1) - 1).clamp(min=0)


def begin(
    cache: Any, batch: int, queries: int, mask: Tensor | None, position_ids: Tensor | None
) -> Pass:
    """Work out where the cached and the new tokens stand."""
    seen = 0 if cache is None else int(cache.get_seq_length())
    slots = seen + queries
    if mask is None:
        valid = torch.ones(batch, slots, dtype=torch.bool, device="cpu")
    elif mask.ndim == 2 and mask.shape[0] in (1, batch) and mask.shape[1] >= slots:
        valid = mask[:, :slots].bool().cpu().expand(batch, -1)
    else:
        raise InputError(
            f"This method needs an attention_mask of shape [{batch}, {slots}], which covers the "
            f"cached and the new tokens; got {list(mask.shape)}. Mark packed documents with "
            "position_ids that start again at 0."
        )
    positions = _count(valid)
    given = None if position_ids is None else position_ids.long().cpu().expand(batch, -1)
    if given is not None and (given.shape[1] != queries or (given[valid[:, seen:]] < 0).any()):
        raise InputError(f"position_ids must hold {queries} positions a row, none below 0")

    turned: TurnedKeys = {}
    ledger: _Ledger | None = getattr(cache, _ATTRIBUTE, None) if seen else None
    if ledger is not None and not ledger.counted and given is None:
        raise InputError(
            "This cache holds packed or skipped positions, so give position_ids to continue it"
        )
    if ledger is not None and _untouched(ledger, cache, seen):
        turned = ledger.turned
        positions[:, :seen] = ledger.positions
    elif ledger is not None and not ledger.counted:
        rows = ledger.positions[:, :seen]
        if rows.shape[1] < seen or (rows != rows[:1]).any():
            raise InputError(
                "This cache holds packed or skipped positions that differ between rows, and it "
                "has been reordered or cropped, so they cannot be recovered. Fill a new cache."
            )
        positions[:, :seen] = rows[:1]
    if given is not None:
        if seen and ledger is None and ((given != positions[:, seen:]) & valid[:, seen:]).any():
            raise InputError(
                "position_ids do not continue this cache, and the patched model did not fill it, "
                "so the positions of its tokens are unknown. Fill a new cache."
            )
        positions[:, seen:] = given
    growing = cache is not None and _layer_kinds(cache) <= _GROWING and not cache.offloading
    return Pass(Layout(positions, valid, queries), turned if growing else None)


def _untouched(ledger: _Ledger, cache: Any, seen: int) -> bool:
    same = all(a is layer.keys for a, layer in zip(ledger.keys, cache.layers, strict=False))
    return same and ledger.positions.shape[1] == seen


def release(cache: Any) -> None:
    """Let go of the old keys before a call replaces them, or they would be held twice."""
    if (ledger := getattr(cache, _ATTRIBUTE, None)) is not None:
        setattr(cache, _ATTRIBUTE, _Ledger(ledger.positions, ledger.counted, [None], {}))


def finish(cache: Any, done: Pass) -> None:
    """Leave the ledger on the cache that a call has filled."""
    positions, valid = done.layout.positions, done.layout.valid
    counted = not ((positions != _count(valid)) & valid).any()
    keys = [layer.keys for layer in cache.layers]
    setattr(cache, _ATTRIBUTE, _Ledger(positions, counted, keys, done.turned))
