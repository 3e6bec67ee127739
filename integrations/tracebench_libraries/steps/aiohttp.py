"""Records each request of aiohttp's client as a step."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from http.client import responses
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import wrapt

from tracebench.adapter.steps import OpenStep, ResultCodec, StepInstrumentor
from tracebench_libraries.steps.exchanges import STREAMED, Exchange, http_tape, recorded_chunks

_READERS = ("read", "readany", "readline", "readuntil", "readexactly", "readchunk")
_ITERATORS = ("__aiter__", "iter_any", "iter_chunked", "iter_chunks")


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


class AiohttpSteps(StepInstrumentor):
    """One step is one request, with the redirects that aiohttp follows inside it."""

    versions = "aiohttp>=3.9,<4"
    uses_sockets = True

    def patch(self, library: Any) -> None:
        self._library = library
        self.patches.wrap(library.ClientSession, "_request", self._send)

        class RecordedResponse(library.ClientResponse):  # type: ignore[misc]
            """A response that has no connection."""

            def __init__(self, **fields: Any) -> None:
                self.__dict__.update(fields, _cache={}, _history=(), _traces=[], _closed=True, _session=None)

        self._response_class = RecordedResponse

    def _send(self, run: Callable[..., Any], session: Any, args: Any, kwargs: Any) -> Any:
        if (tape := http_tape()) is None:
            return run(*args, **kwargs)
        method, url = args[0].upper(), session._build_url(args[1])
        url = url.extend_query(kwargs["params"]) if kwargs.get("params") else url
        body = kwargs.get("data") if kwargs.get("json") is None else json.dumps(kwargs["json"], default=str)
        body = body if isinstance(body, str | bytes | dict | None) else STREAMED
        exchange = Exchange(
            tape, method, str(url), {**session.headers, **dict(kwargs.get("headers") or {})}, body
        )
        exchange.is_direct = isinstance(session.connector, self._library.TCPConnector)
        codec = ResultCodec(partial(self._record_response, exchange), partial(self._restore, method, url))
        return exchange.send(partial(run, *args, **kwargs), codec, is_async=True)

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
