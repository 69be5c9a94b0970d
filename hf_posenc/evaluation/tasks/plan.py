"""Turn settings into the trials that each method of one model goes through."""

import hashlib
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from hf_posenc.errors import InputError
from hf_posenc.evaluation.tasks import prompts
from hf_posenc.evaluation.tasks.catalog import Perplexity
from hf_posenc.evaluation.tasks.filler import Filler
from hf_posenc.evaluation.tasks.item import PERPLEXITY, QUESTIONS, REASONING, RETRIEVAL, Item
from hf_posenc.evaluation.tasks.prompts import Prompt, Prompter
from hf_posenc.evaluation.tasks.retrieval import Passkey
from hf_posenc.evaluation.tasks.settings import Settings

FULL, NO_FILLER, NO_PREMISES, SHORT = "full", "no-filler", "no-premises", "short"
IN_WINDOW = "in-window"
"""Perplexity's control, where every length lies past the window."""
SHORT_TOKENS, SHORT_PASSAGES = 512, 3
THINKING_TOKENS = 1024
_LARGE_BUDGET = 0.1


@dataclass(frozen=True, eq=False)
class Trial:
    """One prompt. ``tokens`` counts those that may be written, or with no item, that are scored."""

    task: str
    group: str
    condition: str
    length: int | None
    depth: float | None
    index: int
    prompt: Prompt
    tokens: int
    item: Item | None = None

    @property
    def key(self) -> dict[str, Any]:
        """What tells this trial from the others."""
        return {k: getattr(self, k) for k in ("task", "condition", "length", "depth", "index")}


