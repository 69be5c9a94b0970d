"""The probe of ``auto``, on a model whose retrieval head is known and on random ones."""

import random

import induction
import numpy as np
import peft
import pytest
import tiny
import torch
from tiny import gap, logits
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_posenc
from hf_posenc import describe, patch
from hf_posenc.patching.api import rotary_info_of
from hf_posenc.probing import fitting, recall
from hf_posenc.probing.haystack import PROSE_TOKENS, VALUE_TOKENS, build_haystack
from hf_posenc.runs.devices import Placement
from hf_posenc.schemes.auto import Auto

IDS = tiny.tokens(128)
WINDOW = induction.WINDOW


def passes_of(model):
    lengths = []
    model.lm_head.register_forward_hook(lambda *_: lengths.append(None))
    return lengths


def with_heads(heads, distances, *, bands=True, **options):
    """Return what auto makes of a probe's choice, for a window of 2048."""
    rope = rotary_info_of(tiny.model(max_position_embeddings=2048)).rope
    return Auto(**options).resolve(rope).with_heads(heads, rope, distances, bands=bands)


def groups_of(scheme):
    return *(scheme.band_group_sizes or ()), scheme.group_size


def recalls(model, length):
    """Whether the model goes on with a passage that it read near the start."""
    ids = torch.randperm(induction.VOCABULARY, generator=torch.Generator().manual_seed(0))[:length]
    prompt = torch.cat((ids[:-2], ids[40:42]))[None]
    return model.generate(prompt, max_new_tokens=4)[0, -4:].tolist() == ids[42:46].tolist()


def test_auto_finds_the_retrieval_head_and_reads_far_with_it_alone(tmp_path, command):
    model = induction.model().train()
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    weights = {name: x.clone() for name, x in model.state_dict().items()}
    scheme = describe(patch(model, factor=10))
    assert induction.RETRIEVAL_HEAD in scheme.retrieval_heads
    assert len(scheme.retrieval_heads) <= 2
    assert torch.get_rng_state().equal(states[0])
    assert (random.getstate(), np.random.get_state()[1].tolist()) == states[1:]
    assert all(x.training for x in model.modules() if x is not model.model.rotary_emb)
    assert all(x.equal(weights[name]) for name, x in model.state_dict().items())
    assert recalls(model.eval(), 2500)
    assert gap(logits(model, IDS), logits(induction.model(), IDS)) < 1e-4
    assert describe(patch(model, factor=10)) == scheme

    hf_posenc.save(model, tmp_path / "saved")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delattr(fitting, "RecallProbe")
        assert describe(hf_posenc.load(tmp_path / "saved")).origin == scheme.origin
        assert "of 12 key heads" in " ".join(command("inspect", "saved")[1].split())
    assert not recalls(patch(model, factor=10, retrieval_heads=[(2, 0)]), 2500)


def test_far_keys_are_folded_to_where_the_model_recalls_or_else_patch_warns():
    model = induction.model(recency=2)
    assert not recalls(patch(model, factor=10, retrieval_heads="all"), 2500)
    assert describe(patch(model, factor=10)).neighbors <= WINDOW // 8
    assert recalls(model, 2500)
    with pytest.warns(UserWarning, match=r"recalls far facts poorly.* [\d.]+ inside the window"):
        assert describe(patch(model, factor=10, neighbors=160)).neighbors == 160


USUAL, WIDE, NEAR = (1 / 4, 1 / 2), (1 / 4, 3 / 4), (1 / 8, 1 / 4)


