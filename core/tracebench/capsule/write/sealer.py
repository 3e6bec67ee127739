"""Turns a spool's journals into the next signed segment: stage, validate, then one rename."""

import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tracebench.capsule.crypto import envelope, keys
from tracebench.capsule.crypto.envelope import Signed
from tracebench.capsule.format import packed
from tracebench.capsule.format.entry import Subject, encrypt, erase_entries
from tracebench.capsule.format.key_file import KeyFileWriter, subject_digests
from tracebench.capsule.format.manifest import (
    CHUNK,
    ENVELOPE,
    LEDGER,
    PAYLOADS,
    Chunk,
    Context,
    IdRange,
    Manifest,
    run_folder,
    segment_folder,
)
from tracebench.capsule.read.key_store import KeyStore
from tracebench.capsule.read.location import RunNote
from tracebench.capsule.write import journal
from tracebench.capsule.write.spool import CLOSED, DROPPED, TURN, Spool
from tracebench.errors import Damaged
from tracebench.store import durable, instants, merkle, strict_json
from tracebench.store.blobs import BLOCK
from tracebench.store.folder import FolderObjects

_CONTEXT_FIELD = b'"context":"'
_ITEM_SIZE = 200
"""An upper bound on the bytes that a chunk, an id range, or the name of a tree or a context adds to a manifest."""


def sealed_segments(
    run: FolderObjects, recording: str, known: list[Signed[Manifest]]
) -> list[Signed[Manifest]]:
    """Extend `known` with the recording's later segments, and return it."""
    while run.size(key := f"{segment_folder(recording, len(known) + 1)}/{ENVELOPE}") is not None:
        known.append(envelope.open_envelope(run.read(key, strict_json.SIZE_LIMIT), Manifest, run.place(key)))
    return known


class _StagedSegment:
    """A segment under construction. It copies journal frames into a ledger and a payload file."""

    def __init__(self, spool: Spool, ledger: BinaryIO, payloads: BinaryIO) -> None:
        self._spool, self._ledger, self._payloads = spool, ledger, payloads
        # Base64 adds a third to the manifest, and the last decision may add a context.
        self._manifest_room = strict_json.SIZE_LIMIT // 4
        self.is_full = False
        """Whether decisions were left for the next segment, to keep this manifest within the size limit."""
        self._leaves: list[bytes] = []
        self.chunks: list[Chunk] = []
        self.id_ranges: list[IdRange] = []
        self.contexts: dict[str, Context] = {}
        self.notes: list[str] = []
        self.damaged = 0
        self.keys = KeyFileWriter() if spool.key_store else None

    def add_journal(self, path: Path, sealed: IdRange | None, is_finished: bool) -> None:
        """Copy the journal's decisions that follow the range `sealed`. `is_finished` says that no more can be written."""
        name = journal.journal_id(path)
        first = expected = sealed.first + sealed.count if sealed else 0
        start = reached = sealed.end if sealed else 0
        with path.open("rb", buffering=BLOCK) as stream:
            reader = journal.JournalReader(stream, start)
            for sequence, line, entry, end, rows in reader:
                if sequence < expected:
                    continue
                if self._manifest_room <= 0:
                    self.is_full = True
                    break
                if sequence > expected:
                    self._add_range(IdRange(journal=name, first=first, count=expected - first, end=end))
                    self.damaged += sequence - expected
                    first = sequence
                expected, reached = sequence + (rows or 1), end
                if rows:
                    for lines, entries, subjects in packed.unpack(entry, name, sequence, rows):
                        self._add_rows(lines, entries, subjects)
                elif self.keys:
                    entry, digests = journal.split_subjects(entry)
                    self._add(*encrypt(line, entry, self.keys.add(digests)))
                else:
                    self._add(line, entry)
            else:
                reached = reader.end
        self.damaged += reader.damaged_tail if is_finished else 0
        if reached > start:
            self._add_range(IdRange(journal=name, first=first, count=expected - first, end=reached))
        if is_finished and reader.torn:
            self.notes.append(f"journal {name} ended in a torn record, which was never acknowledged")

    def _add_range(self, id_range: IdRange) -> None:
        self.id_ranges.append(id_range)
        self._manifest_room -= _ITEM_SIZE

    def _add(self, line: bytes, entry: bytes) -> None:
        self._ledger.write(line)
        self._payloads.write(entry)
        at = line.index(_CONTEXT_FIELD) + len(_CONTEXT_FIELD)
        if (digest := line[at : at + 64].decode()) not in self.contexts:
            self.contexts[digest] = context = self._spool.context(digest)
            self._manifest_room -= len(context.canonical()) + _ITEM_SIZE * (1 + len(context.trees()))
        self._leaves.append(merkle.leaf(line))
        if len(self._leaves) == CHUNK:
            self.end_chunk()

    def _add_rows(self, lines: list[bytes], entries: list[bytes], subjects: list[Subject]) -> None:
        """Add decisions that share one context. Write them in bulk, except for each chunk's last one."""
        if self.keys:
            entry_keys = map(self.keys.add, map(subject_digests, subjects))
            lines, entries = map(list, zip(*map(encrypt, lines, entries, entry_keys), strict=True))
        while lines:
            last = min(len(lines), CHUNK - len(self._leaves)) - 1
            self._ledger.write(b"".join(lines[:last]))
            self._payloads.write(b"".join(entries[:last]))
            self._leaves += map(merkle.leaf, lines[:last])
            self._add(lines[last], entries[last])
            lines, entries = lines[last + 1 :], entries[last + 1 :]

    def end_chunk(self) -> None:
        if self._leaves:
            root = merkle.root(self._leaves).hex()
            ledger_end, payloads_end = self._ledger.tell(), self._payloads.tell()
            self.chunks.append(Chunk(root=root, ledger_end=ledger_end, payloads_end=payloads_end))
            self._leaves = []
            self._manifest_room -= _ITEM_SIZE


