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
from tracebench.capsule.format.entry import encrypt, erase_entries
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
"""More than the bytes that a chunk, an id range, or the name of a tree or a context adds to a manifest."""


def sealed_segments(
    run: FolderObjects, recording: str, known: list[Signed[Manifest]]
) -> list[Signed[Manifest]]:
    """Extends `known` with the segments that follow it."""
    while run.size(key := f"{segment_folder(recording, len(known) + 1)}/{ENVELOPE}") is not None:
        known.append(envelope.open_envelope(run.read(key, strict_json.SIZE_LIMIT), Manifest, run.place(key)))
    return known


class _Stage:
    """A segment under construction. It copies journal frames into a ledger and a payload file."""

    def __init__(self, spool: Spool, ledger: BinaryIO, payloads: BinaryIO) -> None:
        self._spool, self._ledger, self._payloads = spool, ledger, payloads
        # Base64 adds a third to the manifest, and the last decision may add a context.
        self._room = strict_json.SIZE_LIMIT // 4
        self.is_full = False
        """Whether it left decisions for the next segment, so that its manifest stays within the limit."""
        self._leaves: list[bytes] = []
        self.chunks: list[Chunk] = []
        self.id_ranges: list[IdRange] = []
        self.contexts: dict[str, Context] = {}
        self.notes: list[str] = []
        self.damaged = 0
        self.keys = KeyFileWriter() if spool.key_store else None

    def take(self, path: Path, taken: IdRange | None, finished: bool) -> None:
        name = journal.journal_id(path)
        first = expected = taken.first + taken.count if taken else 0
        start = reached = taken.end if taken else 0
        with path.open("rb", buffering=BLOCK) as stream:
            reader = journal.JournalReader(stream, start)
            for sequence, line, entry, end, rows in reader:
                if sequence < expected:
                    continue
                if self._room <= 0:
                    self.is_full = True
                    break
                if sequence > expected:
                    self._add_range(IdRange(journal=name, first=first, count=expected - first, end=end))
                    self.damaged += sequence - expected
                    first = sequence
                expected, reached = sequence + (rows or 1), end
                if rows:
                    for lines, entries, subjects in packed.unpack(entry, name, sequence, rows):
                        if self.keys:
                            made = map(self.keys.add, map(subject_digests, subjects))
                            lines, entries = map(list, zip(*map(encrypt, lines, entries, made), strict=True))
                        self._add_rows(lines, entries)
                elif self.keys:
                    entry, digests = journal.split_subjects(entry)
                    self._add(*encrypt(line, entry, self.keys.add(digests)))
                else:
                    self._add(line, entry)
            else:
                reached = reader.end
        self.damaged += reader.damaged_tail if finished else 0
        if reached > start:
            self._add_range(IdRange(journal=name, first=first, count=expected - first, end=reached))
        if finished and reader.torn:
            self.notes.append(f"journal {name} ended in a torn record, which was never acknowledged")

    def _add_range(self, id_range: IdRange) -> None:
        self.id_ranges.append(id_range)
        self._room -= _ITEM_SIZE

    def _add(self, line: bytes, entry: bytes) -> None:
        self._ledger.write(line)
        self._payloads.write(entry)
        at = line.index(_CONTEXT_FIELD) + len(_CONTEXT_FIELD)
        if (digest := line[at : at + 64].decode()) not in self.contexts:
            self.contexts[digest] = context = self._spool.context(digest)
            self._room -= len(context.canonical()) + _ITEM_SIZE * (1 + len(context.trees()))
        self._leaves.append(merkle.leaf(line))
        if len(self._leaves) == CHUNK:
            self.end_chunk()

    def _add_rows(self, lines: list[bytes], entries: list[bytes]) -> None:
        """Add decisions that have one context. All but those that end a chunk can be written together."""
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
            self.chunks.append(
                Chunk(root=root, ledger_end=self._ledger.tell(), payloads_end=self._payloads.tell())
            )
            self._leaves = []
            self._room -= _ITEM_SIZE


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
        if spool.is_removed():  # Another process has sealed it to its end.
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
        taken = self._taken()
        for path, is_finished in finished.items():
            if is_finished:
                path.unlink()
            elif id_range := taken.get(journal.journal_id(path)):
                blank(path, [(0, id_range.end)])  # Erasure must find no second copy here.

    def _taken(self) -> dict[str, IdRange]:
        return {each.journal: each for signed in self.segments for each in signed.predicate.stretches}

    def _seal_next(self, staging: Path, finished: dict[Path, bool], final: bool, recovered: bool) -> bool:
        """Seal one segment, and return whether decisions are left for another."""
        spool, taken = self._spool, self._taken()
        # While it is down the decisions stay in their journals, and nothing leaves this machine.
        key_store = KeyStore(spool.key_store, create=True) if spool.key_store else None
        with ExitStack() as files:
            stage = _Stage(
                spool,
                *(files.enter_context(durable.synced_file(staging / name)) for name in (LEDGER, PAYLOADS)),
            )
            for path, is_finished in finished.items():
                stage.take(path, taken.get(journal.journal_id(path)), is_finished)
                if stage.is_full:
                    break
            stage.end_chunk()
        counted = sum(each.predicate.dropped - each.predicate.damaged for each in self.segments)
        dropped = max(0, spool.counters()[DROPPED] - counted) + stage.damaged
        if not (final or stage.chunks or dropped):
            return False
        key = keys.signing_key()
        kept = spool.kept().difference(*(each.predicate.contexts for each in self.segments))
        contexts = sorted(kept.union(stage.contexts))
        contexts = contexts or ([] if taken else spool.current())
        manifest = Manifest(
            run=spool.run,
            signed_at=instants.now(),
            signer=envelope.signer_of(key),
            recording=spool.recording,
            segment=len(self.segments) + 1,
            previous=self.segments[-1].digest if self.segments else None,
            final=final and not stage.is_full,
            sealed="after_the_fact" if spool.after_the_fact else "recovered" if recovered else "live",
            decisions=sum(each.count for each in stage.id_ranges),
            dropped=dropped,
            damaged=stage.damaged,
            root=merkle.root([bytes.fromhex(chunk.root) for chunk in stage.chunks]).hex(),
            stretches=stage.id_ranges,
            chunks=stage.chunks,
            contexts={digest: stage.contexts.get(digest) or spool.context(digest) for digest in contexts},
            notes=stage.notes,
            key_holder=stage.keys
            and envelope.signer_of(Ed25519PrivateKey.from_private_bytes(stage.keys.signing_key)),
        )
        durable.write(staging / ENVELOPE, envelope.sign(manifest, key))
        signed = _validated(staging)
        if key_store and stage.keys:  # The keys are safe before anything depends on them.
            key_store.put(manifest, signed.digest, stage.keys.finish(self._note(), manifest.final))
        durable.move_into_place(staging, self._run.path(segment_folder(spool.recording, manifest.segment)))
        self.segments.append(signed)
        return stage.is_full

    def _note(self) -> bytes:
        try:
            return self._run.read("run.json", 1 << 20)
        except FileNotFoundError:
            return RunNote(run=self._spool.run, address="").canonical()


def seal_spool(spool: Spool, close: bool = False) -> list[Signed[Manifest]]:
    """Seal another process's recording: to its end if its job is dead or `close` is set, else as far as it has got."""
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
    """How many of these decisions, which were written as their recording closed, its final seal takes."""
    with ExitStack() as lock:
        with suppress(FileNotFoundError):  # The final seal is over, and has removed the spool.
            lock.enter_context(spool.sealing())
        segments = sealed_segments(spool.store.below(run_folder(spool.run)), spool.recording, [])
        if not (segments and segments[-1].predicate.final):
            return len(ids)  # It has yet to read the journals.
        shutil.rmtree(spool.folder, ignore_errors=True)  # A journal made since then holds payloads.
    return sum(any(each.predicate.position_of(one) is not None for each in segments) for one in ids)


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
