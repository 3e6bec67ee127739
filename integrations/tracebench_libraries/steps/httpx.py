"""Records each request of httpx or httpx2 as a step. The OpenAI and Anthropic clients send through these."""

from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any, cast

from tracebench.adapter.steps import (
    OpenStep,
    ResultCodec,
    StepInstrumentor,
    as_async,
    position_inside_step,
    relay,
)
from tracebench_libraries.steps.exchanges import Exchange, http_tape, recorded_chunks
from tracebench_libraries.steps.uploads import Upload


class HttpxSteps(StepInstrumentor):
    """Wraps the transports that reach the network. A mock or an in-process transport is code, and runs again."""

    versions = "httpx>=0.24,<1"
    uses_sockets = True

    def patch(self, library: Any) -> None:
        self._library = library

        class Stream(library.SyncByteStream, library.AsyncByteStream):  # type: ignore[misc]
            def __init__(self, chunks: Callable[[], Any], source: Any = None) -> None:
                self._chunks, self._source = chunks, source

            def __iter__(self) -> Iterator[bytes]:
                return cast(Iterator[bytes], self._chunks())

            def __aiter__(self) -> AsyncIterator[bytes]:
                return cast(AsyncIterator[bytes], self._chunks())

            def close(self) -> None:
                if self._source:
                    self._source.close()

            async def aclose(self) -> None:
                if self._source:
                    await self._source.aclose()

        self._stream = Stream
        self.patches.wrap(library.HTTPTransport, "handle_request", partial(self._send, False))
        self.patches.wrap(library.AsyncHTTPTransport, "handle_async_request", partial(self._send, True))

    def _send(self, is_async: bool, run: Callable[..., Any], transport: Any, args: Any, kwargs: Any) -> Any:
        request = args[0] if args else kwargs["request"]
        stream, body = request.stream, getattr(request, "_content", None)
        is_empty = isinstance(stream, self._library.ByteStream) and not any(stream)  # As after a redirect.
        if (tape := http_tape(is_upload := body is None and not is_empty)) is None:
            return run(*args, **kwargs)
        body = Upload(tape) if is_upload else body
        exchange = Exchange(tape, request.method, str(request.url), request.headers, body)
        exchange.is_direct = not getattr(getattr(transport, "_pool", None), "_uds", None)
        codec = ResultCodec(
            partial(self._record_response, exchange, is_async), partial(self._restore, is_async)
        )
        if not isinstance(body, Upload):
            return exchange.send(partial(run, request), codec, is_async)
        watched = object.__new__(type(request))  # The job's own request keeps its stream.
        copied = partial(body.copied_async if is_async else body.copied, stream)
        vars(watched).update(vars(request), stream=self._stream(copied))
        read = partial(body.read_async, stream) if is_async else partial(body.read, lambda: stream)
        return exchange.upload(partial(run, watched), read, codec, is_async)

    def _record_response(
        self, exchange: Exchange, is_async: bool, response: Any, step: OpenStep
    ) -> tuple[Any, object]:
        source, here = response.stream, position_inside_step("http")
        encoding = response.headers.get("content-encoding")

        def decode(raw: bytes) -> Any:
            if not encoding:
                return raw
            return self._library.Response(200, headers={"content-encoding": encoding}, content=raw).content

        def chunks() -> Any:
            return relay(aiter(source) if is_async else iter(source), here, exchange.on_chunk, step.end)

        exchange.on_response(step, response.status_code, response.headers.items(), decode)
        response.stream = self._stream(chunks, source)
        return response, None

    def _restore(self, is_async: bool, output: Any, rest: Iterator[Any]) -> Any:
        chunks = recorded_chunks(output, rest)
        stream = self._stream(lambda: as_async(chunks) if is_async else chunks)
        return self._library.Response(output["status"], headers=output["headers"], stream=stream)

    def describe(self, value: Any) -> dict[str, Any] | None:
        library = self._library
        if type(value) not in (library.Client, library.AsyncClient) or not is_stock_client(value):
            return None
        return {
            "class": type(value).__name__,
            "base_url": str(value.base_url),
            "follow_redirects": value.follow_redirects,
        }

    def stand_in(self, description: dict[str, Any]) -> Any:
        return getattr(self._library, description.pop("class"))(**description)


class Httpx2Steps(HttpxSteps):
    """httpx2 has the same transports."""

    versions = "httpx2>=2,<3"


def is_stock_client(client: Any) -> bool:
    """Return whether a new client could replace this one: it has no custom transport, hooks or default parameters."""
    is_stock = type(client._transport).__name__ in ("HTTPTransport", "AsyncHTTPTransport")
    return is_stock and not (client.params or any(client.event_hooks.values()))
