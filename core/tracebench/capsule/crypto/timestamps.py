"""Requests and checks RFC 3161 timestamps, in which an authority attests that an envelope existed at some time."""

from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tracebench.errors import BadInput, Damaged, Unreachable
from tracebench.store import instants
from tracebench.text.safe_text import mask_secrets

if TYPE_CHECKING:  # Most commands see no stamp, so these libraries are imported only when needed.
    from rfc3161_client import TimeStampResponse

SIZE_LIMIT = 1 << 20
SECONDS = 10
SUFFIX = ".tsr"


class Stamp(NamedTuple):
    """The time in a timestamp whose digest matches its envelope."""

    time: int
    is_checked: bool
    """Whether a trusted authority signed it. If not, anyone could have made it."""


def stamp_key(envelope_key: str) -> str:
    return envelope_key.removesuffix(".json") + SUFFIX


def read_roots(file: Path) -> tuple[bytes, ...]:
    """Return the certificates in a PEM or DER file, as DER."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    from tracebench.text.user_files import decode

    try:
        data, text = file.read_bytes(), ""
        with suppress(UnicodeError):  # DER is binary.
            text = decode(data)
        if "-----BEGIN" in text:
            certificates = x509.load_pem_x509_certificates(text.encode())
        else:
            certificates = [x509.load_der_x509_certificate(data)]
    except OSError as error:
        raise BadInput(f"cannot read {file}: {error.strerror}") from None
    except ValueError:
        raise BadInput(f"{file} holds no certificate: ask the timestamp authority for its root") from None
    return tuple(each.public_bytes(Encoding.DER) for each in certificates)


def _parse_reply(reply: bytes, envelope: bytes) -> "TimeStampResponse":
    """Parse an authority's reply. Raise ValueError unless it is a stamp of this envelope."""
    from asn1crypto import cms, tsp
    from rfc3161_client import decode_timestamp_response

    try:
        # Authorities send their certificates unsorted, which the client refuses. No signature covers their order.
        loose = tsp.TimeStampResp.load(reply, strict=True)
        signed = loose["time_stamp_token"]["content"]
        in_order = sorted(signed["certificates"], key=lambda each: each.dump())
        signed["certificates"] = cms.CertificateSet(in_order)
        response = decode_timestamp_response(loose.dump())
        imprint = response.tst_info.message_imprint.message
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ValueError("the data is not a timestamp with its certificate") from None
    if imprint != sha256(envelope).digest():
        raise ValueError("this is the timestamp of another record")
    return response


def open_stamp(reply: bytes, envelope: bytes, roots: Sequence[bytes], place: str) -> Stamp:
    """Check a stamp against its envelope. With `roots`, also check the authority's certificate as of the stamp's time."""
    from cryptography import x509
    from rfc3161_client import VerificationError, VerifierBuilder

    try:
        response = _parse_reply(reply, envelope)
        if roots:
            verifier = VerifierBuilder(roots=list(map(x509.load_der_x509_certificate, roots))).build()
            verifier.verify_message(response, envelope)
        return Stamp(instants.from_date(response.tst_info.gen_time), bool(roots))
    except VerificationError:
        raise Damaged(f"{place}: the timestamp is altered, or is from an untrusted authority") from None
    except ValueError as error:
        raise Damaged(f"{place}: {error}") from None


def request_stamp(url: str, envelope: bytes, seconds: float = SECONDS) -> bytes:
    """Ask an authority to stamp an envelope. Only the envelope's digest is sent."""
    import urllib.request
    from http.client import HTTPException

    from rfc3161_client import HashAlgorithm, TimestampRequestBuilder

    query = TimestampRequestBuilder(envelope, HashAlgorithm.SHA256).build()
    request = urllib.request.Request(url, query.as_bytes(), {"Content-Type": "application/timestamp-query"})
    try:
        with urllib.request.urlopen(request, timeout=seconds) as answer:
            reply = bytes(answer.read(SIZE_LIMIT))
        if _parse_reply(reply, envelope).tst_info.nonce != query.nonce:
            raise ValueError("the reply is for another request")
    except (OSError, HTTPException, ValueError) as error:
        address = mask_secrets(url.partition("?")[0])
        raise Unreachable(f"the timestamp authority {address} gave no stamp: {error}") from None
    return reply
