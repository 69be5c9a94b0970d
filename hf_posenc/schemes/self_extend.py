"""Self-Extend, and its form in which only the retrieval heads see far keys."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.lengths import LONGEST, parse_length
from hf_posenc.schemes.folding import Band, Folding, between, for_each_band
from hf_posenc.schemes.regions import NO_END, AttentionRegion, PositionMap, Rotation, Temperature
from hf_posenc.schemes.remapped import NearFar, far_region, inside_window, near_region
from hf_posenc.schemes.rope import Rope

ALL = "all"
SINK_TOKENS = 4
FARTHEST = 0.75
"""Far keys stay within this share of the window by default, as recall is worst at its edge."""
RetrievalHeads = str | float | Sequence[Sequence[int]]
"""``"all"``, a share of the key/value heads, or their ``(layer, head)`` pairs."""
Distances = tuple[float, float]
"""The nearest and the farthest distance at which far keys stand, as shares of the window."""


def head_choice(value: object, name: str) -> RetrievalHeads:
    """Check the option ``retrieval_heads``. Pairs are sorted, so equal choices compare equal."""
    if isinstance(value, str) and value.strip().lower() == ALL:
        return ALL
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        share = checks.number(value, name, at_most=1)
        return ALL if share == 1 else share
    pairs = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(pairs, list | tuple | set) or not all(map(_is_pair, pairs)):
        raise InputError(
            f"{name} must be 'all', a share above 0 and up to 1, or a list of (layer, head) pairs; "
            f"got {value!r}"
        )
    what = f"each layer and head in {name}"
    distinct = {
        (checks.whole(layer, what, at_least=0), checks.whole(head, what, at_least=0))
        for layer, head in pairs
    }
    return tuple(sorted(distinct))


def _is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


@dataclass(frozen=True, kw_only=True)
class SelfExtend(NearFar):
    """Self-Extend: far keys share positions in groups.

    Jin et al. 2024, arXiv:2401.01325. With W neighbours and groups of G, a far key stands at
    ``j // G`` and its query at ``p // G + W - W / G``.

    Far keys can be left to the retrieval heads (Wu et al. 2024, arXiv:2404.15574). The others are
    then streaming heads, as in DuoAttention (Xiao et al. 2024, arXiv:2410.10819): they see the
    attention sinks, and a local window that follows directly on those.

    Args:
        neighbors: W, by default half of the window.
        group_size: G, by default the smallest that keeps every distance up to the target within
            three quarters of the window.
        band_group_sizes: G for the queries up to 2, 4, 8 and so on times the window, in that order.
            ``group_size`` serves those further out. Smaller groups tell far keys apart better, so
            a long target then costs a shorter prompt nothing. By default there are none.
        band_far_distances: The distance at which the nearest far key stands, for the same bands.
            It takes the place of the first W above, which serves those further out. Below W, far
            keys share distances with near ones, which leaves room for smaller groups.
        retrieval_heads: The key/value heads that see far keys: ``"all"``, which is the default,
            a list of ``(layer, head)`` pairs, or a share, for which ``patch`` ranks the heads.
        streaming_start: The position of the first query with streaming heads, by default the
            window. Before it, every head sees far keys, with no temperature and no penalty.
        local_window: How many near keys the streaming heads see, by default half of the window.
        sink_tokens: How many first tokens every head sees, with no temperature. By default 4.
        far_temperature: The power in the far keys' temperature, ``(ln W / ln n) ** power`` for n
            far keys. By default 0, which leaves the temperature at 1.
        far_penalty: The far keys' logsumexp is lowered by this times ``ln(n / W)``. By default 0.
    """

    name = "self-extend"

    group_size: int | None = None
    retrieval_heads: RetrievalHeads | None = None
    local_window: int | None = None
    sink_tokens: int | None = None
    far_temperature: float | None = None
    far_penalty: float | None = None
    band_group_sizes: Sequence[int] | None = None
    band_far_distances: Sequence[int] | None = None
    streaming_start: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_option("group_size", checks.whole, at_most=LONGEST)
        self.check_option("band_group_sizes", for_each_band)
        self.check_option("band_far_distances", for_each_band)
        self.check_option("retrieval_heads", head_choice)
        self.check_option("local_window", parse_length)
        self.check_option("streaming_start", parse_length)
        self.check_option("sink_tokens", checks.whole, at_least=0)
        for option, most in (("far_temperature", 8), ("far_penalty", 2)):
            self.check_option(option, checks.number, at_least=0)
            value = getattr(self, option)
            if value is not None and value > most:
                raise InputError(f"{option} must be at most {most}; got {value:g}")

    @property
    def needs_probe(self) -> bool:
        return isinstance(self.retrieval_heads, float)

    @property
    def _streams(self) -> bool:
        """Whether some heads are streaming heads, which see no far keys."""
        return self.retrieval_heads not in (None, ALL)

    @property
    def _tempered(self) -> bool:
        """Whether the scores of far keys get a temperature or a penalty."""
        return bool(self.far_temperature or self.far_penalty)

    @property
    def given_options(self) -> dict[str, Any]:
        """The fields that have a value."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def with_heads(
        self, heads: RetrievalHeads, rope: Rope, distances: Distances, *, bands: bool = True
    ) -> "SelfExtend":
        """Return the resolved scheme with these retrieval heads, as the probe tries or chose them.

        Only ``Auto`` uses ``distances``, to place the far keys, and ``bands``, without which it
        gives all queries the same settings. Plain Self-Extend has its values by now.
        """
        return self.with_all_heads(rope) if heads == ALL else replace(self, retrieval_heads=heads)

    def with_all_heads(self, rope: Rope) -> "SelfExtend":
        """Return the resolved scheme in which every head sees far keys."""
        options = self.given_options
        options["retrieval_heads"] = ALL if self.retrieval_heads == ALL else None
        options["local_window"] = options["streaming_start"] = None
        return SelfExtend(**options).with_defaults(rope)

    def with_defaults(self, rope: Rope) -> "SelfExtend":
        scheme = super().with_defaults(rope)
        assert isinstance(scheme, SelfExtend)
        near = scheme._near
        for distance in self.band_far_distances or ():
            inside_window(distance, "band_far_distances", rope)
        scheme = replace(scheme, group_size=scheme._group_size_for(rope))
        scheme._bands(rope)  # This refuses group sizes that do not fit.
        for option in ("local_window", "streaming_start"):
            if getattr(self, option) and not self._streams:
                raise InputError(f"{option} is for streaming heads. Give retrieval_heads too.")
        if self.streaming_start and self.streaming_start < rope.window:
            raise InputError(f"streaming_start must be at least the window of {rope.window}")
        if self._tempered and near < 2:
            raise InputError("far_temperature and far_penalty need neighbors of at least 2")
        if not (self._streams or self._tempered or self.sink_tokens):
            # This is the paper's method, in which the first tokens are far keys like any other.
            return scheme
        local = inside_window(self.local_window or rope.window // 2, "local_window", rope)
        # A streaming head sees the sinks just beyond its local window, and both must fit.
        spare = rope.window - local if self._streams else rope.window
        sinks = min(SINK_TOKENS, spare) if self.sink_tokens is None else self.sink_tokens
        if sinks > spare:
            raise InputError(f"sink_tokens={sinks} is more than the {spare} left in the window")
        return replace(scheme, local_window=local if self._streams else None, sink_tokens=sinks)

    def folding(self, rope: Rope) -> Folding:
        """Return the bands of a scheme whose ``neighbors`` are set."""
        return Folding(rope.window, self.target_length, self._near, self.band_far_distances or ())

    def _bands(self, rope: Rope) -> list[Band]:
        return self.folding(rope).bands(self.band_group_sizes or (), self.group_size or 1)

    def _group_size_for(self, rope: Rope) -> int:
        """Return ``group_size`` or its default, if it folds all far keys into the window."""
        folding = self.folding(rope)
        nearest, farthest = folding.distance(-1), FARTHEST * rope.window
        if farthest <= nearest:
            farthest = (nearest + rope.window) / 2
        group = self.group_size or folding.smallest_group(-1, farthest)
        least = folding.smallest_group(-1, rope.window)
        if group < least:
            raise InputError(
                f"group_size={group} with neighbors={self._near} reaches "
                f"{(rope.window - nearest) * group + self._near} tokens, short of "
                f"max_length={self.target_length}. Use a group_size of at least {least}."
            )
        return group

    def check_layers(self, kv_heads: Mapping[int, int]) -> None:
        if not isinstance(self.retrieval_heads, tuple):
            return
        for layer, head in self.retrieval_heads:
            if head >= kv_heads.get(layer, 0):
                raise InputError(
                    f"retrieval_heads names head {head} of layer {layer}. The layers that see past "
                    f"the window are {sorted(kv_heads)}, with {max(kv_heads.values(), default=0)} "
                    "key/value heads each, counted from 0."
                )

    def regions(self, rope: Rope, layer: int, kv_heads: int) -> list[AttentionRegion]:
        retrieval = self._retrieval_heads_in(layer, kv_heads)
        streaming = tuple(head for head in range(kv_heads) if head not in retrieval)
        near, local = self._near, self.local_window or self._near
        streaming_start = self.streaming_start or rope.window

        regions = [AttentionRegion(stop=rope.window)]
        if self.streaming_start:
            plain = [near_region(rope, near), *self._far_regions(rope, tempered=False)]
            regions += between(plain, rope.window, streaming_start)

        if near == local:
            later = [near_region(rope, near)]
        else:
            later = [near_region(rope, near, retrieval), near_region(rope, local, streaming)]
        far_heads = retrieval if self._streams else None
        far = self._far_regions(rope, tempered=self._tempered)
        later += [replace(region, heads=far_heads) for region in far]
        if self.sink_tokens:
            # A streaming head's query stands where it would if its local window followed the sinks.
            after_sinks = PositionMap(scale=0, offset=self.sink_tokens + local - 1)
            later.append(
                AttentionRegion(
                    last_key=PositionMap(offset=-local, limit=self.sink_tokens - 1),
                    query=Rotation(rope.table, after_sinks),
                    heads=streaming,
                )
            )
        regions += between(later, streaming_start, NO_END)
        # A layer may have heads of one kind only.
        return [region for region in regions if region.heads != ()]

    def _retrieval_heads_in(self, layer: int, kv_heads: int) -> tuple[int, ...]:
        """Return the key/value heads of one layer that see far keys."""
        chosen = self.retrieval_heads
        assert not isinstance(chosen, float), "the heads are not ranked yet"
        if chosen is None or isinstance(chosen, str):
            return tuple(range(kv_heads))
        return tuple(head for own_layer, head in chosen if own_layer == layer)

    def _far_regions(self, rope: Rope, *, tempered: bool) -> list[AttentionRegion]:
        """Return the regions of the far keys in all bands. The sinks get no temperature."""
        near, sinks, regions = self._near, self.sink_tokens or 0, []
        power, penalty = self.far_temperature or 0, self.far_penalty or 0
        for band in self._bands(rope):
            query = PositionMap(group=band.group, offset=band.distance - near / band.group)
            far = far_region(rope, near, query, PositionMap(group=band.group))
            parts = [far]
            if tempered:
                temperature = Temperature(keys=near, power=power, penalty=penalty)
                after_sinks = PositionMap(scale=0, offset=sinks)
                parts = [replace(far, first_key=after_sinks, temperature=temperature)]
            if tempered and sinks:
                parts.append(replace(far, last_key=PositionMap(offset=-near, limit=sinks - 1)))
            regions += between(parts, band.start, band.stop)
        return regions
