import base64
import gzip
import io
import json
import os
import random
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import zstandard
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key

import tracebench
from tests.support.cli import ROOT, in_new_process, shares, snapshot, states
from tests.support.recordings import bind_all, flip, home, recorded
from tracebench.capsule.crypto import envelope, keys
from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.format.ledger import from_line, to_line
from tracebench.capsule.read import entries
from tracebench.capsule.read.contents import read_contents
from tracebench.capsule.read.location import store_location
from tracebench.capsule.read.targets import open_target
from tracebench.capsule.read.verifier import verify
from tracebench.capsule.write.journal import JournalWriter
from tracebench.store.folder import FolderObjects
from tracebench.trackers.interface import AccessOptions


def failure(cli, *arguments):
    result = cli.json("verify", *arguments, code=1)
    assert result["verdict"] != "verified"
    return " ".join(problem["message"] for problem in result["problems"])


def test_a_flipped_byte_in_any_file_is_found_and_placed(cli):
    capsule, _ = recorded()
    cli("erase", "--subject", "person-0")
    evidence = [
        *home().glob("store/blobs/*/*/*"),
        *capsule.path.glob("capsules/*/*/*"),
        *capsule.path.glob("tombstones/*"),
    ]
    assert len(evidence) == 12
    for path in evidence:
        size = path.stat().st_size
        for at in {0, size - 1, *random.Random(0).sample(range(size), min(size, 12))}:
            flip(path, at)
            assert str(path) in failure(cli, capsule), (path, at)
            flip(path, at)
    assert cli("verify", capsule).code == 0


@pytest.mark.parametrize("one", [False, True])
@pytest.mark.slow
def test_a_flipped_byte_anywhere_in_an_exported_file_is_found(cli, one):
    capsule, ids = recorded()
    cli.json("export", capsule, "--output", "out.tar", *(["--decision", ids[1]] if one else []))
    file, size = Path("out.tar"), Path("out.tar").stat().st_size
    assert cli.json("verify", file)["decisions"] == (1 if one else 3)
    assert (b"question-0" in file.read_bytes()) != one
    for at in {*range(0, 1400, 7), *range(0, size, 89), size - 1}:
        flip(file, at)
        assert "out.tar" in failure(cli, file), at
        flip(file, at)


def edited(lines):
    record = from_line(lines[1])
    record.seed = "8"
    return [lines[0], to_line(record), lines[2]]


@pytest.mark.parametrize(
    ("tamper", "phrase"),
    [
        (lambda lines: [lines[0], lines[1].replace(b'"7"', b'"8"'), lines[2]], "record 2 "),
        (lambda lines: [lines[0], lines[2]], "record 2 "),
        (lambda lines: [lines[0], lines[2], lines[1]], "record 2 "),
        (lambda lines: lines[:2], "record 3 "),
        (lambda lines: [*lines, lines[0]], "goes on past"),
        (edited, "records 1 to 3 was edited"),
    ],
)
def test_a_tampered_ledger_is_found_with_its_position(cli, tamper, phrase):
    capsule, _ = recorded()
    ledger = next(capsule.path.rglob("ledger.log"))
    ledger.write_bytes(b"".join(tamper(ledger.read_bytes().splitlines(keepends=True))))
    assert phrase in failure(cli, capsule)
    assert states(cli.audit(capsule, "--require", "30", code=1))["request_input"] == "lost"
    with pytest.raises(tracebench.TraceBenchError):
        list(tracebench.read_decisions(capsule))


def test_a_cut_tail_is_found_against_the_label_or_a_checkpoint(cli):
    with tracebench.record() as rec:
        bind_all(rec)
        rec.decisions(["a"], ["b"], seed=1)
        rec.seal()
        [label] = rec.capsule.path.glob("labels/*")
        earlier = label.read_text()
        rec.decisions(["c"], ["d"], seed=1)
    shutil.rmtree(next(rec.capsule.path.rglob("000002")))
    assert "000002/capsule.json: it is gone" in failure(cli, rec.capsule)
    label.write_text(earlier)
    assert not cli.json("verify", rec.capsule)["complete"]
    assert "checkpoint" in failure(cli, rec.capsule, "--checkpoint", rec.capsule.digest)
    audit = cli.audit(rec.capsule)
    assert (audit["decisions"], len(audit["uncounted"]), shares(audit)) == (1, 1, [0] * 3)


def test_what_is_not_covered_verifies_but_is_said_and_is_not_complete(cli, monkeypatch):
    def said(capsule):
        result = cli.json("verify", capsule)
        return result["complete"], result["dropped"], " ".join(result["notes"])

    assert said(recorded()[0]) == (True, 0, "")
    with tracebench.record() as rec:
        rec.decision("a", "b")
        rec.seal()
        run = rec.capsule.path
        assert said(run)[:2] == (False, 0) and "no final segment" in said(run)[2]
        with monkeypatch.context() as patch:
            patch.setattr(JournalWriter, "append", lambda *_: os.write(-1, b""))
            assert rec.decision("c", "d") is None
    assert said(run)[:2] == (False, 1) and "dropped 1 decision" in said(run)[2]
    assert "no final segment" not in said(run)[2]


