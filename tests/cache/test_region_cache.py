"""Our cache layers. The oracle is a pass with no cache, which other tests hold to float64."""

import copy
import pickle
import random

import pytest
import tiny
import torch
from cached import IDS, KINDS, MASK, filled, step, whole
from tiny import CACHE, extended, gap, logits, tokens
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import CompileConfig, DynamicCache

import hf_posenc
from hf_posenc.attention import rotation
from hf_posenc.cache import calls, layers, prefill
from hf_posenc.cache import tokens as cached_tokens
from hf_posenc.cache.region_cache import RegionCache

NO_PADDING = torch.ones_like(MASK)


@pytest.fixture(autouse=True)
def small_rings(monkeypatch):
    """A hundred tokens then go round the rings, and resize them, as long texts do."""
    monkeypatch.setattr(cached_tokens, "CROP_MARGIN", 5)
    monkeypatch.setattr(layers, "SPARE_SLOTS", 3)
    monkeypatch.setitem(prefill.CHUNK, "cpu", 16)


def generated(model, length, new=6, **keywords):
    keywords = {"input_ids": IDS[:, :length], "attention_mask": MASK[:, :length]} | keywords
    return model.generate(**keywords, max_new_tokens=new, return_dict_in_generate=True)


@torch.no_grad()
def default_cache(model, length, mask=MASK):
    return model(IDS[:, :length], attention_mask=mask[:, :length])[CACHE]


def test_generate_keeps_far_keys_once_for_retrieval_heads_alone_and_prefills_in_chunks():
    model, sizes = tiny.model(max_position_embeddings=256, num_key_value_heads=4), []
    hf_posenc.patch(model, factor=8, retrieval_heads=[(1, 2)], neighbors=32, local_window=32)
    model.model.embed_tokens.register_forward_pre_hook(lambda _, x: sizes.append(x[0].shape[1]))
    cache = model.generate(tokens(2000), max_new_tokens=2, return_dict_in_generate=True)[CACHE]
    assert max(sizes) == 16
    assert cache.get_seq_length() == 2001
    slots = cache.nbytes / (2 * 16 * 4)
    assert 2001 + 7 * (32 + 8) <= slots < 1.02 * 2001 + 7 * 64
    assert "far keys only for the heads that see them" in hf_posenc.describe(model).execution


@pytest.mark.parametrize("seed", range(24))
def test_it_gives_the_logits_of_no_cache_whatever_is_done_to_it(seed):
    rng = random.Random(seed)
    family = rng.choice(["llama", "gpt_neox", "smollm3", "gemma3_text", "cohere"])
    model = extended(
        rng.choice(["sparse", "sparse", "banded", "auto", "dca", "dynamic-yarn"]), family
    )
    mask, at = rng.choice([(MASK, rng.randint(43, 60)), (NO_PADDING, rng.randint(5, 40))])
    cache, rows = generated(model, at, 1, attention_mask=mask[:, :at])[CACHE], torch.arange(3)
    expected = logits(model, IDS, attention_mask=mask, use_cache=False)
    while at < 105:
        end = at + rng.choice([1, 1, 1, 4, 14])
        with rng.choice([torch.no_grad, torch.inference_mode])():
            found = logits(model, IDS[rows, at:end], cache, attention_mask=mask[rows, :end])
        assert gap(found, expected[rows, at:end]) < 1e-3
        back, at, action = min(rng.randint(0, end - at + 2), 3), end, rng.randrange(6)
        if action == 0 and at - back > 43:
            cache.crop(-back)
            at -= back
        elif action == 1:
            cache.reorder_cache(order := torch.tensor(rng.choices(range(len(rows)), k=len(rows))))
            rows = rows[order]
        elif action == 2:
            cache = rng.choice([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])(cache)
        elif action == 3:
            cache.batch_repeat_interleave(2)
            cache.batch_select_indices(chosen := torch.tensor([0, 2 * len(rows) - 1]))
            rows = rows.repeat_interleave(2)[chosen]
    assert len(cache.own_layers) == 2


