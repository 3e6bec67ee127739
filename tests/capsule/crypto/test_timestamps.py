import os
import subprocess
import time
from datetime import timedelta
from pathlib import Path

import pytest
from asn1crypto import tsp
from hypothesis import given
from hypothesis import strategies as st

from tests.support.authority import Authority
from tests.support.recordings import flip, recorded
from tracebench.capsule.crypto import keys, timestamps
from tracebench.errors import Damaged


def own_key():
    return keys.key_id(keys.signing_key().public_key())


def test_segments_verdicts_and_tombstones_are_stamped_and_openssl_alone_agrees(cli, authority):
    capsule, _ = recorded()
    cli("replay", capsule, "--attach"), cli.json("erase", "--subject", "person-1")
    cli.json("export", capsule, "--output", "run.tar")
    subprocess.run(["tar", "xf", "run.tar"], check=True)
    envelopes = sorted(Path().rglob("*.json"))
    assert [each.parts[0] for each in envelopes] == ["capsules", "export.json", "tombstones", "verdicts"]
    for each in envelopes:
        command = [
            "openssl",
            "ts",
            "-verify",
            "-data",
            each,
            "-in",
            each.with_suffix(".tsr"),
            "-CAfile",
            authority.root,
        ]
        assert subprocess.run(command, capture_output=True, text=True).stdout == "Verification: OK\n"
    result = cli.json("verify", "run.tar", "--timestamp-root", authority.root)
    assert result["timestamped"] and result["recordings"][0]["stamped_at"]
    shown = cli("show", "run.tar", "--subject", "person-0", "--timestamp-root", authority.root)
    assert "by a timestamp authority that you trust" in shown.out


def test_a_stamp_counts_only_under_its_own_root_and_for_its_own_envelope(cli, authority, tmp_path):
    (first, _), (second, _) = recorded(), recorded()
    unchecked = cli.json("verify", first)
    assert not unchecked["timestamped"] and "not checked" in str(unchecked["notes"])
    (other := Authority(tmp_path / "other")).close()
    assert not cli.json("verify", first, "--timestamp-root", other.root, code=1)["timestamped"]
    [stamp], [theirs] = first.path.rglob("*.tsr"), second.path.rglob("*.tsr")
    stamp.write_bytes(theirs.read_bytes()), flip(theirs, -9)
    assert "timestamp of another record" in cli("verify", first).out
    assert not cli.json("verify", second, "--timestamp-root", authority.root, code=1)["timestamped"]
    cli("verify", first, "--timestamp-root", authority.folder / "tsa.cnf").refused(2, "holds no certificate")


@pytest.mark.parametrize("trouble", ["down", "hanging", "nonsense"])
def test_an_authority_in_trouble_costs_no_decision_and_seal_stamps_later(cli, authority, caplog, trouble):
    authority.is_up, authority.change = trouble == "nonsense", lambda reply: reply[:99]
    if trouble == "hanging":
        authority.is_answering.clear()
    capsule, _ = recorded()
    assert "could not get a timestamp" in caplog.text
    result = cli.json("verify", capsule, "--timestamp-root", authority.root)
    assert (result["decisions"], result["timestamped"]) == (3, False)
    authority.is_answering.set()
    assert cli("seal", capsule).code == 3 and cli("erase", "--subject", "person-1").code == 0
    authority.is_up, authority.change = True, lambda reply: reply
    assert [cli.json("seal", capsule)["stamped"] for _ in range(2)] == [2, 0]
    assert cli.json("verify", capsule, "--timestamp-root", authority.root)["timestamped"]


def test_what_was_stamped_before_a_revocation_stays_trusted(cli, authority):
    root, (stamped, _) = ("--timestamp-root", authority.root), recorded()
    authority.is_up = False
    (unstamped, _), revoked = recorded(), own_key()
    cli("keys", "revoke", revoked), cli("keys", "rotate")
    authority.is_up = True
    assert cli.json("seal", unstamped, code=0)["stamped"] == 1
    assert cli.json("verify", stamped, *root)["verdict"] == "verified"
    assert cli.json("verify", unstamped, *root, code=1)["verdict"] == "untrusted"
    assert "give --timestamp-root" in cli("verify", stamped).out
    os.environ["TRACEBENCH_TIMESTAMP_ROOT"] = str(authority.root)
    assert cli.audit(stamped, "--require", "365")["gate"]["passed"]
    for spelling in (revoked, f"{revoked}@2020-01-01"):
        os.environ["TRACEBENCH_REVOKED_KEYS"] = spelling
        assert cli("verify", stamped).code == 1
    del os.environ["TRACEBENCH_REVOKED_KEYS"]
    cli("keys", "revoke", revoked, "--since", "2020-01-01"), cli("keys", "revoke", revoked)
    assert cli("verify", stamped).code == 1


@pytest.mark.slow
def test_a_stamp_outlives_its_authoritys_certificate(tmp_path):
    brief = Authority(tmp_path / "brief", lasts=timedelta(seconds=4))
    reply = timestamps.request_stamp(brief.url, b"envelope")
    brief.close(), time.sleep(4.5)
    assert timestamps.open_stamp(reply, b"envelope", timestamps.read_roots(brief.root), "here").is_checked


def test_certificates_may_come_in_any_order_and_no_changed_byte_changes_the_time(authority):
    reply, roots = timestamps.request_stamp(authority.url, b"envelope"), timestamps.read_roots(authority.root)
    one, two = (
        each.dump() for each in tsp.TimeStampResp.load(reply)["time_stamp_token"]["content"]["certificates"]
    )
    swapped, right = reply.replace(one + two, two + one), timestamps.open_stamp(reply, b"envelope", roots, "")
    assert swapped != reply and timestamps.open_stamp(swapped, b"envelope", roots, "") == right

    @given(st.integers(0, len(reply) - 1), st.integers(1, 255))
    def check(at, change):
        changed = reply[:at] + bytes([reply[at] ^ change]) + reply[at + 1 :]
        try:
            assert timestamps.open_stamp(changed, b"envelope", roots, "here") == right
        except Damaged as error:
            assert str(error).startswith("here")

    check()
