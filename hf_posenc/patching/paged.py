"""Run a patched model under the continuous batching of transformers, on its paged cache.

The cache holds the keys as the model rotated them, so shared prefixes, forks and offloading work
as they do without us. It only writes them: the attention gathers those that its regions need.
"""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from packaging.version import Version
from torch import Tensor
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching import cache as paged_cache

from hf_posenc.attention.metadata import AttentionMetadata
from hf_posenc.attention.packed import PackedSequences
from hf_posenc.attention.spec import LayerContext
from hf_posenc.errors import InputError
from hf_posenc.patching.modes import attention_implementation

FIRST_VERSION = "5.27"
PAGED_CACHES = tuple(
    getattr(paged_cache, name)
    for name in ("PagedAttentionCache", "HookedDummyCache")
    if hasattr(paged_cache, name)
)
"""The paged cache, and the stand-in with which transformers learns the shapes of the keys."""
_FIXED_SHAPES = (
    "use_cuda_graph",
    "q_padding_interval_size",
    "kv_padding_interval_size",
    "varlen_compile_config",
    "decode_compile_config",
    "default_compile_level",
)
_ROUTER, _CHECKED = "_hf_posenc_router", "_hf_posenc_checked_layers"


def check_version(what: str) -> None:
    """Refuse a release of transformers whose continuous batching is built another way."""
    if Version(transformers.__version__).release < Version(FIRST_VERSION).release:
        raise InputError(
            f"{what} needs transformers {FIRST_VERSION} or later, and this is "
            f"{transformers.__version__}: pip install 'transformers>={FIRST_VERSION}'"
        )


def init_continuous_batching(
    router: Any,
    model: Any,
    method: Callable[..., Any],
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    workload_hints: Any = None,
) -> Any:
    """Make the manager behind ``generate_batch``, which then keeps our attention and no mask."""
    check_version(f"Continuous batching under {router.scheme.name}")
    older_place = generation_config or model.generation_config
    given = continuous_batching_config or getattr(older_place, "continuous_batching_config", None)
    config = copy.copy(given or ContinuousBatchingConfig())
    if asked := [name for name in _FIXED_SHAPES if np.any(getattr(config, name))]:
        raise InputError(
            f"Continuous batching under {router.scheme.name} runs without CUDA graphs and "
            f"compilation. Leave out {asked[0]}, or use a static method such as yarn."
        )
    config.auto_switch_to_flash, config.use_cuda_graph = False, False
    kept = getattr(model, "_cached_continuous_batching_manager", None)
    if kept is not None and getattr(kept, _ROUTER, lambda: None)() is not router:
        model.destroy_cached_continuous_batching_manager()
    # The manager takes only names that it knows. It decides on masks later, under our own name.
    with attention_implementation(model.config, "sdpa"):
        manager = method(generation_config, config, workload_hints)
    setattr(manager, _ROUTER, weakref.ref(router))
    return manager


class PagedBatch(AttentionMetadata):
    """One forward call of continuous batching.

    Args:
        cache: One of ``PAGED_CACHES``.
        kwargs: The decoder's keywords. Their ``read_index`` is replaced, so that the cache does
            not copy out what the attention reads in place.
    """

    def __init__(self, cache: Any, kwargs: dict[str, Any]) -> None:
        position_ids = kwargs["position_ids"].long()
        super().__init__(position_ids + 1, position_ids)
        self._cache, self._writes = cache, kwargs.get("write_index", ())
        self._sequences: dict[str | None, PackedSequences] = {}
        self._in_place: set[str] = set()
        positions = position_ids[0].cpu().numpy()
        self.most = int(positions.max())
        if "cu_seq_lens_q" not in kwargs:
            whole, slots = np.array([0, len(positions)]), torch.arange(len(positions))
            slots = slots.to(position_ids.device)
            self._sequences[None] = PackedSequences(whole, whole, whole[1:], slots)
            return
        queries = kwargs["cu_seq_lens_q"].long().cpu().numpy()
        keys = {kind: x.long().cpu().numpy() for kind, x in kwargs["cu_seq_lens_k"].items()}
        # In the made-up requests that size the cache, positions wrap around.
        lengths = np.max([positions[queries[1:] - 1] + 1, *map(np.diff, keys.values())], axis=0)
        reads = kwargs["read_index"] = list(kwargs["read_index"])
        for kind, allocator in cache.cache_allocators.items():
            slots = reads[allocator.index]
            if allocator.supports_block_table and len(slots):
                reads[allocator.index] = slots[:0]
                self._in_place.add(kind)
            else:
                slots = torch.arange(int(keys[kind][-1]), device=slots.device)
            self._sequences[kind] = PackedSequences(queries, keys[kind], lengths, slots)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: LayerContext) -> Tensor:
        """Return a layer's output, ``[1, H, T, Dv]``, given what the cache returned to it."""
        if None in self._sequences:
            return self._sequences[None].attend(q, k, v, layer)
        allocator = self._cache.layer_to_allocator[layer.index]
        if allocator.layer_type in self._in_place:
            pages = allocator.get_cache_for_block_table(layer.index)
            stored = [x.flatten(0, 1).transpose(0, 1)[None] for x in pages]
            self._check_stored(layer.index, self._writes[allocator.index], stored, (k, v))
            k, v = stored
        return self._sequences[allocator.layer_type].attend(q, k, v, layer)

    def _check_stored(
        self, index: int, slots: Tensor, stored: list[Tensor], given: tuple[Tensor, Tensor]
    ) -> None:
        """Make sure, once for each layer, that it attends to the very keys that it caches."""
        checked = vars(self._cache).setdefault(_CHECKED, set())
        for whole, new in () if index in checked else zip(stored, given, strict=True):
            written = whole[:, :, slots]
            if written.shape != new.shape or not written.allclose(new, equal_nan=True):
                raise InputError(
                    "This model changes its keys or values after caching them, so only the static "
                    "methods, such as yarn, run under continuous batching. Use generate."
                )
        checked.add(index)
