"""Which rope settings llama.cpp and its converter follow, for each family.

``benchmarks/runtimes.py`` runs every row of ``FAMILIES`` in llama.cpp itself.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from hf_posenc.patching.window import ORIGINAL
from hf_posenc.schemes.rope import RopeTable

ROPE_FREQS = ("rope_freqs.weight",)
ROPE_FACTORS = ("rope_factors_long.weight", "rope_factors_short.weight")
_DEFAULT_BASE = 10000
_BY_KEYS = ("default", "linear", "yarn")


@dataclass(frozen=True)
class Family:
    """What llama.cpp does with one model type.

    Attributes:
        architecture: Its ``general.architecture``.
        converted: The rope types that ``convert_hf_to_gguf.py`` keeps. ``default`` stands for a
            changed base.
        tensors: The tensors from which its graph reads a divisor for each frequency pair, if any.
        stops_on: The rope types for which the converter raises an error.
    """

    architecture: str
    converted: tuple[str, ...] = _BY_KEYS
    tensors: tuple[str, ...] = ()
    stops_on: tuple[str, ...] = ()


_LLAMA = Family("llama", (*_BY_KEYS, "llama3"), ROPE_FREQS)
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "granite": Family("granite", tensors=ROPE_FREQS, stops_on=("llama3",)),
    "phi3": Family("phi3", ("default", "longrope"), ROPE_FACTORS),
    "qwen2": Family("qwen2"),
    "qwen2_moe": Family("qwen2moe"),
    "qwen3": Family("qwen3"),
    "qwen3_moe": Family("qwen3moe"),
    "gemma": Family("gemma", ()),
    "gemma2": Family("gemma2", ()),
    "gemma3_text": Family("gemma3"),
    "smollm3": Family("smollm3"),
    "olmo2": Family("olmo2"),
    "cohere": Family("command-r", ("default",)),
    "gpt_neox": Family("gptneox", (), stops_on=(*_BY_KEYS, "llama3", "longrope")),
}


@dataclass(frozen=True)
class Form:
    """Rope settings as a GGUF file holds them.

    Attributes:
        name: ``default``, ``linear`` or ``yarn``, or the name of the first tensor.
        keys: Metadata, by its name after ``<architecture>.rope.``.
        tensors: Divisors of the frequencies, ``[d/2]``, by the tensor's name.
    """

    name: str
    keys: dict[str, str | int | float]
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)


def form_of(family: Family, rope: dict[str, Any], table: RopeTable, has_local: bool) -> Form | None:
    """Return the form under which llama.cpp computes ``table``, or None if it has none.

    Args:
        family: The model's family.
        rope: The ``rope_parameters`` that give ``table`` in transformers.
        table: The frequencies and the attention factor.
        has_local: Whether sliding layers have frequencies of their own. llama.cpp would apply
            ``attn_factor`` to them too.
    """
    name, implied = rope["rope_type"], 1.0
    keys: dict[str, str | int | float] = {"freq_base": float(rope["rope_theta"])}
    tensors = {}
    if name == "dynamic" or rope.get("short_factor") != rope.get("long_factor"):
        return None
    if name == "linear" or (name == "yarn" and _has_usual_ramp(rope)):
        keys |= {"scaling.type": name, "scaling.factor": float(rope["factor"])}
        if name == "yarn":
            keys["scaling.original_context_length"] = int(rope[ORIGINAL])
            implied = 1 + 0.1 * math.log(rope["factor"])
    elif name != "default":
        if not family.tensors:
            return None
        pairs = torch.arange(len(table.inv_freq), dtype=torch.float64) / len(table.inv_freq)
        divisors = (rope["rope_theta"] ** -pairs / table.inv_freq).float()
        name, tensors = family.tensors[0], dict.fromkeys(family.tensors, divisors)
    if not math.isclose(table.attention_factor, implied, rel_tol=1e-6):
        if has_local:
            return None
        keys["scaling.attn_factor"] = table.attention_factor / implied
    return Form(name.removesuffix(".weight"), keys, tensors)


def converter_keeps(family: Family, rope: dict[str, Any], table: RopeTable, length: int) -> bool:
    """Return whether ``convert_hf_to_gguf.py`` alone gives a file with these rope settings."""
    name = rope["rope_type"]
    if name == "default" and rope["rope_theta"] == _DEFAULT_BASE:
        return name not in family.stops_on
    if name not in family.converted:
        return False
    implied = 1.0
    if name == "yarn":
        implied = 1 + 0.1 * math.log(rope["factor"])
    elif name == "longrope":
        implied = usual_longrope_factor(length, rope[ORIGINAL])
    return _has_usual_ramp(rope) and math.isclose(table.attention_factor, implied, rel_tol=1e-6)


def usual_longrope_factor(length: int, window: int) -> float:
    """Return the attention factor that runtimes give LongRoPE, ``sqrt(1 + ln s / ln L)``."""
    return math.sqrt(1 + math.log(max(length / window, 1)) / math.log(window))


def _has_usual_ramp(rope: dict[str, Any]) -> bool:
    """llama.cpp reads none of YaRN's ramp from a file."""
    usual = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
    return all(rope.get(key) in (None, value) for key, value in usual.items())
