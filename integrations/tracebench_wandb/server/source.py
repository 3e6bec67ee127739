"""A run's evidence, from a W&B server."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any, BinaryIO

from tracebench.errors import TraceBenchError
from tracebench.evidence.record import Evidence, Gap, Logged, State
from tracebench.store import instants
from tracebench.store.objects import Objects
from tracebench_wandb.evidence.artifacts import checked
from tracebench_wandb.evidence.source import (
    WAIT,
    Artifact,
    ArtifactFile,
    LoggedTable,
    ResolvedName,
    RunMetadata,
    RunSource,
    gap,
    metrics_in,
)
from tracebench_wandb.locators import RunPath
from tracebench_wandb.offline.log import tables_in
from tracebench_wandb.server.api import Server
from tracebench_wandb.server.artifacts import HiddenProject, is_in_registry
from tracebench_wandb.server.records import ArtifactVersion, Entry, RunInfo

_METADATA_LIMIT = 16 << 20
_CLOCK_SKEW = 1_000_000
_UPLOAD_LAG = 60_000_000
"""A server dates a version to the second and when it arrives, which is after the job logged it."""
ENDED = ("finished", "failed")
KILLED = ("crashed", "killed")
_PIN = 'run.use_artifact("{name}:{alias}")  # the run then names the version that it got'


def end_of(artifact: ArtifactVersion) -> int | None:
    return artifact.created + artifact.ttl_seconds * 1_000_000 if artifact.ttl_seconds else None


def files_of(server: Server, artifact: ArtifactVersion) -> list[ArtifactFile]:
    def open_checked(entry: Entry) -> BinaryIO:
        place = f"{entry.path} of {artifact.pinned}"
        return checked(
            server.artifacts.file_of(artifact, entry.path).open(),
            entry.digest,
            artifact.digest_algorithm,
            place,
        )

    def part(entry: Entry, start: int, length: int) -> bytes:
        return server.artifacts.file_of(artifact, entry.path).part(start, length)

    return [
        ArtifactFile(
            entry.path,
            entry.size,
            entry.ref,
            entry.is_versioned,
            partial(open_checked, entry),
            partial(part, entry),
        )
        for entry in server.artifacts.entries(artifact)
    ]


def _once(list_files: Callable[[], list[ArtifactFile]]) -> Callable[[], list[ArtifactFile]]:
    """Remember a failure as well as a result, since each failure can take a whole timeout."""

    @cache
    def outcome() -> list[ArtifactFile] | Exception:
        try:
            return list_files()
        except (TraceBenchError, FileNotFoundError) as error:
            return error

    def files() -> list[ArtifactFile]:
        if isinstance(found := outcome(), Exception):
            raise found
        return found

    return files


def as_artifact(server: Server, found: ArtifactVersion, is_used: bool = False) -> Artifact:
    name = found.name.rpartition("/")[2]
    aliases = ", ".join(alias for alias in found.aliases if not re.fullmatch(r"latest|v\d+", alias))
    unavailable = None
    if found.state != "COMMITTED":
        is_gone = found.state in ("DELETED", "GARBAGE_COLLECTED", "PENDING_DELETION")
        unavailable = Evidence(State.LOST if is_gone else State.UNKNOWN, f"it is {found.state.lower()}")
    return Artifact(
        name,
        found.type,
        f"{'used' if is_used else found.type} artifact {name}:v{found.version}"
        + (f" ({aliases})" if aliases else ""),
        _once(partial(files_of, server, found)),
        unavailable,
        end_of(found),
        "its TTL is its team's default" if found.ttl_seconds and found.ttl_is_inherited else None,
        is_used,
        Logged(found.created - _UPLOAD_LAG, found.created + 2 * _CLOCK_SKEW),
        id=found.id,
    )


def artifacts_of(server: Server, path: RunPath) -> list[Artifact]:
    logged, used = server.artifacts.lineage(path)
    return [
        *(as_artifact(server, each) for each in sorted(logged, key=lambda each: (each.name, each.version))),
        *(as_artifact(server, each, is_used=True) for each in used),
    ]


class ServerSource(RunSource):
    """The data of a run on a W&B server."""

    def __init__(self, server: Server, run: RunInfo, files: Objects) -> None:
        self._server, self._run, self._files = server, run, files

    @cached_property
    def metadata(self) -> RunMetadata:  # type: ignore[override]
        run = self._run
        environment = run.environment or self._metadata()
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
            metadata.gaps.append(gap(why, Gap.KILLED) if run.state in KILLED else gap(why, fix=WAIT))
        return metadata

    def _metadata(self) -> dict[str, Any]:
        # It holds only hints. A failed listing is reported with the other files.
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

    def named(self, name: str, selector: str) -> ResolvedName | None:
        server, run = self._server, self._run
        artifacts, is_version = server.artifacts, re.fullmatch(r"v\d+", selector)
        whole = artifacts.whole_name(name, run.path)
        try:
            found = artifacts.find(f"{whole}:{selector}")
        except HiddenProject:
            if is_version or is_in_registry(whole):
                raise
            return None  # `library/llama3:8b` has the same shape.
        if found is None:
            # So has `llama3:8b`.
            if not (is_version or is_in_registry(whole) or artifacts.find(f"{whole}:latest")):
                return None
            return ResolvedName(
                Artifact(name, "", "", list, Evidence(State.LOST, "deleted from the project"))
            )
        if is_version:
            return ResolvedName(as_artifact(server, found))
        every = artifacts.versions(whole, found.type)
        # A linked version has the number and date of its source, which do not say when it was linked.
        versions = {each.version: each for each in every if each.name == whole}
        ended = self._last_activity()
        # An alias keeps no history, but the dates of versions can leave only one possible target.
        is_proved = (
            0 in versions
            and 1 in versions
            and versions[0].created < run.started < ended < versions[1].created
        )
        moved = not is_proved and found.created > ended
        today = (found.member or found.pinned).rpartition(":")[2]
        reference = Evidence(
            State.REFERENCE,
            "then v0" if is_proved else f"today {today}{', made after the run' if moved else ''}",
            _PIN.format(name=name, alias=selector),
            history=tuple(sorted(each.created for each in every)),
            proved=is_proved,
            moved=moved,
        )
        return ResolvedName(as_artifact(server, versions[0] if is_proved else found), reference)

    def _last_activity(self) -> int:
        summary = self._run.summary
        runtime, logged = summary.get("_runtime"), summary.get("_timestamp")
        if self._run.state not in ENDED or not isinstance(runtime, int | float):
            return instants.now()
        # The runtime is in whole seconds, and leaves out the time between a run's attempts.
        last = max(self._run.started / 1e6 + runtime + 1, logged if isinstance(logged, int | float) else 0)
        return int(last * 1e6) + _CLOCK_SKEW
