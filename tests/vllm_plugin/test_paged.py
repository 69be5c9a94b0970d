"""Paged attention as vLLM drives it, with a small scheduler in vLLM's place.

The CUDA path is taken here too, with the kernel under Triton's interpreter. A CUDA graph is stood
in for by running each decoding step on the very objects that the first one got.
"""

import os
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tiny
import torch
from transformers import AttentionInterface

from hf_posenc.attention.kernels import decoding
from hf_posenc.attention.spec import LayerContext
from hf_posenc.vllm_plugin import cache_plan, paged
from hf_posenc.vllm_plugin.saved_model import read_saved_model

CPU, PAGE, TARGET, ROWS, BLOCKS = torch.device("cpu"), 4, 4 * tiny.WINDOW, 3, 200


class Engine:
    """Runs the stock layers of a tiny model over caches whose free blocks hold NaN."""

    def __init__(self, patched, family, heads_per_cache):
        saved = read_saved_model(patched.config, CPU)
        heads = cache_plan.heads_of_rank(saved.specs, 0, 1, TARGET)
        self.plan = cache_plan._cut([cache_plan._lined_up(heads)], heads_per_cache)
        self.placements = cache_plan.place_heads(heads, self.plan)
        self.specs = {n: paged.placed_spec(saved.specs[n], self.placements[n]) for n in saved.specs}
        count = len(self.plan.retentions)
        # As in vLLM, all caches draw their blocks from the same memory.
        self.caches = [torch.full((BLOCKS, heads_per_cache, PAGE, 32), torch.nan)] * count
        self.free = random.Random(0).sample(range(1, BLOCKS), BLOCKS - 1)
        self.tables = torch.zeros(count, ROWS, TARGET // PAGE, dtype=torch.int32)
        self.lengths = torch.zeros(ROWS, dtype=torch.int32)
        self.buffers = [paged.StepBuffers(PAGE, ROWS, 99, CPU) for _ in self.caches]
        self.held = [[{} for _ in range(ROWS)] for _ in self.caches]
        self.computed, self.captured = [0] * ROWS, None
        AttentionInterface.register("paged_in_test", self._attend)
        self.model = tiny.model(family, attention="paged_in_test")

    def _attend(self, module, q, k, v, mask, scaling, softcap=None, **_):
        index = module.layer_idx
        layer = LayerContext(self.specs[index], index, scaling, softcap)
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        out = paged.write_and_attend(
            q, k, v, layer, self.placements[index], self.caches, self.steps
        )
        return out[None], None

    def _slots(self, cache, row, positions):
        """Free what the cache no longer keeps, and return the slots of some new positions."""
        held = self.held[cache][row]
        for n in self.plan.retentions[cache].unneeded_blocks(positions[0], PAGE):
            if n in held:
                self.caches[cache][held[n]] = torch.nan
                self.free.append(held.pop(n))
        for n in {position // PAGE for position in positions} - held.keys():
            self.tables[cache, row, n] = held[n] = self.free.pop(0)
        return [held[position // PAGE] * PAGE + position % PAGE for position in positions]

    def run(self, ids, counts, as_graph=False):
        """Compute ``counts[row]`` more tokens of each row of ``ids``, and return their logits."""
        spans = [range(done, done + n) for done, n in zip(self.computed, counts, strict=False)]
        padding = ROWS - len(counts) if as_graph else 0
        self.computed[: len(spans)] = [span.stop for span in spans]
        self.lengths[:] = torch.tensor(self.computed[: len(spans)] + [0] * (ROWS - len(spans)))
        rows, self.steps = len(counts) + padding, []
        for cache, buffers in enumerate(self.buffers):
            slots = [x for row, span in enumerate(spans) for x in self._slots(cache, row, span)]
            batch = SimpleNamespace(
                block_table_tensor=self.tables[cache, :rows],
                slot_mapping=torch.tensor(slots + [-1] * padding),
                num_actual_tokens=sum(counts) + padding,
                num_reqs=rows,
                max_query_len=max(counts),
                seq_lens=self.lengths[:rows],
            )
            if not as_graph:
                batch.seq_lens_cpu_upper_bound = self.lengths[:rows].clone()
                batch.query_start_loc_cpu = torch.tensor([0, *counts]).cumsum(0)
            self.steps.append(buffers.step(batch))
        if as_graph:
            self.steps = self.captured = self.captured or self.steps
        tokens = [int(ids[row, n]) for row, span in enumerate(spans) for n in span] + [0] * padding
        positions = torch.tensor([[n for span in spans for n in span] + [0] * padding])
        logits = tiny.logits(self.model, torch.tensor([tokens]), position_ids=positions)
        return spans, logits[0, : sum(counts)]


def assert_like_the_patched_model(method, family, heads_per_cache, calls):
    patched, ids = tiny.extended(method, family), tiny.tokens(TARGET, ROWS)
    wanted, engine = tiny.logits(patched, ids), Engine(patched, family, heads_per_cache)
    for call in calls:
        spans, found = engine.run(ids, *call)
        own = torch.cat([wanted[row, span.start : span.stop] for row, span in enumerate(spans)])
        assert tiny.gap(found, own) < 1e-3


@pytest.mark.parametrize(
    ("method", "family", "heads_per_cache"),
    [
        ("sparse", "llama", 2),
        ("banded", "llama", 2),
        ("sparse", "gemma2", 1),
        ("dynamic-yarn", "phi3", 1),
    ],
)
def test_chunks_and_steps_of_mixed_lengths(method, family, heads_per_cache):
    rng = random.Random(0)
    calls = [([rng.choice([1, 1, 7, 14]) for _ in range(ROWS)],) for _ in range(9)]
    assert_like_the_patched_model(method, family, heads_per_cache, [([2, 1],), *calls, ([1, 1],)])


def run_the_cuda_path():
    decoding.why_unavailable = lambda device: None
    decoding.MOST_SPLITS = 2  # The interpreter runs the splits one after another.
    # The first row crosses the window's edge after the capture, and the third row comes and goes.
    calls = [([31, 60],), ([1, 1], True), ([1, 1, 1], True), ([1, 9, 1],), ([1], True)]
    assert_like_the_patched_model("sparse", "llama", 2, calls)


@pytest.mark.slow
def test_a_captured_decoding_step_serves_later_batches():
    pytest.importorskip("triton")
    # Triton reads this variable as it is imported.
    variables = {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    code = "import test_paged; test_paged.run_the_cuda_path()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | variables, check=True)
