"""One forward call's attention: every view is run tile by tile, under one softmax."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hf_posenc.attention import kernels
from hf_posenc.attention.layout import Layout
from hf_posenc.attention.rotation import difference, rotate
from hf_posenc.attention.tiles import Tile, cut
from hf_posenc.errors import InputError
from hf_posenc.schemes.encoding import Block, OnScores
from hf_posenc.schemes.rope import Pairing, RopeTable
from hf_posenc.schemes.views import Rotation, View

FUSED_ROWS = {"cpu": 256, "cuda": 1024}
PORTABLE_ROWS = 128

Plan = list[tuple[View, list[Tile]]]
TurnedKeys = dict[tuple[int, Rotation], Tensor]
"""A layer's keys under a rotation, kept from one decoding step to the next."""


@dataclass(frozen=True, eq=False)
class Wiring:
    """How one kind of layer attends. Its queries and keys arrive already turned by ``table``."""

    views: Sequence[View]
    table: RopeTable
    pairing: Pairing | None
    sliding_window: int | None
    query_gain: Callable[[Tensor], Tensor] | None = None
    encoding: OnScores | None = None


@dataclass(frozen=True, eq=False)
class Site:
    """One layer in one call, with the parameters of the encoding, if any."""

    wiring: Wiring
    layer: int
    scale: float
    softcap: float | None
    weights: Mapping[str, Tensor]


class Pass:
    """The attention of one call. Tiles and angles are worked out once, and serve all layers.

    ``turned`` holds the turned keys of the cached slots. If it is not None, ``self.turned``
    collects those of all slots for the next call.
    """

    def __init__(self, layout: Layout, turned: TurnedKeys | None = None) -> None:
        self.layout = layout
        self.turned: TurnedKeys = {}
        self._earlier = turned
        self._plans: dict[Any, Plan] = {}
        self._factors: dict[Any, tuple[Tensor, Tensor]] = {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, site: Site, dropout: float = 0.0) -> Tensor:
        """Attend from q ``[B, H, T, D]`` to k and v ``[B, Hkv, S, D]``, the last S slots."""
        q, k = q.to(v.dtype), k.to(v.dtype)
        inputs = (q, k, v, *site.weights.values())
        learning = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        plain = not (site.softcap or dropout or site.wiring.encoding) and q.shape[-1] == v.shape[-1]
        fuse = plain and not learning and kernels.fused_works(q.device, q.dtype, q.shape[-1])
        rows = FUSED_ROWS.get(q.device.type, PORTABLE_ROWS)
        # With one view no tiles are merged, so nothing needs the gradient of a logsumexp.
        alone = plain and learning and len(self._plan(site.wiring, PORTABLE_ROWS)) == 1
        plan = self._plan(site.wiring, rows if fuse or alone else PORTABLE_ROWS, squares=fuse)
        merged = _Merger(q, v, in_place=not learning)
        for tile, span, queries, keys in self._tiles(q, k, site, plan, learning=learning):
            parts = queries, keys, v[:, :, span], tile
            if fuse:
                result = kernels.fused(*parts, site.scale)
            elif alone and len(plan[0][1]) == 1:
                result = kernels.unmerged(*parts, site.scale)
            elif alone:
                result = checkpoint(kernels.unmerged, *parts, site.scale, use_reentrant=False)
            elif learning:
                scoring = self._scoring(site, tile)
                result = checkpoint(kernels.portable, *parts, scoring, dropout, use_reentrant=False)
            else:
                result = kernels.portable(*parts, self._scoring(site, tile), dropout)
            merged.add(tile.rows, *result)
        return merged.result()

    @torch.no_grad()
    def shares(self, q: Tensor, k: Tensor, site: Site) -> Tensor:
        """Return the attention weights ``[B, H, T, S]``. Ask this of few queries at a time."""
        found = q.new_full((*q.shape[:3], k.shape[2]), kernels.NOTHING, dtype=torch.float32)
        plan = self._plan(site.wiring, PORTABLE_ROWS)
        for tile, span, queries, keys in self._tiles(q, k.to(q), site, plan, learning=True):
            own, _ = kernels.scores(queries, keys, tile, self._scoring(site, tile))
            found[:, :, tile.rows, span] = found[:, :, tile.rows, span].maximum(own)
        return found.softmax(-1)

    def _tiles(
        self, q: Tensor, k: Tensor, site: Site, plan: Plan, *, learning: bool
    ) -> Iterator[tuple[Tile, slice, Tensor, Tensor]]:
        """Yield each tile, its span in ``k``, and its queries and keys as its view turns them."""
        wiring, offset = site.wiring, self.layout.slots - k.shape[2]
        if wiring.query_gain is not None:
            gain = wiring.query_gain(self.layout.query_positions).to(q.device)
            q = (q * gain[:, None, :, None]).to(q.dtype)
        keys: dict[Rotation | None, Tensor] = {None: k}
        for view, tiles in plan:
            first, last = tiles[0].rows.start, tiles[-1].rows.stop
            queries = self._turn(q[:, :, first:last], wiring, view.query, self.layout.seen + first)
            if view.key is not None and view.key not in keys:
                lasting = not learning and int(self.layout.positions[:, -1].max()) < view.stop
                ongoing = lasting or (not learning and q.shape[2] == 1)
                keys[view.key] = self._turn_keys(k, wiring, view.key, site.layer, keep=ongoing)
            for tile in tiles:
                if tile.keys.start < offset:
                    raise InputError(
                        "This sliding-window cache has dropped keys that are still in reach, "
                        "because padding lies between tokens. Pad on the left, or pass a plain "
                        "DynamicCache()."
                    )
                span = slice(tile.keys.start - offset, tile.keys.stop - offset)
                rows = slice(tile.rows.start - first, tile.rows.stop - first)
                yield tile, span, queries[:, :, rows], keys[view.key][:, :, span]

    def _scoring(self, site: Site, tile: Tile) -> kernels.Scoring:
        if (wiring := site.wiring).encoding is None:
            return kernels.Scoring(site.scale, site.softcap)
        positions = self.layout.unpadded_positions
        block = functools.partial(
            Block,
            p=positions[:, self.layout.seen :][:, tile.rows],
            j=positions[:, tile.keys],
            scale=site.scale,
            softcap=site.softcap,
            layer=site.layer,
            rotated=wiring.pairing and (2 * len(wiring.table.inv_freq), wiring.pairing),
            weights=site.weights,
        )
        return kernels.Scoring(site.scale, site.softcap, wiring.encoding, block)

    def _plan(self, wiring: Wiring, rows: int, *, squares: bool = False) -> Plan:
        if (wiring, rows, squares) not in self._plans:
            p = self.layout.query_positions
            least, most = int(p.min()), int(p.max())
            plan = []
            for view in wiring.views:
                if most >= view.start and least < view.stop:
                    low, high = self.layout.intervals(view, wiring.sliding_window)
                    if tiles := cut(low, high, self.layout.valid, rows, squares=squares):
                        plan.append((view, tiles))
            self._plans[wiring, rows, squares] = plan
        return self._plans[wiring, rows, squares]

    def _turn(self, x: Tensor, wiring: Wiring, rotation: Rotation | None, slot: int) -> Tensor:
        """Turn the tokens of ``x``, the first of which is in ``slot``."""
        if rotation is None or wiring.pairing is None:
            return x
        name = (rotation, slot, x.shape[2], x.device, x.dtype)
        if name not in self._factors:
            positions = self.layout.positions[:, slot : slot + x.shape[2]].to(x.device)
            cos, sin = difference(wiring.table, rotation, positions)
            self._factors[name] = cos.to(x.dtype), sin.to(x.dtype)
        return rotate(x, *self._factors[name], wiring.pairing)

    def _turn_keys(
        self, k: Tensor, wiring: Wiring, rotation: Rotation, layer: int, *, keep: bool
    ) -> Tensor:
        """Turn all keys, reusing those that the last call turned."""
        seen, offset = self.layout.seen, self.layout.slots - k.shape[2]
        earlier = (self._earlier or {}).pop((layer, rotation), None)
        if earlier is None or not keep or seen == offset:
            turned = self._turn(k, wiring, rotation, offset)
        else:
            new = self._turn(k[:, :, seen - offset :], wiring, rotation, seen)
            turned = torch.cat((earlier[:, :, offset - seen :], new), 2)
        if keep and self._earlier is not None:
            self.turned[layer, rotation] = turned
        return turned


