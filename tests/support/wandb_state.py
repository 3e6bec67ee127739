"""What the stand-in W&B server holds. Tests read and change it directly."""

import base64
import hashlib
import json
from dataclasses import dataclass, field
from datetime import UTC, datetime


def md5_of(data):
    return base64.b64encode(hashlib.md5(data).digest()).decode()


def now():
    return datetime.now(UTC)


@dataclass(eq=False)
class Run:
    project: str
    id: str
    entity: str = "team"
    name: str = ""
    state: str = "running"
    config: dict = field(default_factory=dict)  # As sent: each value is under "value".
    summary: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    files: dict = field(default_factory=dict)  # Name to bytes.
    tags: list = field(default_factory=list)
    commit: str | None = None
    job_type: str | None = None
    group: str | None = None
    notes: str | None = None
    created: datetime = field(default_factory=now)
    logged: list = field(default_factory=list)
    used: list = field(default_factory=list)
    heartbeat: datetime = field(default_factory=now)

    @property
    def storage_id(self):
        return f"Run:{self.project}:{self.id}"


@dataclass(eq=False)
class Artifact:
    id: str
    entity: str
    project: str
    collection: str
    type: str
    digest: str
    digest_algorithm: str = "MANIFEST_MD5"
    version: int | None = None  # Given at commit.
    state: str = "PENDING"
    aliases: list = field(default_factory=list)
    ttl: int = -1  # Seconds; -1 inherits the team's default, and -2 is none.
    description: str | None = None
    metadata: str | None = None
    manifest: bytes = b""
    files: dict = field(default_factory=dict)  # Path to bytes, without references.
    producer: Run | None = field(default=None, repr=False)
    client_ids: list = field(default_factory=list)
    created: datetime = field(default_factory=now)

    @property
    def name(self):
        return f"{self.collection}:v{self.version}"


class State:
    def __init__(self):
        self.url = ""
        self.entity = "team"
        self.runs = {}  # By (project, id).
        self.artifacts = []
        self.page_size = 1000
        self.default_ttl = None
        self.config_as_object = False
        self.features = {"ARTIFACT_DIGEST_ALGORITHM", "TOTAL_COUNT_IN_FILE_CONNECTION"}
        """Clear it to act as an older server, which refuses the fields that each feature adds."""
        self.organizations = {"Acme Inc": "acme-org"}  # Those of the entity: title to entity.
        self.links = {}  # A Registry's (project, collection) to its list of (artifact, aliases).
        self.hidden = set()  # Projects that the key cannot see.
        self.deleted_runs = set()  # Their (project, id) cannot be used again.
        self.signature = "secret"  # Change it to expire every signed URL.

    def add_artifact(self, run, collection, type, files, aliases=()):
        """Make a committed version without the cost of the SDK."""
        id = f"Artifact:{len(self.artifacts) + 1}"
        contents = {path: {"digest": md5_of(data), "size": len(data)} for path, data in files.items()}
        artifact = Artifact(id, self.entity, run.project, collection, type, id, producer=run, ttl=-2)
        artifact.files, artifact.manifest = dict(files), json.dumps({"contents": contents}).encode()
        self.artifacts.append(artifact)
        run.logged.append(artifact)
        self.commit(artifact, aliases)
        return artifact

    def commit(self, artifact, aliases):
        artifact.version = sum(
            (each.project, each.collection) == (artifact.project, artifact.collection)
            for each in self.artifacts
            if each.version is not None
        )
        self.move_aliases(artifact, [*aliases, "latest"])
        artifact.state = "COMMITTED"

    def delete_run(self, project, id):
        del self.runs[project, id]
        self.deleted_runs.add((project, id))

    def add_run(self, project, id, **fields):
        """Make a finished run without the cost of the SDK."""
        run = self.runs[project, id] = Run(project, id, **{"state": "finished", "name": id, **fields})
        return run

    def versions(self, project, collection):
        return [
            each
            for each in self.artifacts
            if (each.project, each.collection, each.state) == (project, collection, "COMMITTED")
        ]

    def artifact(self, project, name):
        """Find a live version by "collection:vN" or "collection:alias"."""
        collection, _, alias = name.partition(":")
        for each in self.versions(project, collection):
            if (alias or "latest") in (f"v{each.version}", *each.aliases):
                return each
        return None

    def artifact_by_id(self, id):
        return next((each for each in self.artifacts if id in (each.id, *each.client_ids)), None)

    def move_aliases(self, artifact, aliases):
        for each in self.versions(artifact.project, artifact.collection):
            each.aliases = [alias for alias in each.aliases if alias not in aliases]
        artifact.aliases = list(dict.fromkeys([*artifact.aliases, *aliases]))

    def delete_artifact(self, artifact):
        was_latest = "latest" in artifact.aliases
        artifact.state, artifact.aliases, artifact.files = "DELETED", [], {}
        if was_latest and (left := self.versions(artifact.project, artifact.collection)):
            self.move_aliases(left[-1], ["latest"])
