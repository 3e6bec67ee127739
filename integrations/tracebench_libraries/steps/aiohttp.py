"""Records each request of aiohttp's client as a step."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from http.client import responses
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import wrapt

from tracebench.adapter.steps import (
    OpenStep,
    ResultCodec,
    StepInstrumentor,
    at_position,
    position_inside_step,
    unrecorded,
)
from tracebench_libraries.steps.exchanges import Exchange, http_tape, recorded_chunks
from tracebench_libraries.steps.uploads import Upload, boundary_in

_READERS = ("read", "readany", "readline", "readuntil", "readexactly", "readchunk")
_ITERATORS = ("__aiter__", "iter_any", "iter_chunked", "iter_chunks")
_sending: ContextVar[Upload | None] = ContextVar("tracebench_aiohttp_upload", default=None)
"""aiohttp writes a body in a task of its own, which inherits this."""


class _RecordingStream(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A proxy for a response's stream, which records the bytes that the job reads."""

    def __init__(self, content: Any, exchange: Exchange, step: OpenStep) -> None:
        super().__init__(content)
        self._self_exchange, self._self_step = exchange, step

    def __getattr__(self, name: str) -> Any:
        if name in _ITERATORS:  # Each calls one of the readers, which must be ours.
            return partial(getattr(type(self.__wrapped__), name), self)
        attribute = getattr(self.__wrapped__, name)
        return partial(self._read_and_record, attribute) if name in _READERS else attribute

    def __aiter__(self) -> Any:
        return self.__getattr__("__aiter__")()

    async def _read_and_record(self, read: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any) -> Any:
        try:
            data = await read(*args, **kwargs)
        except Exception as error:
            self._self_step.end(error)
            raise
        self._self_exchange.on_chunk(data[0] if isinstance(data, tuple) else data)
        return data


