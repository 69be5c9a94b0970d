"""Encodings under which a score fades with the distance from a query at p to a key at j."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hf_posenc import checks
from hf_posenc.schemes.encoding import Block, OnScores
from hf_posenc.schemes.rope import spread


def slopes(heads: int, device: torch.device) -> Tensor:
    """Return ``2 ** (-8h / n)`` for h up to a power of two n. More heads fall between those."""
    n = 1 << heads.bit_length() - 1
    head = torch.arange(heads, device=device)
    return (-4 * torch.where(head < n, 2 * head + 2, 2 * (head - n) + 1).float() / n).exp2()


@dataclass(frozen=True, kw_only=True)
class Alibi(OnScores):
    """Subtracts the distance from each score, times a fixed slope for each head.

    Press et al. 2022, arXiv:2108.12409, which is causal as it stands. The bias is not scaled, and
    comes after any cap on the scores.
    """

    name = "alibi"

    def scores(self, block: Block) -> Tensor:
        steep = slopes(block.q.shape[1], block.q.device)[:, None, None]
        return block.content().addcmul(steep, block.distances.float(), value=-1)


@dataclass(frozen=True, kw_only=True)
class Xpos(OnScores):
    """RoPE in which each pair also fades with distance, the fast ones soonest.

    Sun et al. 2023, arXiv:2212.10554, which is causal as it stands. Pair i of d/2 counts
    ``zeta ** ((p - j) / scale_base)``, with ``zeta = (2i / d + 0.4) / 1.4``. The rotation is the
    model's own, and a layer that has none is left alone.

    Args:
        scale_base: The distance at which pair i has faded to its ``zeta``.
    """

    name = "xpos"
    keeps_rope = True

    scale_base: float = 512.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_option("scale_base", checks.number)

    def scores(self, block: Block) -> Tensor:
        if block.rotated is None:
            return block.content()
        # Powers count from the block's last position, and a block that spans far is halved.
        # So none of them overflows, at any length.
        last = block.p.amax(1, keepdim=True)
        if block.p.shape[1] > 1 and (last - block.p).max() > 2 * self.scale_base:
            half = block.p.shape[1] // 2
            halves = (block.rows(slice(half)), block.rows(slice(half, None)))
            return torch.cat([self.scores(part) for part in halves], 2)
        offset, width, pairing = block.rotated
        zeta = spread(
            (torch.arange(0, width, 2, device=block.q.device) / width + 0.4) / 1.4, pairing
        )
        logs = torch.nn.functional.pad(zeta.log(), (offset, block.q.shape[-1] - width - offset))

        def faded(x: Tensor, distances: Tensor) -> Tensor:
            return x * (distances.to(x)[:, None, :, None] / self.scale_base * logs).exp()

        q, k = faded(block.q, block.p - last), faded(block.k, (last - block.j).clamp(min=0))
        return replace(block, q=q, k=k).content()
