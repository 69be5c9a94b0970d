"""The fields of a request, checked before any of it reaches the model."""

from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from hf_posenc.errors import InputError

_READ_BY_HANDLERS = {"model", "prompt", "messages", "input"}
_WITHOUT_EFFECT = {
    "metadata",
    "prompt_cache_key",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
_ONLY_AS = {
    "background": False,
    "best_of": 1,
    "echo": False,
    "include": [],
    "logprobs": False,
    "modalities": ["text"],
    "n": 1,
    "response_format": {"type": "text"},
    "suffix": "",
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "truncation": "disabled",
}
"""Fields of the API that are not supported, each with the value that asks for nothing."""
_MAX_TOKENS = ("max_completion_tokens", "max_output_tokens", "max_tokens")

StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]],
    Field(max_length=16),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
TokenId = Annotated[int, Field(ge=0, strict=False)]


class Options(BaseModel):
    """How to answer one request. What is None comes from the model's generation config."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    max_tokens: int | None = Field(None, ge=1, validation_alias=AliasChoices(*_MAX_TOKENS))
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: StopStrings = []
    stream: bool = False
    stream_options: dict[str, bool | None] = {}
    instructions: str = ""
    tools: list[dict[str, Any]] = []
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, bool | int | float | str | None] = {}


def read_options(body: dict[str, Any]) -> Options:
    """Return the options in a request's body.

    Raises:
        InputError: If a field is unknown, has a bad value, or asks for what is not supported.
    """
    given = {name: value for name, value in body.items() if value is not None}
    known = {*Options.model_fields, *_MAX_TOKENS, *_READ_BY_HANDLERS, *_WITHOUT_EFFECT}
    for name in sorted(given.keys() - known):
        if name not in _ONLY_AS or given[name] != _ONLY_AS[name]:
            raise InputError(f"This server does not support {name[:80]!r}. Leave it out.")
    try:
        return Options.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{fault['loc'][0]}: {fault['msg']}") from error
