"""Perplexity: the loss on the same last tokens of a few passages, at each length."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch

from hf_posenc.evaluation.tasks.filler import Filler
from hf_posenc.evaluation.tasks.item import PERPLEXITY
from hf_posenc.evaluation.tasks.prompts import Prompt
from hf_posenc.evaluation.tasks.trial import Trial
from hf_posenc.lengths import parse_length


@dataclass(frozen=True)
class Perplexity:
    """The same last ``tokens`` at each length: by default 1024, or half of the shortest length."""

    name: ClassVar[str] = PERPLEXITY
    group: ClassVar[str] = PERPLEXITY

    tokens: int | None = None

    def __post_init__(self) -> None:
        if self.tokens is not None:
            object.__setattr__(self, "tokens", parse_length(self.tokens, "tokens"))


def passage_ends(
    text: Filler, length: int, count: int, scored: int, phase: float, earlier: Mapping[int, int]
) -> dict[int, int]:
    """Return the token at which each of up to ``count`` passages ends, by its index.

    Args:
        length: The tokens that a passage needs before its end.
        scored: The least distance between two ends, so that no token is scored twice.
        phase: From 0 to 1. It shifts the evenly spread ends.
        earlier: The ends in a run that this one extends. Those that have room are kept.
    """
    spans = text.spans(length)
    ends = {n: end for n, end in earlier.items() if any(a + length <= end <= b for a, b in spans)}
    candidates = text.endings(length, count, phase)
    if set(ends.values()) - set(candidates):
        candidates += text.endings(length, 8 * count, phase)
    free = [index for index in range(count) if index not in ends]
    for end in candidates:
        if free and all(abs(end - other) >= scored for other in ends.values()):
            ends[free.pop(0)] = end
    return dict(sorted(ends.items()))


def passage_trials(
    label: str,
    text: Filler,
    start: list[int],
    ends: Mapping[int, int],
    conditions: Mapping[int, str],
    scored: int,
) -> Iterator[Trial]:
    """Yield each passage at each length in ``conditions``, after the tokens in ``start``."""
    for index, end in ends.items():
        for length, condition in conditions.items():
            body = text.ids[end - length + len(start) : end]
            prompt = Prompt(torch.cat((torch.tensor(start, dtype=torch.int32), body)))
            key = label, PERPLEXITY, condition, length, None, index
            yield Trial(*key, prompt, scored, details={"text_end": end})
