"""The text of the encoding study: items of the evaluation's tasks, among characters of real prose.

A tiny model cannot learn to spell in a minute. So each made-up word or number of an item becomes
one of a few symbols, drawn anew for each item, and the wording between two of them is one token.
"""

import functools
import random
import re

import torch
from torch import Tensor

from hf_posenc import Item
from hf_posenc.data import text
from hf_posenc.evaluation.tasks import prompts
from hf_posenc.evaluation.tasks.catalog import choose_tasks

LENGTH = 64
TASKS = {
    task.name: task for task in choose_tasks("passkey,multi-key:distractors=1,reasoning").values()
}
CHARACTERS, SYMBOLS = 128, 5
SHORTEST, BARE_SHARE = 12, 0.4
SKEW, SKEWED_SHARE = 0.9, 0.7
_MADE_UP = re.compile(r"\b([bdfgklmnprstvz][aeiou][jkvxz][aeiou][bfgkpv]|\d{5})", re.IGNORECASE)


class Skewed(random.Random):
    """Takes the first of a few options with the added chance ``odds``.

    With even odds an answer is a parity of the wordings, which gives a gradient nothing to follow.
    """

    odds = 0.0

    def _randbelow(self, n: int) -> int:
        return 0 if n <= 4 and self.random() < self.odds else int(self.random() * n)


def _lines(item: Item) -> list[list[str]]:
    """Split the facts, the distractors and the question. Odd entries are made-up words."""
    lines = [*item.facts, *item.distractors, f"{item.question} {item.prefix}"]
    return [_MADE_UP.split(line) for line in lines]


@functools.cache
def wordings() -> dict[str, int]:
    rng = random.Random(0)
    items = (item for task in TASKS.values() for _ in range(100) for item in task.items(rng))
    found = {part for item in items for line in _lines(item) for part in line[::2] if part}
    return {part: CHARACTERS + SYMBOLS + n for n, part in enumerate(sorted(found))}


@functools.cache
def sizes() -> dict[str, int]:
    """Return the tokens that an item of each task needs."""
    rng = random.Random(0)
    return {
        name: max(
            sum(bool(p) for line in _lines(task.items(rng)[0]) for p in line) for _ in range(50)
        )
        for name, task in TASKS.items()
    }


@functools.cache
def prose(*, training: bool) -> bytes:
    return " ".join(" ".join(text.built_in(training=training)).split()).encode("ascii", "ignore")


def example(
    item: Item, length: int, rng: random.Random, *, training: bool, place: float | None = None
) -> tuple[list[int], int, list[int]]:
    """Return ``length`` tokens that end in the question, the answer, and the symbols to pick from.

    The facts are spread through the prose, or all stand at ``place``, a share of it.
    """
    split = _lines(item)
    words = sorted({word.lower() for line in split for word in line[1::2]})
    symbols = dict(zip(words, rng.sample(range(SYMBOLS), len(words)), strict=True))

    def symbol(word: str) -> int:
        return CHARACTERS + symbols[word.lower()]

    *lines, question = (
        [symbol(part) if n % 2 else wordings()[part] for n, part in enumerate(line) if part]
        for line in split
    )
    room, source = length - sum(map(len, lines)) - len(question), prose(training=training)
    assert room >= 0, f"{item} does not fit in {length} tokens"
    places = prompts.places(item, place, rng) if place is None else [place] * len(lines)
    end = rng.randrange(8 * LENGTH, len(source))
    ids = list(source[end - room : end])
    for n in sorted(rng.sample(range(len(lines)), len(lines)), key=places.__getitem__)[::-1]:
        at = round(places[n] * room)
        ids[at:at] = lines[n]
    answer, *choices = (symbol(_MADE_UP.findall(t)[-1]) for t in (*item.answers, *item.choices))
    return ids + question, answer, choices or [CHARACTERS + n for n in range(SYMBOLS)]


@functools.lru_cache(1)
def training_batches(seed: int, steps: int, tokens: int) -> list[dict[str, Tensor]]:
    """Return batches of about ``tokens`` tokens. Lengths vary, so no answer has a fixed position.

    The first batches hold little prose, and so many items, whose wordings are skewed. Then the
    lengths grow, and the skew fades.
    """
    rng, batches = random.Random(f"training {seed}"), []
    drawn = Skewed(f"items {seed}")
    for step in range(steps):
        grown = min(max(step / steps - BARE_SHARE, 0) * 4, 1)
        length = min(round(rng.uniform(SHORTEST, LENGTH // 2) * (1 + 1.3 * grown)), LENGTH)
        fitting = [task for task in TASKS if sizes()[task] <= length]
        drawn.odds = SKEW * max(1 - step / steps / SKEWED_SHARE, 0)
        tasks = (TASKS[name] for name in rng.choices(fitting, k=tokens // length))
        items = (rng.choice(task.items(drawn)) for task in tasks)
        ids, answers, _ = zip(*(example(i, length, rng, training=True) for i in items), strict=True)
        batches.append({"input_ids": torch.tensor(ids), "answers": torch.tensor(answers)})
    return batches


@functools.cache
def questions(task: str, length: int, count: int, place: float | None = None) -> list[Tensor]:
    """Return the ids, answers and choices of ``count`` items. Twins differ in one premise alone."""
    rng, found = random.Random(f"evaluation {task}"), []
    while len(found) < count:
        seed = rng.random()
        for item in TASKS[task].items(rng):
            found.append(example(item, length, random.Random(seed), training=False, place=place))
    return [torch.tensor(column) for column in zip(*found, strict=True)]


def passages(length: int, count: int) -> Tensor:
    """Return prose that training never saw. Passages end at the same places at each length."""
    source = prose(training=False)
    ends = random.Random("passages").sample(range(8 * LENGTH, len(source)), count)
    return torch.tensor([list(source[end - length : end]) for end in ends])
