"""The size of a model's KV cache, from its config."""

from typing import Any

import torch

from hf_posenc.patching.rotary_info import head_dim
from hf_posenc.runs.devices import dtype_name


def kv_cache_bytes(
    config: Any, length: int, dtype: torch.dtype, *, crops_sliding: bool = True
) -> int:
    """Return the size of the stock KV cache of one sequence.

    Args:
        config: The decoder's.
        length: The tokens in the sequence.
        dtype: The model's.
        crops_sliding: Whether sliding layers keep only their window, as they do in ``generate``.
    """
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = heads * (head_dim(config) + (getattr(config, "v_head_dim", None) or head_dim(config)))
    if rank := getattr(config, "kv_lora_rank", None):
        width = rank + config.qk_rope_head_dim
    window = getattr(config, "sliding_window", None)
    usual = "sliding_attention" if window else "full_attention"
    layer_types = getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers
    own = layer_types[
        : config.num_hidden_layers - (getattr(config, "num_kv_shared_layers", 0) or 0)
    ]
    windows = {
        "full_attention": None,
        "sliding_attention": window,
        "chunked_attention": getattr(config, "attention_chunk_size", None),
    }
    tokens = sum(
        min(length, windows[kind] or length) if crops_sliding else length
        for kind in own
        if kind in windows
    )
    return int(tokens * width * dtype.itemsize)


def format_bytes(count: int) -> str:
    """Return a size such as ``360 MiB`` or ``16.0 GiB``."""
    if count >= 2**30:
        return f"{count / 2**30:,.1f} GiB"
    return f"{count / 2**20:.3g} MiB" if count < 1000 * 2**20 else f"{count / 2**20:,.0f} MiB"


def describe_kv_cache(config: Any, length: int) -> str:
    """Return the size of the stock KV cache at a length, in words, in bfloat16 and in float32."""
    sizes = (
        f"{format_bytes(kv_cache_bytes(config, length, dtype))} in {dtype_name(dtype)}"
        for dtype in (torch.bfloat16, torch.float32)
    )
    return f"{', '.join(sizes)}, for one sequence of {length:,} tokens"
