"""Records each request of urllib3, and so of requests, as a step."""

import io
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from http.client import responses
from importlib import import_module
from typing import Any

from tracebench.adapter.steps import OpenStep, ResultCodec, StepInstrumentor
from tracebench_libraries.steps.exchanges import Exchange, http_tape, recorded_chunks
from tracebench_libraries.steps.uploads import Upload

_READERS = ("_raw_read", "_handle_chunk", "_update_chunk_length")
"""The methods through which every byte of a body, and every error in reading it, passes."""
_BLOCK_SIZE = 16384
_sending: ContextVar[tuple[object, Upload] | None] = ContextVar("tracebench_urllib3_upload", default=None)
"""The body that `urlopen` was given, and its copy. The body itself stays as it is, since a retry rewinds it."""


class RecordedBody(io.RawIOBase):
    """A recorded body, which is read back in the chunks in which it arrived."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._left = chunks, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or next(self._chunks, b"")
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size


def copy_as_read(response: Any, step: OpenStep, on_chunk: Callable[[bytes | None], None]) -> None:
    """Give a response's bytes to `on_chunk` as the job reads them. Another step may be copying them already."""

    def read_and_copy(read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            on_chunk(chunk := read(*args, **kwargs))
        except Exception as error:
            step.end(error)
            raise
        return chunk

    weak_response = weakref.proxy(response)  # A cycle would keep its connection open.
    for name in _READERS:
        read = vars(response).get(name) or partial(getattr(type(response), name), weak_response)
        setattr(response, name, partial(read_and_copy, read))


def _upload(body: object, upload: Upload, send: Callable[[], Any]) -> Any:
    token = _sending.set((body, upload))
    try:
        return send()
    finally:
        _sending.reset(token)


def _copy_chunks(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    split, body = run(*args, **kwargs), args[0] if args else kwargs["body"]
    if not (sending := _sending.get()) or sending[0] is not body:
        return split
    starts_again = hasattr(body, "seek") or not (hasattr(body, "read") or isinstance(body, Iterator))
    return split._replace(chunks=sending[1].copied(split.chunks, starts_again))


class Urllib3Steps(StepInstrumentor):
    """One step is one `urlopen`, with the retries that urllib3 makes inside it."""

    versions = "urllib3>=2,<3"
    uses_sockets = True

    def patch(self, library: Any) -> None:
        self._library = library
        self.patches.wrap(library.HTTPConnectionPool, "urlopen", self._send)
        self.patches.wrap(library.connection, "body_to_chunks", _copy_chunks)

    def _send(self, run: Callable[..., Any], pool: Any, args: Any, kwargs: Any) -> Any:
        arguments = dict(zip(("method", "url", "body", "headers"), args, strict=False), **kwargs)
        body = arguments.get("body")
        if (tape := http_tape(is_upload := not isinstance(body, str | bytes | None))) is None:
            return run(*args, **kwargs)
        url, upload = arguments["url"], Upload(tape) if is_upload else None
        url = url if "://" in url.partition("?")[0] else f"{pool.scheme}://{pool.host}:{pool.port}{url}"
        exchange = Exchange(tape, arguments["method"], url, arguments.get("headers") or {}, upload or body)
        exchange.is_direct = type(pool).__module__.startswith("urllib3.")
        codec = ResultCodec(
            partial(self._record_response, exchange, arguments), partial(self._restore, arguments)
        )
        send = partial(run, *args, **kwargs)
        if upload is None:
            return exchange.send(send, codec)
        split = partial(self._library.connection.body_to_chunks, body, arguments["method"], _BLOCK_SIZE)
        read = partial(upload.read, lambda: split().chunks)
        return exchange.upload(partial(_upload, body, upload, send), read, codec)

    def _record_response(
        self, exchange: Exchange, arguments: dict[str, Any], response: Any, step: OpenStep
    ) -> tuple[Any, object]:
        is_read = arguments.get("preload_content", True)
        encoding = None if is_read and response.decode_content else response.headers.get("content-encoding")

        def decode(raw: bytes) -> Any:
            if not encoding:
                return raw
            return self._library.HTTPResponse(io.BytesIO(raw), {"content-encoding": encoding}).data

        exchange.on_response(step, response.status, response.headers.items(), decode)
        if is_read:
            exchange.on_chunk(response.data)
        else:
            copy_as_read(response, step, exchange.on_chunk)
        return response, None

    def _restore(self, arguments: dict[str, Any], output: Any, rest: Iterator[Any]) -> Any:
        return self._library.HTTPResponse(
            io.BufferedReader(RecordedBody(recorded_chunks(output, rest))),
            output["headers"],
            output["status"],
            reason=responses.get(output["status"], ""),
            preload_content=arguments.get("preload_content", True),
            request_method=arguments["method"],
            request_url=arguments["url"],
        )

    def describe(self, value: Any) -> dict[str, Any] | None:
        requests = sys.modules.get("requests")
        if not requests or type(value) is not requests.Session or value.params or any(value.hooks.values()):
            return None
        is_stock = all(type(each) is requests.adapters.HTTPAdapter for each in value.adapters.values())
        return {} if is_stock else None

    def stand_in(self, description: dict[str, Any]) -> Any:
        return import_module("requests").Session()
