"""Records each hit in one of the user's caches as a step, and answers it in a replay.

A miss is no step: the cached function runs, and takes its own steps. Nor is a hit on the very object that this decision has
had from that cache already, so a loop over a memoised function stays cheap. Reads are numbered, by cache and by branch, so
that a replay knows which of them were hits.
"""

from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from tracebench.application.changes import USE_IN_A_STEP, CallDetails, is_data
from tracebench.application.restorer import Restorer
from tracebench.application.state import ABSENT, CACHE_THE_DATA, RecordedValue, ValueContext, global_name
from tracebench.application.watches import is_large
from tracebench.capsule.format import objects, payloads
from tracebench.capsule.format.steps import Trail
from tracebench.process import known_secrets
from tracebench.source.ownership import is_user_object
from tracebench.steps.context import at_position, current_branch, unrecorded
from tracebench.steps.recording_tape import RecordingTape, why_not_stored
from tracebench.steps.tape import StepRequest, Tape
from tracebench.text.safe_text import is_secret

_SUFFIX = " (cache)"
_STATE = "$state"
_SCALARS = (str, int, float, bytes, type(None))


class Lookup(NamedTuple):
    """One read of a cache."""

    name: str  # Of the cached function, or of the cache's class.
    key: Hashable
    """Tells this item from those of any cache, within one process."""
    arguments: tuple[Any, ...]
    read: Callable[[], tuple[bool, Any]]
    """Makes the live read, and returns whether it was a hit, and its result."""
    miss: Callable[[], Any]  # Does what the read does when the cache is empty.
    compute: Callable[[], Any] | None = None  # Calls the cached function, if there is one.


class CacheReads(ABC):
    """One decision's reads of caches."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._counts: dict[tuple[str, str], int] = {}
        self._had: dict[Hashable, Any] = {}

    def read(self, lookup: Lookup) -> Any:
        branch = current_branch()
        self._counts[lookup.name, branch] = number = self._counts.get((lookup.name, branch), 0) + 1
        return self._read(lookup, (lookup.key, branch), number)

    def remember(self, key: Hashable, value: Any) -> None:
        """Note an item that this decision has put into a cache."""
        self._had[key, current_branch()] = value

    @abstractmethod
    def _read(self, lookup: Lookup, key: Hashable, number: int) -> Any: ...

    def _step(self, lookup: Lookup, number: int, output: Callable[[], Any], **flags: bool) -> Any:
        def request() -> StepRequest:
            fields = {"key": list(map(_shown, lookup.arguments)), "read": number, **flags}
            return StepRequest(lookup.name + _SUFFIX, fields, use="optional")

        return self._tape.call("memory", request, output)


def _shown(argument: Any) -> object:
    """An object such as `self` may hold everyone's data, so only its class is named."""
    if isinstance(argument, tuple):
        return list(map(_shown, argument))
    return argument if isinstance(argument, _SCALARS) else type(argument).__name__


