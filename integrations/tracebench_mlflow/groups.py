"""Group the traces that have no run by experiment, day and model, so that each group can be audited as a run.

A group's capsules need a place that outlives its traces, so its first seal makes a run for it in their experiment.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import date
from functools import lru_cache
from typing import NamedTuple, Self

from tracebench.store import instants
from tracebench.store.instants import day_of
from tracebench_mlflow.backends.interface import GROUP_TAG, MODEL_ID, SOURCE_RUN, Backend, Run, Trace
from tracebench_mlflow.locators import GROUP_ID, LOGGED_MODEL_ID

_NOTE = "Holds the TraceBench capsules of traces that belong to no run. Do not delete it."
_BACKDATED = 50 * 365 * instants.DAY
"""A group's run is backdated, so that a job which takes the experiment's latest run never gets it."""


class Group(NamedTuple):
    """The traces of one experiment, day (UTC) and logged model. `model` is empty for those that name none."""

    experiment: str
    day: date
    model: str

    @classmethod
    def of(cls, trace: Trace) -> Self:
        model = trace.metadata.get(MODEL_ID) or ""
        return cls(trace.experiment, day_of(trace.time), model if LOGGED_MODEL_ID.fullmatch(model) else "")

    @classmethod
    def parse(cls, text: str) -> Self | None:
        try:
            match = re.fullmatch(GROUP_ID, text)
            return cls(match[1], date.fromisoformat(match[2]), match[3] or "") if match else None
        except ValueError:
            return None

    @classmethod
    def of_run(cls, run: Run) -> Self | None:
        group = cls.parse(run.tags.get(GROUP_TAG, ""))
        return group if group and group.experiment == run.experiment else None

    @property
    def id(self) -> str:
        return "-".join(filter(None, ("traces", self.experiment, f"{self.day:%Y%m%d}", self.model)))

    @property
    def name(self) -> str:
        return f"traces of {self.day}" + (f", model {self.model[:10]}" if self.model else "")

    @property
    def during(self) -> range:
        return range(start := instants.from_date(self.day), start + instants.DAY)

    def as_run(self, stored: Run | None) -> Run:
        """Date the group's `stored` run to its day. If there is none, return a placeholder with no artifact URI."""
        run = stored or Run(
            self.id, self.experiment, self.name, 0, 0, False, "", {}, {GROUP_TAG: self.id}, (), (), ()
        )
        return replace(run, started=self.during.start, ended=self.during.stop)

    def run(self, backend: Backend) -> Run:
        return self.as_run(next(iter(backend.runs_with_tag(self.experiment, GROUP_TAG, self.id)), None))

    def make_run(self, backend: Backend) -> Run:
        """Create the group's run. If two machines do so at once, both use the older."""
        if not self.run(backend).artifact_uri:
            tags = {GROUP_TAG: self.id, "mlflow.note.content": _NOTE}
            backend.create_run(self.experiment, self.name, tags, instants.now() - _BACKDATED)
        return self.run(backend)

    def traces(self, backend: Backend) -> Iterator[Trace]:
        owners = TraceOwners(backend)
        for trace in backend.all_traces.of_experiment(self.experiment, self.during):
            if Group.of(trace) == self and owners.of(trace) is None:
                yield trace


class TraceOwners:
    """A lookup of the run that owns a trace. A trace whose run was garbage-collected has none."""

    def __init__(self, backend: Backend, is_listed: Callable[[str], object] = lambda run: False) -> None:
        """`is_listed` says whether a run is already known to exist, which saves a request."""
        self._traces = backend.all_traces
        self._run_exists = lru_cache(4096)(lambda run: bool(is_listed(run) or backend.run(run)))

    def of(self, trace: Trace) -> str | None:
        source = trace.metadata.get(SOURCE_RUN)
        return source if source and self._run_exists(source) else self._traces.linked_run(trace)
