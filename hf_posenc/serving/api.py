"""Load one model, patch it, and answer requests until the process is stopped."""

import contextlib
import importlib.util
import socket
from collections.abc import Callable, Iterator
from typing import Any

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.lengths import parse_length
from hf_posenc.patching.api import describe, patch, resolve, window_of
from hf_posenc.patching.paged import check_version
from hf_posenc.runs.devices import Placement
from hf_posenc.saving.folders import load_outline, load_tokenizer
from hf_posenc.schemes.base import Scheme

_PACKAGES = ("fastapi", "openai", "uvicorn")
_SECONDS_TO_FINISH = 5


def serve(
    name: str,
    scheme: Scheme | None,
    placement: Placement,
    *,
    host: str,
    port: int,
    cache_tokens: int | str | None,
    report: Callable[[str], None],
) -> None:
    """Serve one model over the OpenAI API. All that can be is checked before the weights load.

    Args:
        name: A hub id, a model folder or an adapter folder.
        scheme: The scheme to patch in, or None for the model as it was saved.
        placement: Its device and dtype.
        host: The address to listen on.
        port: The port, or 0 for any free one.
        cache_tokens: The size of the paged cache. By default it is chosen from the free memory.
        report: Gets a line when the server is ready.

    Raises:
        InputError: If the extra is missing, the port is taken, or the model cannot be loaded or
            patched.
    """
    if missing := [package for package in _PACKAGES if not importlib.util.find_spec(package)]:
        raise InputError(f"Serving needs {', '.join(missing)}: pip install 'hf-posenc[serve]'")
    check_version("Serving")
    size = None if cache_tokens is None else parse_length(cache_tokens, "cache_tokens")
    with listen(host, port) as listener:
        outline, tokenizer = load_outline(name), load_tokenizer(name)
        if scheme is not None:
            resolve(outline, scheme)
        model = patch(placement.load(name), scheme or "none")
        with server_of(model, tokenizer, name, size) as (server, length):
            address, port = listener.getsockname()[:2]
            address, own = f"[{address}]" if ":" in address else address, describe(model)
            report(
                f"Serving {name} under {own.name if own else 'no method'}, up to {length:,} "
                f"tokens, at http://{address}:{port}/v1"
            )
            with contextlib.suppress(KeyboardInterrupt):
                server.run([listener])


def listen(host: str, port: int) -> socket.socket:
    """Return a listening socket. Clients that come early wait in it."""
    checks.whole(port, "`port`", at_least=0, at_most=65535)
    if not host.strip():
        raise InputError("`host` is empty. Give 127.0.0.1, or 0.0.0.0 for all interfaces.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Give another `port` or `host`."
        ) from error


@contextlib.contextmanager
def server_of(
    model: Any, tokenizer: Any, name: str, cache_tokens: int | None = None
) -> Iterator[tuple[Any, int]]:
    """Yield a uvicorn server for a loaded model, and the length of its longest request.

    The server stops itself if generation fails for good, and that error is then raised.
    """
    import uvicorn

    from hf_posenc.serving.app import build_app
    from hf_posenc.serving.engine import Engine
    from hf_posenc.serving.runners import start_runner

    scheme = describe(model)
    runner = start_runner(model, scheme.target_length if scheme else window_of(model), cache_tokens)
    # Past this length, the tokenizer logs that a prompt will cause indexing errors.
    tokenizer.model_max_length = max(tokenizer.model_max_length, runner.max_length)

    async def stop_if_failed() -> None:
        server.should_exit |= runner.error is not None

    with contextlib.closing(runner):
        config = uvicorn.Config(
            build_app(Engine(name, model, tokenizer, runner)),
            log_level="warning",
            callback_notify=stop_if_failed,
            timeout_notify=1,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        server = uvicorn.Server(config)
        yield server, runner.max_length
    if runner.error is not None:
        raise runner.error
