"""A typed client for a W&B server.

"It is not there" is None or FileNotFoundError. Every failure to look is Unreachable.
Times are microseconds since 1970 UTC.
"""

import json
import random
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tracebench.adapter import BadInput, NoSuchRun, Objects
from tracebench_wandb.offline.log import is_table_type, tables_in
from tracebench_wandb.server.files import RunFiles
from tracebench_wandb.server.helper_run import commit
from tracebench_wandb.server.link import Link, descend, sdk

_RUN_FIELDS = "name displayName state createdAt commit config summaryMetrics tags"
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
_LOG_EXISTING = """mutation CreateArtifact($input: CreateArtifactInput!) {
  createArtifact(input: $input) { artifact { id } } }"""
_SAMPLES = 500
_SUMMARY_TRIES = 5


class RunPath(NamedTuple):
    """The entity, project and id that identify a run on a server."""

    entity: str
    project: str
    id: str


@dataclass(frozen=True)
class ServerRun:
    """A run's metadata, config and summary, as the server returns them."""

    path: RunPath
    name: str
    state: str
    started: int
    commit: str
    config: dict[str, Any]
    summary: dict[str, Any]
    tags: tuple[str, ...]


class Entry(NamedTuple):
    """One file in an artifact's manifest."""

    path: str
    size: int
    digest: str
    ref: str | None
    is_versioned: bool  # A reference that has a versionID.


@dataclass(frozen=True)
class ServerArtifact:
    """One version of an artifact, as the server describes it."""

    name: str  # entity/project/collection
    version: int
    type: str
    aliases: tuple[str, ...]  # Without "vN".
    created: int
    state: str
    ttl_seconds: int | None  # The TTL in force, its own or inherited.
    ttl_is_inherited: bool
    digest_algorithm: str


