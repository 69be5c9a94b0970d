"""A candidate is a vector ``[d/2 + 1]``: a divisor for each pair, and then the attention factor."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_posenc.schemes.longrope import LongRope
from hf_posenc.schemes.regions import AttentionRegion, RegionScheme, Rotation
from hf_posenc.schemes.rope import Rope
from hf_posenc.schemes.static import Linear, Ntk, Yarn


def known_methods(rope: Rope, target: int) -> dict[str, Tensor]:
    """Return YaRN, NTK and interpolation as candidates. A search starts from the first."""
    found = {}
    for kind in (Yarn, Ntk, Linear):
        table = kind(max_length=target).resolve(rope).rope_table(rope)
        attention_factor = torch.tensor([table.attention_factor / rope.table.attention_factor])
        found[kind.name] = torch.cat((rope.table.inv_freq / table.inv_freq, attention_factor))
    return found


@dataclass(frozen=True, kw_only=True, eq=False)
class Candidate(RegionScheme):
    """Static LongRoPE as one region, which rotates cached keys anew and passes gradients."""

    name = LongRope.name
    like_static = True

    vector: Tensor
    start_tokens: int = 0

    def regions(self, rope: Rope, layer: int, kv_heads: int) -> list[AttentionRegion]:
        attention_factor: Any = self.vector[-1]
        rotation = Rotation(rope.scaled(self.vector[:-1], attention_factor, self.start_tokens))
        return [AttentionRegion(query=rotation, key=rotation)]
