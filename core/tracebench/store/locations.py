"""Opens the local store of this machine, or a shared store."""

import os
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

from pydantic import Field

from tracebench.errors import BadInput, Unreachable
from tracebench.store import bucket, durable, strict_json
from tracebench.store.folder import FolderObjects
from tracebench.store.objects import Objects

_MARKER = "store.json"


class _Marker(strict_json.Document):
    """The contents of `store.json`, which marks a folder or bucket as a store."""

    format: Literal["tracebench/store/v1"] = Field("tracebench/store/v1", alias="schema")


def home() -> Path:
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("TRACEBENCH_HOME") or "~/.tracebench")))


def is_store(objects: Objects) -> bool:
    try:
        strict_json.parse(_Marker, objects.read(_MARKER, 4096), objects.place(_MARKER))
    except FileNotFoundError:
        return False
    return True


def local_store(create: bool = False) -> FolderObjects:
    store = FolderObjects(home() / "store")
    if not is_store(store) and create:
        durable.make_folder(home(), 0o700)  # Private, because it holds payloads.
        store.put(_MARKER, _Marker().canonical())
    return store


def objects_at(address: str) -> Objects:
    if address.startswith(bucket.SCHEMES):
        return bucket.BucketObjects(address)
    if "://" in address and not address.startswith("file://"):
        raise BadInput(f"'{address}' is not a store: give a folder, or s3://BUCKET/PREFIX")
    path = unquote(urlsplit(address).path) if address.startswith("file://") else address
    return FolderObjects(Path(os.path.abspath(os.path.expanduser(path))))


def shared_store(address: str, create: bool = False) -> Objects:
    store = objects_at(address)
    if not is_store(store):
        if not create:
            raise Unreachable(
                f"there is no store at {store.location}: check the path, and that this machine can see it"
            )
        store.put(_MARKER, _Marker().canonical())
    return store
