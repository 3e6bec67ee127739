"""A W&B server's runs and artifacts as typed values, and the parsers of its GraphQL replies.

Times are microseconds since 1970 UTC.
"""

import json
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from tracebench.store import instants
from tracebench_wandb.evidence.config import is_version
from tracebench_wandb.locators import RunPath


@dataclass(frozen=True)
class RunInfo:
    """A run's metadata, config and summary, as the server returns them."""

    path: RunPath
    name: str
    state: str
    started: int
    commit: str
    config: dict[str, Any]
    summary: dict[str, Any]
    tags: tuple[str, ...]
    job_type: str
    environment: dict[str, Any]
    """Its program and image. An older SDK puts them only in `wandb-metadata.json`."""
    progress: tuple[object, ...]
    """Its last heartbeat and the length of its history, which change whenever a job writes to it."""


class ManifestEntry(NamedTuple):
    """One file in an artifact's manifest."""

    path: str
    size: int
    digest: str
    ref: str | None
    is_versioned: bool  # A reference that has a versionID.


@dataclass(frozen=True)
class ArtifactVersion:
    """One version of an artifact, as the server describes it."""

    id: str
    name: str  # entity/project/collection
    version: int
    type: str
    aliases: tuple[str, ...]  # Without "vN".
    created: int
    state: str
    ttl_seconds: int | None  # The TTL in force, its own or inherited.
    ttl_is_inherited: bool
    digest_algorithm: str
    member: str | None = field(compare=False)
    """The entity/project/collection:vN that serves its files: its own, or a link's. None if the API key sees neither."""
    manifest_url: str | None = field(compare=False, repr=False)

    @property
    def versioned_name(self) -> str:
        return f"{self.name}:v{self.version}"


class Lineage(NamedTuple):
    """The artifacts that a run logged, and those that it used."""

    logged: list[ArtifactVersion]
    used: list[ArtifactVersion]


def json_object(value: Any) -> dict[str, Any]:
    """Decode a field that a server may send as an object, as JSON text, or as JSON text inside JSON text."""
    while isinstance(value, str) and value:
        value = json.loads(value, strict=False)
    return dict(value or {})


def _environment(config: dict[str, Any]) -> dict[str, Any]:
    """Return the program and Docker image that the run's processes reported. The latest process wins."""
    try:
        writers = sorted(config["_wandb"]["value"]["e"].values(), key=lambda each: str(each.get("startedAt")))
        return {key: value for each in writers for key, value in each.items() if key in ("program", "docker")}
    except (LookupError, TypeError, AttributeError):
        return {}


def parse_run(entity: str, project: str, node: Any) -> RunInfo:
    config = json_object(node["config"])
    return RunInfo(
        path=RunPath(entity, project, node["name"]),
        name=node["displayName"] or node["name"],
        state=node["state"],
        started=instants.from_date(datetime.fromisoformat(node["createdAt"])),
        commit=node["commit"] or "",
        config={
            key: value["value"] if isinstance(value, dict) and "value" in value else value
            for key, value in config.items()
            if key not in ("_wandb", "wandb_version")
        },
        summary=json_object(node["summaryMetrics"]),
        tags=tuple(node["tags"] or ()),
        job_type=node["jobType"] or "",
        environment=_environment(config),
        progress=(node["heartbeatAt"], node["historyLineCount"]),
    )


def parse_entry(path: str, entry: Any) -> ManifestEntry:
    is_versioned = bool(entry.get("ref") and (entry.get("extra") or {}).get("versionID"))
    return ManifestEntry(path, int(entry.get("size") or 0), entry["digest"], entry.get("ref"), is_versioned)


def path_in(project: Any, name: str) -> str:
    return f"{project['entity']['name']}/{project['name']}/{name}"


def _collection_name(collection: Any) -> str:
    project = (collection or {}).get("project")  # Null where the key cannot see it.
    return path_in(project, collection["name"]) if project else ""


def parse_artifact(node: Any, member: str | None = None) -> ArtifactVersion:
    source = node["artifactSequence"]
    name = _collection_name(source) or f"unknown/unknown/{source['name']}"
    version = -1 if node["versionIndex"] is None else node["versionIndex"]  # Not committed yet.
    ttl = int(node["ttlDurationSeconds"] or 0)
    aliases = [(_collection_name(each["artifactCollection"]), each["alias"]) for each in node["aliases"]]
    members = (f"{collection}:{alias}" for collection, alias in aliases if collection and is_version(alias))
    manifest = node.get("currentManifest")
    return ArtifactVersion(
        id=node["id"],
        name=name,
        version=version,
        type=node["artifactType"]["name"],
        aliases=tuple(
            alias for collection, alias in aliases if collection == name and alias != f"v{version}"
        ),
        created=instants.from_date(datetime.fromisoformat(node["createdAt"])),
        state=node["state"],
        ttl_seconds=ttl if ttl > 0 else None,
        ttl_is_inherited=node["ttlIsInherited"],
        digest_algorithm=node.get("digestAlgorithm") or "MANIFEST_MD5",
        member=member or (f"{name}:v{version}" if _collection_name(source) else next(members, None)),
        manifest_url=manifest and manifest["file"]["directUrl"],
    )
