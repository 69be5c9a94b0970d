"""Cut the queries and keys of a region into tiles, the rectangles that a kernel takes.

Keys that no query of a tile sees are skipped. Most of the work falls to tiles with no mask.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_posenc.attention.layout import Intervals
from hf_posenc.errors import InputError

ALL = slice(None)
_ALIGNMENT = 16
_KEPT_MASK_ENTRIES = 2**24
_KEYS_WORTH_A_TILE = 1024


class Mask:
    """Which of a tile's ``keys`` each query sees: those from ``low`` to ``high``, ``[B, rows]``.

    The dense forms are built on the device. With ``keep`` they serve every layer.
    """

    def __init__(
        self, low: np.ndarray, high: np.ndarray, keys: int, holes: np.ndarray | None, keep: bool
    ) -> None:
        self._bounds, self._keys, self._holes = np.stack((low, high)), keys, holes
        self._keep = keep
        self._built: dict[Any, Tensor] = {}
        self.has_empty_rows = holes is not None or bool((low >= high).any())

    def visible(self, device: torch.device) -> Tensor:
        """Return ``[B, 1, rows, keys]``, where True attends."""
        if (mask := self._built.get(device)) is None:
            low, high = torch.from_numpy(self._bounds).to(device, non_blocking=True)[..., None]
            slots = torch.arange(self._keys, device=device)
            mask = ((slots >= low) & (slots < high))[:, None]
            if self._holes is not None:
                mask &= torch.from_numpy(self._holes).to(device, non_blocking=True)[:, None, None]
            if self._keep:
                self._built[device] = mask
        return mask

    def bias(self, like: Tensor) -> Tensor:
        """Return the mask as 0 and minus infinity."""
        if (bias := self._built.get(name := (like.device, like.dtype))) is None:
            visible = self.visible(like.device)
            # CUDA wants each row to start at a multiple of 16 entries.
            wide = like.new_zeros(*visible.shape[:3], self._keys + -self._keys % _ALIGNMENT)
            bias = wide[..., : self._keys].masked_fill_(~visible, -torch.inf)
            if self._keep:
                self._built[name] = bias
        return bias


@dataclass(frozen=True, eq=False)
class Tile:
    """Some ``rows`` of queries against some slots: all, a causal square, or those of a mask."""

    batch: slice
    rows: slice
    keys: slice
    causal: bool = False
    mask: Mask | None = None

    def take(self, x: Tensor, first_slot: int) -> Tensor:
        """Return the tile's part of keys or values, ``[B, H, S, D]``, that begin at a slot."""
        if self.keys.start < first_slot:
            raise InputError(
                "This cache has dropped keys that are still in reach, as a sliding window does "
                "where padding lies between tokens. Pad on the left, or pass a plain "
                "DynamicCache()."
            )
        return x[self.batch, :, self.keys.start - first_slot : self.keys.stop - first_slot]

    def visible(self, device: torch.device) -> Tensor | None:
        """Return the mask of a tile that is not causal, if it has one."""
        return None if self.mask is None else self.mask.visible(device)


class Cutter:
    """Cuts the regions of one forward call. Tiles with the same mask share it."""

    def __init__(self) -> None:
        self._masks: dict[Any, Mask] = {}
        self._kept = 0

    def cut(self, intervals: Intervals, block: int, *, fused: bool) -> list[Tile]:
        """Cover the intervals with tiles of at most ``block`` rows.

        For a ``fused`` kernel, which stores no scores, a tile without a mask has any size.
        """
        low, high, visible = intervals
        if not (active := high > low).any():
            return []
        if visible is None and (low == low[0]).all() and (high == high[0]).all():
            return self._cut_rows(ALL, Intervals(low[:1], high[:1], None), block, fused)
        firsts = np.where(active, low, high.max()).min(1)
        spare = high.max() - firsts.min() - np.maximum(high.max(1) - firsts, 0).mean()
        if spare < _KEYS_WORTH_A_TILE and not (fused and low.shape[1] >= block):
            return self._blocks(ALL, intervals, 0, low.shape[1], block)
        tiles = []
        for row in (slice(n, n + 1) for n in range(len(low))):
            own = Intervals(low[row], high[row], None if visible is None else visible[row])
            tiles += self._cut_rows(row, own, block, fused)
        return tiles

    def _cut_rows(self, batch: slice, intervals: Intervals, block: int, fused: bool) -> list[Tile]:
        """Cut one row's intervals. A run of queries with the same first key needs no mask."""
        (low,), (high,), visible = intervals
        if len(low) == 1 and visible is None and high[0]:
            return [Tile(batch, slice(0, 1), slice(int(low[0]), int(high[0])))]
        tiles, done = [], 0
        if fused and visible is None:
            edges = np.flatnonzero(np.diff(np.where(high > low, low, -1), prepend=-2, append=-2))
            long = np.diff(edges) >= min(block // 4, max((high > low).sum(), 1))
            for start, stop in zip(
                edges[:-1][long].tolist(), edges[1:][long].tolist(), strict=True
            ):
                if run := _unmasked(batch, slice(start, stop), int(low[start]), high[start:stop]):
                    tiles += self._blocks(batch, intervals, done, start, block) + run
                    done = stop
        return tiles + self._blocks(batch, intervals, done, len(low), block)

    def _blocks(
        self, batch: slice, intervals: Intervals, start: int, stop: int, block: int
    ) -> list[Tile]:
        active = np.flatnonzero((intervals.high > intervals.low)[:, start:stop].any(0)) + start
        if not len(active):
            return []
        start, stop = int(active[0]), int(active[-1]) + 1
        blocks = (slice(row, min(row + block, stop)) for row in range(start, stop, block))
        return [tile for rows in blocks for tile in self._block(batch, rows, intervals, block)]

    def _block(self, batch: slice, rows: slice, intervals: Intervals, block: int) -> list[Tile]:
        low, high = intervals.low[:, rows], intervals.high[:, rows]
        if not (active := high > low).any():
            return []
        first, last = int(low[active].min()), int(high.max())
        spans, tiles = [(first, last)], []
        shared = slice(int(low.max()), int(high.min()))
        wide = shared.stop - shared.start >= min(8 * block, last - first)
        if intervals.visible is None and wide:
            spans, tiles = [(first, shared.start), (shared.stop, last)], [Tile(batch, rows, shared)]
        for a, b in spans:
            if a < b:
                holes = None if intervals.visible is None else intervals.visible[:, a:b]
                mask = self._mask(low.clip(a, b) - a, high.clip(a, b) - a, b - a, holes)
                tiles.append(Tile(batch, rows, slice(a, b), mask=mask))
        return tiles

    def _mask(self, low: np.ndarray, high: np.ndarray, keys: int, holes: np.ndarray | None) -> Mask:
        name = low.shape, low.tobytes(), high.tobytes(), keys
        if holes is None and name in self._masks:
            return self._masks[name]
        self._kept += low.size * keys
        mask = Mask(low, high, keys, holes, keep=self._kept <= _KEPT_MASK_ENTRIES)
        return mask if holes is not None else self._masks.setdefault(name, mask)


def _unmasked(batch: slice, rows: slice, first: int, high: np.ndarray) -> list[Tile]:
    """Return the tiles of queries that all see the same keys, or that each see one more."""
    steps, end = np.diff(high), int(high[0])
    if end > first and not steps.any():
        return [Tile(batch, rows, slice(first, end))]
    if end <= first or (steps != 1).any():
        return []
    square = Tile(batch, rows, slice(end - 1, int(high[-1])), causal=True)
    return [square, Tile(batch, rows, slice(first, end - 1))] if end - 1 > first else [square]
