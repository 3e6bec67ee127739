"""Gets a timestamp authority's stamp for each signed record, and stores it beside every copy of that record."""

import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from tracebench.capsule.crypto import timestamps
from tracebench.capsule.crypto.envelope import Signed
from tracebench.capsule.format.manifest import ENVELOPE, Manifest, run_folder
from tracebench.capsule.read.location import tracker_location
from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.registry import WriterRegistry
from tracebench.errors import Unreachable
from tracebench.store import strict_json
from tracebench.store.locations import local_store
from tracebench.store.objects import Objects
from tracebench.trackers.runs import TrackedRun

_WAIT_SECONDS = 2
_NO_WAIT_AFTER_TIMEOUT = 60


def stamp(url: str, copies: Sequence[Objects], key: str, seconds: float = timestamps.SECONDS) -> bool:
    """Stamp each copy of an envelope, and return whether any lacked a stamp. An earlier stamp is never replaced."""
    stamp_key, distinct = timestamps.stamp_key(key), {each.location: each for each in copies}.values()
    with_envelope = [each for each in distinct if each.size(key) is not None]
    stamped = [each for each in with_envelope if each.size(stamp_key) is not None]
    if not (unstamped := [each for each in with_envelope if each not in stamped]):
        return False
    if stamped:
        reply = stamped[0].read(stamp_key, timestamps.SIZE_LIMIT)
    else:
        reply = timestamps.request_stamp(url, unstamped[0].read(key, strict_json.SIZE_LIMIT), seconds)
    for each in unstamped:
        each.put(stamp_key, reply)
    return True


def stamp_run(url: str, run: TrackedRun, keys: Iterable[str], seconds: float = timestamps.SECONDS) -> int:
    """Stamp a run's envelopes in the local store, its shared store and its tracker. Return how many lacked a stamp."""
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
        self._lock, self._stamped_count = threading.Lock(), 0

    def stamp(self, run: TrackedRun, segments: Sequence[Signed[Manifest]]) -> None:
        """Stamp the new segments, given all so far. The job may exit after the final one, so wait briefly for that."""
        if not self._url:
            return
        keys = [f"{each.predicate.folder()}/{ENVELOPE}" for each in segments]
        registry = WriterRegistry.current()
        timed_out_recently = time.monotonic() <= registry.last_stamp_timeout + _NO_WAIT_AFTER_TIMEOUT
        will_wait = segments[-1].predicate.final and not timed_out_recently
        work = partial(self._stamp_new, self._url, run, keys)
        worker = threading.Thread(target=work, args=(timestamps.SECONDS,), daemon=True)
        with suppress(RuntimeError):  # From Python 3.12, no thread starts at exit.
            worker.start()
        if will_wait and worker.ident is None:
            work(_WAIT_SECONDS)
        elif will_wait:
            worker.join(_WAIT_SECONDS)
        if will_wait and worker.is_alive():
            registry.last_stamp_timeout = time.monotonic()
            self._warn(Unreachable(f"the timestamp authority did not answer within {_WAIT_SECONDS} s"))

    def _stamp_new(self, url: str, run: TrackedRun, keys: list[str], seconds: float) -> None:
        try:
            with self._lock:
                stamp_run(url, run, keys[self._stamped_count :], seconds)
                self._stamped_count = max(self._stamped_count, len(keys))
        except Exception as error:
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        advice = f"Run `tracebench seal {self._locator}` to do it"
        self._faults.report("get a timestamp", str(error), always=True, advice=advice)
