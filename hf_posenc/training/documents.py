"""Documents, completions and conversations as tokens, each marked as scored or not."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from hf_posenc.data.shapes import REASONING_KEYS, Completion, Conversation, Message, Tokenized
from hf_posenc.errors import InputError
from hf_posenc.evaluation.tasks.prompts import dated_template

SLICE_CHARACTERS = 2**18
_PLACEHOLDER = "\ue000"
_WORD_END = re.compile(r"\w(?= \w)")
_ALPACA_HEADINGS = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}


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


def text_tokens(text: str, encode: Callable[[str], list[int]]) -> Iterator[Tokens]:
    """Tokenize a document a slice at a time, since a tokenizer takes 100 bytes and more a token.

    A slice ends between two words, and the next is encoded behind the last character before it, so
    that no tokenizer takes it for the start of a text.
    """
    start = 0
    while start < len(text):
        stop = start + SLICE_CHARACTERS
        if word_end := _WORD_END.search(text, stop, stop + SLICE_CHARACTERS):
            stop = word_end.end()
        before = text[max(start - 1, 0) : start]
        known, ids = encode(before), encode(before + text[start:stop])
        is_prefix = ids[: len(known)] == known
        yield Tokens.of(ids[len(known) :] if is_prefix else encode(text[start:stop]))
        start = stop


def given_tokens(entry: Tokenized, tokenizer: Any, where: str) -> Tokens:
    """Return a row's own token ids, once they are known to be the tokenizer's."""
    if entry.ids and not 0 <= min(entry.ids) <= max(entry.ids) < len(tokenizer):
        raise InputError(
            f"{where} holds token ids from {min(entry.ids)} to {max(entry.ids)}, and the "
            f"tokenizer has {len(tokenizer):,} tokens. It was made with another."
        )
    return Tokens(Tokens.of(entry.ids).ids, torch.tensor(entry.scored, dtype=torch.bool))


def completion_tokens(entry: Completion, tokenizer: Any) -> Tokens:
    """Tokenize a prompt and its completion as one text, and score the completion and its end."""
    tokens, _, stops = _encoded(entry.prompt + entry.completion, tokenizer)
    tokens.scored[stops > len(entry.prompt)] = True
    end = tokenizer.eos_token_id
    if end is None or not entry.completion.strip() or tokens.ids[-1] == end:
        return tokens
    return Tokens.joined([tokens, Tokens.of([end])])


def as_alpaca(entry: Conversation, where: str) -> Completion:
    """Write out an instruction and its response, for a tokenizer with no chat template."""
    plain = all(m.keys() == {"role", "content"} for m in _without_empty(entry.messages))
    known = all(message["role"] in _ALPACA_HEADINGS for message in entry.messages)
    if entry.needs_template or entry.tools or not plain or not known:
        raise InputError(f"{where} is a conversation, and the tokenizer has no chat template")
    *earlier, reply = entry.messages
    prompt = "".join(f"{_ALPACA_HEADINGS[m['role']]}{m['content']}\n\n" for m in earlier)
    return Completion(prompt + _ALPACA_HEADINGS["assistant"], reply["content"])


def _without_empty(messages: list[Message]) -> list[Message]:
    return [{k: v for k, v in m.items() if v or k == "content"} for m in messages]


def conversation_tokens(entry: Conversation, tokenizer: Any, where: str) -> tuple[Tokens, set[str]]:
    """Apply the chat template, and score the replies.

    A reply is scored with its reasoning, its tool calls and the token that ends it.

    Returns:
        The tokens, and what the template ignores, among ``tools``, ``tool_calls``, ``reasoning``
        and ``turns``.

    Raises:
        InputError: The template fails on the conversation.
    """
    options = entry.template_kwargs | {
        "chat_template": dated_template(tokenizer),
        "tokenize": False,
    }

    def render(messages: list[Message], tools: list[Any] = entry.tools) -> str:
        try:
            return str(
                tokenizer.apply_chat_template(messages, **options | {"tools": tools or None})
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The chat template fails on {where}: {error}") from error

    messages, text = entry.messages, render(entry.messages)
    tokens, starts, stops = _encoded(text, tokenizer)
    special = torch.isin(tokens.ids, torch.tensor(list(tokenizer.added_tokens_decoder)))
    for index, message in enumerate(messages):
        said = any(message.get(key) for key in ("content", "tool_calls", *REASONING_KEYS))
        if message["role"] != "assistant" or not said or message.get("weight", 1) == 0:
            continue
        first, last = _span(messages, index, text, render)
        tokens.scored[(stops > first) & (starts < last)] = True
        ends_itself = (special & (starts < last) & (stops > last)).any()
        # White space may come before the special token that ends the turn.
        if first < last and not ends_itself and len(after := (starts >= last).nonzero()[:3, 0]):
            tokens.scored[after[: int(special[after].int().argmax()) + 1]] = True
    ignored = set(_ignored(messages, text, render))
    if entry.tools and render(messages, []) == text:
        ignored.add("tools")
    return tokens, ignored


def _span(messages: list[Message], index: int, text: str, render: Any) -> tuple[int, int]:
    """Return where a reply stands in the text. Templates rewrite replies, so it is found as what
    changes when the reply is replaced."""
    replaced = [*messages[:index], {"role": "assistant", "content": _PLACEHOLDER}]
    try:
        other = render(replaced + messages[index + 1 :])
    except InputError:
        # Some templates refuse a tool's result that follows no call.
        text, other = render(messages[: index + 1]), render(replaced)
    first = _common_prefix(text, other)
    return first, len(text) - _common_prefix(text[first:][::-1], other[first:][::-1])


def _ignored(messages: list[Message], text: str, render: Any) -> Iterator[str]:
    """Yield the kinds of field whose values have no effect on the text."""
    for index, message in enumerate(messages):
        changes: dict[str, Message] = {}
        if message["content"] not in text:
            changes["turns"] = {"content": _PLACEHOLDER}
        if message.get(REASONING_KEYS[0]):
            changes["reasoning"] = dict.fromkeys(REASONING_KEYS, _PLACEHOLDER)
        if calls := message.get("tool_calls"):
            renamed = calls[-1] | {"function": calls[-1]["function"] | {"name": _PLACEHOLDER}}
            changes["tool_calls"] = {"tool_calls": [*calls[:-1], renamed]}
        for kind, change in changes.items():
            if render([*messages[:index], message | change, *messages[index + 1 :]]) == text:
                yield kind


def _encoded(text: str, tokenizer: Any) -> tuple[Tokens, Tensor, Tensor]:
    """Return tokens, none of them scored, and the characters at which each starts and stops."""
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, stops = torch.tensor(encoded["offset_mapping"]).view(-1, 2).unbind(1)
    return Tokens.of(encoded["input_ids"], scored=False), starts, stops


def _common_prefix(one: str, other: str) -> int:
    differing = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
