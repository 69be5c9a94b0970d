"""Recall examples that are dense with facts which look alike, and with questions on them.

Past its window a model can still copy a lone fact. What it loses is the choice among facts that
differ only in a name, so that is what these examples teach.
"""

import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

import torch

from hf_posenc.training.documents import Tokens
from hf_posenc.training.facts import Fact


class LookAlikes(NamedTuple):
    """A sequence, and where its facts and its answers stand. The facts are in rising order."""

    sequence: Tokens
    facts: list[slice]
    answers: list[slice]


def with_look_alikes(
    sequence: Tokens,
    facts: list[Fact],
    ends: list[int],
    encode: Callable[[str], list[int]],
    rng: random.Random,
    *,
    room: int,
) -> LookAlikes:
    """Write facts all over a sequence, and questions on them just before each of ``ends``.

    Only the answers are scored, since nothing foretells the rest. No fact is asked twice, as the
    second answer could be copied from the first.

    Args:
        sequence: The text to write over. The result has the same length.
        facts: The facts to state. Those that find no free place are left out.
        ends: Where the groups of questions end, in rising order.
        encode: It tokenizes a text, with no special tokens.
        rng: The source of all choices.
        room: The most tokens in a group of questions.
    """
    found = Tokens(sequence.ids.clone(), sequence.scored.clone())

    def write(ids: list[int], start: int, *, scored: bool) -> slice:
        span = slice(start, start + len(ids))
        found.ids[span], found.scored[span] = torch.tensor(ids), scored
        return span

    # The first token stays, as it may be the one that starts every text.
    is_free = torch.arange(len(sequence)) > 0
    for end in ends:
        is_free[max(end - room, 0) : end] = False
    statements = [encode(fact.statement()) for fact in facts]
    starts = _starts([len(ids) for ids in statements], is_free.nonzero()[:, 0].tolist(), rng)
    stated = [
        (facts[number], write(statements[number], start, scored=False))
        for number, start in starts.items()
    ]

    answers, unasked = [], rng.sample(stated, len(stated))
    # The last questions choose first, or the early ones would use up the facts that are farthest.
    for previous_end, end in reversed(list(itertools.pairwise([1, *ends]))):
        first = max(end - room, previous_end)
        for fact, span in [pair for pair in unasked if pair[1].stop <= first]:
            text = fact.question(rng)
            cue = encode(text)
            # On its own, the value would get another first token from some tokenizers.
            value = encode(f"{text} {fact.fields['value']}")[len(cue) :]
            if end - len(value) - len(cue) < first:
                break
            answer = write(value, end - len(value), scored=True)
            end = write(cue, answer.start - len(cue), scored=False).start
            answers.append(answer)
            unasked.remove((fact, span))
    return LookAlikes(found, [span for _, span in stated], answers)


def _starts(lengths: list[int], free: list[int], rng: random.Random) -> dict[int, int]:
    """Spread spans of these lengths over the ``free`` indices, in order and with random gaps.

    Returns:
        The first index of each span, by its number. A span for which no room is left has none, and
        nor has one that would fall across an index that is not free.
    """
    totals = [total for total in itertools.accumulate(lengths, initial=0) if total <= len(free)]
    gaps = sorted(rng.randint(0, len(free) - totals[-1]) for _ in totals[1:])
    found = {}
    for number, gap in enumerate(gaps):
        first, last = free[gap + totals[number]], free[gap + totals[number + 1] - 1]
        if last - first < lengths[number]:
            found[number] = first
    return found
