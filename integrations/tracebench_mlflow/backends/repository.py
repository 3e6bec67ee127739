"""Read and write remote artifacts, whether a tracking server proxies them or they are in a bucket."""

import os
import posixpath
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from tracebench.errors import Unreachable, import_extra
from tracebench.store.objects import Objects, checked_key
from tracebench.text.safe_text import mask_secrets
from tracebench_mlflow.backends.errors import mlflow_request
from tracebench_mlflow.backends.ranges import fetch_range
from tracebench_mlflow.backends.workspaces import split_workspace


def open_repository(uri: str, tracking_uri: str) -> Objects:
    # MLflow's repositories for these two schemes open the tracking store unchecked, and may migrate it.
    if uri.startswith(("runs:", "models:")):
        raise Unreachable(f"{uri} is logged as an artifact location, but names a run or a model")
    tracking_uri, workspace = split_workspace(tracking_uri)
    if uri.startswith("mlflow-artifacts:") and not tracking_uri.startswith(("http://", "https://")):
        raise Unreachable(
            "its files are served by an MLflow server: pass that server's URL as --tracking-uri"
        )
    registry = import_extra("mlflow.store.artifact.artifact_repository_registry", "mlflow", f"reading {uri}")
    with mlflow_request(uri, workspace):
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
        self._request = partial(mlflow_request, uri, workspace)
        if hasattr(repository, "_chunk_thread_pool"):
            repository.thread_pool = repository._chunk_thread_pool = _PoolOrInline(repository.max_workers)
        self.location = mask_secrets(uri)
        self._list: Callable[[str], list[Entry]] = self.entries

    def with_listing(self, listing: Callable[[str], list[Entry]]) -> Self:
        """Return a copy that lists folders with `listing`, in place of `entries`."""
        other = copy(self)
        other._list = listing
        return other

    def entries(self, folder: str) -> list[Entry]:
        with self._request():
            listing = self._repository.list_artifacts  # Repositories differ in how they name their root.
            infos = listing(folder) if folder else listing()
            return [Entry(each.path, None if each.is_dir else each.file_size or 0) for each in infos]

    def walk(self, folder: str = "") -> Iterator[tuple[str, int]]:
        pending = deque([folder])
        while pending:
            for entry in self._list(pending.popleft()):
                if entry.size is None:
                    pending.append(entry.path)
                else:
                    yield entry.path, entry.size

    def size(self, key: str) -> int | None:
        entries = self._list(posixpath.dirname(checked_key(key)))
        return next((entry.size for entry in entries if entry.path == key and entry.size is not None), None)

    def open(self, key: str) -> BinaryIO:
        # A failed download does not say whether the file is gone or the store is down. A listing does.
        if self.size(key) is None:
            raise FileNotFoundError(self.place(key))
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, self._request():
            # `download_artifacts` needs a thread pool, and none can start while the interpreter exits.
            self._repository._download_file(key, file := os.path.join(folder, "object"))
            return open(file, "rb")

    def part(self, key: str, start: int, length: int) -> bytes:
        if (size := self.size(key)) is None:
            raise FileNotFoundError(self.place(key))
        if (end := min(size, start + length)) <= start:
            return b""
        with self._request():
            data = fetch_range(self._repository, key, start, end)
            if data is not None and len(data) != end - start:
                raise OSError(f"it sent {len(data):,} bytes of {key}, not {end - start:,}")
        return super().part(key, start, length) if data is None else data

    def put_file(self, key: str, source: Path) -> None:
        folder, name = posixpath.split(checked_key(key))
        with tempfile.TemporaryDirectory() as scratch:
            named = Path(scratch, name)  # MLflow takes the artifact's name from the file's.
            try:
                os.symlink(source.resolve(), named)
            except OSError:
                shutil.copyfile(source, named)
            with self._request("writing there takes EDIT permission on its experiment"):
                self._repository.log_artifact(str(named), folder or None)

    def delete(self, key: str) -> None:
        if self.size(key) is not None:
            with self._request("deleting there takes MANAGE permission on its experiment"):
                self._repository.delete_artifacts(key)
