"""`Server`, a typed client for a W&B server.

Something that does not exist gives None or FileNotFoundError. A request that fails raises Unreachable.
"""

import json
import random
import time
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from tracebench.errors import BadInput, NoSuchRun
from tracebench_wandb.evidence.source import is_table_type, tables_in
from tracebench_wandb.locators import RunPath
from tracebench_wandb.server import helper_run
from tracebench_wandb.server.artifacts import Artifacts
from tracebench_wandb.server.connection import Connection, descend
from tracebench_wandb.server.files import RunFiles
from tracebench_wandb.server.records import ArtifactVersion, RunInfo, json_object, parse_run

_RUN_FIELDS = (
    "name displayName state createdAt heartbeatAt historyLineCount commit config summaryMetrics tags jobType"
)
_RUN = """query Run($entity: String!, $project: String!, $run: String!) {
  project(name: $project, entityName: $entity) { run(name: $run) { %s } } }"""
_RUNS = """query Runs($entity: String!, $project: String!, $filters: JSONString, $cursor: String) {
  project(name: $project, entityName: $entity) {
    runs(filters: $filters, after: $cursor, first: 50, order: "+created_at") {
      edges { node { %s } } pageInfo { endCursor hasNextPage } } } }"""
_HISTORY = """query RunSampledHistory($entity: String!, $project: String!, $run: String!, $specs: [JSONString!]!) {
  project(name: $project, entityName: $entity) { run(name: $run) { sampledHistory(specs: $specs) } } }"""
_SET_SUMMARY = """mutation UpsertBucket($id: String, $summary: JSONString) {
  upsertBucket(input: {id: $id, summaryMetrics: $summary}) { bucket { id } } }"""
_SAMPLES = 500
_SUMMARY_TRIES = 5