@pytest.mark.parametrize("method", ["auto", "dynamic-yarn"])
@pytest.mark.parametrize("edge", [32, 64])
def test_cropping_back_across_an_edge_is_exact_and_does_not_drift_in_bfloat16(method, edge):
    def rounds(model, count):
        cache, found = generated(model, edge - 2, 1, attention_mask=None)[CACHE], []
        for _ in range(count):
            steps = [step(model, cache, at, mask=NO_PADDING) for at in range(edge - 2, edge + 2)]
            found.append(torch.cat(steps, 1))
            cache.crop(-4)
        return found

    expected = logits(extended(method), IDS, use_cache=False)[:, edge - 2 : edge + 2]
    assert max(gap(found, expected) for found in rounds(extended(method), 2)) < 1e-3
    first, second, *_, last = rounds(extended(method).bfloat16(), 8)
    assert last.equal(second)
    assert (last - expected).abs().mean() < 1.5 * (first - expected).abs().mean()


@pytest.mark.parametrize("method", KINDS)
def test_a_decoding_step_rotates_one_key_and_reads_no_mask(method, monkeypatch):
    model, rotated, reads = extended(method), [], []
    rotate, read = rotation._rotate, calls.Inputs.on_host
    monkeypatch.setattr(
        rotation, "_rotate", lambda x, *a: rotated.append(x.shape[2]) or rotate(x, *a)
    )
    monkeypatch.setattr(calls.Inputs, "on_host", lambda *a: reads.append(None) or read(*a))
    marks = []
    note = [lambda _, scores: marks.append((len(rotated), len(reads))) or scores]
    generated(model, 107, 10, attention_mask=None, logits_processor=note)
    assert set(rotated[marks[1][0] :]) == {1}
    assert len(reads) == marks[0][1]


