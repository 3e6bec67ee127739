"""Verify an exported capsule without TraceBench: python verify_capsule.py FILE KEY.pem [KEY.pem ...]

It follows docs/format.md, needs only `cryptography`, and holds the file in memory.
Exit codes: 0 verified; 1 a check failed, or a signer is not trusted; 2 the file or a key cannot be opened.
"""

import base64
import hashlib
import io
import json
import re
import sys
import tarfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_pem_public_key

PAYLOAD_TYPE = "application/vnd.in-toto+json"
INDEX_FIELDS = {"schema", "run", "recordings", "unsealed", "unsealed_sha256", "excerpt"}
VERSIONS = {"capsule": ("v1", "v2"), "verdict": ("v1", "v2"), "tombstone": ("v1",)}
NAME = re.compile(r"(?=.{,100}\Z)(?:\w[\w.-]*/)*\w[\w.-]*", re.ASCII)


class NotVerified(Exception):
    pass


def check(holds: object, what: str) -> None:
    if not holds:
        raise NotVerified(what)


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def load(data: bytes) -> Any:
    """Writing it again refuses duplicate keys and NaN too."""
    value = json.loads(data)
    check(canonical(value) == data, "a record is not canonical JSON")
    return value


def unpack(data: bytes) -> dict[str, bytes]:
    files, end = {}, 0
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        for member in archive:
            plain = tarfile.TarInfo(member.name)
            plain.size = member.size
            body = data[member.offset_data :][: member.size]
            written = plain.tobuf(tarfile.GNU_FORMAT) + body + bytes(-member.size % 512)
            check(
                data.startswith(written, end) and member.name not in files,
                f"{member.name} is altered or repeated",
            )
            check(NAME.fullmatch(member.name), f"{member.name} is not the name of any record")
            files[member.name], end = body, end + len(written)
    check(data[end:] == bytes(1024), "the file does not end as it should")
    return files


def node(left: bytes, right: bytes) -> bytes:
    return hashlib.sha256(b"\1" + left + right).digest()


def root(lines: list[bytes]) -> bytes:
    if len(lines) < 2:
        return hashlib.sha256(b"\0" + lines[0] if lines else b"").digest()
    half = 1 << (len(lines) - 1).bit_length() - 1
    return node(root(lines[:half]), root(lines[half:]))


def proved_root(line: bytes, position: int, count: int, proof: list[bytes]) -> bytes:
    if count == 1:
        check(not proof, "the proof is too long")
        return root([line])
    half = 1 << (count - 1).bit_length() - 1
    if position < half:
        return node(proved_root(line, position, half, proof[:-1]), proof[-1])
    return node(proof[-1], proved_root(line, position - half, count - half, proof[:-1]))


def trees(contexts: Iterable[Any]) -> set[str]:
    pieces = (piece for context in contexts for each in context["components"].values() for piece in each)
    return {piece["tree"] for piece in pieces if piece["tree"]}


def subjects(kind: str, predicate: Any) -> dict[str, str]:
    if kind == "capsule":
        return {"decisions": predicate["root"]} | {
            f"tree/{each}": each for each in trees(predicate["contexts"].values())
        }
    return {f"capsule/{each}": each for each in predicate["erased" if kind == "tombstone" else "positions"]}


