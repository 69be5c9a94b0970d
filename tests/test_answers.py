"""Answers through shared prefixes, against plain calls; and how written answers are judged."""

import pytest
import tiny
import torch
from tiny import gap, logits

import hf_posenc
from hf_posenc.evaluation.running.local import Answerer
from hf_posenc.evaluation.tasks import scoring
from hf_posenc.evaluation.tasks.plan import FULL, Plan
from hf_posenc.evaluation.tasks.settings import Settings
from hf_posenc.forward.prefix_cache import CHUNK, PrefixCache


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(CHUNK, "cpu", 48)


def make_plan(tokenizer, **settings):
    usual = {"lengths": "300,400", "depths": "0.2,0.9", "trials": 1}
    return Plan(Settings.check(**usual | settings), tokenizer, short_length=None)


@pytest.mark.parametrize("method", ["none", "yarn", "dynamic-yarn", "auto"])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_answers_equal_those_of_plain_calls(method, family):
    model = hf_posenc.patch(tiny.model(family, max_position_embeddings=128), method, factor=4)
    tokenizer = tiny.tokenizer()
    plan = make_plan(tokenizer, tasks="passkey,syllogism,perplexity")
    answerer = Answerer(model, plan.prompter)
    for trial in (trial for trial in plan.trials if trial.condition == FULL):
        found, ids = answerer.answer(trial), trial.prompt.ids[None].long()
        if trial.item is None:
            labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - 150, -100)
            assert found["loss"] == pytest.approx(model(ids, labels=labels).loss.item(), abs=1e-4)
        elif trial.item.choices:
            for choice, expected in found["log_likelihoods"].items():
                added = tokenizer.encode(f" {choice}")
                scores = logits(model, torch.cat((ids, torch.tensor([added])), 1)).log_softmax(-1)
                plain = sum(scores[0, n - len(added) - 1, t] for n, t in enumerate(added))
                assert expected == pytest.approx(float(plain), abs=1e-3)
        else:
            plain = model.generate(ids, max_new_tokens=trial.tokens, eos_token_id=2)
            text = tokenizer.decode(plain[0, ids.shape[1] :]).replace("<pad>", " ")
            assert found["answer"]
            assert text.strip().startswith(found["answer"])


def test_a_prompt_reads_the_same_whatever_came_before_and_shares_its_beginning():
    model, ids = hf_posenc.patch(tiny.model(), factor=8).bfloat16(), tiny.tokens(250)[0].int()
    (fresh,) = PrefixCache(model).prefill(ids)
    cache, fed = PrefixCache(model), []
    list(cache.prefill(torch.cat((ids[:200], ids[:30]))))
    cache.extend([5, 6])
    model.model.embed_tokens.register_forward_hook(lambda _, args, __: fed.append(args[0].numel()))
    assert next(cache.prefill(ids)).equal(fresh)
    assert sum(fed) == 250 - 4 * 48
    (wide,) = PrefixCache(model).prefill(ids, sharing=100)
    fed.clear()
    assert next(cache.prefill(ids, sharing=100)).equal(wide)
    assert fed == [250 - 2 * 48]


def test_a_checkpoint_with_stock_dynamic_scaling_is_read_in_one_pass():
    def build():
        return tiny.model(
            rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
        )

    cache, ids = PrefixCache(build()), tiny.tokens(200)
    list(cache.prefill(ids[0].int()))
    (found,) = cache.prefill(ids[0, :120].int())
    assert gap(found, logits(build(), ids[:, :120])[0, -1:]) < 1e-4


def test_perplexity_makes_no_length_by_vocabulary_tensor():
    model, rows = tiny.model(max_position_embeddings=512), []
    model.lm_head.register_forward_hook(lambda _, __, output: rows.append(output.shape[1]))
    hf_posenc.evaluate(
        model, tiny.tokenizer(), methods="none", tasks="perplexity:tokens=500", lengths=512
    )
    assert sum(rows) == 3 * 500
    assert max(rows) <= 4 * 48


class Scripted:
    """A cache that writes a given text."""

    def __init__(self, ids):
        self.left = iter(ids)

    def prefill(self, ids, sharing):
        yield self.extend(ids)

    def extend(self, ids):
        return torch.eye(tiny.VOCABULARY)[next(self.left)][None]


