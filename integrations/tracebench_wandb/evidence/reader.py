"""Gathers the evidence of one run from everywhere that W&B keeps it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import PureWindowsPath

from tracebench.discovery import logged_values, requirements
from tracebench.discovery.batch_ids import with_batch_checked
from tracebench.discovery.logged_files import MAX_FILES, files_by_base_name, read_files
from tracebench.discovery.params import Field, read_fields
from tracebench.errors import TraceBenchError
from tracebench.evidence.findings import Findings
from tracebench.evidence.names import Names, matches_path
from tracebench.evidence.record import ARTIFACTS, PAYLOADS, Component, Evidence, RunEvidence, Signal, State
from tracebench.store.instants import day_of
from tracebench_wandb.evidence.artifacts import artifact_evidence
from tracebench_wandb.evidence.code import code_evidence
from tracebench_wandb.evidence.config import ARTIFACT_NAME, flattened
from tracebench_wandb.evidence.source import CAPSULE_TYPE, NAMESPACE, Artifact, ArtifactFile, RunSource
from tracebench_wandb.evidence.tables import TableReader

_BY_TYPE = {each.value: each for each in ARTIFACTS}
_NOT_THE_JOBS = ("config.yaml", "media", NAMESPACE, "code", "artifact")
_NO_EVIDENCE = ("run_table", "wandb-history", "wandb-events", "job", "code")
_IN_FILES = (*ARTIFACTS, Component.RUNTIME, *PAYLOADS)


def _logged_versions(artifacts: Iterable[Artifact]) -> Iterable[list[Artifact]]:
    """The versions that the run logged of each artifact, oldest first. Logging the same bytes again makes none."""
    by_name: dict[str, list[Artifact]] = defaultdict(list)
    for artifact in (each for each in artifacts if not each.is_used):
        versions = by_name[artifact.name]
        if artifact.digest and versions and versions[-1].digest == artifact.digest:
            versions[-1] = replace(artifact, logged=versions[-1].logged)
        else:
            versions.append(artifact)
    return by_name.values()


class RunReader:
    """A reader that collects one run's evidence from its config, files, artifacts and tables."""

    def __init__(self, source: RunSource, names: Names, seen: Findings | None = None) -> None:
        self._source, self._names = source, names
        self._found = seen or Findings()
        self._artifacts: list[Artifact] = []
        self._resolved: dict[tuple[Component, str, str], Findings | None] = {}
        self._evidence = RunEvidence(source.metadata.started, {}, (), notes=list(source.metadata.notes))
        self._paths: list[str] = []
        self.models: set[str] = set()
        """After `read`, the names of the artifacts in which the run logged a model."""

    def read(self) -> RunEvidence:
        metadata, evidence = self._source.metadata, self._evidence
        for gap in metadata.gaps:
            self._evidence.add_blind_spot(Component, gap)
        if metadata.why_artifacts_unlisted:
            self._evidence.add_blind_spot(_IN_FILES, metadata.why_artifacts_unlisted)
        if metadata.commit:
            evidence.notes.append(f"it ran at commit {metadata.commit}")
        named_files = self._read_files()
        self._read_artifacts()
        if metadata.image:
            image = logged_values.classify(
                Component.RUNTIME, metadata.image, "the run's metadata", State.STORED
            )
            self._found.hint(Component.RUNTIME, image)
        # Unlike a param in MLflow, a config entry can be overwritten.
        fields = (
            Field("params", name, value, f"config {name}", State.STORED)
            for name, value in flattened(metadata.config)
        )
        read_fields(fields, self._names, self._resolve, named_files, self._found)
        evidence.needs, evidence.signals = self._found.needs(), set(self._found.signals)
        self._describe_activity()
        tables = TableReader(self._source, self._artifacts, self._found, self._names, self._resolve, evidence)
        evidence.decisions = with_batch_checked(evidence.needs, tables.decisions())
        return evidence

    def _describe_activity(self) -> None:
        metadata, activity = self._source.metadata, self._evidence.activity
        activity.logged_model |= bool(self.models)
        activity.metrics, activity.files = sorted(metadata.metrics), self._paths
        words = (
            metadata.name,
            metadata.job_type,
            PureWindowsPath(metadata.program).name,
        )  # It takes both slashes.
        activity.labels = [word for word in words if word]
        activity.code = code_evidence(metadata, self._paths, self._artifacts)

    def _read_files(self) -> dict[str, Callable[[], Evidence]]:
        named: dict[str, Callable[[], Evidence]] = {}
        try:
            for files, listing in self._source.listings():
                own = (each for each in listing if self._note_file(each[0]))
                if len(sizes := dict(islice(own, MAX_FILES))) == MAX_FILES:
                    self._evidence.add_blind_spot(
                        _IN_FILES, f"only the first {MAX_FILES:,} files were listed"
                    )
                read_files(files, sizes, self._names, self._found)
                named |= files_by_base_name(files, sizes)
        except TraceBenchError as error:
            self._evidence.add_blind_spot(_IN_FILES, f"cannot list the run's files: {error}")
        return named

    def _note_file(self, path: str) -> bool:
        """Add a file to the run's activity, and return whether it may be evidence."""
        if not matches_path(path, NAMESPACE) and len(self._paths) < MAX_FILES:
            self._paths.append(path)
        if any(matches_path(path, top) for top in _NOT_THE_JOBS):
            return False
        if (match := self._names.artifact(path)) and match.component is Component.MODEL:
            self._evidence.activity.logged_model = True
        return True

    def _read_artifacts(self) -> None:
        try:
            self._artifacts = self._source.artifacts()
        except TraceBenchError as error:
            # Whatever else is found, an artifact that we could not see may be the model that ran.
            self._found.need(
                Component.MODEL, Evidence(State.UNKNOWN, f"cannot list the run's artifacts: {error}")
            )
            self._evidence.add_blind_spot(_IN_FILES, f"cannot list the run's artifacts: {error}")
        used = ([each] for each in self._artifacts if each.is_used)
        for versions in (*_logged_versions(self._artifacts), *used):
            artifact = versions[-1]
            if artifact.type == CAPSULE_TYPE and artifact.ends is not None:
                self._evidence.notes.append(
                    f"the capsule's {artifact.source} expires on {day_of(artifact.ends)}: remove its TTL"
                )
            if not (artifact.type in _NO_EVIDENCE or artifact.type.startswith(f"{NAMESPACE}-")):
                self._found.absorb(found := self._version(versions, len(versions) - 1))
                self._note_artifact(artifact, Component.MODEL in found.needed)

    def _note_artifact(self, artifact: Artifact, has_model: bool) -> None:
        if artifact.is_used:
            is_own = any(
                artifact.id and each.id == artifact.id for each in self._artifacts if not each.is_used
            )
            self._evidence.activity.used_model |= has_model and not is_own
            return
        if has_model:
            self.models.add(artifact.name)
        with suppress(TraceBenchError, FileNotFoundError):  # Its findings report the failure.
            files = () if artifact.unavailable else artifact.files()
            self._paths += (f"{artifact.name}/{file.path}" for file in files)

    def _version(self, versions: list[Artifact], at: int) -> Findings:
        """Read one version of an artifact. If there are several, its evidence leads to the one before."""
        artifact = versions[at]
        found = self._findings(artifact, _BY_TYPE.get(artifact.type), artifact.source)
        if len(versions) == 1 or artifact.logged is None:
            return found
        earlier = cache(partial(self._version, versions, at - 1))

        def replaced(component: Component) -> list[Evidence]:
            lacking = Evidence(State.MISSING, f"an earlier version of {artifact.name} has no {component}")
            return earlier().needed.get(component, [lacking])

        for component, parts in found.needed.items():
            # A job that trains may log weights before or after it uses them, so their order proves nothing.
            has_earlier = at > 0 and component is not Component.MODEL
            logged = artifact.logged._replace(replaced=partial(replaced, component) if has_earlier else None)
            parts[:] = (replace(part, logged=logged) for part in parts)
        return found

    def _findings(self, artifact: Artifact, kind: Component | None, source: str) -> Findings:
        """`kind` is what the whole artifact is, if its type or its use says so."""
        found, unavailable = Findings(), artifact.unavailable
        groups: dict[Component | None, list[ArtifactFile]] = defaultdict(list)
        try:
            for file in () if unavailable else artifact.files():
                groups[self._component(artifact, kind, file.path)].append(file)
        except TraceBenchError as error:
            unavailable = Evidence(State.UNKNOWN, str(error))
        except FileNotFoundError:
            unavailable = Evidence(State.LOST, "its manifest is gone")
        for component, files in (groups or {self._component(artifact, kind, ""): []}).items():
            if component is Component.INDEX:
                found.signals.add(Signal.RETRIEVAL)
            if component and unavailable:
                found.need(component, replace(unavailable, source=f"{source}: {unavailable.source}"))
            elif component is Component.RUNTIME:
                found.need(component, *(_environment(artifact, file, source) for file in files))
            elif component:
                found.need(component, *artifact_evidence(artifact, files, source))
        return found

    def _component(self, artifact: Artifact, kind: Component | None, path: str) -> Component | None:
        match = self._names.artifact(f"{artifact.name}/{path}")
        return match.component if match and (match.declared or kind is None) else kind

    def _resolve(
        self, component: Component, value: str, source: str, _: Mapping[str, str]
    ) -> Findings | None:
        if component not in ARTIFACTS or not (name := ARTIFACT_NAME.fullmatch(value)):
            return None
        if (key := (component, value, source)) not in self._resolved:
            self._resolved[key] = self._look_up(component, name[1], name[2], f"{value} in {source}")
            if found := self._resolved[key]:
                found.name_target(value)
                if component is Component.MODEL and name[1].rpartition("/")[2] not in self.models:
                    self._evidence.activity.used_model = True
        return self._resolved[key]

    def _look_up(self, component: Component, name: str, selector: str, source: str) -> Findings | None:
        # The run's lineage says which version an alias gave it.
        own = [each for each in self._artifacts if each.name == name.rpartition("/")[2] and each.is_used]
        if len(own) == 1 and not re.fullmatch(r"v\d+", selector):
            return self._findings(own[0], component, own[0].source)
        found = Findings()
        try:
            if (named := self._source.named(name, selector)) is None:
                return None
        except TraceBenchError as error:
            found.need(component, Evidence(State.UNKNOWN, f"{source}: {error}"))
            return found
        reference = named.as_reference

        def loosened(part: Evidence) -> Evidence:
            if reference is None or part.state not in (State.PRESERVED, State.PINNED):
                return part
            return replace(
                reference, source=f"{source} ({reference.source})", ends=part.ends, contents=part.contents
            )

        found.absorb(self._findings(named.artifact, component, source), loosened)
        return found


def _environment(artifact: Artifact, file: ArtifactFile, source: str) -> Evidence:
    [held, *_] = artifact_evidence(artifact, [file], f"{file.path} of {source}")
    if held.state is not State.PRESERVED:
        return held
    try:
        with file.open() as stream:
            data = stream.read(requirements.SIZE_LIMIT)
    except (TraceBenchError, OSError) as error:
        return Evidence(State.UNKNOWN, f"{held.source}: {error}")
    return replace(requirements.read_environment(file.path, data, held.source), ends=held.ends)
