"""Draw each pair's wavelength against the window, and what a scheme divides it by."""

import math
from typing import Any, cast

import torch

from hf_posenc.patching.api import describe, rotary_info_of
from hf_posenc.runs import plots
from hf_posenc.schemes.base import Scheme
from hf_posenc.schemes.regions import IDENTITY, AttentionRegion, RegionScheme
from hf_posenc.schemes.rope import Rope, RopeTable


def _regions(scheme: Scheme | None, rope: Rope, config: Any) -> list[AttentionRegion]:
    """Return the distinct regions of all layers, whichever heads use them."""
    if scheme is None or scheme.is_static:
        return []
    kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    layers = range(config.num_hidden_layers)
    found = [r for n in layers for r in cast(RegionScheme, scheme).regions(rope, n, kv_heads)]
    return list({(r.start, r.first_key, r.last_key): r for r in found}.values())


def _tables(
    scheme: Scheme | None, rope: Rope, regions: list[AttentionRegion]
) -> dict[str, RopeTable]:
    if scheme is not None and scheme.is_static:
        return {scheme.name: scheme.rope_table(rope)}
    tables = {f"from position {r.start}": r.query.table for r in regions if r.query}
    return {name: table for name, table in tables.items() if table is not rope.table}


def draw(model: Any) -> bytes | None:
    """Return a PNG for the scheme in force, if it rotates. A remapped one also shows distances."""
    scheme = describe(model)
    if scheme is not None and not scheme.keeps_rope:
        return None
    rope = rotary_info_of(model).with_window(scheme.original_length if scheme else None).rope
    regions = _regions(scheme, rope, model.config.get_text_config())
    remapped = any(region.query and region.query.position != IDENTITY for region in regions)
    tables = {"the model's own": rope.table} | _tables(scheme, rope, regions)
    with plots.drawing(1, 2 + remapped, (3.8, 3.2)) as (figure, grid):
        waves, divisors = grid[0, :2]
        for name, table in tables.items():
            waves.plot(math.tau / table.inv_freq, marker=".", label=name)
            divisors.plot(rope.table.inv_freq / table.inv_freq, marker=".")
        waves.axhline(rope.window, color="grey", linestyle="--", label="window")
        if scheme is not None:
            waves.axhline(scheme.target_length, color="grey", linestyle=":", label="target")
        waves.set(xlabel="pair", ylabel="wavelength in tokens")
        plots.plain_log_axis(waves)
        waves.legend()
        divisors.set(xlabel="pair", ylabel="divisor")
        if scheme is not None and remapped:
            _distances(grid[0, 2], regions, scheme.target_length, rope)
        figure.suptitle(
            "no scheme" if scheme is None else f"{scheme.name} to {scheme.target_length}"
        )
        return plots.png(figure)


def _distances(axes: Any, regions: list[AttentionRegion], target: int, rope: Rope) -> None:
    """The distance at which the last query sees each key."""
    p = torch.tensor([target - 1])
    for region in (region for region in regions if region.start <= p < region.stop):
        low, high = int(region.first_key(p)), int(region.last_key(p).minimum(p))
        if high >= max(low, 0):
            j = torch.linspace(max(low, 0), high, 2000).long()
            query, key = (
                rotation.position(x) if rotation else x
                for rotation, x in ((region.query, p), (region.key, j))
            )
            axes.plot(p - j, query - key, color="C0")
    axes.axhline(rope.window, color="grey", linestyle="--")
    axes.set(xlabel="true distance from the last token", ylabel="distance that the model sees")
