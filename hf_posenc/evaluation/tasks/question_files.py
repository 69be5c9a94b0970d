"""Read a user's questions: plain rows, SQuAD, LongBench v1 and v2, RULER's files, or chats."""

import ast
import contextlib
import string
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hf_posenc import checks
from hf_posenc.data import loaders, shapes
from hf_posenc.errors import InputError
from hf_posenc.schemes.specs import listed

COLUMNS = {
    "context": ("context", "passage", "document", "article", "story"),
    "question": ("question", "input", "query", "prompt", "messages", "conversations"),
    "answers": (
        *("answers", "answer", "outputs", "output", "target", "ideal", "ground_truth"),
        *("reference", "expected", "label"),
    ),
    "choices": ("choices", "options"),
    "id": ("id", "_id", "qid", "question_id", "index"),
    "category": ("category", "dataset", "domain", "task", "subject", "type"),
}
"""The names under which each part of a question is looked for, in order."""
_LETTERS = string.ascii_uppercase
_RULER_QA = "Answer the question based on the given documents"


@dataclass(frozen=True)
class Question:
    """One of a user's questions.

    Attributes:
        where: Its place in the file, for messages.
        context: The document, or None if ``question`` is the whole prompt.
        answers: Any one is right, unless ``needs_all``. With ``choices``, they are letters.
        choices: The text of each choice, by its letter.
        history: The turns of a chat before the question.
        prefix: The start of the answer, which the file gives.
    """

    where: str
    id: str | None
    category: str | None
    context: str | None
    question: str
    answers: tuple[str, ...]
    choices: dict[str, str]
    history: list[dict[str, str]]
    prefix: str
    needs_all: bool


def choose_columns(columns: str | Mapping[str, str] | None) -> dict[str, str]:
    """Return the user's names for columns, from a mapping or from ``context=doc,answers=gold``."""
    if columns is None or isinstance(columns, Mapping):
        pairs = [[part, name] for part, name in (columns or {}).items()]
    else:
        pairs = [str(pair).split("=", 1) for pair in listed(columns, "columns")]
    if any(len(pair) < 2 for pair in pairs):
        raise InputError(f"`columns` goes as in context=doc,answers=gold; got {columns!r}")
    spellings = {"answer": "answers"}
    parts = (spellings.get(part.strip().lower(), part) for part, _ in pairs)
    return {
        checks.known_name(part, COLUMNS, "part of a question"): str(name).strip().lower()
        for part, (_, name) in zip(parts, pairs, strict=True)
    }


def read_questions(path: checks.PathLike, columns: dict[str, str]) -> list[Question]:
    """Read all questions of a source, those without an answer too.

    Args:
        path: A file, a folder of files, or the name of a dataset.
        columns: The column of each part in ``COLUMNS`` that has no usual name.

    Raises:
        InputError: A row lacks a part or holds a wrong type, or no question has an answer.
    """
    rows = [flat for where, row in loaders.rows(path) for flat in _flattened(row, where)]
    held = list(dict.fromkeys(name for _, row in rows for name in row))
    for name in columns.values():
        if rows and name not in held:
            raise InputError(f"{path} has no column {name!r}. Its columns are: {', '.join(held)}.")
    questions = [_question(row, columns, where) for where, row in rows]
    if not any(question.answers for question in questions):
        raise InputError(f"{path} holds no questions" + " that have an answer" * bool(questions))
    return questions


def _flattened(row: dict[str, Any], where: str) -> Iterator[loaders.Row]:
    """Undo SQuAD's nesting: articles under ``data``, ``paragraphs``, and then ``qas``."""
    for name in ("data", "paragraphs", "qas"):
        if isinstance(inner := row.get(name), list) and all(isinstance(r, dict) for r in inner):
            outer = {key: value for key, value in row.items() if key != name}
            for number, child in enumerate(inner, 1):
                place = f"{where}, {name} {number}"
                yield from _flattened(outer | loaders.lower_case_keys(child, place), place)
            return
    yield where, row


