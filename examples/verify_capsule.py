"""Verify an exported capsule without TraceBench: python verify_capsule.py FILE KEY.pem [KEY.pem ...]

It follows docs/format.md, needs only `cryptography`, and holds the file in memory. With --timestamp-root=FILE it also has
`openssl ts` check every timestamp, and prints the time of each.
Exit codes: 0 verified; 1 a check failed, or a signer is not trusted; 2 the file or a key cannot be opened.
"""

import base64
import hashlib
import io
import json
import re
import subprocess
import sys
import tarfile
import tempfile
import zlib
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_pem_public_key

PAYLOAD_TYPE = "application/vnd.in-toto+json"
INDEX_FIELDS = {"schema", "run", "recordings", "unsealed", "unsealed_sha256", "excerpt"}
VERSIONS = {
    "capsule": ("v1", "v2", "v3"),
    "verdict": ("v1", "v2", "v3"),
    "tombstone": ("v1",),
    "export": ("v2",),
}
UNLISTED = re.compile(r"export\.(?:json|tsr)|blobs/.*|.*/(?:ledger\.log|payloads\.bin)")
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
    if kind == "export":
        return {"files": sha256(canonical(predicate["files"]))}
    if kind == "capsule":
        return {"decisions": predicate["root"]} | {
            f"tree/{each}": each for each in trees(predicate["contexts"].values())
        }
    return {f"capsule/{each}": each for each in predicate["erased" if kind == "tombstone" else "positions"]}


class Export:
    def __init__(self, data: bytes, trusted: set[bytes]) -> None:
        self.files, self.trusted = unpack(data), trusted
        self.unread = set(self.files)
        self.envelopes: list[str] = []
        self.is_signed = "payload" in load(self.read("export.json"))

    def read(self, name: str) -> bytes:
        check(name in self.files, f"{name} is missing")
        self.unread.discard(name)
        return self.files[name]

    def signed(self, name: str, kind: str, run: Any = None) -> tuple[str, Any]:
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
        check(
            key in self.trusted or kind in ("verdict", "export"),
            f"{name} is signed by a key that is not trusted",
        )
        version = predicate["schema"].removeprefix(f"tracebench/{kind}/")
        check(version in VERSIONS[kind], f"{name} is not a {kind}")
        check(statement["predicateType"] == f"urn:tracebench:{kind}:{version}", f"{name} is not a {kind}")
        named = [
            {"digest": {"sha256": digest}, "name": each}
            for each, digest in sorted(subjects(kind, predicate).items())
        ]
        check(statement["subject"] == named, f"{name} has other subjects")
        check(run is None or predicate["run"] == run, f"{name} is of another run")
        check(self.is_signed or version == "v1", f"{name} is only exported with a signed index")
        self.envelopes.append(name)
        return sha256(payload), predicate

    def blob(self, digest: str) -> bytes:
        data = self.read(f"blobs/sha256/{digest[:2]}/{digest}")
        check(sha256(data) == digest, f"blob {digest} is altered")
        return data

    def lines(self, folder: str, manifest: Any, excerpts: list[Any] | None) -> dict[int, bytes]:
        """A segment's ledger lines, by position."""
        if excerpts is None:
            lines = io.BytesIO(self.read(f"{folder}/ledger.log")).readlines()
            check(len(lines) == manifest["decisions"], f"{folder} has another count of decisions")
            check(root(lines).hex() == manifest["root"], f"the ledger of {folder} is altered")
            return dict(enumerate(lines))
        for each in excerpts:
            check(0 <= each["position"] < manifest["decisions"], "a position is outside the ledger")
            proof = [bytes.fromhex(step) for step in each["proof"]]
            check([step.hex() for step in proof] == each["proof"], "a proof is rewritten")
            found = proved_root(each["line"].encode(), each["position"], manifest["decisions"], proof)
            check(found.hex() == manifest["root"], f"a line of {folder} is altered")
        return {each["position"]: each["line"].encode() for each in excerpts}

    def entries(self, folder: str, manifest: Any, excerpts: list[Any] | None, erased: set[int]) -> None:
        payloads, contexts = io.BytesIO(self.read(f"{folder}/payloads.bin")), set()
        keys = io.BytesIO(self.read(f"{folder}/keys.bin") if manifest.get("key_holder") else b"")
        for position, line in self.lines(folder, manifest, excerpts).items():
            check(line[:9] == b"%08x " % zlib.crc32(line[9:-1]), f"line {position} of {folder} fails its CRC")
            decision, what = json.loads(line[9:]), f"entry {position} of {folder} is altered"
            contexts.add(decision["context"])
            size = 16 + decision["request"][1] + decision["output"][1] + decision.get("detail", 0)
            size += 32 * decision.get("subjects", 0)
            check(("cipher" in decision) == bool(manifest.get("key_holder")), what)
            if "cipher" in decision:
                stored, key = payloads.read(size + 16), keys.read(32)
                check(sha256(stored) == decision["cipher"] and len(key) == 32, what)
                if any(key):
                    entry = AESGCM(key).decrypt(bytes(12), stored, None)
                    check(position not in erased and sha256(entry) == decision["entry"], what)
            else:
                entry = payloads.read(size)
                check(
                    entry == bytes(size) if position in erased else sha256(entry) == decision["entry"], what
                )
        check(not payloads.read(1) and not keys.read(1), f"{folder} goes on past its last entry")
        for tree in trees(
            manifest["contexts"][name] for name in (contexts if excerpts else manifest["contexts"])
        ):
            for file in load(self.blob(tree))["files"].values():
                self.blob(file["sha256"])

    def below(self, folder: str) -> list[str]:
        return [name for name in self.files if name.startswith(folder) and not name.endswith(".tsr")]

    def run(self, run: Any, top: str, excerpts: Any) -> dict[str, Any]:
        """Check one run. Return the number and digest of each recording's last segment."""
        names = self.below(f"{top}verdicts/")
        verdicts = dict(self.signed(name, "verdict", run) for name in names)
        check(names == [f"{top}verdicts/{digest[:32]}.json" for digest in verdicts], "a verdict is misnamed")
        for verdict in verdicts.values():
            if bytes.fromhex(verdict["signer"]) in self.trusted:
                check(set(verdict["follows"]) <= set(verdicts), "an earlier verdict is gone")
        tombstones = [
            self.signed(name, "tombstone", run)[1]["erased"] for name in self.below(f"{top}tombstones/")
        ]
        heads: dict[str, Any] = {}
        ended = set()
        for name in sorted(each for each in self.below(f"{top}capsules/") if each.endswith("/capsule.json")):
            digest, manifest = self.signed(name, "capsule", run)
            recording, number = manifest["recording"], manifest["segment"]
            check(
                name == f"{top}{(folder := f'capsules/{recording}/{number:06}')}/capsule.json",
                f"{name} is misplaced",
            )
            before = heads.get(recording, {"segments": 0, "digest": None})
            follows = (before["segments"] + 1, before["digest"]) == (number, manifest["previous"])
            check(excerpts or (follows and recording not in ended), "the chain is broken")
            heads[recording] = {"segments": number, "digest": digest}
            ended |= {recording} if manifest["final"] else set()
            erased = {position for each in tombstones for position in each.get(digest, ())}
            self.entries(top + folder, manifest, excerpts and excerpts[folder], erased)
        check(heads, "there is no manifest")
        return heads

    def signed_index(self) -> None:
        index = self.signed("export.json", "export")[1]
        if index["voucher"]:
            holder = self.signed(index["voucher"], "capsule")[1]["key_holder"]
            check(holder == index["signer"], "the index is signed by another key than its manifest names")
        else:
            check(
                bytes.fromhex(index["signer"]) in self.trusted,
                "the index is signed by a key that is not trusted",
            )
        listed = {name: sha256(data) for name, data in self.files.items() if not UNLISTED.fullmatch(name)}
        check(listed == index["files"], "an entry was added, changed or taken out")
        for each in index["runs"]:
            self.run(each["run"], each["folder"] and each["folder"] + "/", each["excerpts"])

    def unsigned_index(self) -> None:
        index = load(self.read("export.json"))
        check(
            set(index) == INDEX_FIELDS and index["schema"] == "tracebench/export/v1", "export.json is unknown"
        )
        check(index["unsealed_sha256"] == sha256(canonical(index["unsealed"])), "export.json is altered")
        folders = [f"capsules/{name}/{head['segments']:06}" for name, head in index["recordings"].items()]
        excerpts = index["excerpt"] and {folders[0]: [index["excerpt"]]}
        check(self.run(index["run"], "", excerpts) == index["recordings"], "export.json names other capsules")
        print("Note: the index is unsigned, so a recording or a verdict may have been taken out")

    def verify(self, timestamp_root: str | None) -> None:
        self.signed_index() if self.is_signed else self.unsigned_index()
        for name in dict.fromkeys(self.envelopes):
            if (beside := name.removesuffix(".json") + ".tsr") in self.files:
                stamp = self.read(beside)
                check(hashlib.sha256(self.files[name]).digest() in stamp, f"{beside} is of something else")
                if timestamp_root:
                    print(f"{name} existed at {stamped_at(self.files[name], stamp, timestamp_root)}")
            elif timestamp_root:
                print(f"{name} has no timestamp")
        check(not self.unread, f"left over: {sorted(self.unread)}")


