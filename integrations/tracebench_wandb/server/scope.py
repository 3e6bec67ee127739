"""`ProjectScope`: list a project's runs, and recheck the server replies that earlier audits relied on."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial

from tracebench.adapter.trackers import ListedRun, Scope, ScopeHandle
from tracebench.errors import BadInput
from tracebench.store import dependencies
from tracebench_wandb.locators import RunPath
from tracebench_wandb.server.api import Server
from tracebench_wandb.server.artifacts import CachedArtifacts, HiddenProject
from tracebench_wandb.server.facts import Fact, stamp_of
from tracebench_wandb.server.helper_run import is_helper
from tracebench_wandb.server.records import RunInfo
from tracebench_wandb.server.run import ServerRun, identity_of
from tracebench_wandb.server.source import ENDED, KILLED


class ProjectScope(Scope):
    """The runs of one project on a W&B server."""

    def __init__(self, base_url: str | None, entity: str, project: str) -> None:
        self._server, self._entity, self._project = Server(base_url, CachedArtifacts), entity, project
        self.handle = ScopeHandle("wandb", f"{entity}/{project}", self._server.address)
        self.title = f"{entity}/{project} in {self._server.address}"
        self._stamp, self._files = lru_cache(4096)(self._current_stamp), lru_cache(1)(self._server.files)
        self._manifest_urls: dict[str, str | None] = {}
        """The manifest URLs from the last lineage that was checked, by artifact id."""

    def runs(self, query: str | None) -> Iterator[ListedRun]:
        try:
            filters = dict(json.loads(query or "{}"))
        except (ValueError, TypeError):
            raise BadInput('for W&B, --filter is a JSON object, such as {"config.stage": "prod"}') from None
        runs = self._server.runs(self._entity, self._project, filters)
        return (self._listed(run) for run in runs if not is_helper(run.path.id))

    def fetch(self, keys: Sequence[str]) -> Iterator[ListedRun]:
        runs = (self._server.run(RunPath(*key.split("/", 2))) for key in keys)
        return (self._listed(run) for run in runs if run)

    def fact(self, name: str) -> str:
        return self._stamp(name)

    def _current_stamp(self, name: str) -> str:
        """Repeat the request that gave a fact, and return the digest of the new reply."""
        with dependencies.recording() as recorded, suppress(FileNotFoundError, HiddenProject):
            self._repeat(*json.loads(name))
        return recorded.facts.get(name, "")

    def _repeat(self, kind: str, *subject: str) -> None:
        artifacts = self._server.artifacts
        match kind:
            case Fact.FILES:
                files = self._files(RunPath(*subject))
                files.refresh()
                files.listing()
            case Fact.FILE_BYTES:
                self._files(RunPath(*subject[:3])).bucket_object(subject[3]).record_etag()
            case Fact.LINEAGE:
                logged, used = artifacts.lineage(RunPath(*subject))
                self._manifest_urls = {each.id: each.manifest_url for each in (*logged, *used)}
            case Fact.ARTIFACT:
                artifacts.find(*subject)
            case Fact.VERSIONS:
                artifacts.versions(*subject)
            case Fact.ORGANIZATION:
                artifacts.organizations(*subject)
            case Fact.MANIFEST_BYTES:
                artifacts.manifest(subject[0], url=self._manifest_urls.get(subject[0])).record_etag()
            case Fact.ENTRY_BYTES:
                artifacts.entry(*subject).record_etag()

    def _listed(self, run: RunInfo) -> ListedRun:
        key, identity, tags = "/".join(run.path), identity_of(self._server, run), dict.fromkeys(run.tags, "")
        stamp = stamp_of(run) if run.state in (*ENDED, *KILLED) else None
        return ListedRun(key, identity, key, run.started, tags, partial(ServerRun, self._server, run), stamp)