def _question(row: dict[str, Any], columns: dict[str, str], where: str) -> Question:
    names = {}
    for part, usual in COLUMNS.items():
        free = [name for name in usual if name in row and name not in columns.values()]
        filled = [name for name in free if row[name] not in (None, "")]
        names[part] = columns.get(part) or next(iter(filled + free), "")
    context, asked, answers = (row.get(names[part]) for part in ("context", "question", "answers"))

    def lacking(part: str) -> InputError:
        return InputError(
            f"{where} has no {part}. Its columns are: {', '.join(row)}. "
            f"Name the right one, as in columns={part}=NAME"
        )

    history = _chat(asked, names["question"], where)
    if history and history[-1]["role"] == "assistant":
        reply = history.pop()["content"]
        answers = answers if names["answers"] else reply
    elif not names["answers"]:
        raise lacking("answers")
    if history and history[-1]["role"] != "user":
        raise InputError(f"{where}: a chat must end with the user's question, or with its answer")
    question = history.pop()["content"] if history else _text(asked, "question", where)
    whole_prompt = names["question"] in ("input", "prompt", "messages", "conversations")
    if names["context"] and not (context := _text(context, "context", where)):
        raise InputError(f"{where} has an empty context")
    if not names["context"] and not whole_prompt and "question" not in columns:
        raise lacking("context")
    # LongBench leaves `input` empty in its tasks that summarise.
    if not question and not (context and names["question"] == "input"):
        raise lacking("question")
    choices = _choices(row, names["choices"], where)
    texts = _answers(answers, where)
    return Question(
        where=where,
        id=_text(row.get(names["id"]), "id", where) or None,
        category=_text(row.get(names["category"]), "category", where) or None,
        context=context,
        question=question,
        answers=tuple(_letter(text, choices, where) for text in texts) if choices else texts,
        choices=choices,
        history=history,
        prefix=_text(row.get("answer_prefix", row.get("gen_prefix")), "answer_prefix", where),
        # RULER lists all that must be found, but for its QA tasks, where any one will do.
        needs_all=names["answers"] == "outputs" and not context and _RULER_QA not in question,
    )


def _chat(value: Any, name: str, where: str) -> list[dict[str, str]]:
    """Return the turns of a conversation, or none if the value is not one."""
    if not isinstance(value, list) and name not in ("messages", "conversations"):
        return []
    entry = shapes.entry_of({"messages": value}, "messages", where)
    turns = entry.messages if isinstance(entry, shapes.Conversation) else []
    if any(turn.get("tool_calls") for turn in turns):
        raise InputError(f"{where} holds calls of tools, which a question cannot have")
    return [{"role": turn["role"], "content": turn["content"]} for turn in turns]


def _unpacked(value: Any) -> Any:
    """Return the list or object that a cell of a table spells out, or else the value."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError):
            return found if isinstance(found := ast.literal_eval(value), list | dict) else value
    return value


def _answers(value: Any, where: str) -> tuple[str, ...]:
    value = _unpacked(value)
    value = value.get("text", value) if isinstance(value, dict) else value
    values = value if isinstance(value, list) else [value]
    values = [v.get("text", v) if isinstance(v, dict) else v for v in values]
    return tuple(dict.fromkeys(filter(None, (_text(v, "answers", where) for v in values))))


def _choices(row: dict[str, Any], name: str, where: str) -> dict[str, str]:
    """Return the choices in one column, or in one each: ``choice_A``, ``option_A`` or ``A``."""
    value = _unpacked(row.get(name))
    if isinstance(value, dict):
        value = value.get("text", list(value.values()))
    for stem in ("choice_", "option_", ""):
        if not value and f"{stem}a" in row and f"{stem}b" in row:
            columns = (stem + letter for letter in _LETTERS.lower())
            value = [row.get(column) for column in columns]
    if not value:
        return {}
    texts = [_text(v, "choices", where) for v in value] if isinstance(value, list) else []
    if not 1 < sum(map(bool, texts)) <= len(texts) <= len(_LETTERS):
        raise InputError(f"{where}: the choices must be a list of 2 to {len(_LETTERS)} texts")
    return {letter: text for letter, text in zip(_LETTERS, texts, strict=False) if text}


def _letter(answer: str, choices: dict[str, str], where: str) -> str:
    """Return the letter of a choice that is given by its letter, its text, or its index from 0."""
    if (letter := answer.strip("().").upper()) in choices:
        return letter
    found = {letter for letter, text in choices.items() if text.casefold() == answer.casefold()}
    found |= {letter for letter in choices if str(_LETTERS.index(letter)) == answer}
    if len(found) != 1:
        raise InputError(
            f"{where}: the answer {answer!r} names {'several' if found else 'none'} of the "
            "choices. Give its letter, its text, or its index from 0."
        )
    return found.pop()


def _text(value: Any, part: str, where: str) -> str:
    if isinstance(value, list) and part == "context":
        return "\n\n".join(_text(paragraph, part, where) for paragraph in value)
    if value is not None and not isinstance(value, str | int | float):
        raise InputError(f"{where} needs text as its {part}; got a {type(value).__name__}")
    return shapes.clean("" if value is None else str(value), where)
