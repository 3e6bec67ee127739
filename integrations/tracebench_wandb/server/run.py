"""`ServerRun`: a run on a W&B server. Attachments are run files, labels are summary keys, and blobs are an artifact."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO, NoReturn
from urllib.parse import quote

from tracebench.adapter.trackers import BlobHolder
from tracebench.errors import BadInput, NoSuchRun
from tracebench.evidence.record import RunIdentity, Users
from tracebench.store.objects import Objects
from tracebench_wandb.evidence.source import BLOBS_TYPE, CAPSULE_TYPE, NAMESPACE, RunSource
from tracebench_wandb.locators import RunPath
from tracebench_wandb.run import (
    BLOBS_FOLDER,
    BLOBS_NOTE,
    CAPSULE_NOTE,
    KEY_PREFIX,
    LABELS_FOLDER,
    RUN_FILES_HOLDER,
    WandbRun,
    capsule_artifact_name,
    read_label,
)
from tracebench_wandb.server.api import Server
from tracebench_wandb.server.artifacts import HiddenProject
from tracebench_wandb.server.records import ArtifactVersion, RunInfo
from tracebench_wandb.server.source import ServerSource, expiry_of

_UNSEARCHED = "uses without `use_artifact`, and runs in projects that this key cannot see"


def project_url(base_url: str, entity: str, project: str) -> str:
    """Return a project's URL. Adding /runs/ID gives a run's URL."""
    return f"{base_url.rstrip('/')}/{quote(entity)}/{quote(project)}"


def identity_of(server: Server, run: RunInfo) -> RunIdentity:
    address = project_url(server.address, run.path.entity, run.path.project)
    return RunIdentity("wandb", run.path.id, run.name or run.path.id, address)


class _ArtifactFiles(Objects):
    """The files of one artifact version, as read-only `Objects`."""

    def __init__(self, server: Server, find: Callable[[], ArtifactVersion | None], location: str) -> None:
        self._artifacts, self._find, self.location = server.artifacts, find, location

    @cached_property
    def _sizes(self) -> dict[str, int]:
        try:
            entries = self._artifacts.entries(artifact) if (artifact := self._find()) else []
        except FileNotFoundError:
            return {}
        return {each.path: each.size for each in entries if not each.ref}

    def walk(self, folder: str = "") -> Iterator[tuple[str, int]]:
        return (each for each in self._sizes.items() if not folder or each[0].startswith(f"{folder}/"))

    def size(self, key: str) -> int | None:
        return self._sizes.get(key)

    def open(self, key: str) -> BinaryIO:
        if key not in self._sizes or (artifact := self._find()) is None:
            raise FileNotFoundError(self.place(key))
        return self._artifacts.file_of(artifact, key).open()

    def put_file(self, key: str, source: Path) -> NoReturn:
        self.delete(key)

    def delete(self, key: str) -> NoReturn:
        raise BadInput(f"the artifact {self.location} cannot be changed")


class ServerRun(WandbRun):
    """A W&B run that is read and written through its server."""

    def __init__(self, server: Server, run: RunInfo) -> None:
        self._server, self._run, self._files = server, run, server.files(run.path)
        self.identity = identity_of(server, run)

    @classmethod
    def open(cls, server: Server, path: RunPath) -> "ServerRun":
        if (run := server.run(path)) is None:
            raise NoSuchRun(f"there is no run {'/'.join(path)} in {server.address} that this key can see")
        return cls(server, run)

    def source(self) -> RunSource:
        return ServerSource(self._server, self._run, self._files)

    def attachments(self) -> Objects:
        return self._files.below(NAMESPACE)

    def labels(self) -> Mapping[str, str]:
        labels = {
            key.removeprefix(KEY_PREFIX): value
            for key, value in self._run.summary.items()
            if key.startswith(KEY_PREFIX) and isinstance(value, str)
        }
        # The writers of a shared run also upload their claims as files, since they replace each other's summary.
        files = self.attachments().below(LABELS_FOLDER)
        dropped = (name for name, _ in files.walk() if self.is_claim(name) and name not in labels)
        return labels | {name: read_label(files, name) for name in dropped}

    def refresh(self) -> None:
        self._run = self._server.run(self._run.path) or self._run
        self._files.refresh()

    def require_writable(self) -> None:
        if self._run.state == "running":
            raise BadInput(
                f"run {self.identity.id} is running, and would overwrite attachments: wait for its end"
            )

    def set_labels(self, labels: Mapping[str, str | None]) -> None:
        self.require_writable()
        changes = self.summary_changes(labels, self._run.summary)
        self._server.update_summary(self._run.path, changes)
        summary = {key: value for key, value in {**self._run.summary, **changes}.items() if value is not None}
        self._run = replace(self._run, summary=summary)

    def holder(self, holder_id: str) -> BlobHolder | None:
        if holder_id == RUN_FILES_HOLDER:
            return BlobHolder(holder_id, self.attachments().below(BLOBS_FOLDER))
        find = partial(self._server.artifacts.find, holder_id)
        try:
            artifact = find()
        except HiddenProject:
            # Reading a blob then reports the hidden project, and the next `seal` copies the blobs to this one.
            return BlobHolder(holder_id, _ArtifactFiles(self._server, find, holder_id), deleted=True)
        if artifact is None or artifact.state != "COMMITTED":
            return None
        files = _ArtifactFiles(self._server, lambda: artifact, artifact.versioned_name)
        return BlobHolder(holder_id, files, False, expiry_of(artifact), self._commit)

    def current_holder(self) -> BlobHolder:
        return BlobHolder("", _ArtifactFiles(self._server, lambda: None, BLOBS_TYPE), commit=self._commit)

    def _commit(self, blobs: Mapping[str, Path]) -> str:
        artifact = self._server.log_artifact(self._run.path, BLOBS_TYPE, BLOBS_TYPE, blobs, BLOBS_NOTE)
        return artifact.versioned_name

    def users_of(self, models: Collection[str]) -> Users:
        uses = [each for each in self._server.artifacts.uses(self._run.path) if each.artifact in models]
        users = {user for each in uses for user in each.users if user.locator != "/".join(self._run.path)}
        unsearched = _UNSEARCHED
        if any(each.has_more for each in uses):
            unsearched += "; more runs used it than the server named"
        return Users(sorted(users), unsearched)

    def on_capsule_finished(self, files: Mapping[str, Path]) -> None:
        name = capsule_artifact_name(self.identity.id)
        self._server.log_artifact(self._run.path, name, CAPSULE_TYPE, files, CAPSULE_NOTE)
