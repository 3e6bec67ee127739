"""What one run's logs say, folded into one account of the run."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tracebench.errors import BadInput, import_extra
from tracebench_wandb._framing import HEADER, Frames


class Artifact(NamedTuple):
    record: Any
    time: int


class Table(NamedTuple):
    key: str
    folder: Path
    fields: dict[str, Any]
    time: int


@dataclass
class Log:
    id: str
    folders: list[Path]
    started: int
    name: str = ""
    commit: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    artifacts: list[Artifact] = field(default_factory=list)
    used: list[Any] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """Why the account may not be whole."""


def _path(item: Any) -> list[str]:
    return list(item.nested_key) or [item.key]


def _update(values: dict[str, Any], items: Iterable[Any], remove: bool = False) -> None:
    for item in items:
        *parents, name = _path(item)
        inner = values
        for parent in parents:
            if not isinstance(inner.get(parent), dict):
                inner[parent] = {}
            inner = inner[parent]
        if remove:
            inner.pop(name, None)
        else:
            inner[name] = json.loads(item.value_json)


def _tables(row: dict[str, Any], prefix: str = "") -> Iterable[tuple[str, dict[str, Any]]]:
    for name, value in row.items():
        if isinstance(value, dict) and str(value.get("_type")).endswith("table-file"):
            yield prefix + name, value
        elif isinstance(value, dict):
            yield from _tables(value, f"{prefix}{name}.")


class _Attempt:
    """One log. A requeued job leaves several with one id."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.started = int(file.stat().st_mtime * 1e6)
        self.records: list[tuple[str, Any]] = []
        self.gaps: list[str] = []
        self._read()

    def _read(self) -> None:
        protocol = import_extra("wandb.proto.wandb_internal_pb2", "wandb", "reading a W&B run")
        from google.protobuf.message import DecodeError

        with self.file.open("rb") as stream:
            if not HEADER.startswith(header := stream.read(len(HEADER))):
                what = (
                    f"has log format {header[-1]}, not 0"
                    if header[:-1] == HEADER[:-1]
                    else "is not a W&B log"
                )
                raise BadInput(f"{self.file} {what}")
            stream.seek(0)
            frames, ended = Frames(stream), False
            for data in frames:
                try:
                    record = protocol.Record.FromString(data)
                except DecodeError:
                    self.gaps.append(f"{self.file.name} has a malformed record")
                    continue
                kind = record.WhichOneof("record_type")
                ended |= kind == "exit"
                is_media = kind in ("history", "summary") and b"table-file" in data
                if is_media or kind in ("run", "config", "artifact", "use_artifact"):
                    self.records.append((kind, getattr(record, kind)))
        starts = [body.start_time.ToMicroseconds() for kind, body in self.records if kind == "run"]
        self.started = next(filter(None, starts), self.started)
        self.gaps += [
            f"{self.file.name} is damaged or cut short at byte {offset:,}" for offset in frames.gaps[:3]
        ]
        if not self.records:
            self.gaps.append(
                f"{self.file.name} is empty: its run is still going, or was killed before it wrote"
            )
        elif not ended:
            self.gaps.append(f"{self.file.name} has no end: its run is still going, or was killed")

    def fold_into(self, log: Log) -> None:
        log.gaps += self.gaps
        for kind, body in self.records:
            try:
                self._fold(kind, body, log)
            except (ValueError, TypeError, OverflowError, RecursionError):
                log.gaps.append(f"{self.file.name} has a malformed {kind} record")

    def _fold(self, kind: str, body: Any, log: Log) -> None:
        if kind == "run":
            log.name, log.commit = body.display_name or log.name, body.git.commit or log.commit
            _update(log.config, body.config.update)
        elif kind == "config":
            _update(log.config, body.update)
            _update(log.config, body.remove, remove=True)
        elif kind == "artifact":
            # The log does not date it. The run's start is the earliest that its TTL can begin.
            log.artifacts.append(Artifact(body, self.started))
        elif kind == "use_artifact":
            log.used.append(body)
        else:
            row: dict[str, Any] = {}
            _update(row, body.item if kind == "history" else body.update)
            time = int(row["_timestamp"] * 1e6) if kind == "history" and "_timestamp" in row else self.started
            log.tables += (Table(key, self.file.parent, fields, time) for key, fields in _tables(row))


def log_in(path: Path) -> Path | None:
    if os.path.isdir(path):
        return next(path.glob("run-*.wandb"), None)
    return path if path.suffix == ".wandb" and os.path.isfile(path) else None


def read_log(file: Path) -> Log:
    file = file.resolve()
    siblings = (each / file.name for each in file.parent.parent.glob("*run-*"))
    files = {file, *(each.resolve() for each in siblings if os.path.isfile(each))}
    attempts = sorted(map(_Attempt, files), key=lambda each: each.started)
    log = Log(file.stem.removeprefix("run-"), [each.file.parent for each in attempts], attempts[0].started)
    for attempt in attempts:
        attempt.fold_into(log)
    log.config.pop("_wandb", None)
    return log
