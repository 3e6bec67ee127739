"""Cache the lookups that runs share during a fleet audit, and record each run's dependencies."""

import io
import json
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, BinaryIO

from tracebench.errors import TraceBenchError
from tracebench.evidence.findings import Findings
from tracebench.evidence.record import State
from tracebench.store import dependencies
from tracebench.store.folder import FolderObjects
from tracebench.store.objects import Objects
from tracebench.text.safe_text import mask_secrets
from tracebench_mlflow.backends.interface import Backend, LoggedModel, Registered, Run, Trace
from tracebench_mlflow.backends.repository import Entry, RepositoryObjects

_SMALL_FILE = 64 << 10
_SHORT_LISTING = 1000
_SAME_SIZE = "a remote file overwritten with as many bytes as it had"


def stamp_of(*values: object) -> str:
    return sha256(repr(values).encode(errors="backslashreplace")).hexdigest()[:32]


def _add_trace_to_stamp(stamp: str, trace: Trace) -> str:
    return stamp_of(stamp, trace.id, trace.time, sorted(trace.metadata.items()), sorted(trace.tags.items()))


@contextmanager
def _volatile_on_error() -> Iterator[None]:
    try:
        yield
    except TraceBenchError:
        dependencies.saw_volatile()
        raise


class CachingBackend(Backend):
    """A backend that caches another's lookups, and records them as dependencies."""

    def __init__(self, inner: Backend, writes: bool) -> None:
        self.inner, self.address, self._writes = inner, inner.address, writes
        self.all_traces = inner.all_traces
        self._records, self._files = dependencies.Memo(2048), dependencies.Memo(256)
        self._listings = dependencies.Memo(1024)
        self.untraced: set[str] = set()
        """The runs of the current page that are known to have no trace."""

    def _look_up(self, kind: str, name: str) -> tuple[Any, str]:
        def fetch() -> tuple[Any, str]:
            with _volatile_on_error():
                record = getattr(self.inner, kind)(name)
            dependencies.saw_fact(f"{kind} {name}", stamp := stamp_of(record))
            return record, stamp

        if kind == "run" and self._writes:  # Sealing makes holder runs.
            return fetch()
        return self._records.get((kind, name), fetch)

    def fact(self, name: str) -> str:
        """Return the current digest of a dependency that an earlier audit recorded."""
        kind, _, subject = name.partition(" ")
        if kind == "files":
            return self._local_folder(subject)
        if kind == "listing":
            return stamp_of(self._entries(*json.loads(subject)))
        if kind != "traces":
            return self._look_up(kind, subject)[1]
        stamp = ""
        for trace in self.inner.traces(subject):
            stamp = _add_trace_to_stamp(stamp, trace)
        return stamp

    def _local_folder(self, uri: str) -> str:
        try:
            return os.path.abspath(self.files(uri).location)
        except TraceBenchError:
            return ""

    def run(self, run_id: str) -> Run | None:
        return self._look_up("run", run_id)[0]  # type: ignore[no-any-return]

    def logged_model(self, model_id: str) -> LoggedModel | None:
        return self._look_up("logged_model", model_id)[0]  # type: ignore[no-any-return]

    def registered(self, name: str) -> Registered | None:
        return self._look_up("registered", name)[0]  # type: ignore[no-any-return]

    def traces(self, run_id: str) -> Iterator[Trace]:
        if run_id in self.untraced:
            return
        stamp = ""
        with _volatile_on_error():
            for trace in self.inner.traces(run_id):
                # MLflow itself reads archived spans, so a change to them would go unseen.
                is_archived = trace.tags.get("mlflow.trace.spansLocation") == "ARCHIVE_REPO"
                if trace.unreadable or is_archived or not trace.finished:
                    dependencies.saw_volatile()
                stamp = _add_trace_to_stamp(stamp, trace)
                yield trace
        dependencies.saw_fact(f"traces {run_id}", stamp)

    def cached(self, key: Hashable, read: Callable[[], Findings]) -> Findings:
        def is_conclusive(found: Findings) -> bool:
            return all(each.state is not State.UNKNOWN for parts in found.needs().values() for each in parts)

        copy = Findings()
        copy.absorb(self._files.get(key, read, is_conclusive))
        return copy

    def files(self, uri: str) -> Objects:
        return self._files.get(uri, partial(self._open_files, uri))

    def _open_files(self, uri: str) -> Objects:
        with _volatile_on_error():
            files = self.inner.files(uri)
        if isinstance(files, FolderObjects):
            dependencies.saw_fact(f"files {uri}", os.path.abspath(files.location))
            return files
        if not isinstance(files, RepositoryObjects) or (self._writes and "/models/m-" not in uri):
            dependencies.saw_volatile()
            return files
        return _CachedFiles(files.with_listing(partial(self._entries, uri, files=files)))

    def _entries(self, uri: str, folder: str, files: Objects | None = None) -> list[Entry]:
        """List a remote folder. Every file is listed before it is read, so listings are all the dependencies."""

        def fetch() -> list[Entry]:
            repository = files or self.inner.files(uri)
            entries = repository.entries(folder) if isinstance(repository, RepositoryObjects) else []
            if mask_secrets(uri) == uri:
                dependencies.saw_fact(f"listing {json.dumps([uri, folder])}", stamp_of(entries))
                dependencies.cannot_check(_SAME_SIZE)  # MLflow lists a file with its size alone.
            else:
                dependencies.saw_volatile()  # A fact's name is stored, and this URI holds a secret.
            return entries

        top = folder.partition("/")[0]
        if top and all(each.path.rstrip("/") != top for each in self._entries(uri, "", files)):
            return []  # Most runs have no attachments, and this saves asking for them.
        return self._listings.get((uri, folder), fetch, lambda entries: len(entries) <= _SHORT_LISTING)

    def run_ids(self, prefix: str) -> list[str]:
        return self.inner.run_ids(prefix)

    def holder_run(self, run: Run) -> Run:
        return self.inner.holder_run(run)

    def create_run(self, experiment: str, name: str, tags: Mapping[str, str], time: int) -> Run:
        return self.inner.create_run(experiment, name, tags, time)

    def runs_with_tag(self, experiment: str, tag: str, value: str) -> list[Run]:
        return self.inner.runs_with_tag(experiment, tag, value)

    def require_writable(self, run: Run) -> None:
        self.inner.require_writable(run)

    def set_tags(self, run: Run, tags: Mapping[str, str | None]) -> None:
        self.inner.set_tags(run, tags)


class _CachedFiles(Objects):
    """A cache over remote files that nothing writes to. Small files are fetched once."""

    def __init__(self, inner: Objects) -> None:
        self._inner, self.location, self._memo = inner, inner.location, dependencies.Memo(16)

    def walk(self, folder: str = "") -> Iterator[tuple[str, int]]:
        return self._inner.walk(folder)

    def size(self, key: str) -> int | None:
        return self._inner.size(key)

    def part(self, key: str, start: int, length: int) -> bytes:
        return self._inner.part(key, start, length)

    def open(self, key: str) -> BinaryIO:
        def fetch() -> bytes | BinaryIO:
            stream = self._inner.open(key)
            is_small = stream.seek(0, io.SEEK_END) <= _SMALL_FILE
            stream.seek(0)
            if not is_small:
                return stream
            with stream:
                return stream.read()

        content = self._memo.get(key, fetch, lambda each: isinstance(each, bytes))
        return io.BytesIO(content) if isinstance(content, bytes) else content

    def put_file(self, key: str, source: Path) -> None:
        self._inner.put_file(key, source)

    def delete(self, key: str) -> None:
        self._inner.delete(key)
