"""torch's fused attention kernels, forward and backward, with their logsumexp.

Queries are ``[B, H, T, D]``, keys and values ``[B, Hkv, S, D]``, and the logsumexp ``[B, H, T]``.
The operators are private to torch, so each is checked once against the plain formula.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_posenc.attention.tiles import Tile

NOTHING = -1e30
"""The logsumexp of a query that sees no key. It is finite, so that merging gives no NaN."""
_ATEN = torch.ops.aten


class Kernel:
    """One kernel, with an additive mask ``bias`` or a ``causal`` square, and a scale."""

    def __init__(self, bias: Tensor | None, causal: bool, scale: float) -> None:
        self.bias, self.causal, self.scale = bias, causal, scale

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Any:
        """Return the output and the logsumexp."""
        raise NotImplementedError

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> Any:
        """Return the gradients of q, k and v."""
        raise NotImplementedError


class CpuFlash(Kernel):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Any:
        return _ATEN._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, self.causal, attn_mask=self.bias, scale=self.scale
        )

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> Any:
        return _ATEN._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, q, k, v, out, lse, 0.0, self.causal, attn_mask=self.bias, scale=self.scale
        )


class CudaFlash(Kernel):
    """FlashAttention, which splits the keys among the GPU's cores. It takes 16 bits and no mask."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Any:
        kernel = _ATEN._scaled_dot_product_flash_attention
        return kernel(q, k, v, 0.0, self.causal, scale=self.scale)[:2]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> Any:
        sizes = None, None, q.shape[2], k.shape[2]
        seeds = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
        return _ATEN._scaled_dot_product_flash_attention_backward(
            grad, q, k, v, out, lse.contiguous(), *sizes, 0.0, self.causal, *seeds, scale=self.scale
        )


class CudaEfficient(Kernel):
    """The memory-efficient kernel, which takes a mask and fp32, but no grouped queries."""

    def _inputs(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor | None, ...]:
        if (groups := q.shape[1] // k.shape[1]) > 1:
            k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
        return q, k, v, None if self.bias is None else self.bias.expand(*q.shape[:3], -1)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Any:
        out, lse, _, _ = _ATEN._scaled_dot_product_efficient_attention(
            *self._inputs(q, k, v), True, 0.0, self.causal, scale=self.scale
        )
        return out, lse[..., : q.shape[2]]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> Any:
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
        lse = functional.pad(lse, (0, -lse.shape[2] % 32), value=torch.inf).contiguous()
        seed, wanted = torch.empty((), dtype=torch.long, device="cpu"), [True, True, True, False]
        dq, dk, dv, _ = _ATEN._scaled_dot_product_efficient_attention_backward(
            grad,
            *self._inputs(q, k, v),
            out,
            lse,
            seed,
            seed,
            0.0,
            wanted,
            self.causal,
            scale=self.scale,
        )
        return dq, *(x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (dk, dv))


def available(q: Tensor, *, backward: bool) -> bool:
    """Return whether fused kernels serve the device, dtype and head width of ``q``."""
    general = {"cpu": CpuFlash, "cuda": CudaEfficient}.get(q.device.type)
    return general is not None and _works(general, q.device, q.dtype, q.shape[-1], backward)


def kernel_for(q: Tensor, tile: Tile, scale: float, *, backward: bool = False) -> Kernel:
    """Return the fastest kernel that takes a tile."""
    kind: type[Kernel] = CpuFlash if q.device.type == "cpu" else CudaEfficient
    suits_flash = q.is_cuda and tile.mask is None and q.element_size() == 2
    if suits_flash and _works(CudaFlash, q.device, q.dtype, q.shape[-1], backward):
        kind = CudaFlash
    return kind(None if tile.mask is None else tile.mask.bias(q), tile.causal, scale)


def forward(q: Tensor, k: Tensor, v: Tensor, tile: Tile, scale: float) -> tuple[Tensor, Tensor]:
    """Attend over one tile, and return the output and the logsumexp, without gradients."""
    kernel = kernel_for(q, tile, scale)
    if q.shape[2] == 1:
        # Query heads that share keys become rows, so that the keys are read once.
        out, lse = kernel.forward(q.reshape(*k.shape[:2], -1, q.shape[3]), k, v)
        out, lse = out.reshape(q.shape), lse.reshape(q.shape[:3])
    else:
        out, lse = kernel.forward(q, k, v)
    if tile.mask is not None and tile.mask.has_empty_rows:
        # The kernels give a fully masked row a logsumexp of 0.
        empty = ~tile.mask.visible(q.device).any(-1)
        out, lse = out.masked_fill(empty[..., None], 0), lse.masked_fill(empty, NOTHING)
    return out, lse


def check(
    kind: type[Kernel], device: torch.device, dtype: torch.dtype, width: int, backward: bool
) -> None:
    """Raise unless a kernel agrees with the plain formula on random input."""
    generator = torch.Generator().manual_seed(0)
    grad, q, k, v = (
        torch.randn(2, heads, 32, width, generator=generator, device="cpu").to(device, dtype)
        for heads in (4, 4, 2, 2)
    )
    triangle, scale = q.new_full((1, 1, 32, 32), -torch.inf).triu(1), width**-0.5
    cases = [(19, None, False), (32, None, True), (19, triangle[:, :, :19], False)]
    for rows, bias, causal in cases[: 2 if kind is CudaFlash else 3]:
        inputs, kernel = (q[:, :, :rows], k, v), kind(bias, causal, scale)
        mask = triangle[:, :, :rows] if causal or bias is not None else 0
        wanted, found = _formula(grad[:, :, :rows], *inputs, mask, scale), kernel.forward(*inputs)
        if backward:
            found = *found, *kernel.backward(grad[:, :, :rows], *inputs, *found)
        for ours, expected in zip(found, wanted, strict=False):
            torch.testing.assert_close(ours.float(), expected, atol=0.1, rtol=0.05)


def _formula(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | int, scale: float
) -> tuple[Tensor, ...]:
    """Return the output, the logsumexp and the gradients, for two query heads to a key head."""
    grad, q = grad.float(), q.float()
    k, v = (x.float().repeat_interleave(2, 1) for x in (k, v))
    scores = q @ k.mT * scale + bias
    weights = scores.softmax(-1)
    out = weights @ v
    of_scores = weights * (grad @ v.mT - (grad * out).sum(-1, keepdim=True)) * scale
    dk, dv = (x.unflatten(1, (-1, 2)).sum(2) for x in (of_scores.mT @ q, weights.mT @ grad))
    return out, scores.logsumexp(-1), of_scores @ k, dk, dv


@functools.cache
def _works(
    kind: type[Kernel], device: torch.device, dtype: torch.dtype, width: int, backward: bool
) -> bool:
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            check(kind, device, dtype, width, backward)
    except (RuntimeError, AssertionError, AttributeError) as error:
        warnings.warn(
            f"torch's {kind.__name__} attention does not serve {dtype} on {device}, so hf_posenc "
            f"uses a slower kernel. Cause: {str(error).splitlines()[0]}",
            stacklevel=2,
        )
        return False
    return True
