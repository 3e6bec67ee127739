"""Collect one run's evidence from its config, files, artifacts and tables."""

from collections import defaultdict
from collections.abc import Callable, Iterable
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
from tracebench_wandb.evidence.config import ARTIFACT_NAME, flattened, is_version
from tracebench_wandb.evidence.source import CAPSULE_TYPE, NAMESPACE, Artifact, ArtifactFile, RunSource
from tracebench_wandb.evidence.tables import TableReader

_COMPONENT_BY_TYPE = {each.value: each for each in ARTIFACTS}
_SKIPPED_PATHS = ("config.yaml", "media", NAMESPACE, "code", "artifact")
_SKIPPED_TYPES = ("run_table", "wandb-history", "wandb-events", "job", "code")
_FILE_COMPONENTS = (*ARTIFACTS, Component.RUNTIME, *PAYLOADS)


def _logged_versions(artifacts: Iterable[Artifact]) -> Iterable[list[Artifact]]:
    """Group the logged versions by artifact, oldest first. Logging the same bytes again adds no version."""
    by_name: dict[str, list[Artifact]] = defaultdict(list)
    for artifact in (each for each in artifacts if not each.is_used):
        versions = by_name[artifact.name]
        if artifact.digest and versions and versions[-1].digest == artifact.digest:
            versions[-1] = replace(artifact, logged=versions[-1].logged)
        else:
            versions.append(artifact)
    return by_name.values()


