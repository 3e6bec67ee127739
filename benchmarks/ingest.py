"""A model in four files."""

import hashlib
import os
import shutil
from pathlib import Path

import tracebench
from benchmarks.harness import SCALE, medians, row
from tracebench.capsule.crypto import keys
from tracebench.capsule.read import verifier
from tracebench.capsule.read.targets import open_target
from tracebench.store.locations import local_store
from tracebench.trackers.interface import AccessOptions

MODEL, REPEATS = Path("model"), 5 if SCALE == 1 else 1
MODEL.mkdir()
for number in range(4):
    with (MODEL / f"part-{number}").open("wb") as part:
        for _ in range(128 * SCALE):
            part.write(os.urandom(1 << 20))


def copy_and_sync():
    for file in Path(shutil.copytree(MODEL, "copy")).iterdir():
        with file.open("rb") as copy:
            os.fsync(copy.fileno())


def hash_on_one_thread():
    for file in MODEL.iterdir():
        with file.open("rb") as stream:
            hashlib.file_digest(stream, "sha256")


def empty_both():
    shutil.rmtree("copy", ignore_errors=True)
    for key, size in list(local_store().walk("blobs")):
        if size > 1 << 20:
            local_store().delete(key)
    os.sync()


def blob_bytes():
    return sum(size for _, size in local_store().walk("blobs"))


def take_in():
    rec.artifact("model", MODEL)


rec = tracebench.record(raise_errors=True)
peer, ours = medians(copy_and_sync, take_in, between=empty_both, repeats=REPEATS)
row(f"Take in a {512 * SCALE:,} MiB model", ours, "Copy and sync", peer, at_most=1.15)
rec.close()

with tracebench.record(raise_errors=True) as rec:
    before = blob_bytes()
    [again] = medians(take_in, repeats=9)
    assert blob_bytes() == before
locations = open_target(str(rec.capsule), AccessOptions()).locations


def verify():
    assert verifier.verify(locations, keys.load_trust()).verdict == "verified"


checking, hashing = medians(verify, hash_on_one_thread, repeats=REPEATS)
row("Verify that model", checking, "SHA-256 on one thread", hashing, at_most=0.7)

import mlflow  # noqa: E402  (only now, so that the peak above is ours)

with mlflow.start_run():
    names = iter(range(9))
    [logging] = medians(
        lambda: mlflow.log_artifacts(str(MODEL), f"model-{next(names)}"), repeats=min(REPEATS, 3)
    )
row("The same model again (no new blob bytes)", again, "`mlflow.log_artifacts`", logging, faster=50)
