"""Read and write a database or a tracking server through MLflow's own store classes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from mlflow.entities import RunStatus, RunTag, ViewType
from mlflow.exceptions import MlflowException
from mlflow.tracking._model_registry.utils import _get_store as registry_store
from mlflow.tracking._tracking_service.utils import _get_store as tracking_store
from mlflow.utils.search_utils import SearchUtils

from tracebench.errors import BadInput
from tracebench.store import instants
from tracebench.store.blobs import digest_of
from tracebench.store.folder import FolderObjects
from tracebench.store.objects import Objects
from tracebench_mlflow.backends import sql
from tracebench_mlflow.backends.artifact_paths import artifact_root, find_folder, local_path
from tracebench_mlflow.backends.databases import CheckedStore
from tracebench_mlflow.backends.errors import mlflow_request, none_if_absent
from tracebench_mlflow.backends.interface import (
    HOLDER_RUN_NAME,
    HOLDER_TAG,
    Dataset,
    Experiment,
    ListingBackend,
    LoggedModel,
    Registered,
    Run,
    from_millis,
    is_holder,
)
from tracebench_mlflow.backends.registries import (
    all_pages,
    catalog_files,
    is_catalog,
    read_registered,
    require_full_name,
)
from tracebench_mlflow.backends.repository import open_repository
from tracebench_mlflow.backends.traces import DatabaseTraces, StoreTraces, experiment_chunks
from tracebench_mlflow.backends.workspaces import split_workspace

_HOLDER_NOTE = {"mlflow.note.content": "Holds the models that TraceBench capsules share. Do not delete it."}
RUNS_PER_PAGE = 500
_OLDEST_FIRST = ["attributes.start_time ASC"]


def _open_store(kind: str, checked: CheckedStore, by_uri: Callable[[str], Any]) -> Any:
    if checked.engine is None:
        return by_uri(split_workspace(checked.uri)[0])
    from tracebench_mlflow.backends.other_schemas import open_store

    return open_store(kind, checked.engine)


class ClientBackend(ListingBackend):
    """A backend that reaches a database or a tracking server through MLflow's store classes."""

    def __init__(
        self,
        checked: CheckedStore,
        address: str,
        registry: Callable[[], CheckedStore],
        db_folder: Path | None,
        in_job: bool,
    ) -> None:
        self.address = address
        self._uri = checked.uri
        self._checked_registry = registry
        self._db_folder = db_folder
        self._in_job = in_job
        self._writable: set[str] = set()
        with mlflow_request(address):
            self._store = _open_store("tracking", checked, tracking_store)
        self.lists_full_runs = hasattr(self._store, "ManagedSessionMaker")
        kind = DatabaseTraces if self.lists_full_runs else StoreTraces
        self.all_traces = kind(self._store, address, self)

    @cached_property
    def _registry(self) -> tuple[str, Any]:
        """The registry's URI and store."""
        checked = self._checked_registry()
        by_uri = partial(registry_store, tracking_uri=split_workspace(self._uri)[0])
        with mlflow_request(checked.uri):
            return checked.uri, _open_store("model_registry", checked, by_uri)

    def run(self, run_id: str) -> Run | None:
        run = none_if_absent(self.address, lambda: self._store.get_run(run_id))
        return _convert_run(run) if run else None

    @cached_property
    def _experiments(self) -> list[Experiment]:
        search = partial(self._store.search_experiments, view_type=ViewType.ALL, max_results=1000)
        return [Experiment(each.experiment_id, each.name) for each in all_pages(search)]

    def experiments(self) -> list[Experiment]:
        with mlflow_request(self.address):
            return self._experiments

    def pages(self, experiments: Sequence[str], query: str | None) -> Iterator[list[Run]]:
        try:
            SearchUtils.parse_search_filter(query)
        except MlflowException as error:
            raise BadInput(f"--filter: {error.message}") from None
        for chunk in experiment_chunks(experiments):
            token = None
            while True:
                with mlflow_request(self.address):
                    # Oldest first, so that a run started meanwhile shifts no page.
                    found = self._store.search_runs(
                        chunk, query or "", ViewType.ALL, RUNS_PER_PAGE, _OLDEST_FIRST, token
                    )
                    page = list(map(_convert_run, found))
                    ids = [run.id for run in page]
                    inputs = sql.model_inputs(self._store, ids) if self.lists_full_runs else {}
                yield [replace(run, model_inputs=inputs[run.id]) if run.id in inputs else run for run in page]
                if not (token := found.token):
                    break

    def by_ids(self, run_ids: Sequence[str]) -> list[Run]:
        query = f"attributes.run_id IN ({', '.join(map(repr, run_ids))})"
        return [run for page in self.pages([each.id for each in self.experiments()], query) for run in page]

    def run_ids(self, prefix: str) -> list[str]:
        query = f"attributes.run_id LIKE '{prefix}%'"
        with mlflow_request(self.address):
            return sorted(
                run.info.run_id
                for chunk in experiment_chunks([each.id for each in self._experiments])
                for run in self._store.search_runs(chunk, query, ViewType.ALL, max_results=5)
            )

    def logged_model(self, model_id: str) -> LoggedModel | None:
        model = none_if_absent(self.address, lambda: self._store.get_logged_model(model_id))
        if model is None:
            return None
        failed = str(model.status).endswith("FAILED")
        location, run_id = model.artifact_location, model.source_run_id or None
        return LoggedModel(model_id, model.name, location, run_id, failed, model.params, model.tags)

    def registered(self, name: str) -> Registered | None:
        uri, store = self._registry
        require_full_name(uri, store, name)
        with mlflow_request(uri if is_catalog(uri) else self.address):
            return read_registered(store, uri, name)

    def files(self, uri: str) -> Objects:
        if uri.startswith("models:/") and is_catalog(self._registry[0]):
            return catalog_files(*self._registry, uri)
        if (path := local_path(uri)) is None:
            return open_repository(uri, self._uri)
        return FolderObjects(Path(path) if self._in_job else find_folder(path, db_folder=self._db_folder))

    def holder_run(self, run: Run) -> Run:
        if not self.lists_full_runs or getattr(self._store, "supports_workspaces", False):
            return self._holder_in_experiment(run)
        with mlflow_request(self.address):
            experiment = self._holder_experiment(artifact_root(run.artifact_uri))
            runs = self._store.search_runs([experiment], "", ViewType.ACTIVE_ONLY, 1, order_by=_OLDEST_FIRST)
        return (
            _convert_run(runs[0])
            if runs
            else self.create_run(experiment, HOLDER_RUN_NAME, _HOLDER_NOTE, instants.now())
        )

    def _holder_in_experiment(self, run: Run) -> Run:
        """A server grants permission by experiment, so each experiment holds its own runs' blobs."""
        for holder in self.runs_with_tag(run.experiment, HOLDER_TAG, "blobs"):
            if is_holder(holder) and not holder.deleted:
                return holder
        tags = {**_HOLDER_NOTE, HOLDER_TAG: "blobs"}
        # Backdate the holder, so that code which takes an experiment's latest run never gets it.
        return self.create_run(run.experiment, HOLDER_RUN_NAME, tags, run.started - 1000)

    def create_run(self, experiment: str, name: str, tags: Mapping[str, str], time: int) -> Run:
        millis, run_tags = max(1, time // 1000), [RunTag(*each) for each in tags.items()]
        with self._writing(experiment):
            run = self._store.create_run(experiment, "tracebench", millis, run_tags, name)
            self._store.update_run_info(run.info.run_id, RunStatus.FINISHED, millis, name)
        return replace(_convert_run(run), ended=from_millis(millis))

    def _writing(self, experiment: str) -> AbstractContextManager[None]:
        needed = f"sealing, attaching and erasing take EDIT permission on experiment {experiment}"
        return mlflow_request(self.address, if_denied=needed)

    def require_writable(self, run: Run) -> None:
        if self.address.startswith("http") and run.experiment not in self._writable:
            with self._writing(run.experiment):  # An empty batch changes nothing, but needs the permission.
                self._store.log_batch(run.id, metrics=[], params=[], tags=[])
            self._writable.add(run.experiment)

    def runs_with_tag(self, experiment: str, tag: str, value: str) -> list[Run]:
        return [run for page in self.pages([experiment], f"tags.`{tag}` = '{value}'") for run in page]

    def _holder_experiment(self, root: str) -> str:
        """Find or create the holder experiment of an artifact root.

        Each root has its own, so that whoever can read a run's files can read its blobs.
        """
        attempt = 0
        while True:
            name = f"{HOLDER_RUN_NAME}-{digest_of(f'{root} {attempt}'.encode())[:8]}"
            if self._store.get_experiment_by_name(name) is None:
                try:
                    return str(self._store.create_experiment(name, f"{root}/{HOLDER_RUN_NAME}"))
                except MlflowException as error:
                    if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another job was quicker.
                        raise
            experiment = self._store.get_experiment_by_name(name)
            if experiment.lifecycle_stage == "active":
                return str(experiment.experiment_id)
            attempt += 1  # A deleted experiment keeps its name.

    def set_tags(self, run: Run, tags: Mapping[str, str | None]) -> None:
        written = [RunTag(name, value) for name, value in tags.items() if value is not None]
        with self._writing(run.experiment):
            for at in range(0, len(written), 100):
                self._store.log_batch(run.id, metrics=[], params=[], tags=written[at : at + 100])
        for name, value in tags.items():
            if value is None:
                none_if_absent(self.address, partial(self._store.delete_tag, run.id, name))


def _convert_run(run: Any) -> Run:
    return Run(
        id=run.info.run_id,
        experiment=run.info.experiment_id,
        name=run.info.run_name or "",
        started=from_millis(run.info.start_time),
        ended=from_millis(run.info.end_time) or None,
        deleted=run.info.lifecycle_stage == "deleted",
        artifact_uri=run.info.artifact_uri,
        params=dict(sorted(run.data.params.items())),  # A search and a lookup give them in different orders.
        tags=dict(sorted(run.data.tags.items())),
        model_inputs=tuple(each.model_id for each in (run.inputs and run.inputs.model_inputs) or ()),
        model_outputs=tuple(each.model_id for each in (run.outputs and run.outputs.model_outputs) or ()),
        datasets=tuple(map(_dataset, (run.inputs and run.inputs.dataset_inputs) or ())),
        metrics=tuple(sorted(run.data.metrics)),
    )


def _dataset(link: Any) -> Dataset:
    context = next((tag.value for tag in link.tags if tag.key == "mlflow.data.context"), "")
    return Dataset(link.dataset.name, link.dataset.digest, context)
