"""Stores the description of the Python runtime as a part of a context.

With `seal_packages`, each package's files are stored too, as one zip that all runs share.
"""

import os
import tempfile
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from tracebench.capsule.format.manifest import Part
from tracebench.environment.distributions import InstalledPackage
from tracebench.environment.recorded import RUNTIME_FILE, package_file
from tracebench.environment.runtime import describe_runtime
from tracebench.evidence.record import State
from tracebench.process.parallel import parallel_map
from tracebench.store import strict_json
from tracebench.store.blobs import Blob, digest_of
from tracebench.store.ingest import Ingest
from tracebench.text.safe_text import counted


def _write_zip(root: Path, names: Sequence[str], ingest: Ingest) -> Blob:
    """Store a reproducible zip: the same files give the same bytes, whenever and wherever they were installed."""
    with tempfile.TemporaryFile() as stream:
        with zipfile.ZipFile(stream, "w") as archive:
            for name in names:
                member = zipfile.ZipInfo(name)
                member.external_attr = (0o755 if os.access(root / name, os.X_OK) else 0o644) << 16
                archive.writestr(member, (root / name).read_bytes(), zipfile.ZIP_DEFLATED, 1)
        stream.seek(0)
        return ingest.stream(stream)


def _store_package(ingest: Ingest, package: InstalledPackage) -> Blob | None:
    """Store a package's files, or return None if it lists none. Skip files that were removed to slim an image."""
    stats = {}
    for name in sorted(package.files()):
        with suppress(FileNotFoundError):
            stats[name] = ((status := os.stat(f"{package.root}/{name}")).st_size, status.st_ctime_ns)
    cache_key = digest_of(strict_json.canonical([str(package.root), stats]))
    return ingest.cached(cache_key, partial(_write_zip, package.root, list(stats), ingest)) if stats else None


def runtime_part(used: Sequence[InstalledPackage], seal_packages: bool, ingest: Ingest) -> Part:
    runtime = {**describe_runtime(), "used": {each.name: each.description for each in used}}
    files = {RUNTIME_FILE: ingest.data(strict_json.canonical(runtime))}
    zips = parallel_map(partial(_store_package, ingest), used, os.cpu_count() or 1) if seal_packages else []
    warnings = []
    for package, blob in zip(used, zips, strict=False):
        if blob:
            files[package_file(package.name)] = blob
        else:
            warnings.append(f"the files of {package.name} could not be listed, so they are not stored")
    has_packages = seal_packages and all(zips)
    source = f"{runtime['python']}, with {counted(len(used), 'package')} {'held' if has_packages else 'named, not held'}"
    if commit := runtime["source"]:
        source += f", commit {commit['commit'][:8]}"
        if not commit["clean"]:
            warnings.append("the source tree had uncommitted changes, which are not sealed")
    tree, warning = ingest.tree(files), "; ".join(warnings[-3:]) or None
    return Part(state=State.PRESERVED, source=source, tree=tree, warning=warning, has_packages=has_packages)