class Server:
    """A client for the runs, files and artifacts of one W&B server."""

    def __init__(self, base_url: str | None) -> None:
        self._link = Link(base_url)
        self.address = self._link.address

    def run(self, path: RunPath) -> ServerRun | None:
        with self._link.translated():
            node = self._run_fields(path, _RUN_FIELDS)
            return None if node is None else _server_run(path.entity, path.project, node)

    def runs(
        self, entity: str, project: str, filters: Mapping[str, Any] | None = None
    ) -> Iterator[ServerRun]:
        """Yield a project's runs, oldest first, fetching a page at a time."""
        with self._link.translated():
            variables = {"entity": entity, "project": project, "filters": json.dumps(dict(filters or {}))}
            try:
                for node in self._link.pages(_RUNS % _RUN_FIELDS, variables, ("project", "runs")):
                    yield _server_run(entity, project, node)
            except FileNotFoundError:
                raise BadInput(
                    f"{self.address} has no project {entity}/{project} that this key can see"
                ) from None

    def files(self, path: RunPath) -> Objects:
        return RunFiles(self._link, _variables(path))

    def tables_logged(self, run: ServerRun) -> Iterator[tuple[str, dict[str, Any], int]]:
        """Yield the key, the dict and the time of each table in the history.

        The server's index counts the rows of each key by type. If fewer arrive, this ends in Unreachable.
        """
        with self._link.translated():
            index = _object(self._existing_run(run.path, "historyKeys")["historyKeys"])
            last = int(index["lastStep"]) if index else -1
            keys = index["keys"] if last >= 0 else index.get("keys") or {}
            if (last >= 0 and not keys) or last < run.summary.get("_step", -1):
                raise self._link.unreachable("its index of the run's history is incomplete")
            short = []
            for key, about in sorted(keys.items()):
                wanted = sum(kind["count"] for kind in about["typeCounts"] if _holds_tables(kind))
                in_summary = any(tables_in({key: run.summary.get(key)}))
                # The entries of a dict are listed under keys of their own.
                if not (wanted or in_summary) or _is_dict_with_entries(key, keys):
                    continue
                for row in self._rows(run.path, key, 0, last + 1):
                    found = list(tables_in({key: row.get(key)}))
                    wanted -= bool(found) or isinstance(row.get(key), list)
                    yield from ((name, table, round(row["_timestamp"] * 1e6)) for name, table in found)
                if wanted > 0:
                    short.append(key)
            if short:
                raise self._link.unreachable(f"it did not send every table that was logged as {short[0]}")

    def logged_artifacts(self, path: RunPath) -> list[ServerArtifact]:
        return self._artifacts("RUN_OUTPUT_ARTIFACTS", _variables(path), "run")

    def used_artifacts(self, path: RunPath) -> list[ServerArtifact]:
        return self._artifacts("RUN_INPUT_ARTIFACTS", _variables(path), "run")

    def artifact(self, name: str) -> ServerArtifact | None:
        """Find entity/project/collection:vN or :alias. A link resolves to its source."""
        with self._link.translated():
            node = self._artifact_node(name)
            return None if node is None else _server_artifact(node)

    def versions(self, name: str, type: str) -> list[ServerArtifact]:
        """List the versions of an artifact, oldest first."""
        variables = _collection(name) | {"type": type}
        found = self._artifacts("PROJECT_ARTIFACTS", variables, "artifactType", "artifactCollection")
        return sorted(found, key=lambda each: each.version)

    def producer(self, artifact: ServerArtifact) -> RunPath | None:
        with self._link.translated():
            creator = self._about(artifact, "ARTIFACT_CREATED_BY", "createdBy")
            if creator is None or creator["__typename"] != "Run" or creator["project"] is None:
                return None
            return RunPath(creator["project"]["entity"]["name"], creator["project"]["name"], creator["name"])

    def entries(self, artifact: ServerArtifact) -> list[Entry]:
        """Raise FileNotFoundError if the artifact is gone."""
        with self._link.translated():
            manifest = self._about(artifact, "FETCH_ARTIFACT_MANIFEST", "currentManifest")
            if manifest is None:
                raise FileNotFoundError(_pinned(artifact))
            place = f"the manifest of {_pinned(artifact)}"
            with self._link.download(manifest["file"]["directUrl"], place, size=1) as stream:
                contents = json.load(stream)["contents"]
            return [
                Entry(
                    path,
                    int(entry.get("size") or 0),
                    entry["digest"],
                    entry.get("ref"),
                    bool(entry.get("ref") and (entry.get("extra") or {}).get("versionID")),
                )
                for path, entry in sorted(contents.items())
            ]

    def open_entry(self, artifact: ServerArtifact, path: str) -> BinaryIO:
        place = f"{_pinned(artifact)}/{path}"
        variables = _collection(artifact.name) | {"alias": f"v{artifact.version}", "fileNames": [path]}
        route = ("project", "artifactCollection", "artifactMembership", "files")
        with self._link.translated():
            try:
                for file in self._link.pages(_sdk_query("ARTIFACT_MEMBERSHIP_FILES"), variables, route):
                    if file["name"] == path:
                        return self._link.download(file["directUrl"], place, int(file["sizeBytes"]))
            except FileNotFoundError:
                pass
        raise FileNotFoundError(place)

    def update_summary(self, path: RunPath, changes: Mapping[str, Any]) -> None:
        """Change keys of a run's summary; None removes a key.

        The server takes only whole summaries, so a write can lose a race, and is checked and retried.
        """
        with self._link.translated():
            for tries in range(_SUMMARY_TRIES + 1):
                node = self._existing_run(path, "id summaryMetrics")
                summary = _object(node["summaryMetrics"])
                wanted = {
                    k: v for k, v in (summary | dict(changes)).items() if v is not None or k not in changes
                }
                # As text, because NaN is not equal to itself.
                if json.dumps(wanted, sort_keys=True) == json.dumps(summary, sort_keys=True):
                    return
                if tries < _SUMMARY_TRIES:
                    reply = self._link.query(_SET_SUMMARY, {"id": node["id"], "summary": json.dumps(wanted)})
                    reply["upsertBucket"]["bucket"]["id"]
                    time.sleep(random.uniform(0.05, 0.15) * tries)
        raise self._link.unreachable(f"another writer keeps replacing the summary of {'/'.join(path)}")

    def log_artifact(
        self, path: RunPath, name: str, type: str, files: Mapping[str, Path], description: str
    ) -> ServerArtifact:
        """Commit an artifact that never expires, and list it on a run that has ended.

        Resuming the run would replace its state and summary, so a helper run does the upload.
        """
        place = {"entity": path.entity, "project": path.project}
        with self._link.translated():
            self._existing_run(path, "id")
            version = commit(self._link, files, name=name, type=type, description=description, **place)
            node = self._artifact_node(f"{path.entity}/{path.project}/{name}:{version}")
            artifact = _server_artifact(node)
            existing = {
                "entityName": path.entity,
                "projectName": path.project,
                "runName": path.id,
                "artifactTypeName": type,
                "artifactCollectionNames": [name],
                "digest": node["digest"],
                "digestAlgorithm": artifact.digest_algorithm,
                "enableDigestDeduplication": True,
            }
            self._link.query(_LOG_EXISTING, {"input": existing})
            for pause in (0, 0.5, 2):  # A list can lag behind a write.
                time.sleep(pause)
                if _pinned(artifact) in map(_pinned, self.logged_artifacts(path)):
                    return artifact
        raise self._link.unreachable(f"it stored {_pinned(artifact)}, but did not list it on the run")

    def _run_fields(self, path: RunPath, fields: str) -> Any:
        return descend(self._link.query(_RUN % fields, _variables(path)), "project", "run")

    def _existing_run(self, path: RunPath, fields: str) -> Any:
        node = self._run_fields(path, fields)
        if node is None:
            raise NoSuchRun(f"{self.address} has no run {'/'.join(path)}")
        return node

    def _rows(self, path: RunPath, key: str, start: int, stop: int) -> Iterator[dict[str, Any]]:
        """The rows that have a key. A full reply may be only a sample, so its range is halved."""
        spec = {"keys": ["_step", "_timestamp", key], "minStep": start, "maxStep": stop, "samples": _SAMPLES}
        reply = self._link.query(_HISTORY, _variables(path) | {"specs": [json.dumps(spec)]})
        rows = reply["project"]["run"]["sampledHistory"][0]
        if len(rows) >= _SAMPLES // 2 and stop - start > 1:  # A sample's size is only approximate.
            middle = (start + stop) // 2
            yield from self._rows(path, key, start, middle)
            yield from self._rows(path, key, middle, stop)
        else:
            # The server may include maxStep itself.
            yield from (row for row in rows if start <= row["_step"] < stop)

    def _unsupported(self) -> tuple[str, ...]:
        return () if self._link.has_feature("ARTIFACT_DIGEST_ALGORITHM") else ("digestAlgorithm",)

    def _artifacts(self, query: str, variables: Mapping[str, str], *owner: str) -> list[ServerArtifact]:
        route = ("project", *owner, "artifacts")
        with self._link.translated():
            nodes = self._link.pages(
                _sdk_query(query), {**variables, "perPage": 100}, route, self._unsupported()
            )
            try:
                return [_server_artifact(node) for node in nodes]
            except FileNotFoundError:
                return []

    def _artifact_node(self, name: str) -> Any:
        variables = _collection(name)
        member = variables.pop("collection")
        variables["name"] = member if ":" in member else f"{member}:latest"
        query = _sdk_query("ARTIFACT_MEMBERSHIP_BY_NAME")
        reply = self._link.query(query, {**variables, "includeAliases": True}, self._unsupported())
        node = descend(reply, "project", "artifactCollectionMembership", "artifact")
        return None if node is None or node["state"] == "DELETED" else node

    def _about(self, artifact: ServerArtifact, query: str, field: str) -> Any:
        node = self._artifact_node(_pinned(artifact))
        return node and descend(self._link.query(_sdk_query(query), {"id": node["id"]}), "artifact", field)


