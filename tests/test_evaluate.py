"""Whole runs of ``evaluate``: files, resumption, several processes, and users' own material."""

import csv
import json
import shutil
from html.parser import HTMLParser

import peft
import pytest
import tiny
import torch
from launching import two_processes

import hf_posenc
from hf_posenc.evaluation.running.local import Answerer
from hf_posenc.runs.folder import RunFolder

SMALL = {"lengths": "256,512", "depths": "0.2,0.8", "trials": 1, "max_new_tokens": 4}


def run(model, **changes):
    return hf_posenc.evaluate(model, **SMALL | {"methods": "none,auto"} | changes)


def test_a_run_writes_its_files_and_can_be_repeated_from_them(model_folder, tmp_path):
    results = run(model_folder, tasks="passkey,perplexity", out=tmp_path)
    names = {"curves.png", "heatmap-passkey.png", "report.html", "results.csv", "results.json"}
    assert {path.name for path in tmp_path.glob("*.*")} == names
    stored = json.loads((tmp_path / "results.json").read_text("utf-8"))
    assert stored == results
    assert (stored["format_version"], stored["runs"][1]["scheme"]["max_length"]) == (1, 512)
    assert stored["short_prompts"][0]["perplexity_ratio"] == 1
    settings = {k: v for k, v in stored["settings"].items() if not k.endswith("_sha256")}
    again = hf_posenc.evaluate(settings.pop("models"), dtype=stored["runs"][0]["dtype"], **settings)
    assert again == results


def test_a_killed_run_resumes_and_loses_only_the_item_in_hand(model_folder, tmp_path, monkeypatch):
    whole, answer, calls = run(model_folder), Answerer.answer, []

    def counted(self, trial):
        calls.append(trial)
        if len(calls) == 17:
            raise KeyboardInterrupt
        return answer(self, trial)

    monkeypatch.setattr(Answerer, "answer", counted)
    with pytest.raises(KeyboardInterrupt):
        run(model_folder, out=tmp_path)
    with (tmp_path / "progress" / "0.jsonl").open("a") as journal:
        journal.write('\n{"model": "torn in the mid')
    assert run(model_folder, out=tmp_path) == whole
    assert len(calls) == len(whole["items"]) + 1


