"""The web application of transformers, with strict requests and only the routes of one model."""

import inspect
import json
from collections.abc import Callable
from typing import Any

from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from jinja2 import TemplateError
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import BaseHandler, EngineDeadError, GenerationState

from hf_posenc.errors import InputError
from hf_posenc.serving.engine import Engine
from hf_posenc.serving.options import read_options

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models", "/health")
CHARACTERS_PER_TOKEN, LEAST_CHARACTERS = 64, 2**22
"""A request larger than both of these allow is refused before it is tokenized."""
_TEXT_PARTS = ("text", "input_text", "output_text")
_MALFORMED = (AttributeError, LookupError, TemplateError, TypeError)


class _Strict(BaseHandler):
    """Refuses what the stock handlers would ignore, or answer with a server error."""

    required: str

    def _validate_request(self, body: dict[str, Any]) -> None:
        limit = self.model_manager.runner.max_length
        size = len(json.dumps(body, ensure_ascii=False).encode())
        if size > max(CHARACTERS_PER_TOKEN * limit, LEAST_CHARACTERS):
            raise InputError(
                f"This model's maximum context length is {limit} tokens. The request has {size} "
                "bytes, which is far more."
            )
        if not body.get(self.required):
            raise InputError(f"{self.required} is missing or empty")
        self._check_template_keywords(read_options(body).chat_template_kwargs)

    def _check_template_keywords(self, given: dict[str, Any]) -> None:
        """Let a request set a template's variables, but not the template or its truncation."""
        own = inspect.signature(self.model_manager.processor.apply_chat_template).parameters
        if taken := sorted(given.keys() & own.keys()):
            raise InputError(f"chat_template_kwargs cannot set {taken[0]}")

    def _build_generation_kwargs(self, body: dict[str, Any], _config: Any) -> dict[str, Any]:
        return {"options": read_options(body)}

    def _check_prompt_length(self, engine: Engine, inputs: Any) -> None:
        """Leave it to the engine, which counts the answer too."""

    def render_messages(self, engine: Engine, messages: Any, body: dict[str, Any]) -> Any:
        if engine.processor.chat_template is None:
            raise InputError(f"{engine.model_id} has no chat template. Use /v1/completions.")
        return _or_malformed(self._render, engine, messages, body)

    def _render(self, engine: Engine, messages: Any, body: dict[str, Any]) -> Any:
        for message in messages:
            if not isinstance(message["role"], str):
                raise InputError("The role of a message must be a string")
            content = message.get("content") or ""
            for part in () if isinstance(content, str) else content:
                if part["type"] not in _TEXT_PARTS:
                    raise InputError(f"This server takes only text, and no {part['type']}")
        return super().render_messages(engine, messages, body)


class _Completions(_Strict, CompletionHandler):
    required = "prompt"


class _Chat(_Strict, ChatCompletionHandler):
    required = "messages"


class _Responses(_Strict, ResponseHandler):
    required = "input"

    def _normalize_input(self, body: dict[str, Any]) -> Any:
        return _or_malformed(ResponseHandler._normalize_input, body)


def build_app(engine: Engine) -> Any:
    """Return the ASGI application that answers for one engine."""
    handlers = [kind(engine, GenerationState()) for kind in (_Chat, _Completions, _Responses)]
    app = build_server(engine, *handlers, transcription_handler=None, systemone_handler=None)
    # Among the others are routes that load a model and that stop one.
    app.router.routes[:] = [route for route in app.router.routes if route.path in ROUTES]
    app.get("/load")(engine.runner.load)
    app.add_exception_handler(ValueError, lambda _, error: _error(400, error))
    app.add_exception_handler(EngineDeadError, lambda _, error: _error(503, error))
    app.add_exception_handler(
        RequestValidationError, lambda *_: _error(400, "Send a JSON object, as application/json")
    )
    return app


def _or_malformed(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except _MALFORMED as error:
        raise InputError(f"The messages are malformed: {error!r}") from error


def _error(status: int, cause: object) -> JSONResponse:
    """Return an error in the form whose message the clients of the API show."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    return JSONResponse({"error": {"message": str(cause), "type": kind}}, status_code=status)
