"""Recipes, and the examples that they make."""

import hashlib
import itertools
import json
import random
import re
from pathlib import Path

import pytest
import tiny
import torch
from gpu_training import byte_tokenizer

import hf_posenc
from hf_posenc.data import text
from hf_posenc.evaluation.tasks import catalog, retrieval
from hf_posenc.training import corpus, facts, plan, recall
from hf_posenc.training.batches import Examples, collate
from hf_posenc.training.documents import Tokens
from hf_posenc.training.recipe_file import as_yaml, read_recipe, shipped

ROOT = Path(__file__).parents[2]
TOKENIZER = tiny.tokenizer()
TEMPLATE = "{% for m in messages %}{{ m.role }}:\n{{ m.content | trim }}<eos>\n{% endfor %}"


def examples(overrides=None, tokenizer=TOKENIZER, length=400, target=400, processes=1):
    usual = {"model": "any", "max_length": target, "trainer": {"max_steps": 8}}
    return Examples(read_recipe(usual, overrides or {}), tokenizer, length, target, processes)


def jsonl(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def test_every_shipped_recipe_is_valid_and_found_by_name(tmp_path):
    files = sorted((ROOT / "recipes").glob("*.yaml"))
    assert {file.stem for file in files} == set(shipped()) >= {"smoke", "smollm-135m-yarn-8k-cpu"}
    for file in files:
        (copy := tmp_path / file.name).write_text(as_yaml(read_recipe(file)))
        assert read_recipe(file.stem.upper()) == read_recipe(file) == read_recipe(copy)


def test_a_recipe_as_users_save_it(tmp_path):
    typed = "Model: m\n\nMethod: YaRN\nmax-length: 8,192\nTrainer:\n  Learning_Rate: 1e-4\ndata:\n"
    (path := tmp_path / "r.yaml").write_text(typed, "utf-8-sig", newline="\r\n")
    recipe = read_recipe(path, ["TRAINER.max-steps=7", "options.beta_fast=16", "model=${oc.env:X}"])
    assert recipe.scheme == hf_posenc.Yarn(max_length=8192, beta_fast=16)
    assert (recipe.trainer.learning_rate, recipe.trainer.max_steps) == (0.0001, 7)
    assert recipe.model == "${oc.env:X}"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.max_step=3", "trainer: Unknown key 'max_step'. Did you mean 'max_steps'"),
        ("trainer.learning_rate=-1", "trainer.learning_rate: Input should be greater"),
        ("trainer.learning_rate=.nan", "trainer.learning_rate"),
        ("trainer.max_steps=true", "expected a number"),
        ("batches.kind=tale", "Did you mean 'tails'"),
        ("method=", "method: it is empty"),
        ("batches.tails=1000000000", "batches.tails: Input should be less"),
        ("weights.r=1000000000", "weights.rank: Input should be less"),
        ("trainer.adam_epsilon=abc", "adam_epsilon: Input should be a valid number"),
        ("trainer.logging_steps=-1", "logging_steps must be a finite number"),
        ("trainer.save_strategy=step", "Did you mean 'steps'"),
        ("trainer.eval_strategy=epoch", "needs a data.held_out"),
        ("trainer.output_dir=x", "output_dir is refused"),
        ("trainer.save_only_model=true", "save_only_model=True is refused"),
        ("weights.use_doraa=true", "Did you mean 'use_dora'"),
        ("weights.init_lora_weights=eva", "init_lora_weights=eva is refused"),
        ("method=yran", "Did you mean 'yarn'"),
        ("options.beta=3", "Unknown yarn option"),
        ("max_length=null", "needs a max_length"),
        ("max_length=-4", "max_length"),
        ("data.held_out=1", "data.held_out"),
        ("eval.tasks=paskey", "Did you mean 'passkey'"),
        ("eval.text=missing.txt", "no file or folder"),
        ("format_version=3", "Upgrade"),
        ("data={look_alikes: 9}", "needs a data.recall"),
        ("eval.questions=missing.jsonl", "missing.jsonl"),
        ("eval.scorer=f1", "goes with `questions`"),
        ("trainer", "An override looks like"),
        ("model=[", "cannot be read"),
    ],
)
def test_a_bad_recipe_is_refused_before_any_download(override, message, monkeypatch):
    monkeypatch.delattr(plan, "load_outline")
    with pytest.raises(ValueError, match=re.escape(message)):
        hf_posenc.train("smoke", [override], dry_run=True)


@pytest.mark.parametrize(
    "content", [b"", b"- 1", b"words", b"a: [", b"model: a\nmodel: b", b"\xff\xfe"]
)
def test_a_broken_file_is_named(content, tmp_path):
    (path := tmp_path / "broken.yaml").write_bytes(content)
    with pytest.raises(ValueError, match=r"broken\.yaml"):
        read_recipe(path)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("join", [True, False])
