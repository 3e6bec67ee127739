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
_CACHE_SIZED = 256 << 10
_FLUSH_EVERY = 8 << 20
_WORTH_REMEMBERING = 1 << 20


class SourceChanged(TraceBenchError):
    """The error for a file that changed while it was being read."""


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
        blobs = {name: known for name, path in paths.items() if (known := self._recall(path))}
        new = {name: path for name, path in paths.items() if name not in blobs}
        blobs.update(zip(new, parallel_map(self._file, list(new.values()), _THREADS), strict=True))
        for name, path in paths.items():
            if signature(path.stat()) != before[name]:
                raise SourceChanged(f"{path} changed while it was being read")
        return blobs

    def stream(self, source: BinaryIO) -> Blob:
        durable.make_folder(scratch := self._store.path("scratch"))
        staged, hashed, size = durable.temporary_name(scratch), hashlib.sha256(), 0
        try:
            with staged.open("xb") as copy:
                while block := source.read(_CACHE_SIZED):
                    hashed.update(block)
                    size += copy.write(block)
                    if size % _FLUSH_EVERY == 0 and hasattr(os, "posix_fadvise"):
                        # Starts the disk writing while we hash, so that the sync has little left to do.
                        os.posix_fadvise(
                            copy.fileno(), size - _FLUSH_EVERY, _FLUSH_EVERY, os.POSIX_FADV_DONTNEED
                        )
                blob = Blob(sha256=hashed.hexdigest(), size=size)
                if self._is_held(blob.sha256):
                    return blob
                copy.flush()
                os.fsync(copy.fileno())
            durable.move_into_place(staged, self._store.path(blob_key(blob.sha256)))
        finally:
            staged.unlink(missing_ok=True)
        self._remember_held(blob)
        return blob

    def made(self, state: str, make: Callable[[], Blob]) -> Blob:
        """A blob that is costly to make. It is made again only for another `state`, or if the store has lost it."""
        digest, _, size = self._noted(state).partition(" ")
        if size.isdecimal() and self._is_held(digest):
            return Blob(sha256=digest, size=int(size))
        blob = make()
        self._note(state, f"{blob.sha256} {blob.size}")
        return blob

    def digest(self, path: Path) -> str:
        """A file's digest. The file is not stored."""
        if known := self._recall(path):
            return known.sha256
        with path.open("rb") as stream:
            return digest_of_stream(stream)

    def forget(self, digest: str) -> None:
        """Drop the cached note that a blob is intact, so that ingesting its bytes again repairs it."""
        self._memo(digest).unlink(missing_ok=True)

    def _file(self, path: Path) -> Blob:
        with path.open("rb", buffering=0) as source:
            status = os.fstat(source.fileno())
            settled = has_settled(status)
            blob = self.stream(source)
            if signature(os.fstat(source.fileno())) != signature(status) or blob.size != status.st_size:
                raise SourceChanged(f"{path} changed while it was being read")
        if settled and blob.size >= _WORTH_REMEMBERING:
            self._note(os.path.abspath(path), f"{signature(status)}\n{blob.sha256}\n")
        return blob

    def _recall(self, path: Path) -> Blob | None:
        status = path.stat()
        noted, _, digest = self._noted(os.path.abspath(path)).partition("\n")
        if noted == signature(status) and len(digest) == 65 and self._is_held(digest[:64]):
            return Blob(sha256=digest[:64], size=status.st_size)
        return None

    def _is_held(self, digest: str) -> bool:
        try:
            status = self._store.path(blob_key(digest)).stat()
        except FileNotFoundError:
            return False
        return self._noted(digest) == signature(status) or is_intact(self._store, digest)

    def _remember_held(self, blob: Blob) -> None:
        if blob.size >= _WORTH_REMEMBERING:
            self._note(blob.sha256, signature(self._store.path(blob_key(blob.sha256)).stat()))

    def _memo(self, subject: str) -> Path:
        return self._store.path(f"cache/{digest_of(os.fsencode(subject))}")

    def _noted(self, subject: str) -> str:
        try:
            return self._memo(subject).read_text(errors="replace")
        except OSError:
            return ""

    def _note(self, subject: str, text: str) -> None:
        with suppress(OSError):  # The note is only a cache: without it, the file is read again.
            self._memo(subject).parent.mkdir(exist_ok=True)
            self._memo(subject).write_text(text)
