"""A database or a server, through MLflow's own stores."""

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
from tracebench_mlflow.backends.databases import Checked
from tracebench_mlflow.backends.interface import (
    HOLDER,
    HOLDER_TAG,
    Dataset,
    Experiment,
    ListingBackend,
    LoggedModel,
    Registered,
    Run,
    Trace,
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
from tracebench_mlflow.backends.repository import asking, open_repository
from tracebench_mlflow.backends.traces import DatabaseTraces, StoreTraces
from tracebench_mlflow.backends.workspaces import split_workspace

_HOLDER_NOTE = {"mlflow.note.content": "Holds the models that TraceBench capsules share. Do not delete it."}
RUNS_PER_PAGE = 500
_OLDEST_FIRST = ["attributes.start_time ASC"]
_EXPERIMENTS_PER_SEARCH = 500


def _groups(ids: Sequence[str], size: int = _EXPERIMENTS_PER_SEARCH) -> list[list[str]]:
    return [list(ids[at : at + size]) for at in range(0, len(ids), size)]


def _open_store(kind: str, checked: Checked, by_uri: Callable[[str], Any]) -> Any:
    if checked.engine is None:
        return by_uri(split_workspace(checked.uri)[0])
    from tracebench_mlflow.backends.other_schemas import open_store

    return open_store(kind, checked.engine)


class ClientBackend(ListingBackend):
    """A backend that reaches a database or a tracking server through MLflow's store classes."""

    def __init__(
        self,
        checked: Checked,
        address: str,
        registry: Callable[[], Checked],
        beside: Path | None,
        in_job: bool,
    ) -> None:
        self.address = address
        self._uri = checked.uri
        self._checked_registry = registry
        self._beside = beside
        self._in_job = in_job
        self._writable: set[str] = set()
        with asking(address):
            self._store = _open_store("tracking", checked, tracking_store)
        self.lists_whole_runs = hasattr(self._store, "ManagedSessionMaker")
        kind = DatabaseTraces if self.lists_whole_runs else StoreTraces
        self.all_traces = kind(self._store, address, self)

    @cached_property
    def _registry(self) -> tuple[str, Any]:
        """The registry's URI and store."""
        checked = self._checked_registry()
        by_uri = partial(registry_store, tracking_uri=split_workspace(self._uri)[0])
        with asking(checked.uri):
            return checked.uri, _open_store("model_registry", checked, by_uri)

    def _get(self, fetch: Callable[[], Any]) -> Any:
        with asking(self.address):
            try:
                return fetch()
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        return None

    def run(self, run_id: str) -> Run | None:
        run = self._get(lambda: self._store.get_run(run_id))
        return _run(run) if run else None

    @cached_property
    def _experiments(self) -> list[Experiment]:
        search = partial(self._store.search_experiments, view_type=ViewType.ALL, max_results=1000)
        return [Experiment(each.experiment_id, each.name) for each in all_pages(search)]

    @property
    def _experiment_groups(self) -> list[list[str]]:
        return _groups([each.id for each in self._experiments])

    def experiments(self) -> list[Experiment]:
        with asking(self.address):
            return self._experiments

    def pages(self, experiments: Sequence[str], query: str | None) -> Iterator[list[Run]]:
        try:
            SearchUtils.parse_search_filter(query)
        except MlflowException as error:
            raise BadInput(f"--filter: {error.message}") from None
        for group in _groups(experiments):
            token = None
            while True:
                with asking(self.address):
                    # Oldest first, so that a run started meanwhile shifts no page.
                    found = self._store.search_runs(
                        group, query or "", ViewType.ALL, RUNS_PER_PAGE, _OLDEST_FIRST, token
                    )
                    page = list(map(_run, found))
                    inputs = (
                        sql.model_inputs(self._store, [run.id for run in page])
                        if self.lists_whole_runs
                        else {}
                    )
                yield [replace(run, model_inputs=inputs[run.id]) if run.id in inputs else run for run in page]
                if not (token := found.token):
                    break

    def by_ids(self, run_ids: Sequence[str]) -> list[Run]:
        query = f"attributes.run_id IN ({', '.join(map(repr, run_ids))})"
        return [run for page in self.pages([each.id for each in self.experiments()], query) for run in page]

    def run_ids(self, prefix: str) -> list[str]:
        query = f"attributes.run_id LIKE '{prefix}%'"
        with asking(self.address):
            return sorted(
                run.info.run_id
                for group in self._experiment_groups
                for run in self._store.search_runs(group, query, ViewType.ALL, max_results=5)
            )

    def logged_model(self, model_id: str) -> LoggedModel | None:
        model = self._get(lambda: self._store.get_logged_model(model_id))
        if model is None:
            return None
        failed = str(model.status).endswith("FAILED")
        return LoggedModel(
            model_id,
            model.name,
            model.artifact_location,
            model.source_run_id or None,
            failed,
            model.params,
            model.tags,
        )

    def registered(self, name: str) -> Registered | None:
        uri, store = self._registry
        require_full_name(uri, store, name)
        with asking(uri if is_catalog(uri) else self.address):
            return read_registered(store, uri, name)

    def traces(self, run_id: str) -> Iterator[Trace]:
        return self.all_traces.of_run(run_id)

    def files(self, uri: str) -> Objects:
        if uri.startswith("models:/") and is_catalog(self._registry[0]):
            return catalog_files(*self._registry, uri)
        if (path := local_path(uri)) is None:
            return open_repository(uri, self._uri)
        return FolderObjects(Path(path) if self._in_job else find_folder(path, beside=self._beside))

    def holder_run(self, near: Run) -> Run:
        if not self.lists_whole_runs or getattr(self._store, "supports_workspaces", False):
            return self._holder_beside(near)
        with asking(self.address):
            experiment = self._holder_experiment(artifact_root(near.artifact_uri))
            runs = self._store.search_runs([experiment], "", ViewType.ACTIVE_ONLY, 1, order_by=_OLDEST_FIRST)
        return _run(runs[0]) if runs else self.create_run(experiment, HOLDER, _HOLDER_NOTE, instants.now())

    def _holder_beside(self, near: Run) -> Run:
        """A server grants permission by experiment, so each experiment holds its own runs' blobs."""
        live = (
            run
            for run in self.tagged(near.experiment, HOLDER_TAG, "blobs")
            if is_holder(run) and not run.deleted
        )
        tags = {**_HOLDER_NOTE, HOLDER_TAG: "blobs"}
        # It is dated before the run, so that code which takes an experiment's latest run never gets it.
        return next(live, None) or self.create_run(near.experiment, HOLDER, tags, near.started - 1000)

    def create_run(self, experiment: str, name: str, tags: Mapping[str, str], time: int) -> Run:
        millis, given = max(1, time // 1000), [RunTag(*each) for each in tags.items()]
        with self._writing(experiment):
            run = self._store.create_run(experiment, "tracebench", millis, given, name)
            self._store.update_run_info(run.info.run_id, RunStatus.FINISHED, millis, name)
        return replace(_run(run), ended=from_millis(millis))

    def _writing(self, experiment: str) -> AbstractContextManager[None]:
        needed = f"sealing, attaching and erasing take EDIT permission on experiment {experiment}"
        return asking(self.address, if_denied=needed)

    def require_writable(self, run: Run) -> None:
        if self.address.startswith("http") and run.experiment not in self._writable:
            with self._writing(run.experiment):  # An empty batch changes nothing, but needs the permission.
                self._store.log_batch(run.id, metrics=[], params=[], tags=[])
            self._writable.add(run.experiment)

    def tagged(self, experiment: str, tag: str, value: str) -> list[Run]:
        return [run for page in self.pages([experiment], f"tags.`{tag}` = '{value}'") for run in page]

    def _holder_experiment(self, root: str) -> str:
        """Find or create the holder experiment of an artifact root.

        Each root has its own, so that whoever can read a run's files can read its blobs.
        """
        attempt = 0
        while True:
            name = f"{HOLDER}-{digest_of(f'{root} {attempt}'.encode())[:8]}"
            if self._store.get_experiment_by_name(name) is None:
                try:
                    return str(self._store.create_experiment(name, f"{root}/{HOLDER}"))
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
                self._get(partial(self._store.delete_tag, run.id, name))


def _run(run: Any) -> Run:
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
