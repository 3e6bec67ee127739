"""Records an HTTP request and its response as one step. The instrumentors of all HTTP clients share it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, urlsplit

import msgspec

from tracebench.adapter.steps import (
    Caller,
    OpenStep,
    ResultCodec,
    ServerSnapshot,
    StepRequest,
    Tape,
    find_caller,
    library_tape,
    open_position,
)
from tracebench.evidence.record import Component
from tracebench.evidence.sampling import UNSEEDED, is_unseeded
from tracebench.process import known_secrets
from tracebench_libraries.servers.llama_cpp import LlamaCppServer
from tracebench_libraries.steps.uploads import SAME_BOUNDARY, Upload, boundary_in, whole_body

_KEPT_HEADERS = re.compile(
    r"content-type|location|link|etag|last-modified|date|retry-after.*|x-should-retry|(?:x-|x-amzn-)?request-?id"
    r"|(?:x-|anthropic-)?ratelimit.*|x-amzn-errortype"
)
_CREDENTIALS = re.compile(r"authorization|cookie|key|token|secret|signature", re.IGNORECASE)
_NOT_REPLAYED = ("content-length", "content-encoding", "transfer-encoding")
_MODEL_INPUT_FIELDS = {"messages", "input", "prompt", "contents", "texts", "query"}
_MODEL_IN_PATH = re.compile(
    r"/(?:models?|deployments|(?:serving-)?endpoints)/([^/]+?)(?:/versions/[^/:]+)?[/:]"
    r"(?:\w*[gG]enerate|\w*[pP]redict|invo|infer|converse|chat|embed|compl)"
)
_MODEL_IN_REPLY = re.compile(rb'"model(?:Version)?"\s*:\s*"([\w./:@-]{1,100})"')
_NONE_CACHED = re.compile(rb'"(?:cache_n|cached_tokens|cache_read_input_tokens)":0\b')
_MODEL_NAME = re.compile(r"[\w./:@%-]{1,100}")
_UNNAMED = "an unnamed model"
"""A request to a server with one model need not name the model."""


def http_tape(is_upload: bool) -> Tape | None:
    """Return the tape that records a request made here.

    A request inside another step is not replayed, but it is still inspected, since it may call a hosted model.
    """
    here = open_position()
    if here and here.inside_step in ("step", "tool") and not (here.tape.is_replay or is_upload):
        return here.tape if find_caller() is not Caller.IGNORED else None
    return library_tape()


def text_or_bytes(body: bytes) -> str | bytes:
    try:
        return body.decode()
    except UnicodeDecodeError:
        return body


class Exchange:
    """One request. Its headers are not kept, since they hold credentials, retry counts and versions.

    `body` is text, bytes, a form's plain fields or an `Upload`.
    """

    def __init__(self, tape: Tape, method: str, url: str, headers: Mapping[str, Any], body: Any) -> None:
        self._tape, self._method, self._url, self._headers, self._body = tape, method, url, headers, body
        self._model: str | None = None
        self._json_body: dict[str, Any] = {}
        self._endpoint: str | None = None
        self._credentials: dict[str, str] = {}
        self.is_direct = True
        """False if the URL is not the address that answers, as with a Unix socket."""
        self._chunks: list[bytes] = []
        self._step: OpenStep | None = None

    def send(self, run: Callable[[], Any], codec: ResultCodec, is_async: bool = False) -> Any:
        """Send the request, or answer it from the record."""
        if (here := open_position()) and here.inside_step:
            with suppress(Exception):
                self._step_request()
            if not (self._model or self._endpoint):
                return run()
        return (self._tape.acall if is_async else self._tape.call)("http", self._step_request, run, codec)

    def upload(
        self, run: Callable[[], Any], read: Callable[[], Any], codec: ResultCodec, is_async: bool = False
    ) -> Any:
        """Send a request whose body is an `Upload`. In a replay, `read` reads the body in the library's place."""
        self._body.boundary = self._boundary()
        if not self._tape.is_replay:
            return self.send(run, codec, is_async)

        async def read_and_send() -> Any:
            await read()
            return await self.send(run, codec, is_async)

        self._body.prepare_replay("http", self._name(urlsplit(self._url)))
        if is_async:
            return read_and_send()
        read()
        return self.send(run, codec)

    def _name(self, url: SplitResult) -> str:
        return f"{self._method} {url.path or '/'}"

    def _boundary(self) -> bytes:
        types = (value for name, value in self._headers.items() if _text(name).lower() == "content-type")
        return boundary_in(_text(next(types, "")))

    def _body_fields(self) -> Mapping[str, object]:
        body = self._body.encode() if isinstance(self._body, str) else self._body
        if isinstance(body, Upload):
            return body.fields(_parse_body)
        if not (body and isinstance(body, bytes)):
            return {"body": body} if body else {}
        boundary = b"" if body[:1] in b"{[" else self._boundary()
        return whole_body("body", body.replace(boundary, SAME_BOUNDARY) if boundary else body, _parse_body)

    def _step_request(self) -> StepRequest:
        url = urlsplit(self._url)
        for name, value in self._headers.items():
            if _CREDENTIALS.search(name := _text(name)) and "idempotency" not in name.lower():
                known_secrets.remember((text := _text(value)).rpartition(" ")[2], is_transient=True)
                self._credentials[name] = text
        request: dict[str, Any] = {"query": known_secrets.masked(f"?{url.query}")[1:]} if url.query else {}
        request.update(self._body_fields())
        if self._method == "POST":
            self._json_body = body if isinstance(body := request.get("body"), dict) else {}
            self._model = _model_asked(url.path, self._json_body)
            self._endpoint = LlamaCppServer.endpoint_of(url.path)  # Its endpoints include the standard ones.
        is_unfinished = isinstance(self._body, Upload) and not self._body.ending
        return StepRequest(
            self._name(url), request, url.netloc.rpartition("@")[2], is_unfinished=is_unfinished
        )

    def on_response(
        self,
        step: OpenStep,
        status: int,
        headers: Iterable[tuple[str, str]],
        decode: Callable[[bytes], bytes],
    ) -> None:
        """Start recording the response, whose body follows through `received`. `decode` decompresses it."""
        words, self._step, headers = self._tape.code_words, step, list(headers)
        model, wait_for_server = self._model, None
        if isinstance(self._body, Upload) and status < 300:
            self._body.on_accepted()
        if not isinstance(self._body, Upload) or self._body.ending:
            self._body = None  # It is in the step now, and this object lives until the decision ends.
        if self._endpoint and status < 300 and LlamaCppServer.recognises(dict(headers)):
            model = model or _UNNAMED
            server = LlamaCppServer(self._url, self._credentials)
            wait_for_server = server.describe_in_background(self._json_body.get("model"), self.is_direct)
        kept = {
            name: value
            for name, value in ((name.lower(), value) for name, value in headers)
            if _KEPT_HEADERS.fullmatch(name)
            or (name in words and name not in _NOT_REPLAYED and not _CREDENTIALS.search(name))
        }

        def output() -> object:
            body = decode(raw := b"".join(self._chunks))
            if model and status < 300:
                named = _MODEL_IN_REPLY.search(body)  # The request may have used an alias.
                snapshot = wait_for_server() if wait_for_server else None
                self._note_model(named[1].decode() if named else model, snapshot, body)
            sizes = {"chunks": list(map(len, self._chunks))} if len(self._chunks) > 1 and body == raw else {}
            return {"status": status, "headers": kept, "body": text_or_bytes(body), **sizes}

        step.defer_output(output)

    def _note_model(self, model: str, server: ServerSnapshot | None, body: bytes) -> None:
        """Tell the tape which model answered, and whether its answer depends on something unrecorded."""
        lacking = {}
        if self._endpoint and not self._endpoint.startswith(("embedding", "rerank")):
            if is_unseeded(self._json_body, server.default_settings() if server else {}):
                lacking[Component.SEED] = UNSEEDED
            # A stream gives its count of cached tokens only at its end, so the count may be unknown.
            cached_tokens = 0 if server and _NONE_CACHED.search(body) else None
            if server and (warning := server.adapter.cache_warning(self._json_body, cached_tokens)):
                lacking[Component.BATCH] = warning
        self._tape.answered_by(model, server, lacking)

    def on_chunk(self, chunk: bytes | None) -> None:
        if chunk and self._step and self._step.count_bytes(len(chunk)):
            self._chunks.append(bytes(chunk))


