"""What a scheme resolves to for one layer, and what the model adds to that in each call."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from hf_posenc.schemes.encoding import OnScores
from hf_posenc.schemes.regions import AttentionRegion, Rotation
from hf_posenc.schemes.rope import Pairing, RopeTable


@dataclass(frozen=True, eq=False)
class HeadRegion:
    """A region for adjacent key/value ``heads``, which are a view and need no copy.

    Regions with equal ids share work, also across layers: their tiles (``span_id``), the factors
    on their queries (``query_id``), or those on their keys (``key_id``). ``cache_id`` names the
    rotated keys of these heads.
    """

    region: AttentionRegion
    heads: slice
    span_id: str
    query_id: str
    key_id: str
    cache_id: str


@dataclass(frozen=True, eq=False)
class LayerSpec:
    """How one layer attends. Its queries and keys arrive already rotated by ``table``.

    Attributes:
        regions: Its regions, which share one softmax.
        table: The model's own frequencies.
        pairing: Which dimensions rotate together, or None if the layer has no rotary embedding.
        rotary_offset: The first rotated dimension of a head.
        sliding_window: How many tokens it sees, if not all.
        kv_heads: The number of its key/value heads.
        encoding: The encoding that makes its scores, if any.
        is_chunked: Whether it sees its own chunk of ``sliding_window`` tokens, as in Llama 4.
    """

    regions: Sequence[HeadRegion]
    table: RopeTable
    pairing: Pairing | None
    rotary_offset: int
    sliding_window: int | None
    kv_heads: int
    encoding: OnScores | None = None
    is_chunked: bool = False

    def with_regions(self, regions: Sequence[AttentionRegion], device: torch.device) -> "LayerSpec":
        """Return the spec with these regions, and with all frequencies on a device."""
        own, found = (_table_id(self.table), self.pairing), []
        local = self.sliding_window, self.is_chunked
        for region in regions:
            span = region.start, region.stop, region.first_key, region.last_key, local
            query = own, _rotation_id(region.query), region.log_n_window
            query_id = repr((query, region.temperature and (region.temperature, span)))
            key_id = repr((own, _rotation_id(region.key)))
            moved = replace(region, query=_on(region.query, device), key=_on(region.key, device))
            for heads in _runs(region.heads, self.kv_heads):
                cache_id = repr((key_id, heads, region.reaches_far_back))
                found.append(HeadRegion(moved, heads, repr(span), query_id, key_id, cache_id))
        return replace(self, regions=tuple(found), table=self.table.to(device))


@dataclass(frozen=True, eq=False)
class LayerContext:
    """One layer in one forward call.

    Attributes:
        spec: How it attends.
        index: Its ``layer_idx``.
        scale: The factor on its scores.
        softcap: The cap on its scores, if any.
        dropout: The dropout on its attention weights.
        sink_logits: For each head, a logit that takes weight and has no value, as in gpt-oss.
        weights: The parameters of the encoding.
    """

    spec: LayerSpec
    index: int
    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    sink_logits: Tensor | None = None
    weights: Mapping[str, Tensor] = field(default_factory=dict)


def _runs(heads: Sequence[int] | None, kv_heads: int) -> list[slice]:
    if heads is None or len(set(heads)) == kv_heads:
        return [slice(None)]
    groups = itertools.groupby(range(kv_heads), heads.__contains__)
    runs = [list(run) for chosen, run in groups if chosen]
    return [slice(run[0], run[-1] + 1) for run in runs]


def _on(rotation: Rotation | None, device: torch.device) -> Rotation | None:
    return rotation and replace(rotation, table=rotation.table.to(device))


def _table_id(table: RopeTable) -> str:
    parts = table.inv_freq, table.attention_factor, table.start_tokens, table.start_inv_freq
    values = [part.tolist() if isinstance(part, Tensor) else part for part in parts]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _rotation_id(rotation: Rotation | None) -> object:
    return rotation and (_table_id(rotation.table), rotation.position)
