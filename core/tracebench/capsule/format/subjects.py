"""A subject is kept only as a hash, keyed by its decision's salt. Erasing the entry destroys the link."""

import hmac

from tracebench.capsule.format.ledger import SALT_SIZE


def subject_tag(salt: bytes, subject: str) -> str:
    return hmac.digest(salt, subject.encode(errors="surrogatepass"), "sha256").hex()


def is_about(entry: bytes, tag: str | None, subject: str) -> bool:
    return tag is not None and subject_tag(entry[:SALT_SIZE], subject) == tag
