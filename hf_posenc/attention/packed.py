"""Attention over several sequences that are packed into one row, as continuous batching does.

Each sequence is one document whose positions count from 0. Its keys may lie anywhere in a paged
cache. Sequences that decode one token run as one batch, and read only the keys of their regions.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_posenc.attention.attend import attend
from hf_posenc.attention.layout import Layout
from hf_posenc.attention.metadata import AttentionMetadata, HostMetadata
from hf_posenc.attention.rotation import cos_sin, rotate
from hf_posenc.attention.spec import HeadRegion, LayerContext, LayerSpec
from hf_posenc.attention.tiles import Mask

GATHERED_ENTRIES = {"cpu": 2**18}
"""How many entries of keys one tile gathers. On a CPU they then stay in the core's own cache."""
GATHERED_ENTRIES_ELSEWHERE = 2**26


class PackedSequences:
    """The sequences of one forward call, for the layers that keep their keys alike.

    Args:
        cu_seqlens_q: Where the queries of each sequence begin, and the last end, ``[N + 1]``.
        cu_seqlens_k: Likewise for the keys, which are the latest of each sequence.
        lengths: The length of each sequence, its queries included, ``[N]``.
        slots: For each of those keys, its slot in the ``k`` and ``v`` that ``attend`` is given.
    """

    def __init__(
        self, cu_seqlens_q: np.ndarray, cu_seqlens_k: np.ndarray, lengths: np.ndarray, slots: Tensor
    ) -> None:
        queries, device = np.diff(cu_seqlens_q), slots.device
        self._prefills = []
        for n in np.flatnonzero(queries > 1):
            layout = Layout.empty(1).extended(np.ones((1, lengths[n]), bool))
            metadata = HostMetadata(layout, torch.tensor(layout.order).to(device), int(queries[n]))
            own = slots[cu_seqlens_k[n] : cu_seqlens_k[n + 1]]
            self._prefills.append((slice(cu_seqlens_q[n], cu_seqlens_q[n + 1]), own, metadata))
        # Sorted by length, neighbours share a tile with little padding.
        decoding = np.flatnonzero(queries == 1)
        decoding = decoding[lengths[decoding].argsort(kind="stable")]
        self._decoding = torch.from_numpy(cu_seqlens_q[decoding]).to(device)
        self._step = PagedMetadata(lengths[decoding], cu_seqlens_k[decoding + 1], slots)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: LayerContext) -> Tensor:
        """Return ``[1, H, T, Dv]`` for ``q``, ``[1, H, T, D]``, and ``k``, ``[1, Hkv, S, D]``."""
        out = v.new_empty(q.shape[2], q.shape[1], v.shape[3])
        for rows, slots, metadata in self._prefills:
            keys, values = _gather(k, slots[None]), _gather(v, slots[None])
            out[rows] = attend(q[:, :, rows], keys, values, layer, metadata)[0].transpose(0, 1)
        if len(self._decoding):
            at = self._decoding.to(q.device)
            queries = q[0].transpose(0, 1).index_select(0, at).unsqueeze(2)
            out.index_copy_(0, at, attend(queries, k, v, layer, self._step).squeeze(2))
        return out.transpose(0, 1)[None]


class _UnrotatedKeys(NamedTuple):
    """A whole cache's keys, and how to rotate the part that a tile gathers."""

    k: Tensor
    rotate: Callable[[Tensor, "PagedTile"], Tensor]


class PagedTile:
    """One query each of some sequences, against the keys in ``slots``, ``[B, N]``."""

    rows, causal = slice(0, 1), False

    def __init__(
        self, batch: slice, keys: slice, slots: Tensor, positions: Tensor, mask: Mask | None
    ) -> None:
        self.batch, self.keys, self.slots = batch, keys, slots
        self.positions, self.mask = positions, mask

    def take(self, x: Tensor | _UnrotatedKeys, first_slot: int) -> Tensor:
        """Return the tile's keys or values, ``[B, H, N, D]``, from ``[1, H, S, D]``."""
        if isinstance(x, _UnrotatedKeys):
            return x.rotate(_gather(x.k, self.slots), self)
        return _gather(x, self.slots)

    def visible(self, device: torch.device) -> Tensor | None:
        """Return the mask, if the sequences differ in their number of keys."""
        return None if self.mask is None else self.mask.visible(device)


