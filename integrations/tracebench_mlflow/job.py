"""The MLflow run that a job logs to, and the run that holds decisions made outside any."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property

from tracebench.adapter.trackers import AccessOptions, ActiveRun, TracedRequest
from tracebench.environment.runtime import describe_runtime
from tracebench.evidence.findings import Findings
from tracebench.evidence.names import Names
from tracebench.evidence.record import RunEvidence, RunIdentity
from tracebench.store import strict_json
from tracebench.store.blobs import digest_of
from tracebench.store.scratch import ScratchMap
from tracebench_mlflow.backends.connect import address_of, connect
from tracebench_mlflow.backends.workspaces import with_workspace
from tracebench_mlflow.evidence.traces import PARTIAL_TAG
from tracebench_mlflow.run import MlflowRun, open_job_run


class MlflowJob(ActiveRun):
    """An MLflow run that this job logs to. One is created for every model call, so its identity is computed lazily."""

    def __init__(self, uri: str, run_id: str) -> None:
        self._uri = uri
        self.key = self._id = run_id

    @cached_property
    def _store_uri(self) -> str:
        return with_workspace(self._uri)

    @cached_property
    def identity(self) -> RunIdentity:  # type: ignore[override]
        return RunIdentity("mlflow", self._id, address=address_of(self._store_uri))

    def open(self) -> MlflowRun:
        return open_job_run(self._store_uri, self._id)

    def flush(self) -> None:
        """MLflow 3.1 logs an error if it is asked to flush and has no queue, as when tracing is off."""
        mlflow = sys.modules["mlflow"]
        if mlflow.__version__.startswith("3.1."):
            with suppress(AttributeError):
                sys.modules["mlflow.tracing.provider"]._get_trace_exporter()._async_queue.flush()
        else:
            mlflow.flush_trace_async_logging()

    def evidence(self, names: Names, in_job: Findings, loaded: Mapping[str, Findings]) -> RunEvidence:
        return self.open().evidence(names, in_job, loaded)

    def link_traces(self, traces: Iterable[str]) -> None:
        """A full queue can drop a trace's metadata, which names its run and its user, and keep its spans."""
        stored, listed = connect(self._uri, AccessOptions(write=True), in_job=True).all_traces, ScratchMap()
        for trace in stored.of_run(self._id):
            listed.add(trace.id)
        client = sys.modules["mlflow"].MlflowClient(self._uri)
        for trace_id in (each for each in traces if not listed.get(each) and stored.one(each)):
            client.set_trace_tag(trace_id, PARTIAL_TAG, "true")
            client.link_traces_to_run([trace_id], self._id)

    def enclosing_request(self) -> TracedRequest | None:
        if (span := sys.modules["mlflow"].get_current_active_span()) is None:
            return None
        with (
            sys.modules["mlflow.tracing.trace_manager"]
            .InMemoryTraceManager.get_instance()
            .get_trace(span.trace_id) as trace
        ):
            user = trace.info.trace_metadata.get("mlflow.trace.user") if trace else None
        return TracedRequest(span.trace_id, user)

    def final_labels(self, loaded_uris: Sequence[str]) -> Mapping[str, str]:
        labels = {name.removeprefix("tracebench."): value for name, value in runtime_tags().items()}
        if uris := [uri for uri in loaded_uris if uri.startswith("models:/")]:
            labels["loaded"] = ",".join(dict.fromkeys(uris))[:5000]  # For `audit models:/NAME`.
        return labels

    def end(self) -> None:
        self.open()  # Fails fast where MLflow would retry for minutes.
        sys.modules["mlflow"].MlflowClient(self._uri).set_terminated(self._id)


@cache
def runtime_tags() -> dict[str, str]:
    runtime, commit = describe_runtime(), "not in git"
    if source := runtime["source"]:
        commit = f"{source['commit']} ({'clean' if source['clean'] else 'changed'})"
    return {
        "tracebench.runtime": f"sha256:{digest_of(strict_json.canonical(runtime))}",
        "tracebench.source": commit,
    }


def open_service_run(experiment: str) -> MlflowJob:
    import mlflow

    uri = mlflow.get_tracking_uri()
    connect(uri, AccessOptions(write=True), in_job=True)  # Fails fast where MLflow would retry for minutes.
    client = mlflow.MlflowClient(uri)
    if client.get_experiment_by_name(experiment) is None:
        try:
            client.create_experiment(experiment)
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
    run = client.create_run(client.get_experiment_by_name(experiment).experiment_id, tags=runtime_tags())
    return MlflowJob(uri, run.info.run_id)
