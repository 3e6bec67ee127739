"""Transfers to and from the bucket behind a W&B server, through the URLs that the server signs."""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from tracebench.store import dependencies
from tracebench_wandb.server import facts
from tracebench_wandb.server.connection import Connection
from tracebench_wandb.server.failures import RequestFailure, status_failure, with_retries

_T = TypeVar("_T")
_CHUNK = 1 << 20
_EXPIRED = (400, 401, 403)
"""The statuses with which buckets refuse an expired signed URL."""


@dataclass
class BucketObject:
    """One object in the bucket."""

    connection: Connection
    place: str
    size: int
    fact: str
    """The name of the `Fact` under which its ETag is recorded."""
    sign: Callable[[], str]
    """Asks the server for a new URL, or raises FileNotFoundError."""
    url: str | None = None
    """A URL from an earlier reply, which saves a request unless it has expired."""

    def open(self) -> BinaryIO:
        """Download the object into an unnamed temporary file, so that no copy outlives the stream."""

        def receive(reply: Any) -> None:
            stream.seek(0)
            stream.truncate()
            for chunk in reply.iter_content(_CHUNK):
                stream.write(chunk)
            if self.size and not stream.tell():
                raise RequestFailure(f"the bucket sent nothing for {self.place}")
            stream.seek(0)

        try:
            stream = cast(BinaryIO, tempfile.TemporaryFile())  # noqa: SIM115
        except OSError as error:
            raise self.connection.unreachable(f"there is nowhere to put a download: {error}") from None
        try:
            self._get({}, receive)
        except BaseException:
            stream.close()
            raise
        return stream

    def part(self, start: int, length: int) -> bytes:
        def receive(reply: Any) -> bytes:
            if reply.status_code == 416:
                return b""
            is_range = reply.status_code == 206
            if is_range and not reply.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                raise RequestFailure(f"the bucket sent the wrong range of {self.place}")
            skip, data = 0 if is_range else start, bytearray()  # A proxy may ignore the range.
            for chunk in reply.iter_content(_CHUNK):
                data += chunk[skip:]
                skip = max(0, skip - len(chunk))
                if len(data) >= length and not is_range:
                    break
            if start < self.size and not data:
                raise RequestFailure(f"the bucket sent nothing for {self.place}")
            return bytes(data[:length])

        if length <= 0:
            return b""
        headers = {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
        return self._get(headers, receive)

    def record_etag(self) -> None:
        """Record the object's ETag. A URL is signed for GET alone, so this fetches one byte."""
        self.part(0, 1)

    def _get(self, headers: Mapping[str, str], receive: Callable[[Any], _T]) -> _T:
        def send(url: str) -> _T:
            with self.connection.request("GET", url, headers) as reply:
                if reply.status_code == 404:
                    raise FileNotFoundError(self.place)
                if reply.status_code not in ((200, 206, 416) if headers else (200,)):
                    raise status_failure(reply.status_code, reply.headers)
                if not (tag := reply.headers.get("ETag")):
                    dependencies.saw_volatile()
                facts.record(self.fact, tag)
                return receive(reply)

        with self.connection.as_unreachable():
            if self.url:
                try:
                    with suppress(FileNotFoundError):
                        return with_retries(partial(send, self.url), self.connection.timeout)
                except RequestFailure as failure:
                    if failure.status not in _EXPIRED:
                        raise
            try:
                self.url = self.sign()
                return with_retries(partial(send, self.url), self.connection.timeout)
            except FileNotFoundError:
                dependencies.saw_volatile()  # The object may be restored without any reply changing.
                raise


def upload(connection: Connection, url: str, headers: Mapping[str, str], source: Path) -> None:
    def send() -> None:
        # Given an empty stream, requests would send chunks, which object stores refuse.
        with source.open("rb") as stream:
            data = stream if source.stat().st_size else b""
            with connection.request("PUT", url, headers, data) as reply:
                if reply.status_code >= 300:
                    raise status_failure(reply.status_code, reply.headers)

    with_retries(send, connection.timeout)
