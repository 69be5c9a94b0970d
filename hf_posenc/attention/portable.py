"""Attention over one tile in plain operations: for any device, any scores, and compilation."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_posenc.attention.fused import NOTHING
from hf_posenc.attention.metadata import AttentionMetadata
from hf_posenc.attention.spec import LayerContext
from hf_posenc.schemes.encoding import Block


def scores(
    q: Tensor, k: Tensor, tile: Any, layer: LayerContext, metadata: AttentionMetadata
) -> tuple[Tensor, Block | None]:
    """Return the masked scores, ``[B, H, T, S]``, and what the encoding was given, if any."""
    (batch, heads, rows, width), spec, block = q.shape, layer.spec, None
    if spec.encoding is not None:
        block = Block(
            q=q.float(),
            k=k.float().repeat_interleave(heads // k.shape[1], 1),
            p=metadata.position_ids[tile.batch, tile.rows].to(q.device),
            j=metadata.key_positions(tile, q.device),
            scale=layer.scale,
            softcap=layer.softcap,
            layer=layer.index,
            rotated=spec.pairing
            and (spec.rotary_offset, 2 * len(spec.table.inv_freq), spec.pairing),
            weights=layer.weights,
        )
        logits = spec.encoding.scores(block).float()
    else:
        grouped = (q * layer.scale).reshape(batch, k.shape[1], -1, width)
        logits = (grouped @ k.mT).view(batch, heads, rows, -1)
        logits = logits.to(torch.promote_types(q.dtype, torch.float32))
        if layer.softcap is not None:
            logits = (logits / layer.softcap).tanh() * layer.softcap
    visible = tile.visible(q.device)
    return logits if visible is None else logits.masked_fill(~visible, NOTHING), block


def forward(
    q: Tensor, k: Tensor, v: Tensor, tile: Any, layer: LayerContext, metadata: AttentionMetadata
) -> tuple[Tensor, Tensor]:
    """Attend over one tile, and return the output and the logsumexp, both with gradients."""
    logits, block = scores(q, k, tile, layer, metadata)
    attn_weights = logits.softmax(-1)
    top, where = logits.max(-1, keepdim=True)
    lse = (top - attn_weights.gather(-1, where).log()).squeeze(-1)
    attn_weights = functional.dropout(attn_weights, layer.dropout, training=layer.dropout > 0)
    out = attn_weights.to(v.dtype).reshape(*v.shape[:2], -1, v.shape[2]) @ v
    out = out.view(*q.shape[:3], -1)
    if layer.spec.encoding is not None and block is not None:
        out = (out + layer.spec.encoding.added_output(block, attn_weights)).to(v.dtype)
    return out, lse
