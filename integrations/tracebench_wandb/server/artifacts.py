"""A typed client for the artifacts of a W&B server."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from tracebench.errors import BadInput, Unreachable
from tracebench.evidence.record import User
from tracebench.store import dependencies
from tracebench.store.dependencies import Memo
from tracebench_wandb.locators import RunPath
from tracebench_wandb.server import facts, records
from tracebench_wandb.server.connection import Connection, descend, sdk
from tracebench_wandb.server.facts import Fact
from tracebench_wandb.server.records import ArtifactVersion, Lineage, ManifestEntry
from tracebench_wandb.server.storage import BucketObject

_PAGE = 100
_LINEAGE = """query RunLineage($entity: String!, $project: String!, $run: String!, $includeAliases: Boolean = true) {
  project(name: $project, entityName: $entity) { run(name: $run) {
    outputArtifacts(first: 100) { %(page)s } inputArtifacts(first: 100) { %(page)s } } } }"""
_LINEAGE_PAGE = """pageInfo { ...PageInfoFragment }
  edges { node { ...ArtifactFragment currentManifest { file { directUrl } } } }"""
_USES = """query RunArtifactUsers($entity: String!, $project: String!, $run: String!, $cursor: String) {
  project(name: $project, entityName: $entity) { run(name: $run) {
    outputArtifacts(after: $cursor, first: 50) { pageInfo { endCursor hasNextPage } edges { node {
      artifactSequence { name }
      usedBy { pageInfo { hasNextPage } edges { node { name displayName project { name entity { name } } } } }
    } } } } } }"""
_LOG_EXISTING = """mutation CreateArtifact($input: CreateArtifactInput!) {
  createArtifact(input: $input) { artifact { id } } }"""


class HiddenProject(Unreachable):
    """The error for an artifact whose project the key cannot see. The artifact may well exist."""


class Uses(NamedTuple):
    """The runs that used one version of an artifact."""

    artifact: str
    users: list[User]
    has_more: bool


def is_in_registry(name: str) -> bool:
    """Return whether [entity/]project/collection is in W&B Registry."""
    return "/" in name and name.split("/")[-2].startswith("wandb-registry-")


class Artifacts:
    """The artifacts of one server. Each reply is recorded as a `Fact`, for a later pass to recheck."""

    def __init__(self, connection: Connection) -> None:
        self._conn, self._memo = connection, Memo(512)

    def full_name(self, name: str, run: RunPath) -> str:
        """Complete [[entity/]project/]collection as the SDK would in this run."""
        if not is_in_registry(name):
            return "/".join([*run[: 2 - name.count("/")], name])
        # The Registry belongs to an organisation's own entity, which a path may omit or call by its title.
        *given, project, collection = name.split("/")
        by_title = self.organizations(run.entity)
        if given:
            return f"{by_title.get(given[0], given[0])}/{project}/{collection}"
        if len(by_title) != 1:
            raise HiddenProject(f"{run.entity} has {len(by_title)} organisations: write ORGANISATION/{name}")
        return f"{next(iter(by_title.values()))}/{name}"

    def organizations(self, entity: str) -> dict[str, str]:
        """Map the title of each organisation that a team or user is in to that organisation's entity."""

        def fetch() -> dict[str, str]:
            with self._conn.as_unreachable():
                reply = self._conn.query(_sdk_query("FETCH_ORG_INFO_FROM_ENTITY"), {"entity": entity})
                own = descend(reply, "entity", "organization")
                orgs = [own] if own else descend(reply, "entity", "user", "organizations") or []
                by_title = {org["name"]: org["orgEntity"]["name"] for org in orgs if org["orgEntity"]}
            facts.record(Fact.ORGANIZATION.of(entity), sorted(by_title.items()))
            return by_title

        return self._memo.get(("organizations", entity), fetch)

    def lineage(self, path: RunPath) -> Lineage:
        """List the artifacts that a run logged and used, in one request unless there are over a hundred."""
        sdk_query = _sdk_query("RUN_OUTPUT_ARTIFACTS")
        fragments = sdk_query[sdk_query.index("fragment ") :]
        query = _LINEAGE % {"page": _LINEAGE_PAGE} + fragments

        def listed(field: str, paged_query: str) -> list[ArtifactVersion]:
            if run is None:
                return []
            if run[field]["pageInfo"]["hasNextPage"] is False:
                return [records.parse_artifact(edge["node"]) for edge in run[field]["edges"]]
            return self._paged(paged_query, path.variables(), "run")

        with self._conn.as_unreachable():
            reply = self._conn.query(query, path.variables(), self._omitted_fields())
            run = descend(reply, "project", "run")
            logged = listed("outputArtifacts", "RUN_OUTPUT_ARTIFACTS")
            lineage = Lineage(logged, listed("inputArtifacts", "RUN_INPUT_ARTIFACTS"))
        facts.record(Fact.LINEAGE.of(*path), lineage)
        return lineage

    def uses(self, path: RunPath) -> list[Uses]:
        """List the runs that used each artifact version that this run logged."""
        with self._conn.as_unreachable():
            try:
                nodes = self._conn.pages(_USES, path.variables(), ("project", "run", "outputArtifacts"))
                uses = list(map(_parse_uses, nodes))
            except FileNotFoundError:
                raise self._conn.unreachable(f"the run {'/'.join(path)} no longer exists") from None
        dependencies.saw_volatile()
        return uses

    def find(self, name: str) -> ArtifactVersion | None:
        """Find entity/project/collection:vN or :alias, or raise HiddenProject. A link resolves to its source."""
        with self._conn.as_unreachable():
            member = self._membership(name)
            version = member and f"{name.partition(':')[0]}:v{member['versionIndex']}"
            artifact = member and records.parse_artifact(member["artifact"], version)
        facts.record(Fact.ARTIFACT.of(name), artifact)
        return artifact or None

    def versions(self, name: str, type: str) -> list[ArtifactVersion]:
        """List the versions of an artifact, oldest first."""
        variables = _split_name(name) | {"type": type}
        versions = self._paged("PROJECT_ARTIFACTS", variables, "artifactType", "artifactCollection")
        versions.sort(key=lambda each: each.version)
        facts.record(Fact.VERSIONS.of(name, type), versions)
        return versions

    def manifest(self, artifact_id: str, place: str = "", url: str | None = None) -> BucketObject:
        def sign() -> str:
            reply = self._conn.query(_sdk_query("FETCH_ARTIFACT_MANIFEST"), {"id": artifact_id})
            if (manifest := descend(reply, "artifact", "currentManifest")) is None:
                raise FileNotFoundError(place)
            return str(manifest["file"]["directUrl"])

        return BucketObject(self._conn, place, 1, Fact.MANIFEST_BYTES.of(artifact_id), sign, url)

    def entries(self, artifact: ArtifactVersion) -> list[ManifestEntry]:
        """List the files in an artifact's manifest, or raise FileNotFoundError if the artifact is gone."""
        place = f"the manifest of {artifact.versioned_name}"
        manifest = self.manifest(artifact.id, place, artifact.manifest_url)
        with self._conn.as_unreachable(), manifest.open() as stream:
            return [records.parse_entry(*each) for each in sorted(json.load(stream)["contents"].items())]

    def file_of(self, artifact: ArtifactVersion, path: str) -> BucketObject:
        if artifact.member is None:
            raise HiddenProject(f"{artifact.versioned_name} is in a project that this key cannot see")
        return self.entry(artifact.member, path)

    def entry(self, member: str, path: str) -> BucketObject:
        """Locate one file of the version `member`, which is entity/project/collection:vN."""

        def first_page() -> dict[str, Any]:
            return {file["name"]: file for file in islice(self._files(member, None), _PAGE)}

        def fetch_one() -> Any:
            if file := next((each for each in self._files(member, [path]) if each["name"] == path), None):
                return file
            dependencies.saw_volatile()
            raise FileNotFoundError(place)

        place = f"{member}/{path}"
        with self._conn.as_unreachable():
            # For a small artifact, one request signs the URLs of all the files.
            file = self._memo.get(("files", member), first_page).get(path) or fetch_one()
            size, fact = int(file["sizeBytes"]), Fact.ENTRY_BYTES.of(member, path)
            url = file["directUrl"]
            return BucketObject(self._conn, place, size, fact, lambda: fetch_one()["directUrl"], url)

    def list_on_run(self, path: RunPath, name: str) -> ArtifactVersion:
        """Add a committed version to the artifacts that a run logged."""
        with self._conn.as_unreachable():
            node = self._membership(name)["artifact"]
            artifact = records.parse_artifact(node)
            existing = {
                "entityName": path.entity,
                "projectName": path.project,
                "runName": path.id,
                "artifactTypeName": artifact.type,
                "artifactCollectionNames": [node["artifactSequence"]["name"]],
                "digest": node["digest"],
                "digestAlgorithm": artifact.digest_algorithm,
                "enableDigestDeduplication": True,
            }
            self._conn.query(_LOG_EXISTING, {"input": existing})
        for pause in (0, 0.5, 2):  # A list can lag behind a write.
            time.sleep(pause)
            if any(each.id == artifact.id for each in self.lineage(path).logged):
                return artifact
        raise self._conn.unreachable(f"{artifact.versioned_name} was stored, but the run does not list it")

    def _files(self, member: str, names: list[str] | None) -> Iterator[Any]:
        collection, _, alias = member.rpartition(":")
        variables = _split_name(collection) | {"alias": alias, "fileNames": names, "perPage": _PAGE}
        route = ("project", "artifactCollection", "artifactMembership", "files")
        query = _sdk_query("ARTIFACT_MEMBERSHIP_FILES")
        with suppress(FileNotFoundError):
            # Older servers have no totalCount here, and it is not needed.
            yield from self._conn.pages(query, variables, route, ("totalCount",))

    def _omitted_fields(self) -> tuple[str, ...]:
        return () if self._conn.has_feature("ARTIFACT_DIGEST_ALGORITHM") else ("digestAlgorithm",)

    def _paged(self, query: str, variables: Mapping[str, Any], *owner: str) -> list[ArtifactVersion]:
        route, variables = ("project", *owner, "artifacts"), {**variables, "perPage": _PAGE}
        with self._conn.as_unreachable(), suppress(FileNotFoundError):
            nodes = self._conn.pages(_sdk_query(query), variables, route, self._omitted_fields())
            return [records.parse_artifact(node) for node in nodes]
        return []

    def _membership(self, name: str) -> Any:
        """Fetch the node that ties a version to a collection, or None if there is none or it is deleted."""
        variables = _split_name(name)
        member = variables.pop("collection")
        variables["name"] = member if ":" in member else f"{member}:latest"
        query = _sdk_query("ARTIFACT_MEMBERSHIP_BY_NAME")
        reply = self._conn.query(query, {**variables, "includeAliases": True}, self._omitted_fields())
        if reply["project"] is None:
            facts.record(Fact.ARTIFACT.of(name), "hidden")
            project = "{entity}/{project}".format_map(variables)
            raise HiddenProject(f"{self._conn.address} has no project {project} that this key can see")
        membership = reply["project"]["artifactCollectionMembership"]
        if membership and membership["artifact"] is None:
            facts.record(Fact.ARTIFACT.of(name), "hidden source")
            raise HiddenProject(f"{name} is a link to a version that this key cannot see")
        return membership if membership and membership["artifact"]["state"] != "DELETED" else None


