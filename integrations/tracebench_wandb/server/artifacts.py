"""A typed client for the artifacts of a W&B server."""

import json
import time
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from tracebench.errors import BadInput, Unreachable
from tracebench.evidence.record import User
from tracebench.store import dependencies
from tracebench.store.dependencies import Memo
from tracebench_wandb.locators import RunPath
from tracebench_wandb.server import facts
from tracebench_wandb.server.connection import Connection, descend, sdk
from tracebench_wandb.server.facts import Fact
from tracebench_wandb.server.records import ArtifactVersion, Entry, Lineage, parse_artifact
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
    """The artifacts of one server. Each answer is recorded as a fact."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._memo = connection, Memo(512)

    def whole_name(self, name: str, run: RunPath) -> str:
        """Complete [[entity/]project/]collection as the SDK would in this run."""
        if not is_in_registry(name):
            return "/".join([*run[: 2 - name.count("/")], name])
        # The Registry belongs to an organisation's own entity, which a path may omit or call by its title.
        *given, project, collection = name.split("/")
        known = self.organizations(run.entity)
        if given:
            return f"{known.get(given[0], given[0])}/{project}/{collection}"
        if len(known) != 1:
            raise HiddenProject(f"{run.entity} is in {len(known)} organisations: write ORGANISATION/{name}")
        return f"{next(iter(known.values()))}/{name}"

    def organizations(self, entity: str) -> dict[str, str]:
        """Map the title of each organisation that a team or user is in to that organisation's entity."""

        def ask() -> dict[str, str]:
            with self._connection.translated():
                found = self._connection.query(_sdk_query("FETCH_ORG_INFO_FROM_ENTITY"), {"entity": entity})
                own = descend(found, "entity", "organization")
                every = [own] if own else descend(found, "entity", "user", "organizations") or []
                known = {each["name"]: each["orgEntity"]["name"] for each in every if each["orgEntity"]}
            facts.saw(Fact.ORGANIZATION.of(entity), sorted(known.items()))
            return known

        return self._memo.get(("organizations", entity), ask)

    def lineage(self, path: RunPath) -> Lineage:
        fragments = (text := _sdk_query("RUN_OUTPUT_ARTIFACTS"))[text.index("fragment ") :]
        query = _LINEAGE % {"page": _LINEAGE_PAGE} + fragments

        def listed(field: str, paged_query: str) -> list[ArtifactVersion]:
            if run is None:
                return []
            if run[field]["pageInfo"]["hasNextPage"] is False:
                return [parse_artifact(edge["node"]) for edge in run[field]["edges"]]
            return self._paged(paged_query, path.variables(), "run")

        with self._connection.translated():
            run = descend(
                self._connection.query(query, path.variables(), self._unsupported()), "project", "run"
            )
            found = Lineage(
                listed("outputArtifacts", "RUN_OUTPUT_ARTIFACTS"),
                listed("inputArtifacts", "RUN_INPUT_ARTIFACTS"),
            )
        facts.saw(Fact.LINEAGE.of(*path), found)
        return found

    def uses(self, path: RunPath) -> list[Uses]:
        """List who used each version that a run logged."""
        with self._connection.translated():
            try:
                nodes = self._connection.pages(_USES, path.variables(), ("project", "run", "outputArtifacts"))
                found = list(map(_uses, nodes))
            except FileNotFoundError:
                raise self._connection.unreachable(f"it no longer has the run {'/'.join(path)}") from None
        dependencies.saw_volatile()
        return found

    def find(self, name: str) -> ArtifactVersion | None:
        """Find entity/project/collection:vN or :alias, or raise HiddenProject. A link resolves to its source."""
        with self._connection.translated():
            member = self._membership(name)
            found = member and parse_artifact(
                member["artifact"], f"{name.partition(':')[0]}:v{member['versionIndex']}"
            )
        facts.saw(Fact.ARTIFACT.of(name), found)
        return found or None

    def versions(self, name: str, type: str) -> list[ArtifactVersion]:
        """List the versions of an artifact, oldest first."""
        variables = _collection(name) | {"type": type}
        found = self._paged("PROJECT_ARTIFACTS", variables, "artifactType", "artifactCollection")
        found.sort(key=lambda each: each.version)
        facts.saw(Fact.VERSIONS.of(name, type), found)
        return found

    def manifest(self, artifact_id: str, place: str = "", url: str | None = None) -> BucketObject:
        def sign() -> str:
            reply = self._connection.query(_sdk_query("FETCH_ARTIFACT_MANIFEST"), {"id": artifact_id})
            if (manifest := descend(reply, "artifact", "currentManifest")) is None:
                raise FileNotFoundError(place)
            return str(manifest["file"]["directUrl"])

        return BucketObject(self._connection, place, 1, Fact.MANIFEST_BYTES.of(artifact_id), sign, url)

    def entries(self, artifact: ArtifactVersion) -> list[Entry]:
        """Raise FileNotFoundError if the artifact is gone."""
        manifest = self.manifest(artifact.id, f"the manifest of {artifact.pinned}", artifact.manifest_url)
        with self._connection.translated(), manifest.open() as stream:
            return [
                Entry(
                    path,
                    int(entry.get("size") or 0),
                    entry["digest"],
                    entry.get("ref"),
                    bool(entry.get("ref") and (entry.get("extra") or {}).get("versionID")),
                )
                for path, entry in sorted(json.load(stream)["contents"].items())
            ]

    def file_of(self, artifact: ArtifactVersion, path: str) -> BucketObject:
        if artifact.member is None:
            raise HiddenProject(f"{artifact.pinned} is in a project that this key cannot see")
        return self.entry(artifact.member, path)

    def entry(self, member: str, path: str) -> BucketObject:
        def first_page() -> dict[str, Any]:
            return {file["name"]: file for file in islice(self._files(member, None), _PAGE)}

        def described() -> Any:
            if found := next((each for each in self._files(member, [path]) if each["name"] == path), None):
                return found
            dependencies.saw_volatile()
            raise FileNotFoundError(place)

        place = f"{member}/{path}"
        with self._connection.translated():
            # One request signs the URLs of a small artifact's every file.
            file = self._memo.get(("files", member), first_page).get(path) or described()
            size, fact = int(file["sizeBytes"]), Fact.ENTRY_BYTES.of(member, path)
            return BucketObject(
                self._connection, place, size, fact, lambda: described()["directUrl"], file["directUrl"]
            )

    def list_on_run(self, path: RunPath, name: str) -> ArtifactVersion:
        """Add a committed version to the artifacts that a run logged."""
        with self._connection.translated():
            node = self._membership(name)["artifact"]
            artifact = parse_artifact(node)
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
            self._connection.query(_LOG_EXISTING, {"input": existing})
        for pause in (0, 0.5, 2):  # A list can lag behind a write.
            time.sleep(pause)
            if any(each.id == artifact.id for each in self.lineage(path).logged):
                return artifact
        raise self._connection.unreachable(f"it stored {artifact.pinned}, but did not list it on the run")

    def _files(self, member: str, names: list[str] | None) -> Iterator[Any]:
        collection, _, alias = member.rpartition(":")
        variables = {**_collection(collection), "alias": alias, "fileNames": names, "perPage": _PAGE}
        route = ("project", "artifactCollection", "artifactMembership", "files")
        try:
            # Older servers have no totalCount here, and we do not need it.
            yield from self._connection.pages(
                _sdk_query("ARTIFACT_MEMBERSHIP_FILES"), variables, route, ("totalCount",)
            )
        except FileNotFoundError:
            return

    def _unsupported(self) -> tuple[str, ...]:
        return () if self._connection.has_feature("ARTIFACT_DIGEST_ALGORITHM") else ("digestAlgorithm",)

    def _paged(self, query: str, variables: Mapping[str, str], *owner: str) -> list[ArtifactVersion]:
        route = ("project", *owner, "artifacts")
        with self._connection.translated():
            nodes = self._connection.pages(
                _sdk_query(query), {**variables, "perPage": _PAGE}, route, self._unsupported()
            )
            try:
                return [parse_artifact(node) for node in nodes]
            except FileNotFoundError:
                return []

    def _membership(self, name: str) -> Any:
        variables = _collection(name)
        member = variables.pop("collection")
        variables["name"] = member if ":" in member else f"{member}:latest"
        query = _sdk_query("ARTIFACT_MEMBERSHIP_BY_NAME")
        reply = self._connection.query(query, {**variables, "includeAliases": True}, self._unsupported())
        if reply["project"] is None:
            facts.saw(Fact.ARTIFACT.of(name), "hidden")
            project = "{entity}/{project}".format_map(variables)
            raise HiddenProject(f"{self._connection.address} has no project {project} that this key can see")
        if (found := reply["project"]["artifactCollectionMembership"]) and found["artifact"] is None:
            facts.saw(Fact.ARTIFACT.of(name), "hidden source")
            raise HiddenProject(f"{name} is a link to a version that this key cannot see")
        return found if found and found["artifact"]["state"] != "DELETED" else None


