"""List the runs and trace groups of a fleet audit: by experiment, by registered model, or a whole store."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial

from tracebench.adapter.trackers import ListedRun, Scope, ScopeHandle, TrackedRun
from tracebench.errors import BadInput, NoSuchRun, TraceBenchError
from tracebench.evidence.names import short_name
from tracebench.evidence.record import RunIdentity
from tracebench.store import dependencies, instants
from tracebench.store.instants import day_of
from tracebench.store.scratch import ScratchMap
from tracebench_mlflow.backends.cache import CachingBackend, stamp_of
from tracebench_mlflow.backends.interface import (
    HOLDER_RUN_NAME,
    Experiment,
    ListingBackend,
    Run,
    Trace,
    is_holder,
    lineage,
)
from tracebench_mlflow.evidence.registry import select_version
from tracebench_mlflow.groups import Group, TraceOwners
from tracebench_mlflow.locators import EVERYTHING, RegistryUri, parse_registry_uri
from tracebench_mlflow.run import MlflowRun, labels_in


def _trace_stamp(trace: Trace) -> int:
    return int(stamp_of(trace.id, trace.time, sorted(trace.metadata.items()), sorted(trace.tags.items())), 16)


class MlflowScope(Scope):
    """The MLflow runs that a fleet audit covers."""

    def __init__(self, backend: ListingBackend, handle: ScopeHandle, writes: bool, shown_uri: str) -> None:
        self.handle, self._backend, self._cache = handle, backend, CachingBackend(backend, writes)
        is_model = handle.locator.startswith("models:/")
        self._model = parse_registry_uri(handle.locator) if is_model else None
        if is_model and not self._model:
            raise BadInput(f"write {handle.locator} as models:/NAME, models:/NAME/3 or models:/NAME@ALIAS")
        subject = "every experiment" if handle.locator == EVERYTHING else handle.locator
        self.title = f"{subject} in {shown_uri}"

    def experiments(self) -> list[Experiment]:
        name = self.handle.locator
        visible = [each for each in self._backend.experiments() if not each.name.startswith(HOLDER_RUN_NAME)]
        if name == EVERYTHING or self._model:
            return visible
        return (
            [each for each in visible if each.name == name]
            or [each for each in visible if each.id == name]
            or [each for each in visible if fnmatchcase(each.name, name)]
        )

    def not_found(self) -> BadInput:
        name = self.handle.locator
        similar = get_close_matches(name, [each.name for each in self._backend.experiments()], 1)
        hint = f": did you mean {similar[0]}?" if similar else ""
        if re.fullmatch(r"[0-9a-f]{8,32}", name):
            hint = ": for one run, use audit-run"
        return BadInput(f"there is no experiment {self.title}{hint}")

    def runs(self, query: str | None) -> Iterator[ListedRun]:
        """List runs and trace groups. A `query` applies only to runs, so with one the groups are left out."""
        experiments, listed = [each.id for each in self.experiments()], ScratchMap()
        is_wanted = self._model_filter(self._model) if self._model else lambda run: True
        group_runs: dict[Group, Run] = {}
        for page in self._backend.pages(experiments, query):
            runs = []
            for run in page:
                listed.add(run.id)
                if not query and (group := Group.of_run(run)) and group not in group_runs:
                    group_runs[group] = run
                else:
                    runs.append(run)
            if self._model:
                full = runs if self._backend.lists_full_runs else map(self._full_run, runs)
                runs = [run for run in full if run.unreadable or is_wanted(run)]
            yield from self._list_runs(runs)
        for experiment in () if query else experiments:
            yield from self._trace_groups(experiment, group_runs, listed, is_wanted)

    def _trace_groups(
        self,
        experiment: str,
        group_runs: Mapping[Group, Run],
        listed: ScratchMap,
        is_wanted: Callable[[Run], bool],
    ) -> Iterator[ListedRun]:
        """List an experiment's trace groups, and the runs in other experiments that own some of its traces."""
        # A group's stamp combines those of its traces in any order. It is None if the group may still change.
        stamps: dict[Group, int | None] = {each: 0 for each in group_runs if each.experiment == experiment}
        owners, elsewhere = TraceOwners(self._backend, listed.get), []
        try:
            for trace in self._backend.all_traces.of_experiment(experiment):
                if (owner := owners.of(trace)) is None:
                    stamp = stamps.setdefault(group := Group.of(trace), 0)
                    if stamp is not None:
                        stamps[group] = stamp ^ _trace_stamp(trace) if trace.finished else None
                elif listed.add(owner):
                    elsewhere.append(owner)
            others = [run for run in map(self._backend.run, elsewhere) if run and is_wanted(run)]
        except TraceBenchError as error:
            stamps, others = dict.fromkeys(stamps), []
            unlisted = Group(experiment, day_of(instants.now()), "").as_run(None)
            name = f"the traces of experiment {experiment}"
            unlisted = replace(unlisted, id=f"traces-{experiment}", name=name, tags={}, unreadable=str(error))
            yield from self._list_runs([unlisted])
        yield from self._list_runs(others)
        for group, stamp in sorted(stamps.items()):
            run = group.as_run(group_runs.get(group))
            if is_wanted(replace(run, model_inputs=(group.model,))):
                yield self._list_group(group, run, None if stamp is None else stamp_of(run, stamp))

    def _entry(self, key: str, run: Run, open_run: Callable[[], TrackedRun], stamp: str | None) -> ListedRun:
        identity = RunIdentity("mlflow", run.id, run.name, self._backend.address)
        return ListedRun(key, identity, key, run.started, run.tags, open_run, stamp, run.deleted)

    def _list_group(self, group: Group, run: Run, stamp: str | None) -> ListedRun:
        return self._entry(group.id, run, partial(MlflowRun, self._cache, run), stamp)

    def with_attachments(self) -> Iterator[ListedRun]:
        for page in self._backend.pages([each.id for each in self.experiments()], None):
            for run in page:
                if run.unreadable and (labels_in(run.tags) or not run.tags):
                    yield self._entry(run.id, run, partial(self._open, run, True), None)
                elif labels_in(run.tags):  # A listing is enough to read a capsule, and saves a request.
                    yield self._entry(run.id, run, partial(MlflowRun, self._cache, run), None)

    def traces_about(self, subject: str) -> Iterator[tuple[str, int]]:
        for experiment in self.experiments():
            for trace in self._backend.all_traces.of_user(experiment.id, subject):
                yield trace.id, trace.time

    def fetch(self, keys: Sequence[str]) -> Iterator[ListedRun]:
        if run_ids := [key for key in keys if not key.startswith("traces-")]:
            yield from self._list_runs(self._backend.by_ids(run_ids))
        for group in filter(None, map(Group.parse, keys)):
            yield self._list_group(group, group.run(self._backend), None)

    def fact(self, name: str) -> str:
        return self._cache.fact(name)

    def _full_run(self, run: Run) -> Run:
        try:
            return self._backend.run(run.id) or run
        except TraceBenchError as error:
            return replace(run, unreadable=str(error))

    def _list_runs(self, page: list[Run]) -> Iterator[ListedRun]:
        page = [run for run in page if not is_holder(run)]
        traced = self._backend.all_traces.traced([run.id for run in page]) if page else set()
        for run in page:
            is_final = run.ended and not (run.unreadable or Group.of_run(run))
            stamp = stamp_of(run, run.id in traced) if is_final else None
            entry = self._entry(run.id, run, partial(self._open, run, run.id in traced), stamp)
            yield entry._replace(is_unlabelled=bool(run.unreadable and not run.tags))

    def _open(self, run: Run, is_traced: bool) -> TrackedRun:
        if run.unreadable:
            raise BadInput(run.unreadable)
        full = run if self._backend.lists_full_runs else self._backend.run(run.id)
        if full is None:
            raise NoSuchRun(f"run {run.id} was listed, and is no longer there")
        if not self._backend.lists_full_runs:
            dependencies.cannot_check("a model added to the inputs of a run that had ended")
        self._cache.untraced = set() if is_traced else {run.id}
        return MlflowRun(self._cache, full)

    def _model_filter(self, uri: RegistryUri) -> Callable[[Run], bool]:
        """Return a predicate for the runs that logged or name a version of the model, and their children.

        A run that names an alias matches, since the alias may once have meant any version.
        """
        registered = self._cache.registered(uri.name)
        versions = list(registered.versions.values()) if registered else []
        if registered and (uri.alias or uri.selector):
            versions = list(filter(None, [select_version(registered, uri)]))
        if registered is None or (not versions and (uri.alias or uri.selector)):
            raise BadInput(f"{self.handle.locator} is not in the registry of {self._backend.address}")
        source_runs, sources = {each.run_id for each in versions}, {each.source for each in versions} - {""}
        logged = {source.removeprefix("models:/") for source in sources}
        number = f"(?!/(?!{versions[0].number}\\b)\\d)" if uri.alias or uri.selector else ""
        naming = re.compile(rf"models:/+{re.escape(uri.name)}{number}(?:[/@,]|$)")

        def names_model(run: Run) -> bool:
            values = (*run.params.items(), *run.tags.items())
            return not logged.isdisjoint((*run.model_inputs, *run.model_outputs)) or any(
                naming.search(value)
                or value in sources
                or value in logged
                or (value.startswith("runs:/") and value[6:].lstrip("/")[:32] in source_runs)
                or (value == uri.name and "model" in short_name(name))
                for name, value in values
            )

        def is_wanted(run: Run) -> bool:
            try:
                return run.id in source_runs or any(map(names_model, lineage(run, self._cache.run)))
            except TraceBenchError:
                return True  # Its audit will say that its parent cannot be read.

        return is_wanted
