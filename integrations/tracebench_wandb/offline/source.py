"""`FolderSource`: a run's data, read from its folders on disk.

An artifact's manifest is in the log. Its files wait in the SDK's staging folder until the run is synced.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

from tracebench.errors import Damaged, Unreachable
from tracebench.evidence.record import Evidence, Logged, State
from tracebench.store import dependencies
from tracebench.store.folder import FolderObjects
from tracebench.store.objects import Objects
from tracebench_wandb.evidence.artifacts import check_digest
from tracebench_wandb.evidence.config import is_version
from tracebench_wandb.evidence.source import Artifact, ArtifactFile, LoggedTable, ResolvedName, RunSource
from tracebench_wandb.offline.log import NO_TTL, LoggedArtifact, MergedLog

_ON_SERVER = Evidence(State.UNKNOWN, "it is on the server, which a run's folder cannot show")

_DIGEST_ALGORITHM_FIELD = 20


def _open_unchecked(entry: Any) -> BinaryIO:
    dependencies.saw_path(entry.local_path)
    try:
        return open(entry.local_path, "rb")
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise Unreachable(f"{entry.local_path or entry.path} is not on this machine") from None
    except OSError as error:
        dependencies.saw_volatile()
        raise Unreachable(f"{entry.local_path}: {error.strerror}") from None


def _read_part(entry: Any, start: int, length: int) -> bytes:
    with _open_unchecked(entry) as stream:
        stream.seek(start)
        return stream.read(length)


def _fault(open_file: Callable[[], BinaryIO]) -> Evidence | None:
    try:
        open_file().close()
    except (Damaged, Unreachable) as error:
        return Evidence(State.LOST if isinstance(error, Damaged) else State.UNKNOWN, str(error))
    return None


def _staged_file(entry: Any, algorithm: str) -> ArtifactFile:
    def open_checked() -> BinaryIO:
        return check_digest(_open_unchecked(entry), entry.digest, algorithm, entry.local_path)

    is_versioned = any(item.key == "versionID" for item in entry.extra)
    part, fault = partial(_read_part, entry), partial(_fault, open_checked)
    return ArtifactFile(entry.path, entry.size, entry.ref or None, is_versioned, open_checked, part, fault)


def _digest_algorithm(record: Any) -> str:
    """Read the digest algorithm, even with an older SDK that does not know this field of a newer log."""
    if hasattr(record, "digest_algorithm"):
        return str(record.digest_algorithm)
    from google.protobuf.unknown_fields import UnknownFieldSet

    values = (each.data for each in UnknownFieldSet(record) if each.field_number == _DIGEST_ALGORITHM_FIELD)
    return str(next(values, b"").decode(errors="replace"))


def _logged_artifact(logged: LoggedArtifact) -> Artifact:
    record, ttl = logged.artifact, logged.artifact.ttl_duration_seconds
    algorithm = _digest_algorithm(record)
    files = [_staged_file(entry, algorithm) for entry in record.manifest.contents]
    aliases = ", ".join(alias for alias in record.aliases if alias != "latest")
    is_manifest_elsewhere = record.manifest.manifest_file_path or record.base_id
    return Artifact(
        record.name,
        record.type,
        f"{record.type} artifact {record.name}" + (f" ({aliases})" if aliases else ""),
        lambda: files,
        Evidence(State.UNKNOWN, "its whole manifest is not in the log") if is_manifest_elsewhere else None,
        logged.time + ttl * 1_000_000 if ttl > 0 else None,
        None if ttl > 0 or ttl == NO_TTL else "its team's default TTL may apply once it is synced",
        logged=Logged(logged.after, logged.after),
        digest=record.digest,
    )


def _used_artifact(name: str, kind: str) -> Artifact:
    """Describe an artifact of which the log has only the name."""
    collection, _, selector = name.rpartition("/")[2].partition(":")
    unavailable = _ON_SERVER if is_version(selector) else Evidence(State.REFERENCE, "an alias")
    return Artifact(collection, kind, f"used artifact {name}", list, unavailable, is_used=True)


class FolderSource(RunSource):
    """The data of a run in local folders."""

    def __init__(self, log: MergedLog) -> None:
        self._log, self.metadata = log, log.metadata

    def listings(self) -> Iterator[tuple[Objects, Iterator[tuple[str, int]]]]:
        for folder in self._log.folders:
            files = FolderObjects(folder / "files")
            yield files, _without_links(files)

    def artifacts(self) -> list[Artifact]:
        used = dict.fromkeys((each.name, each.type) for each in self._log.used)
        return [*map(_logged_artifact, self._log.artifacts), *(_used_artifact(*each) for each in used)]

    def tables(self) -> Iterator[LoggedTable]:
        return iter(self._log.tables)

    def resolve(self, name: str, selector: str) -> ResolvedName | None:
        return ResolvedName(_used_artifact(f"{name}:{selector}", "")) if is_version(selector) else None


def _without_links(files: FolderObjects) -> Iterator[tuple[str, int]]:
    """List the files that are not links. `wandb.save` only links to a file, which may have changed since."""
    return (each for each in files.walk() if not files.path(each[0]).is_symlink())
