"""Learn how each layer uses its rotary embedding, by running two tokens through the model."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from hf_posenc.attention.rotation import rotate
from hf_posenc.errors import InputError
from hf_posenc.patching.modes import evaluating
from hf_posenc.patching.rotary_info import FULL, RotaryInfo
from hf_posenc.schemes.rope import Pairing

NAME = "hf_posenc_probe"
_DISTANCE = 1000
_TOLERANCE = 0.03


@dataclass(frozen=True)
class Layer:
    """One attention layer. ``pairing`` is None if it has no rotary embedding."""

    table_type: str | None
    pairing: Pairing | None
    sliding_window: int | None


def _record(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    if NAME not in kwargs or kwargs.get("s_aux") is not None:
        raise InputError(
            f"{type(module).__name__} has attention sinks or hides its inputs, so only the static "
            "methods, such as yarn, can patch it"
        )
    kwargs[NAME].layers[module.layer_idx] = (k.float().cpu(), None if mask is None else int(mask))
    # With no attention output, both tokens stay equal in every layer, up to their rotation.
    return v.new_zeros(q.shape[0], q.shape[2], q.shape[1], v.shape[-1]), None


def _window_as_mask(local_size: int | None = None, **_: Any) -> Tensor | None:
    return None if local_size is None else torch.tensor(local_size, device="cpu")


AttentionInterface.register(NAME, _record)
AttentionMaskInterface.register(NAME, _window_as_mask)


class _Findings:
    """Not a dict, which accelerate would copy as it moves a layer's inputs."""

    def __init__(self) -> None:
        self.layers: dict[int, tuple[Tensor, int | None]] = {}


def probing(config: Any) -> bool:
    """Whether the call in hand is a probe."""
    return bool(config._attn_implementation == NAME)


def probe(decoder: Any, rotary: RotaryInfo) -> dict[int, Layer]:
    """Return the traits of each layer. The decoder must hold its own unscaled tables."""
    config, findings = decoder.config, _Findings()
    types = getattr(config, "layer_types", None) or [FULL] * config.num_hidden_layers
    if odd := set(types) - {FULL, "sliding_attention"}:
        raise InputError(
            f"Only the static methods, such as yarn, can patch layers of type {', '.join(odd)}"
        )
    weight = decoder.get_input_embeddings().weight
    device = "cpu" if weight.is_meta else weight.device
    token = torch.randn(weight.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
    implementation = config._attn_implementation_internal
    config._attn_implementation_internal = NAME
    try:
        with torch.no_grad(), evaluating(decoder), _autocast(decoder, torch.device(device)):
            decoder.forward(
                inputs_embeds=token.to(device, weight.dtype).repeat(1, 2, 1),
                position_ids=torch.tensor([[0, _DISTANCE]], device=device),
                attention_mask=torch.ones(1, 2, dtype=torch.long, device=device),
                use_cache=False,
                **{NAME: findings},
            )
    except (AttributeError, TypeError) as error:
        raise InputError(
            f"{type(decoder).__name__} does not attend as Llama does ({error}), so only the "
            "static methods, such as yarn, can patch it"
        ) from error
    finally:
        config._attn_implementation_internal = implementation

    layers = {}
    for index, (keys, window) in findings.layers.items():
        kind = None if None in rotary.ropes else types[index]
        pairing = _pairing(keys, rotary, kind) if kind in rotary.ropes else None
        layers[index] = Layer(kind, pairing, window)
    if len(layers) != config.num_hidden_layers or not any(x.pairing for x in layers.values()):
        raise InputError(
            f"Found no rotated attention to patch in the layers of {type(decoder).__name__}"
        )
    return layers


def _autocast(decoder: Any, device: torch.device) -> Any:
    """Training keeps norms and embeddings in fp32 among 16-bit layers, which needs autocast."""
    dtypes = {weight.dtype for weight in decoder.parameters()}
    halves = dtypes & {torch.bfloat16, torch.float16}
    mixed = halves and torch.float32 in dtypes
    return torch.autocast(device.type, halves.pop()) if mixed else contextlib.nullcontext()


def _pairing(keys: Tensor, rotary: RotaryInfo, kind: str | None) -> Pairing | None:
    first, second = keys.split(1, dim=2)
    angles = rotary.ropes[kind].table.angles(torch.tensor([_DISTANCE], device="cpu")).cpu()
    guesses: dict[Pairing | None, Tensor] = {
        "half": rotate(first, angles.cos(), angles.sin(), "half"),
        "interleaved": rotate(first, angles.cos(), angles.sin(), "interleaved"),
        None: first,
    }
    errors = {pairing: float((guess - second).norm()) for pairing, guess in guesses.items()}
    best = min(errors, key=errors.__getitem__)
    if not errors[best] <= _TOLERANCE * float(second.norm()):
        raise InputError(
            "This model does not rotate its keys as Llama does, so only the static methods, such "
            "as yarn, can patch it"
        )
    return best
