"""Rebuilds a recorded Python environment, from packages in the capsule or from wheels that match the record, and caches it."""

import os
import platform
import shutil
import subprocess
import zipfile
from base64 import urlsafe_b64encode
from collections.abc import Mapping
from functools import partial
from hashlib import file_digest
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from tracebench.environment import uv
from tracebench.environment.differences import library_of
from tracebench.environment.distributions import TRACEBENCH, files_digest, find_packages, installed
from tracebench.environment.recorded import EnvironmentSpec, Package, pins_of
from tracebench.environment.runtime import minor_version
from tracebench.errors import BadInput, Damaged, Unreachable
from tracebench.process.parallel import parallel_map
from tracebench.store import blobs, durable, strict_json
from tracebench.store.folder import FolderObjects
from tracebench.store.locations import home
from tracebench.store.objects import is_safe_key
from tracebench.text.safe_text import shorten


class Environment(NamedTuple):
    """A Python, a folder of packages for it, and notes for the verdict on how they were built."""

    python: uv.Python
    packages: Path
    notes: tuple[str, ...]


def _short_list(names: list[str]) -> str:
    return shorten(", ".join(names), 200)


def _site_packages(prefix: Path, python: uv.Python) -> Path:
    return prefix / "lib" / f"python{minor_version(python.name).split()[1]}" / "site-packages"


def rebuild(spec: EnvironmentSpec) -> Environment:
    """Raise `Unreachable` if the Python or a package is not available."""
    runtime, system = spec.runtime, f"{platform.system()} {platform.machine()}"
    if runtime.system != system:
        raise Unreachable(f"the environment was recorded on {runtime.system}, and this machine is {system}")
    python = uv.find_python(runtime.python)
    to_fetch = {name: each for name, each in spec.listed().items() if name not in spec.sealed_packages}
    unhashed = [name for name, each in to_fetch.items() if not each.files_sha256]
    if (index_flags := uv.index_flags(needs_trusted_index=bool(unhashed))) is None:
        raise BadInput(
            f"the record has no hash of {_short_list(unhashed)}, and anyone may own such a name on the public index: "
            + uv.INDEX_ADVICE
        )
    cache_key = [
        python.name,
        {name: each.model_dump() for name, each in to_fetch.items()},
        {name: digest for name, (_, digest) in spec.sealed_packages.items()},
        [] if runtime.used is not None else [uv.THIS_PYTHON.name, *sorted(spec.libraries)],
    ]
    folder = home() / "environments" / blobs.digest_of(strict_json.canonical(cache_key))[:32]
    if not folder.is_dir():
        _build(spec, to_fetch, python, index_flags, folder)
    origin = "packages from an index" if to_fetch else "the capsule's own packages"
    notes = [f"it ran in the recorded environment, rebuilt on {python.name} with {origin}"]
    if python.name != runtime.python:
        notes.append(f"{runtime.python} is not on this machine, so {python.name} was used instead")
    if unhashed:
        notes.append("warning: the record has versions and no hashes, so the packages are unchecked")
    return Environment(python, _site_packages(folder, python), tuple(notes))


def _build(
    spec: EnvironmentSpec, to_fetch: Mapping[str, Package], python: uv.Python, flags: list[str], folder: Path
) -> None:
    """Build in a temporary folder, and rename it when it is complete."""
    durable.make_folder(home(), 0o700)
    durable.make_folder(staged := durable.temporary_name(folder.parent))
    try:
        durable.make_folder(packages := _site_packages(staged, python))
        install = ("pip", "install", "--python", python.executable, "--prefix", staged, *flags)
        try:
            if spec.runtime.used is None:
                # The record lists all that was installed, which may be gigabytes. Install only the models' libraries.
                libraries = set(map(library_of, spec.libraries))
                names = [name for name in to_fetch if library_of(name) in libraries or not libraries]
                if minor_version(python.name) != minor_version(uv.THIS_PYTHON.name):
                    # The worker cannot borrow TraceBench's dependencies from a different version of Python.
                    names += [each.name for each in installed()[TRACEBENCH].requires("")]
                uv.run(*install, "--constraint", "pins.txt", *names, pins=pins_of(to_fetch))
            elif to_fetch:
                uv.run(*install, "--no-deps", "--requirement", "pins.txt", pins=pins_of(to_fetch))
        except Unreachable as error:
            raise Unreachable(f"a recorded wheel is not available for {python.name}; {error}") from None
        _check_files(packages, to_fetch, is_whole=spec.runtime.used is not None)
        parallel_map(partial(_unpack, spec, packages), list(spec.sealed_packages), os.cpu_count() or 1)
        # The worker cannot write, so it would compile each module at every start. -S keeps the packages' code from running.
        command = [python.executable, "-I", "-S", "-m", "compileall", "-qq", "-j0", "-x", "/tests/"]
        subprocess.run([*command, "-d", _site_packages(folder, python), packages], capture_output=True)
        try:
            staged.rename(folder)
        except OSError:
            if not folder.is_dir():  # Otherwise another replay has just built it.
                raise
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _record_hash(path: Path) -> str:
    """Hash a file in the notation of a wheel's RECORD."""
    with path.open("rb") as stream:
        return "sha256=" + urlsafe_b64encode(file_digest(stream, "sha256").digest()).decode().rstrip("=")


def _check_files(folder: Path, recorded: Mapping[str, Package], is_whole: bool) -> None:
    """Check each package's RECORD against the recorded digest, and its files against a RECORD. Delete unlisted files.

    Two packages may share a file. With `is_whole`, a package that is missing or extra is an error too.
    """
    packages = find_packages([str(folder)])
    files = {name: package.files() for name, package in packages.items()}
    hashes = {pair for each in files.values() for pair in each.items()}
    listed = {path for path, _ in hashes}
    for path, _ in list(FolderObjects(folder).walk()):
        if path not in listed and ".dist-info/" not in path:
            (folder / path).unlink()

    def is_intact(path: str) -> bool:
        return (folder / path).is_file() and (path, _record_hash(folder / path)) in hashes

    def differs(name: str) -> bool:
        package, record = packages.get(name), recorded.get(name)
        if not (package and record) or package.version != record.version:
            return True
        if record.files_sha256 is None:
            return False
        return record.files_sha256 != files_digest(files[name]) or not all(map(is_intact, files[name]))

    names = sorted(packages.keys() | recorded.keys() if is_whole else packages.keys() & recorded.keys())
    if wrong := list(compress(names, parallel_map(differs, names, 4))):
        record = recorded.get(wrong[0])
        was = f"{record.version} ({', '.join(record.tags) or 'no tag'})" if record else "not installed"
        raise Unreachable(
            f"the available wheel of {_short_list(wrong)} is not the one that was recorded, so it was not used: "
            f"{wrong[0]} was {was}. If you have that wheel, {uv.INDEX_ADVICE}"
        )


def _unpack(spec: EnvironmentSpec, folder: Path, name: str) -> None:
    store, digest = spec.sealed_packages[name]
    blobs.copy_out(store, digest, file := folder / f"{name}.zip")
    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                if not is_safe_key(member.filename):
                    raise zipfile.BadZipFile
                (target := folder / member.filename).parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)  # It may be a link into uv's own cache.
                is_executable = member.external_attr >> 16 & 1
                os.chmod(archive.extract(member, folder), 0o755 if is_executable else 0o644)
    except zipfile.BadZipFile:
        raise Damaged(f"the sealed files of {name} are not a plain archive") from None
    file.unlink()
