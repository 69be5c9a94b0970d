"""How Self-Extend folds far keys in each band: the queries up to 2, 4, 8 and so on windows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.lengths import LONGEST
from hf_posenc.schemes.regions import NO_END, AttentionRegion


class Band(NamedTuple):
    """Queries from ``start`` up to ``stop`` fold far keys by ``group``, from ``distance`` on."""

    start: int
    stop: int
    group: int
    distance: int


@dataclass(frozen=True)
class Folding:
    """The bands up to a target. The last one goes on past it.

    Args:
        window: The model's window.
        target: The target length.
        neighbors: How many near keys are not folded.
        distances: Where the nearest far key stands in the first bands. In later ones it stands at
            ``neighbors``.

    Raises:
        InputError: There are more distances than bands.
    """

    window: int
    target: int
    neighbors: int
    distances: Sequence[int] = ()

    def __post_init__(self) -> None:
        if len(self.distances) > len(self.ends):
            raise InputError(
                f"band_far_distances has {len(self.distances)} distances, and "
                f"max_length={self.target} has only {len(self.ends)} bands."
            )

    @property
    def ends(self) -> list[int]:
        """The length at which each band ends. The last is the target."""
        ends = (self.window * 2**k for k in range(1, LONGEST.bit_length()))
        return [*(end for end in ends if end < self.target), self.target]

    def distance(self, band: int) -> int:
        """Return where the nearest far key stands in a band. The last band is -1."""
        band %= len(self.ends)
        return self.distances[band] if band < len(self.distances) else self.neighbors

    def smallest_group(self, band: int, farthest: float) -> int:
        """Return the smallest group that folds a band's far keys within ``farthest``."""
        return math.ceil((self.ends[band] - self.neighbors) / (farthest - self.distance(band)))

    def bands(self, sizes: Sequence[int], last_size: int) -> list[Band]:
        """Return the bands that have settings of their own, and then one for all later queries.

        Raises:
            InputError: There are too many sizes, or one leaves far keys outside the window.
        """
        before_last = self.ends[:-1]
        if len(sizes) > len(before_last):
            raise InputError(
                f"band_group_sizes has {len(sizes)} sizes, and max_length={self.target} has "
                f"{len(before_last)} bands before its last, which takes group_size."
            )
        stops = [*before_last[: max(len(sizes), len(self.distances))], NO_END]
        found, start = [], self.window
        for band, stop in enumerate(stops):
            group = sizes[band] if band < len(sizes) else last_size
            least = self.smallest_group(band, self.window)
            if stop != NO_END and group < least:
                raise InputError(
                    f"In band_group_sizes, the band up to {stop} tokens needs a group size of "
                    f"at least {least}; got {group}"
                )
            found.append(Band(start, stop, group, self.distance(band)))
            start = stop
        return found


def for_each_band(value: object, name: str) -> tuple[int, ...] | None:
    """Check an option that has a number for each band. An empty list is the same as none."""
    if not isinstance(value, list | tuple):
        raise InputError(f"{name} must be a list of whole numbers, such as [4, 8]; got {value!r}")
    entries = tuple(checks.whole(entry, f"each of {name}", at_most=LONGEST) for entry in value)
    return entries or None


def between(regions: Iterable[AttentionRegion], start: int, stop: int) -> list[AttentionRegion]:
    """Return the parts of the regions that hold the queries from ``start`` up to ``stop``."""
    parts = (replace(x, start=max(x.start, start), stop=min(x.stop, stop)) for x in regions)
    return [part for part in parts if part.start < part.stop]