class RunReader:
    """Reads a run once. `findings` is any evidence that the job has already captured."""

    def __init__(self, source: RunSource, names: Names, findings: Findings | None = None) -> None:
        self._source, self._names = source, names
        self._findings = findings or Findings()
        self._artifacts: list[Artifact] = []
        self._resolved: dict[tuple[Component, str, str], Findings | None] = {}
        self._evidence = RunEvidence(source.metadata.started, {}, (), notes=list(source.metadata.notes))
        self._paths: list[str] = []
        self.models: set[str] = set()
        """After `read`, the names of the artifacts in which the run logged a model."""

    def read(self) -> RunEvidence:
        metadata, evidence, findings = self._source.metadata, self._evidence, self._findings
        for gap in metadata.gaps:
            evidence.add_blind_spot(Component, gap)
        if metadata.why_artifacts_unlisted:
            self._evidence.add_blind_spot(_FILE_COMPONENTS, metadata.why_artifacts_unlisted)
        if metadata.commit:
            evidence.notes.append(f"it ran at commit {metadata.commit}")
        named_files = self._read_files()
        self._read_artifacts()
        if metadata.image:
            source = "the run's metadata"
            image = logged_values.classify(Component.RUNTIME, metadata.image, source, State.STORED)
            findings.hint(Component.RUNTIME, image)
        # Unlike a param in MLflow, a config entry can be overwritten.
        config = flattened(metadata.config)
        fields = (Field("params", name, value, f"config {name}", State.STORED) for name, value in config)
        read_fields(fields, self._names, self._resolve, named_files, findings)
        evidence.needs, evidence.signals = findings.needs(), set(findings.signals)
        self._describe_activity()
        tables = TableReader(self._source, self._artifacts, findings, self._names, self._resolve, evidence)
        evidence.decisions = with_batch_checked(evidence.needs, tables.decisions())
        return evidence

    def _describe_activity(self) -> None:
        metadata, activity = self._source.metadata, self._evidence.activity
        activity.logged_model |= bool(self.models)
        activity.metrics, activity.files = sorted(metadata.metrics), self._paths
        script = PureWindowsPath(metadata.program).name  # This class splits at both kinds of slash.
        activity.labels = [word for word in (metadata.name, metadata.job_type, script) if word]
        activity.code = code_evidence(metadata, self._paths, self._artifacts)

    def _read_files(self) -> dict[str, Callable[[], Evidence]]:
        """Read the run's files, and return them by base name, since the config may refer to them."""
        by_base_name: dict[str, Callable[[], Evidence]] = {}
        try:
            for files, listing in self._source.listings():
                candidates = (each for each in listing if self._note_file(each[0]))
                if len(sizes := dict(islice(candidates, MAX_FILES))) == MAX_FILES:
                    why = f"only the first {MAX_FILES:,} files were listed"
                    self._evidence.add_blind_spot(_FILE_COMPONENTS, why)
                read_files(files, sizes, self._names, self._findings)
                by_base_name |= files_by_base_name(files, sizes)
        except TraceBenchError as error:
            self._evidence.add_blind_spot(_FILE_COMPONENTS, f"cannot list the run's files: {error}")
        return by_base_name

    def _note_file(self, path: str) -> bool:
        """Add a file to the run's activity, and return whether it may be evidence."""
        if not matches_path(path, NAMESPACE) and len(self._paths) < MAX_FILES:
            self._paths.append(path)
        if any(matches_path(path, top) for top in _SKIPPED_PATHS):
            return False
        if (match := self._names.artifact(path)) and match.component is Component.MODEL:
            self._evidence.activity.logged_model = True
        return True

    def _read_artifacts(self) -> None:
        try:
            self._artifacts = self._source.artifacts()
        except TraceBenchError as error:
            # Whatever else is found, an unlisted artifact may be the model that ran.
            why = f"cannot list the run's artifacts: {error}"
            self._findings.need(Component.MODEL, Evidence(State.UNKNOWN, why))
            self._evidence.add_blind_spot(_FILE_COMPONENTS, why)
        used = ([each] for each in self._artifacts if each.is_used)
        for versions in (*_logged_versions(self._artifacts), *used):
            artifact = versions[-1]
            if artifact.type == CAPSULE_TYPE and artifact.ends is not None:
                day = day_of(artifact.ends)
                self._evidence.notes.append(
                    f"the capsule's {artifact.source} expires on {day}: remove its TTL"
                )
            if not (artifact.type in _SKIPPED_TYPES or artifact.type.startswith(f"{NAMESPACE}-")):
                findings = self._read_version(versions, len(versions) - 1)
                self._findings.absorb(findings)
                self._note_artifact(artifact, Component.MODEL in findings.needed)

    def _note_artifact(self, artifact: Artifact, has_model: bool) -> None:
        if artifact.is_used:
            logged_ids = {each.id for each in self._artifacts if each.id and not each.is_used}
            self._evidence.activity.used_model |= has_model and artifact.id not in logged_ids
            return
        if has_model:
            self.models.add(artifact.name)
        with suppress(TraceBenchError, FileNotFoundError):  # `_read_artifact` has reported the failure.
            self._paths += (f"{artifact.name}/{file.path}" for file in artifact.files())

    def _read_version(self, versions: list[Artifact], index: int) -> Findings:
        """Read one version of an artifact. If there are several, its evidence links to the previous version's."""
        artifact = versions[index]
        findings = self._read_artifact(artifact, _COMPONENT_BY_TYPE.get(artifact.type), artifact.source)
        if len(versions) == 1 or artifact.logged is None:
            return findings
        earlier = cache(partial(self._read_version, versions, index - 1))

        def replaced(component: Component) -> list[Evidence]:
            lacking = Evidence(State.MISSING, f"an earlier version of {artifact.name} has no {component}")
            return earlier().needed.get(component, [lacking])

        for component, parts in findings.needed.items():
            # A job that trains may log weights before or after it uses them, so their order proves nothing.
            has_earlier = index > 0 and component is not Component.MODEL
            logged = artifact.logged._replace(replaced=partial(replaced, component) if has_earlier else None)
            parts[:] = (replace(part, logged=logged) for part in parts)
        return findings

    def _read_artifact(self, artifact: Artifact, kind: Component | None, source: str) -> Findings:
        """Sort an artifact's files into components. `kind` is the default, if its type or a config key gives one."""
        findings, unavailable = Findings(), artifact.unavailable
        groups: dict[Component | None, list[ArtifactFile]] = defaultdict(list)
        try:
            for file in artifact.files():
                groups[self._component(artifact, kind, file.path)].append(file)
        except TraceBenchError as error:
            unavailable = Evidence(State.UNKNOWN, str(error))
        except FileNotFoundError:
            unavailable = Evidence(State.LOST, "its manifest is gone")
        for component, files in (groups or {self._component(artifact, kind, ""): []}).items():
            if component is Component.INDEX:
                findings.signals.add(Signal.RETRIEVAL)
            if component and unavailable:
                findings.need(component, replace(unavailable, source=f"{source}: {unavailable.source}"))
            elif component is Component.RUNTIME:
                findings.need(component, *(_runtime_evidence(artifact, file, source) for file in files))
            elif component:
                findings.need(component, *artifact_evidence(artifact, files, source))
        return findings

    def _component(self, artifact: Artifact, kind: Component | None, path: str) -> Component | None:
        match = self._names.artifact(f"{artifact.name}/{path}")
        return match.component if match and (match.declared or kind is None) else kind

    def _resolve(self, component: Component, value: str, source: str, _: object) -> Findings | None:
        """Return the evidence of the artifact that a config value or a table's cell names, if it names one."""
        if component not in ARTIFACTS or not (name := ARTIFACT_NAME.fullmatch(value)):
            return None
        if (key := (component, value, source)) not in self._resolved:
            self._resolved[key] = self._look_up(component, name[1], name[2], f"{value} in {source}")
            if findings := self._resolved[key]:
                findings.name_target(value)
                if component is Component.MODEL and name[1].rpartition("/")[2] not in self.models:
                    self._evidence.activity.used_model = True
        return self._resolved[key]

    def _look_up(self, component: Component, name: str, selector: str, source: str) -> Findings | None:
        # The run's lineage says which version the alias pointed to when the run used it.
        used = [each for each in self._artifacts if each.name == name.rpartition("/")[2] and each.is_used]
        if len(used) == 1 and not is_version(selector):
            return self._read_artifact(used[0], component, used[0].source)
        findings = Findings()
        try:
            if (resolved := self._source.resolve(name, selector)) is None:
                return None
        except TraceBenchError as error:
            findings.need(component, Evidence(State.UNKNOWN, f"{source}: {error}"))
            return findings
        reference = resolved.as_reference

        def weaken_to_reference(part: Evidence) -> Evidence:
            if reference is None or part.state not in (State.PRESERVED, State.PINNED):
                return part
            described = f"{source} ({reference.source})"
            return replace(reference, source=described, ends=part.ends, contents=part.contents)

        findings.absorb(self._read_artifact(resolved.artifact, component, source), weaken_to_reference)
        return findings


def _runtime_evidence(artifact: Artifact, file: ArtifactFile, source: str) -> Evidence:
    """Read a file that describes the runtime, such as requirements.txt."""
    [stored, *_] = artifact_evidence(artifact, [file], f"{file.path} of {source}")
    if stored.state is not State.PRESERVED:
        return stored
    try:
        with file.open() as stream:
            data = stream.read(requirements.SIZE_LIMIT)
    except (TraceBenchError, OSError) as error:
        return Evidence(State.UNKNOWN, f"{stored.source}: {error}")
    return replace(requirements.read_environment(file.path, data, stored.source), ends=stored.ends)
