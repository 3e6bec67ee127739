"""Turns a spool's journals into the next signed segment: stage, validate, then one rename."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from tracebench import instants
from tracebench.capsule.crypto import envelope, keys
from tracebench.capsule.crypto.envelope import Signed
from tracebench.capsule.format.entry import erase_entries
from tracebench.capsule.format.manifest import (
    CHUNK,
    ENVELOPE,
    LEDGER,
    PAYLOADS,
    Chunk,
    IdRange,
    Manifest,
    run_folder,
    segment_folder,
)
from tracebench.capsule.write import journal
from tracebench.capsule.write.spool import CLOSED, DROPPED, TURN, Spool
from tracebench.errors import Damaged
from tracebench.store import durable, merkle, strict_json
from tracebench.store.blobs import BLOCK
from tracebench.store.folder import FolderObjects

_CONTEXT_FIELD = b'"context":"'


def sealed_segments(
    run: FolderObjects, recording: str, known: list[Signed[Manifest]]
) -> list[Signed[Manifest]]:
    """Extends `known` with the segments that follow it."""
    while run.size(key := f"{segment_folder(recording, len(known) + 1)}/{ENVELOPE}") is not None:
        known.append(envelope.open_envelope(run.read(key, strict_json.SIZE_LIMIT), Manifest, run.place(key)))
    return known


class _Stage:
    """A segment under construction. It copies journal frames into a ledger and a payload file."""

    def __init__(self, ledger: BinaryIO, payloads: BinaryIO) -> None:
        self._ledger, self._payloads = ledger, payloads
        self._leaves: list[bytes] = []
        self.chunks: list[Chunk] = []
        self.id_ranges: list[IdRange] = []
        self.contexts: set[bytes] = set()
        self.notes: list[str] = []
        self.damaged = 0

    def take(self, path: Path, taken: IdRange | None, finished: bool) -> None:
        name = journal.journal_id(path)
        first = expected = taken.first + taken.count if taken else 0
        start = taken.end if taken else 0
        with path.open("rb", buffering=BLOCK) as stream:
            reader = journal.JournalReader(stream, start)
            for sequence, line, entry, end in reader:
                if sequence < expected:
                    continue
                if sequence > expected:
                    self.id_ranges.append(IdRange(journal=name, first=first, count=expected - first, end=end))
                    self.damaged += sequence - expected
                    first = sequence
                expected = sequence + 1
                self._add(line, entry)
        self.damaged += finished and reader.damaged_tail
        if reader.end > start:
            self.id_ranges.append(IdRange(journal=name, first=first, count=expected - first, end=reader.end))
        if finished and reader.torn:
            self.notes.append(f"journal {name} ended in a torn record, which was never acknowledged")

    def _add(self, line: bytes, entry: bytes) -> None:
        self._ledger.write(line)
        self._payloads.write(entry)
        at = line.index(_CONTEXT_FIELD) + len(_CONTEXT_FIELD)
        self.contexts.add(line[at : at + 64])
        self._leaves.append(merkle.leaf(line))
        if len(self._leaves) == CHUNK:
            self.end_chunk()

    def end_chunk(self) -> None:
        if self._leaves:
            root = merkle.root(self._leaves).hex()
            self.chunks.append(
                Chunk(root=root, ledger_end=self._ledger.tell(), payloads_end=self._payloads.tell())
            )
            self._leaves = []


class Sealer:
    """Seals a spool's journals into signed segments in the local store."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._run = spool.store.below(run_folder(spool.run))
        self.segments: list[Signed[Manifest]] = []

    def seal(self, final: bool, recovered: bool = False) -> None:
        """Seal the next segment.

        Call it inside `spool.sealing()`. It is safe to repeat after any interruption.
        """
        spool = self._spool
        sealed_segments(self._run, spool.recording, self.segments)
        staging = spool.folder / "staging"
        shutil.rmtree(staging, ignore_errors=True)
        spool.counters()[TURN] += 1  # Writers move on to new journals.
        finished = {path: final or not journal.is_locked(path) for path in spool.journals()}
        if not (self.segments and self.segments[-1].predicate.final):
            staging.mkdir()
            try:
                self._seal_next(staging, finished, final, recovered)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
        if self.segments and self.segments[-1].predicate.final:
            spool.remove()
            return
        taken = self._taken()
        for path, is_finished in finished.items():
            if is_finished:
                path.unlink()
            elif id_range := taken.get(journal.journal_id(path)):
                blank(path, [(0, id_range.end)])  # Erasure must find no second copy here.

    def _taken(self) -> dict[str, IdRange]:
        return {each.journal: each for signed in self.segments for each in signed.predicate.stretches}

    def _seal_next(self, staging: Path, finished: dict[Path, bool], final: bool, recovered: bool) -> None:
        spool, taken = self._spool, self._taken()
        with ExitStack() as files:
            stage = _Stage(
                *(files.enter_context(durable.synced_file(staging / name)) for name in (LEDGER, PAYLOADS))
            )
            for path, is_finished in finished.items():
                stage.take(path, taken.get(journal.journal_id(path)), is_finished)
            stage.end_chunk()
        counted = sum(each.predicate.dropped - each.predicate.damaged for each in self.segments)
        dropped = max(0, spool.counters()[DROPPED] - counted) + stage.damaged
        if not (final or stage.chunks or dropped):
            return
        key = keys.signing_key()
        kept = spool.kept().difference(*(each.predicate.contexts for each in self.segments))
        contexts = sorted(kept.union(each.decode() for each in stage.contexts))
        contexts = contexts or ([] if taken else spool.current())
        manifest = Manifest(
            run=spool.run,
            signed_at=instants.now(),
            signer=envelope.signer_of(key),
            recording=spool.recording,
            segment=len(self.segments) + 1,
            previous=self.segments[-1].digest if self.segments else None,
            final=final,
            sealed="after_the_fact" if spool.after_the_fact else "recovered" if recovered else "live",
            decisions=sum(each.count for each in stage.id_ranges),
            dropped=dropped,
            damaged=stage.damaged,
            root=merkle.root([bytes.fromhex(chunk.root) for chunk in stage.chunks]).hex(),
            stretches=stage.id_ranges,
            chunks=stage.chunks,
            contexts={digest: spool.context(digest) for digest in contexts},
            notes=stage.notes,
        )
        durable.write(staging / ENVELOPE, envelope.sign(manifest, key))
        signed = _validated(staging)
        durable.move_into_place(staging, self._run.path(segment_folder(spool.recording, manifest.segment)))
        self.segments.append(signed)


def seal_spool(spool: Spool, close: bool = False) -> list[Signed[Manifest]]:
    """Seal another process's recording: to its end if its job is dead or `close` is set, else as far as it has got."""
    sealer = Sealer(spool)
    with spool.sealing():
        is_dead = not close and (spool.is_abandoned() or bool(spool.counters()[CLOSED]))
        if close:
            spool.counters()[CLOSED] = 1
        sealer.seal(final=close or is_dead, recovered=is_dead)
    return sealer.segments


def _validated(staging: Path) -> Signed[Manifest]:
    data = FolderObjects(staging).read(ENVELOPE, strict_json.SIZE_LIMIT)
    signed = envelope.open_envelope(data, Manifest, str(staging))
    if tuple((staging / name).stat().st_size for name in (LEDGER, PAYLOADS)) != signed.predicate.sizes():
        raise Damaged(f"{staging}: what was staged is not what was signed")
    return signed


def blank(path: Path, spans: list[tuple[int, int]]) -> None:
    """Overwrite (start, size) spans with zeros, in place."""
    with path.open("r+b") as stream:
        erase_entries(stream, spans)
        stream.flush()
        os.fsync(stream.fileno())
