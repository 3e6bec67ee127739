"""Artifacts behind one of MLflow's repositories: proxied by a server, or in a bucket."""

import os
import posixpath
import re
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from tracebench.errors import Unreachable, import_extra
from tracebench.store import dependencies
from tracebench.store.objects import Objects, checked_key
from tracebench.text.safe_text import mask_secrets, shorten
from tracebench_mlflow.backends.ranges import fetch_range
from tracebench_mlflow.backends.workspaces import inside, split_workspace

_NEEDS_READ = "this user may not read that, or it is not there"


@contextmanager
def asking(place: str, workspace: str | None = None, if_denied: str = _NEEDS_READ) -> Iterator[None]:
    """Make requests in the place's workspace. Turn any error from MLflow, or from below it, into Unreachable."""
    with inside(workspace or split_workspace(place)[1]):
        try:
            yield
        except Exception as error:
            dependencies.saw_volatile()  # The next pass may get an answer.
            raise Unreachable(f"{mask_secrets(place)} {_what_happened(error, if_denied)}") from error


def _what_happened(error: Exception, if_denied: str) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    code = getattr(error, "error_code", None)
    if status == 401 or code in ("UNAUTHENTICATED", "CUSTOMER_UNAUTHORIZED"):
        return (
            "refused the login (401): set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, "
            "or MLFLOW_TRACKING_TOKEN"
        )
    if status == 403 or code == "PERMISSION_DENIED":
        return f"denied the request (403): {if_denied}"
    # A presigned URL's query is a credential.
    return "did not answer: " + shorten(re.sub(r"\?\S*(?i:signature|sig=)\S*", "", str(error)), 240)


def open_repository(uri: str, tracking_uri: str) -> Objects:
    if uri.startswith(
        ("runs:", "models:")
    ):  # Their repositories open the store unchecked, and may migrate it.
        raise Unreachable(f"{uri} is given as a place for files, and is not one")
    tracking_uri, workspace = split_workspace(tracking_uri)
    if uri.startswith("mlflow-artifacts:") and not tracking_uri.startswith(("http://", "https://")):
        raise Unreachable(
            "its files are served by an MLflow server: pass that server's URL as --tracking-uri"
        )
    registry = import_extra("mlflow.store.artifact.artifact_repository_registry", "mlflow", f"reading {uri}")
    with asking(uri, workspace):
        if "tracking_uri" in signature(registry.get_artifact_repository).parameters:
            repository = registry.get_artifact_repository(uri, tracking_uri=tracking_uri)
        elif uri.startswith("mlflow-artifacts:"):  # MLflow 3.1 would ask the process's own tracking server.
            address = registry.MlflowArtifactsRepository.resolve_uri(uri, tracking_uri)
            repository = registry.get_artifact_repository(address)
        else:
            repository = registry.get_artifact_repository(uri)
    return RepositoryObjects(repository, uri, workspace)


class _PoolOrInline(ThreadPoolExecutor):
    """A thread pool that runs work inline once the interpreter is exiting, when pools refuse work.

    MLflow uses a pool for multipart uploads to a server in front of a bucket.
    """

    def submit(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        try:
            return super().submit(work, *args, **kwargs)
        except RuntimeError:
            future: Future[Any] = Future()
            future.set_result(work(*args, **kwargs))
            return future


class Entry(NamedTuple):
    """A file or folder in a repository's listing. A folder has no size."""

    path: str
    size: int | None


class RepositoryObjects(Objects):
    """The files of an MLflow artifact repository, as `Objects`."""

    def __init__(self, repository: Any, uri: str, workspace: str | None) -> None:
        self._repository = repository
        self._asking = partial(asking, uri, workspace)
        if hasattr(repository, "_chunk_thread_pool"):
            repository.thread_pool = repository._chunk_thread_pool = _PoolOrInline(repository.max_workers)
        self.location = mask_secrets(uri)
        self._list: Callable[[str], list[Entry]] = self.entries

    def listed_by(self, listing: Callable[[str], list[Entry]]) -> Self:
        """The same files, with `listing` asked in place of `entries`."""
        other = copy(self)
        other._list = listing
        return other

    def entries(self, folder: str) -> list[Entry]:
        with self._asking():
            listing = self._repository.list_artifacts  # Repositories differ in how they name their top.
            found = listing(folder) if folder else listing()
            return [Entry(each.path, None if each.is_dir else each.file_size or 0) for each in found]

    def walk(self, folder: str = "") -> Iterator[tuple[str, int]]:
        waiting = deque([folder])
        while waiting:
            for entry in self._list(waiting.popleft()):
                if entry.size is None:
                    waiting.append(entry.path)
                else:
                    yield entry.path, entry.size

    def size(self, key: str) -> int | None:
        entries = self._list(posixpath.dirname(checked_key(key)))
        return next((entry.size for entry in entries if entry.path == key and entry.size is not None), None)

    def open(self, key: str) -> BinaryIO:
        # A failed download does not say whether the file is gone or the store is down. A listing does.
        if self.size(key) is None:
            raise FileNotFoundError(self.place(key))
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, self._asking():
            # `download_artifacts` needs a thread pool, and none can start while the interpreter exits.
            self._repository._download_file(key, file := os.path.join(folder, "object"))
            return open(file, "rb")

    def part(self, key: str, start: int, length: int) -> bytes:
        if (size := self.size(key)) is None:
            raise FileNotFoundError(self.place(key))
        if (end := min(size, start + length)) <= start:
            return b""
        with self._asking():
            found = fetch_range(self._repository, key, start, end)
            if found is not None and len(found) != end - start:
                raise OSError(f"it sent {len(found):,} bytes of {key}, not {end - start:,}")
        return super().part(key, start, length) if found is None else found

    def put_file(self, key: str, source: Path) -> None:
        folder, name = posixpath.split(checked_key(key))
        with tempfile.TemporaryDirectory() as scratch:
            named = Path(scratch, name)  # MLflow takes the artifact's name from the file's.
            try:
                os.symlink(source.resolve(), named)
            except OSError:
                shutil.copyfile(source, named)
            with self._asking("writing there takes EDIT permission on its experiment"):
                self._repository.log_artifact(str(named), folder or None)

    def delete(self, key: str) -> None:
        if self.size(key) is not None:
            with self._asking("deleting there takes MANAGE permission on its experiment"):
                self._repository.delete_artifacts(key)
