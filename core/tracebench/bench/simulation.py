"""Scores a simulated workload under each policy, with the same scorer that audits real runs."""

import hashlib
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import ceil
from typing import Any

from tracebench.bench.policies import POLICIES, Policy
from tracebench.bench.scenario import BenchConfig
from tracebench.bench.workload import Requests, workload
from tracebench.evidence.record import ARTIFACTS, CONTROLS, PAYLOADS, Component
from tracebench.report.build import horizon_report
from tracebench.scoring.drift import Scenario
from tracebench.scoring.sufficiency import Cohort, Rules, Score, percent, score
from tracebench.store.instants import DAY

Row = dict[str, Any]
BYTES_PER_TOKEN = 4
_BY_NAME = Policy("by-name", (*CONTROLS, *PAYLOADS), ARTIFACTS)
"""The policy of the retention sweep. It keeps controls and payloads, and only names the artifacts."""
_BEFORE_ANY_REQUEST = -1


def _cohorts(policy: Policy, arrivals: list[int], scenario: Scenario) -> Iterator[Cohort]:
    """Group requests with the same evidence. A group ends when a referenced artifact gets a new version."""
    cadences, start = [scenario.cadence(component) for component in policy.referenced], 0
    while start < len(arrivals):
        first = arrivals[start]
        change = min((first - first % cadence + cadence for cadence in cadences), default=arrivals[-1] + 1)
        end = bisect_left(arrivals, change, start)
        yield Cohort(policy.needs(first, scenario), arrivals[start:end])
        start = end


def _field_bytes(policy: Policy) -> int:
    """Count the bytes that a policy adds to each request: a digest per stored component, a name per reference."""
    stored = (each for each in policy.preserved if each is not Component.SEED)
    fields = [f',"{component}":"sha256:{"0" * 64}"' for component in stored]
    fields += [f',"{component}":"{component}@production"' for component in policy.referenced]
    return sum(map(len, fields))


class Simulation:
    """The scores of one workload. It reads a few thousand requests at a time, and keeps only counts."""

    def __init__(
        self, config: BenchConfig, regime: str, horizons: Sequence[int], retentions: Sequence[int]
    ) -> None:
        self._config, self._regime, self._horizons, self._retentions = config, regime, horizons, retentions
        self._scores: dict[tuple[Policy, int | None, int], Score] = defaultdict(Score)
        self._totals: Counter[str] = Counter()
        self._last: dict[str, int] = {}
        self._oldest: Counter[Component] = Counter()
        """For each artifact, the greatest age of a version when a request used it."""
        self._digest = hashlib.sha256()
        for requests in workload(config, regime):
            self._count(requests)
            self._score(requests.arrivals)

    def _count(self, requests: Requests) -> None:
        arrivals, scenario = requests.arrivals, self._config.scenario()
        self._digest.update(requests.lines)
        self._totals.update(
            requests=len(arrivals),
            line_bytes=len(requests.lines),
            input_tokens=sum(requests.input_tokens),
            output_tokens=sum(requests.output_tokens),
        )
        window = round(self._config.batch_window_ms * 1000)
        batches = list({arrival // window for arrival in arrivals})
        self._count_distinct("batches", batches, arrivals[-1] // window)
        for component in ARTIFACTS:
            cadence = scenario.cadence(component)
            last_uses = [times[-1] for _, times in _cohorts(Policy("", (), (component,)), arrivals, scenario)]
            self._count_distinct(component, [last // cadence for last in last_uses], arrivals[-1] // cadence)
            self._oldest[component] = max(self._oldest[component], *(last % cadence for last in last_uses))
        self._last["arrival"] = arrivals[-1]

    def _count_distinct(self, name: str, values: list[int], last: int) -> None:
        """Count a chunk's distinct values, except one that the previous chunk ended with."""
        self._totals[name] += len(values) - (self._last.get(name) == min(values))
        self._last[name] = last

    def _score(self, arrivals: list[int]) -> None:
        for policy in (*POLICIES, _BY_NAME):
            cohorts = list(_cohorts(policy, arrivals, self._config.scenario()))
            retentions: Sequence[int | None] = self._retentions if policy is _BY_NAME else [None]
            for retention in retentions:
                rules = Rules(_BEFORE_ANY_REQUEST, self._config.scenario(retention))
                for days in self._horizons:
                    scored = score(cohorts, days * DAY, rules)
                    self._scores[policy, retention, days].outcomes += scored.outcomes

    def summary(self) -> Row:
        totals = self._totals
        return {
            **{name: totals[name] for name in ("requests", "batches", "input_tokens", "output_tokens")},
            "duration_ms": self._last["arrival"] / 1000,
            "versions": {component: totals[component] for component in ARTIFACTS},
            "sha256": self._digest.hexdigest(),
        }

    def rows(self) -> Iterator[Row]:
        totals, requests = self._totals, self._totals["requests"]
        for policy in POLICIES:
            blobs = sum(
                totals[component] * self._config.size_of(component)
                for component in ARTIFACTS
                if component in policy.preserved
            )
            metadata = totals["line_bytes"] + requests * _field_bytes(policy)
            tokens = totals["input_tokens"] + totals["output_tokens"]
            payloads = BYTES_PER_TOKEN * tokens if Component.REQUEST in policy.preserved else 0
            for days in self._horizons:
                shares = horizon_report(days, self._scores[policy, None, days])
                yield {
                    "workload": self._regime,
                    "policy": policy.name,
                    "horizon_days": days,
                    "requests": requests,
                    **shares.model_dump(exclude={"days", "basis", "reconstructable_pct"}),
                    "evidence_bytes": blobs + metadata + payloads,
                    "bytes_per_request": round((blobs + metadata + payloads) / requests, 3),
                    "unique_blob_bytes": blobs,
                    "metadata_bytes": metadata,
                    "payload_bytes": payloads,
                }

    def _peak_bytes(self, component: Component, retention: float) -> int:
        """Return the peak storage: the current version, plus those replaced within the retention."""
        versions = 1 + ceil(round(retention * DAY) / self._config.scenario().cadence(component))
        return versions * self._config.size_of(component)

    def sweep_rows(self) -> Iterator[Row]:
        for retention in self._retentions:
            for days in self._horizons:
                scored = self._scores[_BY_NAME, retention, days]
                yield {
                    "workload": self._regime,
                    "retention_days": retention,
                    "horizon_days": days,
                    "artifact_coverage_pct": percent(scored.coverage(ARTIFACTS)),
                    "artifact_complete_pct": percent(scored.completeness(ARTIFACTS)),
                    "held_bytes": sum(self._peak_bytes(component, retention) for component in ARTIFACTS),
                }

    def retention_needed(self, days: int) -> Iterator[tuple[Component, int, int]]:
        """Yield each artifact, the fewest days of retention that lose no request, and the bytes stored."""
        for component in ARTIFACTS:
            overdue = self._oldest[component] + days * DAY - self._config.scenario().cadence(component)
            retention = max(0, overdue // DAY + 1)
            yield component, retention, self._peak_bytes(component, retention)
