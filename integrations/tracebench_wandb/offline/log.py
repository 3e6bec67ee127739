"""Read the `.wandb` logs in a run's folders, and merge them into one record of the run."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from glob import escape as glob_escape
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tracebench.errors import BadInput, import_extra
from tracebench.evidence.record import Evidence, Gap
from tracebench.store import dependencies, instants
from tracebench.store.folder import FolderObjects
from tracebench_wandb.evidence.source import WAIT_FIX, LoggedTable, RunMetadata, gap, metrics_in, tables_in
from tracebench_wandb.locators import LogLocation, find_log, was_online
from tracebench_wandb.offline.chunks import HEADER, Frames
from tracebench_wandb.offline.stray_tables import stray_tables
from tracebench_wandb.offline.writers import is_open_for_writing

DEFAULT_PROJECT = "uncategorized"
NO_TTL = -2
"""The `ttl_duration_seconds` of an artifact that is set never to expire."""
_SIDE_FILE_LIMIT = 64 << 20
_USE_SERVER_FIX = "audit the run on its server, as ENTITY/PROJECT/ID"
_ONLINE_ARTIFACTS = "an online run's artifacts are on its server: audit it as ENTITY/PROJECT/ID"
_KEPT_RECORDS = ("run", "config", "artifact", "use_artifact", "environment", "exit")


class LoggedArtifact(NamedTuple):
    """An artifact's record in the log, and the earliest time at which it can have been logged."""

    artifact: Any
    time: int
    after: int
    """The time of the last table before it in the log, or else `time`."""


@dataclass
class MergedLog:
    """The merged contents of a run's logs, over all its attempts."""

    id: str
    folders: list[Path]
    metadata: RunMetadata
    start: Any = None
    """The last run record."""
    end: Any = None
    """The last attempt's exit record."""
    artifacts: list[LoggedArtifact] = field(default_factory=list)
    used: list[Any] = field(default_factory=list)
    tables: list[LoggedTable] = field(default_factory=list)
    why_unreadable: str | None = None

    @property
    def project(self) -> str:
        return str((self.start and self.start.project) or DEFAULT_PROJECT)

    @property
    def last_file(self) -> Path:
        return self.folders[-1] / f"run-{self.id}.wandb"

    def files(self) -> list[Path]:
        return [file for folder in self.folders if (file := folder / f"run-{self.id}.wandb").is_file()]


def protocol() -> Any:
    """Import the SDK's protobuf types for log records."""
    return import_extra("wandb.proto.wandb_internal_pb2", "wandb", "reading a W&B run")


def key_path(item: Any) -> tuple[str, ...]:
    return tuple(item.nested_key) or (item.key,)


def _apply_items(values: dict[str, Any], items: Iterable[Any], remove: bool = False) -> None:
    for item in items:
        *parents, name = key_path(item)
        inner = values
        for parent in parents:
            if not isinstance(inner.get(parent), dict):
                inner[parent] = {}
            inner = inner[parent]
        if remove:
            inner.pop(name, None)
        else:
            inner[name] = json.loads(item.value_json)


def read_records(file: Path, gaps: list[Evidence]) -> Iterator[tuple[Any, bytes]]:
    """Yield each intact record with its bytes, then add any losses to `gaps`.

    The gap for a log that is only cut short gets no `Gap` cause, since the run may still be going.
    """
    record_type = protocol().Record
    from google.protobuf.message import DecodeError

    with file.open("rb") as stream:
        if not HEADER.startswith(header := stream.read(len(HEADER))):
            if header[:-1] == HEADER[:-1]:
                raise BadInput(f"{file} has log format {header[-1]}, not 0")
            raise BadInput(f"{file} is not a W&B log")
        stream.seek(0)
        for data in (frames := Frames(stream)):
            try:
                yield record_type.FromString(data), data
            except DecodeError:
                gaps.append(gap(f"{file.name} has a malformed record", Gap.UNREAD_LOG))
    damaged = frames.gaps[:-1] if frames.is_cut else frames.gaps
    gaps += [gap(f"{file.name} is damaged at byte {offset:,}", Gap.UNREAD_LOG) for offset in damaged[:3]]
    if frames.is_cut:
        gaps.append(gap(f"{file.name} is cut short at byte {frames.gaps[-1]:,}", fix=_USE_SERVER_FIX))


