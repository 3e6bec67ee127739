"""The GraphQL fields of the stand-in W&B server.

W&B publishes no schema, so an object is a dict of values and of functions of the field's arguments,
and a reply holds exactly the fields that the SDK selected.
"""

import functools
import json
import re
from urllib.parse import quote

from graphql import FieldNode, FragmentDefinitionNode, InlineFragmentNode, Undefined, parse
from graphql import value_from_ast_untyped as value_of

from tests.support.wandb_state import Artifact, Run, md5_of

parsed = functools.cache(parse)
INTERFACES = dict.fromkeys(("ArtifactSequence", "ArtifactPortfolio"), "ArtifactCollection")


class Refused(Exception):
    """An error that the service would put in its reply."""


class Conflict(Refused):
    """One that comes with the status 409."""


def operation_of(query):
    return next(each for each in parsed(query).definitions if not isinstance(each, FragmentDefinitionNode))


def execute(state, query, given):
    operation = operation_of(query)
    fragments = {each.name.value: each for each in parsed(query).definitions if each is not operation}
    variables = {
        each.variable.name.value: value_of(each.default_value)
        for each in operation.variable_definitions
        if each.default_value
    } | given

    def arguments(node):
        return _defined({each.name.value: value_of(each.value, variables) for each in node.arguments})

    def select(value, selections):
        if value is None or selections is None:
            return value
        if isinstance(value, list):
            return [select(each, selections) for each in value]
        reply = {}
        for node in selections.selections:
            if any(bool(arguments(d).get("if")) == (d.name.value == "skip") for d in node.directives):
                continue
            if isinstance(node, FieldNode):
                found = value[node.name.value]
                found = found(**arguments(node)) if callable(found) else found
                reply[(node.alias or node.name).value] = select(found, node.selection_set)
                continue
            fragment = node if isinstance(node, InlineFragmentNode) else fragments[node.name.value]
            kind = value.get("__typename")
            if kind is None or fragment.type_condition.name.value in (kind, INTERFACES.get(kind)):
                reply |= select(value, fragment.selection_set)
        return reply

    root = Mutations(state).root() if operation.operation.value == "mutation" else Views(state).root()
    return select(root, operation.selection_set)