def test_an_altered_payload_is_told_from_a_blanked_one(cli):
    capsule, _ = recorded(1)
    file = next(capsule.path.rglob("payloads.bin"))
    for data, phrase in ((b"x\0", "has SHA-256"), (b"\0\0", "is gone, with no trusted tombstone")):
        file.write_bytes(data)
        assert phrase in failure(cli, capsule)


def test_a_location_reads_only_its_own_recordings_where_runs_share_an_id(cli):
    capsule, _ = recorded()
    cli("erase", "--subject", "person-0")
    location = open_target(str(capsule.path), AccessOptions(None)).location
    [own] = location.claims
    for only, count in ((None, 1), ({own}, 1), ({"0" * 16}, 0)):
        contents = read_contents(replace(location, only=only), keys.load_trust())
        assert len(contents.segments) == len(contents.tombstones) == count


def test_a_run_that_lacks_what_the_local_store_has_is_not_verified(cli):
    def problems():
        locations = [
            store_location(FolderObjects(store), run) for store in (Path("tracker"), home() / "store")
        ]
        return " ".join(
            each.message for each in verify(locations[:1], keys.load_trust(), (), locations[1:]).problems
        )

    with tracebench.record() as rec:
        rec.decision("a", "b", subject="x")
        rec.seal()
        run = RunName(tracker="local", id=rec.capsule.run_id)
        shutil.copytree(home() / "store", "tracker")
        assert not problems()
    assert "is in the local store but not on the run" in problems()
    shutil.copytree(home() / "store", "tracker", dirs_exist_ok=True)
    cli("erase", "--subject", "x")
    assert "an erasure has not reached the tracker" in problems()


def test_a_loose_ledger_is_read_with_a_warning_and_never_verified(cli):
    capsule, _ = recorded()
    ledger = shutil.copy(next(capsule.path.rglob("ledger.log")), ".")
    shown = cli.json("show", ledger, code=1)
    assert shown["matches"] == 3 and "removals" in shown["problems"][0]["message"]
    assert "alone" in failure(cli, ledger)


def test_each_fault_of_a_signature_has_its_own_message(cli):
    capsule, _ = recorded()
    file = next(capsule.path.rglob("capsule.json"))
    original = json.loads(file.read_text())
    other = Ed25519PrivateKey.generate()
    signature = other.sign(envelope._to_sign(base64.b64decode(original["payload"])))
    forged = {"keyid": keys.key_id(other.public_key()), "sig": base64.b64encode(signature).decode()}
    own = original["signatures"][0]
    for signatures, phrase in (
        ([], "not signed"),
        ([forged], "another key"),
        ([{**forged, "keyid": own["keyid"]}], "not match"),
    ):
        file.write_text(json.dumps({**original, "signatures": signatures}, separators=(",", ":")))
        assert phrase in failure(cli, capsule)
        assert shares(cli.audit(capsule), "reconstructable_pct") == [0] * 3


def test_keys_are_trusted_rotated_and_revoked(cli, tmp_path):
    capsule, _ = recorded()
    cli("keys", "export", "--output", "old.pem")
    [old] = cli.json("keys", "list")["keys"]
    assert (home() / "keys/v1/signing.pem").stat().st_mode & 0o077 == 0
    assert cli("keys", "rotate").out.strip() != old["id"]
    assert cli("verify", capsule).code == 0

    os.environ["TRACEBENCH_HOME"] = str(tmp_path / "auditor")
    assert "you have not trusted" in failure(cli, capsule)
    audit = cli.audit(capsule, "--require", "30", code=1)
    assert states(audit)["model"] == "stored" and "not trusted" in audit["gate"]["reasons"][0]
    assert not home().exists()
    assert cli("verify", capsule, "--key", "old.pem").code == 0
    cli("keys", "trust", "old.pem")
    assert shares(cli.audit(capsule, "--require", "30", "--strict")) == [100] * 3
    cli("keys", "revoke", old["id"][:8])
    assert "is revoked" in failure(cli, capsule, "--key", "old.pem")


def test_a_pod_takes_its_keys_from_the_environment(cli, tmp_path):
    public = cli("keys", "export").out
    os.environ["TRACEBENCH_SIGNING_KEY"] = (home() / "keys/v1/signing.pem").read_text()
    os.environ["TRACEBENCH_HOME"] = str(tmp_path / "pod")
    capsule, _ = recorded()
    assert not (home() / "keys").exists()
    os.environ["TRACEBENCH_SIGNING_KEY"] = "hunter2"
    refusal = cli("verify", capsule)
    assert refusal.code == 2 and "hunter2" not in refusal.err
    del os.environ["TRACEBENCH_SIGNING_KEY"]
    os.environ["TRACEBENCH_TRUSTED_KEYS"] = public
    os.environ["TRACEBENCH_REVOKED_KEYS"] = cli.json("verify", capsule)["recordings"][0]["key"]
    assert "is revoked" in failure(cli, capsule)