class Export:
    def __init__(self, data: bytes, trusted: set[bytes]) -> None:
        self.files, self.trusted = unpack(data), trusted
        self.unread = set(self.files)
        self.index = load(self.read("export.json"))
        self.erased: set[tuple[str, int]] = set()

    def read(self, name: str) -> bytes:
        check(name in self.files, f"{name} is missing")
        self.unread.discard(name)
        return self.files[name]

    def signed(self, name: str, kind: str) -> tuple[str, Any]:
        envelope = load(self.read(name))
        payload, sig = (
            base64.b64decode(envelope["payload"]),
            base64.b64decode(envelope["signatures"][0]["sig"]),
        )
        statement = load(payload)
        predicate = statement["predicate"]
        key = bytes.fromhex(predicate["signer"])
        message = b"DSSEv1 28 %s %d %s" % (PAYLOAD_TYPE.encode(), len(payload), payload)
        Ed25519PublicKey.from_public_bytes(key).verify(sig, message)
        written = {
            "payload": base64.b64encode(payload).decode(),
            "payloadType": PAYLOAD_TYPE,
            "signatures": [{"keyid": sha256(key), "sig": base64.b64encode(sig).decode()}],
        }
        check(envelope == written, f"{name} is rewritten")
        check(key in self.trusted or kind == "verdict", f"{name} is signed by a key that is not trusted")
        version = predicate["schema"].removeprefix(f"tracebench/{kind}/")
        check(version in VERSIONS[kind], f"{name} is not a {kind}")
        check(statement["predicateType"] == f"urn:tracebench:{kind}:{version}", f"{name} is not a {kind}")
        named = [
            {"digest": {"sha256": digest}, "name": each}
            for each, digest in sorted(subjects(kind, predicate).items())
        ]
        check(statement["subject"] == named, f"{name} has other subjects")
        check(predicate["run"] == self.index["run"], f"{name} is of another run")
        return sha256(payload), predicate

    def blob(self, digest: str) -> bytes:
        data = self.read(f"blobs/sha256/{digest[:2]}/{digest}")
        check(sha256(data) == digest, f"blob {digest} is altered")
        return data

    def segment(self, recording: str, number: int) -> tuple[str, Any]:
        folder = f"capsules/{recording}/{number:06}"
        digest, manifest = self.signed(f"{folder}/capsule.json", "capsule")
        check((manifest["recording"], manifest["segment"]) == (recording, number), f"{folder} is misplaced")
        if excerpt := self.index["excerpt"]:
            first, lines = excerpt["position"], [excerpt["line"].encode()]
            check(0 <= first < manifest["decisions"], "the position is outside the ledger")
            proof = [bytes.fromhex(each) for each in excerpt["proof"]]
            check([each.hex() for each in proof] == excerpt["proof"], "the proof is rewritten")
            found = proved_root(lines[0], first, manifest["decisions"], proof)
        else:
            first, lines = 0, io.BytesIO(self.read(f"{folder}/ledger.log")).readlines()
            check(len(lines) == manifest["decisions"], f"{folder} has another count of decisions")
            found = root(lines)
        check(found.hex() == manifest["root"], f"the ledger of {folder} is altered")
        payloads, contexts = io.BytesIO(self.read(f"{folder}/payloads.bin")), set()
        for position, line in enumerate(lines, first):
            check(line[:9] == b"%08x " % zlib.crc32(line[9:-1]), f"line {position} of {folder} fails its CRC")
            decision = json.loads(line[9:])
            contexts.add(decision["context"])
            size = (
                16
                + decision["request"][1]
                + decision["output"][1]
                + decision.get("detail", 0)
                + 32 * decision.get("subjects", 0)
            )
            entry = payloads.read(size)
            is_erased = (digest, position) in self.erased
            check(
                entry == bytes(size) if is_erased else sha256(entry) == decision["entry"],
                f"entry {position} of {folder} is altered",
            )
        check(not payloads.read(1), f"the payloads of {folder} go on past the last entry")
        for tree in trees(
            manifest["contexts"][name] for name in (contexts if excerpt else manifest["contexts"])
        ):
            for file in load(self.blob(tree))["files"].values():
                self.blob(file["sha256"])
        return digest, manifest

    def verdicts(self) -> None:
        names = [name for name in self.files if name.startswith("verdicts/")]
        verdicts = dict(self.signed(name, "verdict") for name in names)
        check(names == [f"verdicts/{digest[:32]}.json" for digest in verdicts], "a verdict is misnamed")
        for verdict in verdicts.values():
            if bytes.fromhex(verdict["signer"]) in self.trusted:
                check(set(verdict["follows"]) <= set(verdicts), "an earlier verdict is gone")

    def verify(self) -> None:
        check(set(self.index) == INDEX_FIELDS, "export.json has other fields")
        check(self.index["schema"] == "tracebench/export/v1", "export.json has an unknown schema")
        check(
            self.index["unsealed_sha256"] == sha256(canonical(self.index["unsealed"])),
            "export.json is altered",
        )
        check(self.index["recordings"], "there is no manifest")
        self.verdicts()
        for name in self.files:
            if name.startswith("tombstones/"):
                erased = self.signed(name, "tombstone")[1]["erased"]
                self.erased |= {(capsule, position) for capsule in erased for position in erased[capsule]}
        for recording, head in self.index["recordings"].items():
            last, previous, final = head["segments"], None, False
            for number in [last] if self.index["excerpt"] else range(1, last + 1):
                digest, manifest = self.segment(recording, number)
                check(
                    self.index["excerpt"] or (manifest["previous"] == previous and not final),
                    "the chain is broken",
                )
                previous, final = digest, manifest["final"]
            check(previous == head["digest"], f"export.json names another capsule of {recording}")
        check(not self.unread, f"left over: {sorted(self.unread)}")


def main(file: str, *keys: str) -> int:
    try:
        data, pems = Path(file).read_bytes(), [load_pem_public_key(Path(key).read_bytes()) for key in keys]
        trusted = {pem.public_bytes(Encoding.Raw, PublicFormat.Raw) for pem in pems}
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    try:
        Export(data, trusted).verify()
    except Exception as error:  # Whatever is malformed is not verified.
        print(f"Not verified: {error!r}")
        return 1
    print("Verified")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 1 else __doc__)
