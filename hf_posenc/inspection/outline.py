"""A model's window, its family's traits, and a scheme resolved for it."""

from typing import Any

from hf_posenc.patching.api import original_config, record_of, rotary_info_of
from hf_posenc.patching.rotary_info import FULL, head_dim, settings_of


def facts(model: Any) -> dict[str, str]:
    """Return what the config says of a model's positions, under the scheme in force."""
    config, rotary, record = original_config(model), rotary_info_of(model), record_of(model)
    rope, layers = rotary.rope, config.num_hidden_layers
    heads = config.num_attention_heads
    width = head_dim(config)
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    own = settings_of(config, rotary.scaled_type)["rope_type"]
    found = {
        "family": f"{config.model_type}, {layers} layers, {heads} query and {key_heads} key heads",
        "window": f"{rope.window} tokens, from config.max_position_embeddings",
        "rotary": f"base {rope.base:.10g}, on {rope.width} of {width} dimensions in a head",
        "own scaling": "none" if own == "default" else own,
        "slow pairs": f"{int((rope.turns < 1).sum())} of {rope.width // 2} make less than one "
        "turn inside the window",
    }
    types = getattr(config, "layer_types", None) or []
    if (window := getattr(config, "sliding_window", None)) and types != [FULL] * layers:
        table = "the same table" if None in rotary.ropes else "a table of their own"
        found["sliding layers"] = f"{layers - types.count(FULL)} see {window} tokens, with {table}"
    if plain := list(getattr(config, "no_rope_layers", None) or [])[:layers].count(0):
        found["no rotary"] = f"{plain} layers"
    if cap := getattr(config, "attn_logit_softcapping", None):
        found["score cap"] = f"{cap:g}"
    found["scheme"] = "none" if record is None else repr(record.scheme)
    if record is not None:
        found["stock loading"] = "fails, so use hf_posenc.load" if record.needs_plugin else "works"
    return found