class Sealer:
    """Seals a spool's journals into signed segments in the local store."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._run = spool.store.below(run_folder(spool.run))
        self.segments: list[Signed[Manifest]] = []

    def seal(self, final: bool, recovered: bool = False) -> None:
        """Seal the next segment, or several if one manifest cannot hold them all.

        Call it inside `spool.sealing()`. It is safe to repeat after any interruption.
        """
        spool = self._spool
        sealed_segments(self._run, spool.recording, self.segments)
        if spool.is_removed():  # Another process has made the final seal.
            return
        staging = spool.folder / "staging"
        shutil.rmtree(staging, ignore_errors=True)
        spool.counters()[TURN] += 1  # Writers move on to new journals.
        finished = {path: final or not journal.is_locked(path) for path in spool.journals()}
        has_more = not (self.segments and self.segments[-1].predicate.final)
        while has_more:
            staging.mkdir()
            try:
                has_more = self._seal_next(staging, finished, final, recovered)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
        if self.segments and self.segments[-1].predicate.final:
            spool.remove()
            return
        sealed = self._sealed_ranges()
        for path, is_finished in finished.items():
            if is_finished:
                path.unlink()
            elif id_range := sealed.get(journal.journal_id(path)):
                _zero_start(path, id_range.end)  # Erasure must find no second copy here.

    def _sealed_ranges(self) -> dict[str, IdRange]:
        return {each.journal: each for signed in self.segments for each in signed.predicate.stretches}

    def _seal_next(self, staging: Path, finished: dict[Path, bool], final: bool, recovered: bool) -> bool:
        """Seal one segment, and return whether decisions are left for another."""
        spool, sealed = self._spool, self._sealed_ranges()
        # If the key store is down, the decisions stay in their journals, and nothing leaves this machine.
        key_store = KeyStore(spool.key_store, create=True) if spool.key_store else None
        with durable.synced_file(staging / LEDGER) as ledger, durable.synced_file(staging / PAYLOADS) as data:
            stage = _StagedSegment(spool, ledger, data)
            for path, is_finished in finished.items():
                stage.add_journal(path, sealed.get(journal.journal_id(path)), is_finished)
                if stage.is_full:
                    break
            stage.end_chunk()
        reported = sum(each.predicate.dropped - each.predicate.damaged for each in self.segments)
        dropped = max(0, spool.counters()[DROPPED] - reported) + stage.damaged
        known = {gap for each in self.segments for gap in each.predicate.uncounted}
        uncounted = tuple(gap for gap in spool.uncounted() if gap not in known)
        if not (final or stage.chunks or dropped or uncounted):
            return False
        key = keys.signing_key()
        kept = spool.kept().difference(*(each.predicate.contexts for each in self.segments))
        contexts = sorted(kept.union(stage.contexts)) or ([] if sealed else spool.current())
        key_holder = stage.keys and Ed25519PrivateKey.from_private_bytes(stage.keys.signing_key)
        manifest = Manifest(
            run=spool.run,
            signed_at=instants.now(),
            signer=envelope.signer_of(key),
            recording=spool.recording,
            segment=len(self.segments) + 1,
            previous=self.segments[-1].digest if self.segments else None,
            final=final and not stage.is_full,
            sealed="after_the_fact" if spool.after_the_fact else ("recovered" if recovered else "live"),
            decisions=sum(each.count for each in stage.id_ranges),
            dropped=dropped,
            damaged=stage.damaged,
            uncounted=uncounted,
            root=merkle.root([bytes.fromhex(chunk.root) for chunk in stage.chunks]).hex(),
            stretches=stage.id_ranges,
            chunks=stage.chunks,
            contexts={digest: stage.contexts.get(digest) or spool.context(digest) for digest in contexts},
            notes=stage.notes,
            key_holder=key_holder and envelope.signer_of(key_holder),
        )
        durable.write(staging / ENVELOPE, envelope.sign(manifest, key))
        signed = _read_staged(staging)
        if key_store and stage.keys:  # Store the keys before the segment that needs them.
            key_store.put(manifest, signed.digest, stage.keys.finish(self._run_note(), manifest.final))
        durable.move_into_place(staging, self._run.path(manifest.folder()))
        self.segments.append(signed)
        return stage.is_full

    def _run_note(self) -> bytes:
        try:
            return self._run.read("run.json", 1 << 20)
        except FileNotFoundError:
            return RunNote(run=self._spool.run, address="").canonical()


def seal_spool(spool: Spool, close: bool = False) -> list[Signed[Manifest]]:
    """Seal another process's recording. The seal is final if its job is dead or `close` is set."""
    sealer = Sealer(spool)
    with spool.sealing():
        if spool.is_removed():
            return sealed_segments(spool.store.below(run_folder(spool.run)), spool.recording, [])
        is_dead = not close and (spool.is_abandoned() or bool(spool.counters()[CLOSED]))
        if close:
            spool.counters()[CLOSED] = 1
        sealer.seal(final=close or is_dead, recovered=is_dead)
    return sealer.segments


