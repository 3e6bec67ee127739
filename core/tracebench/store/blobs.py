"""Blobs, which are stored under their SHA-256, and trees, which map file names to blobs."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, StringConstraints

from tracebench.errors import Damaged
from tracebench.store import strict_json
from tracebench.store.objects import Objects, checked_key
from tracebench.store.strict_json import Document

BLOCK = 1 << 20
Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


class Blob(Document):
    """The digest and size of a stored file."""

    sha256: Digest
    size: NonNegativeInt


class Tree(Document):
    """A folder's listing, which maps each relative path to its blob."""

    format: Literal["tracebench/tree/v1"] = Field("tracebench/tree/v1", alias="schema")
    files: dict[Annotated[str, AfterValidator(checked_key)], Blob]


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def blob_key(digest: str) -> str:
    return f"blobs/sha256/{digest[:2]}/{digest}"


def _require_digest(objects: Objects, digest: str, actual: str | None) -> None:
    if actual != digest:
        problem = f"its SHA-256 is {actual}, not {digest}" if actual else "it is gone"
        raise Damaged(f"{objects.place(blob_key(digest))}: {problem}")


def digest_of_stream(stream: BinaryIO) -> str:
    hasher = hashlib.sha256()
    while block := stream.read(BLOCK // 4):
        hasher.update(block)
    return hasher.hexdigest()


def check_blob(objects: Objects, digest: str) -> None:
    actual = None
    with suppress(FileNotFoundError), objects.open(blob_key(digest)) as stream:
        actual = digest_of_stream(stream)
    _require_digest(objects, digest, actual)


def is_intact(objects: Objects, digest: str) -> bool:
    try:
        check_blob(objects, digest)
    except Damaged:
        return False
    return True


def read_blob(objects: Objects, digest: str) -> bytes:
    try:
        data = objects.read(blob_key(digest), strict_json.SIZE_LIMIT)
    except FileNotFoundError:
        raise Damaged(f"{objects.place(blob_key(digest))}: it is gone") from None
    _require_digest(objects, digest, digest_of(data))
    return data


def read_tree(objects: Objects, digest: str) -> Tree:
    return strict_json.parse(Tree, read_blob(objects, digest), objects.place(blob_key(digest)))


def blobs_of(objects: Objects, tree: str) -> list[str]:
    """List a tree's blobs, and the tree last, so that a copy made in this order never refers to a missing blob."""
    return [*dict.fromkeys(blob.sha256 for blob in read_tree(objects, tree).files.values()), tree]


def copy_out(objects: Objects, digest: str, target: Path) -> None:
    """Copy a blob to a new file, and verify the bytes as they are written."""
    target.parent.mkdir(parents=True, exist_ok=True)
    hasher = hashlib.sha256()
    with objects.open(blob_key(digest)) as stream, target.open("xb") as copy:
        while block := stream.read(BLOCK):
            hasher.update(block)
            copy.write(block)
    _require_digest(objects, digest, hasher.hexdigest())
