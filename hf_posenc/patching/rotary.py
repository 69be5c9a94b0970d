"""The module that stands in for a model's rotary embedding."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from hf_posenc.patching.rotary_info import RotaryInfo
from hf_posenc.schemes.rope import RopeTable, spread


class Rotary(nn.Module):
    """Returns cos and sin from fixed tables, in the layout of the module that it replaces.

    The tables are not buffers, so ``.to(dtype)`` and ``to_empty`` cannot spoil them. The class
    name avoids ``RotaryEmbedding``, whose instances transformers initialises anew.
    """

    def __init__(self, rotary: RotaryInfo, tables: dict[str | None, RopeTable]) -> None:
        super().__init__()
        self.tables = tables
        self.spread = rotary.spread
        self.keeps_fp32 = rotary.keeps_fp32

    def forward(
        self, x: Tensor, position_ids: Tensor, layer_type: str | None = None
    ) -> tuple[Tensor, Tensor]:
        table = self.tables[layer_type]
        if table.inv_freq.device != x.device and not torch.compiler.is_compiling():
            table = replace(table, inv_freq=table.inv_freq.to(x.device))
            self.tables[layer_type] = table
        angles = table.angles(position_ids.to(x.device))
        if self.spread is not None:
            angles = spread(angles, self.spread)
        dtype = torch.float32 if self.keeps_fp32 else x.dtype
        cos, sin = angles.cos() * table.attention_factor, angles.sin() * table.attention_factor
        return cos.to(dtype), sin.to(dtype)
