"""Keep a layer's keys under the rotations of its regions, so that a step rotates only its own."""

from torch import Tensor

from hf_posenc.attention.attend import RotatedKeys
from hf_posenc.attention.metadata import DecodeMetadata, HostMetadata
from hf_posenc.attention.spec import HeadRegion, LayerContext, LayerSpec
from hf_posenc.errors import InputError
from hf_posenc.patching.caches.buffer import Buffer
from hf_posenc.patching.caches.positions import CachedPositions


def for_whole_cache(
    cached: CachedPositions, k: Tensor, layer: LayerContext, metadata: HostMetadata
) -> RotatedKeys:
    """Update the second copy of the keys that this call or a compiled step after it needs."""
    if metadata.first_slot(k) or (cached.capacity and layer.spec.sliding_window):
        cached.rotated.pop(layer.index, None)
        return {}
    # Regions that end within this call are not worth keeping.
    least = int(metadata.layout.next_positions.min()) - (metadata.queries == 1)
    least, most = cached.covered or (least, metadata.most + 1)
    parts = [
        part
        for part in layer.spec.regions
        if part.region.key is not None and part.region.start < most and least < part.region.stop
    ]
    slots = {part.cache_id: (part, metadata.layout.slots) for part in parts}
    return _update(cached, k, None, layer, metadata, slots)


def for_streaming_cache(
    cached: CachedPositions, k: Tensor, v: Tensor, layer: LayerContext, metadata: HostMetadata
) -> RotatedKeys:
    """Add to the far keys and the attention sinks, which the cache's own layer will drop."""
    if k.requires_grad or v.requires_grad:
        raise InputError("A StreamingCache takes no gradients. Use a plain DynamicCache().")
    slots: dict[str, tuple[HeadRegion, int]] = {}
    for part in layer.spec.regions:
        if part.region.reaches_far_back:
            needed = metadata.slots_through(part.region.last_key.limit)
            slots[part.cache_id] = part, max(needed, slots.get(part.cache_id, (part, 0))[1])
    return _update(cached, k, v, layer, metadata, slots)


def _update(
    cached: CachedPositions,
    k: Tensor,
    v: Tensor | None,
    layer: LayerContext,
    metadata: HostMetadata,
    wanted: dict[str, tuple[HeadRegion, int]],
) -> RotatedKeys:
    """Make each copy hold so many slots, and drop the others."""
    old, first_slot = cached.rotated.get(layer.index, {}), metadata.first_slot(k)
    kept = cached.rotated[layer.index] = {
        name: old.get(name) or (Buffer(2), Buffer(2)) for name in wanted
    }
    for name, (part, slots) in wanted.items():
        keys, values = kept[name]
        if (at := min(keys.length, metadata.seen)) >= slots:
            continue
        if at < first_slot:
            raise InputError(
                "This StreamingCache has dropped keys that are needed now, for another scheme or "
                "a new document. Fill a new one, or use a plain DynamicCache()."
            )
        new = slice(None), part.heads, slice(at - first_slot, slots - first_slot)
        keys.write(metadata.rotate_keys(k[new], at, part, layer.spec), at, cached.capacity)
        if v is not None:
            values.write(v[new], at)
    return {name: (x.filled, None if v is None else y.filled) for name, (x, y) in kept.items()}


def for_compiled_step(
    cached: CachedPositions, k: Tensor, index: int, spec: LayerSpec, metadata: DecodeMetadata
) -> RotatedKeys:
    """Write the new key into the copies that the prefill prepared, in place."""
    prepared, found = cached.rotated.get(index, {}), {}
    slot = metadata.slot.to(k.device)
    for part in spec.regions:
        if part.cache_id in prepared and part.cache_id not in found:
            keys = prepared[part.cache_id][0].data
            new = metadata.rotate_keys(k[:, part.heads, slot], metadata.slot, part, spec)
            found[part.cache_id] = keys.index_copy_(2, slot, new.detach()), None
    return found
