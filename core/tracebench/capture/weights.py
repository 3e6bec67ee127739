"""Adds a self-hosted model server to a decision's context: its runtime, and the weights that the user bound.

A user binds weights by naming their files, in `names.model.artifacts` or with `artifact("model", path)`.
"""

import glob
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tracebench.capsule.format.manifest import Part
from tracebench.capsule.write.artifacts import list_files
from tracebench.capsule.write.writer import RunWriter
from tracebench.errors import TraceBenchError
from tracebench.evidence.record import Component, State
from tracebench.steps.servers import SERVER_FILE, ServedFile, ServerSnapshot
from tracebench.store import blobs
from tracebench.store.ingest import Ingest
from tracebench.text.safe_text import one_line

_BY_PATH = "the server gives no digest, so its weights were matched with the file that is at its path now"
_BY_NAME = "the server gives no digest, so its weights were matched only by their name and shape"
_UNREPORTED = "the server does not report its hardware, flags or other requests, which can change an answer"


class _BoundFile(NamedTuple):
    """A file that the user bound. It has a `blob` if it is in the store already."""

    name: str
    path: Path
    blob: blobs.Blob | None = None


def _part(state: State, source: str, tree: str | None = None, warning: str | None = None) -> Part:
    return Part(state=state, source=one_line(source), tree=tree, warning=warning, served=True)


def runtime_part(server: ServerSnapshot, ingest: Ingest) -> Part:
    program = server.adapter.program
    if not server.facts:
        cause = f"{program} at {server.address} did not report its build and settings"
        return _part(State.MISSING, f"{cause}: let the job reach its status endpoints")
    source = f"{program} {json.loads(server.facts)['build']} at {server.address}, and its settings"
    return _part(State.PRESERVED, source, ingest.tree({SERVER_FILE: ingest.data(server.facts)}), _UNREPORTED)


def weights_part(server: ServerSnapshot, model: str, writer: RunWriter, ingest: Ingest) -> Part:
    """Store the bound weights if they match the server's. `model` is the model's name in the server's reply."""
    source = f"{model}, served by {server.adapter.program} at {server.address}"
    try:
        bound = list(_bound_files(writer))
        if not (bound and server.facts):
            return _part(State.REFERENCE, f"{source}; {_why_unbound(bound, writer)}")
        files = _match_all(server, bound, ingest)
        stored = {each.name: each.blob for each in files if each.blob}
        stored |= ingest.files({each.name: each.path for each in files if not each.blob})
    except (ValueError, OSError, TraceBenchError) as error:
        why = str(error.strerror if isinstance(error, OSError) else error)
        return _part(State.MISSING, f"{source}; its weights are not kept: {why}")
    is_same_file = all(each.signature and os.path.isabs(each.path) for each in server.files)
    if server.has_restarted and not is_same_file:
        return _part(State.REFERENCE, f"{source}; it has restarted, perhaps with other weights of that name")
    return _part(
        State.PRESERVED,
        f"{source}; its weights are sha256:{stored[files[0].name].sha256}",
        ingest.tree(stored),
        _BY_PATH if is_same_file else _BY_NAME,
    )


def _configured_paths(writer: RunWriter) -> tuple[str, ...]:
    return names.artifacts if (names := writer.settings.names.get(Component.MODEL)) else ()


def _why_unbound(bound: list[_BoundFile], writer: RunWriter) -> str:
    if bound:
        return "the server did not report its weights, so the bound files could not be checked"
    if _configured_paths(writer):
        return "names.model.artifacts matches no file from the job's working folder"
    return "its weights are not bound"


def _bound_files(writer: RunWriter) -> Iterator[_BoundFile]:
    """Yield the files of the recorder's `model`, and then those that `names.model.artifacts` lists."""
    store = writer.recording().store
    for part in writer.context.components.get(Component.MODEL, ()):
        for name, blob in blobs.read_tree(store, part.tree).files.items() if part.tree else ():
            yield _BoundFile(os.path.basename(name), store.path(blobs.blob_key(blob.sha256)), blob)
    for listed in map(os.path.expanduser, _configured_paths(writer)):
        for path in [listed] if os.path.exists(listed) else sorted(glob.glob(listed)):
            yield from (_BoundFile(file.name, file) for file in list_files(Path(path)).values())


def _match_all(server: ServerSnapshot, bound: list[_BoundFile], ingest: Ingest) -> list[_BoundFile]:
    """Return the bound file for each file that the server loaded. Raise ValueError if one has no match."""
    if server.is_stale:
        raise ValueError("the weights file has changed since the server loaded it")
    first, *adapters = server.files
    shards = (first._replace(path=path) for path in server.adapter.shards_of(first.path))
    weights = [_match(each, bound, ingest) for each in shards]
    if not server.adapter.weights_match(json.loads(server.facts), [each.path for each in weights]):
        raise ValueError(f"the bound {weights[0].name} has another size than the server's model")
    return weights + [_match(each, bound, ingest) for each in adapters]


def _match(served: ServedFile, bound: list[_BoundFile], ingest: Ingest) -> _BoundFile:
    """Match by content if the server's file is on this machine, and otherwise by name."""
    name = served.path.replace("\\", "/").rpartition("/")[2]
    if served.signature:
        match = _same_content(Path(served.path), bound, ingest)
    else:
        match = next((each for each in bound if each.name == name), None)
    if not match:
        compared = "bytes" if served.signature else "name"
        raise ValueError(f"no bound file has the {compared} of the server's {name}")
    return match._replace(name=name)


def _same_content(file: Path, bound: list[_BoundFile], ingest: Ingest) -> _BoundFile | None:
    if same_file := next((each for each in bound if each.path.samefile(file)), None):
        return same_file
    same_size = [each for each in bound if each.path.stat().st_size == file.stat().st_size]
    digest = ingest.digest(file) if same_size else None
    for each in same_size:
        if digest == (each.blob.sha256 if each.blob else ingest.digest(each.path)):
            return each
    return None