class _CopyingWriter(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A proxy for a connection's writer, which copies the body. Only its own traffic is inside the step."""

    def __init__(self, writer: Any, upload: Upload) -> None:
        super().__init__(writer)
        self._self_upload, self._self_inside, self._self_has_failed = (
            upload,
            position_inside_step("http"),
            False,
        )

    def send_headers(self) -> None:
        with at_position(self._self_inside):
            self.__wrapped__.send_headers()

    async def write(self, chunk: Any, **options: Any) -> None:
        self._self_upload.add(chunk)
        try:
            with at_position(self._self_inside):
                await self.__wrapped__.write(chunk, **options)
        except BaseException:
            self._self_has_failed = True
            raise

    async def write_eof(self, *args: Any) -> None:
        self._self_upload.end()
        with at_position(self._self_inside):
            await self.__wrapped__.write_eof(*args)


class _ReplayWriter:
    """Takes a body in a replay, and stops it where the recorded connection did."""

    def __init__(self, upload: Upload) -> None:
        self._upload = upload

    async def write(self, chunk: Any) -> None:
        self._upload.add(chunk)
        if not self._upload.wants_more():
            raise ConnectionResetError


def _is_plain(data: object) -> bool:
    """Whether a request's `data` is already all there is to send. A form's field may be a file or a generator."""
    if isinstance(data, dict):
        fields = (each for value in data.values() for each in (value if type(value) is list else [value]))
        return all(isinstance(each, str | bytes | int | float | None) for each in fields)
    return isinstance(data, str | bytes | None)


async def _upload(upload: Upload | None, send: Callable[[], Awaitable[Any]]) -> Any:
    token = _sending.set(upload)
    try:
        response = await send()
    finally:
        _sending.reset(token)
    if upload and response.request_info.headers.get("Content-Length") == "0" and not upload.has_begun:
        upload.begin()  # aiohttp does not read a body that it knows to be empty.
        upload.end()
    return response


def _write_body(run: Callable[..., Any], request: Any, args: Any, kwargs: Any) -> Any:
    async def write_and_copy(upload: Upload) -> None:
        upload.boundary = boundary_in(request.body.content_type) or upload.boundary
        upload.begin()
        writer = _CopyingWriter(args[0], upload)
        with at_position(upload.position):
            await run(writer, *args[1:], **kwargs)
        if not writer._self_has_failed:  # aiohttp gives the body's error to the response, and returns.
            upload.end(RuntimeError())

    upload = _sending.get()
    return write_and_copy(upload) if upload and hasattr(request.body, "write") else run(*args, **kwargs)


class AiohttpSteps(StepInstrumentor):
    """One step is one request, with the redirects that aiohttp follows inside it."""

    versions = "aiohttp>=3.9,<4"
    uses_sockets = True

    def patch(self, library: Any) -> None:
        self._library = library
        self.patches.wrap(library.ClientSession, "_request", self._send)
        self.patches.wrap(library.ClientRequest, "write_bytes", _write_body)

        class RecordedResponse(library.ClientResponse):  # type: ignore[misc]
            """A response that has no connection."""

            def __init__(self, **fields: Any) -> None:
                self.__dict__.update(fields, _cache={}, _history=(), _traces=[], _closed=True, _session=None)

        self._response_class = RecordedResponse

    def _send(self, run: Callable[..., Any], session: Any, args: Any, kwargs: Any) -> Any:
        send = partial(run, *args, **kwargs)
        if (
            _sending.get()
        ):  # A request that an upload's generator or a middleware makes is not part of that upload.
            send = partial(_upload, None, send)
        if (tape := http_tape(is_upload := not _is_plain(data := kwargs.get("data")))) is None:
            return send()
        method, url = args[0].upper(), session._build_url(args[1])
        url = url.extend_query(kwargs["params"]) if kwargs.get("params") else url
        body = data if kwargs.get("json") is None else json.dumps(kwargs["json"], default=str)
        upload = Upload(tape) if is_upload else None
        exchange = Exchange(
            tape, method, str(url), {**session.headers, **dict(kwargs.get("headers") or {})}, upload or body
        )
        exchange.is_direct = isinstance(session.connector, self._library.TCPConnector)
        codec = ResultCodec(partial(self._record_response, exchange), partial(self._restore, method, url))
        if upload is None:
            return exchange.send(send, codec, is_async=True)
        read = partial(self._read_body, data, upload)
        return exchange.upload(
            partial(_upload, upload, partial(run, *args, **kwargs)), read, codec, is_async=True
        )

    async def _read_body(self, data: Any, upload: Upload) -> None:
        """In a replay, write the body as aiohttp would, but to no connection."""
        if not upload.wants_more():
            return
        with unrecorded():
            payload = self._payload(data)
        upload.boundary = boundary_in(payload.content_type) or upload.boundary
        try:
            await payload.write(_ReplayWriter(upload))
            upload.end()
        except Exception as error:
            if upload.wants_more():
                upload.end(error)

    def _payload(self, data: Any) -> Any:
        payloads, form = self._library.payload, self._library.FormData
        with suppress(payloads.LookupError):
            return payloads.get_payload(data() if isinstance(data, form) else data, disposition=None)
        return form(data)()

    def _record_response(self, exchange: Exchange, response: Any, step: OpenStep) -> tuple[Any, object]:
        exchange.is_direct &= not response.history
        exchange.on_response(step, response.status, response.headers.items(), lambda raw: raw)
        response.content = _RecordingStream(response.content, exchange, step)
        return response, None

    def _restore(self, method: str, url: Any, output: Any, rest: Iterator[Any]) -> Any:
        loop, multidict = asyncio.get_running_loop(), import_module("multidict")
        idle_protocol = SimpleNamespace(
            _reading_paused=False, pause_reading=lambda **_: None, resume_reading=lambda **_: None
        )
        content = self._library.StreamReader(idle_protocol, 1 << 30, loop=loop)
        try:
            for chunk in recorded_chunks(output, rest):
                content.feed_data(chunk)
            content.feed_eof()
        except Exception as error:
            content.set_exception(error)
        headers = multidict.CIMultiDictProxy(multidict.CIMultiDict(output["headers"]))
        return self._response_class(
            method=method,
            status=output["status"],
            reason=responses.get(output["status"], "Unknown"),
            content=content,
            _url=url,
            _real_url=url,
            _headers=headers,
            _loop=loop,
            _request_info=self._library.RequestInfo(url, method, headers, url),
        )

    def describe(self, value: Any) -> dict[str, Any] | None:
        if type(value) is not self._library.ClientSession:
            return None
        return {"base_url": value._base_url and str(value._base_url)}

    def stand_in(self, description: dict[str, Any]) -> Any:
        return self._library.ClientSession(description.get("base_url"), loop=asyncio.get_event_loop())
