"""Build any architecture of the installed transformers tiny, from its default config.

Sizes are cut by the names of their config keys. All else stays, such as the kinds of layers and the
family's own rope settings. The weights are large enough to make positions matter.
"""

import contextlib
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

WINDOW, VOCABULARY, LAYERS, HEAD = 32, 256, 4, 32
CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
WRAPPERS = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
MOST_PARAMETERS = 30_000_000

_KEYS_BY_SIZE = {
    0: "num_nextn_predict_layers mtp_num_layers num_mtp_layers",
    1: "n_group topk_group n_shared_experts num_shared_experts first_k_dense_replace "
    "num_dense_layers mamba_n_groups n_groups",
    2: "num_kv_shared_layers "
    "num_attention_heads num_heads n_heads num_experts_per_tok moe_topk moe_k top_k_experts "
    "num_experts_per_token linear_num_key_heads linear_num_value_heads index_n_heads "
    "encoder_attention_heads "
    "zero_expert_num o_groups swa_num_attention_heads",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    8: "sliding_window attention_window_size attention_chunk_size mamba_d_state ssm_state_size "
    "mamba_n_heads mamba_num_heads n_mamba_heads hidden_size_per_layer_input laurel_rank",
    16: "kv_lora_rank q_lora_rank o_lora_rank qk_nope_head_dim v_head_dim linear_key_head_dim "
    "linear_value_head_dim mamba_d_head mamba_head_dim mamba_headdim mamba_chunk_size chunk_size "
    "linear_head_dim",
    HEAD: "head_dim global_head_dim kv_channels qk_rope_head_dim swa_head_dim",
    2
    * HEAD: "hidden_size embed_dim d_model out_hidden_size lru_width output_dim vision_output_dim "
    "projector_input_dim projector_output_dim index_head_dim",
    4 * HEAD: "mamba_d_ssm",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
SIZES = {key: size for size, keys in _KEYS_BY_SIZE.items() for key in keys.split()}
_WIDTHS = ("intermediate_size", "intermediate_size_mlp", "ffn_hidden_size", "ff_dim")
_DEPTHS = ("num_hidden_layers", "num_layers", "depth", "n_layers")
_KEY_HEADS = ("num_key_value_heads", "num_global_key_value_heads", "swa_num_key_value_heads")

# Where a default config lacks what released checkpoints have, or its sizes depend on each other.
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": HEAD}
_MIXED = ["linear_attention", "full_attention"] * 2
_SLIDING = ["sliding_attention", "full_attention"] * 2
_WIDE = {layer: {"head_dim": 2 * HEAD} for layer in (1, 3)}
_NO_HEAD_DIM = ("hunyuan_v1_dense", "hunyuan_v1_moe", "hunyuan_vl_text", "ministral")
CHANGES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 2 * HEAD, "ffn_hidden_size": 2 * HEAD},
    },
    "deepseek_v2": _EXPERTS,
    "dory": {"n_input_layers": 1, "n_recurrent_layers": None, "n_output_layers": 1}
    | {"layer_types": _SLIDING, "num_hidden_layers": 4},
    "dots1": _EXPERTS,
    "gemma3n_text": {"layer_types": _SLIDING},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": _SLIDING, "per_layer_config": _WIDE},
    "granitemoehybrid": {"layer_types": _MIXED, "position_embedding_type": "rope"},
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 1},
    **{name: {"head_dim": HEAD} for name in _NO_HEAD_DIM},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": None, "kv_source_layers": None},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"qk_head_dim": None},
    "mistral4": {"qk_nope_head_dim": HEAD, "head_dim": 2 * HEAD, "qk_head_dim": 2 * HEAD},
    "nemotron": {"num_key_value_heads": 1},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 16, "indexer_compress_ratio": 4},
    "zamba2": {
        "use_mem_rope": True,
        "hybrid_layer_ids": [3],
        "attention_hidden_size": 4 * HEAD,
        "attention_head_dim": 64,
    },
}


def names() -> list[str]:
    """Return the causal language models and image wrappers whose text side has rope settings."""
    found = []
    for name in sorted({*CAUSAL, *WRAPPERS}):
        # Some wrappers have no default config.
        with contextlib.suppress(Exception):
            if getattr(AutoConfig.for_model(name).get_text_config(), "rope_parameters", None):
                found.append(name)
    return found


