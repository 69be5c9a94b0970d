"""Rotate queries and keys on from the model's own rotary embedding to a region's."""

import torch
from torch import Tensor

from hf_posenc.schemes.regions import Rotation
from hf_posenc.schemes.rope import Pairing, RopeTable, spread


def cos_sin(
    own: RopeTable, wanted: Rotation, positions: Tensor, pairing: Pairing
) -> tuple[Tensor, Tensor]:
    """Return the factors, ``[B, 1, T, d]``, that undo ``own`` and apply ``wanted``.

    The angles are not subtracted: at large positions that would lose their low digits. The sine
    carries the sign of ``rotate_half``.
    """
    had = own.angles(positions)[:, None]
    new = wanted.table.angles(wanted.position(positions))[:, None]
    gain = wanted.table.attention_factor / own.attention_factor
    had_cos, had_sin, new_cos, new_sin = had.cos(), had.sin(), new.cos() * gain, new.sin() * gain
    cos, sin = new_cos * had_cos + new_sin * had_sin, new_sin * had_cos - new_cos * had_sin
    return spread(cos, pairing), torch.stack((-sin, sin), _axis(pairing)).flatten(-2)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, pairing: Pairing, offset: int = 0) -> Tensor:
    """Rotate d dimensions of ``x``, ``[B, H, T, D]``, from ``offset`` on, by ``cos_sin``."""
    width = cos.shape[-1]
    part = x if width == x.shape[-1] else x[..., offset : offset + width]
    if pairing == "half":
        swapped = part.roll(width // 2, -1)
    else:
        swapped = part.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    rotated = (part * cos).addcmul_(swapped, sin)
    if part is x:
        return rotated
    return torch.cat((x[..., :offset], rotated, x[..., offset + width :]), -1)


def _axis(pairing: Pairing) -> int:
    return -2 if pairing == "half" else -1
