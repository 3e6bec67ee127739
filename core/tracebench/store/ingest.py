"""Copy files into the local store, hashing them in the same pass and skipping those that are unchanged."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tracebench.errors import TraceBenchError
from tracebench.process.parallel import parallel_map
from tracebench.store import durable
from tracebench.store.blobs import Blob, Tree, blob_key, digest_of, digest_of_stream, is_intact
from tracebench.store.dependencies import has_settled, signature
from tracebench.store.folder import FolderObjects

_THREADS = 4
_BLOCK = 256 << 10  # Small enough to stay in the CPU's cache.
_FLUSH_EVERY = 8 << 20
_MIN_CACHED_SIZE = 1 << 20


class SourceChanged(TraceBenchError):
    """A file changed while it was being read."""


class Ingest:
    """A writer that turns files, streams and bytes into blobs in the local store."""

    def __init__(self, store: FolderObjects) -> None:
        self._store = store

    def tree(self, files: Mapping[str, Blob]) -> str:
        return self.data(Tree(files=dict(files)).canonical()).sha256

    def data(self, data: bytes) -> Blob:
        digest = digest_of(data)
        if not is_intact(self._store, digest):
            self._store.put(blob_key(digest), data)
        return Blob(sha256=digest, size=len(data))

    def files(self, paths: Mapping[str, Path]) -> dict[str, Blob]:
        before = {name: signature(path.stat()) for name, path in paths.items()}
        blobs = {name: known for name, path in paths.items() if (known := self._cached_blob(path))}
        new = {name: path for name, path in paths.items() if name not in blobs}
        blobs.update(zip(new, parallel_map(self._file, list(new.values()), _THREADS), strict=True))
        for name, path in paths.items():
            if signature(path.stat()) != before[name]:
                raise SourceChanged(f"{path} changed while it was being read")
        return blobs

    def stream(self, source: BinaryIO) -> Blob:
        durable.make_folder(scratch := self._store.path("scratch"))
        staged, hasher, size = durable.temporary_name(scratch), hashlib.sha256(), 0
        try:
            with staged.open("xb") as copy:
                while block := source.read(_BLOCK):
                    hasher.update(block)
                    size += copy.write(block)
                    if size % _FLUSH_EVERY == 0 and hasattr(os, "posix_fadvise"):
                        # Starts the disk writing while we hash, so that the sync has little left to do.
                        start = size - _FLUSH_EVERY
                        os.posix_fadvise(copy.fileno(), start, _FLUSH_EVERY, os.POSIX_FADV_DONTNEED)
                blob = Blob(sha256=hasher.hexdigest(), size=size)
                if self._has_blob(blob.sha256):
                    return blob
                copy.flush()
                os.fsync(copy.fileno())
            durable.move_into_place(staged, self._store.path(blob_key(blob.sha256)))
        finally:
            staged.unlink(missing_ok=True)
        self._cache_signature(blob)
        return blob

    def cached(self, state: str, make: Callable[[], Blob]) -> Blob:
        """Return the blob cached under `state`. Call `make` only if there is none, or the store has lost it."""
        digest, _, size = self._read_cache(state).partition(" ")
        if size.isdecimal() and self._has_blob(digest):
            return Blob(sha256=digest, size=int(size))
        blob = make()
        self._write_cache(state, f"{blob.sha256} {blob.size}")
        return blob

    def digest(self, path: Path) -> str:
        """Return a file's digest without storing the file."""
        if known := self._cached_blob(path):
            return known.sha256
        with path.open("rb") as stream:
            return digest_of_stream(stream)

    def forget(self, digest: str) -> None:
        """Forget that a blob was intact, so that ingesting its bytes again repairs it."""
        self._cache_file(digest).unlink(missing_ok=True)

    def _file(self, path: Path) -> Blob:
        with path.open("rb", buffering=0) as source:
            status = os.fstat(source.fileno())
            settled = has_settled(status)
            blob = self.stream(source)
            if signature(os.fstat(source.fileno())) != signature(status) or blob.size != status.st_size:
                raise SourceChanged(f"{path} changed while it was being read")
        if settled and blob.size >= _MIN_CACHED_SIZE:
            self._write_cache(os.path.abspath(path), f"{signature(status)}\n{blob.sha256}\n")
        return blob

    def _cached_blob(self, path: Path) -> Blob | None:
        status = path.stat()
        cached_signature, _, digest = self._read_cache(os.path.abspath(path)).partition("\n")
        if cached_signature == signature(status) and len(digest) == 65 and self._has_blob(digest[:64]):
            return Blob(sha256=digest[:64], size=status.st_size)
        return None

    def _has_blob(self, digest: str) -> bool:
        try:
            status = self._store.path(blob_key(digest)).stat()
        except FileNotFoundError:
            return False
        return self._read_cache(digest) == signature(status) or is_intact(self._store, digest)

    def _cache_signature(self, blob: Blob) -> None:
        if blob.size >= _MIN_CACHED_SIZE:
            self._write_cache(blob.sha256, signature(self._store.path(blob_key(blob.sha256)).stat()))

    def _cache_file(self, key: str) -> Path:
        return self._store.path(f"cache/{digest_of(os.fsencode(key))}")

    def _read_cache(self, key: str) -> str:
        try:
            return self._cache_file(key).read_text(errors="replace")
        except OSError:
            return ""

    def _write_cache(self, key: str, text: str) -> None:
        with suppress(OSError):  # Without the cache entry, the file is just read again.
            self._cache_file(key).parent.mkdir(exist_ok=True)
            self._cache_file(key).write_text(text)
