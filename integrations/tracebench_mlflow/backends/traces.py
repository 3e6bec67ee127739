"""Traces in a database or on a server, a page at a time."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from inspect import signature
from itertools import chain, islice
from typing import Any

from mlflow.exceptions import MlflowException

from tracebench.errors import Unreachable
from tracebench.store.scratch import ScratchMap
from tracebench_mlflow.backends import sql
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
from tracebench_mlflow.backends.repository import asking

TRACES_PER_PAGE = 500
_EXPERIMENTS_PER_SEARCH = 500
_LOCATION = "mlflow.trace.spansLocation"


class StoreTraces(Traces):
    """Traces, through the methods that every MLflow store has."""

    _spans_at_once = 50  # Their ids go in the request's line, which gunicorn limits to 4,094 bytes.

    def __init__(self, store: Any, address: str, runs: ListingBackend) -> None:
        self._store, self._address, self._runs = store, address, runs
        self._links: dict[str, ScratchMap] = {}

    def _search(self, experiments: Sequence[str], query: str | None, per_page: int) -> Iterator[Trace]:
        is_new = "locations" in signature(self._store.search_traces).parameters
        for at in range(0, len(experiments), _EXPERIMENTS_PER_SEARCH):
            where = {
                "locations" if is_new else "experiment_ids": experiments[at : at + _EXPERIMENTS_PER_SEARCH]
            }
            token, seen = None, ScratchMap()
            while True:
                with asking(self._address):
                    infos, token = self._store.search_traces(
                        **where, filter_string=query, max_results=per_page, page_token=token
                    )
                # A trace that arrives meanwhile pushes the end of one page onto the next.
                yield from (_trace(each) for each in infos if seen.add(each.trace_id))
                if not token:
                    break

    def _everywhere(self, query: str | None, per_page: int) -> Iterator[Trace]:
        """A trace may be in another experiment than the run or the model that it names."""
        return self._search([each.id for each in self._runs.experiments()], query, per_page)

    @cached_property
    def _has_any(self) -> bool:
        return any(self._everywhere(None, 1))

    def one(self, trace_id: str) -> Trace | None:
        with asking(self._address):
            try:
                return _trace(self._store.get_trace_info(trace_id))
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        return None

    def of_run(self, run_id: str) -> Iterator[Trace]:
        return self._everywhere(f"attribute.run_id = '{run_id}'", TRACES_PER_PAGE)

    def of_model(self, model_id: str, most: int) -> list[Trace]:
        query = f"request_metadata.`{MODEL_ID}` = '{model_id}'"
        return list(islice(self._everywhere(query, TRACES_PER_PAGE), most)) if self._has_any else []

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
        """A server shows a link only from its run's side, so each run of the experiment is asked."""
        for run in chain.from_iterable(self._runs.pages([experiment], None)):
            if GROUP_TAG not in run.tags:
                found = self._search([experiment], f"attribute.run_id = '{run.id}'", TRACES_PER_PAGE)
                yield from ((each.id, run.id) for each in found)

    def with_spans(self, traces: Iterable[Trace]) -> Iterator[Trace]:
        waiting = iter(traces)
        while page := list(islice(waiting, self._spans_at_once)):
            held = [each for each in page if each.tags.get(_LOCATION) in ("TRACKING_STORE", "ARCHIVE_REPO")]
            ids = {each.id for each in held}
            try:
                with asking(self._address):
                    spans, failure = self._spans(held) if held else {}, None
            except Unreachable as error:
                spans, failure = {}, str(error)
            for each in page:
                yield (
                    each._replace(spans=spans.get(each.id, []), unreadable=failure)
                    if each.id in ids
                    else each
                )

    def _spans(self, traces: list[Trace]) -> dict[str, list[RawSpan]]:
        found = self._store.batch_get_traces([each.id for each in traces])
        return {each.info.trace_id: [span.to_dict() for span in each.data.spans] for each in found}


class DatabaseTraces(StoreTraces):
    """Traces in a database. The store's own search pages by offset, so its time grows with their number squared."""

    _spans_at_once = 200

    def of_experiment(self, experiment: str, during: range | None = None) -> Iterator[Trace]:
        after = None
        while True:
            with asking(self._address):
                page = sql.traces(self._store, experiment, during, after, TRACES_PER_PAGE)
            yield from page
            if len(page) < TRACES_PER_PAGE:
                return
            after = page[-1]

    def _traced(self, run_ids: Sequence[str]) -> set[str]:
        with asking(self._address):
            return sql.traced(self._store, run_ids)

    def _linked(self, experiment: str) -> Iterator[tuple[str, str]]:
        with asking(self._address):
            yield from sql.links(self._store, experiment)

    def _spans(self, traces: list[Trace]) -> dict[str, list[RawSpan]]:
        archived = [each for each in traces if each.tags[_LOCATION] == "ARCHIVE_REPO"]
        found = super()._spans(archived) if archived else {}
        for trace_id, content in sql.spans(self._store, [each.id for each in traces if each.id not in found]):
            found.setdefault(trace_id, []).extend([json.loads(content)] if content else [])
        return found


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
