"""Match a tracker's own decisions with the sealed ones, so that each is counted once."""

import json
import struct
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from itertools import count

from tracebench.capsule.format import arrays, payloads
from tracebench.capsule.format.entry import Entry
from tracebench.capsule.read.contents import Contents
from tracebench.capsule.read.entries import scan, why_locked
from tracebench.errors import Damaged, TraceBenchError
from tracebench.evidence.record import Decision
from tracebench.store.scratch import ScratchMap

_KEPT = struct.Struct("qq")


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
    """A stack of numbers for each key, in flat memory."""

    def __init__(self) -> None:
        self._tops, self._below = ScratchMap(), ScratchMap()

    def push(self, key: str | None, number: int) -> None:
        if key and not self._tops.add(key, number):
            self._below.add(str(number), self._tops.pop(key))
            self._tops.add(key, number)

    def popped(self, key: str | None) -> Iterator[int]:
        while key and (number := self._tops.pop(key)) is not None:
            if (below := self._below.pop(str(number))) is not None:
                self._tops.add(key, below)
            yield number


class Duplicates:
    """The tracker's own decisions. `take` removes each one that a capsule also holds."""

    def __init__(self, tracked: Iterable[Decision], by_content: bool = True) -> None:
        """`by_content` is needed for entries that do not name their origin."""
        self._unsealed, self._origins, self._contents = ScratchMap(), _Stacks(), _Stacks()
        self._kinds: list[Decision] = []
        kinds: dict[Hashable, int] = {}
        for number, decision in enumerate(tracked):
            self._origins.push(decision.origin, number)
            if by_content:
                self._contents.push(_fingerprint(decision.request, decision.output), number)
            kind = kinds.setdefault((tuple(decision.needs.items()), decision.signals), len(kinds))
            if kind == len(self._kinds):
                self._kinds.append(Decision(0, decision.needs, signals=decision.signals))
            self._unsealed.add(str(number), _KEPT.pack(decision.time, kind))

    def take(self, entry: Entry) -> Decision | None:
        if not self._unsealed:
            return None
        for trace in entry.record.traces:
            self._first(self._origins.popped(trace))
        if origin := entry.record.origin:
            return self._first(self._origins.popped(origin))
        return self._first(self._contents.popped(_fingerprint_of(entry)))

    def _first(self, numbers: Iterator[int]) -> Decision | None:
        kept = next(filter(None, (self._unsealed.pop(str(number)) for number in numbers)), None)
        return self._decision(kept) if kept else None

    def _decision(self, kept: bytes) -> Decision:
        time, kind = _KEPT.unpack(kept)
        return self._kinds[int(kind)]._replace(time=time)

    def unsealed(self) -> Iterator[Decision]:
        return map(self._decision, self._unsealed.values())


class Sealed:
    """What a run's capsules hold, to tell which of the tracker's decisions are new. It is read when first asked."""

    def __init__(self, contents: Contents) -> None:
        self._capsules, self._contents = contents, _Stacks()
        self._has_contents = self.may_hide = False
        """Whether something was erased, redacted or encrypted that cannot be matched with the tracker's copy of it."""

    @cached_property
    def _origins(self) -> ScratchMap:
        origins, numbers = ScratchMap(), count()
        for segment in self._capsules.segments:
            with self._capsules.noting():
                for entry in scan(segment, decrypt=not why_locked(segment)):
                    record = entry.record
                    for origin in filter(None, (record.origin, *record.traces)):
                        origins.add(origin)
                    if not record.origin:
                        forms = {record.request[0], record.output[0]}
                        self.may_hide |= (
                            entry.erased or not entry.data or not forms.isdisjoint(("redacted", "digest"))
                        )
                        self._contents.push(_fingerprint_of(entry), next(numbers))
                        self._has_contents = True
        return origins

    @cached_property
    def _captured(self) -> set[int]:
        sizes, by_context = set(), Counter[str]()
        for segment in self._capsules.segments:
            with suppress(TraceBenchError):  # Whoever reads the decisions reports it.
                for record in (entry.record for entry in scan(segment, decrypt=False)):
                    if not record.origin:
                        by_context[record.context] += 1
                        sizes.add(record.batch.size if record.batch else 1)
        return {*sizes, *by_context.values(), by_context.total()}

    def captured(self) -> set[int]:
        """How many decisions the job captured: in each batch, with each model and call, and in all."""
        return self._captured

    def has_origin(self, origin: str) -> bool:
        return self._origins.get(origin) is not None

    def take(self, decision: Decision) -> bool:
        """Whether a capsule holds the decision. An entry that is matched by its content is matched once."""
        if self.has_origin(decision.origin or ""):
            return True
        fingerprint = _fingerprint(decision.request, decision.output) if self._has_contents else None
        return next(self._contents.popped(fingerprint), None) is not None
