"""The entry codec: the one place that encodes, opens and erases a decision's entry.

An entry is a random salt, the request, the output and a detail for the replayer. It holds all of a decision's personal
data. The ledger has only its digest, and the subject as a hash keyed by the salt, so erasing the entry destroys both links.
With a key store it is stored encrypted, under a key of its own, and destroying that key erases it in every copy.
"""

import hmac
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import copy
from hashlib import sha256
from typing import Any, BinaryIO, NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tracebench.capsule.format import payloads
from tracebench.capsule.format.ledger import (
    ENTRY_LIMIT,
    MAX_TRACES,
    SALT_SIZE,
    TAG_SIZE,
    Batch,
    PayloadForm,
    Record,
    to_line,
    with_cipher,
)
from tracebench.store.blobs import BLOCK

Payload = tuple[PayloadForm, bytes]
"""An encoded request or output, and the form in which it is kept."""
NOT_KEPT: Payload = ("none", b"")
WITH_VALUE = ("full", "partial", "redacted")
"""The forms in which a payload has a value to show."""
KEY_SIZE = 32
NO_KEY = bytes(KEY_SIZE)
_ERASE_AGAIN = "run `tracebench erase` again"
_NONCE = bytes(12)  # Each key encrypts one entry, once.
Subject = str | tuple[str, ...] | None
"""The person or people whom a decision is about, or None if that is unknown."""


class EncodedDecision(NamedTuple):
    """A decision that is ready to be written. A payload in the form `digest` is not hashed yet."""

    time: int
    context: str
    request: Payload
    output: Payload
    seed: str | None = None
    batch: Batch | None = None
    subject: Subject = None
    detail: bytes = b""
    origin: str | None = None
    row: int = 0
    within: str | None = None
    traces: tuple[str, ...] = ()


def origins(traces: Sequence[str]) -> tuple[str | None, tuple[str, ...]]:
    """Split a decision's trace ids into its `origin` and its other `traces`.

    Traces that do not fit in a ledger line are left out, and so count as decisions of their own.
    """
    return (traces[0], tuple(traces[1 : MAX_TRACES + 1])) if traces else (None, ())


def encode_payload(
    value: object,
    digest_only: bool,
    redact: Callable[[Any], Any] | None = None,
    lost: list[str] | None = None,
) -> Payload:
    """Encode a request or an output as the `payloads` and `redact` settings ask. `lost` is as for `payloads.encode`."""
    if digest_only:  # Leave nothing out: a partial value's digest would match no request.
        return "digest", payloads.encode(value)
    data = payloads.encode(value, lost)
    if redact:
        # The hook gets a copy: it may edit it in place, and the job still holds the original.
        duplicate = payloads.decode(data)
        before = payloads.encode(duplicate, [])
        if (after := payloads.encode(redact(duplicate), [] if lost else None)) != before:
            return "redacted", within_limit(after)
    return "partial" if lost else "full", within_limit(data)


def within_limit(data: bytes) -> bytes:
    if len(data) > ENTRY_LIMIT:
        raise payloads.Unsupported(f"the value is over the limit of {ENTRY_LIMIT:,} bytes")
    return data


def _subject_tag(salt: bytes, subject: str) -> bytes:
    return hmac.digest(salt, subject.encode(errors="surrogatepass"), "sha256")


def encode_entry(decision: EncodedDecision) -> tuple[Record, bytes]:
    """Return a decision's ledger record, which has no id yet, and its entry's bytes."""
    salt = os.urandom(SALT_SIZE)
    (request_form, request), (output_form, output) = decision.request, decision.output
    if request_form == "digest":
        request = sha256(salt + request).digest()
    if output_form == "digest":
        output = sha256(salt + output).digest()
    tags = (
        [_subject_tag(salt, each) for each in decision.subject] if isinstance(decision.subject, tuple) else ()
    )
    entry = b"".join((salt, request, output, decision.detail, *tags))
    record = Record(
        "",
        decision.time,
        decision.context,
        sha256(entry).hexdigest(),
        (request_form, len(request)),
        (output_form, len(output)),
        len(decision.detail),
        decision.seed,
        decision.batch,
        _subject_tag(salt, decision.subject).hex() if isinstance(decision.subject, str) else None,
        decision.origin,
        decision.row,
        len(tags),
        decision.within,
        decision.traces,
    )
    return record, entry


