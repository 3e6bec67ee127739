"""The description of a fleet job, and the result that a worker reports for one run."""

import time
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib.metadata import version
from typing import Literal

from pydantic import Field

from tracebench.audit.replays import ReplayOrder
from tracebench.capsule.crypto.keys import Trust
from tracebench.capsule.format.verdicts import Verdict
from tracebench.report.fleet_model import RunRow
from tracebench.settings.config import Settings
from tracebench.store import instants, strict_json
from tracebench.store.blobs import digest_of
from tracebench.store.dependencies import Dependencies
from tracebench.trackers.scope import ListedRun, ScopeHandle

_SCORING_VERSION = 3
"""Increase this when the same evidence would give a different audit, so that cached audits are not reused."""


@dataclass(frozen=True)
class Selection:
    """The filters that choose which runs a job audits."""

    since: int | None = None
    until: int | None = None
    name: str | None = None
    tags: tuple[str, ...] = ()
    """Each is KEY or KEY=VALUE."""
    query: str | None = None
    skip_deleted: bool = False

    def matches(self, run: ListedRun) -> bool:
        if self.since is not None and run.started < self.since:
            return False
        wanted = (tag.partition("=") for tag in self.tags)
        return run.is_unlabelled or (
            (self.until is None or run.started < self.until)
            and (self.name is None or fnmatchcase(run.identity.name, self.name))
            and not (self.skip_deleted and run.deleted)
            and all(
                key + equals + value in run.tags or (equals and run.tags.get(key) == value)
                for key, equals, value in wanted
            )
        )


@dataclass(frozen=True)
class Order:
    """The user's request. It may hold passwords, so it goes straight to workers, and the queue has only its digest."""

    scopes: tuple[ScopeHandle, ...]
    selection: Selection
    settings: Settings
    trust: Trust
    as_of: int | None = None
    attach: bool = False
    seal: bool = False
    replay: ReplayOrder | None = None

    @property
    def only_reads(self) -> bool:
        return not (self.attach or self.seal or self.replay)

    def _digest(self, *parts: object) -> str:
        trust = [sorted(self.trust.trusted), sorted(self.trust.revoked.items()), self.trust.roots]
        return digest_of(
            repr([version("tracebench"), self.settings.model_dump_json(), trust, self.as_of, *parts]).encode()
        )

    def digest(self) -> str:
        return self._digest(self.scopes, self.selection, self.attach, self.seal, self.replay)

    def scoring_digest(self) -> str:
        """Hash everything that an audit depends on, apart from the run itself."""
        # With --as-of, an audit notes the day on which it was read.
        return self._digest(_SCORING_VERSION, self.as_of is not None and instants.day_of(instants.now()))

    def listing_digest(self) -> str:
        return digest_of(repr([self.scopes, self.selection]).encode())


@dataclass(frozen=True)
class Job:
    """An order that has been entered in a queue."""

    id: str
    queue: str
    order: Order
    today: int
    lease_seconds: float
    attempt: int = field(default_factory=time.time_ns)
    """When this command started or resumed the job, in nanoseconds."""


class Reusable(strict_json.Document):
    """The conditions for reusing a run's audit: an unchanged stamp and footprint, and a date in this range."""

    stamp: str
    footprint: Dependencies
    since: int
    until: int


class RunResult(strict_json.Document):
    """A worker's report on one run."""

    format: Literal["tracebench/outcome/v1"] = Field("tracebench/outcome/v1", alias="schema")
    row: RunRow
    verdict: Verdict | None = None
    reusable: Reusable | None = None


def task_key(scope: int, key: str) -> str:
    return f"{scope}:{key}"


def split_key(run: str) -> tuple[int, str]:
    scope, _, key = run.partition(":")
    return int(scope), key
