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
from tracebench.capsule.read.export_index import is_listed
from tracebench.cli.capsules import verify
from tracebench.store.blobs import digest_of
from tracebench.store.strict_json import canonical

SCRIPT = ROOT / "examples/verify_capsule.py"
second = runpy.run_path(str(SCRIPT))["main"]
STRANGER = Ed25519PrivateKey.from_private_bytes(bytes(32))
FLIPS = 40 if os.environ.get("EVERY_FAULT") else 2


def first(file, key, root):
    """The command without its parser, which would take most of the time."""
    try:
        verify(file, key=[Path(key)], timestamp_root=root)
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
    """Of a run with two segments, an erasure, and two verdicts; and of one person in it and in an encrypted run."""
    with tracebench.record(raise_errors=True) as rec:
        bind_all(rec)
        ids = rec.decisions(list("abcde"), list("ABCDE"), subjects=list("vwxyz"))
        rec.seal()
        rec.artifact("prompt", text="Another")
        rec.decision("f", "F")
    Path("unerased.bin").write_bytes(next(rec.capsule.path.rglob("000001/payloads.bin")).read_bytes())
    os.environ["TRACEBENCH_KEY_STORE"] = os.path.abspath("keys")
    with tracebench.record(raise_errors=True) as encrypted:
        encrypted.decisions(list("ghij"), list("GHIJ"), subjects=list("vwxv"))
    cli("erase", "--subject", "w")
    cli.json("export", encrypted.capsule, "--output", "encrypted.tar")
    for _ in range(2):
        cli("replay", rec.capsule, "--attach")
    cli("keys", "export", "--output", "key.pem")
    for name, flags in {
        "whole": [],
        "excerpt": ["--decision", ids[2]],
        "erased": ["--decision", ids[1]],
    }.items():
        cli.json("export", rec.capsule, "--output", f"{name}.tar", *flags)
    cli.json("export", "--subject", "v", "--output", "person.tar")
    del os.environ["TRACEBENCH_KEY_STORE"]


def reindexed(files, key=None, change=lambda index: None):
    """The file's bytes, after someone has signed its index again to match what it now holds."""

    def update(statement):
        index = statement["predicate"]
        index.update(
            files={name: digest_of(data) for name, data in files.items() if is_listed(name)}, voucher=None
        )
        change(index)
        statement["subject"][0]["digest"]["sha256"] = digest_of(canonical(index["files"]))

    return packed(
        {
            **files,
            "export.json": signed_again(files["export.json"], key or keys.signing_key(), update),
        }.items()
    )


def tamperings(members, draw):
    """What was done, the file's bytes, and the exit code that is right."""
    data, own, files = packed(members), keys.signing_key(), dict(members)
    yield "nothing", data, 0
    yield "reordered", packed(draw.sample(members, len(members))), 0
    yield "lengthened", data + bytes(512), 1
    yield "indexed again by its owner", reindexed(files), 0
    yield "indexed again by a stranger", reindexed(files, STRANGER), 1
    voucher = next(name for name in reversed(files) if name.endswith("capsule.json"))
    yield "vouched for falsely", reindexed(files, STRANGER, lambda index: index.update(voucher=voucher)), 1
    for name in (
        "extra",
        "blobs/sha256/e3/" + digest_of(b""),
        "tombstones/x.json",
        "verdicts/x.json",
        "x.tsr",
    ):
        yield f"added {name}", packed([*members, (name, b"")]), 1
        yield f"added and indexed {name}", reindexed({**files, name: b""}), 1
    for _ in range(3 * FLIPS):
        yield "flipped", flipped(data, draw), 1
        yield "cut", data[: draw.randrange(len(data))], 1
    for at, (name, body) in enumerate(members):

        def with_(*new, at=at):
            return packed([*members[:at], *new, *members[at + 1 :]])

        yield f"removed {name}", with_(), 1
        yield f"repeated {name}", with_((name, body), (name, body)), 1
        yield f"cut {name}", with_((name, body[:-1])), 1
        yield f"lengthened {name}", with_((name, body + b"\n")), 1
        yield f"renamed {name}", with_((name + "x", body)), 1
        for _ in range(FLIPS):
            yield f"flipped {name}", with_((name, flipped(body, draw))), 1
        if name.endswith(".bin"):
            yield f"blanked {name}", with_((name, bytes(len(body)))), int(any(body))
        if name.endswith("keys.bin"):
            yield f"other keys in {name}", reindexed({**files, name: os.urandom(len(body))}), 1
        if name.endswith(".json") and "/" in name:
            yield f"a stranger signed {name}", reindexed({**files, name: signed_again(body, STRANGER)}), 1
        if "tombstones/" in name:
            for field, lie in {
                "run": lambda said: said["predicate"]["run"].update(id="other"),
                "subject": lambda said: said.update(subject=[]),
                "type": lambda said: said.update(predicateType="urn:tracebench:verdict:v1"),
            }.items():
                yield (
                    f"another {field} in {name}",
                    reindexed({**files, name: signed_again(body, own, lie)}),
                    1,
                )
        if name.startswith("verdicts/"):
            theirs = signed_again(body, STRANGER, lambda said: said["predicate"].update(follows=["0" * 64]))
            key = f"verdicts/{digest_of(statement_of(theirs))[:32]}.json"
            yield "a stranger's verdict exported", reindexed({**files, key: theirs}), 0


