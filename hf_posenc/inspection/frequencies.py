"""Draw each pair's wavelength against the window, and what a scheme divides it by."""

import math
from typing import Any

import torch

from hf_posenc.patching.api import describe, rotary_info_of
from hf_posenc.runs import plots
from hf_posenc.schemes.base import Scheme
from hf_posenc.schemes.remapped import REMAPPED
from hf_posenc.schemes.rope import Rope, RopeTable
from hf_posenc.schemes.static import Static
from hf_posenc.schemes.views import ByQuery


def _tables(scheme: Scheme | None, rope: Rope) -> dict[str, RopeTable]:
    if isinstance(scheme, Static):
        return {scheme.name: scheme.rope_table(rope)}
    if not isinstance(scheme, ByQuery) or scheme.kind == REMAPPED:
        return {}
    return {f"from position {v.start}": v.query.table for v in scheme._views(rope) if v.query}


def draw(model: Any) -> bytes | None:
    """Return a PNG for the scheme in force, if it rotates. A remapped one also shows distances."""
    scheme = describe(model)
    if scheme is not None and not scheme.keeps_rope:
        return None
    rope = rotary_info_of(model).with_window(scheme.original_length if scheme else None).rope
    remapped = isinstance(scheme, ByQuery) and scheme.kind == REMAPPED
    with plots.drawing(1, 2 + remapped, (3.8, 3.2)) as (figure, grid):
        waves, divisors = grid[0, :2]
        for name, table in ({"the model's own": rope.table} | _tables(scheme, rope)).items():
            waves.plot(math.tau / table.inv_freq, marker=".", label=name)
            divisors.plot(rope.table.inv_freq / table.inv_freq, marker=".")
        waves.axhline(rope.window, color="grey", linestyle="--", label="window")
        if scheme is not None:
            waves.axhline(scheme.target_length, color="grey", linestyle=":", label="target")
        waves.set(xlabel="pair", ylabel="wavelength in tokens")
        plots.plain_log_axis(waves)
        waves.legend()
        divisors.set(xlabel="pair", ylabel="divisor")
        if isinstance(scheme, ByQuery) and remapped:
            _distances(grid[0, 2], scheme, rope)
        figure.suptitle(
            "no scheme" if scheme is None else f"{scheme.name} to {scheme.target_length}"
        )
        return plots.png(figure)


def _distances(axes: Any, scheme: ByQuery, rope: Rope) -> None:
    """The distance at which the last query sees each key."""
    p = torch.tensor([scheme.target_length - 1])
    for view in (view for view in scheme._views(rope) if view.start <= p < view.stop):
        low, high = (int(end) for end in view.span(p))
        if high >= max(low, 0):
            j = torch.linspace(max(low, 0), high, 2000).long()
            query, key = (
                turn.place(x) if turn and turn.place else x
                for turn, x in ((view.query, p), (view.key, j))
            )
            axes.plot(p - j, query - key, color="C0")
    axes.axhline(rope.window, color="grey", linestyle="--")
    axes.set(xlabel="true distance from the last token", ylabel="distance that the model sees")
