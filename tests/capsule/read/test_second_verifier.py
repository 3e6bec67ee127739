"""examples/verify_capsule.py follows docs/format.md and shares no code with `verify`. The two must agree."""

import io
import json
import os
import random
import runpy
import tarfile
from base64 import b64decode
from pathlib import Path

import pytest
import typer
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import tracebench
from tests.support.cli import ROOT
from tests.support.recordings import bind_all, signed_again
from tracebench.capsule.crypto import keys
from tracebench.capsule.format.ledger import from_line, to_line
from tracebench.capsule.read import archive
from tracebench.cli.capsules import verify
from tracebench.store.blobs import digest_of
from tracebench.store.strict_json import canonical

SCRIPT = ROOT / "examples/verify_capsule.py"
second = runpy.run_path(str(SCRIPT))["main"]
STRANGER = Ed25519PrivateKey.from_private_bytes(bytes(32))
FLIPS = 40 if os.environ.get("EVERY_FAULT") else 2


def first(file, key):
    """The command without its parser, which would take most of the time."""
    try:
        verify(file, key=[Path(key)])
    except typer.Exit as end:
        return end.exit_code
    return 0


def members_of(file):
    with tarfile.open(file) as tar:
        return [(member.name, tar.extractfile(member).read()) for member in tar]


def packed(members):
    stream = io.BytesIO()
    for name, data in members:
        archive.write_entry(stream, name, io.BytesIO(data))
    archive.write_end(stream)
    return stream.getvalue()


def flipped(data, draw):
    at = draw.randrange(len(data))
    return data[:at] + bytes([data[at] ^ 1 << draw.randrange(8)]) + data[at + 1 :]


def statement_of(data):
    return b64decode(json.loads(data)["payload"])


@pytest.fixture
def exports(cli):
    """Of a run with two segments, an erasure, and two verdicts."""
    with tracebench.record(raise_errors=True) as rec:
        bind_all(rec)
        ids = rec.decisions(list("abcde"), list("ABCDE"), subjects=list("vwxyz"))
        rec.seal()
        rec.artifact("prompt", text="Another")
        rec.decision("f", "F")
    Path("unerased.bin").write_bytes(next(rec.capsule.path.rglob("000001/payloads.bin")).read_bytes())
    cli("erase", "--subject", "w")
    for _ in range(2):
        cli("replay", rec.capsule, "--attach")
    cli("keys", "export", "--output", "key.pem")
    for name, flags in {
        "whole": [],
        "excerpt": ["--decision", ids[2]],
        "erased": ["--decision", ids[1]],
    }.items():
        cli.json("export", rec.capsule, "--output", f"{name}.tar", *flags)


def tamperings(members, draw):
    """What was done, the file's bytes, and the exit code that is right."""
    data, own = packed(members), keys.signing_key()
    verdicts = {
        name: json.loads(statement_of(body)) for name, body in members if name.startswith("verdicts/")
    }
    last = max(verdicts, key=lambda name: len(verdicts[name]["predicate"]["follows"]))
    has_blank = any(bytes(18) in body for name, body in members if name.endswith("payloads.bin"))

    yield "nothing", data, 0
    yield "reordered", packed(draw.sample(members, len(members))), 0
    yield "lengthened", data + bytes(512), 1
    for name in ("extra", "blobs/sha256/e3/" + digest_of(b""), "tombstones/x.json", "verdicts/x.json"):
        yield f"added {name}", packed([*members, (name, b"")]), 1
    for _ in range(3 * FLIPS):
        yield "flipped", flipped(data, draw), 1
        yield "cut", data[: draw.randrange(len(data))], 1
    for at, (name, body) in enumerate(members):

        def with_(*new, at=at):
            return packed([*members[:at], *new, *members[at + 1 :]])

        # Nothing names the last verdict, nor a tombstone whose blanks are not in the file.
        is_unnamed = name == last or (name.startswith("tombstones/") and not has_blank)
        yield f"removed {name}", with_(), int(not is_unnamed)
        yield f"repeated {name}", with_((name, body), (name, body)), 1
        yield f"cut {name}", with_((name, body[:-1])), 1
        yield f"lengthened {name}", with_((name, body + b"\n")), 1
        yield f"renamed {name}", with_((name + "x", body)), int(not name.startswith("tombstones/"))
        for _ in range(FLIPS):
            yield f"flipped {name}", with_((name, flipped(body, draw))), 1
        if name.endswith("payloads.bin"):
            yield f"blanked {name}", with_((name, bytes(len(body)))), int(any(body))
        if name.endswith(".json") and "/" in name:
            yield f"a stranger signed {name}", with_((name, signed_again(body, STRANGER))), 1
        if name.startswith("tombstones/"):
            for field, lie in {
                "run": lambda said: said["predicate"]["run"].update(id="other"),
                "subject": lambda said: said.update(subject=[]),
                "type": lambda said: said.update(predicateType="urn:tracebench:verdict:v1"),
            }.items():
                yield f"another {field} in {name}", with_((name, signed_again(body, own, lie))), 1
        if name == last:
            theirs = signed_again(body, STRANGER, lambda said: said["predicate"].update(follows=["0" * 64]))
            key = f"verdicts/{digest_of(statement_of(theirs))[:32]}.json"
            yield "a stranger's verdict added", packed([*members, (key, theirs)]), 0


