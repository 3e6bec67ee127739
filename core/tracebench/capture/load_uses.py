"""Tells which of the prompts and models that a job loaded from its tracker belong to one decision."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count

from tracebench.capture.pins import Pin, Pins
from tracebench.evidence.record import Component
from tracebench.steps.context import open_position
from tracebench.steps.recording_tape import RecordingTape


@dataclass
class _Turn:
    """The versions of one prompt that a thread or task has used since its last decision."""

    versions: frozenset[str]
    tick: int
    has_decided: bool = False


def _name(version: str) -> str:
    return version.rpartition("/")[0]


class LoadUses:
    """Where each version was loaded or read. A version is named by the last of its pin's URIs."""

    def __init__(self, pins: Pins) -> None:
        self._pins = pins
        self._turns: ContextVar[Mapping[str, _Turn]] = ContextVar("tracebench_prompt_turns")
        self._ticks, self._last_use = count(), dict[str, int]()
        self._loaded_outside: set[str] = set()
        """The versions that were loaded outside any decision, as at start-up."""
        self._called: set[str] = set()
        """The versions of the models that some decision has called."""

    def note_load(self, pin: Pin) -> None:
        self._pins.note_load(pin)
        if not open_position():
            self._loaded_outside.add(pin.uris[-1])
        self.note_use(pin.uris[-1], pin.component is Component.PROMPT)

    def note_use(self, version: str, is_prompt: bool = True) -> None:
        """Note that the job has loaded this version, or has read or formatted its text."""
        tick = self._last_use[version] = next(self._ticks)
        if (here := open_position()) and isinstance(here.tape, RecordingTape):
            here.tape.loaded_versions.add(version)
        elif is_prompt:
            turns = self._turns.get({})
            turn = turns.get(_name(version))
            earlier = turn.versions if turn and not turn.has_decided else frozenset()
            self._turns.set({**turns, _name(version): _Turn(earlier | {version}, tick)})

    def prompts(self, loaded: Sequence[Pin], used: Collection[str], may_load: bool = False) -> list[Pin]:
        """Return the prompts of a decision that has just ended, and that `used` these versions itself.

        `may_load` says that its code loads prompts, so that its start-up may hold the text of an earlier version.
        """
        by_name: dict[str, list[Pin]] = defaultdict(list)
        for pin in loaded:
            if pin.component is Component.PROMPT:
                by_name[_name(pin.uris[-1])].append(pin)
        found: list[Pin] = []
        for name, pins in by_name.items():
            versions = {pin.uris[-1] for pin in pins}
            own = versions.intersection(used) or self._handed_in(name, versions)
            possible = (versions & self._loaded_outside if may_load else set()) if own else versions
            # A replay takes the last version that is listed under an alias, so the decision's own come last.
            found += (pin.doubted for pin in pins if pin.uris[-1] in possible - own)
            found += (pin for pin in pins if pin.uris[-1] in own)
        for turn in self._turns.get({}).values():
            turn.has_decided = True
        return found

    def _handed_in(self, name: str, versions: set[str]) -> set[str]:
        """Return the one version whose text the caller can have prepared, or none if that is not clear."""
        if len(versions) == 1:
            return versions
        turn = self._turns.get({}).get(name)
        if not turn or len(turn.versions) > 1:
            return set()
        is_stale = turn.has_decided and any(
            self._last_use[each] > turn.tick for each in versions - turn.versions
        )
        return set() if is_stale else versions & turn.versions

    def models(
        self, loaded: Sequence[Pin], used: Collection[str], called: Iterable[Pin]
    ) -> tuple[list[Pin], list[Pin]]:
        """Return the loaded models that a decision used, and the others that its replay may load.

        A model that other decisions loaded and called is left out, or each decision would list all earlier ones.
        """
        self._called.update(called_versions := {pin.uris[-1] for pin in called if pin.uris})
        own, others = list[Pin](), list[Pin]()
        for pin in loaded:
            if pin.component is not Component.MODEL:
                continue
            if (version := pin.uris[-1]) in used or version in called_versions:
                own.append(pin)
            elif version in self._loaded_outside or version not in self._called:
                others.append(pin)
        return own, others
