"""The ledger's records: one checksummed line of JSON for each decision. It holds no personal data."""

from binascii import hexlify
from typing import Annotated, Literal
from zlib import crc32

import msgspec

SALT_SIZE = 16
TAG_SIZE = 32
CIPHER_TAG_SIZE = 16
ENTRY_LIMIT = 256 << 20
LINE_LIMIT = 4096
MAX_TRACES = 64

PayloadForm = Literal["full", "partial", "redacted", "digest", "none"]
"""How much of a request or an output is stored."""
_Size = Annotated[int, msgspec.Meta(ge=0, le=ENTRY_LIMIT)]


class Batch(msgspec.Struct, array_like=True, frozen=True):
    """The id and size of the batch that a decision was made in."""

    id: str
    size: int


class Record(msgspec.Struct, tag="decision/v2", omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """One decision's line in the ledger."""

    id: str
    time: Annotated[int, msgspec.Meta(ge=-(1 << 62), le=1 << 62)]
    context: str
    entry: str
    """SHA-256 of the decision's entry in the payload file: salt, request, output, detail, subjects."""
    request: tuple[PayloadForm, _Size]
    output: tuple[PayloadForm, _Size]
    detail: _Size = 0
    seed: str | None = None
    batch: Batch | None = None
    subject: str | None = None
    origin: str | None = None
    row: Annotated[int, msgspec.Meta(ge=0)] = 0
    """The decision's index in its batch."""
    subjects: Annotated[int, msgspec.Meta(ge=0, le=ENTRY_LIMIT // TAG_SIZE)] = 0
    """How many subjects its entry lists. A decision about one person has `subject` instead."""
    within: str | None = None
    """The `origin` of the request, such as a trace, during which the decision was made."""
    traces: tuple[str, ...] = ()
    """The tracker's records of the decision other than `origin`, such as a trace for each call of a hosted model."""
    cipher: str | None = None
    """SHA-256 of the encrypted entry, if there is one. This must stay the last field, since sealing appends it to the line."""

    @property
    def has_subject(self) -> bool:
        return bool(self.subject or self.subjects)

    def is_from(self, origin: str) -> bool:
        """Return whether the decision is this trace or table row of the tracker's, or was made during it."""
        return origin in (self.origin, self.within, *self.traces)

    @property
    def entry_size(self) -> int:
        return SALT_SIZE + self.request[1] + self.output[1] + self.detail + self.subjects * TAG_SIZE

    @property
    def stored_size(self) -> int:
        return self.entry_size + (CIPHER_TAG_SIZE if self.cipher else 0)


class _RecordV1(Record, tag="decision/v1"):
    """A line of version 1, which has no `row`, `subjects`, `within`, `traces` or `cipher`."""

    def __post_init__(self) -> None:
        newer_fields = self.row, self.subjects, self.within, self.traces, self.cipher
        if any(newer_fields) or "partial" in (self.request[0], self.output[0]):
            raise ValueError("the line has a field that version 1 does not have")


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Record | _RecordV1).decode


def to_line(record: Record) -> bytes:
    body = _encode(record)
    return b"%08x %b\n" % (crc32(body), body)


def with_cipher(line: bytes, digest: bytes) -> bytes:
    body = b'%b,"cipher":"%b"}' % (line[9:-2], hexlify(digest))
    return b"%08x %b\n" % (crc32(body), body)


def from_line(line: bytes) -> Record:
    """Parse a ledger line, or raise ValueError. Only canonical JSON passes, which rules out duplicate keys."""
    if line[:9] != b"%08x " % crc32(line[9:-1]):
        raise ValueError("the line's checksum does not match")
    try:
        record: Record = _decode(line[9:])
    except RecursionError:
        raise ValueError("the line is nested too deeply") from None
    if _encode(record) != line[9:-1] or line[-1:] != b"\n":
        raise ValueError("the line is not in canonical form")
    return record
