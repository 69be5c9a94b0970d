"""Schemes in which the way a query sees its keys depends on the query's own position."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from hf_posenc import checks
from hf_posenc.schemes.base import Scheme
from hf_posenc.schemes.rope import Rope, RopeTable

NO_END = 2**40


def all_earlier(p: Tensor) -> tuple[Tensor, Tensor]:
    """The span of plain causal attention."""
    return torch.zeros_like(p), p


@dataclass(frozen=True, eq=False)
class Rotation:
    """Turn a token at position p by ``table`` as if it stood at ``place(p)``."""

    table: RopeTable
    place: Callable[[Tensor], Tensor] | None = None


@dataclass(frozen=True, eq=False)
class View:
    """How the queries at ``start <= p < stop`` see the keys in ``span(p)``, both ends included.

    A rotation of None is the model's own. A scheme's views cover each query and earlier key once,
    and share one softmax.
    """

    start: int = 0
    stop: int = NO_END
    span: Callable[[Tensor], tuple[Tensor, Tensor]] = all_earlier
    query: Rotation | None = None
    key: Rotation | None = None


@dataclass(frozen=True, kw_only=True)
class ByQuery(Scheme):
    """A scheme made of views.

    ``log_n`` multiplies the query at position p by ``max(1, ln(p + 1) / ln L)``, which keeps
    attention from spreading thin over many keys, as in the code of ReRoPE.

    Layers whose sliding window fits in L are left alone. A scheme that ``_stands_for_static`` takes
    the layers that a static one would instead.
    """

    _stands_for_static: ClassVar[bool] = False

    log_n: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._clean("log_n", checks.flag)

    def _views(self, rope: Rope) -> list[View]:
        raise NotImplementedError

    def _query_gain(self, p: Tensor) -> Tensor:
        assert self.original_length is not None
        gain = (p + 1).float().log() / math.log(self.original_length)
        return torch.where(p < self.original_length, 1.0, gain)
