"""The attention of one layer over its regions, as a pure function."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hf_posenc.attention import fused, portable
from hf_posenc.attention.merging import FusedAttention, OnlineSoftmax, RegionInputs, merge
from hf_posenc.attention.metadata import AttentionMetadata, HostMetadata, QueryFactors
from hf_posenc.attention.rotation import rotate
from hf_posenc.attention.spec import LayerContext

RotatedKeys = Mapping[str, tuple[Tensor, Tensor | None]]
"""By ``cache_id``, keys that are rotated already, from slot 0 on, and perhaps their values."""


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: LayerContext,
    metadata: AttentionMetadata,
    rotated: RotatedKeys | None = None,
) -> Tensor:
    """Attend over all regions of a layer, under one softmax.

    Args:
        q: The queries, ``[B, H, T, D]``, as the model rotated them.
        k: The keys that the cache returned, ``[B, Hkv, S, D]``, likewise.
        v: The values, ``[B, Hkv, S, Dv]``.
        layer: The regions, and the model's scale, cap and dropout.
        metadata: The positions of the queries and the keys.
        rotated: Keys that need not be rotated again.

    Returns:
        The output, ``[B, H, T, Dv]``.
    """
    q, k, sinks = q.to(v.dtype), k.to(v.dtype), layer.sink_logits
    inputs = q, k, v, sinks, *layer.weights.values()
    training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    plain = not (layer.softcap or layer.dropout or layer.spec.encoding) and q.shape[3] == v.shape[3]
    fuse = plain and metadata.has_fused_tiles and fused.available(q, backward=training)
    regions = _region_inputs(q, k, v, layer, metadata, rotated or {}, fuse)
    # In a search the frequencies may be all that has a gradient.
    training = training or any(region.q.requires_grad for region in regions)
    softmax = OnlineSoftmax(q.shape[:3], v, in_place=fuse or not training)
    if fuse and training:
        tensors = (x for region in regions for x in region[:3])
        out: Tensor = FusedAttention.apply(regions, softmax, layer.scale, sinks, *tensors)
        return out

    def kernel(q: Tensor, k: Tensor, v: Tensor, tile: Any) -> Any:
        if fuse:
            return fused.forward(q, k, v, tile, layer.scale)
        if training and q.shape[2] > 1:
            return checkpoint(portable.forward, q, k, v, tile, layer, metadata, use_reentrant=False)
        return portable.forward(q, k, v, tile, layer, metadata)

    return merge(regions, kernel, softmax, sinks, in_place=not training)[0]


@torch.no_grad()
def attention_weights(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: LayerContext,
    metadata: HostMetadata,
    rotated: RotatedKeys,
) -> Tensor:
    """Return the weights that ``attend`` gives each slot, ``[B, H, T, S]``, for few queries."""
    shape = *q.shape[:3], metadata.layout.slots
    logits = q.new_full(shape, fused.NOTHING, dtype=torch.float32)
    for region in _region_inputs(q.to(v.dtype), k.to(v.dtype), v, layer, metadata, rotated, False):
        merged = logits[:, region.heads, region.rows]
        own = torch.full_like(merged, fused.NOTHING)
        for tile in region.tiles:
            scores, _ = portable.scores(*region.of(tile)[:2], tile, layer, metadata)
            own[tile.batch, :, region.rows_of(tile), tile.keys] = scores
        if region.temperature is not None and region.penalty is not None:
            lse = own.logsumexp(-1)
            shifted = own + (lse * (region.temperature - 1) - region.penalty)[..., None]
            own = torch.where(own > fused.NOTHING, shifted, own)
        merged.copy_(merged.maximum(own))
    if not any(values is not None for _, values in rotated.values()):
        logits = logits[..., metadata.first_slot(k) :]
    if layer.sink_logits is None:
        return logits.softmax(-1)
    lse = torch.logaddexp(logits.logsumexp(-1), layer.sink_logits.to(logits)[:, None])
    return (logits - lse[..., None]).exp()


def _region_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: LayerContext,
    metadata: AttentionMetadata,
    rotated: RotatedKeys,
    fuse: bool,
) -> list[RegionInputs]:
    """Select and rotate the queries, keys and values of each region that has any."""
    spec, groups, found = layer.spec, q.shape[1] // k.shape[1], []
    for part in spec.regions:
        if not (tiles := metadata.tiles(part, spec, k, fused=fuse)):
            continue
        rows = slice(min([t.rows.start for t in tiles]), max([t.rows.stop for t in tiles]))
        heads, keys, values, first_slot = part.heads, k, v, metadata.first_slot(k)
        if heads.start is not None:
            keys, values = k[:, heads], v[:, heads]
            heads = slice(heads.start * groups, heads.stop * groups)
        if part.cache_id in rotated:
            keys, stored_values = rotated[part.cache_id]
            values, first_slot = values if stored_values is None else stored_values, 0
        elif part.region.key is not None:
            if metadata.has_fused_tiles:
                used = max(tile.keys.stop for tile in tiles) - first_slot  # type: ignore[union-attr]
                keys, values = keys[:, :, :used], values[:, :, :used]
            keys = metadata.rotate_keys(keys, first_slot, part, spec)

        factors = metadata.query_factors(part, spec, q)
        if rows.stop - rows.start < q.shape[2]:
            factors = QueryFactors(*(None if x is None else x[:, :, rows] for x in factors))
        queries = q[:, heads, rows]
        if factors.cos is not None and factors.sin is not None and spec.pairing is not None:
            queries = rotate(queries, factors.cos, factors.sin, spec.pairing, spec.rotary_offset)
        if factors.gain is not None:
            queries = (queries * factors.gain).to(q.dtype)
        found.append(
            RegionInputs(queries, keys, values, first_slot, heads, rows, tiles, *factors[3:])
        )
    return found
