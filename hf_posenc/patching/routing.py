"""Route a decoder's attention through a scheme's regions.

The rotary module stays unscaled, so a cache holds what it would hold without us. A hook on the
decoder hands each call's metadata to the layers as a keyword, which also survives checkpointing.
"""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, Cache

from hf_posenc.attention.attend import RotatedKeys, attend, attention_weights
from hf_posenc.attention.metadata import AttentionMetadata, DecodeMetadata, HostMetadata
from hf_posenc.attention.spec import LayerContext, LayerSpec
from hf_posenc.errors import InputError
from hf_posenc.patching import parameters, relay
from hf_posenc.patching.caches import changes, compiled_step, rotated_keys
from hf_posenc.patching.caches.positions import ATTRIBUTE, CachedPositions
from hf_posenc.patching.caches.streaming import StreamingCache, StreamingLayer
from hf_posenc.patching.layer_probe import Layer, probe, probing
from hf_posenc.patching.layer_specs import layer_specs
from hf_posenc.patching.paged import PAGED_CACHES, PagedBatch
from hf_posenc.patching.rotary_info import RotaryInfo
from hf_posenc.schemes.encoding import POSITIONS, Inputs, OnEmbeddings
from hf_posenc.schemes.regions import NO_END, RegionScheme

NAME = "hf_posenc"
CACHE_NAMES = ("cache", "past_key_values")
_KEYWORD = "hf_posenc_call"
OnWeights = Callable[[int, Tensor], None]
"""Takes the index of a layer, and its attention weights ``[B, H, T, S]``."""


class _Call:
    """What the layers of one forward call get. It is no dataclass, which FSDP would cast."""

    def __init__(
        self,
        router: "Router",
        metadata: AttentionMetadata,
        cache: Any,
        cached: CachedPositions,
        weights: Mapping[str, Tensor],
        output_attentions: bool,
    ) -> None:
        self.metadata, self.specs, self.cache, self.cached = metadata, router.specs, cache, cached
        self.weights, self.output_attentions = weights, output_attentions
        self.keeps_keys, self.on_attention_weights = router.keeps_keys, router.on_attention_weights


