"""Check a W&B artifact's files, and turn them into evidence."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import BinaryIO

from tracebench.discovery import model_libraries
from tracebench.discovery.logged_files import why_incomplete
from tracebench.errors import Damaged, import_extra
from tracebench.evidence.record import Content, Evidence, State
from tracebench.text.safe_text import shorten
from tracebench_wandb.evidence.source import Artifact, ArtifactFile


def manifest_digest(stream: BinaryIO, algorithm: str = "MD5") -> str:
    """Return the digest in base64, as a W&B manifest has it, and rewind the stream."""
    new_hash = partial(hashlib.md5, usedforsecurity=False)
    if "XXH" in algorithm:
        new_hash = import_extra("xxhash", "wandb", "this artifact").xxh128
    digest = hashlib.file_digest(stream, new_hash).digest()  # type: ignore[call-overload]
    stream.seek(0)
    return base64.b64encode(digest).decode()


def check_digest(stream: BinaryIO, digest: str, algorithm: str, place: str) -> BinaryIO:
    if manifest_digest(stream, algorithm) != digest:
        stream.close()
        raise Damaged(f"{place} has changed: it does not match its digest")
    return stream


def artifact_evidence(artifact: Artifact, files: Sequence[ArtifactFile], source: str) -> Iterator[Evidence]:
    """Say how well W&B preserves these files of an artifact."""
    ends = artifact.ends
    # W&B has no copy of a reference. Its digest may be only of the URI, so it proves nothing.
    if references := [each for each in files if each.ref]:
        state = State.PINNED if all(each.is_versioned for each in references) else State.REFERENCE
        fix = "artifact.add_dir(path)  # not add_reference"
        yield Evidence(state, f"{source} refers to {shorten(references[0].ref or '')}", fix, ends=ends)
    stored = [each for each in files if not each.ref]
    sizes = {each.path: 1 if each.ref else each.size for each in files}

    def read(path: str, limit: int) -> bytes:
        with next(each for each in stored if each.path == path).open() as stream:
            return stream.read(limit)

    def contents() -> Iterator[Content]:
        return (Content(each.path, each.size, each.open) for each in stored)

    if faults := [fault for each in stored if (fault := each.fault())]:
        worst = next((each for each in faults if each.state is State.LOST), faults[0])
        yield Evidence(worst.state, f"{source}: {worst.source}")
    elif why := why_incomplete(sizes, read, source):
        yield why
    elif any(each.size for each in stored):
        yield Evidence(
            State.PRESERVED,
            source,
            "artifact.ttl = None" if ends else None,
            artifact.warning,
            ends=ends,
            libraries=model_libraries.packages_for_files({each.path: each.size for each in stored}, read),
            contents=contents,
        )
