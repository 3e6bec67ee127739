"""`FolderRun`, a run that is opened from its folders on disk, and its base `LocalRun`."""

import os
import time
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path

from tracebench.adapter.trackers import BlobHolder
from tracebench.errors import BadInput, Unreachable
from tracebench.evidence.record import RunIdentity, Users
from tracebench.store.objects import Objects
from tracebench_wandb.evidence.source import RunSource
from tracebench_wandb.locators import LogLocation, was_online
from tracebench_wandb.offline import sync_log
from tracebench_wandb.offline.files import FolderAttachments, attachments_in
from tracebench_wandb.offline.log import MergedLog, read_log
from tracebench_wandb.offline.model_users import users_beside
from tracebench_wandb.offline.source import FolderSource
from tracebench_wandb.offline.writers import is_open_for_writing
from tracebench_wandb.run import BLOBS_FOLDER, LABELS_FOLDER, RUN_FILES_HOLDER, WandbRun, read_label

_CLOSING_SECONDS = 2


class LocalRun(WandbRun):
    """A run whose attachments are in local folders. Each label is a file there, since a log cannot be changed."""

    files: FolderAttachments

    def attachments(self) -> Objects:
        return self.files

    def labels(self) -> Mapping[str, str]:
        labels = self.files.below(LABELS_FOLDER)
        return {key: read_label(labels, key) for key, _ in labels.walk()}

    def store_labels(self, labels: Mapping[str, str | None]) -> None:
        for name, value in labels.items():
            if value is None:
                self.files.delete(f"{LABELS_FOLDER}/{name}")
            else:
                self.files.put(f"{LABELS_FOLDER}/{name}", value.encode())

    def holder(self, holder_id: str) -> BlobHolder:
        """Return the folder's own copy of the blobs, whichever holder is asked for."""
        return BlobHolder(holder_id, self.files.below(BLOBS_FOLDER))

    def current_holder(self) -> BlobHolder:
        return self.holder(RUN_FILES_HOLDER)


class FolderRun(LocalRun):
    """A W&B run that is read from its folders, outside the job that made it."""

    def __init__(self, log: MergedLog) -> None:
        self._log, self._changed_folders = log, {log.folders[-1]}
        self.files = FolderAttachments(log.folders, self._on_change)
        self.identity = RunIdentity("wandb", log.id, log.metadata.name or log.id, str(log.folders[-1]))

    @classmethod
    def open(cls, location: LogLocation, siblings: Iterable[LogLocation] | None = None) -> "FolderRun":
        return cls(read_log(location, siblings))

    def source(self) -> RunSource:
        return FolderSource(self._log)

    def users_of(self, models: Collection[str]) -> Users:
        return users_beside(self._log, models)

    @property
    def _server_path(self) -> str:
        start = self._log.start
        entity, project = (start.entity, start.project) if start else ("", "")
        return f"{entity or 'ENTITY'}/{project or 'PROJECT'}/{self._log.id}"

    def require_writable(self) -> None:
        if was_online(folder := self._log.folders[-1]):
            raise BadInput(f"{folder.name} is an online run's local copy: name it as {self._server_path}")
        if self._log.why_unreadable:
            raise BadInput(f"{self._log.why_unreadable}, so nothing can be attached to the run")
        if not os.access(folder, os.W_OK):
            raise Unreachable(f"{folder} is read-only")
        deadline = time.monotonic() + _CLOSING_SECONDS  # The SDK's service outlives a killed job by a moment.
        while self._log.end is None and is_open_for_writing(self._log.last_file):
            if time.monotonic() > deadline:
                raise BadInput(f"run {self._log.id} is running: wait for its end before attaching to it")
            time.sleep(0.1)

    def set_labels(self, labels: Mapping[str, str | None]) -> None:
        self.require_writable()
        self.store_labels(labels)
        self._write_sync_logs()

    def _on_change(self, file: Path) -> None:
        folder = next(each for each in self._log.folders if file.is_relative_to(attachments_in(each).root))
        self._changed_folders.add(folder)
        # No label is set after these changes, so write the sync log now. The sync reads the files themselves,
        # so it also picks up a later erasure.
        if file.name in ("hold.json", "payloads.bin") or file.parent.name == "tombstones":
            self._write_sync_logs()

    @cached_property
    def _summary(self) -> sync_log.Summary:
        return sync_log.summary_of(self._log)

    def _write_sync_logs(self) -> None:
        if self._log.start is None and is_open_for_writing(self._log.last_file):
            return  # The live run's project is not known yet, and its own log lists these files.
        changes = self.summary_changes(self.labels(), {})
        for folder in self._log.folders:
            if folder in self._changed_folders and not was_online(folder):
                sync_log.write_sync_log(self._log, folder, self._summary, changes)

    def stale_copies(self) -> list[str]:
        def is_synced(file: Path) -> bool:
            return sync_log.synced_marker(file).exists()

        sync_logs = [sync_log.sync_log_of(self._log, folder) for folder in self._log.folders]
        is_behind = any(file.exists() and not is_synced(file) for file in sync_logs)
        if any(map(was_online, self._log.folders)):
            return [f"the W&B server has a copy: erase in {self._server_path} too"]
        if is_behind and any(map(is_synced, self._log.files())):
            return [f"the W&B server has a copy: run `wandb sync {self._log.folders[-1]}`, then erase again"]
        return []