class Router:
    """The hooks of one patched decoder."""

    def __init__(self, decoder: Any, scheme: RegionScheme, rotary: RotaryInfo) -> None:
        self.scheme, self.rotary = scheme, rotary
        self.arguments = list(inspect.signature(type(decoder).forward).parameters)[1:]
        self.layers: dict[int, Layer] = {}
        self.specs: dict[int, LayerSpec] = {}
        self.device = torch.device("cpu")
        self.memo: dict[str, Any] = {}
        self.relays: list[Any] = []
        self.needs_relay = self.keeps_keys = False
        self.on_attention_weights: OnWeights | None = None
        self.length_warning = LengthWarning(decoder.config, scheme.target_length)
        offloaded = any(hasattr(module, "_hf_hook") for module in decoder.modules())
        # A model with no weights yet cannot be probed before its first call.
        if offloaded or not any(parameter.is_meta for parameter in decoder.parameters()):
            self._probe(decoder)

    def _probe(self, decoder: Any) -> None:
        layers = probe(decoder, self.rotary)
        changes.check_own_cache(decoder.config)
        self.layers = layers
        self.use(self.scheme)
        unreached = [index for index, layer in self.layers.items() if not layer.gets_keywords]
        self.relays, self.needs_relay = relay.hook_layers(decoder, unreached), bool(unreached)
        # Rotated keys are kept by the index of their layer, which must then stand for one set.
        self.keeps_keys = not any(layer.repeats for layer in self.layers.values())

    def remove(self) -> None:
        """Take the hooks off the decoder's layers."""
        while self.relays:
            self.relays.pop().remove()

    def use(self, scheme: RegionScheme) -> None:
        """Attend by another resolved scheme from now on, as a search does for each candidate."""
        self.specs = layer_specs(scheme, self.layers, self.rotary, self.device)
        regions = [part.region for spec in set(self.specs.values()) for part in spec.regions]
        self._edges = {edge for region in regions for edge in (region.start, region.stop)}
        starts = [region.start for region in regions if region.reads_key_positions]
        self._needs_key_positions_from = 0 if scheme.changes_scores else min(starts, default=NO_END)
        self.scheme = scheme

    def before(
        self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[()], dict[str, Any]]:
        """Fix the positions of this call's tokens, and hand them to the layers."""
        if decoder.config._attn_implementation != NAME:
            raise InputError(
                f"{self.scheme.name} brings its own attention, and the model has been switched to "
                f"{decoder.config._attn_implementation}. Patch it again, or use a static method."
            )
        kwargs = {**dict(zip(self.arguments, args, strict=False)), **kwargs}
        tokens = kwargs.get("input_ids")
        if tokens is None and (tokens := kwargs.get("inputs_embeds")) is None:
            return (), kwargs
        cache, mask = cache_in(kwargs), kwargs.get("attention_mask")
        if isinstance(mask, Mapping):
            mask = mask.get("full_attention", next(iter(mask.values())))
        cached, position_ids = getattr(cache, ATTRIBUTE, None), kwargs.get("position_ids")
        weights = parameters.values(parameters.held(decoder))
        rows = len(weights[POSITIONS]) if POSITIONS in weights else NO_END
        shown = bool(kwargs.get("output_attentions"))
        metadata: AttentionMetadata
        if isinstance(cache, PAGED_CACHES):
            cached, metadata = CachedPositions(), PagedBatch(cache, kwargs)
            self._move_to(decoder, tokens.device)
            self._check_length(metadata.most + 1, rows)
            if not self.keeps_keys:
                raise InputError(
                    "The layers of this model attend several times in a call, so only the static "
                    "methods, such as yarn, run under continuous batching. Use generate."
                )
        elif cached is not None and compiled_step.applies(cached, tokens) and not shown:
            metadata = compiled_step.begin(cached, cache, mask, position_ids)
            if rows < NO_END:
                torch._assert_async((metadata.position_ids < rows).all(), "Past the table's end")
        else:
            cached, metadata = self._begin(decoder, cache, tokens, mask, position_ids, rows)
        kwargs["position_ids"] = metadata.position_ids
        if "logits_to_keep" in self.arguments:
            # Given a number, Gemma 4 drops queries part way, and slices a 4-D mask to match.
            kwargs["logits_to_keep"] = slice(None)
        if self.scheme.changes_embeddings:
            kwargs["inputs_embeds"] = self._embed(decoder, kwargs, weights)
            kwargs["input_ids"], weights = None, {}
        call = _Call(self, metadata, cache, cached, weights, shown)
        kwargs[_KEYWORD] = call
        if self.needs_relay:
            kwargs["position_ids"] = relay.tagged(metadata.position_ids, call)
        return (), kwargs

    @torch.compiler.disable
    def _begin(
        self, decoder: Any, cache: Any, tokens: Tensor, mask: Any, position_ids: Any, rows: int
    ) -> tuple[CachedPositions, HostMetadata]:
        self._move_to(decoder, tokens.device)
        if cache is not None:
            changes.check_cache(cache)
        cached = getattr(cache, ATTRIBUTE, None) or CachedPositions()
        metadata = cached.begin(cache, tokens, mask, position_ids)
        if cached.is_lost and metadata.most >= self._needs_key_positions_from:
            raise InputError(
                f"Tokens of this cache were evicted or moved, and {self.scheme.name} must know "
                "the position of each. Hide tokens with the attention_mask instead, or use a "
                "static method such as yarn."
            )
        self._check_length(metadata.most + 1, rows)
        cached.covered = None
        if cached.capacity is not None and not cached.is_lost:
            covers = metadata.layout, cached.capacity, self._edges
            cached.covered = compiled_step.covered_positions(*covers)
        if isinstance(cache, StreamingCache):
            cache.prepare_call(cached.layout)
        return cached, metadata

    def _move_to(self, decoder: Any, device: torch.device) -> None:
        if not self.layers:
            self._probe(decoder)
        if device != self.device:
            self.device = device
            self.use(self.scheme)

    def _check_length(self, length: int, rows: int) -> None:
        if length > rows:
            raise InputError(
                f"The input has reached {length} tokens, and the table of positions "
                f"holds {rows}. Patch the model with the same method and a larger max_length."
            )
        self.length_warning.check(length)

    def _embed(self, decoder: Any, kwargs: dict[str, Any], weights: Mapping[str, Tensor]) -> Tensor:
        ids, x = kwargs.get("input_ids"), kwargs.get("inputs_embeds")
        if ids is not None and x is not None:
            raise InputError("Give exactly one of input_ids and inputs_embeds")
        embeddings = decoder.get_input_embeddings()
        x = embeddings(ids) if x is None else x
        size = getattr(embeddings, "embed_scale", 1) / x.shape[-1] ** 0.5
        with torch.autocast(x.device.type, enabled=False):
            inputs = Inputs(x.float(), ids, kwargs["position_ids"], size, weights, self.memo)
            return cast(OnEmbeddings, self.scheme).embed(inputs).to(x.dtype)

    def after(self, _decoder: Any, _args: Any, kwargs: dict[str, Any], output: Any) -> None:
        """Note on the cache where its tokens stand."""
        call: _Call = kwargs[_KEYWORD]
        if isinstance(call.metadata, DecodeMetadata):
            compiled_step.finish(call.cached, call.cache, call.metadata)
        elif not isinstance(call.metadata, PagedBatch):
            _finish(call, output)


