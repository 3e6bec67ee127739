"""Read the traces in a database or on a server, a page at a time."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from inspect import signature
from itertools import chain, islice
from typing import Any

from tracebench.errors import Unreachable
from tracebench.store.scratch import ScratchMap
from tracebench_mlflow.backends import sql
from tracebench_mlflow.backends.errors import mlflow_request, none_if_absent
from tracebench_mlflow.backends.interface import (
    GROUP_TAG,
    MODEL_ID,
    USER,
    ListingBackend,
    RawSpan,
    Trace,
    Traces,
    from_millis,
)

TRACES_PER_PAGE = 500
_EXPERIMENTS_PER_SEARCH = 500
_LOCATION = "mlflow.trace.spansLocation"
_IN_STORE = ("TRACKING_STORE", "ARCHIVE_REPO")


def experiment_chunks(ids: Sequence[str]) -> list[list[str]]:
    return [
        list(ids[at : at + _EXPERIMENTS_PER_SEARCH]) for at in range(0, len(ids), _EXPERIMENTS_PER_SEARCH)
    ]


class StoreTraces(Traces):
    """Traces, through the methods that every MLflow store has."""

    _traces_per_span_request = 50  # The ids go in the URL, which gunicorn limits to 4,094 bytes.

    def __init__(self, store: Any, address: str, runs: ListingBackend) -> None:
        self._store, self._address, self._runs = store, address, runs
        self._links: dict[str, ScratchMap] = {}

    def _search(self, experiments: Sequence[str], query: str | None, per_page: int) -> Iterator[Trace]:
        takes_locations = "locations" in signature(self._store.search_traces).parameters
        for chunk in experiment_chunks(experiments):
            where = {"locations" if takes_locations else "experiment_ids": chunk}
            token, seen = None, ScratchMap()
            while True:
                with mlflow_request(self._address):
                    infos, token = self._store.search_traces(
                        **where, filter_string=query, max_results=per_page, page_token=token
                    )
                # A trace that arrives meanwhile pushes the end of one page onto the next.
                yield from (_trace(each) for each in infos if seen.add(each.trace_id))
                if not token:
                    break

    def _search_all(self, query: str | None, per_page: int) -> Iterator[Trace]:
        """Search every experiment, since a trace need not be in that of its run or model."""
        return self._search([each.id for each in self._runs.experiments()], query, per_page)

    @cached_property
    def _has_any(self) -> bool:
        return any(self._search_all(None, 1))

    def one(self, trace_id: str) -> Trace | None:
        return none_if_absent(self._address, lambda: _trace(self._store.get_trace_info(trace_id)))

    def of_run(self, run_id: str) -> Iterator[Trace]:
        return self._search_all(f"attribute.run_id = '{run_id}'", TRACES_PER_PAGE)

    def of_model(self, model_id: str, limit: int) -> list[Trace]:
        query = f"request_metadata.`{MODEL_ID}` = '{model_id}'"
        return list(islice(self._search_all(query, TRACES_PER_PAGE), limit)) if self._has_any else []

    def of_experiment(self, experiment: str, during: range | None = None) -> Iterator[Trace]:
        query = during and (
            f"attributes.timestamp_ms >= {during.start // 1000} AND attributes.timestamp_ms < {during.stop // 1000}"
        )
        return self._search([experiment], query or None, TRACES_PER_PAGE)

    def of_user(self, experiment: str, user: str) -> Iterator[Trace]:
        if not re.fullmatch(r"[\w@.+-]+", user):  # MLflow's search language cannot quote every text.
            return super().of_user(experiment, user)
        return self._search([experiment], f"request_metadata.`{USER}` = '{user}'", TRACES_PER_PAGE)

    def traced(self, run_ids: Sequence[str]) -> set[str]:
        with suppress(Unreachable):  # Each run then asks for its own traces, and reports the error.
            return self._traced(run_ids)
        return set(run_ids)

    def _traced(self, run_ids: Sequence[str]) -> set[str]:
        return set(run_ids) if self._has_any else set()

    def linked_run(self, trace: Trace) -> str | None:
        if (links := self._links.get(trace.experiment)) is None:
            links = ScratchMap()
            for trace_id, run_id in self._linked(trace.experiment):
                links.add(trace_id, run_id)
            self._links = {trace.experiment: links}
        return links.get(trace.id)  # type: ignore[no-any-return]

    def _linked(self, experiment: str) -> Iterator[tuple[str, str]]:
        """Yield (trace, run) pairs. A server can search links only by run, so this costs a search for each."""
        for run in chain.from_iterable(self._runs.pages([experiment], None)):
            if GROUP_TAG not in run.tags:
                found = self._search([experiment], f"attribute.run_id = '{run.id}'", TRACES_PER_PAGE)
                yield from ((each.id, run.id) for each in found)

    def with_spans(self, traces: Iterable[Trace]) -> Iterator[Trace]:
        pending = iter(traces)
        while page := list(islice(pending, self._traces_per_span_request)):
            stored = {each.id: each for each in page if each.tags.get(_LOCATION) in _IN_STORE}
            try:
                with mlflow_request(self._address):
                    spans, failure = self._spans(list(stored.values())) if stored else {}, None
            except Unreachable as error:
                spans, failure = {}, str(error)
            for each in page:
                if each.id in stored:
                    yield each._replace(spans=spans.get(each.id, []), unreadable=failure)
                else:
                    yield each

    def _spans(self, traces: list[Trace]) -> dict[str, list[RawSpan]]:
        found = self._store.batch_get_traces([each.id for each in traces])
        return {each.info.trace_id: [span.to_dict() for span in each.data.spans] for each in found}


class DatabaseTraces(StoreTraces):
    """Traces in a database, read with SQL. MLflow's search pages by offset, which takes quadratic time."""

    _traces_per_span_request = 200

    def of_experiment(self, experiment: str, during: range | None = None) -> Iterator[Trace]:
        after = None
        while True:
            with mlflow_request(self._address):
                page = sql.traces(self._store, experiment, during, after, TRACES_PER_PAGE)
            yield from page
            if len(page) < TRACES_PER_PAGE:
                return
            after = page[-1]

    def _traced(self, run_ids: Sequence[str]) -> set[str]:
        with mlflow_request(self._address):
            return sql.traced(self._store, run_ids)

    def _linked(self, experiment: str) -> Iterator[tuple[str, str]]:
        with mlflow_request(self._address):
            yield from sql.links(self._store, experiment)

    def _spans(self, traces: list[Trace]) -> dict[str, list[RawSpan]]:
        archived = [each for each in traces if each.tags[_LOCATION] == "ARCHIVE_REPO"]
        spans = super()._spans(archived) if archived else {}
        for trace_id, content in sql.spans(self._store, [each.id for each in traces if each.id not in spans]):
            if content:
                spans.setdefault(trace_id, []).append(json.loads(content))
        return spans


def _trace(info: Any) -> Trace:
    if hasattr(info, "to_v3"):  # The stores of MLflow 3.1 give the older form.
        info = info.to_v3()
    return Trace(
        id=info.trace_id,
        experiment=str(info.experiment_id),
        time=from_millis(info.request_time),
        finished=not str(info.state).endswith("IN_PROGRESS"),
        metadata=info.trace_metadata,
        tags=info.tags,
    )
