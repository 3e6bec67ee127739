"""What a logged artifact is worth. Its manifest is in the log, and its bytes are staged somewhere else."""

import base64
import hashlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from tracebench.errors import import_extra
from tracebench.evidence.record import Content, Evidence, State
from tracebench.safe_text import shorten
from tracebench_wandb._log import Artifact


def _open(path: str) -> BinaryIO:
    return open(path, "rb")


def staged_fault(entry: Any, algorithm: str) -> tuple[State, str] | None:
    """None if the staged file has the digest that the manifest gives it."""
    make = (
        import_extra("xxhash", "wandb", "this artifact").xxh128
        if "XXH" in algorithm
        else partial(hashlib.md5, usedforsecurity=False)
    )
    if not entry.local_path or not Path(entry.local_path).is_file():
        return State.UNKNOWN, f"{entry.local_path or entry.path} is not on this machine"
    try:
        with open(entry.local_path, "rb") as stream:
            found = base64.b64encode(hashlib.file_digest(stream, make).digest()).decode()
    except OSError as error:
        return State.UNKNOWN, f"{entry.local_path}: {error.strerror}"
    return None if found == entry.digest else (State.LOST, f"{entry.local_path} no longer has its digest")


def artifact_evidence(artifact: Artifact, entries: list[Any], source: str) -> Iterator[Evidence]:
    record = artifact.record
    ends = (
        artifact.time + record.ttl_duration_seconds * 1_000_000 if record.ttl_duration_seconds > 0 else None
    )
    fix = "artifact.ttl = None" if ends else None
    if record.manifest.manifest_file_path or not entries:
        yield Evidence(State.UNKNOWN, f"{source}: its manifest is not in the log")
    # W&B holds no bytes for these. Their digests may be only of the URI, so they prove nothing.
    for entry in [each for each in entries if each.ref][:1]:
        is_versioned = all(
            any(item.key == "versionID" for item in each.extra) for each in entries if each.ref
        )
        state = State.PINNED if is_versioned else State.REFERENCE
        yield Evidence(
            state,
            f"{source} refers to {shorten(entry.ref)}",
            "artifact.add_dir(path)  # not add_reference",
            ends=ends,
        )
    if held := [each for each in entries if not each.ref]:
        faults = [
            fault for each in held if (fault := staged_fault(each, getattr(record, "digest_algorithm", "")))
        ]
        if faults:
            state, why = next((each for each in faults if each[0] is State.LOST), faults[0])
            yield Evidence(state, f"{source}: {why}")
            return

        def contents() -> Iterator[Content]:
            return (Content(each.path, each.size, partial(_open, each.local_path)) for each in held)

        warning = (
            None
            if ends or record.ttl_duration_seconds == -2
            else "its team's default TTL may apply once it is synced"
        )
        yield Evidence(State.PRESERVED, source, fix, warning, ends=ends, contents=contents)
