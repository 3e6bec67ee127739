"""The run that this process is logging to.

Writes go through the SDK, which uploads them in the background.
"""

import os
import secrets
import shlex
import sys
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from inspect import signature
from pathlib import Path
from typing import Any, TypeVar

from tracebench.adapter.trackers import ActiveRun, BlobHolder
from tracebench.errors import Unreachable
from tracebench.evidence.findings import Findings
from tracebench.evidence.names import Names
from tracebench.evidence.record import RunEvidence, RunIdentity, State
from tracebench.settings.config import load_settings
from tracebench.store.folder import FolderObjects
from tracebench.store.locations import home
from tracebench_wandb.autolog.open_runs import OpenRuns
from tracebench_wandb.evidence.source import BLOBS_TYPE, CAPSULE_TYPE, Artifact, RunSource
from tracebench_wandb.locators import LogLocation, RunPath
from tracebench_wandb.offline.chunks import BLOCK
from tracebench_wandb.offline.files import FolderAttachments, attachments_in, link
from tracebench_wandb.offline.log import MergedLog, attempt_folders, protocol, read_log, read_records
from tracebench_wandb.offline.run import FolderRun, LocalRun
from tracebench_wandb.offline.source import FolderSource
from tracebench_wandb.run import (
    BLOBS_FOLDER,
    BLOBS_NOTE,
    CAPSULE_NOTE,
    LABELS_FOLDER,
    WandbRun,
    capsule_artifact_name,
)
from tracebench_wandb.server.api import Server
from tracebench_wandb.server.run import ServerRun, project_url
from tracebench_wandb.server.source import artifacts_of

_FLUSH_SECONDS = 20
_UPLOAD_SECONDS = 60
_T = TypeVar("_T")


class WandbJob(ActiveRun):
    """A W&B run that this process logs to. `run` is the SDK's object."""

    has_one_writer = True

    def __init__(self, run: Any) -> None:
        self._run, self.key, self._pid = run, id(run), os.getpid()
        self._location = LogLocation(Path(run.dir).resolve().parent, run.id)
        self._path = path = RunPath(run.entity or "", run.project or "", run.id)
        self._base_url, self._is_offline = run.settings.base_url, run.offline
        if self._is_offline:
            self.locator = address = str(self._location.folder)
        else:
            self.locator, address = "/".join(path), project_url(self._base_url, path.entity, path.project)
        self.identity = RunIdentity("wandb", run.id, run.name or run.id, address)

    def open(self) -> WandbRun:
        if not self._run._is_finished and os.getpid() == self._pid:
            return LiveRun(self._run, self._location, self.identity)
        if self._is_offline:
            _wait_for(self._location, lambda record: record.HasField("exit"))
            return FolderRun(read_log(self._location))
        return ServerRun.open(Server(self._base_url), self._path)

    def rival_keys(self) -> Sequence[Hashable]:
        jobs = list(OpenRuns.current().jobs.values())
        return [job.key for job in jobs] if len(jobs) > 1 else ()

    def flush(self) -> None:
        """Values logged with `step=` or `commit=False` stay out of the log until their step is flushed."""
        request = protocol().PartialHistoryRequest(action={"flush": True})
        _call_sdk(partial(self._run._interface._publish_partial_history, request))

    def wait_for_uploads(self) -> None:
        if not self._is_offline and isinstance(run := self.open(), LiveRun):
            run.wait_for_uploads()

    def evidence(self, names: Names, in_job: Findings, loaded: Mapping[str, Findings]) -> RunEvidence:
        return self.open().evidence(names, in_job)

    def why_unaudited(self) -> str | None:
        # A score of this process's part alone would be mistaken for the whole run's.
        command = f"`tracebench audit-run {shlex.quote(str(self.locator))} --attach`"
        if self._run.settings.mode == "shared":
            return f"other processes share it: {command} covers them all"
        if self._run.resumed and not self._run.offline:
            return f"it was resumed: {command} covers every attempt"
        if self._run.settings.resume_from:
            return f"it was rewound: {command} covers the attempts before this one"
        if self._run.settings.fork_from:
            return f"it was forked: {command} covers what it took from its parent"
        return None


def _wait_for(place: LogLocation, is_awaited: Callable[[Any], bool]) -> None:
    deadline = time.monotonic() + _FLUSH_SECONDS
    while not any(is_awaited(record) for record, _ in read_records(place.log, [])):
        if time.monotonic() > deadline:
            raise Unreachable(f"the SDK has not written {place.log}")
        time.sleep(0.05)


def _call_sdk(call: Callable[[], _T]) -> _T:
    try:
        return call()
    except Exception as error:
        raise Unreachable(f"the W&B SDK failed: {error}") from error


class _OfflineFiles(FolderAttachments):
    """Our files in a live offline run."""

    def _layer_to_write(self, key: str) -> FolderObjects:
        """The SDK uploads only from the live folder."""
        return self._layers[0]


class _OnlineFiles(FolderAttachments):
    """Our files in a live online run."""

    def _try_link(self, key: str, source: Path, target: Path) -> bool:
        """Link to the local store. The server gets the bytes, and `erase` has no extra copy to miss."""
        return source.is_relative_to(home()) and (link(source, target) or link(source, target, os.symlink))