@pytest.mark.parametrize(
    ("opening", "written", "correct", "status"),
    [
        ("", " KEY. More", True, "done"),
        ("", " surely KEY, I think<eos>", True, "done"),
        ("", " 9KEY. More", False, "done"),
        ("", " 11111. Or KEY.", False, "done"),
        ("", " 11111 or KEY. More", False, "done"),
        ("", ":\n\n**KEY**\nMore", True, "done"),
        ("", " let me see" * 20, False, "cut-off"),
        ("", "<think>KEY. Hm.</think> 5.<eos>", False, "done"),
        ("<think>", "It is KEY. Or not.</think>No idea.<eos>", False, "done"),
        ("<think>", "Hm. 1.</think>Sure! It is KEY.<eos>", True, "done"),
        ("<think>", "It is KEY. " * 20, False, "cut-off"),
    ],
)
def test_thinking_is_not_scored_and_cut_off_answers_are_told_apart(
    opening, written, correct, status
):
    tokenizer = tiny.tokenizer(chat_template="{{ messages[0].content }}\nbot:" + opening)
    plan = make_plan(tokenizer, max_new_tokens=48)
    trial, answerer = plan.trials[0], Answerer(tiny.model(), plan.prompter)
    answerer.cache = Scripted(tokenizer.encode(written.replace("KEY", trial.item.answers[0])))
    found = answerer.answer(trial)
    assert (found["correct"], found["status"]) == (correct, status)


@pytest.mark.parametrize(
    ("text", "answer", "found"),
    [
        ("The key is 12345.", "12345", True),
        ("**12,345**", "12345", True),
        ("11111,12345", "12345", True),
        ("\u5bc6\u7801\u662f12345\u3002", "12345", True),
        ("It is PARIS", "Paris", True),
        ("123456", "12345", False),
        ("12345.6", "12345", False),
        ("0.12345", "12345", False),
        ("1,012,345", "12345", False),
        ("Parisian", "Paris", False),
    ],
)
def test_an_answer_counts_as_a_whole_word(text, answer, found):
    assert scoring.contains(text, answer) == found


def test_exact_match_and_f1():
    assert scoring.exact_match(" the Eiffel  Tower.", ["Louvre", "Eiffel Tower"])
    assert not scoring.exact_match("Eiffel Tower, Paris", ["Eiffel Tower"])
    assert scoring.f1("Eiffel Tower, Paris", ["Louvre", "Eiffel Tower"]) == pytest.approx(0.8)
    assert scoring.f1("\u5317\u4eac\u5e02", ["\u5317\u4eac"]) == pytest.approx(0.8)
    assert scoring.f1("", ["a"]) == 0


def test_an_answer_may_hold_a_full_stop():
    class City:
        name = "city"

        def items(self, rng):
            texts = {"question": "Where?", "prefix": "In", "answers": "St. Louis"}
            return [hf_posenc.Item(facts="We are in St. Louis.", **texts)]

    plan = make_plan(tokenizer := tiny.tokenizer(), tasks=[City()])
    answerer = Answerer(tiny.model(), plan.prompter)
    answerer.cache = Scripted(tokenizer.encode(" St. Louis.<eos>"))
    assert answerer.answer(plan.trials[0])["correct"]


def test_prompts_do_not_change_with_the_date():
    tokenizer = tiny.tokenizer(chat_template="{{ strftime_now('%Y') }} {{ messages[0].content }}")
    assert tokenizer.decode(make_plan(tokenizer).trials[0].prompt.ids).startswith("2025 ")


def test_a_plan_notes_what_it_does_not_read(tmp_path):
    (path := tmp_path / "short.txt").write_text("Some words stand here. " * 35)
    plan = make_plan(
        tiny.tokenizer(),
        tasks="passkey,perplexity",
        depths="0%,50%,100%",
        trials=6,
        max_new_tokens=100,
        source=path,
    )
    assert plan.settings.depths == [0, 0.5, 1]
    assert "prompts of 400 hold only about 300 tokens" in " ".join(plan.notes)
    assert "of the 6 passages" in " ".join(plan.notes)
