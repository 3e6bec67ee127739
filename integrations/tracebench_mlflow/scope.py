"""The runs and traces of some experiments, of a whole store, or behind a registered model."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial

from tracebench.adapter import ListedRun, Scope, ScopeHandle, TrackedRun
from tracebench.errors import BadInput, NoSuchRun, TraceBenchError
from tracebench.evidence.names import short_name
from tracebench.evidence.record import RunIdentity
from tracebench.store import dependencies, instants
from tracebench.store.instants import day_of
from tracebench.store.scratch import ScratchMap
from tracebench_mlflow.backends.cache import SharingBackend, stamp_of
from tracebench_mlflow.backends.interface import (
    HOLDER,
    Experiment,
    ListingBackend,
    Run,
    Trace,
    is_holder,
    lineage,
)
from tracebench_mlflow.evidence.registry import select_version
from tracebench_mlflow.groups import Group, Owners
from tracebench_mlflow.locators import EVERYTHING, RegistryUri, parse_registry_uri
from tracebench_mlflow.run import MlflowRun, labels_in


def _stamp(trace: Trace) -> int:
    return int(stamp_of(trace.id, trace.time, sorted(trace.metadata.items()), sorted(trace.tags.items())), 16)


class MlflowScope(Scope):
    """The MLflow runs that a fleet audit covers."""

    def __init__(self, backend: ListingBackend, handle: ScopeHandle, writes: bool, shown_uri: str) -> None:
        self.handle, self._backend, self._shared = handle, backend, SharingBackend(backend, writes)
        is_model = handle.locator.startswith("models:/")
        self._model = parse_registry_uri(handle.locator) if is_model else None
        if is_model and not self._model:
            raise BadInput(f"write {handle.locator} as models:/NAME, models:/NAME/3 or models:/NAME@ALIAS")
        what = "every experiment" if handle.locator == EVERYTHING else handle.locator
        self.title = f"{what} in {shown_uri}"

    def experiments(self) -> list[Experiment]:
        name = self.handle.locator
        every = [each for each in self._backend.experiments() if not each.name.startswith(HOLDER)]
        if name == EVERYTHING or self._model:
            return every
        return (
            [each for each in every if each.name == name]
            or [each for each in every if each.id == name]
            or [each for each in every if fnmatchcase(each.name, name)]
        )

    def not_found(self) -> BadInput:
        name = self.handle.locator
        hint = "".join(
            f": did you mean {each}?"
            for each in get_close_matches(name, [each.name for each in self._backend.experiments()], 1)
        )
        if re.fullmatch(r"[0-9a-f]{8,32}", name):
            hint = ": for one run, use audit-run"
        return BadInput(f"there is no experiment {self.title}{hint}")

    def runs(self, query: str | None) -> Iterator[ListedRun]:
        """A search's `query` is about runs, so it leaves out the traces that have none."""
        experiments, listed = [each.id for each in self.experiments()], ScratchMap()
        is_behind = self._behind(self._model) if self._model else lambda run: True
        made: dict[Group, Run] = {}
        for page in self._backend.pages(experiments, query):
            for run in page:
                listed.add(run.id)
                if not query and (group := Group.held_by(run)):
                    made.setdefault(group, run)
            page = [run for run in page if not (group := Group.held_by(run)) or made.get(group) is not run]
            if self._model:
                whole = page if self._backend.lists_whole_runs else map(self._whole, page)
                page = [run for run in whole if run.unreadable or is_behind(run)]
            yield from self._listed(page)
        for experiment in () if query else experiments:
            yield from self._traced_in(experiment, made, listed, is_behind)

    def _traced_in(
        self, experiment: str, made: Mapping[Group, Run], listed: ScratchMap, is_behind: Callable[[Run], bool]
    ) -> Iterator[ListedRun]:
        """The groups of an experiment's traces, and the runs in other experiments that have some of them."""
        stamps: dict[Group, int | None] = {each: 0 for each in made if each.experiment == experiment}
        owners, elsewhere = Owners(self._backend, listed.get), []
        try:
            for trace in self._backend.all_traces.of_experiment(experiment):
                if (owner := owners.of(trace)) is None:
                    stamp = stamps.setdefault(group := Group.of(trace), 0)
                    stamps[group] = None if stamp is None or not trace.finished else stamp ^ _stamp(trace)
                elif listed.add(owner):
                    elsewhere.append(owner)
            others = [run for run in map(self._backend.run, elsewhere) if run and is_behind(run)]
        except TraceBenchError as error:
            stamps, others = dict.fromkeys(stamps), []
            unlisted = Group(experiment, day_of(instants.now()), "").as_run(None)
            name = f"the traces of experiment {experiment}"
            yield from self._listed(
                [replace(unlisted, id=f"traces-{experiment}", name=name, tags={}, unreadable=str(error))]
            )
        yield from self._listed(others)
        for group, stamp in sorted(stamps.items()):
            run = group.as_run(made.get(group))
            if is_behind(replace(run, model_inputs=(group.model,))):
                yield self._as_listed(group, run, None if stamp is None else stamp_of(run, stamp))

    def _as_listed(self, group: Group, run: Run, stamp: str | None) -> ListedRun:
        identity = RunIdentity("mlflow", run.id, run.name, self._backend.address)
        opened = partial(MlflowRun, self._shared, run)
        return ListedRun(group.id, identity, group.id, run.started, run.tags, opened, stamp, run.deleted)

    def with_attachments(self) -> Iterator[ListedRun]:
        for page in self._backend.pages([each.id for each in self.experiments()], None):
            for run in (each for each in page if labels_in(each.tags) or (each.unreadable and not each.tags)):
                # A listing has all that a capsule's reader needs, so a server is not asked for each run.
                opened = (
                    partial(self._open, run, True)
                    if run.unreadable
                    else partial(MlflowRun, self._shared, run)
                )
                identity = RunIdentity("mlflow", run.id, run.name, self._backend.address)
                yield ListedRun(run.id, identity, run.id, run.started, run.tags, opened, deleted=run.deleted)

    def traces_about(self, subject: str) -> Iterator[tuple[str, int]]:
        for experiment in self.experiments():
            yield from (
                (each.id, each.time) for each in self._backend.all_traces.of_user(experiment.id, subject)
            )

    def fetch(self, keys: Sequence[str]) -> Iterator[ListedRun]:
        if run_ids := [key for key in keys if not key.startswith("traces-")]:
            yield from self._listed(self._backend.by_ids(run_ids))
        for group in filter(None, map(Group.parse, keys)):
            yield self._as_listed(group, group.run(self._backend), None)

    def fact(self, name: str) -> str:
        return self._shared.fact(name)

    def _whole(self, run: Run) -> Run:
        try:
            return self._backend.run(run.id) or run
        except TraceBenchError as error:
            return replace(run, unreadable=str(error))

    def _listed(self, page: list[Run]) -> Iterator[ListedRun]:
        page = [run for run in page if not is_holder(run)]
        traced = self._backend.all_traces.traced([run.id for run in page]) if page else set()
        for run in page:
            is_stamped = not (run.unreadable or Group.held_by(run))
            yield ListedRun(
                run.id,
                RunIdentity("mlflow", run.id, run.name, self._backend.address),
                run.id,
                run.started,
                run.tags,
                partial(self._open, run, run.id in traced),
                stamp_of(run, run.id in traced) if is_stamped and run.ended else None,
                run.deleted,
                bool(run.unreadable and not run.tags),
            )

    def _open(self, run: Run, is_traced: bool) -> TrackedRun:
        if run.unreadable:
            raise BadInput(run.unreadable)
        whole = run if self._backend.lists_whole_runs else self._backend.run(run.id)
        if whole is None:
            raise NoSuchRun(f"run {run.id} was listed, and is no longer there")
        if not self._backend.lists_whole_runs:
            dependencies.cannot_check("a model added to the inputs of a run that had ended")
        self._shared.untraced = set() if is_traced else {run.id}
        return MlflowRun(self._shared, whole)

    def _behind(self, uri: RegistryUri) -> Callable[[Run], bool]:
        """Return a test for runs that made or name a version of the model, and their children.

        A run that names an alias matches, since the alias may once have meant any version.
        """
        registered = self._shared.registered(uri.name)
        versions = list(registered.versions.values()) if registered else []
        if registered and (uri.alias or uri.selector):
            versions = list(filter(None, [select_version(registered, uri)]))
        if registered is None or (not versions and (uri.alias or uri.selector)):
            raise BadInput(f"{self.handle.locator} is not in the registry of {self._backend.address}")
        makers, sources = {each.run_id for each in versions}, {each.source for each in versions} - {""}
        logged = {source.removeprefix("models:/") for source in sources}
        number = f"(?!/(?!{versions[0].number}\\b)\\d)" if uri.alias or uri.selector else ""
        naming = re.compile(rf"models:/+{re.escape(uri.name)}{number}(?:[/@,]|$)")

        def names_it(run: Run) -> bool:
            values = (*run.params.items(), *run.tags.items())
            return not logged.isdisjoint((*run.model_inputs, *run.model_outputs)) or any(
                naming.search(value)
                or value in sources
                or value in logged
                or (value.startswith("runs:/") and value[6:].lstrip("/")[:32] in makers)
                or (value == uri.name and "model" in short_name(name))
                for name, value in values
            )

        def is_behind(run: Run) -> bool:
            try:
                return run.id in makers or any(map(names_it, lineage(run, self._shared.run)))
            except TraceBenchError:
                return True  # Its audit will say that its parent cannot be read.

        return is_behind
