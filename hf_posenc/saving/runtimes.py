"""The config keys that other runtimes read, and where they are known to read them otherwise."""

import math
from typing import Any

from hf_posenc.patching.rotary_info import FULL
from hf_posenc.schemes.factor_file import longrope_magnitude

_ORIGINAL = "original_max_position_embeddings"
_YARN_EXTRAS = ("attention_factor", "beta_fast", "beta_slow", "truncate", "mscale")


def scaled_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the rope settings of the layers that see furthest."""
    settings: dict[str, Any] = config["rope_parameters"].get(FULL, config["rope_parameters"])
    return settings


def add_older_layout(config: dict[str, Any]) -> None:
    """Repeat ``rope_parameters`` under the keys of transformers 4, which ignores that one."""
    own = scaled_settings(config)
    if own["rope_type"] == "longrope" and "attention_factor" in own:
        # vLLM and SGLang take the magnitude from these two, or else from this formula.
        window = config.get(_ORIGINAL, own[_ORIGINAL])
        usual = longrope_magnitude(config["max_position_embeddings"] / window, window)
        if not math.isclose(own["attention_factor"], usual):
            own["short_mscale"] = own["long_mscale"] = own["attention_factor"]
    scaling = {k: v for k, v in own.items() if k not in ("rope_theta", "partial_rotary_factor")}
    config["rope_theta"] = own["rope_theta"]
    config["rope_scaling"] = None if own["rope_type"] == "default" else scaling
    if _ORIGINAL in own:
        config.setdefault(_ORIGINAL, own[_ORIGINAL])
    if (share := own.get("partial_rotary_factor")) is not None:
        config["partial_rotary_factor"] = share
        # The names of GPT-NeoX and its kin.
        config |= {"rotary_pct": share, "rotary_emb_base": own["rope_theta"]}
    if sliding := config["rope_parameters"].get("sliding_attention"):
        config["rope_local_base_freq"] = sliding["rope_theta"]
    if "dtype" in config:
        config["torch_dtype"] = config["dtype"]


def cautions(config: dict[str, Any]) -> list[str]:
    """Return what a user must know before serving this config elsewhere."""
    own, length = scaled_settings(config), config["max_position_embeddings"]
    if own["rope_type"] == "linear":
        return [
            f"vLLM and SGLang multiply a linear model's length by its factor again. Limit them to "
            f"{length} tokens."
        ]
    if own["rope_type"] == "longrope":
        return [
            "llama.cpp's converter drops LongRoPE factors for Llama-like families, and the model "
            "then runs on the wrong positions. For llama.cpp, export yarn, llama3, ntk or linear."
        ]
    if own["rope_type"] == "yarn" and (extras := [key for key in _YARN_EXTRAS if key in own]):
        return [
            f"Runtimes differ in whether they read YaRN's {', '.join(extras)}. SGLang, for one, "
            "ignores attention_factor. The defaults are read alike everywhere."
        ]
    return []
