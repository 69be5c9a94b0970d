"""The nearest scheme that stock runtimes have, and how far from ours it is."""

import math
from dataclasses import fields
from typing import Any

import torch

from hf_posenc.data import text
from hf_posenc.forward.prefix_cache import PrefixCache
from hf_posenc.patching.api import describe, patch, rotary_info_of
from hf_posenc.schemes.banded import Banded, DynamicYarn
from hf_posenc.schemes.base import Scheme
from hf_posenc.schemes.longrope import LongRope, LongRopeFactors
from hf_posenc.schemes.rope import Rope
from hf_posenc.schemes.static import Yarn, YarnRamp

SCORED = 256


def nearest_stock(scheme: Scheme, rope: Rope) -> Scheme:
    """A by-position scheme gives its last band's table. A remapped one has none, so YaRN serves."""
    size = {"max_length": scheme.max_length, "original_length": scheme.original_length}
    if isinstance(scheme, DynamicYarn):
        return Yarn(**{field.name: getattr(scheme, field.name) for field in fields(YarnRamp)})
    if isinstance(scheme, LongRopeFactors):
        factors, magnitude = scheme.long_factor, scheme.attention_factor
    elif isinstance(scheme, Banded):
        table = scheme._band_table(rope, scheme.scaling_factor)
        factors, magnitude = (rope.table.inv_freq / table.inv_freq).tolist(), 1.0
    else:
        return Yarn(**size)  # type: ignore[arg-type]
    return LongRope(**size, long_factor=factors, attention_factor=magnitude)  # type: ignore[arg-type]


def approximate_in_place(model: Any, tokenizer: Any) -> dict[str, Any]:
    """Switch a model to the nearest stock scheme, and measure both on the built-in text."""
    ours = describe(model)
    assert ours is not None
    tokens = tokenizer.encode(text.built_in()[0], verbose=False)[: ours.target_length]
    ids, scored = torch.tensor(tokens, dtype=torch.int32), min(SCORED, len(tokens) // 4)

    def logits() -> torch.Tensor:
        return torch.cat(list(PrefixCache(model).prefill(ids[:-1], scored)))

    before = logits()
    stock = nearest_stock(ours, rotary_info_of(model).with_window(ours.original_length).rope)
    patch(model, stock)
    after, targets = logits(), ids[-scored:].long()
    losses = [float(torch.nn.functional.cross_entropy(x, targets)) for x in (before, after)]
    return {
        "replaced": ours.name,
        "method": stock.name,
        "length": len(ids),
        "scored_tokens": scored,
        "perplexity_ratio": math.exp(losses[1] - losses[0]),
        "logit_difference": float((after - before).abs().max()),
    }
