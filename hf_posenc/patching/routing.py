"""Route a decoder's attention through a scheme's views.

The rotary module stays unscaled, so the cache holds what it would hold without us. A hook on the
decoder hands each call's layout to the layers as a keyword, which also survives checkpointing.
"""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, Cache

from hf_posenc.attention.blockwise import Pass, Site, Wiring
from hf_posenc.errors import InputError
from hf_posenc.patching import ledger, parameters
from hf_posenc.patching.layer_probe import Layer, probe, probing
from hf_posenc.patching.rotary_info import RotaryInfo
from hf_posenc.schemes.encoding import Inputs, OnEmbeddings, OnScores
from hf_posenc.schemes.views import ByQuery, View

NAME = "hf_posenc"
_KEYWORD = "hf_posenc_call"
_CACHE_NAMES = ("cache", "past_key_values")


@dataclass(frozen=True, eq=False)
class _Call:
    attention: Pass
    wirings: dict[int, Wiring]
    first_slots: dict[int, int]
    weights: dict[str, Tensor]
    shows_attention: bool


class Router:
    """The hooks of one patched decoder."""

    def __init__(self, decoder: Any, scheme: ByQuery, rotary: RotaryInfo) -> None:
        self.scheme, self.rotary = scheme, rotary
        self.arguments = list(inspect.signature(type(decoder).forward).parameters)[1:]
        self.wirings: dict[int, Wiring] = {}
        self.memo: dict[str, Any] = {}
        offloaded = any(hasattr(module, "_hf_hook") for module in decoder.modules())
        # A model with no weights yet cannot be probed before its first call.
        if offloaded or not any(parameter.is_meta for parameter in decoder.parameters()):
            self._wire(decoder)

    def _wire(self, decoder: Any) -> None:
        layers = probe(decoder, self.rotary)
        kinds = {layer: self._wiring(layer) for layer in set(layers.values())}
        self.wirings = {index: kinds[layer] for index, layer in layers.items()}

    def _wiring(self, layer: Layer) -> Wiring:
        rope = self.rotary.ropes.get(layer.table_type, self.rotary.rope)
        scheme, window = self.scheme, layer.sliding_window
        if layer.rotary_offset:
            raise InputError("Latent attention takes only the static methods, such as yarn")
        if scheme._stands_for_static:
            fits = layer.pairing is None or layer.table_type != self.rotary.scaled_type
        else:
            fits = layer.pairing is None or (window is not None and window <= rope.window)
        if fits and not scheme.replaces_rope:
            return Wiring([View()], rope.table, None, window)
        gain = scheme._query_gain if scheme.log_n and not fits else None
        encoding = scheme if isinstance(scheme, OnScores) else None
        return Wiring(scheme._views(rope), rope.table, layer.pairing, window, gain, encoding)

    @torch.compiler.disable
    def before(
        self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[()], dict[str, Any]]:
        """Fix the positions of this call's tokens, and hand them to the layers."""
        if decoder.config._attn_implementation != NAME:
            raise InputError(
                f"{self.scheme.name} brings its own attention, and the model has been switched to "
                f"{decoder.config._attn_implementation}. Patch it again, or use a static method."
            )
        if not self.wirings:
            self._wire(decoder)
        kwargs = dict(zip(self.arguments, args, strict=False)) | kwargs
        tokens = kwargs.get("input_ids")
        if tokens is None and (tokens := kwargs.get("inputs_embeds")) is None:
            return (), kwargs
        cache = next((kwargs[n] for n in _CACHE_NAMES if kwargs.get(n) is not None), None)
        if cache is not None:
            ledger.check_cache(cache)
        mask = kwargs.get("attention_mask")
        if isinstance(mask, Mapping):
            mask = next(iter(mask.values()))
        batch, queries = tokens.shape[:2]
        attention = ledger.begin(cache, batch, queries, mask, kwargs.get("position_ids"))
        first_slots = {}
        if cache is not None:
            ledger.release(cache)
            first_slots = {i: int(cache.get_mask_sizes(queries, i)[1]) for i in self.wirings}
        layout = attention.layout
        positions = layout.unpadded_positions[:, layout.seen :]
        kwargs["position_ids"] = positions.to(tokens.device)
        weights = parameters.values(parameters.held(decoder))
        if isinstance(self.scheme, OnEmbeddings):
            ids, embeddings = kwargs.pop("input_ids", None), decoder.get_input_embeddings()
            if ids is not None and kwargs.get("inputs_embeds") is not None:
                raise InputError("Give exactly one of input_ids and inputs_embeds")
            x = tokens if ids is None else embeddings(ids)
            size = float(getattr(embeddings, "embed_scale", 1)) / x.shape[-1] ** 0.5
            with torch.autocast(x.device.type, enabled=False):
                inputs = Inputs(x.float(), ids, positions, size, weights, self.memo)
                kwargs["inputs_embeds"], weights = self.scheme._embed(inputs).to(x.dtype), {}
        shown = bool(kwargs.get("output_attentions"))
        kwargs[_KEYWORD] = _Call(attention, self.wirings, first_slots, weights, shown)
        return (), kwargs

    @torch.compiler.disable
    def after(self, _decoder: Any, _args: Any, kwargs: dict[str, Any], output: Any) -> None:
        """Note on the cache where its tokens stand."""
        outputs = output.values() if isinstance(output, Mapping) else output
        for value in (*kwargs.values(), *outputs):
            if isinstance(value, Cache):
                ledger.finish(value, kwargs[_KEYWORD].attention)
                return


