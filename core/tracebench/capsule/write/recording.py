"""One open recording, to which any number of threads and forked workers append decisions."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from typing import Any

from tracebench.capsule.crypto.envelope import RunName, Signed
from tracebench.capsule.format.entry import EncodedDecision, encode_entry
from tracebench.capsule.format.key_file import subject_digests
from tracebench.capsule.format.ledger import Batch, Record, to_line
from tracebench.capsule.format.manifest import Context, Manifest
from tracebench.capsule.write import journal, publisher
from tracebench.capsule.write.losses import Loss
from tracebench.capsule.write.registry import WriterRegistry
from tracebench.capsule.write.sealer import Sealer
from tracebench.capsule.write.spool import CLOSED, DROPPED, TURN, Spool
from tracebench.errors import BadInput
from tracebench.evidence.record import RunIdentity
from tracebench.process.exit_notice import ExitNotice
from tracebench.store import locks
from tracebench.store.blobs import digest_of
from tracebench.store.ingest import Ingest
from tracebench.store.locations import local_store


class Closed(BadInput):
    """The recording has closed. `ids` names any decisions that were written just as it closed."""

    def __init__(self, ids: Sequence[str] = ()) -> None:
        super().__init__("the recording is closed")
        self.ids = ids


def _decision_frames(writer: journal.JournalWriter, prepared: list[tuple[Record, bytes]]) -> bytes:
    frames = []
    for sequence, (record, entry) in enumerate(prepared, writer.sequence):
        record.id = f"{writer.id}-{sequence}"
        frames.append(journal.frame(sequence, to_line(record), entry))
    return b"".join(frames)


class Recording:
    """An open recording, which appends decisions to journals and seals them into segments."""

    def __init__(
        self, recording: str, identity: RunIdentity, key_store: str | None, after_the_fact: bool = False
    ) -> None:
        self.store = local_store(create=True)
        run = RunName.of(identity)
        publisher.note_run(self.store, run, identity.address)
        self._owner_lock: int | None = Spool.create(self.store, recording, run, after_the_fact, key_store)
        try:
            self.spool = Spool(self.store, recording)
            self._counters = self.spool.counters()
        except BaseException:
            self._release_owner_lock()  # Or the next attempt to start this recording would wait for it.
            raise
        self._sealer = Sealer(self.spool)
        self._lock = threading.RLock()
        self._journal: journal.JournalWriter | None = None
        self._turn = -1
        # A signal handler can call us while its own thread is inside `append` or `seal`.
        self._is_appending = False
        self._sealing_thread: int | None = None
        self._journal_count = 0
        self._batch_key = os.urandom(32)  # Never stored, so a batch's id cannot be traced to its members.
        WriterRegistry.current().reset_on_fork.add(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._is_appending, self._sealing_thread = False, None
        self._end_journal()
        self._release_owner_lock()

    def _release_owner_lock(self) -> None:
        if self._owner_lock is not None:
            os.close(self._owner_lock)
            self._owner_lock = None

    def _end_journal(self) -> None:
        if self._journal:
            self._journal.close()
            self._journal = None

    @contextmanager
    def ingesting(self) -> Iterator[Ingest]:
        """Yield an `Ingest` that adds files to the local store.

        Bind a context that names the new trees inside the block, or `gc` may delete them.
        """
        with locks.writing(self.store):
            yield Ingest(self.store)

    def bind(self, context: Context) -> str:
        """Make a context the current one, and return its digest."""
        self.spool.add_context(context)
        self.spool.set_current(digest := digest_of(context.canonical()))
        return digest

    def batch(self, members: bytes, size: int) -> Batch:
        return Batch(sha256(self._batch_key + members).hexdigest()[:32], size)

    def lose(self, loss: Loss) -> None:
        """Note decisions that were made and could not be recorded."""
        if isinstance(loss, int):
            with self._lock:
                self._counters[DROPPED] += loss
        else:
            self.spool.add_uncounted(loss)

    def append(self, decisions: Sequence[EncodedDecision]) -> list[str]:
        """Write decisions and return their ids. Once it returns, they survive a kill of this process."""
        prepared = list(map(encode_entry, decisions))
        if self.spool.key_store:
            for at, (record, entry) in enumerate(prepared):
                prepared[at] = record, journal.with_subjects(entry, subject_digests(decisions[at].subject))
        self._write(_decision_frames, prepared, len(prepared))
        return [record.id for record, _ in prepared]

    def append_packed(self, packed: bytes, rows: int) -> None:
        """Write a batch that is packed by column. Once it returns, all its rows survive a kill of this process."""
        self._write(lambda writer, data: journal.batch_frame(writer.sequence, rows, data), packed, rows)

    def _write(self, frames: Callable[[journal.JournalWriter, Any], bytes], data: object, count: int) -> None:
        with self._lock:
            if self._is_appending:
                raise BadInput("a signal handler interrupted another decision")
            try:
                self._is_appending = True
                if self._counters[CLOSED]:
                    raise Closed
                if self._journal is None or self._turn != self._counters[TURN]:
                    self._end_journal()
                    self._turn, self._journal_count = self._counters[TURN], self._journal_count + 1
                    self._journal = journal.JournalWriter(self.spool.folder, self._journal_count)
                    ExitNotice.current().note_recorded()
                writer = self._journal
                writer.append(frames(writer, data), count)
                if self.is_closed():  # The last seal may have read the journal just before this write.
                    written = range(writer.sequence - count, writer.sequence)
                    raise Closed([f"{writer.id}-{each}" for each in written])
            except BaseException:
                self._end_journal()  # A frame may be half written, and nothing may follow one.
                raise
            finally:
                self._is_appending = False

    def discard(self) -> None:
        self._end_journal()
        self.spool.remove()
        self._release_owner_lock()

    def is_closed(self) -> bool:
        return bool(self._counters[CLOSED])

    def seal(self, final: bool, publish: Callable[[list[Signed[Manifest]]], None]) -> list[Signed[Manifest]]:
        """Seal the journals, then call `publish` with all segments so far.

        Both happen under one lock, so that an older label never overwrites a newer one.
        """
        if self._sealing_thread == threading.get_ident():
            raise BadInput("a signal handler interrupted another seal")
        with self._lock:
            if not self._is_appending:
                self._end_journal()
            self._counters[CLOSED] |= final
        try:
            self._sealing_thread = threading.get_ident()
            with self.spool.sealing():
                self._sealer.seal(final)
                if self._sealer.segments:
                    publish(self._sealer.segments)
        finally:
            self._sealing_thread = None
            if final:
                self._release_owner_lock()
        return self._sealer.segments
