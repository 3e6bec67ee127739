"""The last steps of a run that the hooks watch."""

import json
import threading
from collections.abc import Callable, Mapping

from tracebench.capsule.crypto import keys
from tracebench.capsule.format.manifest import Part
from tracebench.capsule.maintain.backfill import Backfill
from tracebench.capsule.maintain.recovery import unsealed
from tracebench.capsule.read.contents import read_contents
from tracebench.capsule.read.location import tracker_location
from tracebench.capsule.write import artifacts
from tracebench.capture import autologging
from tracebench.capture.calls import CallWriter, held
from tracebench.config import Settings
from tracebench.errors import Unreachable
from tracebench.evidence.findings import Findings
from tracebench.evidence.interface import TrackedRun
from tracebench.evidence.record import Component, Evidence, RunEvidence


def backfill_logged(
    writer: CallWriter,
    open_run: Callable[[], TrackedRun],
    read: Callable[[Findings], RunEvidence],
    stored: Mapping[Evidence, Part],
    settings: Settings,
) -> None:
    """Adds what the run logged to its recording. `read` gives its evidence, on top of what the hooks saw."""
    recording, seeds = writer.recording(), dict(autologging.seeds)
    writer.recorder.seal()  # So that logged decisions which repeat recorded calls can be told.
    with recording.storing() as ingest:
        own: dict[Component, Part] = {Component.RUNTIME: artifacts.runtime_part(ingest)}
        if seeds:
            source = f"set by the job: {', '.join(f'{name}({value})' for name, value in seeds.items())}"
            own[Component.SEED] = held(ingest, source, {"seeds.json": json.dumps(seeds).encode()})

        def evidence() -> RunEvidence:
            seen = Findings()
            for component, part in own.items():
                (seen.need if component is Component.RUNTIME else seen.hint)(component, part.as_evidence())
            return read(seen)

        known = {**{part.as_evidence(): part for part in own.values()}, **stored}
        backfill, found = Backfill(recording, known, settings.payloads == "digests"), evidence()
        contents = read_contents(tracker_location(open_run()), keys.load_trust())
        pending = unsealed(contents, iter(found.decisions), lambda: evidence().decisions, backfill.notes)
        for draft in backfill.drafts(pending, found.signals, ingest):
            recording.append([draft])
        is_empty = not any(segment.manifest.decisions for segment in contents.segments)
        if is_empty and not recording.spool.kept():
            recording.bind(backfill.context(found.needs, found.signals, ingest))


def within(seconds: float, work: Callable[[], None], run: str) -> None:
    """The job waits for the work no longer than this."""
    faults: list[Exception] = []

    def attempt() -> None:
        try:
            work()
        except Exception as error:
            faults.append(error)

    worker = threading.Thread(target=attempt, daemon=True)
    try:
        worker.start()
    except RuntimeError:  # From Python 3.12, no thread starts at exit.
        attempt()
    else:
        worker.join(seconds)
    if worker.is_alive():
        raise Unreachable(f"it took over {seconds:g} s: `tracebench seal {run}` finishes it")
    if faults:
        raise faults[0]
