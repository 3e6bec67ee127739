"""Manages the signing key and the lists of trusted and revoked keys."""

import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding

from tracebench.capsule.crypto.timestamps import Stamp, read_roots
from tracebench.errors import BadInput
from tracebench.settings.config import Settings, load_settings
from tracebench.store import durable, instants
from tracebench.store.blobs import digest_of
from tracebench.store.locations import home
from tracebench.text.user_files import decode

TrustStatus = Literal["trusted", "untrusted", "revoked"]
_PUBLIC_PEM = re.compile(r"-----BEGIN PUBLIC KEY-----.*?-----END PUBLIC KEY-----", re.DOTALL)
_SECOND = 1_000_000
_SIGNING_VARIABLE = "TRACEBENCH_SIGNING_KEY"


def key_id(key: Ed25519PublicKey) -> str:
    return digest_of(key.public_bytes_raw())


def public_pem(key: Ed25519PublicKey) -> str:
    return key.public_bytes(Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def _folder() -> Path:
    return home() / "keys" / "v1"


def _read_texts(value: str, origin: str) -> Iterator[str]:
    """Yield `value` if it is PEM text, or else the text of the file or folder it names. Errors never print `value`."""
    if "-----BEGIN" in value:
        yield value.replace("\\n", "\n")
        return
    try:
        path = Path(value)
        files = sorted(each for each in path.glob("[!.]*") if each.is_file()) if path.is_dir() else [path]
        for file in files:
            with suppress(UnicodeError):  # A binary file holds no PEM block.
                yield decode(file.read_bytes())
    except OSError as error:
        raise BadInput(f"cannot read {origin}: {error.strerror}") from None


def public_keys(value: str, origin: str) -> list[Ed25519PublicKey]:
    blocks = [block for text in _read_texts(value, origin) for block in _PUBLIC_PEM.findall(text)]
    try:
        keys = [serialization.load_pem_public_key(block.encode()) for block in blocks]
    except (ValueError, UnsupportedAlgorithm):
        keys = []
    if not keys or not all(isinstance(key, Ed25519PublicKey) for key in keys):
        raise BadInput(f"{origin} holds no Ed25519 public key: make one with `tracebench keys export`")
    return [key for key in keys if isinstance(key, Ed25519PublicKey)]


def existing_signing_key() -> Ed25519PrivateKey | None:
    file = _folder() / "signing.pem"
    value = os.environ.get(_SIGNING_VARIABLE)
    if not value and not os.path.exists(file):
        return None
    origin = _SIGNING_VARIABLE if value else str(file)
    text = "".join(_read_texts(value or str(file), origin))
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_pem_private_key(text.encode(), None), Ed25519PrivateKey):
            return key
    raise BadInput(f"{origin} is not an unencrypted Ed25519 private key in PEM")


def signing_key() -> Ed25519PrivateKey:
    """Return the signing key, creating it on first use. Processes that race to create it all get the same key."""
    while (key := existing_signing_key()) is None:
        _make_key(replace=False)
    if key_id(key.public_key()) in _revoked_keys():
        raise BadInput("the signing key is revoked: run `tracebench keys rotate`")
    return key


