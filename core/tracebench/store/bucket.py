"""Objects in an S3, Google Cloud Storage or Azure bucket."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import BinaryIO

from tracebench.errors import TraceBenchError, Unreachable, import_extra
from tracebench.store import aws, dependencies
from tracebench.store.objects import Change, Objects, checked_key
from tracebench.store.ranges import seekable
from tracebench.text.safe_text import mask_secrets, shorten

SCHEMES = ("s3://", "gs://", "az://")
_READ_AHEAD = 8 << 20
_LARGEST_CONDITIONAL_PUT = 1 << 30
"""A conditional put is a single request, so the whole object must fit in memory."""
_EDIT_ATTEMPTS = 20


class BucketObjects(Objects):
    """The objects under one prefix of a bucket."""

    def __init__(self, url: str) -> None:
        stores = import_extra("obstore.store", "s3", f"the store {url}")
        self.location = mask_secrets(url.rstrip("/"))
        self._has_bucket = False
        with self._translated_errors():
            options = aws.profile_options() if url.startswith("s3://") else {}
            endpoint = options.get("endpoint") or aws.endpoint_variable()
            timeouts = {"connect_timeout": timedelta(seconds=3), "timeout": timedelta(seconds=120)}
            client = {"allow_http": endpoint.startswith("http://"), **timeouts}
            retries = {"max_retries": 3, "retry_timeout": timedelta(seconds=6)}
            self._store = stores.from_url(url, client_options=client, retry_config=retries, **options)

    @contextmanager
    def _translated_errors(self, key: str | None = None) -> Iterator[None]:
        """Turn errors into Unreachable. Only a request for one key may raise FileNotFoundError."""
        dependencies.saw_volatile()
        try:
            yield
        except TraceBenchError:
            raise
        except Exception as error:
            if key and isinstance(error, FileNotFoundError):
                raise FileNotFoundError(self.place(key)) from None
            cause = shorten(str(error).partition("\n")[0], 240)
            raise Unreachable(f"{self.location} did not answer: {cause}") from error

    def walk(self, folder: str = "") -> Iterator[tuple[str, int]]:
        with self._translated_errors():
            for page in self._store.list(folder or None, chunk_size=1000):
                yield from ((entry["path"], entry["size"]) for entry in page)

    def size(self, key: str) -> int | None:
        try:
            with self._translated_errors(key):
                return int(self._store.head(checked_key(key))["size"])
        except FileNotFoundError:
            if not self._has_bucket:  # A missing bucket gives the same 404, but fails a listing too.
                with self._translated_errors():
                    self._store.list_with_delimiter(key)
                self._has_bucket = True
            return None

    def open(self, key: str) -> BinaryIO:
        if (size := self.size(key)) is None:
            raise FileNotFoundError(self.place(key))
        return seekable(partial(self._fetch, key), size, _READ_AHEAD)

    def part(self, key: str, start: int, length: int) -> bytes:
        if (size := self.size(key)) is None:
            raise FileNotFoundError(self.place(key))
        end = min(size, start + length)
        return self._fetch(key, start, end) if start < end else b""

    def _fetch(self, key: str, start: int, end: int) -> bytes:
        with self._translated_errors(key):
            return bytes(self._store.get_range(key, start=start, end=end))

    def put(self, key: str, data: bytes) -> None:
        with self._translated_errors():
            self._store.put(checked_key(key), data)

    def put_file(self, key: str, source: Path) -> None:
        part = max(_READ_AHEAD, source.stat().st_size // 9000)  # S3 takes 10,000 parts.
        with self._translated_errors():
            self._store.put(checked_key(key), source, chunk_size=part, max_concurrency=4)

    def edit(self, key: str, change: Change, scratch: Path) -> bool:
        """Write the object back only if nobody has replaced it meanwhile. Otherwise start again."""
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        if (self.size(key) or 0) > _LARGEST_CONDITIONAL_PUT:
            return super().edit(key, change, scratch)
        for _ in range(_EDIT_ATTEMPTS):
            with self._translated_errors(key):
                current = self._store.get(key)
                version = {name: current.meta[name] for name in ("e_tag", "version") if current.meta[name]}
                stream = io.BytesIO(current.bytes())
            change(stream)
            with self._translated_errors(), suppress(AlreadyExistsError, PreconditionError):
                self._store.put(key, stream.getvalue(), mode=version)
                return True
        raise Unreachable(f"{self.place(key)} kept changing while it was edited")

    def is_versioned(self, key: str) -> bool:
        with self._translated_errors(key):
            return self._store.head(checked_key(key))["version"] not in (None, "null")

    def delete(self, key: str) -> None:
        if self.size(key) is not None:
            with self._translated_errors():
                self._store.delete(key)
