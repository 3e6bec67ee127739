"""Search a store for the runs and traces that used the models which one run logged."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import chain, islice

from tracebench.errors import TraceBenchError
from tracebench.evidence.record import User, Users
from tracebench_mlflow.backends.interface import HOLDER_RUN_NAME, ListingBackend, Run
from tracebench_mlflow.evidence.registry import select_version
from tracebench_mlflow.groups import Group, TraceOwners
from tracebench_mlflow.locators import LOGGED_MODEL_ID, parse_registry_uri

_MAX_RUNS = 100_000
_MAX_RUN_REQUESTS = 500
"""A server's search leaves out a run's input models, so each run costs a request."""
_MAX_TRACES = 10_000
_REGISTRY_URI = re.compile(r"models:/[^\s,]+")
_ALWAYS_UNSEEN = "jobs that log no run or trace, or that name the model by an alias which has since moved"


class UserSearch:
    """A search for the users of the models that the run `producer` logged."""

    def __init__(self, backend: ListingBackend, producer: Run) -> None:
        self._backend, self._producer, self._models = backend, producer, set(producer.model_outputs)
        self._registered = cache(backend.registered)
        self._unseen = [_ALWAYS_UNSEEN]

    def users(self) -> Users:
        users: dict[str, User] = {}
        try:
            for user in chain(self._runs(), self._traces()):
                users[user.locator] = user
        except TraceBenchError as error:
            self._unseen.append(f"records that could not be read ({error})")
        return Users(list(users.values()), "; ".join(self._unseen))

    def _runs(self) -> Iterator[User]:
        backend = self._backend
        experiments = [each.id for each in backend.experiments() if not each.name.startswith(HOLDER_RUN_NAME)]
        runs, requests = chain.from_iterable(backend.pages(experiments, None)), 0
        for run in (each for each in islice(runs, _MAX_RUNS) if each.id != self._producer.id):
            is_user = self._uses_model(run)
            may_have_input = self._models and run.started >= self._producer.started
            if may_have_input and not (is_user or backend.lists_full_runs):
                requests += 1
                is_user = requests <= _MAX_RUN_REQUESTS and self._uses_model(backend.run(run.id) or run)
            if is_user:
                yield User(run.id, run.name)
        if requests > _MAX_RUN_REQUESTS:
            self._unseen.append(f"the input models of {requests - _MAX_RUN_REQUESTS:,} runs")
        if next(runs, None):
            self._unseen.append(f"runs past the first {_MAX_RUNS:,}")

    def _uses_model(self, run: Run) -> bool:
        named = (*run.params.values(), *run.tags.values())
        return not self._models.isdisjoint(run.model_inputs) or any(map(self._names_model, named))

    def _names_model(self, value: str) -> bool:
        return (
            not self._models.isdisjoint(LOGGED_MODEL_ID.findall(value))
            or value.startswith((f"runs:/{self._producer.id}", self._producer.artifact_uri))
            or any(map(self._is_model_version, _REGISTRY_URI.findall(value)))
        )

    def _is_model_version(self, text: str) -> bool:
        uri = parse_registry_uri(text)
        registered = uri and not LOGGED_MODEL_ID.fullmatch(uri.name) and self._registered(uri.name)
        version = select_version(registered, uri) if uri and registered else None
        return version is not None and (
            version.run_id == self._producer.id or version.source.removeprefix("models:/") in self._models
        )

    def _traces(self) -> Iterator[User]:
        owners, counts = TraceOwners(self._backend), Counter[str | Group]()
        for model in sorted(self._models):
            traces = self._backend.all_traces.of_model(model, _MAX_TRACES)
            counts.update(owners.of(each) or Group.of(each) for each in traces)
            if len(traces) == _MAX_TRACES:
                self._unseen.append(f"traces before the last {_MAX_TRACES:,}")
        for owner, count in counts.items():
            if isinstance(owner, Group):
                yield User(owner.id, owner.name, count)
            elif run := self._backend.run(owner):
                yield User(run.id, run.name, count)