def test_a_step_takes_the_same_operators_whichever_heads_retrieve():
    class Operators(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += not function.is_view
            return function(*args, **kwargs or {})

    def operators(heads):
        model = tiny.model(num_key_value_heads=4)
        hf_posenc.patch(model, factor=4, retrieval_heads=[(n, h) for n in (0, 1) for h in heads])
        cache = generated(model, 70, 3, attention_mask=None)[CACHE]
        with Operators() as seen:
            step(model, cache, 72, mask=NO_PADDING)
        return seen.count

    assert operators((0, 1)) == operators((0, 2))


def test_a_padded_conversation_goes_on_from_the_returned_cache():
    model = extended("sparse")
    first, turn = generated(model, 60), torch.ones(3, 40, dtype=torch.long)
    turn[1, :25] = 0
    mask = torch.cat((MASK[:, :66], turn), 1)
    inputs = {"input_ids": torch.cat((first.sequences, IDS[:, :40]), 1), "attention_mask": mask}
    found = generated(model, 0, **inputs, **{CACHE: first[CACHE]})
    assert found.sequences.equal(generated(model, 0, **inputs, use_cache=False).sequences)


def test_attention_weights_are_those_that_weigh_the_values():
    model, outputs = extended("sparse"), []
    attention = model.model.layers[0].self_attn
    small, plain = generated(model, 100, new=1)[CACHE], filled(model, 100)
    attention.o_proj.register_forward_pre_hook(lambda _, x: outputs.append(x[0]))
    for cache in (plain, small):
        with torch.no_grad():
            inputs = {"attention_mask": MASK[:, :103], CACHE: cache, "output_attentions": True}
            weights = model(IDS[:, 100:103], **inputs).attentions[0]
        weighted = weights @ plain.layers[0].values.repeat_interleave(2, 1)
        assert gap(weighted.transpose(1, 2).flatten(2), outputs[-1]) < 1e-4


def test_what_needs_dropped_keys_is_refused_and_changes_nothing():
    model = extended("sparse")
    cache = generated(model, 100, new=1)[CACHE]
    refused = [
        lambda: cache.crop(-40),
        lambda: list(cache),
        lambda: cache.layers[1].values.mul_(2),
        lambda: step(tiny.model(), cache, 100),
        lambda: step(extended("dca"), cache, 100),
        lambda: step(model, cache, 100, position_ids=torch.tensor([[110]])),
        lambda: model(IDS[:, 100:101], **{CACHE: cache}),
    ]
    for attempt in refused:
        with pytest.raises(ValueError, match="dropped"):
            attempt()
    assert gap(step(model, cache, 100), whole(model, 100)) < 1e-3


def test_a_call_that_fails_half_way_is_not_continued():
    model = extended("sparse")
    cache = generated(model, 60, new=1)[CACHE]
    with (
        model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        step(model, cache, 60)
    with pytest.raises(ValueError, match="hold different tokens"):
        step(model, cache, 60)


@pytest.mark.parametrize("method", KINDS)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_cache_of_a_forward_call_turns_plain_where_a_caller_needs_that(method, family):
    model = extended(method, family)
    ours, plain = default_cache(model, 80), filled(model, 80, DynamicCache(config=model.config))
    assert isinstance(ours, RegionCache)
    for cache in (ours, plain):
        step(model, cache, 80)
    hiding = MASK.index_fill(1, torch.arange(45, 60), 0)
    uses = [
        lambda cache: step(model, cache, 81, mask=hiding),
        lambda cache: step(model, cache, 81, position_ids=torch.tensor([[110]])),
        lambda cache: step(extended("rerope", family), cache, 81),
        lambda cache: model(IDS[:, 81:82], **{CACHE: cache}).logits.detach(),
        lambda cache: cache.layers[1].keys[0],
        lambda cache: (cache.layers[1].keys.mul_(-2), step(model, cache, 81))[1],
    ]
    for use in uses:
        assert gap(use(copy.deepcopy(ours)), use(copy.deepcopy(plain))) < 1e-3


def test_the_cache_of_a_forward_call_can_be_cropped_to_any_length():
    model = extended("sparse")
    cache = default_cache(model, 110)
    step(model, cache, 110)
    cache.crop(-61)
    assert gap(step(model, cache, 50), whole(model, 50)) < 1e-3


def test_generate_honours_skipped_positions():
    model, positions = extended("sparse"), torch.tensor([[*range(70), *range(90, 100)]])
    given = {"attention_mask": None, "position_ids": positions, "output_logits": True}
    found = generated(model, 80, 2, **given)
    positions = torch.cat((positions, torch.tensor([[100]])), 1)
    expected = logits(model, found.sequences[:, :-1], position_ids=positions, use_cache=False)
    assert gap(torch.stack(found.logits, 1), expected[:, -2:]) < 1e-3


def test_offloading_moves_all_keys_and_brings_them_back():
    model = extended("sparse")
    cache = generated(model, 60, new=1)[CACHE]
    for layer in cache.layers:
        layer.offload()
        layer.prefetch()
    assert gap(step(model, cache, 60), whole(model, 60)) < 1e-3


@pytest.mark.parametrize(("method", "family"), [("sparse", "gemma2"), ("dynamic-yarn", "phi3")])
def test_the_kernel_decodes_a_padded_batch_once_for_each_layer(method, family, kernel_on_cpu):
    model = extended(method, family)
    assert hf_posenc.describe(model).execution.endswith("decoding takes the Triton kernel")
    found = generated(model, 72, 3, output_logits=True)
    mask = torch.cat((MASK[:, :72], NO_PADDING[:, :2]), 1)
    expected = logits(model, found.sequences[:, :-1], attention_mask=mask, use_cache=False)
    assert gap(torch.stack(found.logits, 1), expected[:, -3:]) < 1e-3
    assert len(kernel_on_cpu) == 2 * 2


@pytest.mark.slow
@pytest.mark.parametrize("start", [None, 64])
def test_a_static_cache_decodes_as_one_graph_across_the_window_and_a_band(start, kernel_on_cpu):
    torch._dynamo.reset()
    model, graphs = tiny.model(num_hidden_layers=1), []
    hf_posenc.patch(model, factor=4, retrieval_heads=[(0, 1)], streaming_start=start)
    backend = torch._dynamo.lookup_backend("aot_eager")
    config = CompileConfig(
        fullgraph=True, mode=None, backend=lambda *x: graphs.append(x) or backend(*x)
    )
    config._compile_all_devices = True
    mask = (torch.arange(62) >= torch.tensor([[0], [32]])).long()
    given = {"input_ids": IDS[:2, :62], "attention_mask": mask, "output_logits": True}
    found = generated(model, 0, 7, **given, cache_implementation="static", compile_config=config)
    cache, mask = found[CACHE], torch.cat((mask, NO_PADDING[:2, :6]), 1)
    assert (len(graphs), len(cache.own_layers)) == (1, 1)
    expected = logits(model, found.sequences[:, :-1], attention_mask=mask, use_cache=False)
    assert gap(torch.stack(found.logits, 1), expected[:, -7:]) < 1e-3
    cache.crop(-3)
    again = logits(model, found.sequences[:, -4:-1], cache, attention_mask=mask)
    assert gap(again, expected[:, -3:]) < 1e-3
