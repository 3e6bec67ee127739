"""Signs and verifies in-toto Statements in DSSE envelopes, with Ed25519. It does no I/O."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import Field

from tracebench.capsule.crypto.keys import key_id
from tracebench.errors import Damaged
from tracebench.evidence.record import RunIdentity
from tracebench.store import strict_json
from tracebench.store.blobs import Digest, digest_of
from tracebench.store.strict_json import Document

PAYLOAD_TYPE = "application/vnd.in-toto+json"


class RunName(Document):
    """A run's tracker and id, as signed records name it."""

    tracker: str
    id: str

    @classmethod
    def of(cls, run: RunIdentity) -> "RunName":
        return cls(tracker=run.tracker, id=run.id)

    def __str__(self) -> str:
        return f"{self.tracker} run {self.id}"


class Signable(Document):
    """The base of every signed record."""

    format: str = Field(alias="schema")
    signed_at: int
    """The time by the signer's own clock, which nothing verifies."""
    signer: Digest
    """The raw public key, in hex. It lets a reader distinguish an unknown signer from a broken signature."""

    def subjects(self) -> Mapping[str, str]:
        raise NotImplementedError


class Predicate(Signable):
    """A signed record about one run: a manifest, a tombstone or a verdict."""

    run: RunName


_P = TypeVar("_P", bound=Signable)


class _Signature(Document):
    """One signature in a DSSE envelope."""

    keyid: str
    sig: str


class _Envelope(Document):
    """A DSSE envelope: a base64 statement and its signatures."""

    payloadType: Literal["application/vnd.in-toto+json"]
    payload: str
    signatures: list[_Signature]


class _Statement(Document):
    """An in-toto Statement, whose predicate is not yet validated."""

    type: Literal["https://in-toto.io/Statement/v1"] = Field("https://in-toto.io/Statement/v1", alias="_type")
    subject: list[dict[str, Any]]
    predicateType: str
    predicate: dict[str, Any]


class Signed(NamedTuple, Generic[_P]):
    """A record whose signature is valid, with the signing key's id. The key may not be trusted."""

    predicate: _P
    digest: str
    """SHA-256 of the statement."""
    key: str


def _to_sign(payload: bytes) -> bytes:
    """Return DSSE's pre-authentication encoding of a payload."""
    return b"DSSEv1 %d %b %d %b" % (len(PAYLOAD_TYPE), PAYLOAD_TYPE.encode(), len(payload), payload)


def _predicate_type(predicate: Signable) -> str:
    return "urn:" + predicate.format.replace("/", ":")


def _subjects(predicate: Signable) -> list[dict[str, Any]]:
    subjects = sorted(predicate.subjects().items())
    return [{"name": name, "digest": {"sha256": digest}} for name, digest in subjects]


def _wrap(payload: bytes, key: str, signature: bytes) -> bytes:
    signatures = [_Signature(keyid=key, sig=b64encode(signature).decode())]
    encoded = b64encode(payload).decode()
    return _Envelope(payloadType=PAYLOAD_TYPE, payload=encoded, signatures=signatures).canonical()


def signer_of(key: Ed25519PrivateKey) -> str:
    return key.public_key().public_bytes_raw().hex()


def sign(predicate: Signable, key: Ed25519PrivateKey) -> bytes:
    payload = _Statement(
        subject=_subjects(predicate),
        predicateType=_predicate_type(predicate),
        predicate=predicate.model_dump(mode="json"),
    ).canonical()
    return _wrap(payload, key_id(key.public_key()), key.sign(_to_sign(payload)))


def open_envelope(data: bytes, kind: type[_P], place: str) -> Signed[_P]:
    """Parse an envelope and check its signature. The caller decides whether the key is trusted."""
    envelope = strict_json.parse(_Envelope, data, place)
    if len(envelope.signatures) != 1:
        problem = "has several signatures" if envelope.signatures else "is not signed"
        raise Damaged(f"{place}: the record {problem}")
    try:
        payload, signature = b64decode(envelope.payload), b64decode(envelope.signatures[0].sig)
    except ValueError:
        raise Damaged(f"{place}: malformed: the payload or the signature is not base64") from None
    statement = strict_json.parse(_Statement, payload, place)
    predicate = strict_json.validate(kind, statement.predicate, place)
    public = Ed25519PublicKey.from_public_bytes(bytes.fromhex(predicate.signer))
    if envelope.signatures[0].keyid != key_id(public):
        raise Damaged(f"{place}: the record is signed by another key than the signer that it names")
    try:
        public.verify(signature, _to_sign(payload))
    except InvalidSignature:
        raise Damaged(f"{place}: the signature does not match the content") from None
    if data != _wrap(payload, key_id(public), signature):
        raise Damaged(f"{place}: the envelope was rewritten after it was signed")
    if (statement.subject, statement.predicateType) != (_subjects(predicate), _predicate_type(predicate)):
        raise Damaged(f"{place}: the statement's subjects or type do not match its predicate")
    return Signed(predicate, digest_of(payload), key_id(public))
