"""Open an MLflow run, trace or model as one of core's `TrackedRun`s."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tracebench.adapter.trackers import AccessOptions, BlobHolder, NoSuchDecision, TrackedRun
from tracebench.errors import BadInput, NoSuchRun, Unreachable
from tracebench.evidence.findings import Findings
from tracebench.evidence.names import Names
from tracebench.evidence.record import Component, RunEvidence, RunIdentity, Users
from tracebench.store.objects import Objects
from tracebench_mlflow.backends.connect import connect
from tracebench_mlflow.backends.interface import Backend, ListingBackend, Run
from tracebench_mlflow.evidence.reader import OWN_FOLDER, RunReader
from tracebench_mlflow.evidence.registry import select_version
from tracebench_mlflow.evidence.users import UserSearch
from tracebench_mlflow.groups import Group, TraceOwners
from tracebench_mlflow.locators import LOGGED_MODEL_ID, Target, parse_registry_uri

_LOG_TABLE = 'mlflow.log_table({"request": requests, "output": outputs}, "decisions.json")'
FIXES = {
    Component.MODEL: 'mlflow.log_artifact("model.safetensors")  # or log_model',
    Component.PROMPT: 'mlflow.log_text(template, "prompt.txt")',
    Component.CONFIG: 'mlflow.log_dict(settings, "config.json")',
    Component.INDEX: 'mlflow.log_artifacts(index_dir, "index")',
    Component.SEED: 'mlflow.log_param("seed", seed)',
    Component.BATCH: 'mlflow.log_param("batch_ids", ids)',
    Component.RUNTIME: 'mlflow.log_text(subprocess.getoutput("pip list --format=freeze"), "requirements.txt")',
    Component.REQUEST: _LOG_TABLE,
    Component.OUTPUT: _LOG_TABLE,
}
_LABEL_PREFIX = f"{OWN_FOLDER}."


def labels_in(tags: Mapping[str, str]) -> dict[str, str]:
    names = (name for name in tags if name.startswith(_LABEL_PREFIX))
    return {name.removeprefix(_LABEL_PREFIX): tags[name] for name in names}


class MlflowRun(TrackedRun):
    """An MLflow run behind core's `TrackedRun` interface."""

    def __init__(
        self, backend: Backend, run: Run, model_uri: str | None = None, trace: str | None = None
    ) -> None:
        self._backend, self._model_uri, self.origin = backend, model_uri, trace
        self._set_run(run)

    def _set_run(self, run: Run) -> None:
        self._group = Group.of_run(run)
        self._run = self._group.as_run(run) if self._group else run
        self.identity = RunIdentity("mlflow", run.id, run.name, self._backend.address)
        self._labels = labels_in(run.tags)
        self.fixes = {} if self._group else FIXES  # Traces with no run have nowhere to log to.

    def evidence(
        self, names: Names, seen: Findings | None = None, pins: Mapping[str, Findings] | None = None
    ) -> RunEvidence:
        """Inside a job, `seen` is the hooks' evidence, and `pins` map each loaded URI to the bytes that it gave."""
        return RunReader(self._backend, self._run, names, self._model_uri, seen, pins, self.origin).read()

    def users(self) -> Users | None:
        backend = self._backend
        return UserSearch(backend, self._run).users() if isinstance(backend, ListingBackend) else None

    def attachments(self) -> Objects:
        if self._group and not self._run.artifact_uri:
            return _NoFiles(self._run.id)
        return self._backend.files(self._run.artifact_uri).below(OWN_FOLDER)

    def labels(self) -> Mapping[str, str]:
        return self._labels

    def refresh(self) -> None:
        if self._group and not self._run.artifact_uri:
            self._set_run(self._group.run(self._backend))
        elif run := self._backend.run(self._run.id):
            self._labels = labels_in(run.tags)

    def holder(self, holder_id: str) -> BlobHolder | None:
        run = self._backend.run(holder_id)
        return self._as_holder(run) if run else None

    def current_holder(self) -> BlobHolder:
        return self._as_holder(self._backend.holder_run(self._run))

    def _as_holder(self, run: Run) -> BlobHolder:
        return BlobHolder(run.id, self._backend.files(run.artifact_uri), run.deleted)

    def require_writable(self) -> None:
        if self._group and not self._run.artifact_uri:
            self._set_run(self._group.make_run(self._backend))
        if self._run.deleted:
            raise BadInput(f"run {self._run.id} is deleted, so nothing can be attached: restore it first")
        self._backend.require_writable(self._run)

    def set_labels(self, labels: Mapping[str, str | None]) -> None:
        self.require_writable()
        self._backend.set_tags(self._run, {_LABEL_PREFIX + name: value for name, value in labels.items()})
        merged = {**self._labels, **labels}
        self._labels = {name: value for name, value in merged.items() if value is not None}


