"""Match the decisions that a tracker logged with the sealed ones, so that each is counted once."""

import json
import struct
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from typing import NamedTuple

from tracebench.capsule.format import arrays, payloads
from tracebench.capsule.format.entry import Entry
from tracebench.capsule.read.contents import Contents
from tracebench.capsule.read.entries import scan, why_locked
from tracebench.errors import Damaged, TraceBenchError
from tracebench.evidence.record import Decision
from tracebench.store.scratch import ScratchMap

_TIME_AND_KIND = struct.Struct("qq")


def _fingerprint(request: object, output: object) -> str | None:
    """Hash a request and its output.

    A trace logs inputs as {argument: value}, so a lone argument is unwrapped.
    """
    while isinstance(request, dict) and len(request) == 1:
        request = next(iter(request.values()))
    if request is None or output is None:
        return None
    return sha256(json.dumps(payloads.plain([request, output]), sort_keys=True).encode()).hexdigest()


def _fingerprint_of(entry: Entry) -> str | None:
    try:
        return _fingerprint(*entry.values())
    except (arrays.MissingLibrary, Damaged):
        return None


class _Stacks:
    """A stack of numbers for each key. It moves to a temporary file as it grows."""

    def __init__(self) -> None:
        self._tops, self._below = ScratchMap(), ScratchMap()

    def push(self, key: str | None, number: int) -> None:
        if key and not self._tops.add(key, number):
            self._below.add(str(number), self._tops.pop(key))
            self._tops.add(key, number)

    def pop(self, key: str | None) -> int | None:
        number: int | None = self._tops.pop(key) if key else None
        if key and number is not None and (below := self._below.pop(str(number))) is not None:
            self._tops.add(key, below)
        return number


class TrackerDecisions:
    """The decisions that the tracker logged, less those that `pop_match` has matched with a sealed entry."""

    def __init__(self, tracked: Iterable[Decision], match_by_content: bool = True) -> None:
        """Read all the decisions. `match_by_content` is needed for entries that do not name their origin."""
        self._unsealed, self._origins, self._fingerprints = ScratchMap(), _Stacks(), _Stacks()
        self._kinds: list[Decision] = []
        kinds: dict[Hashable, int] = {}
        for number, decision in enumerate(tracked):
            self._origins.push(decision.origin, number)
            if match_by_content:
                self._fingerprints.push(_fingerprint(decision.request, decision.output), number)
            kind = kinds.setdefault((tuple(decision.needs.items()), decision.signals), len(kinds))
            if kind == len(self._kinds):
                self._kinds.append(Decision(0, decision.needs, signals=decision.signals))
            self._unsealed.add(str(number), _TIME_AND_KIND.pack(decision.time, kind))

    def pop_match(self, entry: Entry) -> Decision | None:
        """Remove and return the tracker's copy of a sealed decision, if there is one."""
        if not self._unsealed:
            return None
        for trace in entry.record.traces:
            self._pop(self._origins, trace)
        if entry.record.origin:
            return self._pop(self._origins, entry.record.origin)
        return self._pop(self._fingerprints, _fingerprint_of(entry))

    def _pop(self, stacks: _Stacks, key: str | None) -> Decision | None:
        while (number := stacks.pop(key)) is not None:
            if packed := self._unsealed.pop(str(number)):
                return self._decision(packed)
        return None

    def _decision(self, packed: bytes) -> Decision:
        time, kind = _TIME_AND_KIND.unpack(packed)
        return self._kinds[int(kind)]._replace(time=time)

    def unsealed(self) -> Iterator[Decision]:
        return map(self._decision, self._unsealed.values())


class _Index(NamedTuple):
    """The origins of the sealed decisions, and the fingerprints of the decisions that have no origin."""

    origins: ScratchMap
    fingerprints: _Stacks | None
    has_unmatchable: bool


class SealedDecisions:
    """Tells which of the tracker's decisions are already sealed. The capsules are read at the first question.

    A segment that cannot be read is skipped here, and is reported by the audit and by `verify`.
    """

    def __init__(self, contents: Contents) -> None:
        self._segments = contents.segments

    @cached_property
    def _index(self) -> _Index:
        origins, fingerprints, count, has_unmatchable = ScratchMap(), _Stacks(), 0, False
        for segment in self._segments:
            with suppress(TraceBenchError):
                for entry in scan(segment, decrypt=not why_locked(segment)):
                    record = entry.record
                    for origin in filter(None, (record.origin, *record.traces)):
                        origins.add(origin)
                    if not record.origin:
                        is_hidden = {record.request[0], record.output[0]} & {"redacted", "digest"}
                        has_unmatchable |= bool(is_hidden or entry.erased or not entry.data)
                        fingerprints.push(_fingerprint_of(entry), count)
                        count += 1
        return _Index(origins, fingerprints if count else None, has_unmatchable)

    @cached_property
    def _sizes(self) -> set[int]:
        sizes, by_context = set(), Counter[str]()
        for segment in self._segments:
            with suppress(TraceBenchError):
                for record in (entry.record for entry in scan(segment, decrypt=False)):
                    if not record.origin:
                        by_context[record.context] += 1
                        sizes.add(record.batch.size if record.batch else 1)
        return {*sizes, *by_context.values(), by_context.total()}

    def captured_sizes(self) -> set[int]:
        """Return how many decisions the job captured: in each batch, in each context, and in all."""
        return self._sizes

    def has_unmatchable(self) -> bool:
        """Whether an entry is erased, redacted or encrypted, and so cannot be matched with the tracker's copy."""
        return self._index.has_unmatchable

    def has_origin(self, origin: str) -> bool:
        return self._index.origins.get(origin) is not None

    def match(self, decision: Decision) -> bool:
        """Return whether a capsule holds the decision. An entry can be matched by its content only once."""
        if self.has_origin(decision.origin or ""):
            return True
        stacks = self._index.fingerprints
        return stacks is not None and stacks.pop(_fingerprint(decision.request, decision.output)) is not None
