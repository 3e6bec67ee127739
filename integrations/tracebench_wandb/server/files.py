"""The files of a run on a W&B server."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tracebench.adapter import NoSuchRun, Objects, checked_key
from tracebench_wandb.server.link import Link, descend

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

    def __init__(self, link: Link, run: Mapping[str, str]) -> None:
        self._link = link
        self._run = run
        self._listing: dict[str, int] | None = None
        self.location = "wandb://{entity}/{project}/{run}".format_map(run)

    def walk(self, folder: str = "") -> Iterator[tuple[str, int]]:
        prefix = folder + "/" if folder else ""
        yield from sorted(item for item in self._sizes().items() if item[0].startswith(prefix))

    def size(self, key: str) -> int | None:
        return self._sizes().get(key)

    def open(self, key: str) -> BinaryIO:
        with self._link.translated():
            # A signed URL expires, so the listing keeps none.
            file = self._file(key)
            if file is None:
                raise FileNotFoundError(self.place(key))
            return self._link.download(file["directUrl"], self.place(key), int(file["sizeBytes"] or 0))

    def put_file(self, key: str, source: Path) -> None:
        variables = {**self._run, "files": [checked_key(key)]}
        size = source.stat().st_size
        with self._link.translated():
            created = self._link.query(_CREATE, variables)["createRunFiles"]
            if not created["runID"]:
                raise NoSuchRun(f"{self.location} is not a run that this key can write to")
            pairs = (header.split(":", 1) for header in created["uploadHeaders"])
            headers = {name: value.strip() for name, value in pairs}
            self._link.upload(created["files"][0]["uploadUrl"], headers, source)
            if self._link.has_feature("MARK_RUN_FILES_UPLOADED"):
                self._link.query(_MARK, variables)["markRunFilesUploaded"]
        if self._listing is not None:
            self._listing[key] = size

    def delete(self, key: str) -> None:
        with self._link.translated():
            if file := self._file(key):
                run = descend(self._link.query(_PROJECT_ID, self._run), "project", "run")
                variables = {"files": [file["id"]], "projectId": int(run["projectId"])}
                if not self._link.query(_DELETE, variables)["deleteFiles"]["success"]:
                    raise self._link.unreachable(f"it did not delete {self.place(key)}")
        self._sizes().pop(key, None)

    def refresh(self) -> None:
        self._listing = None

    def _sizes(self) -> dict[str, int]:
        if self._listing is None:
            with self._link.translated():
                self._listing = {file["name"]: int(file["sizeBytes"] or 0) for file in self._list([])}
        return self._listing

    def _file(self, key: str) -> Any:
        # The server describes any file that is named, even one that it does not have.
        return next(self._list([key]), None) if key in self._sizes() else None

    def _list(self, names: list[str]) -> Iterator[Any]:
        try:
            yield from self._link.pages(_LIST, {**self._run, "names": names}, ("project", "run", "files"))
        except FileNotFoundError:
            return
