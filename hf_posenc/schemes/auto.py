"""The default method. ``probing`` holds the probe that fits it to a model."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

from hf_posenc.schemes.base import CHOSEN_BY_AUTO
from hf_posenc.schemes.rope import Rope
from hf_posenc.schemes.self_extend import (
    ALL,
    FARTHEST,
    Distances,
    RetrievalHeads,
    SelfExtend,
)

LARGEST_MEASURED_FACTOR = 32
FAR_TEMPERATURE = 2.0
PLAIN_WINDOWS = 2
"""Up to so many windows, all heads see far keys, with no temperature and no penalty.

Either would take weight from far facts, and give it to the look-alikes among the near keys.
"""
SECOND_BAND_DISTANCE = 1 / 64
"""The share of the window at which far keys start, for the queries from 2 to 4 windows.

Facts are told apart better when they stand nearer, and in smaller groups. But near far keys raise
perplexity: in the first band, which has no temperature, and in later bands or a narrow range, where
too many would stand that near.
"""
FAR_PENALTY = 0.2
"""The usual ``far_penalty``. A higher one lowers perplexity, at the cost of recall."""
USUAL_DISTANCES = (1 / 4, 1 / 2)
"""The shares of the window between which far keys stand, unless the probe finds better ones."""
WIDE_DISTANCES = (1 / 4, 3 / 4)
"""The range that the probe prefers, if the model recalls well enough under it."""


@dataclass(frozen=True, kw_only=True)
class Auto(SelfExtend):
    """The default: Self-Extend in which only the model's retrieval heads see far keys.

    ``patch`` probes the model for those heads, and for the distances at which it recalls best.
    ``describe`` then returns the ``SelfExtend`` that was chosen. Any option of that class
    overrides the choice of it.

    Args:
        retrieval_heads: A share of the key/value heads, which the probe ranks. A list of
            ``(layer, head)`` pairs skips the probe, and so does ``"all"``, which is
            Self-Extend with a group size for each band.
    """

    name = "auto"

    @property
    def needs_probe(self) -> bool:
        if self.factor == 1:
            return False
        return self.retrieval_heads is None or super().needs_probe

    def with_defaults(self, rope: Rope) -> SelfExtend:
        if self.scaling_factor > LARGEST_MEASURED_FACTOR:
            warnings.warn(
                f"auto has been measured up to {LARGEST_MEASURED_FACTOR} times a model's window, "
                f"and this target is {self.scaling_factor:g} times. "
                "Check it with `hf-posenc eval`.",
                stacklevel=2,
            )
        if self.needs_probe:
            # This only checks the options, so that a bad one is refused before the slow probe.
            self.with_heads((), rope, USUAL_DISTANCES)
            return self
        if isinstance(self.retrieval_heads, tuple):
            return self.with_heads(self.retrieval_heads, rope, USUAL_DISTANCES)
        return self.with_all_heads(rope)

    def with_all_heads(self, rope: Rope) -> SelfExtend:
        scheme = super().with_all_heads(rope).with_note(CHOSEN_BY_AUTO)
        return self._with_groups(scheme, rope, FARTHEST * rope.window, bands=True)

    def with_heads(
        self, heads: RetrievalHeads, rope: Rope, distances: Distances, *, bands: bool = True
    ) -> SelfExtend:
        window = rope.window
        nearest, farthest = distances
        if self.neighbors:
            # The user's neighbors may reach past the probe's range, so that range does not apply.
            neighbors, farthest = self.neighbors, FARTHEST
        else:
            neighbors = max(round(nearest * window), min(2, window - 1))
        local_window = self.local_window or window * 3 // 4
        spare = max(window - local_window, 0)
        is_plain = bands and heads == ALL and self.scaling_factor <= PLAIN_WINDOWS
        # The temperature is a power of ln(neighbors), which is 0 for a single neighbor.
        tempered = neighbors > 1 and not is_plain
        # Keys that stand farther off draw less attention, so they need less of a penalty.
        penalty = FAR_PENALTY / 2 if distances == WIDE_DISTANCES else FAR_PENALTY
        defaults: dict[str, Any] = {
            "neighbors": neighbors,
            "local_window": local_window,
            "sink_tokens": min(window // 32, spare),
            "far_temperature": FAR_TEMPERATURE if tempered else 0,
            "far_penalty": penalty if tempered else 0,
        }
        if bands and self.scaling_factor > PLAIN_WINDOWS and not self._places_far_keys:
            if self.retrieval_heads is None:
                defaults["streaming_start"] = PLAIN_WINDOWS * window
            if distances == WIDE_DISTANCES:
                second = max(round(SECOND_BAND_DISTANCE * window), 1)
                defaults["band_far_distances"] = [neighbors, second]
        options: dict[str, Any] = defaults | self.given_options | {"retrieval_heads": heads}
        if heads == ALL:
            options["local_window"] = options["streaming_start"] = None
        scheme = SelfExtend(**options).with_note(CHOSEN_BY_AUTO).with_defaults(rope)
        return self._with_groups(scheme, rope, farthest * window, bands=bands)

    @property
    def _places_far_keys(self) -> bool:
        """Whether the user has given an option that says where far keys stand."""
        options = self.neighbors, self.group_size, self.band_group_sizes, self.band_far_distances
        return any(options)

    def _with_groups(
        self, scheme: SelfExtend, rope: Rope, farthest: float, *, bands: bool
    ) -> SelfExtend:
        """Give each band the smallest group that folds its far keys within ``farthest``.

        The sizes that the user has given stay, and a ``group_size`` serves every band.
        """
        folding = scheme.folding(rope)
        if self.group_size or farthest - max([folding.neighbors, *folding.distances]) < 1:
            return scheme
        *sizes, last = (folding.smallest_group(band, farthest) for band in range(len(folding.ends)))
        earlier = self.band_group_sizes or (sizes if bands else None)
        return replace(scheme, band_group_sizes=earlier, group_size=last)