def test_every_token_of_the_documents_is_in_one_sequence(seed, join, tmp_path):
    rng = random.Random(seed)
    documents = [" ".join(f"{n}w{i}" for i in range(rng.randint(1, 150))) for n in range(9)]
    data = {"sources": jsonl(tmp_path / "d.jsonl", documents), "join": join, "held_out": 0.2}
    found = examples({"data": data, "trainer.max_steps": 80}).corpus
    pieces = [*dict.fromkeys(found.order), *found.held_out]
    texts = [TOKENIZER.decode(piece.ids) for piece in pieces]
    whole = "".join(document + "<eos>" for document in documents)
    assert "".join(sorted(texts, key=whole.rindex)) == whole
    assert found.held_out
    assert any("<eos>" in piece[:-1] for piece in texts) == join


def test_sources_are_drawn_by_weight_from_their_column_and_short_ones_are_counted(tmp_path):
    one = jsonl(tmp_path / "a.jsonl", [{"id": 1, "story": "a " * 900}, {"id": 2, "story": "z"}])
    other = jsonl(tmp_path / "b.jsonl", ["b " * 900])
    sources = [{"text": one, "text_column": "Story", "weight": 3}, other]
    found = examples({"data": {"sources": sources, "min_length": 9}, "trainer.max_steps": 400})
    share = sum("a" in TOKENIZER.decode(piece.ids) for piece in found.corpus.order) / 400
    assert share == pytest.approx(0.75, abs=0.07)
    assert found.summary()["left_out"] == {"too_short": 1}


def test_only_replies_are_scored_and_no_conversation_is_cut(tmp_path):
    turns = [("system", "Be kind."), ("human", "Say yes."), ("gpt", " yes "), ("human", "Again.")]
    chat = [{"from": role, "value": words} for role, words in [*turns, ("gpt", "Say yes.")]]
    long = [{"role": "user", "content": "x " * 500}, {"role": "assistant", "content": "no"}]
    path = jsonl(tmp_path / "chat.jsonl", [{"messages": c} for c in (chat, long, chat[:2])])
    found = examples({"data.sources": path}, tiny.tokenizer(chat_template=TEMPLATE))
    targets = found[0]["targets"]
    assert TOKENIZER.decode(targets[targets >= 0]) == "yes<eos>Say yes.<eos>"
    assert sorted(found.summary()["left_out"].values()) == [1, 1]
    with pytest.raises(ValueError, match="no chat template"):
        examples({"data.sources": path})


def test_a_chat_template_that_states_the_date_gives_the_same_tokens_on_any_day(tmp_path):
    chat = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Yes."}]
    tokenizer = tiny.tokenizer(chat_template="{{ strftime_now('%Y-%m-%d') }}" + TEMPLATE)
    found = examples({"data.sources": jsonl(tmp_path / "c.jsonl", [{"messages": chat}])}, tokenizer)
    assert TOKENIZER.decode(found[0]["input_ids"]).startswith("2025-01-01")


def test_a_source_that_is_read_in_part_says_so(monkeypatch):
    assert examples().summary()["sources"][0]["read_whole"]
    monkeypatch.setattr(corpus, "_LEAST_READ", 4000)
    (source,) = examples().summary()["sources"]
    assert (source["sequences"], source["read_whole"]) == (10, False)


def test_an_override_of_eval_reaches_every_block_or_the_numbered_one():
    for blocks in (None, {"trials": 2}, [{"trials": 2}, {}]):
        given = {"model": "any", "max_length": 99, "eval": blocks}
        first, *others = read_recipe(given, ["eval.text=a", "eval.0.seed=5"]).eval
        assert (first.text, first.seed, first.trials) == ("a", 5, 2 if blocks else 3)
        assert [(b.text, b.seed) for b in others] == [("a", 0)] * isinstance(blocks, list)


@pytest.mark.parametrize("method", ["yarn", "auto"])
def test_skipped_positions_are_no_boundary_and_rows_stay_apart(method):
    found = examples({"batches.kind": "pose", "trainer.max_steps": 200}, length=32, target=128)
    positions = torch.stack([found[n]["position_ids"] for n in range(200)])
    assert (positions[:, 0].max(), positions.max()) == (0, 127)
    assert ((positions.diff() != 1).sum(1) <= 1).all()
    batch = collate([found[int(positions[:, -1].argmax())], found[1]])
    del batch["shift_labels"], batch["distilled"]
    model, ids = hf_posenc.patch(tiny.model(), method, factor=4), batch.pop("input_ids")
    before = tiny.logits(model, ids, use_cache=False, **batch)
    ids[0, 0] += 1
    after = tiny.logits(model, ids, use_cache=False, **batch)
    assert tiny.gap(before[0, -1], after[0, -1]) > 1e-3
    assert tiny.gap(before[1], after[1]) == 0


