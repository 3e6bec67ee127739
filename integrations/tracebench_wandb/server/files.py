"""List, download, upload and delete the files of a run on a W&B server."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from tracebench.errors import NoSuchRun
from tracebench.store.objects import Change, Objects, checked_key
from tracebench_wandb.locators import RunPath
from tracebench_wandb.server import facts
from tracebench_wandb.server.connection import Connection, descend
from tracebench_wandb.server.facts import Fact
from tracebench_wandb.server.storage import BucketObject, upload

_LIST = """query RunFiles($entity: String!, $project: String!, $run: String!, $names: [String] = [], $cursor: String) {
  project(name: $project, entityName: $entity) { run(name: $run) {
    files(names: $names, after: $cursor, first: 500) {
      edges { node { id name sizeBytes directUrl } } pageInfo { endCursor hasNextPage } } } } }"""
_PROJECT_ID = """query Run($entity: String!, $project: String!, $run: String!) {
  project(name: $project, entityName: $entity) { run(name: $run) { projectId } } }"""
_CREATE = """mutation CreateRunFiles($entity: String!, $project: String!, $run: String!, $files: [String!]!) {
  createRunFiles(input: {entityName: $entity, projectName: $project, runName: $run, files: $files}) {
    runID uploadHeaders files { uploadUrl } } }"""
_MARK = """mutation MarkRunFilesUploaded($entity: String!, $project: String!, $run: String!, $files: [String!]!) {
  markRunFilesUploaded(input: {entityName: $entity, projectName: $project, runName: $run, files: $files}) {
    success } }"""
_DELETE = """mutation deleteFiles($files: [ID!]!, $projectId: Int) {
  deleteFiles(input: {files: $files, projectId: $projectId}) { success } }"""


class RunFiles(Objects):
    """The files of a run on a W&B server, as `Objects`."""

    def __init__(self, connection: Connection, path: RunPath) -> None:
        self._conn, self._path, self._run = connection, path, path.variables()
        self._listing: dict[str, BucketObject] | None = None
        self.location = f"wandb://{'/'.join(path)}"

    def walk(self, folder: str = "") -> Iterator[tuple[str, int]]:
        prefix = folder + "/" if folder else ""
        yield from sorted((key, file.size) for key, file in self.listing().items() if key.startswith(prefix))

    def size(self, key: str) -> int | None:
        return file.size if (file := self.listing().get(key)) else None

    def open(self, key: str) -> BinaryIO:
        return self.bucket_object(key).open()

    def part(self, key: str, start: int, length: int) -> bytes:
        return self.bucket_object(key).part(start, length)

    def bucket_object(self, key: str) -> BucketObject:
        if (file := self.listing().get(key)) is None:
            raise FileNotFoundError(self.place(key))
        return file

    def put_file(self, key: str, source: Path) -> None:
        variables = {**self._run, "files": [checked_key(key)]}
        size = source.stat().st_size
        with self._conn.as_unreachable():
            created = self._conn.query(_CREATE, variables)["createRunFiles"]
            if not created["runID"]:
                raise NoSuchRun(f"{self.location} is not a run that this key can write to")
            pairs = (header.split(":", 1) for header in created["uploadHeaders"])
            headers = {name: value.strip() for name, value in pairs}
            upload(self._conn, created["files"][0]["uploadUrl"], headers, source)
            if self._conn.has_feature("MARK_RUN_FILES_UPLOADED"):
                self._conn.query(_MARK, variables)["markRunFilesUploaded"]  # Raises if it is absent.
        if self._listing is not None:
            self._listing[key] = self._object(key, size)

    def edit(self, key: str, change: Change, scratch: Path) -> bool:
        # An earlier URL may name a version from before another process's edit.
        self.bucket_object(key).url = None
        return super().edit(key, change, scratch)

    def delete(self, key: str) -> None:
        with self._conn.as_unreachable():
            # The server describes any file that is named, even one that it does not have.
            if key in self.listing() and (file := next(self._list([key]), None)):
                run = descend(self._conn.query(_PROJECT_ID, self._run), "project", "run")
                variables = {"files": [file["id"]], "projectId": int(run["projectId"])}
                if not self._conn.query(_DELETE, variables)["deleteFiles"]["success"]:
                    raise self._conn.unreachable(f"the server did not delete {self.place(key)}")
        self.listing().pop(key, None)

    def refresh(self) -> None:
        self._listing = None

    def listing(self) -> dict[str, BucketObject]:
        if self._listing is None:
            with self._conn.as_unreachable():
                nodes = self._list([])
                files = [(each["name"], int(each["sizeBytes"] or 0), each["directUrl"]) for each in nodes]
            facts.record(Fact.FILES.of(*self._path), sorted(each[:2] for each in files))
            self._listing = {each[0]: self._object(*each) for each in files}
        return self._listing

    def _object(self, key: str, size: int, url: str | None = None) -> BucketObject:
        fact = Fact.FILE_BYTES.of(*self._path, key)
        return BucketObject(self._conn, self.place(key), size, fact, partial(self._sign, key), url)

    def _sign(self, key: str) -> str:
        if (file := next(self._list([key]), None)) is None:
            raise FileNotFoundError(self.place(key))
        return str(file["directUrl"])

    def _list(self, names: list[str]) -> Iterator[Any]:
        variables = {**self._run, "names": names}
        with suppress(FileNotFoundError):
            yield from self._conn.pages(_LIST, variables, ("project", "run", "files"))