class LiveRun(LocalRun):
    """A W&B run that is still open in this process."""

    def __init__(self, run: Any, place: LogLocation, identity: RunIdentity) -> None:
        self._run, self._place, self.identity = run, place, identity
        self.files = (
            _OfflineFiles(attempt_folders(place, run.project), self._upload)
            if run.offline
            else _OnlineFiles([place.folder], self._upload)
        )

    def _upload(self, file: Path) -> None:
        if not file.exists():
            return
        if self._is_uploaded(file.relative_to(attachments_in(self._place.folder).root).as_posix()):
            save = partial(self._run.save, file, self._place.folder / "files", "now")
            has_flag = "glob" in signature(self._run.save).parameters  # SDK 0.28 has none.
            _call_sdk(partial(save, glob=False) if has_flag else save)

    def _is_uploaded(self, key: str) -> bool:
        top = key.partition("/")[0]
        if top == LABELS_FOLDER:
            # Each writer of a shared run sends a whole summary, which can drop the labels of the others.
            return self._run.settings.mode == "shared" and self.is_claim(key.removeprefix(f"{top}/"))
        return bool(self._run.offline or top != BLOBS_FOLDER)

    def wait_for_uploads(self) -> None:
        """The SDK sends the summary every 15 seconds, and drops what it has not sent when the job is killed."""
        labels, files = self.labels(), {each for each in self.files.walk() if self._is_uploaded(each[0])}
        path = RunPath(self._run.entity, self._run.project, self._run.id)
        on_server = ServerRun.open(Server(self._run.settings.base_url), path)
        deadline = time.monotonic() + _UPLOAD_SECONDS
        while not (
            labels.items() <= on_server.labels().items() and files <= set(on_server.attachments().walk())
        ):
            if time.monotonic() > deadline:
                raise Unreachable(f"W&B is still uploading: `tracebench seal {'/'.join(path)}` finishes it")
            time.sleep(1)
            on_server.refresh()

    @cached_property
    def _log(self) -> MergedLog:
        """Read the run's log so far. The SDK writes whole blocks, so filler records are sent to flush it."""
        mark = f"tracebench-{secrets.token_hex(8)}"
        for filler in (mark, " " * BLOCK):
            _call_sdk(partial(self._run._interface._publish, protocol().Record(files={}, uuid=filler)))
        _wait_for(self._place, lambda record: record.uuid == mark)
        # Online, what earlier attempts sealed is on the server, so their tables would be sealed twice.
        return read_log(self._place, None if self._run.offline else [self._place], mark)

    def source(self) -> RunSource:
        return FolderSource(self._log) if self._run.offline else _OnlineSource(self._log, self._run)

    def require_writable(self) -> None:
        """Do nothing: a live run is always writable."""

    def set_labels(self, labels: Mapping[str, str | None]) -> None:
        self.store_labels(labels)
        summary = self._run.summary
        changes = self.summary_changes(labels, {})
        _call_sdk(lambda: summary.update({key: value for key, value in changes.items() if value is not None}))

    def holder(self, holder_id: str) -> BlobHolder:
        return super().holder(holder_id)._replace(commit=None if self._run.offline else self._commit)

    def current_holder(self) -> BlobHolder:
        """Online it looks empty, so that each recording commits a version of the artifact, and can name it."""
        holder = super().current_holder()
        return holder if self._run.offline else holder._replace(files=holder.files.below("uncommitted"))

    def _artifact(self, name: str, kind: str, note: str, files: Mapping[str, Path]) -> Any:
        artifact = sys.modules["wandb"].Artifact(name, kind, note)
        for key, path in files.items():
            artifact.add_file(str(path), key, policy="immutable", skip_cache=True)
        artifact.ttl = None
        return self._run.log_artifact(artifact)

    def _commit(self, blobs: Mapping[str, Path]) -> str:
        seconds = int(load_settings().finish_seconds) + 1
        artifact = _call_sdk(lambda: self._artifact(BLOBS_TYPE, BLOBS_TYPE, BLOBS_NOTE, blobs).wait(seconds))
        for key, path in blobs.items():
            self.files.put_file(f"{BLOBS_FOLDER}/{key}", path)
        return str(artifact.qualified_name)

    def on_capsule_finished(self, files: Mapping[str, Path]) -> None:
        in_folder = {key: attachments_in(self._place.folder).path(key) for key in files}
        name = capsule_artifact_name(self.identity.id)
        _call_sdk(partial(self._artifact, name, CAPSULE_TYPE, CAPSULE_NOTE, in_folder))


class _OnlineSource(FolderSource):
    """A live online run's evidence. Artifacts are read from the server, since the log leaves them out."""

    def __init__(self, log: MergedLog, run: Any) -> None:
        super().__init__(replace(log, metadata=replace(log.metadata, why_artifacts_unlisted=None)))
        self._server, self._path = Server(run.settings.base_url), RunPath(run.entity, run.project, run.id)

    def artifacts(self) -> list[Artifact]:
        deadline = time.monotonic() + _FLUSH_SECONDS
        while True:
            found = artifacts_of(self._server, self._path)
            is_uploading = any(each.unavailable and each.unavailable.state is State.UNKNOWN for each in found)
            if not is_uploading or time.monotonic() > deadline:
                return found
            time.sleep(0.5)