class PagedMetadata(AttentionMetadata):
    """A decoding step of B sequences, whose keys share one row of slots.

    Args:
        lengths: The length of each sequence, its new token included, ``[B]``.
        ends: Where each sequence ends in ``slots``, ``[B]``.
        slots: The slots of the sequences' latest keys, in the order of their positions.
    """

    has_fused_tiles = True

    def __init__(self, lengths: np.ndarray, ends: np.ndarray, slots: Tensor) -> None:
        position_ids = torch.from_numpy(lengths[:, None] - 1).to(slots.device)
        super().__init__(position_ids + 1, position_ids)
        self._positions, self._starts, self._slots = lengths - 1, ends - lengths, slots

    def first_slot(self, k: Tensor) -> int:
        return 0

    def key_positions(self, tile: Any, device: torch.device) -> Tensor:
        positions: Tensor = tile.positions.to(device)
        return positions

    def rotate_keys(self, k: Tensor, first_slot: Any, part: HeadRegion, spec: LayerSpec) -> Any:
        return _UnrotatedKeys(k, functools.partial(self._rotate_tile, part, spec))

    def _rotate_tile(self, part: HeadRegion, spec: LayerSpec, k: Tensor, tile: PagedTile) -> Tensor:
        if part.region.key is None or spec.pairing is None:
            return k
        if (name := (part.key_id, tile, k.device)) not in self._shared:
            positions = tile.positions.to(k.device)
            factors = cos_sin(spec.table, part.region.key, positions, spec.pairing)
            self._shared[name] = [factor.to(k.dtype) for factor in factors]
        cos, sin = self._shared[name]
        return rotate(k, cos, sin, spec.pairing, spec.rotary_offset)

    def tiles(self, part: HeadRegion, spec: LayerSpec, k: Tensor, *, fused: bool) -> Any:
        width = len(range(k.shape[1])[part.heads]) * k.shape[3]
        if (name := (part.span_id, width)) not in self._shared:
            region, p = part.region, self._positions
            low = np.maximum(region.first_key(p), 0)
            if (window := spec.sliding_window) is not None:
                low = np.maximum(low, p - (p % window if spec.is_chunked else window - 1))
            high = np.minimum(region.last_key(p), p) + 1
            counts = np.where((p >= region.start) & (p < region.stop), high - low, 0)
            most = GATHERED_ENTRIES.get(k.device.type, GATHERED_ENTRIES_ELSEWHERE) // width or 1
            self._shared[name] = [
                self._tile(batch, low[batch] + skipped, own, slice(0, k.shape[2]))
                for batch, skipped, own in _cut(counts, most)
            ]
        return self._shared[name]

    def _tile(self, batch: slice, low: np.ndarray, counts: np.ndarray, keys: slice) -> PagedTile:
        size, device, mask = int(counts.max()), self._slots.device, None
        if counts.min() < size:
            mask = Mask(np.zeros_like(counts)[:, None], counts[:, None], size, None, keep=True)
        bounds = np.stack((low, low + counts - 1, self._starts[batch]))[..., None]
        first, last, start = torch.from_numpy(bounds).to(device, non_blocking=True)
        positions = (first + torch.arange(size, device=device)).minimum(last)
        return PagedTile(batch, keys, self._slots[start + positions], positions, mask)


def _cut(counts: np.ndarray, most: int) -> Iterator[tuple[slice, int, np.ndarray]]:
    """Group adjacent sequences, or split one, into tiles of at most so many keys with padding.

    Yield each tile's sequences, how many of their keys come before it, and how many are in it.
    """
    start, sizes = 0, counts.tolist()
    while start < len(sizes):
        stop, widest = start + 1, sizes[start]
        while widest > 0 and stop < len(sizes) and sizes[stop] > 0:
            if max(widest, sizes[stop]) * (stop + 1 - start) > most:
                break
            stop, widest = stop + 1, max(widest, sizes[stop])
        for skipped in range(0, widest, most):
            yield slice(start, stop), skipped, np.minimum(counts[start:stop] - skipped, most)
        start = stop


def _gather(x: Tensor, slots: Tensor) -> Tensor:
    """Return ``[B, H, N, D]``: the ``slots``, ``[B, N]``, of ``x``, ``[1, H, S, D]``."""
    rows = x[0].transpose(0, 1).index_select(0, slots.to(x.device).view(-1))
    return rows.view(*slots.shape, *rows.shape[1:]).transpose(1, 2)
