"""The usual shapes of a row: text, chat, prompt and completion, Alpaca, ShareGPT and token ids."""

import json
from dataclasses import dataclass, field
from typing import Any

from hf_posenc.data.loaders import lower_case_keys
from hf_posenc.errors import InputError

TEXT_COLUMNS = ("text", "content", "document", "body", "code")
CHAT_COLUMNS = ("messages", "conversations", "conversation")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Chat templates differ in the name that they read, so a message's reasoning gets all three."""
_PROMPT_COLUMNS = ("prompt", "instruction", "question", "query", "input")
_REPLY_COLUMNS = ("completion", "output", "response", "answer")
_SYSTEM_COLUMNS = ("system", "system_prompt")
_MASK_COLUMNS = ("completion_mask", "assistant_masks", "loss_mask")
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}

Message = dict[str, Any]
"""A ``role``, a ``content``, and what else a chat template may read, such as ``tool_calls``."""


@dataclass(frozen=True)
class Conversation:
    """Messages for a chat template. An assistant's message is scored unless its ``weight`` is 0.

    ``needs_template`` is false for Alpaca's rows, which base models are trained on too.
    """

    messages: list[Message]
    tools: list[Any] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    needs_template: bool = True


@dataclass(frozen=True)
class Completion:
    """Two texts that are joined as they are. The second is scored."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class Tokenized:
    """Token ids, and whether each is scored."""

    ids: list[int]
    scored: list[bool]


Entry = str | Conversation | Completion | Tokenized


def clean(text: str, where: str, *, strip: bool = True) -> str:
    """Return text with plain line ends and, with ``strip``, no white space around it."""
    if "\0" in text:
        raise InputError(f"{where} holds NUL characters, so it is not UTF-8 text")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{where} holds half of a Unicode character") from error
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.strip() if strip else text


def entry_of(row: dict[str, Any], column: str | None, where: str) -> Entry | None:
    """Return what a row holds, or None if it is empty.

    Args:
        row: Values under lower-case names.
        column: The column of text, messages or token ids. By default the names show the shape.
        where: The row's place, for messages.

    Raises:
        InputError: The row has no known shape, or a value of the wrong type.
    """
    usual = (*TEXT_COLUMNS, *CHAT_COLUMNS) if column is None else (column.strip().lower(),)
    if name := _first_filled(row, usual):
        return _from_column(row, name, where)
    known = any(name in row for name in usual)
    if column is None:
        paired = all(row.keys() & names for names in (_PROMPT_COLUMNS, _REPLY_COLUMNS))
        if paired and _first_filled(row, (*_PROMPT_COLUMNS, *_REPLY_COLUMNS)):
            return _from_pair(row, where)
        if row.get("input_ids"):
            return _from_column(row, "input_ids", where)
        known = known or paired or "input_ids" in row
    if known:
        return None
    lacking = "'text' or 'messages', and no prompt with a completion" if column is None else ""
    raise InputError(
        f"{where} has no column named {lacking or repr(column)}. "
        f"Its columns are: {', '.join(row)}. Name one as text_column."
    )


def _first_filled(row: dict[str, Any], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if row.get(name) not in (None, "", [])), None)


def _decoded(value: Any) -> Any:
    """Return the list or object in a string of JSON, as tables store them, or else the value."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def _from_column(row: dict[str, Any], name: str, where: str) -> Entry | None:
    value = _decoded(row[name]) if name in (*CHAT_COLUMNS, "input_ids") else row[name]
    if isinstance(value, str):
        return clean(value, where) or None
    if not isinstance(value, list):
        raise InputError(f"{where}: expected text, and found {type(value).__name__}")
    if value and all(type(token) is int for token in value):
        return _tokenized(value, row, where)
    return _conversation([_message(turn, where) for turn in value], row, where)


def _tokenized(ids: list[int], row: dict[str, Any], where: str) -> Tokenized:
    def column(name: str) -> list[Any]:
        values = _decoded(row.get(name)) or [1] * len(ids)
        if not isinstance(values, list) or len(values) != len(ids):
            raise InputError(f"{where}: {name} needs one entry for each of the {len(ids)} tokens")
        return values

    marks = zip(column("labels"), *map(column, _MASK_COLUMNS), strict=True)
    scored = [label != -100 and all(masks) for label, *masks in marks]
    kept = [n for n, attended in enumerate(column("attention_mask")) if attended]
    return Tokenized([ids[n] for n in kept], [scored[n] for n in kept])


