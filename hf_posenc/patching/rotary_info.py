"""Find a model's rotary embedding and learn its traits by looking, with no code per family."""

import copy
import inspect
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from hf_posenc.errors import InputError
from hf_posenc.schemes.rope import Pairing, Rope, RopeTable, spread

FULL = "full_attention"
_SPREADS: tuple[Pairing | None, ...] = ("half", "interleaved", None)


@dataclass(frozen=True, eq=False)
class RotaryInfo:
    """A stock rotary module, as its config defines it.

    ``ropes`` has one entry per layer type, or the single key None if all layers share a table.
    ``spread`` is how cos and sin repeat their d/2 values, if they do. ``keeps_fp32`` says that
    they are not cast to the dtype of the hidden states.
    """

    ropes: dict[str | None, Rope]
    spread: Pairing | None
    keeps_fp32: bool

    @property
    def scaled_type(self) -> str | None:
        """The key of the table that static schemes scale."""
        if None in self.ropes or FULL in self.ropes:
            return None if None in self.ropes else FULL
        raise InputError(
            "Every rotary layer of this model has a sliding window and a table of its own, so "
            "there is no long-range table to extend"
        )

    @property
    def rope(self) -> Rope:
        return self.ropes[self.scaled_type]

    def with_window(self, window: int | None) -> "RotaryInfo":
        ropes = {kind: replace(r, window=window or r.window) for kind, r in self.ropes.items()}
        return replace(self, ropes=ropes)

    def without_rotation(self) -> "RotaryInfo":
        still = {k: RopeTable(torch.zeros_like(r.table.inv_freq)) for k, r in self.ropes.items()}
        return replace(self, ropes={k: replace(r, table=still[k]) for k, r in self.ropes.items()})


def find_decoder(model: Any) -> Any:
    """Return the module that holds the layers and their one rotary embedding."""
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected a loaded transformers model; got {type(model).__name__}")
    found = [
        module
        for module in model.modules()
        if "rotary_emb" in module._modules and hasattr(module, "get_input_embeddings")
    ]
    if len(found) > 1 and hasattr(model, "get_decoder"):
        found = [module for module in found if module is model.get_decoder()]  # type: ignore[operator]
    if len(found) != 1 or not getattr(found[0].config, "rope_parameters", None):
        raise InputError(
            f"{type(model).__name__} has no rotary position embedding that its layers share, so "
            "there is nothing to extend. hf_posenc patches decoders built like Llama."
        )
    return found[0]


def settings_of(config: Any, layer_type: str | None) -> dict[str, Any]:
    """Return the rope settings that serve a layer type."""
    settings: dict[str, Any] = config.rope_parameters
    return settings if layer_type is None else settings[layer_type]


def head_dim(config: Any) -> int:
    """Return the number of dimensions in an attention head."""
    stated = getattr(config, "head_dim", None)
    return int(stated or config.hidden_size // config.num_attention_heads)


def inspect_rotary(rotary_class: Any, config: Any) -> RotaryInfo:
    """Build a fresh rotary module and see what it returns at the end of the window.

    The model's own module is never read: a cast or meta-device loading may have spoiled it.
    """
    per_type = "layer_type" in inspect.signature(rotary_class.forward).parameters
    kinds: list[str | None] = [None]
    if per_type and "rope_theta" not in config.rope_parameters:
        kinds = [t for t in dict.fromkeys(config.layer_types) if config.rope_parameters.get(t)]
    window, ropes = config.max_position_embeddings, {}
    unlike = f"{rotary_class.__name__} is not built like Llama's rotary embedding"
    with torch.device("cpu"), torch.no_grad():
        positions, x = torch.tensor([[1, window - 1]]), torch.zeros(1, dtype=torch.bfloat16)
        try:
            module = rotary_class(copy.deepcopy(config))
            for kind in kinds:
                _, sin = module(x, positions, *([kind] if kind else []))
                prefix, settings = f"{kind}_" if kind else "", settings_of(config, kind)
                table = RopeTable(
                    getattr(module, f"{prefix}inv_freq").float().clone(),
                    float(getattr(module, f"{prefix}attention_scaling")),
                )
                # A checkpoint's own `dynamic` scaling starts only past the window.
                prescaled = settings["rope_type"] not in ("default", "dynamic")
                ropes[kind] = Rope(table, float(settings["rope_theta"]), window, prescaled)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{unlike}: {error!r}") from error
        expected = table.angles(positions).sin() * table.attention_factor
    layouts = [s for s in _SPREADS if _close(sin, spread(expected, s) if s else expected)]
    if not layouts or "mrope_section" in settings or not table.inv_freq.all():
        raise InputError(f"{unlike}: it does not turn each pair by one position")
    return RotaryInfo(ropes, layouts[0], sin.dtype == torch.float32)


def _close(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found.float(), expected, 0.02, 0.02)


def sliding_window_everywhere(config: Any) -> int | None:
    """Return the sliding window, if no layer sees further."""
    window: int | None = getattr(config, "sliding_window", None)
    return None if FULL in (getattr(config, "layer_types", None) or ()) else window