def test_the_envelope_verifies_under_an_independent_library(cli):
    from securesystemslib.dsse import Envelope
    from securesystemslib.exceptions import VerificationError
    from securesystemslib.signer import SSlibKey

    capsule, _ = recorded()
    signed = Envelope.from_dict(json.loads(next(capsule.path.rglob("capsule.json")).read_text()))
    [name] = signed.signatures
    key = SSlibKey.from_crypto(load_pem_public_key(cli("keys", "export").out.encode()), keyid=name)
    assert list(signed.verify([key], 1)) == [name]
    assert json.loads(signed.payload)["_type"] == "https://in-toto.io/Statement/v1"
    signed.payload += b" "
    with pytest.raises(VerificationError):
        signed.verify([key], 1)


def with_entry(name, kind=tarfile.REGTYPE, size=0):
    def change(data):
        info = tarfile.TarInfo(name)
        info.type, info.size = kind, size
        return data[:-1024] + info.tobuf(tarfile.GNU_FORMAT) + data[-1024:]

    return change


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (with_entry("../outside"), "unsafe"),
        (with_entry("/absolute"), "unsafe"),
        (with_entry("export.json"), "repeated"),
        (with_entry("link", tarfile.SYMTYPE), "not a plain file"),
        (with_entry("huge", size=1 << 50), "cut short"),
        (with_entry("extra"), "nothing that is signed accounts for it"),
        (lambda data: gzip.compress(bytes(50 << 20), 1), "compressed"),
        (
            lambda _: (ROOT / "tests/frozen/export-v1.tar").read_bytes().replace(b"export/v1", b"export/v3"),
            "needs a newer TraceBench",
        ),
        (lambda data: b"", "not a capsule file"),
    ],
)
def test_a_hostile_file_is_refused_and_writes_nothing(cli, tmp_path, change, phrase):
    cli.json("export", recorded()[0], "--output", "out.tar")
    Path("out.tar").write_bytes(change(Path("out.tar").read_bytes()))
    before = snapshot(tmp_path)
    assert phrase in failure(cli, "out.tar")
    assert snapshot(tmp_path) == before


def test_damaged_evidence_is_not_exported(cli):
    capsule, _ = recorded()
    flip(next(capsule.path.rglob("payloads.bin")))
    for name in ("out.tar", "out.parquet"):
        cli("export", capsule, "--output", name).refused(1, "payloads.bin")
    assert os.listdir() == ["model"]


def test_one_decision_of_many_is_proved_from_one_chunk(cli, monkeypatch):
    capsule, ids = recorded(2500)
    read, real = set(), entries._chunk
    monkeypatch.setattr(entries, "_chunk", lambda *arguments: read.add(arguments[-1]) or real(*arguments))
    cli.json("export", capsule, "--decision", ids[2400], "--output", "one.tar")
    [dossier] = cli.json("show", "one.tar")["decisions"]
    assert (read, dossier["request"]["value"], dossier["proof"]["position"]) == ({2}, "question-2400", 2400)


def test_decisions_export_as_tables(cli):
    import pandas as pd

    capsule, ids = recorded()
    for name in ("out.parquet", "out.jsonl.zst"):
        cli.json("export", capsule, "--output", name)
    with zstandard.open("out.jsonl.zst") as stream:
        rows = [json.loads(line) for line in io.TextIOWrapper(stream)]
    frame = pd.read_parquet("out.parquet")
    assert [row["id"] for row in rows] == list(frame["id"]) == ids
    assert rows[2]["output"] == json.loads(frame["output"][2]) == "answer-2"


def test_show_finds_by_subject_or_date_and_keeps_text_as_text(cli):
    with tracebench.record() as rec:
        rec.decision("\x1b[2J\u202e[red]", "b", subject=81)
        rec.decision("other", "b", subject=82)
    printed = cli("show", rec.capsule, "--subject", "81").out
    assert "[red]" in printed and not {"\x1b", "\u202e"} & set(printed) and "other" not in printed
    today = cli.json("show", rec.capsule)["decisions"][0]["time"][:10]
    assert cli.json("show", rec.capsule, "--date", today)["matches"] == 2
    cli("show", rec.capsule, "--date", "2001-01-01").refused(2, "no sealed decision")


@pytest.mark.slow
def test_a_file_verifies_with_only_the_base_install(tmp_path):
    for name in ("mlflow", "numpy", "pandas", "pyarrow", "torch", "obstore", "transformers"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not installed')")
    frozen = ROOT / "tests/frozen"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    for command in ("verify", "show"):
        result = in_new_process(
            command, frozen / "export-v1.tar", "--key", frozen / "key-v1.pem", env=environment
        )
        assert result.code == 0 and "Verified" in result.out
