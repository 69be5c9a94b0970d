"""A tensor that grows along its sequence axis without being copied at each step."""

import torch
from torch import Tensor

_LEAST_SPARE = 64


class Buffer:
    """Holds ``length`` slots along the axis ``dim`` of ``data``, and room for more."""

    def __init__(self, dim: int) -> None:
        self.dim, self.length = dim, 0
        self.data = torch.empty(0, device="cpu")

    @property
    def filled(self) -> Tensor:
        return self.data.narrow(self.dim, 0, self.length)

    def write(self, x: Tensor, at: int, capacity: int | None = None) -> None:
        """Make ``x`` the last slots, from ``at`` on.

        With a ``capacity``, the size and the address stay fixed, as a CUDA graph needs.
        """
        length, dim, shape = at + x.shape[self.dim], self.dim, list(x.shape)
        alike = (self.data.dtype, self.data.device, self.data.ndim) == (x.dtype, x.device, x.ndim)
        shape[dim] = self.data.shape[dim] if alike else -1
        fits = shape[dim] == capacity if capacity else shape[dim] >= length
        if not fits or list(self.data.shape) != shape:
            shape[dim] = capacity or length + max(length // 16, _LEAST_SPARE)
            # Made in inference mode, it could not be written to outside of it.
            with torch.inference_mode(False):
                data = torch.zeros(shape, dtype=x.dtype, device=x.device)
            if at:
                data.narrow(dim, 0, at).copy_(self.data.narrow(dim, 0, at))
            if capacity:
                torch._dynamo.mark_static_address(data)
            self.data = data
        self.data.narrow(dim, at, length - at).copy_(x.detach())
        self.length = length

    def select(self, rows: Tensor) -> None:
        """Keep these rows of the batch."""
        if self.length:
            with torch.inference_mode(False):
                self.data = self.data.index_select(0, rows.to(self.data.device))