def count_sealed(spool: Spool, ids: Sequence[str]) -> int:
    """Count how many of these decisions, written just as their recording closed, are in its final seal."""
    with ExitStack() as lock:
        with suppress(FileNotFoundError):  # The final seal is over, and has removed the spool.
            lock.enter_context(spool.sealing())
        segments = sealed_segments(spool.store.below(run_folder(spool.run)), spool.recording, [])
        if not (segments and segments[-1].predicate.final):
            return len(ids)  # The final seal has yet to read the journals.
        shutil.rmtree(spool.folder, ignore_errors=True)  # A journal created since that seal holds payloads.
    return sum(any(each.predicate.position_of(one) is not None for each in segments) for one in ids)


def _read_staged(staging: Path) -> Signed[Manifest]:
    data = FolderObjects(staging).read(ENVELOPE, strict_json.SIZE_LIMIT)
    signed = envelope.open_envelope(data, Manifest, str(staging))
    if tuple((staging / name).stat().st_size for name in (LEDGER, PAYLOADS)) != signed.predicate.sizes():
        raise Damaged(f"{staging}: the staged files' sizes differ from those in the signed manifest")
    return signed


def _zero_start(path: Path, size: int) -> None:
    """Overwrite a file's first `size` bytes with zeros, in place."""
    with path.open("r+b") as stream:
        erase_entries(stream, [(0, size)])
        stream.flush()
        os.fsync(stream.fileno())
