"""Build prompts in tokens, to a stated length. Nothing is ever cut to fit."""

import random
import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from hf_posenc.errors import InputError
from hf_posenc.evaluation.tasks.filler import Filler
from hf_posenc.evaluation.tasks.item import Item
from hf_posenc.evaluation.tasks.scoring import THINK, UNTHINK

_MARK = "<hf_posenc content>"
_DATE_CALL = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_TODAY = datetime(2025, 1, 1)
_SNAP_SHARE, _SNAP_LEAST = 0.02, 4


@dataclass(frozen=True, eq=False)
class Prompt:
    """Tokens, where each fact starts and ends, and the tokens of each choice."""

    ids: Tensor
    offsets: list[int]
    ends: list[int]
    choices: list[list[int]]


def dated_template(tokenizer: Any) -> str:
    """Fix the date that some chat templates state, so that a run resumes on another day."""
    own = tokenizer.get_chat_template()
    return _DATE_CALL.sub(lambda call: repr(_TODAY.strftime(call[2])), own)


class Prompter:
    """One tokenizer's way of framing a question, with its chat template or without."""

    def __init__(self, tokenizer: Any, chat: bool | None) -> None:
        self.tokenizer = tokenizer
        templated = bool(getattr(tokenizer, "chat_template", None))
        if chat and not templated:
            raise InputError("Chat mode was asked for, and the tokenizer has no chat template")
        self.chat = templated if chat is None else chat
        bos = tokenizer.bos_token_id
        self.start: list[int] = [bos] if tokenizer.encode("a")[0] == bos else []
        self._open, self._close, self.thinks = self.start, [], False
        if self.chat:
            before, after = self._template()
            self._open = tokenizer.encode(before, add_special_tokens=False)
            self._close = tokenizer.encode(after, add_special_tokens=False)
            self.thinks = after.rfind(THINK) > after.rfind(UNTHINK)

    def _template(self) -> list[str]:
        try:
            text = self.tokenizer.apply_chat_template(
                [{"role": "user", "content": _MARK}],
                add_generation_prompt=True,
                tokenize=False,
                enable_thinking=False,
                chat_template=dated_template(self.tokenizer),
            )
        except TemplateError as error:
            raise InputError(f"The chat template fails: {error}. Try chat=False.") from error
        if text.count(_MARK) != 1:
            raise InputError("The chat template does not hold the message once. Try chat=False.")
        return list(text.split(_MARK))

    def encode(self, text: str) -> list[int]:
        """Tokenize text, in which nothing counts as a special token."""
        return list(
            self.tokenizer.encode(
                text, add_special_tokens=False, split_special_tokens=True, verbose=False
            )
        )

    def _ending(self, item: Item) -> tuple[list[int], list[list[int]]]:
        """Return the question with the start of its answer, and what each choice adds to that."""
        if self.chat:
            ids, lead = self.encode(f"\n{item.question}") + self._close, item.prefix
        else:
            ids, lead = [], f"\n{item.question} {item.prefix}".rstrip()
        if self.thinks and not item.choices:
            return ids, []
        if self.thinks:
            ids += self.tokenizer.encode(f"{UNTHINK}\n\n", add_special_tokens=False)
        forms = [self.encode(lead), *(self.encode(f"{lead} {c}".lstrip(" ")) for c in item.choices)]
        common = len(forms[0])
        while any(form[:common] != forms[0][:common] for form in forms):
            common -= 1
        return ids + forms[0][:common], [form[common:] for form in forms[1:]]

    def build(
        self,
        item: Item,
        places: list[float],
        passage: tuple[Filler, float] | None = None,
        length: int = 0,
        budget: int = 0,
        *,
        blind: bool = False,
    ) -> Prompt:
        """Put the facts, and then the distractors, at ``places``, which are shares of the filler.

        Prompt and answer together fill ``length``. With no passage, there is no filler.
        A ``blind`` prompt has no facts.
        """
        head = self._open + (self.encode(f"{item.instruction}\n") if item.instruction else [])
        tail, choices = self._ending(item)
        texts = [*item.facts, *item.distractors]
        order = sorted(range(len(item.facts) * blind, len(texts)), key=places.__getitem__)
        if passage is None:
            lines = [self.encode(texts[n] + "\n" * (n != order[-1])) for n in order]
            filler = Filler(torch.zeros(0, dtype=torch.int32), torch.zeros(0), [])
        else:
            lines = [self.encode(f"\n{texts[n]}\n") for n in order]
            needed = (
                len(head)
                + sum(map(len, lines))
                + len(tail)
                + max(map(len, choices), default=budget)
            )
            if needed > length:
                raise InputError(
                    f"its question, facts and answer take {needed} tokens, more than the length "
                    f"of {length}"
                )
            filler = passage[0].passage(passage[1], length - needed)
        room, cut, offsets, ends = len(filler.ids), 0, [], []
        parts = [torch.tensor(head, dtype=torch.int32)]
        for n, line in zip(order, lines, strict=True):
            reach = max(int(_SNAP_SHARE * room), _SNAP_LEAST)
            at = max(filler.nearest_break(round(places[n] * room), reach), cut)
            parts.append(filler.ids[cut:at])
            if n < len(item.facts):
                offsets.append(sum(map(len, parts)))
                ends.append(offsets[-1] + len(line))
            parts.append(torch.tensor(line, dtype=torch.int32))
            cut = at
        parts += [filler.ids[cut:], torch.tensor(tail, dtype=torch.int32)]
        return Prompt(torch.cat(parts), offsets, ends, choices)


def places(item: Item, depth: float | None, rng: random.Random) -> list[float]:
    """Return where an item's facts and distractors go. Each fact has an equal stretch."""
    count = len(item.facts)
    spread = [(n + rng.random()) / count for n in range(count)]
    return ([depth] if depth is not None else spread) + [rng.random() for _ in item.distractors]
