"""Judge what a model wrote."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

THINK, UNTHINK = "<think>", "</think>"
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_LETTER = rf"[^\W_{_UNSPACED}]"
SENTENCE = re.compile(r"[\s:*]*[^\s:*].*?(?:[.!?](?=\s)|[\u3002\n])")
LINE = re.compile(r"\s*\S.*?\n")


def without_thinking(text: str) -> str | None:
    """Return what follows the thinking, or None if the thinking has not ended."""
    answer = text.rpartition(UNTHINK)[2]
    return None if THINK in answer else answer


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold()
    grouped = r"(?<![0-9])[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])"
    return re.sub(grouped, lambda match: match[0].replace(",", ""), text)


def contains(text: str, answer: str) -> bool:
    """Whether the answer stands in the text as a whole word, and not inside a longer number."""
    word = re.escape(_plain(answer).strip())
    pattern = rf"(?<!{_LETTER})(?<![0-9]\.(?=[0-9])){word}(?!{_LETTER}|(?<=[0-9])\.[0-9])"
    return re.search(pattern, _plain(text)) is not None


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
    return [word for word in words if word not in ("a", "an", "the")] or words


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
