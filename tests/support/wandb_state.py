"""What the stand-in W&B server holds. Tests read and change it directly."""

from dataclasses import dataclass, field
from datetime import UTC, datetime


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
        self.features = {"ARTIFACT_DIGEST_ALGORITHM"}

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
