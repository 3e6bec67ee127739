"""urllib3, through which requests sends."""

import io
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from http.client import responses
from importlib import import_module
from typing import Any

from tracebench.adapter.steps import OpenStep, ResultCodec, StepInstrumentor
from tracebench_libraries.steps.exchanges import STREAMED, Exchange, chunks_of, http_tape

_READERS = ("_raw_read", "_handle_chunk", "_update_chunk_length")
"""The methods through which every byte of a body, and every error in reading it, passes."""


class RecordedBody(io.RawIOBase):
    """A recorded body, which gives no more at once than had arrived at once."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._left = chunks, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or next(self._chunks, b"")
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size


def copy_as_read(response: Any, step: OpenStep, received: Callable[[bytes | None], None]) -> None:
    """Give a response's bytes to `received` as the job reads them. Another step may be copying them already."""

    def reading(read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            received(chunk := read(*args, **kwargs))
        except Exception as error:
            step.end(error)
            raise
        return chunk

    itself = weakref.proxy(response)  # A cycle would keep its connection open.
    for name in _READERS:
        read = vars(response).get(name) or partial(getattr(type(response), name), itself)
        setattr(response, name, partial(reading, read))


class Urllib3Steps(StepInstrumentor):
    """One step is one `urlopen`, with the retries that urllib3 makes inside it."""

    def patch(self, library: Any) -> None:
        self._library = library
        self.patches.wrap(library.HTTPConnectionPool, "urlopen", self._sending)

    def _sending(self, run: Callable[..., Any], pool: Any, args: Any, kwargs: Any) -> Any:
        if (tape := http_tape()) is None:
            return run(*args, **kwargs)
        given = dict(zip(("method", "url", "body", "headers"), args, strict=False), **kwargs)
        url, body = given["url"], given.get("body")
        url = url if "://" in url.partition("?")[0] else f"{pool.scheme}://{pool.host}:{pool.port}{url}"
        body = body if isinstance(body, str | bytes | None) else STREAMED
        exchange = Exchange(tape, given["method"], url, given.get("headers") or {}, body)
        exchange.is_direct = type(pool).__module__.startswith("urllib3.")
        form = ResultCodec(partial(self._keep, exchange, given), partial(self._restore, given))
        return exchange.take(partial(run, *args, **kwargs), form)

    def _keep(
        self, exchange: Exchange, given: dict[str, Any], response: Any, step: OpenStep
    ) -> tuple[Any, object]:
        is_read = given.get("preload_content", True)
        encoding = None if is_read and response.decode_content else response.headers.get("content-encoding")

        def decode(raw: bytes) -> Any:
            return (
                self._library.HTTPResponse(io.BytesIO(raw), {"content-encoding": encoding}).data
                if encoding
                else raw
            )

        exchange.answered(step, response.status, response.headers.items(), decode)
        if is_read:
            exchange.received(response.data)
        else:
            copy_as_read(response, step, exchange.received)
        return response, None

    def _restore(self, given: dict[str, Any], output: Any, rest: Iterator[Any]) -> Any:
        return self._library.HTTPResponse(
            io.BufferedReader(RecordedBody(chunks_of(output, rest))),
            output["headers"],
            output["status"],
            reason=responses.get(output["status"], ""),
            preload_content=given.get("preload_content", True),
            request_method=given["method"],
            request_url=given["url"],
        )

    def describe(self, value: Any) -> dict[str, Any] | None:
        requests = sys.modules.get("requests")
        if not requests or type(value) is not requests.Session or value.params or any(value.hooks.values()):
            return None
        return (
            {}
            if all(type(each) is requests.adapters.HTTPAdapter for each in value.adapters.values())
            else None
        )

    def stand_in(self, description: dict[str, Any]) -> Any:
        return import_module("requests").Session()
