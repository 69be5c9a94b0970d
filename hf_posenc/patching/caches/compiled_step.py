"""A decoding step over a ``StaticCache`` that reads nothing on the host, and so is one graph."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_posenc.attention.layout import STRIDE, Layout
from hf_posenc.attention.metadata import DecodeMetadata
from hf_posenc.patching.caches.changes import fingerprints
from hf_posenc.patching.caches.positions import CachedPositions
from hf_posenc.schemes.regions import NO_END

_UNFILLED = 2**62


def covered_positions(layout: Layout, capacity: int, edges: Iterable[int]) -> tuple[int, int]:
    """Return the positions that the rest of a cache will hold, out to the regions' ``edges``.

    Prompts of different lengths thus share one graph.
    """
    least = int(layout.next_positions.min())
    most = int(layout.next_positions.max()) + capacity - layout.slots
    edges = {0, NO_END, *edges}
    return max(x for x in edges if x <= least), min(x for x in edges if x >= most)


def applies(cached: CachedPositions | None, tokens: Tensor) -> bool:
    """Return whether this call is a decoding step that is being compiled or captured."""
    if cached is None or tokens.shape[1] != 1:
        return False
    recording = torch.compiler.is_compiling() or (
        tokens.is_cuda and torch.cuda.is_current_stream_capturing()
    )
    return recording and cached.covered is not None


def begin(
    cached: CachedPositions, cache: Any, mask: Tensor | None, position_ids: Tensor | None
) -> DecodeMetadata:
    """Add the new token to the positions on the device."""
    assert cached.covered is not None
    layer, stored = cache.layers[cached.fingerprinted], cached.order.data
    (batch, size), zero = stored.shape, stored.new_zeros(len(stored), 1)
    slot = layer.cumulative_length.reshape(1).to(stored.device).clone()
    slots = torch.arange(size, device=stored.device)
    same = (fingerprints(layer.keys) == cached.fingerprints.data).to(stored.device)
    torch._assert_async(
        (same | (slots >= slot)).all(),
        "This cache was changed. Run one step uncompiled before the next compiled one.",
    )
    before = torch.cat((zero, stored), 1)[:, slot]
    p = before % STRIDE
    if position_ids is not None:
        p = position_ids.reshape(-1, position_ids.shape[-2], 1)[0].to(p).expand(batch, 1)
    new = (before // STRIDE + (p < before % STRIDE)) * STRIDE + p + 1
    unmasked = slots <= slot
    if mask is not None:
        unmasked = unmasked & functional.pad(mask.to(unmasked), (0, size - mask.shape[1]))
    unmasked = unmasked.expand(batch, -1)
    is_token = unmasked[:, slot]
    torch._assert_async(
        (~is_token | ((p >= cached.covered[0]) & (p < cached.covered[1]))).all(),
        "This position is far from where the prefill ended. Run this step uncompiled.",
    )
    stored.index_copy_(1, slot, torch.where(is_token, new, before))
    order = torch.where(slots <= slot, stored, _UNFILLED)
    unmasked = unmasked & (order.diff(prepend=zero) != 0)
    return DecodeMetadata(order, unmasked, slot, cached.covered)


def finish(cached: CachedPositions, cache: Any, metadata: DecodeMetadata) -> None:
    """Note the fingerprint of the new key."""
    keys = cache.layers[cached.fingerprinted].keys
    slot = metadata.slot.to(keys.device)
    cached.fingerprints.data.index_copy_(1, slot, fingerprints(keys[:, :, slot]))