class _Attempt:
    """One attempt at a run, read from its folder. A requeued job leaves several with one id."""

    def __init__(self, location: LogLocation, mark: str | None) -> None:
        self.folder, self.file = location.folder, location.log
        self.records: list[tuple[str, Any]] = []
        self.gaps: list[Evidence] = []
        self.why_unreadable: str | None = None
        self._last_table = 0
        self._metadata_file = self._side_file("wandb-metadata.json")
        dependencies.saw_path(self.file)
        try:
            if not self._read(mark):
                self._explain_end()
        except FileNotFoundError:
            why = f"{self.file.name} is not there, so only the folder's other files were read"
            self.gaps.append(gap(why, Gap.UNREAD_LOG))
        except OSError as error:
            dependencies.saw_volatile()
            self.why_unreadable = f"{self.file.name} cannot be read: {error.strerror}"
        except BadInput as error:
            if location.renamed_log:  # Nothing but its suffix says that this file is a run's.
                raise
            self.why_unreadable = str(error)
        if self.why_unreadable:
            self.gaps.append(gap(self.why_unreadable, Gap.UNREAD_LOG))
        self._starts = [body for kind, body in self.records if kind == "run"]
        self.project = next((start.project or DEFAULT_PROJECT for start in self._starts), None)
        times = (start.start_time.ToMicroseconds() for start in self._starts)
        self.started = next(filter(None, times), None) or self._start_without_log()

    def _read(self, mark: str | None) -> bool:
        """Keep the records that matter, and return whether the log reaches its exit record or the mark."""
        keys: set[tuple[str, ...]] = set()
        for record, data in read_records(self.file, self.gaps):
            if mark and record.uuid == mark:
                return True
            kind = record.WhichOneof("record_type")
            if kind in _KEPT_RECORDS:
                self.records.append((kind, getattr(record, kind)))
            elif kind in ("history", "summary"):
                # Keep only the rows that have a new metric name or a table.
                body, key_count = getattr(record, kind), len(keys)
                keys.update(map(key_path, body.item if kind == "history" else body.update))
                if len(keys) > key_count or b"table-file" in data:
                    self.records.append((kind, body))
        return any(kind == "exit" for kind, _ in self.records)

    def _explain_end(self) -> None:
        """Say why the log has no exit record."""
        problem = f"{self.file.name} {'has no end' if self.records else 'is empty'}"
        cut = [each.source for each in self.gaps if each.gap is None]
        if is_open_for_writing(self.file):
            dependencies.saw_volatile()  # A kill would change the cause, and not the file.
            self.gaps.insert(0, gap(f"{problem}: its run is still going", fix=WAIT_FIX))
        elif len(cut) < len(self.gaps):
            self.gaps.append(gap(f"{problem} that can be read", Gap.UNREAD_LOG))
        else:
            why = "its run was killed, unless it is still going on another machine"
            self.gaps = [gap(f"{cut[0] if cut else problem}: {why}", Gap.KILLED)]

    def _side_file(self, name: str) -> dict[str, Any]:
        """Read a metadata file of an online run or an old SDK. It only adds to the log, so ignore a bad one."""
        try:
            data = FolderObjects(self.folder / "files").read(name, _SIDE_FILE_LIMIT)
            contents = yaml.safe_load(data) if name.endswith(".yaml") else json.loads(data)
        except (OSError, ValueError, RecursionError, yaml.YAMLError):
            return {}
        return json.loads(json.dumps(contents, default=str)) if isinstance(contents, dict) else {}

    def _start_without_log(self) -> int:
        match = re.search(r"run-(\d{8})_(\d{6})-", self.folder.name)
        for text in (self._metadata_file.get("startedAt"), match and "T".join(match.groups())):
            with suppress(BadInput):
                return instants.parse(str(text))
        return int(self.folder.stat().st_mtime * 1e6)

    def merge_into(self, log: MergedLog) -> None:
        metadata, git = log.metadata, self._metadata_file.get("git")
        metadata.gaps += self.gaps
        metadata.program = str(self._metadata_file.get("program") or metadata.program)
        log.why_unreadable = log.why_unreadable or self.why_unreadable
        metadata.image = str(self._metadata_file.get("docker") or metadata.image)
        metadata.commit = str((isinstance(git, dict) and git.get("commit")) or metadata.commit)
        log.end = None
        if self.gaps:  # The log is more reliable, so it is applied after these files.
            for name, entry in self._side_file("config.yaml").items():
                if isinstance(entry, dict) and "value" in entry:
                    metadata.config[name] = entry["value"]
            self._add_row(self._side_file("wandb-summary.json"), self.started, log)
        for kind, body in self.records:
            try:
                self._merge_record(kind, body, log)
            except (ValueError, TypeError, OverflowError, RecursionError):
                metadata.gaps.append(gap(f"{self.file.name} has a malformed {kind} record", Gap.UNREAD_LOG))
        if any(each.gap is Gap.KILLED for each in self.gaps):
            log.tables += list(stray_tables(self.folder, log.tables, metadata.started))

    def _merge_record(self, kind: str, body: Any, log: MergedLog) -> None:
        metadata = log.metadata
        if kind == "run":
            log.start, metadata.name = body, body.display_name or metadata.name
            metadata.job_type = body.job_type or metadata.job_type
            metadata.commit = body.git.commit or metadata.commit
            _apply_items(metadata.config, body.config.update)
        elif kind == "environment":
            metadata.image = body.docker or metadata.image
            metadata.commit = body.git.commit or metadata.commit
            metadata.program = body.program or metadata.program
        elif kind == "config":
            _apply_items(metadata.config, body.update)
            _apply_items(metadata.config, body.remove, remove=True)
        elif kind == "artifact":
            # The log does not date an artifact. The run's start is the earliest that its TTL can begin.
            log.artifacts.append(LoggedArtifact(body, self.started, max(self.started, self._last_table)))
        elif kind == "use_artifact":
            log.used.append(body)
        elif kind == "exit":
            log.end = body
        else:
            row: dict[str, Any] = {}
            _apply_items(row, body.item if kind == "history" else body.update)
            is_dated = kind == "history" and "_timestamp" in row
            self._add_row(row, int(row["_timestamp"] * 1e6) if is_dated else self.started, log)

    def _add_row(self, row: dict[str, Any], time: int, log: MergedLog) -> None:
        log.metadata.metrics.update(metrics_in(row))
        for key, fields in tables_in(row):
            log.tables.append(LoggedTable(key, FolderObjects(self.folder / "files"), fields, time))
            self._last_table = max(self._last_table, time)

    def how_continued(self) -> str | None:
        """Say whether this attempt continues an earlier one, as a fork, a rewind or a resume does."""
        for start in self._starts:
            if parent := start.branch_point.run:
                return f"it was {'rewound' if parent == start.run_id else f'forked from run {parent}'}"
            if start.resumed:
                return "it was resumed"
        return None


