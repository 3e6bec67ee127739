"""Adds the prompts and models that a job loaded from its tracker to a whole decision's context."""

import json
from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

from tracebench.capture.call_writer import Parts, files_part
from tracebench.capture.job import JobCapture
from tracebench.capture.pins import MAX_SEPARATE_PARTS, Pin, Pins
from tracebench.evidence.record import Component
from tracebench.replay.interface import LOADED
from tracebench.store.ingest import Ingest


class LoadedPins(NamedTuple):
    """What one decision's replay may load by URI."""

    listed: tuple[Pin, ...] = ()
    bundled: tuple[Pin, ...] = ()
    """Many models that the decision did not call. They share one part, or each context would list them all."""

    @classmethod
    def of(
        cls, capture: JobCapture, words: Collection[object], used: Collection[str], called: Sequence[Pin]
    ) -> Self:
        """`words` are the names in the decision's code, and `used` the versions that it loaded or read."""
        if not (pins := capture.pins).loaded:
            return cls()
        loaded = pins.of_run(capture.runs.active_key())
        prompts = capture.loads.prompts(loaded, used, "load_prompt" in words)
        if "load_model" not in words:
            return cls(tuple(prompts))
        own, others = capture.loads.models(loaded, used, called)
        if len(others) <= MAX_SEPARATE_PARTS:
            return cls((*others, *own, *prompts))
        # The bundle has the called model too, so that it is the same bundle for every decision.
        wanted = {*others, *(pin for pin in own if pin.uris[-1] not in used)}
        bundled = tuple(pin for pin in loaded if pin in wanted and pin.part.tree and not pin.called)
        return cls((*(pin for pin in others if pin.called or not pin.part.tree), *own, *prompts), bundled)

    def added_to(self, parts: Parts, called: Sequence[Pin], pins: Pins, ingest: Ingest) -> Parts:
        parts, folders = dict(parts), dict[str, str | None]()
        if self.bundled:
            bundle = pins.bundle(self.bundled, ingest)
            parts[Component.MODEL] = (*parts.get(Component.MODEL, ()), bundle)
            folders = {uri: f"{bundle.tree}/{at}" for at, pin in enumerate(self.bundled) for uri in pin.uris}
        for pin in dict.fromkeys((*called, *self.listed)):
            parts[pin.component] = (*parts.get(pin.component, ()), *pin.called, pin.part)
        for pin in self.listed:
            if pin not in self.bundled:
                folders |= dict.fromkeys(pin.uris, pin.part.tree)
        if folders:
            files = {LOADED: json.dumps(folders).encode()}
            part = files_part(ingest, "what each name gave when it was loaded", files)
            parts[Component.CONFIG] = (part, *parts[Component.CONFIG])
        return parts