@pytest.mark.parametrize(
    ("factor", "losses", "taken", "penalty"),
    [
        (4, {USUAL: 1, WIDE: 4.9}, WIDE, 0.1),
        (10, {USUAL: 1, WIDE: 4.9}, WIDE, 0.1),
        (4, {USUAL: 5.8, WIDE: 5.5}, WIDE, 0.1),
        (4, {USUAL: 5, WIDE: 5.1}, USUAL, 0.2),
        (4, {USUAL: 5, NEAR: 3.1}, USUAL, 0.2),
        (4, {USUAL: 5, NEAR: 2.9}, NEAR, 0.2),
    ],
)
def test_the_range_is_wide_and_keeps_its_neighbors_unless_recall_suffers(
    factor, losses, taken, penalty, monkeypatch
):
    def span(scheme):
        in_last_band = factor == 4 and scheme.band_far_distances
        nearest = scheme.band_far_distances[-1] if in_last_band else scheme.neighbors
        far_keys, group = scheme.max_length - scheme.neighbors, scheme.group_size
        # A range's group is the smallest that folds the far keys within the range's end.
        ends = [
            end
            for end in (1 / 8, 1 / 4, 1 / 2, 5 / 8, 3 / 4)
            if far_keys / group <= end * WINDOW - nearest < far_keys / (group - 1)
        ]
        return scheme.neighbors / WINDOW, max(ends)

    def loss(_, scheme):
        return 50 if scheme.retrieval_heads == () else losses.get(span(scheme), 19)

    monkeypatch.setattr(recall.RecallProbe, "loss", loss)
    monkeypatch.setattr(recall.RecallProbe, "loss_in_window", lambda _: 3)
    monkeypatch.setattr(recall.RecallProbe, "ranking", lambda probe, _: probe.heads)
    scheme = describe(patch(induction.model(), factor=factor))
    assert (span(scheme), scheme.far_penalty) == (taken, penalty)


def test_the_probe_runs_through_peft_and_under_an_earlier_scheme():
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], lora_dropout=0.5)
    model = peft.get_peft_model(patch(induction.model(), "nope", factor=2), lora).train()
    assert induction.RETRIEVAL_HEAD in describe(patch(model, factor=10)).retrieval_heads


def test_evaluate_and_train_probe_the_model_and_not_its_outline(tmp_path):
    base = tmp_path / "base"
    induction.model().save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    found = hf_posenc.evaluate(base, methods="auto", lengths=800, depths=0.5, trials=1)
    recipe = {"model": str(base), "method": "auto", "max_length": 800, "trainer": {"max_steps": 1}}
    hf_posenc.train(recipe, out=tmp_path / "out")
    trained = describe(hf_posenc.load(tmp_path / "out"))
    assert list(induction.RETRIEVAL_HEAD) in found["runs"][0]["scheme"]["retrieval_heads"]
    assert induction.RETRIEVAL_HEAD in trained.retrieval_heads


def test_with_nothing_to_probe_every_head_sees_far_keys_and_describe_says_why():
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(tiny.config())
    # Half of the window is near, and far keys fold into a quarter: (64 - 16) / 8 up to 64 tokens.
    plain = patch(tiny.model(), "self-extend", factor=4, band_group_sizes=[6])
    causes = {"copies 0%": tiny.model(), "no weights": outline, "head": tiny.model().model}
    for cause, model in causes.items():
        assert describe(patch(model, factor=4)) == describe(plain)
        assert cause in describe(model).origin


def test_a_share_of_heads_is_refused_where_nothing_can_rank_them():
    with pytest.raises(ValueError, match="needs a language modeling head"):
        patch(tiny.model().model, factor=4, retrieval_heads=0.5)


def test_a_probe_that_runs_out_of_memory_raises_and_changes_nothing(monkeypatch):
    def out_of_memory(_):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(recall.RecallProbe, "write", out_of_memory)
    model = patch(induction.model(), "yarn", factor=2)
    before = logits(model, IDS)
    with pytest.raises(torch.OutOfMemoryError):
        patch(model, factor=4)
    assert describe(model).name == "yarn"
    assert gap(logits(model, IDS), before) == 0


