"""A model's own rotary embedding, and the frequency tables derived from it."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Pairing = Literal["half", "interleaved"]
"""Which dimensions rotate together: ``i`` with ``i + d/2``, or ``2i`` with ``2i + 1``."""


def spread(values: Tensor, pairing: Pairing) -> Tensor:
    """Give both dimensions of each pair its value: ``[..., d/2]`` to ``[..., d]``."""
    if pairing == "half":
        return torch.cat((values, values), -1)
    return values.repeat_interleave(2, -1)


@dataclass(frozen=True, eq=False)
class RopeTable:
    """The frequencies of a rotary embedding.

    Args:
        inv_freq: The angle per position of each pair, ``[d/2]`` in fp32.
        attention_factor: Multiplies cos and sin.
        start_tokens: Positions below this rotate at ``start_inv_freq`` instead, as in LongRoPE.
        start_inv_freq: Their frequencies.
    """

    inv_freq: Tensor
    attention_factor: float = 1.0
    start_tokens: int = 0
    start_inv_freq: Tensor | None = None

    def to(self, device: torch.device) -> "RopeTable":
        """Return the table with its tensors on a device."""
        start = None if self.start_inv_freq is None else self.start_inv_freq.to(device)
        return replace(self, inv_freq=self.inv_freq.to(device), start_inv_freq=start)

    def angles(self, positions: Tensor) -> Tensor:
        """Map positions ``[...]`` to angles ``[..., d/2]``, with the arithmetic of transformers."""
        positions = positions[..., None].float()
        angles = positions * self.inv_freq.to(positions.device)
        if self.start_inv_freq is None:
            return angles
        unscaled = positions * self.start_inv_freq.to(positions.device)
        return torch.where(positions < self.start_tokens, unscaled, angles)


@dataclass(frozen=True, eq=False)
class Rope:
    """What a scheme extends: the checkpoint's table, its base, and the window it was trained on.

    Args:
        table: The checkpoint's own frequencies.
        base: Its ``rope_theta``.
        window: The length that it reaches, by training or by its own scaling.
        prescaled: Whether the frequencies are not the plain ``base ** (-2i/d)``, as in Llama 3.1.
        stated_window: Its ``max_position_embeddings``, which may differ from ``window``.
    """

    table: RopeTable
    base: float
    window: int
    prescaled: bool = False
    stated_window: int | None = None

    @property
    def width(self) -> int:
        """The number of rotated dimensions in a head, d."""
        return 2 * len(self.table.inv_freq)

    @property
    def pairs(self) -> Tensor:
        """The pair indices, 0 to d/2 - 1."""
        return torch.arange(self.width // 2, dtype=torch.float64, device="cpu")

    @property
    def rotations(self) -> Tensor:
        """How often each pair goes round inside the window."""
        return self.table.inv_freq.double() * self.window / math.tau

    @property
    def own_divisors(self) -> Tensor:
        """What the checkpoint itself divides the plain frequencies by."""
        if not self.prescaled:
            return torch.ones_like(self.pairs)
        return self.base ** (-2 * self.pairs / self.width) / self.table.inv_freq.double()

    def pair_making(self, rotations: float) -> float:
        """Return the fractional index of the pair that makes so many rotations in the window."""
        per_log = self.width / (2 * math.log(self.base))
        plain = per_log * math.log(self.window / (math.tau * rotations))
        # A pair that the checkpoint slowed down rotates like a later pair of the plain table.
        acts_as = self.pairs + per_log * self.own_divisors.log()
        right = int((acts_as <= plain).sum())
        if not self.prescaled or right in (0, len(acts_as)):
            edge = min(right, len(acts_as) - 1)
            return plain - (float(acts_as[edge]) - edge)
        low, high = acts_as[right - 1 : right + 1].tolist()
        return float(right - 1 + (plain - low) / (high - low))

    def scaled(
        self, divisors: Tensor, attention_factor: float = 1.0, start_tokens: int = 0
    ) -> RopeTable:
        """Return the table with each frequency divided, and the attention factor multiplied."""
        own = self.table
        return RopeTable(
            (own.inv_freq.double() / divisors).float(),
            own.attention_factor * attention_factor,
            start_tokens,
            own.inv_freq if start_tokens else None,
        )
