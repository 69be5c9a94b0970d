"""Turn queries and keys on from the model's own rotation to a scheme's."""

import torch
from torch import Tensor

from hf_posenc.schemes.rope import Pairing, RopeTable
from hf_posenc.schemes.views import Rotation


def difference(own: RopeTable, wanted: Rotation, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cos and sin, ``[B, 1, T, d/2]``, that undo ``own`` and apply ``wanted``.

    The angles are not subtracted: at large positions that would lose their low digits.
    """
    had = own.angles(positions)[:, None]
    new = wanted.table.angles(wanted.place(positions) if wanted.place else positions)[:, None]
    gain = wanted.table.attention_factor / own.attention_factor
    cos = new.cos() * had.cos() + new.sin() * had.sin()
    sin = new.sin() * had.cos() - new.cos() * had.sin()
    return cos * gain, sin * gain


def rotate(x: Tensor, cos: Tensor, sin: Tensor, pairing: Pairing) -> Tensor:
    """Rotate the first d dimensions of ``x``, ``[B, H, T, D]``, by ``[B, 1, T, d/2]`` factors."""
    pairs = cos.shape[-1]
    if pairing == "half":
        a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
    else:
        a, b = x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    turned = [(a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin)]
    if pairing == "interleaved":
        turned = [torch.stack(turned, -1).flatten(-2)]
    if 2 * pairs < x.shape[-1]:
        turned.append(x[..., 2 * pairs :])
    return torch.cat(turned, -1).to(x.dtype)