def _defined(values):
    return {
        key: _defined(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if value is not None and value is not Undefined
    }


def _stamp(time):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ")


def _flat(row, prefix=""):
    for key, value in row.items():
        if isinstance(value, dict) and "_type" not in value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _kind(value):
    """As the server's index describes a value. Dicts are flattened into keys, but not inside a list."""
    if isinstance(value, list):
        return {"type": "list", "items": list(map(_kind, value))}
    if isinstance(value, dict):
        return {
            "type": value.get("_type", "map"),
            "keys": {key: [_kind(each)] for key, each in value.items()},
        }
    return {"type": "number" if isinstance(value, int | float) else "string"}


def _history_keys(run):
    kinds = {}
    for row in run.history:
        for key, value in _flat(row):
            kind = _kind(value)
            known = kinds.setdefault(key, {}).setdefault(kind["type"], kind | {"count": 0})
            known["count"] += 1
    return {
        "lastStep": run.history[-1].get("_step", -1) if run.history else -1,
        "keys": {key: {"typeCounts": list(each.values())} for key, each in kinds.items()},
    }


def _sample(run, keys=None, minStep=0, maxStep=float("inf"), samples=500):
    # The SDK takes maxStep as inclusive when it names keys, and as exclusive when it does not.
    rows = [row for row in run.history if minStep <= row.get("_step", 0) < maxStep + bool(keys)]
    if keys:
        flat = [dict(_flat(row)) for row in rows]
        rows = [{key: row[key] for key in keys} for row in flat if row.keys() >= set(keys)]
    return rows if len(rows) <= samples else [rows[i * len(rows) // samples] for i in range(samples)]


def _matches(run, filters):
    fields = {"name": run.id, "state": run.state, "tags": run.tags, "group": run.group}
    fields |= {"display_name": run.name, "displayName": run.name, "jobType": run.job_type}
    fields |= {"createdAt": _stamp(run.created), "created_at": _stamp(run.created)}
    fields |= _flat({key: each["value"] for key, each in run.config.items()}, "config.")
    fields |= _flat(run.summary, "summary_metrics.")

    def holds(key, wanted):
        if key in ("$and", "$or"):
            return (all if key == "$and" else any)(_matches(run, each) for each in wanted)
        found = fields.get(key)
        values = found if isinstance(found, list) else [found]
        tests = {
            "$eq": lambda x: x in values,
            "$ne": lambda x: x not in values,
            "$in": lambda x: any(each in x for each in values),
            "$nin": lambda x: not any(each in x for each in values),
            "$exists": lambda x: (found is not None) == x,
            "$gt": lambda x: found is not None and found > x,
            "$gte": lambda x: found is not None and found >= x,
            "$lt": lambda x: found is not None and found < x,
            "$lte": lambda x: found is not None and found <= x,
            "$regex": lambda x: re.search(x, found or ""),
        }
        wanted = wanted if isinstance(wanted, dict) else {"$eq": wanted}
        if not wanted.keys() <= tests.keys():
            raise Refused("invalid filter")
        return all(tests[name](value) for name, value in wanted.items())

    return all(holds(key, wanted) for key, wanted in filters.items())


class Views:
    def __init__(self, state):
        self.state = state

    def root(self):
        entity = self.state.entity
        viewer = {"id": "User:1", "entity": entity, "username": "user", "name": "user", "admin": False}
        viewer |= {"email": "user@example.org", "flags": "{}", "deletedAt": None, "apiKeys": {"edges": []}}
        return {
            "viewer": viewer | {"teams": {"edges": [{"node": {"name": entity}}]}},
            "serverInfo": {"features": [{"name": name, "isEnabled": True} for name in self.state.features]},
            "entity": self.entity,
            "project": self.project,
            "model": self.project,
            "artifact": lambda id: self.artifact(self.state.artifact_by_id(id)),
            "clientIDMapping": lambda clientID: (
                (found := self.state.artifact_by_id(clientID)) and {"serverID": found.id}
            ),
        }

    def entity(self, name):
        """A team has one organisation, and a user may have any number."""
        every = [
            {"name": title, "orgEntity": {"name": entity}, "coreWeaveOrganizationId": None}
            for title, entity in self.state.organizations.items()
        ]
        owner = {"organization": every[0], "user": None}
        if len(every) != 1:
            owner = {"organization": None, "user": {"organizations": every}}
        return owner | {"xxhashDigestsEnabled": True}

    def since(self, feature, field, value):
        def get():
            if feature not in self.state.features:
                raise Refused(f'Cannot query field "{field}"')
            return value

        return get

    def registry(self, project, entity):
        """A Registry project. Its collections hold links, numbered apart from their sources."""
        about = {
            "id": f"Project:{project}",
            "internalId": project,
            "name": project,
            "entity": {"name": entity},
        }

        def collection(name):
            if (links := self.state.links.get((project, name))) is None:
                return None
            view = {"__typename": "ArtifactPortfolio", "id": name, "name": name, "project": about}

            def member(aliasName):
                for at, (artifact, aliases) in enumerate(links):
                    if aliasName in (f"v{at}", *aliases) or (aliasName, at + 1) == ("latest", len(links)):
                        return self.membership(artifact) | {"versionIndex": at, "artifactCollection": view}
                return None

            versions = functools.partial(self.page, [artifact for artifact, _ in links], self.artifact)
            return view | {"artifactMembership": member, "artifacts": versions}

        def membership(name):
            found = collection(name.partition(":")[0])
            return found and found["artifactMembership"](name.partition(":")[2])

        return about | {
            "artifactCollection": collection,
            "artifactType": lambda name: {"artifactCollection": collection},
            "artifactCollectionMembership": membership,
        }

    def page(self, items, view, first=None, after=None, **_):
        start = int(after or 0)
        end = min(len(items), start + min(first or 1000, self.state.page_size))
        return {
            "totalCount": len(items),
            "pageInfo": {"__typename": "PageInfo", "endCursor": str(end), "hasNextPage": end < len(items)},
            "edges": [
                {"node": view(item), "cursor": str(at), "version": f"v{getattr(item, 'version', '')}"}
                for at, item in enumerate(items[start:end], start + 1)
            ],
        }

    def storage_url(self, *parts):
        return f"{self.state.url}/storage/{quote('/'.join(parts))}?signature={self.state.signature}"

    def project(self, name=None, entityName=None):
        state = self.state
        if name in state.hidden:
            return None
        if entityName in state.organizations.values() and any(project == name for project, _ in state.links):
            return self.registry(name, entityName)
        known = any(project == name for project, _ in state.runs)
        if not known or (entityName or state.entity) != state.entity:
            return None
        project = name

        def matching(filters="{}", order="+created_at"):
            runs = [run for run in state.runs.values() if run.project == project]
            runs = [run for run in runs if _matches(run, json.loads(filters))]
            return sorted(runs, key=lambda run: run.created, reverse=order.startswith("-"))

        def run(name, missingOk=False):
            return self.run(state.runs.get((project, name)))

        def of_type(name):
            if not any((each.project, each.type) == (project, name) for each in state.artifacts):
                return None
            return {"artifactCollection": functools.partial(self.collection, project, type=name)}

        return {
            "id": f"Project:{name}",
            "internalId": f"ProjectInternalId:{name}",
            "name": name,
            "entity": {"id": "Entity:1", "name": state.entity},
            "readOnly": False,
            "acceptsSummaryDelta": False,
            "run": run,
            "bucket": run,
            "runCount": lambda **given: len(matching(**given)),
            "runs": lambda first=None, after=None, **given: self.page(
                matching(**given), self.run, first, after
            ),
            "artifact": lambda name: self.artifact(state.artifact(project, name)),
            "artifactType": of_type,
            "artifactCollection": functools.partial(self.collection, project),
            "artifactCollectionMembership": lambda name: self.membership(state.artifact(project, name)),
        }

    def run(self, run):
        if run is None:
            return None

        def files(names=(), pattern="%", **paging):
            like = ".*".join(map(re.escape, pattern.split("%")))
            # The service answers for a named file that is not there, with a size of zero.
            names = list(names) or sorted(name for name in run.files if re.fullmatch(like, name))
            place = ("run", run.project, run.id)
            return self.page(names, lambda name: self.file(place, name, run.files.get(name)), **paging)

        def artifacts(items):
            return lambda **paging: self.page(
                [a for a in items if a.state != "PENDING"], self.artifact, **paging
            )

        return {
            "__typename": "Run",
            "id": run.storage_id,
            "name": run.id,
            "displayName": run.name,
            "projectId": 1,
            "project": lambda: self.project(run.project),
            "state": run.state,
            "stopped": False,
            "readOnly": False,
            "tags": run.tags,
            "commit": run.commit,
            "group": run.group,
            "jobType": run.job_type,
            "notes": run.notes,
            "description": None,
            "sweepName": None,
            "user": {"name": "user", "username": "user"},
            "createdAt": _stamp(run.created),
            "heartbeatAt": _stamp(run.heartbeat),
            "config": run.config if self.state.config_as_object else json.dumps(run.config),
            "wandbConfig": lambda keys: json.dumps(
                {"t": run.config.get("_wandb", {}).get("value", {}).get("t", {})}
            ),
            "summaryMetrics": json.dumps(run.summary),
            "systemMetrics": "{}",
            "historyKeys": lambda: _history_keys(run),
            "historyLineCount": len(run.history),
            "historyTail": lambda: json.dumps([json.dumps(row) for row in run.history[-1:]]),
            "history": lambda **spec: [json.dumps(row) for row in _sample(run, **spec)],
            "sampledHistory": lambda specs: [_sample(run, **json.loads(spec)) for spec in specs],
            "parquetHistory": lambda liveKeys: {
                "parquetUrls": [],
                "liveData": _sample(run, liveKeys, samples=10**9),
            },
            "logLineCount": 0,
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "fileCount": len(run.files),
            "files": files,
            "outputArtifacts": artifacts(run.logged),
            "inputArtifacts": artifacts(run.used),
        }

    def file(self, place, name, data):
        url = self.storage_url(*place, name)
        md5 = "0" if data is None else md5_of(data)
        return {
            "__typename": "File",
            "id": json.dumps([*place, name]),
            "name": name,
            "displayName": name,
            "url": lambda upload=False: url,
            "directUrl": url,
            "uploadUrl": url,
            "uploadHeaders": [],
            "uploadMultipartUrls": None,
            "storagePath": name,
            "sizeBytes": len(data or b""),
            "mimetype": None,
            "updatedAt": None if data is None else "2026-01-01T00:00:00Z",
            "md5": md5,
            "digest": md5,
        }

    def collection(self, project, name, type=None):
        every = [each for each in self.state.artifacts if (each.project, each.collection) == (project, name)]
        if not every or type not in (None, every[0].type):
            return None
        live = self.state.versions(project, name)
        return {
            "__typename": "ArtifactSequence",
            "id": f"Sequence:{project}:{name}",
            "name": name,
            "project": lambda: self.project(project),
            "digestAlgorithm": every[0].digest_algorithm,
            "latestArtifact": lambda: self.artifact(live[-1] if live else None),
            "artifacts": lambda **paging: self.page(live[::-1], self.artifact, **paging),
            "artifactMembership": lambda aliasName: self.membership(
                self.state.artifact(project, f"{name}:{aliasName}")
            ),
        }

    def membership(self, artifact):
        if artifact is None:
            return None
        view = self.artifact(artifact)
        return view | {
            "__typename": "ArtifactCollectionMembership",
            "artifactCollection": view["artifactSequence"],
            "artifact": view,
        }

    def artifact(self, artifact):
        if artifact is None:
            return None
        collection = functools.partial(self.collection, artifact.project, artifact.collection)
        aliases = [*artifact.aliases, f"v{artifact.version}"] if artifact.state == "COMMITTED" else []

        def files(names=(), **paging):
            found = sorted(name for name in artifact.files if not names or name in names)
            place = ("entry", artifact.id)
            page = self.page(found, lambda name: self.file(place, name, artifact.files[name]), **paging)
            return page | {
                "totalCount": self.since("TOTAL_COUNT_IN_FILE_CONNECTION", "totalCount", len(found))
            }

        return {
            "__typename": "Artifact",
            "id": artifact.id,
            "artifactSequence": collection,
            "versionIndex": artifact.version,
            "artifactType": {"name": artifact.type},
            "description": artifact.description,
            "metadata": artifact.metadata,
            "ttlDurationSeconds": (self.state.default_ttl or -2) if artifact.ttl == -1 else artifact.ttl,
            "ttlIsInherited": artifact.ttl == -1,
            "tags": [],
            "historyStep": None,
            "state": artifact.state,
            "size": sum(map(len, artifact.files.values())),
            "digest": artifact.digest,
            "digestAlgorithm": self.since(
                "ARTIFACT_DIGEST_ALGORITHM", "digestAlgorithm", artifact.digest_algorithm
            ),
            "commitHash": artifact.digest,
            "fileCount": len(artifact.files),
            "createdAt": _stamp(artifact.created),
            "updatedAt": _stamp(artifact.created),
            "aliases": [
                {"__typename": "ArtifactAlias", "id": alias, "alias": alias, "artifactCollection": collection}
                for alias in aliases
            ],
            "artifactMemberships": lambda: {"edges": [{"node": self.membership(artifact)}]},
            "currentManifest": None if artifact.state == "DELETED" else self.manifest(artifact),
            "createdBy": lambda: self.run(artifact.producer),
            "usedBy": lambda: self.page(
                [run for run in self.state.runs.values() if artifact in run.used], self.run
            ),
            "files": files,
            "filesByManifestEntries": lambda entries=(), **_: files([each["name"] for each in entries]),
        }

    def manifest(self, artifact):
        return {"id": artifact.id, "file": self.file(("manifest", artifact.id), "wandb_manifest.json", b"")}


class Mutations(Views):
    """Each takes the fields of its `input`, under the service's names."""

    def root(self):
        names = [name for name in vars(Mutations) if not name.startswith("_") and name != "root"]
        return {name: lambda input, name=name: getattr(self, name)(**input) for name in names}

    def upsertBucket(self, id=None, name=None, modelName=None, **given):
        runs, project = self.state.runs, modelName or "uncategorized"
        run = next((each for each in runs.values() if each.storage_id == id), runs.get((project, name)))
        inserted = run is None
        if inserted:
            if name is None:
                raise Refused("run not found")
            if (project, name) in self.state.deleted_runs:
                raise Conflict(f"the id {name} belongs to a deleted run")
            run = runs[project, name] = Run(project, name, self.state.entity, name=f"run-{len(runs) + 1}")
        plain = {"displayName": "name", "jobType": "job_type", "groupName": "group"}
        for key in given.keys() & {*plain, "commit", "tags", "notes", "state"}:
            setattr(run, plain.get(key, key), given[key])
        if "config" in given:
            run.config = json.loads(given["config"])
        if "summaryMetrics" in given:
            run.summary = json.loads(given["summaryMetrics"])
        return {"bucket": self.run(run), "inserted": inserted}

    def rewindRun(self, runName, projectName, metricValue, **_):
        run = self.state.runs[projectName, runName]
        run.history = [row for row in run.history if row["_step"] <= metricValue]
        return {"rewoundRun": self.run(run)}

    def createRunFiles(self, projectName, runName, files, **_):
        run = self.state.runs.get((projectName, runName))
        files = [self.file(("run", projectName, runName), name, None) for name in files]
        return {"runID": run.storage_id if run else "", "uploadHeaders": [], "files": files}

    def markRunFilesUploaded(self, **_):
        return {"success": True}

    def deleteFiles(self, files, **_):
        for _, project, id, name in map(json.loads, files):
            self.state.runs[project, id].files.pop(name, None)
        return {"success": True}

    def deleteRun(self, id, **_):
        self.state.delete_run(*id.split(":")[1:])
        return {"clientMutationId": None}

    def createArtifact(self, projectName, artifactTypeName, digest, runName=None, clientID=None, **given):
        state = self.state
        name = given.get("artifactCollectionName") or given["artifactCollectionNames"][0]
        run, versions = state.runs.get((projectName, runName)), state.versions(projectName, name)
        if versions and versions[0].type != artifactTypeName:
            raise Refused(f"artifact {name} already exists with type {versions[0].type}")
        aliases = [each["alias"] for each in given.get("aliases", [])]
        if artifact := next((each for each in versions if each.digest == digest), None):
            state.move_aliases(artifact, [alias for alias in aliases if alias != "latest"])
            # A live run that repeats content does not list it. The public API's log_artifact, which
            # sends no client id, exists to list it. Neither is verified on the hosted service.
            is_output = not clientID
        else:
            artifact = Artifact(
                f"Artifact:{len(state.artifacts) + 1}",
                state.entity,
                projectName,
                name,
                artifactTypeName,
                digest,
                given.get("digestAlgorithm", "MANIFEST_MD5"),
                aliases=aliases,
                ttl=given.get("ttlDurationSeconds") or -1,
                description=given.get("description"),
                metadata=given.get("metadata"),
                producer=run,
            )
            state.artifacts.append(artifact)
            is_output = True
        if clientID:
            artifact.client_ids.append(clientID)
        if run and is_output and artifact not in run.logged:
            run.logged.append(artifact)
        return {"artifact": self.artifact(artifact)}

    def createArtifactManifest(self, artifactID, **_):
        return {"artifactManifest": self.manifest(self.state.artifact_by_id(artifactID))}

    def updateArtifactManifest(self, artifactManifestID, **_):
        return self.createArtifactManifest(artifactManifestID)

    def createArtifactFiles(self, artifactFiles, **_):
        nodes = [
            self.file(("entry", each["artifactID"]), each["name"], None)
            | {"artifact": {"id": each["artifactID"]}}
            for each in artifactFiles
        ]
        return {"files": {"edges": [{"node": node} for node in nodes]}}

    def commitArtifact(self, artifactID):
        artifact = self.state.artifact_by_id(artifactID)
        if artifact.state == "PENDING":
            self.state.commit(artifact, artifact.aliases)
        return {"artifact": self.artifact(artifact)}

    def useArtifact(self, projectName, runName, artifactID, **_):
        run, artifact = self.state.runs[projectName, runName], self.state.artifact_by_id(artifactID)
        if artifact not in run.used:
            run.used.append(artifact)
        return {"artifact": self.artifact(artifact)}

    def updateArtifact(self, artifactID, **given):
        artifact = self.state.artifact_by_id(artifactID)
        artifact.description = given.get("description", artifact.description)
        artifact.metadata = given.get("metadata", artifact.metadata)
        artifact.ttl = given.get("ttlDurationSeconds", artifact.ttl)
        return {"artifact": self.artifact(artifact), "artifactMembership": self.membership(artifact)}

    def addAliases(self, artifactID, aliases):
        self.state.move_aliases(self.state.artifact_by_id(artifactID), [each["alias"] for each in aliases])
        return {"success": True}

    def deleteAliases(self, artifactID, aliases):
        artifact, gone = self.state.artifact_by_id(artifactID), {each["alias"] for each in aliases}
        artifact.aliases = [alias for alias in artifact.aliases if alias not in gone]
        return {"success": True}

    def deleteArtifact(self, artifactID, deleteAliases=False):
        artifact = self.state.artifact_by_id(artifactID)
        if set(artifact.aliases) - {"latest"} and not deleteAliases:
            raise Refused("cannot delete an artifact that has an alias")
        self.state.delete_artifact(artifact)
        return {"artifact": self.artifact(artifact)}