def codes(data):
    Path("tried.tar").write_bytes(data)
    return first("tried.tar", "key.pem"), second("tried.tar", "key.pem")


def test_both_verifiers_give_the_right_answer_on_every_tampering(exports):
    wrong, tried = [], 0
    for name in ("whole", "excerpt", "erased"):
        for what, data, right in tamperings(members_of(f"{name}.tar"), random.Random(name)):
            tried += 1
            if (found := codes(data)) != (right, right):
                wrong.append((name, what, found))
    print(f"{tried} files")
    assert not wrong


def test_both_verifiers_refuse_a_story_that_does_not_hold_together(exports):
    files = dict(members_of("whole.tar"))
    index = json.loads(files["export.json"])
    [recording] = index["recordings"]
    one, two = (f"capsules/{recording}/00000{number}" for number in (1, 2))

    def digest(envelope):
        return digest_of(statement_of(envelope))

    def retold(first_says, second_says):
        """The owner signs both segments again, and links them as they should be."""
        told, head = {}, {}
        for folder, says in ((one, first_says), (two, second_says)):
            name = f"{folder}/capsule.json"
            fields = {"previous": head.get("digest"), **says}
            told[name] = signed_again(
                files[name], keys.signing_key(), lambda said, new=fields: said["predicate"].update(new)
            )
            head = {"segments": 2, "digest": digest(told[name])}
        told["export.json"] = canonical({**index, "recordings": {recording: head}})
        return {**told, **unerased}

    unerased = {f"{one}/payloads.bin": Path("unerased.bin").read_bytes()}
    earlier = {recording: {"segments": 1, "digest": digest(files[f"{one}/capsule.json"])}}
    assert codes(packed({**files, **retold({"notes": ["again"]}, {})}.items())) == (0, 0)
    stories = {
        "a tombstone with no blank": unerased,
        "a head that is not the last": {"export.json": canonical({**index, "recordings": earlier})},
        "another run": {"export.json": canonical({**index, "run": {**index["run"], "id": "other"}})},
        "an unknown field": {"export.json": canonical({**index, "more": 1})},
        "a segment before the first": retold({"previous": "0" * 64}, {}),
        "a segment after the final one": retold({"final": True}, {}),
        "a broken link": retold({"notes": ["again"]}, {"previous": "0" * 64}),
        "another recording": retold({"recording": "0" * 16}, {}),
        "another number": retold({"notes": ["again"]}, {"segment": 3}),
    }
    found = {what: codes(packed({**files, **changed}.items())) for what, changed in stories.items()}
    assert found == dict.fromkeys(stories, (1, 1))
    assert codes(packed([("export.json", canonical({**index, "recordings": {}}))])) == (1, 1)


def test_both_verifiers_refuse_an_excerpt_that_its_proof_does_not_reach(exports, cli):
    files = dict(members_of("excerpt.tar"))
    index = json.loads(files["export.json"])
    proof, record = index["excerpt"]["proof"], from_line(index["excerpt"]["line"].encode())
    record.seed = "8"
    for change in (
        {"line": to_line(record).decode()},
        {"position": 3},
        {"position": 5},
        {"proof": proof[::-1]},
        {"proof": proof[1:]},
        {"proof": [*proof, proof[0]]},
    ):
        changed = canonical({**index, "excerpt": {**index["excerpt"], **change}})
        assert codes(packed({**files, "export.json": changed}.items())) == (1, 1), change
    assert "no final segment" not in cli("verify", "excerpt.tar").out


@pytest.mark.parametrize(
    ("sample", "key"),
    [
        ("frozen/export-v1", "frozen/key-v1"),
        ("frozen/excerpt-v1", "frozen/key-v1"),
        ("frozen/sklearn-v1", "frozen/sklearn-key-v1"),
        ("frozen/torch-v1", "frozen/torch-key-v1"),
        ("draft/autolog-v2", "draft/autolog-key-v2"),
    ],
)
def test_both_verifiers_take_a_stored_sample_only_with_its_key(cli, sample, key):
    file, key = (str(ROOT / "tests" / name) for name in (f"{sample}.tar", f"{key}.pem"))
    Path("other.pem").write_text(keys.public_pem(STRANGER.public_key()))
    for arguments, right in (
        ((file, key), 0),
        ((file, "other.pem"), 1),
        ((file, "no.pem"), 2),
        (("no.tar", key), 2),
    ):
        assert cli("verify", arguments[0], "--key", arguments[1]).code == second(*arguments) == right


def test_the_second_verifier_does_not_import_the_first():
    assert "import tracebench" not in (source := SCRIPT.read_text()) and "from tracebench" not in source
