"""What all layers of one forward call share: positions, tiles, and the factors of rotations.

These are plain classes and no dataclasses, whose tensors FSDP would cast to 16 bits.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_posenc.attention.layout import STRIDE, Layout, positions_of
from hf_posenc.attention.rotation import cos_sin, rotate
from hf_posenc.attention.spec import HeadRegion, LayerSpec
from hf_posenc.attention.tiles import ALL, Cutter, Tile
from hf_posenc.schemes.regions import AttentionRegion

FUSED_ROWS = {"cpu": 256, "cuda": 1024}
PORTABLE_ROWS = 128


class QueryFactors(NamedTuple):
    """What a region does to each query. All are ``[B, 1, T, ...]``, or None where it does nothing.

    ``gain`` multiplies the query. The region's logsumexp becomes ``temperature * lse - penalty``.
    """

    cos: Tensor | None
    sin: Tensor | None
    gain: Tensor | None
    temperature: Tensor | None
    penalty: Tensor | None


class DeviceTile:
    """One query a row against the keys under a ``mask``, ``[B, N]``, chosen on the device.

    They are the cache's N keys, or else those in the ``slots``, ``[B, N]``.
    """

    batch, rows, causal = ALL, slice(0, 1), False

    def __init__(self, mask: Tensor, slots: Tensor | None = None) -> None:
        self._mask, self._slots = mask, slots

    def take(self, x: Tensor, first_slot: Any) -> Tensor:
        """Return the tile's part of keys or values, ``[B, H, S, D]``."""
        if self._slots is None or x.shape[2] == self._slots.shape[1]:
            return x
        slots = self._slots.to(x.device)[:, None, :, None]
        return x.gather(2, slots.expand(*x.shape[:2], -1, x.shape[3]))

    def visible(self, device: torch.device) -> Tensor:
        """Return the mask, ``[B, 1, 1, N]``."""
        return self._mask.to(device)[:, None, None]


class AttentionMetadata:
    """The positions of one call, on the device.

    Args:
        order: The order of every slot, ``[B, S]``, as ``Layout`` defines it.
        position_ids: The positions of the queries, ``[B, T]``.
    """

    has_fused_tiles = False

    def __init__(self, order: Tensor, position_ids: Tensor) -> None:
        self.order, self.position_ids = order, position_ids
        self._shared: dict[Any, Any] = {}

    def tiles(
        self, part: HeadRegion, spec: LayerSpec, k: Tensor, *, fused: bool
    ) -> Sequence[Tile | DeviceTile]:
        """Return the tiles of a region, in a layer whose cache returned ``k``."""
        raise NotImplementedError

    def first_slot(self, k: Tensor) -> Any:
        """Return the slot of the first key in ``k``, ``[B, Hkv, S, D]``."""
        raise NotImplementedError

    def rotate_keys(self, k: Tensor, first_slot: Any, part: HeadRegion, spec: LayerSpec) -> Tensor:
        """Give keys, which begin at a slot, the rotation of a region."""
        if part.region.key is None or spec.pairing is None:
            return k
        start = first_slot if isinstance(first_slot, int) else None
        if (name := (part.key_id, start, k.shape[2], k.device, k.dtype)) not in self._shared:
            slots = torch.arange(k.shape[2], device=self.order.device) + first_slot
            positions = positions_of(self.order[:, slots]).to(k.device)
            factors = cos_sin(spec.table, part.region.key, positions, spec.pairing)
            self._shared[name] = [factor.to(k.dtype) for factor in factors]
        cos, sin = self._shared[name]
        return rotate(k, cos, sin, spec.pairing, spec.rotary_offset)

    def query_factors(self, part: HeadRegion, spec: LayerSpec, q: Tensor) -> QueryFactors:
        """Return what a region does to the queries."""
        if (name := (part.query_id, q.device, q.dtype)) not in self._shared:
            region, p, cos, sin = part.region, self.position_ids.to(q.device), None, None
            if region.query is not None and spec.pairing is not None:
                cos, sin = cos_sin(spec.table, region.query, p, spec.pairing)
                cos, sin = cos.to(q.dtype), sin.to(q.dtype)
            self._shared[name] = QueryFactors(cos, sin, *_scaling(region, p[:, None]))
        factors: QueryFactors = self._shared[name]
        return factors

    def key_positions(self, tile: Tile | DeviceTile, device: torch.device) -> Tensor:
        """Return the positions of a tile's keys, ``[B, N]``."""
        return positions_of(tile.take(self.order[:, None, :, None], 0)[:, 0, :, 0]).to(device)