class LengthWarning:
    """A hook on the rotary module that warns once of input beyond the target."""

    def __init__(self, config: Any, target: int) -> None:
        self.config, self.target, self.warned = config, target, False

    def __call__(self, _module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.warned or torch.compiler.is_compiling() or probing(self.config):
            return
        length = int((args[1] if len(args) > 1 else kwargs["position_ids"]).max()) + 1
        if length > self.target:
            self.warned = True
            warnings.warn(
                f"The input has reached {length} tokens, beyond the max_length of {self.target} "
                "that the model was patched for. Nothing is cut, but quality may fall.",
                stacklevel=2,
            )


@torch.compiler.disable
def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, _mask: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    call: _Call | None = kwargs.get(_KEYWORD)
    if call is None:
        raise InputError(
            "This layer was run without its patched decoder. Call the model itself, and not its "
            "layers or the decoder's forward method."
        )
    layer = module.layer_idx
    # A static cache also returns the slots that it has not filled yet.
    filled = call.attention.layout.slots - call.first_slots.get(layer, 0)
    k, v, scale = k[:, :, :filled], v[:, :, :filled], kwargs.get("scaling") or q.shape[-1] ** -0.5
    site = Site(call.wirings[layer], layer, scale, kwargs.get("softcap"), call.weights)
    shares = call.attention.shares(q, k, site) if call.shows_attention else None
    out = call.attention.attend(q, k, v, site, kwargs.get("dropout") or 0.0)
    return out.transpose(1, 2).contiguous(), shares


@torch.compiler.disable
def _padding_mask(
    *, batch_size: int, q_length: int, mask_function: Any, attention_mask: Any = None, **kwargs: Any
) -> Any:
    """Keep the 2-D mask as it is, so that nothing of length x length is built."""
    if q_length > 1:
        device = kwargs.get("device", "cpu")
        slots = torch.arange(q_length - 1, device=device)[None] + kwargs.get("q_offset", 0)
        rows = torch.arange(batch_size, device=device)[:, None]
        if mask_function(rows, 0, slots, slots + 1).any():
            raise InputError(
                "This input has tokens that see later ones, as images do. Only the static "
                "methods, such as yarn, take it."
            )
    return attention_mask


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _padding_mask)
