"""What a llama.cpp server adds to a decision's context: its runtime, and the weights that the user bound."""

import glob
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tracebench.capsule.format.manifest import Part
from tracebench.capsule.write.artifacts import list_files
from tracebench.capsule.write.writer import RunWriter
from tracebench.capture.gguf import Tensors, tensors_in
from tracebench.errors import TraceBenchError
from tracebench.evidence.record import Component, State
from tracebench.steps.servers import SERVER_FILE, ServedFile, Server
from tracebench.store import blobs
from tracebench.store.ingest import Ingest
from tracebench.text.safe_text import one_line

_SHARD = re.compile(r"-00001-of-(\d{5})\.gguf$")
_BY_PATH = "the server gives no digest, so its weights were matched with the file that is at its path now"
_BY_NAME = "the server gives no digest, so its weights were matched only by their name and shape"
_UNTOLD = (
    "the server does not tell its hardware, its flags or its other requests, and those can change an answer"
)


class _Bound(NamedTuple):
    """A file that the user bound. It has a `blob` if it is in the store already."""

    name: str
    path: Path
    blob: blobs.Blob | None = None


def _part(state: State, source: str, tree: str | None = None, warning: str | None = None) -> Part:
    return Part(state=state, source=one_line(source), tree=tree, warning=warning, served=True)


def runtime_part(server: Server, ingest: Ingest) -> Part:
    if not server.facts:
        why = (
            f"llama.cpp at {server.address} did not tell its build and settings: let the job reach its /props"
        )
        return _part(State.MISSING, why)
    facts = json.loads(server.facts)
    return _part(
        State.PRESERVED,
        f"llama.cpp {facts['build']} at {server.address}, and its settings",
        ingest.tree({SERVER_FILE: ingest.data(server.facts)}),
        _UNTOLD,
    )


def weights_part(server: Server, model: str, writer: RunWriter, ingest: Ingest) -> Part:
    """`model` is the name under which it answered."""
    source = f"{model}, served by llama.cpp at {server.address}"
    try:
        bound = list(_bound(writer))
        if not (bound and server.facts):
            return _part(State.REFERENCE, f"{source}; {_why_unbound(bound, writer)}")
        files = _matched(server, bound, ingest)
        stored = {each.name: each.blob for each in files if each.blob}
        stored |= ingest.files({each.name: each.path for each in files if not each.blob})
    except (ValueError, OSError, TraceBenchError) as error:
        why = str(error.strerror if isinstance(error, OSError) else error)
        return _part(State.MISSING, f"{source}; its weights are not kept: {why}")
    is_same_file = all(each.stamp and os.path.isabs(each.path) for each in server.files)
    if server.has_restarted and not is_same_file:
        return _part(State.REFERENCE, f"{source}; it has restarted, perhaps with other weights of that name")
    return _part(
        State.PRESERVED,
        f"{source}; its weights are sha256:{stored[files[0].name].sha256}",
        ingest.tree(stored),
        _BY_PATH if is_same_file else _BY_NAME,
    )


def _listed(writer: RunWriter) -> tuple[str, ...]:
    return names.artifacts if (names := writer.settings.names.get(Component.MODEL)) else ()


def _why_unbound(bound: list[_Bound], writer: RunWriter) -> str:
    if bound:
        return "nothing shows that the bound weights are its own"
    if _listed(writer):
        return "names.model.artifacts matches no file from the job's working folder"
    return "its weights are not bound"


def _bound(writer: RunWriter) -> Iterator[_Bound]:
    """The files of the recorder's `model`, and then those that `names.model.artifacts` lists."""
    store = writer.recording().store
    for part in writer.context.components.get(Component.MODEL, ()):
        for name, blob in blobs.read_tree(store, part.tree).files.items() if part.tree else ():
            yield _Bound(os.path.basename(name), store.path(blobs.blob_key(blob.sha256)), blob)
    for listed in map(os.path.expanduser, _listed(writer)):
        for path in [listed] if os.path.exists(listed) else sorted(glob.glob(listed)):
            yield from (_Bound(file.name, file) for file in list_files(Path(path)).values())


def _matched(server: Server, bound: list[_Bound], ingest: Ingest) -> list[_Bound]:
    """The bound file for each that the server loaded. Raises ValueError if one has none."""
    if server.is_stale:
        raise ValueError("their file has changed since the server loaded it")
    first, *adapters = server.files
    weights = [_bound_for(each, bound, ingest) for each in _shards(first)]
    shape: dict[str, Any] = json.loads(server.facts)["shape"] or {}
    tensors = Tensors(*map(sum, zip(*(tensors_in(each.path) for each in weights), strict=True)))
    if not tensors.fit(shape.get("n_params", -1), shape.get("size", -1)):
        raise ValueError(f"the bound {weights[0].name} has another size than the model that it serves")
    return weights + [_bound_for(each, bound, ingest) for each in adapters]


def _shards(first: ServedFile) -> list[ServedFile]:
    """The server names only the first file of a model that is split."""
    if not (split := _SHARD.search(first.path)):
        return [first]
    stem, count = first.path[: split.start()], split[1]
    return [first._replace(path=f"{stem}-{at:05}-of-{count}.gguf") for at in range(1, int(count) + 1)]


def _bound_for(served: ServedFile, bound: list[_Bound], ingest: Ingest) -> _Bound:
    """By its bytes if the server's own file is on this machine, and otherwise by its name."""
    name = served.path.replace("\\", "/").rpartition("/")[2]
    if served.stamp:
        own = Path(served.path)
        found = [each for each in bound if each.path.samefile(own)]
        if not found and (
            alike := [each for each in bound if each.path.stat().st_size == own.stat().st_size]
        ):
            digest = ingest.digest(own)
            found = [
                each
                for each in alike
                if digest == (each.blob.sha256 if each.blob else ingest.digest(each.path))
            ]
    else:
        found = [each for each in bound if each.name == name]
    if not found:
        raise ValueError(f"no bound file has the {'bytes' if served.stamp else 'name'} of its {name}")
    return found[0]._replace(name=name)