def cache_in(kwargs: Mapping[str, Any]) -> Any:
    """Return the cache among a model's keywords, if any."""
    cache = kwargs.get(CACHE_NAMES[0])
    return kwargs.get(CACHE_NAMES[1]) if cache is None else cache


@torch.compiler.disable
def _finish(call: _Call, output: Any) -> None:
    outputs = output.values() if isinstance(output, Mapping) else output
    for value in (call.cache, *outputs):
        if isinstance(value, Cache):
            call.cached.finish(value)
            return


class LengthWarning:
    """Warns once of input beyond the target. It also serves as a hook on the rotary module."""

    def __init__(self, config: Any, target: int) -> None:
        self.config, self.target, self.warned = config, target, False

    def __call__(self, _module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not (self.warned or torch.compiler.is_compiling() or probing(self.config)):
            self.check(int((args[1] if len(args) > 1 else kwargs["position_ids"]).max()) + 1)

    def check(self, length: int) -> None:
        """Warn if this is the first input that is too long."""
        if length > self.target and not self.warned:
            self.warned = True
            warnings.warn(
                f"The input has reached {length} tokens, beyond the max_length of {self.target} "
                "that the model was patched for. Nothing is cut, but quality may fall.",
                stacklevel=2,
            )


def _attention_forward(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """The function that transformers calls in each attention layer."""
    if not isinstance(call := kwargs.get(_KEYWORD, attention_mask), _Call):
        raise InputError(
            "This layer was run without its patched decoder. Call the model itself, and not its "
            "layers or the decoder's forward method."
        )
    layer = LayerContext(
        spec=call.specs[module.layer_idx],
        index=module.layer_idx,
        scale=kwargs.get("scaling") or q.shape[-1] ** -0.5,
        softcap=kwargs.get("softcap"),
        dropout=kwargs.get("dropout") or 0.0,
        sink_logits=kwargs.get("s_aux"),
        weights=call.weights,
    )
    k, attn_weights = k.to(v.dtype), None
    if isinstance(metadata := call.metadata, DecodeMetadata):
        rotated = rotated_keys.for_compiled_step(call.cached, k, layer.index, layer.spec, metadata)
        out = attend(q, k, v, layer, metadata, None if k.requires_grad else rotated)
    elif isinstance(metadata, PagedBatch):
        out = metadata.attend(q, k, v, layer)
    else:
        out, attn_weights = _attend_from_host(q, k, v, layer, call)
    return out.transpose(1, 2).contiguous(), attn_weights


@torch.compiler.disable
def _attend_from_host(
    q: Tensor, k: Tensor, v: Tensor, layer: LayerContext, call: _Call
) -> tuple[Tensor, Tensor | None]:
    metadata, layers = cast(HostMetadata, call.metadata), getattr(call.cache, "layers", ())
    rotated: RotatedKeys = {}
    keeps_keys = call.cache is not None and call.keeps_keys
    if layer.index < len(layers) and isinstance(layers[layer.index], StreamingLayer):
        rotated = rotated_keys.for_streaming_cache(call.cached, k, v, layer, metadata)
    elif keeps_keys and not (torch.is_grad_enabled() or call.cache.offloading):
        rotated = rotated_keys.for_whole_cache(call.cached, k, layer, metadata)
    elif call.cache is not None:
        call.cached.rotated.pop(layer.index, None)
    inputs = q, k, v, layer, metadata, rotated
    if call.on_attention_weights is not None:
        call.on_attention_weights(layer.index, attention_weights(*inputs))
    return attend(*inputs), attention_weights(*inputs) if call.output_attentions else None


def _padding_mask(
    *, batch_size: int, q_length: int, mask_function: Any, attention_mask: Any = None, **kwargs: Any
) -> Any:
    """Keep the mask 2-D, so that nothing of length x length is built."""
    if q_length > 1:
        _check_causal(batch_size, q_length, mask_function, kwargs)
    elif (
        attention_mask is not None and (spare := kwargs["kv_length"] - attention_mask.shape[1]) > 0
    ):
        # Under a static cache every decoding step then has the same shapes.
        return functional.pad(attention_mask, (0, spare))
    return attention_mask


@torch.compiler.disable
def _check_causal(batch: int, queries: int, mask_function: Any, kwargs: dict[str, Any]) -> None:
    device = kwargs.get("device", "cpu")
    slots = torch.arange(queries - 1, device=device)[None] + kwargs.get("q_offset", 0)
    if mask_function(torch.arange(batch, device=device)[:, None], 0, slots, slots + 1).any():
        raise InputError(
            "This input has tokens that see later ones, as images do. Only the static methods, "
            "such as yarn, take it."
        )


AttentionInterface.register(NAME, _attention_forward)
AttentionMaskInterface.register(NAME, _padding_mask)