def _scaling(
    region: AttentionRegion, p: Tensor
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    gain = temperature = penalty = None
    if region.log_n_window is not None:
        gain = ((p + 1).float().log() / math.log(region.log_n_window)).clamp(min=1)
    if (rule := region.temperature) is not None:
        keys = region.last_key(p).minimum(p) - region.first_key(p).clamp(min=0) + 1
        log_keys = keys.clamp(min=rule.keys).float().log()
        temperature = (math.log(rule.keys) / log_keys) ** rule.power
        penalty = rule.penalty * (log_keys - math.log(rule.keys))
        gain = (1 if gain is None else gain) / temperature
    return None if gain is None else gain[..., None], temperature, penalty


class HostMetadata(AttentionMetadata):
    """A call whose last ``queries`` slots are cut into tiles from the host's ``layout``."""

    has_fused_tiles = True

    def __init__(self, layout: Layout, order: Tensor, queries: int) -> None:
        self.layout, self.queries, self.seen = layout, queries, layout.slots - queries
        super().__init__(order, positions_of(order[:, self.seen :]))
        positions = layout.order[:, self.seen :] % STRIDE - 1
        self.least, self.most = int(positions.min()), int(positions.max())
        self._cutter = Cutter()

    def first_slot(self, k: Tensor) -> int:
        return max(self.layout.slots - k.shape[2], 0)

    def slots_through(self, position: int | None) -> int:
        """Return how many first slots hold every row's tokens up to a position, or all of them."""
        if position is None:
            return self.layout.slots
        if (name := ("slots", position)) not in self._shared:
            self._shared[name] = int(self.layout.slots_of(np.array(position)).max()) + 1
        return min(int(self._shared[name]), self.layout.slots)

    def tiles(self, part: HeadRegion, spec: LayerSpec, k: Tensor, *, fused: bool) -> list[Tile]:
        if self.most < part.region.start or self.least >= part.region.stop:
            return []
        if (name := (part.span_id, fused)) not in self._shared:
            rows = FUSED_ROWS[k.device.type] if fused else PORTABLE_ROWS
            intervals = self.layout.intervals(
                part.region, self.queries, spec.sliding_window, spec.is_chunked
            )
            self._shared[name] = self._cutter.cut(intervals, rows, fused=fused)
        tiles: list[Tile] = self._shared[name]
        return tiles


class DecodeMetadata(AttentionMetadata):
    """A decoding step over a static cache, which has fixed shapes and reads nothing on the host.

    Args:
        order: The order of all S slots of the cache. Those not yet filled hold a larger one.
        mask: Which of them hold tokens to attend to, ``[B, S]``.
        slot: The slot of the new token, ``[1]``.
        covered: The queries' positions lie from the first of these up to the second.
    """

    def __init__(self, order: Tensor, mask: Tensor, slot: Tensor, covered: tuple[int, int]) -> None:
        super().__init__(order, positions_of(order[:, slot]))
        self.mask, self.slot, self.covered = mask, slot, covered

    def first_slot(self, k: Tensor) -> Tensor:
        return (self.slot + 1 - k.shape[2]).clamp(min=0)

    def tiles(
        self, part: HeadRegion, spec: LayerSpec, k: Tensor, *, fused: bool
    ) -> list[DeviceTile]:
        if self.covered[1] <= part.region.start or self.covered[0] >= part.region.stop:
            return []
        if (name := (part.span_id, k.shape[2])) not in self._shared:
            self._shared[name] = self._tile(part.region, spec, k)
        return [self._shared[name]]

    def _tile(self, region: AttentionRegion, spec: LayerSpec, k: Tensor) -> DeviceTile:
        order, p, size = self.order, self.position_ids, self.order.shape[1]
        document = order[:, self.slot] - p
        first = document + region.first_key(p).clamp(min=0)
        last = document + region.last_key(p).minimum(p)
        mask = self.mask & (order >= first) & (order <= last)
        mask = mask & (p >= region.start) & (p < region.stop)
        if (window := spec.sliding_window) is not None:
            count = self.mask.cumsum(1)
            earlier = (count[:, self.slot] - 1) % window if spec.is_chunked else window - 1
            mask = mask & (count >= count[:, self.slot] - earlier)
        if k.shape[2] < size:
            slots = torch.arange(k.shape[2], device=p.device) + self.first_slot(k)
            return DeviceTile(mask[:, slots], slots.expand(len(p), -1))
        if 2 * region.most_keys > size:
            return DeviceTile(mask)
        wanted = first + torch.arange(region.most_keys, device=p.device)
        slots = torch.searchsorted(order, wanted).clamp(max=size - 1)
        return DeviceTile(mask.gather(1, slots) & (order.gather(1, slots) == wanted), slots)