class _NoFiles(Objects):
    """The attachments of a group of traces that has no run yet."""

    def __init__(self, group: str) -> None:
        self.location = group

    def walk(self, folder: str = "") -> Iterator[tuple[str, int]]:
        return iter(())

    def size(self, key: str) -> None:
        return None

    def open(self, key: str) -> BinaryIO:
        raise FileNotFoundError(self.place(key))

    def put_file(self, key: str, source: Path) -> None:
        raise BadInput(f"{self.location} is not sealed: `tracebench seal {self.location}` seals it")

    def delete(self, key: str) -> None:
        """Do nothing, since there are no files."""


def open_job_run(uri: str, run_id: str) -> MlflowRun:
    return open_target(connect(uri, AccessOptions(write=True), in_job=True), Target(run=run_id))


def open_target(backend: ListingBackend, target: Target) -> MlflowRun:
    if target.trace:
        return _open_trace(backend, target.trace)
    if target.group:
        return _open_group(backend, target.group)
    run_id, model_uri = target.run or "", None
    if target.model_uri:
        run_id, model_uri = _source_run(backend, target.model_uri)
    matches = [run_id] if len(run_id) == 32 else backend.run_ids(run_id)
    if len(matches) > 1:
        raise BadInput(f"'{run_id}' starts the ids of several runs: {', '.join(matches[:3])}")
    run = backend.run(matches[0]) if matches else None
    if run is None:
        with suppress(Unreachable):  # MLflow 3.1 gives traces ids like those of runs.
            if target.run and len(run_id) == 32 and backend.all_traces.one(run_id):
                return _open_trace(backend, run_id)
        raise NoSuchRun(f"there is no run '{run_id}' in {backend.address}")
    return MlflowRun(backend, run, model_uri)


def _open_trace(backend: ListingBackend, trace_id: str) -> MlflowRun:
    if (trace := backend.all_traces.one(trace_id)) is None:
        raise NoSuchDecision(
            f"there is no trace {trace_id} in {backend.address}", _runs_with_capsules(backend, trace_id)
        )
    owner = TraceOwners(backend).of(trace)
    return MlflowRun(backend, (owner and backend.run(owner)) or Group.of(trace).run(backend), trace=trace_id)


def _runs_with_capsules(backend: ListingBackend, trace_id: str) -> Iterator[TrackedRun]:
    for page in backend.pages([each.id for each in backend.experiments()], None):
        for run in page:
            if any(map(TrackedRun.is_claim, labels_in(run.tags))):
                yield MlflowRun(backend, backend.run(run.id) or run, trace=trace_id)


def _open_group(backend: ListingBackend, name: str) -> MlflowRun:
    group = Group.parse(name)
    if group and any(each.id == group.experiment for each in backend.experiments()):
        run = group.run(backend)
        if run.artifact_uri or any(group.traces(backend)):
            return MlflowRun(backend, run)
    raise NoSuchRun(f"there are no {name} in {backend.address}")


def _source_run(backend: Backend, model_uri: str) -> tuple[str, str]:
    """Return the id of the run that logged a model, and the model's URI with its version number."""
    uri = parse_registry_uri(model_uri)
    if uri is None:
        raise BadInput(f"'{model_uri}' is not a model URI")
    run_id, logged_id = None, uri.name
    if not LOGGED_MODEL_ID.fullmatch(uri.name):
        registered = backend.registered(uri.name)
        version = select_version(registered, uri) if registered else None
        if version is None:
            raise BadInput(f"{model_uri} is not in the registry of {backend.address}")
        run_id, logged_id = version.run_id, version.source.removeprefix("models:/")
        model_uri = f"models:/{uri.name}/{version.number}"
    if not run_id and LOGGED_MODEL_ID.fullmatch(logged_id):
        if (logged := backend.logged_model(logged_id)) is None:
            raise BadInput(f"there is no model {logged_id} in {backend.address}")
        run_id = logged.run_id
    if not run_id:
        raise BadInput(f"{model_uri} has no source run, so there is no run to audit")
    return run_id, model_uri
