"""Reads from capsules which Python environments their decisions need."""

from collections.abc import Callable, Iterable

from tracebench.capsule.format.manifest import Context
from tracebench.capsule.read.contents import Segment
from tracebench.environment.recorded import RUNTIME_FILE, Runtime, Wanted, held_name
from tracebench.evidence.record import Component
from tracebench.store import blobs, strict_json


def wanted_by(
    contexts: Iterable[tuple[Segment, Context]],
    needs: Callable[[Segment, Context], Iterable[str]] = lambda *_: (),
) -> dict[bytes, Wanted]:
    """Return each recorded environment, with every package that any of its decisions used."""
    environments: dict[bytes, Wanted] = {}
    by_tree: dict[str, Wanted | None] = {}
    for segment, context in contexts:
        for tree in filter(None, (part.tree for part in context.components.get(Component.RUNTIME, ()))):
            if tree not in by_tree:
                by_tree[tree] = _add_runtime(environments, segment, tree)
            if (wanted := by_tree[tree]) and wanted.runtime.used is None:
                wanted.libraries.update(needs(segment, context))
    return environments


def _add_runtime(environments: dict[bytes, Wanted], segment: Segment, tree: str) -> Wanted | None:
    store = segment.storage().blobs
    files = blobs.read_tree(store, tree).files
    if RUNTIME_FILE not in files:
        return None
    runtime = strict_json.parse(Runtime, blobs.read_blob(store, files[RUNTIME_FILE].sha256), RUNTIME_FILE)
    wanted = environments.setdefault(runtime.install(), Wanted(runtime))
    for name, package in (runtime.used or {}).items():
        wanted.packages[name] = package
        if blob := files.get(held_name(name)):
            wanted.held[name] = store, blob.sha256
    return wanted
