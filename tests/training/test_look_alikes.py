"""Recall examples that are dense with look-alike facts."""

import random
import re
import statistics
from collections import Counter

import pytest
import tiny
import torch
from training_runs import logits, run

import hf_posenc
from hf_posenc.data import text as text_of
from hf_posenc.training import batches, facts, look_alikes
from hf_posenc.training.batches import Examples
from hf_posenc.training.documents import Tokens
from hf_posenc.training.recipe_file import read_recipe

TOKENIZER = tiny.tokenizer()
TEXTS = [
    "A barge left the quay at dawn, laden with timber.",
    "",
    "1 2 3",
    "to be",
    "船が港を出た" * 9,
]


@pytest.mark.parametrize("seed", range(20))
def test_facts_of_a_kind_differ_only_in_a_name_of_their_own_and_a_value(seed):
    rng = random.Random(seed)
    count = rng.choice([1, 7, 20, 500])
    found = facts.look_alike_facts(count, TEXTS[seed % len(TEXTS)], rng)
    assert len({fact.fields["name"] for fact in found}) == len(found) == count
    frames = Counter((x.wording, x.fields["noun"], x.fields["attribute"]) for x in found)
    assert min(frames.values()) >= min(count, 10)
    for fact in found:
        name, value = fact.fields["name"], fact.fields["value"]
        assert not re.fullmatch(r"\d{5}", value)
        assert name in fact.statement()
        assert value in fact.statement()
        assert name in fact.question(rng).splitlines()[-1]


def test_wordings_seldom_recur():
    text = " ".join(text_of.built_in(training=True))[:4000]
    wordings = [facts.look_alike_facts(1, text, random.Random(n))[0].wording for n in range(200)]
    assert len(set(wordings)) > 100


def numbered(count):
    """Return facts whose value follows from the name: it is seven times the name's number."""
    fields = ({"name": f"N{n}", "value": str(7 * n)} for n in range(100, 100 + count))
    return [facts.Fact("Item {name} costs {value}.", x, has_own_line=True) for x in fields]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("count", [60, 600])
def test_each_question_has_one_answer_which_stands_earlier(count, seed):
    blank = Tokens.of(TOKENIZER.encode("~") * 6000, scored=False)
    ends = [20, 3000, 3050, 6000]
    found, stated, answers = look_alikes.with_look_alikes(
        blank, numbered(count), ends, TOKENIZER.encode, random.Random(seed), room=400
    )
    assert (len(found), found.ids[0]) == (6000, blank.ids[0])
    assert len(answers) >= 8
    assert len(stated) >= 59
    for span in stated:
        assert re.fullmatch(r"\nItem N\d+ costs \d+\.\n", TOKENIZER.decode(found.ids[span]))
    assert int(found.scored.sum()) == sum(answer.stop - answer.start for answer in answers)
    for answer in answers:
        *earlier, cue = TOKENIZER.decode(found.ids[: answer.start]).split("\n")
        number = int(re.fullmatch(r"Item N(\d+) costs", cue)[1])
        assert TOKENIZER.decode(found.ids[answer]) == f" {7 * number}"
        assert [line for line in earlier if line.startswith(cue)] == [f"{cue} {7 * number}."]


def test_under_pose_facts_are_whole_and_spread_over_the_target(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "look_alike_facts", lambda count, *_: numbered(count))
    (text := tmp_path / "text.txt").write_text("a barge left the quay. " * 3000)
    data = {"sources": text, "recall": 1, "look_alikes": 10}
    given = {"model": "any", "max_length": 20000, "data": data, "batches": {"kind": "pose"}}
    examples = Examples(
        read_recipe(
            given, {"trainer.max_steps": 60, "trainer.train_sampling_strategy": "sequential"}
        ),
        TOKENIZER,
        500,
        20000,
        1,
    )
    starts, lasts = [], []
    for example in map(examples.__getitem__, range(60)):
        ids, positions = example["input_ids"], example["position_ids"]
        assert (positions[0], positions.diff().min()) == (0, 1)
        jumps = ((positions.diff() > 1).nonzero()[:, 0] + 1).tolist()
        runs = zip(ids.tensor_split(jumps), positions.tensor_split(jumps), strict=True)
        stated = [
            int(at[0]) for run, at in runs for _ in re.findall(r"\d\.\n", TOKENIZER.decode(run))
        ]
        whole = [
            re.findall(r"\nItem N\d+ costs \d+\.\n", TOKENIZER.decode(run))
            for run in ids.tensor_split(jumps)
        ]
        assert sum(map(len, whole)) == len(stated) == 10
        # No jump falls among the questions.
        assert max(jumps, default=0) <= 500 - 500 // 3
        starts += stated
        lasts.append(int(positions[-1]))
    assert lasts[0] == max(lasts) == statistics.median(lasts) == 19999
    assert min(lasts) < 2000
    assert torch.histc(torch.tensor(starts).float(), 4, 0, 20000).min() > 60


def test_the_recipe_trains_under_auto_and_its_result_loads(recipe, tmp_path):
    changes = {"model": recipe["model"], "max_length": 1024, "eval": None, "data.look_alikes": 12}
    changes |= {"options.retrieval_heads": [[0, 1], [1, 0]], "batches.length": 300}
    changes |= {"data.sources": recipe["data"]["sources"], "trainer.max_steps": 3}
    summary = run("smollm-135m-auto-16k-cpu", tmp_path, changes)
    assert torch.tensor(summary["losses"]).isfinite().all()
    assert hf_posenc.describe(hf_posenc.load(tmp_path)).retrieval_heads == ((0, 1), (1, 0))
    untrained = hf_posenc.patch(
        hf_posenc.load(recipe["model"]), max_length=1024, retrieval_heads=[(0, 1), (1, 0)]
    )
    assert tiny.gap(logits(tmp_path), tiny.logits(untrained, tiny.tokens(100))) > 1e-3


@pytest.mark.parametrize("kind", ["full", "pose", "tails"])
@pytest.mark.parametrize("length", [2, 33, 700])
def test_a_sequence_of_any_length_keeps_it(kind, length, tmp_path):
    (text := tmp_path / "text.txt").write_text("A barge left the quay. " * 100)
    data = {"sources": text, "recall": 1, "look_alikes": 40}
    given = {"model": "any", "max_length": 700, "data": data}
    recipe = read_recipe(given, {"batches.kind": kind, "batches.tails": 1, "trainer.max_steps": 1})
    examples = Examples(recipe, TOKENIZER, length, 700, 1)
    assert len(examples[0]["input_ids"]) == len(examples.corpus.order[0])
