"""Judge what a model wrote."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hf_posenc.evaluation.results import CUT_OFF, DONE

THINK, UNTHINK = "<think>", "</think>"
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_LETTER = rf"[^\W_{_UNSPACED}]"
_ARTICLES = ("a", "an", "the")
SENTENCE = re.compile(r"[\s:*]*[^\s:*].*?(?:[.!?](?=\s)|[\u3002\n])")
LINE = re.compile(r"\s*\S.*?\n")


Scores = dict[str, Any]
"""``correct``, a ``score`` from 0 to 1 where an answer can be partly right, and other metrics."""


@dataclass(frozen=True)
class Grader:
    """Where the answer to one prompt ends, and how it is scored.

    Attributes:
        answers: The expected ones.
        metric: From the text of an answer to its scores.
        choices: If there are any, the model writes nothing, and the likeliest one is its answer.
        stop: The answer ends where this matches.
        complete: An answer that matches this does not count as cut off.
        stops_once_right: Whether no further text can make a right answer wrong.
    """

    answers: tuple[str, ...]
    metric: Callable[[str], Scores]
    choices: tuple[str, ...] = ()
    stop: re.Pattern[str] | None = None
    complete: re.Pattern[str] | None = SENTENCE
    stops_once_right: bool = False

    def is_finished(self, written: str) -> bool:
        """Whether the model need write no more."""
        if not (text := without_thinking(written)):
            return False
        stopped = bool(self.stop and self.stop.match(text))
        return stopped or (self.stops_once_right and self.metric(text)["correct"])

    def grade(self, written: str, *, ended: bool) -> dict[str, Any]:
        """Return the status, the answer and its scores. ``ended`` is false at the token limit."""
        text = without_thinking(written)
        if text and self.stop and (match := self.stop.match(text)):
            text, ended = match[0], True
        scores = self.metric(text or "")
        whole = ended or scores["correct"] or (self.complete and self.complete.match(text or ""))
        answer = (written if text is None else text).strip()
        return {"status": DONE if whole else CUT_OFF, "answer": answer, **scores}


def without_thinking(text: str) -> str | None:
    """Return what follows the thinking, or None if the thinking has not ended."""
    answer = text.rpartition(UNTHINK)[2]
    return None if THINK in answer else answer


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold()
    grouped = r"(?<![0-9])[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])"
    return re.sub(grouped, lambda match: match[0].replace(",", ""), text)


def _find(text: str, answer: str) -> re.Match[str] | None:
    word = r"\s+".join(map(re.escape, _plain(answer).split()))
    pattern = rf"(?<!{_LETTER})(?<![0-9]\.(?=[0-9])){word}(?!{_LETTER}|(?<=[0-9])\.[0-9])"
    return re.search(pattern, _plain(text))


def contains(text: str, answer: str) -> bool:
    """Whether the answer stands in the text as a whole word, and not inside a longer number."""
    return _find(text, answer) is not None


def mentions(text: str, answers: Sequence[str]) -> bool:
    """Whether the text contains any one answer, whatever its case, articles and punctuation."""
    words = _loose_words(text)
    for answer in answers:
        wanted = _loose_words(answer)
        windows = (words[n : n + len(wanted)] for n in range(len(words)))
        if contains(text, answer) or (wanted and wanted in windows):
            return True
    return exact_match(text, answers)


def _loose_words(text: str) -> list[str]:
    """Words and whole numbers, without articles."""
    words = re.findall(rf"[0-9]+(?:\.[0-9]+)+|[{_UNSPACED}]|{_LETTER}+[+#]*", _plain(text))
    return [word for word in words if word not in _ARTICLES]


def first_named(text: str, choices: Sequence[str]) -> str | None:
    """Return the choice that the text names first, if any."""
    found = [(match.start(), -len(c), c) for c in choices if (match := _find(text, c))]
    return min(found)[2] if found else None


def chosen_letter(text: str, choices: Mapping[str, str]) -> str | None:
    """Return the letter of the choice that a text makes, by that letter or else by its words."""
    # "A" and "I" before a lower-case word begin a sentence.
    letters = re.findall(r"(?<![\w'])(?![AI] (?!is\b)[a-z]|I')[A-Z](?!\w)", text)
    alone = text.strip(" \n().*").upper()
    if letter := next((letter for letter in (alone, *letters) if letter in choices), None):
        return letter
    named = first_named(text, list(choices.values()))
    return next((letter for letter, choice in choices.items() if choice == named), None)


def gives(text: str, answers: Sequence[str]) -> bool:
    """Whether the text has every answer, and does not hedge with other long numbers like them."""
    wanted = {_plain(answer).strip() for answer in answers}
    sizes = {len(answer) for answer in wanted if answer.isdigit()}
    others = set(re.findall("[0-9]{5,}", _plain(text))) - wanted
    return all(contains(text, a) for a in answers) and not sizes & set(map(len, others))


def _words(text: str) -> list[str]:
    """Words without case, punctuation and articles. In unspaced scripts, each character is one."""
    kept = "".join(c for c in _plain(text) if not unicodedata.category(c).startswith("P"))
    words = re.findall(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+", kept)
    return [word for word in words if word not in _ARTICLES] or words


def exact_match(text: str, answers: Sequence[str]) -> bool:
    """Whether the text has the words of any one answer, as in SQuAD."""
    return any(_words(text) == _words(answer) != [] for answer in answers)


def f1(text: str, answers: Sequence[str]) -> float:
    """Return the best harmonic mean of word precision and recall, as in SQuAD."""
    found, best = Counter(_words(text)), 0.0
    for wanted in (Counter(_words(answer)) for answer in answers):
        if common := (found & wanted).total():
            best = max(best, 2 * common / (found.total() + wanted.total()))
    return best
