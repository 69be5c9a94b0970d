"""The positions of cached tokens, which the caches of transformers do not store.

They are kept in an attribute of the caller's own cache, on the host and on the device.
"""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_posenc.attention.layout import STRIDE, Layout
from hf_posenc.attention.metadata import HostMetadata
from hf_posenc.errors import InputError
from hf_posenc.patching.caches import changes
from hf_posenc.patching.caches.buffer import Buffer

ATTRIBUTE = "_hf_posenc_positions"


class CachedPositions:
    """What our attention knows of one cache.

    Attributes:
        layout: The positions of its tokens, on the host.
        order: The same on the device, ``[B, S]``.
        fingerprints: A number for each key of the layer ``fingerprinted``, ``[B, S]``.
        rotated: For each layer, by ``cache_id``, its keys under a region's rotation, and in a
            ``StreamingCache`` their values.
        snapshot: The cache's tensors as our last call left them.
        capacity: The size of a static cache.
        covered: The span of positions for which a compiled decoding step is prepared.
        is_lost: Whether tokens were evicted or moved, so that the layout is only a count.
        has_only_copy: Whether the cache has dropped keys that are now only in ``rotated``.
    """

    def __init__(self, *, has_only_copy: bool = False) -> None:
        self.layout, self.order, self.fingerprints = Layout.empty(0), Buffer(1), Buffer(1)
        self.rotated: dict[int, dict[str, tuple[Buffer, Buffer]]] = {}
        self.snapshot: changes.Snapshot | None = None
        self.fingerprinted: int | None = None
        self.capacity: int | None = None
        self.covered: tuple[int, int] | None = None
        self.is_lost, self.has_only_copy = False, has_only_copy
        self._extended = self.layout
        self._was_step = False
        self._generating: Callable[[], Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other tensors, and rotates its keys anew unless it has no others."""
        rotated = self.rotated if self.has_only_copy else {}
        return vars(self) | {"snapshot": None, "_generating": None, "rotated": rotated}

    def buffers(self) -> list[Buffer]:
        """Return all rotated keys and their values."""
        return [x for layer in self.rotated.values() for pair in layer.values() for x in pair]

    def expect_step(self, position_ids: Tensor) -> None:
        """Note that ``generate``, which holds this tensor until it returns, makes the next call."""
        self._generating = weakref.ref(position_ids)

    def begin(
        self, cache: Any, tokens: Tensor, mask: Tensor | None, position_ids: Tensor | None
    ) -> HostMetadata:
        """Find the positions of a call's ``tokens``, ``[B, T, ...]``, and of the cached ones."""
        (batch, queries), device = tokens.shape[:2], tokens.device
        unchanged = cache is not None and self.follows(cache)
        seen = (
            self.layout.slots if unchanged else 0 if cache is None else changes.cached_length(cache)
        )
        mask, position_ids = _checked(mask, position_ids, batch, seen, queries)
        self.capacity = _capacity(cache)
        if self.capacity is not None and seen + queries > self.capacity:
            raise InputError(f"This cache holds {self.capacity} tokens, not {seen + queries}")
        is_known = unchanged and len(self.layout.order) == batch
        if not is_known:
            is_known = self._recover(cache, batch, seen, mask)
            self.order.write(torch.from_numpy(self.layout.order).to(device), 0, self.capacity)
        elif self._in_generate and self._was_step and queries == 1:
            # generate adds a 1 to the mask and to the position, so neither need be read.
            mask = position_ids = None
        if position_ids is None and not self.layout.is_counted and not self._in_generate:
            raise InputError(
                "This cache holds packed or skipped positions, so give position_ids to continue it"
            )
        unmasked, given, hides = _read(mask, position_ids, self.order.data[:, :seen], queries)
        layout = self.layout.extended(unmasked, given)
        if not (is_known or self.is_lost) and not layout.select(slice(None), seen + 1).is_counted:
            raise InputError(
                "position_ids do not continue this cache, and the patched model did not fill it, "
                "so the positions of its tokens are unknown. Fill a new cache."
            )
        new = torch.from_numpy(layout.order[:, seen:]).to(device, non_blocking=True)
        self.order.write(new, seen, self.capacity)
        self._extended, self._was_step = layout, queries == 1 and not hides
        if hides and mask is not None:
            layout = layout.masked(_host(mask.bool()))
        return HostMetadata(layout, self.order.filled, queries)

    @property
    def _in_generate(self) -> bool:
        return self._generating is not None and self._generating() is not None

    def follows(self, cache: Any) -> bool:
        """Return whether the cache is as our last call left it."""
        if self.snapshot is None:
            return self.has_only_copy and changes.cached_length(cache) == self.layout.slots
        return changes.is_unchanged(cache, self.snapshot)

    def _recover(self, cache: Any, batch: int, seen: int, mask: Tensor | None) -> bool:
        """Fit the layout to a cache that has changed. Return False if it is only a count."""
        if self.has_only_copy and seen:
            raise InputError(
                "This StreamingCache was changed from outside, or a call on it failed. Fill a new "
                "one, or use a plain DynamicCache(), which can be edited."
            )
        for buffer in self.buffers():
            buffer.length = 0
        old, self.fingerprints.length = self.layout, 0
        if not seen:
            self.layout, self.is_lost = Layout.empty(batch), False
            return True
        if (found := self._by_fingerprints(cache, seen)) is not None:
            self.layout = found
            return True
        if not (self.is_lost or old.is_counted):
            if self.fingerprinted is None and old.rows_agree and seen <= old.slots:
                self.layout = old.select(np.zeros(batch, int), seen)
                return True
            self.is_lost = True
        unmasked = np.ones((batch, seen), bool) if mask is None else _host(mask[:, :seen].bool())
        self.layout = Layout.empty(batch).extended(unmasked)
        return False

    def _by_fingerprints(self, cache: Any, seen: int) -> Layout | None:
        """Return the layout after a crop, a new order of the rows or an edit in place."""
        if self.fingerprinted is None or self.fingerprinted != changes.fingerprinted_layer(cache):
            return None
        # Compiled steps add to the device's copy alone.
        slots = self.layout.slots if self.covered is None else max(self.layout.slots, seen)
        if seen > slots:
            return None
        old = _host(self.fingerprints.data[:, :slots])
        new = _host(changes.fingerprints(cache.layers[self.fingerprinted].keys[:, :, :seen]))
        rows = changes.matching_rows(old, new)
        if changes.tokens_moved(old[rows], new, shorter=seen < slots):
            self.is_lost = True
        order = _host(self.order.data[:, :seen])[rows]
        recognised = (old[rows, :seen] == new).any(1).all() and (np.diff(order) >= 0).all()
        return Layout.from_order(order) if recognised and not self.is_lost else None

    def finish(self, cache: Any) -> None:
        """Leave the positions on the cache that a call has filled."""
        self.layout, self._generating = self._extended, None
        self.fingerprinted = None if self.has_only_copy else changes.fingerprinted_layer(cache)
        if self.fingerprinted is not None:
            first = self.fingerprints.length
            keys = cache.layers[self.fingerprinted].keys[:, :, first : self.layout.slots]
            self.fingerprints.write(changes.fingerprints(keys), first, self.capacity)
        self.snapshot = changes.snapshot(cache)
        setattr(cache, ATTRIBUTE, self)


def _host(x: Tensor) -> np.ndarray:
    return x.cpu().numpy()


def _capacity(cache: Any) -> int | None:
    """Return the size of a static cache, if some layer of it keeps all keys."""
    if cache is None or not cache.is_compileable or cache.offloading:
        return None
    whole = (x for x in cache.layers if hasattr(x, "max_cache_len") and not x.is_sliding)
    return next((int(layer.max_cache_len) for layer in whole), None)


def _checked(
    mask: Tensor | None, position_ids: Tensor | None, batch: int, seen: int, queries: int
) -> tuple[Tensor | None, Tensor | None]:
    """Return the mask, ``[B, S]``, and the positions, ``[axes, B, T]``, if their shapes fit."""
    slots = seen + queries
    if mask is not None:
        if mask.ndim != 2 or mask.shape[0] not in (1, batch) or mask.shape[1] < slots:
            raise InputError(
                f"This method needs an attention_mask of shape [{batch}, {slots}], which covers "
                f"the cached and the new tokens; got {list(mask.shape)}. Mark packed documents "
                "with position_ids that start again at 0."
            )
        mask = mask[:, :slots].expand(batch, -1)
    if position_ids is not None:
        shape = (1, 1, 1, *position_ids.shape)[-3:]
        if position_ids.ndim > 3 or shape[1] not in (1, batch) or shape[2] != queries:
            raise InputError(f"position_ids must hold {queries} positions a row")
        position_ids = position_ids.reshape(shape).expand(-1, batch, -1)
    return mask, position_ids


def _read(
    mask: Tensor | None, position_ids: Tensor | None, order: Tensor, queries: int
) -> tuple[np.ndarray, np.ndarray | None, bool]:
    """Return the new tokens' mask and positions, and whether the mask hides cached tokens.

    They come to the host in one small transfer, or in none if neither is given.
    """
    batch, seen = order.shape
    if mask is None and position_ids is None:
        return np.ones((batch, queries), bool), None, False
    parts = [order.new_zeros(batch, 1), order.new_ones(batch, queries)]
    if mask is not None:
        mask = mask.to(order.device, torch.bool)
        cached = order.diff(prepend=parts[0]) != 0
        parts = [(cached & ~mask[:, :seen]).any(1, keepdim=True), mask[:, seen:]]
    parts += [] if position_ids is None else position_ids.to(order).unbind()
    values = _host(torch.cat(parts, 1))
    unmasked, *axes = np.split(values[:, 1:], len(parts) - 1, 1)
    unmasked = unmasked.astype(bool)
    if any((axis != axes[0])[unmasked].any() for axis in axes[1:]):
        raise InputError(
            "This input has other positions on each axis, as images do. Only the static methods, "
            "such as yarn, take it."
        )
    if axes and ((axes[0] < 0) | (axes[0] >= STRIDE - 1))[unmasked].any():
        raise InputError(f"position_ids must hold {queries} positions a row, none below 0")
    return unmasked, axes[0] if axes else None, bool(values[:, 0].any())
