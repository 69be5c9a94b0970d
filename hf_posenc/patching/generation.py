"""The steps of ``generate`` that a patched model does its own way, set on one instance."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import DynamicCache, GenerationMixin

from hf_posenc.patching.caches.positions import ATTRIBUTE
from hf_posenc.patching.caches.streaming import StreamingCache, streaming_cache
from hf_posenc.patching.paged import init_continuous_batching
from hf_posenc.patching.routing import CACHE_NAMES, Router, cache_in

PREFILL_CHUNK = {"cpu": 2048}
PREFILL_CHUNK_ELSEWHERE = 8192
_PREPARE_INPUTS = "prepare_inputs_for_generation"


class KeptCache:
    """Keeps ``generate`` from dropping the cache as it crosses the window, until ``remove``.

    Phi-3 and its kin do that to switch from their short factors to their long ones. Under a scheme
    there is no switch, and transformers 5.17 would go on from the last token alone.
    """

    def __init__(self, model: Any) -> None:
        self._models = [module for module in model.modules() if _drops_cache(module)]
        for module in self._models:
            usual = getattr(GenerationMixin, _PREPARE_INPUTS)
            vars(module)[_PREPARE_INPUTS] = functools.partial(usual, module)

    def remove(self) -> None:
        for module in self._models:
            vars(module).pop(_PREPARE_INPUTS, None)


def _drops_cache(module: Any) -> bool:
    code = getattr(getattr(type(module), _PREPARE_INPUTS, None), "__code__", None)
    return code is not None and "original_max_position_embeddings" in code.co_names


class _Override:
    """Calls ``function(router, model, method, ...)`` in place of a model's method.

    It holds the model weakly, so that deleting the model frees it at once.
    """

    def __init__(self, model: Any, router: Router, name: str) -> None:
        self._model, self._router, self._name = weakref.ref(model), router, name

    def __reduce__(self) -> tuple[Any, ...]:
        return _Override, (self._model(), self._router, self._name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model()
        method = functools.partial(getattr(type(model), self._name), model)
        return _OVERRIDES[self._name](self._router, model, method, *args, **kwargs)

    def remove(self) -> None:
        if (model := self._model()) is not None:
            vars(model).pop(self._name, None)
            # A persistent manager has this scheme's keys in its cache, and makes no masks.
            model.destroy_cached_continuous_batching_manager()


def override_generation(model: Any, router: Router) -> list[Any]:
    """Give ``generate`` the smaller cache and a chunked prefill. Return handles with ``remove``."""
    handles = []
    for module in model.modules():
        for name in _OVERRIDES if isinstance(module, GenerationMixin) else ():
            handles.append(vars(module).setdefault(name, _Override(module, router, name)))
    return handles


def _prepare_cache(
    router: Router,
    _model: Any,
    method: Callable[..., Any],
    generation_config: Any,
    model_kwargs: dict[str, Any],
    generation_mode: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Replace the default cache. Assisted decoding keeps it, since it crops without a bound."""
    chosen = cache_in(model_kwargs) is not None or generation_config.cache_implementation
    assisted = generation_mode == "assisted_generation" or generation_config.is_assistant
    result = method(generation_config, model_kwargs, generation_mode, *args, **kwargs)
    for name in () if chosen or assisted or not router.keeps_keys else CACHE_NAMES:
        if type(model_kwargs.get(name)) is DynamicCache:
            model_kwargs[name] = streaming_cache(model_kwargs[name], router.specs)
    return result


def _prefill(
    _router: Router,
    model: Any,
    method: Callable[..., Any],
    input_ids: Tensor,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Feed all but the last chunk of a long prompt. ``generate`` goes on from the cache."""
    cache = cache_in(model_kwargs)
    given = {name: x for name, x in model_kwargs.items() if isinstance(x, Tensor)}
    is_plain_text = "position_ids" in given and all(
        name in ("position_ids", "attention_mask") and x.shape[-1] == input_ids.shape[1]
        for name, x in given.items()
    )
    wants_all = generation_config.output_attentions or generation_config.output_hidden_states
    chunked = is_plain_text and not (wants_all or generation_config.prefill_chunk_size)
    if isinstance(cache, StreamingCache) and chunked and not model_kwargs.get("mm_encoder_outputs"):
        chunk = PREFILL_CHUNK.get(input_ids.device.type, PREFILL_CHUNK_ELSEWHERE)
        for end in range(cache.get_seq_length() + chunk, input_ids.shape[1], chunk):
            part = model_kwargs | {name: x[..., :end] for name, x in given.items()}
            model(**model.prepare_inputs_for_generation(input_ids[:, :end], chunk, **part))
    return method(input_ids, generation_config, model_kwargs, *args, **kwargs)


def _update_model_kwargs(
    _router: Router, _model: Any, method: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Tell the cache that the next mask and positions are ``generate``'s own, and need no check."""
    model_kwargs = method(*args, **kwargs)
    cached = getattr(cache_in(model_kwargs), ATTRIBUTE, None)
    if cached is not None and isinstance(position_ids := model_kwargs.get("position_ids"), Tensor):
        cached.expect_step(position_ids)
    return model_kwargs


_OVERRIDES: dict[str, Callable[..., Any]] = {
    "_prepare_cache_for_generation": _prepare_cache,
    "_prefill": _prefill,
    "_update_model_kwargs_for_generation": _update_model_kwargs,
    "init_continuous_batching": init_continuous_batching,
}