def _make_key(replace: bool) -> Ed25519PrivateKey:
    key = Ed25519PrivateKey.generate()
    pem = key.private_bytes(Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    durable.make_folder(home(), 0o700)
    durable.make_folder(_folder(), 0o700)
    staged = durable.temporary_name(_folder())
    try:
        with durable.synced_file(staged, 0o600) as stream:
            stream.write(pem)
        with suppress(FileExistsError):
            (os.replace if replace else os.link)(staged, _folder() / "signing.pem")
        durable.sync_folder(_folder())
    finally:
        staged.unlink(missing_ok=True)
    return key


def rotate() -> str:
    """Replace the private key. The old public key stays trusted, so its signatures still verify."""
    if os.environ.get(_SIGNING_VARIABLE):
        raise BadInput(f"the signing key comes from {_SIGNING_VARIABLE}: replace it there")
    if old := existing_signing_key():
        trust([old.public_key()])
    return key_id(_make_key(replace=True).public_key())


def trust(keys: Iterable[Ed25519PublicKey]) -> None:
    for key in keys:
        durable.write(_folder() / "trusted" / f"{key_id(key)}.pem", public_pem(key).encode())


def revoke(prefix: str, since: int | None = None) -> str:
    """Distrust a key's signatures, except those timestamped before `since`, which is now by default."""
    known = load_trust(settings=Settings())
    prefix_lower, ids = prefix.lower(), {*known.trusted, *known.revoked}
    matches = {each for each in ids if prefix and each.startswith(prefix_lower)}
    matches = matches or set(re.findall(r"^[0-9a-f]{64}$", prefix_lower))
    if len(matches) != 1:
        raise BadInput(f"'{prefix}' names {len(matches)} keys: see `tracebench keys list`")
    # Stamps count in whole seconds, so revoke from the next second and wait for it: earlier stamps stay valid.
    next_second = (instants.now() // _SECOND + 1) * _SECOND
    if since is not None and since > next_second:
        raise BadInput("a key cannot be revoked from a date in the future")
    revoked = matches.pop()
    since = min(next_second if since is None else since, known.revoked.get(revoked, instants.NEVER))
    durable.write(_folder() / "revoked" / revoked, instants.to_datetime(since).isoformat().encode())
    time.sleep(max(0, since - instants.now()) / _SECOND)
    return revoked


@dataclass(frozen=True)
class Trust:
    """The keys and timestamp authorities that a reader trusts, and the key store that decrypts entries."""

    trusted: frozenset[str]
    revoked: Mapping[str, int] = field(default_factory=dict)
    """The time from which each key is revoked, or 0 if no date is known."""
    roots: tuple[bytes, ...] = ()
    key_store: str | None = None

    def status(self, key: str, stamp: Stamp | None = None) -> TrustStatus:
        """Return a key's status. A revoked key still counts for a record whose checked `stamp` predates the revocation."""
        if key in self.revoked and not (stamp and stamp.is_checked and stamp.time < self.revoked[key]):
            return "revoked"
        return "trusted" if key in self.trusted else "untrusted"


def _revoked_keys() -> dict[str, int]:
    dated = [(file.name, file.read_text(errors="replace")) for file in (_folder() / "revoked").glob("[!.]*")]
    if value := os.environ.get("TRACEBENCH_REVOKED_KEYS"):
        listed = " ".join(_read_texts(value, "TRACEBENCH_REVOKED_KEYS")) if os.path.exists(value) else value
        for key, _, since in (each.partition("@") for each in listed.replace(",", " ").split()):
            if not re.fullmatch(r"[0-9a-f]{64}", key.lower()):
                raise BadInput("TRACEBENCH_REVOKED_KEYS must hold whole key ids, or name a file of them")
            dated.append((key.lower(), since))
    times = ((key, instants.parse(since) if since else 0) for key, since in dated)
    return dict(sorted(times, reverse=True))  # A key's earliest date comes last, and so wins.


def load_trust(
    key_files: Iterable[Path] = (), settings: Settings | None = None, timestamp_root: Path | None = None
) -> Trust:
    """Read the trusted and revoked keys, without creating any key or file."""
    settings = settings or load_settings()
    files = [*key_files, *(_folder() / "trusted").glob("*.pem")]
    keys = [key for file in files for key in public_keys(str(file), str(file))]
    if value := os.environ.get("TRACEBENCH_TRUSTED_KEYS"):
        keys += public_keys(value, "TRACEBENCH_TRUSTED_KEYS")
    if own_key := existing_signing_key():
        keys.append(own_key.public_key())
    root = timestamp_root or settings.timestamp_root
    roots = read_roots(Path(root)) if root else ()
    return Trust(frozenset(map(key_id, keys)), _revoked_keys(), roots, settings.key_store)