def _sdk_query(name: str) -> str:
    return str(getattr(sdk("wandb.sdk.artifacts._generated"), f"{name}_GQL"))


def _variables(path: RunPath) -> dict[str, str]:
    return {"entity": path.entity, "project": path.project, "run": path.id}


def _collection(name: str) -> dict[str, str]:
    parts = name.split("/", 2)
    if len(parts) != 3 or not all(parts):
        raise BadInput(f"'{name}' is not of the form entity/project/artifact")
    return dict(zip(("entity", "project", "collection"), parts, strict=True))


def _pinned(artifact: ServerArtifact) -> str:
    return f"{artifact.name}:v{artifact.version}"


def _holds_tables(kind: Mapping[str, Any]) -> bool:
    inner = [*(kind.get("items") or ()), *chain.from_iterable((kind.get("keys") or {}).values())]
    return is_table_type(kind["type"]) or any(map(_holds_tables, inner))


def _is_dict_with_entries(key: str, keys: Mapping[str, Any]) -> bool:
    is_dict = all(kind["type"] == "map" for kind in keys[key]["typeCounts"])
    return is_dict and any(other.startswith(f"{key}.") for other in keys)


def _object(value: Any) -> dict[str, Any]:
    while isinstance(value, str) and value:
        value = json.loads(value, strict=False)
    return dict(value or {})


def _microseconds(stamp: str) -> int:
    moment = datetime.fromisoformat(stamp)
    moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return (moment - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)


def _server_run(entity: str, project: str, node: Any) -> ServerRun:
    return ServerRun(
        path=RunPath(entity, project, node["name"]),
        name=node["displayName"] or node["name"],
        state=node["state"],
        started=_microseconds(node["createdAt"]),
        commit=node["commit"] or "",
        config={
            key: value["value"] if isinstance(value, dict) and "value" in value else value
            for key, value in _object(node["config"]).items()
            if key not in ("_wandb", "wandb_version")
        },
        summary=_object(node["summaryMetrics"]),
        tags=tuple(node["tags"] or ()),
    )


def _collection_name(collection: Any) -> str:
    project = (collection or {}).get("project")  # Null where the key cannot see it.
    return f"{project['entity']['name']}/{project['name']}/{collection['name']}" if project else ""


def _server_artifact(node: Any) -> ServerArtifact:
    source = node["artifactSequence"]
    name = _collection_name(source) or f"unknown/unknown/{source['name']}"
    version = -1 if node["versionIndex"] is None else node["versionIndex"]  # Not committed yet.
    ttl = int(node["ttlDurationSeconds"] or 0)
    return ServerArtifact(
        name=name,
        version=version,
        type=node["artifactType"]["name"],
        aliases=tuple(
            each["alias"]
            for each in node["aliases"]
            if _collection_name(each["artifactCollection"]) == name and each["alias"] != f"v{version}"
        ),
        created=_microseconds(node["createdAt"]),
        state=node["state"],
        ttl_seconds=ttl if ttl > 0 else None,
        ttl_is_inherited=node["ttlIsInherited"],
        digest_algorithm=node.get("digestAlgorithm") or "MANIFEST_MD5",
    )
