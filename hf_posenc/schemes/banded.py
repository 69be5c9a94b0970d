"""By-position methods: each query picks a frequency table from its own position.

Band k holds the positions from ``2**(k-1) * L`` up to ``2**k * L``, and scales by
``s = min(2**k, factor)``. The last band goes on past the target. A query and all its keys turn by
the table of the query's band, so nothing depends on how long the input happens to be.
"""

import math
from dataclasses import dataclass

import torch

from hf_posenc.schemes.longrope import LongRopeFactors
from hf_posenc.schemes.rope import Rope, RopeTable
from hf_posenc.schemes.static import YarnRamp, ntk_divisors, yarn_magnitude
from hf_posenc.schemes.views import NO_END, ByQuery, Rotation, View


@dataclass(frozen=True, kw_only=True)
class Banded(ByQuery):
    """A scheme with one table for each band."""

    kind = "by position"

    def _band_table(self, rope: Rope, scale: float) -> RopeTable:
        raise NotImplementedError

    def _inside(self, rope: Rope) -> Rotation | None:
        return None

    def _views(self, rope: Rope) -> list[View]:
        inside = self._inside(rope)
        views = [View(stop=rope.window, query=inside, key=inside)]
        last = math.ceil(math.log2(self.scaling_factor))
        for k in range(1, last + 1):
            turn = Rotation(self._band_table(rope, min(2**k, self.scaling_factor)))
            stop = rope.window * 2**k if k < last else NO_END
            views.append(View(start=rope.window * 2 ** (k - 1), stop=stop, query=turn, key=turn))
        return views


@dataclass(frozen=True, kw_only=True)
class DynamicNtk(Banded):
    """NTK-aware scaling that grows with the query's position.

    With f the factor, a band uses NTK at ``f * s - (f - 1)`` as transformers does, because NTK at
    s falls short of ``s * L``.
    """

    name = "dynamic-ntk"

    def _band_table(self, rope: Rope, scale: float) -> RopeTable:
        return rope.scaled(
            ntk_divisors(rope, self.scaling_factor * scale - (self.scaling_factor - 1))
        )


@dataclass(frozen=True, kw_only=True)
class DynamicYarn(YarnRamp, Banded):
    """YaRN that grows with the query's position, magnitude included."""

    name = "dynamic-yarn"

    def _band_table(self, rope: Rope, scale: float) -> RopeTable:
        return rope.scaled(self._divisors(rope, scale), yarn_magnitude(scale))


@dataclass(frozen=True, kw_only=True)
class DynamicLongRope(LongRopeFactors, Banded):
    """LongRoPE that grows with the query's position.

    With f the factor, a band's divisors are ``1 + (long_factor - 1) * (s - 1) / (f - 1)``, as in
    the authors' code. The squared magnitude grows with ``ln s`` up to ``attention_factor ** 2``.
    Inside the window the model is untouched, unless ``short_factor`` is given; that comes with
    ``short_attention_factor``, by default 1.
    """

    name = "dynamic-longrope"

    def _inside(self, rope: Rope) -> Rotation | None:
        if self.short_factor is None:
            return None
        divisors = torch.tensor(self.short_factor, dtype=torch.float64, device="cpu")
        return Rotation(rope.scaled(divisors, self.short_attention_factor or 1))

    def _band_table(self, rope: Rope, scale: float) -> RopeTable:
        divisors = 1 + (self._long - 1) * (scale - 1) / (self.scaling_factor - 1)
        growth = ((self.attention_factor or 1) ** 2 - 1) * math.log(scale, self.scaling_factor)
        return rope.scaled(divisors, math.sqrt(1 + growth), self.start_tokens or 0)
