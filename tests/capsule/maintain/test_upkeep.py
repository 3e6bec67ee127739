import os
import time
from glob import glob
from pathlib import Path

import pytest

import tracebench
from tests.support.recordings import bind_all, flip, fork, home, recorded, wait
from tracebench.store import ingest
from tracebench.store.blobs import blob_key, digest_of
from tracebench.store.locations import local_store, shared_store

LARGE = bytes(range(256)) * 5000


def settled_file():
    (path := Path("weights")).write_bytes(LARGE)
    time.sleep(0.03)
    return path


def take(path):
    return ingest.Ingest(local_store(create=True)).files({"w": path})["w"].sha256


def test_an_unchanged_file_is_not_read_again_and_a_backdated_one_is(monkeypatch):
    path = settled_file()
    first = take(path)
    with monkeypatch.context() as patch:
        patch.delattr(ingest.Ingest, "stream")
        assert take(path) == first
    flip(path)
    assert take(path) == digest_of(path.read_bytes()) != first


@pytest.mark.parametrize("damage", [flip, lambda blob: os.truncate(blob, 10)])
def test_a_damaged_blob_is_found_kept_and_repaired(cli, damage):
    path = settled_file()
    blob = local_store().path(blob_key(take(path)))
    time.sleep(0.02)
    damage(blob)
    result = cli("store", "check")
    assert result.code == 1 and str(blob) in result.out and blob.exists()
    take(path)
    assert cli("store", "check").code == 0


def test_a_source_that_changes_while_it_is_read_is_refused(monkeypatch):
    path, real = settled_file(), ingest.Ingest.stream
    monkeypatch.setattr(ingest.Ingest, "stream", lambda self, source: (real(self, source), flip(path))[0])
    with pytest.raises(ingest.SourceChanged):
        take(path)


@pytest.mark.parametrize("kind", ["local", "s3"])
def test_gc_takes_only_what_nothing_refers_to(cli, request, kind):
    if kind == "s3":
        os.environ["TRACEBENCH_STORE"] = request.getfixturevalue("bucket")
    capsule, _ = recorded()
    store = shared_store(os.environ["TRACEBENCH_STORE"]) if kind == "s3" else local_store()
    store.put(blob_key(digest_of(b"orphan")), b"orphan")
    before = cli.json("store", "size")["sizes"]["blobs"]["bytes"]

    with tracebench.record(raise_errors=True) as rec:
        bind_all(rec, b"not sealed yet")
        assert cli.json("store", "gc", "--dry-run")["bytes"] == 6
        assert [cli.json("store", "gc")["blobs"] for _ in range(2)] == [1, 0]

    assert cli.json("store", "size")["sizes"]["blobs"]["bytes"] > before
    assert [cli("verify", each).code for each in (capsule, rec.capsule)] == [0, 0]
    assert cli("store", "check").code == 0


def test_gc_stops_if_it_cannot_read_a_reference(cli):
    capsule, _ = recorded()
    flip(next(capsule.path.rglob("capsule.json")), 100)
    blobs = list(local_store().walk("blobs"))
    assert cli("store", "gc").code == 1
    assert list(local_store().walk("blobs")) == blobs


def test_gc_beside_many_writers_takes_nothing_of_theirs(cli):
    def write(number):
        os.chdir(Path(f"{number}"))
        for turn in range(4):
            recorded(weights=bytes([turn]))
            time.sleep(0.05)

    recorded()
    writers = [fork(lambda n=n: Path(str(n)).mkdir() or write(n)) for n in range(3)]
    # pathlib's glob raises when a folder goes while it is being read.
    while len(glob(f"{home()}/**/labels/*", recursive=True)) < 13 or glob(
        f"{home()}/store/spool/*/recording.json"
    ):
        assert cli("store", "gc").code == 0
        if all(os.waitid(os.P_PID, each, os.WEXITED | os.WNOHANG | os.WNOWAIT) for each in writers):
            break
    assert [wait(each) for each in writers] == [0] * 3
    result = cli.json("store", "check")
    assert (result["runs"], result["problems"]) == (13, [])
