"""Which keys the caches keep, and how large they are, against the regions taken key by key."""

import functools
import random

import pytest
import tiny
import torch

import hf_posenc
from hf_posenc.vllm_plugin import cache_plan
from hf_posenc.vllm_plugin.cache_plan import Head, Retention
from hf_posenc.vllm_plugin.saved_model import read_saved_model

TARGET = 4 * tiny.WINDOW


@functools.cache
def specs_of(method, family):
    return read_saved_model(tiny.extended(method, family).config, torch.device("cpu")).specs


def seen_keys(group, position):
    """The keys that a query sees, as docs/schemes.md defines them."""
    seen = set()
    for region in group.regions:
        if region.start <= position < region.stop:
            first = max(int(region.first_key(torch.tensor(position))), 0)
            last = min(int(region.last_key(torch.tensor(position))), position)
            seen |= set(range(first, last + 1))
    return {key for key in seen if position - key < (group.sliding_window or TARGET)}


@pytest.mark.parametrize(
    ("method", "family"),
    [
        ("sparse", "llama"),
        ("banded", "llama"),
        ("sparse", "gemma2"),
        ("dca", "llama"),
        ("dynamic-yarn", "gemma2"),
    ],
)
def test_a_block_is_unneeded_just_when_no_later_query_sees_it(method, family):
    for spec in specs_of(method, family).values():
        for group in spec.groups:
            retention, seen_later = Retention.of_group(group, TARGET), set()
            for position in reversed(range(TARGET)):
                seen_later |= seen_keys(group, position)
                for size in (1, 4):
                    unseen = set(range(position // size)) - {key // size for key in seen_later}
                    assert set(retention.unneeded_blocks(position, size)) == unseen


def random_retention(rng):
    start = rng.randint(8, 40)
    return Retention(start, sinks=rng.randint(0, 4), window=rng.randint(1, start - 4))


def test_the_reused_prefix_is_the_longest_whose_needed_blocks_are_cached():
    rng = random.Random(0)
    for _ in range(300):
        retention, size = random_retention(rng), rng.choice([1, 2, 4, 16])
        is_cached = [rng.random() < 0.9 for _ in range(rng.randint(0, 60))]
        usable = [0]
        for count in range(1, len(is_cached) + 1):
            position = count * size
            needed = range(position)
            if position >= retention.start:
                needed = [*range(retention.sinks), *needed[position - retention.window + 1 :]]
            if all(is_cached[key // size] for key in needed):
                usable.append(count)
        assert retention.reusable_blocks(is_cached, size) == max(usable)


def test_a_sequence_never_holds_more_blocks_than_it_is_admitted_with():
    rng = random.Random(0)
    for _ in range(100):
        retention, size, chunk = random_retention(rng), rng.choice([1, 4, 16]), rng.randint(1, 50)
        held = [
            -(-(position + chunk) // size) - len(retention.unneeded_blocks(position, size))
            for position in range(200)
        ]
        assert 0 <= retention.most_blocks(chunk, size) - max(held) <= 1


def random_workers(rng, share, layers, heads, ranks, sliding_layers=()):
    length = 2**17
    everything, streaming = Retention.everything(length), Retention(8192, 256, 6144)

    def head(layer, index):
        if layer in sliding_layers:
            return Head(layer, index, 0, Retention(1024, 0, 1024), 1024)
        retrieves = rng.random() < share
        return Head(layer, index, retrieves, everything if retrieves else streaming, length)

    return [[head(n, h) for n in range(layers) for h in range(heads)] for _ in range(ranks)]


def test_each_head_has_one_column_that_keeps_its_keys_and_the_whole_is_no_larger_than_stock():
    rng = random.Random(0)
    for _ in range(200):
        layers = rng.randint(1, 40)
        sliding = rng.sample(range(layers), rng.choice([0, rng.randrange(layers)]))
        shape = layers, rng.choice([1, 2, 3, 8]), rng.choice([1, 2, 4])
        workers = random_workers(rng, rng.choice([0, 0.1, 0.5, 1]), *shape, sliding)
        plan = cache_plan.plan_caches(workers)
        for heads in workers:
            columns = {
                (layer, head): (placement.group, placement.cache, column)
                for layer, placements in cache_plan.place_heads(heads, plan).items()
                for placement in placements
                for column, head in enumerate(placement.heads, placement.first_column)
            }
            taken = sorted(place[1:] for place in columns.values())
            assert taken == [divmod(n, plan.heads_per_cache) for n in range(len(heads))]
            assert len(heads) == plan.heads_per_cache * len(plan.retentions)
            for head in heads:
                group, cache, _ = columns[head.layer, head.index]
                kept = plan.retentions[cache]
                assert group == head.group
                assert kept.start >= head.retention.start and kept.sinks >= head.retention.sinks
                assert head.retention.window <= kept.window <= head.stock_keys
            assert plan.most_keys <= sum(head.stock_keys for head in heads)


@pytest.mark.parametrize(("ranks", "most"), [(1, 0.36), (2, 0.42), (8, 0.5)])
def test_a_quarter_of_the_heads_of_llama_3_8b_need_under_half_of_stocks_cache(ranks, most):
    workers = random_workers(random.Random(0), 0.25, 32, 8 // ranks, ranks)
    plan = cache_plan.plan_caches(workers)
    assert plan.most_keys <= most * sum(head.stock_keys for head in workers[0])
    assert len(plan.retentions) <= 16


@pytest.mark.parametrize(
    ("ranks", "retrieval_heads"),
    [(1, [[1]]), (2, [[], [0]]), (4, [[], [], [0], [0]])],
)
def test_ranks_split_the_heads_or_share_them(ranks, retrieval_heads):
    model = hf_posenc.patch(tiny.model(), "auto", factor=4, retrieval_heads=[(0, 1)])
    specs = read_saved_model(model.config, torch.device("cpu")).specs
    for rank, wanted in enumerate(retrieval_heads):
        heads = cache_plan.heads_of_rank(specs, rank, ranks, TARGET)
        assert len(heads) == 2 * max(2 // ranks, 1)
        assert [head.index for head in heads if head.retention.window == TARGET] == wanted