def auto_class(name: str) -> Any:
    """Return the class with which plain transformers loads an architecture."""
    return AutoModelForCausalLM if name in CAUSAL else AutoModelForImageTextToText


def config(name: str, **changes: Any) -> Any:
    """Return a tiny config. ``changes`` go to its text side."""
    default = AutoConfig.for_model(name)
    return type(default).from_dict(_shrunk(default, default.get_text_config(), changes))


def model(name: str, **changes: Any) -> Any:
    """Return a tiny random model with eager attention."""
    with torch.device("meta"):
        size = auto_class(name).from_config(config(name, **changes)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    tiny = config(name, **changes)
    built = auto_class(name).from_config(tiny, attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        for key, weight in built.named_parameters():
            # Gates and output projections that start at zero would hide the attention.
            if weight.ndim > 1 or not weight.any() or "sink" in key:
                weight.normal_(std=0.15)
            else:
                weight.mul_(1 + torch.randn_like(weight) / 4)
    return built.eval()


def _shrunk(default: Any, text: Any, changes: dict[str, Any]) -> dict[str, Any]:
    data = default.to_dict()
    for key, value in data.items():
        if hasattr(inner := vars(default).get(key), "to_dict") and key in default.sub_configs:
            data[key] = _shrunk(inner, text, changes)
        elif type(value) is int and key in SIZES:
            data[key] = min(value, SIZES[key]) if SIZES[key] < 8 else SIZES[key]
        elif type(value) is int and key.endswith(_WIDTHS):
            data[key] = min(value, HEAD)
        elif key in _KEY_HEADS and value:
            data[key] = 2 if value == vars(default).get("num_attention_heads") else 1
        elif key.endswith("token_id") and value is not None and default is text:
            data[key] = None if "eos" in key else 0
    _cut_layers(data, LAYERS if default is text else 1)
    if default is text:
        _cut_window(data, "mrope_section" in type(default).ignore_keys_at_rope_validation)
    return data | CHANGES.get(default.model_type, {}) | (changes if default is text else {})


def _cut_layers(data: dict[str, Any], count: int) -> None:
    """Keep a few layers, with one of each kind among them."""
    if not (depths := [key for key in _DEPTHS if type(data.get(key)) is int]):
        return
    depth = data[depths[0]]
    lists = {k: v for k, v in data.items() if isinstance(v, list) and len(v) == depth}
    first = [v.index(kind) for key, v in lists.items() if key.endswith("type") for kind in v]
    first += [v.index(kind) for v in lists.values() for kind in v]
    first = [lists["layer_types"].index(kind) for kind in lists.get("layer_types", ())] + first
    kept = sorted([*dict.fromkeys([*first, *range(depth)])][:count])
    data.update({key: [values[n] for n in kept] for key, values in lists.items()})
    data.update(dict.fromkeys(depths, len(kept)))
    if layers := data.get("per_layer_config"):
        own_sizes = SIZES | {"head_dim": 2 * HEAD, "num_key_value_heads": 1}
        layers = {int(n): own for n, own in layers.items()}
        data["per_layer_config"] = {
            new: {key: own_sizes.get(key, value) for key, value in layers[old].items()}
            for new, old in enumerate(kept)
            if old in layers
        }


def _cut_window(data: dict[str, Any], has_axes: bool) -> None:
    """Set the window, and bring the lengths and the sections in the rope settings into line."""
    original = "original_max_position_embeddings"
    data["max_seq_len" if "max_seq_len" in data else "max_position_embeddings"] = WINDOW
    if original in data:
        data[original] = WINDOW
    rope = data["rope_parameters"]
    for own in [v for v in rope.values() if isinstance(v, dict)] or [rope]:
        if "max_position_embeddings" in own:
            own["max_position_embeddings"] = WINDOW
        if own["rope_type"] in ("yarn", "llama3", "linear"):
            own |= {"factor": 2.0} | ({original: WINDOW // 2} if original in own else {})
        if has_axes or "mrope_section" in own:
            pairs = int(HEAD * own.get("partial_rotary_factor", 1)) // 2
            own["mrope_section"] = [pairs // 4, pairs // 4, pairs // 2]