@pytest.mark.parametrize("heads", ["all", [(0, 1), (1, 0)]])
def test_a_long_target_costs_a_shorter_prompt_nothing(heads):
    def under(factor, **options):
        return logits(patch(tiny.model(), factor=factor, retrieval_heads=heads, **options), IDS)

    assert gap(under(16), under(4)) < 1e-4
    with pytest.warns(UserWarning, match="beyond the max_length"):
        assert gap(under(16)[:, :64], under(2)[:, :64]) < 1e-4
    # A group size that the user gives serves every band.
    assert gap(under(16, group_size=63)[:, :64], under(16)[:, :64]) > 0.1


@pytest.mark.parametrize(
    ("options", "distances", "groups"),
    [
        # With a window of 2048, far keys fold from 512, or in the second band from 32, up to 1536.
        ({"factor": 2}, None, (4,)),
        ({"factor": 3}, (512, 32), (4, 4)),
        ({"factor": 16}, (512, 32), (4, 6, 16, 32)),
        ({"factor": 4, "band_far_distances": [256]}, (256,), (3, 8)),
        # Far keys that the user has placed stay where they are.
        ({"factor": 4, "group_size": 20}, None, (20,)),
        ({"factor": 4, "band_group_sizes": [9]}, None, (9, 8)),
        ({"factor": 4, "neighbors": 1024}, None, (6, 14)),
    ],
)
def test_in_the_wide_range_far_keys_start_near_the_query_in_the_second_band(
    options, distances, groups
):
    assert with_heads([(1, 0)], WIDE, **options).band_far_distances == distances
    assert groups_of(with_heads([(1, 0)], WIDE, **options)) == groups


def test_a_narrow_range_is_the_same_in_every_band():
    scheme = with_heads([(1, 0)], USUAL, factor=8)
    assert (scheme.band_far_distances, groups_of(scheme)) == (None, (7, 15, 31))


@pytest.mark.parametrize("factor", [2, 4, 16])
def test_without_bands_all_queries_have_one_group_size_and_a_temperature(factor):
    scheme = with_heads("all", WIDE, bands=False, factor=factor)
    assert (scheme.band_far_distances, groups_of(scheme)) == (None, (2 * factor,))
    assert (scheme.far_temperature, scheme.far_penalty) == (2, 0.1)


@pytest.mark.parametrize("factor", [2, 16])
def test_a_prompt_of_two_windows_is_read_as_by_the_papers_self_extend(factor, monkeypatch):
    monkeypatch.setattr(recall.RecallProbe, "loss", lambda _, x: 3 if x.retrieval_heads else 50)
    monkeypatch.setattr(recall.RecallProbe, "loss_in_window", lambda _: 3)
    # The second window repeats the first, so far keys decide the logits.
    order = torch.randperm(induction.VOCABULARY, generator=torch.Generator().manual_seed(0))
    ids = order[None, :WINDOW].repeat(1, 2)
    paper = patch(induction.model(), "self-extend", factor=2, neighbors=WINDOW // 4, group_size=4)
    model = patch(induction.model(), factor=factor)
    assert (describe(model).retrieval_heads == "all") == (factor == 2)
    assert gap(logits(model, ids), logits(paper, ids)) < 1e-3
    # Heads that the user names are the only ones that see far keys.
    assert describe(patch(model, factor=factor, retrieval_heads=[(1, 0)])).streaming_start is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"band_far_distances": [1, 1, 1]}, "has only 2 bands"),
        ({"band_far_distances": [32]}, "below the window"),
        ({"band_far_distances": [0]}, "each of band_far_distances"),
        ({"band_far_distances": 4}, "must be a list"),
        ({"band_far_distances": [30], "group_size": 7}, "up to 64 tokens needs .* at least 24"),
        ({"band_far_distances": [1, 30], "group_size": 7}, "at least 56"),
        ({"streaming_start": 64}, "is for streaming heads"),
        ({"streaming_start": 31, "retrieval_heads": [(1, 0)]}, "at least the window"),
    ],
)
def test_bands_that_do_not_fit_the_window_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        patch(tiny.model(), "self-extend", factor=4, **options)


