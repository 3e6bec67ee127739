"""Gather the evidence of one run from everywhere that MLflow keeps it."""

import json
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from tracebench.discovery import tables
from tracebench.discovery.batch_ids import with_batch_checked
from tracebench.discovery.logged_files import MAX_FILES, files_by_base_name, read_files, written_at
from tracebench.discovery.params import Field, read_fields
from tracebench.discovery.table_search import Candidate, TableSearch
from tracebench.discovery.timeline import DecisionTime, with_versions_in_force
from tracebench.errors import TraceBenchError
from tracebench.evidence.findings import Findings, mark_deleted
from tracebench.evidence.names import Kind, Names, matches_path
from tracebench.evidence.record import PAYLOADS, Component, Decision, Evidence, RunEvidence, Signal, State
from tracebench.store import instants
from tracebench.store.objects import Objects
from tracebench.store.scratch import ScratchMap
from tracebench.text.safe_text import counted
from tracebench_mlflow.backends.interface import SOURCE_RUN, Backend, Run, Trace, lineage
from tracebench_mlflow.evidence.activity import activity_of
from tracebench_mlflow.evidence.models import demote_external_model, read_model, single_part
from tracebench_mlflow.evidence.registry import UriResolver, select_version
from tracebench_mlflow.evidence.traces import TraceReader, spans_of
from tracebench_mlflow.groups import Group
from tracebench_mlflow.locators import parse_registry_uri

OWN_FOLDER = "tracebench"
_CUT_AT: dict[Kind, tuple[int, ...]] = {"params": (6000,), "tags": (5000, 8000)}
"""The lengths at which MLflow truncates a value."""
_OLD_CUT_AT = (250, 500)  # Older autologging cut there, and ended the value with dots.
_IN_FILES = (Component.MODEL, Component.PROMPT, Component.CONFIG, Component.INDEX, Component.RUNTIME)
_TABLES_TAG = "mlflow.loggedArtifacts"
_TABULAR_LIBRARIES = ("sklearn.", "xgboost.", "lightgbm.")


