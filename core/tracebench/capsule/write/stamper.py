"""Gets a third party's timestamp for each signed record, and puts it beside every copy of that record."""

import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from tracebench.capsule.crypto import timestamps
from tracebench.capsule.crypto.envelope import Signed
from tracebench.capsule.format.manifest import ENVELOPE, Manifest, run_folder, segment_folder
from tracebench.capsule.read.location import tracker_location
from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.registry import WriterRegistry
from tracebench.errors import Unreachable
from tracebench.store import strict_json
from tracebench.store.locations import local_store
from tracebench.store.objects import Objects
from tracebench.trackers.runs import TrackedRun

_JOB_WAITS = 2
_QUIET_SECONDS = 60


def stamp(url: str, copies: Sequence[Objects], key: str, seconds: float = timestamps.SECONDS) -> bool:
    """Give each copy of an envelope its stamp, and return whether any lacked it. An earlier stamp is never replaced."""
    beside = timestamps.stamp_key(key)
    holding = [
        each for each in {each.location: each for each in copies}.values() if each.size(key) is not None
    ]
    stamped = [each for each in holding if each.size(beside) is not None]
    if lacking := [each for each in holding if each not in stamped]:
        reply = (
            stamped[0].read(beside, timestamps.SIZE_LIMIT)
            if stamped
            else timestamps.request_stamp(url, lacking[0].read(key, strict_json.SIZE_LIMIT), seconds)
        )
        for each in lacking:
            each.put(beside, reply)
    return bool(lacking)


def stamp_run(url: str, run: TrackedRun, keys: Iterable[str], seconds: float = timestamps.SECONDS) -> int:
    """Stamp these envelopes of a run, here, in its shared store and in its tracker. Return how many lacked a stamp."""
    location, count = tracker_location(run), 0
    shared = (location.storage(recording).data for recording, claim in location.claims.items() if claim.store)
    copies = [local_store().below(run_folder(location.run)), *shared, location.records]
    try:
        for key in keys:
            count += stamp(url, copies, key, seconds)
    finally:
        if count:  # Some trackers upload files only along with a label.
            run.set_labels({"stamped": time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())})
    return count


class Stamper:
    """Stamps one recording's segments in the background, so that a slow authority does not hold up the job."""

    def __init__(self, url: str | None, faults: Faults, locator: str) -> None:
        self._url, self._faults, self._locator = url, faults, locator
        self._lock, self._done = threading.Lock(), 0

    def stamp(self, run: TrackedRun, segments: Sequence[Signed[Manifest]]) -> None:
        """Given all the segments so far. After the last one the job may exit, so it waits briefly."""
        if not self._url:
            return
        keys = [
            f"{segment_folder(each.predicate.recording, each.predicate.segment)}/{ENVELOPE}"
            for each in segments
        ]
        registry = WriterRegistry.current()
        timed_out_recently = time.monotonic() <= registry.last_stamp_timeout + _QUIET_SECONDS
        will_wait = segments[-1].predicate.final and not timed_out_recently
        worker = threading.Thread(
            target=self._work, args=(self._url, run, keys, timestamps.SECONDS), daemon=True
        )
        with suppress(RuntimeError):  # From Python 3.12, no thread starts at exit.
            worker.start()
        if will_wait and worker.ident is None:
            self._work(self._url, run, keys, _JOB_WAITS)
        elif will_wait:
            worker.join(_JOB_WAITS)
        if will_wait and worker.is_alive():
            registry.last_stamp_timeout = time.monotonic()
            self._warn(Unreachable(f"no stamp came in {_JOB_WAITS} s"))

    def _work(self, url: str, run: TrackedRun, keys: list[str], seconds: float) -> None:
        try:
            with self._lock:
                stamp_run(url, run, keys[self._done :], seconds)
                self._done = max(self._done, len(keys))
        except Exception as error:
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        self._faults.report(
            f"get a timestamp; `tracebench seal {self._locator}` will do it", str(error), always=True
        )