class RecordedCacheReads(CacheReads):
    """Stores the value of each hit."""

    _tape: RecordingTape

    def __init__(self, tape: RecordingTape, context: ValueContext, call: CallDetails) -> None:
        super().__init__(tape)
        self._context, self._call = context, call

    def _read(self, lookup: Lookup, key: Hashable, number: int) -> Any:
        is_hit, had = False, self._had.get(key, ABSENT)
        try:
            is_hit, result = lookup.read()
        finally:
            if not is_hit and had is not ABSENT:
                self._had.pop(key, None)
                self._step(lookup, number, lambda: None, expired=True)
        if is_hit and result is not had:
            try:
                with unrecorded():
                    output = self._output(lookup, result)
                self._step(lookup, number, lambda: output)
            except Exception as error:
                self._tape.gap(
                    f"a hit in the cache {lookup.name}, since {why_not_stored(error)}", USE_IN_A_STEP
                )
        if is_hit or lookup.compute:
            self._had[key] = result
        return result

    def _output(self, lookup: Lookup, result: Any) -> Any:
        """Data is stored as it is. Anything else is recorded as a global would be, and a replay may have to compute it."""
        if isinstance(result, _SCALARS):
            if isinstance(result, str) and any(is_secret(str(each), result) for each in _names_of(lookup)):
                known_secrets.remember(result)
            return result
        rules, function = self._context.rules, lookup.name.rpartition(".")[2]
        can_compute = bool(lookup.compute) and not rules.fetches(function, or_file=is_data(result))
        is_for_all = bool(lookup.compute) and all(map(is_user_object, lookup.arguments))
        is_service = is_for_all and is_user_object(result) and not objects.is_record(result)
        is_own = not (is_service or (is_large(result) and can_compute))
        is_changed = rules.is_result_changed(function)
        if is_own and not (is_for_all and is_changed) and self._is_plain_data(result):
            return result
        recorded = RecordedValue(
            self._context, self._call, result, function, is_own=is_own and not is_for_all
        )
        if self._context.analyse(recorded.needs, self._call):
            return self._output(lookup, result)  # Only its class's code says which of its fields are read.
        is_computed = not recorded.is_complete or bool(recorded.nested_functions or global_name(result))
        what = f"the {type(result).__name__} in the cache {lookup.name}"
        if is_computed and not can_compute:
            self._tape.gap(what, CACHE_THE_DATA)
        elif is_computed and is_changed and not is_service:
            self._tape.gap(f"{what}, which can change after it was cached", USE_IN_A_STEP)
        elif is_service:
            self._tape.gaps.update(dict.fromkeys(recorded.gaps()))
        self._tape.model_pins.update(dict.fromkeys(pin for *_, pin in recorded.models))
        return {_STATE: recorded.node, "computed": is_computed}

    def _is_plain_data(self, result: Any) -> bool:
        fields = result if isinstance(result, dict) else objects.fields_of(result) or {}
        members = result if isinstance(result, list | tuple) else fields.values()
        for each in (result, *(member for member in members if not isinstance(member, _SCALARS))):
            if callable(each) or isinstance(each, Counter | OrderedDict | defaultdict | deque):
                return False
            if type(each) not in (dict, list) and (
                self._context.pinned_model(each) or self._context.stand_in(each)
            ):
                return False
        try:
            return bool(objects.encode(result))
        except payloads.Unsupported:
            return False


def _names_of(lookup: Lookup) -> tuple[object, ...]:
    """A function such as `api_key()`, or a key such as "token", says that the text which it gives is a secret."""
    return lookup.name.rpartition(".")[2], *(each for each in lookup.arguments if isinstance(each, str))


class ReplayedCacheReads(CacheReads):
    """It never looks into the real cache, which holds whatever start-up or an earlier replay left there."""

    def __init__(self, tape: Tape, trail: Trail, restorer: Restorer) -> None:
        super().__init__(tape)
        self._restorer = restorer
        steps = (each for each in trail.steps if each.kind == "memory" and each.use == "optional")
        requests = ((each, payloads.decode(each.request)) for each in steps if each.name.endswith(_SUFFIX))
        self._is_hit = {
            (step.name.removesuffix(_SUFFIX), step.branch, request["read"]): "expired" not in request
            for step, request in requests
        }

    def _read(self, lookup: Lookup, key: Hashable, number: int) -> Any:
        is_hit = self._is_hit.get((lookup.name, current_branch(), number))
        if is_hit is None and key in self._had:
            return self._had[key]
        self._had.pop(key, None)
        result = self._step(lookup, number, lookup.miss) if is_hit else lookup.miss()
        if type(result) is dict and _STATE in result:
            with at_position(None):  # As at start-up, since the recorded decision did not compute it.
                built = lookup.compute() if result["computed"] and lookup.compute else ABSENT
                result = self._restorer.value(result[_STATE], built)
        if is_hit or lookup.compute:
            self._had[key] = result
        return result
