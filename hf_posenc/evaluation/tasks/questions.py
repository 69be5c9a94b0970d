"""Turn a user's own questions into trials, with their template and their scorer."""

import numbers
import pkgutil
import re
import runpy
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.evaluation.tasks import filler, scoring
from hf_posenc.evaluation.tasks.item import QUESTIONS
from hf_posenc.evaluation.tasks.prompts import Prompt, Prompter, common_prefix
from hf_posenc.evaluation.tasks.question_files import Question, choose_columns, read_questions
from hf_posenc.evaluation.tasks.scoring import Grader, Scores
from hf_posenc.evaluation.tasks.trial import FULL, NO_PREMISES, THINKING_TOKENS, Trial, excerpt

Scorer = Callable[[str, list[str]], float]
"""From an answer and the expected ones to a score from 0 to 1."""
METRICS = ("contains", "exact_match", "f1")
_TEMPLATE = "{context}\n\nAnswer in a few words.\nQuestion: {question}"
_CHOICE_TEMPLATE = "{context}\n\nQuestion: {question}\n{choices}\nAnswer with the letter alone."
_FIELD = re.compile(r"\{(\w+)\}")
_ANSWER_TOKENS, _CHAT_ANSWER_TOKENS = 32, 64
_LEAST_SHARED = 128


@dataclass(frozen=True)
class QuestionSet:
    """The questions that have an answer, and how they are asked and scored."""

    questions: list[Question]
    unanswered: int
    columns: dict[str, str]
    template: str | None
    scorer: Scorer | None
    scorer_name: str | None

    @classmethod
    def read(
        cls,
        path: checks.PathLike,
        columns: str | Mapping[str, str] | None = None,
        template: str | None = None,
        scorer: str | Scorer | None = None,
    ) -> "QuestionSet":
        """Check the keywords of ``evaluate`` that concern questions, and read the file.

        Raises:
            InputError: The file, the template or the scorer cannot be used.
        """
        found = read_questions(path, named := choose_columns(columns))
        questions = [question for question in found if question.answers]
        if template is not None:
            _check_template(template, questions)
        function, name = _choose_scorer(scorer)
        own = cls(questions, len(found) - len(questions), named, template, function, name)
        own._scores(questions[0].answers[0], questions[0], "contains")
        return own

    @property
    def digest(self) -> str:
        """A hash of the questions, wherever their file lies."""
        return filler.digest(repr(replace(question, where="")) for question in self.questions)

    def metric(self, *, chat: bool) -> str:
        """Return the name of the score that comes first."""
        lists = any(question.needs_all for question in self.questions)
        return self.scorer_name or ("contains" if chat or lists else "exact_match")

    def trials(
        self, prompter: Prompter, lengths: list[int], max_new_tokens: int | None
    ) -> list[Trial]:
        """Ask each question as it is, under the shortest length that holds it, and without context.

        Raises:
            InputError: A question is longer than every length.
        """
        prompts = [self._prompt(question, prompter) for question in self.questions]
        prompts = _with_shared_documents(self.questions, prompts)
        trials, too_long, metric = [], [], self.metric(chat=prompter.chat)
        for index, (question, prompt) in enumerate(zip(self.questions, prompts, strict=True)):
            listed = len(prompter.encode(", ".join(question.answers))) * question.needs_all
            thinking = THINKING_TOKENS * prompter.thinks
            budget = max_new_tokens or _ANSWER_TOKENS + listed + thinking
            if (needed := len(prompt.ids) + budget) > lengths[-1]:
                too_long.append((needed, question.where))
                continue
            length = next(length for length in lengths if length >= needed)
            if prompter.chat and not max_new_tokens:
                budget += min(_CHAT_ANSWER_TOKENS - _ANSWER_TOKENS, length - needed)
            key = QUESTIONS, QUESTIONS, FULL, length, None, index
            grader, details = self._grader(question, prompter, metric), _details(question, metric)
            trial = Trial(*key, prompt, budget, grader, details=details)
            trials.append(trial)
            if question.context and question.question:
                prompt = self._prompt(replace(question, context=""), prompter)
                trials.append(replace(trial, condition=NO_PREMISES, length=None, prompt=prompt))
        if too_long:
            needed, where = max(too_long)
            raise InputError(
                f"{where} takes {needed:,} tokens with its answer, and nothing is truncated. "
                f"{len(too_long):,} of the {len(prompts):,} questions fit no length. "
                f"Add one of at least {needed} to `lengths`."
            )
        return trials

    def _prompt(self, question: Question, prompter: Prompter) -> Prompt:
        choices = "\n".join(f"{letter}. {text}" for letter, text in question.choices.items())
        fields = {"context": question.context or "", "choices": choices}
        fields |= dict.fromkeys(("question", "input"), question.question)
        template, prefix = self.template, question.prefix
        if template is None and question.context is None and not choices:
            template = "{question}"
        elif template is None:
            template, prefix = _CHOICE_TEMPLATE if choices else _TEMPLATE, prefix or "Answer:"
        elif "{choices}" not in template and choices:
            fields |= dict.fromkeys(("question", "input"), f"{question.question}\n{choices}")
        text = _FIELD.sub(lambda field: fields[field[1]], template)
        messages = [*question.history, {"role": "user", "content": text}]
        letters = list(question.choices) if prompter.likelihoods else []
        return prompter.from_messages(messages, prefix, letters)

    def _grader(self, question: Question, prompter: Prompter, metric: str) -> Grader:
        return Grader(
            question.answers,
            lambda text: self._scores(text, question, metric),
            choices=tuple(question.choices) if prompter.likelihoods else (),
            # A base model goes on with a question of its own.
            stop=None if prompter.chat or question.needs_all else scoring.LINE,
            complete=None,
        )

    def _scores(self, text: str, question: Question, metric: str) -> Scores:
        answers = question.answers
        if question.choices:
            right = scoring.chosen_letter(text, question.choices) in answers
            scores: Scores = {"contains": right, "exact_match": right, "f1": float(right)}
        elif question.needs_all:
            share = sum(scoring.mentions(text, [answer]) for answer in answers) / len(answers)
            joined = [" ".join(answers)]
            scores = {"contains": share == 1, "exact_match": scoring.exact_match(text, joined)}
            scores |= {"f1": scoring.f1(text, joined)} | (
                {"score": share} if metric == "contains" else {}
            )
        else:
            line = text.strip().partition("\n")[0]
            scores = {
                "contains": scoring.mentions(text, answers),
                "exact_match": scoring.exact_match(line, answers),
                "f1": scoring.f1(line, answers),
            }
        if self.scorer is not None:
            scores["score"] = _checked(self.scorer(text.strip(), list(answers)), question)
        elif metric == "f1":
            scores["score"] = scores["f1"]
        return {"correct": scores.get("score", scores.get(metric)) == 1} | scores


