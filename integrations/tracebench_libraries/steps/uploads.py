"""Copies a request's body, such as a file or a generator, while the client library reads it.

The body is never read ahead, so its laziness, order and errors are those of a run with capture off. A replay sends
nothing: it reads the body as far as the recorded call did, and compares it as part of the step's request.
"""

from collections.abc import AsyncIterable, Callable, Iterable
from contextlib import suppress
from hashlib import sha256
from typing import Any, Literal

from tracebench.adapter.steps import STEP_LIMIT, Kind, Tape, open_position, relay

SAME_BOUNDARY = b"boundary"
"""Takes the place of a multipart boundary, which is random."""


def boundary_in(content_type: str) -> bytes:
    return content_type.partition("boundary=")[2].partition(";")[0].strip('"').encode(errors="replace")


def whole_body(field: str, data: bytes, parse: Callable[[bytes], object] = bytes) -> dict[str, object]:
    """Return the fields of a step's request that stand for a body: the body, or its digest if it is over the limit."""
    return {field: parse(data)} if len(data) <= STEP_LIMIT else {f"{field}_sha256": sha256(data).hexdigest()}


class Upload:
    """One body that is read piece by piece. `field` is its name in the step's request."""

    def __init__(self, tape: Tape, field: str = "body") -> None:
        self._tape, self._field = tape, field
        self.position = open_position()
        """Where the decision made the request. A generator is the decision's own code, and takes its steps there."""
        self.boundary = b""
        self.has_begun = False
        self.ending: Literal["whole", "raised"] | None = None
        self._stop_at: int | None = None
        self._reset()

    def _reset(self) -> None:
        self._size, self._digest = 0, sha256()
        self._kept: bytearray | None = bytearray()
        self._held_back = b""  # It may be the start of a boundary.

    def begin(self, from_start: bool = True) -> None:
        """The library starts to read. It may do so again, for a checksum or a retry, but the first full reading counts."""
        if from_start and not self.ending:
            self._reset()
        self.has_begun = True

    def add(self, chunk: Any) -> None:
        if self.ending or not self._tape.is_open:
            return
        try:
            data = chunk.encode() if isinstance(chunk, str) else memoryview(chunk).tobytes()
        except (TypeError, ValueError):
            return  # The library is about to raise an error of its own.
        data = data if self._stop_at is None else data[: self._stop_at - self._size]
        self._size += len(data)
        if self.boundary:
            *parts, last = (self._held_back + data).split(self.boundary)
            safe = max(0, len(last) - len(self.boundary) + 1)
            data, self._held_back = SAME_BOUNDARY.join([*parts, last[:safe]]), last[safe:]
        self._keep(data)

    def _keep(self, data: bytes) -> None:
        self._digest.update(data)
        if self._kept is not None and len(self._kept) + len(data) <= STEP_LIMIT:
            self._kept += data
        else:
            self._kept = None

    def end(self, error: BaseException | None = None) -> None:
        """The body has run out, or has raised `error`. One that is only closed or cancelled has not ended."""
        if self.ending is None and (error is None or isinstance(error, Exception)):
            self._keep(self._held_back)
            self.ending = "raised" if error else "whole"

    def copied(self, chunks: Iterable[Any], from_start: bool = True) -> Any:
        self.begin(from_start)
        return relay((each for each in chunks), self.position, self.add, self.end)

    def copied_async(self, chunks: AsyncIterable[Any]) -> Any:
        self.begin()
        source = aiter(chunks)
        generator = source if hasattr(source, "asend") else (each async for each in source)
        return relay(generator, self.position, self.add, self.end)

    def fields(self, parse: Callable[[bytes], object] = bytes) -> dict[str, object]:
        """Return the fields of the step's request that stand for the body, as far as it has been read."""
        if self._kept is None:
            fields: dict[str, object] = {f"{self._field}_sha256": self._digest.hexdigest()}
        else:
            fields = whole_body(self._field, bytes(self._kept), parse)
        if self.ending is None:
            fields[f"{self._field}_cut_at"] = self._size
        elif self.ending == "raised":
            fields[f"{self._field}_raised"] = True
        return fields

    def on_accepted(self) -> None:
        """The server has accepted the request. If we saw nothing read, the body went out by a way that we do not watch."""
        if not self.has_begun:
            self._tape.gap("the body of a request, which a custom connection sent")

    def prepare_replay(self, kind: Kind, name: str) -> None:
        """Find out how far the recorded call read."""
        if (recorded := self._tape.next_request(kind, name)) is None:
            self._stop_at = 0
        elif self._field in recorded or f"{self._field}_sha256" in recorded:
            self._stop_at = recorded.get(f"{self._field}_cut_at")
        else:
            self._tape.cannot_compare("the body of an upload was not recorded")

    def wants_more(self) -> bool:
        return self.ending is None and self._size != self._stop_at

    def read(self, chunks: Callable[[], Iterable[Any]]) -> None:
        """In a replay, read in the library's place. The recorded step has the error that the library made of the body's."""
        with suppress(Exception):
            source = self.copied(chunks()) if self.wants_more() else None
            while source and self.wants_more():
                next(source)

    async def read_async(self, chunks: AsyncIterable[Any]) -> None:
        with suppress(Exception):
            source = self.copied_async(chunks) if self.wants_more() else None
            while source and self.wants_more():
                await anext(source)