def encode_rows(
    template: Record,
    rows: Sequence[tuple[bytes, bytes, bytes, Subject]],
    start: int,
    journal: str,
    first: int,
) -> tuple[list[bytes], list[bytes]]:
    """Return the ledger lines and entries for rows of (request, output, detail, subject), as `encode_entry` would.

    `template` has the fields that they share. The rows begin at row `start` of a batch whose first id is `journal`-`first`.
    """
    record, salts = copy(template), os.urandom(SALT_SIZE * len(rows))
    lines, entries = [], []
    for at, (request, output, detail, subject) in enumerate(rows):
        salt = salts[at * SALT_SIZE : (at + 1) * SALT_SIZE]
        entry = b"".join((salt, request, output, detail))
        record.subject, record.subjects = None, 0
        if type(subject) is str:
            record.subject = _subject_tag(salt, subject).hex()
        elif subject:
            entry += b"".join(_subject_tag(salt, each) for each in subject)
            record.subjects = len(subject)
        record.id, record.row = f"{journal}-{first + start + at}", start + at
        record.request, record.output = ("full", len(request)), ("full", len(output))
        record.detail = len(detail)
        record.entry = sha256(entry).hexdigest()
        lines.append(to_line(record))
        entries.append(entry)
    return lines, entries


def encrypt(line: bytes, entry: bytes, key: bytes) -> tuple[bytes, bytes]:
    """Encrypt an entry. Return its updated ledger line and the bytes to store."""
    stored = AESGCM(key).encrypt(_NONCE, entry, None)
    return with_cipher(line, sha256(stored).digest()), stored


class Entry(NamedTuple):
    """One sealed decision, as read from a capsule. `data` is the sealed bytes unless it has a `fault` or is `erased`."""

    position: int
    record: Record
    offset: int
    data: bytes
    erased: bool
    fault: str | None
    encrypted: bytes = b""
    key: bytes = b""
    """The stored bytes and the key of an encrypted entry. If it was read without its key, `data` is empty."""

    def values(self) -> list[Any]:
        """Decode the request and the output. Either is None if its value was not kept."""
        return [None if each is None else payloads.decode(each) for each in self.encoded()]

    def encoded(self) -> list[bytes | None]:
        output = SALT_SIZE + self.record.request[1]
        spans = ((SALT_SIZE, *self.record.request), (output, *self.record.output))
        return [
            self.data[start : start + size] if self.state(form) in WITH_VALUE else None
            for start, form, size in spans
        ]

    def detail(self) -> Any:
        start = SALT_SIZE + self.record.request[1] + self.record.output[1]
        return payloads.decode(self.data[start : start + self.record.detail]) if self.record.detail else None

    def state(self, form: PayloadForm) -> str:
        """Return `erased`, `damaged` or `encrypted` if the entry is, and otherwise the form that the payload was sealed in."""
        if self.erased or self.fault:
            return "erased" if self.erased else "damaged"
        return form if self.data else "encrypted"

    def is_about(self, subject: str) -> bool:
        if not (self.record.has_subject and self.data):
            return False
        tag, listed = _subject_tag(self.data[:SALT_SIZE], subject), self.record.subjects * TAG_SIZE
        return tag in self.data[-listed:] if listed else tag.hex() == self.record.subject


def open_entry(position: int, record: Record, offset: int, data: bytes, erased: bool, place: str) -> Entry:
    """Check an entry against its record. `erased` says that a trusted tombstone names it."""
    fault = None
    if erased and data.count(0) != record.entry_size:
        fault = f"{place}: decision {record.id} has a tombstone, but is not blank: {_ERASE_AGAIN}"
    elif not erased and (digest := sha256(data).hexdigest()) != record.entry:
        mismatch = f"has SHA-256 {digest}, not {record.entry}"
        how = mismatch if any(data) else "is gone, with no trusted tombstone"
        fault = f"{place}: decision {record.id}, at byte {offset}, {how}"
    return Entry(position, record, offset, data, erased, fault)


def open_encrypted(
    position: int, record: Record, offset: int, stored: bytes, key: bytes, erased: bool, place: str
) -> Entry:
    """Check and decrypt an entry. Its bytes are checked even with no `key`, and after erasure, which leaves them alone."""
    data, fault = b"", None
    if (digest := sha256(stored).hexdigest()) != record.cipher:
        fault = f"{place}: decision {record.id}, at byte {offset}, has SHA-256 {digest}, not {record.cipher}"
    elif key and erased and key != NO_KEY:
        fault = f"{place}: decision {record.id} has a tombstone, but its key still exists: {_ERASE_AGAIN}"
    elif key and not erased:
        with suppress(InvalidTag):
            data = AESGCM(key).decrypt(_NONCE, stored, None)
        if sha256(data).hexdigest() != record.entry:  # AES-GCM alone does not rule out a second key.
            data, fault = b"", f"{place}: the key of decision {record.id} is damaged or wrong"
    return Entry(position, record, offset, data, erased, fault, stored, key)


def erase_entries(stream: BinaryIO, spans: Iterable[tuple[int, int]]) -> None:
    """Overwrite each (offset, size) with zeros. An erased entry keeps its size, so the others keep their places."""
    length = stream.seek(0, os.SEEK_END)
    for start, size in spans:
        stream.seek(start)
        end = min(start + size, length)
        for at in range(start, end, BLOCK):
            stream.write(bytes(min(BLOCK, end - at)))