def test_the_tails_of_a_sequence_stay_in_one_process_and_reach_its_end():
    found = examples({"batches": {"kind": "tails", "tails": 4, "tail_length": 50}}, processes=2)
    for rank in (0, 1):
        *earlier, last = (found[rank + 2 * turn] for turn in range(4))
        assert len(last["input_ids"]) == 400
        for tail in earlier:
            end = len(tail["input_ids"])
            assert torch.equal(tail["input_ids"], last["input_ids"][:end])
            assert torch.equal(tail["targets"], last["input_ids"][max(end - 50, 0) + 1 : end + 1])
    assert not torch.equal(found[6]["input_ids"], found[7]["input_ids"])


@pytest.mark.parametrize("seed", range(10))
def test_each_recall_answer_stands_earlier_and_is_all_that_is_scored(seed):
    blank = Tokens.of(TOKENIZER.encode("~") * 1500, scored=False)
    found, spans = recall.with_recall(blank, [9, 700, 1500], TOKENIZER.encode, random.Random(seed))
    assert (len(found), spans[0].stop) == (1500, 700)
    assert int(found.scored.sum()) == sum(span.stop - span.start for span in spans)
    for span in spans:
        value, before = TOKENIZER.decode(found.ids[span]), TOKENIZER.decode(found.ids[: span.start])
        name = re.findall(r"\b[A-Z][0-9]+\b", before)[-1]
        assert any(value.strip(" .") in line and name in line for line in before.split("\n"))
        assert not re.fullmatch(r" [0-9]{5}\.", value)


@pytest.mark.parametrize("kind", ["full", "tails"])
def test_only_recall_answers_are_kept_from_the_teacher(kind):
    last = examples({"data.recall": 1, "batches.kind": kind}, length=1024, target=1024)
    example = last[last.tails - 1]
    answers = TOKENIZER.decode(example["targets"][~example["distilled"]])
    assert re.fullmatch(r"( ([0-9]+|[A-Z]+)\.)+", answers)
    assert examples({"batches.kind": kind})[0]["distilled"].all()


def test_training_shares_no_wording_or_text_with_evaluation():
    def pairs(words):
        return set(itertools.pairwise(re.findall("[a-z]+", words.lower())))

    tasks = [task for task in catalog.choose_tasks("all").values() if hasattr(task, "items")]
    items = [item for task in tasks for n in range(30) for item in task.items(random.Random(n))]
    asked = " ".join(" ".join([*i.facts, i.question, i.prefix, i.instruction]) for i in items)
    taught = " ".join(form for forms in recall.FORMS for form in forms)
    for wording in facts.STATEMENTS + facts.QUESTIONS:
        for noun, attribute in zip(facts.NOUNS, itertools.cycle(facts.ATTRIBUTES)):
            taught += " x " + wording.format(noun=noun, attribute=attribute, name="x", value="x")
    # RULER's needle and question, and the facts of the benchmark of reach.
    asked += " One of the special magic numbers for key is: What is the special magic number for"
    asked += (ROOT / "benchmarks" / "reach.py").read_text().split("UNLIKE =")[1].split("]\n\n")[0]
    assert not pairs(asked + retrieval.Passkey.noise) & pairs(taught)
    subjects = {*facts.NOUNS, *facts.ATTRIBUTES, *map(str.lower, facts.NAMES)}
    assert not subjects & set(re.findall("[a-z]+", asked.lower()))
    trained = TOKENIZER.decode(examples().corpus.order[0].ids)
    assert trained in text.built_in(training=True)[0]
    assert trained not in text.built_in()[0]


@pytest.mark.parametrize("name", ["smoke.yaml", "./smoke", "recipes/smoke.yaml"])
def test_a_missing_file_does_not_become_the_shipped_recipe(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"There is no file .* is named smoke"):
        read_recipe(name)


@pytest.mark.parametrize(
    ("name", "digest"),
    [("smoke", "bd91b90620c340a6"), ("smollm-135m-yarn-8k-cpu", "f896a0d540e636d9")],
)
def test_a_recipe_of_the_first_release_makes_the_examples_that_it_made(name, digest, tmp_path):
    (path := tmp_path / "numbers.txt").write_text(" ".join(map(str, range(9000))))
    recipe = read_recipe(name, {"trainer.max_steps": 100, "data.sources": path})
    length = recipe.batches.length or recipe.max_length
    made, found = Examples(recipe, byte_tokenizer(), length, recipe.max_length, 1), hashlib.sha256()
    for index in range(len(made)):
        found.update(repr({key: x.tolist() for key, x in sorted(made[index].items())}).encode())
    assert found.hexdigest()[:16] == digest


def test_a_recipe_with_every_key_of_version_2_opens():
    path = ROOT / "tests" / "samples" / "v2" / "recipe.yaml"
    recipe = read_recipe(path)
    assert (recipe.data.look_alikes, recipe.eval[0].tasks) == (160, None)
    assert recipe.eval[0].columns == {"context": "doc"}
