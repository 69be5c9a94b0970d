"""Run a model in fp32 on the CPU without an fp32 copy of its weights."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

_CHUNK = 2**20
ReadRows = Callable[[slice], Tensor]
"""Gives a slice of a tensor's first dimension, in any dtype and on any device."""


def chunks(shape: Sequence[int]) -> Iterator[slice]:
    """Split the first dimension into slices of about a million elements."""
    rows = shape[0] if shape else 1
    step = max(_CHUNK * rows // max(torch.Size(shape).numel(), 1), 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


class LazyWeight(Tensor):
    """A parameter that claims to be in fp32 on the CPU, and is read anew at each use.

    Linear layers, embeddings and experts read a few rows at a time. Any other operation reads the
    whole tensor.
    """

    _is_param = True
    _read: ReadRows

    def __new__(cls, shape: Sequence[int], read: ReadRows) -> "LazyWeight":
        cpu = torch.device("cpu")
        weight = cls._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=cpu)
        weight._read = read
        return weight

    def __init__(self, shape: Sequence[int], read: ReadRows) -> None:
        pass

    def rows(self, rows: slice) -> Tensor:
        """Read a slice of the first dimension."""
        return self._read(rows).detach().to("cpu", torch.float32)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and isinstance(args[1], cls):
            x, weight, *rest = args
            # Parts that were kept and joined would split the freed chunks, and the heap would grow.
            out = x.new_empty(*x.shape[:-1], len(weight))
            for rows in chunks(weight.shape):
                out[..., rows] = functional.linear(x, weight.rows(rows))
            bias = rest[0] if rest else (kwargs or {}).get("bias")
            return out if bias is None else out + bias
        if func is functional.embedding and isinstance(args[1], cls):
            used, places = args[0].unique(return_inverse=True)
            return torch.cat([args[1].rows(slice(row, row + 1)) for row in used.tolist()])[places]
        if func is Tensor.__getitem__ and isinstance(args[0], cls):
            index = args[1]
            if type(index) is int or (type(index) is Tensor and index.ndim == 0):
                row = int(index) % len(args[0])
                return args[0].rows(slice(row, row + 1))[0]
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def whole(weight: LazyWeight) -> Tensor:
            return weight.rows(slice(None)).reshape(weight.shape)

        args, kwargs = tree_map_only(cls, whole, (args, kwargs or {}))
        return func(*args, **kwargs)
