"""The default method. ``benchmarks/auto_rule.py`` holds the measurements behind its rule."""

import warnings
from dataclasses import dataclass

from hf_posenc.schemes.base import Scheme
from hf_posenc.schemes.rope import Rope
from hf_posenc.schemes.self_extend import SelfExtend

LARGEST_MEASURED_FACTOR = 8


@dataclass(frozen=True, kw_only=True)
class Auto(Scheme):
    """The default: Self-Extend, with its settings chosen from the window and the target.

    The nearest half of the window stays exact. Groups are the smallest that keep every distance
    within three quarters of it.
    """

    name = "auto"
    kind = SelfExtend.kind

    def with_defaults(self, rope: Rope) -> Scheme:
        if self.scaling_factor > LARGEST_MEASURED_FACTOR:
            warnings.warn(
                f"auto has been measured up to {LARGEST_MEASURED_FACTOR} times a model's window, "
                f"and this target is {self.scaling_factor:g} times. "
                "Check it with `hf-posenc eval`.",
                stacklevel=2,
            )
        choice = SelfExtend(
            factor=self.factor,
            max_length=self.max_length,
            original_length=self.original_length,
            origin=f"{self.origin}; chosen by auto",
        )
        return choice.with_defaults(rope)