class Plan:
    """The trials for one tokenizer. In ``trials``, neighbours share the longest beginnings."""

    def __init__(
        self,
        settings: Settings,
        tokenizer: Any,
        *,
        short_length: int | None,
        window: int | None = None,
    ) -> None:
        self._shortest = min(settings.lengths[0], window or settings.lengths[0])
        self.settings, self.prompter = settings, Prompter(tokenizer, settings.chat)
        self.notes: list[str] = []
        trials = list(self._questions())
        for label, task in settings.tasks.items():
            make = self._perplexity if isinstance(task, Perplexity) else self._task
            try:
                trials += make(label, task)
            except ValueError as error:
                raise InputError(f"Cannot build {label}: {error}") from error
        if short_length is not None:
            length = min(short_length, len(self._text.ids))
            trials += self._passages(SHORT, SHORT, [length], SHORT_PASSAGES, length - 1)
        self.in_order = trials
        self.trials = sorted(trials, key=lambda trial: trial.prompt.ids.numpy().tobytes())

    @property
    def digest(self) -> str:
        """A hash of all prompts and their answers."""
        found = hashlib.sha256()
        for trial in self.in_order:
            found.update(trial.prompt.ids.numpy().tobytes() + repr(trial.item).encode())
        return found.hexdigest()[:16]

    @cached_property
    def _text(self) -> Filler:
        if self.settings.text_cut:
            used = sum(map(len, self.settings.texts))
            self._note(f"Only the first {used:,} characters of the text are used.")
        return Filler.of(self.settings.texts, self.prompter.tokenizer)

    def _rng(self, *purpose: object) -> random.Random:
        return random.Random(repr((self.settings.seed, *purpose)))

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _budget(self, item: Item) -> int:
        """The tokens that an answer may take."""
        needed = sum(len(self.prompter.encode(f" {answer}")) + 2 for answer in item.answers)
        usual = needed + (8 if item.prefix else 32) + THINKING_TOKENS * self.prompter.thinks
        return 0 if item.choices else self.settings.max_new_tokens or usual

    def _draws(self, task: Any, depths: Sequence[float | None]) -> Iterator[tuple[Any, ...]]:
        """Yield a trial number, a depth, an item and its places, with twins next to each other."""
        for trial, depth in ((t, d) for t in itertools.count() for d in depths):
            twins = task.items(self._rng(task.name, trial, depth))
            twins = [twins] if isinstance(twins, Item) else twins
            if not isinstance(twins, Sequence) or {type(item) for item in twins} != {Item}:
                raise InputError(f"items() must return a list of hf_posenc.Item; got {twins!r}")
            for item in twins:
                at = depth if len(item.facts) == 1 else None
                places = prompts.places(item, at, self._rng(task.name, trial, depth, "places"))
                yield trial, at, item, places, len(twins)

    def _task(self, label: str, task: Any) -> Iterator[Trial]:
        settings = self.settings
        draws = self._draws(task, settings.depths)
        first = next(draws)
        item, count = first[2], settings.trials * len(settings.depths) * first[-1]
        group = REASONING if item.choices else RETRIEVAL
        # Without filler an item costs little, and many are needed to tell a score from chance.
        bare = max(count, 64 if item.choices else 16 if item.chance else 4)
        noise = task.noise if isinstance(task, Passkey) else None
        filler = Filler.repeating(noise, self.prompter.tokenizer) if noise else self._text
        if not noise and len(filler.ids) < settings.lengths[-1]:
            self._note(f"The filler text has only {len(filler.ids):,} tokens, so it repeats.")
        drawn = itertools.islice(itertools.chain([first], draws), bare)
        for index, (trial, depth, item, places, _) in enumerate(drawn):
            budget = self._budget(item)
            prompt = self.prompter.build(item, places)
            yield Trial(label, group, NO_FILLER, None, None, index, prompt, budget, item)
            if index >= count:
                continue
            passage = filler, 0.0 if noise else self._rng("passage", trial).random()
            for length in settings.lengths:
                prompt = self.prompter.build(item, places, passage, length, budget)
                if budget > max(_LARGE_BUDGET * length, 64):
                    self._note(
                        f"The room for an answer counts inside the length, so prompts of "
                        f"{length:,} hold only about {round(length - budget, -1):,} tokens."
                    )
                yield Trial(label, group, FULL, length, depth, index, prompt, budget, item)
            length = settings.lengths[0]
            prompt = self.prompter.build(item, places, passage, length, budget, blind=True)
            yield Trial(label, group, NO_PREMISES, length, None, index, prompt, budget, item)

    def _perplexity(self, label: str, task: Perplexity) -> Iterator[Trial]:
        lengths = self.settings.lengths
        scored = task.tokens or min(1024, self._shortest // 2)
        if not 0 < scored < self._shortest:
            what = "a length" if self._shortest == lengths[0] else "the window"
            raise InputError(f"{scored} scored tokens do not fit {what} of {self._shortest}")
        if (held := len(self._text.ids)) < lengths[-1]:
            raise InputError(
                f"the text has {held:,} tokens, fewer than the length of {lengths[-1]:,}. "
                "Give a longer one as `text`."
            )
        if all(b - a < lengths[-1] for a, b in self._text.documents):
            self._note("No document is as long as the longest length, so perplexity joins them.")
        with_control = sorted({self._shortest, *lengths})
        for trial in self._passages(label, FULL, with_control, self.settings.trials, scored):
            yield trial if trial.length in lengths else replace(trial, condition=IN_WINDOW)

    def _passages(
        self, label: str, condition: str, lengths: list[int], count: int, scored: int
    ) -> Iterator[Trial]:
        start = torch.tensor(self.prompter.start, dtype=torch.int32)
        ends: list[int] = []
        for end in self._text.endings(lengths[-1], count, self._rng(PERPLEXITY).random()):
            # Passages count as separate trials, so no token is scored twice.
            if not ends or end - ends[-1] >= scored:
                ends.append(end)
        if len(ends) < count and condition == FULL:
            self._note(f"The text holds only {len(ends)} of the {count} passages for perplexity.")
        for (index, end), length in itertools.product(enumerate(ends), lengths):
            ids = torch.cat((start, self._text.ids[end - length + len(start) : end]))
            yield Trial(
                label, PERPLEXITY, condition, length, None, index, Prompt(ids, [], [], []), scored
            )

    def _questions(self) -> Iterator[Trial]:
        """Ask each question as it is, and count it under the shortest length that holds it."""
        for index, (where, item) in enumerate(self.settings.questions.items()):
            budget = self.settings.max_new_tokens or 32 + THINKING_TOKENS * self.prompter.thinks
            prompt = self.prompter.build(item, [0])
            needed = len(prompt.ids) + budget
            if needed > self.settings.lengths[-1]:
                raise InputError(
                    f"{where} takes {needed:,} tokens with its answer, and nothing is truncated. "
                    "Add a length that holds it."
                )
            length = next(length for length in self.settings.lengths if length >= needed)
            yield Trial(QUESTIONS, QUESTIONS, FULL, length, None, index, prompt, budget, item)
            prompt = self.prompter.build(item, [0], blind=True)
            yield Trial(QUESTIONS, QUESTIONS, NO_PREMISES, None, None, index, prompt, budget, item)