def _from_pair(row: dict[str, Any], where: str) -> Conversation | Completion:
    name = _first_filled(row, _PROMPT_COLUMNS) or ""
    prompt, reply = row.get(name, ""), row.get(_first_filled(row, _REPLY_COLUMNS) or "", "")
    beside = (*_SYSTEM_COLUMNS, *REASONING_KEYS, "tools", "history", "context", "input")
    is_bare = (
        {"prompt", "completion"} <= row.keys()
        and name in ("prompt", "")
        and not _first_filled(row, beside)
    )
    if is_bare and not isinstance(prompt, list) and not isinstance(reply, list):
        return Completion(*(_text(part, where, strip=False) for part in (prompt, reply)))
    history = _decoded(row.get("history")) or []
    if not isinstance(history, list) or any(type(p) is not list or len(p) != 2 for p in history):
        raise InputError(f"{where}: history must be a list of [prompt, reply] pairs")
    messages: list[Message] = [
        {"role": role, "content": _text(words, where)}
        for pair in history
        for role, words in zip(("user", "assistant"), pair, strict=True)
    ]
    if isinstance(prompt, list):
        messages += [_message(turn, where) | {"weight": 0} for turn in prompt]
    else:
        parts = (_text(row.get(key), where) for key in dict.fromkeys(("context", name, "input")))
        messages.append({"role": "user", "content": "\n\n".join(filter(None, parts))})
    reasoning = {key: row.get(key) for key in REASONING_KEYS}
    turns = reply if isinstance(reply, list) else [{"from": "gpt", "value": reply} | reasoning]
    messages += [_message(turn, where) for turn in turns]
    return _conversation(messages, row, where, needs_template=isinstance(prompt, list))


def _conversation(
    messages: list[Message], row: dict[str, Any], where: str, *, needs_template: bool = True
) -> Conversation:
    if name := _first_filled(row, _SYSTEM_COLUMNS):
        system = {"role": "system", "content": _text(row[name], where)}
        messages = messages if messages[:1] == [system] else [system, *messages]
    tools = _objects(row.get("tools") or row.get("functions"), "tools", where)
    keywords = _objects(row.get("chat_template_kwargs"), "chat_template_kwargs", where)
    return Conversation(messages, tools, keywords[0] if keywords else {}, needs_template)


def _message(turn: Any, where: str) -> Message:
    turn = lower_case_keys(turn, where) if isinstance(turn := _decoded(turn), dict) else {}
    turn = {key: value for key, value in turn.items() if value is not None}
    role, content = (
        turn.pop("role", turn.pop("from", 0)),
        turn.pop("content", turn.pop("value", None)),
    )
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if isinstance(role, str) and role.lower() == "function_call":
        role, content, calls = "assistant", None, content
    reasoning = _first_filled(turn, REASONING_KEYS)
    if not isinstance(role, str) or (content is None and not calls and not reasoning):
        raise InputError(f"{where}: each turn of a conversation needs a role and a content")
    role = _ROLES.get(role.strip().lower(), role.strip().lower())
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message = turn | {"role": role, "content": _text(content, where)}
    if reasoning:
        message |= dict.fromkeys(REASONING_KEYS, _text(turn[reasoning], where))
    if calls := _objects(calls, "tool_calls", where):
        message["tool_calls"] = [_tool_call(call) for call in calls]
    return message


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """Return a call as transformers' templates take it: its arguments are an object."""
    wrapped = isinstance(call.get("function"), dict)
    function = call["function"] if wrapped else call
    function = function | {"arguments": _decoded(function.get("arguments")) or {}}
    return {"type": "function"} | (call if wrapped else {}) | {"function": function}


def _objects(value: Any, name: str, where: str) -> list[dict[str, Any]]:
    value = _decoded(value) or []
    found = [_decoded(item) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in found):
        raise InputError(f"{where}: {name} must hold JSON objects")
    return found


def _text(value: Any, where: str, *, strip: bool = True) -> str:
    """Return a string, a number or OpenAI's list of parts as text."""
    if isinstance(value, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in value]
        if not all(isinstance(part, str) for part in parts):
            raise InputError(f"{where} holds a part that is not text, such as an image")
        value = "".join(map(str, parts))
    if value is not None and not isinstance(value, str | int | float):
        raise InputError(f"{where}: expected text, and found {type(value).__name__}")
    return clean("" if value is None else str(value), where, strip=strip)