def test_a_folder_refuses_other_settings_other_weights_and_a_second_run(tmp_path):
    model, options = tiny.model(max_position_embeddings=256), {"tokenizer": tiny.tokenizer()}
    run(model, **options, out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.json*")}
    with pytest.raises(ValueError, match="seed was 0, and is now 1"):
        run(model, **options, out=tmp_path, seed=1)
    with RunFolder(tmp_path).claimed(), pytest.raises(ValueError, match="Another run"):
        run(model, **options, out=tmp_path)
    model.lm_head.weight.data += 0.01
    with pytest.raises(ValueError, match="weights was"):
        run(model, **options, out=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.json*")} == before


def test_a_cell_that_runs_out_of_memory_is_recorded_and_tried_again_later(tmp_path):
    model, options = tiny.model(max_position_embeddings=256), {"tokenizer": tiny.tokenizer()}

    def allocate(_module, _args, keywords):
        if keywords["position_ids"].max() > 300:
            torch.empty(2**60, dtype=torch.uint8)

    options |= {"tasks": "passkey,perplexity", "methods": "none,yarn"}
    hook = model.model.layers[1].register_forward_pre_hook(allocate, with_kwargs=True)
    results = run(model, **options, out=tmp_path)
    assert all((i["status"] == "out-of-memory") == (i["length"] == 512) for i in results["items"])
    assert "out of" in (tmp_path / "report.html").read_text("utf-8")
    hook.remove()
    assert run(model, **options, out=tmp_path) == run(model, **options)


def test_two_processes_give_the_results_of_one(model_folder, tmp_path):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in SMALL.items()]
    done = two_processes("eval", model_folder, *flags, f"--out={tmp_path}")
    assert done.stdout.count("Wrote report.html") == 1
    assert len(list(tmp_path.glob("progress/*.jsonl"))) == 2
    assert json.loads((tmp_path / "results.json").read_text()) == run(model_folder, device="cpu")


def test_a_loaded_model_is_evaluated_under_its_patch_and_left_as_it_was():
    model = hf_posenc.patch(tiny.model(max_position_embeddings=256), "ntk", factor=3).train()
    scheme = hf_posenc.describe(model)
    runs = run(model, tokenizer=tiny.tokenizer(), methods=None)["runs"]
    assert [r["scheme"] and r["scheme"]["factor"] for r in runs] == [None, 3]
    assert (hf_posenc.describe(model), model.training) == (scheme, True)


def test_a_model_and_its_adapter_compare_in_one_run(model_folder, tmp_path):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    adapted = peft.get_peft_model(hf_posenc.load(model_folder), lora)
    hf_posenc.save(hf_posenc.patch(adapted, "yarn", factor=2), tmp_path)
    results = run([model_folder, tmp_path], methods="none", tasks="perplexity", dtype="fp32")
    assert [r["scheme"] and r["scheme"]["method"] for r in results["runs"]] == [None, "yarn"]
    in_memory = run(adapted, methods="yarn", tasks="perplexity")
    assert [c["score"] for c in results["cells"][2:]] == [c["score"] for c in in_memory["cells"]]


def test_own_questions(model_folder, tmp_path):
    rows = [
        {"Context": "Ann has a cat.", "Question": "What has Ann?", "Answers": ["a cat"]},
        {"context": "word " * 90, "question": "How many?", "answer": 90},
    ]
    path = tmp_path / "questions.jsonl"
    path.write_text("\n\n".join(map(json.dumps, rows)), "utf-8-sig", newline="\r\n")
    results = run(model_folder, questions=path, out=tmp_path / "out")
    asked = [i for i in results["items"] if i["method"] == "none" and i["condition"] == "full"]
    assert [(i["length"], i["expected"]) for i in asked] == [(256, ["a cat"]), (512, ["90"])]
    assert all("f1" in item for item in asked)
    with pytest.raises(ValueError, match=r"line 3 takes .* nothing is truncated"):
        run(model_folder, questions=path, lengths=256)


class Markup:
    name = "=cmd|<script>alert(1)</script> $\\frac{$ [/b] ../x"

    def items(self, rng):
        fact = "<img src=x onerror=alert(1)>"
        return [hf_posenc.Item(facts=[fact], question="<b>?", answers=["</td>never"])]


def test_a_task_of_ones_own_whose_text_stays_text(model_folder, tmp_path):
    run(model_folder, tasks=[Markup()], out=tmp_path)
    tags, words, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = words.append
    parser.feed((tmp_path / "report.html").read_text("utf-8"))
    assert Markup.name in words
    assert "<img src=x onerror=alert(1)>" in "".join(words)
    assert not [tag for tag, _ in tags if tag in ("script", "link")]
    assert {attributes["src"][:15] for tag, attributes in tags if tag == "img"} == {
        "data:image/png;"
    }
    with (tmp_path / "results.csv").open(encoding="utf-8-sig") as table:
        assert {row["task"] for row in csv.DictReader(table)} == {f"'{Markup.name}", "short"}


@pytest.mark.real_model
def test_the_real_model_finds_a_key_past_its_window_only_when_patched():
    options = {"lengths": 2600, "depths": 0.1, "trials": 1, "methods": "none,auto"}
    items = hf_posenc.evaluate("HuggingFaceTB/SmolLM-135M", **options)["items"]
    assert [item["correct"] for item in items if item["condition"] == "full"] == [False, True]


def test_results_name_the_commit_of_a_hub_model_and_of_an_adapters_base(
    model_folder, tmp_path, monkeypatch
):
    commit, repository = "0123456789" * 4, tmp_path / "models--tiny--model"
    shutil.copytree(model_folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    lora = peft.LoraConfig(target_modules=["q_proj"])
    hf_posenc.save(peft.get_peft_model(hf_posenc.load("tiny/model"), lora), tmp_path / "adapter")
    models = ["tiny/model", tmp_path / "adapter", model_folder, hf_posenc.load("tiny/model")]
    runs = run(dict(zip("abcd", models, strict=True)), methods="none")["runs"]
    assert [one["revision"] for one in runs] == [commit, commit, None, None]


def test_one_report_holds_each_kind_of_task_with_its_controls(model_folder, tmp_path):
    tokenizer = tiny.tokenizer(chat_template="user: {{ messages[0].content }}\nbot:")
    tasks = ["passkey", "multi-key", "variable-tracking", "negation", "perplexity"]
    options = {"methods": "none", "lengths": 512, "depths": 0.5}
    results = run(model_folder, tokenizer=tokenizer, tasks=tasks, **options, out=tmp_path)
    assert (results["runs"][0]["mode"], results["settings"]["seed"]) == ("chat", 0)
    assert {(cell["task"], cell["condition"]) for cell in results["cells"]} == {
        *((task, c) for task in tasks[:-1] for c in ("full", "no-filler", "no-premises")),
        *(("perplexity", c) for c in ("full", "in-window")),
    }
    assert all("low" in cell for cell in results["cells"] if cell["task"] != "perplexity")
    report = (tmp_path / "report.html").read_text("utf-8")
    assert all(word in report for word in (*tasks, "in window"))
    with pytest.raises(ValueError, match="attention was sdpa"):
        options |= {"tokenizer": tokenizer, "attn_implementation": "eager"}
        run(model_folder, tasks=tasks, **options, out=tmp_path)


def test_a_method_with_nothing_to_extend_is_named(model_folder):
    notes = run(model_folder, methods="yarn,ntk:factor=2", original_length=512)["notes"]
    assert [note.split()[0] for note in notes if "extends nothing" in note] == ["yarn"]
