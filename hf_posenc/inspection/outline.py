"""A model's window, its family's traits, and a scheme resolved for it."""

import collections
import math
from typing import Any

from torch import nn

from hf_posenc.patching.api import original_config, record_of, rotary_info_of
from hf_posenc.patching.rotary_info import head_dim, local_window, settings_of, widest_layer
from hf_posenc.patching.window import ContextWindow, read_window
from hf_posenc.runs.memory import describe_kv_cache


def facts(model: nn.Module) -> dict[str, str]:
    """Say what a config holds on a model's positions, and which scheme is in force.

    Args:
        model: A model, with or without its weights.

    Returns:
        A line of text under each heading.

    Raises:
        InputError: If the model has no rotary embedding that a patch can replace.
    """
    config, rotary, record = original_config(model), rotary_info_of(model), record_of(model)
    rope, layers, widest = rotary.rope, config.num_hidden_layers, widest_layer(config)
    heads = widest.num_attention_heads
    key_heads = getattr(widest, "num_key_value_heads", None) or heads
    window, width = read_window(config, rotary.scaled_type), head_dim(config)
    inv_freq = rope.table.inv_freq[rope.table.inv_freq > 0]
    pairs, slow = len(inv_freq), int((inv_freq * rope.window < math.tau).sum())
    found = {
        "family": f"{config.model_type}, {layers} layers, {heads} query and {key_heads} key heads",
        "trained length": f"{window.trained} tokens",
        "own scaling": _own_scaling(settings_of(config, rotary.scaled_type)),
        "window": _reach(window, config.max_position_embeddings),
        "rotary": f"base {rope.base:.10g}, on {2 * pairs} of {width} dimensions in a head",
        "slow pairs": f"{slow} of {pairs} make less than one rotation inside the window",
    }
    layer_types = collections.Counter(getattr(config, "layer_types", None) or ())
    if len(layer_types) > 1:
        found["layers"] = ", ".join(f"{count} {name}" for name, count in layer_types.items())
    if seen := local_window(config):
        local = sum(n for name, n in layer_types.items() if "sliding" in name or "chunked" in name)
        whose = "the same frequencies" if None in rotary.ropes else "frequencies of their own"
        found["sliding layers"] = f"{local or layers} see {seen} tokens, with {whose}"
    if plain := list(getattr(config, "no_rope_layers", None) or [])[:layers].count(0):
        found["no rotary"] = f"{plain} layers"
    if cap := getattr(config, "attn_logit_softcapping", None):
        found["score cap"] = f"{cap:g}"
    target = rope.window if record is None else record.scheme.target_length
    found["KV cache"] = describe_kv_cache(config, target)
    found["scheme"] = "none" if record is None else repr(record.scheme)
    if record is not None and isinstance(far := vars(record.scheme).get("retrieval_heads"), tuple):
        found["retrieval heads"] = (
            f"{len(far)} of {layers * key_heads} key heads. The others keep only their local "
            "window, so the KV cache of generate is smaller than the stock one above"
        )
    if record is not None:
        found["stock loading"] = "fails, so use hf_posenc.load" if record.needs_plugin else "works"
    return found


def _own_scaling(rope: dict[str, Any]) -> str:
    if (rope_type := rope["rope_type"]) == "default":
        return "none"
    factor = f", factor {rope['factor']:g}" if rope.get("factor") else ""
    replaced = "; it starts past the window, where a patch takes its place"
    return f"{rope_type}{factor}{replaced if rope_type == 'dynamic' else ''}"


def _reach(window: ContextWindow, stated: int) -> str:
    text = f"reaches {window.reach} tokens, from {window.source}"
    if window.reach != stated:
        text += f"; the config states {stated}"
    if window.alternative:
        text += (
            f". It could also mean {window.alternative}: if so, give that as the original length"
        )
    return text