def _text(header: object) -> str:
    return header.decode("latin-1") if isinstance(header, bytes) else str(header)


def _parse_body(data: bytes) -> Any:
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        if data[:1] in b"{[":
            return msgspec.json.decode(data)
    return text_or_bytes(data)


def _model_asked(path: str, body: dict[str, Any]) -> str | None:
    if in_path := _MODEL_IN_PATH.search(path):
        name: Any = in_path[1]
    else:
        name = not _MODEL_INPUT_FIELDS.isdisjoint(body) and body.get("model")
    if isinstance(name, str) and _MODEL_NAME.fullmatch(name):
        return name
    has_input = body.keys() & {"messages", "prompt", "input"}
    is_for_model = has_input and path.endswith(("/completions", "/embeddings"))
    return _UNNAMED if is_for_model or path.endswith("/invocations") else None


def recorded_chunks(output: Mapping[str, Any], rest: Iterator[Any]) -> Iterator[bytes]:
    """Yield a recorded body in its original chunks. `rest` raises if the stream broke off."""
    body, at = output["body"].encode() if isinstance(output["body"], str) else output["body"], 0
    for size in output.get("chunks", [])[:-1]:
        yield from filter(None, [body[at : at + size]])
        at += size
    yield from filter(None, [body[at:]])
    yield from rest
