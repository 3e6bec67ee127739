"""A database or a server, through MLflow's own stores."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from mlflow.entities import RunStatus, RunTag, ViewType
from mlflow.exceptions import MlflowException
from mlflow.tracking._model_registry.utils import _get_store as registry_store
from mlflow.tracking._tracking_service.utils import _get_store as tracking_store
from mlflow.utils.search_utils import SearchUtils

from tracebench.adapter import BadInput, FolderObjects, Objects, digest_of, instants
from tracebench_mlflow.backends import sql
from tracebench_mlflow.backends.artifact_paths import artifact_root, find_folder, local_path
from tracebench_mlflow.backends.interface import (
    HOLDER,
    PROMPT_FLAG,
    Dataset,
    Experiment,
    ListingBackend,
    LoggedModel,
    Registered,
    Run,
    Trace,
    Version,
    from_millis,
)
from tracebench_mlflow.backends.repository import asking, open_repository
from tracebench_mlflow.backends.traces import DatabaseTraces, StoreTraces

_HOLDER_NOTE = {"mlflow.note.content": "Holds the models that TraceBench capsules share. Do not delete it."}
RUNS_PER_PAGE = 500
_OLDEST_FIRST = ["attributes.start_time ASC"]
_EXPERIMENTS_PER_SEARCH = 500


def _pages(search: Callable[..., Any]) -> Iterator[Any]:
    token = None
    while True:
        page = search(page_token=token)
        yield from page
        if not (token := page.token):
            return


def _groups(ids: Sequence[str], size: int = _EXPERIMENTS_PER_SEARCH) -> list[list[str]]:
    return [list(ids[at : at + size]) for at in range(0, len(ids), size)]


class ClientBackend(ListingBackend):
    """A backend that reaches a database or a tracking server through MLflow's store classes."""

    def __init__(
        self, uri: str, address: str, registry_uri: Callable[[], str], beside: Path | None, in_job: bool
    ) -> None:
        """`uri` has been checked: MLflow would create or migrate a database that is not what it expects."""
        self.address = address
        self._uri = uri
        self._registry_uri = registry_uri
        self._beside = beside
        self._in_job = in_job
        with asking(address):
            self._store = tracking_store(uri)
        self.lists_whole_runs = hasattr(self._store, "ManagedSessionMaker")
        kind = DatabaseTraces if self.lists_whole_runs else StoreTraces
        self.all_traces = kind(self._store, address, self)

    @cached_property
    def _registry(self) -> Any:
        return registry_store(self._registry_uri(), tracking_uri=self._uri)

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
        return [Experiment(each.experiment_id, each.name) for each in _pages(search)]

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
        model = self._get(lambda: self._registry.get_registered_model(name))
        if model is None:
            return None
        query = f'name = "{name}"' if "'" in name else f"name = '{name}'"
        # The public `tags` hides this flag, and a search leaves prompts out unless it asks for them.
        if model._tags.get(PROMPT_FLAG) == "true":
            query += f" AND tag.`{PROMPT_FLAG}` = 'true'"
        with asking(self.address):
            search = partial(self._registry.search_model_versions, query, max_results=1000)
            versions = {int(each.version): _version(each) for each in _pages(search)}
        aliases = {alias: int(number) for alias, number in model.aliases.items()}
        return Registered(name, from_millis(model.last_updated_timestamp), aliases, versions)

    def traces(self, run_id: str) -> Iterator[Trace]:
        return self.all_traces.of_run(run_id)

    def files(self, uri: str) -> Objects:
        if (path := local_path(uri)) is None:
            return open_repository(uri, self._uri)
        return FolderObjects(Path(path) if self._in_job else find_folder(path, beside=self._beside))

    def holder_run(self, near: Run) -> Run:
        with asking(self.address):
            experiment = self._holder_experiment(artifact_root(near.artifact_uri))
            runs = self._store.search_runs([experiment], "", ViewType.ACTIVE_ONLY, 1, order_by=_OLDEST_FIRST)
        return _run(runs[0]) if runs else self.create_run(experiment, HOLDER, _HOLDER_NOTE)

    def create_run(self, experiment: str, name: str, tags: Mapping[str, str]) -> Run:
        now, given = instants.now() // 1000, [RunTag(*each) for each in tags.items()]
        with asking(self.address):
            run = self._store.create_run(experiment, "tracebench", now, given, name)
            self._store.update_run_info(run.info.run_id, RunStatus.FINISHED, now, name)
        return replace(_run(run), ended=from_millis(now))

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
        with asking(self.address):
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


def _version(version: Any) -> Version:
    return Version(
        number=int(version.version),
        created=from_millis(version.creation_timestamp),
        stage=version.current_stage or "None",
        source=version.source or "",
        run_id=version.run_id or None,
        tags=version.tags,
    )