class Server:
    """A client for the runs, files and artifacts of one W&B server."""

    def __init__(self, base_url: str | None, artifacts: type[Artifacts] = Artifacts) -> None:
        self._conn = Connection(base_url)
        self.artifacts = artifacts(self._conn)
        self.address = self._conn.address

    def run(self, path: RunPath) -> RunInfo | None:
        with self._conn.as_unreachable():
            node = self._run_fields(path, _RUN_FIELDS)
            return None if node is None else parse_run(path.entity, path.project, node)

    def runs(self, entity: str, project: str, filters: Mapping[str, Any] | None = None) -> Iterator[RunInfo]:
        """Yield a project's runs, oldest first, fetching a page at a time."""
        with self._conn.as_unreachable():
            variables = {"entity": entity, "project": project, "filters": json.dumps(dict(filters or {}))}
            try:
                for node in self._conn.pages(_RUNS % _RUN_FIELDS, variables, ("project", "runs")):
                    yield parse_run(entity, project, node)
            except FileNotFoundError:
                why = f"{self.address} has no project {entity}/{project} that this key can see"
                raise BadInput(why) from None

    def files(self, path: RunPath) -> RunFiles:
        return RunFiles(self._conn, path)

    def tables_logged(self, run: RunInfo) -> Iterator[tuple[str, dict[str, Any], int]]:
        """Yield the key, the dict and the time of each table in the history.

        The server's index counts the rows of each key by type. If fewer arrive, raise Unreachable at the end.
        """
        with self._conn.as_unreachable():
            index = json_object(self._existing_run(run.path, "historyKeys")["historyKeys"])
            last = int(index["lastStep"]) if index else -1
            keys = index["keys"] if last >= 0 else index.get("keys") or {}
            if (last >= 0 and not keys) or last < run.summary.get("_step", -1):
                raise self._conn.unreachable("the index of the run's history is incomplete")
            incomplete = []
            for key, description in sorted(keys.items()):
                expected = sum(kind["count"] for kind in description["typeCounts"] if _holds_tables(kind))
                in_summary = any(tables_in({key: run.summary.get(key)}))
                # The entries of a dict are listed under keys of their own.
                if not (expected or in_summary) or _is_dict_with_entries(key, keys):
                    continue
                for row in self._rows(run.path, key, 0, last + 1):
                    tables = list(tables_in({key: row.get(key)}))
                    expected -= bool(tables) or isinstance(row.get(key), list)
                    yield from ((name, table, round(row["_timestamp"] * 1e6)) for name, table in tables)
                if expected > 0:
                    incomplete.append(key)
            if incomplete:
                raise self._conn.unreachable(f"not every table logged as {incomplete[0]} was sent")

    def update_summary(self, path: RunPath, changes: Mapping[str, Any]) -> None:
        """Change keys of a run's summary; None removes a key.

        The server takes only whole summaries, so a write can lose a race, and is checked and retried.
        """
        with self._conn.as_unreachable():
            for tries in range(_SUMMARY_TRIES + 1):
                node = self._existing_run(path, "id summaryMetrics")
                summary = json_object(node["summaryMetrics"])
                merged = {**summary, **changes}
                wanted = {key: each for key, each in merged.items() if each is not None or key not in changes}
                # Compare as text, because NaN is not equal to itself.
                if json.dumps(wanted, sort_keys=True) == json.dumps(summary, sort_keys=True):
                    return
                if tries < _SUMMARY_TRIES:
                    reply = self._conn.query(_SET_SUMMARY, {"id": node["id"], "summary": json.dumps(wanted)})
                    reply["upsertBucket"]["bucket"]["id"]  # Raises if the reply is empty.
                    time.sleep(random.uniform(0.05, 0.15) * tries)
        raise self._conn.unreachable(f"another writer keeps replacing the summary of {'/'.join(path)}")

    def log_artifact(
        self, path: RunPath, name: str, type: str, files: Mapping[str, Path], description: str
    ) -> ArtifactVersion:
        """Commit an artifact that never expires, and list it on a run that has ended.

        Resuming the run would replace its state and summary, so a helper run does the upload.
        """
        with self._conn.as_unreachable():
            self._existing_run(path, "id")
            helpers = self.runs(path.entity, path.project, {"jobType": helper_run.JOB_TYPE})
            helper = helper_run.choose_id(each.path.id for each in helpers)
            request = path._replace(id=helper).variables() | {"name": name, "type": type}
            version = helper_run.commit(self._conn, files, description=description, **request)
        return self.artifacts.list_on_run(path, f"{path.entity}/{path.project}/{name}:{version}")

    def _run_fields(self, path: RunPath, fields: str) -> Any:
        return descend(self._conn.query(_RUN % fields, path.variables()), "project", "run")

    def _existing_run(self, path: RunPath, fields: str) -> Any:
        if (node := self._run_fields(path, fields)) is None:
            raise NoSuchRun(f"{self.address} has no run {'/'.join(path)}")
        return node

    def _rows(self, path: RunPath, key: str, start: int, stop: int) -> Iterator[dict[str, Any]]:
        """Yield the history rows with a key. A long reply may be only a sample, so its range is halved."""
        spec = {"keys": ["_step", "_timestamp", key], "minStep": start, "maxStep": stop, "samples": _SAMPLES}
        reply = self._conn.query(_HISTORY, path.variables() | {"specs": [json.dumps(spec)]})
        rows = reply["project"]["run"]["sampledHistory"][0]
        if len(rows) >= _SAMPLES // 2 and stop - start > 1:  # A sample's size is only approximate.
            middle = (start + stop) // 2
            yield from self._rows(path, key, start, middle)
            yield from self._rows(path, key, middle, stop)
        else:
            # The server may include maxStep itself.
            yield from (row for row in rows if start <= row["_step"] < stop)


def _holds_tables(kind: Mapping[str, Any]) -> bool:
    inner = [*(kind.get("items") or ()), *chain.from_iterable((kind.get("keys") or {}).values())]
    return is_table_type(kind["type"]) or any(map(_holds_tables, inner))


def _is_dict_with_entries(key: str, keys: Mapping[str, Any]) -> bool:
    is_dict = all(kind["type"] == "map" for kind in keys[key]["typeCounts"])
    return is_dict and any(other.startswith(f"{key}.") for other in keys)
