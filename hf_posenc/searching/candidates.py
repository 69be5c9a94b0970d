"""A candidate is a vector ``[d/2 + 1]``: a divisor for each pair, and then the magnitude."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_posenc.schemes.base import Scheme
from hf_posenc.schemes.longrope import LongRope
from hf_posenc.schemes.rope import Rope, RopeTable
from hf_posenc.schemes.static import Linear, Ntk, Static, Yarn
from hf_posenc.schemes.views import ByQuery, Rotation, View


def known_methods(rope: Rope, target: int) -> dict[str, Tensor]:
    """Return YaRN, NTK and interpolation as candidates. A search starts from the first."""
    found = {}
    for kind in (Yarn, Ntk, Linear):
        scheme = kind(max_length=target).resolve(rope)
        assert isinstance(scheme, Static)
        table = scheme.rope_table(rope)
        magnitude = torch.tensor([table.attention_factor / rope.table.attention_factor])
        found[kind.name] = torch.cat((rope.table.inv_freq / table.inv_freq, magnitude))
    return found


class Dial:
    """A table that can be set between calls, with gradients."""

    def __init__(self, rope: Rope) -> None:
        self._rope, self._table = rope, rope.table

    def set(self, candidate: Tensor, start_tokens: int = 0) -> None:
        magnitude: Any = candidate[-1]
        self._table = self._rope.scaled(candidate[:-1], magnitude, start_tokens)

    @property
    def attention_factor(self) -> float:
        return self._table.attention_factor

    def angles(self, positions: Tensor) -> Tensor:
        return self._table.angles(positions)

    def scheme(self, target: int) -> Scheme:
        """Return a scheme that turns all keys anew by this table, even those in a cache."""
        table: RopeTable = self  # type: ignore[assignment]
        turn = Rotation(table)

        @dataclass(frozen=True, kw_only=True)
        class Turned(ByQuery):
            name, _stands_for_static = LongRope.name, True

            def _views(self, rope: Rope) -> list[View]:
                return [View(query=turn, key=turn)]

        return Turned(max_length=target, original_length=self._rope.window)