def _attempt_locations(location: LogLocation) -> list[LogLocation]:
    """List this folder and its siblings with the same run id, by name and so in order of their start."""
    siblings = (find_log(each) for each in location.folder.parent.glob(f"*run-*-{glob_escape(location.id)}"))
    locations = {location, *(each for each in siblings if each and each.id == location.id)}
    return sorted(locations, key=lambda each: each.folder.name.removeprefix("offline-"))


def attempt_folders(location: LogLocation, project: str) -> list[Path]:
    """List the folders of a live run's attempts, the current one last. Its log may not have been written yet."""
    others = (_Attempt(each, None) for each in _attempt_locations(location) if each.folder != location.folder)
    earlier = [each for each in others if each.project in (None, project or DEFAULT_PROJECT)]
    return [*(each.folder for each in sorted(earlier, key=lambda each: each.started)), location.folder]


def read_log(
    location: LogLocation, siblings: Iterable[LogLocation] | None = None, mark: str | None = None
) -> MergedLog:
    """Read and merge a run's attempts.

    For this process's live run, `mark` is the id of the record to stop at: the log is complete up to there.
    """
    locations = _attempt_locations(location) if siblings is None else siblings
    attempts = sorted((_Attempt(each, mark) for each in locations), key=lambda each: each.started)
    own = next(each for each in attempts if each.folder == location.folder)
    # An id is unique only within a project.
    attempts = [each for each in attempts if own.project is None or each.project in (None, own.project)]
    metadata = RunMetadata(attempts[0].started)
    log = MergedLog(location.id, [each.folder for each in attempts], metadata)
    for attempt in attempts:
        attempt.merge_into(log)
    metadata.config.pop("_wandb", None)
    if not mark and (how := attempts[0].how_continued()):
        metadata.gaps.append(gap(f"{how}, and this folder lacks its earlier history", fix=_USE_SERVER_FIX))
    if any(map(was_online, log.folders)):
        metadata.why_artifacts_unlisted = _ONLINE_ARTIFACTS
    if len(attempts) > 1:
        metadata.notes.append(f"the run was resumed: its {len(attempts)} folders are read as one")
    return log
