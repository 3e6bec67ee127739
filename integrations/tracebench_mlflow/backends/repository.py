"""Artifacts behind one of MLflow's repositories: proxied by a server, or in a bucket."""

import os
import posixpath
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tracebench.adapter import Objects, Unreachable, checked_key, import_extra, mask_secrets, shorten


@contextmanager
def asking(place: str) -> Iterator[None]:
    """Turn any error from MLflow, or from a library below it, into Unreachable."""
    try:
        yield
    except Exception as error:
        raise Unreachable(f"{mask_secrets(place)} did not answer: {shorten(str(error), 240)}") from error


def open_repository(uri: str, tracking_uri: str) -> Objects:
    if uri.startswith("mlflow-artifacts:") and not tracking_uri.startswith(("http://", "https://")):
        raise Unreachable(
            "its files are served by an MLflow server: pass that server's URL as --tracking-uri"
        )
    registry = import_extra("mlflow.store.artifact.artifact_repository_registry", "mlflow", f"reading {uri}")
    with asking(uri):
        return _RepositoryObjects(registry.get_artifact_repository(uri, tracking_uri=tracking_uri), uri)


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


class _RepositoryObjects(Objects):
    """The files of an MLflow artifact repository, as `Objects`."""

    def __init__(self, repository: Any, uri: str) -> None:
        self._repository = repository
        if hasattr(repository, "_chunk_thread_pool"):
            repository.thread_pool = repository._chunk_thread_pool = _PoolOrInline(repository.max_workers)
        self.location = mask_secrets(uri)

    def _list(self, folder: str) -> list[Any]:
        with asking(self.location):
            return list(self._repository.list_artifacts(folder or None))

    def walk(self, folder: str = "") -> Iterator[tuple[str, int]]:
        waiting = deque([folder])
        while waiting:
            for entry in self._list(waiting.popleft()):
                if entry.is_dir:
                    waiting.append(entry.path)
                else:
                    yield entry.path, entry.file_size or 0

    def size(self, key: str) -> int | None:
        entries = self._list(posixpath.dirname(checked_key(key)))
        return next(
            (entry.file_size or 0 for entry in entries if entry.path == key and not entry.is_dir), None
        )

    def open(self, key: str) -> BinaryIO:
        # A failed download does not say whether the file is gone or the store is down. A listing does.
        if self.size(key) is None:
            raise FileNotFoundError(self.place(key))
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, asking(self.location):
            # `download_artifacts` needs a thread pool, and none can start while the interpreter exits.
            self._repository._download_file(key, file := os.path.join(folder, "object"))
            return open(file, "rb")

    def put_file(self, key: str, source: Path) -> None:
        folder, name = posixpath.split(checked_key(key))
        with tempfile.TemporaryDirectory() as scratch:
            named = Path(scratch, name)  # MLflow takes the artifact's name from the file's.
            try:
                os.symlink(source.resolve(), named)
            except OSError:
                shutil.copyfile(source, named)
            with asking(self.location):
                self._repository.log_artifact(str(named), folder or None)

    def delete(self, key: str) -> None:
        if self.size(key) is not None:
            with asking(self.location):
                self._repository.delete_artifacts(key)
