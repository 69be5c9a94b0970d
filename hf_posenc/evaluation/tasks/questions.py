"""A user's own questions: rows with a context, a question and answers."""

from typing import Any

from hf_posenc.checks import PathLike
from hf_posenc.data import text
from hf_posenc.errors import InputError
from hf_posenc.evaluation.tasks.item import Item


def read_questions(path: PathLike) -> dict[str, Item]:
    """Return the questions by where they stand. Any one of an item's answers is right."""
    questions = {}
    for where, row in text.rows(path):
        context, question = (_text(row.get(key), key, where) for key in ("context", "question"))
        answers = row.get("answers", row.get("answer"))
        if isinstance(answers, dict):
            answers = answers.get("text")
        answers = answers if isinstance(answers, list) and answers else [answers]
        questions[where] = Item(
            facts=[context],
            question=f"\nAnswer in a few words.\nQuestion: {question}",
            prefix="Answer:",
            answers=[_text(answer, "answers", where) for answer in answers],
        )
    if not questions:
        raise InputError(f"{path} holds no questions")
    return questions


def _text(value: Any, key: str, where: str) -> str:
    if type(value) not in (str, int, float) or not str(value).strip():
        raise InputError(
            f"{where} needs text under {key!r}; each row has context, question, answers"
        )
    return text.clean(str(value), where)
