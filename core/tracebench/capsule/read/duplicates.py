"""Match a tracker's own decisions with the sealed ones, so that each is counted once."""

import json
from collections import defaultdict
from collections.abc import Iterable
from hashlib import sha256

from tracebench.capsule.format import arrays, payloads
from tracebench.capsule.format.entry import Entry
from tracebench.errors import Damaged
from tracebench.evidence.record import Decision, Needs


def _fingerprint(request: object, output: object) -> bytes | None:
    """Hash a request and its output.

    A trace logs inputs as {argument: value}, so a lone argument is unwrapped.
    """
    while isinstance(request, dict) and len(request) == 1:
        request = next(iter(request.values()))
    if request is None or output is None:
        return None
    return sha256(json.dumps(payloads.plain([request, output]), sort_keys=True).encode()).digest()


class Duplicates:
    """The tracker's own decisions. `take` removes each one that a capsule also holds."""

    def __init__(self, tracked: Iterable[Decision]) -> None:
        self.unsealed: dict[int, Decision] = {}
        self._numbers: dict[str | bytes | None, list[int]] = defaultdict(list)
        shared: dict[object, Needs] = {}
        for number, decision in enumerate(tracked):
            self._numbers[decision.origin].append(number)
            self._numbers[_fingerprint(decision.request, decision.output)].append(number)
            needs = shared.setdefault(tuple(decision.needs.items()), decision.needs)
            self.unsealed[number] = decision._replace(needs=needs, request=None, output=None)

    def take(self, entry: Entry) -> Decision | None:
        if not self.unsealed:
            return None
        for trace in entry.record.traces:
            self._take(trace)
        try:
            key = entry.record.origin or _fingerprint(*entry.values())
        except (arrays.MissingLibrary, Damaged):
            return None
        return self._take(key)

    def _take(self, key: str | bytes | None) -> Decision | None:
        numbers = self._numbers.get(key, []) if key else []
        while numbers:
            if duplicate := self.unsealed.pop(numbers.pop(), None):
                return duplicate
        return None
