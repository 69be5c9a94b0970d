"""Remapped distances: near keys stay exact, and far keys are folded into the trained range.

A query is at position p, and a key at j. Only queries past the window L are remapped.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.lengths import parse_length
from hf_posenc.schemes.base import Scheme
from hf_posenc.schemes.rope import Rope
from hf_posenc.schemes.views import ByQuery, Rotation, View

REMAPPED = "remapped distance"


def _inside_window(value: int, name: str, rope: Rope) -> int:
    if value >= rope.window:
        raise InputError(f"{name}={value} must be below the window of {rope.window}")
    return value


@dataclass(frozen=True, kw_only=True)
class NearFar(ByQuery):
    """A scheme that keeps distances below ``neighbors`` exact, by default half of the window."""

    kind = REMAPPED

    neighbors: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._clean("neighbors", parse_length)

    def with_defaults(self, rope: Rope) -> Scheme:
        neighbors = _inside_window(self.neighbors or rope.window // 2, "neighbors", rope)
        return replace(self, neighbors=neighbors)

    @property
    def _near(self) -> int:
        assert self.neighbors is not None, "the scheme is not resolved"
        return self.neighbors

    def _far_query(self, p: Tensor) -> Tensor:
        raise NotImplementedError

    def _far_key(self, j: Tensor) -> Tensor:
        raise NotImplementedError

    def _near_span(self, p: Tensor) -> tuple[Tensor, Tensor]:
        return p - self._near + 1, p

    def _far_span(self, p: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(p), p - self._near

    def _views(self, rope: Rope) -> list[View]:
        query, key = Rotation(rope.table, self._far_query), Rotation(rope.table, self._far_key)
        return [
            View(stop=rope.window),
            View(start=rope.window, span=self._near_span),
            View(start=rope.window, span=self._far_span, query=query, key=key),
        ]


@dataclass(frozen=True, kw_only=True)
class SelfExtend(NearFar):
    """Self-Extend: far keys share positions in groups.

    Jin et al. 2024, arXiv:2401.01325. With W neighbours and groups of G, a far key stands at
    ``j // G`` and its query at ``p // G + W - W / G``. By default G is the smallest size that
    keeps every distance up to the target within three quarters of the window.
    """

    name = "self-extend"

    group_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._clean("group_size", checks.whole)

    def with_defaults(self, rope: Rope) -> Scheme:
        scheme = super().with_defaults(rope)
        assert isinstance(scheme, SelfExtend)
        far, room = self.target_length - scheme._near, rope.window - scheme._near
        wanted = 0.75 * rope.window - scheme._near
        group = self.group_size or math.ceil(far / (wanted if wanted > 0 else room / 2))
        if far > room * group:
            raise InputError(
                f"group_size={group} with neighbors={scheme._near} reaches "
                f"{room * group + scheme._near} tokens, short of max_length={self.target_length}. "
                f"Use a group_size of at least {math.ceil(far / room)}."
            )
        return replace(scheme, group_size=group)

    def _far_query(self, p: Tensor) -> Tensor:
        return self._far_key(p) + (self._near - self._near / (self.group_size or 1))

    def _far_key(self, j: Tensor) -> Tensor:
        return j // (self.group_size or 1)


@dataclass(frozen=True, kw_only=True)
class ReRope(NearFar):
    """ReRoPE: all far keys stand at one distance, or with ``leak`` drift slowly beyond it.

    Su 2023, github.com/bojone/rerope. With W neighbours, the distance δ becomes ``min(δ, W)``;
    in the leaky form a far distance becomes ``W + (δ - W) / leak``.
    """

    name = "rerope"

    leak: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._clean("leak", checks.number, at_least=1)

    def _far_query(self, p: Tensor) -> Tensor:
        return self._near + self._far_key(p - self._near)

    def _far_key(self, j: Tensor) -> Tensor:
        return j / (self.leak or math.inf)


@dataclass(frozen=True, kw_only=True)
class DualChunk(ByQuery):
    """Dual Chunk Attention: key positions start again in each chunk.

    An et al. 2024, arXiv:2402.17463, in the paper's form. With chunks of C, by default three
    quarters of the window, a key stands at ``j % C``. Its query stands at ``p % C`` for its own
    chunk, at ``min(C + p % C, L - 1)`` for the one before, and at ``L - 1`` for older ones.
    """

    name = "dca"
    kind = REMAPPED

    chunk_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._clean("chunk_size", parse_length)

    def with_defaults(self, rope: Rope) -> Scheme:
        size = _inside_window(self.chunk_size or rope.window * 3 // 4, "chunk_size", rope)
        return replace(self, chunk_size=size)

    def _offset(self, p: Tensor) -> Tensor:
        return p % (self.chunk_size or 1)

    def _own_span(self, p: Tensor) -> tuple[Tensor, Tensor]:
        return p - self._offset(p), p

    def _previous_span(self, p: Tensor) -> tuple[Tensor, Tensor]:
        start = p - self._offset(p)
        return start - (self.chunk_size or 1), start - 1

    def _older_span(self, p: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(p), self._previous_span(p)[0] - 1

    def _previous_query(self, p: Tensor) -> Tensor:
        return torch.minimum(self._offset(p) + (self.chunk_size or 1), self._older_query(p))

    def _older_query(self, p: Tensor) -> Tensor:
        return torch.full_like(p, (self.original_length or 1) - 1)

    def _views(self, rope: Rope) -> list[View]:
        key = Rotation(rope.table, self._offset)
        previous = Rotation(rope.table, self._previous_query)
        older = Rotation(rope.table, self._older_query)
        return [
            View(stop=rope.window),
            # Within one chunk the distances are the true ones.
            View(start=rope.window, span=self._own_span),
            View(start=rope.window, span=self._previous_span, query=previous, key=key),
            View(start=rope.window, span=self._older_span, query=older, key=key),
        ]