def codes(data, key="key.pem", root=None):
    Path("tried.tar").write_bytes(data)
    return first("tried.tar", key, root), second(
        "tried.tar", str(key), *[f"--timestamp-root={root}"] * bool(root)
    )


@pytest.mark.parametrize("name", ["whole", "excerpt", "erased", "encrypted", "person"])
def test_both_verifiers_give_the_right_answer_on_every_tampering(exports, name):
    tried = tamperings(members_of(f"{name}.tar"), random.Random(name))
    assert not [(what, found) for what, data, right in tried if (found := codes(data)) != (right, right)]


@pytest.mark.parametrize("name", ["export-v1.tar", "excerpt-v1.tar"])
def test_both_verifiers_see_any_flipped_byte_in_a_released_file(name):
    members, draw, key = (
        members_of(ROOT / "tests/frozen" / name),
        random.Random(name),
        ROOT / "tests/frozen/key-v1.pem",
    )
    for at, (entry, body) in [*enumerate(members)] * FLIPS:
        assert codes(packed([*members[:at], (entry, flipped(body, draw)), *members[at + 1 :]]), key) == (
            1,
            1,
        ), entry


def test_a_signed_index_cannot_be_swapped_for_an_unsigned_one(exports, cli):
    files = {name: data for name, data in members_of("whole.tar") if not name.startswith("verdicts/")}
    statement = statement_of(next(data for name, data in files.items() if name.endswith("2/capsule.json")))
    said = json.loads(statement)["predicate"]
    index = {"schema": "tracebench/export/v1", "run": said["run"], "excerpt": None, "unsealed": []}
    index |= {"unsealed_sha256": digest_of(b"[]")}
    index |= {"recordings": {said["recording"]: {"segments": 2, "digest": digest_of(statement)}}}
    assert codes(packed({**files, "export.json": canonical(index)}.items())) == (1, 1)
    assert "its index is not signed" in cli("verify", "tried.tar").out
    released = cli.json(
        "verify", ROOT / "tests/frozen/export-v1.tar", "--key", ROOT / "tests/frozen/key-v1.pem"
    )
    assert released["index_signed"] is False and "index is unsigned" in str(released["notes"])


def test_both_verifiers_check_timestamps(authority, exports):
    files = dict(members_of("person.tar"))
    one, two, *_ = (name for name in files if name.endswith(".tsr"))
    assert codes(packed(files.items()), root=authority.root) == (0, 0)
    assert codes(packed(each for each in files.items() if each[0] != one), root=authority.root) == (1, 1)
    for changed in (files[two], files[one][:-9] + bytes(9)):
        assert codes(reindexed({**files, one: changed}), root=authority.root) == (1, 1)


def test_both_verifiers_refuse_a_story_that_does_not_hold_together(exports):
    files = dict(members_of("whole.tar"))
    [recording] = {name.split("/")[1] for name in files if name.startswith("capsules/")}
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
        return {**told, **unerased}

    unerased = {f"{one}/payloads.bin": Path("unerased.bin").read_bytes()}
    assert codes(reindexed({**files, **retold({"notes": ["again"]}, {})})) == (0, 0)
    stories = {
        "a tombstone with no blank": unerased,
        "a segment before the first": retold({"previous": "0" * 64}, {}),
        "a segment after the final one": retold({"final": True}, {}),
        "a broken link": retold({"notes": ["again"]}, {"previous": "0" * 64}),
        "another recording": retold({"recording": "0" * 16}, {}),
        "another number": retold({"notes": ["again"]}, {"segment": 3}),
    }
    found = {what: codes(reindexed({**files, **changed})) for what, changed in stories.items()}
    assert found == dict.fromkeys(stories, (1, 1))
    assert codes(reindexed({"export.json": files["export.json"]})) == (1, 1)
    assert codes(reindexed(files, change=lambda index: index["runs"][0]["run"].update(id="other"))) == (1, 1)


def test_both_verifiers_refuse_an_excerpt_that_its_proof_does_not_reach(exports, cli):
    files = dict(members_of("excerpt.tar"))

    def excerpt_in(index):
        return next(iter(index["runs"][0]["excerpts"].values()))[0]

    excerpt = excerpt_in(json.loads(statement_of(files["export.json"]))["predicate"])
    proof, record = excerpt["proof"], from_line(excerpt["line"].encode())
    record.seed = "8"
    for change in (
        {"line": to_line(record).decode()},
        {"position": 3},
        {"position": 5},
        {"proof": proof[::-1]},
        {"proof": proof[1:]},
        {"proof": [*proof, proof[0]]},
    ):
        changed = reindexed(files, change=lambda index, change=change: excerpt_in(index).update(change))
        assert codes(changed) == (1, 1), change
    verified = cli("verify", "excerpt.tar")
    assert verified.code == 0 and "no final segment" not in verified.out


@pytest.mark.parametrize(
    ("sample", "key"),
    [
        ("frozen/export-v1", "frozen/key-v1"),
        ("frozen/excerpt-v1", "frozen/key-v1"),
        ("frozen/sklearn-v1", "frozen/sklearn-key-v1"),
        ("frozen/torch-v1", "frozen/torch-key-v1"),
        ("frozen/autolog-v2", "frozen/autolog-key-v2"),
        ("frozen/person-v2", "frozen/person-key-v2"),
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