@pytest.mark.parametrize("heads", ["all", " ALL", 1, [(1, 0)]])
def test_a_complete_choice_skips_the_probe(heads):
    model = tiny.model()
    passes = passes_of(model)
    patch(model, factor=4, retrieval_heads=heads)
    assert not passes
    plain = logits(patch(tiny.model(), "self-extend", factor=4, band_group_sizes=[6]), IDS)
    assert (gap(logits(model, IDS), plain) == 0) == (heads != [(1, 0)])


@pytest.mark.parametrize(
    ("family", "method", "heads"),
    [("llama", "self-extend", 4), ("gemma2", "auto", 2), ("lfm2", "auto", 2)],
)
def test_a_share_is_taken_of_the_heads_that_see_past_the_window(family, method, heads):
    changes = {"layer_types": ["conv", "full_attention"]} if family == "lfm2" else {}
    model = patch(tiny.model(family, **changes), method, factor=4, retrieval_heads=0.5)
    assert len(describe(model).retrieval_heads) == heads // 2


def test_the_probe_reads_a_bounded_length_whatever_the_window():
    model, lengths = tiny.model(max_position_embeddings=131072, num_hidden_layers=1), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, x: lengths.append(x[0].numel()))
    assert describe(patch(model, factor=8, retrieval_heads=0.5)).retrieval_heads
    assert max(lengths) <= 2048


@pytest.mark.parametrize("seed", range(10))
def test_each_question_has_one_answer_in_the_text_and_lies_past_the_gap(seed):
    rng = random.Random(seed)
    prose = [rng.sample(range(100), PROSE_TOKENS) for _ in range(rng.randint(1, 32))]
    text = build_haystack([1], prose, range(100, 10**6), rng)
    assert len(text) <= 64 * len(prose)
    for answer, needle in zip(text.answers, text.needles, strict=True):
        assert text.questions[answer - 6 : answer + VALUE_TOKENS] == text.facts[needle]
        assert text.facts.count(text.questions[answer - 2]) == 1
    gap = rng.randrange(5000)
    length = len(text) + gap + rng.randrange(10**6)
    positions = np.array(text.spread(length, gap))
    assert (len(positions), positions[0], positions[-1]) == (len(text), 0, length - 1)
    assert np.diff(positions).min() == 1
    assert np.diff(positions)[len(text.facts) - 1] > gap


@pytest.mark.parametrize(
    ("losses", "factor", "share"),
    [
        ([9, 5, 5, 5, 5, 5, 5], 16, 0.15),
        ([9, 5, 5, 5, 5, 5, 5], 4, 0.3),
        ([9, 5, 5, 5, 5, 5, 5], 2, 1),
        ([9, 8, 7, 5, 6, 7, 7], 4, 0.2),
        ([9, 9, 9, 9, 9, 5, 5], 16, 0.5),
        ([9, 9, 9, 9, 9, 8, 5], 16, 1),
    ],
)
def test_the_share_is_the_smallest_that_keeps_recall_with_a_margin(losses, factor, share):
    by_share = dict(zip(fitting.SHARES, losses, strict=True))
    assert fitting.share_with_margin(by_share.get, factor) == share


@pytest.mark.real_model
def test_the_real_model_finds_a_key_past_its_window_with_a_few_of_its_heads():
    name = "HuggingFaceTB/SmolLM-135M"
    model = Placement.choose().load(name)
    scheme = describe(patch(model, max_length="32k"))
    assert len(scheme.retrieval_heads) < 90 / 3
    assert (scheme.neighbors, scheme.band_group_sizes) == (512, (4, 6, 16))
    tokenizer = AutoTokenizer.from_pretrained(name)
    diary = " ".join(f"On day {day} we sailed on, and the sea was calm." for day in range(1, 170))
    prompt = f"{diary[:900]} The code of the safe is 48213.{diary[900:]}\nThe code of the safe is"
    ids = tokenizer(prompt, return_tensors="pt").input_ids.to(model.device)
    assert ids.shape[1] > 2048 + 300
    assert tokenizer.decode(model.generate(ids, max_new_tokens=6)[0, -6:]) == " 48213"
