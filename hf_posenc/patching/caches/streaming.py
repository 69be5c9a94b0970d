"""A cache in which streaming heads keep only the attention sinks and their local window.

Its layers hold the latest keys of all heads. The sinks, and the far keys of the retrieval heads,
are in its ``CachedPositions``, under the rotation at which they are read. No far key is held twice.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from hf_posenc.attention.layout import Layout
from hf_posenc.attention.spec import LayerSpec
from hf_posenc.errors import InputError
from hf_posenc.patching.caches import changes
from hf_posenc.patching.caches.positions import ATTRIBUTE, CachedPositions
from hf_posenc.schemes.regions import NO_END

CROP_MARGIN = 64
"""A cache can be cropped to so many tokens before the start of the last call."""
_PLAIN = "Pass a plain DynamicCache() instead, which keeps all keys."


class StreamingLayer(DynamicLayer):
    """A layer that has ``dropped`` so many first slots."""

    keys: Any
    values: Any

    def __init__(self) -> None:
        super().__init__()
        self.dropped, self.is_expected = 0, False

    def update(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_expected:
            raise InputError(f"A StreamingCache works only under the scheme that made it. {_PLAIN}")
        self.is_expected = False
        return super().update(*args, **kwargs)

    def get_seq_length(self) -> int:
        return self.dropped + int(super().get_seq_length())

    def drop_before(self, slot: int) -> None:
        """Drop the keys before a slot. Their memory is freed when the next ones are added."""
        if (extra := slot - self.dropped) > 0:
            self.keys, self.values = self.keys[:, :, extra:], self.values[:, :, extra:]
            self.dropped = slot

    def reset(self) -> None:
        StreamingLayer.__init__(self)


def streaming_cache(plain: Any, specs: Mapping[int, LayerSpec]) -> Any:
    """Return a smaller cache in place of an empty ``DynamicCache(config)``, if a scheme allows one.

    That takes a scheme which tells heads or far keys apart, and layers that share no keys.
    """
    regions = [part.region for spec in specs.values() for part in spec.regions]
    layers = dict(enumerate(plain.layers))
    shares_keys = not all(isinstance(layers.get(index), DynamicLayer) for index in specs)
    if shares_keys or not any(region.heads or region.temperature for region in regions):
        return plain

    def can_drop_keys(spec: LayerSpec) -> bool:
        own = (x.region for x in spec.regions if x.heads.start is None and x.region.key is None)
        return spec.sliding_window is None and all(region.most_keys < NO_END for region in own)

    chosen = {
        n: x for n, x in specs.items() if can_drop_keys(x) and type(layers[n]) is DynamicLayer
    }
    return StreamingCache(plain.layers, chosen) if chosen else plain


class StreamingCache(DynamicCache):
    """A ``DynamicCache`` that keeps far keys only for the heads that see them.

    It can be continued, copied, reordered and cropped a short way back, but not edited.

    Args:
        layers: The layers of the plain cache whose place it takes.
        specs: How the layers that are to drop keys attend, by their indices.
    """

    def __init__(self, layers: Sequence[Any], specs: Mapping[int, LayerSpec]) -> None:
        super().__init__()
        self.layers = [StreamingLayer() if n in specs else x for n, x in enumerate(layers)]
        self.layer_class_to_replicate = None
        parts = (part for spec in specs.values() for part in spec.regions)
        near = {part.span_id: part.region for part in parts if not part.region.reaches_far_back}
        self._near_regions = list(near.values())
        setattr(self, ATTRIBUTE, CachedPositions(has_only_copy=True))

    @property
    def _streaming(self) -> list[StreamingLayer]:
        return [layer for layer in self.layers if isinstance(layer, StreamingLayer)]

    @property
    def nbytes(self) -> int:
        """The memory that its keys and values take."""
        tensors = [x for layer in changes.filled_layers(self) for x in (layer.keys, layer.values)]
        tensors += [buffer.data for buffer in getattr(self, ATTRIBUTE).buffers()]
        return sum(x.untyped_storage().nbytes() for x in tensors)

    def _oldest_needed(self, layout: Layout, margin: int) -> int:
        """Return the first slot that a later query may see among the latest keys."""
        p, oldest = np.maximum(layout.next_positions - margin, 0), layout.slots - margin - 1
        for region in self._near_regions:
            slots = layout.slots_of(np.maximum(region.first_key(np.maximum(p, region.start)), 0))
            oldest = int(slots.min(initial=oldest, where=p < region.stop))
        return max(oldest, 0)

    def prepare_call(self, layout: Layout) -> None:
        """Drop the keys that no query after the cached ``layout`` will see."""
        oldest = self._oldest_needed(layout, CROP_MARGIN)
        for layer in self._streaming:
            layer.drop_before(oldest)
            layer.is_expected = True

    def _change(self, change: Callable[[], None], rows: Tensor | None, slots: int) -> None:
        """Change the layers, and all that is kept beside them in the same way."""
        cached: CachedPositions = getattr(self, ATTRIBUTE)
        if not cached.follows(self):
            raise InputError(f"This StreamingCache was changed from outside. {_PLAIN}")
        change()
        chosen = slice(None) if rows is None else rows.cpu().numpy()
        cached.layout = cached.layout.select(chosen, slots)
        for buffer in (cached.order, *cached.buffers()):
            buffer.length = min(buffer.length, slots)
            if rows is not None:
                buffer.select(rows)
        cached.snapshot = changes.snapshot(self)

    def _select(self, change: Callable[[], None], rows: Callable[[Tensor], Tensor]) -> None:
        if slots := changes.cached_length(self):
            order = getattr(self, ATTRIBUTE).order.data
            self._change(change, rows(torch.arange(len(order), device=order.device)), slots)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        own = super().reorder_cache
        self._select(lambda: own(beam_idx), lambda rows: beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        own = super().batch_select_indices
        self._select(lambda: own(indices), lambda rows: rows[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        own = super().batch_repeat_interleave
        self._select(lambda: own(repeats), lambda rows: rows.repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last ``-tokens_to_remove`` tokens, if the keys before them are still there."""
        layout, own = getattr(self, ATTRIBUTE).layout, super().crop
        if tokens_to_remove > 0:
            raise InputError("crop takes the number of tokens to remove, as a negative number")
        if (slots := layout.slots + tokens_to_remove) <= 0:
            self.reset()
            return
        dropped = max(layer.dropped for layer in self._streaming)
        if self._oldest_needed(layout.select(slice(None), slots), 0) < dropped:
            raise InputError(
                f"A StreamingCache cannot be cropped to {slots} of {layout.slots} tokens, as it "
                f"has dropped the keys that came before. {_PLAIN}"
            )
        self._change(lambda: own(tokens_to_remove), None, slots)

    def reset(self) -> None:
        super().reset()
        setattr(self, ATTRIBUTE, CachedPositions(has_only_copy=True))

    def __iter__(self) -> Iterator[Any]:
        raise InputError(f"A StreamingCache does not hold all keys of its layers. {_PLAIN}")
