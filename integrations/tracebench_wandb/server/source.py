"""`ServerSource`: a run's data, read from a W&B server."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, BinaryIO

from tracebench.errors import TraceBenchError
from tracebench.evidence.record import Evidence, Gap, Logged, State
from tracebench.store import instants
from tracebench.store.objects import Objects
from tracebench_wandb.evidence.artifacts import check_digest
from tracebench_wandb.evidence.config import is_version
from tracebench_wandb.evidence.source import (
    WAIT_FIX,
    Artifact,
    ArtifactFile,
    LoggedTable,
    ResolvedName,
    RunMetadata,
    RunSource,
    gap,
    metrics_in,
    tables_in,
)
from tracebench_wandb.locators import RunPath
from tracebench_wandb.server.api import Server
from tracebench_wandb.server.artifacts import HiddenProject, is_in_registry
from tracebench_wandb.server.records import ArtifactVersion, ManifestEntry, RunInfo

_METADATA_LIMIT = 16 << 20
_CLOCK_SKEW = 1_000_000
_UPLOAD_LAG = 60_000_000
"""A server dates a version to the second and when it arrives, which is after the job logged it."""
ENDED = ("finished", "failed")
KILLED = ("crashed", "killed")
_PIN_FIX = 'run.use_artifact("{name}:{alias}")  # the run then names the version that it got'


def expiry_of(artifact: ArtifactVersion) -> int | None:
    return artifact.created + artifact.ttl_seconds * 1_000_000 if artifact.ttl_seconds else None


def _file(server: Server, artifact: ArtifactVersion, entry: ManifestEntry) -> ArtifactFile:
    def open_checked() -> BinaryIO:
        stream = server.artifacts.file_of(artifact, entry.path).open()
        place = f"{entry.path} of {artifact.versioned_name}"
        return check_digest(stream, entry.digest, artifact.digest_algorithm, place)

    def part(start: int, length: int) -> bytes:
        return server.artifacts.file_of(artifact, entry.path).part(start, length)

    return ArtifactFile(entry.path, entry.size, entry.ref, entry.is_versioned, open_checked, part)


def _cached(list_files: Callable[[], list[ArtifactFile]]) -> Callable[[], list[ArtifactFile]]:
    """Cache a failure as well as a result, since each failure can take a whole timeout."""

    @cache
    def outcome() -> list[ArtifactFile] | Exception:
        try:
            return list_files()
        except (TraceBenchError, FileNotFoundError) as error:
            return error

    def files() -> list[ArtifactFile]:
        if isinstance(result := outcome(), Exception):
            raise result
        return result

    return files


def as_artifact(server: Server, version: ArtifactVersion, is_used: bool = False) -> Artifact:
    name = version.name.rpartition("/")[2]
    aliases = ", ".join(alias for alias in version.aliases if not re.fullmatch(r"latest|v\d+", alias))
    unavailable = None
    if version.state != "COMMITTED":
        is_gone = version.state in ("DELETED", "GARBAGE_COLLECTED", "PENDING_DELETION")
        unavailable = Evidence(State.LOST if is_gone else State.UNKNOWN, f"it is {version.state.lower()}")
    return Artifact(
        name,
        version.type,
        f"{'used' if is_used else version.type} artifact {name}:v{version.version}"
        + (f" ({aliases})" if aliases else ""),
        _cached(lambda: [_file(server, version, each) for each in server.artifacts.entries(version)]),
        unavailable,
        expiry_of(version),
        "its TTL is its team's default" if version.ttl_seconds and version.ttl_is_inherited else None,
        is_used,
        Logged(version.created - _UPLOAD_LAG, version.created + 2 * _CLOCK_SKEW),
        id=version.id,
    )


def artifacts_of(server: Server, path: RunPath) -> list[Artifact]:
    logged, used = server.artifacts.lineage(path)
    oldest_first = sorted(logged, key=lambda each: (each.name, each.version))
    artifacts = [as_artifact(server, each) for each in oldest_first]
    return artifacts + [as_artifact(server, each, is_used=True) for each in used]


class ServerSource(RunSource):
    """The data of a run on a W&B server."""

    def __init__(self, server: Server, run: RunInfo, files: Objects) -> None:
        self._server, self._run, self._files = server, run, files

    @cached_property
    def metadata(self) -> RunMetadata:  # type: ignore[override]
        run = self._run
        environment = run.environment or self._metadata_file()
        metadata = RunMetadata(
            run.started,
            run.config,
            run.commit,
            image=str(environment.get("docker") or ""),
            name=run.name,
            job_type=run.job_type,
            program=str(environment.get("program") or ""),
            metrics=set(metrics_in(run.summary)),
        )
        if run.state not in ENDED:
            why = f"the run is {run.state}, so some of what it logged may not have arrived"
            metadata.gaps.append(gap(why, Gap.KILLED) if run.state in KILLED else gap(why, fix=WAIT_FIX))
        return metadata

    def _metadata_file(self) -> dict[str, Any]:
        # This file holds only hints. A failed listing is reported with the other files.
        with suppress(TraceBenchError, FileNotFoundError, ValueError, TypeError, RecursionError):
            return dict(json.loads(self._files.read("wandb-metadata.json", _METADATA_LIMIT)))
        return {}

    def listings(self) -> Iterator[tuple[Objects, Iterator[tuple[str, int]]]]:
        yield self._files, self._files.walk()

    def artifacts(self) -> list[Artifact]:
        return artifacts_of(self._server, self._run.path)

    def tables(self) -> Iterator[LoggedTable]:
        for key, fields in tables_in(self._run.summary):
            yield LoggedTable(key, self._files, fields, self._run.started)
        for key, fields, time in self._server.tables_logged(self._run):
            yield LoggedTable(key, self._files, fields, time)

    def resolve(self, name: str, selector: str) -> ResolvedName | None:
        server, run = self._server, self._run
        artifacts = server.artifacts
        full_name = artifacts.full_name(name, run.path)
        # Other texts have the same shape, such as the Ollama models `llama3:8b` and `library/llama3:8b`.
        is_surely_artifact = is_version(selector) or is_in_registry(full_name)
        try:
            version = artifacts.find(f"{full_name}:{selector}")
        except HiddenProject:
            if is_surely_artifact:
                raise
            return None
        if version is None:
            if not (is_surely_artifact or artifacts.find(f"{full_name}:latest")):
                return None
            deleted = Evidence(State.LOST, "deleted from the project")
            return ResolvedName(Artifact(name, "", "", list, deleted))
        if is_version(selector):
            return ResolvedName(as_artifact(server, version))
        all_versions = artifacts.versions(full_name, version.type)
        # A linked version has the number and date of its source, which do not say when it was linked.
        versions = {each.version: each for each in all_versions if each.name == full_name}
        ended = self._last_activity()
        # An alias keeps no history, but the dates of versions can leave only one possible target.
        first, second = versions.get(0), versions.get(1)
        is_proved = bool(first and second and first.created < run.started < ended < second.created)
        moved = not is_proved and version.created > ended
        today = (version.member or version.versioned_name).rpartition(":")[2]
        target = f"today {today}, made after the run" if moved else f"today {today}"
        reference = Evidence(
            State.REFERENCE,
            "then v0" if is_proved else target,
            _PIN_FIX.format(name=name, alias=selector),
            history=tuple(sorted(each.created for each in all_versions)),
            proved=is_proved,
            moved=moved,
        )
        return ResolvedName(as_artifact(server, versions[0] if is_proved else version), reference)

    def _last_activity(self) -> int:
        """Return the latest time at which the run can have been working."""
        summary = self._run.summary
        runtime, logged = summary.get("_runtime"), summary.get("_timestamp")
        if self._run.state not in ENDED or not isinstance(runtime, int | float):
            return instants.now()
        # The runtime is in whole seconds, and leaves out the time between a run's attempts.
        last = max(self._run.started / 1e6 + runtime + 1, logged if isinstance(logged, int | float) else 0)
        return int(last * 1e6) + _CLOCK_SKEW
