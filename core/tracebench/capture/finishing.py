"""The last steps of a run that the hooks watch."""

import json
import threading
from collections.abc import Callable, Mapping

from tracebench.capsule.crypto import keys
from tracebench.capsule.format.manifest import Piece
from tracebench.capsule.maintain.backfill import Freezer
from tracebench.capsule.maintain.recovery import unsealed
from tracebench.capsule.read.contents import read_shelf
from tracebench.capsule.read.location import tracker_shelf
from tracebench.capsule.write import artifacts
from tracebench.capture import autologging
from tracebench.capture.calls import CallWriter, held
from tracebench.config import Settings
from tracebench.errors import Unreachable
from tracebench.evidence.findings import Findings
from tracebench.evidence.interface import TrackedRun
from tracebench.evidence.record import Component, Evidence, RunEvidence


def freeze_logged(
    writer: CallWriter,
    open_run: Callable[[], TrackedRun],
    read: Callable[[Findings], RunEvidence],
    stored: Mapping[Evidence, Piece],
    settings: Settings,
) -> None:
    """Adds what the run logged to its recording. `read` gives its evidence, on top of what the hooks saw."""
    recording, seeds = writer.recording(), dict(autologging.seeds)
    writer.recorder.seal()  # So that logged decisions which repeat recorded calls can be told.
    with recording.storing() as ingest:
        own: dict[Component, Piece] = {Component.RUNTIME: artifacts.runtime_piece(ingest)}
        if seeds:
            source = f"set by the job: {', '.join(f'{name}({value})' for name, value in seeds.items())}"
            own[Component.SEED] = held(ingest, source, {"seeds.json": json.dumps(seeds).encode()})

        def evidence() -> RunEvidence:
            seen = Findings()
            for component, piece in own.items():
                (seen.need if component is Component.RUNTIME else seen.hint)(component, piece.as_evidence())
            return read(seen)

        known = {**{piece.as_evidence(): piece for piece in own.values()}, **stored}
        freezer, found = Freezer(recording, known, settings.payloads == "digests"), evidence()
        contents = read_shelf(tracker_shelf(open_run()), keys.load_trust())
        pending = unsealed(contents, iter(found.decisions), lambda: evidence().decisions, freezer.notes)
        for draft in freezer.drafts(pending, found.signals, ingest):
            recording.append([draft])
        is_empty = not any(segment.manifest.decisions for segment in contents.segments)
        if is_empty and not recording.spool.kept():
            recording.bind(freezer.context(found.needs, found.signals, ingest))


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
