"""The runtime as a part of a context. With `seal_packages`, each distribution's files are one blob that all runs share."""

import os
import tempfile
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from tracebench.capsule.format.manifest import Part
from tracebench.environment.distributions import Installed
from tracebench.environment.recorded import RUNTIME_FILE, held_name
from tracebench.environment.runtime import describe_runtime
from tracebench.evidence.record import State
from tracebench.process.parallel import parallel_map
from tracebench.store import strict_json
from tracebench.store.blobs import Blob, digest_of
from tracebench.store.ingest import Ingest
from tracebench.text.safe_text import counted


def _write_zip(root: Path, names: Sequence[str], ingest: Ingest) -> Blob:
    """The same files give the same bytes, whenever and wherever they were installed."""
    with tempfile.TemporaryFile() as stream:
        with zipfile.ZipFile(stream, "w") as archive:
            for name in names:
                member = zipfile.ZipInfo(name)
                member.external_attr = (0o755 if os.access(root / name, os.X_OK) else 0o644) << 16
                archive.writestr(member, (root / name).read_bytes(), zipfile.ZIP_DEFLATED, 1)
        stream.seek(0)
        return ingest.stream(stream)


def _held(ingest: Ingest, package: Installed) -> Blob | None:
    """None if its files cannot be told. Files that were removed to slim an image are left out."""
    found = {}
    for name in sorted(package.files()):
        with suppress(FileNotFoundError):
            found[name] = ((status := os.stat(f"{package.root}/{name}")).st_size, status.st_ctime_ns)
    state = digest_of(strict_json.canonical([str(package.root), found]))
    return ingest.made(state, partial(_write_zip, package.root, list(found), ingest)) if found else None


def runtime_part(used: Sequence[Installed], seal_packages: bool, ingest: Ingest) -> Part:
    runtime = {**describe_runtime(), "used": {each.name: each.description for each in used}}
    files = {RUNTIME_FILE: ingest.data(strict_json.canonical(runtime))}
    made = parallel_map(partial(_held, ingest), used, os.cpu_count() or 1) if seal_packages else []
    files |= {held_name(each.name): blob for each, blob in zip(used, made, strict=False) if blob}
    is_held = seal_packages and all(made)
    source = f"{runtime['python']}, with {counted(len(used), 'package')} {'held' if is_held else 'named, not held'}"
    warnings = [
        f"the files of {each.name} cannot be told" for each, blob in zip(used, made, strict=False) if not blob
    ]
    if commit := runtime["source"]:
        source += f", commit {commit['commit'][:8]}"
        warnings += (
            [] if commit["clean"] else ["the source tree had uncommitted changes, which are not sealed"]
        )
    warning = "; ".join(warnings[-3:]) or None
    return Part(
        state=State.PRESERVED, source=source, tree=ingest.tree(files), warning=warning, has_packages=is_held
    )
