"""Answer trials through an OpenAI-compatible server, and see whether it read each prompt whole."""

import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any
from urllib.parse import urlsplit

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.evaluation.results import EMPTY, FAILED, REFUSED, TRUNCATED, Record
from hf_posenc.evaluation.running.schedule import distinct_requests
from hf_posenc.evaluation.tasks.prompts import Prompter
from hf_posenc.evaluation.tasks.scoring import THINK, UNTHINK
from hf_posenc.evaluation.tasks.trial import Trial
from hf_posenc.runs.devices import Processes

KEY_VARIABLE = "OPENAI_API_KEY"
CONCURRENCY, MOST_CONCURRENT = 4, 256
RETRIES, TIMEOUT_SECONDS = 3, 1800
MOST_FAILURES_IN_A_ROW = 8
_SLACK_TOKENS, _SLACK_SHARE = 4, 0.005
"""By so much may a server's count fall short of ours, since tokenizers differ in details."""
_TOO_LONG = re.compile(
    r"context[ _-]?(length|size|window|limit)|too (long|large|many tokens)"
    r"|max[ _]?(model_len|length)"
    r"|(exceed|longer than|maximum).{0,80}(tokens|length|context)|tokens.{0,80}(exceed|must be)",
    re.IGNORECASE,
)


class Endpoint:
    """An OpenAI-compatible server. Its key, if it needs one, is in ``OPENAI_API_KEY``.

    Args:
        url: Such as ``http://localhost:8000/v1``. With no path, ``/v1`` is added.
        served_model: The name that the server knows the model by.
        concurrency: How many requests are open at a time.

    Raises:
        InputError: The URL is not one, holds a secret, or ``openai`` is not installed.
    """

    def __init__(self, url: str, served_model: str | None, concurrency: int | None) -> None:
        self.url, self._served_model = _base_url(url), served_model
        wanted = CONCURRENCY if concurrency is None else concurrency
        self.concurrency = checks.whole(wanted, "concurrency", at_most=MOST_CONCURRENT)
        if importlib.util.find_spec("openai") is None:
            raise InputError(
                "`endpoint` needs the openai client. In a clone of hf_posenc, install it with: "
                "pip install 'hf-posenc[endpoint]'"
            )
        import openai

        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds characters that a key cannot have")
        self.client = openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            max_retries=RETRIES,
            timeout=openai.Timeout(TIMEOUT_SECONDS, connect=10),
        )

    def model_name(self, ours: str) -> str:
        """Return the name to ask for: the one given, or ``ours`` if it is served, or the only one.

        Raises:
            InputError: The server cannot be reached, refuses the key, or has several other models.
        """
        import openai

        try:
            listed = self.client.with_options(timeout=30).models.list()
            names = [model.id for model in getattr(listed, "data", None) or []]
        except (openai.APIConnectionError, openai.AuthenticationError) as error:
            raise self.fatal(error) from None
        except (openai.APIError, AttributeError, ValueError):
            names = []
        if self._served_model or ours in names or not names:
            return self._served_model or ours
        if len(names) > 1:
            raise InputError(
                f"{self.url} serves {', '.join(names[:20])}. Name one as served_model."
            )
        return str(names[0])

    def said(self, error: Exception) -> str:
        """Return the message of an error. Some servers repeat the key in theirs."""
        body = getattr(error, "body", None)
        message = body.get("message", body.get("detail", body)) if isinstance(body, dict) else body
        text = " ".join(str(message or error).split())
        return (text.replace(self._key, "***") if self._key else text)[:300]

    def fatal(self, error: Exception) -> InputError:
        """Return the error for a fault that every request would meet."""
        if (status := getattr(error, "status_code", None)) is None:
            return InputError(f"Cannot reach {self.url}. Is the server running?")
        hint = f" Set {KEY_VARIABLE} to the server's key." if status in (401, 403) else ""
        return InputError(f"{self.url} answered with status {status}: {self.said(error)}{hint}")


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(text if "://" in (text := str(url).strip()) else f"http://{text}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InputError("`endpoint` must be a URL, such as http://localhost:8000/v1")
    if parts.username or parts.password or parts.query:
        raise InputError(
            f"`endpoint` is written into the results, so it can hold no login and no query. "
            f"Put the key in {KEY_VARIABLE}."
        )
    path = re.sub(r"(/chat)?/completions$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


class EndpointBackend:
    """Greedy answers from one model behind a server. In chat mode, its own template is used."""

    def __init__(self, endpoint: Endpoint, name: str, prompter: Prompter) -> None:
        self._endpoint, self._name, self._prompter = endpoint, name, prompter

    def answer(
        self, trials: Sequence[Trial], processes: Processes
    ) -> Iterator[tuple[Trial, Record]]:
        """Yield this process's share of the trials with their outcomes, the shortest first.

        Raises:
            InputError: The server rejects the requests for another reason than their length, or
                has failed ``MOST_FAILURES_IN_A_ROW`` of them without answering one.
        """
        requests = sorted(distinct_requests(trials), key=lambda request: request[0].total_tokens)
        requests, failures, answered = requests[processes.rank :: processes.count], 0, False
        pool = ThreadPoolExecutor(self._endpoint.concurrency)
        try:
            # A fast tokenizer serves one thread at a time, so all text is made here.
            bodies = [self._body(request[0]) for request in requests]
            futures = {
                pool.submit(self._post, body): (request, sent)
                for request, (body, sent) in zip(requests, bodies, strict=True)
            }
            for future in as_completed(futures):
                (request, sent), reply = futures[future], future.result()
                yield from ((trial, _outcome(trial, reply, sent)) for trial in request)
                failed = reply.get("status") == FAILED
                answered, failures = answered or not failed, (failures + 1) * failed
                if failures >= MOST_FAILURES_IN_A_ROW and (not answered or reply["unreachable"]):
                    raise InputError(
                        f"{self._endpoint.url} failed {failures} requests in a row: "
                        f"{reply['error']} With the same `out`, the run goes on from here."
                    )
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _body(self, trial: Trial) -> tuple[Record, int]:
        """Return a request, and the least that a server reads of it, whatever its template."""
        prompter, body = self._prompter, dict[str, Any](model=self._name, temperature=0)
        if prompter.chat:
            body["messages"] = prompter.messages(trial.prompt)
            sent = sum(len(prompter.encode(message["content"])) for message in body["messages"])
            if "enable_thinking" in prompter.tokenizer.get_chat_template():
                body["chat_template_kwargs"] = {"enable_thinking": False}
            framing = prompter.template_tokens(body["messages"])
        else:
            body["prompt"] = prompter.decode(trial.prompt.ids[len(prompter.start) :])
            sent, framing = len(prompter.encode(body["prompt"])), len(prompter.start)
        # Tokenized anew, a prompt may be a little longer. It must not pass its length for that.
        room = trial.length - sent - framing if trial.length else trial.tokens
        return body | {"max_tokens": max(min(trial.tokens, room), 1)}, sent

    def _post(self, body: Record) -> Record:
        import openai

        endpoint, path = self._endpoint, "/chat" * ("messages" in body) + "/completions"
        try:
            return self._reply(endpoint.client.post(path, body=body, cast_to=object))
        except openai.APIStatusError as error:
            said, status = endpoint.said(error), error.status_code
            if status == 413 or (status in (400, 422, 500) and _TOO_LONG.search(said)):
                return {"status": REFUSED, "error": said}
            if status < 500 and status not in (408, 409, 429):
                raise endpoint.fatal(error) from None
            return {"status": FAILED, "error": f"status {status}: {said}", "unreachable": False}
        except (openai.APIError, ValueError) as error:
            down = type(error) is openai.APIConnectionError
            return {"status": FAILED, "error": endpoint.said(error), "unreachable": down}

    def _reply(self, response: Any) -> Record:
        if not isinstance(response, dict) or not isinstance(response.get("choices"), list):
            raise ValueError("The reply is not a completion.")
        choice = next(iter(response["choices"]), None) or {}
        message = choice.get("message") or {}
        written = str(message.get("content") or choice.get("text") or "")
        ended = choice.get("finish_reason") != "length"
        parsed = message.get("reasoning") or message.get("reasoning_content")
        if self._prompter.thinks and not (ended or parsed or UNTHINK in written):
            written = THINK + written
        read = (response.get("usage") or {}).get("prompt_tokens")
        return {"written": written, "ended": ended, "read": read or None}


def _outcome(trial: Trial, reply: Record, sent: int) -> Record:
    assert trial.grader is not None
    if reply.get("status") == FAILED:
        return {"status": FAILED, "error": reply["error"]}
    if reply.get("status") == REFUSED:
        return trial.grader.grade("", ended=True) | reply
    outcome = trial.grader.grade(reply["written"], ended=reply["ended"])
    outcome["server_prompt_tokens"] = read = reply["read"]
    if read is not None and read < sent - max(_SLACK_TOKENS, _SLACK_SHARE * sent):
        outcome["status"] = TRUNCATED
    elif reply["ended"] and not outcome["answer"]:
        outcome["status"] = EMPTY
    return outcome
