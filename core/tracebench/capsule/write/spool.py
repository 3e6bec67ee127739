"""The working folder of an open recording: its journals, its contexts and its shared counters."""

import fcntl
import mmap
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import Field

from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.format.manifest import Context
from tracebench.capsule.write import journal
from tracebench.errors import Damaged
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.store import durable, strict_json
from tracebench.store.blobs import digest_of
from tracebench.store.folder import FolderObjects

CLOSED, TURN, DROPPED = range(3)
"""Indexes of the counters. Each seal raises TURN, which tells writers to start new journals.

Their file is memory-mapped, so forks share them and a full disk cannot stop them."""
_COUNTERS_SIZE = 3 * 8
_DAMAGED_NOTE = CaptureGap(what="calls whose note was damaged before it was sealed", fix="see the job's log")


class _Header(strict_json.Document):
    """A spool's `recording.json`, which names its run."""

    format: Literal["tracebench/spool/v1", "tracebench/spool/v2"] = Field(
        "tracebench/spool/v2", alias="schema"
    )
    run: RunName
    after_the_fact: bool
    key_store: str | None = None
    """If set, every seal must use this key store, whatever the settings are by then."""


class Spool:
    """The folder in the local store that holds a recording until its final seal."""

    def __init__(self, store: FolderObjects, recording: str) -> None:
        self.store, self.recording = store, recording
        self.folder = store.path(f"spool/{recording}")
        file = self.folder / "recording.json"
        header = strict_json.parse(_Header, file.read_bytes(), str(file))
        self.run, self.after_the_fact = header.run, header.after_the_fact
        self.key_store = header.key_store

    @staticmethod
    def create(
        store: FolderObjects, recording: str, run: RunName, after_the_fact: bool, key_store: str | None
    ) -> int:
        """Create the folder, and return a file descriptor whose lock shows that the job is alive."""
        folder = store.path(f"spool/{recording}")
        durable.write(folder / "counters", bytes(_COUNTERS_SIZE))
        owner = os.open(folder / "owner.lock", os.O_CREAT | os.O_RDONLY, 0o600)
        try:
            fcntl.flock(owner, fcntl.LOCK_EX)
            header = _Header(run=run, after_the_fact=after_the_fact, key_store=key_store)
            durable.write(folder / "recording.json", header.canonical())
        except OSError:
            # If the folder stayed, it would be recovered as a complete recording with no decisions.
            shutil.rmtree(folder, ignore_errors=True)
            os.close(owner)
            raise
        return owner

    def counters(self) -> memoryview:
        with (self.folder / "counters").open("r+b") as stream:
            if stream.seek(0, os.SEEK_END) < _COUNTERS_SIZE:
                raise Damaged(f"{stream.name}: the file is cut short")
            return memoryview(mmap.mmap(stream.fileno(), _COUNTERS_SIZE)).cast("q")

    def journals(self) -> list[Path]:
        return sorted(self.folder.glob(f"*{journal.SUFFIX}"))

    def is_abandoned(self) -> bool:
        return not any(map(journal.is_locked, [self.folder / "owner.lock", *self.journals()]))

    def add_context(self, context: Context) -> None:
        data = context.canonical()
        if not (file := self.folder / "contexts" / digest_of(data)).exists():
            durable.write(file, data)

    def context(self, digest: str) -> Context:
        """Read a context. If its file is damaged, return an empty context, never an older version."""
        file = self.folder / "contexts" / digest
        data = file.read_bytes() if file.exists() else b""
        return strict_json.parse(Context, data, str(file)) if digest_of(data) == digest else Context()

    def set_current(self, digest: str) -> None:
        (self.folder / "current").write_text(digest)

    def current(self) -> list[str]:
        """Return the current context's digest as a list of one, or an empty list."""
        file = self.folder / "current"
        return [digest] if file.exists() and len(digest := file.read_text(errors="replace")) == 64 else []

    def keep(self, digest: str) -> None:
        """Seal this context even if no decision binds it."""
        durable.write(self.folder / "kept" / digest, b"")

    def kept(self) -> set[str]:
        return {path.name for path in self.folder.glob("kept/[0-9a-f]*")}

    def add_uncounted(self, gap: CaptureGap) -> None:
        durable.write(self.folder / "uncounted" / digest_of(data := gap.canonical()), data)

    def uncounted(self) -> list[CaptureGap]:
        """List the calls that the job could not count. A damaged note still shows that there were some."""
        notes = ((path.name, path.read_bytes()) for path in sorted(self.folder.glob("uncounted/[0-9a-f]*")))
        return [
            strict_json.parse(CaptureGap, data, name) if digest_of(data) == name else _DAMAGED_NOTE
            for name, data in notes
        ]

    @contextmanager
    def sealing(self) -> Iterator[None]:
        """Lock out other sealers. Another may already have made the final seal: check `is_removed`."""
        try:
            stream = (self.folder / "counters").open("rb")
        except FileNotFoundError:
            if not self.is_removed():
                raise
            yield
            return
        with stream:
            fcntl.flock(stream, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(stream, fcntl.LOCK_UN)  # Closing is not enough if we have forked meanwhile.

    def is_removed(self) -> bool:
        return not (self.folder / "recording.json").exists()

    def remove(self) -> None:
        # Delete the journals first. Once the header is gone, nothing could find their payloads.
        for path in self.journals():
            path.unlink()
        (self.folder / "recording.json").unlink()
        shutil.rmtree(self.folder, ignore_errors=True)
        durable.sync_folder(self.folder.parent)


def spools(store: FolderObjects, run: RunName | None = None) -> Iterator[Spool]:
    """Yield the spools that can be read, of one run or of all."""
    for header in sorted(store.path("spool").glob("*/recording.json")):
        try:
            spool = Spool(store, header.parent.name)
        except (OSError, Damaged):
            continue
        if run is None or spool.run == run:
            yield spool


def unreadable_spools(store: FolderObjects) -> Iterator[Path]:
    """Yield the spool folders that may hold decisions, but whose header cannot be read."""
    for folder in sorted(store.path("spool").glob("*/")):
        try:
            Spool(store, folder.name)
        except FileNotFoundError:  # Without journals, the spool is just being created or removed.
            if any(folder.glob(f"*{journal.SUFFIX}")):
                yield folder
        except (OSError, Damaged):
            yield folder
