"""Gathers the evidence of a run from its folders on disk."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import islice, repeat
from pathlib import Path
from typing import Any

from tracebench.errors import TraceBenchError
from tracebench.evidence import tables
from tracebench.evidence.fields import Field, read_fields
from tracebench.evidence.files import by_base_name, read_files
from tracebench.evidence.findings import Findings
from tracebench.evidence.names import Names, matches_path
from tracebench.evidence.record import PAYLOADS, Component, Decision, Evidence, RunEvidence, Signal, State
from tracebench.store.blobs import digest_of
from tracebench.store.folder import FolderObjects
from tracebench_wandb._artifacts import artifact_evidence, staged_fault
from tracebench_wandb._log import Log, Table

_BY_TYPE = {
    each.value: each for each in (Component.MODEL, Component.PROMPT, Component.CONFIG, Component.INDEX)
}
_NOT_THE_JOBS = ("config.yaml", "media", "tracebench", "code")
_MOST_FILES = 100_000
_MOST_ROWS_CUT = 10_000_000


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in config.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value if isinstance(value, str) else json.dumps(value)


def _no_lookup(*_: object) -> None:
    """A folder has no registry to ask."""


class FolderReader:
    def __init__(self, log: Log, names: Names) -> None:
        self._log, self._names = log, names
        self._found = Findings()
        self._evidence = RunEvidence(log.started, {}, (), notes=list(log.gaps))

    def read(self) -> RunEvidence:
        log, evidence = self._log, self._evidence
        if log.gaps:
            evidence.blind_spots = dict.fromkeys(Component, log.gaps[0])
        if len(log.folders) > 1:
            evidence.notes.append(f"the run was resumed: its {len(log.folders)} folders are read as one")
        if log.commit:
            evidence.notes.append(f"it ran at commit {log.commit}")
        named: dict[str, Callable[[], Evidence]] = {}
        for folder in log.folders:
            files = FolderObjects(folder / "files")
            sizes = {
                key: size
                for key, size in islice(files.walk(), _MOST_FILES)
                # `wandb.save` only links to a file, which the job may have changed since.
                if not (
                    any(matches_path(key, each) for each in _NOT_THE_JOBS) or files.path(key).is_symlink()
                )
            }
            read_files(files, sizes, self._names, self._found)
            named |= by_base_name(files, sizes)
        self._read_artifacts()
        # Unlike a param in MLflow, a config entry can be overwritten.
        fields = (
            Field("params", name, value, f"config {name}", State.STORED)
            for name, value in _flattened(log.config)
        )
        read_fields(fields, self._names, _no_lookup, named, self._found)
        evidence.needs, evidence.signals = self._found.needs(), set(self._found.signals)
        evidence.decisions = self._decisions()
        return evidence

    def _component(self, name: str, kind: str, path: str) -> Component | None:
        match = self._names.artifact(f"{name}/{path}")
        return match.component if match and (match.declared or kind not in _BY_TYPE) else _BY_TYPE.get(kind)

    def _read_artifacts(self) -> None:
        for artifact in {
            each.record.name: each for each in self._log.artifacts
        }.values():  # Each name's last version.
            record, groups = artifact.record, defaultdict(list)
            for entry in record.manifest.contents:
                groups[self._component(record.name, record.type, entry.path)].append(entry)
            aliases = ", ".join(alias for alias in record.aliases if alias != "latest")
            source = f"{record.type} artifact {record.name}" + (f" ({aliases})" if aliases else "")
            for component, entries in (groups or {self._component(record.name, record.type, ""): []}).items():
                # Staged bytes say nothing of whether requirements are pinned.
                if component and component is not Component.RUNTIME:
                    self._need(component, *artifact_evidence(artifact, entries, source))
        for used in self._log.used:
            if component := self._component(used.name.rpartition(":")[0], used.type, ""):
                source = f"used artifact {used.name}"
                is_version = re.search(r":v\d+$", used.name)
                on_server = Evidence(
                    State.UNKNOWN, f"{source} is on the server, which a run's folder cannot show"
                )
                self._need(component, on_server if is_version else Evidence(State.REFERENCE, source))

    def _need(self, component: Component, *evidence: Evidence) -> None:
        self._found.need(component, *evidence)
        if component is Component.INDEX:
            self._found.signals.add(Signal.RETRIEVAL)

    def _decisions(self) -> Iterator[Decision]:
        distinct: dict[object, Table] = {}
        for table in self._log.tables:
            # A mutable table is logged whole each time. Any other is new rows if its bytes are new.
            is_mutable = table.fields.get("log_mode") == "MUTABLE"
            distinct[table.key, None if is_mutable else str(table.fields.get("sha256"))] = table
        count = 0
        for table in distinct.values():
            for decision in self._table_decisions(table):
                count += 1
                yield decision
        if count and self._log.gaps:
            yield self._unread(Evidence(State.UNKNOWN, self._log.gaps[0]))

    def _unread(self, why: Evidence) -> Decision:
        return Decision(self._log.started, {**self._found.needs(), **dict.fromkeys(PAYLOADS, (why,))})

    def _table_bytes(self, table: Table) -> bytes:
        """The artifact's copy holds 200,000 rows, and the one in the folder 10,000."""
        client, _, path = (
            str(table.fields.get("artifact_path")).removeprefix("wandb-client-artifact://").partition("/")
        )
        for record in (each.record for each in self._log.artifacts if each.record.client_id == client):
            for entry in (each for each in record.manifest.contents if each.path == path):
                if entry.size <= tables.SIZE_LIMIT and not staged_fault(
                    entry, getattr(record, "digest_algorithm", "")
                ):
                    return Path(entry.local_path).read_bytes()
        data = FolderObjects(table.folder / "files").read(str(table.fields.get("path")), tables.SIZE_LIMIT)
        if digest_of(data) != table.fields.get("sha256"):
            raise tables.Malformed("it no longer has its digest")
        return data

    def _table_decisions(self, table: Table) -> Iterator[Decision]:
        name, count = f"table {table.key}", 0
        try:
            rows = tables.read_rows("table.json", self._table_bytes(table), self._names)
            for decision in tables.table_decisions(
                name, rows, table.time, self._found, self._names, _no_lookup
            ):
                count += 1
                yield decision._replace(origin=f"{table.fields.get('path')}#{count}")
        except (FileNotFoundError, TraceBenchError) as error:
            yield self._unread(tables.why_unread(name, error))
        else:
            logged = table.fields.get("nrows")
            is_increment = (
                table.fields.get("log_mode") == "INCREMENTAL"
            )  # Its `nrows` counts earlier parts too.
            if count and isinstance(logged, int) and logged > count and not is_increment:
                cut = Evidence(
                    State.UNKNOWN, f"{name} has {logged:,} rows, and only {count:,} are on this machine"
                )
                yield from repeat(self._unread(cut), min(logged - count, _MOST_ROWS_CUT))