class CachedArtifacts(Artifacts):
    """A client that caches the lookups that the runs of one fleet pass share."""

    def find(self, name: str) -> ArtifactVersion | None:
        # Sealing may create TraceBench's own artifacts during the pass, so their absence is not cached.
        is_ours, fetch = "/tracebench-" in name, partial(super().find, name)
        return self._memo.get(("artifact", name), fetch, lambda artifact: artifact is not None or not is_ours)

    def versions(self, name: str, type: str) -> list[ArtifactVersion]:
        return self._memo.get(("versions", name, type), partial(super().versions, name, type))

    def entries(self, artifact: ArtifactVersion) -> list[ManifestEntry]:
        key = ("entries", artifact.id)
        return self._memo.get(key, partial(super().entries, artifact), lambda entries: len(entries) < 1000)


def _parse_uses(node: Any) -> Uses:
    runs = [edge["node"] for edge in node["usedBy"]["edges"]]
    # A run's project is null where the key cannot see it.
    visible = [run for run in runs if run and run["project"]]
    users = [User(records.path_in(r["project"], r["name"]), r["displayName"] or r["name"]) for r in visible]
    has_more = node["usedBy"]["pageInfo"]["hasNextPage"] or len(users) < len(runs)
    return Uses(node["artifactSequence"]["name"], users, has_more)


def _sdk_query(name: str) -> str:
    return str(getattr(sdk("wandb.sdk.artifacts._generated"), f"{name}_GQL"))


def _split_name(name: str) -> dict[str, str]:
    parts = name.split("/", 2)
    if len(parts) != 3 or not all(parts):
        raise BadInput(f"'{name}' is not of the form entity/project/artifact")
    return dict(zip(("entity", "project", "collection"), parts, strict=True))