def stamped_at(envelope: bytes, stamp: bytes, timestamp_root: str) -> datetime:
    def openssl(*arguments: str) -> str:
        command = ["openssl", "ts", *arguments, "-in", reply.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    with tempfile.NamedTemporaryFile() as reply:
        Path(reply.name).write_bytes(stamp)
        [(day, year)] = re.findall(
            r"^Time stamp: (.{15})\S* (\d+) GMT", openssl("-reply", "-text"), re.MULTILINE
        )
        time = datetime.strptime(f"{day} {year}", "%b %d %H:%M:%S %Y").replace(tzinfo=UTC)
        openssl(
            "-verify",
            "-digest",
            sha256(envelope),
            "-CAfile",
            timestamp_root,
            "-attime",
            f"{time.timestamp():.0f}",
        )
    return time


def main(file: str, *others: str) -> int:
    timestamp_root = next(
        (each.partition("=")[2] for each in others if each.startswith("--timestamp-root=")), None
    )
    try:
        data, keys = (
            Path(file).read_bytes(),
            [Path(each).read_bytes() for each in others if not each.startswith("--")],
        )
        pems = [
            load_pem_public_key(b"-----BEGIN" + each) for key in keys for each in key.split(b"-----BEGIN")[1:]
        ]
        trusted = {pem.public_bytes(Encoding.Raw, PublicFormat.Raw) for pem in pems}
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    try:
        Export(data, trusted).verify(timestamp_root)
    except Exception as error:  # Whatever is malformed is not verified.
        print(f"Not verified: {error!r}")
        return 1
    print("Verified")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 1 else __doc__)