def _details(question: Question, metric: str) -> dict[str, Any]:
    return {
        "metric": metric,
        "id": question.id,
        "category": question.category,
        "facts": [excerpt(question.context)] if question.context else [],
        "question": question.question if question.context else excerpt(question.question, end=True),
        **({"choices": question.choices} if question.choices else {}),
        "chance": len(question.answers) / len(question.choices) if question.choices else 0.0,
    }


def _with_shared_documents(questions: list[Question], prompts: list[Prompt]) -> list[Prompt]:
    """Mark where the prompts on one document part, so that it is prefilled once."""
    documents, found = defaultdict(list), list(prompts)
    for n, (question, prompt) in enumerate(zip(questions, prompts, strict=True)):
        documents[question.context, prompt.ids[:_LEAST_SHARED].numpy().tobytes()].append(n)
    for members in documents.values():
        shared = common_prefix([prompts[n] for n in members])
        for n in members if len(members) > 1 else ():
            found[n] = replace(prompts[n], splits=[shared])
    return found


def _check_template(template: str, questions: list[Question]) -> None:
    fields = set(_FIELD.findall(str(template)))
    if unknown := fields - {"context", "question", "input", "choices"}:
        raise InputError(
            f"prompt_template holds {{{min(unknown)}}}. "
            "It may hold {context}, {question} and {choices}."
        )
    if "context" not in fields and any(question.context for question in questions):
        raise InputError("prompt_template lacks {context}, so the model would never see it")
    if not fields & {"question", "input"} and any(question.question for question in questions):
        raise InputError("prompt_template lacks {question}, so the model would never see it")


def _choose_scorer(scorer: str | Scorer | None) -> tuple[Scorer | None, str | None]:
    """Return the user's function, unless they name a metric of ours, and its name."""
    if scorer is None:
        return None, None
    if callable(scorer):
        return scorer, getattr(scorer, "__name__", type(scorer).__name__)
    source, _, name = str(scorer).rpartition(":")
    if not source:
        return None, checks.known_name(scorer, [*METRICS, "FILE.py:FUNCTION"], "scorer")
    try:
        if source.endswith(".py"):
            function = runpy.run_path(str(Path(source).expanduser())).get(name)
        else:
            function = pkgutil.resolve_name(scorer)
    except (AttributeError, ImportError, OSError, SyntaxError, ValueError) as error:
        raise InputError(f"Cannot load the scorer {scorer}: {error}") from error
    if not callable(function):
        raise InputError(f"{source} has no function {name!r}")
    return function, scorer


def _checked(score: Any, question: Question) -> float:
    score = score.item() if hasattr(score, "item") else score
    if not isinstance(score, numbers.Real) or not 0 <= float(score) <= 1:
        raise InputError(
            f"A scorer returns True, False or a number from 0 to 1; for {question.where} "
            f"it gave {score!r}"
        )
    return float(score)
