"""Searches a store for the runs and traces that used the models which one run made."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import chain, islice

from tracebench.errors import TraceBenchError
from tracebench.evidence.record import User, Users
from tracebench_mlflow.backends.interface import HOLDER, ListingBackend, Run
from tracebench_mlflow.evidence.registry import select_version
from tracebench_mlflow.groups import Group, Owners
from tracebench_mlflow.locators import LOGGED_MODEL_ID, parse_registry_uri

_MOST_RUNS = 100_000
_MOST_ASKED = 500
"""A server's search leaves out a run's input models, so each run costs a request."""
_MOST_TRACES = 10_000
_REGISTRY_URI = re.compile(r"models:/[^\s,]+")
_ALWAYS_UNSEEN = "jobs that log no run or trace, or that name the model by an alias which has since moved"


class UserSearch:
    """One search, for one run's models."""

    def __init__(self, backend: ListingBackend, maker: Run) -> None:
        self._backend, self._maker, self._models = backend, maker, set(maker.model_outputs)
        self._registered = cache(backend.registered)
        self._unseen = [_ALWAYS_UNSEEN]

    def users(self) -> Users:
        found: dict[str, User] = {}
        try:
            for user in chain(self._runs(), self._traces()):
                found[user.locator] = user
        except TraceBenchError as error:
            self._unseen.append(f"what could not be read ({error})")
        return Users(list(found.values()), "; ".join(self._unseen))

    def _runs(self) -> Iterator[User]:
        backend = self._backend
        experiments = [each.id for each in backend.experiments() if not each.name.startswith(HOLDER)]
        runs, asked = chain.from_iterable(backend.pages(experiments, None)), 0
        for run in (each for each in islice(runs, _MOST_RUNS) if each.id != self._maker.id):
            is_user = self._is_used_by(run)
            if (
                not (is_user or backend.lists_whole_runs)
                and self._models
                and run.started >= self._maker.started
            ):
                asked += 1
                is_user = asked <= _MOST_ASKED and self._is_used_by(backend.run(run.id) or run)
            if is_user:
                yield User(run.id, run.name)
        if asked > _MOST_ASKED:
            self._unseen.append(f"the input models of {asked - _MOST_ASKED:,} runs")
        if next(runs, None):
            self._unseen.append(f"runs past the first {_MOST_RUNS:,}")

    def _is_used_by(self, run: Run) -> bool:
        named = (*run.params.values(), *run.tags.values())
        return not self._models.isdisjoint(run.model_inputs) or any(map(self._names_it, named))

    def _names_it(self, value: str) -> bool:
        return (
            not self._models.isdisjoint(LOGGED_MODEL_ID.findall(value))
            or value.startswith((f"runs:/{self._maker.id}", self._maker.artifact_uri))
            or any(map(self._is_its_version, _REGISTRY_URI.findall(value)))
        )

    def _is_its_version(self, text: str) -> bool:
        uri = parse_registry_uri(text)
        registered = uri and not LOGGED_MODEL_ID.fullmatch(uri.name) and self._registered(uri.name)
        version = select_version(registered, uri) if uri and registered else None
        return version is not None and (
            version.run_id == self._maker.id or version.source.removeprefix("models:/") in self._models
        )

    def _traces(self) -> Iterator[User]:
        owners, counts = Owners(self._backend), Counter[str | Group]()
        for model in sorted(self._models):
            traces = self._backend.all_traces.of_model(model, _MOST_TRACES)
            counts.update(owners.of(each) or Group.of(each) for each in traces)
            if len(traces) == _MOST_TRACES:
                self._unseen.append(f"traces before the last {_MOST_TRACES:,}")
        for owner, count in counts.items():
            if isinstance(owner, Group):
                yield User(owner.id, owner.name, count)
            elif run := self._backend.run(owner):
                yield User(run.id, run.name, count)