class RunReader:
    """A reader that collects one run's evidence from its params, tags, artifacts, models and traces."""

    def __init__(
        self,
        backend: Backend,
        run: Run,
        names: Names,
        model_uri: str | None,
        seen: Findings | None = None,
        pins: Mapping[str, Findings] | None = None,
        trace: str | None = None,
    ) -> None:
        """`seen` and `pins` come from the hooks inside a job. With a `trace`, only that decision is read."""
        self._backend, self._run, self._names = backend, run, names
        self._trace, self._group = trace, Group.of_run(run)
        self._resolver = UriResolver(backend, run, pins or {})
        self._found = seen or Findings()
        self._files: Objects | None = None
        self._sizes: dict[str, int] = {}
        self._is_listing_cut = self._has_model_folder = False
        self._model_uri = model_uri
        self._end = (run.ended or instants.now()) + 1000  # MLflow rounds it down to a millisecond.
        self._last_decision = 0
        self._mark_if_deleted = partial(mark_deleted, deleted_run="run" if run.deleted else None)
        self._unreadable_tags: set[str] = set()
        self._evidence = RunEvidence(run.started, {}, (), deleted=run.deleted)

    def read(self) -> RunEvidence:
        run, evidence = self._run, self._evidence
        if run.deleted:
            evidence.notes.append(
                "the run is deleted: `mlflow gc` may remove it and its artifacts on any day"
            )
        if run.ended is None:
            evidence.notes.append("the run has no end time: it is still running, or was killed")
        self._list_files()
        self._read_models()
        self._read_values_and_files()
        if prompts := self._resolver.linked_prompts(run.tags, "the run"):
            dated = map(self._with_period, prompts)
            self._found.default(Component.PROMPT, *map(self._mark_if_deleted, dated))
        self._read_datasets()
        if run.tags.get("estimator_class", "").startswith(_TABULAR_LIBRARIES):
            self._found.signals.add(Signal.TABULAR_MODEL)
        evidence.needs = self._found.needs()
        evidence.signals = set(self._found.signals)
        matches = filter(None, map(self._names.artifact, self._sizes))
        has_weights = self._has_model_folder or any(each.component is Component.MODEL for each in matches)
        evidence.activity = activity_of(run, self._sizes, has_weights)
        # Batch ids are checked against the number of decisions, so then all of them are read.
        read_all = Component.BATCH in evidence.needs
        found = with_batch_checked(evidence.needs, self._decisions(read_all))
        evidence.decisions = (each for each in found if not self._trace or each.origin in (self._trace, None))
        return evidence

    def _with_period(self, prompt: Evidence) -> Evidence:
        """Date a linked prompt. A run links all that it loads, but a trace cannot use one created or loaded after it."""
        for seen in self._found.hints.get(Component.PROMPT, ()):
            if seen == prompt and seen.period:
                return replace(prompt, period=range(seen.period.start, instants.NEVER))
        if uri := parse_registry_uri(prompt.target or ""):
            with suppress(TraceBenchError):
                registered = self._backend.registered(uri.name)
                if registered and (version := select_version(registered, uri)):
                    start = version.created - max(1000, self._resolver.skew)
                    return replace(prompt, period=range(start, instants.NEVER))
        return prompt

    def _list_files(self) -> None:
        if self._group:
            return
        in_files = (*_IN_FILES, *self._names.declared.get("artifacts", {}).values())
        try:
            files = self._backend.files(self._run.artifact_uri)
            listing = (each for each in files.walk() if not each[0].startswith(f"{OWN_FOLDER}/"))
            self._sizes, self._files = dict(islice(listing, MAX_FILES)), files
        except TraceBenchError as error:
            self._evidence.add_blind_spot((*in_files, *PAYLOADS), f"cannot list the run's artifacts: {error}")
        self._is_listing_cut = len(self._sizes) == MAX_FILES
        if self._is_listing_cut:
            self._evidence.add_blind_spot(in_files, f"only the first {MAX_FILES:,} artifacts were listed")

    def _json_tag_values(self, tag: str, key: str, kind: str | None = None) -> list[str]:
        try:
            entries = json.loads(self._run.tags.get(tag, "[]"))
            return [str(entry[key]) for entry in entries if kind is None or entry["type"] == kind]
        except (ValueError, TypeError, KeyError):
            self._unreadable_tags.add(tag)
            self._evidence.notes.append(f"the tag {tag} is cut short or malformed")
            return []

    def _read_models(self) -> None:
        if self._model_uri:  # The user asked about this version, not about all that its run logged.
            requested = self._resolver.uri(Component.MODEL, self._model_uri, "the registry")
            self._found.absorb(requested)
            self._evidence.asked_model = requested.needed[Component.MODEL][0]
        else:
            outputs = self._run.model_outputs
            inputs = [each for each in self._run.model_inputs if each not in outputs]
            for model_id in dict.fromkeys([*inputs, *outputs]):
                role = "logged" if model_id in outputs else "input"
                found = self._resolver.logged_model(model_id, f"{role} model {model_id[:10]}")
                if role == "input":  # Other runs share an input model, so a fleet groups them by it.
                    found.name_target(f"models:/{model_id}")
                self._found.absorb(demote_external_model(found))
        present = [posixpath.dirname(key) for key in self._sizes if posixpath.basename(key) == "MLmodel"]
        folders: list[str] = []
        for folder in sorted({*present, *self._json_tag_values("mlflow.log-model.history", "artifact_path")}):
            if not any(matches_path(folder, outer) for outer in folders):  # MLflow keeps a copy in metadata/.
                folders.append(folder)
        self._has_model_folder = bool(folders)
        for folder in folders:
            if not self._model_uri:
                self._found.absorb(self._model_in_run(folder), self._mark_if_deleted)
            self._sizes = {key: size for key, size in self._sizes.items() if not matches_path(key, folder)}

    def _model_in_run(self, folder: str) -> Findings:
        source = f"logged model {folder}"
        if self._files is None:
            why = self._evidence.blind_spots[Component.MODEL].source
            return single_part(State.UNKNOWN, f"{source}: {why}")
        try:
            return read_model(self._files.below(folder), source)
        except TraceBenchError as error:
            return single_part(State.LOST, f"{source}: {error}")

    def _parent(self, run_id: str) -> Run | None:
        try:
            run = self._backend.run(run_id)
        except TraceBenchError as error:
            inherited = (each for each in Component if each not in PAYLOADS)
            self._evidence.add_blind_spot(inherited, f"cannot read its parent run: {error}")
            return None
        if run is None:
            self._evidence.notes.append(f"its parent run {run_id} is gone")
        return run

    def _fields(self) -> Iterable[Field]:
        fields: dict[tuple[Kind, str], Field] = {}
        for run in lineage(self._run, self._parent):
            owner = "run" if run is self._run else f"parent run {run.id[:8]}"
            for kind, cut_at in _CUT_AT.items():
                for name, value in getattr(run, kind).items():
                    source = f"{kind[:-1]} {name}" + ("" if run is self._run else f" of {owner}")
                    state = State.PRESERVED if kind == "params" else State.STORED
                    cut = len(value) in cut_at or (len(value) in _OLD_CUT_AT and value.endswith("..."))
                    field = Field(kind, name, value, source, state, cut, owner if run.deleted else None)
                    if not name.startswith(f"{OWN_FOLDER}."):
                        fields.setdefault((kind, name), field)
        return fields.values()

    def _read_values_and_files(self) -> None:
        named_files = {}
        if self._files:
            in_files = Findings()
            table_paths = set(self._table_paths())
            others = {key: size for key, size in self._sizes.items() if key not in table_paths}
            read_files(self._files, others, self._names, in_files, self._end)
            self._found.absorb(in_files, self._mark_if_deleted)
            named_files = files_by_base_name(self._files, self._sizes, self._end)
        read_fields(self._fields(), self._names, self._resolver.resolve, named_files, self._found)
        if image := self._run.tags.get("mlflow.docker.image.id"):
            pinned = Evidence(State.PINNED, f"Docker image {image[:19]}")
            self._found.hint(Component.RUNTIME, self._mark_if_deleted(pinned))

    def _read_datasets(self) -> None:
        for dataset in self._run.datasets:
            source = f"dataset {dataset.name} ({dataset.digest}) has a source, but no rows"
            if dataset.context.lower() in ("index", "retrieval", "corpus"):
                self._found.signals.add(Signal.RETRIEVAL)
                self._found.hint(Component.INDEX, self._mark_if_deleted(Evidence(State.REFERENCE, source)))
            else:
                self._found.hint(Component.REQUEST, Evidence(State.MISSING, source))

    def _table_paths(self) -> list[str]:
        declared = filter(self._names.is_table, self._sizes)
        return list(dict.fromkeys([*self._json_tag_values(_TABLES_TAG, "path", "table"), *declared]))

    def _decisions(self, read_all: bool) -> Iterator[Decision]:
        trace_ids = ScratchMap()
        files, table_paths = self._files, set(self._table_paths())
        others = (
            Candidate.at(files, *each) for each in self._sizes.items() if files and each[0] not in table_paths
        )
        search = TableSearch(() if self._trace and not read_all else others, self._names, self._evidence)
        self._last_decision = self._written_at([*table_paths, *(each.name for each in search.tables)]) or 0
        try:
            yield from search.remember(self._trace_decisions(trace_ids, read_all or bool(search.tables)))
        except TraceBenchError as error:
            yield self._unread(f"cannot list the run's traces: {error}")
        if self._trace and not read_all:
            return
        if trace_ids:
            self._evidence.notes.append(
                f"{counted(len(trace_ids), 'trace')} found; any that were sampled out or dropped left no record"
            )
        if self._group:
            return
        listed = (search.remember(self._table_decisions(path)) for path in self._table_paths())
        discovered = (
            self._table_decisions(each.name, partial(search.decisions, each)) for each in search.tables
        )
        yield from (each for each in chain(*listed, *discovered) if not trace_ids.get(each.origin or ""))
        yield from map(self._unread, search.gaps)
        if _TABLES_TAG in self._unreadable_tags:
            yield self._unread("the run's list of tables cannot be read")
        if self._is_listing_cut and self._names.tables:
            yield self._unread("a table may be among the artifacts that were not listed")
        for pattern in self._names.tables:
            if self._files is None:
                yield from self._table_decisions(pattern)
            elif not any(matches_path(key, pattern) for key in self._sizes):
                self._evidence.notes.append(f"no artifact matches the table {pattern} of the config")

    def _trace_decisions(self, trace_ids: ScratchMap, read_all: bool) -> Iterator[Decision]:
        backend, run = self._backend, self._run
        traces: Iterable[Trace]
        if self._trace and not read_all:
            traces = filter(None, [backend.all_traces.one(self._trace)])
        else:
            traces = self._group.traces(backend) if self._group else backend.traces(run.id)
        own, linked = (TraceReader(each, self._resolver) for each in (self._found, Findings()))

        def unsealed() -> Iterator[Trace]:
            for trace in traces:
                self._last_decision = max(self._last_decision, trace.time)
                if trace_ids.add(trace.id) and (read_all or not self._evidence.is_sealed(trace.id)):
                    yield trace

        for trace in backend.all_traces.with_spans(unsealed()):
            # The run's evidence does not apply to a trace that was made at another time, and only linked.
            is_own = trace.metadata.get(SOURCE_RUN) == run.id or run.started <= trace.time <= self._end
            reader = own if is_own else linked
            yield self._dated(reader.decision(trace, spans_of(trace, backend)), trace.time)

    def _written_at(self, paths: Iterable[str]) -> int | None:
        return written_at(self._files, paths, self._end) if self._files else None

    def _dated(self, decision: Decision, latest: int | None) -> Decision:
        """Give a decision the file versions that were in force. MLflow lists the newest trace first."""
        if latest is None:
            return decision
        self._last_decision = max(self._last_decision, latest)
        return with_versions_in_force(decision, DecisionTime(latest, latest, self._last_decision))

    def _table_decisions(
        self, path: str, read_new: Callable[..., Iterator[Decision]] | None = None
    ) -> Iterator[Decision]:
        """Read one table. For a discovered file, `read_new` reads it and skips the decisions counted already."""
        if self._files is None:
            yield self._unread(f"table {path}: the run's artifacts cannot be read")
            return
        decisions, written, run = 0, self._written_at([path]), self._run
        read_rows = tables.read_declared_rows if self._names.is_table(path) else tables.read_rows

        def read(data: bytes) -> Iterator[Decision]:
            rows = read_rows(path, data, self._names, self._evidence.notes)
            return tables.table_decisions(
                path, rows, run.started, self._found, self._names, self._resolver.resolve
            )

        try:
            for decision in read_new(read) if read_new else read(self._files.read(path, tables.SIZE_LIMIT)):
                decisions += 1
                needs = dict(decision.needs)
                for component in needs.keys() & PAYLOADS:
                    needs[component] = tuple(map(self._mark_if_deleted, needs[component]))
                yield self._dated(decision._replace(needs=needs), written)
        except (FileNotFoundError, TraceBenchError) as error:
            yield self._unread(tables.unread_table_evidence(f"table {path}", error))
            return
        if decisions or not read_new:
            hint = "" if decisions else ": name its request and output columns in the config, if it has them"
            self._evidence.notes.append(f"table {path} holds {counted(decisions, 'decision')}{hint}")

    def _unread(self, why: str | Evidence) -> Decision:
        why = Evidence(State.UNKNOWN, why) if isinstance(why, str) else why
        self._evidence.notes.append(f"{why.source}; the number of its decisions is unknown")
        return tables.unread_decision(self._run.started, self._found, why)