class _Merger:
    """A softmax over many tiles, from each tile's own output and logsumexp."""

    def __init__(self, q: Tensor, v: Tensor, *, in_place: bool) -> None:
        self._q, self._v, self._in_place = q, v, in_place
        self._state: tuple[Tensor, Tensor] | None = None

    def add(self, rows: slice, out: Tensor, total: Tensor) -> None:
        if self._state is None and self._in_place and out.shape[2] == self._q.shape[2]:
            self._state = out, total
            return
        if self._state is None:
            self._state = self._blank(), total.new_full(self._q.shape[:3], kernels.NOTHING)
        outs, totals = self._state
        old, old_total = outs[:, :, rows], totals[:, :, rows]
        share = (total - old_total).sigmoid().unsqueeze(-1).to(outs.dtype)
        if self._in_place:
            old.lerp_(out.to(outs.dtype), share)
            torch.logaddexp(old_total, total, out=old_total)
        else:
            outs[:, :, rows] = old.clone().lerp(out.to(outs.dtype), share)
            totals[:, :, rows] = torch.logaddexp(old_total.clone(), total)

    def result(self) -> Tensor:
        return self._blank() if self._state is None else self._state[0]

    def _blank(self) -> Tensor:
        batch, heads, rows, _ = self._q.shape
        # Laid out as the caller will want it, with the heads inside the rows.
        return self._v.new_zeros(batch, rows, heads, self._v.shape[-1]).transpose(1, 2)