class SharedArtifacts(Artifacts):
    """A client that caches the lookups that the runs of one fleet pass share."""

    def find(self, name: str) -> ArtifactVersion | None:
        def is_final(found: ArtifactVersion | None) -> bool:
            return found is not None or "/tracebench-" not in name  # Sealing makes these.

        return self._memo.get(("artifact", name), partial(super().find, name), is_final)

    def versions(self, name: str, type: str) -> list[ArtifactVersion]:
        return self._memo.get(("versions", name, type), partial(super().versions, name, type))

    def entries(self, artifact: ArtifactVersion) -> list[Entry]:
        key = ("entries", artifact.id)
        return self._memo.get(key, partial(super().entries, artifact), lambda found: len(found) < 1000)


def _uses(node: Any) -> Uses:
    runs = [edge["node"] for edge in node["usedBy"]["edges"]]
    users = [
        User(
            f"{project['entity']['name']}/{project['name']}/{run['name']}", run["displayName"] or run["name"]
        )
        for run in runs
        if (project := run and run["project"])  # Null where the key cannot see it.
    ]
    has_more = node["usedBy"]["pageInfo"]["hasNextPage"] or len(users) < len(runs)
    return Uses(node["artifactSequence"]["name"], users, has_more)


def _sdk_query(name: str) -> str:
    return str(getattr(sdk("wandb.sdk.artifacts._generated"), f"{name}_GQL"))


def _collection(name: str) -> dict[str, str]:
    parts = name.split("/", 2)
    if len(parts) != 3 or not all(parts):
        raise BadInput(f"'{name}' is not of the form entity/project/artifact")
    return dict(zip(("entity", "project", "collection"), parts, strict=True))
