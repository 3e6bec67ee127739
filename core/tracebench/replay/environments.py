"""Reads from capsules which Python environments their decisions need."""

from collections.abc import Callable, Iterable

from tracebench.capsule.format.manifest import Context
from tracebench.capsule.read.contents import Segment
from tracebench.environment.recorded import RUNTIME_FILE, EnvironmentSpec, Runtime, package_file
from tracebench.evidence.record import Component
from tracebench.store import blobs, strict_json


def wanted_by(
    contexts: Iterable[tuple[Segment, Context]],
    needs: Callable[[Segment, Context], Iterable[str]] = lambda *_: (),
) -> dict[bytes, EnvironmentSpec]:
    """Return each recorded environment, with every package that any of its decisions used."""
    environments: dict[bytes, EnvironmentSpec] = {}
    by_tree: dict[str, EnvironmentSpec | None] = {}
    for segment, context in contexts:
        for tree in filter(None, (part.tree for part in context.components.get(Component.RUNTIME, ()))):
            if tree not in by_tree:
                by_tree[tree] = _add_runtime(environments, segment, tree)
            if (wanted := by_tree[tree]) and wanted.runtime.used is None:
                wanted.libraries.update(needs(segment, context))
    return environments


def _add_runtime(
    environments: dict[bytes, EnvironmentSpec], segment: Segment, tree: str
) -> EnvironmentSpec | None:
    store = segment.storage().blobs
    files = blobs.read_tree(store, tree).files
    if RUNTIME_FILE not in files:
        return None
    runtime = strict_json.parse(Runtime, blobs.read_blob(store, files[RUNTIME_FILE].sha256), RUNTIME_FILE)
    wanted = environments.setdefault(runtime.environment_key(), EnvironmentSpec(runtime))
    for name, package in (runtime.used or {}).items():
        wanted.packages[name] = package
        if blob := files.get(package_file(name)):
            wanted.sealed_packages[name] = store, blob.sha256
    return wanted
