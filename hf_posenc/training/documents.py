"""Documents and conversations as tokens, each marked as scored or not."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from hf_posenc.data.text import Conversation
from hf_posenc.errors import InputError
from hf_posenc.evaluation.tasks.prompts import dated_template

_STAND_IN = "\ue000"


@dataclass(frozen=True, eq=False)
class Tokens:
    """``ids``, and whether there is a loss on predicting each, both ``[N]``."""

    ids: Tensor
    scored: Tensor

    @classmethod
    def of(cls, ids: list[int], *, scored: bool = True) -> "Tokens":
        return cls(torch.tensor(ids, dtype=torch.int32), torch.full((len(ids),), scored))

    @classmethod
    def joined(cls, parts: Iterable["Tokens"]) -> "Tokens":
        ids, scored = zip(*((part.ids, part.scored) for part in parts), strict=True)
        return cls(torch.cat(ids), torch.cat(scored))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, span: slice | Tensor) -> "Tokens":
        return Tokens(self.ids[span], self.scored[span])


def conversation_tokens(turns: Conversation, tokenizer: Any, where: str) -> Tokens:
    """Apply the chat template. The replies are scored, each with the token that ends it."""
    if not getattr(tokenizer, "chat_template", None):
        raise InputError(f"{where} is a conversation, and the tokenizer has no chat template")

    options = {"chat_template": dated_template(tokenizer), "tokenize": False}

    def rendered(conversation: Conversation) -> str:
        try:
            return str(tokenizer.apply_chat_template(conversation, **options))
        except TemplateError as error:
            raise InputError(f"The chat template fails on {where}: {error}") from error

    text = rendered(turns)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens = Tokens.of(encoded["input_ids"], scored=False)
    starts, stops = torch.tensor(encoded["offset_mapping"]).unbind(1)
    special = torch.isin(tokens.ids, torch.tensor(list(tokenizer.added_tokens_decoder)))
    for index, turn in enumerate(turns):
        if turn["role"] == "assistant" and turn["content"]:
            # Templates may rewrite a reply, so its span is what changes when it is replaced.
            other = rendered([*turns[:index], turn | {"content": _STAND_IN}, *turns[index + 1 :]])
            first, last = _shared(text, other), len(text) - _shared(text[::-1], other[::-1])
            tokens.scored[(stops > first) & (starts < last)] = True
            # White space may come before the special token that ends the turn.
            if len(after := (starts >= last).nonzero().flatten()[:3]):
                tokens.scored[after[: int(special[after].int().argmax()) + 1]] = True
    return tokens


def _shared(one: str, other: str) -> int:
    """Return the length of the beginning that two texts share."""
    differing = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
